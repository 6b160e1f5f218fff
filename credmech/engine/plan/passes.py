"""A plan: the passes that give some rows their outcomes. It is a value, and prints as a table."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum

from credmech.engine.plan.distinct import Distinct
from credmech.engine.shortcuts import LAST_MLP, Shortcut, Use
from credmech.model.text.encoded import Shapes
from credmech.sites import Site

_SHOWN = 3


class Role(Enum):
    """Why a piece is run."""

    ROW = "row"
    """For its row's outcome."""
    PREFIX = "prefix of row"
    """For its KV cache, from which rows go on."""
    BASE = "unedited row"
    """Without its row's edits, for the work that they do not touch."""


@dataclass(frozen=True)
class Piece:
    """The tokens from `begin` to `end` of one row.

    Args:
        inputs: The shapes of its prompt's inputs beside the ids. Text alone has none.
        kv_lane: The lane of the pass `kv_from` that holds the tokens before `begin`.
        stream_lane: The lane of the pass `stream_from` that holds these tokens, unedited.
        first_layer: The lowest block that it needs.
    """

    row: int
    begin: int
    end: int
    role: Role = Role.ROW
    inputs: Shapes | None = None
    kv_lane: int | None = None
    stream_lane: int | None = None
    first_layer: int = 0

    def __len__(self) -> int:
        return self.end - self.begin

    def __str__(self) -> str:
        return f"{self.role.value} {self.row}[{self.begin}:{self.end}]"


Lane = tuple[Piece, ...]
"""One sequence of a pass's batch. Several pieces in one are packed, and do not see each other."""


@dataclass(frozen=True)
class Pass:
    """One call of the model.

    Args:
        kv_from: The earlier pass whose KV cache this one goes on from.
        stream_from: The earlier pass that ran the blocks which this one skips.
        last_site: Where it stops, if it needs no logits.
        keeps_kv: Whether its KV cache is needed later. It is then padded on the left.
        keeps_layers: The blocks whose outputs are needed later.
        reads_only: Whether the last block's MLP runs only on the tokens whose logits are read.
        distinct: The tokens that linear layers run, if not all.
    """

    lanes: tuple[Lane, ...]
    kv_from: int | None = None
    stream_from: int | None = None
    last_site: Site | None = None
    keeps_kv: bool = False
    keeps_layers: tuple[int, ...] = ()
    reads_only: bool = False
    distinct: Distinct | None = field(default=None, compare=False)

    @property
    def pieces(self) -> list[Piece]:
        return [piece for lane in self.lanes for piece in lane]

    @property
    def first_layer(self) -> int:
        return min(piece.first_layer for piece in self.pieces)

    @property
    def width(self) -> int:
        return max(sum(map(len, lane)) for lane in self.lanes)

    def __str__(self) -> str:
        pieces = self.pieces
        more = f" and {len(pieces) - _SHOWN} more" if len(pieces) > _SHOWN else ""
        parts = [f"{len(self.lanes)}×{self.width} tokens"]
        if self.distinct:
            parts.append(str(self.distinct))
        if self.kv_from is not None:
            parts.append(f"after the KV cache of {self.kv_from}")
        if self.first_layer:
            parts.append(f"from layer {self.first_layer} of {self.stream_from}")
        if self.last_site:
            parts.append(f"up to {self.last_site}")
        return f"{', '.join(parts)}: {', '.join(map(str, pieces[:_SHOWN]))}{more}"


@dataclass(frozen=True)
class Plan:
    """Passes in the order in which they run. Each row is the `Role.ROW` piece of exactly one.

    A step of a reply runs only its distinct tokens if that spares a block over `least_saving`.
    """

    passes: tuple[Pass, ...]
    reuses_images: bool = False
    least_saving: float = math.inf

    def __str__(self) -> str:
        return "\n".join(f"{number}. {pass_}" for number, pass_ in enumerate(self.passes))

    def is_packed(self, pass_: Pass) -> bool:
        """Whether a pass needs a mask of its own: a lane is shared, or sees part of its cache."""
        if pass_.kv_from is None:
            return False
        parents = self.passes[pass_.kv_from].lanes
        return len(pass_.pieces) > len(pass_.lanes) or any(
            piece.begin < parents[piece.kv_lane or 0][0].end for piece in pass_.pieces
        )

    def uses(self) -> list[list[set[Use]]]:
        """For each pass, the shortcuts behind each of its pieces, earlier passes' included."""
        by_pass: list[list[set[Use]]] = []
        for pass_ in self.passes:
            width, packed = pass_.width, self.is_packed(pass_)
            is_mixed = len({piece.inputs for piece in pass_.pieces}) > 1
            stream_from = pass_.stream_from if pass_.first_layer else None
            by_pass.append([])
            for number, lane in enumerate(pass_.lanes):
                padding = width - sum(map(len, lane))
                for piece in lane:
                    uses = set(self._piece_uses(pass_, piece, number, width, padding))
                    if is_mixed and pass_.kv_from is None:
                        n_images = piece.inputs.n_images if piece.inputs else 0
                        uses.add(Use(Shortcut.BATCH, f"{n_images} images beside other shapes"))
                    if packed:
                        uses.add(Use(Shortcut.PACK, "" if piece is lane[0] else "shared"))
                    # A pass that others go on from has one piece in each lane.
                    if pass_.kv_from is not None:
                        uses |= by_pass[pass_.kv_from][piece.kv_lane or 0]
                    if stream_from is not None:
                        uses |= {
                            Use(Shortcut.LAYERS),
                            *by_pass[stream_from][piece.stream_lane or 0],
                        }
                    by_pass[-1].append(uses)
            if pass_.distinct:
                cases = pass_.distinct.uses([len(piece) for piece in pass_.pieces])
                for uses, use in zip(by_pass[-1], cases, strict=True):
                    uses |= {use, Use(Shortcut.DISTINCT)}
        return by_pass

    def _piece_uses(
        self, pass_: Pass, piece: Piece, lane: int, width: int, padding: int
    ) -> Iterator[Use]:
        goes_on = pass_.kv_from is not None
        if pass_.reads_only:
            yield LAST_MLP
        if len(pass_.lanes) > 1 or len(pass_.lanes[0]) > 1:
            yield Use(Shortcut.BATCH)
        if padding and pass_.keeps_kv and goes_on:
            yield Use(Shortcut.GAPS)
        elif padding:
            yield Use(Shortcut.BATCH, "left" if pass_.keeps_kv else "right", padding.bit_length())
        if pass_.kv_from is not None:
            yield Use(Shortcut.PREFIX, "image" if piece.inputs else "text")
            # Recurrent layers have one kernel for a single token and another for several.
            kernel = "step" if width == 1 else "chunk"
            yield Use(Shortcut.PREFIX, kernel, -len(piece).bit_length())
            if piece.begin < self.passes[pass_.kv_from].lanes[piece.kv_lane or 0][0].end:
                yield Use(Shortcut.PACK, "cut")
        elif piece.inputs:
            if self.reuses_images:
                yield Use(Shortcut.IMAGE)
            if lane:
                yield Use(Shortcut.BATCH, f"{piece.inputs.n_images} images")
