"""Score intervals for yes-or-no outcomes, which hold with few items and at 0% and 100%."""

import math

import numpy as np
import scipy
from numpy.typing import ArrayLike

from credmech.arguments import as_seed, as_whole
from credmech.errors import CredmechError
from credmech.stats.ratios import ratio
from credmech.stats.results import Interval
from credmech.stats.samples import (
    ONE_GROUP,
    Labels,
    as_level,
    as_pair,
    group_codes,
    group_means,
    is_constant,
    require_aligned,
)


def wilson(successes: int, trials: int, *, level: float = 0.95) -> Interval:
    """Estimate a rate with Wilson's score interval, which also holds at 0% and 100%."""
    level, trials = as_level(level), as_whole(trials, "trials", 0)
    successes = as_whole(successes, "successes", 0, trials)
    if trials == 0:
        return Interval.undefined("there are no trials")
    bounds = scipy.stats.binomtest(successes, trials).proportion_ci(level, "wilson")
    return Interval(successes / trials, float(bounds.low), float(bounds.high))


def rate_difference(
    a: ArrayLike,
    b: ArrayLike,
    *,
    groups: Labels | None = None,
    level: float = 0.95,
    seed: int = 0,
) -> Interval:
    """Estimate rate(a) - rate(b) for paired yes-or-no outcomes, with Tango's score interval.

    That needs independent pairs. Where a group has several rows, the interval is widened to hold
    `ratio`'s over the groups: a t interval for few, and the bootstrap for many. If all groups give
    the same difference, the bounds are those of as many pairs that all agree.
    """
    level, seed = as_level(level), as_seed(seed)
    require_aligned(a, b, groups)
    first, second = as_pair(a, b)
    if not np.isin([first, second], (0, 1)).all():
        raise CredmechError("Rates need outcomes that are True or False.")
    codes = group_codes(groups, len(first))
    n_rows, n_groups = len(first), int(codes.max()) + 1
    only_a, only_b = int((first > second).sum()), int((first < second).sum())
    estimate, z = (only_a - only_b) / n_rows, float(scipy.special.ndtri((1 + level) / 2))
    low, high = _tango_low(only_a, only_b, n_rows, z), -_tango_low(only_b, only_a, n_rows, z)
    if n_groups == n_rows:
        return Interval(estimate, low, high)
    if n_groups == 1:
        return Interval.undefined(ONE_GROUP, estimate)
    if is_constant(group_means(first - second, codes)):
        unseen = wilson(0, n_groups, level=level).high
        low, high = estimate - unseen * (1 + estimate), estimate + unseen * (1 - estimate)
        return Interval(estimate, low, high)
    by_group = ratio(first - second, np.ones(n_rows), groups=codes, level=level, seed=seed)
    if not by_group.defined:
        return Interval.undefined("a few groups hold nearly all rows", estimate)
    return Interval(estimate, max(min(low, by_group.low), -1.0), min(max(high, by_group.high), 1.0))


def _tango_low(only_a: int, only_b: int, n: int, z: float) -> float:
    """The lowest difference d that the score test keeps (Tango 1998, Stat. Med. 17: 891).

    It solves only_a - only_b - n d = z sqrt(n (2 q + d (1 - d))), where q is the likeliest share
    of pairs with only b, given d: the larger root of 2 n q² + linear q - only_b d (1 - d).
    """
    if only_b == n:
        return -1.0

    def excess(d: float) -> float:
        linear = (2 * n - only_a + only_b) * d - only_a - only_b
        q = (math.sqrt(max(0, linear**2 + 8 * n * only_b * d * (1 - d))) - linear) / (4 * n)
        return only_a - only_b - n * d - z * math.sqrt(n * max(0, 2 * q + d * (1 - d)))

    # Where all pairs are alike, both sides are 0 at the estimate itself.
    return float(scipy.optimize.brentq(excess, -1, (only_a - only_b) / n - 1e-12))
