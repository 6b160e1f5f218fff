"""Permutation tests: exact where the arrangements are few, and otherwise seeded.

Rows are first averaged within their group, and whole groups are rearranged. A two-sided p is
twice the smaller one-sided p, as in SciPy.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import scipy
from jaxtyping import Float
from numpy.typing import ArrayLike

from credmech.arguments import as_seed
from credmech.errors import CredmechError
from credmech.stats.results import Significance
from credmech.stats.samples import (
    NO_SPREAD,
    ONE_GROUP,
    Labels,
    as_draws,
    as_pair,
    as_sample,
    differences,
    group_codes,
    group_means,
    group_sides,
    is_constant,
    require_aligned,
)

Alternative = Literal["two-sided", "greater", "less"]

DRAWS = 10_000
_EXACT_ORDERINGS = math.factorial(8)


def gap_test(
    values: ArrayLike,
    side: ArrayLike,
    *,
    groups: Labels | None = None,
    alternative: Alternative = "two-sided",
    draws: int = DRAWS,
    seed: int = 0,
) -> Significance:
    """Test the mean of the groups whose `side` is True minus that of the others.

    gap_test(rows.cred, rows.tier == "high", groups=rows.outlet)
    """
    draws, seed = as_draws(draws), as_seed(seed)
    require_aligned(values, side, groups)
    sample = as_sample(values)
    codes = group_codes(groups, len(sample))
    means, first = group_means(sample, codes), group_sides(side, codes)
    if is_constant(means):
        return Significance.undefined(NO_SPREAD, 0.0)
    return _permutation_test(
        (means[first], means[~first]),
        lambda a, b, axis: a.mean(axis) - b.mean(axis),
        "independent",
        draws,
        math.comb(len(means), int(first.sum())) <= draws,
        alternative,
        seed,
    )


def paired_test(
    a: ArrayLike,
    b: ArrayLike | None = None,
    *,
    groups: Labels | None = None,
    alternative: Alternative = "two-sided",
    draws: int = DRAWS,
    seed: int = 0,
) -> Significance:
    """Test the mean of `a`, or of the paired differences `a - b`, against 0 by flipping signs."""
    draws, seed = as_draws(draws), as_seed(seed)
    require_aligned(a, b, groups)
    values = differences(a, b)
    means = group_means(values, group_codes(groups, len(values)))
    if len(means) < 2:
        return Significance.undefined(ONE_GROUP, means[0])
    if not means.any():
        return Significance.undefined("every difference is 0", 0.0)
    exact = 2 ** len(means) <= draws
    return _permutation_test((means,), np.mean, "samples", draws, exact, alternative, seed)


def pearson(
    x: ArrayLike,
    y: ArrayLike,
    *,
    groups: Labels | None = None,
    alternative: Alternative = "two-sided",
    draws: int = DRAWS,
    seed: int = 0,
) -> Significance:
    """Give Pearson's correlation as `estimate`, with a p that is exact up to eight groups."""
    draws, seed = as_draws(draws), as_seed(seed)
    xs, ys = _paired_means(x, y, groups)
    if len(xs) < 3:
        return Significance.undefined("a correlation takes at least three groups")
    if is_constant(xs) or is_constant(ys):
        return Significance.undefined(NO_SPREAD)
    # Reordering changes no mean or spread, so each arrangement costs one dot product.
    xs, ys = scipy.stats.zscore(xs), scipy.stats.zscore(ys)
    return _permutation_test(
        (xs,),
        lambda order, axis: np.clip(order @ ys / len(ys), -1, 1),
        "pairings",
        draws,
        math.factorial(min(len(xs), 20)) <= max(draws, _EXACT_ORDERINGS),
        alternative,
        seed,
    )


def spearman(
    x: ArrayLike,
    y: ArrayLike,
    *,
    groups: Labels | None = None,
    alternative: Alternative = "two-sided",
    draws: int = DRAWS,
    seed: int = 0,
) -> Significance:
    """Give Spearman's correlation as `estimate`, with a p that is exact up to eight groups."""
    xs, ys = (scipy.stats.rankdata(_rounded(means)) for means in _paired_means(x, y, groups))
    return pearson(xs, ys, alternative=alternative, draws=draws, seed=seed)


def _paired_means(
    x: ArrayLike, y: ArrayLike, groups: Labels | None
) -> tuple[Float[np.ndarray, " group"], Float[np.ndarray, " group"]]:
    require_aligned(x, y, groups)
    xs, ys = as_pair(x, y)
    codes = group_codes(groups, len(xs))
    return group_means(xs, codes), group_means(ys, codes)


def _rounded(values: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Round off the last digits, so that values which differ only by rounding tie."""
    return np.round(values / (np.abs(values).max() or 1), 12)


def _permutation_test(
    samples: tuple[Float[np.ndarray, " group"], ...],
    statistic: Callable[..., Any],
    arrangement: str,
    draws: int,
    exact: bool,
    alternative: Alternative,
    seed: int,
) -> Significance:
    if alternative not in ("two-sided", "greater", "less"):
        raise CredmechError(f"alternative must be two-sided, greater or less, not {alternative!r}.")
    if min(map(len, samples)) < 2:
        estimate = statistic(*samples, axis=0)
        return Significance.undefined(f"{ONE_GROUP} a side", estimate)
    result = scipy.stats.permutation_test(
        samples,
        statistic,
        permutation_type=arrangement,
        n_resamples=np.inf if exact else draws,
        batch=max(1, 2**21 // sum(map(len, samples))),
        vectorized=True,
        rng=seed,
    )
    # The observed arrangement is one of the exact ones, and is added to a random sample.
    drawn = result.null_distribution
    null = drawn if exact else np.append(drawn, result.statistic)
    rounding = 1e-12 * np.abs(null).max()

    def p_of(value: float) -> float:
        greater, less = np.mean(null >= value - rounding), np.mean(null <= value + rounding)
        sides = {"greater": greater, "less": less, "two-sided": min(1, 2 * min(greater, less))}
        return float(sides[alternative])

    smallest = min(p_of(null.min()), p_of(null.max()))
    return Significance(
        float(result.statistic), p_of(result.statistic), smallest, len(drawn), exact
    )
