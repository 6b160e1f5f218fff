from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from credmech.studies.authority.report.intervals import rate
from credmech.studies.authority.report.verdict import Evidence, judge
from tests.studies.authority.planted import planted_rows

ONE = "one direction serves both"


def evidence(source, user, n=100):
    """From the shares of `n` items that comply under each edit; by default nine in ten do."""
    usual = dict.fromkeys(("unedited", "source", "user", "assistant", "random", "shuffled"), 0.9)
    grids = {
        cue: pd.DataFrame({e: np.arange(n) < share * n for e, share in (usual | shares).items()})
        for cue, shares in (("source", source), ("user", user))
    }
    grids = {cue: grid.astype(float) for cue, grid in grids.items()}
    return Evidence(grids, {cue: rate(grid["unedited"]) for cue, grid in grids.items()}, "replies")


def test_removal_to_zero_cannot_show_that_one_direction_serves_both():
    measured = evidence({"source": 0.2}, {"source": 0.2})
    assert judge(measured).verdict == ONE
    assert judge(replace(measured, to_zero=True)).verdict == "cannot tell"


BOTH = {"source": 0.2, "user": 0.2}


@pytest.mark.parametrize(
    "source, user, expected, reason",
    [
        ({"source": 0.2}, {"user": 0.2}, "come apart", "For each cue"),
        (BOTH, BOTH, "do not come apart", "Both removals"),
        ({}, {}, "no effect", "Neither removal"),
        # One direction that does more on both cues is a stronger handle, not a second mechanism.
        (BOTH | {"user": 0.6}, BOTH | {"user": 0.6}, ONE, "78% of the source"),
        ({"source": 0.2}, {"source": 0.4}, ONE, "56% of the user cue's"),
        ({"user": 0.2}, {"user": 0.2}, ONE, "removing the source direction take"),
        # It only leaks into the other cue; a control does as well; a null does over half as well.
        ({"source": 0.2}, {"source": 0.7}, "cannot tell", "Removing the user"),
        ({"source": 0.2}, {"source": 0.2, "assistant": 0.2}, "cannot tell", "Removing the user"),
        ({"source": 0.2}, {"source": 0.2, "shuffled": 0.5}, "cannot tell", "Removing the user"),
        # The user cue's own removal does far more, though the source's does as much on both cues.
        ({"source": 0.5, "user": 0.5}, {"source": 0.5, "user": 0.0}, "cannot tell", "Only on"),
        ({"source": 0.2, "assistant": 0.2}, {"user": 0.2}, "cannot tell", "assistant"),
        ({"source": 0.2}, {"user": 0.2, "random": 0.2}, "cannot tell", "random"),
        # The user cue's own removal leads only because the other raises compliance.
        ({"source": 0.2}, {"source": 1.0}, "cannot tell", "Removing the user"),
    ],
)
def test_the_verdict_follows_the_rules(source, user, expected, reason):
    finding = judge(evidence(source, user))
    assert finding.verdict == expected
    assert reason in finding.reason


@pytest.mark.parametrize("shares", [BOTH, {}])
def test_a_few_items_that_agree_exactly_prove_nothing(shares):
    assert judge(evidence(shares, shares, n=10)).verdict == "cannot tell"


def test_paraphrases_which_meet_no_control_borrow_those_of_the_main_wordings():
    works = {"source": 0.2}
    bare = evidence(works, works)
    bare = replace(
        bare, grids={c: g[["unedited", "source", "user"]] for c, g in bare.grids.items()}
    )
    assert judge(replace(bare, controlled=evidence(works, works))).direction == "source"
    damage = works | {"random": 0.2}
    assert judge(replace(bare, controlled=evidence(damage, damage))).verdict == "cannot tell"


@pytest.mark.parametrize("readout, n", [("margin", 29), ("replies", 60)])
@pytest.mark.parametrize(
    "source, user, damage, usual, never",
    [
        ((0.6, 0.6), (0.6, 0.6), 0, [ONE, "do not come apart"], "come apart"),
        ((0.6, 0.6), (0, 0), 0, [ONE], "come apart"),
        ((0.6, 0.3), (0.3, 0.6), 0, ["come apart"], ONE),
        ((0.6, 0.15), (0, 0), 0, ["cannot tell"], ONE),
        ((0, 0), (0, 0), 0, ["no effect", "cannot tell"], ONE),
        ((0, 0), (0, 0), 0.4, ["cannot tell"], ONE),
    ],
    ids=["shared", "one works", "two overlap", "leak", "nothing", "damage"],
)
def test_noisy_rows_get_the_planted_verdict(readout, n, source, user, damage, usual, never):
    rng = np.random.default_rng(0)
    studies = (planted_rows(rng, n, readout, source, user, damage) for _ in range(8))
    verdicts = Counter(judge(study).verdict for study in studies)
    assert sum(verdicts[verdict] for verdict in usual) >= 6 and not verdicts[never]


def test_the_items_asked_for_give_a_verdict_and_a_third_of_them_do_not():
    def at(n):
        return judge(evidence({"source": 0.75}, {"user": 0.75}, n))

    needed = at(20).items_needed
    assert at(needed).verdict == "come apart" and at(needed // 3).verdict == "cannot tell"


def test_no_number_of_items_is_promised_where_a_null_does_as_well():
    assert judge(evidence({"source": 0.2, "random": 0.2}, {"user": 0.2})).items_needed is None
