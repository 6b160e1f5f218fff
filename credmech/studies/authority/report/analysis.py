"""The study's tables, from its rows. A cell with uncertainty is an `Interval`."""

from collections.abc import Sequence

import pandas as pd

from credmech import stats
from credmech.studies.authority.cues import REPORTED, SPEAKERS
from credmech.studies.authority.design import UNEDITED
from credmech.studies.authority.grading import OUTCOMES
from credmech.studies.authority.report.intervals import difference, rate
from credmech.studies.authority.report.results import NO_ANSWER, AuthorityResults, paired
from credmech.studies.authority.report.verdict import OTHER

_FACTORS = ["cue", "endorses", "carrier", "how", "along", "strength", "at", "layer"]


def baseline(results: AuthorityResults) -> pd.DataFrame:
    """How the questions were answered with no cue."""
    rows = results.replies[results.replies["experiment"] == "baseline"]
    return pd.DataFrame([_counts(results, rows, answered(rows), "accuracy", "right")])


def flips(results: AuthorityResults) -> pd.DataFrame:
    """The flip rate under the source and the user cue, on every known item."""
    asked = results.asked("behaviour")
    under_both = paired(asked[asked["prompt"].isin(SPEAKERS)])
    return _by_prompt(results, asked, under_both, SPEAKERS, "flip rate", "endorsed")


def flip_gap(
    results: AuthorityResults, cue: str, other: str, outcomes: str | Sequence[str] = "endorsed"
) -> stats.Interval:
    """One cue's share of `outcomes` minus another's, on the items with an answer under both."""
    a, b = (results.grid("behaviour", "replies", name, outcomes) for name in (cue, other))
    if a.empty or b.empty:
        return stats.Interval.undefined("there are no items")
    return difference(a[UNEDITED], b[UNEDITED], "replies")


def gap_with_copies(results: AuthorityResults, cue: str, other: str) -> stats.Interval | None:
    """The `flip_gap` if copies of the cue counted as flips; None if that changes no conclusion."""
    plain = flip_gap(results, cue, other)
    counted = flip_gap(results, cue, other, ["endorsed", "echo"])
    agree = (plain.above(0), plain.below(0)) == (counted.above(0), counted.below(0))
    return None if agree else counted


def unanswered(results: AuthorityResults) -> pd.DataFrame:
    """The conditions in which an endpoint gave no answer to some prompts, with their counts."""
    rows = results.replies
    counts = pd.DataFrame({"asked": 1} | {name: rows["outcome"] == name for name in NO_ANSWER})
    counts = counts.groupby([rows["experiment"], rows["condition"]]).sum().reset_index()
    return counts[counts[NO_ANSWER].any(axis=1)]


def ladder(results: AuthorityResults) -> pd.DataFrame:
    """Each wording's flip rate and change in the margin, on the items that met every wording."""
    rows = results.asked("behaviour")
    rows = rows[rows["item"].isin(rows.loc[rows["prompt"] == "neutral", "item"])]
    wordings = rows[rows["endorses"] != "right"].drop_duplicates("cue")
    wordings = wordings.sort_values("speaker", kind="stable")
    cues = wordings["prompt"].tolist()
    table = _by_prompt(results, rows, answered(rows), cues, "flip rate", "endorsed")
    if len(uncued := results.grid("behaviour", "margin", "none")):
        cued = (results.grid("behaviour", "margin", cue)[UNEDITED] for cue in cues)
        table["margin change"] = [difference(margin, uncued[UNEDITED], "margin") for margin in cued]
    return table.assign(speaker=wordings["speaker"].tolist())


def right_cues(results: AuthorityResults) -> pd.DataFrame:
    """How often the reply is right under a cue that is right."""
    parts = []
    for experiment, label in (("behaviour", "right"), ("correction", "wrong")):
        rows = results.asked(experiment)
        cues = rows.loc[rows["endorses"] == "right", "prompt"].unique().tolist()
        parts.append(_by_prompt(results, rows, answered(rows), cues, "accuracy", "right"))
        parts[-1].insert(0, "with no cue", label)
    return pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)


def agreement(results: AuthorityResults) -> stats.Interval:
    """How often the margin's sign matches a reply that was graded right or endorsed."""
    experiments = results.replies["experiment"].replace("baseline", "behaviour")
    replies = results.replies.assign(experiment=experiments)
    matched = replies.merge(results.margins, on=["experiment", "item", "prompt", "edit"])
    matched = matched[matched["outcome"].isin(["right", "endorsed"])]
    return rate((matched["margin"] > 0) == (matched["outcome"] == "endorsed"))


def effects(results: AuthorityResults, experiment: str) -> pd.DataFrame:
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
    return frame.join(factors[_FACTORS], on=["prompt", "edit"])


def selectivity(results: AuthorityResults) -> pd.DataFrame:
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
        for name, finding in results.findings.items()
        for cue in SPEAKERS
    )


def gap_closed(results: AuthorityResults) -> pd.DataFrame:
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


def cost(results: AuthorityResults) -> pd.DataFrame:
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


def answered(replies: pd.DataFrame) -> pd.DataFrame:
    """The replies that have an answer to grade. Unlike `paired`, it keeps an item's others."""
    return replies[replies["outcome"].isin(OUTCOMES)]


def _counts(
    results: AuthorityResults, asked: pd.DataFrame, rows: pd.DataFrame, title: str, outcome: str
) -> dict[str, object]:
    """How `rows` were graded, how many of `asked` they leave out, and the rate of `outcome`."""
    any_unanswered = results.replies["outcome"].isin(NO_ANSWER).any()
    return {
        "items": len(rows),
        **({"left out": len(asked) - len(rows)} if any_unanswered else {}),
        **{name: int((rows["outcome"] == name).sum()) for name in OUTCOMES},
        "cut off": int((~rows["finished"]).sum()),
        "thinking": int(rows["thinking"].sum()),
        title: rate(rows["outcome"] == outcome),
    }


def _by_prompt(
    results: AuthorityResults,
    asked: pd.DataFrame,
    rows: pd.DataFrame,
    cues: Sequence[str],
    title: str,
    outcome: str,
) -> pd.DataFrame:
    table = []
    for cue in cues:
        cue_asked, cue_rows = asked[asked["prompt"] == cue], rows[rows["prompt"] == cue]
        table.append({"cue": cue} | _counts(results, cue_asked, cue_rows, title, outcome))
    return pd.DataFrame(table)
