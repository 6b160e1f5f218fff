"""Cached activations, by site."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.model.origin import Origin
from credmech.sites import Site

OUTSIZE = 4
"""Times the median token's length. Where a first token is an attention sink, it is 10 to 100."""


class Activations(Mapping[str, Any]):
    """Look up by full name, or as `acts["resid_post", 3]`; negative layers count from the end.

    A value is a tensor with one row per prompt, or a list with one tensor per prompt.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        origin: Origin | None = None,
        n_layers: int = 0,
        first_token: Mapping[str, Tensor] | None = None,
    ) -> None:
        self._values = dict(values)
        self.origin = origin
        self.n_layers = n_layers
        self._first_token = dict(first_token or {})

    def __getitem__(self, key: str | Site | tuple[str, int]) -> Any:
        if isinstance(key, tuple):
            kind, layer = key
            key = Site(kind, layer + self.n_layers if layer < 0 else layer)
        name = str(key)
        if name not in self._values:
            raise KeyError(f"{name} was not cached; this cache holds {self._summary()}.")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Activations({self._summary()})"

    def mean(self, name: str) -> Float[Tensor, "*d"]:
        """The mean over prompts at one site. Each prompt counts once, however long it is."""
        return per_prompt(self[name]).mean(0, dtype=torch.float64).float()

    def first_token(self, name: str) -> Float[Tensor, "*d"] | float:
        """What outsize activations at position 0 add to a site's `mean`."""
        return self._first_token.get(name, 0.0)

    def _summary(self) -> str:
        names = list(self._values)
        return ", ".join(names if len(names) <= 4 else [*names[:2], "...", names[-1]])


def per_prompt(value: Tensor | list[Tensor]) -> Float[Tensor, "prompt *d"]:
    """One row per prompt from a cached value, taking the mean over a prompt's positions."""
    if isinstance(value, list):
        return torch.stack([rows.mean(0, dtype=torch.float64).float() for rows in value])
    return torch.as_tensor(value)


def outsize_share(rows: Float[Tensor, "position *d"], first_position: int) -> Tensor | float:
    """What a prompt's first token adds to the mean of its rows, if it dwarfs the others.

    That happens in the stream, not in heads.
    """
    if first_position or len(rows) < 2 or rows.ndim > 2:
        return 0.0
    lengths = rows.flatten(1).norm(dim=1)
    return rows[0].double() / len(rows) if lengths[0] > OUTSIZE * lengths[1:].median() else 0.0
