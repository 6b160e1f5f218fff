"""Fit a list of edits to a model, and resolve it to each prompt's positions."""

import math
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import groupby
from typing import Any

from credmech.edits import Edit, ops
from credmech.engine.functions import is_random
from credmech.engine.rows import Placed
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.encoding import Encoded
from credmech.sites import Site


class BoundEdits:
    """Edits that are known to fit a model and a number of prompts."""

    def __init__(self, model: Model, edits: Edit | Iterable[Edit], prompts: int) -> None:
        with model.anatomy.turn():
            self._edits = [
                (edit, _sites(model, edit, prompts), _draws(model, edit))
                for edit in as_edits(edits)
            ]
        self._joint = cache(ops.Project.joint)

    def place(self, prompt: Encoded, index: int, reply: int) -> list[Placed]:
        """The edits for the prompt of that index, followed by `reply` tokens."""
        by_site: dict[Site, list[Placed]] = {}
        for edit, sites, random in self._edits:
            positions = prompt.positions(edit.at, reply)
            for site in sites if positions else ():
                op = edit.op_at(site, index)
                _require_count(op, len(positions), edit, prompt)
                by_site.setdefault(site, []).append(Placed(site, positions, op, edit.shape, random))
        return [edit for at_site in by_site.values() for edit in self._with_joint_spans(at_site)]

    def _with_joint_spans(self, edits: list[Placed]) -> list[Placed]:
        """After a run of ablations, remove their joint span wherever several meet.

        One after the other, the second would put back a part of the first direction.
        """
        result = []
        for is_ablation, group in groupby(edits, lambda edit: isinstance(edit.op, ops.Project)):
            run = list(group)
            result += run
            if is_ablation and len(run) > 1 and len({math.prod(e.shape or ()) for e in run}) == 1:
                at_position: dict[int, list[ops.Op]] = {}
                for edit in run:
                    for position in edit.positions:
                        at_position.setdefault(position, []).append(edit.op)
                meetings: dict[tuple[ops.Op, ...], list[int]] = {}
                for position, met in sorted(at_position.items()):
                    if len(met) > 1:
                        meetings.setdefault(tuple(met), []).append(position)
                result += [Placed(run[0].site, at, self._joint(m)) for m, at in meetings.items()]
        return result


def bind_conditions(
    model: Model, conditions: Mapping[Any, Edit | Iterable[Edit]], prompts: int
) -> list[BoundEdits]:
    """Each condition's edits, from `{label: edits}`."""
    if not isinstance(conditions, Mapping) or not conditions:
        raise CredmechError("No conditions were given; `{'plain': []}` is the unedited one.")
    return [BoundEdits(model, edits, prompts) for edits in conditions.values()]


def as_edits(edits: Edit | Iterable[Edit]) -> list[Edit]:
    """A list of edits from one or many."""
    given = list(edits) if isinstance(edits, Iterable) else [edits]
    for edit in given:
        if not isinstance(edit, Edit):
            raise CredmechError(
                f"edits= takes what steer, ablate and replace return, not a {type(edit).__name__}. "
                "For hook functions, use `with model.hooks(...)`."
            )
    return given


def _sites(model: Model, edit: Edit, prompts: int) -> list[Site]:
    width = math.prod(edit.shape) if edit.shape and edit.site.spec.in_stream else None
    model.require(edit.origin, width, f"the edit at {edit.site}")
    if edit.prompts not in (None, prompts):
        raise CredmechError(
            f"The edit at {edit.site} has values for {edit.prompts} prompts, not {prompts}."
        )
    if edit.layers is None:
        return model.sites(edit.site)
    return model.sites(edit.site.kind, None if edit.layers == "all" else edit.layers)


def _draws(model: Model, edit: Edit) -> bool:
    function = edit.ops[0].function
    return function is not None and is_random(function, model.anatomy.example(edit.site))


def _require_count(op: ops.Op, count: int, edit: Edit, prompt: Encoded) -> None:
    while isinstance(op, ops.Displace):
        op = op.like
    if isinstance(op, ops.Replace) and len(op.values) not in (1, count):
        raise CredmechError(
            f"The replacement at {edit.site} has {len(op.values)} positions, and "
            f"at={edit.at!r} names {count} in {prompt.label}."
        )
