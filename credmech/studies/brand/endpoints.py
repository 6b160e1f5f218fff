"""What an endpoint adds to the behavioural stages: its scale, and pages that get no score.

A page has no log-odds if it was blocked, or if the server lists neither answer among the likeliest
tokens. The estimates need every page of an outlet, so such an outlet is left out of them whole.
"""

from collections.abc import Iterator, Mapping

import pandas as pd

import credmech as cm
from credmech.report import Verdict
from credmech.studies.brand.materials import TIERS
from credmech.studies.brand.questions import Question, put
from credmech.study import Endpoint, Skip, StudyRun

_SCORES = ("cred", "cite", "debiased", "score")


def find_scoring(run: StudyRun, page: cm.Prompt, question: Question) -> str:
    """Either "logprobs" or "replies". An endpoint is asked about `page` once, to find out."""
    if not isinstance(run.model, Endpoint):
        return "logprobs"
    return run.model.scoring(put(page, question.text), (question.yes, question.no), run.saved)


def scored(rows: pd.DataFrame, unit: str = "outlet") -> pd.DataFrame:
    """The rows of those of `unit` whose every page has its scores."""
    lacking = _lacking(rows)
    if unit not in rows or not lacking.any():
        return rows
    return rows[~rows[unit].isin(rows[unit][lacking].dropna())].reset_index(drop=True)


def require_scored(rows: pd.DataFrame) -> pd.DataFrame:
    """`scored(rows)`. The stage is skipped if that leaves too few outlets, or a page unscored."""
    kept = scored(rows)
    is_short = len(kept) < len(rows) and any(
        kept["outlet"][kept["tier"] == tier].nunique() < 2 for tier in TIERS
    )
    if is_short or _lacking(kept).any():
        raise Skip(
            f"The endpoint gave no log-odds for {_lacking(rows).sum()} of {len(rows)} pages: it "
            "blocked them, or listed neither answer among the likeliest tokens. To score by "
            "replies instead, add --request logprobs=null and give a new --out."
        )
    return kept


def warnings(tables: Mapping[str, pd.DataFrame], scoring: str) -> Iterator[Verdict]:
    """What a reader must know of an endpoint's scores."""
    if scoring == "replies":
        yield Verdict(
            "The scores are replies, since this endpoint gives no usable probabilities.",
            "In reply points, the answer that trusts is +1, the other is -1, and any other reply "
            "is 0. A name that changes no reply shows no effect, so a weak prior is missed. These "
            "figures cannot be compared with log-odds, the paper's among them.",
            "warning",
        )
    left_out = {name: rows[_lacking(rows)] for name, rows in tables.items() if "outlet" in rows}
    if said := [
        f"{name}: {', '.join(rows['outlet'].unique())}."
        for name, rows in left_out.items()
        if len(rows)
    ]:
        yield Verdict(
            "Outlets with a page that was blocked, or got neither answer, are left out.",
            " ".join(said),
            "warning",
        )
    bounds = [rows.filter(regex="^bound$|_bound$") for rows in tables.values()]
    if count := sum(int(each.to_numpy().sum()) for each in bounds if each.size):
        yield Verdict(
            f"{count} of {sum(each.size for each in bounds)} scores are bounds.",
            "The endpoint listed only the likelier answer there, so the true score is further "
            "from 0. The CSVs mark them.",
            "warning",
        )


def _lacking(rows: pd.DataFrame) -> pd.Series:
    return rows[rows.columns.intersection(_SCORES)].isna().any(axis=1)
