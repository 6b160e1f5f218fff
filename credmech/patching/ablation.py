"""Zero and mean ablation over a grid of layers, positions and heads."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from credmech.activation_cache import require_same_shape
from credmech.activations.caching import mean_activations
from credmech.activations.streaming import iter_cache
from credmech.arguments import Indices
from credmech.engine import BoundEdits, Engine, Job, NoiseFloor, Work, require_model
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.patching.axes import each_position
from credmech.patching.grid import (
    GridScores,
    PatchGrid,
    PatchMethod,
    PatchTarget,
    is_each,
    require_reply,
    result_of,
)
from credmech.patching.result import PatchResult
from credmech.positions import At, as_at, is_single
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.labels import groups_in, labels_of
from credmech.readouts import Readout, require_fit
from credmech.scoring import Edits
from credmech.sites import Site


def knock_out(
    model: Model,
    prompts: Prompts,
    readout: Readout,
    site: str = "resid_post",
    at: At = "last",
    *,
    to: Literal["mean", "zero"] = "mean",
    reference: Prompts | None = None,
    within: At = "all",
    layers: Indices = None,
    window: int = 1,
    heads: Indices = None,
    neurons: Indices = None,
    edits: Edits = (),
    method: PatchMethod = "exact",
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> PatchResult:
    """Mean or zero ablation over the same grids as `patch`. Read `.effect`: there is no donor.

    The mean is over the `reference` prompts, by default the prompts themselves, without `edits`.
    With `at="each"` every position has its own; otherwise it is one vector, over the positions
    that `at` names. The other arguments are those of `patch`.
    """
    require_model(model)
    recipients, labels = as_prompts(prompts), labels_of(prompts)
    groups_in(labels, groups)
    require_fit(readout, prompts)
    at, within = as_at(at), as_at(within)
    references = recipients if reference is None else as_prompts(reference)
    if to not in ("mean", "zero"):
        raise CredmechError(f'to must be "mean" or "zero", not {to!r}.')
    if to == "zero" and reference is not None:
        raise CredmechError('reference= gives a mean, so leave it out with to="zero".')
    if to == "mean" and reference is None and len(recipients) < 2:
        raise CredmechError("The mean of one prompt is the prompt itself. Give reference= prompts.")
    grid = PatchGrid.of(model, site, layers, window, method, heads, neurons)
    bound_edits, floor, first = (
        BoundEdits(model, edits, len(recipients)),
        NoiseFloor(readout),
        grid.sites[0],
    )
    axis = (
        each_position(model, first, recipients[0], "prompt", within)
        if is_each(at, within)
        else None
    )
    patched_at = within if axis else at
    has_keys = to == "mean" and first.spec.by_key
    if has_keys and not axis and not is_single(at):
        raise CredmechError(
            f"Each query sees other keys, so {first.kind} has no mean over positions. Name one "
            'position, or use at="each".'
        )
    if to == "zero":
        fill = {site: torch.zeros(1, _n_units(model, site, grid.unit)) for site in grid.sites}
    elif axis:
        fill = _means_by_position(
            model, references, grid.sites, patched_at, len(axis.steps), reuse, batch_size
        )
    else:
        means = mean_activations(
            model, references, grid.sites, at, reuse=reuse, batch_size=batch_size
        )
        fill = {written: means[written] for written in grid.sites}

    def job(engine: Engine, index: int, prompt: Encoded) -> Job[GridScores]:
        axis_groups = axis.groups(prompt) if axis else None
        length = prompt.n_keys(first)
        if has_keys and length != fill[first].shape[-1]:
            raise CredmechError(
                f"The mean of {first.kind} has {fill[first].shape[-1]} keys, and {prompt.label} "
                f"has {length} positions."
            )
        targets = []
        readings = engine.readings(readout, prompt, index, len(recipients))
        require_reply(prompt, readings, patched_at)
        readings = engine.without_mass(readings) if grid.method == "gradient" else readings
        for reading in readings:
            reply_length = len(reading.reply)
            positions = prompt.positions_in(first, patched_at, 0 if axis else reply_length)
            values = {s: v.expand(len(positions), *v.shape[1:]) for s, v in fill.items()}
            position_groups = axis_groups or [list(range(len(positions)))]
            placed = bound_edits.place(prompt, index, reply_length)
            targets.append(
                PatchTarget(
                    prompt,
                    reading,
                    positions,
                    values,
                    position_groups,
                    placed,
                    is_zero=to == "zero",
                )
            )
        measured = yield from grid.measure(targets, floor)
        grid.update_noise_floor(floor, targets, measured)
        return measured

    measured = Work(model, job, recipients, reuse, batch_size).run(floor)
    return replace(
        result_of(grid, measured, axis),
        undefined="transfer is undefined: an ablation has no donor, so read `effect`",
        pair_labels=labels,
        groups=groups,
        noise_floor=floor.value,
    )


def _n_units(model: Model, site: Site, unit: str | None) -> int:
    """The length of a grid's axis of heads or neurons at a site."""
    if unit == "neuron":
        with model.anatomy.locked():
            return model.anatomy.example(site).shape[1]
    return model.n_heads(site) if unit else 1


def _means_by_position(
    model: Model,
    prompts: list[Prompt],
    sites: list[Site],
    at: At,
    length: int,
    reuse: bool,
    batch_size: int | None,
) -> dict[Site, Tensor]:
    sums: dict[Site, Tensor] = {}
    for item in iter_cache(model, prompts, sites, at, reuse=reuse, batch_size=batch_size):
        if len(item.positions) != length:
            raise CredmechError(
                f'at="each" needs equal lengths: reference prompt {item.index} has '
                f"{len(item.positions)} tokens, and prompt 0 has {length}."
            )
        for site in sites:
            value = item.values[site.name].double()
            require_same_shape(sums.get(site, value), value)
            sums[site] = sums.get(site, 0) + value
    return {site: (total / len(prompts)).float() for site, total in sums.items()}
