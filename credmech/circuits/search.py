"""Score all edges with integrated gradients, and improve a circuit by exact evaluations."""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.circuits.selection import Mask, best_connected, ranks_of
from credmech.circuits.task import Task

ByEdge = Float[Tensor, "target source"]

_GOLDEN = (math.sqrt(5) - 1) / 2
"""Its multiples spread evenly over 0 to 1, for any run of neighbouring pairs."""
_OPPOSING = (1, 0.3, 0)
"""How much an edge counts whose score runs against the gap."""
_SWAPS = (0.02, 0.06, 0.18)
"""The shares of a circuit that a round tries to replace."""
_AROUND = 0.1
"""The weight of the next best edges while gradients are taken. At 0, no new node could be seen."""
_STANDARD_ERRORS = 2
"""A swap is proposed and judged on the same pairs, so a small gain is likely to be theirs alone."""


def score_edges(
    task: Task, pairs: Sequence[int], gaps: Float[Tensor, " pair"], steps: int
) -> ByEdge:
    """Each edge's share of the `gaps`, clean − corrupted: its mean gradient as all weights go from
    0 to 1. Each pair counts in the direction of its own gap, so that none cancel.

    A path's effect is a product of its weights, and so comes late on the way. The steps are even
    in u, for a weight of 1 − u². The pairs' steps are staggered, to cover the way finely.
    """
    edges, places = task.graph.edges.float(), {pair: n for n, pair in enumerate(pairs)}

    def us(pair: int) -> Float[Tensor, " step"]:
        return (torch.arange(steps) + (0.5 + places[pair] * _GOLDEN) % 1) / steps

    total = torch.zeros_like(edges)
    for pair, _, gradients in task.gradients(lambda p: [edges * (1 - u**2) for u in us(p)], pairs):
        total += gaps[places[pair]].sign() * (gradients * 2 * us(pair)[:, None, None]).mean(0)
    return total / gaps.abs().sum()


def priorities(scores: ByEdge) -> list[ByEdge]:
    """Orders in which to take edges: by size, and then with less and less of those that oppose.

    An opposing edge belongs in a full account. In a small circuit it can undo the rest.
    """
    return [scores.maximum(-share * scores) for share in _OPPOSING]


def nearest(
    task: Task,
    pairs: Sequence[int],
    clean: Float[Tensor, " pair"],
    options: Sequence[Sequence[Mask]],
) -> list[tuple[int, Float[Tensor, " pair"]]]:
    """For each list of circuits, the one whose exact scores lie nearest `clean`, and its errors.

    The distance is absolute and by pair, so a circuit gains nothing by overshooting the model.
    """
    errors = clean - task.scores([each for own in options for each in own], pairs)
    by_list = errors.split([len(own) for own in options])
    return [(best := int(own.abs().mean(1).argmin()), own[best]) for own in by_list]


def improve(
    task: Task,
    pairs: Sequence[int],
    clean: Float[Tensor, " pair"],
    orders: Sequence[ByEdge],
    budget: int,
    rounds: int,
) -> Mask:
    """The best of the circuits that the `orders` give, with the swaps that bring it nearer `clean`.

    Gradients propose swaps, and only exact scores accept one.
    """
    graph = task.graph
    tried = [best_connected(graph, order, budget) for order in orders]
    if not tried[0].any() or tried[0].equal(graph.edges):
        return tried[0]
    ((best, errors),) = nearest(task, pairs, clean, [tried])
    kept, wider = tried[best], best_connected(graph, orders[best], 2 * budget)
    for _ in range(rounds):
        values = _values(task, pairs, errors, kept, wider)
        counts = sorted({math.ceil(share * budget) for share in _SWAPS})
        tried = [
            best_connected(graph, _swapped(graph.edges, kept, values, n), budget) for n in counts
        ]
        ((best, found),) = nearest(task, pairs, clean, [tried])
        gains = errors.abs() - found.abs()
        spread = gains.std() / math.sqrt(len(pairs)) if len(pairs) > 1 else 0
        if not gains.mean() > _STANDARD_ERRORS * spread:
            break
        kept, errors = tried[best], found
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
    inside, outside = (ranks_of(values, own) for own in (kept, edges & ~kept))
    size = int(kept.sum())
    places = (inside + count * (inside >= size - count)).where(
        kept, (outside + size - count).where(outside < count, outside + size)
    )
    return -places.double()
