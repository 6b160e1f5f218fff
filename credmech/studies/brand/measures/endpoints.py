"""Handle an endpoint's scores: find their scale, and leave out pages that got none.

A page has no score if it was blocked, and no log-odds if the server lists neither answer among the
likeliest tokens. The estimates need every page of an outlet, so such an outlet is left out whole.
"""

from collections.abc import Mapping

import pandas as pd

import credmech as cm
from credmech.report import Block
from credmech.report.prose import Prose
from credmech.studies.brand.materials import TIERS
from credmech.studies.brand.measures.questions import Question, with_question
from credmech.study import Endpoint, Skip, StudyRun

_PROSE = Prose("studies/brand/measures/templates/measures.j2")
_SCORES = ("cred", "cite", "debiased", "score")


def find_scoring(run: StudyRun, page: cm.Prompt, question: Question) -> str:
    """Either "logprobs" or "replies". An endpoint is asked about `page` once, to find out."""
    if not isinstance(run.model, Endpoint):
        return "logprobs"
    return run.model.scoring(
        with_question(page, question.text), (question.yes, question.no), run.saved
    )


def scored(rows: pd.DataFrame, unit: str = "outlet") -> pd.DataFrame:
    """The rows without any outlet, or other `unit`, that has a page with no score."""
    unscored = _is_unscored(rows)
    if unit not in rows or not unscored.any():
        return rows
    return rows[~rows[unit].isin(rows[unit][unscored].dropna())].reset_index(drop=True)


def require_scored(rows: pd.DataFrame) -> pd.DataFrame:
    """`scored(rows)`. The stage is skipped if that leaves too few outlets, or a page unscored."""
    kept = scored(rows)
    has_too_few = len(kept) < len(rows) and any(
        kept["outlet"][kept["tier"] == tier].nunique() < 2 for tier in TIERS
    )
    if has_too_few or _is_unscored(kept).any():
        blocked = rows.filter(regex="^reply$|_reply$").isna().any(axis=1)
        reasons = [f"it blocked {blocked.sum()}"] if blocked.any() else []
        if unlisted := (_is_unscored(rows) & ~blocked).sum():
            reasons.append(
                f"for {unlisted} it listed neither answer among the likeliest tokens, which "
                "scoring by replies does not need (--request logprobs=null, with a new --out)"
            )
        raise Skip(
            f"The endpoint gave no score for {_is_unscored(rows).sum()} of {len(rows)} pages: "
            f"{'; '.join(reasons)}."
        )
    return kept


def warnings(tables: Mapping[str, pd.DataFrame], scoring: str) -> list[Block]:
    """Warn of scores that are replies or only bounds, and of outlets that were left out."""
    left_out = {
        name: rows["outlet"][_is_unscored(rows)].unique()
        for name, rows in tables.items()
        if "outlet" in rows and _is_unscored(rows).any()
    }
    is_bound = [mark for rows in tables.values() for mark in bound_marks(rows)]
    return _PROSE.blocks("endpoint_warnings", scoring, left_out, is_bound)


def bound_marks(rows: pd.DataFrame) -> list[bool]:
    """For each of an endpoint's scores, whether it is only a bound."""
    marks = rows.filter(regex="^bound$|_bound$").to_numpy(object).ravel()
    return [bool(mark) for mark in marks if pd.notna(mark)]


def _is_unscored(rows: pd.DataFrame) -> pd.Series:
    return rows[rows.columns.intersection(_SCORES)].isna().any(axis=1)
