import numpy as np
import pandas as pd
import pytest
import scipy.stats

from credmech.studies.brand.chain.sections.patching import PROSE, verdict
from credmech.studies.brand.chain.stages.patching import curve_as_paper, patching_curves
from tests.studies.brand.planted import patching_rows, results


@pytest.mark.parametrize("sign", [1, -1])
def test_a_planted_curve_crosses_one_half_at_its_layer_counted_from_zero(sign):
    curves = patching_curves(patching_rows(sign * np.array([2.0, 2.2, 1.9])))
    assert [curve.crossing for curve in curves] == [2] * 5
    assert curves[0].transfer.estimate == pytest.approx([0, 0.1, 0.7, 1])


@pytest.mark.parametrize("gaps", [(1.0, -0.5, 0.4), (0.0, 0.0, 0.0)])
def test_a_gap_that_may_be_zero_leaves_raw_log_odds_and_no_layer(gaps):
    curve = patching_curves(patching_rows(gaps))[0]
    assert not curve.defined and curve.crossing is None
    assert curve.shift.estimate[2] == pytest.approx(0.7 * np.mean(gaps))


def test_the_two_skins_of_an_article_count_once():
    gaps = [0.5, 1.0, 1.5]
    assert scipy.stats.ttest_1samp(gaps * 2, 0).pvalue < 0.01
    curve = patching_curves(patching_rows(gaps))[0]
    expected = scipy.stats.ttest_1samp(gaps, 0).confidence_interval()
    assert (curve.gap.low, curve.gap.high) == pytest.approx(tuple(expected))
    assert not curve.defined


def test_the_papers_curve_is_its_pair_as_tabloids():
    rows = patching_rows([2.0, 2.2, 1.8])
    rows.loc[(rows["skin"] != "tabloid") | (rows["donor"] != "Daily Mail"), "donor_cred"] = 50.0
    assert curve_as_paper(rows).gap.estimate == pytest.approx(2.0)


def test_among_many_pairs_those_that_cross_by_chance_do_not_widen_the_verdict():
    late, early = (patching_rows([2.0, 2.2, 1.9], s) for s in [(0, 0.1, 0.7, 1), (1, 1, 1, 1)])
    parts = [late, late, late, early[early["donor"] == "BBC"]]
    rows = pd.concat(own.assign(donor=own["donor"] + str(n)) for n, own in enumerate(parts))
    run = results({"patching": rows}, {})
    assert " at layer 2, " in verdict(run).text
    _, _, transfer, *_ = PROSE.blocks("section", run)
    assert "first 8 of 16" in transfer.caption
