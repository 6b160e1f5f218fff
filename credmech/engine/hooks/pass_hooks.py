"""Apply a batch's edits and taps at their sites during one pass."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from credmech.edits.ops import Op
from credmech.engine.hooks.computed_hooks import Computed, SegmentEdits
from credmech.engine.hooks.wiring import Wires, Wiring
from credmech.engine.layout import Layout
from credmech.engine.rows import Shape, Tap, require_shape
from credmech.errors import CredmechError
from credmech.model.hooks.computed import HeadRows, RowChunk, RowHook
from credmech.model.sites.anatomy import Anatomy
from credmech.sites import Site

ByTap = dict[tuple[int, int], Tensor]


@dataclass
class _AtSite:
    """`edits` are keyed by their order at the site, and `taps` by segment and slot."""

    edits: dict[tuple[int, Op, Shape], SegmentEdits] = field(default_factory=dict)
    taps: dict[tuple[int, int], Tap] = field(default_factory=dict)
    keep: bool = False
    calls: int = 0
    read: ByTap = field(default_factory=dict)
    grad_leaves: list[Tensor] = field(default_factory=list)
    computed: Computed | None = None

    @property
    def in_order(self) -> list[SegmentEdits]:
        return [self.edits[key] for key in sorted(self.edits, key=lambda key: key[0])]


class PassHooks:
    """One pass's hooks. Afterwards `taps()[segment]` and `kept[site]` hold what was read.

    `error` is what an edit raised, so that it is not taken for the model's fault.
    """

    def __init__(self, layout: Layout, keep: Sequence[Site], with_gradients: bool) -> None:
        self.layout = layout
        self.with_gradients = with_gradients
        self.kept: dict[Site, Tensor] = {}
        self.error: Exception | None = None
        self._sites: dict[Site, _AtSite] = {site: _AtSite(keep=True) for site in keep}
        wired: SegmentEdits = []
        for number, segment in enumerate(layout.segments):
            turns: dict[Site, int] = {}
            end = segment.begin + len(segment.ids)
            for edit in segment.edits:
                if not _overlaps(edit.positions, segment.begin, end):
                    continue
                if isinstance(edit.op, Wiring):
                    wired.append((number, edit))
                else:
                    turn = turns[edit.site] = turns.get(edit.site, -1) + 1
                    members = self._at(edit.site).edits.setdefault((turn, edit.op, edit.shape), [])
                    members.append((number, edit))
            for slot, tap in enumerate(segment.taps):
                self._at(tap.site).taps[number, slot] = tap
        self._wires = Wires(layout, wired)

    def attach(self, stack: ExitStack, anatomy: Anatomy) -> None:
        """Hook every site until `stack` closes."""
        batch = [len(self.layout.ids)]
        for site, at in self._sites.items():
            if site.spec.is_computed:
                at.computed = Computed(site, self.layout, at.in_order, at.taps, self.with_gradients)
                at.grad_leaves = at.computed.grad_leaves
                serve = partial(self._noting_errors, self._visit_computed, at)
                anatomy.hook_rows(
                    stack, site, RowHook(site.spec.name, at.computed.tokens, serve), batch
                )
            else:
                anatomy.on_tokens(stack, site, partial(self._visit, site), batch)
        self._wires.attach(stack, anatomy)

    def require_fired(self, last_site: Site | None) -> None:
        """Raise if the pass did not reach some site. Edits after `last_site` need not fire."""
        for site, at in self._sites.items():
            is_due = last_site is None or site.layer < last_site.layer or at.taps or at.keep
            if is_due and not at.calls:
                raise CredmechError(f"The hook at {site} never fired: the model does not run it.")

    def taps(self) -> list[list[Tensor]]:
        """What each segment's taps read."""
        tapped = [at for at in self._sites.values() if at.taps]
        return self._by_segment([at.computed.values() if at.computed else at.read for at in tapped])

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
                    else self._read(at, gradients[0])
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
            at.read = self._read(at, value)
            if self.with_gradients:
                at.grad_leaves.append(torch.zeros_like(value, requires_grad=True))
                value = value + at.grad_leaves[0]
        if at.keep:
            self.kept[site] = value.clone()
        return activation if value is first else value.reshape(activation.shape)

    def _edited(self, site: Site, at: _AtSite, value: Tensor) -> Tensor:
        is_copy = False
        for members in at.in_order:
            op = members[0][1].op
            require_shape(site, members[0][1].shape, tuple(value.shape[2:]))
            where = self.layout.select([(number, edit.positions) for number, edit in members])
            if len(where.ranks) == self.layout.ids.numel():
                changed = op(value.flatten(0, 1).float(), where.ranks)
                value = changed.to(value).reshape(value.shape)
            else:
                changed = op(where.of(value).float(), where.ranks).to(value)
                value = value if is_copy else value.clone()
                value[where.lanes.to(value.device), where.columns.to(value.device)] = changed
            is_copy = True
        return value

    def _read(self, at: _AtSite, value: Tensor) -> ByTap:
        where = self.layout.select([(n, tap.positions) for (n, _), tap in at.taps.items()])
        read = where.of(value).detach().to("cpu", torch.float32)
        return dict(zip(at.taps, read.split(where.counts), strict=True))


def _overlaps(positions: Sequence[int], begin: int, end: int) -> bool:
    first = bisect_left(positions, begin)
    return first < len(positions) and positions[first] < end
