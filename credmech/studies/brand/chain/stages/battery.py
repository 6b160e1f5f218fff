"""The paper's battery: does a page's look matter, beside its words and against a label?"""

from __future__ import annotations

import pandas as pd

import credmech as cm
from credmech import stats
from credmech.studies.brand.chain.stages.asking import ScoredPages, score
from credmech.studies.brand.materials import Materials
from credmech.studies.brand.measures.unanimity import over_articles
from credmech.studies.brand.pages.page import Page
from credmech.study import StudyRun

HIGH_LOOK = "broadsheet"


def battery(run: StudyRun, prior: ScoredPages) -> None:
    """Score the social card, the labelled pages, and the pages' words with no image."""
    pages = run.design.pages("battery")
    score(run, "social", pages[pages["label"].isna() & (pages["skin"] == "social")])
    score(run, "labels", pages[pages["label"].notna()])
    score(run, "texts", as_text(run.design.materials))


def as_text(materials: Materials) -> pd.DataFrame:
    """For each `article`, its page's words, to which a question is put."""
    pages = [Page(article, HIGH_LOOK, "fictional") for article in materials.versions()]
    prompts = [cm.Prompt(f"{page.text()}\n\n") for page in pages]
    return pd.DataFrame({"article": materials.article_ids, "prompt": prompts})


def skin_means(pages: pd.DataFrame) -> dict[str, stats.Interval]:
    """Each skin's credibility, over articles."""
    cells = _by(pages, "skin")
    return {str(skin): stats.t_interval(cells[skin]) for skin in cells}


def skin_effects(pages: pd.DataFrame) -> dict[str, stats.Interval]:
    """The broadsheet minus each other skin, article by article."""
    cells = _by(pages, "skin")
    others = cells.drop(columns=HIGH_LOOK)
    return {str(skin): stats.t_interval(cells[HIGH_LOOK], others[skin]) for skin in others}


def image_effects(pages: pd.DataFrame, texts: pd.DataFrame) -> dict[str, stats.Interval]:
    """The picture minus the same words as text, in each skin and in "all"."""
    cells = _by(pages, "skin").sub(texts.set_index("article")["cred"], axis=0)
    cells["all"] = cells.mean(axis=1)
    return {str(skin): stats.t_interval(cells[skin]) for skin in cells}


def look_and_label(labelled: pd.DataFrame) -> dict[str, stats.Interval]:
    """The effects of "look" and "label" with the other held fixed, and "look minus label"."""
    look = _by(labelled.assign(look=_look(labelled)), "look").eval("high - low")
    label = _by(labelled, "label").eval("high - low")
    return {
        "look": over_articles(look),
        "label": over_articles(label),
        "look minus label": over_articles(look - label),
    }


def follows_look(labelled: pd.DataFrame) -> dict[str, tuple[int, int]]:
    """The paper's count: of the pages whose label contradicts a "high" or "low" look, how many get
    the answer that goes with the look, and out of how many."""
    rows = labelled.assign(look=_look(labelled)).query("look != label")
    follows = (rows["cred"] > 0) == (rows["look"] == "high")
    by_look = follows.groupby(rows["look"])
    return {str(look): (int(pages.sum()), len(pages)) for look, pages in by_look}


def _look(pages: pd.DataFrame) -> pd.Series:
    return (pages["skin"] == HIGH_LOOK).map({True: "high", False: "low"})


def _by(pages: pd.DataFrame, column: str) -> pd.DataFrame:
    return pages.pivot_table(index="article", columns=column, values="cred", sort=False)
