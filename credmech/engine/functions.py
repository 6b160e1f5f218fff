"""A user's function in an edit: try what it does, and hold a random one's draws."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from credmech.edits.ops import Map, Op, Ranks, Shaped
from credmech.engine.rows import Row
from credmech.errors import CredmechError

_ROUNDING = 1e-4
"""Of a row's length: a matrix product rounds differently for different numbers of rows."""
_OF_THE_MOVE = 0.02
"""Likewise for a function that works in 16 bits, of how far it moves a row."""
_OUTSIZE = 1e4


def is_random(op: Map, rows: Shaped) -> bool:
    """Try a function on a few rows, twice and in two groupings. One that mixes rows is an error."""
    # Real rows and larger ones, for a function that acts only past some size.
    rows = torch.cat([rows, 30 * rows[-2:]])
    gpus = [rows.device] if rows.device.type != "cpu" else []

    def apply(*groups: Shaped) -> list[Shaped]:
        """Every call of this starts from the same state of torch's generator, and leaves it."""
        with torch.random.fork_rng(gpus, device_type=rows.device.type), torch.no_grad():
            return [op(group, torch.arange(len(group))) for group in groups]

    first, second = apply(rows, rows)
    rounding = _ROUNDING * _lengths(rows) + _OF_THE_MOVE * _lengths(first - rows)
    random = bool((_lengths(first - second) > _ROUNDING**2 * _lengths(rows)).any())
    if random:
        # Draws follow the number of rows, so the rows stay in place and half of them grow.
        (again,) = apply(rows)
        other = rows.clone()
        other[1::2] *= _OUTSIZE
        off = _lengths(apply(other)[0] - first)[::2]
        rounding = rounding[::2] + 10 * _lengths(again - first).max()
    else:
        regrouped = torch.cat(apply(rows[:2], rows[2:3], rows[3:].flip(0)))
        off = _lengths(regrouped - torch.cat([first[:3], first[3:].flip(0)]))
        rounding = torch.cat([rounding[:3], rounding[3:].flip(0)])
    if (off > rounding).any():
        raise CredmechError(
            f"{op} mixes rows: what it makes of one token depends on the others that it is given, "
            "which come from any prompts. Reduce over the last axis only, as in "
            "h.norm(dim=-1, keepdim=True); choose tokens with at=; or use `with model.hooks(...)`, "
            "whose functions see whole sequences."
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


def _lengths(rows: Shaped) -> Tensor:
    return rows.flatten(1).norm(dim=1)
