"""The noise floor of a call in low precision: how far rounding can move its mean differences.

After the call, a few of its rows are scored again several times, with their last tokens dithered.
A difference of logits is about as noisy in any row. A probability is not, nor its logarithm: a
confident answer's hardly moves. So for those, rows are taken from across the call's scores.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.edits.ops import Replace
from credmech.engine.engine import Engine
from credmech.engine.jobs import Result, Work
from credmech.engine.rows import Placed, Row, total_of
from credmech.engine.run.images import IMAGE_BYTES
from credmech.engine.verify.noise import FIRST_INPUT, Dither
from credmech.model.inputs.image_cache import ImageMemory
from credmech.readouts import LogitDiff, Readout
from credmech.readouts.readings import Reading

_DRAWS, _LAST_TOKENS = 8, 32
_STANDARD_DEVIATIONS = 3
_UNSEEN = 2
"""The whole variance over what the draws show. They miss the rounding of earlier tokens, images,
weights and rotary angles. experiments/benchmarks/noise_floor.py holds this against fp32."""
_SHARED = 0.25
"""The share of the variance that prompts are taken to have in common, so that no mean loses it."""


@dataclass(frozen=True)
class _Scored:
    """One prompt under one condition, with a row for each reading. The highest `rank` is kept."""

    rank: float
    readings: Sequence[Reading]
    rows: Callable[[], list[Row]]


class NoiseFloor:
    """Jobs tell it their scores. After `run`, `value` is None in fp32, and NaN if out of reach."""

    def __init__(self, readout: Readout) -> None:
        self.value: float | None = None
        self._is_linear = isinstance(readout, LogitDiff)
        self._kept: dict[str, _Scored] = {}

    def see(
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
                self._kept[name] = _Scored(rank, readings, partial(rows_of, int(condition)))

    def run(self, work: Work[Result]) -> list[Result]:
        """The work's results, which the measurement leaves as they are."""
        anatomy, memory = work.model.anatomy, ImageMemory(IMAGE_BYTES)
        with anatomy.turn(), torch.inference_mode(False):
            results = work.run(memory)
            if self._kept and anatomy.precision.is_low:
                self.value = self._measure(work.engine(memory), work.n_distinct)
        return results

    def _measure(self, engine: Engine, n_prompts: int) -> float:
        if engine.opaque.anywhere:  # A hook that records would take these rows for the user's.
            return math.nan
        lowest = self._kept["lowest"]
        unedited = [replace(row, edits=()) for row in lowest.rows()]
        chosen = [(lowest.readings, unedited)]
        for scored in () if self._is_linear else self._kept.values():
            rows = scored.rows()
            edits = [edit for row in rows for edit in row.edits]
            is_chosen = not edits and rows[0].prompt is unedited[0].prompt
            if not is_chosen and not any(edit.op.function for edit in edits):
                chosen.append((scored.readings, rows))
        variance = _UNSEEN * max(_variance(engine, readings, rows) for readings, rows in chosen)
        of_a_mean = _SHARED + (1 - _SHARED) / n_prompts
        return _STANDARD_DEVIATIONS * math.sqrt(2 * variance * of_a_mean)


def noise_note(floor: float | None) -> str:
    """What a figure or a result's repr says of its noise floor."""
    if floor is None:
        return ""
    return "noise floor not measured" if math.isnan(floor) else f"noise floor ±{floor:.2g}"


def noise_title(quantity: str, floor: float | None) -> str | None:
    """A title for a figure that needs none in fp32."""
    return None if floor is None else f"{quantity} ({noise_note(floor)})"


def _variance(engine: Engine, readings: Sequence[Reading], rows: list[Row]) -> float:
    eps = engine.precision.eps
    draws = [_dithered(row, eps, seed) for row in rows for seed in range(_DRAWS)]
    return float(total_of(readings, engine.run(draws))[:, 0].double().var())


def _dithered(row: Row, eps: float, seed: int) -> Row:
    """The tokens before the last few stay as they are, so that all draws share them."""
    prompt, length = row.prompt, len(row.prompt.ids)
    after_images = 0 if prompt.image_key is None else min(prompt.first_cut, length - 1)
    start = max(length - _LAST_TOKENS, after_images)
    dithers = [Placed(FIRST_INPUT, range(start, len(row.ids)), Dither(eps, seed))]
    for edit in row.edits:
        late = [] if edit.site.in_encoder else [p for p in edit.positions if p >= start]
        if late and isinstance(edit.op.without_selection, Replace) and not edit.site.spec.by_key:
            # What is written in has been rounded in each block below, as in a random walk.
            walked = Dither(eps * math.sqrt(edit.site.layer + 1), _DRAWS + seed)
            dithers.append(Placed(edit.site, late, walked))
    return replace(row, edits=[*row.edits, *dithers], taps=())
