"""Patching across layers, under edits and of chosen heads, and the intervals of a grid's cells."""

import numpy as np
import pandas as pd
import pytest
import scipy
import torch

import credmech as cm
from tests import reference
from tests.patching.test_patch import DONORS, RECIPIENTS, YES_NO
from tests.support import close, shared, taking

FIRST = "blocks.0.hook_resid_pre"
LONG = " Yes the No No Yes the" * 4


def writing(value, where):
    def write(h):
        h[where] = value[where]

    return write


def test_a_prompt_patches_its_own_late_layer_into_earlier_ones(recwarn):
    model, plain = shared("gpt2"), reference.tiny("gpt2")
    with taking(model, "prefix"):
        result = cm.patch(
            model, LONG, LONG, YES_NO, "resid_pre", "each", within=slice(-8, None), from_layer=-1
        )
    late = plain.activations(LONG, "resid_pre", 3)
    for layer, step in [(0, 0), (1, 5), (2, 7), (3, 2)]:
        hooks = [("resid_pre", layer, writing(late, step - 8))]
        close(result.patched[0, layer, step], plain.margin(LONG, " Yes", " No", hooks))
    assert result.effect[0].abs().min() > 1e-4
    assert not [each for each in recwarn if "undefined" in str(each.message)]
    assert "from layer 3" in result.plot().layout.title.text.replace("<br>", " ")


def test_causal_tracing_restores_clean_states_under_noise():
    model, plain = shared("gpt2"), reference.tiny("gpt2")
    noise = cm.add_noise(FIRST, 0.5, slice(-6, -4))
    noised = cm.cache(model, LONG, FIRST, "all", edits=noise)[FIRST][0]
    corrupt = ("resid_pre", 0, writing(noised, slice(None)))
    with taking(model, "prefix"):
        result = cm.patch(model, LONG, LONG, YES_NO, at="each", edits=noise)
    close(result.donor[0], plain.margin(LONG, " Yes", " No"))
    close(result.recipient[0], plain.margin(LONG, " Yes", " No", [corrupt]))
    for layer, position in [(0, -7), (0, -6), (1, -5), (2, -2), (3, -1)]:
        restore = writing(plain.activations(LONG, "resid_post", layer), position)
        expected = plain.margin(LONG, " Yes", " No", [corrupt, ("resid_post", layer, restore)])
        close(result.patched[0, layer, position], expected)
    assert result.effect[0, -6:-4].abs().min() > 3e-4


def test_chosen_heads_are_patched_together_and_knocked_out_under_edits():
    model, plain = shared("gpt2"), reference.tiny("gpt2")
    pair, columns = (DONORS[0], RECIPIENTS[0]), slice(16, 48)
    result = cm.patch(model, *pair, YES_NO, "z", heads=[1, 2])
    expected = [plain.patched(*pair, " Yes", " No", "z", [n], -1, -1, columns) for n in range(4)]
    close(result.patched[0], expected)
    by_head, together = (
        cm.patch(model, *pair, YES_NO, "z", method="gradient", heads=h) for h in (None, [1, 2])
    )
    close(together.effect, by_head.effect[:, 1:3].sum(1))

    edit, no_mlp = cm.zero("blocks.0.hook_mlp_out"), ("mlp_out", 0, torch.Tensor.zero_)
    knocked = cm.knock_out(model, pair[0], YES_NO, "z", to="zero", edits=edit)
    close(knocked.recipient[0], plain.margin(pair[0], " Yes", " No", [no_mlp]))
    hooks = [no_mlp, ("z", 2, lambda z: z[-1, 16:32].zero_())]
    close(knocked.patched[0, 2, 1], plain.margin(pair[0], " Yes", " No", hooks))


def test_a_knock_outs_gradient_is_the_slope_towards_zero():
    plain, text = reference.tiny("gpt2"), DONORS[0]
    result = cm.knock_out(shared("gpt2"), text, YES_NO, "mlp_out", to="zero", method="gradient")
    less, more = (
        plain.margin(text, " Yes", " No", [("mlp_out", 1, lambda h, s=s: h[-1].mul_(s))])
        for s in (0.99, 1.01)
    )
    close(result.effect[1], (less - more) / 0.02, 1e-3)
    assert result.estimate


def grid(gap, **notes):
    """Six pairs, with a large effect, a large negative one, and a head that layer 5 lacks."""
    patched = 0.1 * torch.randn(6, 2, 2, 3, generator=torch.Generator().manual_seed(0))
    patched[:, 1, 0, 1] += 1
    patched[:, 0, 1, 2] -= 2
    patched[:, 1, :, 2] = torch.nan
    axes = {"layer": [3, 5], "position": [7, 8], "head": [0, 1, 2]}
    labels = ["7 a", "8 b"]
    return cm.PatchResult("z", 6, axes, gap, torch.zeros(6), patched, patched, labels, **notes)


def test_top_cells_are_labelled_and_have_fiellers_intervals():
    result = grid(gap := torch.tensor([2.0, 2.2, 1.7, 2.4, 1.9, 2.1]))
    top = result.top(2)
    assert top[["layer", "position", "head", "label"]].to_numpy().tolist() == [
        [3, 8, 2, "8 b"],
        [5, 7, 1, "7 a"],
    ]
    assert top["value"][0] == float(result.transfer[0, 1, 2])
    for bound in top.loc[0, ["low", "high"]]:
        rest = (result.patched[:, 0, 1, 2] - bound * gap).numpy()
        assert scipy.stats.ttest_1samp(rest, 0).pvalue == pytest.approx(0.05, abs=1e-3)
    assert len(result.cells) == len(result.top(99)) == 10
    assert len(result.cells.merge(top)) == 2


def test_cells_have_no_interval_where_the_gap_may_be_zero():
    cells = grid(torch.tensor([2.0, -2.2, 1.7, -2.4, 1.9, 0.1])).cells
    assert cells[["low", "high"]].isna().all(axis=None)


def test_an_effects_interval_is_over_groups():
    labels = pd.DataFrame({"topic": list("aaabbc")})
    result = grid(torch.full([6], torch.nan), undefined="none", pair_labels=labels, groups="topic")
    means = [float(part.mean()) for part in result.patched[:, 0, 1, 2].split([3, 2, 1])]
    expected = [np.mean(means), *scipy.stats.ttest_1samp(means, 0).confidence_interval()]
    assert result.top(1).loc[0, ["value", "low", "high"]].tolist() == pytest.approx(expected, 1e-5)
    assert np.nanmax(np.abs(np.array(result.plot().data[0].z, float))) == pytest.approx(
        abs(expected[0]), 1e-5
    )


@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_each_neuron_has_the_effect_that_it_has_alone(method):
    model, pair = shared("gpt2"), ("The capital of Italy is", "The capital of Spain is")
    options = {"site": "post", "layers": [2], "method": method}
    each = cm.patch(model, *pair, cm.LogitDiff("a", "b"), neurons="each", **options)
    best = each.top(1).iloc[0]
    alone = cm.patch(model, *pair, cm.LogitDiff("a", "b"), neurons=int(best["neuron"]), **options)
    assert each.transfer.shape == (1, model.hf.transformer.h[2].mlp.c_fc.nf)
    assert best["value"] == pytest.approx(float(alone.transfer), abs=1e-4)
    assert abs(best["value"]) > 0.01


def test_the_parts_of_a_list_of_positions_must_correspond():
    donor, recipient = (
        cm.Prompt("Yes or No", spans={"a": a, "b": b}, chat=False)
        for a, b in (("Yes", "No"), ("No", "Yes"))
    )
    with pytest.raises(cm.CredmechError, match="another order"):
        cm.patch(shared("gpt2"), donor, recipient, cm.LogProb("a"), at=["a", "b"])


def test_one_heads_values_by_prompt_are_not_taken_for_all_heads():
    model, prompts, site = shared("gpt2"), ["A", "B", "C", "D"], "blocks.1.attn.hook_z"
    z, readout = cm.cache(model, prompts, site)[site], cm.LogProb("a")
    with pytest.raises(cm.CredmechError, match="one a head"):
        cm.score(model, prompts, readout, cm.replace(site, z[:, 2], "last", heads=2))
    expected_scores = cm.score(
        model, prompts, readout, cm.replace(site, z[:, [2]], "last", heads=2)
    )
    close(expected_scores, cm.score(model, prompts, readout))
