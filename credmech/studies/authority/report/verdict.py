"""Decide from the intervals whether the source and user cues act through one direction or two."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from credmech.report.prose import Prose
from credmech.stats import Interval
from credmech.studies.authority.cues import SPEAKERS
from credmech.studies.authority.design import NULLS, UNEDITED
from credmech.studies.authority.report.intervals import difference

# Two removals are alike within this share of the larger one's effect.
ALIKE = 0.2
# A removal has no effect within this share of the cue's own effect.
NEGLIGIBLE = 0.1
# To serve both cues, a direction's effect on each must be over this share of that on the other, and
# each null's effect under this share of the direction's. That rules out a leak, or mere damage.
HALF = 0.5
# The report never advises more held-out items than this.
MOST_ITEMS = 10_000
# An interval that just excludes its threshold does so in half of all runs; on twice the items,
# in four of five: ((1.96 + 0.84) / 1.96)² is about 2.
_FOR_POWER = 2

OTHER = {"source": "user", "user": "source"}
_text = Prose("studies/authority/report/templates/verdict.j2").text


@dataclass(frozen=True)
class Finding:
    """The verdict of one readout, and its grounds.

    Args:
        verdict: "come apart", "do not come apart", "one direction serves both", "no effect" or
            "cannot tell".
        drops: By cue and removal, how far compliance fell.
        selectivity: By cue, the drop from its own removal less that from the other cue's.
        direction: The one that serves both cues, "source" or "user", under that verdict.
        items_needed: Under "cannot tell", about how many items would give a verdict if the
            effects are as measured. None if no number up to 10,000 would.
    """

    verdict: str
    reason: str
    readout: str
    items: int
    drops: Mapping[str, Mapping[str, Interval]]
    selectivity: Mapping[str, Interval]
    direction: str | None = None
    items_needed: int | None = None

    @property
    def sentence(self) -> str:
        """The verdict in plain words."""
        return _text("sentence", self)

    @property
    def margins(self) -> list[Interval]:
        """The changes in the margin that the verdict rests on. One by replies has none."""
        if self.readout != "margin" or self.verdict == "cannot tell":
            return []
        drops = [self.drops[cue][self.direction or cue] for cue in SPEAKERS]
        return [*drops, *(self.selectivity.values() if self.verdict == "come apart" else ())]


@dataclass(frozen=True, eq=False)
class Evidence:
    """How far the model complies with each cue, with and without each removal.

    Args:
        grids: By cue, a table of items by removals, with a column "unedited".
        cue_effects: How far each cue raises compliance, as the scale of a removal's effect.
        controlled: The evidence whose controls to use, if these grids have none.
        to_zero: Whether removal takes a direction to 0. That moves a prompt with no cue too, so a
            drop under the other cue does not show that the direction serves it.
        times: Narrows the intervals as if there were this many times the items.
    """

    grids: Mapping[str, pd.DataFrame]
    cue_effects: Mapping[str, Interval]
    readout: str
    controlled: Evidence | None = None
    to_zero: bool = False
    times: float = 1.0
    _measured: dict[tuple[str, str, str], Interval] = field(default_factory=dict)

    def drop(self, cue: str, removal: str, beyond: str = UNEDITED) -> Interval:
        """How much further a removal lowers compliance with a cue than no edit, or another."""
        key, grid = (cue, removal, beyond), self.grids[cue]
        if key not in self._measured:
            self._measured[key] = difference(grid[beyond], grid[removal], self.readout)
        drop, root = self._measured[key], math.sqrt(self.times)
        if self.times == 1:
            return drop
        low, high = (drop.estimate + (end - drop.estimate) / root for end in (drop.low, drop.high))
        return replace(drop, low=low, high=high)

    def share(self, cue: str, removal: str) -> float:
        """The part of a cue's effect that a removal takes away; NaN if that effect may be 0."""
        effect = self.cue_effects[cue]
        return self.drop(cue, removal).estimate / effect.estimate if effect.above(0) else math.nan

    def unbeaten(self, cue: str, removal: str, controls: Sequence[str]) -> list[str]:
        """Those of the controls that were run, and that a removal is not shown to beat."""
        tried = [control for control in controls if control in self.grids[cue]]
        return [control for control in tried if not self.drop(cue, removal, control).above(0)]

    def larger(self, times: float) -> Evidence:
        """The same estimates from `times` the items."""
        controlled = self.controlled and self.controlled.larger(times)
        return replace(self, times=times, controlled=controlled)


def judge(evidence: Evidence) -> Finding:
    """Apply the rules. Where they cannot tell, find the number of items at which they could."""
    verdict, reason, direction = _decide(evidence)
    items = len(evidence.grids["source"])
    drops = {
        cue: {removal: evidence.drop(cue, removal) for removal in grid.columns.drop(UNEDITED)}
        for cue, grid in evidence.grids.items()
    }
    leads = {cue: evidence.drop(cue, cue, OTHER[cue]) for cue in SPEAKERS}
    needed = _items_needed(evidence, items) if verdict == "cannot tell" else None
    return Finding(verdict, reason, evidence.readout, items, drops, leads, direction, needed)


def _decide(evidence: Evidence) -> tuple[str, str, str | None]:
    """The verdict, its reason, and the direction that serves both cues if one does."""
    verdict, reason = _compare_removals(evidence)
    for direction in SPEAKERS if verdict == "cannot tell" else ():
        if _serves_both(evidence, direction):
            shares = {cue: evidence.share(cue, direction) for cue in SPEAKERS}
            reason = _text("serves_both", shares, OTHER[direction], ALIKE, evidence.controlled)
            return "one direction serves both", reason, direction
    return verdict, reason, None


def _compare_removals(evidence: Evidence) -> tuple[str, str]:
    """The verdict and reason from comparing each cue's own removal with the other cue's."""
    drop, effects = evidence.drop, {c: e.estimate for c, e in evidence.cue_effects.items()}
    if all(effects[c] > 0 and drop(c, c).below(NEGLIGIBLE * effects[c]) for c in SPEAKERS):
        return "no effect", _text("no_effect", NEGLIGIBLE)
    for cue in SPEAKERS:
        if not drop(cue, cue).above(0):
            return "cannot tell", _text("not_weakened", cue)
    for cue in SPEAKERS:
        controls = ("assistant", *NULLS) if cue == "source" else NULLS
        if unbeaten := evidence.unbeaten(cue, cue, controls):
            return "cannot tell", _text("like_a_control", cue, unbeaten[0])
    bands = {c: ALIKE * max(drop(c, removal).estimate for removal in SPEAKERS) for c in SPEAKERS}
    leads = {cue: drop(cue, cue, OTHER[cue]) for cue in SPEAKERS}
    alike = [leads[cue].within(-bands[cue], bands[cue]) for cue in SPEAKERS]
    if all(alike) and all(drop(cue, OTHER[cue]).above(0) for cue in SPEAKERS):
        return "do not come apart", _text("alike", ALIKE)
    ahead = [cue for cue in SPEAKERS if leads[cue].above(0)]
    if len(ahead) == 2 and not any(alike):
        return "come apart", _text("apart")
    return "cannot tell", _text("undecided", ahead)


def _serves_both(evidence: Evidence, direction: str) -> bool:
    """Whether one removal weakens both cues comparably, and the other does not do much more."""
    effects, controlled = evidence.cue_effects, evidence.controlled or evidence
    if evidence.to_zero or not all(effect.above(0) for effect in effects.values()):
        return False
    for cue, other in OTHER.items():
        drop = evidence.drop(cue, direction)
        if not drop.above(max(0, HALF * evidence.share(other, direction) * effects[cue].estimate)):
            return False
        if not evidence.drop(cue, OTHER[direction], direction).below(ALIKE * drop.estimate):
            return False
        if controlled.unbeaten(cue, direction, ("assistant", *NULLS)):
            return False
        null_limit = HALF * controlled.drop(cue, direction).estimate
        if not all(controlled.drop(cue, null).below(null_limit) for null in NULLS):
            return False
    return True


def _items_needed(evidence: Evidence, items: int) -> int | None:
    """About how many items would give a verdict, if the estimates were the truth."""
    times = 1.0
    while _FOR_POWER * (times := 1.1 * times) * items <= MOST_ITEMS:
        if _decide(evidence.larger(times))[0] != "cannot tell":
            return two_digits(_FOR_POWER * times * items)
    return None


def two_digits(count: float) -> int:
    """Round a count to two significant digits."""
    return round(float(f"{count:.2g}"))
