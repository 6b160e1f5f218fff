"""The number that is read from a model's answer."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from pandas.api.types import is_string_dtype
from torch import Tensor

from credmech.errors import CredmechError
from credmech.prompts.labels import require_same_order
from credmech.store.digests import digest

Answers = str | Sequence[str]
Ids = tuple[int, ...]
Logits = Float[Tensor, "read vocab"]


class _Column(tuple[str, ...]):
    """Answers that came in a Series, with its `rows`: the index, and no values."""

    def __init__(self, series: Iterable[str]) -> None:
        self.rows = _rows_of(series)


def _rows_of(given: object) -> pd.Series | None:
    return pd.Series(0, given.index) if isinstance(given, pd.Series) else None


@dataclass(frozen=True)
class _OfAnswers:
    """A readout whose fields are answers, of which it holds copies."""

    def __post_init__(self) -> None:
        for field in fields(self):
            answers = getattr(self, field.name)
            if isinstance(answers, str):
                continue
            if not isinstance(answers, Iterable) or isinstance(answers, Mapping | Set):
                raise CredmechError(
                    f"An answer is a str, or a list with one for each prompt, not {answers!r:.80}."
                )
            own = _Column(answers) if isinstance(answers, pd.Series) else tuple(answers)
            object.__setattr__(self, field.name, own)

    @property
    def digest(self) -> str:
        """The SHA-256 of the readout's content."""
        return digest(self)


@dataclass(frozen=True)
class LogitDiff(_OfAnswers):
    """log p(positive) − log p(negative), each answer scored whole.

    For answers of one token this is the difference of their logits. Each is a str, or one str per
    prompt.
    """

    positive: Answers
    negative: Answers


@dataclass(frozen=True)
class LogProb(_OfAnswers):
    """The log-probability of a whole answer: a str, or one str per prompt."""

    answer: Answers


@dataclass(frozen=True)
class KL:
    """KL(unedited ‖ edited) of the next token at the answer's start, in nats.

    The reference is the same prompt with no edits, whose own score is exactly 0. In `patch` it is
    the recipient, and a donor's score is its KL from that.
    """

    @property
    def digest(self) -> str:
        """The SHA-256 of the readout's content."""
        return digest(self)


@dataclass(frozen=True, eq=False, repr=False)
class Metric:
    """Your own `function(logits [batch, vocab], labels [batch]) -> [batch]`.

    `labels` is a tensor, array, list or Series with one label for each prompt, by position. The
    function gets numbers as a tensor on the logits' device, and strings as a numpy array.
    """

    function: Callable[[Float[Tensor, "batch vocab"], Any], Float[Tensor, " batch"]]
    labels: Any

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise CredmechError(
                f"Metric takes a function and then labels, not a {type(self.function).__name__}."
            )
        object.__setattr__(self, "rows", _rows_of(self.labels))
        object.__setattr__(self, "labels", _copy_of_labels(self.labels))

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"Metric({name}, {len(self.labels)} labels)"

    @property
    def digest(self) -> str:
        """The SHA-256 of the labels. The function is not part of it."""
        return digest(self)

    def content(self) -> tuple[Any, Any]:
        """For a digest: a function, whatever else the callable may be, and the labels."""
        return self.for_prompt, self.labels

    def for_prompt(self, index: int, count: int) -> "Function":
        """The function of the logits alone, for prompt `index` of `count`."""
        if len(self.labels) != count:
            raise CredmechError(f"The Metric has {len(self.labels)} labels for {count} prompts.")

        def function(logits: Float[Tensor, "1 vocab"]) -> Float[Tensor, "1"]:
            label = self.labels[[index]]  # A copy, which the function may change.
            is_number = isinstance(label, Tensor)
            return self.function(logits, label.to(logits.device) if is_number else label)

        return function


def _copy_of_labels(labels: Any) -> Tensor | np.ndarray:
    """Strings in an array; numbers in a tensor, in fp32 as the logits are, or in int64."""
    is_scalar = getattr(labels, "ndim", 1) == 0 or not isinstance(labels, Iterable)
    if is_scalar or isinstance(labels, str | Mapping | Set | pd.DataFrame):
        raise CredmechError(
            "A Metric's labels are a tensor, array, list or Series with one for each prompt, such "
            f"as frame['target'], not {labels!r:.80}."
        )
    if isinstance(labels, Tensor):
        array = (labels.float() if labels.is_floating_point() else labels).numpy(force=True)
    elif isinstance(labels, np.ndarray) and labels.dtype.kind in "biuf":
        array = labels
    else:
        each = [label.tolist() if hasattr(label, "tolist") else label for label in labels]
        if missing := [n for n, label in enumerate(each) if pd.isna(label) is True]:
            raise CredmechError(f"The Metric's label for prompt {missing[0]} is missing.")
        if each and all(isinstance(label, str) for label in each):
            return np.array(each, dtype=object)
        try:
            array = np.array(each)
        except ValueError as error:
            raise CredmechError("A Metric's labels must all have one shape.") from error
    dtypes = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}
    if array.dtype.kind not in dtypes:
        raise CredmechError(f"A Metric's labels are all numbers or all strings: {labels!r:.80}.")
    if len(nans := np.argwhere(np.isnan(array))):
        raise CredmechError(f"The Metric's label for prompt {nans[0, 0]} is missing.")
    return torch.from_numpy(np.array(array, dtypes[array.dtype.kind], order="C"))


Function = Callable[[Float[Tensor, "batch vocab"]], Float[Tensor, " batch"]]
Readout = LogitDiff | LogProb | KL | Metric | Function


def require_fit(readout: Readout | None, prompts: object) -> None:
    """Raise if a readout would be paired with a DataFrame's prompts in a way that was not meant."""
    if not isinstance(prompts, pd.DataFrame) or not isinstance(readout, _OfAnswers | Metric):
        return
    for own in [readout] if isinstance(readout, Metric) else vars(readout).values():
        require_same_order(getattr(own, "rows", None), prompts.index)
        if isinstance(own, str) and own in prompts and is_string_dtype(prompts[own]):
            raise CredmechError(
                f"The answer {own!r} is also a column of the prompts. For its values, pass "
                f"frame[{own!r}]; for the word itself, [{own!r}] * len(frame)."
            )


class Reduce:
    """Turns the logits of each position that is read into a few numbers, on the logits' device.

    A long sequence's logits come in pieces: `reads` says which of its reads these are.
    """

    def __call__(self, logits: Logits, reads: slice) -> Float[Tensor, "read k"]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class LogProbs(Reduce):
    """The log-probabilities of some tokens: each read's own, or one row of them for all reads."""

    tokens: Int[Tensor, "read k"]

    def __call__(self, logits: Logits, reads: slice) -> Float[Tensor, "read k"]:
        tokens = self.tokens if len(self.tokens) == 1 else self.tokens[reads]
        chosen = logits.gather(1, tokens.to(logits.device).expand(len(logits), -1))
        return chosen - logits.logsumexp(-1, keepdim=True)


class WholeLogits(Reduce):
    """All of them."""

    def __call__(self, logits: Logits, reads: slice) -> Logits:
        return logits


@dataclass(frozen=True)
class TopTokens(Reduce):
    """The `k` highest probabilities, and then their tokens' ids."""

    k: int

    def __call__(self, logits: Logits, reads: slice) -> Float[Tensor, "read 2*k"]:
        best = logits.softmax(-1).topk(self.k)
        return torch.cat([best.values, best.indices.float()], -1)


@dataclass(frozen=True)
class SideBySide(Reduce):
    """The columns of several reductions."""

    parts: Sequence[Reduce]

    def __call__(self, logits: Logits, reads: slice) -> Float[Tensor, "read k"]:
        return torch.cat([part(logits, reads) for part in self.parts], -1)


@dataclass(frozen=True)
class Apply(Reduce):
    """The user's own function, on one read at a time."""

    function: Function

    def __call__(self, logits: Logits, reads: slice) -> Float[Tensor, "read 1"]:
        return torch.cat([self._one(each) for each in logits.split(1)])

    def _one(self, logits: Float[Tensor, "1 vocab"]) -> Float[Tensor, "1 1"]:
        value = torch.as_tensor(self.function(logits.clone())).to(logits)
        if value.numel() != 1:
            raise CredmechError(
                "A readout function takes logits [batch, vocab] and returns [batch]; for a batch "
                f"of one it returned {list(value.shape)}."
            )
        return value.reshape(1, 1)


@dataclass(frozen=True, eq=False)
class Reading:
    """One sequence that a readout needs: the prompt, then `reply`, read from its last token on.

    The reduction has a column for each answer. `counted` marks an answer's own tokens, and
    `mass` weighs its probability.
    """

    reply: Ids
    reduce: Reduce
    counted: Bool[Tensor, "read answer"]
    signs: Float[Tensor, " answer"]
    mass: Float[Tensor, " answer"]

    @classmethod
    def at_start(cls, reduce: Reduce) -> "Reading":
        """For a score that is one number from the logits at the answer's start, with no mass."""
        one = torch.ones(1)
        return cls((), reduce, one[None].bool(), one, one * math.nan)

    def total(self, values: Float[Tensor, "*rows read answer"]) -> Float[Tensor, "*rows 2"]:
        """This sequence's share of (score, mass). A prompt's shares add up."""
        log_p = values.where(self.counted, 0).sum(-2)
        # No matrix product, which autocast would round to 16 bits.
        return torch.stack([log_p * self.signs, log_p.detach().exp() * self.mass], -2).sum(-1)

    def score(self, values: Float[Tensor, "read answer"]) -> Float[Tensor, ""]:
        """The first of `total`."""
        return self.total(values)[0]


def signed_answers(readout: Readout, index: int, count: int) -> list[tuple[str, int]]:
    """The answers for prompt `index` of `count`, each with the sign that it has in the score."""
    if isinstance(readout, LogitDiff):
        terms = [(readout.positive, 1), (readout.negative, -1)]
    elif isinstance(readout, LogProb):
        terms = [(readout.answer, 1)]
    else:
        raise CredmechError(
            "A readout is a LogitDiff(a, b), a LogProb(a), a KL(), a Metric(function, labels) or "
            f"a function, not {readout!r}."
        )
    for answers, _ in terms:
        if not isinstance(answers, str) and len(answers) != count:
            raise CredmechError(f"The readout has {len(answers)} answers for {count} prompts.")
    return [
        (answers if isinstance(answers, str) else answers[index], sign) for answers, sign in terms
    ]


def readings(
    readout: Readout,
    index: int,
    count: int,
    tokenize: Callable[[str], Ids],
    room: float,
    given: Ids,
) -> list[Reading]:
    """The fewest sequences that give the readout of prompt `index`.

    An answer is read from a longer answer's sequence only if that reply has at most `room` tokens:
    the caller knows how many can follow the prompt without changing what comes before them.
    Tokens that are `given` do not count, if every answer starts with them.
    """
    if isinstance(readout, Metric):
        return [Reading.at_start(Apply(readout.for_prompt(index, count)))]
    if callable(readout) and not isinstance(readout, type):
        return [Reading.at_start(Apply(readout))]
    answers = signed_answers(readout, index, count)
    terms = [(tokenize(answer), sign) for answer, sign in answers]
    if len(terms) == 2 and terms[0][0] == terms[1][0]:
        raise CredmechError(
            f"The answers {answers[0][0]!r} and {answers[1][0]!r} of prompt {index} are the same "
            "tokens, so their difference is always 0."
        )
    by_reply: dict[Ids, list[tuple[Ids, int, bool]]] = {}
    for ids, sign in sorted(terms, key=lambda term: -len(term[0])):
        longer = (r for r in by_reply if len(r) <= room and r[: len(ids) - 1] == ids[:-1])
        # An answer that extends the other lies inside the other's probability already.
        own_mass = not any(other != ids and ids[: len(other)] == other for other, _ in terms)
        by_reply.setdefault(next(longer, ids[:-1]), []).append((ids, sign, own_mass))
    is_given = all(ids[: len(given)] == given and ids != given for ids, _ in terms)
    return [
        _reading(reply, group, len(given) if is_given else 0) for reply, group in by_reply.items()
    ]


def _reading(reply: Ids, terms: list[tuple[Ids, int, bool]], given: int) -> Reading:
    answers, signs, own_mass = zip(*terms, strict=True)
    padded = torch.tensor([[*ids, *[-1] * (len(reply) + 1 - len(ids))] for ids in answers]).T
    weights = torch.tensor([signs, own_mass], dtype=torch.float32)
    counted = padded >= 0
    counted[:given] = False
    return Reading(reply, LogProbs(padded.clamp(min=0)), counted, *weights)
