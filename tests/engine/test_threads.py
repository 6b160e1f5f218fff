"""Calls from several threads take turns, and a scope belongs to its thread."""

from concurrent.futures import ThreadPoolExecutor

import torch

import credmech as cm
from tests import reference
from tests.reference import adding
from tests.support import TEXTS, close, counting, direction, fresh, ragged, taking

SITE = "blocks.1.hook_resid_post"
YES_NO = cm.LogitDiff("Yes", "No")
PUSH = torch.linspace(-9, 9, 64)


def elsewhere(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result(timeout=60)


def test_every_kind_of_call_at_once_through_two_wrappers_of_one_model():
    model, plain = fresh("smolvlm"), reference.tiny("smolvlm")
    other, prompts, d = cm.wrap(model.hf, model.processor), ragged(model), direction(model, 1)

    def hooked():
        with model.hooks([(SITE, lambda h, hook: h + PUSH)]):
            return cm.score(other, prompts, YES_NO)

    def margins(*hooks):
        return torch.stack([plain.margin(p, "Yes", "No", hooks) for p in prompts])

    jobs = [
        (lambda: cm.score(model, prompts, YES_NO), margins()),
        (
            lambda: cm.score(other, prompts, YES_NO, cm.steer(d, 9.0)),
            margins(("resid_post", 1, adding(9 * d.unit))),
        ),
        (hooked, margins(("resid_post", 1, adding(PUSH)))),
        (lambda: model(TEXTS[0])[0].detach(), plain.logits(plain.inputs(TEXTS[0]))),
        (
            lambda: cm.cache(other, TEXTS[0], "mlp_out")["mlp_out", 2][0],
            plain.activations(TEXTS[0], "mlp_out", 2)[-1],
        ),
    ] * 5
    with ThreadPoolExecutor(4) as pool:
        for found, (_, expected) in zip(pool.map(lambda job: job[0](), jobs), jobs, strict=True):
            close(found, expected)
    assert not any("forward" in vars(module) for module in model.hf.modules())


def test_another_thread_neither_meets_nor_waits_for_a_hook_scope():
    model, plain = fresh("llama"), reference.tiny("llama")
    texts = [TEXTS[1] + ending for ending in (" Is it?", " Who says so?", " No.")]
    with taking(model, "prefix"), model.hooks([(SITE, lambda h, hook: h + PUSH)]):
        theirs = elsewhere(cm.score, model, texts, YES_NO)
        ours = cm.score(model, texts, YES_NO)
    close(theirs, [plain.margin(text, "Yes", "No") for text in texts])
    close(ours, [plain.margin(t, "Yes", "No", [("resid_post", 1, adding(PUSH))]) for t in texts])


def test_another_thread_does_not_share_remembered_images():
    model = fresh("smolvlm")

    def encodings():
        with counting(model.hf.model.connector.modality_projection.proj) as views:
            cm.score(model, ragged(model), YES_NO)
        return len(views)

    with model.remember():
        assert [encodings(), elsewhere(encodings), encodings()] == [3, 3, 0]


def test_a_paused_stream_of_activations_leaves_the_model_free():
    model = fresh("llama")
    stream = cm.iter_cache(model, TEXTS)
    next(stream)
    assert elsewhere(cm.score, model, TEXTS, YES_NO).isfinite().all()
