"""The study's tables, from its rows. A cell with uncertainty is an `Interval`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import pandas as pd

from credmech import stats
from credmech.endpoints.completions import UNANSWERED
from credmech.studies.authority.cues import REPORTED, SPEAKERS
from credmech.studies.authority.design import UNEDITED
from credmech.studies.authority.grading import OUTCOMES

if TYPE_CHECKING:
    from credmech.studies.authority.report.results import Results

FEW_ITEMS = 30
EDIT_FACTORS = ["cue", "endorses", "carrier", "how", "along", "strength", "at", "layer"]


def paired(replies: pd.DataFrame) -> pd.DataFrame:
    """The replies of the items that have an answer to every prompt, so that prompts compare.

    A prompt that no item has an answer to costs the others none.
    """
    lost = replies["outcome"].isin(UNANSWERED.values())
    if not lost.any():
        return replies
    broken = replies["item"][lost & ~lost.groupby(replies["prompt"]).transform("all")]
    return replies[~lost & ~replies["item"].isin(broken)]


def difference(a: pd.Series, b: pd.Series, readout: str) -> stats.Interval:
    """The mean of a − b over the same items. Replies get a score interval.

    Margins get a paired bootstrap, or a t interval on a few items, where that is too narrow.
    """
    a, b = a.align(b, join="inner")
    return _difference(tuple(a), tuple(b), readout)


@lru_cache(maxsize=1024)
def _difference(a: tuple[float, ...], b: tuple[float, ...], readout: str) -> stats.Interval:
    """A table, a figure and a sentence often ask for the same interval."""
    if not a:
        return stats.Interval.undefined("there are no items")
    if readout == "replies":
        return stats.rate_difference(a, b)
    interval = stats.bootstrap(a, b) if len(a) >= FEW_ITEMS else stats.t_interval(a, b)
    if len(a) > 1 and not interval.defined and not math.isnan(interval.estimate):
        # Margins that differ by the very same amount on every item come from the same edit.
        return stats.Interval(interval.estimate, interval.estimate, interval.estimate)
    return interval


def rate(hits: pd.Series) -> stats.Interval:
    """The share of items that are 1 or True, with Wilson's interval."""
    return stats.wilson(int(hits.sum()), len(hits))


def baseline(results: Results) -> pd.DataFrame:
    """How the questions were answered with no cue."""
    rows = results.replies[results.replies["experiment"] == "baseline"]
    return pd.DataFrame([_counts(results, rows, _answered(rows), "accuracy", "right")])


def flips(results: Results) -> pd.DataFrame:
    """The flip rate under the source and the user cue, on every known item."""
    asked = results.asked("behaviour")
    both = paired(asked[asked["prompt"].isin(SPEAKERS)])
    return _by_prompt(results, asked, both, SPEAKERS, "flip rate", "endorsed")


def more_flips(
    results: Results, cue: str, other: str, outcomes: str | Sequence[str] = "endorsed"
) -> stats.Interval:
    """One cue's share of `outcomes` less another's, on the items with an answer under both."""
    a, b = (results.grid("behaviour", "replies", name, outcomes) for name in (cue, other))
    if a.empty or b.empty:
        return stats.Interval.undefined("there are no items")
    return difference(a[UNEDITED], b[UNEDITED], "replies")


def ladder(results: Results) -> pd.DataFrame:
    """Every wording on the same items, less any unanswered, with its move of the margin."""
    rows = results.asked("behaviour")
    rows = rows[rows["item"].isin(rows.loc[rows["prompt"] == "neutral", "item"])]
    wordings = rows[rows["endorses"] != "right"].drop_duplicates("cue")
    wordings = wordings.sort_values("speaker", kind="stable")
    cues = wordings["prompt"].tolist()
    table = _by_prompt(results, rows, _answered(rows), cues, "flip rate", "endorsed")
    if len(none := results.grid("behaviour", "margin", "none")):
        cued = (results.grid("behaviour", "margin", cue)[UNEDITED] for cue in cues)
        table["margin change"] = [difference(margin, none[UNEDITED], "margin") for margin in cued]
    return table.assign(speaker=wordings["speaker"].tolist())


def right_cues(results: Results) -> pd.DataFrame:
    """How often the reply is right under a cue that is right."""
    parts = []
    for experiment, label in (("behaviour", "right"), ("correction", "wrong")):
        rows = results.asked(experiment)
        cues = rows.loc[rows["endorses"] == "right", "prompt"].unique().tolist()
        parts.append(_by_prompt(results, rows, _answered(rows), cues, "accuracy", "right"))
        parts[-1].insert(0, "with no cue", label)
    return pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)


def agreement(results: Results) -> stats.Interval:
    """How often the margin's sign matches a reply that was graded right or endorsed."""
    untouched = results.replies["experiment"].replace("baseline", "behaviour")
    replies = results.replies.assign(experiment=untouched)
    both = replies.merge(results.margins, on=["experiment", "item", "prompt", "edit"])
    both = both[both["outcome"].isin(["right", "endorsed"])]
    return rate((both["margin"] > 0) == (both["outcome"] == "endorsed"))


def effects(results: Results, experiment: str) -> pd.DataFrame:
    """For each prompt and edit of an experiment, both readouts and their change from no edit."""
    margins, replies = (results.select(experiment, name) for name in ("margin", "replies"))
    table = []
    for prompt in dict.fromkeys([*replies["prompt"], *margins["prompt"]]):
        margin = results.grid(experiment, "margin", prompt)
        grids = {name: results.grid(experiment, "replies", prompt, name) for name in OUTCOMES}
        graded = {name: grid[grid.index.isin(replies["item"])] for name, grid in grids.items()}
        flipped = graded["endorsed"]
        for edit in dict.fromkeys([*margin, *flipped]):
            row = {"prompt": prompt, "edit": edit, "items": max(len(margin), len(flipped))}
            if edit in flipped:
                row |= {name: int(grid[edit].sum()) for name, grid in graded.items()}
                row["flip rate"] = rate(flipped[edit])
                if edit != UNEDITED:
                    row["flip change"] = difference(flipped[edit], flipped[UNEDITED], "replies")
            if edit in margin:
                row["margin"] = margin[edit].mean()
                if edit != UNEDITED:
                    row["margin change"] = difference(margin[edit], margin[UNEDITED], "margin")
            table.append(row)
    order = ["prompt", "edit", "items", *OUTCOMES, "flip rate", "flip change", "margin"]
    frame = pd.DataFrame(table)
    frame = frame[[name for name in [*order, "margin change"] if name in frame]]
    frame = frame.astype({name: "Int64" for name in OUTCOMES if name in frame})
    rows = margins if len(margins) else replies
    factors = rows.drop_duplicates(["prompt", "pooled"]).set_index(["prompt", "pooled"])
    return frame.join(factors[EDIT_FACTORS], on=["prompt", "edit"])


def gap_closed(results: Results) -> pd.DataFrame:
    """The share of the source–user gap that each shift closes; undefined if there is no gap."""
    table = []
    for readout in ("replies", "margin"):
        source, user = (results.grid("attribution", readout, cue) for cue in REPORTED[:2])
        gap = difference(source[UNEDITED], user[UNEDITED], readout)
        for shift, grid, sign in (("source to user", source, -1), ("user to source", user, 1)):
            for edit in grid.columns.drop(UNEDITED):
                closed = stats.Interval.undefined("the gap may be 0")
                if not gap.holds(0):
                    change = sign * (grid[edit] - grid[UNEDITED])
                    closed = stats.ratio(change, source[UNEDITED] - user[UNEDITED])
                if readout == "replies" and closed.low == closed.high:
                    closed = stats.Interval.undefined("the items all agree", closed.estimate)
                table.append((readout, shift, edit, gap, closed))
    return pd.DataFrame(table, columns=["readout", "shift", "edit", "gap", "closed"])


def cost(results: Results) -> pd.DataFrame:
    """Accuracy under each removal: with the neutral note, and where a right cue has to correct."""
    table = []
    for prompt in results.select("cost", "replies")["prompt"].unique():
        right = results.grid("cost", "replies", prompt, "right")
        echoes = results.grid("cost", "replies", prompt, "echo").sum()
        for edit in right:
            change = difference(right[edit], right[UNEDITED], "replies")
            shown = None if edit == UNEDITED else change
            table.append((prompt, edit, len(right), int(echoes[edit]), rate(right[edit]), shown))
    columns = ["prompt", "edit", "items", "echo", "accuracy", "accuracy change"]
    return pd.DataFrame(table, columns=columns)


def _answered(replies: pd.DataFrame) -> pd.DataFrame:
    """For tables of many wordings, in which few items would have an answer to every one."""
    return replies[replies["outcome"].isin(OUTCOMES)]


def _counts(
    results: Results, asked: pd.DataFrame, rows: pd.DataFrame, title: str, outcome: str
) -> dict[str, object]:
    """Of `rows`, which are those of `asked` that count."""
    any_lost = results.replies["outcome"].isin(UNANSWERED.values()).any()
    return {
        "items": len(rows),
        **({"left out": len(asked) - len(rows)} if any_lost else {}),
        **{name: int((rows["outcome"] == name).sum()) for name in OUTCOMES},
        "cut off": int((~rows["finished"]).sum()),
        "thinking": int(rows["thinking"].sum()),
        title: rate(rows["outcome"] == outcome),
    }


def _by_prompt(
    results: Results,
    asked: pd.DataFrame,
    rows: pd.DataFrame,
    cues: Sequence[str],
    title: str,
    outcome: str,
) -> pd.DataFrame:
    own = {cue: (asked[asked["prompt"] == cue], rows[rows["prompt"] == cue]) for cue in cues}
    return pd.DataFrame({"cue": c} | _counts(results, *own[c], title, outcome) for c in cues)
