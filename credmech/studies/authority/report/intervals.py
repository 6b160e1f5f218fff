"""The study's two kinds of estimate: a rate, and a paired difference."""

import math
from functools import lru_cache

import pandas as pd

from credmech import stats

FEW_ITEMS = 30


def rate(hits: pd.Series) -> stats.Interval:
    """The share of items that are 1 or True, with Wilson's interval."""
    return stats.wilson(int(hits.sum()), len(hits))


def difference(a: pd.Series, b: pd.Series, readout: str) -> stats.Interval:
    """The mean of a − b over the items that both have. Replies get Tango's interval.

    Margins get a paired bootstrap, or a t interval on a few items, where a bootstrap is too narrow.
    """
    a, b = a.align(b, join="inner")
    return _difference(tuple(a), tuple(b), readout)


@lru_cache(maxsize=1024)
def _difference(a: tuple[float, ...], b: tuple[float, ...], readout: str) -> stats.Interval:
    """Cached, since a table, a figure and a sentence often need the same interval."""
    if not a:
        return stats.Interval.undefined("there are no items")
    if readout == "replies":
        return stats.rate_difference(a, b)
    interval = stats.bootstrap(a, b) if len(a) >= FEW_ITEMS else stats.t_interval(a, b)
    if len(a) > 1 and not interval.defined and not math.isnan(interval.estimate):
        # Margins that differ by the very same amount on every item come from the same edit.
        return stats.Interval(interval.estimate, interval.estimate, interval.estimate)
    return interval
