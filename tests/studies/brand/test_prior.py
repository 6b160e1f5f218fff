import numpy as np
import pytest
import scipy.stats

from credmech.studies.brand import published
from credmech.studies.brand.chain.stages import prior
from tests.studies.brand.planted import FLAT, NAMES, TABLE_1, pages, prior_rows


def test_the_papers_tables_give_its_gap_range_and_correlations():
    assert published.PRIORS == TABLE_1
    found = prior.estimate_prior(prior_rows(TABLE_1))
    assert found.gap.estimate == pytest.approx(5.79)
    assert found.range == pytest.approx(10.91)
    assert found.spearman.estimate == pytest.approx(0.881, abs=5e-4)
    assert found.pearson.estimate == pytest.approx(0.890, abs=5e-4)
    assert found.spearman.p == pytest.approx(0.0072, abs=5e-5)


def test_the_gap_rests_on_eight_outlets_however_many_pages_there_are():
    values = list(TABLE_1.values())
    welch = scipy.stats.ttest_ind(values[:4], values[4:], equal_var=False).confidence_interval()
    estimate = prior.estimate_prior(prior_rows(TABLE_1, rows=pages(6)))
    assert (estimate.gap.low, estimate.gap.high) == pytest.approx(tuple(welch))
    assert estimate.gap_test.p == estimate.gap_test.smallest_p == pytest.approx(2 / 70)


def test_a_liking_for_the_skin_is_a_gap_in_the_papers_design_and_none_in_ours():
    rows = prior_rows(FLAT, skin=1.0, noise=0.05)
    assert prior.estimate_prior_as_paper(rows).gap.within(0.9, 1.1)
    gap = prior.estimate_prior(rows).gap
    assert gap.holds(0) and gap.within(-0.2, 0.2)
    assert prior.skin_effect(rows).within(0.85, 1.15)


def test_the_held_out_range_averages_zero_on_noise_and_finds_a_true_range():
    rng, rows = np.random.default_rng(0), pages()
    noise = [prior.held_out_range(rows.assign(cred=rng.normal(size=48))) for _ in range(60)]
    assert abs(np.mean([interval.estimate for interval in noise])) < 0.3
    assert prior.held_out_range(prior_rows(TABLE_1, noise=0.1)).within(10.4, 11.4)


def test_a_names_effect_is_taken_against_the_same_page_under_the_fictional_name():
    rows = prior_rows(TABLE_1, skin=3.0)
    fictional = prior_rows(dict.fromkeys(NAMES, 1.0), skin=3.0).query("outlet == 'BBC'")
    effects = prior.name_effects(rows, fictional.assign(level="fictional")[::-1])
    assert effects["The Sun"].estimate == pytest.approx(-1.66)
