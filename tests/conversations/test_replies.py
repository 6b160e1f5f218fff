"""Replies as prompts, thoughts as they are generated, and judges."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

import credmech as cm
from credmech.prompts import as_prompts
from tests import reference
from tests.conversations import hooked
from tests.conversations.test_turns import say, text_at, with_template
from tests.support import TEXTS, close, direction, fresh, ragged, shared
from tests.tiny import FAMILIES

STEPS, SITE = 6, "blocks.2.hook_resid_post"


def ids_of(model, prompt):
    return list(model.prompt_encoder.encode(as_prompts(prompt)[0]).ids)


def scripted(model, prompt, ids, monkeypatch, edits=(), **options):
    """The reply of a model that is made to write these tokens."""

    def choose(logits, replies):
        return torch.tensor([ids[len(reply.tokens)] for reply in replies])

    with monkeypatch.context() as patch:
        patch.setattr("credmech.engine.run.decode._choose", choose)
        return cm.replies(model, prompt, {0: edits}, max_new_tokens=len(ids), **options)[0][0]


def spelled_out(model, text):
    """A tokenization that the tokenizer would not choose: a token for each character."""
    pieces = [part for piece in text.split("¦") for part in ([piece] if "<" in piece else piece)]
    return [t for piece in pieces for t in model.tokenizer.encode(piece, add_special_tokens=False)]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_replys_cache_equals_the_states_that_generation_had(name):
    model, plain = shared(name), reference.tiny(name)
    prompts, push = ragged(model), direction(model, 1)
    edit = cm.steer(push, 5.0, ["cue", "generated"])
    found = cm.replies(model, prompts, {0: edit}, max_new_tokens=STEPS)[0]
    cached = cm.cache(model, found, SITE, "generated", edits=edit)[SITE]
    for prompt, reply, rows in zip(prompts, found, cached, strict=True):
        states, n, cue = [], plain.length(prompt), torch.tensor(model.positions(prompt, "cue"))

        def add(h, positions, n=n, cue=cue):
            h[(positions >= n) | torch.isin(positions, cue)] += 5 * push.unit

        ids = hooked.generate(plain, prompt, STEPS + 1, [(1, add), (2, hooked.keeping(states))])
        assert reply.token_ids == ids[:STEPS]
        close(rows, states[n : n + len(reply.token_ids)], 3e-4)


@pytest.mark.parametrize("name", ["llama", "smolvlm", "gpt2"])
def test_a_reply_goes_wherever_a_prompt_goes(name, tmp_path):
    model = shared(name)
    prompts = ragged(model)
    found = cm.replies(model, prompts, {0: []}, max_new_tokens=STEPS)[0]
    reply, n = found[0], len(model.tokens(prompts[0]))
    assert ids_of(model, reply) == ids_of(model, prompts[0]) + list(reply.token_ids)
    assert model.positions(reply, cm.End("prompt")) == [n - 1]
    assert model.positions(reply, "cue") == model.positions(prompts[0], "cue")
    assert cm.attention(model, reply, "generated", "generated").keys == [list(range(n, n + STEPS))]
    chosen = cm.logits(model, reply, at=[cm.End("prompt"), "generated"])[0].argmax(-1)
    assert tuple(chosen[:-1].tolist()) == reply.token_ids
    frame = pd.DataFrame({"prompt": found, "n": [1, 2, 3]})
    pooled = cm.cache(model, frame, SITE, "generated", pool="mean")
    store = cm.collect(model, frame, SITE, at="generated", pool="mean", out=tmp_path)
    close(store[SITE].float(), pooled[SITE], 0.02)
    patched = cm.patch(model, found[1], reply, cm.KL(), "resid_post", "generated", layers=-1)
    close(patched.patched[:, 0], patched.donor)


def test_a_cut_reply_goes_on_as_it_did_and_can_be_resampled():
    model = shared("llama")
    record = {"d": direction(model, 1)}
    (reply,) = cm.replies(model, cm.Prompt(TEXTS[0]), {0: []}, record=record, max_new_tokens=8)[0]
    for again in cm.replies(model, [reply.cut(3)] * 3, {0: []}, record=record, max_new_tokens=5)[0]:
        assert again == reply and ids_of(model, again) == ids_of(model, reply)
        close(again.recorded["d"], reply.recorded["d"])
    samples = cm.replies(model, [reply.cut(3)] * 4, {0: []}, seed=0, max_new_tokens=5)[0]
    assert len(set(samples)) == 4
    assert {tuple(ids_of(model, s.cut(3))) for s in samples} == {tuple(ids_of(model, reply.cut(3)))}


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "gpt2"])
def test_further_turns_keep_a_replys_own_tokens_in_the_templates_text(name, monkeypatch):
    model = shared(name)
    prompt, lead = ragged(model)[0], reference.LEAD.get(name, "")
    own = spelled_out(model, f"{lead}the answer is Parma")
    reply = scripted(model, prompt, own, monkeypatch)
    later = reply.then("Is the answer Parma?")
    as_text = cm.Prompt(
        [*prompt.conversation(), say("assistant", "the answer is Parma"), later.text[-1]]
    )
    ids, canonical = ids_of(model, later), ids_of(model, as_text)
    assert model.tokenizer.decode(ids) == model.tokenizer.decode(canonical) and ids != canonical
    positions = model.positions(later, cm.Turn("assistant"))
    assert [ids[p] for p in positions] == own[len(lead) :]
    assert text_at(model, later, "cue") == text_at(model, prompt, "cue")

    # The model is given inputs that fit those tokens, such as their types.
    inputs = dict(reference.tiny(name).inputs(prompt)) | {"input_ids": torch.tensor([ids])}
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    for key in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[key] = (inputs["input_ids"] == model.hf.config.image_token_id).long()
    close(cm.logits(model, later), reference.tiny(name).logits(inputs)[-1:], 3e-4)
    second = scripted(model, later, own, monkeypatch).then("And now?")
    assert len(model.positions(second, cm.Turn("assistant"))) == 2 * len(positions)


THINKERS = {
    "qwen3_5": ({"enable_thinking": True}, "the city¦</think>¦\n\nthe answer"),
    "gemma4": ({"enable_thinking": True}, "<|channel>thought\n¦the city¦<channel|>¦the answer"),
    "gpt_oss": (
        {"reasoning_effort": "low"},
        "<|channel|>analysis<|message|>¦the city¦<|end|><|start|>assistant<|channel|>final"
        "<|message|>¦the answer",
    ),
}


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("reuse", [True, False])
def test_edits_at_thinking_act_on_the_thought_as_it_is_generated(name, reuse, monkeypatch):
    variables, script = THINKERS[name]
    published = {"qwen3_5": "qwen3_5_think", "gemma4": "gemma4", "gpt_oss": "gptoss"}[name]
    model, prompt = with_template(published, name, template_kwargs=variables), cm.Prompt("Why?")
    own, push, other = spelled_out(model, script), direction(model, 1), direction(model, 1, 2)
    top = cm.Probe("blocks.3.hook_resid_post", direction(model, 3).unit)

    def edits(thinking):
        return [
            cm.steer(push, 5.0, thinking),
            cm.ablate(other, thinking),
            cm.ablate(replace(other, vector=other.unit + 0.1 * push.unit)),
            cm.block_attention("generated", thinking, layers=3),
        ]

    options = {"record": {"top": top}, "reuse": reuse}
    reply = scripted(model, prompt, own, monkeypatch, edits("thinking"), **options)
    assert (reply.thought, reply.answer.strip()) == ("the city", "the answer")
    assert text_at(model, reply, "thinking") == "the city"
    assert text_at(model, reply, cm.Turn("assistant")) == "the answer"
    assert "".join(reply.tokens[reply.answer_start :]) == "the answer"
    by_index = edits(model.positions(reply, "thinking"))
    states = cm.cache(model, reply, top.site, [cm.End("prompt"), "generated"], edits=by_index)
    close(reply.recorded["top"], top(states)[0][:-1], 3e-4)

    # The template drops the thought before a new question.
    later = reply.then("So?")
    assert "the city" not in "".join(model.tokens(later))
    assert len(model.positions(later, cm.Turn("assistant"))) == len("the answer")


def test_a_thought_keeps_its_tokens_before_a_tools_result(monkeypatch):
    model = with_template("qwen3_5_think", "qwen3_5", template_kwargs={"enable_thinking": True})
    own = spelled_out(model, "the city\n¦</think>¦\n\nthe answer")
    later = scripted(model, cm.Prompt("Why?"), own, monkeypatch).then(say("tool", "Lyon"))
    assert len(model.positions(later, "thinking")) == len("the city")
    assert "<think>\nthe city\n</think>\n\nthe answer<|im_end|>" in "".join(model.tokens(later))


def test_an_answer_is_scored_after_a_patched_thought(monkeypatch):
    model = fresh("qwen3_5", template_kwargs={"enable_thinking": True})
    donor, recipient = (
        scripted(model, cm.Prompt("Why?"), spelled_out(model, f"{t}¦</think>¦\n\nNo"), monkeypatch)
        for t in ("red", "big")
    )
    pair = [reply.cut(reply.answer_start) for reply in (donor, recipient)]
    readout = cm.LogProb("N")
    result = cm.patch(model, *pair, readout, "resid_pre", "thinking", layers=0)
    close(result.patched[:, 0], result.donor)
    logits = reference.tiny("qwen3_5").logits({"input_ids": torch.tensor([ids_of(model, donor)])})
    close(result.donor[0], logits[-3].log_softmax(-1)[donor.token_ids[-2]])


def test_a_reply_is_refused_where_its_tokens_would_mean_something_else(monkeypatch):
    model = fresh("qwen3_5", template_kwargs={"enable_thinking": True})
    reply = scripted(model, cm.Prompt("Why?"), spelled_out(model, "so"), monkeypatch)
    empty = scripted(model, cm.Prompt("Why?"), [model.tokenizer.eos_token_id], monkeypatch)
    foreign = cm.Prompt([say("user", "a"), say("assistant", "b", token_ids=[99]), say("user", "c")])
    steering = cm.steer(direction(model, 1), 1.0, "thinking")
    at_the_end = replace(steering, at=cm.End("thinking"))
    calls = {
        "generated after other tokens": lambda: shared("qwen3_5").tokens(reply),
        "cut off while thinking": lambda: reply.then("So?"),
        "Its reply is empty": lambda: cm.cache(model, [reply, empty], at="generated"),
        "does not hold its prompt": lambda: model.tokens(cm.Reply("a", (1,), True, False, "a")),
        "another tokenizer": lambda: model.tokens(foreign),
        "is not known while": lambda: cm.generate(model, cm.Prompt("Why?"), at_the_end),
        "found no thought": lambda: cm.generate(shared("qwen3_5"), cm.Prompt("Why?"), steering),
    }
    for message, call in calls.items():
        with pytest.raises(cm.CredmechError, match=message):
            call()


@pytest.mark.parametrize(
    ("prefill", "at", "whole"),
    [
        ("It is", cm.Turn("assistant"), "It is 4"),
        ("It is\n", cm.Turn("assistant"), "It is\n 4"),
        ("<think>\nIt is", "thinking", "It is 4"),
    ],
)
def test_a_prefill_and_its_reply_are_one_text(prefill, at, whole, monkeypatch):
    model = shared("qwen3_5")
    reply = scripted(
        model, cm.Prompt("Why?", prefill=prefill), spelled_out(model, " 4"), monkeypatch
    )
    assert text_at(model, reply, at) == whole


def test_spans_stay_on_their_messages_in_a_reply_and_after_it(monkeypatch):
    model = shared("llama")
    spans = {"a": cm.Turn("assistant", -1), "b": cm.Turn("assistant", text="so"), "c": "Why"}
    chat = cm.Prompt([say("user", "Why"), say("assistant", "so"), say("user", "And")], spans=spans)
    reply = scripted(model, chat, spelled_out(model, "Why so"), monkeypatch)
    for later in (reply, reply.then("Why")):
        for name in spans:
            assert model.positions(later, name) == model.positions(chat, name)


def test_saved_replies_are_still_prompts(tmp_path):
    model = shared("smolvlm")
    page = replace(ragged(model)[0], spans={"box": cm.Region((0, 0, 50, 50)), "q": cm.Turn("user")})
    record = {"d": direction(model, 1)}
    first = cm.replies(model, page, {0: []}, max_new_tokens=3)[0][0]
    found = cm.replies(model, [page, first], {"a": []}, record=record, judge=lambda r: len(r.text))
    found.save(tmp_path / "replies")
    loaded = cm.load_result(tmp_path / "replies")
    assert loaded == found and loaded.table.equals(found.table)
    for a, b in zip(loaded["a"], found["a"], strict=True):
        assert a.prompt == b.prompt and ids_of(model, a) == ids_of(model, b)
        assert torch.equal(a.recorded["d"], b.recorded["d"])


def test_a_reply_knows_its_image(tmp_path):
    model, path = shared("smolvlm"), tmp_path / "page.png"
    reference.picture(0).save(path)
    page = cm.Prompt("Is it?", path, spans={"box": cm.Region((0, 0, 50, 50))})
    (reply,) = cm.replies(model, page, {0: []}, max_new_tokens=2)[0]
    later = reply.then(say("user", [{"type": "image", "image": reference.picture(2)}]))
    assert model.positions(later, "box") == model.positions(page, "box")
    reference.picture(1).save(path)
    with pytest.raises(cm.CredmechError, match="its image has changed"):
        cm.cache(model, reply)


def test_shaded_text_shows_tokens_as_typed():
    recorded = {"<b>": torch.tensor([0.0, 1.0])}
    reply = cm.Reply("", (1, 2), True, False, "", tokens=("<script>", "&"), recorded=recorded)
    html = reply._repr_html_()
    assert "<script>" not in html and "&lt;script&gt;" in html and "&lt;b&gt;" in html
    assert html.count("0.60)") == 2 and replace(reply, recorded={})._repr_html_() is None


def test_a_judges_means_have_the_intervals_of_scipy():
    model = shared("llama")
    frame = pd.DataFrame(
        {"prompt": [f"Say {n} {n * n}" for n in range(8)], "topic": list("aabbccdd")}
    )
    conditions = {"none": [], "steered": cm.steer(direction(model, 1), 9.0)}
    found = cm.replies(model, frame, conditions, judge=lambda r: sum(r.token_ids), groups="topic")
    scores = np.array([[sum(r.token_ids) for r in replies] for replies in found.values()])
    assert found.table["score"].tolist() == scores.flatten().tolist()
    none, steered = scores.reshape(2, 4, 2).mean(2)
    row = found.means.iloc[1]
    assert (row.low, row.high) == pytest.approx(
        scipy.stats.ttest_1samp(steered, 0).confidence_interval()
    )
    paired = scipy.stats.ttest_rel(steered, none).confidence_interval()
    assert (row.change_low, row.change_high) == pytest.approx(paired)
    never = cm.Replies(found).judged(lambda reply: False).means.iloc[0]
    assert never.high == pytest.approx(
        scipy.stats.binomtest(0, 8).proportion_ci(method="wilson").high
    )


def test_a_judge_that_fails_loses_no_reply():
    model = shared("llama")
    with pytest.raises(cm.CredmechError, match="For reply 0 under 'none'") as raised:
        cm.replies(model, "a", {"none": []}, judge=lambda reply: None)
    assert raised.value.replies["none"][0].text == cm.generate(model, "a")[0]


@pytest.mark.filterwarnings("ignore:Not swept")
def test_steering_is_swept_by_a_judge_beside_its_damage():
    model, plain = shared("llama"), reference.tiny("llama")
    directions = [cm.Direction("blocks.0.hook_resid_post", torch.zeros(model.d_model))]
    directions += [direction(model, 1), direction(model, 2)]
    prompts, ordinary = ["Say 1", "Name a city"], TEXTS[:2]
    found = cm.sweep_steering(
        model, prompts, None, directions, [3, 9], judge=lambda r: sum(r.token_ids), keep=ordinary,
        max_new_tokens=4,
    )  # fmt: skip
    assert found.damage[0].isnan().all() and len(found.table) == 8
    for layer in (1, 2):
        for column, strength in enumerate([3, 9]):
            hooks = [("resid_post", layer, reference.adding(strength * directions[layer].unit))]
            changes = [sum(plain.greedy(p, 4, hooks)) - sum(plain.greedy(p, 4)) for p in prompts]
            assert found.change[layer, column] == np.mean(changes)
            kls = []
            for text in ordinary:
                p, q = (plain.logits(plain.inputs(text), h).log_softmax(-1) for h in ((), hooks))
                kls.append((p.exp() * (p - q)).sum(-1).mean())
            close(found.damage[layer, column], torch.stack(kls).mean())
            rows = found.table.query("layer == @layer and strength == @strength")
            assert (rows["damage"] == float(found.damage[layer, column])).all()
    assert len(found.plot().data) == 2
