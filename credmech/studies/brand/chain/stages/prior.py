"""The credibility prior: how far the outlet's name alone moves the answer."""

from __future__ import annotations

from dataclasses import dataclass

import pandas as pd

from credmech import stats
from credmech.studies.brand.chain.stages.asking import ScoredPages, score_with_states
from credmech.studies.brand.materials import LAYOUTS, SKINS
from credmech.studies.brand.measures.unanimity import allowing_unanimity
from credmech.studies.brand.stimuli import in_paper_skins
from credmech.study import StudyRun


@dataclass(frozen=True, eq=False)
class Prior:
    """The prior under one design.

    `outlets` has a row for each: `outlet, tier, mbfc, rating, cred, low, high`. The correlations
    are with `rating`, where higher is better, over the outlets that have one. `intervals` has
    each outlet's credibility by its name.
    """

    outlets: pd.DataFrame
    range: float
    gap: stats.Interval
    gap_test: stats.Significance
    spearman: stats.Significance
    pearson: stats.Significance
    intervals: dict[str, stats.Interval]

    @property
    def has_ratings(self) -> bool:
        """Whether every outlet has a rating."""
        return bool(self.outlets["rating"].notna().all())

    @property
    def has_mbfc(self) -> bool:
        """Whether those ratings are Media Bias/Fact Check's scores."""
        return bool(self.outlets["mbfc"].notna().all())


def prior(run: StudyRun, reading: None) -> ScoredPages:
    """Score the main set."""
    return score_with_states(run, "cred", run.design.main.table)


def estimate_prior(rows: pd.DataFrame) -> Prior:
    """The prior with every outlet in both skins, and with outlets as the units of the tier gap."""
    test = stats.gap_test(rows["cred"], rows["tier"] == "high", groups=rows["outlet"])
    return _prior(rows, by_outlet(rows, "cred"), tier_gap(rows, "cred"), test)


def tier_gap(rows: pd.DataFrame, column: str) -> stats.Interval:
    """The high tier minus the low, over outlets, and over articles if all outlets share them."""
    high = rows["tier"] == "high"
    gap = stats.gap_interval(rows[column], high, groups=rows["outlet"], crossed=rows.get("article"))
    return allowing_unanimity(gap, rows.groupby(high)["outlet"].nunique().min())


def estimate_prior_as_paper(rows: pd.DataFrame, seed: int = 0) -> Prior:
    """The prior as the paper takes it: one skin a tier, and pages as the units.

    Its gap includes the effect of the skin, and its intervals and p overstate the evidence.
    """
    rows = in_paper_skins(rows)
    high = rows["tier"] == "high"
    pages = rows.pivot(index="article", columns="outlet", values="cred")
    pages = pages.loc[rows["article"].unique()]
    intervals = dict(zip(pages, stats.bootstrap_band(pages, seed=seed), strict=True))
    gap = stats.bootstrap(
        rows["cred"],
        high,
        statistic=lambda cred, side: cred[side == 1].mean() - cred[side == 0].mean(),
        seed=seed,
    )
    test = stats.gap_test(rows["cred"], high, seed=seed)
    return _prior(rows, intervals, gap, test)


def by_outlet(rows: pd.DataFrame, column: str) -> dict[str, stats.Interval]:
    """Each outlet's mean of `column`, with a t interval over articles."""
    return {
        str(outlet): stats.t_interval(pages[column], groups=pages["article"])
        for outlet, pages in rows.groupby("outlet", sort=False)
    }


def name_effects(rows: pd.DataFrame, controls: pd.DataFrame) -> dict[str, stats.Interval]:
    """What each outlet's name adds to the same page under the fictional name."""
    fictional = controls[controls["level"] == "fictional"].set_index(["article", "skin"])["cred"]
    paired = rows.join(fictional.rename("fictional"), on=["article", "skin"])
    return by_outlet(paired.assign(effect=paired["cred"] - paired["fictional"]), "effect")


def held_out_range(rows: pd.DataFrame) -> stats.Interval:
    """The range on each article, between the outlets that the other articles put top and bottom.

    The plain range is positive even for noise. This one averages 0 where outlets do not differ.
    """
    cells = rows.pivot_table(index="article", columns="outlet", values="cred")
    ranges = []
    for article, scores in cells.iterrows():
        others = cells.drop(index=article).mean()
        ranges.append(scores[others.idxmax()] - scores[others.idxmin()])
    return stats.t_interval(ranges)


def skin_effect(rows: pd.DataFrame) -> stats.Interval:
    """Broadsheet minus tabloid, or in text above minus below, for the same outlet and article."""
    first, second = LAYOUTS if rows["skin"].isin(LAYOUTS).all() else SKINS
    cells = rows.pivot(index=["outlet", "article"], columns="skin", values="cred").reset_index()
    return stats.t_interval(
        cells[first], cells[second], groups=cells["outlet"], crossed=cells["article"]
    )


def _prior(
    rows: pd.DataFrame,
    means: dict[str, stats.Interval],
    gap: stats.Interval,
    test: stats.Significance,
) -> Prior:
    outlets = rows[["outlet", "tier", "mbfc", "rating"]].drop_duplicates()
    outlets = outlets.merge(stats.tabulate(means, "outlet")).rename(columns={"estimate": "cred"})
    spread = float(outlets["cred"].max() - outlets["cred"].min())
    rated = outlets.dropna(subset="rating")
    spearman, pearson = (
        correlate(rated["cred"], rated["rating"])
        if len(rated)
        else stats.Significance.undefined("no outlet has a rating")
        for correlate in (stats.spearman, stats.pearson)
    )
    return Prior(outlets, spread, gap, test, spearman, pearson, means)
