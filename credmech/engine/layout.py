"""Where each token of a pass lies in its batch, and what it may attend to."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from credmech.engine.rows import PlacedEdit, Tap, Watched
from credmech.errors import CredmechError
from credmech.model.inputs import batch
from credmech.model.text.encoded import Encoded
from credmech.transfers import move_together, upload

TokenGrid = Int[Tensor, "lane column"]
AdditiveMask = Float[Tensor, "lane 1 query key"]


@dataclass(frozen=True)
class Segment:
    """The tokens of a sequence from position `begin` on, with what to do at them.

    `watched` has what monitors read at earlier tokens, and a pass adds what they read at these.
    """

    prompt: Encoded
    ids: Sequence[int]
    begin: int = 0
    edits: Sequence[PlacedEdit] = ()
    taps: Sequence[Tap] = ()
    reads: Sequence[int] = ()
    encoder_taps: Sequence[Tap] = ()
    watched: Watched = field(default_factory=dict)


@dataclass(frozen=True)
class TokenSelection:
    """Tokens of a batch `width` wide, by their indices into it when flattened, on the CPU.

    `runs` has, for each of the segments `numbers`, its tokens' ranks among the positions that were
    asked for.
    """

    flat: Int[Tensor, " n"]
    numbers: list[int]
    runs: list[range]
    width: int
    is_all: bool
    _uploaded: dict[torch.device, tuple[Tensor, ...]] = field(default_factory=dict)

    @cached_property
    def counts(self) -> list[int]:
        """How many tokens each segment has."""
        return list(map(len, self.runs))

    @cached_property
    def ranks(self) -> Int[Tensor, " n"]:
        return _int_tensor(self.runs)

    @cached_property
    def owners(self) -> Int[Tensor, " n"]:
        """For each token, which of the selected segments it belongs to."""
        return torch.repeat_interleave(torch.tensor(self.counts, dtype=torch.long))

    @cached_property
    def segments(self) -> Int[Tensor, " n"]:
        """For each token, the number of its segment in the layout."""
        return torch.tensor(self.numbers)[self.owners]

    def places(self, device: torch.device) -> tuple[Tensor, ...]:
        """The tokens' lanes and columns, as an index on a device."""
        if device not in self._uploaded:
            index = torch.stack([self.flat // self.width, self.flat % self.width])
            self._uploaded[device] = upload(index, device).unbind()
        return self._uploaded[device]

    def of(self, value: Float[Tensor, "lane column *d"]) -> Float[Tensor, "n *d"]:
        """A copy of the selected tokens, which keeps nothing else alive."""
        return value.flatten(0, 1).clone() if self.is_all else value[self.places(value.device)]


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
        self.width = self.ids.shape[1]
        self.places: list[tuple[int, int]] = []
        for number, lane in enumerate(lanes):
            column = self.width - len(joined[number]) if side == "left" else 0
            for segment in lane:
                self.places.append((number, column))
                column += len(segment.ids)
        self.cached: TokenGrid | None = None
        self._selections: dict[object, TokenSelection] = {}
        self._marks: dict[object, Tensor] = {}

    def select(self, members: SegmentPositions) -> TokenSelection:
        """The lanes and columns of some segments' positions, without those in other passes."""
        runs = [self._in_segment(number, positions) for number, positions in members]
        key = tuple(
            (number, run.start, _hashable(positions[run.start : run.stop]))
            for (number, positions), run in zip(members, runs, strict=True)
        )
        if key not in self._selections:
            flat: list[int] = []
            for number, _, positions in key:
                shift = self.start_of(number) - self.segments[number].begin
                flat += [shift + position for position in positions]
            is_all = len(flat) == self.ids.numel() and flat == list(range(len(flat)))
            numbers = [number for number, _ in members]
            self._selections[key] = TokenSelection(
                _int_tensor([flat]), numbers, runs, self.width, is_all
            )
        return self._selections[key]

    def start_of(self, number: int) -> int:
        """The index of a segment's first token in the flattened batch."""
        lane, column = self.places[number]
        return lane * self.width + column

    def _in_segment(self, number: int, positions: Sequence[int]) -> range:
        """Which of some positions lie in a segment."""
        segment = self.segments[number]
        end = segment.begin + len(segment.ids)
        return range(bisect_left(positions, segment.begin), bisect_left(positions, end))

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
        return self._all_keys.to(device)[upload(starts // self.width, device), -keys:]

    def marks(self, positions: Sequence[Sequence[int]]) -> Bool[Tensor, "list position"]:
        """Each list of positions as a mask over the keys."""
        key = tuple(map(id, positions))
        if key not in self._marks:
            length = max(segment.begin + len(segment.ids) for segment in self.segments)
            length = max(length, 0 if self.cached is None else self.cached.shape[1])
            marked = torch.zeros(len(positions), length, dtype=torch.bool)
            for marks, listed in zip(marked, positions, strict=True):
                marks[list(listed[: bisect_left(listed, length)])] = True
            self._marks[key] = upload(marked, self.device)
        return self._marks[key]

    def positions(self) -> TokenGrid:
        """Each token's index in its own sequence."""
        return self._grid([range(s.begin, s.begin + len(s.ids)) for s in self.segments])

    def packed_mask(self, cached: TokenGrid, dtype: torch.dtype) -> AdditiveMask:
        """A token sees the cache up to its segment's start, and that segment."""
        begins = self._grid([[s.begin] * len(s.ids) for s in self.segments])
        owners = self._grid([[n + 1] * len(s.ids) for n, s in enumerate(self.segments)])
        # How many tokens a segment must follow to see each column. None sees padding.
        needed = cached.cumsum(1).masked_fill(cached == 0, cached.shape[1] + 1)
        begins, owners, needed = move_together([begins, owners, needed], self.device)
        in_cache = needed[:, None] <= begins[..., None]
        in_lane = (owners[..., None] == owners[:, None]).tril()
        sees = torch.cat([in_cache, in_lane], -1)[:, None]
        hidden = torch.full_like(sees, torch.finfo(dtype).min, dtype=dtype)
        return hidden.masked_fill_(sees, 0)

    def within_window(self, mask: AdditiveMask, window: int, n_cached: int) -> AdditiveMask:
        """A mask for sliding layers, whose cache holds only its last `n_cached` columns."""
        keys = self._all_keys[:, -(n_cached + self.width) :]
        is_too_old = keys[:, None] <= keys[:, -self.width :, None] - window
        kept = mask[..., -keys.shape[1] :]
        return kept.masked_fill(is_too_old[:, None], torch.finfo(mask.dtype).min)

    def spread(self, values: Float[Tensor, "token *d"]) -> Float[Tensor, "lane column *d"]:
        """The segments' tokens in their places, and zeros on the padding."""
        if len(values) == self.ids.numel():
            return values.unflatten(0, self.ids.shape)
        places = upload(self.mask.flatten().nonzero()[:, 0], values.device)
        filled = values.new_zeros(self.ids.numel(), *values.shape[1:])
        return filled.index_copy_(0, places, values).unflatten(0, self.ids.shape)

    @cached_property
    def _all_keys(self) -> TokenGrid:
        cached = [] if self.cached is None else [(self.cached.cumsum(1) - 1).clamp(min=0)]
        return upload(torch.cat([*cached, self.positions()], 1), self.device)

    def _grid(self, values: Sequence[Sequence[int]]) -> TokenGrid:
        return self.spread(_int_tensor(values))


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
        return upload(starts, device)[:, None] + torch.arange(keys, device=device)


def _hashable(positions: Sequence[int]) -> Sequence[int]:
    return positions if isinstance(positions, range) else tuple(positions)


def _int_tensor(lists: Sequence[Sequence[int]]) -> Int[Tensor, " n"]:
    """The lists end to end. Several times faster than `torch.tensor`."""
    return torch.from_numpy(np.fromiter(chain.from_iterable(lists), np.int64))
