"""An interval for an effect that is the same in every unit, as greedy replies often make it."""

import pandas as pd

from credmech import stats
from credmech.stats.samples import NO_SPREAD


def allowing_unanimity(interval: stats.Interval, units: int) -> stats.Interval:
    """Give bounds to an interval that lacks them only because all `units` show the same effect.

    Wilson's interval gives the share of other units that may differ, and each of those may
    go as far the other way. So it takes four that agree to rule out 0.
    """
    effect = interval.estimate
    if interval.reason != NO_SPREAD or abs(effect) < 1e-9:
        return interval
    half_width = 2 * abs(effect) * stats.wilson(0, units).high
    return stats.Interval(effect, effect - half_width, effect + half_width)


def over_articles(effects: pd.Series) -> stats.Interval:
    """The t interval of an effect that has a value for each article."""
    return allowing_unanimity(stats.t_interval(effects), len(effects))
