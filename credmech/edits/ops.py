"""What an edit does to the activations that it selects.

An operation treats each token's row on its own. That is what lets the engine cut a sequence
anywhere. Operations compare by identity, by which the engine tells the rows that share one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from credmech.edits.direction import span_of
from credmech.errors import CredmechError

Vectors = Float[Tensor, "n d"]
Shaped = Float[Tensor, "n *d"]
Ranks = Int[Tensor, " n"]


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """`op(rows, ranks)` gives the new rows; a row's rank is its place among the edit's tokens.

    Rows are fp32, and have their site's shape.
    """

    _moved: dict[tuple[str, torch.device], Tensor] = field(default_factory=dict, init=False)

    def __call__(self, rows: Shaped, ranks: Ranks) -> Shaped:
        with torch.autocast(rows.device.type, enabled=False):
            return self.flat(rows.flatten(1), ranks).reshape(rows.shape)

    def flat(self, rows: Vectors, ranks: Ranks) -> Vectors:
        """The operation on rows whose axes are flattened into one."""
        raise NotImplementedError

    @property
    def function(self) -> "Map | None":
        """The user's own function within this operation, into which nothing can see."""
        return None

    def on(self, name: str, rows: Tensor) -> Tensor:
        """One of this operation's tensors, in fp32 on the device of `rows`."""
        key = (name, rows.device)
        if key not in self._moved:
            self._moved[key] = getattr(self, name).to(torch.float32).to(rows.device)
        return self._moved[key]

    def __repr__(self) -> str:
        shown = (f"{f.name}={_brief(getattr(self, f.name))}" for f in fields(self) if f.init)
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, eq=False, repr=False)
class Add(Op):
    """h + alpha unit, or h + alpha |h| unit if `relative`."""

    unit: Float[Tensor, " d"]
    alpha: float
    relative: bool = False

    def flat(self, rows: Vectors, ranks: Ranks) -> Vectors:
        step = self.alpha * self.on("unit", rows)
        return rows + (rows.norm(dim=-1, keepdim=True) * step if self.relative else step)


@dataclass(frozen=True, eq=False, repr=False)
class Interpolate(Op):
    """h + alpha (target − h)."""

    target: Float[Tensor, " d"]
    alpha: float

    def flat(self, rows: Vectors, ranks: Ranks) -> Vectors:
        return torch.lerp(rows, self.on("target", rows), self.alpha)


@dataclass(frozen=True, eq=False, repr=False)
class Project(Op):
    """Set the components along some unit vectors to `levels`, and leave all outside their span."""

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

    @staticmethod
    def joint(parts: Sequence["Project"]) -> "Project":
        """The projection that holds all of `parts` at once."""
        return Project(torch.cat([p.basis for p in parts]), torch.cat([p.point for p in parts]))


@dataclass(frozen=True, eq=False, repr=False)
class Displace(Op):
    """Move along `unit` by as far as `like` would move the row.

    The sign is that of `like`'s move along its own direction, so that tokens which `like` pushes
    in opposite ways are pushed in opposite ways here too. Without a direction it is positive.
    """

    unit: Float[Tensor, " d"]
    like: Op

    def __call__(self, rows: Shaped, ranks: Ranks) -> Shaped:
        change = (self.like(rows, ranks) - rows).flatten(1)
        length = change.norm(dim=-1)
        if isinstance(self.like, Add | Displace):
            length = length.copysign((change * self.like.on("unit", rows)).sum(-1))
        elif isinstance(self.like, Project):
            length = length.copysign((change * self.like.on("units", rows)[0]).sum(-1))
        return rows + (length[:, None] * self.on("unit", rows)).reshape(rows.shape)

    @property
    def function(self) -> "Map | None":
        return self.like.function


@dataclass(frozen=True, eq=False, repr=False)
class Replace(Op):
    """Write `values`, into one `head` or all: one row for every token, or one row per token."""

    values: Float[Tensor, "position *d"]
    head: int | None = None

    def __call__(self, rows: Shaped, ranks: Ranks) -> Shaped:
        values = self.values if len(self.values) == 1 else self.values[ranks]
        values = values.reshape(-1, *rows.shape[1:])
        where = slice(None) if self.head is None else self.head
        rows = rows.clone()
        rows[:, where] = values[:, where].to(rows)
        return rows


@dataclass(frozen=True, eq=False, repr=False)
class Map(Op):
    """The user's own function of the rows."""

    fn: Callable[[Shaped], Shaped]

    def __call__(self, rows: Shaped, ranks: Ranks) -> Shaped:
        result = self.fn(rows.clone())
        if not isinstance(result, Tensor) or result.shape != rows.shape:
            got = list(result.shape) if isinstance(result, Tensor) else result
            raise CredmechError(f"A transform was given {list(rows.shape)} and returned {got}.")
        return result.to(rows)

    @property
    def function(self) -> "Map":
        return self

    @property
    def name(self) -> str:
        return _brief(self.fn)

    def content(self) -> Any:
        """For a digest: a function, whatever else the callable may be."""
        return self.__call__


def _brief(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"<{'×'.join(map(str, value.shape))}>"
    if callable(value) and not isinstance(value, Op):
        return getattr(value, "__name__", type(value).__name__)
    return repr(value)
