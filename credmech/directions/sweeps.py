"""Steer or ablate at each layer and strength, and see what it does to a readout."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from credmech import plots, stats
from credmech.edits import Direction, Edit, ablate, steer
from credmech.edits.build import Mean
from credmech.engine import noise_title
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.positions import At
from credmech.prompts import Prompts
from credmech.prompts.labels import groups_in, with_labels
from credmech.readouts import Readout
from credmech.results import Result
from credmech.scoring import sweep
from credmech.sites import Site

Directions = Direction | Iterable[Direction] | Mapping[str, Direction]


@dataclass(frozen=True, eq=False)
class DirectionSweep(Result, kind="direction_sweep"):
    """`table` has a row for each layer, strength and prompt: `score`, `baseline`, `mass`, labels.

    `change` is the mean of score − baseline. In low precision, rounding can move it by
    `noise_floor`. An ablation has the one strength 1.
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
        points["line"] = [f"{other} {value:g}" for value in points[other]]
        color = "line" if points[other].nunique() > 1 else None
        y_title = "change in score"
        title = noise_title(y_title, self.noise_floor)
        return plots.curves(points, x, "estimate", color, "low", "high", title, y_title=y_title)


def sweep_steering(
    model: Model,
    prompts: Prompts,
    readout: Readout,
    directions: Directions,
    strengths: Iterable[float],
    at: At = "all",
    *,
    relative: bool = False,
    **options: Any,
) -> DirectionSweep:
    """Steer along each direction (one a layer, as from `diff_of_means`) at each strength.

    `options` are those of `sweep`, such as `groups`.
    """
    alphas = list(dict.fromkeys(float(alpha) for alpha in strengths))
    if not alphas:
        raise CredmechError("No strengths were given.")
    edits = {
        (direction.layer, alpha): steer(direction, alpha, at, relative=relative)
        for direction in _one_a_layer(directions)
        for alpha in alphas
    }
    return _run(model, prompts, readout, edits, len(alphas), options)


def sweep_ablation(
    model: Model,
    prompts: Prompts,
    readout: Readout,
    directions: Directions,
    at: At = "all",
    *,
    to: Mean | None = None,
    **options: Any,
) -> DirectionSweep:
    """Ablate each direction (one a layer) at its own site, to 0 or to the mean of `to`.

    `options` are those of `sweep`, such as `groups`.
    """
    edits = {(d.layer, 1.0): ablate(d, at, to=to) for d in _one_a_layer(directions)}
    return _run(model, prompts, readout, edits, 1, options)


def _one_a_layer(directions: Directions) -> list[Direction]:
    given = directions.values() if isinstance(directions, Mapping) else directions
    found = [given] if isinstance(given, Direction) else list(given)
    if not found or len({direction.layer for direction in found}) < len(found):
        raise CredmechError("A sweep takes one direction a layer; for anything else, use `sweep`.")
    if len({Site.parse(direction.site).in_encoder for direction in found}) > 1:
        raise CredmechError("The image encoder and the decoder have their own layers: sweep each.")
    return found


def _run(
    model: Model,
    prompts: Prompts,
    readout: Readout,
    edits: dict[tuple[int, float], Edit],
    strengths: int,
    options: dict[str, Any],
) -> DirectionSweep:
    scores = sweep(model, prompts, readout, {None: [], **edits}, **options)
    baseline, values = scores.values[0], scores.values[1:]
    rows = [(*key, prompt) for key in edits for prompt in range(len(baseline))]
    table = pd.DataFrame(rows, columns=["layer", "strength", "prompt"]).assign(
        score=values.flatten().numpy(),
        baseline=baseline.repeat(len(values)).numpy(),
        mass=scores.mass[1:].flatten().numpy(),
    )
    change = (values - baseline).mean(1, dtype=torch.float64).float()
    table = with_labels(table, scores.labels, "prompt")
    by_layer = change.reshape(-1, strengths)
    return DirectionSweep(table, by_layer, scores.labels, scores.groups, scores.noise_floor)
