"""Read a number from a model for each prompt, under any number of conditions."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from credmech import plots, stats
from credmech.arguments import as_flag, as_real, as_whole
from credmech.edits import Edit
from credmech.engine import (
    BoundEdits,
    Engine,
    Job,
    NoiseFloor,
    PlacedEdit,
    Row,
    Work,
    bind_conditions,
    noise_title,
    reading_row,
    require_model,
    score_and_mass,
    with_graph,
)
from credmech.engine.placing import as_edits
from credmech.errors import CredmechError
from credmech.model.admission import require_token_loss
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.positions import At, as_at, is_single, require_reply_if_named
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.labels import groups_in, labels_of, with_factors, with_labels
from credmech.readouts import KL, Choice, LogitDiff, LogProb, Readout, require_fit
from credmech.readouts.readings import Reading
from credmech.readouts.reductions import LogProbs, Reduce, TopTokens, WholeLogits
from credmech.results import Result

Edits = Edit | Iterable[Edit]


@dataclass(frozen=True, eq=False)
class Scores(Result, kind="scores"):
    """What `sweep` returns. `scores[name]` is one condition's `[prompt]`.

    `mass` is the probability that the model puts on the readout's answers; NaN if it has none.
    `labels` has a row for each prompt, and `groups` names the one that intervals are taken over.
    In low precision, rounding can move a difference of two conditions' means by `noise_floor`.
    """

    conditions: list[Hashable]
    values: Float[Tensor, "condition prompt"]
    mass: Float[Tensor, "condition prompt"]
    labels: pd.DataFrame | None = field(default=None, repr=False)
    groups: str | None = None
    noise_floor: float | None = None

    def __getitem__(self, condition: Hashable) -> Float[Tensor, " prompt"]:
        if condition not in self.conditions:
            raise CredmechError(f"There is no condition {condition!r} in {self.conditions!r:.200}.")
        return self.values[self.conditions.index(condition)]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each condition and prompt, with its `score`, `mass` and labels."""
        count = self.values.shape[1]
        table = pd.DataFrame(
            {
                "condition": [name for name in self.conditions for _ in range(count)],
                "prompt": list(range(count)) * len(self.conditions),
                "score": self.values.flatten().numpy(),
                "mass": self.mass.flatten().numpy(),
            }
        )
        return with_labels(with_factors(table), self.labels, "prompt")

    def plot(self) -> go.Figure:
        """Each condition's mean, with its t interval over prompts or their `groups`."""
        band = stats.t_band(self.values.T.numpy(), groups=groups_in(self.labels, self.groups)).table
        table = band.assign(condition=[str(name) for name in self.conditions])
        title = noise_title("Mean score by condition", self.noise_floor)
        return plots.dots(table, "condition", "estimate", None, "low", "high", title, "Score")


def score(
    model: Model,
    prompts: Prompts,
    readout: Readout,
    edits: Edits = (),
    *,
    differentiable: bool = False,
    reuse: bool = True,
    batch_size: int | None = None,
) -> Float[Tensor, " prompt"]:
    """Read `readout` for each prompt, with `edits` in force.

    `readout` is a `LogitDiff`, `LogProb`, `Choice`, `Loss`, `KL` or `Metric`, or a function from
    the fp32 logits `[batch, vocab]` at the answer's start to `[batch]`. `reuse=False` gives every
    prompt a whole pass of its own. `measure` gives the scores with their noise floor.

    With `differentiable`, gradients flow to the tensors that a `transform` uses. Inside
    `model.remember()`, what lies before the edits is then computed once for all steps.
    """
    require_model(model)
    require_fit(readout, prompts)
    if as_flag(differentiable, "differentiable"):
        return _score_with_graph(model, as_prompts(prompts), readout, edits, reuse, batch_size)
    totals = _score_rows(
        model, as_prompts(prompts), readout, {0: edits}, None, reuse, batch_size, with_mass=False
    )
    return totals[0, :, 0].clone()


def measure(
    model: Model,
    prompts: Prompts,
    readout: Readout,
    edits: Edits = (),
    *,
    reuse: bool = True,
    batch_size: int | None = None,
) -> pd.DataFrame:
    """`score` as a table of `prompt`, `score`, the probability `mass` on the answers and labels.

    It has the index of a DataFrame of prompts, so that a column of it can be assigned to that. In
    low precision, rounding can move a difference of two of its scores by the column `noise_floor`.
    """
    require_model(model)
    prompt_list, labels, floor = as_prompts(prompts), labels_of(prompts), NoiseFloor(readout)
    require_fit(readout, prompts)
    totals = _score_rows(model, prompt_list, readout, {0: edits}, floor, reuse, batch_size)
    table = Scores([0], totals[..., 0], totals[..., 1]).table.drop(columns="condition")
    if (of_one := floor.of_mean(1)) is not None:
        table["noise_floor"] = of_one.numpy()
    if isinstance(prompts, pd.DataFrame):  # Its names are columns, and cannot be both.
        table.index = prompts.index.set_names([None] * prompts.index.nlevels)
    return with_labels(table, labels, "prompt")


def sweep(
    model: Model,
    prompts: Prompts,
    readout: Readout,
    conditions: Mapping[Any, Edits],
    *,
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> Scores:
    """Score every prompt under every condition, given as `{name: edits}`.

    Conditions share the image, the tokens before their edits and the layers under them. Include
    `[]` as the baseline, so that in low precision it is rounded as the others are. `groups`
    names the label that intervals are taken over; each group then counts once in a figure.
    Where the names are named tuples, the table has a column for each of their fields.
    """
    require_model(model)
    prompt_list, labels = as_prompts(prompts), labels_of(prompts)
    groups_in(labels, groups)
    require_fit(readout, prompts)
    floor = NoiseFloor(readout)
    totals = _score_rows(model, prompt_list, readout, conditions, floor, reuse, batch_size)
    values, mass = totals[..., 0].clone(), totals[..., 1].clone()
    return Scores(list(conditions), values, mass, labels, groups, floor.value)


def logits(
    model: Model,
    prompts: Prompts,
    edits: Edits = (),
    at: At = "last",
    *,
    reuse: bool = True,
    batch_size: int | None = None,
) -> Any:
    """The fp32 logits with `edits` in force, on the CPU.

    They are `[prompt, vocab]` at one position, and otherwise a list of `[position, vocab]`.
    Outside `torch.no_grad()`, gradients flow to the tensors that a `transform` uses, and never to
    the model's weights. The other edits hold copies of theirs, so learn through a `transform`:

        edit = cm.transform("blocks.5.hook_resid_post", lambda h: h + vector.to(h.device))
        cross_entropy(cm.logits(model, prompts, edit), targets).backward()
    """
    edit_list, at = as_edits(edits), as_at(at)
    learns = torch.is_grad_enabled() and any(op.function for edit in edit_list for op in edit.ops)
    _require_no_copies(edit_list)

    def reader(prompt: Encoded) -> tuple[Sequence[int], Reduce]:
        require_reply_if_named(
            [at, *(edit.at for edit in edit_list if edit.at == "generated")], prompt
        )
        return prompt.positions(at), WholeLogits()

    with _no_autocast_cache():
        by_prompt = _per_prompt(
            model, prompts, edit_list, reader, reuse, batch_size, keeps_graph=learns
        )
    # Each is a view of its whole batch's.
    return (
        torch.cat(by_prompt)
        if is_single(at)
        else [prompt_logits.clone() for prompt_logits in by_prompt]
    )


def top_tokens(model: Model, prompts: Prompts, k: int = 5, edits: Edits = ()) -> pd.DataFrame:
    """The `k` likeliest tokens at the start of each answer: `prompt`, `token`, `probability`."""
    require_model(model)
    labels, k = labels_of(prompts), as_whole(k, "k", 1, model.anatomy.config.vocab_size)
    by_prompt = _per_prompt(model, prompts, edits, lambda p: ([len(p.ids) - 1], TopTokens(k)))
    table = pd.DataFrame(
        {"prompt": index, "token": token, "probability": probability}
        for index, (probabilities, ids) in enumerate(best.view(2, k) for best in by_prompt)
        for token, probability in zip(
            model.spell(ids.long().tolist()), probabilities.tolist(), strict=True
        )
    )
    return with_labels(table, labels, "prompt")


def token_loss(
    model: Model,
    prompts: Prompts,
    edits: Edits = (),
    *,
    reuse: bool = True,
    batch_size: int | None = None,
) -> list[Float[Tensor, " position"]]:
    """For each prompt, the loss on every token after its first; entry i is that of token i + 1.

    Image placeholders are tokens too: leave out `model.positions(prompt, "image")` if need be.
    """
    require_model(model)
    require_token_loss(model.anatomy)

    def reader(prompt: Encoded) -> tuple[range, Reduce]:
        # The last position is read too, so that a prompt of one token still has a read.
        targets = torch.tensor([*prompt.ids[1:], 0])
        return range(len(prompt.ids)), LogProbs(targets[:, None])

    by_prompt = _per_prompt(model, prompts, edits, reader, reuse, batch_size)
    return [-log_p[:-1, 0] for log_p in by_prompt]


def require_mass(model: Model, prompts: Prompts, readout: Readout, min_mass: float) -> float:
    """Stop unless the prompts put at least `min_mass` on the answers, on average; return that mean.

    Where they do not, a log-odds compares two things that the model was never going to say.
    """
    if not isinstance(readout, LogitDiff | LogProb | Choice):
        raise CredmechError(
            "require_mass needs a readout with answers, a LogitDiff, LogProb or Choice. "
            "Others have no probability mass."
        )
    require_fit(readout, prompts)
    prompt_list, min_mass = as_prompts(prompts), as_real(min_mass, "min_mass", 0)
    mass = measure(model, prompt_list, readout)["mass"]
    if mass.mean() < min_mass:
        top = top_tokens(model, prompt_list[int(mass.argmin())])
        shown = ", ".join(f"{row.token!r} ({row.probability:.2g})" for row in top.itertuples())
        raise CredmechError(
            f"The model puts a probability mass of only {mass.mean():.2g} on the answers, under "
            f"the minimum of {min_mass:g}. Its top tokens there are {shown}. For a random "
            "checkpoint, --min-mass 0 lifts this."
        )
    return float(mass.mean())


def score_conditions(
    prompt: Encoded,
    readings: Sequence[Reading],
    conditions: Callable[[int], list[list[PlacedEdit]]],
    floor: NoiseFloor | None,
) -> Job[Float[Tensor, "condition 2"]]:
    """A job for one prompt's score and mass under each of `conditions(length of the reply)`."""
    rows = [
        reading_row(prompt, reading, edits)
        for reading in readings
        for edits in conditions(len(reading.reply))
    ]
    if floor is None:
        return score_and_mass(readings, (yield rows))
    count = len(rows) // len(readings)
    baseline = [reading_row(prompt, reading) for reading in readings] if count > 1 else rows
    totals = score_and_mass(readings, (yield from floor.run_with_draws(rows, readings, baseline)))
    floor.add_scores(readings, totals[:, 0], lambda place: rows[place::count])
    return totals


def _score_rows(
    model: Model,
    prompts: list[Prompt],
    readout: Readout,
    conditions: Mapping[Any, Edits],
    floor: NoiseFloor | None,
    reuse: bool,
    batch_size: int | None,
    with_mass: bool = True,
) -> Float[Tensor, "condition prompt 2"]:
    """Each prompt's score and mass under each condition."""
    bound = bind_conditions(model, conditions, len(prompts))

    def job(engine: Engine, index: int, prompt: Encoded) -> Job[Float[Tensor, "condition 2"]]:
        readings = engine.readings(readout, prompt, index, len(prompts))
        readings = readings if with_mass else engine.without_mass(readings)

        def placed(reply: int) -> list[list[PlacedEdit]]:
            return [edits.place(prompt, index, reply) for edits in bound]

        return score_conditions(prompt, readings, placed, floor)

    return torch.stack(Work(model, job, prompts, reuse, batch_size).run(floor), 1)


def _score_with_graph(
    model: Model,
    prompts: list[Prompt],
    readout: Readout,
    edits: Edits,
    reuse: bool,
    batch_size: int | None,
) -> Float[Tensor, " prompt"]:
    require_differentiable(readout)
    edit_list = as_edits(edits)
    _require_no_copies(edit_list)

    def job(engine: Engine, index: int, prompt: Encoded) -> Job[Float[Tensor, ""]]:
        readings = engine.without_mass(engine.readings(readout, prompt, index, len(prompts)))
        outcomes = yield [
            with_graph(reading_row(prompt, reading, bound.place(prompt, index, len(reading.reply))))
            for reading in readings
        ]
        return score_and_mass(readings, outcomes)[0, 0]

    with _no_autocast_cache():
        bound = BoundEdits(model, edit_list, len(prompts), with_gradients=True)
        return torch.stack(Work(model, job, prompts, reuse, batch_size).run())


def require_differentiable(readout: Readout) -> None:
    """Raise for a readout that gives a fit nothing to follow."""
    if isinstance(readout, KL):
        raise CredmechError(
            "KL cannot be learned on. To keep a distribution as it is, use learn_edit's keep=, or "
            "take the KL of cm.logits yourself."
        )
    if isinstance(readout, Choice) and readout.score == "accuracy":
        raise CredmechError('An accuracy has no gradient. Use Choice(..., score="log_prob").')


def _require_no_copies(edits: Sequence[Edit]) -> None:
    if torch.is_grad_enabled() and (copies := [edit for edit in edits if edit.detached]):
        raise CredmechError(
            f"{copies[0]} holds a copy of a tensor that requires a gradient, and none would reach "
            "it. Learn it through transform(site, lambda h: h + vector), or build the edit from "
            "vector.detach()."
        )


def _per_prompt(
    model: Model,
    prompts: Prompts,
    edits: Edits,
    reader: Callable[[Encoded], tuple[Sequence[int], Reduce]],
    reuse: bool = True,
    batch_size: int | None = None,
    keeps_graph: bool = False,
) -> list[Float[Tensor, "read k"]]:
    """Run each prompt with no reply; `reader(prompt)` gives its reads and their reduction."""
    require_model(model)
    prompt_list = as_prompts(prompts)
    bound = BoundEdits(model, edits, len(prompt_list), with_gradients=keeps_graph)

    def job(engine: Engine, index: int, prompt: Encoded) -> Job[Tensor]:
        row = Row(prompt, (), bound.place(prompt, index, 0), (), *reader(prompt))
        (outcome,) = yield [with_graph(row) if keeps_graph else row]
        return outcome.value

    return Work(model, job, prompt_list, reuse, batch_size).run()


@contextmanager
def _no_autocast_cache() -> Iterator[None]:
    """A transform is first tried with no gradients. Autocast would keep the 16-bit copy that it
    made of a learnt tensor then, through which none can flow.
    """
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
