"""A check replays a row's gates, since rounding can move a value across its threshold."""

from collections.abc import Sequence
from dataclasses import replace

from credmech.edits.monitor import Watch
from credmech.engine.placing.gates import ConditionalEdit
from credmech.engine.rows import PlacedEdit, Watched


def as_decided(edits: Sequence[PlacedEdit], watched: Watched) -> list[PlacedEdit]:
    """The edits with each gate firing where it was seen to, whatever its monitor reads."""
    decided = {e.op: replace(e.op, monitor=None) for e in edits if isinstance(e.op, Watch)}
    fixed = []
    for edit in edits:
        if isinstance(edit.op, Watch):
            fired = sorted(watched.get(edit.op, ())) if edit.op.gate else []
            edit = PlacedEdit(edit.site, fired, decided[edit.op])
        elif isinstance(edit, ConditionalEdit):
            edit = replace(edit, watches=tuple(decided.get(watch, watch) for watch in edit.watches))
        if edit.positions and (edit.keys is None or edit.keys):
            fixed.append(edit)
    return fixed
