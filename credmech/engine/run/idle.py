"""Give an edit that changes nothing an effect of exactly 0, in any precision.

In 16 bits, a row is rounded in a way that depends on its place in its pass. So a row whose edit
changed no bit could still differ from the same row without that edit. It takes that row's outcome.
"""

from collections.abc import Hashable, Sequence

from credmech.engine.rows import Row, RowOutcome


def equate_idle_rows(rows: Sequence[Row], outcomes: Sequence[RowOutcome]) -> None:
    """Make the outcomes of rows equal, where the rows differ only by their `idle_edits`."""
    if not any(outcome.idle_edits for outcome in outcomes):
        return
    twins: dict[Hashable, RowOutcome] = {}
    pairs = zip(rows, outcomes, strict=True)
    for row, outcome in sorted(pairs, key=lambda pair: len(pair[1].idle_edits)):
        twin = twins.setdefault(_what_acted(row, outcome), outcome)
        if outcome.idle_edits:
            outcome.value, outcome.taps = twin.value, list(twin.taps)


def _what_acted(row: Row, outcome: RowOutcome) -> Hashable:
    edits = tuple(
        (edit.site, edit.op, tuple(edit.positions), tuple(edit.keys or ()))
        for edit in row.edits
        if edit not in outcome.idle_edits
    )
    taps = tuple((tap.site, tuple(tap.positions), tap.pooled) for tap in row.taps)
    return row.prompt, row.reply, tuple(row.reads), id(row.reduce), taps, edits
