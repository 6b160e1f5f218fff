"""Fits against a plain training loop, a planted variable, and what their results do afterwards."""

import pandas as pd
import pytest
import torch

import credmech as cm
from tests.reference import adding, picture, tiny
from tests.support import close, fresh, prompt, ragged, shared

SITE, LAST = "blocks.1.hook_resid_post", "blocks.3.hook_resid_post"
A_OR_B = cm.LogitDiff("A", "B")
TEXTS = [f"Item {n} is {'very ' * (n % 3)}large, so say" for n in range(8)]
OTHERS = [f"{n} cities lie west of" for n in range(6)]


def test_a_vector_follows_a_plain_loop_of_adam():
    model, plain = shared("gpt2"), tiny("gpt2")
    learned = cm.learn_edit(model, TEXTS[:3], A_OR_B, SITE, keep=OTHERS[:2], epochs=4)
    states = torch.stack([plain.activations(t, "resid_post", 1)[-1] for t in TEXTS[:3]])
    unit = states.norm(dim=1).median() / model.d_model**0.5
    step, (a, b) = torch.zeros(model.d_model, requires_grad=True), plain.ids("A") + plain.ids("B")
    optimiser = torch.optim.Adam([step], 0.02)

    def log_probs(texts, vector):
        with plain._hook("resid_post", 1, adding(vector, -1)):
            return torch.stack(
                [plain.hf(**plain.inputs(t)).logits[0, -1] for t in texts]
            ).log_softmax(-1)

    unedited = log_probs(OTHERS[:2], 0).detach()
    for _ in range(4):
        log_p, log_q = log_probs(TEXTS[:3], unit * step), log_probs(OTHERS[:2], unit * step)
        kl = (unedited.exp() * (unedited - log_q)).sum(-1).mean()
        loss = -torch.nn.functional.logsigmoid(log_p[:, a] - log_p[:, b]).mean()
        (step.grad,) = torch.autograd.grad(loss + kl, step)
        optimiser.step()
    close(learned.direction.vector / unit, step.detach(), 1e-3)
    assert learned.table.iloc[-1][["loss", "kl"]].tolist() == pytest.approx(
        [loss.item(), kl.item()], abs=1e-4
    )


@pytest.mark.parametrize("rank", [0, 2])
def test_an_edit_raises_the_readout_and_keep_holds_other_prompts(rank, tmp_path):
    model, readout = shared("llama"), cm.LogProb("Paris is")
    free, held = (
        cm.learn_edit(model, TEXTS, readout, SITE, "all", rank=rank, keep=keep, keep_weight=50)
        for keep in (None, OTHERS)
    )
    assert (cm.score(model, TEXTS, readout, free.edit) > cm.score(model, TEXTS, readout)).all()
    drifts = [cm.score(model, OTHERS, cm.KL("all"), fit.edit).mean() for fit in (free, held)]
    assert drifts[1] < drifts[0] / 3
    cm.save_edits(held.edit, tmp_path / "edit.safetensors")
    assert cm.load_edits(tmp_path / "edit.safetensors") == [held.edit]


@pytest.mark.parametrize(
    ("name", "site", "at", "dtype"),
    [
        ("smolvlm", "vision.blocks.0.hook_resid_post", "image", "float32"),
        ("smolvlm", "vision.hook_projected", "image", "float32"),
        ("llama", "blocks.1.attn.hook_z", "cue", "float32"),
        ("llama", SITE, "last", "bfloat16"),
    ],
)
def test_the_edit_that_is_returned_is_the_one_that_was_trained(name, site, at, dtype):
    model = fresh(name, dtype=dtype)
    prompts, readout = ragged(model)[:2], cm.LogProb("Paris")
    shorter, longer = (
        cm.learn_edit(model, prompts, readout, site, at, rank=1, keep=prompts, epochs=n)
        for n in (2, 3)
    )
    score = float(cm.score(model, prompts, readout, shorter.edit).mean())
    tolerance = 1e-4 if dtype == "float32" else 0.05
    assert -score == pytest.approx(longer.table["loss"].iloc[-1], abs=tolerance)
    assert longer.table["loss"].is_monotonic_decreasing


def planted():
    """A model whose last token says A or B by one direction of the last block's output."""
    model = fresh("llama")
    a, b = (model.tokenizer.convert_tokens_to_ids(letter) for letter in "AB")
    texts = {sign: [f"Item {n} has the sign {sign}" for n in range(20)] for sign in "1?"}
    acts = [cm.cache(model, side, LAST) for side in texts.values()]
    direction = cm.diff_of_means(*acts)[LAST].unit
    middle = (acts[0][LAST].mean(0) + acts[1][LAST].mean(0)) / 2
    direction -= middle * (direction @ middle) / (middle @ middle)
    head = model.hf.lm_head.weight = torch.nn.Parameter(model.hf.lm_head.weight.clone())
    head.data[a] = head.data[b] + direction / model.hf.model.norm.weight.data
    donors, recipients = texts["1"] + texts["?"], texts["?"] + texts["1"]
    return model, donors, recipients, cm.LogitDiff([*"A" * 20, *"B" * 20], [*"B" * 20, *"A" * 20])


def test_a_planted_variable_is_found_and_the_controls_are_not():
    model, donors, recipients, readout = planted()
    fit = cm.learn_subspace(model, donors, recipients, readout, LAST, rank=1, held_out=0.25)
    held = fit.table.query("split == 'held out'").set_index("condition")
    assert held["accuracy"][["learned", "whole site"]].tolist() == [1, 1]
    assert held["accuracy"][["random", "unpatched"]].tolist() == [0, 0]
    assert held.loc["shuffled targets", "score"] < held.loc["learned", "score"]
    assert held.loc["learned", "pairs"] == len(fit.held_out) == 10
    assert held.loc["learned", "low"] == pytest.approx(0.7225, abs=1e-4)  # Wilson's, 10 of 10.


@pytest.mark.filterwarnings("ignore:transfer is undefined")
@pytest.mark.parametrize(("site", "at"), [(SITE, "last"), ("blocks.1.attn.hook_z", "all")])
def test_its_table_is_what_patching_its_directions_gives(site, at):
    model = shared("llama")
    donors, recipients = ([f"Item {n} has the sign {s}" for n in range(6)] for s in "1?")
    readout = cm.Choice(["Paris is", "Parma", "A"], [0, 1, 2] * 2)
    fit = cm.learn_subspace(model, donors, recipients, readout, site, at, epochs=2, held_out=0.5)
    basis = torch.stack([direction.vector.flatten() for direction in fit.directions])
    close(basis @ basis.T, torch.eye(2))
    row = fit.table.query("split == 'held out' and condition == 'learned'").iloc[0]
    for column, kind in {"score": "log_prob", "accuracy": "accuracy"}.items():
        readout = cm.Choice(readout.options, readout.correct, kind)
        patched = cm.patch(model, donors, recipients, readout, at=at, subspace=fit.directions)
        assert float(patched.patched[fit.held_out].mean()) == pytest.approx(row[column], abs=1e-4)


def test_a_subspace_is_learned_in_the_image_encoder():
    model, site = shared("smolvlm"), "vision.blocks.0.hook_resid_post"
    donors, recipients = (
        [prompt(model, "Is it?", picture(n + k)) for n in range(2)] for k in (0, 5)
    )
    fit = cm.learn_subspace(model, donors, recipients, A_OR_B, site, "image", epochs=3, held_out=0)
    assert fit.losses[-1] < fit.losses[0]
    assert "same target" in fit.note
    assert "shuffled targets" not in set(fit.table["condition"])


def test_groups_and_repeated_pairs_are_held_out_whole():
    model = shared("llama")
    donors, recipients = ([f"Item {n % 4} has the sign {s}" for n in range(12)] for s in "1?")
    fit = cm.learn_subspace(model, donors, recipients, A_OR_B, SITE, epochs=1)
    assert len(fit.held_out) == 3
    assert len({pair % 4 for pair in fit.held_out}) == 1
    frame = pd.DataFrame({"prompt": recipients, "topic": [n // 6 for n in range(12)]})
    fit = cm.learn_subspace(model, donors, frame, A_OR_B, SITE, epochs=1, groups="topic")
    assert fit.held_out in (list(range(6)), list(range(6, 12)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"site": "resid_post"}, "full name"),
        ({"site": "blocks.1.attn.hook_pattern"}, "Nothing can be learned"),
        ({"site": LAST, "at": 0}, "gradient is 0"),
        ({"readout": cm.KL()}, "KL cannot"),
        ({"readout": cm.Choice(["A", "B"], 0, "accuracy")}, "no gradient"),
        ({"rank": 10**4}, "dimensions"),
        ({"at": "generated"}, "one token"),
    ],
)
def test_what_cannot_be_learned_is_refused(options, cause):
    with pytest.raises(cm.CredmechError, match=cause):
        cm.learn_edit(shared("llama"), TEXTS[:2], **{"readout": A_OR_B, "site": SITE} | options)


def test_kept_replies_are_held_at_the_token_that_begins_them():
    model, readout = shared("llama"), cm.LogProb("Paris is")
    replies = list(cm.replies(model, OTHERS, {0: []}, max_new_tokens=3)[0])
    options = {"at": ["last", "generated"], "keep": replies, "learning_rate": 0.1}
    shorter, longer = (
        cm.learn_edit(model, TEXTS, readout, SITE, epochs=n, **options) for n in (1, 2)
    )
    in_use = cm.steer(shorter.direction, shorter.direction.norm, [cm.End("prompt"), "generated"])
    expected = cm.score(model, replies, cm.KL(in_use.at), in_use).mean()
    assert longer.table["kl"].iloc[-1] == pytest.approx(float(expected), rel=1e-2)


def test_pairs_that_need_no_patch_are_named():
    model, donors, recipients, readout = planted()
    with pytest.warns(UserWarning, match="did you swap"):
        fit = cm.learn_subspace(model, recipients, donors, readout, LAST, epochs=1)
    assert "no patch" in fit.note
