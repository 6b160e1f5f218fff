"""Learn a steering vector, h + v, or a low-rank edit, h + (h Aᵀ + b) R with orthonormal rows in R.

The second is LoReFT (Wu et al., 2024), with A = W − R, so that it starts as no change at all. Both
are trained in units of the activations' median norm, so one learning rate serves any model.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from credmech import plots
from credmech.arguments import as_real, as_whole
from credmech.edits import Direction, Edit
from credmech.edits.ops import Add, LowRank, Op, squeezed
from credmech.engine import Engine, Row, Tap, require_model
from credmech.errors import CredmechError
from credmech.learning.drift import drift
from credmech.learning.fitting import (
    EditedPrompts,
    Example,
    Schedule,
    fitting,
    learned_site,
    loss_of,
    orthonormal,
    random_basis,
    scores_of,
)
from credmech.model.core import Model
from credmech.patching.grid import require_reply
from credmech.positions import At, as_at, at_from_json, at_to_json
from credmech.prompts import Prompts, as_prompts
from credmech.readouts import Readout, require_fit
from credmech.readouts.readings import Reading
from credmech.results import Result
from credmech.scoring import require_differentiable
from credmech.sites import Site
from credmech.store.origin import Origin

_PROMPTS_FOR_THE_NORM = 4


@dataclass(frozen=True, eq=False)
class LearnedEdit(Result, kind="learned_edit"):
    """What `learn_edit` returns: the `edit`, and a `table` of each epoch's `loss` and `kl`.

    Those are means over the epoch's steps, on the prompts that were trained on. Measure the edit
    on others.
    """

    edit: Edit
    table: pd.DataFrame

    @property
    def direction(self) -> Direction:
        """A steering vector at its learned length, to `steer` with at other strengths."""
        edit, op = self.edit, self.edit.ops[0]
        if not isinstance(op, Add):
            raise CredmechError("A low-rank edit is no single direction. Learn one with rank=0.")
        return Direction(edit.site.name, op.alpha * op.unit.view(edit.shape or -1), edit.origin)

    def plot(self) -> go.Figure:
        """The loss, and any KL on the prompts to keep, by epoch."""
        terms = self.table.melt("epoch", var_name="term").dropna()
        title = f"Learning an edit at {self.edit.site}"
        return plots.curves(terms, "epoch", "value", "term", title=title, y_title="Training mean")

    def _fields(self) -> dict[str, Any]:
        edit, op = self.edit, self.edit.ops[0]
        names = ("unit", "alpha") if isinstance(op, Add) else ("read", "bias", "write")
        return {
            "site": edit.site.name,
            "at": at_to_json(edit.at),
            "op": {name: getattr(op, name) for name in names},
            "origin": edit.origin and edit.origin.to_dict(),
            "shape": edit.shape,
            "table": self.table,
        }

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        op = Add(**fields["op"]) if "unit" in fields["op"] else LowRank(**fields["op"])
        origin = fields["origin"] and Origin.from_dict(fields["origin"])
        site, at = Site.parse(fields["site"]), at_from_json(fields["at"])
        return cls(Edit(site, at, (op,), origin=origin, shape=fields["shape"]), fields["table"])


def learn_edit(
    model: Model,
    prompts: Prompts,
    readout: Readout,
    site: str,
    at: At = "last",
    *,
    rank: int = 0,
    keep: Prompts | None = None,
    keep_weight: float = 1.0,
    epochs: int = 20,
    batch_size: int = 16,
    learning_rate: float = 0.02,
    seed: int = 0,
) -> LearnedEdit:
    """Learn an edit that raises `readout`: a steering vector, or with a `rank`, LoReFT.

    Args:
        site: One site's full name, in the decoder or the image encoder.
        keep: Prompts that get the edit too, and should stay as they were. The loss gains
            `keep_weight` times their mean KL(unedited ‖ edited), from the first edited token on
            and after any image.
        batch_size: The prompts in a step, and as many again of `keep`.
        learning_rate: About how far a step can move an activation, as a share of its norm.
    """
    require_model(model)
    require_differentiable(readout)
    require_fit(readout, prompts)
    parsed, at, rank = learned_site(model, site), as_at(at), as_whole(rank, "rank", 0)
    keep_weight = as_real(keep_weight, "keep_weight", 0, exclusive=True)
    task = EditedPrompts(model, as_prompts(prompts), "prompt", parsed, at)
    kept = (
        None if keep is None else EditedPrompts(model, as_prompts(keep), "kept prompt", parsed, at)
    )
    with fitting(model) as engine:
        schedule = Schedule(epochs, batch_size, learning_rate, seed)
        readings = [_readings(engine, readout, task, index) for index in range(len(task))]
        activations = _some_activations(engine, task, readings)
        parameters = _Parameters(activations.flatten(1), rank, schedule.generator)
        to_keep = _endless(len(kept), schedule) if kept else iter(())

        def losses_of(batch: Sequence[int]) -> Float[Tensor, " term"]:
            op = parameters.op()
            examples = [
                Example(readings[i], [task.row(task[i], reading, op) for reading in readings[i]])
                for i in batch
            ]
            losses = [loss_of(readout, scores_of(engine, examples)).mean()]
            if kept:
                chosen = list(islice(to_keep, min(len(kept), schedule.batch_size)))
                losses.append(
                    keep_weight * drift(engine, kept, chosen, op, schedule.generator).mean()
                )
            return torch.stack(losses)

        losses = schedule.minimise(losses_of, parameters.tensors, range(len(task)))
        shape = squeezed(activations[0])
        edit = Edit(parsed, at, (parameters.finished(),), origin=model.origin, shape=shape)
    kl = (losses[:, 1].clamp(min=0) / keep_weight).numpy() if kept else math.nan
    table = pd.DataFrame(
        {"epoch": range(1, len(losses) + 1), "loss": losses[:, 0].numpy(), "kl": kl}
    )
    return LearnedEdit(edit, table)


class _Parameters:
    """What Adam moves. Each entry's step is at most about the learning rate."""

    def __init__(self, rows: Float[Tensor, "n d"], rank: int, generator: torch.Generator) -> None:
        width = rows.shape[1]
        self._norm, self._root_width = float(rows.norm(dim=1).median()), math.sqrt(width)
        self.tensors = [torch.zeros(width)]
        if rank:
            write = random_basis(rank, width, generator)
            self.tensors = [torch.zeros(rank, width), torch.zeros(rank), write]
        for tensor in self.tensors:
            tensor.requires_grad_()

    def op(self) -> Add | LowRank:
        """The operation at their present values, with their graph."""
        if len(self.tensors) == 1:
            return Add(self.tensors[0], self._norm / self._root_width)
        read, bias, write = self.tensors
        return LowRank(read / self._root_width, bias * self._norm, orthonormal(write))

    @torch.no_grad()
    def finished(self) -> Op:
        """The operation as plain data."""
        op = self.op()
        if isinstance(op, LowRank):
            return op
        length = float(op.unit.norm())
        return Add(op.unit / length, op.alpha * length)


def _readings(engine: Engine, readout: Readout, task: EditedPrompts, index: int) -> list[Reading]:
    readings = engine.readings(readout, task[index], index, len(task))
    require_reply(task[index], readings, task.at)
    return engine.without_mass(readings)


def _some_activations(
    engine: Engine, task: EditedPrompts, readings: Sequence[Sequence[Reading]]
) -> Float[Tensor, "n *d"]:
    rows = []
    for index, (reading, *_) in enumerate(readings[:_PROMPTS_FOR_THE_NORM]):
        tap = Tap(task.site, task.positions(task[index], len(reading.reply)))
        rows.append(Row(task[index], reading.reply, taps=[tap]))
    return torch.cat([outcome.taps[0] for outcome in engine.run(rows)])


def _endless(n_prompts: int, schedule: Schedule) -> Iterator[int]:
    while True:
        yield from schedule.shuffled(range(n_prompts))
