from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import credmech as cm
from credmech.probes import fitting
from credmech.studies.brand.chain.design import BrandSettings
from credmech.studies.brand.chain.stages import probes
from credmech.studies.brand.chain.stages.probes import (
    chosen_r2,
    leading_components,
    outlet_folds,
    probe_choice_rows,
    probe_rows,
)
from credmech.study import Study
from tests.studies.brand.planted import FLAT, TABLE_1, prior_rows


def states(*signals):
    """One layer for each signal, which lies along a random direction amid a little noise."""
    rng = np.random.default_rng(0)
    return {
        f"blocks.{layer}.hook_resid_post": torch.tensor(
            np.outer(signal, rng.normal(size=12)) + rng.normal(0, 0.05, (len(signal), 12))
        )
        for layer, signal in enumerate(signals)
    }


def test_a_layer_that_holds_only_the_skin_scores_in_the_papers_design_and_not_in_ours():
    rows = prior_rows(TABLE_1, skin=10.0, noise=0.1)
    layers = states((rows["skin"] == "tabloid") * 1.0, rows["outlet"].map(TABLE_1))
    scores = probe_rows(layers, rows).set_index(["design", "measure", "layer"])["value"]
    assert scores["paper", "r2", 0] > 0.8 and scores["paper", "new_group_accuracy", 0] == 1
    assert scores["ours", "r2", 0] < 0.1 and scores["ours", "new_group_accuracy", 0] < 0.75
    assert scores["ours", "r2", 1] > 0.95

    choices = probe_choice_rows(layers, rows)
    assert len(choices) == 48 and set(choices["layer"]) == {1}
    assert chosen_r2(choices).estimate > 0.95


def test_an_outlets_own_pages_have_no_say_in_the_choice_of_its_layer():
    rows = prior_rows(TABLE_1, noise=0.1)
    truth = rows["outlet"].map(TABLE_1)
    rough = truth + np.random.default_rng(1).normal(0, 0.7, 48)
    layers = states(rough, truth.where(rows["outlet"] != "BBC", -30))
    chosen = probe_choice_rows(layers, rows).groupby("outlet")["layer"].first()
    assert chosen["BBC"] == 1 and set(chosen.drop("BBC")) == {0}


def test_a_constant_score_has_no_regression_probe():
    rows = prior_rows(FLAT)
    layers = states(pd.Series(0.0, rows.index))
    assert "r2" not in set(probe_rows(layers, rows)["measure"])
    assert not chosen_r2(probe_choice_rows(layers, rows)).defined


def many(n):
    truth = np.random.default_rng(0).normal(size=n)
    return pd.DataFrame(
        {"outlet": f"site{i}", "tier": "high" if cred > 0 else "low", "cred": cred}
        | {"article": article, "skin": skin}
        for article in "abc"
        for skin in ("above", "below")
        for i, cred in enumerate(truth)
    )


def test_the_number_of_fits_does_not_grow_with_the_outlets():
    fits = []
    for rows in (many(20), many(60)):
        layers = states(rows["cred"])
        with mock.patch.object(fitting, "ridge_path", wraps=fitting.ridge_path) as fit:
            assert set(probe_rows(layers, rows)["design"]) == {"ours"}
            choices = probe_choice_rows(layers, rows, fold=3)
        fits.append(fit.call_count)
        assert set(choices["outlet"]) == set(rows["outlet"][outlet_folds(rows) == 3])
    assert fits[0] == fits[1]


def test_the_leading_components_keep_a_signal_and_make_none_of_noise():
    rows, rng = many(48), np.random.default_rng(1)
    of_outlet = rng.normal(size=(48, 400))[pd.factorize(rows["outlet"])[0]]
    noise = of_outlet + rng.normal(0, 0.3, of_outlet.shape)
    signal = noise + np.outer(rows["cred"], rng.normal(0, 0.5, 400))
    wide = {"signal": torch.tensor(signal), "noise": torch.tensor(noise)}
    narrow = leading_components(wide)
    assert narrow["signal"].shape == (288, 256)
    r2 = cm.ridge_probe(narrow, rows["cred"], rows["outlet"], max_folds=3).table["r2"]
    whole = cm.ridge_probe(wide, rows["cred"], rows["outlet"], max_folds=3).table["r2"]
    assert r2[0] > 0.8 and r2[1] < 0.1 and r2.tolist() == pytest.approx(whole.tolist(), abs=0.01)


def test_the_stage_narrows_wide_states_and_reads_every_outlet_once(tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "COMPONENTS", 4)
    rows = many(12)
    planted = cm.Activations(states(0 * rows["cred"], rows["cred"]), labels=rows)

    def stage(run):
        probes.probes(run, planted)

    study = Study("probes", "", lambda *_: None, [stage], [], BrandSettings, lambda *_: {})
    found = study.run(SimpleNamespace(origin=None, n_layers=2), tmp_path)
    choices = found.tables["probe_choice"]
    assert found.notes["probe_folds"] == {"folds": 8, "components": 4}
    assert choices["outlet"].value_counts().tolist() == [6] * 12 and set(choices["layer"]) == {1}
    assert chosen_r2(choices).estimate > 0.95
