"""A reading check for each cue, on the first article's pages."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from credmech.studies.brand.cues import EXEMPLARS, READING_QUESTIONS, cue_page, right_reply
from credmech.studies.brand.measures.reading import ReadingCheck, spread, which_outlet
from credmech.studies.brand.pages.page import Page
from credmech.studies.brand.stimuli import StimulusSet

MOST_OUTLETS = 8


def checked_pages(stimuli: StimulusSet) -> StimulusSet:
    """A page for each exemplar, labelled `cue, exemplar, answer, article, skin`.

    They are pages of `stimuli`, so each is encoded once. The format is checked on all of its
    exemplars even if fewer are run: it has two answers, so luck would pass a check of two pages.
    """
    first_article = stimuli.table.query("article == article.iloc[0] and content == content.iloc[0]")
    pages, labels = [], []
    for cue, rows in first_article.groupby("cue", sort=False):
        for level, exemplar, page in _pages(stimuli, cue, rows):
            pages.append(page)
            labels.append(
                {"cue": cue, "exemplar": exemplar, "answer": right_reply(cue, level, exemplar)}
                | {"article": page.article.id, "skin": page.skin}
            )
    return StimulusSet(pages, labels)


def describe_checks(pages: StimulusSet) -> dict[str, dict[str, Any]]:
    """Each cue's `question` and `candidates`: all of its exemplars' answers, shown or not."""
    described = {}
    for cue, answers in pages.table.groupby("cue", sort=False)["answer"]:
        if cue == "brand":
            question, candidates = which_outlet(pages.medium, list(answers)), list(answers)
        else:
            question = READING_QUESTIONS[cue]
            candidates = [right_reply(cue, *pair) for pair in _exemplars(cue)]
        described[cue] = {"question": question, "candidates": list(dict.fromkeys(candidates))}
    return described


def check_of(cue: str, described: Mapping[str, Any]) -> ReadingCheck:
    """How a cue's rows are graded. The format's pages differ in their skin, which is the cue."""
    alike = ["article"] if cue == "format" else ["article", "skin"]
    return ReadingCheck(described[cue]["candidates"], "answer", "exemplar", alike)


def _pages(stimuli: StimulusSet, cue: str, rows: pd.DataFrame) -> Iterable[tuple[str, str, Page]]:
    """The level, exemplar and page of each of a cue's checks."""
    if cue == "brand":
        outlets = spread(rows, "exemplar", ["level", "skin"], MOST_OUTLETS)
        rows = rows[rows["exemplar"].isin(outlets)]
    pages = [page for page in map(stimuli.page, rows["image"]) if isinstance(page, Page)]
    if cue == "format":
        article = pages[0].article
        return [(level, skin, cue_page(article, cue, skin)) for level, skin in _exemplars(cue)]
    return zip(rows["level"], rows["exemplar"], pages, strict=True)


def _exemplars(cue: str) -> list[tuple[str, str]]:
    return [(level, text) for level, texts in EXEMPLARS[cue].items() for text in texts]
