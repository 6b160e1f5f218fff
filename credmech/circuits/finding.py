"""Find the edges that carry a behaviour."""

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from credmech.arguments import as_real, as_seed, as_whole
from credmech.circuits.admission import graph_of
from credmech.circuits.circuit import Circuit
from credmech.circuits.search import EdgeValues, improve, most_faithful, priorities, score_edges
from credmech.circuits.selection import EdgeMask, best_connected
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
"""The sizes of the curve's circuits, as multiples of `edges`."""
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
    seed: int = 0,
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> Circuit:
    """Find a connected set of at most `edges` edges that keeps the clean score, while all other
    edges carry their corrupted activations. The two prompts of a pair must have the same length.

    Args:
        steps: The steps of integrated gradients for each pair.
        rounds: The most rounds of edge swaps. Gradients propose a swap, and exact scores test it.
        held_out: The share of the groups, at least one, that the search never sees.
            Faithfulness is measured on them.
        seed: For the pairs that are held out, and the random circuits.
        groups: A label whose groups are held out whole, and that intervals are taken over. By
            default, pairs with one clean prompt are a group, as are a pair and its reverse.
    """
    require_model(model)
    pairs = as_pairs(clean, corrupted, readout, groups)
    edges, rounds = as_whole(edges, "edges", 0), as_whole(rounds, "rounds", 0)
    steps, held_out = as_whole(steps, "steps", 1, _MAX_STEPS), as_real(held_out, "held_out", 0, 1)
    if held_out == 1:
        raise CredmechError("held_out must be under 1: the search needs some of the pairs.")
    codes, rng = _groups(pairs), np.random.default_rng(as_seed(seed))
    n_groups = codes.max() + 1
    n_held = min(n_groups - 1, max(1, int(held_out * n_groups))) if held_out else 0
    is_held = np.isin(codes, rng.permutation(n_groups)[:n_held])
    searched, held = np.flatnonzero(~is_held).tolist(), np.flatnonzero(is_held).tolist()
    with model.anatomy.locked(), model.remember():
        graph = graph_of(model, "find_circuit")
        task, total = Task(model, graph, pairs, readout, reuse, batch_size), int(graph.edges.sum())
        model_scores, budget = task.model_scores(), min(edges, total)
        clean_scores, corrupted_scores = model_scores[:, searched]
        # Gaps in opposite directions must not cancel.
        higher, lower = (
            clean_scores.maximum(corrupted_scores),
            clean_scores.minimum(corrupted_scores),
        )
        if why_undefined(model, readout, higher, lower, None):
            raise CredmechError(
                "The clean and the corrupted prompts score the same, so no circuit carries a "
                "difference."
            )
        scores = score_edges(task, searched, clean_scores - corrupted_scores, steps)
        orders = priorities(scores)
        kept = improve(task, searched, clean_scores, orders, budget, rounds)
        # A sample of the searched pairs is enough to choose an order for each other size.
        sample = rng.permutation(searched)[: len(held)].tolist()
        by_size = (
            _by_size(task, sample, model_scores[0, sample], orders, kept, budget) if held else {}
        )
        sizes = sorted(by_size)
        draws = [torch.from_numpy(rng.random(kept.shape)) for _ in range(_RANDOM_CIRCUITS)]
        circuits = []
        for size in sizes:
            circuits += [by_size[size], *(best_connected(graph, draw, size) for draw in draws)]
        held_scores = task.scores(circuits, held) if held else torch.empty(0, 0)
        held_scores = held_scores.reshape(len(sizes), 1 + len(draws), len(held))
        return Circuit(
            graph,
            model.origin,
            kept,
            estimates=scores,
            held_out=held,
            clean=model_scores[0, held],
            corrupted=model_scores[1, held],
            sizes=sizes,
            found=held_scores[:, 0].clone(),
            random=held_scores[:, 1:].mean(1),
            groups=codes[held].tolist(),
            by_size=[by_size[size] for size in sizes],
        )


def _by_size(
    task: Task,
    pairs: list[int],
    clean: Float[Tensor, " pair"],
    orders: list[EdgeValues],
    kept: EdgeMask,
    budget: int,
) -> dict[int, EdgeMask]:
    """`kept`, and smaller and larger circuits that take its edges first, by their sizes."""
    total = int(task.graph.edges.sum())
    sizes = sorted({min(round(share * budget), total) for share in _SIZES} - {0, budget})
    after_kept = [order.double() + kept * (1 + order.max()) for order in orders]
    options = [[best_connected(task.graph, order, size) for order in after_kept] for size in sizes]
    winners = most_faithful(task, pairs, clean, options) if options else []
    circuits = [candidates[best] for candidates, (best, _) in zip(options, winners, strict=True)]
    return {int(circuit.sum()): circuit for circuit in [*circuits, kept]}


def _groups(pairs: Pairs) -> Int[np.ndarray, " pair"]:
    """Each pair's group. By default, pairs with one clean prompt share one, as do reverse pairs."""
    if (codes := groups_in(pairs.labels, pairs.groups)) is not None:
        return codes
    clean, corrupted = (list(map(without_spans, side)) for side in (pairs.recipients, pairs.donors))
    both = set(zip(clean, corrupted, strict=True))
    together = DisjointSet(clean)
    for prompt, partner in both:
        if (partner, prompt) in both:
            together.merge(prompt, partner)
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(together[key], len(numbers)) for key in clean])
