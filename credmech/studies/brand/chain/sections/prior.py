"""The prior: the paper's Tables 1 and 10, and Figures 3a and 16."""

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.report import Block, Figure, NotRun, Paragraph, Table, Verdict
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections.common import DESIGNS, PAPER
from credmech.studies.brand.chain.stages.prior import (
    Prior,
    held_out_range,
    name_effects,
    skin_effect,
)
from credmech.studies.brand.reading import what_to_try

RATINGS = {"mbfc": "MBFC", "rating": "Rating"}
_SCALES = {
    "mbfc": "MBFC factual-reporting score (lower is more factual)",
    "rating": "rating (higher is better)",
}


def outlet_table(results: Results) -> pd.DataFrame:
    """Each outlet's rating and prior: the paper's Tables 1 and 10."""
    outlets, scale = results.prior.outlets, rating_scale(results.prior)
    return pd.DataFrame(
        {
            "Outlet": outlets["outlet"],
            "Tier": outlets["tier"],
            RATINGS[scale]: outlets[scale],
            DESIGNS["ours"]: outlets["outlet"].map(_priors(results.prior)),
            DESIGNS["paper"]: outlets["outlet"].map(_priors(results.prior_as_paper)),
            PAPER: outlets["outlet"].map(published.PRIORS),
        }
    )


def summary_table(results: Results) -> pd.DataFrame:
    """The range, the tier gap and the correlations with the ratings."""
    return pd.DataFrame(
        {
            "Measure": ["Range", "Tier gap", "Its permutation p", "Spearman ρ", "Pearson r"],
            DESIGNS["ours"]: _summary(results.prior),
            DESIGNS["paper"]: _summary(results.prior_as_paper),
            PAPER: [
                f"{published.RANGE:.2f}",
                f"{published.TIER_GAP:+.2f}",
                f"{published.TIER_GAP_P:.2g}",
                f"{published.SPEARMAN:+.2f} (p = {published.SPEARMAN_P})",
                f"{published.PEARSON:+.2f} (p = {published.PEARSON_P})",
            ],
        }
    )


def control_table(results: Results) -> pd.DataFrame:
    """Mean credibility for each masthead level in each skin."""
    rows = pd.concat([results.rows["controls"], results.rows["prior"].assign(level="name")])
    table = rows.pivot_table(index="level", columns="skin", values="cred")
    labels = {"none": "None", "fictional": "Fictional name", "name": "The outlets' names"}
    table = table.loc[list(labels)].rename(index=labels, columns=str.capitalize)
    return table.rename_axis(index="Masthead", columns=None).reset_index()


def name_effect_figure(results: Results) -> go.Figure:
    """What each outlet's name adds to a page, against the fictional name."""
    effects = name_effects(results.rows["prior"], results.rows["controls"])
    tiers = results.prior.outlets.set_index("outlet")["tier"]
    return plots.intervals(
        {(outlet, f"{tiers[outlet]} tier"): each for outlet, each in effects.items()},
        "credibility minus that of the fictional name (log-odds)",
    )


def rating_scale(prior: Prior) -> str:
    """The column of ratings to show: "mbfc" if every outlet has one, and otherwise "rating"."""
    return "mbfc" if prior.outlets["mbfc"].notna().all() else "rating"


def rating_figure(prior: Prior) -> go.Figure:
    """Each rated outlet's prior against its rating."""
    scale = rating_scale(prior)
    rated = prior.outlets.dropna(subset=scale)
    return plots.scatter(
        rated.assign(tier=rated["tier"] + " tier"),
        *(scale, "cred", "tier"),
        label="outlet",
        x_title=_SCALES[scale],
        y_title="credibility (log-odds)",
    )


def verdict(results: Results) -> Verdict:
    """The main finding in words, with the figures behind it."""
    gap, reading = results.prior.gap, results.reading
    read = f"Asked for the outlets' names, the model got {reading.counts}."
    if reading.readable and reading.named < reading.needed:
        read += " Only the forced choice passes: the names get through, but the reading is weak."
    measured = f"High-rated minus low-rated outlets: {gap:+.2f} log-odds."
    if results.finding == "unreadable":
        advice = what_to_try(results.settings.get("model", {}), results.medium)
        return Verdict(
            "Unreadable: the model does not read the mastheads reliably, so this run cannot say "
            "whether it has a prior.",
            f"{read} {advice} {measured} That cannot be "
            "put down to the outlets' identity, whatever its size.",
            "warning",
        )
    if results.finding == "prior":
        trusted = "more" if gap.above(0) else "less"
        against = "" if gap.above(0) else ", against the ratings"
        return Verdict(
            f"Prior: the model trusts the same page {trusted} under a high-rated outlet's "
            f"name{against}.",
            f"{measured} {read}",
            "found",
        )
    return Verdict(
        "Readable, no prior detected: the model reads the mastheads, but the gap between "
        "high-rated and low-rated outlets may be 0.",
        f"{measured} A gap inside the interval is not ruled out, nor is a liking for single "
        f"outlets. {read}",
    )


def blocks(results: Results) -> list[Block]:
    """The section."""
    rows, prior = results.rows["prior"], results.prior
    tiers = "The outlets' tiers and ratings were given with them."
    if rating_scale(prior) == "mbfc":
        tiers = (
            "Outlets fall into a high and a low tier by their Media Bias/Fact Check (MBFC) "
            "factual-reporting score, one third party's rating."
        )
    against_ratings: Block = NotRun("Credibility against the rating", "No outlet has a rating.")
    if prior.outlets["rating"].notna().any():
        caption = "Credibility against the rating, in our design."
        against_ratings = Figure(rating_figure(prior), caption, "figure16")
    return [
        Paragraph(
            f"{tiers} The tier gap is the high tier's "
            "mean credibility minus the low tier's; the range is the top outlet's minus the "
            "bottom one's. A positive correlation means agreement with the ratings."
        ),
        Table(
            summary_table(results),
            "The prior in sum. Each p for this model is two-sided, and exact up to 8 outlets; "
            "the paper's p for Spearman matches the one-sided exact value.",
            name="table1-summary",
        ),
        Paragraph(
            "A range is positive even for noise. Choosing the top and bottom outlets on some "
            f"articles and measuring them on another gives {held_out_range(rows):+.2f}. The skin "
            f"alone, broadsheet minus tabloid, moves credibility by {skin_effect(rows):+.2f}."
        ),
        Figure(
            name_effect_figure(results),
            "What each name adds to the very same page. Intervals are over articles.",
            "figure3a",
        ),
        Table(
            outlet_table(results),
            "Credibility by outlet. These intervals also hold the differences between articles.",
            {RATINGS[rating_scale(prior)]: "g"} | dict.fromkeys([*DESIGNS.values(), PAPER], "+.2f"),
            name="table1",
        ),
        against_ratings,
        Table(
            control_table(results),
            "Mean credibility by masthead and skin.",
            {"Broadsheet": "+.2f", "Tabloid": "+.2f"},
        ),
    ]


def _priors(prior: Prior) -> dict[str, stats.Interval]:
    return {
        row.outlet: stats.Interval(row.cred, row.low, row.high)
        for row in prior.outlets.itertuples()
    }


def _summary(prior: Prior) -> list[str]:
    test = prior.gap_test
    p = f"{test.p:.2g} (smallest possible {test.smallest_p:.2g})" if test.defined else f"{test}"
    correlations = [
        f"{c.estimate:+.2f} (p = {c.p:.2g})" if c.defined else f"{c}"
        for c in (prior.spearman, prior.pearson)
    ]
    return [f"{prior.range:.2f}", f"{prior.gap:+.2f}", p, *correlations]
