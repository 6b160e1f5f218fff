"""Try a `transform`'s function before it is used, and fix a stochastic one's draws per token."""

import random as python_random
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from credmech.edits.ops import Map, Op, Ranks, Shaped
from credmech.engine.rows import Row
from credmech.errors import CredmechError
from credmech.store.digests import digest
from credmech.transfers import upload

_ROUNDING = 1e-4
"""As a share of a row's norm: a matrix product rounds differently for different numbers of rows."""
_ROUNDING_16_BIT = 0.02
"""The same for a function that works in 16 bits, as a share of how far it moves a row."""
_GRADIENT_SHARE = 0.1
"""By how much of its norm a gradient may differ, which allows for sums in 16 bits."""
_OUTSIZE = 1e4
_REPEATS = 8


def is_stochastic(op: Map, rows: Shaped) -> bool:
    """Whether a function draws random numbers. One that mixes rows is an error."""
    # Real rows and larger ones, for a function that acts only past some size.
    rows = torch.cat([rows, 30 * rows[-2:]])
    first, uses_generator = _trial(op, [rows])
    # A generator of the function's own shows only in the results, and perhaps seldom.
    noise = max(float(_norms(_trial(op, [rows])[0] - first).max()) for _ in range(_REPEATS))
    rounding = _ROUNDING * _norms(rows) + _ROUNDING_16_BIT * _norms(first - rows)
    if random := uses_generator or noise > _ROUNDING**2 * float(_norms(rows).max()):
        # Draws follow the number of rows, so the rows stay in place and half of them grow.
        other = rows.clone()
        other[1::2] *= _OUTSIZE
        differences = _norms(_trial(op, [other])[0] - first)[::2]
        rounding = rounding[::2] + 10 * noise
    else:
        regrouped, _ = _trial(op, [rows[:2], rows[2:3], rows[3:].flip(0)])
        differences = _norms(torch.cat([regrouped[:3], regrouped[3:].flip(0)]) - first)
    if (differences > rounding).any():
        raise _mixes_rows(op)
    return random


def require_rowwise_gradient(op: Map, rows: Shaped) -> None:
    """Raise if a function mixes rows in its gradient, as `h + v * h.mean(0)` does even at v = 0.

    It runs on all rows at once, and on two parts. What both graphs share is the user's own, so the
    gradients are taken where that begins, and no backward pass enters it.
    """
    ranks = torch.arange(len(rows))
    whole = op(rows, ranks)
    if whole.grad_fn is None:
        return
    parts = torch.cat([op(rows[:2], ranks[:2]), op(rows[2:], ranks[2:])])
    in_whole, in_parts = _graph_of(whole), _graph_of(parts)
    edges = {
        GradientEdge(parent, output)
        for node in in_whole - in_parts
        for parent, output in node.next_functions
        if parent in in_parts
    }
    if not edges:
        return
    weights = torch.arange(rows.numel(), device=rows.device).float().square().sin().view_as(rows)
    first, second = (
        torch.autograd.grad(result, list(edges), weights, retain_graph=True, allow_unused=True)
        for result in (whole, parts)
    )
    rounding = _ROUNDING * float(weights.norm() * rows.norm())
    for a, b in zip(first, second, strict=True):
        if (
            a is not None
            and b is not None
            and (a - b).norm() > rounding + _GRADIENT_SHARE * a.norm()
        ):
            raise _mixes_rows(op)


def with_fixed_draws(row: Row) -> Row:
    """The row with a `FixedDraws` of its own for each random function, so that it shares none."""
    if not any(edit.random for edit in row.edits):
        return row
    edits = [replace(edit, op=FixedDraws(edit.op)) if edit.random else edit for edit in row.edits]
    return replace(row, edits=edits)


@dataclass(frozen=True, eq=False, repr=False)
class FixedDraws(Op):
    """Draws once for each token of one sequence, and repeats that move when the token runs again.

    So a reply is the same with and without a KV cache, and a check meets the same noise.
    """

    op: Op
    moves: dict[int, Tensor] = field(default_factory=dict, init=False)

    def __call__(self, rows: Shaped, ranks: Ranks) -> Shaped:
        listed = ranks.tolist()
        if new := [place for place, rank in enumerate(listed) if rank not in self.moves]:
            moves = (self.op(rows[new], ranks[new]) - rows[new]).cpu()
            self.moves.update(zip(ranks[new].tolist(), moves, strict=True))
        return rows + upload(torch.stack([self.moves[rank] for rank in listed]), rows.device)

    @property
    def function(self) -> Map | None:
        return self.op.function


def _trial(op: Map, groups: list[Shaped]) -> tuple[Shaped, bool]:
    """The results for some groups of rows, and whether a global generator was drawn from.

    Those generators are put back, so that every try has the same draws and the user's seed holds.
    """
    device = groups[0].device
    backend = torch.get_device_module(device) if device.type != "cpu" else None

    def states() -> list[Any]:
        on_device = backend.get_rng_state(device) if backend else None
        return [python_random.getstate(), np.random.get_state(), torch.get_rng_state(), on_device]

    before = states()
    try:
        with torch.no_grad():
            results = torch.cat([op(group, torch.arange(len(group))) for group in groups])
        after = states()  # Python's own is a long tuple, which is slow to digest.
        return results, after[0] != before[0] or digest(after[1:]) != digest(before[1:])
    except Exception as error:
        error.add_note(f"This was the trial of {op.name}, which must take any number of rows.")
        raise
    finally:
        python_random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])
        if backend:
            backend.set_rng_state(before[3], device)


def _graph_of(result: Tensor) -> set[Any]:
    nodes: set[Any] = set()
    waiting = [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return nodes


def _mixes_rows(op: Map) -> CredmechError:
    return CredmechError(
        f"The transform {op.name} mixes rows: its result for a token depends on the other "
        "rows or on its place among them, and they come from any prompts. Reduce over the last "
        "axis only, as in h.norm(dim=-1, keepdim=True); choose tokens with at=; give values by "
        "position with replace; or use `with model.hooks(...)` to see whole sequences."
    )


def _norms(rows: Shaped) -> Tensor:
    return rows.flatten(1).norm(dim=1)
