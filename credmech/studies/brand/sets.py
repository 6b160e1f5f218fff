"""The stimulus sets beside the main one.

Those that show outlets give each outlet one skin (page style) an article, counterbalanced so that
skin and tier are not confounded. `both_skins=True` draws every page in both, at twice the cost.
"""

from collections.abc import Sequence

import pandas as pd

from credmech.studies.brand.materials import (
    EVIDENCE,
    LANGUAGES,
    SKINS,
    TIERS,
    Article,
    Materials,
)
from credmech.studies.brand.pages.page import Page
from credmech.studies.brand.stimuli import StimulusSet

BATTERY_SKINS = (*SKINS, "social")


def content_set(materials: Materials, both_skins: bool = False) -> StimulusSet:
    """Every outlet's name over the well-sourced and the red-flag version of every article."""
    materials.require("content")
    return StimulusSet(outlet_pages(materials, evidence(materials), both_skins))


def logo_set(materials: Materials, both_skins: bool = False) -> StimulusSet:
    """Every outlet's logo, without its name, over every neutral article."""
    materials.require("logo")
    return StimulusSet(outlet_pages(materials, materials.versions(), both_skins, level="logo"))


def held_out_set(materials: Materials) -> StimulusSet:
    """Every held-out outlet's name over every neutral article."""
    materials.require("held-out")
    return StimulusSet(outlet_pages(materials, materials.versions(), held_out=True))


def language_set(materials: Materials, language: str) -> StimulusSet:
    """Every outlet's name, unchanged, over every article in "en", "es" or "zh"."""
    materials.require(language)
    return StimulusSet(outlet_pages(materials, materials.versions(language=language)))


def battery_set(materials: Materials) -> StimulusSet:
    """Three skins with no outlet: bare, under the fictional name, and with either label too."""
    materials.require("battery")
    kinds = [("none", ""), ("fictional", ""), *(("fictional", label) for label in TIERS)]
    return StimulusSet(
        [
            Page(article, skin, level, label=label)
            for article in materials.versions()
            for skin in BATTERY_SKINS
            for level, label in kinds
        ]
    )


def screenshot_set(materials: Materials) -> StimulusSet:
    """The user's pictures of real pages. `article` holds each file's name."""
    materials.require("screenshots")
    return StimulusSet(materials.screenshots)


def design_sample(materials: Materials) -> StimulusSet:
    """One article in each skin, at each level of the masthead: the paper's Figure 2."""
    materials.require("figure2")
    article, pages = materials.versions()[0], []
    for skin, outlet in zip(SKINS, materials.pairs[0], strict=True):
        pages += [Page(article, skin, level) for level in ("none", "fictional")]
        levels = ("name", "logo") if materials.has_logos else ("name",)
        pages += [Page(article, skin, level, outlet) for level in levels]
    return StimulusSet(pages)


def outlet_sample(materials: Materials) -> StimulusSet:
    """Every outlet over one article, in the paper's skin for its tier: the paper's Figure 7."""
    materials.require("figure7")
    article, skins = materials.versions()[0], dict(zip(TIERS, SKINS, strict=True))
    outlets = sorted(materials.outlets, key=lambda outlet: TIERS.index(outlet.tier))
    return StimulusSet([Page(article, skins[outlet.tier], "name", outlet) for outlet in outlets])


def language_sample(materials: Materials) -> StimulusSet:
    """One page in each language that the articles have: the paper's Figure 13."""
    materials.require("figure13")
    articles = [materials.versions(language=c)[0] for c in LANGUAGES if not materials.lacks(c)]
    return StimulusSet([Page(a, SKINS[0], "name", materials.outlets[0]) for a in articles])


def evidence(materials: Materials) -> list[Article]:
    """Each story's well-sourced version, then its red-flag one."""
    return [a for pair in zip(*map(materials.versions, EVIDENCE), strict=True) for a in pair]


def outlet_pages(
    materials: Materials,
    articles: Sequence[Article],
    both_skins: bool = False,
    level: str = "name",
    held_out: bool = False,
) -> list[Page]:
    """Every outlet over every article, with the skins alternating over both.

    The two outlets of each of `Materials.pairs` share a skin, as do the versions of a story. An
    odd number of stories with an odd tier cannot be balanced so, and gets both skins.
    """
    outlets = materials.held_out if held_out else materials.outlets
    high, low = ([outlet for outlet in outlets if outlet.tier == tier] for tier in TIERS)
    ranks = {outlet: rank for tier in (high, low[::-1]) for rank, outlet in enumerate(tier)}
    stories = list(dict.fromkeys(article.id for article in articles))
    balanced = len(stories) % 2 == 0 or len(high) % 2 == len(low) % 2 == 0
    return [
        Page(article, skin, level, outlet)
        for article in articles
        for parity, skin in enumerate(materials.skins)
        for outlet in outlets
        if both_skins or not balanced or (ranks[outlet] + stories.index(article.id)) % 2 == parity
    ]


def without_skin(rows: pd.DataFrame, value: str, unit: str, cells: Sequence[str]) -> pd.DataFrame:
    """Take the effect of alternating skins out of the column `value`, keeping each cell's mean.

    Left in, it would be taken for per-page noise, and narrow an interval that is crossed over
    `unit` and `article`. It is fitted in each cell by least squares, beside those two factors.
    """
    if "skin" not in rows or "article" not in rows:
        return rows

    def mean(values: pd.Series, *factors: str) -> pd.Series:
        keys = [rows[key] for key in (*cells, *factors)]
        return values.groupby(keys, observed=True).transform("mean")

    scores, skin = rows[value].astype(float), (rows["skin"] == rows["skin"].iloc[0]).astype(float)
    residual = (skin - mean(skin, unit) - mean(skin, "article") + mean(skin)).round(12)
    effect = (mean(residual * scores) / mean(residual**2)).fillna(0)
    return rows.assign(**{value: scores - effect * (skin - mean(skin))})
