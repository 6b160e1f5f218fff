"""Find whether a chat template reads content as a str or as parts, and which fields it drops.

Both are found on a copy of the conversation with a numbered mark in place of each text. One
rendering then shows what became of them all, and it serves every conversation of that shape.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from credmech.errors import CredmechError
from credmech.model.text.chat.thoughts import THOUGHT_FIELDS
from credmech.prompts import Message
from credmech.prompts.prompt import content_parts, text_of
from credmech.prompts.tool_calls import function_of, with_function

Render = Callable[..., str]
"""Renders messages, with any variables that are given as keywords."""
Forms = Mapping[str, type]
"""`str` or `list`, for each role whose content the template cannot read as it was given."""

_IDS = ("id", "tool_call_id")
_BOOKKEEPING = {"role", "type", "index", *_IDS}
_CONTENT = {"content", "text", "image"}


@dataclass(frozen=True)
class _Field:
    turn: int
    role: str
    name: str


class MarkedConversation:
    """A conversation's `messages`, with marks for its texts, thoughts and tool calls."""

    def __init__(self, messages: list[Message]) -> None:
        self.marks: dict[str, _Field] = {}
        self._ids: dict[str, str] = {}
        self.messages = [self._marked(turn, message) for turn, message in enumerate(messages)]

    def find_forms(self, render: Render) -> tuple[Forms, str]:
        """The forms nearest to those given in which every mark is printed, and that rendering."""
        roles = {message["role"] for message in self.messages}
        refusals: list[CredmechError] = []
        losses: list[list[_Field]] = []
        for first in ({}, dict.fromkeys(roles, str), dict.fromkeys(roles, list)):
            forms = dict(first)
            try:
                for _ in range(2):
                    formatted = in_forms(self.messages, forms)
                    text = render(formatted)
                    if not (lost := self._lost_fields(formatted, text, render)):
                        return forms, text
                    losses.append(lost)
                    for field in lost:
                        if field.name == "content":
                            is_list = isinstance(formatted[field.turn].get("content"), list)
                            forms[field.role] = str if is_list else list
            except CredmechError as refusal:
                refusals.append(refusal)
        if not losses:
            # A template's own error message says more than a TypeError from another form.
            raise max(refusals, key=lambda refusal: type(refusal.__cause__) is TemplateError)
        field = min(losses, key=len)[0]
        if field.name == "content":
            raise CredmechError(
                f"The chat template drops the {field.role} message's content "
                f"(message {field.turn})."
            )
        mark = next(mark for mark, marked in self.marks.items() if marked is field)
        with_thinking = render_or_empty(render, self.messages, enable_thinking=True)
        needs_thinking = field.name in THOUGHT_FIELDS and mark in with_thinking
        hint = " It prints this thought with enable_thinking=True." if needs_thinking else ""
        raise _dropped_error(field.name, f"the {field.role} message {field.turn}", hint)

    def require_read(self, forms: Forms, render: Render, text: str) -> None:
        """Raise if `text`, the rendering, garbles a call, or is the same without some field."""
        for mark, field in self.marks.items():
            if field.name == "tool_calls" and json.dumps(json.dumps({"query": mark})) in text:
                raise CredmechError(
                    f"The chat template would encode the arguments in the tool_calls of message "
                    f"{field.turn} as JSON a second time. Give them as a dict."
                )
        unmarked = [(m["role"], name) for m in self.messages for name in _unmarked_fields(m)]
        for role, name in dict.fromkeys(unmarked):
            others = [_without(m, name) if m["role"] == role else m for m in self.messages]
            if render_or_empty(render, in_forms(others, forms)) == text:
                raise _dropped_error(name, f"the {role} message")

    def _lost_fields(self, formatted: list[Message], text: str, render: Render) -> list[_Field]:
        """The fields that the template leaves out, or prints as a Python or JSON value."""
        missing = {mark: field for mark, field in self.marks.items() if mark not in text}
        # Templates strip the thoughts before the last question on purpose, and some take the text
        # beside a tool call for one.
        question = max((n for n, m in enumerate(formatted) if m["role"] == "user"), default=0)
        history = {
            mark: field
            for mark, field in missing.items()
            if field.turn < question and _may_be_thought(field.name, formatted[field.turn])
        }
        stripped: set[str] = set()
        for mark, field in history.items():
            if field.name not in stripped and _prints_if_last(render, formatted, field.turn, mark):
                stripped.add(field.name)
        lost = [f for mark, f in missing.items() if mark not in history or f.name not in stripped]
        for turn, message in enumerate(formatted):
            parts = message["content"] if isinstance(message.get("content"), list) else []
            if any(value in text for part in parts for value in _as_values(part)):
                lost.append(_Field(turn, message["role"], "content"))
        return lost

    def _marked(self, turn: int, message: Message) -> Message:
        def mark(name: str) -> str:
            text = f"mark{len(self.marks)}x7c1e"
            self.marks[text] = _Field(turn, message["role"], name)
            return text

        def marked_text(text: str) -> str:
            return mark("content") if text.strip() else text

        def marked_call(call: Mapping[str, Any]) -> dict[str, Any]:
            function, marks = function_of(call), dict[str, Any]()
            if function.get("name"):
                marks["name"] = mark("tool_calls")
            if arguments := function.get("arguments"):
                query = {"query": mark("tool_calls")}
                marks["arguments"] = json.dumps(query) if isinstance(arguments, str) else query
            return self._with_plain_ids(with_function(call, **marks) if marks else call)

        marked = self._with_plain_ids(message)
        if isinstance(content := message.get("content"), str):
            marked["content"] = marked_text(content)
        elif isinstance(content, Mapping):
            marked["content"] = {"result": mark("content")}
        elif content:
            marked["content"] = [
                {**part, "text": marked_text(part["text"])} if part["type"] == "text" else part
                for part in content
            ]
        thoughts: dict[str, str] = {}  # Servers give one thought under several names.
        for name in THOUGHT_FIELDS:
            if isinstance(thought := message.get(name), str) and thought.strip():
                marked[name] = thoughts[thought] = thoughts.get(thought) or mark(name)
        if calls := _tool_calls(message):
            marked["tool_calls"] = [marked_call(call) for call in calls]
        return marked

    def _with_plain_ids(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Number the tool calls, with ids of nine characters, as Mistral's templates demand."""
        plain = dict(fields)
        for name in _IDS:
            if fields.get(name):
                plain[name] = self._ids.setdefault(str(fields[name]), f"call{len(self._ids):05}")
        return plain


def in_forms(messages: list[Message], forms: Forms) -> list[Message]:
    """The messages, with the content of some roles as one str or as a list of parts."""
    formatted = []
    for message in messages:
        if form := forms.get(message["role"]):
            parts = content_parts(message.get("content"))
            joins = form is str and all(part["type"] == "text" for part in parts)
            message = {**message, "content": text_of(message) if joins else parts}
        formatted.append(message)
    return formatted


def is_only_text(message: Message) -> bool:
    """Whether a message holds nothing but text."""
    parts = content_parts(message.get("content"))
    return (
        all(part["type"] == "text" for part in parts)
        and not any(_unmarked_fields(message))
        and all(_is_empty(message.get(name)) for name in ("tool_calls", *THOUGHT_FIELDS))
    )


def _tool_calls(message: Message) -> list[Mapping[str, Any]]:
    calls = message.get("tool_calls")
    is_plain = isinstance(calls, list | tuple) and all(isinstance(c, Mapping) for c in calls)
    return list(calls or []) if is_plain else []


def _unmarked_fields(message: Message) -> Iterator[str]:
    """The names of the non-empty fields that get no mark, in a message, its parts and calls."""
    exempt = {"content", *(name for name in THOUGHT_FIELDS if isinstance(message.get(name), str))}
    if message["role"] == "tool":  # Its name repeats the call's.
        exempt.add("name")
    if calls := _tool_calls(message):
        exempt.add("tool_calls")
    mappings: list[tuple[Mapping[str, Any], set[str]]] = [(message, exempt)]
    mappings += [(part, _CONTENT) for part in content_parts(message.get("content"))]
    mappings += [(call, {"function", "name", "arguments"}) for call in calls]
    for mapping, ignored in mappings:
        for name, value in mapping.items():
            if name not in ignored and name not in _BOOKKEEPING and not _is_empty(value):
                yield name


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, list | tuple | Mapping) and not value)


def _without(fields: Mapping[str, Any], name: str) -> Message:
    kept = {key: value for key, value in fields.items() if key != name}
    if isinstance(kept.get("content"), list):
        kept["content"] = [_without(part, name) for part in kept["content"]]
    if calls := _tool_calls(kept):
        kept["tool_calls"] = [_without(call, name) for call in calls]
    return kept


def _may_be_thought(name: str, message: Message) -> bool:
    return name in THOUGHT_FIELDS or (name == "content" and bool(message.get("tool_calls")))


def _prints_if_last(render: Render, formatted: list[Message], turn: int, mark: str) -> bool:
    """Whether a mark is printed while its turn is the latest: for Gemma 4, before a tool call."""
    call = {"type": "function", "function": {"name": "search", "arguments": {}}}
    return any(
        mark in render_or_empty(render, [*formatted[:turn], latest], enable_thinking=True)
        for latest in (formatted[turn], {"tool_calls": [call], **formatted[turn]})
    )


def _as_values(part: Mapping[str, Any]) -> tuple[str, str]:
    """A part as Python and as JSON, without its end, which a prefill's rendering lacks."""
    return str(part).rstrip("'}"), json.dumps(part, default=str).rstrip('"}')


def render_or_empty(render: Render, messages: list[Message], **variables: Any) -> str:
    """The rendering, or "" if the template refuses these messages."""
    try:
        return render(messages, **variables)
    except CredmechError:
        return ""


def _dropped_error(name: str, where: str, hint: str = "") -> CredmechError:
    return CredmechError(
        f"The chat template drops {name!r} from {where}. Remove that field, or write what it says "
        f"into the message's content.{hint}"
    )
