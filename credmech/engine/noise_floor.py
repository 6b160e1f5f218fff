"""The noise floor of a call in low precision: how far rounding can move its mean differences.

A few prompts are scored again with their inputs dithered. Each gets two dithered copies of its
prefix, and several draws at the tokens that are read, which cost little and carry most noise.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from credmech.engine.engine import Engine
from credmech.engine.jobs import Job
from credmech.engine.noise import FIRST_INPUT, Dither
from credmech.engine.rows import Outcome, Placed, Row, reading_row, total_of
from credmech.model.encoding import Encoded
from credmech.readouts import Reading

_DRAWS = 4
"""For each copy of a prefix."""
_MOST_MEASURED, _ONE_IN = 4, 8
"""How many of a call's prompts are measured."""
_STANDARD_DEVIATIONS = 3
_SHARED = 0.25
"""The share of the variance that all prompts are taken to have in common, so that no mean loses
it: weights and rotary angles round alike for all of them."""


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
        variance = sum(self._variances.values()) / len(self._variances)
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
            one, other = total_of(readings, outcomes[len(rows) :])[:, 0].double().chunk(2)
            self._variances[index] = float(torch.mean((one[:, None] - other) ** 2) / 2)
        elif is_due:
            self._variances[index] = math.nan
        return outcomes[: len(rows)]


def noise_note(floor: float | None) -> str:
    """What a figure or a result's repr says of its noise floor."""
    if floor is None:
        return ""
    return "noise floor not measured" if math.isnan(floor) else f"noise floor ±{floor:.2g}"


def _dithered(prompt: Encoded, readings: Sequence[Reading], eps: float) -> list[Row]:
    last = len(prompt.ids) - 1
    # Rows of one prompt are cut at one place. These are prompts of their own.
    copies = [(replace(prompt), Dither(eps, seed)) for seed in range(2)]
    rows = []
    for reading in readings:
        read = range(last, last + 1 + len(reading.reply))
        for place, (copy, dither) in enumerate(copies):
            before = [Placed(FIRST_INPUT, range(last), dither)] if last else []
            for draw in range(_DRAWS):
                own = Placed(FIRST_INPUT, read, Dither(eps, 2 + place * _DRAWS + draw))
                rows.append(reading_row(copy, reading, [*before, own]))
    return rows
