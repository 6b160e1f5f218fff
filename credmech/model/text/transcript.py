"""The positions of a prompt's turns and thoughts, given or generated, found on first use."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

from credmech.errors import CredmechError
from credmech.model.text.chat.thoughts import CONVENTIONAL, ThoughtMarks
from credmech.model.text.chat.turns import RenderedChat, stripped
from credmech.model.text.offsets import TokenizedText
from credmech.positions import Turn
from credmech.prompts.prompt import content_parts
from credmech.prompts.reply import continues_last_message


@dataclass(frozen=True, eq=False)
class Transcript:
    """A prompt as text: `chat`, which has no messages if it is raw, and then `generated` tokens.

    Args:
        prefill: The given start of the assistant's open turn.
        will_reply: Whether the model is about to reply to it, and may think.
    """

    chat: RenderedChat
    tokenized: TokenizedText
    prefill: str
    generated: Sequence[str]
    will_reply: bool
    _turns: dict[Turn, list[int]] = field(default_factory=dict, init=False)

    def turn(self, turn: Turn) -> list[int]:
        """The tokens of a turn's text."""
        if turn not in self._turns:
            self._turns[turn] = self._find_turn(turn)
        return self._turns[turn]

    def images_in(self, turn: Turn) -> list[int]:
        """The numbers of the images in a turn's content."""
        if turn.part != "content" or turn.text is not None:
            return []
        chosen = self.messages_of(turn)
        holders = [
            number
            for number, message in enumerate(self.chat.messages)
            for part in content_parts(message.get("content"))
            if part["type"] == "image"
        ]
        return [image for image, holder in enumerate(holders) if holder in chosen]

    def messages_of(self, turn: Turn) -> list[int]:
        """The places in the conversation of the messages that a turn names."""
        label = self.chat.label
        if not self.chat.messages:
            raise CredmechError(f"at={turn} needs messages, and {label} is raw text.")
        places = [place for place, role in enumerate(self._roles) if role == turn.role]
        if not places or (turn.index is not None and not -len(places) <= turn.index < len(places)):
            advice = ' A reply that is yet to come is "generated".' * (turn.role == "assistant")
            raise CredmechError(
                f"There is no {turn} in {label}, whose messages are by "
                f"{', '.join(self._roles):.200}.{advice}"
            )
        return places if turn.index is None else [places[turn.index]]

    def thinking(self, n_tokens: int, reply: int) -> list[int]:
        """The tokens of all thoughts, with those of `reply` more tokens that may be in one."""
        is_open = self.open_thought is not None
        may_think = self.will_reply and (is_open or self.chat.template.thinks)
        later = range(n_tokens, n_tokens + reply) if is_open or self.will_reply else ()
        if not (self._thoughts or may_think or (is_open and reply)):
            raise CredmechError(
                f'at="thinking" found no thought in {self.chat.label}. Give one as '
                "reasoning_content or in a prefill, or let the model think: load it with "
                'template_kwargs={"enable_thinking": True}, and use its replies.'
            )
        return [*self._thoughts, *later]

    @cached_property
    def open_thought(self) -> ThoughtMarks | None:
        """The marks of the thought inside which the transcript ends, if it does."""
        text = "".join(self.generated)
        marks, was_open = self._marks_for(text)
        return marks if marks and marks.is_open(marks.start * was_open + text) else None

    def ends_in_thought(self, reply: Sequence[str]) -> bool:
        """Whether the last of some further tokens holds text of a thought, as far as is known."""
        text = "".join([*self.generated, *reply])
        thoughts, _ = self._parts(text)
        return any(thought.stop > len(text) - max(1, len(reply[-1])) for thought in thoughts)

    def answer_start(self, reply: Sequence[str]) -> int:
        """How many of a whole reply's tokens come before its answer's first."""
        text = "".join(reply)
        thoughts, answer = self._parts(text)
        if not thoughts and not text[: answer.start].strip():
            return 0
        return next(iter(_overlapping(reply, [answer])), len(reply))

    @cached_property
    def _roles(self) -> list[str]:
        """Of the messages, and of a reply that is not a part of the last one."""
        messages = self.chat.messages
        adds_one = bool(self.generated) and not continues_last_message(messages)
        return [message["role"] for message in messages] + ["assistant"] * adds_one

    @cached_property
    def _thoughts(self) -> list[int]:
        chat = self.chat
        if chat.messages:
            turns = [n for n, message in enumerate(chat.messages) if message["role"] == "assistant"]
            given = chat.locate(turns, "thinking")
        else:
            given = [stripped(chat.text, part) for part in chat.template.locate(chat.text)[0]]
        given = [part for part in given if chat.text[part]]
        return self._positions(given, self._parts("".join(self.generated))[0], "a thought")

    def _find_turn(self, turn: Turn) -> list[int]:
        places, text = self.messages_of(turn), "".join(self.generated)
        given = self.chat.locate([p for p in places if p < len(self.chat.messages)], turn.part)
        generated = []
        if len(self._roles) - 1 in places:
            thoughts, answer = self._parts(text)
            generated = {"content": [answer], "thinking": thoughts, "arguments": []}[turn.part]
        if turn.text is not None:
            given = _occurrences(turn.text, self.chat.text, given)
            generated = _occurrences(turn.text, text, generated)
            if (count := len(given) + len(generated)) != 1:
                times = f"occurs {count} times" if count else "is missing"
                raise CredmechError(f"The text of {turn} {times} there in {self.chat.label}.")
        return self._positions(given, generated, str(turn))

    def _positions(self, given: list[slice], generated: list[slice], what: str) -> list[int]:
        """The tokens over some characters of the chat's text, and of the generated text."""
        what, n_given = f"{what} of {self.chat.label}", len(self.tokenized.ids)
        if self.generated or self.will_reply:  # The white space that ends a prefill lies inside.
            text, end = self.chat.text, len(self.chat.text.rstrip())
            given = [slice(part.start, len(text)) if part.stop == end else part for part in given]
        tokens = {token for part in given for token in self.tokenized.tokens_over(part, what)}
        return sorted(tokens) + [n_given + n for n in _overlapping(self.generated, generated)]

    def _parts(self, generated: str) -> tuple[list[slice], slice]:
        """The thoughts and the answer in generated text.

        The white space that ends a thought counts, since it is not known to end it when written.
        """
        marks, was_open = self._marks_for(generated)
        if marks is None:
            return [], self._trimmed(generated, slice(0, len(generated)), self._answer_has_begun)
        thoughts, answer = marks.locate(generated, was_open)
        has_begun = was_open and not self.chat.text.rstrip().endswith(marks.start)
        # A closing mark may take several tokens.
        begun = (n for n in range(len(marks.stop), 1, -1) if generated.endswith(marks.stop[:n]))
        end = len(generated) - next(begun, 0)
        thoughts = [
            slice(self._trimmed(generated, t, has_begun).start, min(t.stop, end)) for t in thoughts
        ]
        answer = self._trimmed(generated, answer, self._answer_has_begun)
        return [thought for thought in thoughts if generated[thought]], answer

    @staticmethod
    def _trimmed(generated: str, part: slice, has_begun: bool) -> slice:
        """Without white space at its ends, but for that which joins it to a prefill."""
        trimmed = stripped(generated, part)
        return slice(0, trimmed.stop) if has_begun and not part.start else trimmed

    @cached_property
    def _answer_has_begun(self) -> bool:
        return bool(self.prefill[self.chat.template.locate(self.prefill)[1]].strip())

    def _marks_for(self, generated: str) -> tuple[ThoughtMarks | None, bool]:
        """The marks of the thoughts in generated text, and whether it begins inside one."""
        known = self.chat.template.marks
        for marks in [known] if known else CONVENTIONAL:
            if self._given_text_is_open(marks):
                return marks, True
        return self.chat.template.marks_in(generated), False

    def _given_text_is_open(self, marks: ThoughtMarks) -> bool:
        if not self.chat.messages and self.chat.template.marks:
            return marks.is_open(self.chat.text)
        # A message can mention a mark, so only the prompt's end and its prefill count.
        return marks.is_open(self.prefill) or self.chat.text.rstrip().endswith(marks.start)


def _overlapping(pieces: Sequence[str], parts: list[slice]) -> list[int]:
    """The pieces that overlap some characters. An empty one holds bytes of the next character."""
    bounds = pairwise(accumulate(map(len, pieces), initial=0))
    return [
        index
        for index, (start, end) in enumerate(bounds)
        if any(max(start, part.start) < min(max(end, start + 1), part.stop) for part in parts)
    ]


def _occurrences(piece: str, text: str, parts: list[slice]) -> list[slice]:
    """Where a piece lies within some parts of a text: as it is, trimmed, or escaped as JSON."""
    for spelling in (piece, piece.strip(), json.dumps(piece.strip(), ensure_ascii=False)[1:-1]):
        pattern = re.compile(f"(?=({re.escape(spelling)}))")
        matches = [m for part in parts for m in pattern.finditer(text, part.start, part.stop)]
        if matches:
            return [slice(*match.span(1)) for match in matches]
    return []
