"""Read monitors during one pass, and tell edits at which tokens their gates are open.

All of it stays on the device, and the values are fetched together when the pass is over.
"""

import math
from collections.abc import Sequence
from itertools import islice

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from credmech.edits.monitor import Watch
from credmech.engine.layout import Layout, TokenSelection
from credmech.engine.rows import PlacedEdit, require_shape
from credmech.errors import CredmechError
from credmech.sites import Site
from credmech.transfers import CPU, move_together, upload

LAST = math.inf
"""A place in the order of a site's edits that follows them all."""

_Members = list[tuple[int, PlacedEdit]]


class Watches:
    """The watches of a pass's segments."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._waiting: dict[tuple[Site, float], dict[Watch, _Members]] = {}
        self._unread: set[Watch] = set()
        self._read: list[tuple[Watch, _Members, TokenSelection, Float[Tensor, " n"]]] = []
        self._fired: dict[Watch, Float[Tensor, " token"]] = {}

    def add(self, number: int, edit: PlacedEdit, watch: Watch, order: int) -> None:
        """Have a segment's watch read before that place among its site's edits, or after all."""
        waiting = self._waiting.setdefault((edit.site, LAST if watch.after_edits else order), {})
        waiting.setdefault(watch, []).append((number, edit))
        self._unread.add(watch)

    def read(self, site: Site, order: float, value: Float[Tensor, "lane column *d"]) -> None:
        """Read the monitors that are due at a site before this place among its edits."""
        for key in [key for key in self._waiting if key[0] == site and key[1] <= order]:
            for watch, members in self._waiting.pop(key).items():
                require_shape(site, members[0][1].shape, tuple(value.shape[2:]))
                where = self.layout.select([(number, edit.positions) for number, edit in members])
                values = watch.read(where.of(value.detach()).float())
                self._read.append((watch, members, where, values))
                self._unread.discard(watch)
                if watch.gate:
                    fired = self._where_fired(watch, value.device)
                    fired.view(self.layout.ids.shape)[where.places(value.device)] = values

    def where_open(
        self,
        watches: Sequence[Watch],
        numbers: Int[Tensor, " n"],
        tokens: Int[Tensor, " n"],
        new: Float[Tensor, "n *d"],
        old: Float[Tensor, "n *d"],
    ) -> Float[Tensor, "n *d"]:
        """The `new` rows where all gates are open, and elsewhere the `old` ones.

        `tokens` are indices into the flattened batch, and `numbers` those of their segments.
        """
        for watch in watches:
            is_open = self._is_open(watch, numbers, tokens, old.device)
            new = torch.where(is_open.view(-1, *[1] * (old.ndim - 1)), new, old)
        return new

    def store(self) -> None:
        """Add what was read to each segment's `watched`."""
        if not self._read:
            return
        fetched = move_together([values for *_, values in self._read], CPU)
        for (watch, members, where, _), values in zip(self._read, fetched, strict=True):
            remaining = iter(values.tolist())
            for (number, edit), run in zip(members, where.runs, strict=True):
                positions = edit.positions[run.start : run.stop]
                pairs = zip(positions, islice(remaining, len(run)), strict=True)
                kept = {position: value for position, value in pairs if value or not watch.gate}
                self.layout.segments[number].watched.setdefault(watch, {}).update(kept)

    def _is_open(
        self,
        watch: Watch,
        numbers: Int[Tensor, " n"],
        tokens: Int[Tensor, " n"],
        device: torch.device,
    ) -> Bool[Tensor, " n"]:
        assert watch.gate is not None
        if watch in self._unread:
            raise CredmechError(
                f"This model computes {watch.gate.site} only after the edit that its gate governs. "
                "Fit the probe at an earlier site."
            )
        fired = self._where_fired(watch, device)
        if not watch.gate.latch:
            return fired[upload(tokens, device)] > 0
        # A lane may hold several segments, so firings are counted from each one's start.
        segments = self.layout.segments
        starts = torch.tensor([self.layout.start_of(number) for number in range(len(segments))])
        has_fired = torch.tensor([bool(segment.watched.get(watch)) for segment in segments])
        index = torch.stack([tokens, starts[numbers], has_fired[numbers]])
        ends, begins, fired_earlier = upload(index, device)
        totals = fired.cumsum(0)
        fired_since_start = totals[ends] - totals[begins] + fired[begins]
        return fired_since_start + fired_earlier > 0

    def _where_fired(self, watch: Watch, device: torch.device) -> Float[Tensor, " token"]:
        if watch not in self._fired:
            size = self.layout.ids.numel()
            self._fired[watch] = torch.zeros(size, dtype=torch.float32, device=device)
        return self._fired[watch].to(device)
