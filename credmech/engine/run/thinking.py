"""Extend the edits at "thinking" as a reply's thought is generated."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from credmech.engine.placing.gates import ConditionalEdit
from credmech.engine.rows import PlacedEdit, Row


class ThoughtSoFar:
    """A row's `edits`, with those at "thinking" cut down to the tokens known to be in a thought.

    Those hold lists of positions that `add` appends to, so that no step has to build them anew.
    Edits that shared their positions, as one edit's layers do, share one list.
    """

    def __init__(self, row: Row) -> None:
        self._n_prompt, self._transcript = len(row.ids), row.prompt.transcript
        self._live_positions: dict[int, list[int]] = {}
        self._pieces: list[str] = []
        self.edits = [self._narrowed(edit) for edit in row.edits]

    def add(self, token: int) -> None:
        """Take the reply's next token."""
        if not (self._live_positions and self._transcript):
            return
        self._pieces.append(self._transcript.tokenized.tokenizer.decode([token]))
        if self._transcript.ends_in_thought(self._pieces):
            for positions in self._live_positions.values():
                positions.append(self._n_prompt + len(self._pieces) - 1)

    def _narrowed(self, edit: PlacedEdit) -> PlacedEdit:
        if not isinstance(edit, ConditionalEdit):
            return edit
        if edit.if_thinking:
            edit = replace(edit, positions=self._live(edit.positions))
        if edit.keys_if_thinking and edit.keys:
            edit = replace(edit, keys=self._live(edit.keys))
        return edit

    def _live(self, positions: Sequence[int]) -> Sequence[int]:
        if positions[-1] < self._n_prompt:
            return positions
        in_prompt = list(positions[: bisect_left(positions, self._n_prompt)])
        return self._live_positions.setdefault(id(positions), in_prompt)
