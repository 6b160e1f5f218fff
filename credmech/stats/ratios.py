"""Ratios of means, which are undefined when the denominator's interval holds 0."""

from typing import Literal

import numpy as np
import scipy
from jaxtyping import Float
from numpy.typing import ArrayLike

from credmech.arguments import as_seed
from credmech.errors import CredmechError
from credmech.stats.resampling import DRAWS, bootstrap_band, percentile_band
from credmech.stats.results import Band, Interval
from credmech.stats.samples import (
    NO_SPREAD,
    ONE_GROUP,
    Labels,
    as_level,
    as_pair,
    as_sample,
    group_codes,
    group_sums,
    is_constant,
    require_aligned,
)
from credmech.stats.student import gap_interval, t_interval

RatioMethod = Literal["auto", "fieller", "bootstrap"]

MANY_GROUPS = 30
HOLDS_ZERO = "the denominator's interval holds 0"


def ratio(
    numerator: ArrayLike,
    denominator: ArrayLike,
    *,
    groups: Labels | None = None,
    method: RatioMethod = "auto",
    level: float = 0.95,
    seed: int = 0,
) -> Interval:
    """Estimate mean(numerator) / mean(denominator) from paired rows.

    The interval is Fieller's, a t interval, below 30 groups, and the bootstrap's from there on.
    If the denominator's own interval holds 0, the estimate is NaN too.
    """
    require_aligned(numerator, denominator, groups)
    top = as_sample(numerator, "numerator")[:, None]
    return ratio_band(top, denominator, groups=groups, method=method, level=level, seed=seed)[0]


def ratio_band(
    numerator: ArrayLike,
    denominator: ArrayLike,
    *,
    groups: Labels | None = None,
    method: RatioMethod = "auto",
    level: float = 0.95,
    seed: int = 0,
) -> Band:
    """Give `ratio` for each point of `numerator[row, point]` over `denominator[row]`.

    For a patching curve these are patched - recipient, by layer, and donor - recipient. Where
    all groups have one ratio, as at the last layer, the interval has no width.
    """
    level, seed = as_level(level), as_seed(seed)
    require_aligned(numerator, denominator, groups)
    top = as_sample(numerator, "numerator", ndim=2)
    bottom = as_pair(top[:, 0], as_sample(denominator, "denominator"))[1]
    codes = group_codes(groups, len(top))
    tops, bottoms = group_sums(top, codes), group_sums(bottom, codes)
    if method == "auto":
        method = "fieller" if len(bottoms) < MANY_GROUPS else "bootstrap"
    if method == "fieller":
        denominator_interval = t_interval(bottoms, level=level)
    elif method == "bootstrap":
        denominator_interval = bootstrap_band(bottoms[:, None], level=level, seed=seed)[0]
    else:
        raise CredmechError(f"method must be auto, fieller or bootstrap, not {method!r}.")

    if reason := _why_no_ratio(denominator_interval):
        return Band((Interval.undefined(reason),) * top.shape[1])
    if method == "fieller":
        intervals = [_fieller(column, bottoms, level) for column in tops.T]
    else:
        drawn = percentile_band(
            lambda n: n @ tops / (n @ bottoms[:, None]), len(tops), level, DRAWS, seed
        )
        intervals = [_exact_if_constant(point) for point in drawn]
    if is_constant(bottoms):
        intervals = [
            Interval.undefined(NO_SPREAD, point.estimate) if is_constant(column) else point
            for point, column in zip(intervals, tops.T, strict=True)
        ]
    return Band(tuple(intervals))


def gap_ratio(
    numerator: ArrayLike,
    denominator: ArrayLike,
    side: ArrayLike,
    *,
    groups: Labels | None = None,
    crossed: Labels | None = None,
    level: float = 0.95,
) -> Interval:
    """Estimate the gap in `numerator` over the gap in `denominator`, as in `gap_interval`.

    For the share of a gap that an edit cuts, these are unedited - edited, and unedited. Like
    Fieller's, the interval holds each r for which the gap in numerator - r * denominator may be 0.
    """
    require_aligned(numerator, denominator, side, groups, crossed)
    top, bottom = as_pair(numerator, denominator)
    codes = group_codes(groups, len(top))
    columns = None if crossed is None else group_codes(crossed, len(top), "crossed")

    def gap(values: Float[np.ndarray, " row"]) -> Interval:
        return gap_interval(values, side, groups=codes, crossed=columns, level=level)

    def excess(r: float) -> float:
        """Positive where r is ruled out."""
        rest = _exact_if_constant(gap(top - r * bottom))
        return max(rest.low, -rest.high)

    denominator_gap = gap(bottom)
    if reason := _why_no_ratio(denominator_gap):
        return Interval.undefined(reason)
    estimate = gap(top).estimate / denominator_gap.estimate
    if excess(estimate) >= 0:
        if not denominator_gap.defined:
            return Interval.undefined(NO_SPREAD, estimate)
        return Interval(estimate, estimate, estimate)

    def bound(step: float) -> float:
        while excess(estimate + step) <= 0:
            step *= 2
        return float(scipy.optimize.brentq(excess, estimate, estimate + step))

    return Interval(estimate, bound(-1.0), bound(1.0))


def _why_no_ratio(denominator: Interval) -> str | None:
    if denominator.reason and denominator.reason.startswith(ONE_GROUP):
        return denominator.reason
    return HOLDS_ZERO if _exact_if_constant(denominator).holds(0) else None


def _exact_if_constant(interval: Interval) -> Interval:
    """Treat values that do not vary as known exactly: their interval has no width."""
    if interval.reason == NO_SPREAD:
        return Interval(interval.estimate, interval.estimate, interval.estimate)
    return interval


def _fieller(
    top: Float[np.ndarray, " group"], bottom: Float[np.ndarray, " group"], level: float
) -> Interval:
    """Solve for the r at which the t interval of top - r * bottom just reaches 0."""
    estimate = float(top.mean() / bottom.mean())
    # Solving for the distance from the estimate avoids cancellation where the rows agree.
    t_squared = scipy.stats.t.ppf((1 + level) / 2, len(top) - 1) ** 2
    scaled = np.cov(top - estimate * bottom, bottom) * t_squared / len(top)
    (residual_var, covariance), (_, bottom_var) = scaled
    curvature = bottom.mean() ** 2 - bottom_var
    centre = estimate - covariance / curvature
    half = np.sqrt(covariance**2 + curvature * residual_var) / curvature
    return Interval(estimate, float(centre - half), float(centre + half))
