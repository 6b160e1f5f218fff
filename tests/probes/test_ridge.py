import weakref
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from credmech.errors import CredmechError
from credmech.probes import ridge_probe
from credmech.probes.fitting import PENALTIES

GROUPS = np.repeat(np.arange(8), 6)
SITE = "blocks.0.hook_resid_post"


def planted(seed=0, d=64):
    """Layer 2 knows each row's group and nothing else; layer 10 also holds the target."""
    rng = np.random.default_rng(seed)
    target = np.linspace(-2, 2, 8)[GROUPS] + rng.normal(0, 0.1, 48)
    identity = rng.normal(size=(8, d))[GROUPS] + rng.normal(0, 0.3, (48, d))
    signal = identity + 2 * np.outer(target, rng.normal(size=d))
    return {"blocks.10.hook_resid_post": signal, "blocks.2.hook_resid_post": identity}, target


@pytest.mark.parametrize("d", [5, 40], ids=["more rows than features", "more features than rows"])
def test_predictions_equal_nested_cross_validation_in_scikit_learn(d):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(3), [6, 8, 7])
    x = rng.normal(50, np.logspace(-1, 2, d), (21, d))
    y = x[:, 0] + rng.normal(0, 0.05, 21)
    models = [make_pipeline(StandardScaler(), Ridge(d * penalty)) for penalty in PENALTIES]
    expected = np.empty(21)
    for train, test in LeaveOneGroupOut().split(x, y, groups):
        inner = {"groups": groups[train], "cv": LeaveOneGroupOut()}
        guesses = [cross_val_predict(model, x[train], y[train], **inner) for model in models]
        best = models[np.argmax([r2_score(y[train], guess) for guess in guesses])]
        expected[test] = best.fit(x[train], y[train]).predict(x[test])
    probe = ridge_probe({SITE: x}, y, groups)
    np.testing.assert_allclose(probe.predictions["prediction"], expected, atol=1e-8)
    assert probe.table["r2"][0] == pytest.approx(r2_score(y, expected))


def test_a_planted_signal_is_found_and_knowing_the_group_is_not_enough():
    probe = ridge_probe(*planted(), GROUPS)
    identity, signal = probe.table.itertuples()
    assert (identity.layer, signal.layer) == (2, 10)
    assert identity.r2 < 0.1 and identity.low < 0
    assert 0.7 < signal.low < signal.r2 < signal.high < 1
    assert probe.plot().data[-1].y == (identity.r2, signal.r2)


def test_nothing_of_a_held_out_group_reaches_its_own_fit():
    acts, target = planted()
    x = acts["blocks.10.hook_resid_post"]
    before = ridge_probe({SITE: x}, target, GROUPS).predictions["prediction"]
    x[1:6] *= 100
    after = ridge_probe({SITE: x}, target + 50 * (GROUPS == 0), GROUPS).predictions["prediction"]
    assert after[0] == pytest.approx(before[0], abs=1e-10)
    assert after[6] != pytest.approx(before[6], abs=1e-3)


def test_rounding_noise_on_constant_activations_is_not_a_signal():
    _, target = planted()
    assert (
        ridge_probe({SITE: 3 + 1e-7 * np.outer(target, np.ones(9))}, target, GROUPS).table.r2[0] < 0
    )


def test_many_groups_are_dealt_into_folds_whole():
    groups = np.arange(48) // 2
    rows = ridge_probe(*planted(), groups, max_folds=4).predictions.query("layer == 2")
    assert rows["fold"].nunique() == 4 and rows.groupby(groups)["fold"].nunique().max() == 1


def test_sites_are_loaded_one_at_a_time_in_any_dtype_and_with_heads():
    acts, target = planted()
    loaded = []

    class Store(Mapping):
        def __len__(self):
            return 2

        def __iter__(self):
            return (f"blocks.{layer}.attn.hook_z" for layer in range(2))

        def __getitem__(self, name):
            assert all(earlier() is None for earlier in loaded)
            tensor = torch.tensor(acts["blocks.10.hook_resid_post"]).bfloat16().view(48, 4, 16)
            loaded.append(weakref.ref(tensor))
            return tensor

    assert ridge_probe(Store(), target, GROUPS).table["r2"].min() > 0.8
    assert len(loaded) == 2


@pytest.mark.parametrize(
    "acts, target, groups, message",
    [
        ({SITE: np.eye(48)}, np.ones(48), GROUPS, "same in every row"),
        ({SITE: np.eye(48)}, GROUPS, GROUPS % 2, "at least 3 groups"),
        ({SITE: np.eye(47)}, GROUPS, GROUPS, "there are 48 rows"),
        ({SITE: np.full((48, 2), np.nan)}, GROUPS, GROUPS, f"{SITE} has NaN"),
        ({SITE: [np.eye(2)] * 48}, GROUPS, GROUPS, "pool="),
        ({"words": [["a"]] * 48}, GROUPS, GROUPS, "must be numbers"),
        (np.eye(48), GROUPS, GROUPS, "must map site names"),
    ],
)
def test_bad_input_is_named(acts, target, groups, message):
    with pytest.raises(CredmechError, match=message):
        ridge_probe(acts, target, groups)
