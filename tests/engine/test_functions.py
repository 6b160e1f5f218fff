"""A user's function in an edit or a readout."""

import random

import numpy as np
import pytest
import torch

import credmech as cm
from credmech.engine.placing.functions import is_stochastic
from tests import reference
from tests.support import TEXTS, close, direction, fresh, shared, taking

SITE = "blocks.1.hook_resid_post"
YES_NO = cm.LogitDiff("Yes", "No")


def test_a_transform_gets_its_sites_shape():
    def drop(z):
        z[:, 2] = 0
        return z

    def drop_columns(z):
        z[:, 32:48] = 0

    found = cm.score(shared("llama"), TEXTS, YES_NO, cm.transform("blocks.1.attn.hook_z", drop))
    plain = reference.tiny("llama")
    close(found, [plain.margin(text, "Yes", "No", [("z", 1, drop_columns)]) for text in TEXTS])


def on_last(h):
    h[-1] += 1
    return h


@pytest.mark.parametrize(
    "function",
    [
        lambda h: h / h.norm(),
        lambda h: h - h.mean(0),
        lambda h: h + 1e-3 * h.sum(0),
        lambda h: h.cumsum(0),
        lambda h: h / len(h),
        lambda h: h.clamp(max=h.quantile(0.9)),
        lambda h: h + 0.1 * h.std() * torch.randn_like(h),
        lambda h: h + 0.1 * h.norm() * torch.from_numpy(np.random.randn(*h.shape)),
        lambda h: h[torch.randperm(len(h))],
        on_last,
    ],
)
@pytest.mark.parametrize("reuse", [True, False])
def test_a_function_that_mixes_rows_is_an_error(function, reuse):
    model = shared("llama")
    edit = cm.transform(SITE, function)
    for each in (edit, cm.displace(direction(model, 1), like=edit)):
        with pytest.raises(cm.CredmechError, match="mixes rows"):
            cm.score(model, TEXTS, YES_NO, each, reuse=reuse)


WEIGHT = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)) / 8


@pytest.mark.parametrize(
    "function",
    [
        lambda h: h / h.norm(dim=-1, keepdim=True),
        lambda h: h * 0,
        lambda h: h,
        lambda h: h @ WEIGHT,
        lambda h: h.bfloat16() @ WEIGHT.bfloat16(),
        lambda h: h.where(h > h.topk(8).values[:, -1:], 0),
    ],
)
def test_a_function_of_each_token_keeps_the_shortcuts(function):
    model, plain = shared("llama"), reference.tiny("llama")
    texts = [TEXTS[1] + ending for ending in (" Is it?", " Who says so?", " No.")]
    with taking(model, "prefix"):
        found = cm.score(model, texts, YES_NO, cm.transform(SITE, function))
    hooks = [("resid_post", 1, lambda h: h.copy_(function(h)))]
    close(found, [plain.margin(text, "Yes", "No", hooks) for text in texts], 1e-3)


OWN_GENERATOR = torch.Generator().manual_seed(0)
NOISES = [
    lambda h: h + torch.randn_like(h),
    lambda h: h + torch.randn(h.shape, generator=OWN_GENERATOR),
    lambda h: h + torch.from_numpy(np.random.randn(*h.shape)),
    lambda h: h + torch.randn(h.shape[-1]),
    lambda h: h + h.norm(dim=-1, keepdim=True) * torch.randn_like(h) / 8,
    lambda h: torch.nn.functional.dropout(h, 0.5),
]


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("as_first_call", [True, False])
def test_a_random_function_draws_anew_for_each_prompt_and_condition(noise, as_first_call):
    model, prompts = fresh("llama"), [TEXTS[1]] * 5
    if not as_first_call:
        cm.score(model, prompts, YES_NO)
    edit = cm.transform(SITE, noise, slice(3, 9))
    with taking(model, "batch"):
        found = cm.sweep(model, prompts, YES_NO, {"a": edit, "b": edit})
    assert len(found.values.round(decimals=5).unique()) == 10


def test_on_the_plain_path_the_draws_are_those_of_a_plain_hook():
    model, plain = shared("llama"), reference.tiny("llama")
    torch.manual_seed(3)
    found = cm.score(model, TEXTS, YES_NO, cm.transform(SITE, NOISES[0]), reuse=False)
    torch.manual_seed(3)
    hooks = [("resid_post", 1, lambda h: h.add_(torch.randn_like(h)))]
    logits = [plain.logits(plain.inputs(text), hooks)[-1] for text in TEXTS]
    close(found, [each[plain.ids("Yes")[0]] - each[plain.ids("No")[0]] for each in logits])


def test_a_token_keeps_its_draw_while_a_reply_is_generated():
    model, replies = shared("llama"), []
    for reuse in (True, False):
        torch.manual_seed(0)
        edit = cm.transform(SITE, lambda h: h + 3 * torch.randn_like(h))
        replies += cm.generate(model, TEXTS[2], edit, max_new_tokens=8, reuse=reuse)
    assert replies[0] == replies[1] != cm.generate(model, TEXTS[2], max_new_tokens=8)[0]


@pytest.mark.falls_back
def test_a_function_that_passes_its_trial_is_still_checked_on_every_call():
    model, plain = fresh("llama"), reference.tiny("llama")
    texts, mixing = [f"{n} {TEXTS[1]}" for n in range(3)], [False]

    def function(h):
        return h - h.mean(0) if mixing[0] and len(h) > 20 else h

    cm.score(model, texts, YES_NO, cm.transform(SITE, function))
    mixing[0] = True
    hooks = [("resid_post", 1, lambda h: h.sub_(h.mean(0)))]
    found = cm.score(model, texts, YES_NO, cm.transform(SITE, function))
    close(found, [plain.margin(text, "Yes", "No", hooks) for text in texts])
    with taking(model, "batch"):
        cm.score(model, texts, YES_NO)


@pytest.mark.parametrize("where", ["edit", "readout"])
def test_an_error_in_a_users_function_surfaces_once(where):
    model, raised = fresh("llama"), []

    def fail(rows):
        if where == "edit" and len(rows) < 20:
            return rows
        raised.append(None)
        raise LookupError("mine")

    readout, edits = (YES_NO, [cm.transform(SITE, fail)]) if where == "edit" else (fail, [])
    with pytest.raises(LookupError, match="mine"):
        cm.score(model, TEXTS, readout, edits)
    assert len(raised) == 1


def test_a_function_cannot_call_the_model_that_it_runs_in():
    model = shared("llama")
    with pytest.raises(cm.CredmechError, match="cannot call the model"):
        cm.score(
            model, TEXTS, YES_NO, cm.transform(SITE, lambda h: h * cm.score(model, "Hi", YES_NO))
        )


@pytest.mark.parametrize(
    "draw", [torch.rand, lambda n: torch.from_numpy(np.random.rand(n)), lambda n: random.random()]
)
def test_a_function_that_draws_is_random_even_if_its_trial_shows_no_difference(draw):
    op = cm.transform(SITE, lambda h: h * torch.as_tensor(draw(len(h)) >= 0).reshape(-1, 1)).ops[0]
    assert is_stochastic(op, torch.ones(8, 64))
