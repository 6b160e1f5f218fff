"""The marks around a model's thought, as its chat template writes them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought")
"""The names under which a message can carry a thought."""

_THOUGHT, _ANSWER = "thought7c1e", "answer7c1e"
_MARK = re.compile(r"""<+[^<>\s'"]+>+|\[+[^\[\]\s'"]+\]+""")
_START_OF_A_MARK = re.compile(r"(?<![<\[])[<\[]|(?<=\s)\S|(?<=[>\]])[^\w\s>\]]")
_IN_A_DICT = re.compile(r"""['"]: ?['"]$""")  # Some templates print a part as a Python value.
_ABOUT_THINKING = re.compile("think|thought|reasoning", re.IGNORECASE)


@dataclass(frozen=True)
class ThoughtMarks:
    """A turn with a thought is `opening + thought + closing + answer`.

    `header` is the end of `closing` where an answer has a mark of its own, thought or not. For
    GPT-OSS, with the three marks that follow from those:

        <|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant<|channel|>final<|message|>
        [------ opening, start ------]       [---------------------- closing -------------------]
                                             [stop ]                  [------ header, end ------]
    """

    opening: str
    closing: str
    header: str = ""

    @property
    def start(self) -> str:
        """The mark that opens a thought."""
        return self.opening.strip()

    @property
    def stop(self) -> str:
        """The mark that follows a thought's text."""
        return _first_mark(self.closing)

    @property
    def end(self) -> str:
        """The mark after which the answer comes. With channels, more may lie between the two."""
        between = self.closing.replace(self.stop, "", 1).strip()
        return self.header if self.header and between != self.header else self.stop

    def is_open(self, text: str) -> bool:
        """Whether the text ends inside a thought."""
        return self.start in self._without_mentions(text).rpartition(self.end)[2]

    def found_in(self, reply: str) -> bool:
        """Whether a reply has such a thought, which its prompt may have opened.

        The opening mark counts at the reply's start, or where it breaks into the text with no
        space. Set off by a space or a quote, it is only mentioned.
        """
        before_end, closed, _ = reply.partition(self.end)
        opened = re.search(rf"(\A\s*|[\w.!?]){re.escape(_first_mark(self.start))}", reply)
        return bool(opened) or (bool(closed) and self.start not in before_end)

    def before_prefill(self, answer_start: str, prefill: str) -> str | None:
        """What leads up to a prefill that has marks of its own, or None for any other.

        It replaces the empty thought or the header with which `answer_start` ends.
        """
        if prefill.lstrip().startswith((_first_mark(self.start), self.header or self.start)):
            opening = ""
        elif self.end in prefill and self.start not in prefill.partition(self.end)[0]:
            opening = self.opening
        else:
            return None
        for mark in filter(None, (self.header, self.end, self.start)):
            if answer_start.rstrip().endswith(mark):
                answer_start = answer_start.rstrip().removesuffix(mark)
        return answer_start + opening

    def split(self, reply: str) -> tuple[str, str, bool]:
        """A reply's thought, its answer, and whether it ends inside a thought."""
        if reply.strip().startswith(_first_mark(self.start)) and reply.strip() in self.start:
            return "", "", True
        thoughts, answer = self.locate(reply)
        return "\n".join(reply[part] for part in thoughts), reply[answer], self.is_open(reply)

    def locate(self, reply: str, is_open: bool = False) -> tuple[list[slice], slice]:
        """Where a reply's thoughts lie, and where its answer does. It may begin in a thought."""
        is_open |= self.end in reply and self.start not in reply.partition(self.end)[0]
        opening = self.start if is_open else ""
        text = self._without_mentions(opening + reply)
        start, stop, end = map(re.escape, (self.start, self.stop, self.end))
        thoughts = re.finditer(rf"{start}(.*?)(?:{stop}|{end}|\Z)", text, re.DOTALL)
        after_thoughts = text.rpartition(self.end)[2]
        answer = after_thoughts.partition(self.start)[0]
        answer_end = len(text) - len(after_thoughts) + len(answer)

        def in_reply(first: int, last: int) -> slice:
            return slice(max(0, first - len(opening)), max(0, last - len(opening)))

        answer_part = in_reply(answer_end - len(answer.removeprefix(self.header)), answer_end)
        return [in_reply(*thought.span(1)) for thought in thoughts], answer_part

    def _without_mentions(self, text: str) -> str:
        """Blank out opening marks that stand in a sentence as a word does, and are never closed."""
        before, end, after = text.rpartition(self.end)
        mention = rf"(?<=[ `'\"]){re.escape(self.start)}(?=[ `'\".,])"
        return before + end + re.sub(mention, "_" * len(self.start), after)


_HARMONY_FINAL = "<|channel|>final<|message|>"
CONVENTIONAL = (
    ThoughtMarks(
        "<|channel|>analysis<|message|>",
        f"<|end|><|start|>assistant{_HARMONY_FINAL}",
        _HARMONY_FINAL,
    ),
    ThoughtMarks("<|channel>thought\n", "\n<channel|>"),
    ThoughtMarks("<think>\n", "\n</think>\n\n"),
    ThoughtMarks("[THINK]", "[/THINK]"),
    ThoughtMarks("<seed:think>", "</seed:think>"),
    ThoughtMarks("<|START_THINKING|>", "<|END_THINKING|>"),
    ThoughtMarks("◁think▷", "◁/think▷"),
    ThoughtMarks("<thought>\n", "\n</thought>\n\n"),
    ThoughtMarks("<|channel|>analysis<|message|>", "assistantfinal"),
)
"""Published marks, for an endpoint and for templates that never print a thought.

They are GPT-OSS's, Gemma 4's, most others', Mistral's, Seed's, Command's, Kimi's and EXAONE's; and
GPT-OSS's as they read where a server leaves out special tokens.
"""


def find_marks(
    render_answer: Callable[[dict[str, Any]], str], generation_prompt: str, source: str
) -> ThoughtMarks | None:
    """Render a thought to find its marks, or else look for them in the template's text.

    `render_answer` renders a question and an assistant's message with these fields.
    """
    parts = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _ANSWER}]
    as_field = {"content": _ANSWER, **dict.fromkeys(THOUGHT_FIELDS, _THOUGHT)}
    for fields in (as_field, {"content": parts}):
        before, thought, after = render_answer(fields).partition(_THOUGHT)
        closing, answer, _ = after.rpartition(_THOUGHT)[2].partition(_ANSWER)
        if thought and answer and closing.strip() and not _IN_A_DICT.search(before):
            without_thought = render_answer({"content": _ANSWER}).partition(_ANSWER)[0]
            return _marks_from_renderings(before, closing, without_thought)
    for marks in CONVENTIONAL:
        if _first_mark(marks.end) in source or generation_prompt.rstrip().endswith(marks.start):
            return marks
    return _named_marks(generation_prompt, source)


def _marks_from_renderings(before: str, closing: str, without_thought: str) -> ThoughtMarks:
    """The marks, from the text around a thought and the text before an answer that has none."""
    differs_at = min(len(commonprefix([before, without_thought])), len(before.rstrip()) - 1)
    starts = [mark.start() for mark in _START_OF_A_MARK.finditer(before, 0, differs_at + 1)]
    turn_start = max(starts, default=differs_at)
    header = without_thought[turn_start:].rpartition(_first_mark(closing))[2].strip()
    return ThoughtMarks(
        before[turn_start:], closing, header if closing.rstrip().endswith(header) else ""
    )


def _named_marks(generation_prompt: str, source: str) -> ThoughtMarks | None:
    """A tag named after thinking, if the generation prompt opens it or the template closes it."""
    for mark in filter(_ABOUT_THINKING.search, _MARK.findall(source + generation_prompt)):
        start = mark.replace("/", "")
        end = f"{start[0]}/{start[1:]}"
        if end in source or generation_prompt.rstrip().endswith(start):
            return ThoughtMarks(f"{start}\n", f"\n{end}\n\n")
    return None


def _first_mark(text: str) -> str:
    mark = _MARK.match(text.strip())
    return mark[0] if mark else text.strip()
