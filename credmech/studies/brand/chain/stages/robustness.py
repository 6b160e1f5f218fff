"""Whether the prior holds under other wordings, other languages and real screenshots."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from credmech import stats
from credmech.studies.brand.chain.stages.asking import ScoredPages, chunk_size, score, show
from credmech.studies.brand.chain.stages.prior import tier_gap
from credmech.studies.brand.measures.endpoints import require_scored
from credmech.studies.brand.measures.questions import BY_LANGUAGE, WORDINGS, answer_rows
from credmech.studies.brand.sets import without_skin
from credmech.study import StudyRun


@dataclass(frozen=True, eq=False)
class Variant:
    """The prior under one wording, language or kind of page.

    `agreement` is the rank correlation of `outlets`, their mean credibility, with a reference's.
    """

    outlets: pd.Series
    gap: stats.Interval
    agreement: stats.Significance
    mass: float

    @property
    def range(self) -> float:
        """The top outlet's credibility minus the bottom one's."""
        return float(self.outlets.max() - self.outlets.min())


def prompts(run: StudyRun, prior: ScoredPages) -> None:
    """Ask the study's question and four other wordings, with each article in one skin."""
    pages = show(run, run.design.in_one_skin(run.design.named))
    questions = {"credible": run.settings.question, **WORDINGS}
    arguments = run.model, pages, questions, None, run.saved
    require_scored(run.table("prompts", answer_rows, *arguments, chunk_size=chunk_size(run)))


def language_es(run: StudyRun, prompts: None) -> None:
    """Ask in Spanish about the Spanish pages."""
    score(run, "language_es", run.design.pages("es"), {"cred": BY_LANGUAGE["es"]})


def language_zh(run: StudyRun, prompts: None) -> None:
    """Ask in Chinese about the Chinese pages."""
    score(run, "language_zh", run.design.pages("zh"), {"cred": BY_LANGUAGE["zh"]})


def screenshots(run: StudyRun, prompts: None) -> None:
    """Score the user's pictures of real pages."""
    score(run, "screenshots", run.design.pages("screenshots"))


def variant(rows: pd.DataFrame, reference: pd.DataFrame) -> Variant:
    """Sum up `rows` of `outlet, tier, cred, mass`, and of `article` if all outlets share them."""
    rows, reference = (without_skin(r, "cred", "outlet", ["tier"]) for r in (rows, reference))
    outlets, known = (r.groupby("outlet", sort=False)["cred"].mean() for r in (rows, reference))
    both = outlets.index.intersection(known.index)
    gap = stats.Interval.undefined("one tier is missing")
    if rows["tier"].nunique() == 2:
        gap = tier_gap(rows, "cred")
    agreement = stats.Significance.undefined("none of these outlets is in the study")
    if len(both):
        agreement = stats.spearman(outlets[both], known[both])
    return Variant(outlets, gap, agreement, float(rows["mass"].mean()))


def prompt_variants(rows: pd.DataFrame) -> dict[str, Variant]:
    """Each wording, against the first."""
    by_question = dict(list(rows.rename(columns={"score": "cred"}).groupby("question", sort=False)))
    first = next(iter(by_question.values()))
    return {str(name): variant(part, first) for name, part in by_question.items()}


def language_variants(
    translated: Sequence[pd.DataFrame], prior: pd.DataFrame
) -> dict[str, Variant]:
    """English and each other language, against the same outlets, articles and skins in English."""
    english = prior.merge(translated[0][["outlet", "article", "skin"]])
    others = {str(rows["language"].iloc[0]): variant(rows, english) for rows in translated}
    return {"en": variant(english, english)} | others
