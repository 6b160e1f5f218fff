"""What is kept of the logits at each position that is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from credmech.errors import CredmechError
from credmech.readouts import Function
from credmech.transfers import CPU, move_together, upload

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


def run_sizes(runs: ReduceReads) -> list[int]:
    """How many reads each run has."""
    return [reads.stop - reads.start for _, reads in runs]
