"""The noise floor of a call in low precision: how far rounding can move its mean differences.

After the call, a few of its rows are scored again several times, with rounding-sized noise added to
their last tokens.

A difference of logits is about as noisy in any row. A probability is not, nor its logarithm: a
confident answer's hardly moves. So for those, rows are taken from across the call's scores.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from jaxtyping import Float
from torch import Tensor

from credmech.engine.rows import Job, PlacedEdit, Row, score_and_mass
from credmech.engine.verify.noise import FIRST_INPUT, Dither
from credmech.readouts import LogitDiff, Readout
from credmech.readouts.readings import Reading

_DRAWS, _LAST_TOKENS = 8, 32
_STANDARD_DEVIATIONS = 3
_VARIANCE_FACTOR = 2
"""The true variance divided by that of the draws. They miss the rounding of earlier tokens, images,
weights and rotary angles. experiments/benchmarks/noise_floor.py holds this against fp32."""
_SHARED = 0.25
"""The share of the variance that prompts are taken to have in common, so that no mean loses it."""


@dataclass(frozen=True)
class _ScoredPrompt:
    """One prompt under one condition, with a row for each reading. The highest `rank` is kept."""

    rank: float
    readings: Sequence[Reading]
    rows: Callable[[], list[Row]]


class NoiseFloor:
    """Jobs give it their scores. After `Work.run`, `value` is None in fp32, and NaN under hooks."""

    def __init__(self, readout: Readout) -> None:
        self.value: float | None = None
        self._is_linear = isinstance(readout, LogitDiff)
        self._kept: dict[str, _ScoredPrompt] = {}

    def add_scores(
        self,
        readings: Sequence[Reading],
        scores: Float[Tensor, " condition"],
        rows_of: Callable[[int], list[Row]],
    ) -> None:
        """Note a prompt's scores. `rows_of(condition)` gives the rows behind one."""
        low, high = map(float, scores.aminmax())
        middle = (scores - (low + high) / 2).abs().argmin()
        picks = {
            "lowest": (-low, scores.argmin()),
            "highest": (high, scores.argmax()),
            "middle of the widest range": (high - low, middle),
        }
        for name, (rank, condition) in picks.items():
            if name not in self._kept or rank > self._kept[name].rank:
                self._kept[name] = _ScoredPrompt(rank, readings, partial(rows_of, int(condition)))

    @property
    def has_scores(self) -> bool:
        return bool(self._kept)

    def measure(self, eps: float, n_prompts: int) -> Job[float]:
        """The floor for a mean over `n_prompts`, in a precision whose rounding is `eps`."""
        lowest = self._kept["lowest"]
        unedited = [replace(row, edits=()) for row in lowest.rows()]
        chosen = [(lowest.readings, unedited)]
        for scored in () if self._is_linear else self._kept.values():
            rows = scored.rows()
            edits = [edit for row in rows for edit in row.edits]
            is_chosen = not edits and rows[0].prompt is unedited[0].prompt
            if not is_chosen and not any(edit.op.function for edit in edits):
                chosen.append((scored.readings, rows))
        variance = 0.0
        for readings, rows in chosen:
            outcomes = yield [_dithered(row, eps, seed) for row in rows for seed in range(_DRAWS)]
            scores = score_and_mass(readings, outcomes)[:, 0].double()
            variance = max(_VARIANCE_FACTOR * float(scores.var()), variance)
        of_a_mean = _SHARED + (1 - _SHARED) / n_prompts
        return _STANDARD_DEVIATIONS * math.sqrt(2 * variance * of_a_mean)


def noise_note(floor: float | None) -> str:
    """What a figure or a result's repr says of its noise floor."""
    if floor is None:
        return ""
    return "noise floor not measured" if math.isnan(floor) else f"noise floor ±{floor:.2g}"


def noise_title(quantity: str, floor: float | None) -> str:
    """A figure's title, with its noise floor if it has one."""
    return quantity if floor is None else f"{quantity}\n({noise_note(floor)})"


def _dithered(row: Row, eps: float, seed: int) -> Row:
    """The tokens before the last few stay as they are, so that all draws share them."""
    prompt, length = row.prompt, len(row.prompt.ids)
    after_images = 0 if prompt.image_key is None else min(prompt.first_split, length - 1)
    start = max(length - _LAST_TOKENS, after_images)
    dithers = [PlacedEdit(FIRST_INPUT, range(start, len(row.ids)), Dither(eps, seed))]
    for edit in row.edits:
        late = [] if edit.site.in_encoder else [p for p in edit.positions if p >= start]
        if late and edit.op.without_selection.overwrites and not edit.site.spec.by_key:
            # What is written in has been rounded in each block below, as in a random walk.
            walked = Dither(eps * math.sqrt(edit.site.layer + 1), _DRAWS + seed)
            dithers.append(PlacedEdit(edit.site, late, walked))
    return replace(row, edits=[*row.edits, *dithers], taps=())
