"""Apply a batch's edits and taps at their sites during one pass."""

import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from credmech.edits.monitor import Watch
from credmech.engine.hooks.computed_hooks import Computed, SegmentEdits
from credmech.engine.hooks.hiding import Hide, Hiding
from credmech.engine.hooks.watches import LAST, Watches
from credmech.engine.hooks.wiring import Wires, Wiring
from credmech.engine.layout import Layout, TokenSelection
from credmech.engine.placing.gates import watches_of
from credmech.engine.rows import DeviceTap, PlacedEdit, Tap, require_shape
from credmech.errors import CredmechError
from credmech.model.hooks.computed import HeadRows, RowChunk, RowHook
from credmech.model.sites.anatomy import Anatomy
from credmech.sites import Site
from credmech.transfers import CPU, move_together

ByTap = dict[tuple[int, int], Tensor]


@dataclass
class _AtSite:
    """`edits` are keyed by their turn at the site, and `taps` by segment and slot.
    Edits of one turn share a key if they can run as one.
    """

    edits: dict[tuple[int, Hashable], SegmentEdits] = field(default_factory=dict)
    taps: dict[tuple[int, int], Tap] = field(default_factory=dict)
    keep: bool = False
    calls: int = 0
    read: Tensor | None = None
    grad_leaves: list[Tensor] = field(default_factory=list)
    computed: Computed | None = None

    @property
    def by_turn(self) -> dict[int, list[SegmentEdits]]:
        keys = groupby(sorted(self.edits, key=itemgetter(0)), itemgetter(0))
        return {turn: [self.edits[key] for key in of_turn] for turn, of_turn in keys}


class PassHooks:
    """One pass's hooks. Afterwards `taps()[segment]` and `kept[site]` hold what was read.

    `error` is what an edit raised, so that it is not taken for the model's fault.

    Args:
        room: How many bytes of taps may stay on the device, to be fetched together at the end.
        notes_idle: Whether to find the `idle_edits`.
    """

    def __init__(
        self,
        layout: Layout,
        keep: Sequence[Site],
        with_gradients: bool,
        room: int = 0,
        notes_idle: bool = False,
    ) -> None:
        self.layout = layout
        self.with_gradients = with_gradients
        self.kept: dict[Site, Tensor] = {}
        self.error: Exception | None = None
        self._room, self._notes_idle = room, notes_idle
        self._moved: list[tuple[SegmentEdits, list[int], Bool[Tensor, " n"]]] = []
        self._sites: dict[Site, _AtSite] = {site: _AtSite(keep=True) for site in keep}
        self.watches = Watches(layout)
        wired: SegmentEdits = []
        hidden: SegmentEdits = []
        for number, segment in enumerate(layout.segments):
            turns: dict[Site, int] = {}
            end = segment.begin + len(segment.ids)
            for edit in segment.edits:
                if not _overlaps(edit.positions, segment.begin, end):
                    continue
                if isinstance(edit.op, Wiring):
                    wired.append((number, edit))
                elif isinstance(edit.op, Hide):
                    hidden.append((number, edit))
                elif isinstance(edit.op, Watch):
                    self._at(edit.site)
                    self.watches.add(number, edit, edit.op, turns.get(edit.site, -1) + 1)
                else:
                    turn = turns[edit.site] = turns.get(edit.site, -1) + 1
                    key = turn, (edit.op.batch_key, edit.shape, watches_of(edit))
                    self._at(edit.site).edits.setdefault(key, []).append((number, edit))
            for slot, tap in enumerate(segment.taps):
                self._at(tap.site).taps[number, slot] = tap
        self._wires = Wires(layout, wired)
        self._hiding = Hiding(layout, hidden)

    def attach(self, stack: ExitStack, anatomy: Anatomy) -> None:
        """Hook every site until `stack` closes."""
        batch = [len(self.layout.ids)]
        for site, at in self._sites.items():
            if site.spec.is_computed:
                edits = [group for groups in at.by_turn.values() for group in groups]
                at.computed = Computed(
                    site, self.layout, edits, at.taps, self.watches, self.with_gradients
                )
                at.grad_leaves = at.computed.grad_leaves
                serve = partial(self._noting_errors, self._visit_computed, at)
                anatomy.hook_rows(
                    stack, site, RowHook(site.spec.name, at.computed.tokens, serve), batch
                )
            else:
                anatomy.on_tokens(stack, site, partial(self._visit, site), batch)
        self._wires.attach(stack, anatomy)
        self._hiding.attach(stack, anatomy)

    def require_fired(self, last_site: Site | None) -> None:
        """Raise if the pass did not reach some site. Edits after `last_site` need not fire."""
        for site, at in self._sites.items():
            is_due = last_site is None or site.layer < last_site.layer or at.taps or at.keep
            if is_due and not at.calls:
                raise CredmechError(f"The hook at {site} never fired: the model does not run it.")

    def taps(self) -> list[list[Tensor]]:
        """What each segment's taps read, in fp32. All but a `DeviceTap`'s lie on the CPU."""
        held = {site: at.read for site, at in self._sites.items() if at.read is not None}
        leaving = [s for s in held if not all(map(_stays, self._sites[s].taps.values()))]
        held |= zip(leaving, move_together([held[site] for site in leaving], CPU), strict=True)
        by_site = [self._by_tap(self._sites[site], rows.float()) for site, rows in held.items()]
        computed = [at.computed for at in self._sites.values() if at.computed and at.taps]
        return self._by_segment([*by_site, *(site.values() for site in computed)])

    @property
    def surely_finite(self) -> bool:
        """Whether one sum at each site shows all taps to be finite."""
        reads = [at.read for at in self._sites.values() if at.read is not None]
        computed = [at.computed for at in self._sites.values() if at.computed]
        reads += [rows for site in computed for _, rows in site.read]
        sums = [rows.sum(dtype=torch.float32) for rows in reads]
        return all(map(math.isfinite, move_together(sums, CPU)))

    def idle_edits(self) -> Iterator[tuple[int, PlacedEdit]]:
        """The segments' edits that lay wholly in this pass, and changed no bit."""
        all_moved = move_together([moved for _, _, moved in self._moved], CPU)
        for (members, counts, _), moved in zip(self._moved, all_moved, strict=True):
            by_member = np.logical_or.reduceat(moved.numpy(), np.cumsum([0, *counts[:-1]]))
            for member, count, has_moved in zip(members, counts, by_member, strict=True):
                if not has_moved and count == len(member[1].positions):
                    yield member

    @property
    def grad_leaves(self) -> list[Tensor]:
        """What to take gradients for: zeros that were added at the taps, and edges' weights."""
        grad_leaves = [leaf for at in self._sites.values() for leaf in at.grad_leaves]
        return grad_leaves if self._wires.weights is None else [*grad_leaves, self._wires.weights]

    def gradients(self, leaf_gradients: Sequence[Tensor]) -> list[list[Tensor]]:
        """The gradient for each segment's taps and then its edges, from those of `grad_leaves`."""
        by_site, remaining = [], iter(leaf_gradients)
        for site, at in self._sites.items():
            if gradients := list(islice(remaining, len(at.grad_leaves))):
                by_site.append(
                    at.computed.gradients(gradients)
                    if at.computed
                    else self._by_tap(at, self._tapped(at).of(gradients[0]).cpu().float())
                )
                if not all(rows.isfinite().all() for rows in by_site[-1].values()):
                    raise CredmechError(f"The gradient at {site} is NaN or infinite.")
        by_segment = self._by_segment(by_site)
        for of_edges in remaining:
            if not of_edges.isfinite().all():
                raise CredmechError("The gradient at an edge is NaN or infinite.")
            for number, gradients in zip(self._wires.with_edges, of_edges.cpu(), strict=True):
                by_segment[number].append(gradients)
        return by_segment

    def _by_segment(self, by_site: list[ByTap]) -> list[list[Tensor]]:
        by_tap = {key: rows for site_taps in by_site for key, rows in site_taps.items()}
        segments = enumerate(self.layout.segments)
        return [[by_tap[n, slot] for slot in range(len(segment.taps))] for n, segment in segments]

    def _at(self, site: Site) -> _AtSite:
        if site not in self._sites:
            self._sites[site] = _AtSite()
        return self._sites[site]

    def _noting_errors(self, work: Callable[..., Tensor], *args: Any) -> Tensor:
        try:
            return work(*args)
        except Exception as error:
            self.error = error
            raise

    def _visit_computed(self, at: _AtSite, rows: HeadRows, chunk: RowChunk) -> HeadRows:
        assert at.computed is not None
        at.calls += 1
        return at.computed.visit(rows, chunk)

    def _visit(self, site: Site, activation: Tensor) -> Tensor:
        at = self._sites[site]
        at.calls += 1
        value = first = self.layout.arranged(activation)
        if at.calls > 1 or value.shape[:2] != self.layout.ids.shape:
            raise CredmechError(
                f"{site} does not hold one value for each token: it ran {at.calls} times, with "
                f"shape {list(activation.shape)} for tokens {list(self.layout.ids.shape)}. "
                "Looped blocks, parallel streams and virtual tokens are not supported."
            )
        value = self._noting_errors(self._edited, site, at, value)
        if at.taps:
            at.read = self._tapped(at).of(value.detach())
            self._room -= 4 * at.read.numel()
            at.read = at.read if self._room >= 0 else at.read.cpu()
            if self.with_gradients:
                at.grad_leaves.append(torch.zeros_like(value, requires_grad=True))
                value = value + at.grad_leaves[0]
        if at.keep:
            self.kept[site] = value.clone()
        return activation if value is first else value.reshape(activation.shape)

    def _edited(self, site: Site, at: _AtSite, value: Tensor) -> Tensor:
        """In each turn, all segments' tokens are gathered at once, and written back at once."""
        for turn, groups in at.by_turn.items():
            self.watches.read(site, turn, value)
            members = [member for group in groups for member in group]
            where = self.layout.select([(number, edit.positions) for number, edit in members])
            old = value.flatten(0, 1) if where.is_all else where.of(value)
            new = self._applied(site, groups, where, old.float()).to(value)
            if self._notes_idle:
                self._moved.append((members, where.counts, (new != old).flatten(1).any(1)))
            if where.is_all:
                value = new.reshape(value.shape)
            else:
                value = value.index_put(where.places(value.device), new)
        self.watches.read(site, LAST, value)
        return value

    def _applied(
        self, site: Site, groups: list[SegmentEdits], where: TokenSelection, rows: Tensor
    ) -> Tensor:
        """The new rows, from one call for each group of edits."""
        changed, rank_runs, start = [], iter(where.runs), 0
        for group in groups:
            first = group[0][1]
            require_shape(site, first.shape, tuple(rows.shape[1:]))
            runs = [(edit.op, next(rank_runs)) for _, edit in group]
            part = slice(start, start + sum(len(run) for _, run in runs))
            op, ranks = first.op.joined(runs, where.ranks[part], rows.device)
            new = op(rows[part], ranks)
            if watches := watches_of(first):
                new = self.watches.where_open(
                    watches, where.segments[part], where.flat[part], new, rows[part]
                )
            changed.append(new)
            start = part.stop
        return changed[0] if len(changed) == 1 else torch.cat(changed)

    def _tapped(self, at: _AtSite) -> TokenSelection:
        return self.layout.select([(n, tap.positions) for (n, _), tap in at.taps.items()])

    def _by_tap(self, at: _AtSite, rows: Tensor) -> ByTap:
        return dict(zip(at.taps, rows.split(self._tapped(at).counts), strict=True))


def _stays(tap: Tap) -> bool:
    return isinstance(tap, DeviceTap)


def _overlaps(positions: Sequence[int], begin: int, end: int) -> bool:
    first = bisect_left(positions, begin)
    return first < len(positions) and positions[first] < end
