"""Reduce a pass's logits to each row's value, on the logits' own device."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.engine.rows import Row, RowOutcome
from credmech.model.sites.anatomy import Anatomy
from credmech.readouts.reductions import Logits, Margins, Reduce, run_sizes

_SAMPLED_COLUMNS = 256

_Run = tuple[int, slice]
"""A row's number, and those of its reads that lie in one chunk of logits."""


def sample(logits: Logits) -> Float[Tensor, "read column"]:
    """A few hundred columns of the logits, enough to tell two paths apart, and then the largest.

    That one says whether they are finite, since a model may rule other tokens out with −inf.
    """
    logits = logits.detach()
    return torch.cat([logits[:, :: _stride(logits.shape[1])], logits.amax(-1, keepdim=True)], -1)


def needed_columns(anatomy: Anatomy, reductions: Iterable[Reduce | None]) -> Tensor | None:
    """The logits that these reductions and a `sample` need, or None if they need all."""
    listed = list(reductions)
    margins = [reduce for reduce in listed if isinstance(reduce, Margins)]
    if not margins or len(margins) < len(listed) or not anatomy.has_separate_logits:
        return None
    n_logits = len(anatomy.head.weight)
    sampled = torch.arange(0, n_logits, _stride(n_logits))
    return torch.cat([sampled, *(reduce.tokens.flatten() for reduce in margins)]).unique()


def read_logits(
    chunks: Iterable[Logits], rows: Sequence[Row], outcomes: Sequence[RowOutcome]
) -> None:
    """Fill in the `value` and `sample` of rows whose reads lie in `chunks`, one after another."""
    waiting = deque((n, slice(0, len(row.reads))) for n, row in enumerate(rows) if row.reads)
    values: dict[int, list[Tensor]] = {}
    samples: dict[int, list[Tensor]] = {}
    for logits in chunks:
        runs = list(_next_runs(waiting, len(logits)))
        sampled = sample(logits).cpu()
        is_finite = bool(sampled[:, -1].isfinite().all())
        for (number, _), part in zip(runs, sampled.split(run_sizes(runs)), strict=True):
            samples.setdefault(number, []).append(part[:, :-1])
            outcomes[number].finite &= is_finite or bool(part[:, -1].isfinite().all())
        start = 0
        for kind, group in groupby(runs, lambda run: _reduction(rows, outcomes, run)):
            alike = list(group)
            end = start + sum(run_sizes(alike))
            if kind is not None:
                reduced = kind.together([(rows[n].reduce, r) for n, r in alike], logits[start:end])
                for (number, _), value in zip(alike, reduced, strict=True):
                    values.setdefault(number, []).append(value)
            start = end
    for number, parts in samples.items():
        outcomes[number].sample = _joined(parts)
    for number, parts in values.items():
        outcomes[number].value = _joined(parts)


def _next_runs(waiting: deque[_Run], n_reads: int) -> Iterator[_Run]:
    """Take the next reads off a queue. The last row's may go on in the next chunk."""
    while n_reads:
        number, reads = waiting.popleft()
        end = min(reads.stop, reads.start + n_reads)
        if end < reads.stop:
            waiting.appendleft((number, slice(end, reads.stop)))
        n_reads -= end - reads.start
        yield number, slice(reads.start, end)


def _reduction(
    rows: Sequence[Row], outcomes: Sequence[RowOutcome], run: _Run
) -> type[Reduce] | None:
    reduce = rows[run[0]].reduce
    return type(reduce) if reduce is not None and outcomes[run[0]].finite else None


def _stride(n_logits: int) -> int:
    return max(1, n_logits // _SAMPLED_COLUMNS)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
