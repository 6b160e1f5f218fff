"""Choose a connected set of edges: each lies on a path from the input to the logits."""

from bisect import bisect_right
from itertools import groupby

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from credmech.model.sites.graph import Graph

Mask = Bool[Tensor, "target source"]


def connected(graph: Graph, kept: Mask) -> Mask:
    """The edges of `kept` that the input reaches, and that reach the logits."""
    stages, start = [], 0
    for _, same in groupby(graph.n_before):
        stages.append(slice(start, start := start + len(list(same))))
    reached = torch.zeros(len(graph.sources) + 1, dtype=torch.bool)
    heard = reached.clone()
    reached[0] = heard[-1] = True
    for targets in stages:
        reached[graph.nodes[targets][(kept[targets] & reached[:-1]).any(1)]] = True
    for targets in reversed(stages):
        heard[:-1] |= kept[targets][heard[graph.nodes[targets]]].any(0)
    return kept & reached[:-1] & heard[graph.nodes, None]


def ranks_of(values: Float[Tensor, "target source"], among: Mask) -> Int[Tensor, "target source"]:
    """Each edge's place from the largest value down, from 0. Those not `among` them come last."""
    order = values.masked_fill(~among, -torch.inf).flatten().argsort(descending=True, stable=True)
    return order.argsort().view_as(values)


def best_connected(graph: Graph, priority: Float[Tensor, "target source"], budget: int) -> Mask:
    """At most `budget` edges: the connected ones among as many of the first as that allows.

    Room that is left goes to the best edges between its nodes, or else through one more node.
    """
    ranks, total = ranks_of(priority, graph.edges), int(graph.edges.sum())

    def first(count: int) -> Mask:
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
