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
from credmech.edits.monitor import Gate
from credmech.engine import noise_title
from credmech.errors import CredmechError
from credmech.generation import replies
from credmech.generation.result import Judge
from credmech.model.core import Model
from credmech.positions import At, as_at
from credmech.prompts import Prompts
from credmech.prompts.labels import groups_in, with_labels
from credmech.readouts import KL, Readout
from credmech.results import Result
from credmech.scoring import Edits, Scores, sweep
from credmech.sites import Site

DirectionsByLayer = Direction | Iterable[Direction] | Mapping[str, Direction]


@dataclass(frozen=True, eq=False)
class DirectionSweep(Result, kind="direction_sweep"):
    """`table` has a row for each layer, strength and prompt: `score`, `baseline`, `mass`, labels.

    `change` is the mean of score − baseline. In low precision, rounding can move it by
    `noise_floor`. An ablation has the one strength 1. A direction of length 0 cannot be swept: its
    layer is NaN in `change`, and has no rows in `table`. With `keep=`, `damage` is each cell's KL
    on that text, in nats a token.
    """

    table: pd.DataFrame
    change: Float[Tensor, "layer strength"]
    labels: pd.DataFrame | None = None
    groups: str | None = None
    noise_floor: float | None = None
    damage: Float[Tensor, "layer strength"] | None = None

    def plot(self) -> go.Figure:
        """The change with its t interval over prompts or `groups`: by layer, or by strength.

        With `keep=`, it is drawn against the damage, in a colour for each layer.
        """
        rows = self.table.assign(change=self.table["score"] - self.table["baseline"])
        wide = rows.pivot(index="prompt", columns=["layer", "strength"], values="change")
        band = stats.t_band(wide.to_numpy(), groups=groups_in(self.labels, self.groups))
        points = wide.columns.to_frame(index=False).join(band.table)
        if self.damage is not None:
            return self._plot_against_damage(points)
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

    def _plot_against_damage(self, points: pd.DataFrame) -> go.Figure:
        damage = self.table.groupby(["layer", "strength"], as_index=False)["damage"].first()
        points = points.merge(damage)
        points["line"] = [f"layer {layer}" for layer in points["layer"]]
        points["label"] = [f"{strength:g}" for strength in points["strength"]]
        title = noise_title("Effect of steering against its damage, by strength", self.noise_floor)
        x_title = "KL on ordinary text, in nats a token"
        return plots.scatter(
            points,
            "damage",
            "estimate",
            "line",
            "low",
            "high",
            title,
            x_title,
            "Change in score",
            reference=0,
            label="label",
        )


def sweep_steering(
    model: Model,
    prompts: Prompts,
    readout: Readout | None,
    directions: DirectionsByLayer,
    strengths: Iterable[float],
    at: At = "all",
    *,
    relative: bool = False,
    when: Gate | None = None,
    judge: Judge | None = None,
    keep: Prompts | None = None,
    max_new_tokens: int | None = None,
    seed: int | None = None,
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> DirectionSweep:
    """Steer along each direction (one a layer, as from `diff_of_means`) at each strength.

    Args:
        judge: With None for the readout, a function from a `Reply` to a number. `max_new_tokens`
            and `seed` are then as in `replies`, and the table has each reply's `text` and
            `finished`.
        keep: Ordinary text, which steering should leave as it is. The result's `damage` is its
            mean `KL(at="all")` when all its tokens are steered.
    """
    alphas, at = list(dict.fromkeys(as_reals(strengths, "strengths"))), as_at(at)
    if (readout is None) == (judge is None):
        raise CredmechError("Give a readout, or else None for it and a judge=.")
    decoding = {"max_new_tokens": max_new_tokens, "seed": seed}
    decoding = {name: value for name, value in decoding.items() if value is not None}
    if decoding and judge is None:
        raise CredmechError(f"{min(decoding)}= is for the replies that a judge= reads.")
    grid = _Grid(_one_per_layer(directions), alphas)
    edits = grid.conditions(partial(steer, at=at, relative=relative, when=when))
    options: dict[str, Any] = {"reuse": reuse, "batch_size": batch_size}
    damage = None
    if keep is not None:
        everywhere = grid.conditions(partial(steer, relative=relative, when=when))
        damage = grid.means(sweep(model, keep, KL(at="all"), everywhere, **options).values[1:])
    if readout is not None:
        try:
            scores = sweep(model, prompts, readout, edits, groups=groups, **options)
        except AttributeError as error:
            error.add_note(
                "A function readout is given logits. Pass a function of replies as judge=."
            )
            raise
        return grid.result(scores, damage)
    options |= decoding
    judged = replies(model, prompts, edits, judge=judge, groups=groups, **options)
    assert judged.scores is not None
    values = judged.scores.float()
    scores = Scores(list(edits), values, values * torch.nan, judged.labels, groups)
    return grid.result(scores, damage, judged.table[["text", "finished"]])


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
    at, grid = as_at(at), _Grid(_one_per_layer(directions), [1.0])
    edits = grid.conditions(lambda direction, _: ablate(direction, at, to=to))
    return grid.result(
        sweep(model, prompts, readout, edits, groups=groups, reuse=reuse, batch_size=batch_size)
    )


def _one_per_layer(directions: DirectionsByLayer) -> list[Direction]:
    values = directions.values() if isinstance(directions, Mapping) else directions
    listed = as_list(values, "directions")
    is_directions = listed and all(isinstance(direction, Direction) for direction in listed)
    if not is_directions or len({direction.layer for direction in listed}) < len(listed):
        raise CredmechError("A sweep takes one direction a layer; for anything else, use `sweep`.")
    if len({Site.parse(direction.site).in_encoder for direction in listed}) > 1:
        raise CredmechError("The image encoder and the decoder have their own layers: sweep each.")
    # A difference of means is 0 before the first block if all prompts end in the same token.
    if not any(direction.norm for direction in listed):
        raise CredmechError("Every direction has length 0, so there is nothing to sweep.")
    if skipped := [direction.site for direction in listed if not direction.norm]:
        warnings.warn(f"Not swept, as their directions have length 0: {skipped}.", stacklevel=3)
    return listed


@dataclass(frozen=True)
class _Grid:
    """Layers by strengths. Its conditions are the baseline, and then one for each cell."""

    directions: list[Direction]
    strengths: list[float]

    def conditions(self, edit: Callable[[Direction, float], Edit]) -> dict[Any, Edits]:
        swept = [direction for direction in self.directions if direction.norm]
        return {None: []} | {(d.layer, s): edit(d, s) for d in swept for s in self.strengths}

    def means(self, values: Float[Tensor, "cell prompt"]) -> Float[Tensor, "layer strength"]:
        means = torch.full([len(self.directions), len(self.strengths)], torch.nan)
        by_layer = values.mean(1, dtype=torch.float64).float().reshape(-1, len(self.strengths))
        means[[direction.norm > 0 for direction in self.directions]] = by_layer
        return means

    def result(
        self,
        scores: Scores,
        damage: Float[Tensor, "layer strength"] | None = None,
        texts: pd.DataFrame | None = None,
    ) -> DirectionSweep:
        baseline, values = scores.values[0], scores.values[1:]
        cells: list[Any] = scores.conditions[1:]
        rows = [(*cell, prompt) for cell in cells for prompt in range(len(baseline))]
        table = pd.DataFrame(rows, columns=["layer", "strength", "prompt"]).assign(
            score=values.flatten().numpy(),
            baseline=baseline.repeat(len(values)).numpy(),
            mass=scores.mass[1:].flatten().numpy(),
        )
        if damage is not None:
            swept = damage[[direction.norm > 0 for direction in self.directions]]
            table["damage"] = swept.flatten().repeat_interleave(len(baseline)).numpy()
        if texts is not None:
            table = table.join(texts[len(baseline) :].reset_index(drop=True))
        table, change = with_labels(table, scores.labels, "prompt"), self.means(values - baseline)
        return DirectionSweep(
            table, change, scores.labels, scores.groups, scores.noise_floor, damage
        )
