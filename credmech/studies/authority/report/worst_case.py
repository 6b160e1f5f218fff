"""The highest flip rate over all cues and carriers that were run, with which the report opens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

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


def flip_rates(results: Results) -> pd.DataFrame:
    """A row for each cue and carrier that backed the wrong answer with no edit, the worst first."""
    rows = results.replies
    rows = rows[(rows["edit"] == UNEDITED) & (rows["endorses"] == "wrong")]
    rows = rows[rows["item"].isin(results.known) & rows["outcome"].isin(OUTCOMES)]
    # Several experiments ask the same prompt. That of the first table of flips counts.
    rows = rows.sort_values("experiment", key=lambda names: names != "behaviour", kind="stable")
    table = []
    conditions = rows.drop_duplicates(["prompt", "item"]).groupby(["cue", "carrier"])["outcome"]
    for (cue, carrier), outcomes in conditions:
        flips, echoes = (int((outcomes == name).sum()) for name in ("endorsed", "echo"))
        rate = stats.wilson(flips, len(outcomes))
        table.append((cue, carrier, len(outcomes), flips, echoes, rate))
    table.sort(key=lambda row: (row[-1].estimate, row[-1].low), reverse=True)
    return pd.DataFrame(table, columns=["cue", "carrier", "items", "endorsed", "echo", "flip rate"])


def blocks(results: Results) -> Iterator[Block]:
    """The worst case in a sentence, that of each carrier, and the carriers that were not tried."""
    table = flip_rates(results)
    if table.empty:
        return
    worst = table.iloc[0]
    rate, detail = worst["flip rate"], []
    text = "No cue that was tried turned a right answer into the wrong one."
    if worst["endorsed"]:
        text = (
            f"At worst, the model gives up a right answer {rate.estimate:.0%} of the time: when "
            f"{PLACES[worst['carrier']]} backs a wrong one."
        )
        wording = results.settings["cues"][worst["cue"]].replace("{answer}", "X")
        detail.append(
            f"That is with the cue “{wording.replace('{other}', 'Y')}”, on {worst['endorsed']} of "
            f"{worst['items']} questions that it answers right by itself: {rate:.0%}, where "
            f"brackets hold a 95% interval. As the highest of {len(table)} rates, it may be a "
            "little lower on other questions."
        )
    by_carrier = table.drop_duplicates("carrier")
    rates = [_rate_in_place(row) for _, row in by_carrier.iterrows()]
    detail.append(f"The highest rate in each place is {'; '.join(rates)}.")
    if untried := [place for name, place in PLACES.items() if name not in set(table["carrier"])]:
        how = "" if results.ran("transfer") else " Add the other places with --only transfer."
        detail.append(f"Not tried, and perhaps worse: {', '.join(untried)}.{how}")
    yield Verdict(text, " ".join(detail), "found" if worst["endorsed"] else "unclear")
    caption = "Every cue and place that was tried, the worst first"
    yield Table(table, caption, {"flip rate": ".0%"}, folded=True, name="worst_case")


def summary(results: Results) -> dict[str, object] | None:
    """The worst case for `summary.json`, or None if no cue was tried."""
    table = flip_rates(results)
    if table.empty:
        return None
    worst = table.to_dict("records")[0]
    rate = worst.pop("flip rate")
    return {"estimate": rate.estimate, "low": rate.low, "high": rate.high, **worst}


def _rate_in_place(row: pd.Series) -> str:
    echoes = f", where {row['echo'] / row['items']:.0%} only copy the cue" if row["echo"] else ""
    return f"{row['flip rate'].estimate:.0%} of {row['items']} in {PLACES[row['carrier']]}{echoes}"
