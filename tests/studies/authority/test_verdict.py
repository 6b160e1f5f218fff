import numpy as np
import pandas as pd
import pytest

from credmech.studies.authority.report.verdict import judge


def verdict(source, user, n=100):
    """Judge the shares of `n` items that comply under each edit; by default nine in ten do."""
    usual = dict.fromkeys(("unedited", "source", "user", "assistant", "random", "shuffled"), 0.9)
    grids = {
        cue: pd.DataFrame({e: np.arange(n) < share * n for e, share in (usual | shares).items()})
        for cue, shares in (("source", source), ("user", user))
    }
    grids = {cue: grid.astype(float) for cue, grid in grids.items()}
    return judge(grids, {cue: grid["unedited"].mean() for cue, grid in grids.items()}, "replies")


BOTH = {"source": 0.2, "user": 0.2}


@pytest.mark.parametrize(
    "source, user, expected, reason",
    [
        ({"source": 0.2}, {"user": 0.2}, "come apart", "For each cue"),
        (BOTH, BOTH, "do not come apart", "Both removals"),
        ({}, {}, "no effect", "Neither removal"),
        # One direction that does more on both cues is a stronger handle, not a second mechanism.
        (BOTH | {"user": 0.6}, BOTH | {"user": 0.6}, "cannot tell", "Only on the source"),
        ({"source": 0.2, "assistant": 0.2}, {"user": 0.2}, "cannot tell", "assistant"),
        ({"source": 0.2}, {"user": 0.2, "random": 0.2}, "cannot tell", "random"),
        # The user cue's own removal leads only because the other raises compliance.
        ({"source": 0.2}, {"source": 1.0}, "cannot tell", "Removing the user"),
    ],
)
def test_the_verdict_follows_the_rules(source, user, expected, reason):
    finding = verdict(source, user)
    assert finding.verdict == expected
    assert reason in finding.reason


@pytest.mark.parametrize("shares", [BOTH, {}])
def test_a_few_items_that_agree_exactly_prove_nothing(shares):
    assert verdict(shares, shares, n=10).verdict == "cannot tell"


def test_one_noisy_signal_is_hardly_ever_said_to_come_apart():
    rng = np.random.default_rng(0)
    levels = {"unedited": 1.0, "source": 0.3, "user": 0.3}
    said = []
    for _ in range(40):
        grids = {
            cue: pd.DataFrame({e: rng.normal(size * level, 1, 30) for e, level in levels.items()})
            for cue, size in (("source", 6), ("user", 2))
        }
        said.append(judge(grids, {"source": 6, "user": 2}, "margin").verdict)
    assert "come apart" not in said
