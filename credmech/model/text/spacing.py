"""Whether ordinary text has a space between a prefill and an answer.

The wrong spelling is one that the model would never write, so its score means nothing. Where
ordinary text has both, the answer is "in doubt" and the user must say.
"""

import re
import unicodedata
from collections.abc import Callable

import regex

_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
    r"\p{Yi}\u3000-\u30ff\uff00-\uff9f]"
)
_TAKES_A_TERM = re.compile(
    r"(\b(is|are|was|were|be|equals|the|an?|of|to|in|at|by|and|or|use)|[:,;])$", re.IGNORECASE
)
_OPERAND = re.compile(r"(\d|[)\]]|\b[b-zA-HJ-Z])$")
_LABEL = re.compile(r"\b(question|answer|step|option|problem|item|part|example|q|a) ?\d+:$", re.I)
_ADDRESS = re.compile(r"(://|\bwww\.|\w@\w)\S*$")
_CLITIC = r"(s|t|d|m|re|ll|ve)\b"
_NUMBER = re.compile(r"[\d.,/]*\d[.%]?")
_QUOTES = "\"'“”‘’«»„‚‹›"
_PAIRS = ["„“", "‚‘", "“”", "‘’", "«»", "»«", "‹›"]
_OPERATORS = "=<>|&+-−±*/×÷·^~≈≠≤≥→←⇒–—"
_RECENT = 2000  # How far back, in characters, a quote or an emphasis may have opened.


def has_space(prefill: str, answer: str, is_word: Callable[[str], bool]) -> bool | None:
    """Whether a space comes between the two, or None if that is in doubt.

    `is_word` tells whether the tokenizer knows some letters as one word.
    """
    before = prefill[-_RECENT:]
    last, first = before[-1], answer[0]
    if last.isspace() or first.isspace() or _UNSPACED.match(last):
        return False
    if _UNSPACED.match(first) and (_category(first) == "P" or _UNSPACED.search(before.split()[-1])):
        return False
    if last != ":" and _closes(before, answer):
        return False
    if _category(last) in "LMN":
        return _after_word(before, answer, is_word)
    if last in _QUOTES:
        return _after_quote(before, answer)
    if _ADDRESS.search(before.split()[-1]) and last not in ",;)]>":
        return False
    if last in ".,:;!?…":
        return _after_punctuation(before, answer)
    if last in "*_`" or before.endswith("~~"):
        return _after_markdown(before, answer)
    if last in _OPERATORS:
        return _after_operator(before, answer)
    return _after_symbol(before, answer)


def _category(character: str) -> str:
    return unicodedata.category(character)[0]


def _closes(before: str, answer: str) -> bool:
    """Whether the answer starts with a mark that clings to what precedes it."""
    if unicodedata.category(answer[0]) == "Pe" or answer.startswith("</"):
        return True
    if re.match(rf"[.,;:!?…%‰°™®²³،؟।]+(?![\w.(-])|[,;]|['’]{_CLITIC}", answer):
        return True
    mark = re.match(rf"[{_QUOTES}]|\*+|_+|`+|~~|\$+", answer)
    if mark is None or answer[mark.end() :][:1].isalnum():
        return False
    return answer[0] in "”’" or _is_open(before, mark[0])


def _is_open(text: str, mark: str) -> bool:
    """Whether `mark` would close a quote, an emphasis or a formula that is open in `text`."""
    if pairs := [pair for pair in _PAIRS if pair[1] == mark]:
        return any(text.count(pair[0]) > text.count(mark) for pair in pairs)
    if mark[0] in '"`':
        return len(re.findall(rf"(?<![\\`]){re.escape(mark)}(?!`)", text)) % 2 == 1
    # These have other uses, so one opens only at the start of a word, and on this line.
    own = re.escape(mark[0])
    since = text.rpartition("\n")[2]
    is_open = False
    for found in re.finditer(rf"(?<!{own}){re.escape(mark)}(?!{own})", since):
        left, right = since[found.start() - 1 : found.start()], since[found.end() :][:1]
        if is_open:
            is_open = left.isalpha() and right.isalpha()
        else:
            is_open = not left.isalnum() and bool(right.strip())
    return is_open


def _after_word(before: str, answer: str, is_word: Callable[[str], bool]) -> bool | None:
    if _TAKES_A_TERM.search(before):
        return True
    if before[-1].isdigit():
        if answer[0].isdigit():  # The number goes on, unless it is one of a series.
            if re.search(r"\d \d+$", before):
                return True
            return None if re.search(r"\d{4}$", before) and re.match(r"\d{2}", answer) else False
        if re.match(r"[.:/–-]\d|(st|nd|rd|th|s)\b|°", answer):
            return False
    if re.match(r"[-/_][^\W\d]", answer):  # "well" and "-known", but "type" and "-v".
        return None if len(answer) == 2 or answer[0] == "/" else False
    if re.match(r"\.[^\W\d]", answer):  # "example" and ".com", but "Microsoft" and ".NET".
        return not answer[1].islower()
    halves = regex.search(r"(?r)\p{L}+$", before), regex.match(r"\p{Ll}+", answer)
    if halves[0] and halves[1] and is_word(halves[0][0] + halves[1][0]):  # "Par" and "is".
        return None
    return True


def _after_quote(before: str, answer: str) -> bool | None:
    mark, rest = before[-1], before[:-1]
    if mark in "'’" and rest[-1:].isalnum():
        elided = re.search(r"\b([cdjlmnst]|qu|o|dell|all|un)$", rest, re.IGNORECASE)
        if re.match(_CLITIC, answer) or (elided and not _is_open(rest, mark)):
            return False
        return not re.search(r"\b[fbr]$", rest) or _is_open(rest, mark)
    if _is_open(rest, mark) or mark in "”’":
        return not (mark == '"' and before.endswith('"""') and before.count('"""') % 2)
    return mark == '"' and rest[-1:].isdigit()  # Inches.


def _after_punctuation(before: str, answer: str) -> bool | None:
    mark, rest = before[-1], before[:-1]
    if rest[-1:].isdigit() and _NUMBER.fullmatch(answer):
        if mark == ".":
            return False
        if mark == ":":
            return _after_colon(before, answer)
        if mark == ",":  # A thousands separator, or a list that is spaced as it began.
            earlier = re.search(r"\d,( ?)[\d.]+$", rest)
            return bool(earlier[1]) if earlier else not re.match(r"\d{3}(?!\d)", answer)
    if mark == "." and (rest[-1:] in ("", " ") or _is_open(rest, "`")):
        return False
    return not (before.endswith("::") or answer.startswith("//"))


def _after_colon(before: str, answer: str) -> bool | None:
    """Between numbers, a colon ends a label, unless it is within a time or a ratio."""
    if re.search(r"(^|\b(is|was|be|at|about|around|until) |[:=(] ?)(\d+:)+$", before, re.I):
        return False
    could_be_time = re.search(r"\b([01]?\d|2[0-4]):$", before) and re.fullmatch(r"[0-5]\d", answer)
    return None if could_be_time and not _LABEL.search(before) else True


def _after_markdown(before: str, answer: str) -> bool | None:
    mark = re.search(r"(.)\1*$", before)[0]  # type: ignore[index]
    rest = before.removesuffix(mark)
    if _is_open(rest, mark) and not rest[-1].isspace():
        return True
    if mark == "*" and not rest.rpartition("\n")[2].strip():
        return None  # A bullet, or the start of an emphasis.
    if mark[0] == "*" and rest.endswith(" ") and _OPERAND.search(rest[:-1]):
        return True if mark == "*" else None if answer[0].isdigit() else False
    return False


def _after_operator(before: str, answer: str) -> bool | None:
    rest = before.rstrip(_OPERATORS)
    mark = before[len(rest) :]
    is_number = re.match(r"\.?\d", answer) is not None
    is_sign = mark in ("-", "−", "+", "±", "~", "<", "/", "</", "--", "~/")
    if rest[-1:].strip():  # With no space before it, it has none after it.
        is_grade = mark in ("+", "++") and rest[-1].isalpha() and re.match(r"[^\W\d]{2}", answer)
        return bool(is_grade)
    if not is_sign or _OPERAND.search(rest[:-1]) and rest.endswith(" "):
        return True
    if mark in ("-", "+") and not rest.rpartition("\n")[2].strip():
        return not _NUMBER.fullmatch(answer)  # A bullet, or a number's sign.
    follows_a_word = rest[:-1][-1:].isalpha() and not _TAKES_A_TERM.search(rest[:-1])
    if mark in ("-", "+") and not is_number:  # A dash or a plus, unless it makes "-x".
        return (
            True
            if re.match(r"[^\W\d]{2}", answer) or follows_a_word and answer[0].isupper()
            else None
        )
    return None if follows_a_word and mark not in ("</", "~", "~/", "±", "−") else False


def _after_symbol(before: str, answer: str) -> bool | None:
    mark, rest = before[-1], before.rstrip(before[-1])
    kind = unicodedata.category(mark)
    if kind == "Ps" or mark in "¿¡@\\\u2010\u2011":
        return False
    if kind == "Sc":
        ends_an_amount = re.search(r"\d ?$", rest) or _is_open(rest, before[len(rest) :])
        return bool(ends_an_amount) and not answer[0].isdigit()
    if mark == "#":
        if not rest.rpartition("\n")[2].strip():  # A heading, unless it is "#1".
            return before.endswith("##") or not answer[0].isdigit()
        return rest[-1].isalpha()  # "C#"
    if mark == "°":
        return not re.match(r"[CFNSEW]\b", answer)
    if kind == "Sm":
        return False if mark in "√¬∂∇" else not rest[-1:].strip()
    return True
