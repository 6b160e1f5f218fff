"""After consecutive ablations, remove their joint span at the positions that several share.

One after the other, the second would put back a part of the first direction.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, groupby

from credmech.edits.monitor import Watch
from credmech.edits.ops import Op
from credmech.engine.placing.gates import ConditionalEdit, watches_of
from credmech.engine.rows import PlacedEdit
from credmech.errors import CredmechError

Joint = Callable[[tuple[Op, ...]], Op]
_Condition = tuple[tuple[Watch, ...], bool]
"""An edit's watches, and whether it acts only on thoughts."""

_ALWAYS: _Condition = (), False
_MAX_CONDITIONS = 4


def with_joint_spans(edits: Sequence[PlacedEdit], joint: Joint) -> list[PlacedEdit]:
    """One site's edits, with the `joint` projections after each run of ablations."""
    result: list[PlacedEdit] = []
    for _, group in groupby(edits, lambda edit: edit.op.ablates or edit.op.only_reads):
        run = list(group)
        ablations = [edit for edit in run if edit.op.ablates]
        if len(ablations) > 1 and len({math.prod(e.shape or ()) for e in ablations}) == 1:
            end = run.index(ablations[-1]) + 1
            run[end:end] = _joint_edits(ablations, joint)
        result += run
    return result


def _joint_edits(ablations: list[PlacedEdit], joint: Joint) -> Iterator[PlacedEdit]:
    """A projection for each set of conditions that may hold. A larger span includes a smaller."""
    at_position: dict[int, list[PlacedEdit]] = {}
    for edit in ablations:
        for position in edit.positions:
            at_position.setdefault(position, []).append(edit)
    positions_of: dict[tuple[PlacedEdit, ...], list[int]] = {}
    for position, met in sorted(at_position.items()):
        positions_of.setdefault(tuple(met), []).append(position)
    site = ablations[0].site
    for edits, positions in positions_of.items():
        for held in _subsets(list(dict.fromkeys(map(_condition_of, edits)))):
            ops = tuple(edit.op for edit in edits if _condition_of(edit) in (_ALWAYS, *held))
            watches = tuple(dict.fromkeys(watch for watches, _ in held for watch in watches))
            if len(ops) > 1 and held:
                thinks = any(if_thinking for _, if_thinking in held)
                yield ConditionalEdit(
                    site, positions, joint(ops), watches=watches, if_thinking=thinks
                )
            elif len(ops) > 1:
                yield PlacedEdit(site, positions, joint(ops))


def _condition_of(edit: PlacedEdit) -> _Condition:
    return watches_of(edit), isinstance(edit, ConditionalEdit) and edit.if_thinking


def _subsets(conditions: list[_Condition]) -> Iterator[tuple[_Condition, ...]]:
    """From the smallest to the largest."""
    varying = [condition for condition in conditions if condition != _ALWAYS]
    if len(varying) > _MAX_CONDITIONS:
        raise CredmechError(
            f"Ablations that meet at a token can have at most {_MAX_CONDITIONS} different gates, "
            f"and these have {len(varying)}."
        )
    for size in range(len(varying) + 1):
        yield from combinations(varying, size)
