"""Render a conversation with the model's own template, up to where its answer starts."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any

from credmech.arguments import as_flag
from credmech.errors import CredmechError
from credmech.model.text.chat.message_fields import (
    Forms,
    MarkedConversation,
    in_forms,
    is_only_text,
    render_or_empty,
)
from credmech.model.text.chat.template_inputs import template_inputs
from credmech.model.text.chat.thoughts import CONVENTIONAL, ThoughtMarks, find_marks
from credmech.prompts import Message
from credmech.prompts.prompt import content_parts, text_of
from credmech.prompts.tool_calls import as_tools

_MARK = "\ue000mark\ue001"
_NEXT = "\ue000next\ue001"
_QUESTION = {"role": "user", "content": _NEXT}
_ANSWER = {"role": "assistant", "content": _MARK}
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_THINKING_SWITCH = re.compile("think|reason|effort")
_ABOUT_EARLIER_TURNS = re.compile("clear|drop|preserve|keep|history")
_OFF = ("none", "off", "disabled", "chat")
_MAX_LAYOUTS = 256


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


@dataclass(frozen=True)
class _Layout:
    """How the template treats all conversations of one shape.

    After a generation prompt that ends in `ending`, it writes `to_answer` before the answer.
    """

    forms: Forms
    ending: str = ""
    to_answer: str = ""


def template_owner(processor: Any) -> Any:
    """The processor if it has a chat template, and otherwise its tokenizer."""
    has_template = getattr(processor, "chat_template", None)
    return processor if has_template else getattr(processor, "tokenizer", processor)


class Template:
    """One model's chat template, with thinking switched off unless `variables` say otherwise.

    Even then, only a generated reply may begin with a thought. A scored answer never follows one.
    """

    def __init__(self, processor: Any, variables: Mapping[str, Any]) -> None:
        self._owner = template_owner(processor)
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._templates = copy.copy(self._owner.chat_template)
        self._n_tokens = len(self._tokenizer)
        self._layouts: dict[str, _Layout] = {}
        self.jinja = _choose_template(self._templates, variables.get("tools") is not None)
        source = self.jinja or ""
        self._inputs = template_inputs(source)
        self._asked_to_think = _asks_for_thought(variables)
        self.variables: dict[str, Any] = {}
        if "enable_thinking" in self._inputs and not self._asked_to_think:
            self.variables["enable_thinking"] = False
        if _DATE_CALL.search(source):
            self.variables["today"] = date.today().isoformat()
        known = self._inputs | self.variables.keys()
        self.variables |= variables
        if tools := variables.get("tools"):
            self.variables["tools"] = as_tools(list(tools))
        self._source_with_date = _DATE_CALL.sub(self._fixed_date, source)
        for name in variables:
            if name not in known and not (name == "enable_thinking" and self._skips_a_thought()):
                others = sorted(other for other in known if not other.endswith("_token"))
                raise CredmechError(
                    f"The chat template has no variable {name!r}. It has: "
                    f"{', '.join(others) or 'none'}."
                )

    def is_current(self, processor: Any) -> bool:
        """Whether the processor still has this template, and no token was added since."""
        owner = template_owner(processor)
        is_same = owner is self._owner and owner.chat_template == self._templates
        return is_same and len(self._tokenizer) == self._n_tokens

    def render(self, messages: list[Message], to_reply: bool = False) -> Rendered:
        """The text that the model reads before the first token of its answer, or of its reply."""
        prefill = ""
        if messages[-1]["role"] == "assistant":
            # No generation prompt follows a finished turn of the assistant's.
            follows_own_turn = [m["role"] for m in messages[-2:-1]] == ["assistant"]
            if follows_own_turn or not is_only_text(messages[-1]):
                return self._render_last_turn(messages)
            *messages, last = messages
            prefill = text_of(last).lstrip(" ")
        opening, formatted, layout = self._render_checked(messages)
        if to_reply and self._asked_to_think and not prefill:
            return Rendered(opening)
        # The messages' text can change the ending too, as "/think" does in SmolLM3.
        fits_layout = opening.endswith(layout.ending)
        to_answer = layout.to_answer if fits_layout else self._to_answer(formatted, opening)
        text = opening + to_answer
        if not prefill:
            kept = opening + to_answer.rstrip(" ")
            return Rendered(kept, text[len(kept) :])
        if self.marks and (before := self.marks.before_prefill(text, prefill)):
            text, prefill = before, prefill.lstrip()
        return _with_prefill(text, prefill)

    def offset(self, messages: list[Message], rendered: str, piece: str) -> int:
        """Where a piece that occurs once in the messages' contents lies in `rendered`, or -1.

        The template's own words, a thought or a tool call may hold it again.
        """
        if rendered.count(piece) > 1:
            marked = [_mark_piece(message, piece) for message in messages]
            start = self.render(marked).text.find(_MARK)
            return start if start >= 0 and rendered.startswith(piece, start) else -1
        return rendered.find(piece)

    @property
    def thinks(self) -> bool | None:
        """Whether a reply may begin with a thought; None if the template knows of none."""
        return self._asked_to_think or (False if self.marks else None)

    @cached_property
    def marks(self) -> ThoughtMarks | None:
        """What the template writes around a thought, if it knows of thoughts."""

        def render_answer(fields: Message) -> str:
            answer = {"role": "assistant", **fields}
            return self._render_sample([self._question], answer, enable_thinking=True)

        opening = self._render_sample(
            [], _QUESTION, enable_thinking=True, add_generation_prompt=True
        )
        return find_marks(render_answer, opening, self.jinja or "")

    def marks_in(self, text: str) -> ThoughtMarks | None:
        """The template's `marks`, or else any published ones that an assistant's text uses."""
        return self.marks or next((marks for marks in CONVENTIONAL if marks.found_in(text)), None)

    def locate(self, text: str) -> tuple[list[slice], slice]:
        """Where the thoughts lie in an assistant's text, and where its answer does."""
        marks = self.marks_in(text)
        return marks.locate(text) if marks else ([], slice(0, len(text)))

    @cached_property
    def own_text(self) -> str:
        """The text that the template itself can write: its source, and its tokens for each role."""
        others = ({"role": role, "content": _MARK} for role in ("system", "assistant", "tool"))
        samples = [self._render_sample([self._question], message) for message in others]
        return "".join([self.jinja or "", *samples])

    @cached_property
    def turn_ends(self) -> TurnEnds:
        """How the template ends the assistant's turn, as the last one or before the user's next."""
        question = self._question
        chats = [
            self._render_sample([question], _ANSWER),
            self._render_sample([question], _ANSWER, question),
        ]
        endings = [chat.partition(_MARK)[2].partition(_NEXT)[0] for chat in chats]
        # With channels, as in GPT-OSS, what ends a message also ends a thought within the turn.
        if self.marks and endings[1].startswith(self.marks.stop):
            endings = [endings[0].removeprefix(self.marks.stop)]
        added_tokens = self._tokenizer.get_added_vocab()
        tokens, texts = set(), set()
        for ending in filter(str.strip, endings):
            matches = [t for t in added_tokens if t.strip() and ending.lstrip().startswith(t)]
            if matches:
                tokens.add(added_tokens[max(matches, key=len)])
            else:
                texts.add(ending.rstrip())
        return TurnEnds(frozenset(tokens), frozenset(texts))

    def _render_last_turn(self, messages: list[Message]) -> Rendered:
        """A conversation whose last message, the assistant's, is more than a prefill of text."""
        if messages[-1].get("tool_calls"):
            text, formatted, _ = self._render_checked(messages)
            start = len(commonprefix([text, self._render_prompt(formatted[:-1])]))
            return Rendered(text, prefill=text[start:])
        content = text_of(messages[-1])
        # The mark keeps the space before an empty content, which the template might trim.
        messages = [*messages[:-1], _with_text_added(messages[-1], _NEXT)]
        text = self._render_checked(messages)[0].partition(_NEXT)[0]
        if not content.strip(" "):
            return Rendered(text.rstrip(" "), " " * text.endswith(" "))
        prefill = commonprefix([text[::-1], content.lstrip(" ")[::-1]])[::-1]
        return _with_prefill(text.removesuffix(prefill), prefill)

    def _render_checked(self, messages: list[Message]) -> tuple[str, list[Message], _Layout]:
        """Render messages, and raise if any is dropped. Also returns them as they were passed."""
        layout = self._layout(messages)
        formatted = in_forms(messages, layout.forms)
        text = self._render_prompt(formatted)
        for name in filter(self.variables.get, ("tools", "documents")):
            if render_or_empty(self._render_prompt, formatted, **{name: []}) == text:
                raise CredmechError(f"The chat template drops the {name} from this conversation.")
        return text, formatted, layout

    def _layout(self, messages: list[Message]) -> _Layout:
        """Check that the template prints all of a conversation, once for each shape."""
        marked = MarkedConversation(messages)
        shape = repr(marked.messages)
        if cached := self._layouts.get(shape):
            return cached
        forms, text = marked.find_forms(self._render_prompt)
        formatted = in_forms(marked.messages, forms)
        marked.require_read(forms, self._render_prompt, text)
        layout = _Layout(forms)
        if messages[-1]["role"] != "assistant":
            ending = text[max((text.rfind(m) + len(m) for m in marked.marks), default=0) :]
            layout = _Layout(forms, ending, self._to_answer(formatted, text))
        if len(self._layouts) >= _MAX_LAYOUTS:
            self._layouts.clear()
        self._layouts[shape] = layout
        return layout

    def _to_answer(self, formatted: list[Message], opening: str) -> str:
        """What comes between the generation prompt and an answer, as in a finished turn."""
        before = self._render_sample(formatted, _ANSWER).partition(_MARK)[0]
        start = self.marks.start if self.marks else _MARK
        if before.startswith(opening) and not before.rstrip().endswith(start):
            return before[len(opening) :]
        if self.marks and opening.rstrip().endswith(start):
            return self.marks.closing
        # The two differ further up, as where a template moves the system message.
        return " " if opening[-1:].strip() and before.endswith(opening[-1] + " ") else ""

    def _skips_a_thought(self) -> bool:
        """Whether an answer starts after a thought that the generation prompt leaves open."""
        return self.marks is not None and self.marks.end in self._layout([_QUESTION]).to_answer

    def _render_prompt(self, messages: list[Message], **overrides: Any) -> str:
        """Render up to the generation prompt, or to the end of a last assistant message."""
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant":
            return self._apply(messages, add_generation_prompt=True, **overrides)
        return self._apply(messages, continue_final_message=not last.get("tool_calls"), **overrides)

    @cached_property
    def _question(self) -> Message:
        """A user's message, in a form that the template reads."""
        reads_str = _NEXT in render_or_empty(self._render_prompt, [_QUESTION])
        return _QUESTION if reads_str else _as_parts(_QUESTION)

    def _render_sample(
        self, earlier: list[Message], message: Message, *later: Message, **overrides: Any
    ) -> str:
        """Render a test conversation, or return "" if `message` is dropped as str and as parts."""
        for formatted in (message, _as_parts(message)):
            text = render_or_empty(self._apply, [*earlier, formatted, *later], **overrides)
            if text and text_of(message) in text:
                return text
        return ""

    def _apply(self, messages: list[Message], **overrides: Any) -> str:
        accepted = self._inputs | {"add_generation_prompt", "continue_final_message"}
        options = {k: value for k, value in (self.variables | overrides).items() if k in accepted}
        try:
            return self._owner.apply_chat_template(
                messages, chat_template=self._source_with_date, tokenize=False, **options
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            roles = ", ".join(message["role"] for message in messages)
            raise CredmechError(
                f"The chat template refuses the roles {roles:.200}: {error!s:.300}"
            ) from error

    def _fixed_date(self, call: re.Match[str]) -> str:
        """A template's call for today's date as a constant, so that midnight changes no prompt."""
        try:
            return repr(date.fromisoformat(str(self.variables["today"])).strftime(call[2]))
        except ValueError as error:
            raise CredmechError(f"today is a date such as 2026-01-31: {error}") from error


def _choose_template(templates: str | Mapping[str, str] | None, has_tools: bool) -> str | None:
    """Among named templates, the one that a tokenizer would take."""
    if not isinstance(templates, Mapping):
        return templates
    return templates.get("tool_use" if has_tools and "tool_use" in templates else "default")


def _asks_for_thought(variables: Mapping[str, Any]) -> bool:
    """Whether variables such as `enable_thinking` or `reasoning_effort` turn thinking on."""
    if variables.get("enable_thinking") is not None:
        return as_flag(variables["enable_thinking"], "enable_thinking")
    return any(
        value and str(value).lower() not in _OFF
        for name, value in variables.items()
        if _THINKING_SWITCH.search(name) and not _ABOUT_EARLIER_TURNS.search(name)
    )


def _with_prefill(before: str, prefill: str) -> Rendered:
    """Append a prefill. A space at its end is left to the answer's first token."""
    kept = prefill.removesuffix(" ")
    return Rendered(before + kept, prefill[len(kept) :], kept)


def _as_parts(message: Message) -> Message:
    return {**message, "content": content_parts(message.get("content"))}


def _with_text_added(message: Message, text: str) -> Message:
    content = message.get("content") or ""
    if isinstance(content, str):
        return {**message, "content": content + text}
    *parts, last = content if content[-1]["type"] == "text" else [*content, *content_parts("")]
    return {**message, "content": [*parts, {**last, "text": last["text"] + text}]}


def _mark_piece(message: Message, piece: str) -> Message:
    content = message.get("content")
    if isinstance(content, Mapping):
        return message
    if not isinstance(content, list):
        return {**message, "content": content and content.replace(piece, _MARK + piece)}
    parts = [
        {**part, "text": part["text"].replace(piece, _MARK + piece)} if part.get("text") else part
        for part in content
    ]
    return {**message, "content": parts}
