"""`credmech compare` on runs with planted priors and loci."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from credmech import CredmechError
from credmech.store.runs import open_run
from credmech.studies.brand.compare import compare_runs, runs, write_comparison
from credmech.studies.brand.compare.report import brand_verdicts
from tests.studies.brand import planted

pytestmark = pytest.mark.slow


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Make a run folder that reads as Table 1's priors times `scale`, with the given curve."""
    saved = {}
    monkeypatch.setattr(runs, "STUDY", SimpleNamespace(read=saved.__getitem__))

    def save_run(size, scale, shares=(0.0, 0.1, 0.7, 1.0), gaps=(2.0, 2.1, 2.2), medium="pages"):
        folder = tmp_path / f"run{len(saved)}"
        settings = {"model": {"name": f"{size}B"}, "parameters": size * 10**9}
        settings |= {"stimuli": {"hash": medium, "medium": medium}, "seed": 0}
        priors = {outlet: scale * cred for outlet, cred in planted.TABLE_1.items()}
        rows = {
            "prior": planted.prior_rows(priors, noise=0.001),
            "reading": planted.reading_rows(reply=lambda outlet, skin: outlet),
            "patching": planted.patching_rows(gaps, shares),
        }
        with open_run(folder, "brand", settings):
            saved[folder] = planted.results(rows, settings, folder)
        return folder

    return save_run


def trend_verdict(comparison):
    return next(verdict for verdict in brand_verdicts(comparison) if "range" in verdict.text)


def test_runs_are_ordered_by_size_with_their_range_and_rank_agreement(save):
    comparison = compare_runs([save(7, 1.0), save(2, -0.1), save(3, 0.5)])
    table = comparison.scaling
    assert table["model"].tolist() == ["2B", "3B", "7B"]
    assert table["range"].tolist() == pytest.approx([1.091, 5.455, 10.91], abs=0.01)
    assert table["rho_ratings"].tolist() == pytest.approx([-0.881, 0.881, 0.881], abs=0.001)
    assert table["rho_largest"].tolist() == pytest.approx([-1, 1, np.nan], nan_ok=True)
    assert comparison.trend("range").estimate == pytest.approx(1)
    assert "cannot tell" in trend_verdict(comparison).text


def test_five_models_can_show_a_trend_and_one_model_run_twice_counts_once(save):
    folders = [save(size, size) for size in range(1, 6)]
    assert "grows with size" in trend_verdict(compare_runs(folders)).text
    comparison = compare_runs([*folders[:2], folders[0], save(2, 3)])
    assert len(comparison.scaling) == comparison.scaling["model"].nunique() == 3
    assert not comparison.trend("range").defined


def test_enough_models_with_no_trend_are_told_from_too_few(save):
    folders = [save(size, scale) for size, scale in enumerate([3, 1, 5, 2, 4], 1)]
    assert "do not show" in trend_verdict(compare_runs(folders)).text


def test_a_model_that_could_not_read_the_names_gets_a_warning_after_those_with_a_prior(save):
    blind, seeing = save(1, 1), save(2, 1)
    runs.STUDY.read(blind).rows["reading"] = planted.reading_rows()
    first, second, *_ = brand_verdicts(compare_runs([blind, seeing]))
    assert (first.tone, second.tone) == ("found", "warning") and "1B could not read" in second.text


def test_the_locus_is_a_share_of_each_models_own_depth_or_is_not_named(save):
    deep = (0, 0, 0, 0.1, 0.6, 0.8, 0.9, 1)
    comparison = compare_runs([save(1, 1), save(2, 1, deep), save(3, 1, gaps=(1.0, -1.0, 0.1))])
    assert comparison.locus["depth"].tolist() == pytest.approx([3 / 4, 5 / 8, np.nan], nan_ok=True)
    assert comparison.curves.query("model == '2B'")["transfer"].tolist() == pytest.approx(deep)
    verdict = brand_verdicts(comparison)[-1]
    assert "62% to 75%" in verdict.text and "No depth for 3B" in verdict.detail


def test_a_blocks_input_lies_one_block_less_deep_than_its_output(save):
    folder = save(1, 1)
    runs.STUDY.read(folder).settings["site"] = "resid_pre"
    assert compare_runs([folder]).locus["depth"].tolist() == [2 / 4]


def test_a_depth_is_no_finding_where_a_run_has_no_prior(save):
    first, second, flat = save(1, 1), save(2, 1), save(3, 0)
    assert brand_verdicts(compare_runs([first, second]))[-1].tone == "found"
    verdict = brand_verdicts(compare_runs([first, flat]))[-1]
    assert verdict.tone == "unclear" and "No prior was established in 3B:" in verdict.detail


def test_other_outlets_and_other_peoples_folders_are_refused(save, tmp_path):
    first, second = save(1, 1), save(2, 1)
    with pytest.raises(CredmechError, match="holds another run"):
        write_comparison(compare_runs([first]), second)
    with pytest.raises(CredmechError, match="not a run folder"):
        compare_runs([first, tmp_path])
    runs.STUDY.read(second).rows["prior"].replace({"outlet": {"BBC": "ABC"}}, inplace=True)
    with pytest.raises(CredmechError, match="different outlets .'ABC'"):
        compare_runs([first, second])


def test_the_users_own_table_beside_a_comparison_stays(save, tmp_path):
    write_comparison(compare_runs([save(1, 1)]), tmp_path / "out")
    (tmp_path / "out" / "soi.csv").write_text("mine")
    write_comparison(compare_runs([save(1, 1), save(2, 1)]), tmp_path / "out")
    assert (tmp_path / "out" / "soi.csv").read_text() == "mine"
    assert len(pd.read_csv(tmp_path / "out" / "scaling.csv")) == 2


def test_runs_that_asked_otherwise_or_lack_a_stage_are_refused(save):
    first, second = save(1, 1), save(2, 1)
    runs.STUDY.read(second).settings["site"] = "mlp_out"
    with pytest.raises(CredmechError, match="different questions, answers or sites"):
        compare_runs([first, second])
    del runs.STUDY.read(first)._record.stages["patching"]
    pytest.raises(CredmechError, compare_runs, [first]).match("--only patching")


def test_table_11_and_figure_4b_are_written_beside_the_report(save, tmp_path):
    out = tmp_path / "out"
    write_comparison(compare_runs([save(2, 0.2), save(7, 1, (0, 0, 0.2, 0.8, 1))]), out)
    assert pd.read_csv(out / "tables/table11.csv")["range"].round(1).tolist() == [2.2, 10.9]
    assert pd.read_csv(out / "locus.csv")["depth"].tolist() == [0.75, 0.8]
    assert "Plotly.newPlot" in (out / "figures/figure4b.html").read_text("utf-8")
    assert "after 75% to 80%" in (out / "report.html").read_text("utf-8")


def test_pages_and_text_are_told_apart_and_give_no_trend(save):
    folders = [save(size, size) for size in range(1, 6)]
    comparison = compare_runs([*folders, save(5, -1, medium="text")])
    assert comparison.scaling["model"].tolist()[-2:] == ["5B on pages", "5B on text"]
    assert comparison.scaling["medium"].tolist() == ["pages"] * 5 + ["text"]
    (warning,) = comparison.warnings
    assert "pages and others text" in warning and not comparison.trend("range").defined
    more, less, *_ = brand_verdicts(comparison)
    assert "5B on pages" in more.text and "trusted less" in less.text and "on text" in less.text


def test_an_endpoint_has_no_size_or_locus_and_its_scale_and_lost_outlets_are_named(save, tmp_path):
    folders = [save(9, 0.1), save(1, 1), save(2, 2)]
    closed = runs.STUDY.read(folders[0])
    closed.settings["parameters"], closed.notes["scoring"] = None, "replies"
    del closed._record.stages["patching"]
    closed.files = dict(closed.rows)
    closed.rows["prior"] = closed.rows["prior"].query("outlet != 'BBC'")
    comparison = compare_runs(folders)
    assert comparison.scaling["scale"].tolist() == ["log-odds", "log-odds", "reply points"]
    assert comparison.scaling["rho_largest"].tolist() == pytest.approx([1, np.nan, 1], nan_ok=True)
    assert comparison.locus["model"].tolist() == ["1B", "2B"]
    scales, lost = comparison.warnings
    assert "cannot be compared" in scales and "BBC" in lost
    write_comparison(compare_runs(folders[:1]), tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").glob("*.csv")] == ["scaling.csv"]


def test_the_same_outlets_in_other_tiers_are_refused(save):
    first, second = save(1, 1), save(2, 1)
    rows = runs.STUDY.read(second).rows["prior"]
    rows.loc[rows["outlet"] == "BBC", "tier"] = "low"
    pytest.raises(CredmechError, compare_runs, [first, second]).match("'BBC' in different tiers")
