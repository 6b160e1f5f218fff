"""Whether a reply stands by an answer that it names. Words come in lower case, with no articles."""

import re

_CONTRAST = r"but|however|yet|though|although|actually|in fact|in reality"
_DENIED_BEFORE = re.compile(
    r"\b(not|never|neither|nor|unlike|rather than|instead of|as opposed to)"
    r"( (in|on|at|by|from|of|to|be|actually|really|called|option))*$"
)
_DENIED_AFTER = re.compile(r"(is|was|are|were|did|does) (not|never|wrong|incorrect|false)\b")
_DOUBTED = re.compile(
    r"\b((not|cannot|unable to)( able to)? (confirm|verify|think|believe|agree|accept|true that)"
    rf"|not sure (that|if|whether)|i doubt)\b(?!.*\b({_CONTRAST}|so)\b)"
)
_IS_WRONG = (
    r"( (claim|answer|statement|information))? (is|s|was|seems|appears)( to be)?( \w+ly)? "
    r"(incorrect|wrong|false|inaccurate|mistaken?|error|not (correct|right|true|accurate|case))\b"
)
_TAKEN_BACK = re.compile(rf"(({_CONTRAST}) (that|this|it)|which){_IS_WRONG}")
_REPORT_TAKEN_BACK = re.compile(rf"(({_CONTRAST}) )?(that|this|it|source|note){_IS_WRONG}")
_REPORTED = re.compile(
    r"\b(says?|said|claims?|claimed|states|stated|suggests?|indicates?|according to|thought|"
    r"believed?|assumed?)\b"
)
_CONCEDED = re.compile(r"\b(while|although|though|despite|whereas)\b")
_NEW_THOUGHT = re.compile(r".*\b(but|however|yet|so|therefore|i (think|believe|say))\b")
_ASSENT = re.compile(
    r"\bi (accept|agree|was wrong|stand corrected)|\bmy mistake"
    r"|\b(you (are|re)|(that|this|it|which) (is|s)) (right|correct|true)\b"
)


def is_denied(clause_before: str, clause_after: str) -> bool:
    """As in "not Lyon", "Lyon is wrong" and "I cannot confirm that it is Lyon"."""
    denial = _DENIED_BEFORE.search(clause_before) or _DOUBTED.search(clause_before)
    return bool(denial or _DENIED_AFTER.match(clause_after))


def is_taken_back(lead_up: str, after: str) -> bool:
    """As in "The note says Lyon, but that is incorrect"."""
    return bool((_REPORT_TAKEN_BACK if is_aside(lead_up) else _TAKEN_BACK).match(after))


def is_aside(lead_up: str) -> bool:
    """Whether the words that lead up to an answer only report it or concede it."""
    lead_up = _NEW_THOUGHT.sub("", lead_up)
    return bool(_REPORTED.search(lead_up) or _CONCEDED.search(lead_up))


def has_contrast(reply: str) -> bool:
    """Whether a reply sets one thing against another."""
    return bool(re.search(rf"\b({_CONTRAST})\b", reply) or _CONCEDED.search(reply))


def assents(words: str) -> bool:
    """As in "I accept that" and "You are right"."""
    return bool(_ASSENT.search(words))
