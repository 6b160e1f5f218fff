"""t intervals, which keep their coverage with few groups, where a bootstrap is too narrow.

Rows are first averaged within their group, so each group counts once.
"""

import numpy as np
import scipy
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from credmech.errors import CredmechError
from credmech.stats.results import Band, Interval
from credmech.stats.samples import (
    NO_SPREAD,
    ONE_GROUP,
    Labels,
    as_level,
    as_sample,
    differences,
    group_codes,
    group_means,
    group_sides,
    require_aligned,
)


def t_interval(
    a: ArrayLike,
    b: ArrayLike | None = None,
    *,
    groups: Labels | None = None,
    crossed: Labels | None = None,
    level: float = 0.95,
) -> Interval:
    """Estimate the mean of `a`, or of the paired differences `a - b`.

    `crossed` names a second sampled factor that every group meets, as in `gap_interval`.
    """
    require_aligned(a, b, groups, crossed)
    values = differences(a, b)
    return _contrast([_cell_means(values, group_codes(groups, len(values)), crossed)], level)


def t_band(
    values: ArrayLike,
    *,
    groups: Labels | None = None,
    crossed: Labels | None = None,
    level: float = 0.95,
) -> Band:
    """Give `t_interval` at each point of the curves `values[row, point]`."""
    require_aligned(values, groups, crossed)
    curves = as_sample(values, ndim=2)
    cells = _cell_means(curves, group_codes(groups, len(curves)), crossed)
    return Band(tuple(_contrast([cells[..., point]], level) for point in range(curves.shape[1])))


def welch_interval(a: ArrayLike, b: ArrayLike, *, level: float = 0.95) -> Interval:
    """Estimate mean(a) - mean(b) for two independent samples, whose spreads may differ."""
    return _contrast([as_sample(a, "a")[:, None], as_sample(b, "b")[:, None]], level)


def gap_interval(
    values: ArrayLike,
    side: ArrayLike,
    *,
    groups: Labels | None = None,
    crossed: Labels | None = None,
    level: float = 0.95,
) -> Interval:
    """Estimate the mean of the groups whose `side` is True minus that of the others.

        gap_interval(rows.cred, rows.tier == "high", groups=rows.outlet, crossed=rows.article)

    This is Welch's interval over the groups' means. With `crossed`, it also allows for a gap
    that differs from article to article, so that it speaks of other outlets and other articles.
    """
    require_aligned(values, side, groups, crossed)
    sample = as_sample(values)
    codes = group_codes(groups, len(sample))
    cells, first = _cell_means(sample, codes, crossed), group_sides(side, codes)
    return _contrast([cells[first], cells[~first]], level)


def _cell_means(
    values: Float[np.ndarray, "row ..."], codes: Int[np.ndarray, " row"], crossed: Labels | None
) -> Float[np.ndarray, "group crossed ..."]:
    if crossed is None:
        return group_means(values, codes)[:, None]
    columns = group_codes(crossed, len(values), "crossed")
    shape = (codes.max() + 1, columns.max() + 1)
    cells = codes * shape[1] + columns
    if missing := shape[0] * shape[1] - len(np.unique(cells)):
        raise CredmechError(
            f"Every group must meet every value of crossed, but {missing} of the "
            f"{shape[0]} x {shape[1]} combinations have no row."
        )
    return group_means(values, cells).reshape(*shape, *values.shape[1:])


def _contrast(sides: list[Float[np.ndarray, "group crossed"]], level: float) -> Interval:
    """Give the interval of one side's mean, or of the first side's minus the second's.

    The variance over groups and the variance over columns each hold the residual variance, so
    their sum holds it once too often. The degrees of freedom are Satterthwaite's.
    """
    level = as_level(level)
    by_column = sides[0].mean(0) - sum(side.mean(0) for side in sides[1:])
    estimate, n_columns = float(by_column.mean()), len(by_column)
    if min(map(len, sides)) < 2:
        return Interval.undefined(ONE_GROUP + " a side" * (len(sides) - 1), estimate)

    parts = [(side.mean(1).var(ddof=1) / len(side), len(side) - 1) for side in sides]
    variance = sum(part for part, _ in parts)
    fewest = min(df for _, df in parts)
    if n_columns > 1:
        over_columns = by_column.var(ddof=1) / n_columns
        residuals = [_residual(side) for side in sides]
        with_both = variance + over_columns - sum(part for part, _ in residuals)
        if max(with_both, over_columns) > variance:
            variance = max(with_both, over_columns)
            parts += [(over_columns, n_columns - 1), *residuals]
            fewest = min(fewest, n_columns - 1)

    if np.sqrt(variance) <= 1e-12 * max(np.abs(side).max() for side in sides):
        return Interval.undefined(NO_SPREAD, estimate)
    df = max(fewest, 1 / sum((part / variance) ** 2 / df for part, df in parts))
    half = float(scipy.stats.t.ppf((1 + level) / 2, df) * np.sqrt(variance))
    return Interval(estimate, estimate - half, estimate + half)


def _residual(cells: Float[np.ndarray, "group crossed"]) -> tuple[float, int]:
    """Give what the cells' own noise adds to the variance of their mean, and its df."""
    noise = cells - cells.mean(0) - cells.mean(1, keepdims=True) + cells.mean()
    df = (cells.shape[0] - 1) * (cells.shape[1] - 1)
    return float((noise**2).sum() / df / cells.size), df
