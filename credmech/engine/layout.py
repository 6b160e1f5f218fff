"""Where each token of a pass lies in its batch, and what it may attend to."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from credmech.engine.rows import PlacedEdit, Tap
from credmech.errors import CredmechError
from credmech.model.inputs import batch
from credmech.model.text.encoded import Encoded

TokenGrid = Int[Tensor, "lane column"]


@dataclass(frozen=True)
class Segment:
    """The tokens of a sequence from position `begin` on, with what to do at them."""

    prompt: Encoded
    ids: Sequence[int]
    begin: int = 0
    edits: Sequence[PlacedEdit] = ()
    taps: Sequence[Tap] = ()
    reads: Sequence[int] = ()
    encoder_taps: Sequence[Tap] = ()


@dataclass(frozen=True)
class TokenSelection:
    """Tokens of a batch, each with its rank among the positions that were asked for.

    `counts` has the number of tokens of each segment. `flat` indexes the flattened batch.
    """

    lanes: Int[Tensor, " n"]
    columns: Int[Tensor, " n"]
    ranks: Int[Tensor, " n"]
    counts: list[int]
    flat: Int[Tensor, " n"]

    @cached_property
    def owners(self) -> Int[Tensor, " n"]:
        """For each token, which of the selected segments it belongs to."""
        return torch.repeat_interleave(torch.tensor(self.counts, dtype=torch.long))

    def of(self, value: Float[Tensor, "lane column *d"]) -> Float[Tensor, "n *d"]:
        """A copy of the selected tokens, which keeps nothing else alive."""
        return value[self.lanes.to(value.device), self.columns.to(value.device)]


SegmentPositions = Sequence[tuple[int, Sequence[int]]]
"""Segments by their number, each with positions of its sequence."""


class Layout:
    """Segments laid into lanes of one width. `places` has each one's lane and first column.

    `cached` is the mask of the KV cache that the lanes go on from, if any.
    """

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
        self.cached: TokenGrid | None = None
        self._selections: dict[object, TokenSelection] = {}
        self._marks: dict[object, Tensor] = {}

    def select(self, members: SegmentPositions) -> TokenSelection:
        """The lanes and columns of some segments' positions, without those in other passes."""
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
            index = torch.tensor([lanes, columns, ranks], dtype=torch.long)
            flat, (lane_at, column_at) = index[0] * self.width + index[1], index[:2].to(self.device)
            self._selections[key] = TokenSelection(lane_at, column_at, index[2], counts, flat)
        return self._selections[key]

    @property
    def width(self) -> int:
        return self.ids.shape[1]

    def arranged(self, value: Tensor) -> Float[Tensor, "lane column *d"]:
        """A site's tensor, reshaped to this layout's lanes."""
        return value

    def prompt_length(self, number: int) -> int:
        """How many tokens a segment's sequence has before any reply."""
        return len(self.segments[number].prompt.ids)

    def key_positions(
        self, starts: Int[Tensor, " n"], keys: int, device: torch.device
    ) -> Int[Tensor, "n key"]:
        """For the lanes that begin at `starts`, each key's index in its own sequence.

        A sliding window's cache holds only the last keys.
        """
        if keys > self._all_keys.shape[1]:
            raise CredmechError(
                "This model also attends to keys that are no tokens, such as compressed ones, so "
                "its attention cannot be read or edited by position."
            )
        return self._all_keys.to(device)[(starts // self.width).to(device), -keys:]

    def marks(self, positions: Sequence[Sequence[int]]) -> Bool[Tensor, "list position"]:
        """Each list of positions as a mask over the keys."""
        key = tuple(map(id, positions))
        if key not in self._marks:
            length = max(segment.begin + len(segment.ids) for segment in self.segments)
            length = max(length, 0 if self.cached is None else self.cached.shape[1])
            marked = torch.zeros(len(positions), length, dtype=torch.bool)
            for marks, listed in zip(marked, positions, strict=True):
                marks[list(listed[: bisect_left(listed, length)])] = True
            self._marks[key] = marked.to(self.device)
        return self._marks[key]

    def positions(self) -> TokenGrid:
        """Each token's index in its own sequence."""
        return self._grid([range(s.begin, s.begin + len(s.ids)) for s in self.segments])

    def packed_mask(
        self, cached: TokenGrid, dtype: torch.dtype
    ) -> Float[Tensor, "lane 1 query key"]:
        """An additive mask: a token sees the cache up to its segment's start, and that segment."""
        begins = self._grid([[s.begin] * len(s.ids) for s in self.segments])
        owners = self._grid([[n + 1] * len(s.ids) for n, s in enumerate(self.segments)])
        in_cache = cached.bool()[:, None] & (cached.cumsum(1)[:, None] <= begins[..., None])
        in_lane = (owners[..., None] == owners[:, None]).tril()
        sees = torch.cat([in_cache, in_lane], -1)[:, None]
        return torch.full(sees.shape, torch.finfo(dtype).min, dtype=dtype).masked_fill_(sees, 0)

    def fill(self, values: Sequence[Float[Tensor, "token d"]]) -> Float[Tensor, "lane column d"]:
        """Each segment's values in its place, and zeros on the padding."""
        filled = values[0].new_zeros(*self.ids.shape, *values[0].shape[1:])
        filled[self.mask.bool()] = torch.cat(list(values))
        return filled

    @cached_property
    def _all_keys(self) -> TokenGrid:
        cached = [] if self.cached is None else [(self.cached.cumsum(1) - 1).clamp(min=0)]
        return torch.cat([*cached, self.positions()], 1).to(self.device)

    def _grid(self, values: Sequence[Sequence[int]]) -> TokenGrid:
        grid = torch.zeros_like(self.ids)
        grid[self.mask.bool()] = torch.tensor(
            [value for of_segment in values for value in of_segment]
        )
        return grid


class PatchLayout(Layout):
    """The image encoder's rows for one prompt, as one lane, whatever tiles they come in."""

    def __init__(
        self,
        prompt: Encoded,
        edits: Sequence[PlacedEdit],
        taps: Sequence[Tap],
        device: torch.device,
    ) -> None:
        segment = Segment(prompt, [0] * prompt.n_encoder_rows, 0, edits, taps)
        super().__init__([[segment]], "right", 0, device)

    def arranged(self, value: Tensor) -> Float[Tensor, "lane column *d"]:
        return value.flatten(0, 1)[None]

    def prompt_length(self, number: int) -> int:
        return self.width

    def key_positions(
        self, starts: Int[Tensor, " n"], keys: int, device: torch.device
    ) -> Int[Tensor, "n key"]:
        """A tile or window attends within itself."""
        return starts.to(device)[:, None] + torch.arange(keys, device=device)
