"""How a readout is read: the sequences that it needs, and what is kept of their logits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from credmech.errors import CredmechError
from credmech.readouts import Function, LogitDiff, LogProb, Metric, Readout
from credmech.transfers import CPU, move_together, upload

Ids = tuple[int, ...]
Logits = Float[Tensor, "read vocab"]
ReduceReads = Sequence[tuple[Any, slice]]
"""Reductions, each with the reads of its sequence that it is given."""

_CPU_ROWS = 16
"""So many rows of logits stay in a CPU's cache."""


class Reduce:
    """Turns the logits of each position that is read into a few numbers.

    A long sequence's logits come in pieces: `reads` says which of its reads these are. A subclass
    defines `together` if it can reduce many sequences in one step, and otherwise `alone`.
    """

    @classmethod
    def together(cls, runs: ReduceReads, logits: Logits) -> list[Float[Tensor, "read k"]]:
        """What several of this class give, on the CPU. Their logits lie one after another."""
        pairs = zip(runs, logits.split(run_sizes(runs)), strict=True)
        return move_together([reduce.alone(part, reads) for (reduce, reads), part in pairs], CPU)

    def alone(self, logits: Logits, reads: slice) -> Float[Tensor, "read k"]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class LogProbs(Reduce):
    """The log-probabilities of some tokens: each read's own, or one row of them for all reads."""

    digest_tag = "LogProbs"

    tokens: Int[Tensor, "read k"]

    @classmethod
    def together(cls, runs: ReduceReads, logits: Logits) -> list[Float[Tensor, "read k"]]:
        arrays = [reduce.tokens.numpy() for reduce, _ in runs]
        tokens = np.zeros([len(logits), max(array.shape[1] for array in arrays)], np.int64)
        places = [slice(*ends) for ends in pairwise(accumulate(run_sizes(runs), initial=0))]
        for array, (_, reads), place in zip(arrays, runs, places, strict=True):
            tokens[place, : array.shape[1]] = array if len(array) == 1 else array[reads]
        index = upload(torch.from_numpy(tokens), logits.device)
        size = _CPU_ROWS if logits.is_cpu else len(logits)
        pairs = zip(logits.split(size), index.split(size), strict=True)
        log_p = torch.cat([part.log_softmax(-1).gather(1, at) for part, at in pairs]).cpu()
        return [log_p[place, : array.shape[1]] for array, place in zip(arrays, places, strict=True)]


class Margins(LogProbs):
    """For tokens whose differences alone are used, so that no other logit need be right."""

    digest_tag = "Margins"


class WholeLogits(Reduce):
    """Keeps the logits as they are."""

    digest_tag = "WholeLogits"

    @classmethod
    def together(cls, runs: ReduceReads, logits: Logits) -> list[Logits]:
        return list(logits.cpu().split(run_sizes(runs)))


@dataclass(frozen=True)
class TopTokens(Reduce):
    """The `k` highest probabilities, and then their tokens' ids."""

    digest_tag = "TopTokens"

    k: int

    @classmethod
    def together(cls, runs: ReduceReads, logits: Logits) -> list[Float[Tensor, "read 2*k"]]:
        (k,) = {reduce.k for reduce, _ in runs}
        best = logits.softmax(-1).topk(k)
        return list(torch.cat([best.values, best.indices.float()], -1).cpu().split(run_sizes(runs)))


@dataclass(frozen=True)
class SideBySide(Reduce):
    """The columns of several reductions."""

    digest_tag = "SideBySide"

    parts: Sequence[Reduce]

    @classmethod
    def together(cls, runs: ReduceReads, logits: Logits) -> list[Float[Tensor, "read k"]]:
        by_part = [
            type(part).together([(reduce.parts[n], reads) for reduce, reads in runs], logits)
            for n, part in enumerate(runs[0][0].parts)
        ]
        return [torch.cat(columns, -1) for columns in zip(*by_part, strict=True)]


@dataclass(frozen=True)
class Apply(Reduce):
    """The user's own function, on one read at a time."""

    function: Function

    def alone(self, logits: Logits, reads: slice) -> Float[Tensor, "read 1"]:
        return torch.cat([self._one(row) for row in logits.split(1)])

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

    digest_tag = "Reading"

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

    def without_mass(self) -> "Reading":
        """The same score, and no mass where that spares the head all but the answers' logits."""
        cancels = not (self.counted * self.signs).sum(-1).any()
        if not (cancels and isinstance(self.reduce, LogProbs)):
            return self
        return replace(self, reduce=Margins(self.reduce.tokens), mass=self.mass * math.nan)

    def total(self, values: Float[Tensor, "*rows read answer"]) -> Float[Tensor, "*rows 2"]:
        """This sequence's share of (score, mass). A prompt's shares add up."""
        log_p = values.where(self.counted, 0).sum(-2)
        # No matrix product, which autocast would round to 16 bits.
        return torch.stack([log_p * self.signs, log_p.detach().exp() * self.mass], -2).sum(-1)

    def score(self, values: Float[Tensor, "read answer"]) -> Float[Tensor, ""]:
        """This sequence's share of the score."""
        return self.total(values)[0]


def run_sizes(runs: ReduceReads) -> list[int]:
    """How many reads each run has."""
    return [reads.stop - reads.start for _, reads in runs]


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
    free_prefix: Ids,
) -> list[Reading]:
    """The fewest sequences that give the readout of prompt `index`.

    An answer is read from a longer answer's sequence only if that reply has at most `room` tokens:
    the caller knows how many can follow the prompt without changing what comes before them.
    The tokens of `free_prefix` are not scored, if every answer starts with them.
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
        has_mass = not any(other != ids and ids[: len(other)] == other for other, _ in terms)
        by_reply.setdefault(next(longer, ids[:-1]), []).append((ids, sign, has_mass))
    is_given = all(
        ids[: len(free_prefix)] == free_prefix and ids != free_prefix for ids, _ in terms
    )
    return [
        _reading(reply, group, len(free_prefix) if is_given else 0)
        for reply, group in by_reply.items()
    ]


def _reading(reply: Ids, terms: list[tuple[Ids, int, bool]], n_free: int) -> Reading:
    answers, signs, has_mass = zip(*terms, strict=True)
    padded = torch.tensor([[*ids, *[-1] * (len(reply) + 1 - len(ids))] for ids in answers]).T
    weights = torch.tensor([signs, has_mass], dtype=torch.float32)
    counted = padded >= 0
    counted[:n_free] = False
    return Reading(reply, LogProbs(padded.clamp(min=0)), counted, *weights)
