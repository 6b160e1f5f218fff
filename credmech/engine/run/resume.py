"""Run rows with gradients from their first edit on, as the steps of a fit do.

No gradient reaches what lies before a row's edits: the earlier tokens and the lower blocks. That
part is computed once for each sequence, and kept in the `remember` scope as its `_Start`. Batches
differ from step to step, so each is put together from its sequences' starts.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.engine.plan.batching import Size, batches
from credmech.engine.plan.budget import Budget
from credmech.engine.plan.passes import Pass, Piece, Plan
from credmech.engine.plan.planner import ModelFacts, plan_starts, resumed_pieces
from credmech.engine.rows import Row, RowOutcome
from credmech.engine.run.execute import activation_gradients, blaming, collect, run_pass, segment_of
from credmech.engine.run.forward import Forward
from credmech.engine.run.kv_cache import KVCache, Prefix
from credmech.engine.run.logits import needed_columns
from credmech.engine.shortcuts import Shortcut, Shortcuts, Use, sliding_window
from credmech.engine.verify.checked import Checked
from credmech.model.core import Model
from credmech.model.inputs.memory import BoundedCache
from credmech.model.survey import setup_of, weights_checksum


class _Start(NamedTuple):
    """Earlier tokens' keys and values, later ones' stream, and the shortcuts behind both."""

    prefix: Prefix | None
    stream: Float[Tensor, "token d_model"] | None
    uses: set[Use]


class Resuming:
    """Runs rows from their starts. Make and use one while the model is locked."""

    def __init__(self, model: Model, memory: BoundedCache) -> None:
        self.model = model
        self.memory = memory

    @property
    def checked(self) -> Checked:
        """The checks of rows with a user's function, which last as long as their starts do."""
        key = "checks", self._state
        self.memory.put(key, checked := self.memory.get(key) or Checked())
        return checked

    def run(
        self,
        rows: Sequence[Row],
        shortcuts: Shortcuts,
        facts: ModelFacts,
        budget: Budget,
        forward: Forward,
    ) -> list[RowOutcome]:
        """Each row's outcome."""
        outcomes = [RowOutcome(len(row.ids)) for row in rows]
        alike: dict[tuple[int, bool], list[Piece]] = {}
        for piece in resumed_pieces(rows, shortcuts, facts):
            alike.setdefault((piece.first_layer, piece.begin > 0), []).append(piece)

        def size(piece: Piece) -> Size:
            return Size(len(piece), bytes=facts.kv_bytes * piece.end if piece.begin else 0)

        budget = budget if Shortcut.BATCH in shortcuts else replace(budget, rows=1)
        for pieces in alike.values():
            for batch in batches(pieces, size, budget.with_gradients()):
                keys = [self._key(rows[piece.row], piece, shortcuts) for piece in batch]
                starts = {key: self.memory.get(key) for key in keys}
                missing = {k: p for k, p in zip(keys, batch, strict=True) if starts[k] is None}
                plan = plan_starts(rows, list(missing.values()), shortcuts, facts, budget)
                for piece, start in self._compute(plan, rows, batch, forward):
                    starts[key := self._key(rows[piece.row], piece, shortcuts)] = start
                    self.memory.put(key, start)
                nothing = _Start(None, None, set())
                self._step(batch, [starts[k] or nothing for k in keys], rows, outcomes, forward)
        return outcomes

    @cached_property
    def _state(self) -> Hashable:
        """All that starts depend on, so that none from before a change is served.

        A fit holds the lock throughout, and so reads the weights once.
        """
        anatomy = self.model.anatomy
        cache = {} if anatomy.locked_cache is None else anatomy.locked_cache
        if "checksum" not in cache:
            cache["checksum"] = weights_checksum(anatomy)
        return setup_of(anatomy), cache["checksum"]

    def _key(self, row: Row, piece: Piece, shortcuts: Shortcuts) -> Hashable:
        sequence = row.ids, row.prompt.image_key, row.prompt.n_given
        return sequence, piece.begin, piece.first_layer, shortcuts, self._state

    def _compute(
        self, plan: Plan, rows: Sequence[Row], pieces: Sequence[Piece], forward: Forward
    ) -> Iterator[tuple[Piece, _Start]]:
        """Run the unedited sequences, and cut out what their pieces start from."""
        by_row = {piece.row: piece for piece in pieces}
        for pass_, uses in zip(plan.passes, plan.uses(), strict=True):
            with blaming(pass_, uses, rows):
                kept = run_pass(plan, pass_, rows, (), {}, forward)
            for lane, base in enumerate(pass_.pieces):
                piece, layer = by_row[base.row], by_row[base.row].first_layer
                in_lane = replace(piece, stream_lane=lane)
                prefix = kept.kv.prefix(lane, piece.begin, layer) if kept.kv else None
                stream = kept.streams([in_lane], layer - 1) if layer else None
                yield piece, _Start(prefix, stream, uses[lane])

    def _step(
        self,
        pieces: Sequence[Piece],
        starts: Sequence[_Start],
        rows: Sequence[Row],
        outcomes: Sequence[RowOutcome],
        forward: Forward,
    ) -> None:
        anatomy, layer = self.model.anatomy, pieces[0].first_layer
        pass_ = Pass(tuple((piece,) for piece in pieces))
        (uses,) = Plan((pass_,), forward.images is not None).uses()
        longest = max(piece.begin for piece in pieces)
        for piece, start, piece_uses in zip(pieces, starts, uses, strict=True):
            piece_uses |= {*start.uses, *_uses_of_start(piece, longest)}
            outcomes[piece.row].uses = piece_uses
            outcomes[piece.row].depth = self.model.n_layers - layer
        pass_rows = [rows[piece.row] for piece in pieces]
        pass_outcomes = [outcomes[piece.row] for piece in pieces]
        segments = list(map(segment_of, pieces, pass_rows))
        for segment, outcome in zip(segments, pass_outcomes, strict=True):
            outcome.watched = segment.watched
        layout = forward.lay_out([[segment] for segment in segments], keeps_kv=False)
        kv = below = None
        if prefixes := [start.prefix for start in starts if start.prefix]:
            kv = KVCache.of(prefixes, anatomy.core.config, layout.device, sliding_window(anatomy))
        if streams := [start.stream for start in starts if start.stream is not None]:
            below = layer, layout.spread(torch.cat(streams))
        columns = needed_columns(anatomy, (row.reduce for row in pass_rows))
        with blaming(pass_, uses, rows), activation_gradients(self.model.hf, True):
            output = forward(layout, kv, below=below, columns=columns)
            collect(output, list(range(len(pieces))), pass_rows, pass_outcomes)


def _uses_of_start(piece: Piece, longest_prefix: int) -> Iterator[Use]:
    if piece.first_layer:
        yield Use(Shortcut.LAYERS, "remembered")
    if piece.begin:
        padding = longest_prefix - piece.begin
        inputs = "image" if piece.inputs else "text"
        yield Use(Shortcut.PREFIX, f"remembered {inputs}", padding.bit_length())
