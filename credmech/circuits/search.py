"""Score all edges with integrated gradients, and improve a circuit by exact evaluations."""

import math
from collections.abc import Sequence
from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.circuits.selection import EdgeMask, best_connected, ranks_of
from credmech.circuits.task import Task

EdgeValues = Float[Tensor, "target source"]

_GOLDEN = (math.sqrt(5) - 1) / 2
"""Its multiples modulo 1 are spread evenly, so they stagger the pairs' integration steps."""
_OPPOSING = (1, 0.3, 0)
"""How much an edge counts whose score runs against the gap."""
_SWAPS = (0.02, 0.06, 0.18)
"""The shares of a circuit that a round tries to replace."""
_CANDIDATE_WEIGHT = 0.1
"""The weight of the next best edges while gradients are taken. At 0, new nodes would get none."""
_STANDARD_ERRORS = 2
"""A swap must gain this much: it is proposed and tested on the same pairs, and so may overfit."""


def score_edges(
    task: Task, pairs: Sequence[int], gaps: Float[Tensor, " pair"], steps: int
) -> EdgeValues:
    """Each edge's share of the `gaps`, clean − corrupted: its mean gradient as all weights go from
    0 to 1. Each pair counts in the direction of its own gap, so that none cancel.

    A path's effect is a product of its weights, so most of it comes near 1. The steps are thus
    even in u, for a weight of 1 − u². Each pair's steps are offset, to cover the range finely.
    """
    edges, index_of = task.graph.edges.float(), {pair: n for n, pair in enumerate(pairs)}

    def u_steps(pair: int) -> Float[Tensor, " step"]:
        return (torch.arange(steps) + (0.5 + index_of[pair] * _GOLDEN) % 1) / steps

    total = torch.zeros_like(edges)
    for pair, _, gradients in task.gradients(
        lambda p: [edges * (1 - u**2) for u in u_steps(p)], pairs
    ):
        total += gaps[index_of[pair]].sign() * (gradients * 2 * u_steps(pair)[:, None, None]).mean(
            0
        )
    return total / gaps.abs().sum()


def priorities(scores: EdgeValues) -> list[EdgeValues]:
    """Orders in which to take edges: by magnitude, with less and less weight on negative scores.

    An edge that works against the gap belongs in a large circuit, but can cancel a small one.
    """
    return [scores.maximum(-share * scores) for share in _OPPOSING]


def most_faithful(
    task: Task,
    pairs: Sequence[int],
    clean: Float[Tensor, " pair"],
    options: Sequence[Sequence[EdgeMask]],
) -> list[tuple[int, Float[Tensor, " pair"]]]:
    """For each list of circuits, the one whose exact scores lie nearest `clean`, and its errors.

    The distance is absolute and by pair, so a circuit gains nothing by overshooting the model.
    """
    errors = clean - task.scores(list(chain(*options)), pairs)
    winners = []
    for list_errors in errors.split(list(map(len, options))):
        best = int(list_errors.abs().mean(1).argmin())
        winners.append((best, list_errors[best]))
    return winners


def improve(
    task: Task,
    pairs: Sequence[int],
    clean: Float[Tensor, " pair"],
    orders: Sequence[EdgeValues],
    budget: int,
    rounds: int,
) -> EdgeMask:
    """The best of the circuits that the `orders` give, with the swaps that bring it nearer `clean`.

    Gradients propose swaps, and only exact scores accept one.
    """
    graph = task.graph
    candidates = [best_connected(graph, order, budget) for order in orders]
    if not candidates[0].any() or candidates[0].equal(graph.edges):
        return candidates[0]
    ((best, errors),) = most_faithful(task, pairs, clean, [candidates])
    kept, wider = candidates[best], best_connected(graph, orders[best], 2 * budget)
    for _ in range(rounds):
        values = _edge_gains(task, pairs, errors, kept, wider)
        counts = sorted({math.ceil(share * budget) for share in _SWAPS})
        candidates = [
            best_connected(graph, _swap_priorities(graph.edges, kept, values, n), budget)
            for n in counts
        ]
        ((best, new_errors),) = most_faithful(task, pairs, clean, [candidates])
        gains = errors.abs() - new_errors.abs()
        standard_error = gains.std() / math.sqrt(len(pairs)) if len(pairs) > 1 else 0
        if not gains.mean() > _STANDARD_ERRORS * standard_error:
            break
        kept, errors = candidates[best], new_errors
    return kept


def _edge_gains(
    task: Task,
    pairs: Sequence[int],
    errors: Float[Tensor, " pair"],
    kept: EdgeMask,
    wider: EdgeMask,
) -> EdgeValues:
    """How much lower the error is with each edge than without, if scores were linear."""
    weights = (wider * _CANDIDATE_WEIGHT).masked_fill(kept, 1)
    error_of, sign = dict(zip(pairs, errors, strict=True)), 2.0 * kept - 1
    values = torch.zeros_like(weights)
    for pair, _, (gradient,) in task.gradients(lambda _: [weights], pairs):
        values += sign * ((error_of[pair] + sign * gradient).abs() - error_of[pair].abs())
    return values


def _swap_priorities(edges: EdgeMask, kept: EdgeMask, values: EdgeValues, count: int) -> EdgeValues:
    """Rank first the circuit without its `count` worst edges, then `count` new ones, then those."""
    inside, outside = (ranks_of(values, among) for among in (kept, edges & ~kept))
    size = int(kept.sum())
    places = (inside + count * (inside >= size - count)).where(
        kept, (outside + size - count).where(outside < count, outside + size)
    )
    return -places.double()
