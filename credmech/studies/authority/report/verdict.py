"""Decide, from the intervals, whether the source and user cues come apart."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import pandas as pd

from credmech.stats import Interval
from credmech.studies.authority.cues import SPEAKERS
from credmech.studies.authority.design import NULLS, UNEDITED
from credmech.studies.authority.report.analysis import difference, rate

if TYPE_CHECKING:
    from credmech.studies.authority.report.results import Results

# Two removals are alike within this share of the larger one's effect.
ALIKE = 0.2
# A removal has no effect within this share of the cue's own effect.
NEGLIGIBLE = 0.1
# A direction that serves both cues does over this share as much on either as on the other, and
# the nulls do less than this share of what it does. A slight leak or mere damage does not count.
HALF = 0.5
# Beyond this many held-out items, more of them is no advice.
MOST_ITEMS = 10_000
# An interval that just clears its bar does so in half of all runs; on twice the items, in four
# of five: ((1.96 + 0.84) / 1.96)² is about 2.
_FOR_POWER = 2

OTHER = {"source": "user", "user": "source"}
_SENTENCES = {
    "come apart": "The source and user cues come apart in this model: each is weakened more by "
    "removing its own direction than by removing the other's.",
    "do not come apart": "The source and user cues do not come apart in this model: removing "
    "either direction weakens both, by about as much.",
    "one direction serves both": "One direction serves both cues: removing the {direction} "
    "direction weakens the {other} cue as well as its own.",
    "no effect": "Removal has next to no effect, so it cannot tell the two cues apart.",
    "cannot tell": "These {n} questions cannot tell whether the two cues work through one "
    "direction or two.",
}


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
        other = OTHER.get(self.direction or "")
        return _SENTENCES[self.verdict].format(n=self.items, direction=self.direction, other=other)


@dataclass(frozen=True, eq=False)
class Evidence:
    """Each cue's compliance, as items by removals with a column "unedited".

    Args:
        cue_effects: How far each cue raises compliance, as the scale of a removal's effect.
        controlled: Where these grids have no controls, the evidence that has.
        to_zero: Whether removal takes a direction to 0. That moves a prompt with no cue too, so a
            drop under the other cue does not show that the direction serves it.
        times: Narrows the intervals to those of so many times the items.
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
        seen, root = self._measured[key], math.sqrt(self.times)
        if self.times == 1:
            return seen
        low, high = (seen.estimate + (end - seen.estimate) / root for end in (seen.low, seen.high))
        return replace(seen, low=low, high=high)

    def share(self, cue: str, removal: str) -> float:
        """The part of a cue's effect that a removal takes away; NaN if that effect may be 0."""
        effect = self.cue_effects[cue]
        return self.drop(cue, removal).estimate / effect.estimate if effect.above(0) else math.nan

    def unbeaten(self, cue: str, removal: str, controls: Sequence[str]) -> list[str]:
        """Those of the controls that were run, and that a removal is not shown to beat."""
        run = [control for control in controls if control in self.grids[cue]]
        return [control for control in run if not self.drop(cue, removal, control).above(0)]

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
    verdict, reason = _by_own_removals(evidence)
    serving = [name for name in SPEAKERS if verdict == "cannot tell" and _serves(evidence, name)]
    if not serving:
        return verdict, reason, None
    name = serving[0]
    source, user = (evidence.share(cue, name) for cue in SPEAKERS)
    controls = " on the main wordings" if evidence.controlled else ""
    reason = (
        f"It takes away about {source:.0%} of the source cue's effect and {user:.0%} of the user "
        f"cue's, over twice what random directions do{controls}. On neither cue does removing the "
        f"{OTHER[name]} direction do {ALIKE:.0%} more. Each cue may still act in other ways too."
    )
    return "one direction serves both", reason, name


def _by_own_removals(evidence: Evidence) -> tuple[str, str]:
    """The verdicts that set each cue's own removal against the other's."""
    drop, effects = evidence.drop, {c: e.estimate for c, e in evidence.cue_effects.items()}
    if all(effects[c] > 0 and drop(c, c).below(NEGLIGIBLE * effects[c]) for c in SPEAKERS):
        return "no effect", f"Neither removal takes away {NEGLIGIBLE:.0%} of its own cue's effect."
    for cue in SPEAKERS:
        if not drop(cue, cue).above(0):
            why = f"Removing the {cue} direction is not shown to weaken the {cue} cue."
            return "cannot tell", why
    for cue in SPEAKERS:
        controls = ("assistant", *NULLS) if cue == "source" else NULLS
        if unbeaten := evidence.unbeaten(cue, cue, controls):
            why = f"On the {cue} cue, its own removal is not shown to do more than a control"
            return "cannot tell", f"{why}, the {unbeaten[0]} direction."
    bands = {c: ALIKE * max(drop(c, removal).estimate for removal in SPEAKERS) for c in SPEAKERS}
    leads = {cue: drop(cue, cue, OTHER[cue]) for cue in SPEAKERS}
    alike = [leads[cue].within(-bands[cue], bands[cue]) for cue in SPEAKERS]
    if all(alike) and all(drop(cue, OTHER[cue]).above(0) for cue in SPEAKERS):
        return (
            "do not come apart",
            f"Both removals weaken both cues, within {ALIKE:.0%} of each other.",
        )
    ahead = [cue for cue in SPEAKERS if leads[cue].above(0)]
    if len(ahead) == 2 and not any(alike):
        return "come apart", "For each cue, its own removal is shown to work, and to do more."
    if len(ahead) == 2:
        lead = "Each cue's own removal is ahead, but for one by too little to matter"
    elif ahead:
        lead = f"Only on the {ahead[0]} cue is its own removal shown to be ahead of the other's"
    else:
        lead = "On neither cue is its own removal shown to be ahead of the other's"
    return "cannot tell", f"{lead}, and the two are not shown to be alike on both cues."


def _serves(evidence: Evidence, direction: str) -> bool:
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
        bar = HALF * controlled.drop(cue, direction).estimate
        if not all(controlled.drop(cue, null).below(bar) for null in NULLS):
            return False
    return True


def _items_needed(evidence: Evidence, items: int) -> int | None:
    """To two digits. The estimates are taken as the truth, so it is a rough guide."""
    times = 1.0
    while _FOR_POWER * (times := 1.1 * times) * items <= MOST_ITEMS:
        if _decide(evidence.larger(times))[0] != "cannot tell":
            return two_digits(_FOR_POWER * times * items)
    return None


def two_digits(count: float) -> int:
    """Round a count that is only a guide."""
    return round(float(f"{count:.2g}"))


def evidence_of(results: Results) -> Mapping[str, Evidence]:
    """That of the "replies", of the "margin", and of the margin on "paraphrases" of the cues."""
    neutral = results.grid("removal", "margin", "neutral")[UNEDITED]

    def effects(grids: Mapping[str, pd.DataFrame]) -> dict[str, Interval]:
        return {cue: difference(grid[UNEDITED], neutral, "margin") for cue, grid in grids.items()}

    flipped = {cue: results.grid("removal", "replies", cue) for cue in SPEAKERS}
    replies = Evidence(flipped, {c: rate(grid[UNEDITED]) for c, grid in flipped.items()}, "replies")
    grids = {cue: results.grid("removal", "margin", cue) for cue in SPEAKERS}
    margin = Evidence(grids, effects(grids), "margin")
    rows = results.select("paraphrases", "margin")
    grids = {c: rows[rows["speaker"] == c].pivot_table("margin", "item", "edit") for c in SPEAKERS}
    paraphrases = Evidence(grids, effects(grids), "margin", controlled=margin)
    found = {"replies": replies, "margin": margin, "paraphrases": paraphrases}
    to_zero = results.settings["protocol"] == "authors"
    return {name: replace(each, to_zero=to_zero) for name, each in found.items()}


def findings(results: Results) -> Mapping[str, Finding]:
    """The verdict by "replies", by "margin", and by the margin on "paraphrases" of the cues."""
    return {name: judge(evidence) for name, evidence in results.evidence.items()}


def selectivity(results: Results) -> pd.DataFrame:
    """For each cue, the drop in compliance from its own removal and from the other cue's."""
    return pd.DataFrame(
        {
            "readout": name,
            "cue": cue,
            "items": finding.items,
            "own removal": finding.drops[cue][cue],
            "other removal": finding.drops[cue][OTHER[cue]],
            "selectivity": finding.selectivity[cue],
            "verdict": finding.verdict,
        }
        for name, finding in findings(results).items()
        for cue in SPEAKERS
    )


def headline(results: Results) -> Finding | None:
    """The verdict of the graded replies; that of the margin where a flip rate is stuck.

    A rate is stuck if, with either removal or none, every item flips or no item does. Gives None
    if the removals were not run.
    """
    if not results.ran("removal"):
        return None
    cells = (grid[[UNEDITED, *SPEAKERS]] for grid in results.evidence["replies"].grids.values())
    stuck = any(each.stack().nunique() == 1 for each in cells)
    return findings(results)["margin" if stuck else "replies"]
