"""Find the edges that carry a behaviour."""

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from credmech.arguments import as_real, as_seed, as_whole
from credmech.circuits.admission import graph_of
from credmech.circuits.circuit import Circuit
from credmech.circuits.search import ByEdge, improve, nearest, priorities, score_edges
from credmech.circuits.selection import Mask, best_connected
from credmech.circuits.task import Task, as_pairs
from credmech.engine import require_model
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.patching.pairs import Pairs, why_undefined
from credmech.prompts import Prompts
from credmech.prompts.labels import groups_in
from credmech.prompts.prompt import without_spans
from credmech.readouts import Readout

_SIZES = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8)
"""Of the curve's circuits, as multiples of the budget."""
_RANDOM_CIRCUITS = 2
_MAX_STEPS = 1000


def find_circuit(
    model: Model,
    clean: Prompts,
    corrupted: Prompts,
    readout: Readout,
    edges: int = 200,
    *,
    steps: int = 5,
    rounds: int = 4,
    held_out: float = 0.25,
    groups: str | None = None,
    seed: int = 0,
    reuse: bool = True,
    batch_size: int | None = None,
) -> Circuit:
    """A connected set of at most so many `edges` that gives the clean score, while all other edges
    carry what they do for the corrupted prompt. The two prompts of a pair have one length.

    Args:
        steps: How many gradients a pair takes for the edges' scores.
        rounds: The most rounds of swaps, which gradients propose and exact scores judge.
        held_out: The share of the groups, at least one, that play no part in the search. They
            give the curve.
        groups: A label whose groups are held out whole, and that intervals are taken over. By
            default, pairs with one clean prompt are a group, as are a pair and its reverse.
        seed: For the pairs that are held out, and the random circuits.
    """
    require_model(model)
    pairs = as_pairs(clean, corrupted, readout, groups)
    edges, rounds = as_whole(edges, "edges", 0), as_whole(rounds, "rounds", 0)
    steps, held_out = as_whole(steps, "steps", 1, _MAX_STEPS), as_real(held_out, "held_out", 0, 1)
    if held_out == 1:
        raise CredmechError("held_out is a share under 1: the search needs some of the pairs.")
    codes, rng = _groups(pairs), np.random.default_rng(as_seed(seed))
    n_groups = codes.max() + 1
    n_held = min(n_groups - 1, max(1, int(held_out * n_groups))) if held_out else 0
    is_held = np.isin(codes, rng.permutation(n_groups)[:n_held])
    searched, held = np.flatnonzero(~is_held).tolist(), np.flatnonzero(is_held).tolist()
    with model.anatomy.turn(), model.remember():
        graph = graph_of(model, "find_circuit")
        task, total = Task(model, graph, pairs, readout, reuse, batch_size), int(graph.edges.sum())
        ends, budget = task.ends(), min(edges, total)
        ours, theirs = ends[:, searched]
        if why_undefined(model, readout, ours.maximum(theirs), ours.minimum(theirs), None):
            raise CredmechError(
                "The clean and the corrupted prompts score the same, so no circuit carries a "
                "difference."
            )
        scores = score_edges(task, searched, ours - theirs, steps)
        orders = priorities(scores)
        kept = improve(task, searched, ours, orders, budget, rounds)
        # As many as are held out are enough to choose an order for each of the other sizes.
        some = rng.permutation(searched)[: len(held)].tolist()
        by_size = _by_size(task, some, ends[0, some], orders, kept, budget) if held else {}
        sizes = sorted(by_size)
        draws = [torch.from_numpy(rng.random(kept.shape)) for _ in range(_RANDOM_CIRCUITS)]
        circuits = [
            circuit
            for size in sizes
            for circuit in (by_size[size], *(best_connected(graph, each, size) for each in draws))
        ]
        found = task.scores(circuits, held) if held else torch.empty(0, 0)
        found = found.reshape(len(sizes), 1 + len(draws), len(held))
        return Circuit(
            graph, model.origin, kept, scores, held, ends[0, held], ends[1, held], sizes,
            found[:, 0].clone(), found[:, 1:].mean(1), codes[held].tolist(),
            [by_size[size] for size in sizes],
        )  # fmt: skip


def _by_size(
    task: Task,
    pairs: list[int],
    clean: Float[Tensor, " pair"],
    orders: list[ByEdge],
    kept: Mask,
    budget: int,
) -> dict[int, Mask]:
    """A circuit, and smaller and larger ones that take its edges first."""
    total = int(task.graph.edges.sum())
    sizes = sorted({min(round(share * budget), total) for share in _SIZES} - {0, budget})
    after_kept = [order.double() + kept * (1 + order.max()) for order in orders]
    options = [[best_connected(task.graph, order, size) for order in after_kept] for size in sizes]
    found = nearest(task, pairs, clean, options) if options else []
    circuits = [own[best] for own, (best, _) in zip(options, found, strict=True)]
    return {int(each.sum()): each for each in [*circuits, kept]}


def _groups(pairs: Pairs) -> Int[np.ndarray, " pair"]:
    if (codes := groups_in(pairs.labels, pairs.groups)) is not None:
        return codes
    clean, corrupted = (list(map(without_spans, side)) for side in (pairs.recipients, pairs.donors))
    both = set(zip(clean, corrupted, strict=True))
    together = DisjointSet(clean)
    for ours, theirs in both:
        if (theirs, ours) in both:
            together.merge(ours, theirs)
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(together[key], len(numbers)) for key in clean])
