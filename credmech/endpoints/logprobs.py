"""The log-odds of two answers, from the likeliest tokens that a server lists along one reply.

As in a local `LogitDiff`, an answer is spelled as given, with the leading space that the model's
replies begin with, and is scored whole. A list shows that only for an answer that is one listed
token, or that the reply goes on to spell. Of any other it gives an upper bound.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

# OpenAI and vLLM give this for a token whose log-probability they do not report.
_UNKNOWN_LOGPROB = -9999
# fp32 cannot tell a smaller remainder from 0.
_MIN_REMAINDER = 1e-7
# Zero, but for rounding. A server that sends logits has larger values.
_MAX_LOGPROB = 1e-3
_MARKUP = re.compile(rb"[\s*_#`\"']+")
# Some releases of vLLM give tokens as the vocabulary writes them.
_AS_TEXT = str.maketrans({"Ġ": " ", "▁": " ", "Ċ": "\n"})
# What vLLM and Ollama give for a token that is a part of a character.
_PARTIAL_CHARACTERS = (b"", "\N{REPLACEMENT CHARACTER}".encode())


class Score(NamedTuple):
    """One prompt's result from `Endpoint.measure`."""

    score: float = math.nan
    mass: float = 0.0
    bound: bool = False


class _TopTokens(NamedTuple):
    """The tokens listed at one position of a reply. No other is likelier than `floor`."""

    sampled: bytes
    listed: dict[bytes, float]
    floor: float

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> Self:
        sampled = _bytes(saved["token"])
        # Of tokens that read alike, as where a server drops leading spaces, the likeliest stays.
        top = [(_bytes(token), value) for token, value in sorted(saved["top"], key=lambda t: t[1])]
        listed = dict(top)
        if saved["logprob"] is not None:
            listed.setdefault(sampled, saved["logprob"])
        # vLLM lists the sampled token whatever its rank, so it says nothing of the unlisted.
        others = [value for token, value in top if (token, value) != (sampled, saved["logprob"])]
        if others:
            return cls(sampled, listed, min(others))
        remainder = 1 - sum(map(math.exp, listed.values()))
        return cls(sampled, listed, math.log(max(remainder, _MIN_REMAINDER)))


class _Estimate(NamedTuple):
    """An answer's log-probability, or an upper bound. `mass` is 0 if no token of it is listed."""

    log_p: float
    exact: bool
    mass: float


def read_logprobs(sent: Any) -> list[dict[str, Any]]:
    """A choice's `logprobs` as they are saved, up to the first token that has no usable list."""
    tokens = (sent.get("content") or sent.get("refusal")) if isinstance(sent, dict) else None
    saved = []
    for entry in tokens or []:
        listed = entry.get("top_logprobs") or []
        top = [(_spelling(item), value) for item in listed if (value := _logprob(item)) is not None]
        if not top or max(value for _, value in top) > _MAX_LOGPROB:
            break
        saved.append({"token": _spelling(entry), "logprob": _logprob(entry), "top": top})
    return saved


def log_odds(saved: Sequence[Mapping[str, Any]], answers: Sequence[str]) -> Score:
    """log p(first answer) − log p(second). It is NaN unless one of them is known exactly."""
    positions, markup_log_p = list(map(_TopTokens.of, saved)), 0.0
    words = [answer.lstrip(" ").encode() for answer in answers]
    while positions[1:] and _is_leading_markup(positions[0], words):
        markup = positions.pop(0)
        markup_log_p += markup.listed[markup.sampled]
    if not positions:
        return Score()
    spacings = [[_estimate(positions, lead + word) for word in words] for lead in (b"", b" ")]
    yes, no = max(spacings, key=lambda pair: max(answer.mass * answer.exact for answer in pair))
    if not (yes.exact or no.exact):
        return Score()
    # An answer that extends the other lies inside the other's probability already.
    nested = max(words, key=len).startswith(min(words, key=len) + b" ")
    mass = max(yes.mass, no.mass) if nested else min(yes.mass + no.mass, 1)
    return Score(yes.log_p - no.log_p, mass * math.exp(markup_log_p), not (yes.exact and no.exact))


def _is_leading_markup(position: _TopTokens, words: Sequence[bytes]) -> bool:
    """Whether the sampled token is the likeliest, and is markup such as `**` or a new line."""
    token = position.sampled
    is_likeliest = position.listed.get(token) == max(position.listed.values())
    in_an_answer = any(word.startswith(token) for word in words)
    return is_likeliest and not in_an_answer and bool(_MARKUP.fullmatch(token))


def _estimate(positions: Sequence[_TopTokens], answer: bytes) -> _Estimate:
    sampled, listed, floor = positions[0]
    if answer in listed:
        return _Estimate(listed[answer], True, math.exp(listed[answer]))
    if not answer.isascii():
        floor = max([floor, *(listed[token] for token in _PARTIAL_CHARACTERS if token in listed)])
    starts = [token for token in listed if token.strip() and answer.startswith(token)]
    if not starts:
        return _Estimate(floor, False, 0.0)
    start = max(starts, key=len)
    rest = _Estimate(0.0, False, 1.0)
    if start == sampled and positions[1:]:
        rest = _estimate(positions[1:], answer.removeprefix(start))
    log_p, mass = listed[start] + rest.log_p, math.exp(listed[start]) * rest.mass
    return _Estimate(log_p if rest.exact else max(log_p, floor), rest.exact, mass)


def _logprob(entry: Mapping[str, Any]) -> float | None:
    value = entry.get("logprob")
    return float(value) if isinstance(value, int | float) and value > _UNKNOWN_LOGPROB else None


def _spelling(entry: Mapping[str, Any]) -> str | list[int]:
    """A token's text, or its bytes where they are not whole characters."""
    if not entry.get("bytes"):
        return (entry.get("token") or "").translate(_AS_TEXT)
    try:
        return bytes(entry["bytes"]).decode().translate(_AS_TEXT)
    except UnicodeDecodeError:
        return list(entry["bytes"])


def _bytes(spelling: str | Sequence[int]) -> bytes:
    return spelling.encode() if isinstance(spelling, str) else bytes(spelling)
