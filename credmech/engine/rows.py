"""The engine's unit of work: one sequence, its edits, and what to read from it."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.edits.monitor import Watch
from credmech.edits.ops import Op
from credmech.engine.shortcuts import Shortcut, Use
from credmech.errors import CredmechError
from credmech.model.text.encoded import Encoded
from credmech.readouts.readings import Reading, totals
from credmech.readouts.reductions import Reduce
from credmech.sites import Site

Shape = tuple[int, ...] | None
Watched = dict[Op, dict[int, float]]
"""For each `Watch` of a sequence, its values by position. A gate has only those where it fired."""


@dataclass(frozen=True, eq=False)
class PlacedEdit:
    """An edit at one site, with its `at` resolved to ascending positions of one sequence.

    `shape` is `Edit.shape`. `random` marks a user's function that draws random numbers.
    `keys` are the positions that an edit of attention is about.
    """

    digest_tag = "Placed"

    site: Site
    positions: Sequence[int]
    op: Op
    shape: Shape = None
    random: bool = False
    keys: Sequence[int] | None = None


@dataclass(frozen=True, eq=False)
class Tap:
    """Activations to keep, as they are after any edits at that site.

    A `pooled` tap of `pattern` keeps one row, their mean.
    """

    digest_tag = "Tap"

    site: Site
    positions: Sequence[int]
    pooled: bool = False


class DeviceTap(Tap):
    """A tap whose values stay on the device while there is room, since an edit will write them."""


@dataclass(frozen=True)
class Decoding:
    """How a reply's tokens are chosen. Each row has its own `seed`, so batches play no part."""

    digest_tag = "Decoding"

    max_new_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    temperature: float = 0.0
    seed: int = 0
    top_k: int | None = None
    top_p: float | None = None


@dataclass(frozen=True, eq=False)
class Row:
    """A prompt followed by `reply`. `reduce` is given the logits at the positions `reads`.

    Args:
        objective: Turns the row's value into a number, whose gradient is wanted at each tap.
        decoding: Generate a reply, for which the edits are placed. It becomes the row's value.
        encoder_taps: Set by the engine, which moves the image encoder's `taps` here.
    """

    digest_tag = "Row"

    prompt: Encoded
    reply: tuple[int, ...] = ()
    edits: Sequence[PlacedEdit] = ()
    taps: Sequence[Tap] = ()
    reads: Sequence[int] = ()
    reduce: Reduce | None = None
    objective: Callable[[Tensor], Tensor] | None = None
    decoding: Decoding | None = None
    encoder_taps: Sequence[Tap] = ()

    @cached_property
    def ids(self) -> tuple[int, ...]:
        return self.prompt.ids + self.reply

    @property
    def longest(self) -> int:
        """The most tokens that the model will read."""
        return len(self.ids) + (self.decoding.max_new_tokens - 1 if self.decoding else 0)

    @property
    def recorders(self) -> list[Watch]:
        """The watches that govern no edit. A generated reply's `taps` are their values."""
        return [e.op for e in self.edits if isinstance(e.op, Watch) and e.op.gate is None]

    @property
    def first_needed(self) -> int:
        """The first position at which anything is read."""
        return min([*self.reads[:1], *(tap.positions[0] for tap in self.taps)])


@dataclass(frozen=True, eq=False)
class LensRow(Row):
    """A row for the logit lens: each tap lies at its `reads`, and is unembedded.

    Its value is `[tap, read, k]`.
    """


@dataclass
class RowOutcome:
    """What a row gave, with the `length` that the model read and the shortcuts that it took.

    `sample` is a few columns of its logits, by which two paths are compared. `gap` is the padding
    between its prefix and the rest, and `depth` the number of blocks that its own tokens crossed.
    `idle_edits` changed no bit, as found in low precision. `reply_edits` are a generated reply's,
    now that its thoughts are known.
    """

    length: int
    uses: set[Use] = field(default_factory=set)
    value: Tensor = field(default_factory=lambda: torch.empty(0))
    taps: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    sample: Tensor | None = None
    finite: bool = True
    gap: int = 0
    depth: int = 0
    idle_edits: list[PlacedEdit] = field(default_factory=list)
    watched: Watched = field(default_factory=dict)
    reply_edits: Sequence[PlacedEdit] = ()
    encoder_taps: list[Tensor] = field(default_factory=list)
    encoder_gradients: list[Tensor] = field(default_factory=list)

    def length_for(self, use: Use) -> int:
        """The length under which a check is recorded. Local attention would count a gap too."""
        return self.length + (self.gap if use.shortcut is Shortcut.GAPS else 0)

    @property
    def shortcuts(self) -> set[Shortcut]:
        return {use.shortcut for use in self.uses}


Returned = TypeVar("Returned")
Job = Generator[list[Row], list[RowOutcome], Returned]
"""Yields rows, is sent their outcomes, and returns its result. See `jobs.py`."""


def all_finite(taps: Sequence[Tap], values: Sequence[Tensor]) -> bool:
    """Whether the tapped values are finite. The −inf score of a masked key is allowed."""
    pairs = zip(taps, values, strict=True)
    kept = (rows.clamp(min=0) if tap.site.spec.by_key else rows for tap, rows in pairs)
    return all(bool(rows.sum().isfinite()) for rows in kept)


def require_shape(site: Site, needed: Shape, shape: tuple[int, ...]) -> None:
    """Raise unless an edit that needs one shape fits a token's activation at its site."""
    width = math.prod(shape)
    if needed is not None and math.prod(needed) != width:
        # An edit of the decoder's stream is known to be d_model wide.
        is_stream = site.spec.in_stream and not site.in_encoder
        why = ": the model has several parallel streams" if is_stream else ""
        raise CredmechError(f"An edit has width {math.prod(needed)}, and {site} has {width}{why}.")
    if needed not in (None, (width,), shape):
        raise CredmechError(
            f"An edit has the shape {list(needed or ())}, and {site} {list(shape)}."
        )


def answer_positions(prompt: Encoded, reply: Sequence[int]) -> range:
    """The positions whose logits predict a reply and the token after it."""
    return range(len(prompt.ids) - 1, len(prompt.ids) + len(reply))


def reading_row(
    prompt: Encoded, reading: Reading, edits: Sequence[PlacedEdit] = (), taps: Sequence[Tap] = ()
) -> Row:
    """The row for one of a readout's sequences."""
    reads = reading.reads(len(prompt.ids))
    return Row(prompt, reading.reply, edits, taps, reads, reading.reduce)


def with_graph(row: Row) -> Row:
    """The row, run so that its value keeps its graph. With no taps, no gradient is taken of it."""
    return replace(row, objective=torch.sum)


def keeps_graph(row: Row) -> bool:
    """Whether a row's value goes to the caller with its graph."""
    return row.objective is not None and not row.taps and not row.encoder_taps


def score_and_mass(
    readings: Sequence[Reading], outcomes: Sequence[RowOutcome]
) -> Float[Tensor, "row *layer 2"]:
    """The (score, mass) under each condition, from outcomes by reading and then by condition."""
    count = len(outcomes) // len(readings)
    values = [outcome.value for outcome in outcomes]
    starts = range(0, len(values), count)
    return totals(readings, [torch.stack(values[start : start + count]) for start in starts])
