"""The studies' noise floor in low precision. Verdicts are tested against planted floors."""

import json
from dataclasses import replace
from unittest import mock

import pandas as pd
import pytest
import torch

import credmech as cm
from credmech.report import Figure, Verdict
from credmech.stats import Interval
from credmech.store.runs import open_run, read_run
from credmech.studies import authority, brand, rounding
from credmech.studies.brand import cuetrust
from credmech.studies.brand.chain.sections import findings, patching
from credmech.studies.brand.compare.report import brand_verdicts
from credmech.studies.brand.compare.runs import compare_runs
from credmech.studies.brand.cuetrust.findings import outcome, verdicts
from credmech.studies.brand.cuetrust.matrix import Subject
from credmech.studies.rounding import Floor
from credmech.study import Study
from tests import support
from tests.studies.authority import planted as planted_authority
from tests.studies.brand import planted

ADVICE = "Repeat the run in float32."
UNMEASURED = "the noise floor was not measured"
MATERIALS = brand.paper_materials().first(3).in_medium("text")


def plant(folder, value):
    saved = read_run(folder)
    with open_run(folder, saved.command, saved.settings) as run:
        run.write_note("noise-floor", value)


def brand_results(floor):
    """The tier gap is 5.79, and each patched pair's is 2."""
    rows = {
        "prior": planted.prior_rows(planted.TABLE_1),
        "reading": planted.reading_rows(lambda outlet, _: outlet),
        "patching": planted.patching_rows((2.0, 2.1, 1.9)),
    }
    results = planted.results(rows, {})
    results.floor = Floor("bfloat16", floor)
    return results


def test_only_an_effect_that_is_clear_of_zero_and_under_the_floor_changes_a_verdict():
    floor, found = Floor("bfloat16", 0.5), Verdict("It moves.", "Detail.", "found")
    small, large = Interval(-0.3, -0.4, -0.2), Interval(0.6, 0.1, 1.1)
    unclear = Interval(0.1, -0.1, 0.3)
    assert floor.qualify(found, [large, unclear, Interval.undefined("")]) == found
    assert Floor().qualify(found, [small]) == Floor("float16").qualify(found, [small]) == found
    assert floor.qualify(found, iter([small, unclear])) == Verdict(
        "It moves. But rounding could account for this: a difference of 0.30 log-odds is under "
        f"the noise floor of 0.50. {ADVICE}",
        "Detail.",
        "warning",
    )
    assert "part of this" in floor.qualify(found, [small, large]).text


@pytest.mark.parametrize(("floor", "warned"), [(1.9, 0), (2.1, 1), (5.7, 1), (5.9, 2)])
def test_the_brand_findings_are_held_against_the_floor(floor, warned):
    blocks = findings.blocks(brand_results(floor))
    prior, locus, stated = (block for block in blocks if isinstance(block, Verdict))
    assert [locus.tone, prior.tone] == ["warning"] * warned + ["found"] * (2 - warned)
    assert sum(ADVICE in verdict.text for verdict in (prior, locus)) == warned
    assert f"±{floor:.2f} log-odds" in stated.text and "No floor applies to rates" in stated.detail


def test_patching_curves_give_their_floor_as_a_share_of_the_gap():
    blocks = patching.PROSE.blocks("section", brand_results(0.5))
    captions = [block.caption for block in blocks if isinstance(block, Figure)]
    assert len(captions) == 2
    assert all("±0.50 log-odds, or ±0.25 as a share of the gap" in text for text in captions)


@pytest.mark.parametrize(("floor", "is_under"), [(0.7, False), (0.9, True)])
def test_cuetrust_holds_whole_differences_against_the_floor(floor, is_under):
    """The cue adds 2 and the evidence 1.2, so the cue leads by 0.8."""
    rows = pd.DataFrame(
        {"model": "m", "cue": "author", "level": level, "exemplar": level, "content": content}
        | {"article": f"a{n}", "image": f"{level}{content}{n}", "mass": 1.0, "cite_mass": 1.0}
        | {"cred": (2 * high + 1.2 * sourced) * size, "cite": 5 * sourced * size}
        for high, level in enumerate(["low", "high"])
        for sourced, content in enumerate(["red_flag", "well_sourced"])
        for n, size in enumerate([0.99, 1, 1.01])
    )
    matrix = cuetrust.Matrix(rows, subjects={"m": Subject(floor=Floor("bfloat16", floor))})
    verdict = verdicts(matrix, "m")[0]
    assert verdict.tone == ("warning" if is_under else "found")
    assert ("0.80 log-odds is under" in verdict.text) == is_under
    assert ("noise floor" in outcome(matrix, "m", "author")) == is_under
    assert ("float32" in matrix.table["note"][0]) == is_under


@pytest.mark.slow
def test_a_brand_run_saves_its_floor_once_and_an_older_run_gains_one(tmp_path):
    model = support.fresh("llama", dtype="bfloat16")

    def run(only):
        return brand.run_study(
            model, tmp_path, materials=MATERIALS, quick=True, min_mass=0, only=only
        )

    with mock.patch.object(rounding, "record"):
        assert UNMEASURED in brand.STUDY.summarize(run(["prior", "patching"]))
    results = run("pages")
    assert results.ran("prior") and 0 < results.floor.value < 1
    plant(tmp_path, 12.34)
    assert "±12.34 log-odds" in brand.STUDY.summarize(run("pages"))
    assert "±12.34 log-odds" in (tmp_path / "report.html").read_text()
    assert "±12.34 log-odds" in brand_verdicts(compare_runs([tmp_path]))[-1].text


@pytest.mark.slow
def test_each_model_of_a_cuetrust_folder_has_its_own_floor(tmp_path):
    stimuli = cuetrust.cue_set(MATERIALS.first(2), ["author"])
    for family, dtype in [("llama", "bfloat16"), ("gpt2", "float32")]:
        cuetrust.run_cuetrust(support.fresh(family, dtype=dtype), tmp_path, stimuli, min_mass=0)
    low, full = (subject.floor for subject in cuetrust.read_matrix(tmp_path).subjects.values())
    assert low.value > 0 and full == Floor()
    assert (tmp_path / "report.html").read_text().count("where rounding can move") == 1


@pytest.mark.slow
def test_the_authority_verdicts_by_margin_are_held_against_the_floor(tmp_path):
    exact = planted_authority.planted_model((1.0, 0.0), (0.0, 1.0))
    model = cm.wrap(exact.hf.to(torch.float16), exact.tokenizer)
    data = {"questions": planted_authority.QUESTIONS, "lexicon": planted_authority.LEXICON}
    sizes = replace(planted_authority.SETTINGS.sizes, nulls=1, role_questions=1)
    settings = replace(planted_authority.SETTINGS, sizes=sizes)
    assert authority.run_study(model, tmp_path, settings, **data).floor.value > 0
    for floor, under in [(1e-9, []), (1000, ["margin", "paraphrases"])]:
        plant(tmp_path, floor)
        results = authority.STUDY.write_report(tmp_path)
        summary = json.loads((tmp_path / "summary.json").read_text())
        assert (summary["noise_floor"], summary["under_noise_floor"]) == (floor, under)
        assert (ADVICE in (tmp_path / "report.html").read_text()) == bool(under)
        assert "No floor applies to rates" in authority.summarize(results)
        assert ("agrees, but by less than" in authority.summarize(results)) == bool(under)


@pytest.mark.slow
def test_under_a_users_hook_no_floor_is_saved(tmp_path):
    model = support.fresh("llama", dtype="bfloat16")
    model.hf.model.layers[0].register_forward_hook(lambda *_: None)
    results = brand.run_study(
        model, tmp_path, materials=MATERIALS, quick=True, min_mass=0, only="pages"
    )
    assert results.floor == Floor("bfloat16") and UNMEASURED in brand.STUDY.summarize(results)


@pytest.mark.slow
def test_a_table_of_measure_has_no_chunks_floor_and_may_be_wrapped(tmp_path):
    def wrapped(model, prompts):
        return cm.measure(model, prompts, readout).assign(noise_floor=10.0 / len(prompts))

    def scores(run):
        run.table("plain", cm.measure, run.model, run.design, readout, chunk_size=2)
        run.table("wrapped", wrapped, run.model, run.design, chunk_size=2)

    readout, design = cm.LogitDiff(" cat", " dog"), pd.DataFrame({"prompt": support.TEXTS})
    study = Study("mine", "Mine", lambda *_: design, [scores], [])
    results = study.run(support.fresh("llama", dtype="bfloat16"), tmp_path)
    assert list(results.tables["plain"]) == ["prompt", "score", "mass"]
