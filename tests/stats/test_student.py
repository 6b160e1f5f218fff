import numpy as np
import pytest
import scipy.stats

from credmech import stats
from credmech.errors import CredmechError

OUTLET = np.repeat(np.arange(8), 6)
ARTICLE = np.tile(np.arange(6), 8)
HIGH = OUTLET < 4


def bounds(interval):
    return pytest.approx((interval.low, interval.high))


def test_t_intervals_equal_scipy_s():
    a, b = np.random.default_rng(0).normal(size=(2, 7))
    assert scipy.stats.ttest_1samp(a, 0).confidence_interval() == bounds(stats.t_interval(a))
    paired = scipy.stats.ttest_rel(a, b).confidence_interval(0.9)
    assert paired == bounds(stats.t_interval(a, b, level=0.9))
    welch = scipy.stats.ttest_ind(a, 3 * b[:4], equal_var=False).confidence_interval()
    assert welch == bounds(stats.welch_interval(a, 3 * b[:4]))


def test_more_rows_of_the_same_groups_do_not_narrow_an_interval():
    means = np.random.default_rng(0).normal(size=8)
    one = scipy.stats.ttest_1samp(means, 0).confidence_interval()
    assert one == bounds(stats.t_interval(means[OUTLET], groups=OUTLET))
    welch = scipy.stats.ttest_ind(means[:4], means[4:], equal_var=False).confidence_interval()
    assert welch == bounds(stats.gap_interval(means[OUTLET], HIGH, groups=OUTLET))


def test_a_band_is_the_interval_at_each_point():
    curves = np.random.default_rng(0).normal(size=(48, 3))
    band = stats.t_band(curves, groups=OUTLET)
    expected = scipy.stats.ttest_1samp(curves.reshape(8, 6, 3).mean(1), 0).confidence_interval()
    np.testing.assert_allclose(band.table[["low", "high"]].T, expected)


def coverage(outlet, article, tier_by_article, noise, crossed, runs=2000):
    """Give the share of simulated studies of 8 outlets and 6 articles that cover the true gap."""
    rng = np.random.default_rng(0)
    hits = 0
    for _ in range(runs):
        cred = (
            2.0 * HIGH
            + (outlet * rng.normal(size=8))[OUTLET]
            + rng.normal(0, article, 6)[ARTICLE]
            + rng.normal(0, tier_by_article, (2, 6))[HIGH.astype(int), ARTICLE]
            + rng.normal(0, noise, 48)
        )
        hits += stats.gap_interval(cred, HIGH, groups=OUTLET, crossed=crossed).holds(2.0)
    return hits / runs


@pytest.mark.parametrize(
    "spreads",
    [(1, 1, 0, 0.3), (np.repeat([1.0, 3.0], 4), 1, 0, 0.3), (1, 1, 1, 1), (0.2, 1, 1, 0.3)],
    ids=["outlets and articles", "unequal tiers", "everything", "gap varies by article"],
)
def test_the_tier_gap_covers_the_truth_under_outlet_and_article_effects(spreads):
    share = coverage(*spreads, crossed=ARTICLE)
    print(f"coverage {share:.1%}")
    assert 0.93 <= share <= 0.98


def test_outlets_alone_are_not_enough_when_the_gap_varies_by_article():
    share = coverage(0.2, 1, 1, 0.3, crossed=None, runs=300)
    print(f"coverage {share:.1%}")
    assert share < 0.7


def test_a_crossed_mean_counts_the_spread_over_articles():
    by_article = np.random.default_rng(0).normal(size=6)
    interval = stats.t_interval(by_article[ARTICLE], groups=OUTLET, crossed=ARTICLE)
    assert scipy.stats.ttest_1samp(by_article, 0).confidence_interval() == bounds(interval)


@pytest.mark.parametrize(
    "make, reason",
    [
        (lambda: stats.t_interval([0.1] * 7), "do not vary"),
        (lambda: stats.t_interval([1, 2], groups=["a", "a"]), "two groups"),
        (lambda: stats.gap_interval([5, 1, 2], [True, False, False]), "two groups a side"),
    ],
)
def test_data_without_spread_give_an_estimate_that_rules_nothing_out(make, reason):
    interval = make()
    assert interval.estimate > 0 and not interval.defined
    assert interval.holds(0) and not interval.above(0) and not interval.within(-9, 9)
    assert reason in str(interval)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: stats.t_interval([1, np.nan]), "Row 1 of values is nan"),
        (lambda: stats.t_interval([]), "no rows"),
        (lambda: stats.t_interval([[1, 2]]), "shape"),
        (lambda: stats.t_interval([1, 2], [1]), "2 and 1 rows"),
        (lambda: stats.t_interval([1, 2], groups=["a"]), "1 groups for 2 rows"),
        (lambda: stats.t_interval([1, 2], groups=["a", None]), "Row 1 of groups is missing"),
        (lambda: stats.t_interval([1, 2], level=95), "below 1, not 95"),
        (lambda: stats.t_interval([1, 2], crossed=["a", "b"]), "combinations have no row"),
        (lambda: stats.gap_interval([1, 2], [True, True]), "one side"),
        (lambda: stats.gap_interval(OUTLET, HIGH, groups=ARTICLE), "both sides"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(CredmechError, match=message):
        call()


def test_an_interval_prints_and_compares():
    interval = stats.Interval(1.5, 0.25, 3.0)
    assert f"{interval:+.1f}" == "+1.5 [+0.2, +3.0]"
    assert f"{stats.Interval(0.8, -0.0004, 1.6):+z.2f}" == "+0.80 [0.00, +1.60]"
    assert interval.above(0) and interval.below(4) and interval.holds(3) and not interval.holds(0)
