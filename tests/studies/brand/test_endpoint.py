"""The behavioural stages at a mock endpoint with a planted prior."""

import math

import pandas as pd
import pytest
from PIL import Image, ImageChops

from credmech.studies.brand import CREDIBLE, read_results
from credmech.studies.brand.reading import WHICH_SOURCE
from tests.mock_endpoint import FILTERED, completion, images_of, listing, serving, text_of
from tests.studies.brand.plain import brand
from tests.studies.brand.planted import TABLE_1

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
    stages = [*STAGES, "--only", "override", "--only", "sae", "--only", "cue_blocking"]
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


@pytest.mark.parametrize("blocked", [["The Sun"], ["The Sun", "Daily Mail", "Daily Mirror"]])
def test_an_outlet_with_a_blocked_page_is_left_out_and_never_scored_as_0(blocked, tmp_path):
    def answer(body):
        is_blocked = outlet_of(body) in blocked and "telescope" in text_of(body)
        return FILTERED if is_blocked else planted(body)

    with serving(answer) as server:
        results, report = run(server, tmp_path, *STAGES)
    if len(blocked) > 1:
        assert "no log-odds for 6 of 60 pages" in results.why_not("prior")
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
