"""Apply a batch's edits and taps at their sites during one pass."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from credmech.edits.ops import Op
from credmech.engine.layout import Layout
from credmech.errors import CredmechError
from credmech.model.anatomy import Anatomy
from credmech.sites import Site

Shape = tuple[int, ...] | None


@dataclass
class _AtSite:
    """`edits` are keyed by their turn at the site, and `taps` by segment and slot."""

    edits: dict[tuple[int, Op, Shape], list[tuple[int, Sequence[int]]]] = field(
        default_factory=dict
    )
    taps: dict[tuple[int, int], Sequence[int]] = field(default_factory=dict)
    keep: bool = False
    calls: int = 0
    nudge: Tensor | None = None


class PassHooks:
    """One pass's hooks. Afterwards `taps[segment]` and `kept[site]` hold what was read.

    `error` is what an edit raised, so that it is not taken for the model's fault.
    """

    def __init__(self, layout: Layout, keep: Sequence[Site], with_gradients: bool) -> None:
        self.layout = layout
        self.with_gradients = with_gradients
        self.taps = self._slots()
        self.kept: dict[Site, Tensor] = {}
        self.error: Exception | None = None
        self._sites: dict[Site, _AtSite] = {site: _AtSite(keep=True) for site in keep}
        for number, segment in enumerate(layout.segments):
            turns: dict[Site, int] = {}
            end = segment.begin + len(segment.ids)
            for edit in segment.edits:
                if _meets(edit.positions, segment.begin, end):
                    turn = turns[edit.site] = turns.get(edit.site, -1) + 1
                    members = self._at(edit.site).edits.setdefault((turn, edit.op, edit.shape), [])
                    members.append((number, edit.positions))
            for slot, tap in enumerate(segment.taps):
                self._at(tap.site).taps[number, slot] = tap.positions

    def attach(self, stack: ExitStack, anatomy: Anatomy) -> None:
        """Hook every site until `stack` closes."""
        for site in self._sites:
            anatomy.attach(stack, site.name, partial(self._visit, site), [len(self.layout.ids)])

    def require_fired(self, last_site: Site | None) -> None:
        """Raise if the pass did not reach some site. If it stopped early, later edits are idle."""
        for site, at in self._sites.items():
            is_due = last_site is None or site.layer < last_site.layer or at.taps or at.keep
            if is_due and not at.calls:
                raise CredmechError(f"The hook at {site} never fired: the model does not run it.")

    def gradients(self, objective: Tensor) -> list[list[Tensor]]:
        """The gradient of `objective` for each segment's taps."""
        nudges = {site: at.nudge for site, at in self._sites.items() if at.nudge is not None}
        gradients = torch.autograd.grad(objective, list(nudges.values()), materialize_grads=True)
        found = self._slots()
        for site, gradient in zip(nudges, gradients, strict=True):
            if not self._read(self._sites[site], gradient, found).isfinite().all():
                raise CredmechError(f"The gradient at {site} is NaN or infinite.")
        return found

    def _slots(self) -> list[list[Tensor]]:
        return [[torch.empty(0)] * len(segment.taps) for segment in self.layout.segments]

    def _at(self, site: Site) -> _AtSite:
        if site not in self._sites:
            self._sites[site] = _AtSite()
        return self._sites[site]

    def _visit(self, site: Site, given: Tensor) -> Tensor:
        at, axis = self._sites[site], site.spec.position_axis
        at.calls += 1
        value = first = given if axis == 1 else given.movedim(axis, 1)
        if at.calls > 1 or value.shape[:2] != self.layout.ids.shape:
            raise CredmechError(
                f"{site} does not hold one value for each token: it ran {at.calls} times, with "
                f"shape {list(given.shape)} for tokens of shape {list(self.layout.ids.shape)}."
            )
        try:
            value = self._edited(site, at, value)
        except Exception as error:
            self.error = error
            raise
        if at.taps:
            self._read(at, value, self.taps)
            if self.with_gradients:
                at.nudge = torch.zeros_like(value, requires_grad=True)
                value = value + at.nudge
        if at.keep:
            self.kept[site] = value.clone()
        return given if value is first else value.movedim(1, axis)

    def _edited(self, site: Site, at: _AtSite, value: Tensor) -> Tensor:
        owned = False
        for (_, op, shape), members in sorted(at.edits.items(), key=lambda item: item[0][0]):
            _require_shape(site, shape, tuple(value.shape[2:]))
            where = self.layout.select(members)
            if len(where.ranks) == self.layout.ids.numel():
                changed = op(value.flatten(0, 1).float(), where.ranks)
                value = changed.to(value).reshape(value.shape)
            else:
                changed = op(where.of(value).float(), where.ranks).to(value)
                value = value if owned else value.clone()
                value[where.lanes.to(value.device), where.columns.to(value.device)] = changed
            owned = True
        return value

    def _read(self, at: _AtSite, value: Tensor, into: list[list[Tensor]]) -> Tensor:
        where = self.layout.select([(number, at) for (number, _), at in at.taps.items()])
        read = where.of(value).detach().to("cpu", torch.float32)
        for (number, slot), rows in zip(at.taps, read.split(where.counts), strict=True):
            into[number][slot] = rows
        return read


def _meets(positions: Sequence[int], begin: int, end: int) -> bool:
    first = bisect_left(positions, begin)
    return first < len(positions) and positions[first] < end


def _require_shape(site: Site, needed: Shape, shape: tuple[int, ...]) -> None:
    width = math.prod(shape)
    if needed is not None and math.prod(needed) != width:
        raise CredmechError(f"An edit has width {math.prod(needed)}, and {site} has {width}.")
    if needed not in (None, (width,), shape):
        raise CredmechError(
            f"An edit has the shape {list(needed or ())}, and {site} {list(shape)}."
        )
