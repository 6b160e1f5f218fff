from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from credmech import stats
from credmech.report import Figure, Table, render_report
from credmech.studies.brand.chain.sections import calibration as section
from credmech.studies.brand.chain.sections import prior
from credmech.studies.brand.chain.stages.calibration import by_band, misrated, rank_interval
from credmech.studies.brand.outlet_files.selection import OutletSelection
from tests.studies.brand import planted


def rated(ratings, priors, noise=0.0):
    """Outlet n has `ratings[n]` and `priors[n]`. Articles and layouts add to all alike."""
    rows = pd.DataFrame(
        {"outlet": f"site{n}", "tier": "high" if rating > np.median(ratings) else "low"}
        | {"mbfc": np.nan, "rating": rating, "article": f"a{a}", "skin": skin, "mass": 1.0}
        | {"cred": priors[n] + 3 * a + (skin == "above")}
        for a in range(6)
        for skin in ("above", "below")
        for n, rating in enumerate(ratings)
    )
    return rows.assign(cred=rows["cred"] + np.random.default_rng(0).normal(0, noise, len(rows)))


def results(rows, **settings):
    controls = rows.query("outlet == 'site0'")[["article", "skin", "cred"]]
    tables = {
        "prior": rows,
        "controls": pd.concat(controls.assign(level=level) for level in ("fictional", "none")),
        "reading": planted.reading_rows(lambda outlet, _: outlet),
    }
    return planted.results(tables, {"stimuli": {"medium": "text"}, **settings})


def test_the_interval_of_the_rank_correlation_covers_the_true_one():
    truth, rng = 6 / np.pi * np.arcsin(0.6 / 2), np.random.default_rng(0)
    ranks = scipy.stats.rankdata(
        rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], (600, 30)), axis=1
    )
    rhos = scipy.stats.pearsonr(ranks[..., 0], ranks[..., 1], axis=1).statistic
    intervals = [rank_interval(stats.Significance(rho, 0, 0, 0, False), 30) for rho in rhos]
    assert 0.93 < np.mean([interval.holds(truth) for interval in intervals]) < 0.98


def test_planted_outlets_head_the_lists_and_are_confirmed():
    ratings = np.linspace(1, 0, 60)
    priors = 4 * ratings + 2 * (np.arange(60) == 45) - 1.5 * (np.arange(60) == 20)
    first = misrated(rated(ratings, priors, noise=0.05)).groupby("side").first()
    assert first["outlet"].to_dict() == {"over": "site45", "under": "site20"}
    assert first["excess"]["over"].within(1.7, 2.2) and first["excess"]["under"].within(-1.7, -1.2)


def test_a_weak_fit_does_not_list_the_extremes_of_either_scale():
    priors = np.random.default_rng(0).normal(size=100)
    priors[[0, 99, 98]] = 5, 0, -5  # The best rated is the most trusted; the worst is middling.
    listed = misrated(rated(np.linspace(1, 0, 100), priors))
    assert len(listed) == 20 and not {"site0", "site99"} & set(listed["outlet"])


def test_differences_within_a_level_are_no_misrating():
    levels = np.repeat([3.0, 2.0, 1.0], 8)
    assert misrated(rated(levels, np.linspace(5, 0, 24) ** 2)).empty


def test_what_noise_puts_on_the_list_is_not_borne_out():
    listed = misrated(rated(np.linspace(1, 0, 100), np.zeros(100), noise=1))
    over = listed["excess"][listed["side"] == "over"]
    assert len(over) == 10 and not any(each.above(0) for each in over)


def test_bands_are_fifths_of_the_scale_with_intervals_over_outlets():
    ratings = np.r_[np.linspace(0, 0.19, 10), 0.5, 0.9, 1]
    table = by_band(rated(ratings, 10 * ratings))
    assert table["outlets"].tolist() == [2, 1, 10]
    expected = scipy.stats.ttest_1samp(10 * ratings[:10] + 8, 0).confidence_interval()
    assert (table["cred"][2].low, table["cred"][2].high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("slope", "words"), [(9, "agrees strongly"), (-2, "runs moderately against"), (0, "not shown")]
)
def test_the_verdict_gives_the_correlation(slope, words):
    ratings = np.linspace(1, 0, 40)
    priors = slope * ratings + np.random.default_rng(1).normal(size=40)
    detail = prior.verdict(results(rated(ratings, priors))).detail
    assert words in detail and f"is {scipy.stats.spearmanr(ratings, priors)[0]:+.2f} [" in detail


def test_the_sections_stay_short_with_many_outlets_and_show_the_tables_own_levels():
    ratings = np.repeat([5.0, 3.0, 2.0], [20, 15, 15])
    levels = {"low": 2, "mixed": 3, "high": 5}
    selection = OutletSelection("t.csv", 50, 50, "source", "fact", levels=levels, high_from=5)
    run = results(rated(ratings, ratings, noise=3), outlets=asdict(selection))
    blocks = [*prior.PROSE.blocks("section", run), *section.PROSE.blocks("section", run)]
    tables = {block.name: block for block in blocks if isinstance(block, Table)}
    assert all(table.folded or len(table.rows) <= 10 for table in tables.values())
    assert tables["calibration-bands"].rows["Rated"].tolist() == ["high", "mixed", "low"]
    exported = stats.spread(tables["calibration"].rows)
    is_listed = exported["Excess on the other articles low"].notna()
    assert len(exported) == 50 and is_listed.equals(exported["Listed as"].notna())
    assert is_listed.any()
    figure = next(block.figure for block in blocks if isinstance(block, Figure))
    assert sum(len(trace.x) for trace in figure.data) == 20
    page = render_report("", [block for block in blocks if not isinstance(block, Figure)])
    assert "rated high or better" in page and "above minus below" in page
    assert not any(word in page for word in ("skin", "asthead", "paper&#39;s design"))


@pytest.mark.parametrize("priors", [np.ones(24), np.resize([1.0, 1, -1], 24)])
def test_replies_that_tie_give_a_section_without_nan(priors):
    rows = rated(np.linspace(1, 0, 24), priors).assign(cred=np.tile(priors, 12))
    blocks = section.PROSE.blocks("section", results(rows))
    blocks = [block for block in blocks if not isinstance(block, Figure)]
    assert "nan" not in render_report("", blocks)
