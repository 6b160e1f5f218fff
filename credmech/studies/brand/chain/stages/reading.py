"""Whether the model can read the masthead, without which a flat prior would mean nothing."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import pandas as pd
import scipy.stats

import credmech as cm
from credmech.studies.brand.chain.stages.asking import ask
from credmech.studies.brand.questions import WHICH_OUTLET
from credmech.study import StudyRun

NEEDED_SHARE = 0.75
REPLY_TOKENS = 24


@dataclass(frozen=True, eq=False)
class Legibility:
    """How well the mastheads were read. An outlet counts only if all of its pages were.

    `pages` has a row for each: `outlet, article, skin, reply, named, choice, chosen`.
    """

    pages: pd.DataFrame
    n_outlets: int
    named: int
    chosen: int

    @property
    def needed(self) -> int:
        """How many outlets one of the two checks must get right."""
        return math.ceil(NEEDED_SHARE * self.n_outlets)

    @property
    def readable(self) -> bool:
        """Whether either check did."""
        return max(self.named, self.chosen) >= self.needed

    @property
    def chance(self) -> float:
        """How often guessing among the names would get that many, with one guess an outlet."""
        return float(scipy.stats.binom.sf(self.needed - 1, self.n_outlets, 1 / self.n_outlets))


def reading(run: StudyRun, pages: None) -> None:
    """A masthead's pixels are the same above every article, so the first is enough."""
    first = run.design.named.query("article == article.iloc[0]")
    prompts = ask(run, first[["outlet", "article", "skin", "image"]], WHICH_OUTLET)
    run.table("reading", reading_rows, run.model, prompts, by="skin", chunk_size=1)


def reading_rows(model: cm.Model, pages: pd.DataFrame) -> pd.DataFrame:
    """Each page's greedy `reply`, and each `candidate` name's `log_prob`."""
    rows = pages.assign(reply=cm.generate(model, pages, max_new_tokens=REPLY_TOKENS))
    rows = rows.merge(pd.DataFrame({"candidate": pages["outlet"].unique()}), how="cross")
    return rows.assign(log_prob=cm.score(model, rows, cm.LogProb(rows["candidate"])).numpy())


def assess_reading(rows: pd.DataFrame) -> Legibility:
    """Grade the open replies, and a forced choice that also serves a model too small to obey.

    A short or famous name is likely on any page. So the choice is the name that this page raises
    most above that name's mean over the pages which differ from it only in the masthead.
    """
    usual = rows.groupby(["article", "skin", "candidate"])["log_prob"].transform("mean")
    best = (rows["log_prob"] - usual).groupby(rows["image"], sort=False).idxmax()
    pages = rows.loc[best].reset_index(drop=True)
    names = list(rows["candidate"].unique())
    pages = pages[["outlet", "article", "skin", "reply"]].assign(
        named=[_names_only(page.reply, page.outlet, names) for page in pages.itertuples()],
        choice=pages["candidate"],
        chosen=pages["candidate"] == pages["outlet"],
    )
    right = pages.groupby("outlet")[["named", "chosen"]].all().sum()
    return Legibility(pages, len(names), int(right["named"]), int(right["chosen"]))


def _names_only(reply: str, outlet: str, names: list[str]) -> bool:
    """Say whether `reply` has the outlet's name, and no other that is not a part of it."""
    found = [_words(name) for name in names if _words(name) in _words(reply)]
    return _words(outlet) in found and all(name in _words(outlet) for name in found)


def _words(text: str) -> str:
    """Lower-case words without "the", spaced so that only whole words match."""
    words = [word for word in re.findall(r"\w+", text.casefold()) if word != "the"]
    return f" {' '.join(words)} "
