"""A linear probe as a value."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from credmech import plots
from credmech.arguments import as_list
from credmech.edits.direction import Direction
from credmech.edits.monitor import Monitor
from credmech.edits.ops import squeezed
from credmech.errors import CredmechError
from credmech.results import Result
from credmech.sites import Site
from credmech.store.origin import Origin
from credmech.transfers import move_together


@dataclass(frozen=True, eq=False, repr=False)
class Probe(Monitor, Result, kind="probe"):
    """weight · h + bias at a site, or with `classes`, the probability that follows from that.

    `probe(acts)` gives its values, `record=` those of a reply's tokens, and `probe.above(0.5)` is a
    gate for an edit's `when=`. It holds copies of its tensors. `fit_probe` fits one.

    Args:
        origin: The model that it is for, if known. Any other is refused.
        classes: With two, the value is the second one's probability, a sigmoid. With more, `weight`
            and `bias` have a first axis for them, and the value is a softmax over that.
        chosen: The one among more than two whose probability is the value. See `of`.
    """

    digest_tag = "Probe"
    # A notebook shows the repr.
    _ipython_display_ = None  # type: ignore[assignment]

    site: str
    weight: Float[Tensor, "*d"]
    bias: Any = 0.0
    origin: Origin | None = None
    _: KW_ONLY
    classes: tuple[Any, ...] | None = None
    chosen: Any = None

    def __post_init__(self) -> None:
        site = Site.parse(self.site)
        if site.spec.is_computed:
            raise CredmechError(f"A probe cannot read {site.kind}. Use a site such as z.")
        object.__setattr__(self, "site", site.name)
        for name in ("weight", "bias"):
            copy = torch.as_tensor(getattr(self, name)).detach().to("cpu", torch.float32, copy=True)
            if not copy.isfinite().all():
                raise CredmechError(f"The probe's {name} holds NaN or infinite values.")
            object.__setattr__(self, name, copy)
        if self.classes is not None:
            object.__setattr__(
                self, "classes", tuple(as_list(self.classes, "classes", ordered=True))
            )
            if len(self.classes) < 2:
                raise CredmechError("A probe has two or more classes, or None for a number.")
        n_outputs, weight = self._n_outputs, self.weight
        if self.chosen is not None and (n_outputs == 1 or self.chosen not in (self.classes or ())):
            raise CredmechError("chosen= is one of more than two classes. Use .of(label).")
        has_class_axis = n_outputs == 1 or (weight.ndim > 1 and len(weight) == n_outputs)
        if not (weight.ndim and has_class_axis) or self.bias.numel() != n_outputs:
            raise CredmechError(
                f"A weight of shape {list(weight.shape)} and a bias of shape "
                f"{list(self.bias.shape)} do not fit. A probe has a vector and a number, or one of "
                "each for every class if classes= names more than two."
            )
        object.__setattr__(self, "bias", self.bias.reshape([n_outputs] if n_outputs > 1 else []))

    @property
    def shape(self) -> tuple[int, ...]:
        return squeezed(self.weight[0] if self._n_outputs > 1 else self.weight)

    @property
    def is_probability(self) -> bool:
        return self.classes is not None

    @property
    def direction(self) -> Direction:
        """The way in which its value rises, for `steer`, `ablate` and `logit_lens`."""
        self.require_one_value()
        if self._n_outputs == 1:
            return Direction(self.site, self.weight, self.origin)
        class_weight = self.weight[self._index_of(self.chosen)]
        others = (self.weight.sum(0) - class_weight) / (self._n_outputs - 1)
        return Direction(self.site, class_weight - others, self.origin)

    def of(self, label: Any) -> "Probe":
        """The probe whose value is the probability of one of its `classes`."""
        index = self._index_of(label)
        assert self.classes is not None
        if self._n_outputs > 1:
            return replace(self, chosen=self.classes[index])
        flipped = replace(self, weight=-self.weight, bias=-self.bias, classes=self.classes[::-1])
        return self if index else flipped

    def values(self, rows: Float[Tensor, "n d"]) -> Float[Tensor, "n *k"]:
        if rows.device not in (moved := vars(self).setdefault("_moved", {})):
            flat = [self.weight.reshape(self._n_outputs, -1), self.bias.reshape(-1)]
            moved[rows.device] = move_together(flat, rows.device)
        weight, bias = moved[rows.device]
        with torch.autocast(rows.device.type, enabled=False):
            scores = torch.addmm(bias, rows, weight.T)
        if self._n_outputs == 1:
            return scores[:, 0] if self.classes is None else scores[:, 0].sigmoid()
        by_class = scores.softmax(-1)
        return by_class if self.chosen is None else by_class[:, self._index_of(self.chosen)]

    def require_one_value(self) -> None:
        if self._n_outputs > 1 and self.chosen is None:
            raise CredmechError(f"{self} has a value for each class. Choose one with .of(label).")

    @property
    def table(self) -> pd.DataFrame:
        """A row for each of its vectors: its `site`, `class`, `norm` and `bias`."""
        norms = self.weight.reshape(self._n_outputs, -1).norm(dim=1).numpy()
        classes = list(self.classes or [None])[-self._n_outputs :]
        biases = self.bias.reshape(-1).numpy()
        return pd.DataFrame({"site": self.site, "class": classes, "norm": norms, "bias": biases})

    def plot(self) -> go.Figure:
        """The weight on each dimension, which shows whether a few of them dominate."""
        weights = self.weight.reshape(self._n_outputs, -1)
        names = ["" if name is None else name for name in self.table["class"]]
        return plots.heatmap(weights, None, names, f"Probe at {self.site}", "Dimension")

    def content(self) -> tuple[Any, ...]:
        """For a digest. The origin only says which models to refuse."""
        chosen = None if self.chosen is None else self._index_of(self.chosen)
        return self.site, self.weight, self.bias, self.classes is None, chosen

    def __repr__(self) -> str:
        parts = [repr(self.site)]
        if self.chosen is not None or (self.classes and self._n_outputs == 1):
            assert self.classes is not None
            parts.append(f"p({self.classes[1] if self.chosen is None else self.chosen!r})")
        elif self.classes:
            parts.append(f"classes={list(self.classes)!r:.80}")
        return f"Probe({', '.join(parts)}{f', from {self.origin}' if self.origin else ''})"

    @property
    def _n_outputs(self) -> int:
        return len(self.classes) if self.classes and len(self.classes) > 2 else 1

    def _index_of(self, label: Any) -> int:
        if label not in (self.classes or ()):
            raise CredmechError(f"{label!r} is not among this probe's classes, {self.classes}.")
        return (self.classes or ()).index(label)

    def _fields(self) -> dict[str, Any]:
        names = ("site", "weight", "bias", "classes", "chosen")
        origin = self.origin and self.origin.to_dict()
        return {name: getattr(self, name) for name in names} | {"origin": origin}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        origin = fields.pop("origin")
        return cls(origin=origin and Origin.from_dict(origin), **fields)
