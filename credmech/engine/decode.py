"""Generate a batch's replies, a token at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from credmech.engine.forward import Forward, Passed, in_the_model
from credmech.engine.layout import Segment
from credmech.engine.logits import is_sound, sample
from credmech.engine.rows import Decoding, Outcome, Row
from credmech.engine.shortcuts import Shortcut, Use
from credmech.readings import Logits


@dataclass
class _Reply:
    row: Row
    decoding: Decoding
    outcome: Outcome
    generator: torch.Generator
    tokens: list[int] = field(default_factory=list)
    samples: list[Tensor] = field(default_factory=list)

    @property
    def goes_on(self) -> bool:
        stopped = self.tokens[-1] in self.decoding.stop_tokens or not self.outcome.finite
        return not stopped and len(self.tokens) < self.decoding.max_new_tokens

    def segment(self, cached: bool) -> Segment:
        """The newest token, or without a KV cache the whole sequence."""
        ids = (*self.row.ids, *self.tokens)
        begin = len(ids) - 1 if cached else 0
        return Segment(self.row.prompt, ids[begin:], begin, self.row.edits, reads=[len(ids) - 1])


def decode(
    forward: Forward, passed: Passed, rows: Sequence[Row], outcomes: Sequence[Outcome]
) -> None:
    """Go on from the pass that read the prompts. Each outcome's `value` gets its reply's ids."""
    going = replies = [
        _Reply(row, row.decoding, outcome, torch.Generator().manual_seed(row.decoding.seed))
        for row, outcome in zip(rows, outcomes, strict=True)
        if row.decoding
    ]
    while True:
        logits = torch.cat(list(passed.logits))
        steps = zip(_choose(logits, going), sample(logits), is_sound(logits).tolist(), strict=True)
        for reply, (token, some, sound) in zip(going, steps, strict=True):
            reply.tokens.append(token)
            reply.samples.append(some)
            reply.outcome.finite &= sound
        lanes = [lane for lane, reply in enumerate(going) if reply.goes_on]
        if not lanes:
            break
        kv = passed.kv
        if kv is not None and len(lanes) < len(going):
            with in_the_model():
                kv = kv.take(lanes)
        going = [going[lane] for lane in lanes]
        cached = kv is not None
        for reply in going if cached else ():
            reply.outcome.uses.add(Use(Shortcut.KV_CACHE))
        passed = forward(forward.lay_out([[reply.segment(cached)] for reply in going], cached), kv)
    for reply in replies:
        reply.outcome.value = torch.tensor(reply.tokens)
        reply.outcome.sample = torch.stack(reply.samples)
        reply.outcome.length += len(reply.tokens) - 1


def _choose(logits: Logits, replies: list[_Reply]) -> list[int]:
    decoding = replies[0].decoding
    if not decoding.temperature:
        return logits.argmax(-1).tolist()
    totals = _probabilities(logits, decoding).cpu().double().cumsum(-1)
    draws = [torch.rand(1, dtype=torch.float64, generator=reply.generator) for reply in replies]
    points = torch.stack(draws) * totals[:, -1:]
    return torch.searchsorted(totals, points, right=True)[:, 0].tolist()


def _probabilities(logits: Logits, decoding: Decoding) -> Logits:
    """In the order of transformers' `generate`: temperature, then top-k, then top-p."""
    scores: Any = (logits / decoding.temperature).nan_to_num()
    no_ids: Any = None
    if decoding.top_k:
        scores = TopKLogitsWarper(decoding.top_k)(no_ids, scores)
    if decoding.top_p is not None and decoding.top_p < 1:
        scores = TopPLogitsWarper(decoding.top_p)(no_ids, scores)
    return scores.softmax(-1)
