"""In low precision, give an edit that does nothing an effect of exactly 0.

A row is rounded in a way that depends on its place in its pass. So a row whose edit changed no bit,
or lies where nothing reads it, could still differ from the same row without that edit. It takes
that row's outcome instead.
"""

from collections.abc import Hashable, Sequence

from credmech.engine.rows import PlacedEdit, Row, RowOutcome
from credmech.engine.shortcuts import Shortcut
from credmech.sites import Site


def equate_idle_rows(rows: Sequence[Row], outcomes: Sequence[RowOutcome], n_layers: int) -> None:
    """Make the outcomes of rows equal, where the rows differ only by edits that did nothing."""
    if rows[0].decoding or rows[0].objective:
        return
    acting = [
        [
            e
            for e in row.edits
            if e not in outcome.idle_edits and _is_read(e, row, outcome, n_layers)
        ]
        for row, outcome in zip(rows, outcomes, strict=True)
    ]
    n_idle = [len(row.edits) - len(edits) for row, edits in zip(rows, acting, strict=True)]
    if not any(n_idle):
        return
    twins: dict[Hashable, RowOutcome] = {}
    for index in sorted(range(len(rows)), key=n_idle.__getitem__):
        twin = twins.setdefault(_work_of(rows[index], acting[index]), outcomes[index])
        if n_idle[index]:
            outcomes[index].value, outcomes[index].taps = twin.value, list(twin.taps)


def _is_read(edit: PlacedEdit, row: Row, outcome: RowOutcome, n_layers: int) -> bool:
    """A packed row's tokens mix only in attention, so after the last each is on its own."""
    if edit.op.only_reads:
        return False
    if edit.site.order < Site("z", n_layers - 1).order or Shortcut.PACK not in outcome.shortcuts:
        return True
    read = {*row.reads, *(position for tap in row.taps for position in tap.positions)}
    return not read.isdisjoint(edit.positions)


def _work_of(row: Row, edits: Sequence[PlacedEdit]) -> Hashable:
    placed = tuple((e.site, e.op, tuple(e.positions), tuple(e.keys or ())) for e in edits)
    taps = tuple((tap.site, tuple(tap.positions), tap.pooled) for tap in row.taps)
    return row.prompt, row.reply, tuple(row.reads), id(row.reduce), taps, placed
