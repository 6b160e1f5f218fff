"""Intervals for many items: the percentile bootstrap.

The bootstrap draws whole groups and pools their rows. With fewer than about 30 groups it is too
narrow: use a t interval there.
"""

import warnings
from collections.abc import Callable

import numpy as np
import scipy
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from credmech.arguments import as_seed
from credmech.errors import CredmechError
from credmech.stats.results import Band, Interval
from credmech.stats.samples import (
    NO_SPREAD,
    ONE_GROUP,
    Labels,
    as_draws,
    as_level,
    as_pair,
    as_sample,
    differences,
    group_codes,
    group_sums,
    is_constant,
    require_aligned,
)

DRAWS = 5000


def bootstrap(
    *samples: ArrayLike,
    statistic: Callable[..., float] | None = None,
    groups: Labels | None = None,
    level: float = 0.95,
    draws: int = DRAWS,
    seed: int = 0,
) -> Interval:
    """Estimate the mean of one sample, the mean difference of two, or `statistic(*samples)`.

    Samples are paired: their rows are drawn together. Values that do not vary get no interval;
    for yes-or-no outcomes, which often do not, use `wilson` or `rate_difference`.
    """
    require_aligned(*samples, groups)
    if not samples or (statistic is None and len(samples) > 2):
        raise CredmechError(
            f"Give one or two samples, or more and a statistic, not {len(samples)}."
        )
    if statistic is None:
        values = differences(samples[0], samples[1] if samples[1:] else None)
        band = bootstrap_band(values[:, None], groups=groups, level=level, draws=draws, seed=seed)
        return band[0]

    columns = [as_pair(samples[0], sample)[1] for sample in samples]
    codes = group_codes(groups, len(columns[0]))

    def of_counts(counts: Int[np.ndarray, "draw group"]) -> Float[np.ndarray, "draw 1"]:
        chosen = (np.repeat(np.arange(len(codes)), count[codes]) for count in counts)
        return np.array([[statistic(*(column[rows] for column in columns))] for rows in chosen])

    return percentile_band(of_counts, codes.max() + 1, level, draws, seed)[0]


def bootstrap_band(
    values: ArrayLike,
    *,
    groups: Labels | None = None,
    level: float = 0.95,
    draws: int = DRAWS,
    seed: int = 0,
) -> Band:
    """Bootstrap the mean at each point of the curves `values[row, point]`, on the same draws."""
    require_aligned(values, groups)
    curves = as_sample(values, ndim=2)
    codes = group_codes(groups, len(curves))
    sums, sizes = group_sums(curves, codes), np.bincount(codes)[:, None]
    return percentile_band(lambda n: n @ sums / (n @ sizes), len(sums), level, draws, seed)


def percentile_band(
    statistic: Callable[[Int[np.ndarray, "draw group"]], Float[np.ndarray, "draw point"]],
    n_groups: int,
    level: float,
    draws: int,
    seed: int,
) -> Band:
    """Bootstrap a statistic of how many times each group was drawn."""
    level, draws, seed = as_level(level), as_draws(draws), as_seed(seed)
    if draws * (1 - level) < 2:
        raise CredmechError(f"{draws} draws are too few for an interval at level {level}.")

    def of_indices(
        drawn: Int[np.ndarray, "... group"], axis: int
    ) -> Float[np.ndarray, "point ..."]:
        rows = drawn.astype(int).reshape(-1, n_groups)
        counts = np.stack([np.bincount(row, minlength=n_groups) for row in rows])
        return statistic(counts).T.reshape(-1, *drawn.shape[:-1])

    # Draws for which the statistic is undefined are counted below, not warned about one by one.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        estimates = statistic(np.ones((1, n_groups), dtype=int))[0]
        if n_groups < 2:
            return Band(tuple(Interval.undefined(ONE_GROUP, value) for value in estimates))
        drawn = scipy.stats.bootstrap(
            (np.arange(n_groups),),
            of_indices,
            n_resamples=draws,
            batch=max(1, 2**22 // n_groups),
            method="percentile",
            vectorized=True,
            rng=seed,
        ).bootstrap_distribution
    return Band(tuple(_percentiles(*point, level) for point in zip(estimates, drawn, strict=True)))


def _percentiles(estimate: float, drawn: Float[np.ndarray, " draw"], level: float) -> Interval:
    finite = drawn[np.isfinite(drawn)]
    if not np.isfinite(estimate):
        return Interval.undefined("the statistic is not a number for these values")
    if len(finite) < 0.99 * len(drawn):
        share = 1 - len(finite) / len(drawn)
        return Interval.undefined(f"the statistic is undefined in {share:.0%} of draws", estimate)
    bounds = np.quantile(finite, [(1 - level) / 2, (1 + level) / 2])
    if is_constant(bounds):
        return Interval.undefined(NO_SPREAD, estimate)
    return Interval(float(estimate), float(bounds[0]), float(bounds[1]))
