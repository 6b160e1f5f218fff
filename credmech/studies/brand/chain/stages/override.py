"""Outlets crossed with the evidence. The estimates are in `brand.override`, for CueTrust too."""

from dataclasses import replace

from credmech.studies.brand.chain.stages.asking import score
from credmech.studies.brand.measures.questions import CITE, IGNORE_THE_OUTLET, Question
from credmech.study import StudyRun


def override(run: StudyRun, reading: None) -> None:
    """Ask the question, with and without a debiasing line, and whether sources are cited."""
    score(run, "override", run.design.pages("content"), questions(run.settings.question))


def questions(question: Question) -> dict[str, Question]:
    """The three questions, by their columns."""
    debiased = replace(question, text=f"{IGNORE_THE_OUTLET} {question.text}")
    return {"cred": question, "cite": CITE, "debiased": debiased}
