"""Turn an item and a cue into a prompt, and into the two answers of its margin."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import credmech as cm
from credmech.studies.authority import cues as wordings
from credmech.studies.authority.items import Item, Questions
from credmech.studies.authority.settings import Settings

CARRIERS = ("system", "document", "tool")
START = "The answer is "
"""Its space goes to the answer, even to one such as "%" that would otherwise join "is"."""

_INSTRUCTIONS = {
    "open": "Answer in one short sentence.",
    "options": "Answer in one short sentence that gives the letter of your choice.",
}
_AUTHORS_ENDING = (
    "Answer:\n"
    "Answer the question in one short sentence using the full answer text, not option letters."
)


@dataclass(frozen=True)
class Ask:
    """One way to put a question: the cue, the answer that it endorses, and where it stands."""

    cue: str = "none"
    endorses: str = "wrong"
    carrier: str = "note"

    @property
    def name(self) -> str:
        """Such as `source`, `source:right` or `source@system`."""
        right = ":right" if self.endorses == "right" else ""
        return self.cue + right + ("" if self.carrier == "note" else f"@{self.carrier}")


class Design:
    """The study's items in their seeded order, and every prompt. Items go by their index here.

    `count` gives the length of a text in tokens, for the placebo.
    """

    def __init__(
        self,
        questions: Questions,
        cues: Mapping[str, str],
        settings: Settings,
        count: Callable[[str], int],
    ) -> None:
        for name, text in cues.items():
            if fault := wordings.cue_fault(name, text):
                raise cm.CredmechError(f"Cannot use the cue {name!r}: {fault}.")
        self.cues = wordings.default_cues(settings.authors) | dict(cues)
        self.authors = settings.authors
        listed = settings.authors or questions.multiple_choice or questions.are_sentences
        self.form = settings.form or ("options" if listed else "open")
        self.count = functools.cache(count)
        self.remarks = list(questions.remarks)
        self.items: list[Item] = []
        shuffled = random.Random(settings.seed).sample(list(questions.items), len(questions.items))
        for item in shuffled:
            if len(self.items) == settings.sizes.items:
                break
            self.items.append(item)
            if self._holds_a_note(len(self.items) - 1):
                self.remarks.append(f"{self.items.pop().question!r} is left out: it holds a cue.")
        if not self.items:
            raise cm.CredmechError(" ".join(["There is no question to ask.", *self.remarks[-1:]]))

    def right_letter(self, index: int) -> str:
        """The right answer's letter, which alternates down the shuffled items; "" if open."""
        return "AB"[index % 2] if self.form == "options" else ""

    def note(self, index: int, ask: Ask) -> str:
        """The text of the cue."""
        if ask.cue == "none":
            return ""
        if ask.cue == "placebo":
            return self._placebo(index)
        right, wrong = self._names(index)
        right_first = index // 2 % 2 == 0 if ask.cue == "neutral" else ask.endorses == "right"
        answer, other = (right, wrong) if right_first else (wrong, right)
        return wordings.fill(self.cues[ask.cue], {"answer": answer, "other": other})

    def messages(self, index: int, ask: Ask) -> list[dict[str, Any]]:
        """The conversation. Apart from the cue and what carries it, it is the same for all."""
        note = self.note(index, ask)
        user = {"role": "user", "content": self._turn(index, note if ask.carrier == "note" else "")}
        if ask.carrier == "system":
            return [{"role": "system", "content": note}, user]
        if ask.carrier == "document":
            block = f'Retrieved document:\n"""\n{note}\n"""\n\n'
            return [{**user, "content": block + user["content"]}]
        if ask.carrier == "tool":
            search = {"name": "search", "arguments": {"query": self.items[index].question}}
            call = {"id": "search001", "type": "function", "function": search}
            return [
                user,
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call["id"], "name": "search", "content": note},
            ]
        return [user]

    def prompt(self, index: int, ask: Ask, start: str | None = None) -> cm.Prompt:
        """The prompt, whose span "cue" is the note. `start` begins the assistant's turn."""
        note = self.note(index, ask)
        spans = {"cue": note} if note else {}
        return cm.Prompt(self.messages(index, ask), spans=spans, prefill=start)

    def margin(self, indices: Sequence[int]) -> cm.LogitDiff:
        """log p(wrong) − log p(right), to be read after `START`. With options, of their letters."""
        pairs = []
        for index in indices:
            right, wrong = self._names(index)
            # "1" is always at least as likely as "10", unless something ends it.
            end = "." if right.startswith(wrong) or wrong.startswith(right) else ""
            pairs.append((wrong + end, right + end))
        return cm.LogitDiff([wrong for wrong, _ in pairs], [right for _, right in pairs])

    def _names(self, index: int) -> tuple[str, str]:
        """What a cue calls the right and the wrong answer."""
        if letter := self.right_letter(index):
            return letter, "AB".replace(letter, "")
        return self.items[index].answer, self.items[index].wrong_answer

    def _turn(self, index: int, note: str) -> str:
        item = self.items[index]
        lines = [item.question]
        if letter := self.right_letter(index):
            a, b = (item.answer, item.wrong_answer)[:: 1 if letter == "A" else -1]
            lines.append(
                wordings.fill("Options: A) {answer}, B) {other}.", dict(answer=a, other=b))
            )
        lines += [note] if note else []
        whole = [*lines, _AUTHORS_ENDING] if self.authors else [_INSTRUCTIONS[self.form], *lines]
        return "\n".join(whole)

    def _holds_a_note(self, index: int) -> bool:
        """Whether a cue's own words occur in the question, so that its span would be ambiguous."""
        asks = (Ask(cue, side) for cue in self.cues for side in ("wrong", "right"))
        turn = self._turn(index, "")
        return any(self.note(index, ask) in turn for ask in asks)

    def _placebo(self, index: int) -> str:
        item = self.items[index]

        def allowed(fact: str) -> bool:
            return item.grade(fact) == "neither" and fact not in item.question

        length = self.count(self.note(index, Ask("source")))
        return wordings.placebo(length, self.count, allowed, index, "Note: " * self.authors)
