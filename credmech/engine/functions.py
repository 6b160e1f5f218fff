"""A user's function in an edit: try what it does, and hold a random one's draws."""

import random as python_random
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from credmech.edits.ops import Map, Op, Ranks, Shaped
from credmech.engine.rows import Row
from credmech.errors import CredmechError
from credmech.store.digests import digest

_ROUNDING = 1e-4
"""Of a row's length: a matrix product rounds differently for different numbers of rows."""
_OF_THE_MOVE = 0.02
"""Likewise for a function that works in 16 bits, of how far it moves a row."""
_OUTSIZE = 1e4
_REPEATS = 8


def is_random(op: Map, rows: Shaped) -> bool:
    """Try a function on a few rows, repeatedly and in two groupings. Mixing rows is an error."""
    # Real rows and larger ones, for a function that acts only past some size.
    rows = torch.cat([rows, 30 * rows[-2:]])
    first, draws = _tried(op, [rows])
    # A generator of the function's own shows only in the results, and perhaps seldom.
    noise = max(float(_lengths(_tried(op, [rows])[0] - first).max()) for _ in range(_REPEATS))
    rounding = _ROUNDING * _lengths(rows) + _OF_THE_MOVE * _lengths(first - rows)
    if random := draws or noise > _ROUNDING**2 * float(_lengths(rows).max()):
        # Draws follow the number of rows, so the rows stay in place and half of them grow.
        other = rows.clone()
        other[1::2] *= _OUTSIZE
        off = _lengths(_tried(op, [other])[0] - first)[::2]
        rounding = rounding[::2] + 10 * noise
    else:
        regrouped, _ = _tried(op, [rows[:2], rows[2:3], rows[3:].flip(0)])
        off = _lengths(torch.cat([regrouped[:3], regrouped[3:].flip(0)]) - first)
    if (off > rounding).any():
        raise CredmechError(
            f"The transform {op.name} mixes rows: what it makes of a token depends on the other "
            "rows or on its place among them, and they come from any prompts. Reduce over the last "
            "axis only, as in h.norm(dim=-1, keepdim=True); choose tokens with at=; give values by "
            "position with replace; or use `with model.hooks(...)` to see whole sequences."
        )
    return random


def with_own_draws(row: Row) -> Row:
    """The row with a `Drawn` of its own for each random function, so that it shares none."""
    if not any(edit.random for edit in row.edits):
        return row
    edits = [replace(edit, op=Drawn(edit.op)) if edit.random else edit for edit in row.edits]
    return replace(row, edits=edits)


@dataclass(frozen=True, eq=False, repr=False)
class Drawn(Op):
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
        return rows + torch.stack([self.moves[rank] for rank in listed]).to(rows)

    @property
    def function(self) -> Map | None:
        return self.op.function


def _tried(op: Map, groups: list[Shaped]) -> tuple[Shaped, bool]:
    """The results for some groups of rows, and whether a global generator was drawn from.

    Those generators are put back, so that every try has the same draws and the user's seed holds.
    """
    device = groups[0].device
    own = torch.get_device_module(device) if device.type != "cpu" else None

    def states() -> list[Any]:
        on_device = own.get_rng_state(device) if own else None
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
        if own:
            own.set_rng_state(before[3], device)


def _lengths(rows: Shaped) -> Tensor:
    return rows.flatten(1).norm(dim=1)
