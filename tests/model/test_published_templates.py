"""Every chat template that trl stores renders as in transformers, or is refused with the cause."""

import json
import re
from collections import Counter
from functools import cache
from importlib.metadata import version
from pathlib import Path

import pytest

import credmech as cm
from tests.model.published import PUBLISHED
from tests.support import fresh

pytestmark = pytest.mark.slow

# Each word in capitals must reach the model, and a refusal must name the field of one that cannot.
FIELDS = {
    "SYSTEM": "system",
    "QUESTION": "user",
    "FOLLOWUP": "user",
    "ANSWER": "assistant",
    "THOUGHT": "reasoning_content",
    "FUNCTION": "tool_calls",
    "ARGUMENT": "tool_calls",
    "RESULT": "tool message",
}
SYSTEM = {"role": "system", "content": "xSYSTEM"}
QUESTION = {"role": "user", "content": "xQUESTION"}
FOLLOWUP = {"role": "user", "content": "xFOLLOWUP"}
ANSWER = {"role": "assistant", "content": "xANSWER"}
THOUGHT = {**ANSWER, "reasoning_content": "xTHOUGHT"}
FUNCTION = {"name": "xFUNCTION", "arguments": {"city": "xARGUMENT"}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "abcd12345", "type": "function", "function": FUNCTION}],
}
RESULT = {"role": "tool", "tool_call_id": "abcd12345", "name": "xFUNCTION", "content": "xRESULT"}
CHATS = {
    "system, earlier answer": [SYSTEM, QUESTION, ANSWER, FOLLOWUP],
    "earlier answer": [QUESTION, ANSWER, FOLLOWUP],
    "last system": [QUESTION, SYSTEM],
    "last thought": [QUESTION, THOUGHT],
    "earlier thought": [QUESTION, THOUGHT, FOLLOWUP],
    "last call": [QUESTION, CALL],
    "last result": [QUESTION, CALL, RESULT],
    "earlier call and result": [QUESTION, CALL, RESULT, ANSWER, FOLLOWUP],
}
# What may follow the generation prompt: an empty thought, or the header of an answer.
TO_ANSWER = re.compile(
    r"\s*(<think>\s*)?(</think>\s*)?|<\|channel\|>final<\|message\|>| to=user<\|message\|>"
    r"|<\|content_text\|>|<\|START_RESPONSE\|>|<\|turn>model\n"
)


@cache
def model_with(owner):
    model = fresh({"tokenizer": "llama", "processor": "gemma3"}[owner])
    model.prompt_encoder.context = None  # Some default system messages are long.
    return model


def as_parts(messages):
    return [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]


def apply(model, messages, thinks=False, tokenize=False):
    last = messages[-1]
    options = {"continue_final_message": "tool_calls" not in last}
    if last["role"] != "assistant":
        options = {"add_generation_prompt": True}
    if "enable_thinking" in model.processor.chat_template:
        options["enable_thinking"] = thinks
    return model.processor.apply_chat_template(
        [messages], tokenize=tokenize, return_dict=False, **options
    )[0]


def transformers_text(model, messages, thinks=False):
    """The template's text, or "" if it fails or prints a list of parts as a value."""
    try:
        text = apply(model, messages, thinks)
    except Exception:
        return ""
    return "" if re.search(r"""['"]type['"]: ['"]text""", text) else text


def outcome(model, name, form):
    """Check one conversation, and say how it went."""
    strings, parts = CHATS[name], as_parts(CHATS[name])
    given, other = (strings, parts) if form == "strings" else (parts, strings)
    words = set(re.findall("x([A-Z]+)", json.dumps(given)))
    if name == "earlier thought" and prints_thoughts(model):
        words.remove("THOUGHT")  # Then it may strip this one on purpose.
    try:
        ids, refusal = list(model.prompt_encoder.encode(cm.Prompt(given)).ids), ""
    except cm.CredmechError as error:
        ids, refusal = [], str(error).partition("The chat template")[2]
    text, lost = model.tokenizer.decode(ids), set()
    for result, messages in (("as given", given), ("in the other form", other)):
        right = transformers_text(model, messages)
        missing = {word for word in words if f"x{word}" not in right}
        if not missing:
            assert not refusal
            before, found, after = text.partition(right.rstrip(" "))
            assert found and before in ("", model.tokenizer.bos_token)
            assert TO_ANSWER.fullmatch(after)
            if name == "earlier answer":
                right_ids = list(apply(model, messages, tokenize=True))
                merged = bool(after)  # What follows may merge with the last token.
                assert ids[: len(right_ids) - merged] == right_ids[: len(right_ids) - merged]
            return result
        lost |= missing if right else set()
    if not refusal:
        assert all(f"x{word}" in text for word in words) and "'type'" not in text
        return "in mixed forms"
    if refusal.startswith(" refuses"):
        return "refused by the template"
    assert any(FIELDS[word] in refusal for word in lost or words)
    return "refused for a dropped field"


def prints_thoughts(model):
    chats = [QUESTION, THOUGHT], [QUESTION, {**THOUGHT, **CALL}]
    return any("xTHOUGHT" in transformers_text(model, chat, thinks=True) for chat in chats)


@cache
def outcomes(path):
    results = []
    for owner in ("tokenizer", "processor"):
        model = model_with(owner)
        model.processor.chat_template = path.read_text("utf-8")
        for name in CHATS:
            for form in ("strings", "parts"):
                results.append((owner, name, form, outcome(model, name, form)))
    return results


@pytest.mark.parametrize("path", PUBLISHED.values(), ids=PUBLISHED)
def test_turns_render_as_in_transformers_or_are_refused_with_the_cause(path):
    assert not any(
        name == "earlier answer" and "refused" in result for _, name, _, result in outcomes(path)
    )


def test_the_manual_gives_these_counts():
    counts = Counter(result for path in PUBLISHED.values() for *_, result in outcomes(path))
    page = (Path(__file__).parents[2] / "docs" / "chats.md").read_text("utf-8")
    if f"trl {version('trl').rpartition('.')[0]}," not in page:
        pytest.skip(f"The manual counts another trl's templates. These give {counts}.")
    kinds = [
        "as given",
        "in the other form",
        "refused for a dropped field",
        "refused by the template",
    ]
    stated = [int(count.replace(",", "")) for count in re.findall(r"\| ([\d,]+) \|", page)]
    assert counts == dict(zip(kinds, stated, strict=True))
