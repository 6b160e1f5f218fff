"""Gradients from remembered starts equal those of plain transformers with torch hooks."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import credmech as cm
from credmech.engine.run.kv_cache import KVCache
from tests import support
from tests.conversations.test_turns import call, result, say, search, with_template
from tests.reference import extended, tiny
from tests.support import NOTE, close, fresh, ragged, shared, taking
from tests.tiny import FAMILIES

CITIES = cm.LogitDiff("Paris is large", "Parma")


def vector(model, *shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(*shape, model.d_model, generator=generator) / 4).requires_grad_()


def plain_log_prob(plain, prompt, answer, kind, layer, positions, step):
    def add(h):
        h[positions] = h[positions] + step

    ids, handle = plain.answer(prompt, answer), plain._hook(kind, layer, add)
    try:
        inputs = extended(plain.inputs(prompt), ids[:-1])
        logits = plain.hf(**inputs, use_cache=False).logits[0, -len(ids) :]
    finally:
        handle.remove()
    return logits.log_softmax(-1)[range(len(ids)), ids].sum()


def plain_scores(name, prompts, kind, layer, at, steps):
    plain, scores = tiny(name), []
    for prompt, step in zip(prompts, steps, strict=True):
        positions = [plain.length(prompt) - 1] if at == "last" else plain.span(prompt, NOTE)
        a, b = (
            plain_log_prob(plain, prompt, answer, kind, layer, positions, step)
            for answer in (CITIES.positive, CITIES.negative)
        )
        scores.append(a - b)
    return torch.stack(scores)


def require_equal_gradients(actual, expected, tensor):
    close(actual.detach(), expected.detach())
    weights = torch.arange(1.0, len(actual) + 1)
    (ours,), (theirs,) = (torch.autograd.grad(s @ weights, tensor) for s in (actual, expected))
    assert theirs.norm() > 0
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("kind", "at"), [("resid_post", "last"), ("mlp_out", "cue")])
def test_gradients_equal_plain_hooks_in_batches_that_change(name, kind, at):
    model = shared(name)
    prompts = [*ragged(model), support.prompt(model, f"No image. {NOTE} Well?")]
    step = vector(model)
    edit = cm.transform(cm.Site(kind, 1).name, lambda h: h + step, at)
    with model.remember():
        for chosen in ([0, 1], [3, 1, 2, 0]):
            batch = [prompts[index] for index in chosen]
            scores = cm.score(model, batch, CITIES, edit, differentiable=True)
            expected = plain_scores(name, batch, kind, 1, at, [step] * len(batch))
            require_equal_gradients(scores, expected, step)
    assert all(weight.grad is None for weight in model.hf.parameters())


@pytest.mark.parametrize("reuse", [True, False])
def test_values_may_differ_by_prompt(reuse):
    model = shared("llama")
    prompts, steps = ragged(model), vector(model, 3)
    edit = cm.transform("blocks.1.hook_resid_post", torch.add, "cue", values=steps)
    with model.remember():
        scores = cm.score(model, prompts, CITIES, edit, differentiable=True, reuse=reuse)
    expected = plain_scores("llama", prompts, "resid_post", 1, "cue", steps)
    require_equal_gradients(scores, expected, steps)


def test_values_may_differ_by_position():
    model, plain = shared("llama"), tiny("llama")
    prompts = ragged(model)
    steps = [vector(model, len(plain.span(p, NOTE)), seed=n) for n, p in enumerate(prompts)]
    edit = cm.transform("blocks.1.hook_resid_post", torch.add, "cue", values=steps)
    scores = cm.score(model, prompts, CITIES, edit, differentiable=True)
    expected = plain_scores("llama", prompts, "resid_post", 1, "cue", steps)
    require_equal_gradients(scores, expected, steps[1])
    with pytest.raises(cm.CredmechError, match="values for 3 prompts, not 2"):
        cm.score(model, prompts[:2], CITIES, edit)


def test_a_function_that_mixes_values_is_refused_while_they_are_still_equal():
    model = shared("llama")
    values = torch.zeros(3, model.d_model, requires_grad=True)
    edit = cm.transform(
        "blocks.1.hook_resid_post", lambda h, v: h + v / (v.norm() + 0.1), values=values
    )
    with pytest.raises(cm.CredmechError, match="<lambda> mixes rows"):
        cm.score(model, ragged(model), CITIES, edit, differentiable=True)


def test_a_function_that_mixes_rows_only_in_its_gradient_is_refused():
    model, site = shared("llama"), "blocks.1.hook_resid_post"
    leaf, calls = torch.zeros(model.d_model, requires_grad=True), []
    step = 2 * leaf
    step.grad_fn.register_hook(lambda *_: calls.append("backward"))
    mixing = cm.transform(site, lambda h: h + step * h.mean(0), "cue")
    with pytest.raises(cm.CredmechError, match="mixes rows"):
        cm.score(model, ragged(model), CITIES, mixing, differentiable=True)
    with pytest.raises(cm.CredmechError, match="mixes rows"):
        cm.logits(model, ragged(model), mixing)
    for function in (lambda h: h + step * h, lambda h: h + step.bfloat16() * h.bfloat16()):
        assert cm.logits(model, ragged(model), cm.transform(site, function, "cue")).requires_grad
    assert not calls and leaf.grad is None


@pytest.mark.falls_back
def test_a_broken_start_is_caught(monkeypatch):
    model, joined = fresh("llama"), KVCache.of

    def shifted(*args):
        cache = joined(*args)
        return replace(cache, offset=cache.offset + 1)

    monkeypatch.setattr(KVCache, "of", shifted)
    prompts, step = ragged(model), vector(model)
    edit = cm.transform("blocks.1.hook_resid_post", lambda h: h + step, "last")
    with model.remember():
        scores = cm.score(model, prompts, CITIES, edit, differentiable=True)
    expected = plain_scores("llama", prompts, "resid_post", 1, "last", [step] * 3)
    require_equal_gradients(scores, expected, step)


@pytest.mark.parametrize("name", ["olmo3", "llama"])
@pytest.mark.parametrize("at", [cm.Turn("tool", -1), "thinking"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
def test_starts_serve_long_chats_with_tools_and_thoughts(name, at, dtype, tolerance):
    model, gradients = with_template("qwen3", name, dtype=dtype), []
    thinks = call(0, query="capital") | {"reasoning_content": "I should look it up."}
    prompts = [
        cm.Prompt([say("user", text), thinks, result(0)], tools=[search]) for text in support.TEXTS
    ]
    step = vector(model)
    edit = cm.transform("blocks.1.hook_resid_post", lambda h: h + step, at)
    with model.remember(), taking(model, "prefix", "layers"):
        for reuse in (True, True, False):
            scores = cm.score(model, prompts, CITIES, edit, differentiable=True, reuse=reuse)
            gradients += torch.autograd.grad(scores.sum(), step)
    assert (gradients[1] - gradients[2]).norm() < tolerance * gradients[2].norm()


def flops_of_a_step(model, prompts, edit):
    with FlopCounterMode(display=False) as counter:
        cm.score(model, prompts, cm.LogProb("A"), edit, differentiable=True).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("name", ["llama", "smolvlm"])
def test_a_later_step_runs_only_what_follows_the_edit(name):
    model = shared(name)
    prompts, step = ragged(model), vector(model)
    edit = cm.transform("blocks.2.hook_resid_post", lambda h: h + step, "last")
    with model.remember(), taking(model, "prefix", "layers"):
        flops_of_a_step(model, prompts, edit)
        later = flops_of_a_step(model, prompts, edit)
    assert later < flops_of_a_step(model, prompts, edit) / 15


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl"])
def test_the_encoders_lower_blocks_run_once_and_change_no_gradient(name):
    model = shared(name)
    prompts, scale = ragged(model)[:2], torch.tensor(0.5, requires_grad=True)
    site = cm.Site("vision.resid_post", model.n_vision_layers - 1).name
    edit = cm.transform(site, lambda h: h + scale * h.roll(1, -1), "image")
    with model.remember():
        for _ in range(2):
            scores = cm.score(model, prompts, CITIES, edit, differentiable=True)
            expected = cm.score(model, prompts, CITIES, edit, differentiable=True, reuse=False)
            require_equal_gradients(scores, expected, scale)
        later = flops_of_a_step(model, prompts, edit)
    assert later < flops_of_a_step(model, prompts, edit)


def test_the_bound_in_bytes_holds_and_changes_no_score():
    model = shared("llama")
    prompts, step = ragged(model), vector(model)
    edit = cm.transform("blocks.1.hook_resid_post", lambda h: h + step, "last")
    with model.remember():
        expected = cm.score(model, prompts, CITIES, edit, differentiable=True)
        needed = model.scope.memory.bytes
    with model.remember(needed // 2):
        for _ in range(2):
            close(cm.score(model, prompts, CITIES, edit, differentiable=True), expected)
            assert 0 < model.scope.memory.bytes <= needed // 2


def test_nothing_from_before_a_change_of_weights_is_used():
    model = fresh("llama")
    prompts, edit = ragged(model), cm.transform("blocks.2.hook_resid_post", torch.tanh, "last")
    with model.remember():
        before = cm.score(model, prompts, CITIES, edit, differentiable=True)
        model.hf.model.layers[0].mlp.down_proj.weight.data[3] += 1
        after = cm.score(model, prompts, CITIES, edit, differentiable=True)
    close(after, cm.score(model, prompts, CITIES, edit, reuse=False))
    assert (after - before).abs().max() > 1e-3


def test_a_score_keeps_no_graph_unless_asked():
    model = shared("llama")
    step = vector(model)
    edit = cm.transform("blocks.1.hook_resid_post", lambda h: h + step)
    assert not cm.score(model, "One two", CITIES, edit).requires_grad
    copied = cm.steer(cm.Direction("blocks.1.hook_resid_post", step), 1.0)
    with pytest.raises(cm.CredmechError, match="holds a copy"):
        cm.score(model, "One two", CITIES, copied, differentiable=True)
