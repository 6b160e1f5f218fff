"""Where a template puts a message's content, its thought and its tool calls' arguments.

The conversation is rendered again with marks around the wanted texts. Without the marks, that
rendering must be the real one, so a template that treats marked text differently is an error.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from os.path import commonprefix

from credmech.errors import CredmechError
from credmech.model.text.chat.template import Template
from credmech.model.text.chat.thoughts import THOUGHT_FIELDS
from credmech.prompts import Message
from credmech.prompts.tool_calls import function_of, with_function

_START, _END = "start7c1e", "end7c1e"
_MARKED = re.compile(f"{_START}(.*?){_END}", re.DOTALL)
_MAX_QUOTING = 16
"""The most characters by which the markup around a mapping's ends depends on their types."""


@dataclass(frozen=True)
class RenderedChat:
    """Messages, and the `text` that a template made of them. `label` names them in errors."""

    template: Template
    messages: list[Message]
    to_reply: bool
    text: str
    label: str

    def locate(self, turns: Collection[int], part: str) -> list[slice]:
        """The characters that hold a part of these messages, where the template prints it."""
        if part == "arguments":
            return [characters for turn in turns for characters in self._arguments(turn)]
        structured = [t for t in turns if isinstance(self.messages[t].get("content"), Mapping)]
        located = self._texts([turn for turn in turns if turn not in structured], part)
        for turn in structured if part == "content" else ():
            located += self._mapping(turn, {"content": {_START: _END}})
        return sorted(located, key=lambda characters: characters.start)

    def _texts(self, turns: Collection[int], part: str) -> list[slice]:
        marked = self._render({turn: self._marked(self.messages[turn], part) for turn in turns})
        if _MARKED.sub(r"\1", marked) != self.text:
            raise self._rewritten()
        located = []
        for number, match in enumerate(_MARKED.finditer(marked)):
            start = match.start() - number * len(_START + _END)
            located.append(slice(start, start + len(match[1])))
        return located

    def _marked(self, message: Message, part: str) -> Message:
        """The fields of a message that change when one of its parts is marked."""

        def mark_content(text: str) -> str:
            thoughts, answer = list[slice](), slice(0, len(text))
            if message["role"] == "assistant":
                thoughts, answer = self.template.locate(text)
            return _with_marks(text, thoughts if part == "thinking" else [answer])

        fields = (
            {"content": _map_texts(message["content"], mark_content)}
            if "content" in message
            else {}
        )
        for name in THOUGHT_FIELDS if part == "thinking" else ():
            if isinstance(thought := message.get(name), str):
                fields[name] = _with_marks(thought, [slice(0, len(thought))])
        return fields

    def _arguments(self, turn: int) -> Iterator[slice]:
        calls = list(self.messages[turn].get("tool_calls") or ())
        for number, call in enumerate(calls):
            if (arguments := function_of(call).get("arguments")) and arguments != "{}":
                marks = json.dumps({_START: _END}) if isinstance(arguments, str) else {_START: _END}
                marked = [
                    *calls[:number],
                    with_function(call, arguments=marks),
                    *calls[number + 1 :],
                ]
                yield from self._mapping(turn, {"tool_calls": marked})

    def _mapping(self, turn: int, fields: Message) -> list[slice]:
        """From a mapping's first key to its last value, given fields that have marks in its place.

        Its values need not be text, so it is found by what stands before and after it.
        """
        marked = self._render({turn: fields})
        if _START not in marked:
            return []
        before, after = marked.partition(_START)[0], marked.rpartition(_END)[2]
        start = len(commonprefix([before, self.text]))
        n_after = len(commonprefix([after[::-1], self.text[start:][::-1]]))
        is_unclear = max(len(before) - start, len(after) - n_after) > _MAX_QUOTING
        if is_unclear or marked.count(_START) > 2:  # A tag may name the key again as it closes.
            raise self._rewritten()
        return [slice(start, len(self.text) - n_after)]

    def _render(self, changes: Mapping[int, Message]) -> str:
        messages = [m | changes.get(turn, {}) for turn, m in enumerate(self.messages)]
        return self.template.render(messages, self.to_reply).text

    def _rewritten(self) -> CredmechError:
        return CredmechError(
            f"The chat template rewrites a message of {self.label}, so its tokens cannot be told "
            "from the template's. Name a piece of it with spans=, or give indices."
        )


def _map_texts(content: object, change: Callable[[str], str]) -> object:
    if isinstance(content, list):
        return [{**p, "text": change(p["text"])} if p["type"] == "text" else p for p in content]
    return change(content) if isinstance(content, str) else content


def stripped(text: str, part: slice) -> slice:
    """A part of a text without the white space at its ends, which templates trim."""
    start = part.stop - len(text[part].lstrip())
    return slice(start, start + len(text[part].strip()))


def _with_marks(text: str, parts: list[slice]) -> str:
    for part in reversed([stripped(text, part) for part in parts if text[part].strip()]):
        text = f"{text[: part.start]}{_START}{text[part]}{_END}{text[part.stop :]}"
    return text
