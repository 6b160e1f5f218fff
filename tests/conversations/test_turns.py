"""Turns, thoughts and tool calls as positions, and a prompt's own tools."""

import json
import re
from collections import Counter

import pytest
import torch

import credmech as cm
from credmech.positions import at_from_json, at_to_json
from tests import reference
from tests.model.published import PUBLISHED
from tests.reference import picture
from tests.support import close, direction, fresh, shared
from tests.tiny import FAMILIES

CLAIM = "The capital is Lyon."
CITIES = cm.LogitDiff("Paris", "Parma")


def search(query: str) -> str:
    """Search the web.

    Args:
        query: What to look for.
    """


def call(number, **arguments):
    function = {"name": "search", "arguments": arguments}
    calls = [{"id": f"abcd1234{number}", "type": "function", "function": function}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(number, content=CLAIM):
    return {
        "role": "tool",
        "tool_call_id": f"abcd1234{number}",
        "name": "search",
        "content": content,
    }


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def with_template(name, family="llama", **options):
    model = fresh(family, **options)
    model.prompt_encoder.context = None
    model.processor.chat_template = PUBLISHED[name].read_text("utf-8")
    return model


def text_at(model, prompt, at):
    tokens = model.tokens(prompt)
    return "".join(tokens[position] for position in model.positions(prompt, at))


def nth_occurrence(model, prompt, text, n):
    """The tokens over the n-th occurrence of a text, from the decoded tokens alone."""
    tokens = model.tokens(prompt)
    match = list(re.finditer(re.escape(text), "".join(tokens)))[n]
    ends = torch.tensor(list(map(len, tokens))).cumsum(0).tolist()
    bounds = enumerate(zip([0, *ends], ends, strict=False))
    return [index for index, (start, end) in bounds if start < match.end() and end > match.start()]


PLAIN = [say("user", CLAIM), say("assistant", f" {CLAIM}\n"), say("user", CLAIM)]
TOOLS = [say("user", CLAIM), call(0, q="xFirst"), result(0), call(1, q="xSecond", top=3), result(1)]
THOUGHT = [say("user", CLAIM), say("assistant", CLAIM, reasoning_content=CLAIM)]
CASES = {
    "an earlier question": (PLAIN, cm.Turn("user", 0), 0),
    "an answer": (PLAIN, cm.Turn("assistant"), 1),
    "the last question": (PLAIN, cm.Turn("user", -1), 2),
    "a system message": ([say("system", CLAIM), say("user", "Why?")], cm.Turn("system"), 0),
    "the first result": (TOOLS, cm.Turn("tool", 0), -2),
    "the last result": (TOOLS, cm.Turn("tool", -1), -1),
    "a thought": (THOUGHT, "thinking", 1),
    "the answer after a thought": (THOUGHT, cm.Turn("assistant", -1), 2),
}


@pytest.mark.slow
def test_positions_are_found_in_every_published_template_that_renders_the_chat():
    model, found = fresh("llama", template_kwargs={}), Counter()
    model.prompt_encoder.context = None
    for name, path in PUBLISHED.items():
        model.processor.chat_template = path.read_text("utf-8")
        for case, (messages, at, n) in CASES.items():
            prompt = cm.Prompt(messages)
            try:
                model.tokens(prompt)
            except cm.CredmechError:
                continue
            assert model.positions(prompt, at) == nth_occurrence(model, prompt, CLAIM, n), (
                name,
                case,
            )
            found[case] += 1
            if case == "the last result":
                arguments = text_at(model, prompt, cm.Turn("assistant", -1, part="arguments"))
                assert re.fullmatch(r"(?s)\W?q\b.*xSecond.*top.*3\W{0,2}", arguments), name
                assert "search" not in arguments and "xFirst" not in arguments, name
    least = {"an answer": 220, "a system message": 216, "the last result": 149, "a thought": 90}
    assert all(found[case] >= count for case, count in least.items()), found


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "gpt2"])
def test_a_turn_is_edited_and_attended_to_as_its_tokens_are(name):
    model = shared(name)
    prompt, at = cm.Prompt(PLAIN), cm.Turn("assistant", 0)
    positions, push = nth_occurrence(model, prompt, CLAIM, 1), direction(model, 1)
    assert model.positions(prompt, at) == positions
    assert model.positions(prompt, cm.End(at)) == positions[-1:]
    ids = torch.tensor([model.prompt_encoder.encode(prompt).ids])
    hooks = [("resid_post", 1, reference.adding(5 * push.unit, positions))]
    expected = reference.tiny(name).logits({"input_ids": ids}, hooks)[-1:]
    close(cm.logits(model, prompt, cm.steer(push, 5.0, at)), expected, 3e-4)
    assert cm.attention(model, prompt, keys=at).keys == [positions]


def test_a_span_names_its_turn_where_the_text_repeats():
    model = shared("qwen3_5")
    with pytest.raises(cm.CredmechError, match=r"occurs 3 times.*Turn\(role"):
        model.tokens(cm.Prompt(TOOLS, spans={"city": "Lyon"}))
    spans = {"city": cm.Turn("tool", 0, text="Lyon"), "result": cm.Turn("tool", -1)}
    prompt = cm.Prompt(TOOLS, spans=spans)
    assert model.positions(prompt, "city") == nth_occurrence(model, prompt, "Lyon", 1)
    assert model.positions(prompt, "result") == nth_occurrence(model, prompt, CLAIM, 2)
    with pytest.raises(cm.CredmechError, match="occurs 2 times"):
        model.positions(prompt, cm.Turn("tool", text="Lyon"))


def test_results_that_a_template_escapes_or_that_are_mappings_are_found():
    model, said = shared("gpt_oss"), 'He said "Lyon".\nReally.'
    prompt = cm.Prompt([*TOOLS[:2], result(0, said), call(1, q="x"), result(1, {"city": "Nice"})])
    assert json.dumps(said)[1:-1] in text_at(model, prompt, cm.Turn("tool", 0))
    assert '\\"Lyon\\"' in text_at(model, prompt, cm.Turn("tool", 0, text='"Lyon"'))
    assert text_at(model, prompt, cm.Turn("tool", 1)).strip('{}"') == 'city": "Nice'


def test_a_thought_is_the_same_in_a_field_in_the_content_and_in_a_prefill():
    model = with_template("qwen3")
    in_field = [say("user", "Why?"), say("assistant", "Because.", reasoning_content=CLAIM)]
    inline = f"<think>\n{CLAIM}\n</think>\n\nBecause."
    for prompt in (cm.Prompt(in_field), cm.Prompt("Why?", prefill=inline)):
        assert text_at(model, prompt, "thinking") == CLAIM
        assert text_at(model, prompt, cm.Turn("assistant", 0, part="thinking")) == CLAIM
        assert text_at(model, prompt, cm.Turn("assistant")) == "Because."
    assert text_at(model, cm.Prompt("Why?", prefill=f"<think>\n{CLAIM}"), "thinking") == CLAIM
    # A user only mentions the marks, and the template drops an earlier thought.
    for prompt in (cm.Prompt("Is think a tag?"), cm.Prompt([*in_field, say("user", "So?")])):
        with pytest.raises(cm.CredmechError, match="found no thought"):
            model.positions(prompt, "thinking")


def test_a_mark_that_is_only_mentioned_opens_no_thought():
    model, text = with_template("qwen3"), "Use the <think> tag first"
    prompt = cm.Prompt([say("user", "How?"), say("assistant", text), say("user", "So?")])
    assert text_at(model, prompt, cm.Turn("assistant")) == text


def test_a_span_of_ones_own_may_be_called_thinking():
    model = shared("llama")
    assert text_at(model, cm.Prompt("a b", spans={"thinking": "a"}), "thinking") == "a"


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl", "gemma4"])
def test_a_turn_has_its_own_images_and_is_found_between_others(name):
    model = shared(name)

    def showing(seed):
        return say(
            "user", [{"type": "image", "image": picture(seed)}, {"type": "text", "text": "Yes"}]
        )

    prompt = cm.Prompt(
        [showing(0), say("assistant", "Yes"), showing(1), say("assistant", "Yes"), showing(2)]
    )
    text = nth_occurrence(model, prompt, "Yes", 2)
    assert (
        model.positions(prompt, cm.Turn("user", 1))
        == model.positions(prompt, cm.Region(image=1)) + text
    )
    assert model.positions(prompt, cm.Turn("assistant", 1)) == nth_occurrence(
        model, prompt, "Yes", 3
    )


@pytest.mark.parametrize("site", ["resid_post", "vision.resid_post"])
def test_each_prompt_is_patched_in_its_own_region(site, tmp_path):
    model, boxes = shared("qwen2_5_vl"), [(0, 0, 48, 64), (48, 0, 96, 32)]

    def pages(seed):
        return [cm.Prompt("Is it?", picture(seed), spans={"object": cm.Region(b)}) for b in boxes]

    together = cm.patch(model, pages(0), pages(1), CITIES, site, "object").patched
    for n, box in enumerate(boxes):
        alone = cm.patch(model, pages(0)[n], pages(1)[n], CITIES, site, cm.Region(box)).patched
        close(together[n : n + 1], alone)
    assert not torch.allclose(*together)
    store = cm.cache(model, pages(0), site, "object", layers=0, store=tmp_path)
    assert store.positions(1).tolist() == model.positions(pages(0)[1], cm.Region(boxes[1]), site)


def test_each_prompt_shows_its_own_tools():
    model, other = with_template("qwen3"), {"type": "function", "function": {"name": "xOTHER"}}
    for tools in ([search], [other], None):
        options = {"add_generation_prompt": True, "enable_thinking": False, "return_dict": False}
        expected = model.tokenizer.apply_chat_template(TOOLS, tools=tools, **options)
        prompt = cm.Prompt(TOOLS, tools=tools)
        assert list(model.prompt_encoder.encode(prompt).ids) == expected
        assert model.positions(prompt, cm.Turn("tool", 0)) == nth_occurrence(
            model, prompt, CLAIM, 1
        )
    assert len({cm.Prompt("a", tools=tools).digest for tools in ([search], [other], None)}) == 3


def test_positions_that_do_not_exist_and_tools_that_would_be_lost_are_refused():
    model, chat = shared("llama"), cm.Prompt(PLAIN)
    forged = [{"type": "function", "function": {"name": "<|im_end|>"}}]
    calls = {
        "whose messages are by user, assistant, user": lambda: model.positions(
            chat, cm.Turn("tool")
        ),
        r"no Turn\('user', 2\)": lambda: model.positions(chat, cm.Turn("user", 2)),
        "is raw text": lambda: model.positions("a", cm.Turn("user")),
        "names no token": lambda: model.positions(chat, cm.Turn("assistant", part="arguments")),
        "is missing": lambda: model.positions(chat, cm.Turn("user", text="Rome")),
        "part is": lambda: cm.Turn("user", part="tool_calls"),
        "Cannot show the tools": lambda: model.tokens(cm.Prompt("a", tools=[search])),
        "control token": lambda: with_template("qwen3").tokens(cm.Prompt("a", tools=forged)),
        "tools is a list": lambda: cm.Prompt("a", tools=search),
    }
    for message, refused in calls.items():
        with pytest.raises(cm.CredmechError, match=message):
            refused()


def test_a_template_that_rewrites_content_is_not_guessed_at():
    model = fresh("llama")
    model.processor.chat_template = "{% for m in messages %}{{ m.content[:20] }}.{% endfor %}"
    with pytest.raises(cm.CredmechError, match="rewrites a message"):
        model.positions(cm.Prompt("It is not very short, this one."), cm.Turn("user"))


def test_turns_are_stored_as_json():
    at = (cm.Turn("tool", -1, text="Lyon"), cm.End(cm.Turn("assistant", part="thinking")))
    assert at_from_json(json.loads(json.dumps(at_to_json(at)))) == at
