"""Probes of plain named tensors, and of sites in and before both stacks of blocks."""

import numpy as np
import pandas as pd
import torch

import credmech as cm

GROUPS = np.arange(24) // 4
TARGET = np.linspace(-1, 1, 6)[GROUPS]
NOISE = np.random.default_rng(0).normal(size=(24, 4))
SIGNAL = TARGET[:, None] + 0.05 * NOISE


def test_any_names_keep_their_order_and_score_as_a_site_does(tmp_path):
    site = cm.ridge_probe({"blocks.0.hook_resid_post": SIGNAL}, TARGET, GROUPS).table["r2"][0]
    acts = {
        "pixels": NOISE,
        7: torch.tensor(SIGNAL, requires_grad=True),
        ("clip", 2): list(torch.tensor(SIGNAL)),
    }
    probe = cm.ridge_probe(acts, TARGET, GROUPS)
    assert probe.table["site"].tolist() == ["pixels", "7", "('clip', 2)"]
    assert probe.table["layer"].isna().all() and probe.predictions["layer"].isna().all()
    assert probe.table["r2"][0] < 0.5 < site == probe.table["r2"][1] == probe.table["r2"][2]
    figure = probe.plot()
    assert list(figure.layout.yaxis.ticktext) == probe.table["site"].tolist()
    assert list(figure.data[0].x) == probe.table["r2"].tolist() and figure.layout.xaxis.range[1] > 1
    probe.save(tmp_path / "probe")
    assert cm.load_result(tmp_path / "probe") == probe
    classes = cm.classifier_probe(acts, TARGET > 0, GROUPS, n_controls=2)
    assert list(classes.plot().data[0].x) == classes.table["accuracy"].tolist()


def test_sites_come_as_a_pass_reaches_them_and_the_two_stacks_are_not_confused():
    names = [
        "vision.blocks.2.hook_resid_post",
        "vision.blocks.10.hook_resid_post",
        "vision.hook_projected",
        "hook_embed",
        "blocks.2.attn.hook_q",
        "blocks.2.hook_resid_post",
    ]
    probe = cm.ridge_probe(dict.fromkeys(names[::-1], SIGNAL.reshape(24, 2, 2)), TARGET, GROUPS)
    assert probe.table["site"].tolist() == names
    assert probe.table["layer"].tolist() == [2, 10, pd.NA, pd.NA, 2, 2]
    figure = probe.plot()
    assert figure.layout.xaxis.ticktext == ("vision 2", "vision 10", "projected", "embed", "2")
    curves = {trace.name: trace.x for trace in figure.data if trace.name}
    assert curves == {"resid_post": (0, 1, 4), "projected": (2,), "embed": (3,), "attn.q": (4,)}
