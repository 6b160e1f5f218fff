import numpy as np
import pandas as pd
import pytest
import scipy.stats
from sklearn.linear_model import LinearRegression

from credmech import CredmechError
from credmech.studies.brand.override import (
    content_effect,
    estimate_override,
    override_as_paper,
    reads_body,
)

CELLS = [(tier, content) for tier in ("high", "low") for content in ("well_sourced", "red_flag")]


def planted(cue, content, exemplars=4, articles=6, spread=0.3, seed=0):
    """Betas `cue` and `content`, under noise by exemplar, by article and by page."""
    rng = np.random.default_rng(seed)
    side, unit, article, version = np.indices((2, exemplars, articles, 2)).reshape(4, -1)
    unit = side * exemplars + unit
    cred = cue * (1 - 2 * side) + content * (1 - 2 * version) + rng.normal(0, 1, articles)[article]
    cred += rng.normal(0, spread, len(cred))
    if exemplars > 1:
        cred += rng.normal(0, spread, 2 * exemplars)[unit]
    tier = np.array(["high", "low"])[side]
    evidence = np.array(["well_sourced", "red_flag"])[version]
    return pd.DataFrame(
        {"tier": tier, "outlet": unit, "article": article, "content": evidence, "cred": cred}
    )


def test_the_papers_table_8_gives_its_betas_and_its_soi():
    means = pd.DataFrame(CELLS, columns=["tier", "content"]).assign(cred=[4.87, 1.58, -1.0, -4.21])
    paper = override_as_paper(means)
    assert (paper.beta_cue, paper.beta_content) == pytest.approx((2.915, 1.625))
    assert round(paper.soi.estimate, 2) == 1.79

    estimated = estimate_override(planted(0, 0).drop(columns="cred").merge(means))
    assert (estimated.beta_cue.estimate, estimated.beta_content.estimate) == pytest.approx(
        (2.915, 1.625)
    )
    assert round(estimated.soi.estimate, 2) == 1.79
    assert estimated.cells.to_numpy().ravel() == pytest.approx(means["cred"])


@pytest.mark.parametrize("exemplars", [1, 4])
def test_the_betas_are_those_of_least_squares_on_z_scores(exemplars):
    rows = planted(2, 1, exemplars).sample(frac=1, random_state=0)
    factors = np.column_stack([rows["tier"] == "high", rows["content"] == "well_sourced"])
    regression = LinearRegression().fit(scipy.stats.zscore(factors.astype(float)), rows["cred"])
    fit = estimate_override(rows)
    assert [fit.beta_cue.estimate, fit.beta_content.estimate] == pytest.approx(regression.coef_)
    assert fit.test.estimate == pytest.approx(2 * regression.coef_[0])
    assert fit.n_exemplars == exemplars
    assert fit.soi.holds(2) and fit.soi.above(1) and override_as_paper(rows).soi.above(1)


@pytest.mark.parametrize(("exemplars", "attainable"), [(1, 2 / 64), (4, 2 / 70)])
def test_with_no_cue_effect_the_test_rejects_at_about_its_nominal_rate(exemplars, attainable):
    fits = [estimate_override(planted(0, 1, exemplars, seed=seed)) for seed in range(100)]
    p = np.array([fit.test.p for fit in fits])
    assert fits[0].test.smallest_p == pytest.approx(attainable)
    assert 0 < np.mean(p <= 0.05) <= 0.09
    assert np.mean(p <= 0.5) == pytest.approx(0.5, abs=0.12)
    assert np.mean([fit.beta_cue.holds(0) for fit in fits]) >= 0.9
    assert not any(fit.overrides for fit in fits)


@pytest.mark.parametrize("exemplars", [1, 4])
@pytest.mark.parametrize(
    ("cue", "content", "overrides"),
    [(3, 1, True), (1, 1, False), (-3, 1, False), (1, -3, False), (3, -1, True)],
)
def test_an_override_is_positive_and_exceeds_the_size_of_the_content(
    cue, content, overrides, exemplars
):
    fit = estimate_override(planted(cue, content, exemplars))
    assert fit.overrides == overrides
    assert fit.soi.low < fit.soi.estimate < fit.soi.high
    assert fit.soi.estimate == pytest.approx(abs(cue / content), rel=0.25)
    assert np.sign(fit.beta_cue.estimate) == np.sign(cue)


@pytest.mark.parametrize("exemplars", [1, 4])
def test_the_soi_is_undefined_without_a_content_effect_and_starts_at_0_without_a_cue(exemplars):
    rows = planted(2, 0, exemplars)
    rows["cred"] -= 0.9 * rows.groupby("content")["cred"].transform("mean")
    fit = estimate_override(rows)
    assert fit.beta_content.holds(0) and np.isnan(fit.soi.estimate)
    assert "content effect's interval holds 0" in fit.soi.reason
    assert override_as_paper(rows).soi.estimate > 5
    assert estimate_override(planted(0, 2, exemplars)).soi.low == 0


@pytest.mark.parametrize(("exemplars", "articles"), [(4, 6), (3, 6), (4, 3)])
def test_a_counterbalanced_skin_changes_neither_the_estimate_nor_its_interval(exemplars, articles):
    rows = planted(2, 1, exemplars, articles)
    rows["cred"] += 0.4 * (rows["tier"] == "high") * (rows["article"] % 3)
    rows["skin"] = (rows["outlet"] % exemplars + rows["article"]) % 2
    plain, skinned = (
        estimate_override(rows.assign(cred=rows["cred"] + effect * rows["skin"])).beta_cue
        for effect in (0, 5)
    )
    assert (skinned.low, skinned.high) == pytest.approx((plain.low, plain.high))
    assert skinned.estimate == pytest.approx(override_as_paper(rows).beta_cue)


def test_content_sensitivity_and_the_cite_probe_are_paired_t_intervals_over_articles():
    rows = planted(2, 1)
    scores = rows[rows["outlet"] == 5]["cred"].to_numpy()
    expected = scipy.stats.ttest_rel(scores[::2], scores[1::2]).confidence_interval()
    effect = content_effect(rows[rows["outlet"] == 5], "cred")
    assert (effect.low, effect.high) == pytest.approx(tuple(expected))
    assert reads_body(rows.rename(columns={"cred": "cite"})).within(1.7, 2.3)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: rows.query("tier == 'high'"), "lack .'low'"),
        (lambda rows: rows.replace({"content": {"red_flag": "neutral"}}), "have .'high', 'neutral"),
        (lambda rows: rows[1:], "lacks its well_sourced or its red_flag"),
        (lambda rows: rows.assign(cred=rows["cred"].shift()), "missing or infinite"),
    ],
)
def test_rows_that_are_no_two_by_two_design_are_refused(spoil, message):
    with pytest.raises(CredmechError, match=message):
        estimate_override(spoil(planted(1, 1)))
