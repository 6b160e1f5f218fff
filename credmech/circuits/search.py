"""Score all edges with integrated gradients, and improve a circuit by exact evaluations."""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.circuits.selection import Mask, best_connected
from credmech.circuits.task import Task

ByEdge = Float[Tensor, "target source"]

_SWAPS = (0.02, 0.06, 0.18)
"""The shares of a circuit that a round tries to replace."""
_AROUND = 0.1
"""The weight of the next best edges while gradients are taken. At 0, no new node could be seen."""
_STANDARD_ERRORS = 2
"""A swap is proposed and judged on the same pairs, so a small gain is likely to be theirs alone."""


def score_edges(task: Task, pairs: Sequence[int], steps: int) -> ByEdge:
    """Each edge's share of clean − corrupted: its mean gradient as all weights go from 0 to 1.

    The pairs' steps are staggered, so that together they cover the way finely.
    """
    edges, places = task.graph.edges.float(), {pair: n for n, pair in enumerate(pairs)}

    def on_the_way(pair: int) -> list[ByEdge]:
        offset = (places[pair] + 0.5) / len(pairs)
        return [edges * (step + offset) / steps for step in range(steps)]

    total = torch.zeros_like(edges)
    for _, _, gradients in task.gradients(on_the_way, pairs):
        total += gradients.mean(0)
    return total / len(pairs)


def improve(
    task: Task,
    pairs: Sequence[int],
    clean: Float[Tensor, " pair"],
    priority: ByEdge,
    budget: int,
    rounds: int,
) -> Mask:
    """The best edges by `priority`, with those swaps that bring each pair nearer its `clean` score.

    Gradients propose swaps, and only exact scores accept one. The error is absolute, so a
    circuit gains nothing by overshooting the model.
    """
    graph = task.graph
    kept = best_connected(graph, priority, budget)
    if not rounds or not kept.any() or kept.equal(graph.edges):
        return kept
    errors = clean - task.scores([kept], pairs)[0]
    for _ in range(rounds):
        values = _values(task, pairs, errors, kept, best_connected(graph, priority, 2 * budget))
        counts = sorted({math.ceil(share * budget) for share in _SWAPS})
        tried = [
            best_connected(graph, _swapped(graph.edges, kept, values, n), budget) for n in counts
        ]
        found = clean - task.scores(tried, pairs)
        gains = errors.abs() - found.abs()
        best = int(gains.mean(1).argmax())
        spread = gains[best].std() / math.sqrt(len(pairs)) if len(pairs) > 1 else 0
        if not gains[best].mean() > _STANDARD_ERRORS * spread:
            break
        kept, errors = tried[best], found[best]
    return kept


def _values(
    task: Task, pairs: Sequence[int], errors: Float[Tensor, " pair"], kept: Mask, wider: Mask
) -> ByEdge:
    """How much lower the error is with each edge than without, if scores were linear."""
    weights = (wider * _AROUND).masked_fill(kept, 1)
    error_of, sign = dict(zip(pairs, errors, strict=True)), 2.0 * kept - 1
    values = torch.zeros_like(weights)
    for pair, _, (gradient,) in task.gradients(lambda _: [weights], pairs):
        values += sign * ((error_of[pair] + sign * gradient).abs() - error_of[pair].abs())
    return values


def _swapped(edges: Mask, kept: Mask, values: ByEdge, count: int) -> ByEdge:
    """Priorities: the circuit less its `count` least valued, then so many new edges, then those."""
    inside, outside = (_ranks(values, own) for own in (kept, edges & ~kept))
    size = int(kept.sum())
    places = (inside + count * (inside >= size - count)).where(
        kept, (outside + size - count).where(outside < count, outside + size)
    )
    return -places.double()


def _ranks(values: ByEdge, among: Mask) -> Tensor:
    order = values.masked_fill(~among, -torch.inf).flatten().argsort(descending=True, stable=True)
    return order.argsort().view_as(values)
