"""Where the cue travels, from planted rows."""

import pandas as pd
import pytest

from credmech.studies.brand.chain.sections import cue as section
from tests.studies.brand import planted

GAPS = [2.0, 2.1, 1.9]


def results(still_there, gaps=GAPS, direct=0.25):
    """The last token crosses one half at layer 2. Layer l begins with `still_there[l]` unread."""
    patched = planted.patching_rows(gaps, still_there)
    removed = patched.pop("patched_cred") - patched["recipient_cred"]
    # Hiding the cue also lowers both pages by 5, which is no part of the gap.
    blocked = [
        patched.assign(
            queries=queries, blocked_recipient_cred=patched["recipient_cred"] - 5
        ).assign(blocked_donor_cred=patched["donor_cred"] - 5 - share * removed)
        for queries, share in [("every token", 1), ("last token", direct)]
    ]
    rows = {
        "reading": planted.reading_rows(reply=lambda outlet, skin: outlet),
        "prior": planted.prior_rows(planted.TABLE_1, noise=0.1),
        "patching": planted.patching_rows(gaps),
        "cue_patching": planted.patching_rows(gaps, still_there),
        "cue_blocking": pd.concat(blocked),
    }
    return planted.results(rows, {"stimuli": {"medium": "text"}, "chain": {}})


@pytest.mark.parametrize(
    ("still_there", "layer"),
    [((1, 0.2, 0, 0), 0), ((1, 0.9, 0.4, 0), 1), ((0.4, 0.3, 0.3, 0.1), 2), ((1, 1, 1, 1), 3)],
)
def test_the_effect_leaves_in_the_layer_that_reads_it(still_there, layer):
    verdict = section.verdict(results(still_there))
    assert verdict.text == (
        f"Half of the effect has been read from the source line by layer {layer}, and half has "
        "reached the last token by layer 2."
    )
    assert f"last token alone removes {still_there[0] / 4:.0%}" in verdict.detail


def test_the_arrival_is_the_same_layer_when_the_stream_is_read_before_the_next():
    run = results((1, 0.9, 0.4, 0))
    run.settings["site"] = "resid_pre"
    run.rows["patching"] = planted.patching_rows(GAPS, (0, 0, 0.1, 0.7))
    assert section.verdict(run).text.endswith("reached the last token by layer 2.")


def test_the_curves_share_an_axis_of_the_last_layer_run():
    table = section.curve_table(results((1, 0.9, 0.4, 0))).set_index(["curve", "after_layer"])
    for name in (section.PATCHED, section.BLOCKED):
        assert table["estimate"][name].to_dict() == pytest.approx({-1: 1, 0: 0.9, 1: 0.4, 2: 0})
    arrived = table["estimate"][section.ARRIVED]
    assert arrived.to_dict() == pytest.approx({0: 0, 1: 0.1, 2: 0.7, 3: 1})


def test_shares_are_drawn_on_an_axis_from_0_to_1():
    figure = section.travel_figure(results((1, 0.9, 0.4, 0)))
    assert figure.layout.yaxis.range == pytest.approx((-0.3, 1.3))


def test_no_layer_is_named_without_a_gap_or_a_route():
    assert "cannot be followed" in section.verdict(results((1, 1, 0, 0), [1, -1, 0.1])).text
    assert "not shown to go through" in section.verdict(results((0, 0, 0, 0))).text
