"""The engine's unit of work: one sequence, its edits, and what to read from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Self

import torch
from torch import Tensor

from credmech.edits import Edit, ops
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.encoding import Encoded
from credmech.model.sites import Site
from credmech.readouts import Reduce


@dataclass(frozen=True, eq=False)
class Placed:
    """An edit at one site, resolved to ascending positions of one sequence."""

    site: Site
    positions: Sequence[int]
    op: ops.Op
    width: int | None = None


@dataclass(frozen=True, eq=False)
class Tap:
    """Activations to keep, as they are after any edits at that site."""

    site: Site
    positions: Sequence[int]


@dataclass(frozen=True, eq=False)
class Row:
    """A prompt followed by `reply`. `reduce` is given the logits at the positions `reads`."""

    prompt: Encoded
    reply: tuple[int, ...] = ()
    edits: Sequence[Placed] = ()
    taps: Sequence[Tap] = ()
    reads: Sequence[int] = ()
    reduce: Reduce | None = None

    @cached_property
    def ids(self) -> tuple[int, ...]:
        return self.prompt.ids + self.reply

    @property
    def first_needed(self) -> int:
        """The first position at which anything is read."""
        return min([*self.reads[:1], *(tap.positions[0] for tap in self.taps)])


@dataclass
class Outcome:
    """What a row gave. `sample` is a few columns of its logits; `tags` are the shortcuts taken."""

    length: int
    value: Tensor = field(default_factory=lambda: torch.empty(0))
    taps: list[Tensor] = field(default_factory=list)
    sample: Tensor | None = None
    finite: bool = True
    tags: set[str] = field(default_factory=set)
    image_length: int = 0

    @classmethod
    def of(cls, row: Row) -> Self:
        """An outcome to fill in. Where image tokens cannot be told from text, all count."""
        return cls(len(row.ids), image_length=len(row.prompt.spans.get("image", row.ids)))


def answer_positions(prompt: Encoded, reply: Sequence[int]) -> range:
    """The positions whose logits predict a reply and the token after it."""
    return range(len(prompt.ids) - 1, len(prompt.ids) + len(reply))


Checked = list[tuple[Edit, list[Site]]]


def check_edits(model: Model, edits: Edit | Iterable[Edit], prompts: int) -> Checked:
    """Each edit with its sites, once it is known to fit the model and the number of prompts."""
    checked = []
    for edit in [edits] if isinstance(edits, Edit) else edits:
        if not isinstance(edit, Edit):
            raise CredmechError(
                f"edits= takes what steer, ablate and replace return, not a {type(edit).__name__}. "
                "For hook functions, use `with model.hooks(...)`."
            )
        in_stream = edit.site.kind.startswith("resid") or edit.site.kind.endswith("_out")
        model.require(edit.origin, edit.width if in_stream else None, f"the edit at {edit.site}")
        if edit.prompts not in (None, prompts):
            raise CredmechError(
                f"The edit at {edit.site} has values for {edit.prompts} prompts, not {prompts}."
            )
        layers = None if edit.layers == "all" else edit.layers
        where = edit.site if edit.layers is None else edit.site.kind
        checked.append((edit, model.sites(where, layers)))
    return checked


def place(edits: Checked, prompt: Encoded, index: int, reply: int) -> list[Placed]:
    """Resolve edits for the prompt of that index, followed by `reply` tokens."""
    by_site: dict[Site, list[Placed]] = {}
    for edit, sites in edits:
        positions = prompt.positions(edit.at, reply)
        for site in sites if positions else ():
            op = edit.op_at(site, index)
            if isinstance(op, ops.Replace) and len(op.values) not in (1, len(positions)):
                raise CredmechError(
                    f"The replacement at {site} has {len(op.values)} positions, and "
                    f"at={edit.at!r} names {len(positions)} in {prompt.label}."
                )
            by_site.setdefault(site, []).append(Placed(site, positions, op, edit.width))
    return [placed for at_site in by_site.values() for placed in _with_joint_spans(at_site)]


def _with_joint_spans(edits: list[Placed]) -> list[Placed]:
    """After a run of ablations, remove their joint span wherever several meet.

    One after the other, the second would put back a part of the first direction.
    """
    result = []
    for is_ablation, group in groupby(edits, lambda edit: isinstance(edit.op, ops.Project)):
        run = list(group)
        result += run
        if is_ablation and len(run) > 1 and len({edit.width for edit in run}) == 1:
            at_position: dict[int, list[ops.Op]] = {}
            for edit in run:
                for position in edit.positions:
                    at_position.setdefault(position, []).append(edit.op)
            meetings: dict[tuple[ops.Op, ...], list[int]] = {}
            for position, met in sorted(at_position.items()):
                if len(met) > 1:
                    meetings.setdefault(tuple(met), []).append(position)
            result += [Placed(run[0].site, at, _joint(met)) for met, at in meetings.items()]
    return result


_joint = lru_cache(maxsize=256)(ops.Project.joint)
