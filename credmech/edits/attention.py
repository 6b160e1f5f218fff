"""Edits of what queries attend to."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from credmech.edits.edit import Edit
from credmech.edits.ops import Op
from credmech.errors import CredmechError
from credmech.positions import At, frozen
from credmech.sites import VISION, Site

Part = Literal["decoder", "vision"]
Numbers = int | Iterable[int] | None


@dataclass(frozen=True, eq=False, repr=False)
class Reweigh(Op):
    """Multiply the attention on an edit's keys by `factor`, and renormalise: add its logarithm."""

    factor: float
    heads: tuple[int, ...] | None = None

    def at_keys(
        self, scores: Float[Tensor, "n head key"], is_key: Bool[Tensor, "n key"]
    ) -> Float[Tensor, "n head key"]:
        """The new scores."""
        chosen = is_key[:, None]
        if self.heads is not None:
            is_head = [head in self.heads for head in range(scores.shape[1])]
            chosen = chosen & torch.tensor(is_head, device=scores.device)[:, None]
        if not self.factor:
            return scores.masked_fill(chosen, -math.inf)
        return scores + math.log(self.factor) * chosen


def block_attention(
    queries: At, keys: At, *, layers: Numbers = None, heads: Numbers = None, part: Part = "decoder"
) -> Edit:
    """Keep `queries` from attending to `keys`; the rest of their attention is renormalised.

    Both are positions, as in `at=`. `"last"` is the prompt's last token, so use
    `["last", "generated"]` for a whole reply. A query with no key left attends to nothing.

    Args:
        layers: All by default.
        heads: All by default; they are the same in each of `layers`.
        part: `"vision"` for the attention within the image encoder.
    """
    return scale_attention(0.0, queries, keys, layers=layers, heads=heads, part=part)


def scale_attention(
    factor: float,
    queries: At,
    keys: At,
    *,
    layers: Numbers = None,
    heads: Numbers = None,
    part: Part = "decoder",
) -> Edit:
    """Multiply the attention of `queries` on `keys` by `factor`, and renormalise.

    The other arguments are those of `block_attention`.
    """
    if not 0 <= factor < math.inf:
        raise CredmechError(f"Attention is scaled by a finite factor of 0 or more, not {factor}.")
    op = Reweigh(float(factor), numbers("heads", heads))
    chosen = None if isinstance(layers, str) and layers == "all" else numbers("layers", layers)
    site = Site(kind_in(part, "attn_scores"), 0)
    return Edit(site, frozen(queries), (op,), chosen or "all", keys=frozen(keys))


def kind_in(part: Part, kind: str) -> str:
    """A kind of site in the decoder or the image encoder."""
    if part not in ("decoder", "vision"):
        raise CredmechError(f'part is "decoder" or "vision", not {part!r}.')
    return VISION + kind if part == "vision" else kind
