import pytest
import torch

import credmech as cm
from tests import reference
from tests.reference import picture
from tests.support import TEXTS, close, fresh, shared

YES_NO = cm.LogitDiff(" Yes", " No")
DONORS = [" Yes the Yes No Yes", " No the the No Yes"]
RECIPIENTS = [" Yes the No No Yes", " No No the Yes Yes"]


def expected(kind, layers, where, pair=0, answers=(" Yes", " No")):
    plain = reference.tiny("gpt2")
    return plain.patched(DONORS[pair], RECIPIENTS[pair], *answers, kind, layers, where, where)


def test_transfer_is_a_ratio_of_means_and_the_table_keeps_each_pair():
    result = cm.patch(shared("gpt2"), DONORS, RECIPIENTS, YES_NO)
    means = result.table.groupby("layer")[["donor", "recipient", "patched"]].mean()
    ratio = (means["patched"] - means["recipient"]) / (means["donor"] - means["recipient"])
    close(result.transfer, torch.tensor(ratio.to_numpy()))
    assert float(result.transfer[-1]) == pytest.approx(1, abs=1e-4)
    row = result.table.query("pair == 1 and layer == 2").iloc[0]
    assert row["patched"] == pytest.approx(float(expected("resid_post", [2], -1, 1)), abs=1e-4)
    assert 0 < row["mass"] < 1


def test_each_position_and_none_of_the_work_before_the_first_difference():
    model = shared("gpt2")
    result = cm.patch(model, DONORS, RECIPIENTS, YES_NO, "resid_pre", "each")
    grid = [
        [[expected("resid_pre", [n], p, pair) for p in range(5)] for n in range(4)]
        for pair in (0, 1)
    ]
    close(result.patched, torch.tensor(grid))
    assert (result.patched[0, :, :2] == result.recipient[0]).all()
    assert list(result.plot().layout.xaxis.labelalias.values()) == [
        "0  Yes",
        "1  the",
        "2  No",
        "3  No",
        "4  Yes",
    ]
    subset = cm.patch(
        model, DONORS, RECIPIENTS, YES_NO, "resid_pre", "each", within=slice(2, 4), layers=[1]
    )
    close(subset.patched, result.patched[:, 1:2, 2:4])
    assert set(subset.table["position"]) == {2, 3}


def test_positions_before_the_difference_are_patched_where_attention_looks_ahead():
    model = fresh("gpt2")
    block = model.anatomy.blocks[0]
    block.forward = lambda h, *args, forward=block.forward, **kw: forward(
        h + h.mean(1, True), *args, **kw
    )
    plain = reference.Plain(model.hf, model.tokenizer, "transformer.h", "gpt2")
    result = cm.patch(model, DONORS[0], RECIPIENTS[0], YES_NO, "resid_post", "each", layers=[0])
    close(
        result.patched[0, 0, 0],
        plain.patched(DONORS[0], RECIPIENTS[0], " Yes", " No", "resid_post", [0], 0, 0),
    )
    assert abs(result.effect[0, 0]) > 1e-3


def test_all_covers_the_scored_answer_too():
    answers = (" Paris", " Parma")
    result = cm.patch(shared("gpt2"), DONORS, RECIPIENTS, cm.LogitDiff(*answers), "attn_out", "all")
    close(result.patched[0], [expected("attn_out", [n], slice(None), 0, answers) for n in range(4)])


def test_heads_by_position_add_an_axis():
    model = shared("gpt2")
    result = cm.patch(model, DONORS, RECIPIENTS, YES_NO, "z", "each")
    close(
        result.patched[:, :, -1], cm.patch(model, DONORS, RECIPIENTS, YES_NO, "z", "last").patched
    )
    assert list(result.table)[:4] == ["pair", "layer", "position", "head"]
    assert len(result.plot().data[0].z) == 4 * 4


def test_a_window_is_centred_and_cut_at_the_ends():
    result = cm.patch(shared("gpt2"), DONORS, RECIPIENTS, YES_NO, "mlp_out", window=3)
    windows = ([0, 1], [0, 1, 2], [1, 2, 3], [2, 3])
    close(result.patched[0], [expected("mlp_out", layers, -1) for layers in windows])


def test_both_directions():
    plain = reference.tiny("gpt2")
    there, back = cm.patch_both(shared("gpt2"), DONORS, RECIPIENTS, YES_NO, "attn_out")
    close(there.patched[0, 1], expected("attn_out", [1], -1))
    close(
        back.patched[0, 1],
        plain.patched(RECIPIENTS[0], DONORS[0], " Yes", " No", "attn_out", [1], -1, -1),
    )


@pytest.mark.parametrize("recipients", [DONORS, DONORS[::-1]])
def test_without_a_gap_transfer_is_undefined_and_says_so(recipients):
    with pytest.warns(UserWarning, match="transfer is undefined"):
        result = cm.patch(shared("gpt2"), DONORS, recipients, YES_NO)
    assert result.transfer.isnan().all()
    assert result.effect.isfinite().all()
    assert "undefined" in repr(result)
    assert "undefined" in result.plot().layout.title.text


@pytest.mark.parametrize("at", ["each", "all", slice(1, None)])
def test_positions_that_do_not_line_up_show_both_tokenizations(at):
    with pytest.raises(cm.CredmechError, match="do not line up") as error:
        cm.patch(shared("gpt2"), " No Yes the", " No the", YES_NO, at=at)
    assert "' Yes', ' the']" in str(error.value)
    assert str(error.value).endswith("' the']")


def test_images_of_one_token_count_but_other_shapes_do_not_line_up():
    wide, tall = (cm.Prompt("Is it?", picture(0, size)) for size in ((112, 56), (56, 112)))
    with pytest.raises(cm.CredmechError, match="grids of different shapes"):
        cm.patch(shared("qwen2_5_vl"), wide, tall, YES_NO, at="image")


@pytest.mark.parametrize("to", ["zero", "mean"])
@pytest.mark.parametrize("at", ["last", "each"])
def test_knocking_out(to, at):
    plain = reference.tiny("gpt2")
    options = {"reference": DONORS} if to == "mean" else {}
    result = cm.knock_out(shared("gpt2"), RECIPIENTS, YES_NO, "mlp_out", at, to=to, **options)
    position = -1 if at == "last" else 2
    mean = sum(plain.activations(text, "mlp_out", 1)[position] for text in DONORS) / 2
    hooks = [("mlp_out", 1, lambda h: h[position].copy_(mean * (to == "mean")))]
    changes = [
        plain.margin(t, " Yes", " No", hooks) - plain.margin(t, " Yes", " No") for t in RECIPIENTS
    ]
    close(result.effect[1] if at == "last" else result.effect[1, 2], sum(changes) / 2)
    assert result.transfer.isnan().all()
    assert result.plot().layout.title.text.startswith("Ablating")
    assert result.quantity == "change in score"


def test_the_gradient_screen_equals_autograd_and_is_marked_as_an_estimate():
    model, plain = shared("gpt2"), reference.tiny("gpt2")
    result = cm.patch(model, DONORS[0], RECIPIENTS[0], YES_NO, "z", "each", method="gradient")
    zeros = torch.zeros(5, 64, requires_grad=True)
    with plain._hook("z", 1, reference.adding(zeros)):
        logits = plain.hf(**plain.inputs(RECIPIENTS[0])).logits[0, -1]
    (gradient,) = torch.autograd.grad(logits[plain.ids(" Yes")] - logits[plain.ids(" No")], zeros)
    change = plain.activations(DONORS[0], "z", 1) - plain.activations(RECIPIENTS[0], "z", 1)
    close(result.effect[1], (change * gradient).view(5, 4, 16).sum(-1))
    assert result.estimate
    assert result.table["estimate"].all()
    assert "Estimated" in result.plot().to_json()
    assert all(p.requires_grad and p.grad is None for p in model.hf.parameters())


def test_the_logit_lens_uses_the_models_own_norm_head_and_cap():
    model, plain = shared("gemma4"), reference.tiny("gemma4")
    lens = cm.logit_lens(model, TEXTS, cm.LogitDiff(" Paris", " No"))
    close(lens.values[-1], [plain.margin(text, " Paris", " No") for text in TEXTS])
    cap = model.anatomy.config.final_logit_softcapping
    state = plain.hf.get_decoder().norm(plain.activations(TEXTS[0], "resid_post", 2)[-1])
    logits = cap * torch.tanh(plain.hf.lm_head(state).detach() / cap)
    close(cm.logit_lens(model, TEXTS, lambda x: x[:, 7], layers=[2]).values[0, 0], logits[7])
    assert len(lens.table) == 6 * 3


def test_models_of_different_depth_share_one_axis():
    results = {
        name: cm.patch(shared(name), DONORS, RECIPIENTS, YES_NO) for name in ("gpt2", "gemma4")
    }
    lines = [trace for trace in cm.plot_by_depth(results).data if trace.mode == "lines+markers"]
    assert [(line.name, line.x[0], line.x[-1]) for line in lines] == [
        ("gpt2", 1 / 4, 1),
        ("gemma4", 1 / 6, 1),
    ]


def test_a_full_name_agrees_with_layers_and_a_grid_fits_the_tokens():
    model, site = shared("qwen2_5_vl"), "blocks.2.hook_resid_pre"
    pair = [cm.Prompt("Is it?", picture(seed, (128, 128))) for seed in (0, 1)]
    assert cm.patch_image(model, *pair, YES_NO, site, grid=(1, 1)).axes["layer"] == [2]
    with pytest.raises(cm.CredmechError, match="names its layer"):
        cm.patch_image(model, *pair, YES_NO, site, layers=0)
    with pytest.raises(cm.CredmechError, match="coarsen"):
        cm.patch_image(model, *pair, YES_NO, grid=(10**6, 10**6))


def test_regions_of_the_image_are_patched_and_drawn_on_the_page():
    model, plain = shared("qwen2_5_vl"), reference.tiny("qwen2_5_vl")
    donor, recipient = (cm.Prompt("Is it?", picture(seed, (256, 192))) for seed in (0, 1))
    result = cm.patch_image(model, donor, recipient, cm.LogitDiff("Yes", "No"), grid=(1, 2))
    rows, columns = plain.inputs(donor)["image_grid_thw"][0, 1:] // 2
    right = (
        torch.tensor(plain.image_positions(donor)).view(rows, columns)[:, columns // 2 :].flatten()
    )
    close(
        result.patched[0, 0, 1],
        plain.patched(donor, recipient, "Yes", "No", "resid_pre", [0], right, right),
    )
    figure = result.overlay()
    assert figure.layout.images[0].source.startswith("data:image/png")
    assert figure.data[0].z[0][1] == pytest.approx(float(result.transfer[0, 1]))
