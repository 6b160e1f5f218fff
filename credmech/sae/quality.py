"""How well an SAE reconstructs activations."""

import math
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from numpy.typing import ArrayLike

from credmech import plots
from credmech.activations.shuffling import prompt_of
from credmech.results import Result
from credmech.sae.coder import SAE, Coder
from credmech.sae.rows import ActivationData, PromptMask, SiteRows, Spread
from credmech.sae.tokens import RowFilter, RowsAt, require_some_rows
from credmech.transfers import float64_device


@dataclass(frozen=True, eq=False)
class Quality(Result, kind="quality"):
    """An SAE's reconstruction quality. An FVU is NaN where the rows do not vary.

    Attributes:
        fvu: The fraction of variance unexplained on the SAE's own tokens, without outliers.
        fvu_all: The same over all rows that were given. Outliers, such as the first token's huge
            activations, hold most of the variance, so this says little about the others.
        outliers: The share of all rows that are outliers.
        l0: The mean number of active features on the SAE's own tokens.
        unused: The share of features that fire on none of those tokens.
        rows: The number of those tokens.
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
        names = ["FVU", "FVU with outliers", "outlier rows", "unused features"]
        shares = [self.fvu, self.fvu_all, self.outliers, self.unused]
        table = pd.DataFrame({"measure": names, "share": shares})
        title = f"SAE quality: L0 = {self.l0:.3g} on {self.rows:,} rows"
        return plots.dots(table, "measure", "share", title=title)


def evaluate_sae(
    sae: SAE, x: ActivationData, *, at: RowsAt = None, device: str | torch.device | None = None
) -> Quality:
    """Measure any SAE on raw activations: a tensor, a cache or a store. Use held-out data.

    Only the SAE's own tokens count, as in `splice`, unless `at` is "all". The work is done on
    `device`, by default a GPU if there is one.
    """
    coder = Coder(sae)
    rows = coder.rows(x)
    row_filter = RowFilter(coder.metadata, rows, at)
    spread = rows.spread(rows.all_prompts, row_filter.mask)
    quality = measure_quality(coder.on(device), rows, row_filter, rows.all_prompts, spread)
    require_some_rows(quality.rows)
    return quality


def measure_quality(
    coder: Coder,
    rows: SiteRows,
    row_filter: RowFilter,
    prompts: PromptMask,
    spread: Spread,
    n_seen: ArrayLike = 0,
) -> Quality:
    """The quality on those prompts' rows, streamed and summed in float64.

    Each prompt's first `n_seen` rows, which training saw, count only in `fvu_all` and `outliers`.
    """
    first_new = rows.starts[:-1].copy()
    first_new[prompts] += np.asarray(n_seen)
    device = float64_device(coder.device)
    # Each sum is taken twice: over the ordinary rows, and over all.
    count, error, square = torch.zeros(3, 2, dtype=torch.float64, device=device)
    total = torch.zeros(2, rows.width, dtype=torch.float64, device=device)
    fires = np.zeros(coder.d_sae, dtype=np.int64)
    mean, n_counted, n_outliers = spread.mean.to(device), 0, 0
    for numbers, x in rows.chunks(prompts):
        is_new = torch.from_numpy(numbers >= first_new[prompt_of(rows.starts, numbers)])
        is_counted, x = (row_filter.mask(numbers, x) & is_new).to(device), x.to(device)
        reconstruction, codes = coder.reconstruct(x)
        centred = (x - mean).double()
        distance = centred.norm(dim=1)
        is_outlier = distance > spread.limit
        n_counted += int(is_counted.sum())
        n_outliers += int(is_outlier.sum())
        weights = torch.stack([is_counted & ~is_outlier, distance >= 0]).double()
        count += weights.sum(1)
        error += weights @ (reconstruction - x).double().square().sum(1)
        square += weights @ distance.square()
        total += weights @ centred
        fires += codes.only(is_counted).counts().cpu().numpy()
    variance = square - total.square().sum(1) / count
    fvu = torch.where(variance > 1e-9 * square, error / variance, math.nan)
    return Quality(
        fvu=float(fvu[0]),
        fvu_all=float(fvu[1]),
        outliers=float(n_outliers / count[1]),
        l0=float(fires.sum() / n_counted) if n_counted else math.nan,
        unused=float((fires == 0).mean()),
        rows=n_counted,
    )
