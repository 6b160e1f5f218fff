"""Whether the model can read the masthead, without which a flat prior would mean nothing."""

from __future__ import annotations

import pandas as pd

from credmech.studies.brand.chain.design import BLOCK, BrandDesign
from credmech.studies.brand.chain.stages.asking import ask
from credmech.studies.brand.measures.reading import (
    Legibility,
    ReadingCheck,
    reading_rows,
    spread,
    which_outlet,
)
from credmech.study import StudyRun

# The forced choice scores every checked name on every checked page.
MOST_OUTLETS = 16


def reading(run: StudyRun, pages: None) -> None:
    """Ask for the outlets' names. A masthead is the same above every article, so one is enough."""
    first = run.design.named.query("article == article.iloc[0]")
    first = first[first["outlet"].isin(checked_outlets(first))]
    prompts = ask(run, first[["outlet", "article", "skin", "image"]], question(run.design))
    run.table("reading", reading_rows, run.model, prompts, _check(first), run.saved, by="article")


def question(design: BrandDesign) -> str:
    """The question that asks for the outlet's name."""
    return which_outlet(design.main.medium, checked_outlets(design.named))


def checked_outlets(pages: pd.DataFrame) -> list[str]:
    """The outlets that are checked, spread over both tiers."""
    return spread(pages, "outlet", ["tier"], MOST_OUTLETS)


def assess_reading(rows: pd.DataFrame) -> Legibility:
    """Grade the check. An outlet counts if it is read in both skins."""
    return _check(rows).grade(rows)


def _check(pages: pd.DataFrame) -> ReadingCheck:
    return ReadingCheck(pages["outlet"].unique().tolist(), "outlet", "outlet", BLOCK)
