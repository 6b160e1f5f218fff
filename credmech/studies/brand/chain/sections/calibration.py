"""The prior against the outlets' ratings: the paper's Figure 16, for any number of outlets."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.report import Block, Figure, Heading, Paragraph, Table
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections.common import cred_title
from credmech.studies.brand.chain.stages.calibration import (
    against_ratings,
    by_band,
    misrated,
    rank_interval,
)
from credmech.study import Skip

_MOST_LABELS, _LABELS_A_SIDE = 16, 3
_SIDES = {"over": "overrated", "under": "underrated"}
_MEASURED = "Excess on the other articles"
_STRENGTHS = {0.7: "strongly", 0.4: "moderately", 0: "weakly"}


def is_rated(results: Results) -> bool:
    """Whether the outlets have ratings."""
    return bool(results.prior.outlets["rating"].notna().all())


def is_mbfc(results: Results) -> bool:
    """Whether those are MBFC's scores."""
    return bool(results.prior.outlets["mbfc"].notna().all())


def as_published(results: Results, ratings: pd.Series) -> pd.Series:
    """Ratings as their table has them: as its words, or on its own scale."""
    if results.selection and results.selection.levels:
        return ratings.map(results.selection.shown)
    return 0 - ratings if _lower_is_better(results) else ratings


def agreement(results: Results) -> str:
    """The rank correlation in a sentence."""
    rho, n = results.prior.spearman, len(results.prior.outlets)
    if not rho.defined:
        return f"The model's order of the outlets cannot be held against the ratings: {rho.reason}."
    interval = rank_interval(rho, n)
    strength = next(word for least, word in _STRENGTHS.items() if abs(rho.estimate) >= least)
    if rho.p >= 0.05 or (interval.defined and interval.holds(0)):
        relation = "is not shown to follow their ratings"
    elif rho.estimate > 0:
        relation = f"agrees {strength} with their ratings"
    else:
        relation = f"runs {strength} against their ratings"
    return (
        f"The model's order of the {n:,} outlets {relation}: the rank correlation is "
        f"{interval:+.2f} ({p_value(rho)}), where 1 is the same order and 0 no relation."
    )


def p_value(test: stats.Significance) -> str:
    """Random permutations cannot resolve a very small p."""
    return "p < 0.001" if test.p < 0.001 and not test.exact else f"p = {test.p:.2g}"


def band_table(results: Results) -> pd.DataFrame:
    """Mean credibility for each level of the rating, or each fifth of its scale."""
    table = by_band(results.rows["prior"])
    worst, best = (
        as_published(results, table[end]).map(lambda v: v if isinstance(v, str) else f"{v:.3g}")
        for end in ("worst", "best")
    )
    label = best.where(worst == best, worst + " to " + best)
    return pd.DataFrame({"Rated": label, "Outlets": table["outlets"], "Credibility": table["cred"]})


def outlet_table(results: Results, listed: pd.DataFrame) -> pd.DataFrame:
    """Each outlet's rating and credibility, their ranks from the best, and its row of `listed`."""
    outlets, listed = against_ratings(results.rows["prior"]), listed.set_index("outlet")
    ranks = outlets[["rating", "cred"]].rank(ascending=False)
    table = pd.DataFrame(
        {
            "Rating": as_published(results, outlets["rating"]),
            "Rank by rating": ranks["rating"],
            "Rank by the model": ranks["cred"],
            "Credibility": outlets["cred"],
            "Excess": outlets["excess"],
        }
    )
    table["Listed as"], table[_MEASURED] = listed["side"].map(_SIDES), listed["excess"]
    return table.reset_index(names="Outlet")


def misrated_table(outlets: pd.DataFrame, listed: pd.DataFrame, side: str) -> pd.DataFrame:
    """One side of `listed`, from `outlet_table`, and whether the other articles bear each out."""
    own = listed[listed["side"] == side]
    table = outlets.set_index("Outlet").loc[own["outlet"]].drop(columns=["Excess", "Listed as"])
    holds = [each.above(0) if side == "over" else each.below(0) for each in own["excess"]]
    return table.assign(Confirmed=holds).reset_index(names="Outlet")


def rating_figure(results: Results, listed: pd.DataFrame) -> go.Figure:
    """Each outlet's prior against its rating. Of many, only the first of `listed` are named."""
    selection, outlets = results.selection, results.prior.outlets
    sign, levels = -1 if _lower_is_better(results) else 1, selection.levels if selection else {}
    outlets = outlets.assign(x=sign * outlets["rating"], tier=outlets["tier"] + " tier")
    if levels:
        outlets["x"] += np.random.default_rng(0).uniform(-0.25, 0.25, len(outlets))
    x_title = f"rating ({'lower' if sign < 0 else 'higher'} is better)"
    if is_mbfc(results):
        x_title = "MBFC factual-reporting score (lower is more factual)"
    titles: dict[str, Any] = {"x_title": x_title, "y_title": cred_title(results)}
    if len(outlets) <= _MOST_LABELS:
        figure = plots.scatter(outlets, "x", "cred", "tier", label="outlet", **titles)
    else:
        figure = plots.new_figure(height=480, **titles)
        _add_cloud(figure, outlets, listed)
        _add_band_means(figure, by_band(results.rows["prior"]), sign)
    if selection and levels:
        values = sorted(set(levels.values()))
        words = [plots.escape(selection.shown(value)) for value in values]
        figure.update_xaxes(tickvals=values, ticktext=words, title_text="rating")
    return figure


def blocks(results: Results) -> Iterator[Block]:
    """The section."""
    if not is_rated(results):
        raise Skip("The outlets have no ratings.")
    rows, unit = results.rows["prior"], results.words.unit
    listed, is_many = misrated(rows), len(results.prior.outlets) > _MOST_LABELS
    yield Paragraph(
        f"{agreement(results)} This is Spearman's correlation. Its interval allows for other "
        "outlets of the same kind, and p is how often shuffled ratings give one as far from 0. A "
        "rating is one third party's view, and a model cannot agree with it on an outlet that it "
        "has never met."
    )
    caption = "Credibility against the rating. Each point is an outlet"
    caption += "; point at it for its name. The line joins the means below." if is_many else "."
    yield Figure(rating_figure(results, listed), caption, "figure16")
    if is_many:
        caption = f"Mean credibility ({unit}) by band of the rating. Intervals are over outlets."
        yield Table(band_table(results), caption, {"Credibility": "+.2f"}, name="calibration-bands")

    n_articles = rows["article"].nunique()
    yield Paragraph(
        "An outlet is overrated if the model trusts it more than its rating earns by two "
        "yardsticks: the credibility at that rating's place in the model's own order, and the "
        f"trend over all outlets. Its excess, in {unit}, is by how much it passes both; below "
        "both it is underrated. Either yardstick alone would mostly list the extremes. Since "
        f"chance helps an outlet to the top of a list, the lists are drawn up on {n_articles // 2} "
        f"of the {n_articles} articles, and the excess is measured on the others. It is confirmed "
        "if its interval over those lies on the same side of 0. Ranks count from the best."
    )
    formats = {"Rating": ".4g", "Rank by rating": "g", "Rank by the model": "g"}
    formats |= {"Credibility": "+.2f", _MEASURED: "+.2f"}
    outlets = outlet_table(results, listed)
    for side, word in _SIDES.items():
        yield Heading(f"The most {word} outlets", 2)
        table = misrated_table(outlets, listed, side)
        yield Table(table, "", formats) if len(table) else Paragraph("None is, by both yardsticks.")
    caption = "Every outlet, with its excess on all articles (also in tables/calibration.csv)"
    yield Table(outlets, caption, formats | {"Excess": "+.2f"}, folded=True, name="calibration")


def _lower_is_better(results: Results) -> bool:
    return is_mbfc(results) or bool(results.selection and results.selection.better == "lower")


def _add_cloud(figure: go.Figure, outlets: pd.DataFrame, listed: pd.DataFrame) -> None:
    """Small points, with the misrated ones in colour, and the first of those named."""
    side_of = dict(zip(listed["outlet"], listed["side"], strict=True))
    sides = outlets["outlet"].map(lambda name: side_of.get(name, ""))
    for side, name, color in [
        ("", "outlet", plots.COLORS[-1]),
        ("over", "most overrated", plots.COLORS[1]),
        ("under", "most underrated", plots.COLORS[0]),
    ]:
        own = outlets[sides == side]
        figure.add_scatter(
            x=own["x"].tolist(),
            y=own["cred"].tolist(),
            name=name,
            mode="markers",
            marker={"color": color, "size": 8 if side else 6, "opacity": 1 if side else 0.55},
            hovertext=own["outlet"].map(plots.escape).tolist(),
            hovertemplate="%{hovertext}: %{y:.2f}<extra></extra>",
        )
    # Each name gets a row of its own above or below the cloud, so that none covers another.
    low, high = outlets["cred"].min(), outlets["cred"].max()
    step, middle = 0.06 * (high - low), outlets["x"].agg(["min", "max"]).mean()
    for side, edge, outward in [("over", high, step), ("under", low, -step)]:
        first = listed["outlet"][listed["side"] == side][:_LABELS_A_SIDE]
        for line, one in enumerate(outlets[outlets["outlet"].isin(first)].itertuples(), 1):
            figure.add_annotation(
                text=plots.escape(one.outlet),
                x=one.x,
                y=one.cred,
                ax=0,
                ay=edge + line * outward,
                ayref="y",
                xanchor="left" if one.x < middle else "right",
                arrowhead=0,
                arrowwidth=1,
                arrowcolor="#c9ccd1",
                standoff=5,
            )


def _add_band_means(figure: go.Figure, table: pd.DataFrame, sign: int) -> None:
    means = stats.spread(table)
    figure.add_scatter(
        x=(sign * means["rating"]).tolist(),
        y=means["cred"].tolist(),
        name="mean of a band",
        mode="lines+markers",
        marker={"color": plots.COLORS[-2], "symbol": "diamond", "size": 9},
        error_y={"array": (means["cred high"] - means["cred"]).fillna(0).tolist(), "width": 3},
    )
