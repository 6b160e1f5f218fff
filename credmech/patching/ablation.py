"""Knock activations out, cell by cell, with zeros or a mean in place of a donor."""

from typing import Literal

import torch
from torch import Tensor

from credmech.activations.caching import mean_activations
from credmech.activations.streaming import Layers, iter_cache
from credmech.engine import Engine, Job, NoiseFloor, Work, require_model
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.encoding import Encoded
from credmech.patching.alignment import position_labels, require_same_count
from credmech.patching.grid import Grid, Measured, Target, result_of, run_exact, show_scores
from credmech.patching.result import PatchResult
from credmech.positions import At
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.labels import groups_in, labels_of
from credmech.readouts import Readout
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
    layers: Layers = None,
    window: int = 1,
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> PatchResult:
    """Mean or zero ablation over the same grids as `patch`. Read `.effect`: there is no donor.

    The mean is over the `reference` prompts, by default the prompts themselves. With `at="each"`
    every position has its own; otherwise it is one vector, over the positions that `at` names.
    `groups` names the label that intervals are taken over.
    """
    require_model(model)
    given, labels = as_prompts(prompts), labels_of(prompts)
    groups_in(labels, groups)
    others = given if reference is None else as_prompts(reference)
    if to not in ("mean", "zero") or (to == "zero" and reference is not None):
        raise CredmechError('to is "mean", with or without reference prompts, or "zero".')
    if to == "mean" and reference is None and len(given) < 2:
        raise CredmechError("One prompt is its own mean; give reference= prompts.")
    grid, floor = Grid.of(model, site, layers, window), NoiseFloor(readout)
    each, where = at == "each", "all" if at == "each" else at
    first = model.encoder.encode(given[0])
    if to == "zero":
        shapes = mean_activations(model, given[0], grid.sites, "last", reuse=reuse)
        fill = {each_site: torch.zeros_like(shapes[each_site]) for each_site in grid.sites}
    elif each:
        fill = _means_by_position(model, others, grid.sites, len(first.ids), reuse, batch_size)
    else:
        means = mean_activations(model, others, grid.sites, at, reuse=reuse, batch_size=batch_size)
        fill = {each_site: means[each_site] for each_site in grid.sites}

    def job(engine: Engine, index: int, prompt: Encoded) -> Job[Measured]:
        if each:
            require_same_count(model, first, prompt, where)
        targets = []
        for reading in engine.readings(readout, prompt, index, len(given)):
            positions = prompt.positions(where, 0 if each else len(reading.reply))
            values = {s: v.expand(len(positions), *v.shape[1:]) for s, v in fill.items()}
            ranks = range(len(positions))
            together = [[rank] for rank in ranks] if each else [list(ranks)]
            targets.append(Target(prompt, reading, positions, values, together))
        measured = yield from run_exact(grid, targets)
        show_scores(floor, grid, targets, measured)
        return measured

    measured = floor.run(Work(model, job, given, reuse, batch_size))
    steps = list(range(len(first.ids))) if each else []
    no_donor = torch.full([len(given)], torch.nan)
    return result_of(
        grid, model.n_layers, no_donor, measured, {"position": steps} if each else {},
        labels=position_labels(model, first, steps), pair_labels=labels, groups=groups,
        undefined="transfer is undefined: an ablation has no donor, so read `effect`",
        noise_floor=floor.value,
    )  # fmt: skip


def _means_by_position(
    model: Model,
    prompts: list[Prompt],
    sites: list[Site],
    length: int,
    reuse: bool,
    batch_size: int | None,
) -> dict[Site, Tensor]:
    sums: dict[Site, Tensor] = {}
    for item in iter_cache(model, prompts, sites, "all", reuse=reuse, batch_size=batch_size):
        if len(item.positions) != length:
            raise CredmechError(
                f'at="each" needs equal lengths: reference prompt {item.index} has '
                f"{len(item.positions)} tokens, and prompt 0 has {length}."
            )
        sums = {site: sums.get(site, 0) + item.values[site.name].double() for site in sites}
    return {site: (total / len(prompts)).float() for site, total in sums.items()}
