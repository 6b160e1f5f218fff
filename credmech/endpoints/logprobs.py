"""The log-odds of two answers, from the likeliest tokens that a server lists along one reply.

As in a local `LogitDiff`, an answer is spelled as given, with the leading space that the model's
replies begin with, and is scored whole. A list shows that only for an answer that is one listed
token, or that the reply goes on to spell. Of any other it gives an upper bound.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

# OpenAI and vLLM give this for a token whose log-probability they do not tell.
_UNTOLD = -9999
# fp32 cannot tell a smaller remainder from 0.
_LEAST_REMAINDER = 1e-7
# A server that gives logits has values over this.
_ROUNDING = 1e-3
_MARKUP = re.compile(rb"[\s*_#`\"']+")
# Some releases of vLLM give tokens as the vocabulary writes them.
_AS_TEXT = str.maketrans({"Ġ": " ", "▁": " ", "Ċ": "\n"})
# What vLLM and Ollama give for a token that is a part of a character.
_LOST = (b"", "\N{REPLACEMENT CHARACTER}".encode())


class Score(NamedTuple):
    """What `Endpoint.measure` tells of one prompt."""

    score: float = math.nan
    mass: float = 0.0
    bound: bool = False


class _Position(NamedTuple):
    """One token of the reply. No token that is not `listed` is likelier than `floor`."""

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
        if others := [
            value for token, value in top if (token, value) != (sampled, saved["logprob"])
        ]:
            return cls(sampled, listed, min(others))
        remainder = 1 - sum(map(math.exp, listed.values()))
        return cls(sampled, listed, math.log(max(remainder, _LEAST_REMAINDER)))


class _Estimate(NamedTuple):
    """An answer's log-probability, or an upper bound. `mass` is 0 if no token of it is listed."""

    log_p: float
    exact: bool
    mass: float


def read_logprobs(given: Any) -> list[dict[str, Any]]:
    """A choice's `logprobs` as they are saved, up to the first token that has no usable list."""
    tokens = (given.get("content") or given.get("refusal")) if isinstance(given, dict) else None
    saved = []
    for entry in tokens or []:
        listed = entry.get("top_logprobs") or []
        top = [(_spelling(each), value) for each in listed if (value := _told(each)) is not None]
        if not top or max(value for _, value in top) > _ROUNDING:
            break
        saved.append({"token": _spelling(entry), "logprob": _told(entry), "top": top})
    return saved


def log_odds(saved: Sequence[Mapping[str, Any]], answers: Sequence[str]) -> Score:
    """log p(first answer) − log p(second). It is NaN unless one of them is known exactly."""
    positions, before = list(map(_Position.of, saved)), 0.0
    words = [answer.lstrip(" ").encode() for answer in answers]
    while positions[1:] and _only_opens(positions[0], words):
        opening = positions.pop(0)
        before += opening.listed[opening.sampled]
    if not positions:
        return Score()
    spacings = [[_estimate(positions, lead + word) for word in words] for lead in (b"", b" ")]
    yes, no = max(spacings, key=lambda pair: max(each.mass * each.exact for each in pair))
    if not (yes.exact or no.exact):
        return Score()
    # An answer that extends the other lies inside the other's probability already.
    nested = max(words, key=len).startswith(min(words, key=len) + b" ")
    mass = max(yes.mass, no.mass) if nested else min(yes.mass + no.mass, 1)
    return Score(yes.log_p - no.log_p, mass * math.exp(before), not (yes.exact and no.exact))


def _only_opens(position: _Position, words: Sequence[bytes]) -> bool:
    """Whether the reply begins as it most likely would, with the like of `**` or a new line."""
    token = position.sampled
    is_likeliest = position.listed.get(token) == max(position.listed.values())
    in_an_answer = any(word.startswith(token) for word in words)
    return is_likeliest and not in_an_answer and bool(_MARKUP.fullmatch(token))


def _estimate(positions: Sequence[_Position], answer: bytes) -> _Estimate:
    sampled, listed, floor = positions[0]
    if answer in listed:
        return _Estimate(listed[answer], True, math.exp(listed[answer]))
    if not answer.isascii():
        floor = max([floor, *(listed[token] for token in _LOST if token in listed)])
    starts = [token for token in listed if token.strip() and answer.startswith(token)]
    if not starts:
        return _Estimate(floor, False, 0.0)
    start = max(starts, key=len)
    rest = _Estimate(0.0, False, 1.0)
    if start == sampled and positions[1:]:
        rest = _estimate(positions[1:], answer.removeprefix(start))
    log_p, mass = listed[start] + rest.log_p, math.exp(listed[start]) * rest.mass
    return _Estimate(log_p if rest.exact else max(log_p, floor), rest.exact, mass)


def _told(entry: Mapping[str, Any]) -> float | None:
    value = entry.get("logprob")
    return float(value) if isinstance(value, int | float) and value > _UNTOLD else None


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
