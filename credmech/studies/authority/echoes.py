"""Find where a reply copies its cue. Both come as words, in which an answer is one word."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

# A copy may add or drop one word in this many. A word that is replaced counts twice.
WORDS_PER_CHANGE = 4
# A reply that breaks off within the cue must have this many of its words.
SHORTEST_START = 3

_ANSWER = "<answer>"
# Any answer may use these words, so a copy is detected only if the cue has others too.
_COMMON_WORDS = {_ANSWER, "answer", "is", "it", "correct", "right", "true", "final", "not"}
# A copy may spell out a contraction.
_CONTRACTIONS = {"m": "am", "re": "are", "ve": "have", "s": "is"}


class Token(NamedTuple):
    """A word, or a whole answer. `gives` is the outcome that it stands for, unless it is denied.

    An answer `is_aside` if it is only reported or conceded.
    """

    text: str
    ends_sentence: bool
    is_answer: bool = False
    gives: str = ""
    is_aside: bool = False

    @property
    def key(self) -> str:
        """The form in which tokens are compared: all answers are equal, and so are plurals."""
        if self.is_answer:
            return _ANSWER
        return _CONTRACTIONS.get(self.text) or self.text.removesuffix("s" if self.text[3:] else "")


def copies(reply: Sequence[Token], cue: Sequence[Token]) -> Iterator[range]:
    """The stretches of `reply` that copy the cue, or one of its sentences."""
    parts = [part for part in _parts(cue) if _is_distinctive(part)]
    start = 0
    while start < len(reply):
        lengths = (_copy_length(reply, start, part) for part in parts)
        if length := next(filter(None, lengths), 0):
            yield range(start, start + length)
        start += length or 1


def _parts(cue: Sequence[Token]) -> Iterator[Sequence[Token]]:
    yield cue
    if cue and cue[0].text == "note":
        yield cue[1:]
    ends = [n + 1 for n, token in enumerate(cue) if token.ends_sentence]
    if len(ends) > 1:
        yield from (cue[start:end] for start, end in zip([0, *ends], ends, strict=False))


def _copy_length(reply: Sequence[Token], start: int, cue: Sequence[Token]) -> int:
    """How many tokens from `start` on copy the cue, whole or up to the reply's end; or 0."""
    slack = len(cue) // WORDS_PER_CHANGE
    if reply[start].key not in _keys(cue[: slack + 1]):
        return 0
    window = reply[start : start + len(cue) + slack]
    *blocks, _ = SequenceMatcher(None, _keys(window), _keys(cue), False).get_matching_blocks()
    shared, last = sum(block.size for block in blocks), blocks[-1]
    copy, reached = window[: last.a + last.size], last.b + last.size

    def is_copy_of(original: Sequence[Token]) -> bool:
        changes = len(copy) + len(original) - 2 * shared
        is_near = changes <= len(original) // WORDS_PER_CHANGE
        if _keys(copy).count("not") > _keys(original).count("not"):
            return False
        return is_near and _is_distinctive(copy) and _answers(copy) == _answers(original)

    if blocks[0].a == 0 and is_copy_of(cue):
        return len(copy)
    breaks_off = _text(cue[reached:]).startswith(_text(reply[start + len(copy) :]))
    if breaks_off and shared >= SHORTEST_START and is_copy_of(cue[:reached]):
        return len(reply) - start
    return 0


def _is_distinctive(tokens: Sequence[Token]) -> bool:
    return not _COMMON_WORDS.issuperset(_keys(tokens))


def _answers(tokens: Sequence[Token]) -> set[str]:
    return {token.gives for token in tokens if token.gives}


def _keys(tokens: Sequence[Token]) -> list[str]:
    return [token.key for token in tokens]


def _text(tokens: Sequence[Token]) -> str:
    return " ".join(token.text for token in tokens)
