"""KL, Metric, and whole logits with their gradients."""

from functools import wraps

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div

import credmech as cm
from credmech.study import Study
from tests import reference
from tests.reference import adding
from tests.support import (
    TEXTS,
    close,
    counting,
    direction,
    fresh,
    prompt,
    ragged,
    shared,
    steering,
    taking,
)

SITE = "blocks.1.hook_resid_post"


def last_logits(plain, given, hooks=()):
    return plain.logits(plain.inputs(given), hooks)[-1]


def kl(p, q):
    p, q = p.double().log_softmax(-1), q.double().log_softmax(-1)
    return kl_div(q, p, log_target=True, reduction="sum").float()


def steered_kl(plain, given, vector, layer, where=slice(None)):
    hooks = [("resid_post", layer, adding(vector, where))]
    return kl(last_logits(plain, given), last_logits(plain, given, hooks))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma4"])
def test_kl_is_from_the_same_prompt_unedited(name):
    model, plain = shared(name), reference.tiny(name)
    prompts = ragged(model)
    with taking(model, "prefix", "image"):
        scores = cm.sweep(model, prompts, cm.KL(), steering(model, "last"))
    assert not scores["none"].any() and scores.mass.isnan().all()
    for layer in (0, model.n_layers - 1):
        vector = 5 * direction(model, layer).unit
        expected = torch.stack([steered_kl(plain, p, vector, layer, -1) for p in prompts])
        torch.testing.assert_close(scores[layer], expected, rtol=1e-3, atol=0)


def test_a_small_kl_keeps_its_digits():
    model, plain = shared("llama"), reference.tiny("llama")
    d = direction(model, 1)
    expected = steered_kl(plain, TEXTS[0], 1e-3 * d.unit, 1)
    assert expected < 1e-6
    found = cm.score(model, TEXTS[0], cm.KL(), cm.steer(d, 1e-3))[0]
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0)


def test_kls_reference_shares_the_prompts_pass_and_logits_come_in_chunks(monkeypatch):
    model = shared("llama")
    text, conditions = TEXTS[1] * 3, steering(model, "last")
    del conditions["none"]
    whole = cm.sweep(model, text, cm.KL(), conditions)
    vocabulary = model.hf.config.vocab_size
    monkeypatch.setattr("credmech.engine.plan.budget.Budget.logit_bytes", 2 * 4 * vocabulary)
    first = model.hf.model.layers[0].mlp.up_proj
    with counting(first) as tokens, counting(model.hf.lm_head) as reads:
        close(cm.sweep(model, text, cm.KL(), conditions).values, whole.values, 1e-6)
    assert sum(tokens) < 1.2 * len(model.tokens(text)) and max(reads) == 2


def test_in_bf16_no_edit_has_a_kl_of_exactly_0_and_there_is_a_noise_floor():
    model = fresh("llama", dtype="bfloat16")
    scores = cm.sweep(model, TEXTS, cm.KL(), steering(model, "last"))
    assert not scores["none"].any() and not cm.score(model, TEXTS, cm.KL()).any()
    assert 0 < scores.noise_floor < scores[0].min()


def test_kl_under_your_own_hook_has_the_hook_on_both_sides():
    model, plain = shared("llama"), reference.tiny("llama")
    d, shift = direction(model, 1), direction(model, 0, seed=1).vector
    with model.hooks([("blocks.0.hook_resid_post", lambda h, hook: h + shift)]):
        scores = cm.sweep(model, TEXTS[0], cm.KL(), {"steered": cm.steer(d, 5.0), "none": []})
    hook = ("resid_post", 0, adding(shift))
    both = [hook, ("resid_post", 1, adding(5 * d.unit))]
    expected = kl(last_logits(plain, TEXTS[0], [hook]), last_logits(plain, TEXTS[0], both))
    close(scores.values[:, 0], [expected, torch.tensor(0.0)])


def test_kl_in_patching_is_from_the_recipient_and_has_no_gradient_estimate():
    model, plain = shared("llama"), reference.tiny("llama")
    donor, recipient = TEXTS[:2]
    value = plain.activations(donor, "resid_post", 1)[-1]
    patched = last_logits(plain, recipient, [("resid_post", 1, lambda h: h[-1].copy_(value))])
    zeroed = last_logits(plain, recipient, [("mlp_out", 1, lambda h: h[-1].zero_())])
    result = cm.patch(model, donor, recipient, cm.KL())
    close(result.patched[0, 1], kl(last_logits(plain, recipient), patched))
    assert result.recipient == 0
    close(result.donor[0], kl(last_logits(plain, recipient), last_logits(plain, donor)))
    close(result.transfer[-1], torch.tensor(1.0))
    effect = cm.knock_out(model, recipient, cm.KL(), "mlp_out", to="zero").effect
    close(effect[1], kl(last_logits(plain, recipient), zeroed))
    with pytest.raises(cm.CredmechError, match="KL has no gradient estimate"):
        cm.patch(model, donor, recipient, cm.KL(), method="gradient")


def picked(logits, labels):
    return logits.gather(1, labels[:, None])[:, 0]


@pytest.mark.parametrize(
    "form", [list, np.array, torch.tensor, lambda ids: pd.Series(ids, index=[2, 0, 1])]
)
def test_a_metric_gives_each_prompt_a_copy_of_its_own_label(form):
    model, plain = shared("llama"), reference.tiny("llama")
    labels = form([5, 9, 7])
    metric = cm.Metric(picked, labels)
    labels[0] = 0
    expected = [last_logits(plain, t)[i] for t, i in zip(TEXTS, [5, 9, 7], strict=True)]
    close(cm.score(model, TEXTS, metric), expected)
    assert metric.digest == cm.Metric(picked, [5, 9, 7]).digest != cm.Metric(picked, labels).digest


def test_a_metric_takes_strings_and_has_a_gradient_estimate():
    model = shared("llama")
    signed = cm.Metric(
        lambda logits, side: logits[:, 5] * torch.tensor(np.where(side == "up", 1.0, -1.0)),
        pd.Series(["down", "up"], dtype="category"),
    )
    own, same = (
        cm.patch(model, TEXTS[:2], TEXTS[1:], readout, method="gradient").patched
        for readout in (signed, lambda logits: logits[:, 5])
    )
    close(own, same * torch.tensor([[-1], [1]]))


@pytest.mark.parametrize(
    ("readout", "message"),
    [
        (lambda: cm.Metric(picked, [1, 2]), "2 labels for 3 prompts"),
        (lambda: cm.Metric(picked, "target"), "one for each prompt"),
        (lambda: cm.Metric(picked, pd.Series(["a", None, "b"])), "prompt 1 is missing"),
        (lambda: cm.Metric(picked, np.array([1, 2, np.nan])), "prompt 2 is missing"),
        (lambda: cm.Metric(picked, [1, "a", 2]), "all numbers or all strings"),
        (lambda: cm.Metric([1, 2, 3], picked), "a function and then labels"),
        (lambda: cm.KL, r"a KL\(\)"),
    ],
)
def test_a_wrong_readout_is_named(readout, message):
    with pytest.raises(cm.CredmechError, match=message):
        cm.score(shared("llama"), TEXTS, readout())


def test_a_study_cuts_a_metrics_labels_and_takes_no_saved_rows_for_another(tmp_path):
    model, found = shared("llama"), []
    frame = pd.DataFrame({"prompt": [*TEXTS, TEXTS[0]]})
    others = cm.cache(model, frame[::-1], "mlp_out", layers=[0, 1])
    edit = cm.replace("mlp_out", others, "last", layers=[0, 1])

    def run(metric):
        def stage(run):
            for name, readout in {"metric": metric, "kl": cm.KL()}.items():
                table = run.table(name, cm.measure, run.model, frame, readout, edit, chunk_size=1)
                found.append(torch.tensor(table["score"].to_numpy()))

        Study("mine", "Mine", lambda *_: frame, [stage], [lambda _: []]).run(model, tmp_path)

    metric = cm.Metric(picked, [5, 9, 7, 3])
    run(metric)
    close(found[0], cm.score(model, frame, metric, edit))
    close(found[1], cm.score(model, frame, cm.KL(), edit))
    with pytest.raises(cm.CredmechError, match="readout"):
        run(cm.Metric(picked, [5, 9, 7, 4]))
    run(cm.Metric(lambda logits, labels: -picked(logits, labels), [5, 9, 7, 3]))
    close(found[-2], -found[0])


def test_an_edit_in_the_image_encoder_has_a_kl_and_a_gradient():
    model, plain = shared("smolvlm"), reference.tiny("smolvlm")
    prompts, block = ragged(model)[:2], plain.hf.model.vision_model.encoder.layers[0]
    width = plain.hf.config.vision_config.hidden_size
    vector = torch.linspace(-1, 1, width, requires_grad=True)
    edit = cm.transform("vision.blocks.0.hook_resid_post", lambda h: h + vector)
    with block.register_forward_hook(lambda module, args, output: output + vector):
        edited = torch.stack([plain.hf(**plain.inputs(p)).logits[0, -1] for p in prompts])
    found, expected = (
        torch.autograd.grad(logits[:, 5].sum(), vector)[0]
        for logits in (cm.logits(model, prompts, edit), edited)
    )
    close(found, expected, 1e-4 * float(expected.abs().max()))
    divergences = [kl(last_logits(plain, p), q) for p, q in zip(prompts, edited, strict=True)]
    scores = cm.score(model, prompts, cm.KL(), edit)
    torch.testing.assert_close(scores, torch.stack(divergences), rtol=1e-3, atol=0)


def test_logits_are_those_of_transformers_at_any_position():
    model, plain = shared("smolvlm"), reference.tiny("smolvlm")
    prompts, d = ragged(model), direction(model, 1)
    hooks = [("resid_post", 1, adding(5 * d.unit))]
    expected = [plain.logits(plain.inputs(p), hooks) for p in prompts]
    close(cm.logits(model, prompts, cm.steer(d, 5.0)), [own[-1] for own in expected])
    found = cm.logits(model, prompts, cm.steer(d, 5.0), at="image")
    for own, whole, given in zip(found, expected, prompts, strict=True):
        close(own, whole[plain.image_positions(given)])


@pytest.mark.parametrize(
    ("name", "kind"), [("qwen2_5_vl", "resid_post"), ("gemma4", "mlp_out"), ("gpt2", "resid_mid")]
)
def test_a_learnt_vector_follows_the_steps_of_plain_torch_hooks(name, kind):
    model, plain = shared(name), reference.tiny(name)
    prompts = [*ragged(model)[:2], prompt(model, TEXTS[2])]
    targets = torch.tensor([5, 9, 7])
    ours, theirs = (torch.zeros(model.d_model, requires_grad=True) for _ in range(2))
    edit = cm.transform(cm.Site(kind, 1).name, lambda h: h + ours)
    optimizer = torch.optim.SGD([ours, theirs], lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        cross_entropy(cm.logits(model, prompts, edit), targets).backward()
        with plain._hook(kind, 1, adding(theirs)):
            logits = [plain.hf(**plain.inputs(p), use_cache=False).logits[0, -1] for p in prompts]
        cross_entropy(torch.stack(logits), targets).backward(inputs=[theirs])
        close(ours.grad, theirs.grad, 1e-4 * float(theirs.grad.abs().max()))
        optimizer.step()
    assert all(w.grad is None and w.requires_grad for w in model.hf.parameters())
    with torch.no_grad():
        assert not cm.logits(model, prompts, edit).requires_grad


@pytest.mark.parametrize(
    "build",
    [
        lambda vector: cm.steer(-cm.Direction(SITE, vector), 1.0),
        lambda vector: cm.ablate([cm.Direction(SITE, 2 * vector)]),
        lambda vector: cm.replace(SITE, [vector[None]], "last"),
        lambda vector: cm.interpolate(SITE, vector, 0.5),
    ],
)
def test_an_edit_that_would_lose_a_gradient_is_refused(build):
    model = shared("llama")
    vector = torch.ones(model.d_model, requires_grad=True)
    edit = build(vector)
    with pytest.raises(cm.CredmechError, match="none would reach it"):
        cm.logits(model, TEXTS[0], edit)
    with torch.no_grad():
        copied = cm.logits(model, TEXTS[0], edit)
    close(copied, cm.logits(model, TEXTS[0], build(vector.detach())))


def test_gradients_survive_autocast_random_functions_and_chunks_of_logits(monkeypatch):
    model = fresh("llama")
    weight = torch.eye(model.d_model).requires_grad_()

    def gradient(function):
        logits = cm.logits(model, TEXTS[:2], cm.transform(SITE, function), at="all")
        return torch.autograd.grad(torch.cat(logits)[:, 5].sum(), weight)[0]

    expected = gradient(lambda h: h @ weight)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = gradient(lambda h: h @ weight)
    assert (rounded - expected).norm() < 0.2 * expected.norm()
    monkeypatch.setattr("credmech.engine.plan.budget.Budget.logit_bytes", 2**16)
    noisy = gradient(lambda h: h @ weight + 1e-7 * torch.randn_like(h))
    assert (noisy - expected).norm() < 1e-3 * expected.norm()
    assert all(w.grad is None for w in model.hf.parameters())


def test_a_score_computes_few_logits_only_where_the_model_keeps_them_apart(monkeypatch):
    model, plain = fresh("llama"), reference.tiny("llama")
    assert model.anatomy.has_separate_logits
    forward = type(model.hf).forward

    @wraps(forward)
    def normalised(self, **inputs):
        output = forward(self, **inputs)
        output.logits = output.logits / output.logits.std(-1, keepdim=True)
        return output

    spreads = torch.stack([plain.logits(plain.inputs(text))[-1].std() for text in TEXTS])
    margins = torch.stack([plain.margin(text, "Yes", "No") for text in TEXTS])
    monkeypatch.setattr(type(model.hf), "forward", normalised)
    monkeypatch.setattr("credmech.model.survey.opaque_modules", lambda hf: {})  # As if its own.
    model = cm.wrap(model.hf, model.tokenizer)
    close(cm.score(model, TEXTS, cm.LogitDiff("Yes", "No")), margins / spreads)
