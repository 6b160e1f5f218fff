"""The prior: the paper's Tables 1 and 10, and Figure 3a."""

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.report import Block, Figure, Paragraph, Table, Verdict
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections import calibration
from credmech.studies.brand.chain.sections.common import (
    DESIGNS,
    PAPER,
    drawn_outlets,
    signed,
    which_are_drawn,
)
from credmech.studies.brand.chain.stages.prior import (
    Prior,
    held_out_range,
    name_effects,
    skin_effect,
)
from credmech.studies.brand.materials import LAYOUTS, SKINS
from credmech.studies.brand.measures.reading import what_to_try


def outlet_table(results: Results) -> pd.DataFrame:
    """Each outlet's rating and prior: the paper's Tables 1 and 10."""
    outlets = results.prior.outlets
    rating = calibration.as_published(results, outlets["rating"])
    table = {"Outlet": outlets["outlet"], "Tier": outlets["tier"], _rating_title(results): rating}
    for design, prior in _designs(results).items():
        table[design] = outlets["outlet"].map(_priors(prior))
    if outlets["outlet"].isin(list(published.PRIORS)).any():
        table[PAPER] = outlets["outlet"].map(published.PRIORS)
    return pd.DataFrame(table)


def summary_table(results: Results) -> pd.DataFrame:
    """The range, the tier gap and the correlations with the ratings."""
    return pd.DataFrame(
        {
            "Measure": ["Range", "Tier gap", "Its permutation p", "Spearman ρ", "Pearson r"],
            **{design: _summary(prior) for design, prior in _designs(results).items()},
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
    title = results.words.masthead.capitalize()
    return table.rename_axis(index=title, columns=None).reset_index()


def name_effect_figure(results: Results) -> go.Figure:
    """What an outlet's name adds to a page, against the fictional name."""
    rows = results.rows["prior"]
    effects = name_effects(rows, results.rows["controls"])
    tiers = results.prior.outlets.set_index("outlet")["tier"]
    return plots.intervals(
        {(name, f"{tiers[name]} tier"): effects[name] for name in drawn_outlets(rows)},
        f"credibility minus that of the fictional name ({results.words.unit})",
    )


def verdict(results: Results) -> Verdict:
    """The main finding in words, with the figures behind it."""
    gap, reading, words = results.prior.gap, results.reading, results.words
    read = f"Asked for the outlets' names, the model got {reading.counts}."
    if reading.readable and reading.named < reading.needed:
        read += " Only the forced choice passes: the names get through, but the reading is weak."
    tiers, asked = results.prior.outlets["tier"].value_counts(), results.question
    measured = (
        f"The {tiers['high']:,} high-rated outlets minus the {tiers['low']:,} low-rated ones: "
        f"{gap:+.2f} {words.unit} of {asked.yes} against {asked.no} (brackets hold a 95% interval)."
    )
    if calibration.is_rated(results):
        measured += f" {calibration.agreement(results)}"
    if results.finding == "unreadable":
        advice = what_to_try(results.settings.get("model", {}), results.medium)
        return Verdict(
            f"Unreadable: the model does not read the {words.masthead}s reliably, so this run "
            "cannot say whether it has a prior.",
            f"{read} {advice} {measured} That cannot be put down to the outlets' identity, "
            "whatever its size.",
            "warning",
        )
    if results.finding == "cannot tell":
        why = "some scores are only bounds"
        if results.scoring == "replies":
            why = "most replies give neither answer"
        return Verdict(
            f"This run cannot tell whether the model has a prior: no gap is seen, but {why}.",
            f"{measured} {read}",
            "warning",
        )
    if results.finding == "prior":
        trusted = "more" if gap.above(0) else "less"
        against = "" if gap.above(0) else ", against the ratings"
        return Verdict(
            f"Prior: the model trusts the same {words.page} {trusted} under a high-rated outlet's "
            f"name{against}.",
            f"{measured} {read}",
            "found",
        )
    return Verdict(
        f"Readable, no prior detected: the model reads the {words.masthead}s, but the gap between "
        "high-rated and low-rated outlets may be 0.",
        f"{measured} This finding goes by the gap alone. A gap inside the interval is not ruled "
        f"out. {read}",
    )


def single_outlets(results: Results) -> list[Verdict]:
    """What is established short of a prior: that names differ, if they clearly do."""
    spread = held_out_range(results.rows["prior"])
    if not spread.above(0):
        return []
    cred = results.prior.outlets.set_index("outlet")["cred"]
    most, least = cred.idxmax(), cred.idxmin()
    text = f"The name alone moves the answer: {most} is trusted most, and {least} least."
    detail = (
        "With the top and the bottom outlet picked on other articles, they differ by "
        f"{spread:+.2f} {results.words.unit} (brackets hold a 95% interval). That shows a liking "
        "for single outlets, not that it follows their ratings."
    )
    return [Verdict(text, detail, "found")]


def blocks(results: Results) -> list[Block]:
    """The section."""
    rows, words = results.rows["prior"], results.words
    skins = " minus ".join(LAYOUTS if results.medium == "text" else SKINS)
    outlets, controls = outlet_table(results), control_table(results)
    return [
        Paragraph(_where_from(results)),
        Paragraph(
            "The tier gap is the high tier's mean credibility minus the low tier's; the range is "
            "the top outlet's minus the bottom one's. Spearman's ρ compares the outlets' order "
            "with the ratings', and Pearson's r their values: 1 is full agreement, and 0 none. A "
            "permutation p is how often shuffled tiers or ratings give as much."
        ),
        Table(
            summary_table(results),
            "The prior in sum. Each p for this model is two-sided, and exact up to 8 outlets; "
            "the paper's p for Spearman matches the one-sided exact value.",
            name="table1-summary",
        ),
        Paragraph(
            "A range is positive even for noise. Choosing the top and bottom outlets on some "
            f"articles and measuring them on another gives {held_out_range(rows):+.2f}. The "
            f"{words.skin} alone, {skins}, moves credibility by {skin_effect(rows):+.2f}."
        ),
        Figure(
            name_effect_figure(results),
            f"What each name adds to the very same {words.page}. Intervals are over articles."
            + which_are_drawn(rows),
            "figure3a",
        ),
        Table(
            outlets,
            "Credibility by outlet. These intervals also hold the differences between articles.",
            signed(outlets) | {_rating_title(results): ".4g"},
            name="table1",
        ),
        Table(
            controls, f"Mean credibility by {words.masthead} and {words.skin}.", signed(controls)
        ),
    ]


def _where_from(results: Results) -> str:
    if results.selection:
        return str(results.selection)
    if calibration.is_mbfc(results):
        return (
            "Outlets fall into a high and a low tier by their Media Bias/Fact Check (MBFC) "
            "factual-reporting score, one third party's rating."
        )
    return "The outlets' tiers and ratings were given with them."


def _rating_title(results: Results) -> str:
    return "MBFC" if calibration.is_mbfc(results) else "Rating"


def _designs(results: Results) -> dict[str, Prior]:
    priors = {"ours": results.prior, "paper": results.prior_as_paper}
    return {DESIGNS[name]: prior for name, prior in priors.items() if prior}


def _priors(prior: Prior) -> dict[str, stats.Interval]:
    return {
        row.outlet: stats.Interval(row.cred, row.low, row.high)
        for row in prior.outlets.itertuples()
    }


def _summary(prior: Prior) -> list[str]:
    test = prior.gap_test
    p = f"{test.p:.2g} (smallest possible {test.smallest_p:.2g})" if test.defined else f"{test}"
    correlations = [
        f"{c.estimate:+.2f} ({calibration.p_value(c)})" if c.defined else f"{c}"
        for c in (prior.spearman, prior.pearson)
    ]
    return [f"{prior.range:.2f}", f"{prior.gap:+.2f}", p, *correlations]
