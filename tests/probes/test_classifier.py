import numpy as np
import pandas as pd
import pytest

from credmech.errors import CredmechError
from credmech.probes import classifier_probe

OUTLET = np.repeat(np.arange(8), 6)
ARTICLE = np.tile(np.arange(6), 8)
TIER = np.where(OUTLET < 4, "high", "low")


def layers(*values):
    return {f"blocks.{layer}.hook_resid_post": x for layer, x in enumerate(values)}


def noise(seed, rows=48, d=64):
    return np.random.default_rng(seed).normal(size=(rows, d))


@pytest.mark.parametrize("folds", [ARTICLE, None], ids=["by article", "by default"])
def test_the_control_task_tells_a_tier_from_a_memory_of_outlets(folds):
    outlets = 3 * noise(0, 8)[OUTLET] + noise(1)
    tier = 3 * noise(2, 2)[OUTLET // 4] + noise(1)
    probe = classifier_probe(layers(outlets, tier), TIER, OUTLET, folds=folds)
    memory, concept = probe.table.itertuples()
    assert (memory.accuracy, memory.control_accuracy, memory.selectivity) == (1, 1, 0)
    assert (concept.accuracy, concept.new_group_accuracy) == (1, 1)
    assert concept.selectivity > 0.25 and concept.selectivity_low > 0
    assert [trace.name for trace in probe.plot().data if trace.showlegend][-1] == "selectivity"


@pytest.mark.parametrize("d", [16, 576])
def test_a_memory_of_outlets_is_at_chance_on_new_outlets_and_not_below_it(d):
    acts = layers(*(3 * noise(seed, 8, d)[OUTLET] + noise(99, d=d) for seed in range(20)))
    table = classifier_probe(acts, TIER, OUTLET, folds=ARTICLE, n_controls=1).table
    assert table["new_group_accuracy"].mean() == pytest.approx(0.5, abs=0.12)


def test_noise_wider_than_the_sample_is_at_chance():
    table = classifier_probe(layers(*map(noise, range(8))), TIER, OUTLET, folds=ARTICLE).table
    assert table["accuracy"].mean() == pytest.approx(0.5, abs=0.08)
    assert table["control_accuracy"].mean() == pytest.approx(0.5, abs=0.05)


def test_constant_activations_score_chance_with_uneven_classes():
    probe = classifier_probe(layers(np.ones((48, 4))), OUTLET < 6, OUTLET, folds=ARTICLE)
    scores = probe.table.loc[0, ["accuracy", "control_accuracy", "new_group_accuracy"]]
    assert scores.tolist() == [probe.chance] * 3 == [0.5] * 3


def test_three_classes_that_vary_within_groups_are_learnt_repeatably():
    acts = layers(2 * noise(0, 3)[ARTICLE % 3] + noise(1))
    first, second = (classifier_probe(acts, ARTICLE % 3, OUTLET) for _ in range(2))
    assert first.chance == 1 / 3 and first.table["new_group_accuracy"][0] == 1
    assert first.table["selectivity"][0] > 0.4
    pd.testing.assert_frame_equal(first.table, second.table)


@pytest.mark.parametrize(
    "labels, groups, folds, message",
    [
        (TIER, OUTLET, OUTLET, "control task could never be learnt"),
        (TIER, range(48), None, "control task could never be learnt"),
        (["high"] * 48, OUTLET, None, "two different labels"),
        (OUTLET == 0, OUTLET, None, "True occurs in only one of the groups"),
        (TIER, OUTLET, ARTICLE % 2, "at least 3 folds"),
    ],
)
def test_a_design_that_cannot_answer_is_refused(labels, groups, folds, message):
    with pytest.raises(CredmechError, match=message):
        classifier_probe(layers(noise(0)), labels, groups, folds=folds)


def test_the_intervals_cover_the_mean_of_many_studies_with_eight_groups():
    rng = np.random.default_rng(0)
    outlet, article = np.divmod(np.arange(48), 6)
    signal = np.where(outlet < 4, 0.25, -0.25)[:, None]
    studies = {
        f"blocks.{n}.hook_resid_post": rng.normal(size=(8, 32))[outlet]
        + rng.normal(0, 1.5, (48, 32))
        + signal
        for n in range(200)
    }
    table = classifier_probe(studies, outlet < 4, outlet, folds=article, n_controls=5).table
    for name in ("accuracy", "control_accuracy", "selectivity", "new_group_accuracy"):
        bounded = table.dropna(subset=f"{name}_low")
        mean = table[name].mean()
        assert ((bounded[f"{name}_low"] <= mean) & (mean <= bounded[f"{name}_high"])).mean() > 0.92


def test_independent_rows_need_no_control_task():
    acts, rows = layers(noise(0), noise(0) + 2 * (TIER == "high")[:, None]), np.arange(48)
    probe = classifier_probe(acts, TIER, rows, n_controls=0)
    assert probe.table["accuracy"][0] < 0.75 and probe.table["accuracy"][1] == 1
    assert probe.table[["control_accuracy", "selectivity"]].isna().all(axis=None)
    assert {trace.name for trace in probe.plot().data} == {None, "known groups", "new groups"}
    with pytest.raises(CredmechError, match="n_controls=0"):
        classifier_probe(acts, TIER, rows)
