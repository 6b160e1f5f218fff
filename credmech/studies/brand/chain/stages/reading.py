"""Whether the model can read the masthead, without which a flat prior would mean nothing."""

from __future__ import annotations

import numpy as np
import pandas as pd

import credmech as cm
from credmech.store.runs import Run
from credmech.studies.brand.chain.design import BLOCK, Design
from credmech.studies.brand.chain.stages.asking import ask
from credmech.studies.brand.reading import (
    Legibility,
    grade,
    which_outlet,
    with_choices,
    with_replies,
)
from credmech.study import Endpoint, StudyRun

# The forced choice scores every checked name on every checked page.
MOST_OUTLETS = 16


def reading(run: StudyRun, pages: None) -> None:
    """A masthead is the same with every article, so the first is enough."""
    first = run.design.named.query("article == article.iloc[0]")
    first = first[first["outlet"].isin(checked_outlets(first))]
    prompts = ask(run, first[["outlet", "article", "skin", "image"]], question(run.design))
    run.table("reading", reading_rows, run.model, prompts, run.saved, by="article")


def question(design: Design) -> str:
    """What the model is asked."""
    return which_outlet(design.main.medium, checked_outlets(design.named))


def checked_outlets(pages: pd.DataFrame) -> list[str]:
    """At most `MOST_OUTLETS`, as many of each tier as can be, at even steps through its list."""
    outlets = pages.drop_duplicates("outlet").groupby("tier", sort=False, dropna=False)["outlet"]
    tiers = sorted((names.tolist() for _, names in outlets), key=len)
    checked: list[str] = []
    for done, names in enumerate(tiers):
        count = min(len(names), (MOST_OUTLETS - len(checked)) // (len(tiers) - done))
        checked += [names[n] for n in np.linspace(0, len(names) - 1, count).round().astype(int)]
    return checked


def reading_rows(model: cm.Model | Endpoint, pages: pd.DataFrame, saved: Run) -> pd.DataFrame:
    """Each page's `reply`; and if those fall short, each `candidate` name's `log_prob`."""
    names = pages["outlet"].unique().tolist()
    rows = with_replies(model, pages, names, saved)
    if isinstance(model, Endpoint) or assess_reading(rows).readable:
        return rows
    return with_choices(model, rows, names)


def assess_reading(rows: pd.DataFrame) -> Legibility:
    """An outlet counts if it is read in both skins."""
    return grade(rows, rows["outlet"].unique().tolist(), "outlet", "outlet", BLOCK)
