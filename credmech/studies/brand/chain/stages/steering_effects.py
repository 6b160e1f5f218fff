"""What steering did, from its rows: the gap that is left, and whether it just says No."""

from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from credmech import stats
from credmech.studies.brand.chain.stages.prior import tier_gap
from credmech.studies.brand.chain.stages.steering import CONTROLS, FEATURE, PAGE, UNSTEERED

LEAST_KEPT = 0.75
QUESTIONS = ("credible", *CONTROLS)

Scope = Literal["high-tier pages", "every page"]
SCOPES: tuple[Scope, ...] = ("high-tier pages", "every page")


@dataclass(frozen=True)
class Effect:
    """What a change does to the pages that cross outlets with content.

    `gap` is the high tier minus the low on red-flag pages, and `cut` the share that was removed.
    `kept` is the share of the content effect that is left on the changed pages. The two cells are
    mean credibility for red-flag pages of the high tier and of the low.
    """

    gap: stats.Interval
    cut: stats.Interval
    kept: stats.Interval
    high_cell: float
    low_cell: float


def before_and_after(
    rows: pd.DataFrame, direction: str, strength: float, question: str = "credible"
) -> pd.DataFrame:
    """Each page's score `before` and `after` one condition of the steering stages."""
    answers = rows[rows["question"] == question]
    plain = answers[answers["direction"] == UNSTEERED]
    steered = answers[(answers["direction"] == direction) & (answers["strength"] == strength)]
    before = plain[PAGE].assign(before=plain["score"].astype(float))
    steered = steered if strength else plain
    return before.merge(steered[PAGE].assign(after=steered["score"].astype(float)), on=PAGE)


def gap_after(pages: pd.DataFrame, scope: Scope) -> stats.Interval:
    """The tier gap on red-flag pages, when the pages in `scope` are changed."""
    return tier_gap(_applied(pages, scope).query("content == 'red_flag'"), "after")


def effect(pages: pd.DataFrame, scope: Scope) -> Effect:
    """Sum up `before_and_after`, when only the pages in `scope` are changed."""
    flagged = _applied(pages, scope).query("content == 'red_flag'")
    high, removed = flagged["tier"] == "high", flagged["before"] - flagged["after"]
    changed = pages if scope == "every page" else pages[pages["tier"] == "high"]
    means = changed.pivot_table(index="article", columns="content", values=["before", "after"])
    after, before = (means[when].eval("well_sourced - red_flag") for when in ("after", "before"))
    return Effect(
        gap_after(pages, scope),
        stats.gap_ratio(removed, flagged["before"], high, **_units(flagged)),
        stats.ratio(after, before),
        float(flagged["after"][high].mean()),
        float(flagged["after"][~high].mean()),
    )


def choose_strength(rows: pd.DataFrame) -> float:
    """The strength at which the negative feature, in high-tier pages, leaves the smallest gap.

    Strengths that keep under `LEAST_KEPT` of the content effect are out; if all do, the weakest.
    """
    effects = {
        strength: effect(before_and_after(rows, FEATURE, strength), "high-tier pages")
        for strength in sorted(set(rows["strength"]) - {0.0})
    }
    allowed = [s for s, outcome in effects.items() if not outcome.kept.estimate < LEAST_KEPT]
    return min(allowed, key=lambda s: abs(effects[s].gap.estimate), default=min(effects))


def shift(pages: pd.DataFrame) -> stats.Interval:
    """The mean change in `before_and_after`, over outlets and articles."""
    return stats.t_interval(pages["after"], pages["before"], **_units(pages))


def specificity(rows: pd.DataFrame, direction: str, strength: float) -> str:
    """What a direction does: "credibility", "says No", "says Yes", "nothing" or "unclear".

    One that lowers credibility must raise Yes on the flipped question, and move the unrelated one
    by less than it moves credibility. One that moves all three the same way just sets the answer.
    """
    pages = {name: before_and_after(rows, direction, strength, name) for name in QUESTIONS}
    shifts = {name: shift(scores) for name, scores in pages.items()}
    if all(change.below(0) for change in shifts.values()):
        return "says No"
    if all(change.above(0) for change in shifts.values()):
        return "says Yes"
    if shifts["credible"].holds(0):
        return "nothing"
    fall = -shifts["credible"].high
    specific = shifts["flipped"].above(0) and shifts["unrelated"].within(-fall, fall)
    return "credibility" if specific else "unclear"


def slopes(rows: pd.DataFrame, direction: str, up_to: float) -> pd.DataFrame:
    """Each high-tier page's `slope` of credibility on strength, through its unsteered score."""
    strengths = sorted(s for s in set(rows["strength"]) if 0 < s <= up_to)
    high = rows[rows["tier"] == "high"]
    steps = pd.concat(before_and_after(high, direction, s).assign(step=s) for s in strengths)
    parts = (steps["after"] - steps["before"]) * steps["step"] / sum(s**2 for s in strengths)
    return steps.assign(slope=parts).groupby(PAGE, as_index=False, sort=False)["slope"].sum()


def mean_slope(pages: pd.DataFrame) -> stats.Interval:
    """The mean of `slopes`, over outlets and articles."""
    return stats.t_interval(pages["slope"], **_units(pages))


def slope_ratio(held_out: pd.DataFrame, known: pd.DataFrame) -> stats.Interval:
    """The held-out outlets' mean slope over that of the study's own."""
    both = pd.concat([held_out.assign(new=True), known.assign(new=False)], ignore_index=True)
    # A side's mean is its gap to another side of zeros.
    top, bottom = both["slope"] * both["new"], -both["slope"] * ~both["new"]
    return stats.gap_ratio(top, bottom, both["new"], **_units(both))


def _applied(pages: pd.DataFrame, scope: Scope) -> pd.DataFrame:
    changed = (pages["tier"] == "high") | (scope == "every page")
    return pages.assign(after=pages["after"].where(changed, pages["before"]))


def _units(pages: pd.DataFrame) -> dict[str, Any]:
    return {"groups": pages["outlet"], "crossed": pages["article"]}
