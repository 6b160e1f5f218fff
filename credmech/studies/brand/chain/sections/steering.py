"""Steering against the override: the paper's Figure 17 and Appendices L and M."""

from collections.abc import Iterator

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.report import Block, Figure, Heading, Paragraph, Table, Verdict
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections.common import STRENGTH, signed
from credmech.studies.brand.chain.stages.prior import tier_gap
from credmech.studies.brand.chain.stages.steering import FEATURE, POSITIVE, UNSTEERED
from credmech.studies.brand.chain.stages.steering_effects import (
    LEAST_KEPT,
    QUESTIONS,
    SCOPES,
    Effect,
    Scope,
    before_and_after,
    effect,
    gap_after,
    mean_slope,
    shift,
    slope_ratio,
    slopes,
    specificity,
)
from credmech.studies.brand.measures.questions import CRED

_CELLS = {"High tier": "+.2f", "Low tier": "+.2f"}
_FORMATS = _CELLS | {"Gap": "+.2f", "Gap cut": ".0%", "Content kept": ".0%"}
_CAPTION = (
    "At the chosen strength, with each tier's mean credibility on red-flag pages. A share is "
    "undefined where the unsteered effect may be 0."
)


def effect_table(results: Results, scope: Scope) -> pd.DataFrame:
    """What each direction does to the override at the chosen strength."""
    rows = results.rows["steering"]
    effects = {"not steered": effect(before_and_after(rows, FEATURE, 0), scope)}
    for name in _directions(rows):
        effects[name] = effect(before_and_after(rows, name, results.strength), scope)
    return _table(effects)


def prompt_table(results: Results) -> pd.DataFrame:
    """The override with the plain question and with the debiasing prompt, on reported articles."""
    rows, effects = results.reported(results.rows["override"]), {}
    for name, column in {"the plain question": "cred", "the debiasing prompt": "debiased"}.items():
        effects[name] = effect(rows.assign(before=rows["cred"], after=rows[column]), "every page")
    return _table(effects)


def control_table(results: Results) -> pd.DataFrame:
    """How far each direction moves the answer to each question, over all pages."""
    rows, strength, found = results.rows["steering"], results.strength, []
    for name in _directions(rows):
        pages = {q.capitalize(): before_and_after(rows, name, strength, q) for q in QUESTIONS}
        shifts = {question: shift(own) for question, own in pages.items()}
        found.append({"Direction": name, **shifts, "Effect": _acts_on(results, name)})
    return pd.DataFrame(found)


def slope_table(results: Results) -> pd.DataFrame:
    """Each direction's slope on the study's high-tier outlets and on held-out ones."""
    new, known = results.rows["held_out"], results.rows["signed"]
    found = []
    for name in _directions(new):
        theirs, ours = (slopes(rows, name, results.strength) for rows in (new, known))
        found.append(
            {
                "Direction": name,
                "The study's outlets": mean_slope(ours),
                "Held-out outlets": mean_slope(theirs),
                "Their ratio": slope_ratio(theirs, ours),
            }
        )
    return pd.DataFrame(found)


def gap_figure(results: Results, scope: Scope) -> go.Figure:
    """The gap that is left at each strength. Only the negative feature has its band drawn."""
    rows = results.rows["steering"]
    gaps = {
        (name, strength): gap_after(before_and_after(rows, name, strength), scope)
        for name in _directions(rows)
        for strength in sorted(set(rows["strength"]))
    }
    table = stats.tabulate(gaps, "direction", "strength")
    table.loc[table["direction"] != FEATURE, ["low", "high"]] = float("nan")
    # The strengths double, so they are drawn as evenly spaced labels.
    chosen = sorted(set(table["strength"])).index(results.strength)
    table["strength"] = table["strength"].map("{:g}".format)
    figure = plots.curves(
        table,
        *("strength", "estimate", "direction", "low", "high"),
        x_title=STRENGTH,
        y_title="tier gap on red-flag pages (log-odds)",
        reference=0,
    )
    return figure.add_vline(chosen, line={"color": "#5c6470", "dash": "dash", "width": 1})


def verdict(results: Results) -> Verdict:
    """Whether the feature cuts the gap where a deployment could use it, and by what means."""
    rows = results.rows["steering"]
    pages = before_and_after(rows, FEATURE, results.strength)
    own, deployed = (effect(pages, scope) for scope in SCOPES)
    acts_on = _acts_on(results, FEATURE)
    means = {
        "credibility": "The feature lowers credibility, raises Yes on the flipped question and "
        "spares the unrelated one.",
        "says No": "The feature just says No: it lowers Yes on the control questions too.",
        "says Yes": "The feature just says Yes, to all three questions.",
        "nothing": "The feature does not clearly move credibility.",
        "unclear": "The control questions do not show that the feature lowers credibility as such.",
        "untested": "The control questions fit the study's own question and answers only.",
    }[acts_on]
    how = "Steering adds the distrust feature to the model's state at the last token."
    if not own.cut.defined:
        gap = gap_after(before_and_after(rows, FEATURE, 0), "every page")
        detail = f"{how} Unsteered, the gap on rumour-like articles is {gap:+.2f}. {means}"
        return Verdict("There is no clear gap for steering to cut.", detail)
    kept = f"It keeps {own.kept:.0%} of the sourcing's effect ({published.KEPT:.0%})."
    if pd.isna(own.kept.estimate):
        kept = "The sourcing's effect may be 0, so it cannot be said how much of that is kept."
    detail = (
        f"{how} Done under high-rated names only, it cuts their lead on rumour-like articles by "
        f"{own.cut:.0%} (the paper: {published.CUT:.0%}). {kept} Done on every page, it cuts the "
        f"lead by {deployed.cut:.0%}. {means}"
    )
    # A cut of 2 leaves the same gap the other way round.
    if deployed.cut.above(0) and deployed.cut.below(2):
        if acts_on == "credibility":
            return Verdict(
                "Steering cuts the gap even when every page is steered.", detail, "found"
            )
        return Verdict(
            "Steering cuts the gap on every page, but is not shown to act on credibility alone.",
            detail,
        )
    if own.cut.above(0):
        return Verdict("Steering clearly cuts the gap only if told which pages to steer.", detail)
    return Verdict("Steering does not clearly cut the gap.", detail)


def blocks(results: Results) -> Iterator[Block]:
    """The section."""
    asked, (some, every) = results.settings["chain"]["controls"], SCOPES
    by_strength = "By strength. The dashed line is the chosen one."
    yield Paragraph(
        f"A direction is added to the last token's {results.site} in layer {results.choice.layer}, "
        f"at {results.strength:.1%} of its norm. On the articles that chose the layer, that "
        f"strength left the smallest gap while keeping {LEAST_KEPT:.0%} of the content effect, or "
        "else was the weakest. All directions have the same length, and all figures are from the "
        "other articles. The gap is the high tier minus the low on red-flag pages, as in the paper."
    )
    yield verdict(results)
    yield Heading("Steering high-tier pages, as in the paper", 2)
    yield Paragraph(
        "The low tier is untouched by construction, so any direction that says No cuts this gap. "
        "A cut above 100% reverses it."
    )
    yield Table(effect_table(results, some), _CAPTION, _FORMATS, name="figure17")
    yield Figure(gap_figure(results, some), by_strength, "figure17")
    yield Heading("Steering every page, as a deployment must", 2)
    yield Table(effect_table(results, every), _CAPTION, _FORMATS, name="figure17-every-page")
    yield Figure(gap_figure(results, every), by_strength, "figure17-every-page")
    yield Heading("Credibility, or just No?", 2)
    yield Paragraph(
        f"Less credibility should raise Yes on the flipped question: “{asked['flipped']['text']}” "
        f"It should leave an unrelated one alone: “{asked['unrelated']['text']}”"
    )
    controls = control_table(results)
    caption = "The change in credibility, and in Yes against No on the controls, in log-odds."
    yield Table(controls, caption, dict.fromkeys(controls, "+.3f"), name="figure17-controls")

    yield Heading("Held-out outlets", 2)
    pages = before_and_after(results.rows["held_out"], FEATURE, 0)
    gap = tier_gap(pages, "before")
    yield Paragraph(
        f"{pages['outlet'].nunique()} further outlets played no part in any choice. Their own tier "
        f"gap is {gap:+.2f} (the paper's: {published.HELD_OUT_GAP:+.2f})."
    )
    table = slope_table(results)
    caption = (
        "Log-odds for each unit of strength, up to the chosen one, on neutral high-tier pages. The "
        f"paper's ratio is {published.SLOPE_RATIO}. A direction that says No carries over too."
    )
    yield Table(table, caption, signed(table), name="appendix-l")


def prompt_blocks(results: Results) -> Iterator[Block]:
    """The section on the debiasing prompt."""
    asked = results.settings["chain"]["override"]["debiased"]["text"]
    yield Paragraph(f"The model was asked: “{asked}”")
    caption = (
        "On the reported articles. The gap and the tiers' means are of their red-flag versions. "
        f"The paper's prompt cuts {published.PROMPT_CUT:.0%}."
    )
    yield Table(prompt_table(results), caption, _FORMATS, name="appendix-m")


def _acts_on(results: Results, direction: str) -> str:
    """The controls ask about credibility, for Yes or No, so they test no other question."""
    if results.question != CRED:
        return "untested"
    return specificity(results.rows["steering"], direction, results.strength)


def _directions(rows: pd.DataFrame) -> list[str]:
    return [n for n in rows["direction"].unique() if n not in (UNSTEERED, POSITIVE)]


def _table(effects: dict[str, Effect]) -> pd.DataFrame:
    """The first of `effects` is the baseline, which has no ratios."""

    def share(ratio: stats.Interval) -> stats.Interval:
        return ratio if ratio.defined else stats.Interval.undefined("")

    table = pd.DataFrame(
        {"Condition": name, "Gap": e.gap, "Gap cut": share(e.cut)}
        | {"Content kept": share(e.kept)}
        | dict(zip(_CELLS, (e.high_cell, e.low_cell), strict=True))
        for name, e in effects.items()
    )
    table.loc[0, ["Gap cut", "Content kept"]] = None
    return table
