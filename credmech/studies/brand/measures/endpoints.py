"""What an endpoint adds to the behavioural stages: its scale, and pages that get no score.

A page has no score if it was blocked, and no log-odds if the server lists neither answer among the
likeliest tokens. The estimates need every page of an outlet, so such an outlet is left out whole.
"""

from collections.abc import Iterator, Mapping

import pandas as pd

import credmech as cm
from credmech.report import Verdict
from credmech.studies.brand.materials import TIERS
from credmech.studies.brand.measures.questions import Question, put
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
        blocked = rows.filter(regex="^reply$|_reply$").isna().any(axis=1)
        reasons = [f"it blocked {blocked.sum()}"] if blocked.any() else []
        if unlisted := (_lacking(rows) & ~blocked).sum():
            reasons.append(
                f"for {unlisted} it listed neither answer among the likeliest tokens, which "
                "scoring by replies does not need (--request logprobs=null, with a new --out)"
            )
        raise Skip(
            f"The endpoint gave no score for {_lacking(rows).sum()} of {len(rows)} pages: "
            f"{'; '.join(reasons)}."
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
    marks = [mark for rows in tables.values() for mark in bound_marks(rows)]
    if any(marks):
        yield Verdict(
            f"{sum(marks)} of {len(marks)} scores are bounds.",
            "The endpoint listed only the likelier answer there, so the true score is further "
            "from 0, and differences between scores may be hidden. The CSVs mark them.",
            "warning",
        )


def bound_marks(rows: pd.DataFrame) -> list[bool]:
    """For each of an endpoint's scores, whether it is only a bound."""
    marks = rows.filter(regex="^bound$|_bound$").to_numpy(object).ravel()
    return [bool(mark) for mark in marks if pd.notna(mark)]


def _lacking(rows: pd.DataFrame) -> pd.Series:
    return rows[rows.columns.intersection(_SCORES)].isna().any(axis=1)
