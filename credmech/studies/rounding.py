"""A study's noise floor in low precision: measured once, saved, and held against its verdicts."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import credmech as cm
from credmech.prompts import Prompts
from credmech.report import Verdict
from credmech.report.prose import Prose
from credmech.stats import Interval
from credmech.store.files import PathLike
from credmech.store.runs import read_run
from credmech.study import StudyRun

N_PROMPTS = 4
"""A floor is for means over this many prompts. That of a larger mean is at most a quarter lower."""
NOTE = "noise-floor"
_PROSE = Prose("studies/templates/rounding.j2")


def record(run: StudyRun, prompts: Prompts, readout: cm.LogitDiff, note: str = NOTE) -> None:
    """Measure and save the floor in low precision, unless an earlier command did."""

    def measure(name: str) -> None:
        if not run.saved.has_note(name):
            floor = cm.sweep(run.model, prompts, readout, {"a": [], "b": []}).noise_floor
            if floor is not None and math.isfinite(floor):
                # Not `run.note`, under which adding it to an older run would outdate its stages.
                run.saved.write_note(name, floor)

    if isinstance(run.model, cm.Model) and run.model.in_low_precision:
        run.share([note], measure, uses_model=True)


@dataclass(frozen=True)
class Floor:
    """A run's floor in log-odds, or None if it has none. `precision` is "" unless that is low."""

    precision: str = ""
    value: float | None = None

    @classmethod
    def read(cls, folder: PathLike, model: Mapping[str, Any], note: str = NOTE) -> Self:
        """What `record` saved for a model with this `describe()`."""
        if "computes_in" not in model and model.get("dtype") not in ("bfloat16", "float16"):
            return cls()
        saved, precision = read_run(folder), model.get("computes_in", model["dtype"])
        return cls(precision, saved.read_note(note) if saved.has_note(note) else None)

    def sizes_below(self, effects: Iterable[Interval]) -> list[float]:
        """The sizes of the effects that their intervals set apart from 0, but the floor doesn't."""
        return [size for size in _clear_of_zero(effects) if size < (self.value or 0)]

    def qualify(self, verdict: Verdict, effects: Iterable[Interval], model: str = "") -> Verdict:
        """The verdict, as a warning if any effect that it rests on is under the floor."""
        if not (sizes := self.sizes_below(effects := list(effects))):
            return verdict
        caveat = _PROSE.text("caveat", self, sizes, len(_clear_of_zero(effects)), model)
        return replace(verdict, text=f"{verdict.text} {caveat}", tone="warning")

    def verdicts(self, model: str = "The model") -> list[Verdict]:
        """What a report's opening says of the floor: nothing in fp32."""
        return _PROSE.verdicts("opening", self, model)

    def caption(self, gaps: Iterable[Interval] = ()) -> str:
        """The floor for a caption, and as a share of the `gaps` if curves are drawn as shares."""
        return _PROSE.text("caption", self, _clear_of_zero(gaps))


def _clear_of_zero(effects: Iterable[Interval]) -> list[float]:
    return [abs(effect.estimate) for effect in effects if effect.above(0) or effect.below(0)]
