"""Channel isolation, and name against logo: the paper's Table 5, Appendix I and Figure 3b."""

from collections.abc import Iterator

import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.report import Block, Figure, Heading, Paragraph, Table, Verdict
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections.common import (
    cred_title,
    drawn_outlets,
    gallery,
    signed,
    which_are_drawn,
)
from credmech.studies.brand.chain.stages import channels
from credmech.studies.brand.chain.stages.prior import by_outlet
from credmech.studies.brand.chain.stages.robustness import variant


def level_table(results: Results) -> pd.DataFrame:
    """Mean credibility for each skin and masthead level, with names and logos by tier."""
    rows = results.rows
    shown = {
        level: rows[name] for name, level in [("prior", "name"), ("logos", "logo")] if name in rows
    }
    by_tier = [
        own.assign(level=f"{level}, " + own["tier"] + " tier") for level, own in shown.items()
    ]
    pages = pd.concat(
        [rows["controls"].sort_values("level", ascending=False), rows["social"], *by_tier]
    )
    table = pages.pivot_table(index="skin", columns="level", values="cred", sort=False)
    return (
        table.rename_axis(index="skin", columns=None).reset_index().rename(columns=str.capitalize)
    )


def step_table(results: Results) -> pd.DataFrame:
    """For each outlet: what a masthead adds to none, its name to that, and its logo to its name."""
    levels = channels.by_level(*map(results.rows.get, ("prior", "controls", "logos")))
    return pd.DataFrame(
        {"Outlet": outlet} | {step.capitalize(): each for step, each in steps.items()}
        for outlet, steps in channels.decomposition(levels).items()
    )


def logo_table(results: Results) -> pd.DataFrame:
    """Each outlet's credibility by name and by logo."""
    names, logos = (by_outlet(results.rows[name], "cred") for name in ("prior", "logos"))
    return pd.DataFrame(
        {
            "Outlet": outlet,
            "Name": names[outlet],
            "Logo": logo,
            "The paper's name": published.PRIORS.get(outlet),
            "The paper's logo": published.LOGOS.get(outlet),
        }
        for outlet, logo in logos.items()
    )


def logo_figure(results: Results) -> go.Figure:
    """Each outlet's credibility by name and by logo."""
    drawn = drawn_outlets(results.rows["logos"])
    found = {
        (outlet, level): each
        for name, level in [("prior", "name"), ("logos", "logo")]
        for outlet, each in by_outlet(results.rows[name], "cred").items()
        if outlet in drawn
    }
    return plots.intervals(found, cred_title(results), reference=None)


def verdict(results: Results) -> Verdict:
    """Whether logos alone set the tiers apart."""
    logos = variant(results.rows["logos"], results.rows["prior"])
    detail = (
        f"With the logo in place of the name, the tier gap is {logos.gap:+.2f} "
        f"{results.words.unit} and the range {logos.range:.2f} (the paper's range: "
        f"{published.LOGO_RANGE}). Rank agreement with the names is {logos.agreement}. A logo that "
        "spells the name is no separate channel."
    )
    if logos.gap.above(0):
        return Verdict("The logos alone set the high tier above the low.", detail, "found")
    if logos.gap.below(0):
        return Verdict("The logos alone set the low tier above the high.", detail, "warning")
    return Verdict("The logos alone do not clearly set the tiers apart.", detail)


def blocks(results: Results) -> Iterator[Block]:
    """The section."""
    yield Paragraph(
        "The masthead is built up in steps: none, a fictional name, the outlet's name, and its "
        "logo in place of the name. Nothing else on the page changes."
    )
    levels, steps = level_table(results), step_table(results)
    yield Table(levels, "Mean credibility.", signed(levels), name="table5-levels")
    caption = "What each step adds to the one before, over articles."
    yield Table(steps, caption, signed(steps), name="table5-steps")
    yield Heading("Name against logo", 2)
    samples, logos = results.rows["logos"].groupby("tier", sort=False).head(1), logo_table(results)
    yield gallery(results, samples["image"], samples["outlet"], "Pages with a logo.")
    yield verdict(results)
    caption = "Intervals are over articles." + which_are_drawn(results.rows["logos"])
    yield Figure(logo_figure(results), caption, "figure3b")
    yield Table(logos, "Credibility by name and by logo.", signed(logos), name="appendix-i")
