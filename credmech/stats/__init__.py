"""Intervals and tests that resample what the claim is about.

| For | Use |
|---|---|
| A mean or paired difference, few groups | `t_interval`, `t_band`, `paired_test` |
| A gap between two sets of groups | `gap_interval`, `welch_interval`, `gap_test` |
| Any statistic, many items | `bootstrap`, `bootstrap_band` |
| A rate, or two paired rates | `wilson`, `rate_difference` |
| A ratio | `ratio`, `ratio_band`, `gap_ratio` |
| A correlation | `spearman`, `pearson` |

`groups` gives each row's unit, such as its outlet. The `_band` functions take `[row, point]` and
give an interval at each point of a curve. NaN in the input is an error. Data that do not support a
result give NaN with a `reason`, never a number.
"""

from credmech.stats.permutation import gap_test, paired_test, pearson, spearman
from credmech.stats.rates import rate_difference, wilson
from credmech.stats.ratios import gap_ratio, ratio, ratio_band
from credmech.stats.resampling import bootstrap, bootstrap_band
from credmech.stats.results import Band, Interval, Significance
from credmech.stats.student import gap_interval, t_band, t_interval, welch_interval
from credmech.stats.tables import spread, tabulate

__all__ = [
    "Band",
    "Interval",
    "Significance",
    "bootstrap",
    "bootstrap_band",
    "gap_interval",
    "gap_ratio",
    "gap_test",
    "paired_test",
    "pearson",
    "rate_difference",
    "ratio",
    "ratio_band",
    "spearman",
    "spread",
    "t_band",
    "t_interval",
    "tabulate",
    "welch_interval",
    "wilson",
]
