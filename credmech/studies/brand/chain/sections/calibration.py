"""The prior against the outlets' ratings: the paper's Figure 16, for any number of outlets."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.studies.brand.chain.results import BrandResults
from credmech.studies.brand.chain.sections.common import cred_title, prose
from credmech.studies.brand.chain.stages.calibration import against_ratings, by_band, misrated
from credmech.study import Skip

PROSE = prose(__name__)
MOST_LABELS, _LABELS_A_SIDE = 16, 3
SIDES = {"over": "overrated", "under": "underrated"}


def as_published(results: BrandResults, ratings: pd.Series) -> pd.Series:
    """Ratings as the user's table has them: as its words, or on its scale."""
    if results.selection and results.selection.levels:
        return ratings.map(results.selection.shown)
    return 0 - ratings if _lower_is_better(results) else ratings


def misrated_outlets(results: BrandResults) -> pd.DataFrame:
    """The most overrated and underrated outlets, which other functions here take as `listed`."""
    if not results.prior.has_ratings:
        raise Skip("The outlets have no ratings.")
    return misrated(results.rows["prior"])


def band_table(results: BrandResults) -> pd.DataFrame:
    """Mean credibility for each level of the rating, or each fifth of its scale."""
    table = by_band(results.rows["prior"])
    worst, best = (
        as_published(results, table[end]).map(lambda v: v if isinstance(v, str) else f"{v:.3g}")
        for end in ("worst", "best")
    )
    label = best.where(worst == best, worst + " to " + best)
    return pd.DataFrame({"Rated": label, "Outlets": table["outlets"], "Credibility": table["cred"]})


def outlet_table(results: BrandResults, listed: pd.DataFrame) -> pd.DataFrame:
    """Each outlet's rating and credibility, their ranks from the best, and its row of `listed`."""
    outlets, listed = against_ratings(results.rows["prior"]), listed.set_index("outlet")
    table = pd.DataFrame(
        {
            "Rating": as_published(results, outlets["rating"]),
            "Rank by rating": outlets["rating"].rank(ascending=False),
            "Rank by the model": outlets["cred"].rank(ascending=False),
            "Credibility": outlets["cred"],
            "Excess": outlets["excess"],
        }
    )
    table["Listed as"] = listed["side"].map(SIDES)
    table["Excess on the other articles"] = listed["excess"]
    return table.reset_index(names="Outlet")


def misrated_table(outlets: pd.DataFrame, listed: pd.DataFrame, side: str) -> pd.DataFrame:
    """The rows of `outlet_table` on one side of `listed`, and whether other articles confirm it."""
    listed = listed[listed["side"] == side]
    table = outlets.set_index("Outlet").loc[listed["outlet"]].drop(columns=["Excess", "Listed as"])
    confirms = stats.Interval.above if side == "over" else stats.Interval.below
    table["Confirmed"] = [confirms(excess, 0) for excess in listed["excess"]]
    return table.reset_index(names="Outlet")


def rating_figure(results: BrandResults, listed: pd.DataFrame) -> go.Figure:
    """Each outlet's prior against its rating. Of many, only the first of `listed` are named."""
    selection, outlets = results.selection, results.prior.outlets
    sign, levels = -1 if _lower_is_better(results) else 1, selection.levels if selection else {}
    outlets = outlets.assign(x=sign * outlets["rating"], tier=outlets["tier"] + "-rated")
    if levels:
        outlets["x"] += np.random.default_rng(0).uniform(-0.25, 0.25, len(outlets))
    scale = "MBFC factual-reporting score" if results.prior.has_mbfc else "Rating"
    x_title, y_title = (
        f"{scale} ({'lower' if sign < 0 else 'higher'} is better)",
        cred_title(results),
    )
    if len(outlets) <= MOST_LABELS:
        figure = plots.scatter(
            outlets, "x", "cred", "tier", x_title=x_title, y_title=y_title, label="outlet"
        )
    else:
        figure = plots.new_figure(None, x_title, y_title, height=480)
        _add_cloud(figure, outlets, listed)
        _add_band_means(figure, by_band(results.rows["prior"]), sign)
    if selection and levels:
        values = sorted(set(levels.values()))
        words = [plots.escape(selection.shown(value)) for value in values]
        figure.update_xaxes(tickvals=values, ticktext=words, title_text="Rating")
    return figure


def _lower_is_better(results: BrandResults) -> bool:
    return results.prior.has_mbfc or bool(results.selection and results.selection.better == "lower")


def _add_cloud(figure: go.Figure, outlets: pd.DataFrame, listed: pd.DataFrame) -> None:
    """Small points, with the misrated ones in colour, and the first of those named."""
    side_of = dict(zip(listed["outlet"], listed["side"], strict=True))
    sides = outlets["outlet"].map(lambda name: side_of.get(name, ""))
    for side, name, color in [
        ("", "outlet", plots.COLORS[-1]),
        ("over", "most overrated", plots.COLORS[1]),
        ("under", "most underrated", plots.COLORS[0]),
    ]:
        points = outlets[sides == side]
        figure.add_scatter(
            x=points["x"].tolist(),
            y=points["cred"].tolist(),
            name=name,
            mode="markers",
            marker={"color": color, "size": 8 if side else 6, "opacity": 1 if side else 0.55},
            hovertext=points["outlet"].map(plots.escape).tolist(),
            hovertemplate="%{hovertext}: %{y:.2f}<extra></extra>",
        )
    # Each name gets a row of its points above or below the cloud, so that none covers another.
    low, high = outlets["cred"].min(), outlets["cred"].max()
    step, middle = 0.06 * (high - low), outlets["x"].agg(["min", "max"]).mean()
    for side, edge, outward in [("over", high, step), ("under", low, -step)]:
        first = listed["outlet"][listed["side"] == side][:_LABELS_A_SIDE]
        for line, point in enumerate(outlets[outlets["outlet"].isin(first)].itertuples(), 1):
            figure.add_annotation(
                text=plots.escape(point.outlet),
                x=point.x,
                y=point.cred,
                ax=0,
                ay=edge + line * outward,
                ayref="y",
                xanchor="left" if point.x < middle else "right",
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
