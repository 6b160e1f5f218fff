"""Generate a batch's replies, a token at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from credmech.engine.layout import Segment
from credmech.engine.plan.distinct import (
    Distinct,
    Fingerprints,
    find_distinct,
    fingerprints,
    reply_fingerprints,
    shareable_layers,
)
from credmech.engine.rows import Decoding, Row, RowOutcome
from credmech.engine.run.forward import Forward, PassOutput, in_the_model
from credmech.engine.run.logits import sample
from credmech.engine.run.thinking import ThoughtSoFar
from credmech.engine.shortcuts import Shortcut, Use
from credmech.readouts.reductions import Logits
from credmech.transfers import float64_device, upload


class ReplyInProgress:
    """A row's reply so far."""

    def __init__(self, row: Row, outcome: RowOutcome) -> None:
        assert row.decoding is not None
        self.row, self.decoding, self.outcome = row, row.decoding, outcome
        self.generator = torch.Generator().manual_seed(row.decoding.seed)
        self.tokens: list[int] = []
        self.samples: list[Tensor] = []
        self.marks: Fingerprints | None = None
        self.thought = ThoughtSoFar(row)

    @property
    def is_unfinished(self) -> bool:
        stopped = self.tokens[-1] in self.decoding.stop_tokens or not self.outcome.finite
        return not stopped and len(self.tokens) < self.decoding.max_new_tokens

    def segment(self, n_tokens: int | None) -> Segment:
        """The newest tokens, or all of them."""
        ids = (*self.row.ids, *self.tokens)
        begin = len(ids) - n_tokens if n_tokens else 0
        if not begin:
            self.outcome.watched = {}
        return Segment(
            self.row.prompt,
            ids[begin:],
            begin,
            self.thought.edits,
            reads=[len(ids) - 1],
            watched=self.outcome.watched,
        )

    def finish(self) -> None:
        """The outcome's `value` gets the reply's ids."""
        self.outcome.value = torch.tensor(self.tokens)
        self.outcome.reply_edits = self.thought.edits
        self.outcome.sample = torch.stack(self.samples)
        self.outcome.length += len(self.tokens) - 1


def decode(
    forward: Forward,
    pass_output: PassOutput,
    rows: Sequence[Row],
    outcomes: Sequence[RowOutcome],
    least_saving: float,
) -> None:
    """Go on from the pass that read the prompts, and fill in the outcomes."""
    unfinished = replies = list(map(ReplyInProgress, rows, outcomes))
    n_layers = forward.model.n_layers
    layers = shareable_layers(rows, range(n_layers))
    if pass_output.kv is not None:
        lengths = [len(row.ids) for row in rows]
        pass_output.kv.narrow(pass_output.kv.slack(range(len(rows)), lengths))
        pass_output.kv.grow_in_place()
    while True:
        choose_next(torch.cat(list(pass_output.logits)), unfinished)
        lanes = _lanes_to_keep([reply.is_unfinished for reply in unfinished])
        if not lanes:
            break
        kv = pass_output.kv
        if kv is not None and len(lanes) < len(unfinished):
            with in_the_model():
                kv = kv.keep(lanes)
        unfinished = [unfinished[lane] for lane in lanes]
        cached = kv is not None
        for reply in unfinished if cached else ():
            reply.outcome.uses.add(Use(Shortcut.KV_CACHE))
        distinct = _distinct(unfinished, n_layers, layers, least_saving) if cached else None
        segments = [[reply.segment(1 if cached else None)] for reply in unfinished]
        pass_output = forward(forward.lay_out(segments, cached), kv, distinct=distinct)
    for reply in replies:
        reply.finish()


def choose_next(logits: Logits, replies: list[ReplyInProgress]) -> None:
    """Add a token to each reply."""
    # One copy from the device. fp32 holds ids up to 16 million exactly.
    columns = torch.cat([sample(logits), _choose(logits, replies)[:, None].to(logits)], -1).cpu()
    ends = columns[:, -2:].tolist()
    for reply, sampled, (largest, token) in zip(replies, columns[:, :-2], ends, strict=True):
        reply.tokens.append(int(token))
        reply.thought.add(int(token))
        reply.samples.append(sampled)
        reply.outcome.finite &= math.isfinite(largest)


def recorded(row: Row, outcome: RowOutcome) -> list[Float[Tensor, " token"]]:
    """For each of a row's `recorders`, its values where the reply's tokens were chosen."""
    chosen_at = range(row.prompt.n_given - 1, len(row.ids) - 1 + len(outcome.value))
    return [torch.tensor([outcome.watched[op][p] for p in chosen_at]) for op in row.recorders]


def _lanes_to_keep(unfinished: list[bool]) -> list[int]:
    """The unfinished lanes. The last ones fill the finished ones' places, so that few move."""
    lanes = [lane for lane, is_unfinished in enumerate(unfinished) if is_unfinished]
    return [lane if unfinished[lane] else lanes.pop() for lane in range(len(lanes))]


def _distinct(
    unfinished: list[ReplyInProgress], n_layers: int, layers: list[int], least_saving: float
) -> Distinct | None:
    """Which of the replies' newest tokens are distinct. Their outcomes note the shortcut."""
    if len(unfinished) - 1 <= least_saving:
        return None
    columns = []
    for reply in unfinished:
        if reply.marks is None:
            row = reply.row
            reply.marks = fingerprints(row, n_layers, len(row.ids), row.longest, row.longest)
        columns.append(reply.marks[:, len(reply.tokens) - 1])
    marks = np.stack(columns, 1) + reply_fingerprints([reply.tokens for reply in unfinished])
    if distinct := find_distinct(marks, layers, len(unfinished), least_saving):
        for reply, use in zip(unfinished, distinct.uses([1] * len(unfinished)), strict=True):
            reply.outcome.uses.add(use._replace(case=f"{use.case} step"))
    return distinct


def _choose(logits: Logits, replies: list[ReplyInProgress]) -> Int[Tensor, " reply"]:
    """Each reply's generator is on the CPU, so that its draws are the same on every device."""
    decoding = replies[0].decoding
    if not decoding.temperature:
        return logits.argmax(-1)
    totals = _probabilities(logits, decoding).to(float64_device(logits.device)).double().cumsum(-1)
    draws = [torch.rand(1, dtype=torch.float64, generator=reply.generator) for reply in replies]
    points = upload(torch.stack(draws), totals.device) * totals[:, -1:]
    return torch.searchsorted(totals, points, right=True)[:, 0]


def _probabilities(logits: Logits, decoding: Decoding) -> Logits:
    """In the order of transformers' `generate`: temperature, then top-k, then top-p."""
    below_best = logits - logits.amax(-1, keepdim=True)  # A tiny temperature cannot overflow.
    scores: Any = (below_best / decoding.temperature).nan_to_num()
    no_ids: Any = None
    if decoding.top_k:
        scores = TopKLogitsWarper(decoding.top_k)(no_ids, scores)
    if decoding.top_p is not None and decoding.top_p < 1:
        scores = TopPLogitsWarper(decoding.top_p)(no_ids, scores)
    return scores.softmax(-1)
