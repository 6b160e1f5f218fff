"""The noise floor of a call in low precision: how far rounding can move its mean differences.

A few prompts are scored again several times, with their last tokens dithered. The tokens before
those run once, so the cost does not grow with a prompt's length.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from credmech.engine.engine import Engine
from credmech.engine.jobs import Job
from credmech.engine.noise import FIRST_INPUT, Dither
from credmech.engine.rows import Outcome, Placed, Row, reading_row, total_of
from credmech.model.encoding import Encoded
from credmech.readouts import Reading

_DRAWS, _LAST_TOKENS = 8, 32
_MOST_MEASURED, _ONE_IN = 4, 8
"""How many of a call's prompts are measured."""
_STANDARD_DEVIATIONS = 3
_UNSEEN = 2
"""The whole variance over what the draws show. They miss the rounding of earlier tokens, images,
weights and rotary angles. experiments/benchmarks/noise_floor.py holds this against fp32."""
_SHARED = 0.25
"""The share of the variance that prompts are taken to have in common, so that no mean loses it."""


class NoiseFloor:
    """Measures beside a call's own rows. `value` is None in fp32, and NaN if it cannot be had."""

    def __init__(self, n_prompts: int) -> None:
        count = min(_MOST_MEASURED, math.ceil(n_prompts / _ONE_IN))
        self._chosen = {place * n_prompts // count for place in range(count)}
        self._variances: dict[int, float] = {}
        self._distinct: set[int] = set()

    @property
    def value(self) -> float | None:
        """A bound on the rounding in a difference between two means of scores over the prompts."""
        if not self._variances:
            return None
        variance = _UNSEEN * sum(self._variances.values()) / len(self._variances)
        of_a_mean = _SHARED + (1 - _SHARED) / len(self._distinct)
        return _STANDARD_DEVIATIONS * math.sqrt(2 * variance * of_a_mean)

    def beside(
        self,
        engine: Engine,
        index: int,
        prompt: Encoded,
        readings: Sequence[Reading],
        rows: list[Row],
    ) -> Job[list[Outcome]]:
        """Run a prompt's rows. If it is one of those measured, its dithered rows run with them."""
        is_due = engine.precision.is_low and index in self._chosen
        # A hook that records would take dithered rows for the user's prompts.
        is_measured = is_due and not engine.opaque.anywhere
        dithered = _dithered(prompt, readings, engine.precision.eps) if is_measured else []
        outcomes = yield [*rows, *dithered]
        self._distinct.add(hash((prompt.ids, prompt.image_key)))
        if is_measured:
            scores = total_of(readings, outcomes[len(rows) :])[:, 0]
            self._variances[index] = float(scores.double().var())
        elif is_due:
            self._variances[index] = math.nan
        return outcomes[: len(rows)]


def noise_note(floor: float | None) -> str:
    """What a figure or a result's repr says of its noise floor."""
    if floor is None:
        return ""
    return "noise floor not measured" if math.isnan(floor) else f"noise floor ±{floor:.2g}"


def _dithered(prompt: Encoded, readings: Sequence[Reading], eps: float) -> list[Row]:
    length = len(prompt.ids)
    after_images = 0 if prompt.image_key is None else min(prompt.first_cut, length - 1)
    start = max(length - _LAST_TOKENS, after_images)
    # All rows of one prompt are cut at one place, so these get a prompt of their own.
    copy, dithers = replace(prompt), [Dither(eps, seed) for seed in range(_DRAWS)]
    rows = []
    for reading in readings:
        tokens = range(start, length + len(reading.reply))
        rows += [reading_row(copy, reading, [Placed(FIRST_INPUT, tokens, d)]) for d in dithers]
    return rows
