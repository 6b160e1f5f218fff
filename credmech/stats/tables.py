"""Intervals and bands as tidy tables, for figures and CSVs."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from credmech.stats.results import Band, Interval


def tabulate(found: Mapping[Any, Interval] | Mapping[Any, Band], *keys: str) -> pd.DataFrame:
    """A row for each interval: its key under the columns `keys`, then `estimate, low, high`.

    A key may be a tuple. A band has a row for each point, whose number goes under the last name.
    """
    rows = []
    for key, value in found.items():
        labels = key if isinstance(key, tuple) else (key,)
        if isinstance(value, Band):
            rows += [(*labels, n, i.estimate, i.low, i.high) for n, i in enumerate(value)]
        else:
            rows.append((*labels, value.estimate, value.low, value.high))
    return pd.DataFrame(rows, columns=[*keys, "estimate", "low", "high"])


def spread(table: pd.DataFrame) -> pd.DataFrame:
    """Give each column of intervals as three of numbers: `x`, `x low` and `x high`."""
    columns = {}
    for name, cells in table.items():
        if not any(isinstance(cell, Interval) for cell in cells):
            columns[name] = cells
            continue
        intervals = [
            c if isinstance(c, Interval) else Interval.undefined("", _number(c)) for c in cells
        ]
        for part, suffix in (("estimate", ""), ("low", " low"), ("high", " high")):
            columns[f"{name}{suffix}"] = pd.Series(
                [getattr(i, part) for i in intervals], table.index
            )
    return pd.DataFrame(columns)


def _number(cell: Any) -> float:
    return float("nan") if pd.isna(cell) else cell
