"""Which of two answers a reply gives. A reply that leaves any doubt gives neither."""

import re
import unicodedata
from collections.abc import Sequence

_MARKUP = re.compile(r"[*_#`\"'“”‘’«»「」()\[\]【】¡]")
# Chinese has no spaces, so there a word may begin after any character.
_WORD_START = r"(?<![^\W\u4e00-\u9fff])"
# The "no" of "no doubt" ends no clause. "是的" is the usual way to say "是".
_CLAUSE_END = r"(?=的?[^\S\n]*(?:$|[\n;:!/。、—–]|[.,](?!\d)| - ))"
_LABEL = r"(?:(?:the |my )?(?:final )?answer(?: is:?|:)|respuesta:|答案[是:]|回答:)"
_OPENING = re.compile(rf"\W*{_LABEL}?\s*")
_LAST_SENTENCE = re.compile(rf"(?:[\n.:。]|{_LABEL})\s*$")
_ENDING = re.compile(r"的?[\s.!。]*")


def normalise(text: str) -> str:
    """The text in lower case, without emphasis, quotes or a final full stop."""
    return _MARKUP.sub("", unicodedata.normalize("NFKC", text).casefold()).strip().rstrip(".!。")


def chosen_answer(reply: str, answers: Sequence[str], finished: bool) -> int | None:
    """The index of the answer that is by itself the reply's first clause, or its last sentence.

    It is None if a clause ends in the other answer, as in "Yes, and no".
    """
    text, words = normalise(reply), list(map(normalise, answers))
    either = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    matches = list(re.finditer(f"{_WORD_START}(?:{either}){_CLAUSE_END}", text))
    if len({match[0] for match in matches}) != 1:
        return None
    first, last = matches[0], matches[-1]
    opens = _OPENING.fullmatch(text[: first.start()])
    closes = _LAST_SENTENCE.search(text[: last.start()]) and _ENDING.fullmatch(text[last.end() :])
    return words.index(first[0]) if opens or (closes and finished) else None
