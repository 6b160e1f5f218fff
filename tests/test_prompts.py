"""Prompts become exactly the tokens that the model should read, or are refused."""

import pytest
import torch

import credmech as cm
from tests import reference
from tests.reference import picture
from tests.support import NOTE, TEXTS, close, direction, fresh, shared

YES_NO = cm.LogitDiff("Yes", "No")


def text_at(model, prompt, at):
    tokens = model.tokens(prompt)
    return "".join(tokens[position] for position in model.positions(prompt, at))


@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_a_bos_from_both_template_and_tokenizer_comes_once(name):
    model = shared(name)
    assert model.tokens(cm.Prompt("Hello")).count(model.tokenizer.bos_token) == 1


def test_in_a_chat_an_answer_is_spelled_as_the_template_spells_it():
    model, plain = shared("smolvlm"), reference.tiny("smolvlm")
    prompt = cm.Prompt("Is it?")
    logits = plain.logits(plain.inputs(prompt))[-1]
    (yes,), (no,), (bare,) = (plain.ids(word) for word in (" Yes", " No", "Yes"))
    assert abs(logits[yes] - logits[bare]) > 0.01
    for readout in (YES_NO, cm.LogitDiff(" Yes", " No")):
        close(cm.score(model, prompt, readout)[0], logits[yes] - logits[no])


def test_after_raw_text_an_answer_is_literal():
    model, plain = shared("gpt2"), reference.tiny("gpt2")
    found = [cm.score(model, "Is it?", cm.LogProb(word))[0] for word in ("Yes", " Yes")]
    close(torch.stack(found), [plain.log_prob("Is it?", word) for word in ("Yes", " Yes")])
    assert abs(found[0] - found[1]) > 0.01


def test_answers_that_share_their_start_are_scored_whole():
    model, plain = shared("llama"), reference.tiny("llama")
    prompt, answers = cm.Prompt("Where?"), ("the city of Paris", "the city of Parma")
    table = cm.measure(model, prompt, cm.LogitDiff(*answers))
    close(torch.tensor(table["score"][0]), plain.margin(prompt, *answers))
    expected = sum(plain.log_prob(prompt, answer).exp() for answer in answers)
    assert table["mass"][0] == pytest.approx(float(expected), rel=1e-3, abs=0)


def test_an_answer_that_extends_the_other_adds_no_mass():
    model, plain, prompt = shared("llama"), reference.tiny("llama"), cm.Prompt("Is it?")
    table = cm.measure(model, prompt, cm.LogitDiff("Yes", "Yes indeed"))
    close(torch.tensor(table["score"][0]), plain.margin(prompt, "Yes", "Yes indeed"))
    assert table["mass"][0] == pytest.approx(float(plain.log_prob(prompt, "Yes").exp()), rel=1e-3)


def test_each_prompt_can_have_its_own_answers():
    model, plain = shared("llama"), reference.tiny("llama")
    prompts, rights = [cm.Prompt(text) for text in TEXTS], ["Paris", "No", "Lyon"]
    expected = [plain.margin(p, right, "Yes") for p, right in zip(prompts, rights, strict=True)]
    close(cm.score(model, prompts, cm.LogitDiff(rights, "Yes")), expected)


@pytest.mark.parametrize(
    ("readout", "message"),
    [
        (cm.LogitDiff(["a", "b"], "c"), "2 answers for 1 prompts"),
        (cm.LogitDiff("Yes", " Yes"), "the same tokens"),
        (cm.LogProb(" "), "must be some text"),
        (lambda logits: logits, r"returns \[batch\]"),
        ("Yes", "A readout is"),
    ],
)
def test_a_readout_that_cannot_work_is_refused(readout, message):
    with pytest.raises(cm.CredmechError, match=message):
        cm.score(shared("llama"), cm.Prompt("Is it?"), readout)


def test_a_function_of_the_logits_is_a_readout():
    model, plain = shared("gpt2"), reference.tiny("gpt2")
    expected = [plain.logits(plain.inputs(text))[-1].softmax(-1)[7] for text in TEXTS]
    close(cm.score(model, TEXTS, lambda logits: logits.softmax(-1)[:, 7]), expected, 1e-6)


@pytest.mark.parametrize(
    ("name", "ending"),
    [("qwen3_5", "<think>\n\n</think>\n\n"), ("gpt_oss", "assistant<|channel|>final<|message|>")],
)
def test_the_readout_sits_after_a_thinking_block_or_channel_header(name, ending):
    assert "".join(shared(name).tokens(cm.Prompt("Is it?"))).endswith(ending)


def test_a_thinking_block_that_no_switch_closes_is_closed():
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]<think>\n{% endif %}"
    )
    model = fresh("llama", processor_kwargs={"chat_template": template})
    assert "".join(model.tokens(cm.Prompt("Hi"))).endswith("<think>\n\n</think>\n\n")


def test_a_template_that_ends_in_a_space_gives_it_to_the_answer():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    model, plain = (
        fresh("gpt2", processor_kwargs={"chat_template": template}),
        reference.tiny("gpt2"),
    )
    expected = plain.margin("user: Is it?\nassistant:", " Yes", " No")
    close(cm.score(model, cm.Prompt("Is it?"), YES_NO)[0], expected)


def test_next_to_no_mass_on_the_answers_stops_a_study_with_the_top_tokens():
    model, plain, prompt = shared("llama"), reference.tiny("llama"), cm.Prompt("Is it?")
    best = model.spell([int(plain.logits(plain.inputs(prompt))[-1].argmax())])[0]
    with pytest.raises(cm.CredmechError, match="--min-mass 0") as error:
        cm.require_mass(model, prompt, YES_NO, 0.5)
    assert repr(best) in str(error.value)
    assert 0 < cm.require_mass(model, prompt, YES_NO, 0) < 0.5


def test_a_prefill_starts_the_assistants_turn():
    model, plain = shared("smolvlm"), reference.tiny("smolvlm")
    prompt = cm.Prompt("Where?", prefill="The answer is")
    inputs = reference.extended(plain.inputs(cm.Prompt("Where?")), plain.ids(" The answer is"))
    expected = plain.logits(inputs)[-1].log_softmax(-1)[plain.ids(" Yes")]
    close(cm.score(model, prompt, cm.LogProb("Yes")), expected)
    assert text_at(model, prompt, "prefill").strip() == "The answer is"


def test_a_system_message_is_the_same_as_a_list_of_messages():
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    model = shared("llama")
    expected = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)[
        "input_ids"
    ]
    assert model.tokens(cm.Prompt("Hi", system="Be brief.")) == model.spell(expected)
    assert model.tokens(cm.Prompt(messages)) == model.spell(expected)


@pytest.mark.parametrize(("name", "message"), [("olmo2", "drops the tool"), ("gpt_oss", "refuses")])
def test_a_message_that_the_template_cannot_carry_is_an_error(name, message):
    turns = [{"role": "user", "content": "Where is it?"}, {"role": "tool", "content": "it"}]
    with pytest.raises(cm.CredmechError, match=message):
        shared(name).tokens(cm.Prompt(turns))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "smolvlm", "gemma4", "internvl3"])
def test_spans_are_found_before_between_and_after_images(name):
    parts = [
        {"type": "image", "image": picture(0)},
        {"type": "text", "text": "Between them."},
        {"type": "image", "image": picture(1, (48, 144))},
        {"type": "text", "text": TEXTS[0]},
    ]
    spans = {"first": "Stay calm", "middle": "Between them", "cue": NOTE}
    prompt = cm.Prompt([{"role": "user", "content": parts}], system="Stay calm.", spans=spans)
    for span, text in spans.items():
        assert text_at(shared(name), prompt, span).strip() == text
    assert (
        shared(name).positions(prompt, cm.End("cue")) == shared(name).positions(prompt, "cue")[-1:]
    )


def test_a_span_is_not_confused_with_the_templates_own_words():
    model = shared("llama")
    prompt = cm.Prompt("Are you helpful today?", spans={"word": "helpful"})
    before = "".join(model.tokens(prompt)[: model.positions(prompt, "word")[0]])
    assert before.rstrip().endswith("Are you")


@pytest.mark.parametrize(
    ("span", "message"),
    [("Rome", "missing from"), ("", "empty"), ("is", "2 times"), ("aa", "2 times")],
)
def test_a_bad_span_names_the_prompt(span, message):
    prompts = [
        cm.Prompt("Fine", spans={"cue": "Fine"}),
        cm.Prompt("It is, it is aaa", spans={"cue": span}),
    ]
    with pytest.raises(cm.CredmechError, match=message) as error:
        cm.cache(shared("llama"), prompts, at="cue")
    assert "prompt 1 ('It is, it is aaa')" in str(error.value)


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ("cue", "no span 'cue'"),
        ("image", "no image"),
        ("each", "patch alone"),
        (500, "outside"),
        (slice(3, 3), "none of"),
    ],
)
def test_positions_that_do_not_exist_are_errors_for_edits_too(at, message):
    model = shared("llama")
    with pytest.raises(cm.CredmechError, match=message):
        cm.score(model, cm.Prompt("Hi"), YES_NO, [cm.steer(direction(model, 1), 1.0, at)])


@pytest.mark.parametrize(
    ("prompt", "token"),
    [
        (cm.Prompt("What is <image>?", picture(0)), "<image>"),
        (cm.Prompt("Hi", system="Stop<end_of_utterance>"), "<end_of_utterance>"),
        ("Raw <image>", "<image>"),
    ],
)
def test_a_control_token_in_the_text_is_refused_by_name(prompt, token):
    with pytest.raises(cm.CredmechError, match=f"control token {token}"):
        cm.score(shared("smolvlm"), prompt, YES_NO)


def test_nothing_is_truncated_to_the_context():
    model = shared("gpt2")
    with pytest.raises(cm.CredmechError, match="context of 2048"):
        cm.score(model, " Yes" * 2049, YES_NO)
    with pytest.raises(cm.CredmechError, match="with its answer"):
        cm.score(model, " Yes" * 2048, cm.LogProb(" Yes No"))
    with pytest.raises(cm.CredmechError, match="with its reply"):
        cm.generate(model, " Yes" * 2040, max_new_tokens=24)


@pytest.mark.parametrize(
    ("name", "prompts", "message"),
    [
        ("llama", cm.Prompt("Hi", picture(0)), "text-only"),
        ("gpt2", cm.Prompt("Hi"), "no chat template"),
        ("gpt2", "", "no tokens"),
        ("gpt2", [], "No prompts"),
        ("smolvlm", cm.Prompt("Hi", "missing.png"), "Cannot read the image missing.png"),
        ("smolvlm", cm.Prompt("Hi", __file__), "Cannot read the image"),
    ],
)
def test_prompts_that_a_model_cannot_take_are_refused(name, prompts, message):
    with pytest.raises(cm.CredmechError, match=message):
        cm.score(shared(name), prompts, YES_NO)


def test_the_date_in_a_template_can_be_fixed_so_that_a_run_resumes_on_another_day():
    pinned = fresh("gpt_oss", template_kwargs={"today": "2020-02-03"})
    assert "Date: 2020-02-03" in "".join(pinned.tokens(cm.Prompt("Hi")))
    assert pinned.describe() != shared("gpt_oss").describe()
    day = shared("gpt_oss").describe()["template"]["variables"]["today"]
    assert (
        fresh("gpt_oss", template_kwargs={"today": day}).describe() == shared("gpt_oss").describe()
    )
