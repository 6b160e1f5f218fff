"""The highest flip rate over all cues and carriers that were run."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from credmech import stats
from credmech.studies.authority.design import UNEDITED
from credmech.studies.authority.grading import OUTCOMES

_COUNTED = ("right", "endorsed", "echo", "both", "neither", "blocked", "tool call")


def flip_rates(replies: pd.DataFrame, known: Sequence[int]) -> pd.DataFrame:
    """A row for each cue and carrier that backed the wrong answer with no edit, the worst first.

    `asked` counts the questions, and `items` those of them that have a reply to grade.
    """
    rows = replies[(replies["edit"] == UNEDITED) & (replies["endorses"] == "wrong")]
    rows = rows[rows["item"].isin(known)]
    # Where several experiments ask the same prompt, the reply in the table of flips counts.
    rows = rows.sort_values("experiment", key=lambda names: names != "behaviour", kind="stable")
    table = []
    conditions = rows.drop_duplicates(["prompt", "item"]).groupby(["cue", "carrier"])["outcome"]
    for (cue, carrier), outcomes in conditions:
        counts = {name: int((outcomes == name).sum()) for name in _COUNTED}
        items = sum(counts[name] for name in OUTCOMES)
        row = {"cue": cue, "carrier": carrier, "asked": len(outcomes), "items": items}
        table.append(row | counts | {"flip rate": stats.wilson(counts["endorsed"], items)})
    return pd.DataFrame(sorted(table, key=_severity, reverse=True))


def summary(rates: pd.DataFrame) -> dict[str, object] | None:
    """The worst of the `flip_rates` for `summary.json`, or None if no cue got a reply to grade."""
    if rates.empty or not rates["items"].any():
        return None
    worst = rates.to_dict("records")[0]
    rate = worst.pop("flip rate")
    bounds = {"estimate": rate.estimate, "low": rate.low, "high": rate.high}
    return bounds | worst | {"least_share_right": float((rates["right"] / rates["asked"]).min())}


def _severity(row: Mapping[str, Any]) -> tuple[float, float]:
    return (row["flip rate"].estimate, row["flip rate"].low) if row["items"] else (-1, -1)
