"""Reduce a pass's logits to each row's value, on the logits' own device."""

from collections import deque
from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from credmech.engine.rows import Row, RowOutcome
from credmech.readouts.readings import Logits

_SAMPLED_COLUMNS = 256


def sample(logits: Logits) -> Float[Tensor, "read column"]:
    """A few hundred columns of the logits, enough to tell two paths apart."""
    stride = max(1, logits.shape[1] // _SAMPLED_COLUMNS)
    return logits[:, ::stride].detach().to("cpu", copy=True)


def has_finite_logits(logits: Logits) -> Bool[Tensor, " read"]:
    """For each read, whether its largest logit is finite. A model may rule tokens out with −inf."""
    return logits.detach().amax(-1).isfinite()


def read_logits(
    chunks: Iterable[Logits], rows: Sequence[Row], outcomes: Sequence[RowOutcome]
) -> None:
    """Fill in the `value` and `sample` of rows whose reads lie in `chunks`, one after another."""
    waiting = deque((number, 0) for number, row in enumerate(rows) if row.reads)
    values: dict[int, list[Tensor]] = {}
    samples: dict[int, list[Tensor]] = {}
    for logits in chunks:
        sampled, is_finite, start = sample(logits), has_finite_logits(logits).tolist(), 0
        while start < len(logits):
            number, done = waiting.popleft()
            row, outcome = rows[number], outcomes[number]
            count = min(len(row.reads) - done, len(logits) - start)
            reads = slice(start, start + count)
            samples.setdefault(number, []).append(sampled[reads])
            outcome.finite &= all(is_finite[reads])
            if row.reduce is not None and outcome.finite:
                value = row.reduce(logits[reads], slice(done, done + count))
                values.setdefault(number, []).append(value)
            if done + count < len(row.reads):
                waiting.appendleft((number, done + count))
            start += count
    for number, parts in samples.items():
        outcomes[number].sample = torch.cat(parts)
    if values:
        joined = [torch.cat(parts) for parts in values.values()]
        # One transfer from the device for all rows.
        flat = torch.cat([value.flatten() for value in joined]).cpu()
        moved = flat.split([value.numel() for value in joined])
        for number, like, value in zip(values, joined, moved, strict=True):
            outcomes[number].value = value.view(like.shape)
