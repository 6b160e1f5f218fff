"""What an edit does to the activations that it selects.

An operation treats each token's row on its own. That is what lets the engine cut a sequence
anywhere. Operations compare by identity, by which the engine tells the rows that share one.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from credmech.edits.direction import span_of
from credmech.edits.selection import Selection
from credmech.errors import CredmechError
from credmech.sites import Site
from credmech.store.digests import digest
from credmech.transfers import move_together, upload

Vectors = Float[Tensor, "n d"]
Shaped = Float[Tensor, "n *d"]
Ranks = Int[Tensor, " n"]
OpRanks = Sequence[tuple[Any, range]]
"""Operations, each with the ranks of the rows that it is given."""


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """`op(rows, ranks)` gives the new rows; a row's rank is its place among the edit's tokens.

    Rows are fp32, and have their site's shape. A subclass defines `flat` or `__call__`, and a
    `digest_tag` that never changes. It overrides the other members where their defaults are wrong.
    """

    any_width: ClassVar[bool] = False
    """Whether it works on rows of any width, as those of attention patterns are."""
    overwrites: ClassVar[bool] = False
    """Whether it writes in stored activations, which bring their own rounding errors."""
    ablates: ClassVar[bool] = False
    """Whether it is a `Project`. Consecutive ones are merged, so that none undoes another."""
    only_reads: ClassVar[bool] = False
    """Whether it changes nothing, and is placed for what it reads, as a `Watch` is."""

    _moved: dict[tuple[str, torch.device], Tensor] = field(default_factory=dict, init=False)

    def __call__(self, rows: Shaped, ranks: Ranks) -> Shaped:
        with torch.autocast(rows.device.type, enabled=False):
            return self.flat(rows.flatten(1), ranks).reshape(rows.shape)

    def flat(self, rows: Vectors, ranks: Ranks) -> Vectors:
        """The operation on rows whose axes are flattened into one."""
        raise NotImplementedError

    @property
    def batch_key(self) -> Hashable:
        """Operations with equal keys can be `joined`."""
        return self

    def joined(self, runs: OpRanks, ranks: Ranks, device: torch.device) -> tuple["Op", Ranks]:
        """One operation that does the work of all in `runs`, and the ranks to call it with."""
        return self, ranks

    def within(self, selection: Selection, rows: Shaped, ranks: Ranks) -> Shaped:
        """The new values of the selected heads or neurons. By default, their part of the whole."""
        return selection.read(self(rows, ranks))

    def at_keys(
        self, scores: Float[Tensor, "n head key"], is_key: Bool[Tensor, "n key"]
    ) -> Float[Tensor, "n head key"]:
        """The new attention scores, for an edit that has `keys`."""
        raise NotImplementedError

    def direction(self, rows: Shaped) -> Float[Tensor, " d"] | None:
        """The unit vector along which it moves rows, if it has one, on their device."""
        return None

    @property
    def n_positions(self) -> int | None:
        """How many positions it holds values for, or None if it fits any number."""
        return None

    def at_site(self, site: Site) -> "Op":
        """The operation at one of its edit's sites. Only noise differs between them."""
        return self

    @property
    def without_selection(self) -> "Op":
        """This operation, or the one inside a `Selected`."""
        return self

    @property
    def function(self) -> "Map | None":
        """The user's function inside this operation, if any. The engine cannot analyse it."""
        return None

    def on(self, name: str, rows: Tensor) -> Tensor:
        """One of this operation's tensors, in fp32 on the device of `rows`."""
        key = (name, rows.device)
        if key not in self._moved:
            self._moved[key] = upload(getattr(self, name).to(torch.float32), rows.device)
        return self._moved[key]

    def __repr__(self) -> str:
        shown = (f"{f.name}={_brief(getattr(self, f.name))}" for f in fields(self) if f.init)
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, eq=False, repr=False)
class Add(Op):
    """h + alpha unit, or h + alpha |h| unit if `relative`."""

    digest_tag = "Add"

    unit: Float[Tensor, " d"]
    alpha: float
    relative: bool = False

    def flat(self, rows: Vectors, ranks: Ranks) -> Vectors:
        step = self.alpha * self.on("unit", rows)
        return rows + (rows.norm(dim=-1, keepdim=True) * step if self.relative else step)

    def direction(self, rows: Shaped) -> Float[Tensor, " d"]:
        return self.on("unit", rows)


@dataclass(frozen=True, eq=False, repr=False)
class Interpolate(Op):
    """h + alpha (target − h)."""

    digest_tag = "Interpolate"

    target: Float[Tensor, " d"]
    alpha: float

    def flat(self, rows: Vectors, ranks: Ranks) -> Vectors:
        return torch.lerp(rows, self.on("target", rows), self.alpha)


@dataclass(frozen=True, eq=False, repr=False)
class Project(Op):
    """Set the components along some unit vectors to `levels`, and leave all outside their span."""

    digest_tag = "Project"
    ablates = True

    units: Float[Tensor, "n d"]
    levels: Float[Tensor, " n"]
    basis: Float[Tensor, "rank d"] = field(init=False)
    point: Float[Tensor, " rank"] = field(init=False)

    def __post_init__(self) -> None:
        basis, point = span_of(self.units, self.levels)
        object.__setattr__(self, "basis", basis)
        object.__setattr__(self, "point", point)

    def flat(self, rows: Vectors, ranks: Ranks) -> Vectors:
        basis = self.on("basis", rows)
        change = torch.addmm(self.on("point", rows), rows, basis.T, alpha=-1)
        return torch.addmm(rows, change, basis)

    def direction(self, rows: Shaped) -> Float[Tensor, " d"]:
        return self.on("units", rows)[0]

    @staticmethod
    def joint(parts: Sequence["Project"]) -> "Project":
        """The projection that holds all of `parts` at once."""
        return Project(torch.cat([p.basis for p in parts]), torch.cat([p.point for p in parts]))


@dataclass(frozen=True, eq=False, repr=False)
class LowRank(Op):
    """h + (h readᵀ + bias) write: an affine change within the span of `write`."""

    digest_tag = "LowRank"

    read: Float[Tensor, "rank d"]
    bias: Float[Tensor, " rank"]
    write: Float[Tensor, "rank d"]

    def flat(self, rows: Vectors, ranks: Ranks) -> Vectors:
        change = torch.addmm(self.on("bias", rows), rows, self.on("read", rows).T)
        return torch.addmm(rows, change, self.on("write", rows))


@dataclass(frozen=True, eq=False, repr=False)
class Displace(Op):
    """Move along `unit` by as far as `like` would move the row.

    The sign is that of `like`'s move along its own direction, so that tokens which `like` pushes
    in opposite ways are pushed in opposite ways here too. Without a direction it is positive.
    """

    digest_tag = "Displace"

    unit: Float[Tensor, " d"]
    like: Op

    def __call__(self, rows: Shaped, ranks: Ranks) -> Shaped:
        return self._along(self.on("unit", rows), rows, self.like(rows, ranks))

    def within(self, selection: Selection, rows: Shaped, ranks: Ranks) -> Shaped:
        unit = upload(selection.unit(self.unit.reshape(rows.shape[1:])).flatten(), rows.device)
        edited = selection.write(rows, self.like.within(selection, rows, ranks))
        return selection.read(self._along(unit, rows, edited))

    def at_site(self, site: Site) -> Op:
        like = self.like.at_site(site)
        return self if like is self.like else replace(self, like=like)

    def _along(self, unit: Float[Tensor, " d"], rows: Shaped, edited: Shaped) -> Shaped:
        change = (edited - rows).flatten(1)
        length = change.norm(dim=-1)
        if (direction := self.like.direction(rows)) is not None:
            length = length.copysign((change * direction).sum(-1))
        return rows + (length[:, None] * unit).reshape(rows.shape)

    def direction(self, rows: Shaped) -> Float[Tensor, " d"]:
        return self.on("unit", rows)

    @property
    def n_positions(self) -> int | None:
        return self.like.n_positions

    @property
    def function(self) -> "Map | None":
        return self.like.function


@dataclass(frozen=True, eq=False, repr=False)
class Replace(Op):
    """Write `values`: one row for every token, or one row per token.

    With a `head`, or one for each token, only that is written.
    """

    digest_tag = "Replace"
    any_width = True
    overwrites = True

    values: Float[Tensor, "position *d"]
    head: int | Int[Tensor, " n"] | None = None

    def __call__(self, rows: Shaped, ranks: Ranks) -> Shaped:
        if math.prod(self.values.shape[1:]) != math.prod(rows.shape[1:]):
            raise CredmechError(
                f"The replacement has the shape {list(self.values.shape[1:])}, and its site "
                f"{list(rows.shape[1:])}."
            )
        heads = torch.as_tensor(0 if self.head is None else self.head).expand(len(rows))
        index = torch.stack([ranks * (len(self.values) > 1), heads, torch.arange(len(rows))])
        sources, heads, tokens = upload(index, rows.device)
        values = upload(self.values, rows.device).reshape(-1, *rows.shape[1:])
        if self.head is None:
            return values[sources].to(rows.dtype)
        return rows.index_put((tokens, heads), values[sources, heads].to(rows.dtype))

    @property
    def batch_key(self) -> Hashable:
        """A grid has one for each prompt and cell, and they write all at once."""
        return Replace, self.head is None, self.values.shape[1:], self.values.dtype

    def joined(self, runs: OpRanks, ranks: Ranks, device: torch.device) -> tuple[Op, Ranks]:
        table: list[Tensor] = []
        starts: dict[tuple[int, range], int] = {}
        sources: list[int] = []
        size = 0
        for op, run in runs:
            is_shared = op.values.shape[0] == 1
            needed = range(1) if is_shared else run
            if (key := (id(op.values), needed)) not in starts:
                starts[key], size = size, size + len(needed)
                table.append(op.values[needed.start : needed.stop])
            start = starts[key]
            sources += [start] * len(run) if is_shared else range(start, start + len(run))
        heads = torch.tensor([op.head or 0 for op, run in runs for _ in run])
        values = torch.cat(move_together(table, device))
        return Replace(values, None if self.head is None else heads), torch.tensor(sources)

    def within(self, selection: Selection, rows: Shaped, ranks: Ranks) -> Shaped:
        """The values may be those of all heads or neurons, or of the selected ones alone."""
        part, shape = selection.read(rows), squeezed(self.values[0])
        is_whole, is_part = (shape in (squeezed(x[0]), (x[0].numel(),)) for x in (rows, part))
        if is_whole and is_part and list(selection.indices) != sorted(selection.indices):
            raise CredmechError(
                f"{selection} selects all in another order, so the values could be in either. "
                f"Sort {selection.axis}=."
            )
        if not is_whole and not is_part:
            raise CredmechError(
                f"The replacement has the shape {list(self.values.shape[1:])}. With {selection} "
                f"it needs {list(rows.shape[1:])}, or {list(part.shape[1:])} for those alone."
            )
        return selection.read(self(rows, ranks)) if is_whole else self(part, ranks)

    @property
    def n_positions(self) -> int | None:
        return None if len(self.values) == 1 else len(self.values)


@dataclass(frozen=True, eq=False, repr=False)
class InSpan(Op):
    """h + (replacement − h) basisᵀ basis: a replacement within the span of orthonormal rows."""

    digest_tag = "InSpan"
    overwrites = True

    op: Op
    basis: Float[Tensor, "rank d"]

    def __call__(self, rows: Shaped, ranks: Ranks) -> Shaped:
        return rows + within_span(self.op(rows, ranks) - rows, self.on("basis", rows))

    @property
    def batch_key(self) -> Hashable:
        return self.op.batch_key, id(self.basis)

    def joined(self, runs: OpRanks, ranks: Ranks, device: torch.device) -> tuple[Op, Ranks]:
        op, ranks = self.op.joined([(outer.op, run) for outer, run in runs], ranks, device)
        return InSpan(op, self.basis), ranks

    @property
    def n_positions(self) -> int | None:
        return self.op.n_positions


def within_span(rows: Shaped, basis: Float[Tensor, "rank d"]) -> Shaped:
    """The projection of each row onto the span of orthonormal vectors."""
    with torch.autocast(rows.device.type, enabled=False):
        return (rows.flatten(1) @ basis.T @ basis).reshape(rows.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Zero(Op):
    """Set the rows to 0."""

    digest_tag = "Zero"
    any_width = True

    def __call__(self, rows: Shaped, ranks: Ranks) -> Shaped:
        return torch.zeros_like(rows)


@dataclass(frozen=True, eq=False, repr=False)
class AddNoise(Op):
    """h + std e, with e standard normal. It follows from `seed`, `stream` and the token's rank.

    Each token has a generator of its own, on the CPU, so neither batch nor device plays a part.
    """

    digest_tag = "AddNoise"
    any_width = True

    std: float
    seed: int
    stream: str

    def __call__(self, rows: Shaped, ranks: Ranks) -> Shaped:
        key = int(digest([self.seed, self.stream])[:32], 16)
        distinct, inverse = np.unique(ranks.tolist(), return_inverse=True)
        # The last axis is drawn slowest, so that a key's draw does not depend on how many follow.
        shape = tuple(reversed(rows.shape[1:]))
        draws = np.stack(
            [
                np.random.default_rng([key, rank]).standard_normal(shape, np.float32).T
                for rank in distinct.tolist()
            ]
        )
        return rows + self.std * upload(torch.from_numpy(draws[inverse]), rows.device)

    def at_site(self, site: Site) -> Op:
        return replace(self, stream=f"{self.stream} {site}")

    def __repr__(self) -> str:
        return f"AddNoise(std={self.std}, seed={self.seed})"


@dataclass(frozen=True, eq=False, repr=False)
class Selected(Op):
    """`op` on some heads or neurons. The others stay as they are."""

    digest_tag = "Selected"

    op: Op
    selection: Selection

    def __call__(self, rows: Shaped, ranks: Ranks) -> Shaped:
        return self.selection.write(rows, self.op.within(self.selection, rows, ranks))

    @property
    def batch_key(self) -> Hashable:
        return self.op.batch_key, self.selection

    def joined(self, runs: OpRanks, ranks: Ranks, device: torch.device) -> tuple[Op, Ranks]:
        op, ranks = self.op.joined([(outer.op, run) for outer, run in runs], ranks, device)
        return Selected(op, self.selection), ranks

    def at_site(self, site: Site) -> Op:
        op = self.op.at_site(site)
        return self if op is self.op else replace(self, op=op)

    @property
    def without_selection(self) -> Op:
        return self.op

    @property
    def function(self) -> "Map | None":
        return self.op.function


def selected(op: Op, selection: Selection | None) -> Op:
    """`op` on a selection, if there is one."""
    return op if selection is None else Selected(op, selection)


@dataclass(frozen=True, eq=False, repr=False)
class Map(Op):
    """The user's own function of the rows, or of a `selection` within them."""

    digest_tag = "Map"
    any_width = True

    fn: Callable[[Shaped], Shaped]
    selection: Selection | None = None

    def __call__(self, rows: Shaped, ranks: Ranks) -> Shaped:
        inputs = self.selection.read(rows) if self.selection else rows.clone()
        shape, result = inputs.shape, self.fn(inputs)
        if not isinstance(result, Tensor) or result.shape != shape:
            got = list(result.shape) if isinstance(result, Tensor) else result
            raise CredmechError(f"A transform was given {list(shape)} and returned {got}.")
        return self.selection.write(rows, result.to(rows)) if self.selection else result.to(rows)

    @property
    def function(self) -> "Map":
        return self

    @property
    def name(self) -> str:
        return _brief(self.fn)

    def content(self) -> Any:
        """For a digest: a function, whatever else the callable may be."""
        return (self.__call__, self.selection) if self.selection else self.__call__

    def __repr__(self) -> str:
        return f"Map(fn={self.name})"


def squeezed(vector: Tensor) -> tuple[int, ...]:
    """A tensor's shape without its axes of length 1."""
    return tuple(size for size in vector.shape if size != 1) or (1,)


def _brief(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"<{'×'.join(map(str, value.shape))}>"
    if callable(value) and not isinstance(value, Op):
        return getattr(value, "__name__", type(value).__name__)
    return repr(value)
