"""Render a conversation with the model's own template, up to where its answer starts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from credmech.errors import CredmechError
from credmech.prompts import Message

_MARK = "\ue000mark\ue001"
_NEXT = "\ue000next\ue001"
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
OPEN_THOUGHT = re.compile(r"<(think|thinking|thought|reasoning)>\s*$")
_ABOUT_THINKING = re.compile("think|reason")
_ABOUT_EARLIER_TURNS = re.compile("clear|preserve|keep|history")


@dataclass(frozen=True)
class Rendered:
    """A prompt's text. `lead` is a space that the template or the prefill leaves to the answer."""

    text: str
    lead: str = ""
    prefill: str = ""


@dataclass(frozen=True)
class TurnEnds:
    """What a template writes after an answer: control tokens, or else plain text."""

    tokens: frozenset[int] = frozenset()
    texts: frozenset[str] = frozenset()

    def find(self, reply: str) -> int | None:
        """Where one of the plain texts first occurs in a reply."""
        return min((reply.index(text) for text in self.texts if text in reply), default=None)


class Template:
    """One model's chat template, with thinking switched off unless `variables` say otherwise.

    Even then only a reply may begin with a thought. An answer that is scored comes after none.
    """

    def __init__(self, processor: Any, tokenizer: Any, variables: Mapping[str, Any]) -> None:
        self.owner = processor if getattr(processor, "chat_template", None) else tokenizer
        self.jinja = getattr(self.owner, "chat_template", None)
        if isinstance(self.jinja, Mapping):
            self.jinja = self.jinja.get("default")
        jinja = self.jinja or ""
        defaults: dict[str, Any] = {"enable_thinking": False} if "enable_thinking" in jinja else {}
        if _CLOCK.search(jinja):
            defaults["today"] = date.today().isoformat()
        if unused := [name for name in variables if name not in jinja and name not in defaults]:
            raise CredmechError(f"The chat template has no variable {unused[0]!r}.")
        self.variables = defaults | dict(variables)
        self.thinks = any(_asks_for_thought(*variable) for variable in variables.items())
        self._pinned = _CLOCK.sub(self._dated, jinja)
        self._takes_parts = processor is not tokenizer
        self._tokenizer = tokenizer

    def render(self, messages: list[Message], to_reply: bool = False) -> Rendered:
        """The text that the model reads before the first token of its answer, or of its reply."""
        prefill = ""
        if messages[-1]["role"] == "assistant":
            prefill = "".join(part.get("text", "") for part in messages[-1]["content"])
            messages = messages[:-1]
        opening = self._whole(messages)
        text, lead = self._answer_start(messages, opening)
        if not (prefill := prefill.lstrip(" ")):
            return Rendered(opening) if to_reply and self.thinks else Rendered(text, lead)
        # A last space belongs to the answer's first token.
        kept = prefill.removesuffix(" ")
        return Rendered(text + lead + kept, prefill[len(kept) :], kept)

    def offset(self, messages: list[Message], rendered: str, piece: str) -> int:
        """Where a piece that occurs once in the messages lies in `rendered`, or -1.

        The template's own words, such as a default system message, may hold it again.
        """
        if rendered.count(piece) > 1:
            marked = [
                {**message, "content": [_marked(part, piece) for part in message["content"]]}
                for message in messages
            ]
            start = self.render(marked).text.find(_MARK)
            return start if start >= 0 and rendered.startswith(piece, start) else -1
        return rendered.find(piece)

    @cached_property
    def turn_ends(self) -> TurnEnds:
        """How the template ends the assistant's turn, as the last one or before the user's next."""
        if self.jinja is None:
            return TurnEnds()
        ask, answer = _message("user", "Hello"), _message("assistant", _MARK)
        endings = [self._after_answer([ask, answer])]
        # With channels, as in GPT-OSS, what ends an earlier turn also ends a thought within one.
        if "<|channel|>" not in self.jinja:
            endings.append(self._after_answer([ask, answer, _message("user", _NEXT)]))
        controls = self._tokenizer.get_added_vocab()
        tokens, texts = set(), set()
        for ending in filter(str.strip, endings):
            found = [name for name in controls if name.strip() and ending.lstrip().startswith(name)]
            if found:
                tokens.add(controls[max(found, key=len)])
            else:
                texts.add(ending.rstrip())
        return TurnEnds(frozenset(tokens), frozenset(texts))

    def _after_answer(self, messages: list[Message]) -> str:
        """What the template writes after the marked answer, up to the next message's text."""
        try:
            return self._apply(messages).partition(_MARK)[2].partition(_NEXT)[0]
        except (TemplateError, TypeError):  # A template need not take every conversation.
            return ""

    def _dated(self, call: re.Match[str]) -> str:
        """A template's call for today's date as a constant, so that midnight changes no prompt."""
        try:
            return repr(date.fromisoformat(str(self.variables["today"])).strftime(call[2]))
        except ValueError as error:
            raise CredmechError(f"today is a date such as 2026-01-31: {error}") from error

    def _whole(self, messages: list[Message]) -> str:
        """The generation prompt, provided that the template kept every message."""
        try:
            text = self._apply(messages, add_generation_prompt=True)
        except (TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise CredmechError(f"The chat template refuses the roles {roles}: {error}") from error
        for index, message in enumerate(messages):
            said = "".join(part.get("text", "") for part in message["content"]).strip()
            # Finding the text is not enough for a short message, and a template may escape it.
            if said and (len(said) < 12 or said not in text):
                other = {**message, "content": [{"type": "text", "text": "mark 7c1e"}]}
                if "mark 7c1e" not in self._apply(
                    [*messages[:index], other, *messages[index + 1 :]]
                ):
                    raise CredmechError(f"The chat template drops the {message['role']} message.")
        return text

    def _answer_start(self, messages: list[Message], opening: str) -> tuple[str, str]:
        """Compare the generation prompt with how the template writes out a finished answer."""
        answer = _message("assistant", _MARK)
        before, found, _ = self._apply([*messages, answer]).partition(_MARK)
        if found and before.startswith(opening) and not OPEN_THOUGHT.search(before):
            text = opening + before[len(opening) :].rstrip(" ")
            return text, before[len(text) :]
        if thought := OPEN_THOUGHT.search(opening):
            return f"{opening}\n</{thought[1]}>\n\n", ""
        # The two differ further up, as where a template moves the system message.
        spaced = found and opening[-1:].strip() and before.endswith(opening[-1] + " ")
        return opening, " " if spaced else ""

    def _apply(self, messages: list[Message], *, add_generation_prompt: bool = False) -> str:
        shown = [{**message, "content": self._content(message)} for message in messages]
        return self.owner.apply_chat_template(
            shown,
            chat_template=self._pinned,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **{name: value for name, value in self.variables.items() if name in self._pinned},
        )

    def _content(self, message: Message) -> Any:
        parts = message["content"]
        if self._takes_parts:
            return [{"type": "image"} if part["type"] == "image" else part for part in parts]
        return "".join(part["text"] for part in parts)


def _asks_for_thought(name: str, value: Any) -> bool:
    """As `enable_thinking=True` or `reasoning_effort="low"` do."""
    is_switch = _ABOUT_THINKING.search(name) and not _ABOUT_EARLIER_TURNS.search(name)
    return bool(is_switch and value and str(value).lower() not in ("none", "off", "disabled"))


def _message(role: str, text: str) -> Message:
    return {"role": role, "content": [{"type": "text", "text": text}]}


def _marked(part: dict[str, Any], piece: str) -> dict[str, Any]:
    return {**part, "text": part["text"].replace(piece, _MARK + piece)} if "text" in part else part
