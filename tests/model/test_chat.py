"""The template decides what the model reads: fields, variables, named templates and marks."""

import json
import shutil
from functools import cache
from importlib.resources import files

import pandas as pd
import pytest
import transformers

import credmech as cm
from credmech.engine import Work
from tests.model.pieces import reciting
from tests.model.published import PUBLISHED
from tests.reference import picture
from tests.support import fresh, shared
from tests.tiny import checkpoint
from tests.tiny.tokenizer import make_tokenizer

ASK = {"role": "user", "content": "Where?"}
AGAIN = {"role": "user", "content": "Sure?"}
TOOLS = [{"type": "function", "function": {"name": "open_atlas", "parameters": {}}}]


def chatml(turn="{{ m.content }}", opening="", first=""):
    return (
        first + "{% for m in messages %}<|{{ m.role }}|>" + turn + "<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>" + opening + "{% endif %}"
    )


@cache
def published(name):
    return PUBLISHED[name].read_text("utf-8")


def speaking(template, script=("<|end|>",), special=(), **variables):
    """A model whose every reply is the script, in which each piece is one token."""
    pieces = [piece for piece in script if piece not in special]
    tokenizer = make_tokenizer(["<eos>", *special], markers=pieces, eos_token="<eos>")
    tokenizer.chat_template = template
    hf = reciting(tokenizer, tokenizer.convert_tokens_to_ids([*script, "<eos>"]))
    return cm.wrap(hf, tokenizer, template_kwargs=variables)


def text(model, *args, **kwargs):
    return model.tokenizer.decode(model.prompt_encoder.encode(cm.Prompt(*args, **kwargs)).ids)


def theirs(model, messages, **options):
    options = options or {"add_generation_prompt": True}
    return model.processor.apply_chat_template(messages, tokenize=False, **options)


def reply_of(model, prompt, max_new_tokens=12):
    table = cm.replies(model, prompt, {0: []}, max_new_tokens=max_new_tokens).table
    return tuple(table.loc[0, ["thought", "answer", "thinking"]])


def call(name, arguments):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, **fields):
    return {"role": "assistant", "content": None, "tool_calls": list(calls), **fields}


@pytest.mark.parametrize(
    ("name", "messages", "cause"),
    [
        ("smollm2", [ASK, {"role": "assistant", "contnet": "Rome"}, AGAIN], "'contnet'"),
        ("smollm2", [ASK, {"role": "assistant", "contnet": "Rome"}], "'contnet'"),
        ("smollm2", [{**ASK, "name": "Ann"}], "'name' from the user"),
        ("qwen3", [{**ASK, "reasoning_content": "Hm"}], "'reasoning_content' from the user"),
        ("qwen3", [{**ASK, "content": [{"type": "text", "text": "a", "lang": "it"}]}], "'lang'"),
        ("gptoss", [ASK, calling(call("a", {}), call("b", {}))], "'tool_calls'"),
        ("llama3_1", [ASK, calling(call("a", {}), content="Wait.")], "assistant message's content"),
        ("llama3_1", [ASK, calling(call("a", '{"q": 1}'))], "JSON a second time"),
        ("mistral_7b_v0_3", [ASK, calling(call("short", {}))], "length 9"),
        ("smollm2", [{"role": "assistant", "content": "Rome"}], "refuses"),
    ],
)
def test_what_the_template_would_drop_or_garble_is_named(name, messages, cause):
    with pytest.raises(cm.CredmechError, match=f"prompt 0 .*{cause}"):
        text(speaking(published(name)), messages)


def test_a_users_message_needs_content():
    with pytest.raises(cm.CredmechError, match="no 'content'.*contnet"):
        cm.Prompt([{"role": "user", "contnet": "Where?"}])


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4_v4"])
def test_an_agents_transcript_may_hold_ids_empty_fields_and_thoughts_that_are_stripped(name):
    thought = {"reasoning": "Look it up.", "reasoning_content": "Look it up."}
    result = {"role": "tool", "tool_call_id": "atlas", "name": "atlas", "content": "Rome"}
    answer = {"role": "assistant", "content": "Rome.", "refusal": None, "annotations": []}
    step = [calling(call("atlas", {"page": 3}), content="", **thought), result]
    messages = [ASK, *step, {**answer, **thought}, AGAIN, *step]
    model = speaking(published(name))
    right = theirs(model, messages)
    assert right.count("Look it up.") == 1 and text(model, messages).startswith(right)


def test_arguments_as_a_json_string_are_read_where_the_template_wants_them():
    model = speaking(published("deepseekv3_v4"))
    messages = [ASK, calling(call("atlas", '{"page": 3}'), content="")]
    assert text(model, messages) == theirs(model, messages, add_generation_prompt=False)


def test_a_field_that_the_template_prints_is_read():
    model = speaking(chatml("{{ m.name }}: {{ m.content }}"))
    messages = [{**ASK, "name": "Ann"}]
    assert text(model, messages).startswith(theirs(model, messages))


def test_a_shape_that_passed_does_not_excuse_another():
    model = speaking(published("smollm2"))
    assert "Where?" in text(model, [ASK, {"role": "assistant", "content": "", "thinking": ""}])
    with pytest.raises(cm.CredmechError, match="'thinking'"):
        text(model, [ASK, {"role": "assistant", "content": "", "thinking": "Hm"}])


def test_a_template_that_reacts_to_the_text_is_asked_about_each_prompt():
    turn = "{{ '#' if m.role == 'assistant' and not plain }}{{ m.content }}"
    first = "{% set plain = 'plain' in messages[0].content %}"
    model = speaking(chatml(turn, "{{ '>' if plain }}", first))
    assert text(model, "Be bold").endswith("<|assistant|>#")
    assert text(model, "Be plain").endswith("<|assistant|>>")


def test_an_answer_is_scored_after_a_thought_that_was_given():
    model = speaking(published("qwen3_5_think"))
    thought = {"role": "assistant", "reasoning_content": "It is Rome", "content": ""}
    assert text(model, [ASK, thought]).endswith("<think>\nIt is Rome\n</think>\n\n")
    messages = [ASK, {**thought, "content": "It is "}]
    assert text(model, messages) == theirs(model, messages, continue_final_message=True)
    prompt = cm.Prompt(messages)
    assert model.positions(prompt, "prefill") == list(range(len(model.tokens(prompt))))[-3:]


def test_a_span_is_in_the_content_and_not_in_a_thought_that_repeats_it():
    model = speaking(published("qwen3"))
    last = {"role": "assistant", "reasoning_content": "Lyon", "content": "Lyon it is"}
    prompt = cm.Prompt([ASK, last], spans={"city": "Lyon"})
    assert "".join(model.tokens(prompt)[model.positions(prompt, "city")[0] :]) == "Lyon it is"


@pytest.mark.parametrize("name", ["gemma4_v6", "gemma4_v10"])
def test_a_system_message_beside_an_image_stays_a_str(name, monkeypatch):
    model = shared("gemma4")
    monkeypatch.setattr(model.processor, "chat_template", published(name))
    assert "system\nBe brief.<turn|>" in text(model, "Where?", picture(0), system="Be brief.")


@pytest.mark.parametrize(
    ("name", "prefill", "ending"),
    [
        ("qwen3", "<think>\nSo", "assistant\n<think>\nSo"),
        ("deepseek_r1_distill", "<think>\nSo", "<｜Assistant｜><think>\nSo"),
        ("deepseek_r1_distill", "So</think>It", "<｜Assistant｜><think>\nSo</think>It"),
        ("glm5", "<think>So</think>It", "<|assistant|><think>So</think>It"),
        ("gemma4_v10", "<|channel>thought\nSo", "model\n<|channel>thought\nSo"),
        ("gptoss", "<|channel|>analysis<|message|>So", "assistant<|channel|>analysis<|message|>So"),
    ],
)
def test_a_prefill_with_a_thought_replaces_the_empty_one(name, prefill, ending):
    assert text(speaking(published(name)), "Where?", prefill=prefill).endswith(ending)


def test_a_reply_goes_on_with_the_thought_that_a_prefill_or_raw_text_opened():
    model = speaking(published("qwen3"), [" Lyon", "</think>", "Paris"])
    opened = "<think>\n" + "It could be any of the cities that I know of. " * 2 + "Not"
    for prompt in (cm.Prompt("Where?", prefill=opened), opened):
        assert reply_of(model, prompt, 1) == ("Lyon", "", True)
        assert reply_of(model, prompt) == ("Lyon", "Paris", False)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("[THINK]", "[/THINK]"),
        ("<seed:think>", "</seed:think>"),
        ("<|START_THINKING|>", "<|END_THINKING|>"),
        ("◁ponder▷", "◁done▷"),
    ],
)
def test_the_marks_of_a_thought_are_learnt_from_the_template(start, end, special):
    turn = "{% if m.thinking %}" + start + "{{ m.thinking }}" + end + "{% endif %}{{ m.content }}"
    marks = [start, end] * special
    model = speaking(chatml(turn), [start, "Lyon", end, "Paris"], marks)
    assert reply_of(model, cm.Prompt("Where?")) == ("Lyon", "Paris", False)
    assert reply_of(model, cm.Prompt("Where?"), 2) == ("Lyon", "", True)
    model.tokenizer.chat_template = chatml(turn, opening=start)
    assert text(model, "Where?").endswith(start + end)


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("olmo3_think", ["Lyon", "</think>"]),
        ("qwen3_thinking_2507", ["Lyon", "</think>"]),
        ("gemma4_v6", ["<|channel>thought\n", "Lyon", "<channel|>"]),
        ("inkling", ["<|content_thinking|>", "Lyon", "<|end_message|>", "<|content_text|>"]),
        (
            "gptoss",
            ["<|channel|>analysis<|message|>", "Lyon", "<|end|>", "<|channel|>final<|message|>"],
        ),
    ],
)
def test_a_model_can_be_let_to_think_and_its_reply_says_so(name, script):
    model = speaking(published(name), [*script, "Paris"], enable_thinking=True)
    assert reply_of(model, cm.Prompt("Where?")) == ("Lyon", "Paris", False)
    assert model.thinks is True
    model = speaking(published(name), ["Paris"])
    assert reply_of(model, cm.Prompt("Where?")) == ("", "Paris", False)
    assert model.thinks is False


def test_a_mark_that_a_question_mentions_opens_no_thought():
    model = speaking(published("smollm2"), ["Paris"])
    assert reply_of(model, cm.Prompt("What is <think>")) == ("", "Paris", False)
    assert model.thinks is None


def test_a_thought_that_opens_after_a_tool_result_is_closed_for_a_score():
    model = speaking(published("gemma4_v10"), enable_thinking=True)
    messages = [ASK, calling(call("atlas", {})), {"role": "tool", "content": "Rome"}]
    opening = theirs(model, messages, add_generation_prompt=True, enable_thinking=True)
    assert opening.endswith("<|channel>thought\n")
    assert text(model, messages) == opening + "\n<channel|>"


def test_an_effort_that_was_asked_for_is_not_switched_off():
    model = speaking(published("glm5_2"), reasoning_effort="high")
    ids = model.prompt_encoder.encode(cm.Prompt("Where?"), to_reply=True).ids
    right = theirs(model, [ASK], add_generation_prompt=True, reasoning_effort="high")
    assert model.tokenizer.decode(ids) == right and right.endswith("<think>")


@pytest.mark.parametrize(
    ("name", "variables", "cause"),
    [
        ("qwen3", {"thinking": True}, "no variable 'thinking'. It has: enable_thinking, tools"),
        ("lfm3_v2", {"thinking": True}, "no variable 'thinking'"),  # A local of that template.
        ("deepseekv3_v5", {"enable_thinking": True}, "It has: thinking"),
        ("smollm2", {"enable_thinking": True}, "no variable 'enable_thinking'"),
        ("phi4_mini", {"tools": TOOLS}, "no variable 'tools'"),  # It reads message["tools"].
        ("qwen3", {"add_generation_prompt": False}, "no variable"),
        ("qwen3", {"enable_thinking": "False"}, "True or False"),
    ],
)
def test_a_variable_that_the_template_does_not_take_is_refused(name, variables, cause):
    with pytest.raises(cm.CredmechError, match=cause):
        speaking(published(name), **variables)


def test_tools_choose_the_template_for_them_and_are_never_dropped():
    listing = "{% for tool in tools %}Use {{ tool.function.name }}.{% endfor %}"
    named = {"default": chatml(), "tool_use": chatml(first=listing)}
    model = speaking(named, tools=TOOLS)
    assert text(model, [ASK]) == theirs(model, [ASK], add_generation_prompt=True, tools=TOOLS)
    assert text(speaking(named), [ASK]) == theirs(model, [ASK])
    with pytest.raises(cm.CredmechError, match="drops the tools"):
        text(speaking(published("smollm3"), tools=TOOLS), "Hi", system="/system_override")


def test_a_function_as_a_tool_is_recorded_by_its_schema():
    def open_atlas():
        """Open the atlas."""

    model = speaking(published("qwen2_5"), tools=[open_atlas])
    right = theirs(model, [ASK], add_generation_prompt=True, tools=[open_atlas])
    assert text(model, [ASK]) == right
    assert model.describe()["template"]["variables"]["tools"][0]["type"] == "function"
    with pytest.raises(cm.CredmechError, match="no docstring"):
        speaking(published("qwen2_5"), tools=[lambda: None])


def test_a_template_that_is_set_after_loading_is_the_one_in_force():
    model = speaking({"default": chatml()})
    before = model.describe()["template"]
    model.tokenizer.chat_template["default"] = chatml(first="Now:")
    assert text(model, [ASK]) == theirs(model, [ASK]) and model.describe()["template"] != before
    model.tokenizer.chat_template = "{% broken"
    assert model.tokens("Yes") == ["Yes"]
    with pytest.raises(cm.CredmechError, match="unknown tag"):
        text(model, [ASK])


def test_a_tokenizers_new_template_is_not_ignored_for_the_processors():
    model = fresh("smolvlm")
    model.tokenizer.chat_template = chatml()
    with pytest.raises(cm.CredmechError, match="model.processor.chat_template"):
        text(model, [ASK])
    model.processor.chat_template = chatml()
    assert text(model, [ASK]) == theirs(model, [ASK])


def test_an_added_token_is_text_unless_it_is_special_or_the_templates():
    model = speaking(chatml(), ["<b>", "[1]", "<|end|>", "<|system|>"])
    assert "<b>" in model.tokens(cm.Prompt("Is <b>it</b> so [1]?"))
    model.tokenizer.add_special_tokens({"extra_special_tokens": ["<late>"]})
    for token in ("<|end|>", "<|system|>", "<eos>", "<late>"):
        with pytest.raises(cm.CredmechError, match="control token") as error:
            text(model, f"Is <b>it {token}")
        assert f"token {token}," in str(error.value)


def test_an_image_placeholder_in_a_tool_call_is_refused():
    model = shared("gemma4")
    with pytest.raises(cm.CredmechError, match="control token"):
        text(model, [ASK, calling(call("atlas", {"q": "<|image|>"}))])


def test_mistral_loads_with_its_template_beside_mistral_common(tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "mistral")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    expected = cm.load(folder).tokens(cm.Prompt("Where?"))
    shutil.copy(files("mistral_common") / "data/tekken_240911.json", folder / "tekken.json")
    model = cm.load(folder)
    assert model.tokens(cm.Prompt("Where?")) == expected
    with pytest.raises(cm.CredmechError, match="mistral_format=False"):
        cm.wrap(model.hf, transformers.AutoTokenizer.from_pretrained(folder))


def tool_chat(result, query="atlas"):
    call = {"type": "function", "function": {"name": "look_up", "arguments": {"query": query}}}
    asked = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [ASK, asked, {"role": "tool", "content": result}]


@pytest.mark.parametrize("name", ["llama3_1", "gptoss"])
def test_a_tools_result_may_be_a_dict(name):
    model, messages = speaking(published(name)), tool_chat({"capital": "Lyon"})
    assert '{"capital": "Lyon"}' in theirs(model, messages)
    assert text(model, messages).startswith(theirs(model, messages))
    prompt = cm.Prompt(messages, spans={"claim": '"capital": "Lyon"'})
    tokens = model.tokens(prompt)
    assert "".join(tokens[n] for n in model.positions(prompt, "claim")) == '"capital": "Lyon"'


def test_a_chat_with_tools_is_the_same_after_parquet(tmp_path):
    model, messages = speaking(published("qwen3")), tool_chat("Lyon")
    pd.DataFrame({"messages": [messages]}).to_parquet(tmp_path / "chats.parquet")
    (read,) = pd.read_parquet(tmp_path / "chats.parquet")["messages"]
    assert text(model, read) == theirs(
        model, messages, add_generation_prompt=True, enable_thinking=False
    )


@pytest.mark.parametrize("piece", ["Surely", "atlas"])
def test_a_span_may_lie_in_a_thought_or_a_tool_call(piece):
    model = speaking(published("qwen3"))
    last = {"role": "assistant", "reasoning_content": "Surely Lyon.", "content": ""}
    prompt = cm.Prompt([*tool_chat("Lyon"), last], spans={"piece": piece})
    tokens = model.tokens(prompt)
    assert "".join(tokens[n] for n in model.positions(prompt, "piece")) == piece


def test_prompts_that_differ_only_in_a_tool_call_are_different_prompts():
    model = speaking(published("qwen3"))
    prompts = [cm.Prompt(tool_chat("Lyon", query)) for query in ("a", "b", "b")]
    assert Work(model, None, prompts).n_distinct == 2


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5"])
@pytest.mark.parametrize("calls", [False, True])
def test_a_prefill_after_the_assistants_own_turn_begins_another(name, calls):
    model = speaking(published(name))
    earlier = tool_chat("")[1] if calls else {"role": "assistant", "content": "Let me check."}
    messages = [ASK, earlier, {"role": "assistant", "content": "The answer is"}]
    expected = theirs(model, messages, continue_final_message=True)
    assert text(model, messages) == text(model, messages[:2], prefill="The answer is") == expected
