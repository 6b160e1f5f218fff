"""Hiding each passage, against attention masks that are written by hand."""

import pandas as pd
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import credmech as cm
from credmech.engine.hooks import hiding
from tests import reference
from tests.conversations.test_turns import CLAIM, TOOLS, nth_occurrence, say
from tests.reference import extended, picture
from tests.support import TEXTS, close, direction, fresh, shared, taking
from tests.tiny import FAMILIES

CITIES = cm.LogitDiff("Paris", "Parma")
PASSAGES = {"first": "Lyon is not it, they say.", "second": TEXTS[1], "third": "Rome is far."}


def page(model, question="Which?", seed=0):
    image = picture(seed) if model.sees_images else None
    text = " ".join(["Read.", *PASSAGES.values(), question])
    return cm.Prompt(text, image, spans=PASSAGES, chat=model.has_chat_template)


def masked_margin(plain, inputs, answers, hidden, hooks=()):
    """Positions are given as they are with nothing hidden, since some models count the mask."""
    log_p = []
    for ids in answers:
        whole = dict(extended(inputs, ids[:-1]))
        mask = torch.ones_like(whole["input_ids"])
        if hasattr(plain.hf.model if hasattr(plain.hf, "model") else None, "get_rope_index"):
            whole["position_ids"] = plain.hf.model.get_rope_index(**whole)[0]
        mask[0, hidden] = 0
        logits = plain.logits(whole | {"attention_mask": mask}, hooks)[-len(ids) :]
        log_p.append(logits.log_softmax(-1)[range(len(ids)), ids].sum())
    return log_p[0] - log_p[1]


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "qwen3_5"])
@pytest.mark.parametrize("kernel", ["default", "eager"])
def test_each_effect_equals_a_mask_written_by_hand(name, kernel):
    model = shared(name) if kernel == "default" else fresh(name, attn_implementation="eager")
    plain, push = reference.tiny(name), direction(model, 1)
    prompts = [page(model), page(model, "Which city is it, then?", 1)]
    with taking(model, "prefix"):
        result = cm.sweep_passages(model, prompts, CITIES, edits=cm.steer(push, 3.0))
    hooks = [("resid_post", 1, reference.adding(3 * push.unit))]
    for prompt, effects in zip(prompts, result.effect, strict=True):
        inputs, answers = (
            plain.inputs(prompt),
            [plain.answer(prompt, a) for a in ("Paris", "Parma")],
        )
        hidden = [[], *(plain.span(prompt, text) for text in PASSAGES.values())]
        scores = torch.stack([masked_margin(plain, inputs, answers, h, hooks) for h in hidden])
        close(effects, scores[1:] - scores[0], 5e-4)
    assert result.effect[:, -1].abs().min() > 1e-3
    assert result.table["text"].str.strip().tolist() == [*PASSAGES.values()] * 2


@pytest.mark.parametrize("name", ["gemma4", "smolvlm"])
def test_hiding_a_region_equals_blocking_all_attention_to_it(name):
    model, box = shared(name), cm.Region((48, 0, 96, 64))
    effect = cm.sweep_passages(model, page(model), CITIES, [box]).effect[0]
    scores = cm.sweep(model, page(model), CITIES, {0: [], 1: cm.block_attention("all", box)})
    close(effect, scores[1] - scores[0])


def test_a_role_stands_for_each_of_its_messages():
    model = shared("olmo3")
    frame = pd.DataFrame({"prompt": [cm.Prompt(TOOLS), cm.Prompt(TOOLS[:3])], "topic": ["a", "b"]})
    result = cm.sweep_passages(model, frame, CITIES, cm.Turn("tool"), groups="topic")
    assert result.passages == ["Turn('tool', 0)", "Turn('tool', 1)"]
    assert result.table["topic"].tolist() == ["a", "a", "b"] and result.effect[1, 1].isnan()
    by_index = [nth_occurrence(model, frame["prompt"][0], CLAIM, n) for n in (1, 2)]
    close(result.effect[:1], cm.sweep_passages(model, frame["prompt"][0], CITIES, by_index).effect)
    answered = cm.Prompt([*TOOLS, say("assistant", "Lyon."), say("user", "So?")])
    by_message = cm.sweep_passages(model, answered, CITIES, cm.Turn("assistant"))
    assert by_message.passages == ["Turn('assistant', 2)"]
    assert len(result.plot().data[0].x) == 2


def test_five_passages_cost_under_six_tenths_of_six_passes():
    model = shared("llama")
    text = " the" * 520
    n = len(model.tokens(text))
    passages = [slice(10 + n // 26 * 5 * k, 10 + n // 26 * 5 * (k + 1)) for k in range(5)]

    def flops(**options):
        with FlopCounterMode(display=False) as counter:
            cm.sweep_passages(model, text, cm.LogProb(" the"), passages, **options)
        return counter.get_total_flops()

    flops()  # The first call checks its shortcuts.
    assert flops() < 0.6 * flops(reuse=False)


@pytest.mark.falls_back
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_shortcut_that_shifts_the_mask_is_caught(dtype, monkeypatch):
    model, hide = fresh("llama", dtype=dtype), hiding.hide_keys
    expected = cm.sweep_passages(model, page(model), CITIES, reuse=False)

    def shifted_after_a_cache(call, hidden):
        hide(call, hidden.roll(-9 * (call.k.shape[2] > call.q.shape[2]), -1))

    monkeypatch.setattr(hiding, "hide_keys", shifted_after_a_cache)
    found = cm.sweep_passages(model, page(model), CITIES)
    close(found.effect, expected.effect, expected.noise_floor or 1e-4)


def test_what_a_mask_cannot_hide_is_refused():
    model = shared("llama")
    with pytest.raises(cm.CredmechError, match="not softmax attention"):
        cm.sweep_passages(shared("qwen3_5"), page(model), CITIES)
    with pytest.raises(cm.CredmechError, match="no passage"):
        cm.sweep_passages(model, "a b", CITIES)
    with pytest.raises(cm.CredmechError, match="read within the passage"):
        cm.sweep_passages(model, "a b", CITIES, [slice(1, None)])
