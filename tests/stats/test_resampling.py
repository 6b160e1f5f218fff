import numpy as np
import pytest
import scipy.stats
import torch

from credmech import stats

A, NOISE = np.random.default_rng(0).normal(size=(2, 200))


def width(interval):
    return interval.high - interval.low


def test_the_bootstrap_of_a_mean_agrees_with_theory_and_is_seeded():
    interval = stats.bootstrap(A)
    assert interval.estimate == pytest.approx(A.mean())
    assert width(interval) == pytest.approx(2 * 1.96 * scipy.stats.sem(A), rel=0.05)
    assert interval == stats.bootstrap(torch.tensor(A)) != stats.bootstrap(A, seed=1)


def test_pairs_are_drawn_together():
    interval = stats.bootstrap(10 * A + 1 + NOISE, 10 * A)
    assert width(interval) == pytest.approx(2 * 1.96 * scipy.stats.sem(NOISE), rel=0.05)


def test_groups_are_drawn_whole():
    groups = np.repeat(np.arange(200), 5)
    assert width(stats.bootstrap(A[groups], groups=groups)) == pytest.approx(
        width(stats.bootstrap(A))
    )


def test_any_statistic_equals_scipy_s_paired_bootstrap():
    def slope(x, y):
        return (x @ y) / (x @ x)

    expected = scipy.stats.bootstrap(
        (A, A + NOISE), slope, paired=True, n_resamples=500, method="percentile", rng=0
    ).confidence_interval
    interval = stats.bootstrap(A, A + NOISE, statistic=slope, draws=500)
    assert (interval.low, interval.high) == pytest.approx(expected)


def test_a_band_equals_the_general_path_point_by_point_with_uneven_groups():
    groups = np.random.default_rng(1).integers(40, size=200)
    band = stats.bootstrap_band(np.column_stack([A, NOISE]), groups=groups, draws=500)
    plain = stats.bootstrap(NOISE, statistic=np.mean, groups=groups, draws=500)
    assert band.table.loc[1].tolist() == pytest.approx([NOISE.mean(), plain.low, plain.high])


def test_degenerate_data_give_no_interval():
    assert "do not vary" in stats.bootstrap([0.1] * 9).reason
    assert "two groups" in stats.bootstrap([1, 2], groups=[0, 0]).reason
    rare = stats.bootstrap([1, 2, 3], statistic=lambda x: scipy.stats.zscore(x)[0], draws=200)
    assert not rare.defined and "of draws" in rare.reason
