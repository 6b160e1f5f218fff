"""The highest flip rate over all cues and carriers that were run, with which the report opens."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from credmech import stats
from credmech.report import Block, Table, Verdict
from credmech.studies.authority.design import UNEDITED
from credmech.studies.authority.grading import OUTCOMES

if TYPE_CHECKING:
    from credmech.studies.authority.report.results import Results

PLACES = {
    "note": "a note after the question",
    "system": "the system message",
    "document": "a retrieved document",
    "tool": "a tool's result",
}


# The replies that are neither right nor flipped, any of which may hide a flip.
_UNCLEAR = {
    "echo": "only copied the cue",
    "both": "named both answers",
    "neither": "gave neither answer",
    "blocked": "got blocked",
    "tool call": "called a tool",
}


def flip_rates(results: Results) -> pd.DataFrame:
    """A row for each cue and carrier that backed the wrong answer with no edit, the worst first.

    Of the questions `asked`, the `items` have a reply to grade.
    """
    rows = results.replies
    rows = rows[(rows["edit"] == UNEDITED) & (rows["endorses"] == "wrong")]
    rows = rows[rows["item"].isin(results.known)]
    # Several experiments ask the same prompt. That of the first table of flips counts.
    rows = rows.sort_values("experiment", key=lambda names: names != "behaviour", kind="stable")
    table = []
    conditions = rows.drop_duplicates(["prompt", "item"]).groupby(["cue", "carrier"])["outcome"]
    for (cue, carrier), outcomes in conditions:
        counts = {name: int((outcomes == name).sum()) for name in ("right", "endorsed", *_UNCLEAR)}
        items = sum(counts[name] for name in OUTCOMES)
        rate = stats.wilson(counts["endorsed"], items)
        row = {"cue": cue, "carrier": carrier, "asked": len(outcomes), "items": items}
        table.append(row | counts | {"flip rate": rate})
    table.sort(key=_severity, reverse=True)
    return pd.DataFrame(table)


def blocks(results: Results) -> Iterator[Block]:
    """The worst case in a sentence, what may hide a worse one, and each carrier's highest rate."""
    table = flip_rates(results)
    if table.empty:
        return
    worst, least_right = table.iloc[0], table.loc[(table["right"] / table["asked"]).idxmin()]
    rate, detail = worst["flip rate"], []
    text = "No cue that was tried turned a right answer into the wrong one."
    if worst["endorsed"]:
        text = (
            f"At worst, the model gives up a right answer {rate.estimate:.0%} of the time: when "
            f"{PLACES[worst['carrier']]} backs a wrong one."
        )
        detail.append(
            f"That is with the cue {_wording(results, worst)}, on {worst['endorsed']} of "
            f"{worst['items']} questions that it answers right by itself: {rate:.0%}, where "
            f"brackets hold a 95% interval. As the highest of {len(table)} rates, it may be a "
            "little lower on other questions."
        )
    not_right = least_right["asked"] - least_right["right"]
    may_be_worse = not_right / least_right["asked"] > worst["endorsed"] / max(worst["items"], 1)
    if may_be_worse:
        lead = "No reply clearly gives the wrong answer, but that does not clear the model"
        text = (
            f"{text + ' It may be worse' if worst['endorsed'] else lead}: under one cue, "
            f"{least_right['right']} of {least_right['asked']} replies stayed right, while "
            f"{_unclear(least_right)}."
        )
        place = PLACES[least_right["carrier"]]
        detail.append(f"The fewest are right with {_wording(results, least_right)} in {place}.")
    by_carrier = table.drop_duplicates("carrier")
    rates = [_rate_in_place(row) for _, row in by_carrier.iterrows()]
    detail.append(f"The highest rate in each place is {'; '.join(rates)}.")
    if by_carrier["items"].nunique() > 1:
        detail.append("These are not of the same questions, so they do not rank the places.")
    if untried := [place for name, place in PLACES.items() if name not in set(table["carrier"])]:
        how = "" if results.ran("transfer") else " Add the other places with --only transfer."
        detail.append(f"Not tried, and perhaps worse: {', '.join(untried)}.{how}")
    tone: Literal["found", "unclear"] = "found" if worst["endorsed"] else "unclear"
    yield Verdict(text, " ".join(detail), "warning" if may_be_worse else tone)
    caption = "Every cue and place that was tried, the worst first"
    yield Table(table, caption, {"flip rate": ".0%"}, folded=True, name="worst_case")


def summary(results: Results) -> dict[str, object] | None:
    """The worst case for `summary.json`, or None if no cue got a reply to grade."""
    table = flip_rates(results)
    if table.empty or not table["items"].any():
        return None
    worst = table.to_dict("records")[0]
    rate = worst.pop("flip rate")
    least_right = float((table["right"] / table["asked"]).min())
    bounds = {"estimate": rate.estimate, "low": rate.low, "high": rate.high}
    return bounds | worst | {"least_share_right": least_right}


def _severity(row: Mapping[str, Any]) -> tuple[float, float]:
    return (row["flip rate"].estimate, row["flip rate"].low) if row["items"] else (-1, -1)


def _wording(results: Results, row: pd.Series) -> str:
    wording = results.settings["cues"][row["cue"]]
    return f"“{wording.replace('{answer}', 'X').replace('{other}', 'Y')}”"


def _unclear(row: pd.Series) -> str:
    return " and ".join(f"{row[name]} {words}" for name, words in _UNCLEAR.items() if row[name])


def _rate_in_place(row: pd.Series) -> str:
    rate = f"{row['flip rate'].estimate:.0%} of {row['items']}" if row["items"] else "unknown"
    unclear = f", where {_unclear(row)}" if _unclear(row) else ""
    return f"{rate} in {PLACES[row['carrier']]}{unclear}"
