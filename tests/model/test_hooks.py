"""Hook functions, as a TransformerLens user expects them."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformer_lens.hook_points import HookPoint

import credmech as cm
from tests import reference
from tests.reference import adding
from tests.support import TEXTS, close, direction, fresh, ragged, shared

SITE = "blocks.1.hook_resid_post"
YES_NO = cm.LogitDiff("Yes", "No")


def hook_count(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.hf.modules())


@pytest.mark.parametrize("kind", ["resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post"])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_hook_edits_every_row(kind, in_place):
    model, plain, vector = shared("gpt2"), reference.tiny("gpt2"), torch.linspace(-3, 3, 64)

    def add(value, hook):
        assert isinstance(hook, HookPoint)
        assert (hook.name, hook.layer()) == (f"blocks.1.hook_{kind}", 1)
        changed = value if in_place else value.clone()
        changed[:, -1] += vector
        return None if in_place else changed

    logits = model.run_with_hooks(TEXTS, fwd_hooks=[(f"blocks.1.hook_{kind}", add)])
    expected = [plain.logits(plain.inputs(t), [(kind, 1, adding(vector, -1))])[-1] for t in TEXTS]
    close(logits[:, -1].detach(), expected)


def test_either_padding_side_and_token_ids_give_the_same_loss():
    model, plain = shared("gpt2"), reference.tiny("gpt2")
    each = [plain.inputs(text)["input_ids"] for text in TEXTS]
    total = sum(plain.hf(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in each)
    for side in ("left", "right"):
        close(model(TEXTS, "loss", side), total / sum(ids.shape[1] - 1 for ids in each))
    close(model(each[0]), model(TEXTS[0]))


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("kind", ["resid_post", "resid_mid"])
def test_gradients_reach_backward_hooks_caches_and_the_users_tensors(frozen, kind):
    model, plain, name = fresh("llama"), reference.tiny("llama"), f"blocks.1.hook_{kind}"
    model.hf.requires_grad_(not frozen)
    ids = plain.inputs(TEXTS[2])["input_ids"]
    zeros = torch.zeros(ids.shape[1], 64, requires_grad=True)
    with plain._hook("attn_out" if kind == "resid_mid" else kind, 1, adding(zeros)):
        (expected,) = torch.autograd.grad(plain.hf(ids, labels=ids).loss, zeros)

    seen = []
    bwd_hooks = [(name, lambda gradient, hook: seen.append(gradient))]
    model.run_with_hooks(TEXTS[2], bwd_hooks=bwd_hooks, return_type="loss").backward()
    close(seen[0][0], expected, 1e-6)
    _, acts = model.run_with_cache(TEXTS[2], name, incl_bwd=True, return_type="loss")
    close(acts[f"{name}_grad"][0], expected, 1e-6)
    loss = model.run_with_hooks(TEXTS[2], [(name, lambda h, hook: h + zeros)], return_type="loss")
    close(torch.autograd.grad(loss, zeros)[0], expected, 1e-6)


def test_a_filter_picks_sites_and_the_default_is_all():
    model = shared("llama")
    _, some = model.run_with_cache(
        "Hi", lambda name: name.endswith("mlp_out"), remove_batch_dim=True
    )
    assert list(some) == [f"blocks.{layer}.hook_mlp_out" for layer in range(4)]
    _, every = model.run_with_cache("Hi")
    assert len(every) == 1 + 4 * 14  # embed, and all in a block but result
    close(every["mlp_out", 2][0], some["mlp_out", 2])


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_in_a_hook_or_edit_leaves_the_model_as_it_was(error):
    model = fresh("smolvlm")
    prompts = ragged(model)
    before, hooks = cm.score(model, prompts, YES_NO), hook_count(model)

    def fail(*args, **kwargs):
        raise error("stop")

    late = {n: [cm.transform(f"blocks.{n}.hook_resid_post", fail)] for n in (2, 3)}
    with pytest.raises(error, match="stop"):
        model.run_with_hooks(prompts, [(SITE, fail)])
    with pytest.raises(error, match="stop"):
        cm.sweep(model, prompts, YES_NO, {"none": [], **late})
    with pytest.raises(cm.CredmechError, match=r"blocks\.9"):
        model.run_with_hooks(prompts, [(SITE, fail), ("blocks.9.hook_resid_post", fail)])
    assert hook_count(model) == hooks
    assert not any("forward" in vars(module) for module in model.hf.modules())
    close(cm.score(model, prompts, YES_NO), before, 0)


def test_a_scope_stays_in_force_for_every_primitive():
    model, plain = shared("qwen2_5_vl"), reference.tiny("qwen2_5_vl")
    prompts, vector = ragged(model), 20 * direction(model, 1).unit
    hooks = [("resid_post", 1, adding(vector, -2))]

    def add(value, hook):
        if value.shape[1] > 1:
            value[:, -2] += vector

    with model.remember():
        cm.score(model, prompts, YES_NO)
        with model.hooks([(SITE, add)]):
            scores = cm.score(model, prompts, YES_NO)
            acts = cm.cache(model, prompts, layers=[0, 2])
            reply = cm.replies(model, prompts[0], {0: []}, max_new_tokens=4)[0][0]
        after = cm.score(model, prompts, YES_NO)
    close(scores, [plain.margin(p, "Yes", "No", hooks) for p in prompts])
    close(
        acts["resid_post", 2],
        [plain.activations(p, "resid_post", 2, (), hooks)[-1] for p in prompts],
    )
    in_prompt = [("resid_post", 1, adding(vector, plain.length(prompts[0]) - 2))]
    assert reply.token_ids == plain.greedy(prompts[0], 4, in_prompt)
    close(after, [plain.margin(p, "Yes", "No") for p in prompts])


def test_a_hook_that_never_fires_is_an_error():
    model = fresh("llama")
    model.hf.config.num_hidden_layers = 3  # The decoder's loop now ends before the last block.
    last = "blocks.3.hook_resid_post"
    with pytest.raises(cm.CredmechError, match="never fired"):
        model.run_with_hooks("Hi", [(last, lambda h, hook: h)])
    with pytest.raises(cm.CredmechError, match="never fired"):
        cm.cache(model, "Hi", last)
    with pytest.raises(cm.CredmechError, match="never fired"):
        cm.score(model, "Hi", YES_NO, cm.steer(direction(model, 3), 1.0))
    with pytest.raises(cm.CredmechError, match="matches no site"):
        model.run_with_hooks("Hi", [(lambda name: False, lambda h, hook: h)])


def test_a_hook_cannot_change_a_shape():
    with pytest.raises(cm.CredmechError, match="and returned"):
        shared("gpt2").run_with_hooks(TEXTS[0], [(SITE, lambda h, hook: h[:, -1:])])


def test_in_a_scope_a_hook_sees_each_prompt_once_and_in_order():
    model, lengths = fresh("smolvlm"), []
    prompts = [*ragged(model)[::-1], cm.Prompt("A")]
    with model.hooks([(SITE, lambda h, hook: lengths.append(h.shape[:2]))]):
        cm.score(model, prompts, YES_NO)
    assert lengths == [(1, len(model.tokens(each))) for each in prompts]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("with_mask", [True, False])
@pytest.mark.parametrize("starts_with_the_pad_token", [True, False])
def test_padded_ids_give_what_each_gives_alone(side, with_mask, starts_with_the_pad_token):
    model, plain = fresh("gpt2"), reference.tiny("gpt2")
    pad = model.tokenizer.pad_token_id = model.tokenizer.eos_token_id
    each = [torch.tensor([pad] * starts_with_the_pad_token + plain.ids(text)) for text in TEXTS]
    ids = pad_sequence(each, batch_first=True, padding_value=pad, padding_side=side)
    mask = pad_sequence([torch.ones_like(row) for row in each], True, 0, side)
    given = {"attention_mask": mask} if with_mask else {}
    logits, loss = model.run_with_hooks(ids, return_type="both", **given)
    close(
        logits[mask.bool()].detach(),
        torch.cat([plain.logits({"input_ids": r[None]}) for r in each]),
    )
    total = sum(plain.hf(row[None], labels=row[None]).loss * (len(row) - 1) for row in each)
    close(loss, total / sum(len(row) - 1 for row in each))


def test_padding_that_cannot_be_told_from_text_needs_a_mask():
    model = fresh("gpt2")
    pad = model.tokenizer.pad_token_id = model.tokenizer.eos_token_id
    with pytest.raises(cm.CredmechError, match="Pass attention_mask"):
        model(torch.tensor([[pad, pad, 40, 41], [pad, pad, pad, 41]]))
