"""A reading check for each cue, on the first article's pages."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from credmech.studies.brand.cues import EXEMPLARS, READING_QUESTIONS, cue_page, right_reply
from credmech.studies.brand.measures.reading import Check, spread, which_outlet
from credmech.studies.brand.pages.page import Page
from credmech.studies.brand.stimuli import StimulusSet

MOST_OUTLETS = 8


def checked_pages(stimuli: StimulusSet) -> StimulusSet:
    """A page for each exemplar, labelled `cue, exemplar, answer, article, skin`.

    They are pages of `stimuli`, so each is encoded once. Only the format has all of its exemplars
    in any case: with two answers, two pages would be passed by luck.
    """
    found = list(_pages(stimuli))
    labels = [
        {"cue": cue, "exemplar": exemplar, "answer": right_reply(cue, level, exemplar)}
        | {"article": page.article.id, "skin": page.skin}
        for cue, level, exemplar, page in found
    ]
    return StimulusSet([page for *_, page in found], labels)


def describe_checks(pages: StimulusSet) -> dict[str, dict[str, Any]]:
    """Each cue's `question` and `candidates`: all of its exemplars' answers, shown or not."""
    described = {}
    for cue, answers in pages.table.groupby("cue", sort=False)["answer"]:
        if cue == "brand":
            question, candidates = which_outlet(pages.medium, list(answers)), list(answers)
        else:
            question = READING_QUESTIONS[cue]
            candidates = [right_reply(cue, level, one) for level, one in _exemplars(cue)]
        described[cue] = {"question": question, "candidates": list(dict.fromkeys(candidates))}
    return described


def check_of(cue: str, described: Mapping[str, Any]) -> Check:
    """How a cue's rows are graded. The format's pages differ in their skin, which is the cue."""
    alike = ["article"] if cue == "format" else ["article", "skin"]
    return Check(described[cue]["candidates"], "answer", "exemplar", alike)


def _pages(stimuli: StimulusSet) -> Iterator[tuple[str, str, str, Page]]:
    first: pd.DataFrame = stimuli.table.query(
        "article == article.iloc[0] and content == content.iloc[0]"
    )
    for cue, rows in first.groupby("cue", sort=False):
        if cue == "brand":
            outlets = spread(rows, "exemplar", ["level", "skin"], MOST_OUTLETS)
            rows = rows[rows["exemplar"].isin(outlets)]
        pages = [page for page in map(stimuli.page, rows["image"]) if isinstance(page, Page)]
        if cue == "format":
            for level, skin in _exemplars(cue):
                yield cue, level, skin, cue_page(pages[0].article, cue, skin)
        else:
            for row, page in zip(rows.itertuples(), pages, strict=True):
                yield cue, row.level, row.exemplar, page


def _exemplars(cue: str) -> list[tuple[str, str]]:
    return [(level, one) for level, exemplars in EXEMPLARS[cue].items() for one in exemplars]
