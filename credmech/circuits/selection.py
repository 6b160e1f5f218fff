"""Choose a connected set of edges: each lies on a path from the input to the logits."""

from bisect import bisect_right
from itertools import groupby

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from credmech.model.sites.graph import Graph

EdgeMask = Bool[Tensor, "target source"]


def connected(graph: Graph, kept: EdgeMask) -> EdgeMask:
    """The edges of `kept` that the input reaches, and that reach the logits."""
    stages, start = [], 0
    for _, same in groupby(graph.n_before):
        stages.append(slice(start, start + len(list(same))))
        start = stages[-1].stop
    reached = torch.zeros(len(graph.sources) + 1, dtype=torch.bool)
    reaches_logits = reached.clone()
    reached[0] = reaches_logits[-1] = True
    for targets in stages:
        reached[graph.nodes[targets][(kept[targets] & reached[:-1]).any(1)]] = True
    for targets in reversed(stages):
        reaches_logits[:-1] |= kept[targets][reaches_logits[graph.nodes[targets]]].any(0)
    return kept & reached[:-1] & reaches_logits[graph.nodes, None]


def ranks_of(
    values: Float[Tensor, "target source"], among: EdgeMask
) -> Int[Tensor, "target source"]:
    """Each edge's rank by value, with 0 for the largest. Edges outside `among` come last."""
    order = values.masked_fill(~among, -torch.inf).flatten().argsort(descending=True, stable=True)
    return order.argsort().view_as(values)


def best_connected(graph: Graph, priority: Float[Tensor, "target source"], budget: int) -> EdgeMask:
    """A connected circuit of at most `budget` edges, taken in order of `priority`.

    It takes the longest run of top edges whose connected part fits the budget. Any room left goes
    to the best edges between its nodes, or else to a path through one more node.
    """
    ranks, total = ranks_of(priority, graph.edges), int(graph.edges.sum())

    def first(count: int) -> EdgeMask:
        return connected(graph, (ranks < count) & graph.edges)

    kept = first(bisect_right(range(total + 1), budget, key=lambda n: int(first(n).sum())) - 1)
    while (room := min(budget, total) - int(kept.sum())) > 0:
        is_in = torch.cat([kept.any(0), torch.tensor([True])])
        is_in[0] = True
        free = ranks.masked_fill(kept | ~graph.edges, total)
        leaving = free.masked_fill(~is_in[graph.nodes, None], total)
        between = leaving.masked_fill(~is_in[:-1], total)
        if between.min() < total:
            kept |= between <= between.flatten().kthvalue(room).values.clamp(max=total - 1)
        elif room > 1:
            entering = free.masked_fill(~is_in[:-1], total).amin(1)[:-1]
            worse = entering.maximum(leaving.amin(0)[graph.nodes[:-1]])
            target = worse.argmin()
            kept |= (ranks == entering[target]) | (ranks == leaving[:, graph.nodes[target]].min())
        else:
            break
    return kept
