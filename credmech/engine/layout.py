"""Where each token of a pass lies in its batch, and what it may attend to."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from credmech.engine.rows import Placed, Tap
from credmech.model import batch
from credmech.model.encoding import Encoded

Grid = Int[Tensor, "lane column"]


@dataclass(frozen=True)
class Segment:
    """The tokens of a sequence from position `begin` on, with what to do at them."""

    prompt: Encoded
    ids: Sequence[int]
    begin: int = 0
    edits: Sequence[Placed] = ()
    taps: Sequence[Tap] = ()
    reads: Sequence[int] = ()


@dataclass(frozen=True)
class Selection:
    """Tokens of a batch, each with its rank among the positions that were asked for."""

    lanes: Int[Tensor, " n"]
    columns: Int[Tensor, " n"]
    ranks: Int[Tensor, " n"]
    counts: list[int]

    def of(self, value: Float[Tensor, "lane column *d"]) -> Float[Tensor, "n *d"]:
        """A copy of the selected tokens, which keeps nothing else alive."""
        return value[self.lanes.to(value.device), self.columns.to(value.device)]


Members = Sequence[tuple[int, Sequence[int]]]
"""Segments by their number, each with positions of its sequence."""


class Layout:
    """Segments laid into lanes of one width. `places` has each one's lane and first column."""

    def __init__(
        self,
        lanes: Sequence[Sequence[Segment]],
        side: batch.Side,
        filler: int,
        device: torch.device,
    ) -> None:
        self.segments = [segment for lane in lanes for segment in lane]
        self.side = side
        self.device = device
        joined = [[token for segment in lane for token in segment.ids] for lane in lanes]
        padded = batch.pad(joined, side, filler)
        self.ids, self.mask = padded["input_ids"], padded["attention_mask"]
        self.places: list[tuple[int, int]] = []
        for number, lane in enumerate(lanes):
            column = self.ids.shape[1] - len(joined[number]) if side == "left" else 0
            for segment in lane:
                self.places.append((number, column))
                column += len(segment.ids)
        self._selections: dict[object, Selection] = {}

    def select(self, members: Members) -> Selection:
        """Where some positions of some segments lie, leaving out those in other passes."""
        key = tuple((number, id(positions)) for number, positions in members)
        if key not in self._selections:
            ranks: list[int] = []
            lanes, columns, counts = [], [], []
            for number, positions in members:
                segment, (lane, first) = self.segments[number], self.places[number]
                low = bisect_left(positions, segment.begin)
                high = bisect_left(positions, segment.begin + len(segment.ids))
                lanes += [lane] * (high - low)
                columns += [first + position - segment.begin for position in positions[low:high]]
                ranks += range(low, high)
                counts.append(high - low)
            index = torch.tensor([lanes, columns], dtype=torch.long, device=self.device)
            ranked = torch.tensor(ranks, dtype=torch.long)
            self._selections[key] = Selection(index[0], index[1], ranked, counts)
        return self._selections[key]

    def positions(self) -> Grid:
        """Each token's index in its own sequence."""
        return self._grid([range(s.begin, s.begin + len(s.ids)) for s in self.segments])

    def packed_mask(self, cached: Grid, dtype: torch.dtype) -> Float[Tensor, "lane 1 query key"]:
        """An additive mask: a token sees the cache up to its segment's start, and that segment."""
        begins = self._grid([[s.begin] * len(s.ids) for s in self.segments])
        owners = self._grid([[n + 1] * len(s.ids) for n, s in enumerate(self.segments)])
        in_cache = cached.bool()[:, None] & (cached.cumsum(1)[:, None] <= begins[..., None])
        in_lane = (owners[..., None] == owners[:, None]).tril()
        sees = torch.cat([in_cache, in_lane], -1)[:, None]
        return torch.zeros(sees.shape, dtype=dtype).masked_fill(~sees, torch.finfo(dtype).min)

    def fill(self, values: Sequence[Float[Tensor, "token d"]]) -> Float[Tensor, "lane column d"]:
        """Each segment's values in its place, and zeros on the padding."""
        found = values[0].new_zeros(*self.ids.shape, *values[0].shape[1:])
        found[self.mask.bool()] = torch.cat(list(values))
        return found

    def _grid(self, values: Sequence[Sequence[int]]) -> Grid:
        found = torch.zeros_like(self.ids)
        found[self.mask.bool()] = torch.tensor([value for own in values for value in own])
        return found
