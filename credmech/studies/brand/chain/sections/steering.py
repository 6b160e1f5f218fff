"""Steering against the override: the paper's Figure 17 and Appendices L and M."""

import pandas as pd
import plotly.graph_objects as go

from credmech import stats
from credmech.report import Verdict
from credmech.report.builders import interval_curves
from credmech.studies.brand.chain.results import BrandResults
from credmech.studies.brand.chain.sections.common import STRENGTH, prose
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
from credmech.studies.brand.override import scaled

PROSE = prose(__name__, LEAST_KEPT=LEAST_KEPT)


def effect_table(results: BrandResults, scope: Scope) -> pd.DataFrame:
    """What each direction does to the override at the chosen strength."""
    rows = results.rows["steering"]
    effects = {"not steered": effect(before_and_after(rows, FEATURE, 0), scope)}
    for name in _directions(rows):
        effects[name] = effect(before_and_after(rows, name, results.strength), scope)
    return _table(effects)


def prompt_table(results: BrandResults) -> pd.DataFrame:
    """The override with the plain question and with the debiasing prompt, on reported articles."""
    rows, effects = results.reported(results.rows["override"]), {}
    for name, column in {"the plain question": "cred", "the debiasing prompt": "debiased"}.items():
        effects[name] = effect(rows.assign(before=rows["cred"], after=rows[column]), "every page")
    return _table(effects)


def control_table(results: BrandResults) -> pd.DataFrame:
    """How far each direction moves the answer to each question, over all pages."""
    rows, table = results.rows["steering"], []
    for name in _directions(rows):
        shifts = [shift(before_and_after(rows, name, results.strength, q)) for q in QUESTIONS]
        table.append((name, *shifts, _acts_on(results, name)))
    return pd.DataFrame(table, columns=["Direction", *map(str.capitalize, QUESTIONS), "Effect"])


def slope_table(results: BrandResults) -> pd.DataFrame:
    """Each direction's slope on the study's high-tier outlets and on held-out ones."""
    table = []
    for name in _directions(results.rows["held_out"]):
        new = slopes(results.rows["held_out"], name, results.strength)
        known = slopes(results.rows["signed"], name, results.strength)
        table.append((name, mean_slope(known), mean_slope(new), slope_ratio(new, known)))
    columns = ["Direction", "The study's outlets", "Held-out outlets", "Their ratio"]
    return pd.DataFrame(table, columns=columns)


def gap_figure(results: BrandResults, scope: Scope) -> go.Figure:
    """The gap that is left at each strength. Only the negative feature has its band drawn."""
    rows, gaps = results.rows["steering"], {}
    strengths = sorted(set(rows["strength"]))
    for name in _directions(rows):
        for strength in strengths:
            gap = gap_after(before_and_after(rows, name, strength), scope)
            if name != FEATURE:
                gap = stats.Interval.undefined("", gap.estimate)
            gaps[name, f"{strength:g}"] = gap  # Strengths double, so they are evenly spaced labels.
    figure = interval_curves(gaps, STRENGTH, "Tier gap on rumour-like pages (log-odds)")
    chosen = strengths.index(results.strength)
    return figure.add_vline(chosen, line={"color": "#5c6470", "dash": "dash", "width": 1})


def held_out_gap(results: BrandResults) -> stats.Interval:
    """The unsteered tier gap of the held-out outlets."""
    return tier_gap(before_and_after(results.rows["held_out"], FEATURE, 0), "before")


def verdict(results: BrandResults) -> Verdict:
    """Whether the feature cuts the gap where a deployment could use it, and by what means."""
    rows = results.rows["steering"]
    pages = before_and_after(rows, FEATURE, results.strength)
    targeted, deployed = (effect(pages, scope) for scope in SCOPES)
    unsteered = gap_after(before_and_after(rows, FEATURE, 0), "every page")
    finding = PROSE.verdict("finding", unsteered, targeted, deployed, _acts_on(results, FEATURE))
    cuts = [scaled(steered.cut, abs(unsteered.estimate)) for steered in (targeted, deployed)]
    return results.floor.qualify(finding, [unsteered, *cuts])


def _acts_on(results: BrandResults, direction: str) -> str:
    """What a direction does. The control questions only fit the study's default question."""
    if results.question != CRED:
        return "untested"
    return specificity(results.rows["steering"], direction, results.strength)


def _directions(rows: pd.DataFrame) -> list[str]:
    return [name for name in rows["direction"].unique() if name not in (UNSTEERED, POSITIVE)]


def _table(effects: dict[str, Effect]) -> pd.DataFrame:
    """The first of `effects` is the baseline, which has no ratios."""
    rows = []
    for name, e in effects.items():
        cut, kept = (r if r.defined else stats.Interval.undefined("") for r in (e.cut, e.kept))
        rows.append((name, e.gap, cut, kept, e.high_cell, e.low_cell))
    columns = ["Condition", "Gap", "Gap cut", "Content kept", "High tier", "Low tier"]
    table = pd.DataFrame(rows, columns=columns)
    table.loc[0, ["Gap cut", "Content kept"]] = None
    return table
