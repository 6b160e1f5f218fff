"""Monitors read one number from each token's activation. A gate makes an edit depend on that."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.activation_cache import require_unpadded
from credmech.arguments import as_flag, as_real
from credmech.edits.ops import Op
from credmech.errors import CredmechError
from credmech.positions import At, as_at
from credmech.sites import Site
from credmech.store.digests import digest
from credmech.store.origin import Origin, common_origin


class Monitor:
    """What `record=` and `when=` read: a `Probe`, or an SAE's feature.

    `needs_bos` and `module` are as in `Edit`.
    """

    site: str
    origin: Origin | None
    needs_bos = False
    module: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one token's activation, or its flat width."""
        raise NotImplementedError

    @property
    def is_probability(self) -> bool:
        """Whether its values lie between 0 and 1."""
        return False

    def values(self, rows: Float[Tensor, "n d"]) -> Float[Tensor, "n *k"]:
        """The value for each of some flat fp32 activations, on their device."""
        raise NotImplementedError

    def require_one_value(self) -> None:
        """Raise unless it gives a single number for a token."""

    def __call__(self, acts: Any) -> Any:
        """The values for what `cache` returns, or for activations `[..., d]` of this site.

        They are `[prompt]` for a cache of one position, and otherwise a list of `[position]`.
        """
        if isinstance(acts, Mapping):
            common_origin(self.origin, getattr(acts, "origin", None))
            if self.site not in acts:
                raise CredmechError(f"These activations hold nothing at {self.site}.")
            require_unpadded(acts, self.site)
            acts = acts[self.site]
        if isinstance(acts, list):
            return [self(rows) for rows in acts]
        rows, width = torch.as_tensor(acts).float(), torch.Size(self.shape).numel()
        n_axes = 1 if rows.shape[-1:] == (width,) else 2
        if rows.shape[-n_axes:].numel() != width or rows.ndim < n_axes:
            raise CredmechError(
                f"{self} reads activations of width {width}, and these are {list(rows.shape)}."
            )
        values = self.values(rows.reshape(-1, width))
        return values.reshape(rows.shape[:-n_axes] + values.shape[1:])

    def above(self, threshold: float, *, latch: bool = False, at: At | None = None) -> "Gate":
        """For an edit's `when=`: it acts at those of its tokens whose value is above `threshold`.

        Args:
            latch: Act from the first such token on.
            at: With `latch`, the tokens that can open the gate, if not the edit's own. A tool's
                result can thus switch on an edit of the reply.
        """
        return Gate(self, threshold, is_above=True, latch=latch, at=at)

    def below(self, threshold: float, *, latch: bool = False, at: At | None = None) -> "Gate":
        """Like `above`, for values below `threshold`."""
        return Gate(self, threshold, is_above=False, latch=latch, at=at)


@dataclass(frozen=True, eq=False, repr=False)
class Gate:
    """A condition on a monitor's value, from `Monitor.above` or `below`."""

    digest_tag = "Gate"

    monitor: Monitor
    threshold: float
    is_above: bool
    latch: bool
    at: At | None

    def __post_init__(self) -> None:
        self.monitor.require_one_value()
        object.__setattr__(self, "threshold", as_real(self.threshold, "threshold"))
        if self.monitor.is_probability and not 0 <= self.threshold <= 1:
            raise CredmechError(
                f"{self.monitor} is a probability, and never crosses {self.threshold:g}."
            )
        object.__setattr__(self, "latch", as_flag(self.latch, "latch"))
        object.__setattr__(self, "at", None if self.at is None else as_at(self.at))
        if self.at is not None and not self.latch:
            raise CredmechError(
                "A gate's at= needs latch=True: without it, the gate is shut again at the next "
                "token. To act only at those tokens, give at= to the edit."
            )
        if self.latch and self.site.in_encoder:
            raise CredmechError("The image encoder's patches have no order, so no gate latches.")

    @property
    def site(self) -> Site:
        """Where its monitor reads."""
        return Site.parse(self.monitor.site)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the gate's content."""
        return digest(self)

    def watch(self, key: object, *, after_edits: bool) -> "Watch":
        """Its operation at the tokens that `key` stands for. Rows with the same one share work."""
        watch = Watch(self.monitor, self, after_edits)
        return self._watches.setdefault(digest([key, after_edits]), watch)

    @cached_property
    def _watches(self) -> dict[str, "Watch"]:
        return {}

    def __repr__(self) -> str:
        options = ", latch=True" * self.latch + ("" if self.at is None else f", at={self.at!r}")
        side = "above" if self.is_above else "below"
        return f"{self.monitor}.{side}({self.threshold:g}{options})"


@dataclass(frozen=True, eq=False, repr=False)
class Watch(Op):
    """Changes nothing, and notes a monitor's values, or with a `gate` where that fires.

    With `after_edits` it reads after all edits at its site, and otherwise at its place among them.
    With no monitor it fires wherever it is placed, which is how a check replays a gate.
    """

    digest_tag = "Watch"
    only_reads = True

    monitor: Monitor | None
    gate: Gate | None = None
    after_edits: bool = True

    def read(self, rows: Float[Tensor, "n *d"]) -> Float[Tensor, " n"]:
        """The monitor's values; for a gate, 1 where it fires and 0 elsewhere."""
        if self.monitor is None:
            return rows.new_ones(len(rows))
        values = self.monitor.values(rows.flatten(1))
        if (gate := self.gate) is None:
            return values
        return (values > gate.threshold if gate.is_above else values < gate.threshold).float()
