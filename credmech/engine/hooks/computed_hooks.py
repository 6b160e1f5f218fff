"""Edits and taps at `attn_scores`, `pattern` and `result`, which are computed in chunks.

A kernel's keys are the columns of a batch: padding, a KV cache, other sequences. What edits and
taps see runs over the positions of one sequence instead, so it does not depend on the pass.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from operator import itemgetter

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from credmech.engine.hooks.watches import Watches
from credmech.engine.layout import Layout, TokenSelection
from credmech.engine.placing.gates import watches_of
from credmech.engine.rows import PlacedEdit, Tap, require_shape
from credmech.model.hooks.computed import HeadRows, RowChunk, TokenIndices
from credmech.sites import Site
from credmech.transfers import upload

SegmentEdits = list[tuple[int, PlacedEdit]]
"""(segment number, edit) for the segments that share one operation, or several that are joined."""


@dataclass
class _Part:
    """Some rows of a chunk, by their `places` in it. `chosen` is their places in a selection."""

    places: Int[Tensor, " n"]
    chosen: Int[Tensor, " n"]


@dataclass
class Computed:
    """One site in one pass. `edits` come in order, and `taps` are keyed by segment and slot."""

    site: Site
    layout: Layout
    edits: Sequence[SegmentEdits]
    taps: dict[tuple[int, int], Tap]
    watches: Watches
    with_gradients: bool
    grad_leaves: list[Tensor] = field(default_factory=list)
    read: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    _chunks: list[RowChunk] = field(default_factory=list)

    @property
    def tokens(self) -> TokenIndices:
        """The tokens that are edited or read."""
        selections = [*(where for _, where, _, _ in self._edits), self._tapped]
        return torch.cat([selection.flat for selection in selections]).unique()

    def visit(self, rows: HeadRows, chunk: RowChunk) -> HeadRows:
        """Apply the edits and taps that fall in one chunk of tokens."""
        unedited, first, last = rows, int(chunk.tokens[0]), int(chunk.tokens[-1])
        for members, where, lowest, highest in self._edits:
            if lowest <= last and first <= highest and len((part := _part(where, chunk)).places):
                changed = self._edit(rows, chunk, members, where, part)
                places = upload(part.places, rows.device)
                if watches := watches_of(members[0][1]):
                    numbers, tokens = where.segments[part.chosen], where.flat[part.chosen]
                    changed = self.watches.where_open(
                        watches, numbers, tokens, changed, rows[places]
                    )
                rows = rows.clone() if rows is unedited else rows
                rows[places] = changed
        if self.taps:
            self.read.append(self._tap(rows, chunk, self._masked_value))
            if self.with_gradients:
                self.grad_leaves.append(torch.zeros_like(rows, requires_grad=True))
                self._chunks.append(chunk)
                rows = rows + self.grad_leaves[-1]
        return rows

    def values(self) -> dict[tuple[int, int], Tensor]:
        """What each tap read."""
        return self._by_tap(self.read)

    def gradients(self, leaf_gradients: Sequence[Tensor]) -> dict[tuple[int, int], Tensor]:
        """Each tap's gradient, from those of `grad_leaves`."""
        pairs = zip(leaf_gradients, self._chunks, strict=True)
        return self._by_tap([self._tap(gradient, chunk, 0.0) for gradient, chunk in pairs])

    @property
    def _masked_value(self) -> float:
        """The value at a masked key."""
        return -math.inf if self.site.spec.name == "attn_scores" else 0.0

    @cached_property
    def _tapped(self) -> TokenSelection:
        return self.layout.select([(n, tap.positions) for (n, _), tap in self.taps.items()])

    @cached_property
    def _edits(self) -> list[tuple[SegmentEdits, TokenSelection, int, int]]:
        """Each edit with its tokens, and the lowest and the highest of those."""
        edits = []
        for members in self.edits:
            where = self.layout.select([(number, edit.positions) for number, edit in members])
            edits.append((members, where, int(where.flat.min()), int(where.flat.max())))
        return edits

    def _edit(
        self,
        rows: HeadRows,
        chunk: RowChunk,
        members: SegmentEdits,
        where: TokenSelection,
        part: _Part,
    ) -> HeadRows:
        """The new rows of a part."""
        edit, places = members[0][1], upload(part.places, rows.device)
        part_rows, ranks, owners = rows[places], where.ranks[part.chosen], where.owners[part.chosen]
        if not self.site.spec.by_key:
            require_shape(self.site, edit.shape, tuple(part_rows.shape[1:]))
            return _applied(members, owners, ranks, part_rows)
        positions = self._key_positions(chunk, part, rows)
        if edit.keys is not None:
            is_key = self.layout.marks([placed.keys or () for _, placed in members])
            is_key = is_key.to(rows.device)[upload(owners, rows.device)[:, None], positions]
            return edit.op.at_keys(part_rows, is_key)
        hidden, changed = _hidden(chunk, places, rows), part_rows.clone()
        for width, listed in self._by_width(members, owners, ranks):
            group = upload(torch.tensor(listed), rows.device)
            index = positions[group][:, None].masked_fill(hidden[group], width).clamp(max=width)
            spread = _spread(part_rows[group], index, width, self._masked_value)
            require_shape(self.site, edit.shape, tuple(spread.shape[1:]))
            new = _applied(members, owners[listed], ranks[listed], spread)
            new = new.gather(2, index.clamp(max=width - 1))
            changed[group] = new.masked_fill(hidden[group], self._masked_value)
        return changed

    def _by_width(
        self, members: SegmentEdits, owners: Tensor, ranks: Tensor
    ) -> Iterator[tuple[int, list[int]]]:
        """An operation sees the prompt's keys, and in a reply those up to the query's own."""
        by_width: dict[int, list[int]] = {}
        for place, (owner, rank) in enumerate(zip(owners.tolist(), ranks.tolist(), strict=True)):
            number, edit = members[owner]
            width = max(self.layout.prompt_length(number), edit.positions[rank] + 1)
            has_width = edit.shape is not None and edit.shape[-1] >= width
            by_width.setdefault(edit.shape[-1] if edit.shape and has_width else width, []).append(
                place
            )
        yield from by_width.items()

    def _tap(self, rows: HeadRows, chunk: RowChunk, masked_value: float) -> tuple[Tensor, Tensor]:
        """Some rows of the taps' values, on the CPU, and which rows those are."""
        where, rows = self._tapped, rows.detach()
        part = _part(where, chunk)
        places = upload(part.places, rows.device)
        tapped, slots = rows[places], self._slots[part.chosen]
        if self.site.spec.by_key:
            width = max(self._length(number) for number, _ in self.taps)
            positions = self._key_positions(chunk, part, rows)[:, None]
            index = positions.masked_fill(_hidden(chunk, places, rows), width)
            if len(self._slots) > self._slots[-1] + 1:  # Some tokens are pooled.
                slots, pool = slots.unique(return_inverse=True)
                pool = upload(pool, rows.device)
                return slots, _pooled(tapped, index, width, pool, len(slots)).cpu()
            tapped = _spread(tapped, index, width, masked_value)
        return slots, tapped.cpu()

    @cached_property
    def _slots(self) -> Int[Tensor, " n"]:
        """The row of all taps' values that each tapped token goes to. A pooled tap has one."""
        where = self._tapped
        pooled = torch.tensor([tap.pooled for tap in self.taps.values()])[where.owners]
        repeats = pooled & (where.owners.diff(prepend=torch.tensor([-1])) == 0)
        return (~repeats).cumsum(0) - 1

    def _by_tap(self, read: list[tuple[Tensor, Tensor]]) -> dict[tuple[int, int], Tensor]:
        taps, counts = self.taps.items(), self._tapped.counts
        sizes = [1 if tap.pooled else count for (_, tap), count in zip(taps, counts, strict=True)]
        joined = torch.zeros(sum(sizes), *read[0][1].shape[1:])
        for slots, rows in read:
            joined.index_add_(0, slots, rows)
        by_tap = {}
        for (key, tap), rows, count in zip(taps, joined.split(sizes), counts, strict=True):
            values = rows[..., : self._length(key[0])] if self.site.spec.by_key else rows
            by_tap[key] = values / count if tap.pooled and count > 1 else values
        return by_tap

    def _length(self, number: int) -> int:
        segment = self.layout.segments[number]
        return segment.begin + len(segment.ids)

    def _key_positions(self, chunk: RowChunk, part: _Part, rows: HeadRows) -> Int[Tensor, "n key"]:
        assert chunk.starts is not None
        return self.layout.key_positions(chunk.starts[part.places], rows.shape[-1], rows.device)


def _applied(members: SegmentEdits, owners: Tensor, ranks: Tensor, rows: HeadRows) -> HeadRows:
    """The new rows. Each has the rank in `ranks` within the edit of the member in `owners`."""
    runs = []
    for owner, group in groupby(zip(owners.tolist(), ranks.tolist(), strict=True), itemgetter(0)):
        pairs = list(group)
        runs.append((members[owner][1].op, range(pairs[0][1], pairs[-1][1] + 1)))
    op, ranks = runs[0][0].joined(runs, ranks, rows.device)
    return op(rows, ranks)


def _part(where: TokenSelection, chunk: RowChunk) -> _Part:
    places = torch.searchsorted(chunk.tokens, where.flat).clamp(max=len(chunk.tokens) - 1)
    chosen = (chunk.tokens[places] == where.flat).nonzero()[:, 0]
    return _Part(places[chosen], chosen)


def _hidden(chunk: RowChunk, places: Tensor, rows: HeadRows) -> Bool[Tensor, "n head key"]:
    assert chunk.hidden is not None
    return chunk.hidden[places].expand(-1, *rows.shape[1:])


def _spread(
    rows: HeadRows, index: Int[Tensor, "n head key"], width: int, masked_value: float
) -> Float[Tensor, "n head position"]:
    """From a batch's columns to a sequence's positions. What is sent to `width` is dropped."""
    return rows.new_full((*rows.shape[:2], width + 1), masked_value).scatter(2, index, rows)[
        ..., :-1
    ]


def _pooled(
    rows: HeadRows, index: Int[Tensor, "n head key"], width: int, pool: Tensor, count: int
) -> Float[Tensor, "pool head position"]:
    """`_spread`, summed over the rows of each pool."""
    heads = torch.arange(rows.shape[1], device=rows.device)[:, None]
    total = rows.new_zeros(count, rows.shape[1], width + 1)
    return total.index_put_((pool[:, None, None], heads, index), rows, accumulate=True)[..., :-1]
