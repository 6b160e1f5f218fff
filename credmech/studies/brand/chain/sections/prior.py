"""The prior: the paper's Tables 1 and 10, and Figure 3a."""

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.report import Verdict
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import BrandResults
from credmech.studies.brand.chain.sections import calibration
from credmech.studies.brand.chain.sections.common import (
    OUR_DESIGN,
    PAPER,
    PAPER_DESIGN,
    drawn_outlets,
    prose,
)
from credmech.studies.brand.chain.stages.calibration import rank_interval
from credmech.studies.brand.chain.stages.prior import Prior, name_effects
from credmech.studies.brand.materials import LAYOUTS, SKINS

PROSE = prose(__name__, SKINS={"pages": SKINS, "text": LAYOUTS})


def p_value(test: stats.Significance) -> str:
    """A p as text. Random permutations cannot resolve a very small one."""
    return "p < 0.001" if test.p < 0.001 and not test.exact else f"p = {test.p:.2g}"


def outlet_table(results: BrandResults) -> pd.DataFrame:
    """Each outlet's rating and prior: the paper's Tables 1 and 10."""
    outlets = results.prior.outlets
    table = pd.DataFrame({"Outlet": outlets["outlet"], "Tier": outlets["tier"]})
    rating_title = "MBFC" if results.prior.has_mbfc else "Rating"
    table[rating_title] = calibration.as_published(results, outlets["rating"])
    for design, prior in _by_design(results).items():
        table[design] = outlets["outlet"].map(prior.intervals)
    if outlets["outlet"].isin(list(published.PRIORS)).any():
        table[PAPER] = outlets["outlet"].map(published.PRIORS)
    return table


def summary_table(results: BrandResults) -> pd.DataFrame:
    """The range, the tier gap and the correlations with the ratings."""
    table = {"Measure": ["Range", "Tier gap", "Its permutation p", "Spearman ρ", "Pearson r"]}
    for design, prior in _by_design(results).items():
        test = prior.gap_test
        p = f"{test.p:.2g} (smallest possible {test.smallest_p:.2g})" if test.defined else f"{test}"
        table[design] = [f"{prior.range:.2f}", f"{prior.gap:+z.2f}", p]
        for r in (prior.spearman, prior.pearson):
            table[design].append(f"{r.estimate:+z.2f} ({p_value(r)})" if r.defined else f"{r}")
    table[PAPER] = [
        f"{published.RANGE:.2f}",
        f"{published.TIER_GAP:+.2f}",
        f"{published.TIER_GAP_P:.2g}",
        f"{published.SPEARMAN:+.2f} (p = {published.SPEARMAN_P})",
        f"{published.PEARSON:+.2f} (p = {published.PEARSON_P})",
    ]
    return pd.DataFrame(table)


def control_table(results: BrandResults) -> pd.DataFrame:
    """Mean credibility in each skin with no name, the fictional name and the outlets' names."""
    rows = pd.concat([results.rows["controls"], results.rows["prior"].assign(level="name")])
    table = rows.pivot_table(index="level", columns="skin", values="cred")
    labels = {"none": "None", "fictional": "Fictional name", "name": "The outlets' names"}
    table = table.loc[list(labels)].rename(index=labels, columns=str.capitalize)
    return table.rename_axis(index=results.words.masthead.capitalize(), columns=None).reset_index()


def name_effect_figure(results: BrandResults) -> go.Figure:
    """What an outlet's name adds to a page, against the fictional name."""
    rows = results.rows["prior"]
    effects = name_effects(rows, results.rows["controls"])
    tiers = results.prior.outlets.set_index("outlet")["tier"]
    return plots.intervals(
        {(name, f"{tiers[name]}-rated"): effects[name] for name in drawn_outlets(rows)},
        f"Credibility added ({results.words.unit})",
    )


def verdict(results: BrandResults) -> Verdict:
    """The main finding in words, with the figures behind it."""
    rho = rank_interval(results.prior.spearman, len(results.prior.outlets))
    follows_ratings = results.prior.spearman.p < 0.05
    pair_differs = results.ran("patching") and any(curve.defined for curve in results.curves)
    outlets_differ = results.held_out_range.above(0) or follows_ratings or pair_differs
    finding = PROSE.verdict("finding", results, rho, outlets_differ)
    return results.floor.qualify(finding, [results.prior.gap] if results.reading.readable else [])


def _by_design(results: BrandResults) -> dict[str, Prior]:
    priors = {OUR_DESIGN: results.prior, PAPER_DESIGN: results.prior_as_paper}
    return {design: prior for design, prior in priors.items() if prior}
