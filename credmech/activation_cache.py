"""Cached activations by site, and the rule for an outsize first token.

In most language models the first token is an attention sink, whose activation has 10 to 100 times
the norm of the others. It is called outsize if it has over `_OUTSIZE` times their median norm.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from credmech import plots
from credmech.arguments import as_whole
from credmech.errors import CredmechError
from credmech.prompts.labels import labels_of, require_same_order, with_labels
from credmech.results import Result
from credmech.sites import VISION, Site
from credmech.special_tokens import TokenInfo
from credmech.stats.samples import as_array
from credmech.store.origin import Origin

_OUTSIZE = 4

SiteKey = str | Site | tuple[str, int]


class Activations(Result, Mapping[str, Any], kind="activations"):
    """Look up by full name, or as `acts["resid_post", 3]`; negative layers count from the end.

    The image encoder's are `acts["vision.resid_post", 5]`, and `acts["embed"]` needs no layer.
    A value is a tensor with one row per prompt, or a list with one tensor per prompt. `labels` is
    a DataFrame with a row for each prompt, or None. `bos` is True if every prompt began with a BOS,
    False if some raw text went without the tokenizer's, and otherwise None. A cache of several
    positions has each prompt's positions and token ids in `tokens`; padding has the position -1.
    """

    # The index of the labels' original DataFrame, to detect a Series that was sorted since.
    frame_index: pd.Index | None = None
    # Whether the labels' `score` and `mass` came from a readout, and not from the user's frame.
    has_scores = False
    # A notebook shows the repr, since the table of a store would read all of it.
    _ipython_display_: Any = None

    def __init__(
        self,
        values: Mapping[str, Any],
        origin: Origin | None = None,
        n_layers: int = 0,
        first_tokens: Mapping[str, Float[Tensor, "prompt d"]] | None = None,
        *,
        labels: pd.DataFrame | None = None,
        n_vision_layers: int = 0,
        bos: bool | None = None,
        token_info: TokenInfo | None = None,
        tokens: list[Int[Tensor, "2 position"]] | None = None,
    ) -> None:
        self._values = dict(values)
        self.origin = origin
        self.n_layers = n_layers
        self.n_vision_layers = n_vision_layers
        self.bos = bos
        self.token_info = token_info
        self.tokens = tokens
        self.first_tokens = dict(first_tokens or {})
        if not isinstance(labels, pd.DataFrame | None):
            raise CredmechError(f"labels must be a DataFrame, not a {type(labels).__name__}.")
        self.labels = labels_of(labels)
        self.frame_index = None if labels is None else labels.index
        for name, value in self._values.items():
            if labels is not None and len(labels) != len(value):
                raise CredmechError(
                    f"There are {len(labels)} rows of labels for {len(value)} prompts at {name}."
                )

    def __getitem__(self, key: SiteKey) -> Any:
        name = self._name(key)
        if name not in self._values:
            raise KeyError(f"{name} was not cached; this cache holds {self._summary()}.")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Activations({self._summary()})"

    @property
    def table(self) -> pd.DataFrame:
        """A row for each `site` and `prompt`: the mean L2 `norm` of its vectors, and its labels.

        At a site with heads, a vector is one head's. `prompt` counts along the first axis, which
        holds positions after `remove_batch_dim`.
        """
        norms = [
            (name, index, float(rows.float().norm(dim=-1).mean()))
            for name in self
            for index, rows in enumerate(self.by_prompt(name))
        ]
        table = pd.DataFrame(norms, columns=["site", "prompt", "norm"])
        return with_labels(table, self.labels, "prompt")

    def plot(self) -> go.Figure:
        """The mean norm at each site."""
        means = self.table.groupby("site", sort=False)["norm"].mean().reset_index()
        return plots.dots(means, "site", "norm", x_title="Mean norm of a token's or head's vector")

    def by_prompt(self, key: SiteKey) -> Iterator[Tensor]:
        """Each prompt's activations at one site, in order."""
        require_unpadded(self, self._name(key))
        return map(torch.as_tensor, self[key])

    def mean(self, name: SiteKey) -> Float[Tensor, "*d"]:
        """The mean over prompts at one site. Each prompt counts once, however long it is."""
        require_unpadded(self, self._name(name))
        return per_prompt(self[name]).mean(0, dtype=torch.float64).float()

    def first_token(self, name: SiteKey) -> Float[Tensor, "*d"] | float:
        """What the prompts' first tokens add to a site's `mean`, where they are outsize."""
        shares = self.first_tokens.get(self._name(name))
        return 0.0 if shares is None else shares.cpu().mean(0, dtype=torch.float64)

    def where(self, mask: ArrayLike) -> "Activations":
        """The prompts for which `mask` is True, by position: `acts.where(acts.labels.n > 3)`."""
        require_same_order(mask, self.frame_index, self.labels)
        is_kept = as_array(mask)
        if is_kept.dtype != bool or is_kept.ndim != 1:
            raise CredmechError("where takes True or False for each prompt, with none missing.")
        if len(is_kept) != self._count():
            raise CredmechError(f"The mask has {len(is_kept)} values for {self._count()} prompts.")
        if not is_kept.any():
            raise CredmechError("The mask is False for every prompt.")
        kept = np.flatnonzero(is_kept)
        values, first_tokens = self._select(kept)
        labels = None if self.labels is None else self.labels.iloc[kept]
        subset = Activations(
            values, self.origin, self.n_layers, first_tokens, labels=labels,
            n_vision_layers=self.n_vision_layers, bos=self.bos,
            token_info=self.token_info, tokens=self._tokens_of(kept),
        )  # fmt: skip
        subset.frame_index = None if self.frame_index is None else self.frame_index[kept]
        subset.has_scores = self.has_scores
        return subset

    def _fields(self) -> dict[str, Any]:
        return {
            "values": self._values,
            "origin": self.origin and self.origin.to_dict(),
            "n_layers": self.n_layers,
            "first_tokens": self.first_tokens,
            "labels": self.labels,
            "n_vision_layers": self.n_vision_layers,
            "bos": self.bos,
            "token_info": self.token_info,
            "tokens": self.tokens,
        }

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        origin = fields.pop("origin")
        return cls(origin=origin and Origin.from_dict(origin), **fields)

    def _name(self, key: SiteKey) -> str:
        if isinstance(key, tuple):
            kind, layer = key[0], as_whole(key[1], "The layer")
            depth = self.n_vision_layers if Site.of(kind, 0).in_encoder else self.n_layers
            key = Site.of(kind, layer + depth if layer < 0 else layer)
        name = str(key)
        return name if name in self._values else str(site_named(name) or name)

    def _count(self) -> int:
        counts = {len(value) for value in self._values.values()}
        if len(counts) != 1:
            raise CredmechError(f"The sites must hold one number of prompts, not {sorted(counts)}.")
        return counts.pop()

    def _select(self, kept: Int[np.ndarray, " prompt"]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The `values` and `first_tokens` of the kept prompts."""
        values = {
            name: [value[index] for index in kept] if isinstance(value, list) else value[kept]
            for name, value in self._values.items()
        }
        for name, value in values.items():
            # Patterns of one query, [head, key], can be stacked once the prompts are equally long.
            site = site_named(name)
            if site and site.spec.by_key and isinstance(value, list) and value[0].ndim == 2:
                values[name] = stacked(value)
        return values, {name: shares[kept] for name, shares in self.first_tokens.items()}

    def _tokens_of(self, kept: Int[np.ndarray, " prompt"]) -> list[Tensor] | None:
        return self.tokens and [self.tokens[index] for index in kept]

    def _summary(self) -> str:
        names = list(self._values)
        return ", ".join(names if len(names) <= 4 else [*names[:2], "...", names[-1]])


def require_unpadded(acts: Any, name: str) -> None:
    """Refuse the padded batches that `run_with_cache` gives for prompts of different lengths."""
    is_batch = isinstance(acts, Activations) and acts.tokens and torch.is_tensor(acts[name])
    if is_batch and not name.startswith(VISION) and any(t[0].min() < 0 for t in acts.tokens):
        raise CredmechError(
            f"{name} has rows for the padding of a batch, which would count as tokens. Take the "
            "activations with cm.cache, and not with run_with_cache."
        )


def add_scores(acts: Activations, scores: Float[Tensor, "prompt 2"]) -> None:
    """Add a readout's `score` and `mass` as the first columns of the labels."""
    table = pd.DataFrame(scores.numpy(), columns=["score", "mass"]).reset_index(names="prompt")
    acts.labels = with_labels(table, acts.labels, "prompt").drop(columns="prompt")
    acts.has_scores = True


def common_bos(flags: Iterable[bool | None]) -> bool | None:
    """Combine the prompts' `bos` flags: False if any is False, True if all are, otherwise None."""
    distinct = set(flags)
    if False in distinct:
        return False
    return True if distinct == {True} else None


def site_named(name: str) -> Site | None:
    """The site with that full name, or None for a name that the user made up."""
    try:
        return Site.parse(name)
    except CredmechError:
        return None


def stacked(values: list[Tensor]) -> Tensor | list[Tensor]:
    """Stack the tensors if their shapes agree, which attention patterns' need not."""
    return torch.stack(values) if len({value.shape for value in values}) == 1 else values


def require_same_shape(a: Tensor, b: Tensor) -> None:
    """Raise unless two prompts' activations can be averaged."""
    if a.shape != b.shape:
        raise CredmechError(
            f"These prompts' activations differ in width, {a.shape[-1]} and {b.shape[-1]}, so they "
            "have no mean. A pattern is as wide as its prompt is long: use prompts of one length, "
            "or `attention`, which sums over named keys."
        )


def per_prompt(value: Tensor | list[Tensor]) -> Float[Tensor, "prompt *d"]:
    """One row per prompt from a cached value, on the CPU, as the mean over its positions."""
    if isinstance(value, list):
        means = [rows.cpu().mean(0, dtype=torch.float64).float() for rows in value]
        for mean in means:
            require_same_shape(means[0], mean)
        return torch.stack(means)
    return torch.as_tensor(value).cpu()


def outsize_limit(rows: Float[Tensor, "n *d"]) -> float:
    """The norm above which a first token is outsize, given the activations of later tokens."""
    return _OUTSIZE * float(rows.flatten(1).norm(dim=1).median())


def is_outsize(rows: Float[Tensor, "n *d"], limit: float) -> Bool[Tensor, " n"]:
    """Whether each row's norm is above the limit."""
    return rows.flatten(1).norm(dim=1) > limit


def outsize_share(
    name: str, rows: Float[Tensor, "position *d"], first_position: int
) -> Tensor | None:
    """What an outsize first token adds to the mean of a prompt's rows, or None if there is none.

    Attention heads and the image encoder's patches are never taken to have one.
    """
    if first_position or len(rows) < 2 or rows.ndim > 2 or name.startswith(VISION):
        return None
    return rows[0].double() / len(rows) if is_outsize(rows[:1], outsize_limit(rows[1:])) else None


def without_outsize(name: str, rows: Float[Tensor, "position *d"]) -> Float[Tensor, "kept *d"]:
    """A prompt's rows from position 0, without the first if it is outsize."""
    return rows if outsize_share(name, rows, first_position=0) is None else rows[1:]


def record_share(
    first_tokens: dict[str, Tensor], name: str, index: int, count: int, share: Tensor | None
) -> None:
    """Write a prompt's `outsize_share` into a `[count, d]` tensor for its site, made on demand."""
    if share is not None:
        if name not in first_tokens:
            first_tokens[name] = torch.zeros(count, len(share))
        first_tokens[name][index] = share
