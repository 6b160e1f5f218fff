"""Steer or ablate at each layer and strength, and see what it does to a readout."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from credmech import plots, stats
from credmech.arguments import as_list, as_reals
from credmech.edits import Direction, Edit
from credmech.edits.build import Mean, ablate, steer
from credmech.engine import noise_title
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.positions import At, as_at
from credmech.prompts import Prompts
from credmech.prompts.labels import groups_in, with_labels
from credmech.readouts import Readout
from credmech.results import Result
from credmech.scoring import Edits, sweep
from credmech.sites import Site

DirectionsByLayer = Direction | Iterable[Direction] | Mapping[str, Direction]


@dataclass(frozen=True, eq=False)
class DirectionSweep(Result, kind="direction_sweep"):
    """`table` has a row for each layer, strength and prompt: `score`, `baseline`, `mass`, labels.

    `change` is the mean of score − baseline. In low precision, rounding can move it by
    `noise_floor`. An ablation has the one strength 1. A direction of length 0 cannot be swept: its
    layer is NaN in `change`, and has no rows in `table`.
    """

    table: pd.DataFrame
    change: Float[Tensor, "layer strength"]
    labels: pd.DataFrame | None = None
    groups: str | None = None
    noise_floor: float | None = None

    def plot(self) -> go.Figure:
        """The change with its t interval over prompts or `groups`: by layer, or by strength."""
        rows = self.table.assign(change=self.table["score"] - self.table["baseline"])
        wide = rows.pivot(index="prompt", columns=["layer", "strength"], values="change")
        band = stats.t_band(wide.to_numpy(), groups=groups_in(self.labels, self.groups))
        points = wide.columns.to_frame(index=False).join(band.table)
        x, other = ("layer", "strength") if len(self.change) > 1 else ("strength", "layer")
        strengths = set(points["strength"])
        if x == "strength" and min(strengths) < 0 < max(strengths) and 0 not in strengths:
            # A line from a negative to a positive strength must pass through no change at 0.
            at_zero = points[:1].assign(strength=0.0, estimate=0.0, low=0.0, high=0.0)
            points = pd.concat([points, at_zero], ignore_index=True)
        points["line"] = [f"{other} {value:g}" for value in points[other]]
        color = "line" if points[other].nunique() > 1 else None
        where = "in each layer" if x == "layer" else f"in layer {points['layer'][0]}"
        title = noise_title(f"Effect of the edit {where}", self.noise_floor)
        return plots.curves(
            points, x, "estimate", color, "low", "high", title, x.capitalize(), "Change in score", 0
        )


def sweep_steering(
    model: Model,
    prompts: Prompts,
    readout: Readout,
    directions: DirectionsByLayer,
    strengths: Iterable[float],
    at: At = "all",
    *,
    relative: bool = False,
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> DirectionSweep:
    """Steer along each direction (one a layer, as from `diff_of_means`) at each strength."""
    alphas, at = list(dict.fromkeys(as_reals(strengths, "strengths"))), as_at(at)
    edit = partial(steer, at=at, relative=relative)
    return _sweep(model, prompts, readout, directions, alphas, edit, groups, reuse, batch_size)


def sweep_ablation(
    model: Model,
    prompts: Prompts,
    readout: Readout,
    directions: DirectionsByLayer,
    at: At = "all",
    *,
    to: Mean | None = None,
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> DirectionSweep:
    """Ablate each direction (one a layer) at its own site, to 0 or to the mean of `to`."""
    at = as_at(at)

    def edit(direction: Direction, _: float) -> Edit:
        return ablate(direction, at, to=to)

    return _sweep(model, prompts, readout, directions, [1.0], edit, groups, reuse, batch_size)


def _one_per_layer(directions: DirectionsByLayer) -> list[Direction]:
    values = directions.values() if isinstance(directions, Mapping) else directions
    listed = as_list(values, "directions")
    is_directions = listed and all(isinstance(direction, Direction) for direction in listed)
    if not is_directions or len({direction.layer for direction in listed}) < len(listed):
        raise CredmechError("A sweep takes one direction a layer; for anything else, use `sweep`.")
    if len({Site.parse(direction.site).in_encoder for direction in listed}) > 1:
        raise CredmechError("The image encoder and the decoder have their own layers: sweep each.")
    return listed


def _sweep(
    model: Model,
    prompts: Prompts,
    readout: Readout,
    directions: DirectionsByLayer,
    strengths: list[float],
    edit: Callable[[Direction, float], Edit],
    groups: str | None,
    reuse: bool,
    batch_size: int | None,
) -> DirectionSweep:
    by_layer = _one_per_layer(directions)
    # A difference of means is 0 before the first block if all prompts end in the same token.
    swept = [direction for direction in by_layer if direction.norm]
    if not swept:
        raise CredmechError("Every direction has length 0, so there is nothing to sweep.")
    edits = {(d.layer, alpha): edit(d, alpha) for d in swept for alpha in strengths}
    if skipped := [direction.site for direction in by_layer if not direction.norm]:
        warnings.warn(f"Not swept, as their directions have length 0: {skipped}.", stacklevel=3)
    conditions: dict[Any, Edits] = {None: [], **edits}
    scores = sweep(
        model, prompts, readout, conditions, groups=groups, reuse=reuse, batch_size=batch_size
    )
    baseline, values = scores.values[0], scores.values[1:]
    rows = [(*key, prompt) for key in edits for prompt in range(len(baseline))]
    table = pd.DataFrame(rows, columns=["layer", "strength", "prompt"]).assign(
        score=values.flatten().numpy(),
        baseline=baseline.repeat(len(values)).numpy(),
        mass=scores.mass[1:].flatten().numpy(),
    )
    means = (values - baseline).mean(1, dtype=torch.float64).float()
    change = torch.full([len(by_layer), len(strengths)], torch.nan)
    change[[direction.norm > 0 for direction in by_layer]] = means.reshape(len(swept), -1)
    table = with_labels(table, scores.labels, "prompt")
    return DirectionSweep(table, change, scores.labels, scores.groups, scores.noise_floor)
