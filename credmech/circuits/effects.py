"""What `direct_effects` returns."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor

from credmech import plots, stats
from credmech.arguments import as_whole
from credmech.patching.titles import describe_site
from credmech.prompts.labels import groups_in, with_labels
from credmech.results import Result
from credmech.stats.samples import mean_of_groups

_UNITS = {"z": "head", "post": "neuron"}
_PART_NAMES = {"z": "heads", "post": "neurons", "attn_out": "attention", "mlp_out": "mlp"}
_NEURONS_SHOWN = 20


@dataclass(frozen=True, eq=False, repr=False)
class DirectEffects(Result, kind="direct_effects"):
    """What each part adds to each prompt's `score`, in the readout's units.

    Args:
        values: The effect of each head, neuron or layer. A head that its layer lacks is NaN.
        others: The rest of the score: the embedding, the other kind of branch, and all biases.
        groups: The column of `labels` that intervals are taken over.
    """

    site: str
    values: Float[Tensor, "prompt layer *unit"]
    score: Float[Tensor, " prompt"]
    others: dict[str, Float[Tensor, " prompt"]]
    labels: pd.DataFrame | None = None
    groups: str | None = None

    def __repr__(self) -> str:
        grid = " x ".join(
            f"{n} {axis}s" for axis, n in zip(self._axes, self.effect.shape, strict=True)
        )
        return f"DirectEffects({self.site}, {len(self.score)} prompts, {grid})"

    @property
    def effect(self) -> Float[Tensor, "layer *unit"]:
        """The mean over prompts."""
        return self.values.mean(0, dtype=torch.float64).float()

    @property
    def parts(self) -> pd.DataFrame:
        """A row for each prompt, with the site's total and the `others`, which sum to `score`."""
        at_site = {_PART_NAMES[self.site]: self.values.flatten(1).nansum(1)}
        columns = {"prompt": torch.arange(len(self.score)), **at_site, **self.others}
        columns["score"] = self.score
        table = pd.DataFrame({name: values.numpy() for name, values in columns.items()})
        return with_labels(table, self.labels, "prompt")

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each prompt and cell, with its `effect` and labels."""
        steps = np.indices(self.values.shape).reshape(self.values.ndim, -1)
        table = pd.DataFrame(dict(zip(["prompt", *self._axes], steps, strict=True)))
        table = table.assign(effect=self.values.flatten().numpy()).dropna(ignore_index=True)
        return with_labels(table, self.labels, "prompt")

    @cached_property
    def cells(self) -> pd.DataFrame:
        """A row for each cell: its mean `value`, and a 95% t interval, `low` and `high`.

        With `groups`, each group counts once in both.
        """
        return self._cells(np.flatnonzero(~np.isnan(self._means)))

    def top(self, n: int = 10) -> pd.DataFrame:
        """The `n` rows of `cells` that lie furthest from 0. Confirm them on other prompts."""
        n = as_whole(n, "n", 1)
        order = np.argsort(-np.abs(self._means), kind="stable")
        return self._cells(order[~np.isnan(self._means[order])][:n])

    def plot(self, title: str | None = None) -> go.Figure:
        """A heatmap of heads, the largest neurons, or bars by layer."""
        what, quantity = describe_site(self.site, each_head=True), "Direct effect on the score"
        title = title or f"Direct effect of {what}\n(the mean score is {self.score.mean():z.3g})"
        if self.site == "z":
            values = self._means.reshape(self.effect.shape)
            return plots.heatmap(values, None, None, title, "Head", "Layer", quantity)
        if self.site == "post":
            top = self.top(_NEURONS_SHOWN)
            top["name"] = top["layer"].astype(str) + "." + top["neuron"].astype(str)
            return plots.dots(
                top, "name", "value", None, "low", "high", title, quantity, "Layer and neuron"
            )
        cells = self.cells
        return plots.bars(cells, "layer", "value", None, "low", "high", title, "Layer", quantity, 0)

    @property
    def _axes(self) -> list[str]:
        return ["layer", _UNITS[self.site]] if self.site in _UNITS else ["layer"]

    @cached_property
    def _means(self) -> Float[np.ndarray, " cell"]:
        return mean_of_groups(self.values.flatten(1).numpy(), groups_in(self.labels, self.groups))

    def _cells(self, chosen: Int[np.ndarray, " cell"]) -> pd.DataFrame:
        steps = np.unravel_index(chosen, self.values.shape[1:])
        values = self.values.flatten(1).numpy()[:, chosen]
        band = stats.t_band(values, groups=groups_in(self.labels, self.groups))
        table = pd.DataFrame(dict(zip(self._axes, steps, strict=True)))
        return table.assign(value=self._means[chosen], low=band.low, high=band.high)
