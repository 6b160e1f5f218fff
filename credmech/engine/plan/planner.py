"""Decide which passes to run for some rows. Nothing here touches a model.

Shared prefixes run first. After a prefix, rows with the same tokens form a family: their unedited
base runs once, and each member runs only from its first edited block and token.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from credmech.engine.plan.batching import Size, batches, bundles, fewer_lanes
from credmech.engine.plan.budget import Budget
from credmech.engine.plan.distinct import Distinct, find_distinct, fingerprints, shareable_layers
from credmech.engine.plan.passes import Lane, Pass, Piece, Plan, Role
from credmech.engine.plan.prefixes import Group, shared_prefixes, signature
from credmech.engine.rows import Row
from credmech.engine.shortcuts import Shortcut, Shortcuts
from credmech.sites import Site, TensorRole

_KEYS_PER_D_MODEL = 6
"""With this many keys for each unit of d_model, attention costs as much as the linear layers."""
_MASK_COST = 1.5
"""About how much slower attention is for each key under a mask."""
_QUERIES_PER_D_MODEL = 8
"""With this many queries for each unit of d_model, a mask is as large as a block's activations."""
_ALWAYS_MASKED = 256
_LANE_TOKENS = 128
_PACKING_COST = 0.04
"""The most that masked keys in a shared lane may add to a token's arithmetic."""


@dataclass(frozen=True)
class ModelFacts:
    """What the planner knows of a model.

    Args:
        starts: The layers at which a pass can begin.
        kv_bytes: The size of one token's keys and values.
        low_precision: Keep all conditions of a prompt on one path, to be rounded alike.
        never_stops_early: Never stop a pass early, since a hook may sit anywhere.
    """

    n_layers: int
    starts: tuple[int, ...] = (0,)
    kv_bytes: float = 1.0
    low_precision: bool = False
    never_stops_early: bool = False
    d_model: int = 4096

    @property
    def lane_tokens(self) -> int:
        """The most tokens that are packed into a lane. Attention within it is quadratic."""
        return min(_LANE_TOKENS, int(_PACKING_COST * _KEYS_PER_D_MODEL * self.d_model))

    def longest_masked(self, length: int) -> int:
        """The longest suffix that runs faster after a KV cache than the whole sequence does.

        What follows a KV cache needs a dense mask. A whole pass skips half of the keys.
        """
        attention = length / (_KEYS_PER_D_MODEL * self.d_model)
        as_fast = length * (1 + attention / 2) / (1 + _MASK_COST * attention)
        return max(_ALWAYS_MASKED, min(int(as_fast), _QUERIES_PER_D_MODEL * self.d_model))

    def start_for(self, sites: Sequence[Site]) -> int:
        """The highest block at which a pass can begin and still reach these sites."""
        layer = min((site.first_layer_needed for site in sites), default=0)
        return self.starts[bisect_right(self.starts, layer) - 1]

    def first_split(self, row: Row) -> int:
        """The shortest prefix that a row may go on from."""
        return max(row.prompt.first_split, len(row.ids) - self.longest_masked(len(row.ids)))


@dataclass(frozen=True)
class _Family:
    base: Piece
    members: list[Piece]


def make_plan(rows: Sequence[Row], shortcuts: Shortcuts, facts: ModelFacts, budget: Budget) -> Plan:
    """The plan for rows that either all generate or all do not. With no shortcuts, it is the plain
    path: one whole pass for each row, in order.
    """
    planner = _Planner(rows, shortcuts, facts, budget)
    if rows and rows[0].decoding:
        planner.plan_replies()
    else:
        planner.plan_reads()
    return Plan(tuple(planner.passes), Shortcut.IMAGE in shortcuts, planner.least_saving)


def resumed_pieces(rows: Sequence[Row], shortcuts: Shortcuts, facts: ModelFacts) -> list[Piece]:
    """Each row from its first edited block and token on. Only attention's state is cut by token."""
    cuts_tokens, pieces = {Shortcut.PREFIX, Shortcut.GAPS} <= shortcuts, []
    for index, row in enumerate(rows):
        begin = min([row.first_needed, *(edit.positions[0] for edit in row.edits)])
        if not cuts_tokens or begin < facts.first_split(row):
            begin = 0
        layer = facts.start_for([edit.site for edit in row.edits])
        pieces.append(
            Piece(index, begin, len(row.ids), inputs=row.prompt.shapes, first_layer=layer)
        )
    return pieces


def plan_starts(
    rows: Sequence[Row],
    pieces: Sequence[Piece],
    shortcuts: Shortcuts,
    facts: ModelFacts,
    budget: Budget,
) -> Plan:
    """The unedited passes that `resumed_pieces` go on from, if they all start in the same way."""
    planner = _Planner(rows, shortcuts, facts, budget)
    if pieces and (pieces[0].begin or pieces[0].first_layer):
        planner.plan_starts(pieces)
    return Plan(tuple(planner.passes), Shortcut.IMAGE in shortcuts)


class _Planner:
    def __init__(
        self, rows: Sequence[Row], shortcuts: Shortcuts, facts: ModelFacts, budget: Budget
    ) -> None:
        self.rows = rows
        self.shortcuts = shortcuts
        self.facts = facts
        self.budget = budget if Shortcut.BATCH in shortcuts else replace(budget, rows=1)
        needed = {Shortcut.PACK, Shortcut.GAPS, Shortcut.PREFIX, Shortcut.BATCH}
        self.packs = needed <= shortcuts
        spares = {Shortcut.DISTINCT, Shortcut.PREFIX, Shortcut.BATCH} <= shortcuts
        self.least_saving = budget.least_saving if spares else math.inf
        self.passes: list[Pass] = []

    def plan_reads(self) -> None:
        by_pass = batches(self._groups(self.rows), lambda group: Size(group[0]), self.budget)
        # One at a time, every row takes a pass anyway.
        paying = [b for b in by_pass if self.budget.rows == 1 or self._pays(self.rows, b)]
        grouped = {index for batch in paying for _, members in batch for index in members}
        alone = [index for index in range(len(self.rows)) if index not in grouped]
        self._plan_branches([self._piece(index, 0) for index in alone], None)
        for batch in paying:
            branches = [
                self._piece(index, cut, lane)
                for lane, (cut, members) in enumerate(batch)
                for index in members
            ]
            prefixes = [self._prefix(members[0], cut) for cut, members in batch]
            parent = self._add(
                _one_per_lane(prefixes), last_site=self._end(branches), keeps_kv=True
            )
            self._plan_branches(branches, parent)

    def plan_replies(self) -> None:
        """Each batch has one pass, after that of its prefixes. Its replies then go on together."""
        cached = Shortcut.KV_CACHE in self.shortcuts
        for batch in self._reply_batches():
            cuts = self._reply_cuts([self.rows[index] for index in batch]) if cached else None
            if cuts is None:
                self._add(
                    _one_per_lane([self._piece(index, 0) for index in batch]), keeps_kv=cached
                )
                continue
            lanes: dict[bytes, int] = {}
            prefixes: list[Piece] = []
            pieces = []
            for index, cut in zip(batch, cuts, strict=True):
                lane = lanes.setdefault(signature(self.rows[index], cut).tobytes(), len(lanes))
                if lane == len(prefixes):
                    prefixes.append(self._prefix(index, cut))
                pieces.append(self._piece(index, cut, lane))
            parent = self._add(_one_per_lane(prefixes), last_site=self._end(pieces), keeps_kv=True)
            self._add(_one_per_lane(pieces), kv_from=parent, keeps_kv=True)

    def plan_starts(self, pieces: Sequence[Piece]) -> None:
        """Whole unedited sequences, up to the last block that their pieces need something from."""
        layer, keeps_kv = pieces[0].first_layer, pieces[0].begin > 0
        last_site = Site("resid_post", (self.facts.n_layers if keeps_kv else layer) - 1)
        layers = (layer - 1,) if layer else ()
        bases = [replace(self._piece(piece.row, 0), role=Role.BASE) for piece in pieces]
        for batch in batches(bases, self._size_of_base, self.budget):
            lanes = _one_per_lane(batch)
            self._add(lanes, last_site=last_site, keeps_kv=keeps_kv, keeps_layers=layers)

    def _groups(self, rows: Sequence[Row]) -> list[Group]:
        """The prefixes to share, if that pays."""
        if Shortcut.PREFIX not in self.shortcuts or len(rows) < 2:
            return []
        weights = [self._depth(self._first_layer(row, 0)) for row in rows]
        groups = shared_prefixes(
            rows,
            weights,
            list(map(self.facts.first_split, rows)),
            self._one_prefix_per_prompt(rows),
        )
        return groups if self._pays(rows, groups) else []

    def _pays(self, rows: Sequence[Row], groups: Sequence[Group]) -> bool:
        """Whether some prefixes together save more than their pass costs."""
        saved = sum(
            cut * (sum(self._depth(self._first_layer(rows[i], 0)) for i in members) - 1)
            for cut, members in groups
        )
        return saved > self.budget.overhead

    def _one_prefix_per_prompt(self, rows: Sequence[Row]) -> Sequence[int]:
        """The rows that need no longer prefix than the others of their prompt have."""
        if self.facts.low_precision:
            return range(len(rows))
        if not self.packs or Shortcut.LAYERS not in self.shortcuts or rows[0].decoding:
            return []
        # A family's base gives a row its unedited tokens. Edited ones take a prefix to share.
        firsts = [min(row.edits, key=lambda e: e.positions[0], default=None) for row in rows]
        keys = [(edit.site, edit.op, edit.positions[0]) if edit else None for edit in firsts]
        counts = Counter(keys)
        return [
            index
            for index, key in enumerate(keys)
            if key is None or counts[key] == 1 or key[2] >= rows[index].first_needed
        ]

    def _plan_branches(self, pieces: list[Piece], kv_from: int | None) -> None:
        families = self._families(pieces)
        placed = {piece.row for family in families for piece in (family.base, *family.members)}
        self._plan_passes([piece for piece in pieces if piece.row not in placed], kv_from)
        # Every further pass of bases brings further passes of members with it.
        starts = {member.first_layer for family in families for member in family.members}
        budget = replace(self.budget, overhead=self.budget.overhead * (1 + len(starts)))
        for batch in batches(families, lambda family: self._size_of_base(family.base), budget):
            self._plan_families(batch, kv_from)

    def _plan_families(self, families: list[_Family], kv_from: int | None) -> None:
        bases = [family.base for family in families]
        members = [
            replace(member, stream_lane=lane)
            for lane, family in enumerate(families)
            for member in family.members
        ]
        layers = sorted({member.first_layer - 1 for member in members if member.first_layer})
        later = any(m.begin > family.base.begin for family in families for m in family.members)
        read_bases = [base for base in bases if base.role is Role.ROW]
        last = max(
            [*layers, self._end([*read_bases, *members]).layer] if later or read_bases else layers
        )
        reads = any(self.rows[base.row].reads for base in read_bases)
        last_site = None if reads else Site("resid_post", last)
        parent = self._add(
            _one_per_lane(bases),
            kv_from,
            last_site=last_site,
            keeps_kv=later,
            keeps_layers=tuple(layers),
        )
        if later:
            continuing = [replace(m, kv_lane=m.stream_lane) for m in members if m.begin]
            self._plan_passes(continuing, parent, parent)
            members = [member for member in members if not member.begin]
        self._plan_passes(members, kv_from, parent)

    def _families(self, pieces: list[Piece]) -> list[_Family]:
        """Unedited bases with the pieces that can start from them, if that saves work."""
        if Shortcut.LAYERS not in self.shortcuts:
            return []
        same_tokens: dict[object, list[Piece]] = {}
        for piece in pieces:
            row = self.rows[piece.row]
            same_tokens.setdefault((piece.kv_lane, row.ids, row.prompt.image_key), []).append(piece)
        families, saved = [], 0.0
        for siblings in same_tokens.values():
            edited = {piece: self._from_first_edit(piece) for piece in siblings}
            members = [later for later in edited.values() if later]
            base = next((piece for piece, later in edited.items() if later is None), None)
            whole = len(siblings[0])
            gain = sum(whole - len(m) * self._depth(m.first_layer) for m in members)
            gain -= 0 if base else whole
            if gain > 0:
                unedited = replace(siblings[0], row=members[0].row, role=Role.BASE)
                families.append(_Family(base or unedited, members))
                saved += gain
        return families if saved > self.budget.overhead else []

    def _from_first_edit(self, piece: Piece) -> Piece | None:
        """What is left of a piece that has a base, or None if it is unedited."""
        row = self.rows[piece.row]
        edits = [edit for edit in row.edits if edit.positions[-1] >= piece.begin]
        if not edits:
            return None
        begin = min(row.first_needed, *(edit.positions[0] for edit in edits))
        if not self.packs or begin < max(piece.begin, self.facts.first_split(row)):
            begin = piece.begin
        return replace(piece, begin=begin, first_layer=self._first_layer(row, piece.begin))

    def _first_layer(self, row: Row, cut: int) -> int:
        """The block at which a row's tokens from `cut` on can start, given their base."""
        edited = [edit.site for edit in row.edits if edit.positions[-1] >= cut]
        if not edited or Shortcut.LAYERS not in self.shortcuts or row.decoding:
            return 0
        return self.facts.start_for([*edited, *(tap.site for tap in row.taps)])

    def _plan_passes(
        self, pieces: list[Piece], kv_from: int | None, stream_from: int | None = None
    ) -> None:
        packs, width = self.packs and kv_from is not None, self.facts.lane_tokens
        before = 0 if kv_from is None else max(p.end for p in self.passes[kv_from].pieces)

        def size(lane: Lane) -> Size:
            tokens = sum(map(len, lane))
            # Each key has its place in the KV cache, and 4 bytes in each query's mask.
            n_bytes = (self.facts.kv_bytes + 4 * tokens) * (before + tokens) if before else 0
            return Size(tokens, self._depth(lane[0].first_layer), n_bytes, len(lane))

        lanes = bundles(pieces, width, self.budget.rows) if packs else _one_per_lane(pieces)
        for batch in batches(lanes, size, self.budget):
            batch_pieces = [piece for lane in batch for piece in lane]
            laid = fewer_lanes(batch, width) if packs else batch
            self._add(laid, kv_from, stream_from, self._last_read(batch_pieces))

    def _reply_batches(self) -> list[list[int]]:
        """Neighbouring rows with about as much left to read, as many as memory allows."""
        if self.budget.rows == 1:
            return [[index] for index in range(len(self.rows))]
        most_tokens = min(4 * self.budget.tokens, 2 * self.budget.bytes / self.facts.kv_bytes)
        shared = self._shared_lengths(self.rows)
        left = [2 ** (len(r.ids) - shared.get(i, 0)).bit_length() for i, r in enumerate(self.rows)]
        reply_batches: list[list[int]] = []
        width = 0
        for index in sorted(range(len(self.rows)), key=lambda i: (left[i], i)):
            row, batch = self.rows[index], reply_batches[-1] if reply_batches else []
            width = max(width, row.longest)
            full = len(batch) >= self.budget.rows or (len(batch) + 1) * width > most_tokens
            padding = len(batch) * (left[index] - left[batch[-1]]) if batch else 0
            steps = row.longest - len(row.ids) + 1
            # Prompts of unequal lengths need a dense mask too.
            full |= len(row.ids) - shared.get(index, 0) > _QUERIES_PER_D_MODEL * self.facts.d_model
            if not batch or full or padding > self.budget.overhead * steps:
                reply_batches.append([])
                width = row.longest
            reply_batches[-1].append(index)
        return reply_batches

    def _reply_cuts(self, rows: list[Row]) -> list[int] | None:
        """Where each prompt's shared part ends, or None if sharing saves nothing here."""
        shared = self._shared_lengths(rows)
        if not shared:
            return None
        rest = max(len(rows[index].ids) - cut for index, cut in shared.items())
        # Without gaps, every row must have equally many tokens left after its prefix.
        cuts = [len(row.ids) - rest for row in rows]
        if Shortcut.GAPS in self.shortcuts:
            cuts = [
                shared.get(i, max(cuts[i], row.prompt.first_split)) for i, row in enumerate(rows)
            ]
        pairs = list(zip(rows, cuts, strict=True))
        if not all(self.facts.first_split(row) <= cut < len(row.ids) for row, cut in pairs):
            return None
        prefixes = len({signature(row, cut).tobytes() for row, cut in pairs})
        cost = prefixes * max(cuts) + len(rows) * rest + self.budget.overhead
        return cuts if cost < len(rows) * max(len(row.ids) for row in rows) else None

    def _shared_lengths(self, rows: Sequence[Row]) -> dict[int, int]:
        return {index: cut for cut, members in self._groups(rows) for index in members}

    def _add(
        self,
        lanes: Sequence[Lane],
        kv_from: int | None = None,
        stream_from: int | None = None,
        last_site: Site | None = None,
        *,
        keeps_kv: bool = False,
        keeps_layers: tuple[int, ...] = (),
    ) -> int:
        """Append a pass, and give its number."""
        pass_ = Pass(tuple(lanes), kv_from, stream_from, last_site, keeps_kv, keeps_layers)
        reads_only, distinct = self._reads_only(pass_), self._distinct(pass_)
        self.passes.append(replace(pass_, reads_only=reads_only, distinct=distinct))
        return len(self.passes) - 1

    def _reads_only(self, pass_: Pass) -> bool:
        """Whether the last MLP matters only where logits are read, and leaving the rest pays."""
        last = self.facts.n_layers - 1
        if not self.packs or pass_.last_site or last in pass_.keeps_layers:
            return False
        rows, neurons = [self.rows[piece.row] for piece in pass_.pieces], Site("post", last)
        in_last = [edit for row in rows for edit in row.edits if edit.site.layer == last]
        needs_all = any(edit.site == neurons or edit.op.only_reads for edit in in_last)
        if needs_all or any(row.taps for row in rows):
            return False
        if pass_.kv_from is not None and pass_.stream_from is not None:
            return True
        unread = len(pass_.lanes) * pass_.width - sum(len(row.reads) for row in rows)
        return len(self.rows) > 1 and unread > self.least_saving

    def _distinct(self, pass_: Pass) -> Distinct | None:
        pieces, size, depth = pass_.pieces, len(pass_.lanes) * pass_.width, self.facts.n_layers
        if len(pieces) == 1 or size <= self.least_saving:
            return None
        rows = [self.rows[piece.row] for piece in pieces]
        # A base has its row's edits only in the KV cache that it goes on from.
        marks = [
            fingerprints(row, depth, p.begin, p.end, p.begin if p.role is Role.BASE else p.end)
            for row, p in zip(rows, pieces, strict=True)
        ]
        layers = range(pass_.first_layer, pass_.last_site.layer + 1 if pass_.last_site else depth)
        return find_distinct(
            np.hstack(marks), shareable_layers(rows, layers), size, self.least_saving
        )

    def _piece(self, index: int, begin: int, kv_lane: int | None = None) -> Piece:
        row = self.rows[index]
        return Piece(index, begin, len(row.ids), Role.ROW, row.prompt.shapes, kv_lane)

    def _prefix(self, index: int, cut: int) -> Piece:
        return replace(self._piece(index, 0), end=cut, role=Role.PREFIX)

    def _last_read(self, pieces: Sequence[Piece]) -> Site | None:
        """The last site that some pieces tap, or None if they need the whole pass."""
        rows = [self.rows[piece.row] for piece in pieces]
        if self.facts.never_stops_early or any(row.reads for row in rows):
            return None
        sites = {tap.site for row in rows for tap in row.taps}
        last = max(sites, key=lambda site: site.order, default=Site("embed", 0))
        if last.spec.role is TensorRole.EMBEDDING:
            return Site("resid_pre", 0)
        return Site("resid_post", last.layer) if last.spec.in_attention else last

    def _end(self, pieces: Sequence[Piece]) -> Site:
        """The end of the last block that some pieces run."""
        last = self._last_read(pieces)
        return Site("resid_post", last.layer if last else self.facts.n_layers - 1)

    def _depth(self, first_layer: int) -> float:
        """The share of a pass that lies from a layer on. The head counts as one more."""
        return 1 - first_layer / (self.facts.n_layers + 1)

    def _size_of_base(self, base: Piece) -> Size:
        return Size(len(base), bytes=self.facts.kv_bytes * base.end)


def _one_per_lane(pieces: Sequence[Piece]) -> list[Lane]:
    return [(piece,) for piece in pieces]
