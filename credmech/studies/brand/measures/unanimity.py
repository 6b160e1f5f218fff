"""An interval for an effect that is the same in every unit, as greedy replies often make it."""

import pandas as pd

from credmech import stats
from credmech.stats.samples import NO_SPREAD


def allowing_unanimity(found: stats.Interval, units: int) -> stats.Interval:
    """`found`, unless it has no bounds only because all `units` agree on an effect.

    Wilson's interval then gives the share of other units that may differ, and each of those may
    go as far the other way. So it takes four that agree to rule out 0.
    """
    if found.reason != NO_SPREAD or abs(found.estimate) < 1e-9:
        return found
    reach = 2 * abs(found.estimate) * stats.wilson(0, units).high
    return stats.Interval(found.estimate, found.estimate - reach, found.estimate + reach)


def over_articles(effects: pd.Series) -> stats.Interval:
    """The t interval of an effect that has a value for each article."""
    return allowing_unanimity(stats.t_interval(effects), len(effects))
