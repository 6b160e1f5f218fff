"""Rounding noise: how far a row's outputs move when all its sums are rounded another way.

It is measured by moving each input of the first block by about one unit in its last place. That is
as small as one rounding error, and changes all later roundings, an expert's routing included.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.edits.ops import Op, Ranks, Vectors
from credmech.engine.rows import PlacedEdit, Row, RowOutcome
from credmech.model.hooks.precision import Precision
from credmech.sites import Site
from credmech.transfers import CPU, move_together, upload

Plain = Callable[[Row], RowOutcome]
Distance = Float[Tensor, "2"]
"""Between two outcomes, in units of the tolerance: the mean over positions, and the largest."""

FIRST_INPUT = Site("resid_pre", 0)
_PATTERNS = 1021
"""How many tokens in a row are dithered differently."""
_FP32 = 5e-5
"""The tolerance in fp32, as a share of the largest value."""
_ROUNDINGS = 2
"""And in low precision, in units of eps × the values' spread."""
_DRAWS = 8
_MARGIN = 1.5
"""An exact shortcut is one more draw of the noise, so it may well exceed the largest of a few."""


@dataclass(frozen=True, eq=False, repr=False)
class Dither(Op):
    """h (1 + eps u), with each u uniform in ±1. It follows from the seed and the token's rank."""

    digest_tag = "Dither"

    eps: float
    seed: int

    def flat(self, rows: Vectors, ranks: Ranks) -> Vectors:
        generator, width = torch.Generator().manual_seed(self.seed), rows.shape[1]
        draws = torch.rand(width + _PATTERNS, generator=generator, device="cpu")
        patterns = upload(draws, rows.device).unfold(0, width, 1)
        u = 2 * patterns[upload(ranks % _PATTERNS, rows.device)] - 1
        return rows + self.eps * u * rows


def distance(a: RowOutcome, b: RowOutcome, precision: Precision) -> Distance:
    """How far the logits and activations of `a` lie from those of `b`."""
    pairs: list[tuple[Tensor, Tensor]] = list(
        zip(move_together(a.taps, CPU), move_together(b.taps, CPU), strict=True)
    )
    if a.sample is not None and b.sample is not None:
        pairs.append((a.sample, b.sample))
    ratios = []
    for values_a, values_b in pairs:
        ruled_out = values_a.isneginf() & values_b.isneginf()
        values_a, values_b = values_a.masked_fill(ruled_out, 0), values_b.masked_fill(ruled_out, 0)
        change, values = (values_a - values_b).flatten(1), values_b.flatten(1)
        if precision.is_low:
            # Low precision moves single values far, so compare root mean squares. A shift of all
            # logits together changes no probability.
            tolerance = _ROUNDINGS * precision.eps * values.std(-1, correction=0)
            ratios.append(change.std(-1, correction=0) / (tolerance + 1e-6))
        else:
            ratios.append(change.abs().amax(-1) / (_FP32 * values.abs().amax(-1) + 1e-6))
    by_position = torch.cat(ratios or [torch.zeros(1)])
    mean_and_max = torch.stack([by_position.mean(), by_position.max()])
    return mean_and_max.masked_fill(mean_and_max.isnan(), torch.inf)


class Noise:
    """The largest distance of the plain path from itself, over the rows measured so far."""

    def __init__(self, plain: Plain, precision: Precision) -> None:
        self.plain = plain
        self.precision = precision
        self.largest = torch.zeros(2)
        self._seeds = count()

    def excess(self, observed: Distance) -> float:
        """A distance in units of what the tolerance or the noise explains."""
        return float((observed / (_MARGIN * self.largest).clamp(min=1)).max())

    def explains(self, observed: Distance, row: Row, twin: RowOutcome) -> bool:
        """Measure a row, whose plain outcome is `twin`, until the noise explains a distance."""
        for _ in range(_DRAWS):
            if self.excess(observed) <= 1:
                return True
            again = self.plain(self._dithered(row))
            if (moved := distance(again, twin, self.precision)).isfinite().all():
                self.largest = self.largest.maximum(moved)
        return self.excess(observed) <= 1

    def _dithered(self, row: Row) -> Row:
        """Also after each edit, which may have written over the first dither."""
        edited = (edit.site for edit in row.edits if not edit.site.in_encoder)
        edited = (site for site in edited if not site.spec.is_computed)
        sites = dict.fromkeys([FIRST_INPUT, *edited])
        dither, tokens = Dither(self.precision.eps, next(self._seeds)), range(len(row.ids))
        return replace(
            row, edits=[*row.edits, *(PlacedEdit(site, tokens, dither) for site in sites)]
        )
