"""The noise floor of a call in low precision: how far rounding can move its mean differences.

A row is scored again several times, with rounding-sized noise added to its last token. Those draws
share all earlier tokens, and run beside the call's own rows where a job lets them.

A difference of logits is about as noisy in any row. A probability is not, nor its logarithm: a
confident answer's hardly moves. So for those, further rows are taken from across the call's scores.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.engine.rows import Job, LensRow, PlacedEdit, Row, RowOutcome, score_and_mass
from credmech.engine.verify.noise import FIRST_INPUT, Dither
from credmech.readouts import Choice, LogitDiff, Readout
from credmech.readouts.readings import Reading

_DRAWS = 8
_STANDARD_DEVIATIONS = 3
_VARIANCE_FACTOR = 6
"""The true variance divided by that of the draws. They miss the rounding of earlier tokens, images,
weights and rotary angles. experiments/benchmarks/noise_floor.py holds this against fp32."""
_SHARED = 0.25
"""The share of the variance that prompts are taken to have in common, so that no mean loses it."""


@dataclass(frozen=True, eq=False)
class _ScoredPrompt:
    """One prompt under one condition, with a row for each reading."""

    score: float
    readings: Sequence[Reading]
    rows: Callable[[], list[Row]]


class NoiseFloor:
    """`Work.run` starts it in low precision, jobs give it their scores, and it is then measured."""

    def __init__(self, readout: Readout | None) -> None:
        self.n_prompts = 1
        self._eps: float | None = None
        self._can_draw = False
        self._is_linear = isinstance(readout, LogitDiff)
        # An accuracy does not move at all, until it jumps.
        self._is_smooth = not (isinstance(readout, Choice) and readout.score == "accuracy")
        self._kept: dict[str, _ScoredPrompt] = {}
        self._drawn: set[tuple[object, ...]] = set()
        self._variance = torch.zeros((), dtype=torch.float64)

    def start(self, eps: float, n_prompts: int, *, can_draw: bool) -> None:
        """Get ready for a call whose roundings have the size `eps`."""
        self._eps, self.n_prompts, self._can_draw = eps, n_prompts, can_draw and self._is_smooth

    @property
    def value(self) -> float | None:
        """The floor for the call's means: None in fp32 or with no scores, and NaN under hooks."""
        floor = self.of_mean(self.n_prompts)
        return None if floor is None else float(floor)

    def of_mean(self, n_prompts: int) -> Float[Tensor, "*layer"] | None:
        """The floor for a difference of two means over this many prompts; by layer in a lens."""
        if not self._kept:
            return None
        variance = self._variance if self._can_draw else self._variance * math.nan
        share = _SHARED + (1 - _SHARED) / n_prompts
        return (_STANDARD_DEVIATIONS * (2 * _VARIANCE_FACTOR * variance * share).sqrt()).float()

    def run_with_draws(
        self, rows: list[Row], readings: Sequence[Reading], baseline: Sequence[Row]
    ) -> Job[list[RowOutcome]]:
        """Run a prompt's `rows`. The first to come here takes the draws along, to share its work.

        `baseline` has a row of that prompt for each reading, with the edits that all rows have.
        """
        if self._drawn or not self._can_draw:
            return (yield rows)
        outcomes = yield [*rows, *self._draws(readings, baseline)]
        self._add_draws(readings, outcomes[len(rows) :])
        return outcomes[: len(rows)]

    def add_scores(
        self,
        readings: Sequence[Reading],
        scores: Float[Tensor, " condition"],
        rows_of: Callable[[int], list[Row]],
    ) -> None:
        """Note a prompt's scores. `rows_of(condition)` gives the rows behind one."""
        if self._eps is None:
            return
        kept = self._kept
        low, high = map(float, scores.aminmax())
        if kept:
            low, high = min(low, kept["lowest"].score), max(high, kept["highest"].score)
        targets = {"lowest": low, "highest": high, "middle": (low + high) / 2}
        candidates = list(kept.values())
        for condition in {int((scores - target).abs().argmin()) for target in targets.values()}:
            rows = partial(rows_of, condition)
            candidates.append(_ScoredPrompt(float(scores[condition]), readings, rows))
        for name, target in targets.items():
            distances = [abs(candidate.score - target) for candidate in candidates]
            kept[name] = candidates[distances.index(min(distances))]

    def measure(self) -> Job[None]:
        """Run the draws that are still needed, now that all scores are known."""
        if not (self._kept and self._can_draw):
            return
        kept = dict.fromkeys(self._kept.values())
        candidates = [(scored.readings, scored.rows()) for scored in kept]
        if not self._drawn:  # No job took draws along.
            readings, rows = candidates[0]
            candidates.insert(0, (readings, [replace(row, edits=()) for row in rows]))
        elif self._is_linear:
            return
        wanted = candidates[:1] if self._is_linear else candidates
        draws = [(readings, self._draws(readings, rows)) for readings, rows in wanted]
        if all_rows := [row for _, rows in draws for row in rows]:
            outcomes = iter((yield all_rows))
            for readings, rows in draws:
                if rows:
                    self._add_draws(readings, list(islice(outcomes, len(rows))))

    def _draws(self, readings: Sequence[Reading], rows: Sequence[Row]) -> list[Row]:
        """The draws of these rows, unless they were made before. A user's function is left out."""
        assert self._eps is not None
        if any(edit.op.function for row in rows for edit in row.edits):
            rows = [replace(row, edits=()) for row in rows]
        if (key := (rows[0].prompt, *rows[0].edits)) in self._drawn:
            return []
        self._drawn.add(key)
        pairs = zip(rows, readings, strict=True)
        rows = [replace(row, reduce=reading.without_mass().reduce) for row, reading in pairs]
        return [_dithered(row, self._eps, seed) for row in rows for seed in range(_DRAWS)]

    def _add_draws(self, readings: Sequence[Reading], outcomes: Sequence[RowOutcome]) -> None:
        scores = score_and_mass(readings, outcomes)[..., 0].double()
        self._variance = torch.fmax(self._variance, scores.var(0))


def noise_note(floor: float | None) -> str:
    """What a figure or a result's repr says of its noise floor."""
    if floor is None:
        return ""
    return "noise floor not measured" if math.isnan(floor) else f"noise floor ±{floor:.2g}"


def noise_title(quantity: str, floor: float | None) -> str:
    """A figure's title, with its noise floor if it has one."""
    return quantity if floor is None else f"{quantity}\n({noise_note(floor)})"


def _dithered(row: Row, eps: float, seed: int) -> Row:
    start = row.reads[0]
    dithers = [PlacedEdit(FIRST_INPUT, range(start, row.reads[-1] + 1), Dither(eps, seed))]
    for edit in row.edits:
        late = [] if edit.site.in_encoder else [p for p in edit.positions if p >= start]
        if late and edit.op.without_selection.overwrites and not edit.site.spec.by_key:
            # What is written in has been rounded in each block below, as in a random walk.
            walked = Dither(eps * math.sqrt(edit.site.layer + 1), _DRAWS + seed)
            dithers.append(PlacedEdit(edit.site, late, walked))
    return replace(
        row, edits=[*row.edits, *dithers], taps=row.taps if isinstance(row, LensRow) else ()
    )
