"""Edits of what queries attend to."""

import math
from dataclasses import dataclass
from typing import Literal

from jaxtyping import Bool, Float
from torch import Tensor

from credmech.arguments import Indices, as_layers, as_real
from credmech.edits.edit import Edit
from credmech.edits.monitor import Gate
from credmech.edits.ops import Op
from credmech.edits.selection import Selection
from credmech.errors import CredmechError
from credmech.positions import At, as_at, parts_of
from credmech.sites import VISION, Site

Part = Literal["decoder", "vision"]


@dataclass(frozen=True, eq=False, repr=False)
class Reweigh(Op):
    """Multiply the attention on an edit's keys by `factor`, and renormalise: add its logarithm."""

    digest_tag = "Reweigh"
    any_width = True

    factor: float
    heads: Selection | None = None

    def at_keys(
        self, scores: Float[Tensor, "n head key"], is_key: Bool[Tensor, "n key"]
    ) -> Float[Tensor, "n head key"]:
        head_scores, chosen = self.heads.read(scores) if self.heads else scores, is_key[:, None]
        if self.factor:
            head_scores = head_scores + math.log(self.factor) * chosen
        else:
            head_scores = head_scores.masked_fill(chosen, -math.inf)
        return self.heads.write(scores, head_scores) if self.heads else head_scores

    def __repr__(self) -> str:
        return f"Reweigh(factor={self.factor})"


def block_attention(
    queries: At,
    keys: At,
    *,
    layers: Indices = None,
    heads: Indices = None,
    part: Part = "decoder",
    when: Gate | None = None,
) -> Edit:
    """Keep `queries` from attending to `keys`; the rest of their attention is renormalised.

    Both are positions, as in `at=`. `"last"` is the prompt's last token, so use
    `["last", "generated"]` for a whole reply. A query with no key left attends to nothing.

    Args:
        layers: All by default.
        heads: All by default; they are the same in each of `layers`.
        part: `"vision"` for the attention within the image encoder.
        when: A gate, which is read at each query.
    """
    return scale_attention(0.0, queries, keys, layers=layers, heads=heads, part=part, when=when)


def scale_attention(
    factor: float,
    queries: At,
    keys: At,
    *,
    layers: Indices = None,
    heads: Indices = None,
    part: Part = "decoder",
    when: Gate | None = None,
) -> Edit:
    """Multiply the attention of `queries` on `keys` by `factor`, and renormalise.

    The other arguments are those of `block_attention`.
    """
    factor, queries, keys = as_real(factor, "factor", 0), as_at(queries), as_at(keys)
    site = Site(kind_in(part, "attn_scores"), 0)
    images = [
        {getattr(position, "image", None) for position in parts_of(at)} for at in (queries, keys)
    ]
    if part == "vision" and None not in images[0] | images[1] and not images[0] & images[1]:
        raise CredmechError("Within the image encoder, no image attends to another.")
    selection = Selection.at(site, heads, None)
    ops, chosen = (Reweigh(factor, selection),), as_layers(layers) or "all"
    return Edit(site, queries, ops, chosen, keys=keys, selection=selection, when=when)


def kind_in(part: Part, kind: str) -> str:
    """A kind of site in the decoder or the image encoder."""
    if part not in ("decoder", "vision"):
        raise CredmechError(f'part is "decoder" or "vision", not {part!r}.')
    return VISION + kind if part == "vision" else kind
