import numpy as np
import pytest
import scipy.stats

from credmech import stats
from credmech.errors import CredmechError


@pytest.mark.parametrize(
    "successes, trials, low, high", [(81, 263, 0.2553, 0.3662), (0, 20, 0, 0.1611)]
)
def test_wilson_equals_newcombe_s_published_examples(successes, trials, low, high):
    interval = stats.wilson(successes, trials)
    assert (interval.low, interval.high) == pytest.approx((low, high), abs=5e-5)


def test_wilson_needs_a_count():
    assert not stats.wilson(0, 0).defined
    with pytest.raises(CredmechError, match="successes must be a whole number"):
        stats.wilson(0.5, 10)


def paired(only_a, only_b, n, **options):
    a, b = np.arange(n) < only_a, np.arange(n) >= n - only_b
    return stats.rate_difference(a, b, **options)


@pytest.mark.parametrize(
    "cells, expected",
    [
        ([4, 9, 3, 16], (0.1875, -0.027, 0.390)),  # Tango (1998), Stat. Med. 17: 891.
        ([1, 1, 7, 12], (-0.286, -0.517, -0.026)),  # Fagerland et al. (2014), Stat. Med. 33: 2850.
    ],
)
def test_paired_rates_equal_the_published_examples_of_tango_s_interval(cells, expected):
    difference = stats.rate_difference(*np.repeat([[1, 1, 0, 0], [1, 0, 1, 0]], cells, axis=1))
    assert (difference.estimate, difference.low, difference.high) == pytest.approx(
        expected, abs=5e-4
    )


@pytest.mark.parametrize("level", [0.9, 0.99])
def test_paired_rates_differ_just_where_mcnemar_s_test_says_so(level):
    for only_a in range(1, 15):
        p = scipy.stats.chisquare([only_a, 2]).pvalue
        assert paired(only_a, 2, 30, level=level).holds(0) == (p > 1 - level)


def test_paired_rates_keep_their_uncertainty_when_every_item_agrees():
    same, flipped = paired(0, 0, 20), paired(20, 0, 20)
    assert (same.low, same.high) == pytest.approx((-0.1611, 0.1611), abs=5e-5)
    assert (flipped.low, flipped.high) == pytest.approx((1 - 2 * 0.1611, 1), abs=1e-4)


@pytest.mark.parametrize("n", [9, 16, 30, 60])
def test_paired_rates_are_covered_over_every_possible_table(n):
    tables = [(a, b, n - a - b) for a in range(n + 1) for b in range(n + 1 - a)]
    intervals = [paired(a, b, n) for a, b, _ in tables]

    def coverage(a, b):
        chances = scipy.stats.multinomial.pmf(tables, n, np.array([a, b, 100 - a - b]) / 100)
        return chances @ [interval.holds((a - b) / 100) for interval in intervals]

    every = [coverage(a, b) for a in range(5, 95, 10) for b in (2, 5, 15, 30) if a + b < 100]
    print(f"{n} items: {coverage(15, 2):.1%}; mean {np.mean(every):.1%}, least {min(every):.1%}")
    assert min(every) > 0.93 and np.mean(every) < 0.98


def test_rows_of_one_group_do_not_count_as_independent_pairs():
    a, b = np.random.default_rng(0).normal(size=(2, 200)) > 0
    groups = np.repeat(np.arange(200), 5)
    repeated = stats.rate_difference(a[groups], b[groups], groups=groups)
    once = stats.rate_difference(a, b)
    assert (repeated.low, repeated.high) == pytest.approx((once.low, once.high), abs=0.01)
    same = paired(0, 0, 100, groups=groups[:100])
    assert (same.low, same.high) == pytest.approx((-0.1611, 0.1611), abs=5e-5)


@pytest.mark.parametrize("n_groups", [4, 8])
def test_a_difference_that_varies_over_few_groups_is_covered(n_groups):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(n_groups), 10)

    def covers():
        a, b = (
            rng.random(len(groups)) < rng.beta(*ab, n_groups)[groups] for ab in [(3, 2), (2, 3)]
        )
        return stats.rate_difference(a, b, groups=groups).holds(0.2)

    assert np.mean([covers() for _ in range(300)]) > 0.92


def test_one_group_with_nearly_all_rows_gives_no_bounds():
    interval = paired(40, 1, 100, groups=[0] * 98 + [1, 2])
    assert interval.estimate == pytest.approx(0.39) and not interval.defined
