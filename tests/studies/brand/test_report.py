import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from credmech.report import Figure, NotRun, Verdict, render_report
from credmech.studies.brand.chain.sections import REPORT, findings
from credmech.studies.brand.chain.sections.patching import verdict as locus_verdict
from credmech.studies.brand.chain.sections.prior import verdict as prior_verdict
from credmech.studies.brand.chain.stages.probes import probe_choice_rows, probe_rows
from tests.studies.brand import planted
from tests.studies.brand.planted import FLAT, NO_TIERS, TABLE_1

REVERSED = {name: -value for name, value in TABLE_1.items()}


def results(priors, reads=True, gaps=(2.0, 2.2, 1.9), noise=0.1, folder=None):
    rows = {
        "prior": planted.prior_rows(priors, noise=noise),
        "reading": planted.reading_rows(lambda outlet, _: outlet if reads else "<b>News</b>"),
        "patching": planted.patching_rows(gaps),
    }
    return planted.results(rows, {}, folder)


@pytest.mark.parametrize(
    ("priors", "reads", "finding", "words"),
    [
        (TABLE_1, True, "prior", "same page more"),
        (REVERSED, True, "prior", "against the ratings"),
        (NO_TIERS, True, "readable, no prior detected", "This model is not shown to trust high"),
        (FLAT, False, "unreadable", "cannot say"),
        (TABLE_1, False, "unreadable", "cannot say"),
    ],
)
def test_each_verdict_follows_from_planted_rows(priors, reads, finding, words):
    run = results(priors, reads)
    assert run.finding == finding
    text = prior_verdict(run).text
    assert words in text


def test_the_name_is_cleared_only_if_nothing_in_the_run_shows_an_effect():
    cleared = "No sign that the outlet's name changes"
    flat = results(FLAT, gaps=(0.1, -0.2, 0.1))
    assert flat.finding == "readable, no prior detected"
    assert cleared in prior_verdict(flat).text
    assert cleared not in prior_verdict(results(FLAT, gaps=(2.0, 2.2, 1.9))).text

    pages = planted.pages()
    noise = np.random.default_rng(3).normal(size=len(pages))
    rows = {
        "prior": pages.assign(cred=noise - 0.05 * pages["mbfc"], mass=0.9),
        "reading": planted.reading_rows(lambda outlet, _: outlet),
    }
    ordered = planted.results(rows, {})
    assert ordered.prior.gap.holds(0) and ordered.prior.spearman.p < 0.05
    assert cleared not in prior_verdict(ordered).text


@pytest.mark.parametrize(("priors", "named"), [(planted.NO_TIERS, True), (planted.FLAT, False)])
def test_a_liking_for_single_outlets_is_said_first_if_there_is_one(priors, named):
    rows = {
        "prior": planted.prior_rows(priors, noise=0.05),
        "reading": planted.reading_rows(lambda o, s: o),
    }
    first = next(b for b in findings.blocks(planted.results(rows, {})) if isinstance(b, Verdict))
    assert ("The New York Times is trusted most, and Reuters least" in first.text) == named


def test_the_verdict_says_when_only_the_forced_choice_passes():
    run = results(NO_TIERS)
    assert "reading is weak" not in prior_verdict(run).detail
    rows = run.rows | {"reading": planted.reading_rows(boost=lambda *_: 1.0)}
    assert "reading is weak" in prior_verdict(planted.results(rows, {})).detail


def test_a_gap_that_only_the_papers_design_finds_is_pointed_out():
    def warned(found):
        return "would find a gap" in list(findings.blocks(found))[-1].text

    skin_only = results(FLAT)
    skin_only.rows["prior"] = planted.prior_rows(FLAT, skin=1.0, noise=0.05)
    assert warned(skin_only) and not warned(results(TABLE_1))


def test_a_layer_is_named_only_where_there_is_a_gap_and_is_a_priors_only_where_there_is_one():
    assert "at layer 2, of layers 0 to 3" in locus_verdict(results(TABLE_1)).text
    assert "not a credibility prior" not in locus_verdict(results(TABLE_1)).detail
    assert "not a credibility prior" in locus_verdict(results(NO_TIERS)).detail
    assert "No layer is named" in locus_verdict(results(TABLE_1, gaps=(1, -1, 0.5))).text


def test_the_report_survives_a_model_that_gives_every_page_one_score(tmp_path):
    run = results(FLAT, reads=False, gaps=(0.0, 0.0, 0.0), noise=0, folder=tmp_path)
    rows = run.rows["prior"]
    rows["mass"] = 1e-4
    blank = rows.query("outlet == 'BBC'").drop(columns=["outlet", "tier", "mbfc"])
    states = {"blocks.0.hook_resid_post": torch.ones(len(rows), 4)}
    run.rows.update(
        controls=pd.concat([blank.assign(level=level) for level in ("fictional", "none")]),
        probes=probe_rows(states, rows),
        probe_choice=probe_choice_rows(states, rows),
    )
    for image in rows["image"]:
        Image.new("RGB", (4, 3)).save(tmp_path / image)

    run = planted.results(run.rows, {}, tmp_path)
    blocks = [block for section in REPORT for block in section(run)]
    unreadable, no_layer, low_mass = (block.text for block in blocks if isinstance(block, Verdict))
    assert "does not read" in unreadable and "No layer" in no_layer and "neither" in low_mass
    captions = " ".join(block.caption for block in blocks if isinstance(block, Figure))
    assert "Raw log-odds" in captions and "Transfer by layer" not in captions
    assert any(isinstance(block, NotRun) for block in blocks)
    page = render_report("", [block for block in blocks if not isinstance(block, Figure)])
    assert "&lt;b&gt;News" in page and "+nan" not in page and " nan" not in page
