"""Plotly figures in one colour-blind-safe style, legible down to a column's width of 420 px.

Each function takes a tidy table and the names of its columns, and returns a figure to show,
restyle or put in a report. Titles and labels are shown as typed: do not escape them first.
"""

import html
import math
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
# ColorBrewer's RdBu, at five even steps from -limit to limit.
_DIVERGING = ((178, 24, 43), (239, 138, 98), (247, 247, 247), (103, 169, 207), (33, 102, 172))
_SCATTER_PIXELS = (640, 320)  # Roughly the width and height that a scatter's points span.
# The characters that fit on a line at a width of 420 px.
_TITLE_CHARS, _AXIS_TITLE_CHARS = 54, 38
_LABEL_CHARS = {"x": 16, "y": 22}
_LINE_PIXELS = 19
_SIDES = {
    "middle left": (-1, 0),
    "middle right": (1, 0),
    "top center": (0, 1),
    "bottom center": (0, -1),
}
_AXIS = {
    "automargin": True,
    "exponentformat": "power",
    "gridcolor": "#eceef1",
    "linecolor": "#8b929c",
    "showline": True,
    "ticks": "outside",
    "tickcolor": "#8b929c",
    "title": {"standoff": 8, "font": {"size": 13}},
    "zeroline": False,
}
_BOTTOM_LEFT = {"xref": "container", "yref": "container", "x": 0, "y": 0}
TEMPLATE = go.layout.Template(
    layout={
        "colorway": COLORS,
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 12, "color": "#1f2630"},
        "hoverlabel": {"namelength": -1},
        "legend": {"orientation": "h", "tracegroupgap": 0, **_BOTTOM_LEFT},
        "margin": {"l": 50, "r": 16, "t": 16, "b": 44},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "title": {"x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": 22}, "font": {"size": 14}},
        "xaxis": _AXIS | {"autotickangles": (0, -45, -90), "ticklabeloverflow": "allow"},
        "yaxis": _AXIS,
    }
)


def escape(text: object) -> str:
    """Make plotly show `text` as typed, not as markup, TeX or a hover template.

    Needed only for text that you add to a figure yourself.
    """
    escaped = html.escape(str(text), quote=False)
    return escaped.replace("$", "&#36;").replace("%{", "&#37;{").replace("\n", "\\n")


def capitalize(text: str) -> str:
    """Raise the first letter and, unlike `str.capitalize`, leave the others as they are."""
    return text[:1].upper() + text[1:]


def new_figure(
    title: str | None = None,
    x_title: str | None = None,
    y_title: str | None = None,
    height: int = 380,
) -> go.Figure:
    """Start an empty figure in this style. Long titles wrap, and a newline starts a new line."""
    figure = go.Figure(layout={"template": TEMPLATE, "height": height})
    if title:
        text = "<br>".join(_wrap(line, _TITLE_CHARS) for line in title.splitlines())
        pixels = _LINE_PIXELS * (text.count("<br>") + 1)
        figure.update_layout(title_text=text, margin_t=28 + pixels, height=height + pixels)
    figure.update_xaxes(title_text=_wrap(x_title or "", _AXIS_TITLE_CHARS))
    figure.update_yaxes(title_text=_wrap(y_title or "", _AXIS_TITLE_CHARS))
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
    _require_columns(table, x, y, color, low, high, unique=(x, color))
    figure = new_figure(title, x_title or x, y_title or y)
    table = table.assign(_coordinate=_coordinates(figure, table[x], "x"))
    for index, name, rows in _split_by_color(table, color):
        rows = rows.sort_values("_coordinate", kind="stable")
        if low and high:
            figure.add_trace(_band(rows["_coordinate"], rows[low], rows[high], index))
        figure.add_scatter(
            x=rows["_coordinate"].tolist(),
            y=_floats(rows[y]),
            mode="lines+markers",
            line={"color": _color(index), "dash": _DASHES[index // len(COLORS) % len(_DASHES)]},
            **_trace_style(index, name, rows[x], "y", size=6),
        )
    return _finish(figure, reference, "y")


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
    _require_columns(table, label, value, color, low, high, unique=(label, color))
    labels = table[label].map(str)
    breaks = [_wrap(text, _LABEL_CHARS["y"]).count("<br>") for text in labels]
    n_lines = 1 + max(breaks, default=0)
    height = 110 + max(14 * labels.nunique() + 16 * len(table), 18 * n_lines * labels.nunique())
    figure = new_figure(title, x_title or value, y_title, height)
    at = _coordinates(figure, labels, "y")
    # Dots that share a label stand a little apart.
    sharing = at.groupby(at.to_numpy())
    size = sharing.transform("size").to_numpy()
    table = table.assign(
        _coordinate=at + (sharing.cumcount().to_numpy() - (size - 1) / 2) * 0.6 / size
    )
    for index, name, rows in _split_by_color(table, color):
        figure.add_scatter(
            x=_floats(rows[value]),
            y=rows["_coordinate"].tolist(),
            mode="markers",
            error_x=_error_bars(rows, value, low, high, _color(index)),
            **_trace_style(index, name, rows[label], "x"),
        )
    figure.update_yaxes(range=[at.nunique() - 0.5, -0.5])
    return _finish(figure, reference, "x")


def intervals(
    by_label: Mapping[Any, Interval], x_title: str, reference: float | None = 0
) -> go.Figure:
    """Draw a forest plot of intervals. Each key is a label, or a pair of label and series."""
    has_colors = isinstance(next(iter(by_label), None), tuple)
    table = tabulate(by_label, *["label", "series"][: 1 + has_colors])
    color = "series" if has_colors else None
    return dots(table, "label", "estimate", color, "low", "high", None, x_title, None, reference)


def by_layer(by_site: Mapping[str, Band], y_title: str, reference: float | None = 0) -> go.Figure:
    """Draw named bands that have a point for each layer."""
    table, x_title = tabulate(by_site, "curve", "layer"), "Layer (from 0)"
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
    _require_columns(table, x, y, color, low, high, unique=(x, color))
    figure = new_figure(title, x_title or x, y_title or y)
    table = table.assign(_coordinate=_coordinates(figure, table[x].map(str), "x"))
    for index, name, rows in _split_by_color(table, color):
        figure.add_bar(
            x=rows["_coordinate"].tolist(),
            y=_floats(rows[y]),
            error_y=_error_bars(rows, y, low, high, "#1f2630"),
            **_trace_style(index, name, rows[x], "y") | {"marker": {"color": _color(index)}},
        )
    figure.update_layout(barmode="group" if table["_coordinate"].duplicated().any() else "overlay")
    figure.update_xaxes(showgrid=False)
    return _finish(figure, reference, "y")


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
    _require_columns(table, x, y, color, low, high, label)
    figure = new_figure(title, x_title or x, y_title or y, height=440)
    table = table.assign(_coordinate=_coordinates(figure, table[x], "x"))
    if label:
        table["_side"] = _label_sides(table["_coordinate"], table[y], table[label])
    for index, name, rows in _split_by_color(table, color):
        figure.add_scatter(
            x=rows["_coordinate"].tolist(),
            y=_floats(rows[y]),
            mode="markers+text" if label else "markers",
            text=[escape(text) for text in rows[label]] if label else None,
            textposition=rows["_side"].tolist() if label else None,
            cliponaxis=False,
            error_y=_error_bars(rows, y, low, high, _color(index)),
            **_trace_style(index, name, rows[label or x], "y"),
        )
    return _finish(figure, reference, "y")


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
    has_numbers = max(grid.shape) <= 8 and np.isfinite(grid).all()
    figure = new_figure(title, x_title, y_title, int(np.clip(140 + 16 * len(rows), 300, 900)))
    figure.add_heatmap(
        x=list(map(str, range(len(columns)))),
        y=list(map(str, range(len(rows)))),
        z=[_floats(row) for row in grid],
        hovertext=[[f"{row}, {column}" for column in columns] for row in rows],
        hovertemplate="%{hovertext}: %{z:.4~g}<extra></extra>",
        hoverongaps=False,
        text=[[f"{value:z.2f}" for value in row] for row in grid] if has_numbers else None,
        texttemplate="%{text}" if has_numbers else None,
        **color_scale(grid, color_title, limit),
    )
    figure.update_xaxes(**_grid_axis(columns))
    figure.update_yaxes(**_grid_axis(rows), autorange="reversed")
    return figure.update_layout(plot_bgcolor="#c9ccd1")


def color_scale(
    values: np.ndarray, title: str | None, limit: float | None, *, translucent: bool = False
) -> dict[str, Any]:
    """A heatmap trace's colours: red below 0, white at 0 and blue above, with their colour bar.

    The scale ends at `limit`, by default the largest magnitude. Values of one sign get only their
    half of it. With `translucent`, colours fade towards 0, so that an image shows through.
    """
    values = values[np.isfinite(values)]
    limit = None if limit is None else as_real(limit, "limit", 0)
    limit = limit or float(np.abs(values).max(initial=0)) or 1.0
    opacities = (0.75, 0.55, 0.15, 0.55, 0.75) if translucent else (1,) * len(_DIVERGING)
    colors = [f"rgba{(*rgb, alpha)}" for rgb, alpha in zip(_DIVERGING, opacities, strict=True)]
    low, high = -limit, limit
    if (values >= 0).all():
        low, colors = 0, colors[2:]
    elif (values <= 0).all():
        high, colors = 0, colors[:3]
    bar_title = {"text": _wrap(title or "", _AXIS_TITLE_CHARS), "side": "right"}
    bar = {"title": bar_title, "thickness": 12, "outlinewidth": 0, "exponentformat": "power"}
    return {"zmin": low, "zmax": high, "colorscale": colors, "colorbar": bar}


def _wrap(text: object, width: int) -> str:
    """Escape `text`, and break it at spaces into lines of about `width` characters."""
    if len(str(text)) <= width:  # Wrapping would drop a token's white space.
        return escape(text)
    lines = textwrap.wrap(str(text), width, break_long_words=False, break_on_hyphens=False)
    return "<br>".join(map(escape, lines))


def _require_columns(
    table: pd.DataFrame, *columns: str | None, unique: Sequence[str | None] = ()
) -> None:
    if missing := [name for name in columns if name and name not in table]:
        raise CredmechError(f"The table has no column {missing[0]!r}; it has {list(table)}.")
    keys = list(dict.fromkeys(name for name in unique if name))
    if keys and table.duplicated(keys).any():
        raise CredmechError(
            f"The table has several rows for one {' and '.join(keys)}. Average them first, or "
            "tell them apart with color=."
        )


def _split_by_color(
    table: pd.DataFrame, color: str | None
) -> Iterator[tuple[int, str | None, pd.DataFrame]]:
    if color is None:
        yield 0, None, table
        return
    groups = table.groupby(color, sort=False, dropna=False, observed=True)
    for index, (name, rows) in enumerate(groups):
        yield index, _wrap(name, _TITLE_CHARS), rows


def _coordinates(figure: go.Figure, values: pd.Series, axis: str) -> pd.Series:
    """Give each value's coordinate. Text gets numbered ticks, so that "007" is not read as 7."""
    if pd.api.types.is_any_real_numeric_dtype(values):
        if pd.api.types.is_integer_dtype(values) and values.nunique() and np.ptp(values) <= 12:
            figure.update_layout({f"{axis}axis": {"dtick": 1}})
        return values
    codes, labels = pd.factorize(values, use_na_sentinel=False)
    texts = [_wrap(label, _LABEL_CHARS[axis]) for label in labels]
    step = max(1, math.ceil(len(texts) / 100))
    ticks = {"tickvals": list(range(0, len(texts), step)), "ticktext": texts[::step]}
    figure.update_layout({f"{axis}axis": ticks})
    return pd.Series(codes, index=values.index)


def _label_sides(x: pd.Series, y: pd.Series, labels: pd.Series) -> list[str]:
    """Put each label on the side of its point where it overlaps other points and labels least."""
    points = np.array([_floats(x), _floats(y)], dtype=float).T
    bounds = pd.DataFrame(points).agg(["min", "max"]).to_numpy()
    points = (
        np.nan_to_num((points - bounds[0]) / np.maximum(bounds[1] - bounds[0], 1e-12))
        * _SCATTER_PIXELS
    )
    centres, half_sizes, sides = list(points), [np.array([5, 5])] * len(points), []
    for point, label in zip(points, labels, strict=True):
        half_size = np.array([3.4 * len(str(label)), 7])
        inward, outward = ("left", "right")[:: 1 if point[0] > _SCATTER_PIXELS[0] / 2 else -1]
        options = [f"middle {inward}", "top center", "bottom center", f"middle {outward}"]
        places = np.array([point + _SIDES[side] * (half_size + 6) for side in options])
        overlaps = (half_size + np.array(half_sizes) - np.abs(places[:, None] - centres)).clip(
            min=0
        )
        best = int(overlaps.prod(-1).sum(-1).argmin())
        centres.append(places[best])
        half_sizes.append(half_size)
        sides.append(options[best])
    return sides


def _grid_axis(labels: list[str]) -> dict[str, Any]:
    """A category axis, whose labels plotly thins out to fit the figure.

    Categories must be unique and labels may repeat, so the categories are numbers with aliases.
    """
    names = {str(number): label for number, label in enumerate(labels)}
    return {"type": "category", "labelalias": names, "showgrid": False}


def _color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def _floats(values: ArrayLike) -> list[float | None]:
    # Adding 0 turns -0.0 into 0.0.
    return [float(v) + 0 if np.isfinite(v) else None for v in pd.Series(values).astype(float)]


def _trace_style(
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


def _error_bars(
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


def _finish(figure: go.Figure, reference: float | None, axis: str) -> go.Figure:
    """Draw the reference line, and add the height that the legend takes in a narrow figure."""
    if reference is not None:
        add_line = figure.add_vline if axis == "x" else figure.add_hline
        add_line(reference, line={"color": "#5c6470", "dash": "dot", "width": 1})
    if names := [trace.name for trace in figure.data if trace.showlegend]:
        per_row = max(1, _TITLE_CHARS // (max(map(len, names)) + 8))
        figure.layout.height += _LINE_PIXELS * math.ceil(len(names) / per_row)
    return figure
