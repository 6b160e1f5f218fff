"""The logit lens: the readout as it would stand if the model stopped after each layer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from credmech import plots, stats
from credmech.activations.streaming import Layers
from credmech.edits.ops import Replace
from credmech.engine import (
    Engine,
    Job,
    Placed,
    Row,
    Tap,
    Work,
    answer_positions,
    reading_row,
    require_model,
    total_of,
)
from credmech.model.core import Model
from credmech.model.encoding import Encoded
from credmech.prompts import Prompts, as_prompts
from credmech.prompts.labels import groups_in, labels_of, with_labels
from credmech.readouts import Readout
from credmech.results import Result
from credmech.scoring import Scores
from credmech.sites import Site


@dataclass(frozen=True, eq=False)
class Lens(Result, kind="lens"):
    """The readout at each layer's `resid_post`, through the model's own final norm and head."""

    layers: list[int]
    n_layers: int
    values: Float[Tensor, "layer prompt"]
    mass: Float[Tensor, "layer prompt"]
    labels: pd.DataFrame | None = None
    groups: str | None = None
    quantity = "score through the logit lens"

    @property
    def table(self) -> pd.DataFrame:
        """A row for each layer and prompt, with its `score`, `mass` and labels."""
        table = Scores(list(self.layers), self.values, self.mass).table
        return with_labels(table.rename(columns={"condition": "layer"}), self.labels, "prompt")

    def curve(self) -> pd.DataFrame:
        """`layer`, fractional `depth`, the mean `value`, and its t interval over prompts.

        With `groups`, the mean and the interval are over the groups' means.
        """
        band = stats.t_band(self.values.T.numpy(), groups=groups_in(self.labels, self.groups))
        layers = np.array(self.layers)
        columns = {"layer": layers, "depth": (layers + 1) / self.n_layers}
        value = band.estimate.astype(np.float32)
        return pd.DataFrame({**columns, "value": value, "low": band.low, "high": band.high})

    def plot(self, title: str | None = None) -> go.Figure:
        """The curve over layers."""
        return plots.curves(
            self.curve(), "layer", "value", None, "low", "high", title, None, self.quantity
        )


def logit_lens(
    model: Model,
    prompts: Prompts,
    readout: Readout,
    *,
    layers: Layers = None,
    groups: str | None = None,
    **options: Any,
) -> Lens:
    """Read `readout` from each layer's output.

    `groups` names the label that intervals are taken over. `options` are `reuse` and `batch_size`.
    """
    require_model(model)
    given, labels = as_prompts(prompts), labels_of(prompts)
    groups_in(labels, groups)
    sites = model.sites("resid_post", layers)
    last = Site("resid_post", model.n_layers - 1)

    def job(engine: Engine, index: int, prompt: Encoded) -> Job[Float[Tensor, "layer 2"]]:
        readings = engine.readings(readout, prompt, index, len(given))
        reads = [answer_positions(prompt, reading.reply) for reading in readings]
        states = yield [
            Row(prompt, reading.reply, taps=[Tap(site, at) for site in sites])
            for reading, at in zip(readings, reads, strict=True)
        ]
        outcomes = yield [
            reading_row(prompt, reading, [Placed(last, at, Replace(state))])
            for reading, at, outcome in zip(readings, reads, states, strict=True)
            for state in outcome.taps
        ]
        return total_of(readings, outcomes)

    totals = torch.stack(Work(model, job, given, rows=len(sites), **options).run(), 1)
    values, mass = totals.movedim(-1, 0).clone()
    return Lens([site.layer for site in sites], model.n_layers, values, mass, labels, groups)
