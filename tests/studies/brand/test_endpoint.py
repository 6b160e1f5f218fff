"""The behavioural stages at a mock endpoint with a planted prior."""

import math

import pandas as pd
import pytest
from PIL import Image, ImageChops

from credmech import stats
from credmech.studies.brand import CREDIBLE, read_results
from credmech.studies.brand.compare import compare_runs
from credmech.studies.brand.measures.endpoints import bound_marks
from credmech.studies.brand.measures.reading import WHICH_SOURCE
from credmech.studies.brand.measures.unanimity import allowing_unanimity
from tests.mock_endpoint import FILTERED, completion, images_of, listing, serving, text_of
from tests.studies.brand.plain import brand
from tests.studies.brand.planted import TABLE_1

pytestmark = pytest.mark.slow

STAGES = ["--first-articles", 3, "--only", "prior"]


def outlet_of(body):
    return next((name for name in TABLE_1 if f"Source: {name}\n" in text_of(body)), "")


def planted(body):
    """Table 1's log-odds, and one more for good sourcing. It copies the name when asked for it."""
    if WHICH_SOURCE in text_of(body):
        return completion(outlet_of(body))
    odds = math.exp(TABLE_1.get(outlet_of(body), 0) + ("signed statement" in text_of(body)))
    listed = {"Yes": 0.9 * odds / (1 + odds), "No": 0.9 / (1 + odds)}
    return listing(body, dict(sorted(listed.items(), key=lambda each: -each[1])))


def run(server, out, *options):
    assert brand("closed", out, "--endpoint", server.url, *options) == 0
    return read_results(out), (out / "report.html").read_text("utf-8")


def test_a_planted_prior_comes_back_as_log_odds_and_nothing_is_asked_twice(tmp_path):
    stages = [*STAGES, "--only", "override"]
    with serving(planted) as server:
        results, report = run(server, tmp_path, *stages)
        asked = len(server.requests)
        run(server, tmp_path, *stages)
        assert len(server.requests) == asked
    assert results.finding == "prior" and results.medium == "text"
    priors = results.prior.outlets.set_index("outlet")["cred"]
    assert priors.to_dict() == pytest.approx(TABLE_1)
    by_content = results.rows["override"].groupby("content")["cred"].mean()
    assert by_content["well_sourced"] - by_content["red_flag"] == pytest.approx(1)
    for stage in ("states", "patching", "sae", "cue_blocking"):
        assert "an endpoint does not allow" in results.why_not(stage)
    assert "reply points" not in report and "are bounds" not in report


def test_replies_are_scored_where_there_are_no_probabilities(tmp_path):
    def answer(body):
        if outlet_of(body) == "Daily Mail" and CREDIBLE in text_of(body):
            return completion("That is hard to say.")
        return planted(body | {"logprobs": False})

    with serving(answer) as server:
        results, report = run(server, tmp_path, *STAGES)
    expected = {name: math.copysign(1, cred) for name, cred in TABLE_1.items()} | {"Daily Mail": 0}
    assert results.prior.outlets.set_index("outlet")["cred"].to_dict() == expected
    assert "The scores are replies" in report and "(reply points)" in report


@pytest.mark.parametrize(
    ("trusting", "other", "finding"), [("Yes", "No", "prior"), ("Who knows?", "Hm.", "cannot tell")]
)
def test_replies_that_never_vary_within_a_tier_are_judged_too(trusting, other, finding, tmp_path):
    def answer(body):
        said = trusting if TABLE_1.get(outlet_of(body), 0) > 2 else other
        return completion(outlet_of(body) if WHICH_SOURCE in text_of(body) else said)

    with serving(answer) as server:
        assert run(server, tmp_path, *STAGES)[0].finding == finding


@pytest.mark.parametrize(("units", "rules_out_0"), [(3, False), (4, True)])
def test_it_takes_four_that_agree_as_in_an_exact_test_of_two_tiers(units, rules_out_0):
    assert (2 / math.comb(2 * units, units) < 0.05) == rules_out_0
    assert allowing_unanimity(stats.t_interval([2.0] * units), units).above(0) == rules_out_0


@pytest.mark.parametrize(("stage", "cause"), [("sae", "inside"), ("screenshots", "no meaning")])
def test_a_stage_that_cannot_run_is_refused_before_any_request(stage, cause, tmp_path, capsys):
    with serving(planted) as server:
        assert brand("closed", tmp_path, "--endpoint", server.url, "--only", stage) == 1
    assert cause in capsys.readouterr().err and not server.requests


def test_bounds_that_hide_a_prior_are_not_taken_for_its_absence(tmp_path):
    def answer(body):
        is_reading = WHICH_SOURCE in text_of(body)
        return planted(body) if is_reading else listing(body, {"Yes": 0.99, "Sure": 0.001})

    with serving(answer) as server:
        results, report = run(server, tmp_path, *STAGES)
    assert results.finding == "cannot tell" and "60 of 60 scores are bounds" in report
    assert "48 of 48 scores of closed are bounds" in compare_runs([tmp_path]).warnings[0]
    beside_local = pd.concat([results.rows["prior"][:2], pd.DataFrame({"cred": [1.0]})])
    assert bound_marks(beside_local) == [True, True]


@pytest.mark.parametrize(
    ("blocked", "logprobs"),
    [(["The Sun"], False), (["The Sun", "Daily Mail", "Daily Mirror"], True)],
)
def test_an_outlet_with_a_blocked_page_is_left_out_and_never_scored_as_0(
    blocked, logprobs, tmp_path
):
    def answer(body):
        is_blocked = outlet_of(body) in blocked and "telescope" in text_of(body)
        return FILTERED if is_blocked else planted(body | {"logprobs": logprobs})

    with serving(answer) as server:
        results, report = run(server, tmp_path, *STAGES)
    if len(blocked) > 1:
        assert "no score for 6 of 60 pages: it blocked 6." in results.why_not("prior")
        return
    assert set(results.prior.outlets["outlet"]) == set(TABLE_1) - {"The Sun"}
    assert "prior: The Sun." in report
    assert pd.read_csv(tmp_path / "prior.csv")["cred"].isna().sum() == 2


def test_pages_are_sent_as_they_are_saved(tmp_path):
    with serving(planted) as server:
        results, _ = run(server, tmp_path, "--quick", "--only", "reading", "--medium", "pages")
    (sent,) = images_of(server.requests[0])
    saved = Image.open(tmp_path / pd.read_csv(tmp_path / "stimuli.csv")["image"][0])
    assert not ImageChops.difference(sent.convert("RGB"), saved.convert("RGB")).getbbox()
    assert not results.reading.readable
