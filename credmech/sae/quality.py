"""How well an SAE reconstructs activations."""

import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from numpy.typing import ArrayLike

from credmech import plots
from credmech.activations.shuffling import prompt_of
from credmech.results import Result
from credmech.sae.coder import Coder
from credmech.sae.rows import Data, Mask, Rows, Spread
from credmech.sae.tokens import RowFilter, Which

if TYPE_CHECKING:
    from sae_lens import SAE


@dataclass(frozen=True, eq=False)
class Quality(Result, kind="quality"):
    """An SAE on some rows. An FVU is NaN where the rows do not vary.

    Attributes:
        fvu: Squared error over variance on the SAE's own tokens, with outliers left out of both.
        fvu_all: The same over all rows that were given. Outliers, such as the first token's huge
            activations, hold most of the variance, so this says little about the others.
        outliers: The share of all rows that are outliers.
        l0: The mean number of active features on the SAE's own tokens.
        unused: The share of features that fire on none of those.
        rows: How many those are.
    """

    fvu: float
    fvu_all: float
    outliers: float
    l0: float
    unused: float
    rows: int

    @property
    def table(self) -> pd.DataFrame:
        """One row, with a column for each attribute."""
        return pd.DataFrame([asdict(self)])

    def plot(self) -> go.Figure:
        """The measures that are shares, with L0 in the title."""
        shares = self.table[["fvu", "fvu_all", "outliers", "unused"]].melt(var_name="measure")
        title = f"L0 {self.l0:.3g} on {self.rows:,} rows"
        return plots.bars(shares, "measure", "value", title=title, y_title="share")


def evaluate_sae(sae: "SAE", x: Data, *, at: Which = None) -> Quality:
    """Measure any SAE on raw activations: a tensor, a cache or a store. Give it fresh ones.

    Only the SAE's own tokens count, as in `splice`, unless `at` is "all".
    """
    coder = Coder(sae)
    rows = coder.rows(x)
    everything, wanted = np.ones(len(rows.groups), dtype=bool), RowFilter(coder.metadata, rows, at)
    quality = quality_on(coder, rows, wanted, everything, rows.spread(everything, wanted.counts))
    wanted.require_any(quality.rows)
    return quality


def quality_on(
    coder: Coder,
    rows: Rows,
    wanted: RowFilter,
    prompts: Mask,
    spread: Spread,
    n_seen: ArrayLike = 0,
) -> Quality:
    """The quality on those prompts' rows, streamed and summed in float64.

    Each prompt's first `n_seen` rows count only among all rows.
    """
    first_new = rows.starts[:-1].copy()
    first_new[prompts] += np.asarray(n_seen)
    # Each sum is taken twice: over the ordinary rows, and over all.
    count, error, square = torch.zeros(3, 2, dtype=torch.float64)
    total = torch.zeros(2, rows.width, dtype=torch.float64)
    fires = torch.zeros(coder.d_sae, dtype=torch.int64)
    n_wanted = n_outliers = 0
    for numbers, x in rows.chunks(prompts):
        reconstruction, features = coder.reconstruct(x)
        centred = (x - spread.mean).double()
        distance = centred.norm(dim=1)
        is_new = torch.from_numpy(numbers >= first_new[prompt_of(rows.starts, numbers)])
        is_wanted, is_outlier = wanted.counts(numbers, x) & is_new, distance > spread.limit
        n_wanted, n_outliers = n_wanted + int(is_wanted.sum()), n_outliers + int(is_outlier.sum())
        counted = torch.stack([is_wanted & ~is_outlier, distance >= 0]).double()
        count += counted.sum(1)
        error += counted @ (reconstruction - x).double().square().sum(1)
        square += counted @ distance.square()
        total += counted @ centred
        features[~is_wanted.to(features.device)] = 0
        fires += features.count_nonzero(dim=0).cpu()
    variance = square - total.square().sum(1) / count
    fvu = torch.where(variance > 1e-9 * square, error / variance, math.nan)
    return Quality(
        fvu=float(fvu[0]),
        fvu_all=float(fvu[1]),
        outliers=float(n_outliers / count[1]),
        l0=float(fires.sum().double() / n_wanted),
        unused=float((fires == 0).double().mean()),
        rows=n_wanted,
    )
