import pytest
import torch

import credmech as cm
from credmech.model.reply import read_reply
from tests import reference
from tests.reference import adding
from tests.support import TEXTS, direction, fresh, prompt, shared, taking


def ids(model, prompts, edits=(), **options):
    found = cm.replies(model, prompts, {0: edits}, **{"max_new_tokens": 6, **options})[0]
    return [reply.token_ids for reply in found]


@pytest.mark.parametrize("at", ["cue", "generated", "all", "last"])
def test_the_text_is_the_same_with_and_without_the_kv_cache(at):
    model = shared("gpt_oss")
    prompts, edits = [prompt(model, t) for t in TEXTS], [cm.steer(direction(model, 1), 20.0, at)]
    cached = cm.generate(model, prompts, edits, max_new_tokens=6)
    assert cached == cm.generate(model, prompts, edits, max_new_tokens=6, reuse=False)
    assert cached != cm.generate(model, prompts, max_new_tokens=6)


@pytest.mark.parametrize(("at", "where"), [("last", slice(0, 1)), ("generated", slice(1, None))])
def test_a_one_token_prompt_is_not_a_decode_step(at, where):
    model, plain = shared("qwen2_5_vl"), reference.tiny("qwen2_5_vl")
    d = direction(model, 1)
    assert len(model.tokens("Yes")) == 1
    expected = plain.greedy("Yes", 6, [("resid_post", 1, adding(20 * d.unit, where))])
    assert ids(model, "Yes", cm.steer(d, 20.0, at)) == [expected] != [plain.greedy("Yes", 6)]


@pytest.mark.parametrize("name", ["llama", "olmo3"])
def test_prompts_that_begin_alike_share_their_prefix_whatever_follows(name):
    model, plain = shared(name), reference.tiny(name)
    prompts = [
        cm.Prompt(TEXTS[1] + end)
        for end in ("?", "!", ".", ":", " Is that so?", " No.", " Yes.", " the.")
    ]
    with taking(model, "prefix", *["gaps"] * (name == "llama")):
        assert ids(model, prompts) == [plain.greedy(each, 6) for each in prompts]


def test_rows_that_finish_early_leave_the_others_as_they_were():
    model = fresh("llama")
    prompts = [cm.Prompt(text) for text in TEXTS]
    whole = ids(model, prompts)
    stop = model.hf.generation_config.eos_token_id = whole[0][2]
    found = cm.replies(model, prompts, {0: []}, max_new_tokens=6)[0]
    assert [r.token_ids for r in found] == [w[: w.index(stop)] if stop in w else w for w in whole]
    assert [r.finished for r in found] == [stop in w for w in whole]
    assert not all(r.finished for r in found)


def test_sampling_depends_on_the_seed_alone():
    model = shared("llama")
    prompts, state = [cm.Prompt(text) for text in TEXTS], torch.get_rng_state()
    first = ids(model, prompts, seed=1)
    assert (
        first
        == ids(model, prompts, seed=1, batch_size=1)
        == ids(model, prompts, seed=1, reuse=False)
    )
    assert first != ids(model, prompts, seed=2)
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(cm.CredmechError, match="needs a seed"):
        cm.generate(model, prompts, temperature=0.7)


def test_samples_follow_the_models_distribution():
    plain = reference.tiny("gpt2")
    probability, best = (plain.logits(plain.inputs("Yes"))[-1] / 0.7).softmax(-1).max(-1)
    drawn = ids(shared("gpt2"), ["Yes"] * 1000, seed=0, temperature=0.7, max_new_tokens=1)
    assert drawn.count((int(best),)) / 1000 == pytest.approx(float(probability), abs=0.05)


@pytest.mark.parametrize(
    ("text", "thinking", "answer"),
    [
        ("Paris", False, "Paris"),
        ("<think>Lyon?", True, ""),
        ("<think>Lyon?</think>Paris", False, "Paris"),
    ],
)
def test_a_thought_is_kept_apart_from_the_answer(text, thinking, answer):
    model = shared("qwen3_5")
    asked = model.prompt_encoder.encode(cm.Prompt("Where?"))
    reply = read_reply(model, asked, reference.tiny("qwen3_5").ids(text), frozenset())
    assert (reply.thinking, reply.answer, reply.finished) == (thinking, answer, False)


def test_a_prompts_draws_do_not_depend_on_the_others_in_its_call():
    model = shared("llama")
    prompts = [f"{n} Yes" for n in range(4)]
    whole = ids(model, prompts, seed=0, temperature=50.0)
    chunks = [ids(model, prompts[n : n + 2], seed=0, temperature=50.0) for n in (0, 2)]
    assert (
        whole
        == [*chunks[0], *chunks[1]]
        == ids(model, prompts[::-1], seed=0, temperature=50.0)[::-1]
    )
    # At this temperature a reply is its draws, whatever the prompt.
    assert len({reply[0] for reply in whole}) == 4


@pytest.mark.parametrize(
    ("name", "variables"),
    [("qwen3_5", {"enable_thinking": True}), ("gpt_oss", {"reasoning_effort": "high"})],
)
def test_thinking_that_was_asked_for_is_left_open_in_a_reply_and_closed_for_a_score(
    name, variables
):
    model, question = fresh(name, template_kwargs=variables), cm.Prompt("Name a city.")
    turn = [{"role": "user", "content": question.text}]
    text = model.processor.apply_chat_template(
        turn, tokenize=False, add_generation_prompt=True, **variables
    )
    (reply,) = cm.replies(model, question, {0: []}, max_new_tokens=5)[0]
    assert reply.token_ids == reference.tiny(name).greedy(text, 5)
    assert (reply.thinking, reply.answer == "") == (name == "qwen3_5",) * 2
    assert "".join(model.tokens(question)).endswith(("</think>\n\n", "final<|message|>"))
    assert model.describe()["replies_think"]


def test_a_reply_that_began_in_a_thought_has_what_follows_it_as_its_answer():
    model = fresh("qwen3_5", template_kwargs={"enable_thinking": True})
    asked = model.prompt_encoder.encode(cm.Prompt("Name a city."), to_reply=True)
    ids = model.tokenizer("Parma? No.</think>Paris", add_special_tokens=False)["input_ids"]
    reply = read_reply(model, asked, ids, frozenset())
    assert (reply.thinking, reply.answer) == (False, "Paris")


@pytest.mark.parametrize("cut", [{"top_k": 3}, {"top_p": 0.2}, {"top_k": 6, "top_p": 0.6}])
def test_top_k_and_top_p_sample_what_transformers_generate_would(cut):
    model, plain = shared("llama"), reference.tiny("llama")
    options = {"max_new_tokens": 1, "temperature": 0.5, **cut}
    scores = plain.hf.generate(
        **plain.inputs("Yes"), do_sample=True, output_scores=True, return_dict_in_generate=True,
        **{"top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0} | options,
    ).scores  # fmt: skip
    expected = scores[0][0].softmax(-1)
    drawn = torch.tensor(ids(model, ["Yes"] * 300, seed=0, **options))[:, 0]
    shares = drawn.bincount(minlength=len(expected)) / len(drawn)
    assert (expected > 0).sum() > 1 and (shares > 0).equal(expected > 0)
    assert (shares - expected).abs().max() < 0.1
    assert ids(model, TEXTS, seed=0, **cut) == ids(model, TEXTS, seed=0, batch_size=1, **cut)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"top_p": 0.9}, "needs a seed"), ({"top_p": 90}, "0 to 1"), ({"top_k": 0.5}, "whole number")],
)
def test_a_wrong_top_k_or_top_p_is_named(options, message):
    with pytest.raises(cm.CredmechError, match=message):
        cm.generate(shared("llama"), "Yes", **options)


def test_free_text_gets_short_names_that_differ_in_the_figure():
    start = "A volcano is a mountain that forms where magma rises from "
    texts = [start + end for end in ("below.", "below.", "the mantle.")] + ["Yes"]
    replies = cm.Replies({"none": [cm.Reply(text, (), True, False, text) for text in texts]})
    shares = {bar.name: bar.y[0] for bar in replies.plot().data}
    assert list(shares.values()) == [0.5, 0.25, 0.25]
    assert max(map(len, shares)) <= 40 and "'Yes'" in shares


def test_a_16_bit_head_is_read_anew_in_each_call_of_a_long_reply():
    model = fresh("llama", dtype="bfloat16")
    short, long = (cm.replies(model, "Yes", {0: []}, max_new_tokens=n)[0][0] for n in (4, 12))
    assert long.token_ids[:4] == short.token_ids
    model.hf.lm_head.weight.data[long.token_ids[1]] = 0
    assert cm.replies(model, "Yes", {0: []}, max_new_tokens=12)[0][0].token_ids != long.token_ids
