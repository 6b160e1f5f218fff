"""Tables and figures that the sections of several studies build."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats


def side_by_side(row_title: str, columns: Mapping[str, Mapping[Any, Any]]) -> pd.DataFrame:
    """A table from `{column: {row: value}}`, such as our intervals beside a paper's values.

    The first column's keys are the rows. Where another column lacks one, its cell is empty.
    """
    rows = list(next(iter(columns.values())))
    cells = {title: [values.get(row) for row in rows] for title, values in columns.items()}
    return pd.DataFrame({row_title: rows, **cells})


def interval_curves(
    intervals: Mapping[tuple[str, Any], stats.Interval], x_title: str, y_title: str
) -> go.Figure:
    """A line in its band for each curve of `{(curve, x): interval}`."""
    table = stats.tabulate(intervals, "curve", "x")
    figure = plots.curves(
        table, "x", "estimate", "curve", "low", "high", None, x_title, y_title, reference=0
    )
    return figure.update_layout(showlegend=True)


def fit_to_shares(figure: go.Figure, shares: Iterable[float]) -> go.Figure:
    """Fit the y axis to 0, 1 and `shares`. A ratio's band can be wide enough to flatten them."""
    shown = [0, 1, *shares]
    return figure.update_yaxes(range=[min(shown) - 0.3, max(shown) + 0.3])
