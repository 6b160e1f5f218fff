"""Plotly figures in one colour-blind-safe style.

Each function takes a tidy table and the names of its columns, and returns a figure to show,
restyle or put in a report. Titles and labels are shown as typed: do not escape them first.
"""

import html
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import ArrayLike
from plotly.colors import hex_to_rgb

from credmech.arguments import as_real
from credmech.errors import CredmechError
from credmech.stats import Band, Interval, tabulate

# Okabe and Ito's palette, with grey for its yellow, which is faint on white.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222", "#999999")
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "x", "cross")
_DASHES = ("solid", "dash", "dot", "dashdot")
_PLOT = (640, 320)  # About the pixels that a scatter's points span.
_SIDES = {
    "middle left": (-1, 0),
    "middle right": (1, 0),
    "top center": (0, 1),
    "bottom center": (0, -1),
}
_AXIS = {
    "automargin": True,
    "gridcolor": "#eceef1",
    "linecolor": "#8b929c",
    "showline": True,
    "ticks": "outside",
    "tickcolor": "#8b929c",
    "title": {"standoff": 10},
    "zeroline": False,
}
TEMPLATE = go.layout.Template(
    layout={
        "colorway": COLORS,
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 13, "color": "#1f2630"},
        "hoverlabel": {"namelength": -1},
        "margin": {"l": 60, "r": 24, "t": 24, "b": 50},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "title": {"x": 0.01, "xanchor": "left", "font": {"size": 16}},
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
)


def escape(text: object) -> str:
    """Make plotly show `text` as typed, not as markup, TeX or a hover template.

    Needed only for text that you add to a figure yourself.
    """
    escaped = html.escape(str(text), quote=False)
    return escaped.replace("$", "&#36;").replace("%{", "&#37;{").replace("\n", "\\n")


def new_figure(
    title: str | None = None,
    x_title: str | None = None,
    y_title: str | None = None,
    height: int = 400,
) -> go.Figure:
    """Start an empty figure in the house style, for a plot that is not offered here."""
    figure = go.Figure(layout={"template": TEMPLATE, "height": height})
    if title:
        lines = textwrap.wrap(title, 85)
        figure.update_layout(
            title_text="<br>".join(map(escape, lines)), margin_t=30 + 26 * len(lines)
        )
    figure.update_xaxes(title_text=escape(x_title or ""))
    figure.update_yaxes(title_text=escape(y_title or ""))
    return figure


def curves(
    table: pd.DataFrame,
    x: str,
    y: str,
    color: str | None = None,
    low: str | None = None,
    high: str | None = None,
    title: str | None = None,
    x_title: str | None = None,
    y_title: str | None = None,
    reference: float | None = None,
) -> go.Figure:
    """Draw `y` against `x`, one line for each value of `color`, in a band from `low` to `high`.

    NaN leaves a gap. `reference` draws a dotted level, such as 0 or chance.
    """
    _require(table, x, y, color, low, high, unique=(x, color))
    figure = new_figure(title, x_title or x, y_title or y)
    table = table.assign(_at=_place(figure, table[x], "x"))
    for index, name, rows in _series(table, color):
        rows = rows.sort_values("_at", kind="stable")
        if low and high:
            figure.add_trace(_band(rows["_at"], rows[low], rows[high], index))
        figure.add_scatter(
            x=rows["_at"].tolist(),
            y=_floats(rows[y]),
            mode="lines+markers",
            line={"color": _color(index), "dash": _DASHES[index // len(COLORS) % len(_DASHES)]},
            **_style(index, name, rows[x], "y", size=6),
        )
    return _with_reference(figure, reference, "y")


def dots(
    table: pd.DataFrame,
    label: str,
    value: str,
    color: str | None = None,
    low: str | None = None,
    high: str | None = None,
    title: str | None = None,
    x_title: str | None = None,
    y_title: str | None = None,
    reference: float | None = 0.0,
) -> go.Figure:
    """Draw a forest plot: a dot at `value` with its interval, for each `label` from the top."""
    _require(table, label, value, color, low, high, unique=(label, color))
    height = 120 + 14 * table[label].nunique() + 16 * len(table)
    figure = new_figure(title, x_title or value, y_title, height)
    at = _place(figure, table[label].map(str), "y")
    # Dots that share a label stand a little apart.
    sharing = at.groupby(at.to_numpy())
    size = sharing.transform("size").to_numpy()
    table = table.assign(_at=at + (sharing.cumcount().to_numpy() - (size - 1) / 2) * 0.6 / size)
    for index, name, rows in _series(table, color):
        figure.add_scatter(
            x=_floats(rows[value]),
            y=rows["_at"].tolist(),
            mode="markers",
            error_x=_whiskers(rows, value, low, high, _color(index)),
            **_style(index, name, rows[label], "x"),
        )
    figure.update_yaxes(range=[at.nunique() - 0.5, -0.5])
    return _with_reference(figure, reference, "x")


def intervals(
    found: Mapping[Any, Interval], x_title: str, reference: float | None = 0
) -> go.Figure:
    """`dots` of some intervals. Each key is a label, or a label and the name of its colour."""
    has_colors = isinstance(next(iter(found), None), tuple)
    table = tabulate(found, *["label", "series"][: 1 + has_colors])
    color = "series" if has_colors else None
    return dots(table, "label", "estimate", color, "low", "high", None, x_title, None, reference)


def by_layer(found: Mapping[str, Band], y_title: str, reference: float | None = 0) -> go.Figure:
    """`curves` of some bands that have a point for each layer, each under its name."""
    table, x_title = tabulate(found, "curve", "layer"), "layer (from 0)"
    figure = curves(
        table, "layer", "estimate", "curve", "low", "high", None, x_title, y_title, reference
    )
    return figure.update_layout(showlegend=True)


def bars(
    table: pd.DataFrame,
    x: str,
    y: str,
    color: str | None = None,
    low: str | None = None,
    high: str | None = None,
    title: str | None = None,
    x_title: str | None = None,
    y_title: str | None = None,
    reference: float | None = None,
) -> go.Figure:
    """Draw a bar of height `y` for each `x`, side by side for the values of `color`."""
    _require(table, x, y, color, low, high, unique=(x, color))
    figure = new_figure(title, x_title or x, y_title or y)
    table = table.assign(_at=_place(figure, table[x].map(str), "x"))
    for index, name, rows in _series(table, color):
        figure.add_bar(
            x=rows["_at"].tolist(),
            y=_floats(rows[y]),
            error_y=_whiskers(rows, y, low, high, "#1f2630"),
            **_style(index, name, rows[x], "y") | {"marker": {"color": _color(index)}},
        )
    figure.update_layout(barmode="group" if table["_at"].duplicated().any() else "overlay")
    figure.update_xaxes(showgrid=False)
    return _with_reference(figure, reference, "y")


def scatter(
    table: pd.DataFrame,
    x: str,
    y: str,
    color: str | None = None,
    low: str | None = None,
    high: str | None = None,
    title: str | None = None,
    x_title: str | None = None,
    y_title: str | None = None,
    reference: float | None = None,
    label: str | None = None,
) -> go.Figure:
    """Draw a point for each row, with an interval on `y` and its `label` written beside it."""
    _require(table, x, y, color, low, high, label)
    figure = new_figure(title, x_title or x, y_title or y, height=440)
    table = table.assign(_at=_place(figure, table[x], "x"))
    if label:
        table["_side"] = _label_sides(table["_at"], table[y], table[label])
    for index, name, rows in _series(table, color):
        figure.add_scatter(
            x=rows["_at"].tolist(),
            y=_floats(rows[y]),
            mode="markers+text" if label else "markers",
            text=[escape(text) for text in rows[label]] if label else None,
            textposition=rows["_side"].tolist() if label else None,
            cliponaxis=False,
            error_y=_whiskers(rows, y, low, high, _color(index)),
            **_style(index, name, rows[label or x], "y"),
        )
    return _with_reference(figure, reference, "y")


def heatmap(
    values: ArrayLike,
    x_labels: Sequence[object] | None = None,
    y_labels: Sequence[object] | None = None,
    title: str | None = None,
    x_title: str | None = None,
    y_title: str | None = None,
    color_title: str | None = None,
    limit: float | None = None,
) -> go.Figure:
    """Draw `values[y, x]` from red through white at 0 to blue, with the first row on top.

    Labels may repeat, as tokens do. NaN cells are left empty, and show the grey behind them.
    The scale runs from `-limit` to `limit`, by default the largest magnitude.
    """
    grid = np.asarray(values, dtype=float)
    if grid.ndim != 2:
        raise CredmechError(f"A heatmap needs values of two axes, not of shape {grid.shape}.")
    rows = [escape(y) for y in (range(grid.shape[0]) if y_labels is None else y_labels)]
    columns = [escape(x) for x in (range(grid.shape[1]) if x_labels is None else x_labels)]
    if (len(rows), len(columns)) != grid.shape:
        raise CredmechError(
            f"Values of shape {grid.shape} do not fit {len(rows)} y labels and "
            f"{len(columns)} x labels."
        )
    limit = color_limit(grid[np.isfinite(grid)], limit)
    figure = new_figure(title, x_title, y_title, int(np.clip(200 + 16 * len(rows), 320, 900)))
    figure.add_heatmap(
        x=list(map(str, range(len(columns)))),
        y=list(map(str, range(len(rows)))),
        z=[_floats(row) for row in grid],
        zmin=-limit,
        zmax=limit,
        colorscale="RdBu",
        colorbar={"title": {"text": escape(color_title or ""), "side": "right"}, "thickness": 14},
        hovertext=[[f"{row}, {column}" for column in columns] for row in rows],
        hovertemplate="%{hovertext}: %{z:.4~g}<extra></extra>",
        hoverongaps=False,
        texttemplate="%{z:.2f}" if max(grid.shape) <= 10 and np.isfinite(grid).all() else None,
    )
    figure.update_xaxes(**_grid_axis(columns))
    figure.update_yaxes(**_grid_axis(rows), autorange="reversed")
    return figure.update_layout(plot_bgcolor="#c9ccd1")


def color_limit(values: np.ndarray, limit: float | None) -> float:
    """The magnitude at which a colour scale ends: `limit`, or else the largest of `values`."""
    given = 0 if limit is None else as_real(limit, "limit", 0)
    return given or float(np.abs(values).max(initial=0)) or 1.0


def _require(table: pd.DataFrame, *columns: str | None, unique: Sequence[str | None] = ()) -> None:
    if missing := [name for name in columns if name and name not in table]:
        raise CredmechError(f"The table has no column {missing[0]!r}; it has {list(table)}.")
    keys = list(dict.fromkeys(name for name in unique if name))
    if keys and table.duplicated(keys).any():
        raise CredmechError(
            f"The table has several rows for one {' and '.join(keys)}. Average them first, or "
            "tell them apart with color=."
        )


def _series(
    table: pd.DataFrame, color: str | None
) -> Iterator[tuple[int, str | None, pd.DataFrame]]:
    if color is None:
        yield 0, None, table
        return
    groups = table.groupby(color, sort=False, dropna=False, observed=True)
    for index, (name, rows) in enumerate(groups):
        yield index, escape(name), rows


def _place(figure: go.Figure, values: pd.Series, axis: str) -> pd.Series:
    """Give each value's coordinate. Text gets numbered ticks, so that "007" is not read as 7."""
    if pd.api.types.is_any_real_numeric_dtype(values):
        if pd.api.types.is_integer_dtype(values) and values.nunique() and np.ptp(values) <= 12:
            figure.update_layout({f"{axis}axis": {"dtick": 1}})
        return values
    codes, labels = pd.factorize(values, use_na_sentinel=False)
    figure.update_layout({f"{axis}axis": _ticks([escape(label) for label in labels], most=100)})
    return pd.Series(codes, index=values.index)


def _label_sides(x: pd.Series, y: pd.Series, labels: pd.Series) -> list[str]:
    """Give each label the side of its point on which it covers least, at a report's width."""
    points = np.array([_floats(x), _floats(y)], dtype=float).T
    spread = pd.DataFrame(points).agg(["min", "max"]).to_numpy()
    points = np.nan_to_num((points - spread[0]) / np.maximum(spread[1] - spread[0], 1e-12)) * _PLOT
    centres, halves, sides = list(points), [np.array([5, 5])] * len(points), []
    for point, label in zip(points, labels, strict=True):
        half = np.array([3.4 * len(str(label)), 7])
        inward, outward = ("left", "right")[:: 1 if point[0] > _PLOT[0] / 2 else -1]
        options = [f"middle {inward}", "top center", "bottom center", f"middle {outward}"]
        places = np.array([point + _SIDES[side] * (half + 6) for side in options])
        shared = (half + np.array(halves) - np.abs(places[:, None] - centres)).clip(min=0)
        best = int(shared.prod(-1).sum(-1).argmin())
        centres.append(places[best])
        halves.append(half)
        sides.append(options[best])
    return sides


def _grid_axis(labels: list[str]) -> dict[str, Any]:
    """Plotly labels as many categories as fit the figure's size. Labels may repeat, and categories
    may not, so the categories are numbers under other names.
    """
    names = {str(number): label for number, label in enumerate(labels)}
    return {"type": "category", "labelalias": names, "showgrid": False}


def _ticks(labels: list[str], most: int) -> dict[str, Any]:
    step = max(1, -(-len(labels) // most))
    return {"tickvals": list(range(0, len(labels), step)), "ticktext": labels[::step]}


def _color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def _floats(values: ArrayLike) -> list[float | None]:
    return [float(v) if np.isfinite(v) else None for v in pd.Series(values).astype(float)]


def _style(
    index: int, name: str | None, labels: pd.Series, axis: str, size: int = 9
) -> dict[str, Any]:
    return {
        "name": name or "",
        "legendgroup": str(index),
        "showlegend": name is not None,
        "marker": {"color": _color(index), "size": size, "symbol": _SYMBOLS[index % len(_SYMBOLS)]},
        "hovertext": [escape(label) for label in labels],
        "hovertemplate": f"%{{hovertext}}: %{{{axis}:.4~g}}",
    }


def _band(x: pd.Series, low: pd.Series, high: pd.Series, index: int) -> go.Scatter:
    """Outline each unbroken stretch of the interval; None keeps the outlines apart."""
    points = pd.DataFrame({"x": x.tolist(), "low": _floats(low), "high": _floats(high)})
    gaps = points.isna().any(axis=1)
    xs: list[float | None] = []
    ys: list[float | None] = []
    for _, stretch in points[~gaps].groupby(gaps.cumsum()):
        xs += [*stretch["x"], *stretch["x"][::-1], None]
        ys += [*stretch["high"], *stretch["low"][::-1], None]
    shade = "rgba({}, {}, {}, 0.16)".format(*hex_to_rgb(_color(index)))
    return go.Scatter(
        x=xs,
        y=ys,
        mode="lines",
        fill="toself",
        fillcolor=shade,
        line={"color": shade, "width": 1},
        hoverinfo="skip",
        legendgroup=str(index),
        showlegend=False,
    )


def _whiskers(
    rows: pd.DataFrame, value: str, low: str | None, high: str | None, color: str
) -> dict[str, Any] | None:
    if not (low and high):
        return None
    return {
        "array": _floats(rows[high] - rows[value]),
        "arrayminus": _floats(rows[value] - rows[low]),
        "color": color,
        "thickness": 1.5,
        "width": 3,
    }


def _with_reference(figure: go.Figure, level: float | None, axis: str) -> go.Figure:
    if level is not None:
        add = figure.add_vline if axis == "x" else figure.add_hline
        add(level, line={"color": "#5c6470", "dash": "dot", "width": 1})
    return figure
