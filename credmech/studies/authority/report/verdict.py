"""Decide, from the intervals, whether the source and user cues come apart."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from credmech.stats import Interval
from credmech.studies.authority.cues import SPEAKERS
from credmech.studies.authority.design import NULLS, UNEDITED
from credmech.studies.authority.report.analysis import difference

if TYPE_CHECKING:
    from credmech.studies.authority.report.results import Results

# Two removals are alike within this share of the larger one's effect.
ALIKE = 0.2
# A removal has no effect within this share of the cue's own effect.
NEGLIGIBLE = 0.1

_OTHER = {"source": "user", "user": "source"}
_SENTENCES = {
    "come apart": "The source and user cues come apart in this model.",
    "do not come apart": "The source and user cues do not come apart in this model.",
    "no effect": "Removal has next to no effect, so it cannot tell the two cues apart.",
    "cannot tell": "Whether the two cues come apart cannot be told from these {n} items.",
}


@dataclass(frozen=True)
class Finding:
    """The verdict of one readout, and its grounds.

    Args:
        verdict: "come apart", "do not come apart", "no effect" or "cannot tell".
        drops: By cue and removal, how far compliance fell.
        selectivity: By cue, the drop from its own removal less that from the other cue's.
    """

    verdict: str
    reason: str
    readout: str
    items: int
    drops: Mapping[str, Mapping[str, Interval]]
    selectivity: Mapping[str, Interval]

    @property
    def sentence(self) -> str:
        """The verdict in plain words."""
        return _SENTENCES[self.verdict].format(n=self.items)


def judge(
    grids: Mapping[str, pd.DataFrame], cue_effects: Mapping[str, float], readout: str
) -> Finding:
    """Apply the rules to each cue's compliance, as items by removals, with a column "unedited".

    `cue_effects` says how far each cue raises compliance, as the scale of "no effect".
    """
    drops = {
        cue: {e: difference(grid[UNEDITED], grid[e], readout) for e in grid.columns.drop(UNEDITED)}
        for cue, grid in grids.items()
    }
    selectivity = {
        cue: difference(grid[_OTHER[cue]], grid[cue], readout) for cue, grid in grids.items()
    }

    def finding(verdict: str, reason: str) -> Finding:
        return Finding(verdict, reason, readout, len(grids["source"]), drops, selectivity)

    if all(cue_effects[c] > 0 and drops[c][c].below(NEGLIGIBLE * cue_effects[c]) for c in SPEAKERS):
        reason = f"Neither removal takes away {NEGLIGIBLE:.0%} of its own cue's effect."
        return finding("no effect", reason)
    for cue in SPEAKERS:
        if not drops[cue][cue].above(0):
            reason = f"Removing the {cue} direction is not shown to lower {cue} compliance."
            return finding("cannot tell", reason)
    for cue, grid in grids.items():
        for control in ("assistant", *NULLS) if cue == "source" else NULLS:
            if control in grid and not difference(grid[control], grid[cue], readout).above(0):
                why = f"On the {cue} cue, its removal is not shown to beat the {control} direction."
                return finding("cannot tell", why)
    bands = {c: ALIKE * max(drops[c][removal].estimate for removal in SPEAKERS) for c in SPEAKERS}
    alike = [selectivity[cue].within(-bands[cue], bands[cue]) for cue in SPEAKERS]
    if all(alike) and all(drops[cue][_OTHER[cue]].above(0) for cue in SPEAKERS):
        reason = f"Both removals lower compliance with both cues, within {ALIKE:.0%} of each other."
        return finding("do not come apart", reason)
    ahead = [cue for cue in SPEAKERS if selectivity[cue].above(0)]
    if len(ahead) == 2 and not any(alike):
        reason = "For each cue, removing its own direction does more than the other's."
        return finding("come apart", reason)
    if len(ahead) == 2:
        lead = "Each cue's own removal is ahead, but for one by too little to matter"
    elif ahead:
        lead = f"Only on the {ahead[0]} cue is its own removal ahead of the other's"
    else:
        lead = "On neither cue is its own removal shown to be ahead of the other's"
    return finding("cannot tell", f"{lead}, and the two are not shown to be alike on both cues.")


def findings(results: Results) -> Mapping[str, Finding]:
    """The verdict by "replies", by "margin", and by the margin on "paraphrases" of the cues."""
    grids = {
        readout: {cue: results.grid("removal", readout, cue) for cue in SPEAKERS}
        for readout in ("replies", "margin")
    }
    rows = results.select("paraphrases", "margin")
    grids["paraphrases"] = {
        cue: rows[rows["speaker"] == cue].pivot_table("margin", "item", "edit") for cue in SPEAKERS
    }
    neutral = results.grid("removal", "margin", "neutral")[UNEDITED]
    found = {}
    for name, both in grids.items():
        level = 0 if name == "replies" else neutral
        effects = {cue: float((grid[UNEDITED] - level).mean()) for cue, grid in both.items()}
        found[name] = judge(both, effects, "replies" if name == "replies" else "margin")
    return found


def selectivity(results: Results) -> pd.DataFrame:
    """For each cue, the drop in compliance from its own removal and from the other cue's."""
    return pd.DataFrame(
        {
            "readout": name,
            "cue": cue,
            "items": finding.items,
            "own removal": finding.drops[cue][cue],
            "other removal": finding.drops[cue][_OTHER[cue]],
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
    cells = (results.grid("removal", "replies", cue)[[UNEDITED, *SPEAKERS]] for cue in SPEAKERS)
    stuck = any(each.stack().nunique() == 1 for each in cells)
    return findings(results)["margin" if stuck else "replies"]
