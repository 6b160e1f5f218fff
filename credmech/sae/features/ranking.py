"""Rank features by their correlation with a readout, and check them on held-out groups."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, vstack
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from credmech import plots, stats
from credmech.activations.shuffling import RowNumbers, prompt_of
from credmech.arguments import as_list, as_real, as_seed, as_whole, unboxed
from credmech.errors import CredmechError
from credmech.prompts.labels import per_prompt_columns
from credmech.results import Result
from credmech.sae.coder import SAE, Coder
from credmech.sae.rows import ActivationData, PromptMask, SiteRows
from credmech.sae.tokens import EncodedRows, RowFilter, RowsAt
from credmech.stats.samples import as_sample

PromptMeans = Iterator[tuple[RowNumbers, csr_array]]
"""Some prompts' numbers, and their mean `[prompt, feature]` activations."""


@dataclass(frozen=True, eq=False)
class Ranking(Result, kind="ranking"):
    """Features by the size of their correlation with a readout, strongest first.

    Attributes:
        table: `feature`; `r` on the prompts that chose it; `r_held_out` on the others, NaN if it is
            constant there; `p_held_out`, one-sided, from permuting the held-out groups' means; and
            `fires`, the share of all prompts on which it is active.
        r2_held_out: R² on the held-out prompts of a ridge fit to the table's features.
        held_out: Which prompts were held out.
        activations: The table's features on every prompt.
    """

    table: pd.DataFrame
    r2_held_out: float
    held_out: PromptMask
    activations: Float[Tensor, "prompt feature"]

    def plot(self) -> go.Figure:
        """Each feature's correlation on the prompts that selected it, and on held-out ones."""
        table = self.table.rename(columns={"r": "selection", "r_held_out": "held out"})
        table["feature"] = [f"feature {number}" for number in table["feature"]]
        long = table.melt("feature", ["selection", "held out"], "prompts", "r")
        return plots.dots(long, "feature", "r", "prompts", x_title="Correlation with the readout")


def rank_features(
    sae: SAE,
    x: ActivationData,
    readout: ArrayLike | str,
    groups: ArrayLike | str | None = None,
    *,
    top: int = 20,
    held_out: float | Iterable[Any] = 0.5,
    seed: int = 0,
    at: RowsAt = None,
    device: str | torch.device | None = None,
) -> Ranking:
    """Rank features by their correlation with `readout`, one number per prompt as `score` gives.

    A prompt with several rows counts with its mean activation: on the SAE's own tokens, as in
    `splice`, unless `at` is "all". `held_out` is a share of the `groups`, drawn evenly from low to
    high readouts, or the labels of the groups to hold out.
    Among thousands of features some correlate by chance: believe `r_held_out`, not `r`.
    For `readout` and `groups`, a str names a label of `x`. The rows are encoded on `device`, by
    default a GPU if there is one.
    """
    readout, groups = per_prompt_columns(x, readout, groups)
    labels = None if groups is None else [*map(unboxed, as_list(groups, "groups", ordered=True))]
    top, seed, y = as_whole(top, "top", 1), as_seed(seed), as_sample(readout, "readout")
    coder = Coder(sae)
    rows = coder.rows(x, labels)
    if y.shape != rows.groups.shape:
        raise CredmechError(f"Give a readout for each of the {len(rows.groups)} prompts.")
    if isinstance(held_out, Iterable) and getattr(held_out, "shape", None) != ():
        test = _in_groups(rows.groups.tolist() if labels is None else labels, held_out)
    else:
        test = _stratified_split(
            rows.groups, y, as_real(held_out, "held_out", 0, 1, exclusive=True), seed
        )
    if min(test.sum(), (~test).sum()) < 3 or not (np.ptp(y[test]) and np.ptp(y[~test])):
        raise CredmechError(
            f"{(~test).sum()} prompts choose the features and {test.sum()} are held out. Each side "
            "needs at least 3, and a readout that varies."
        )

    row_filter, coder = RowFilter(coder.metadata, rows, at), coder.on(device)
    r = _correlations(_prompt_means(row_filter.encode(coder, ~test), rows), coder.d_sae, y, ~test)
    chosen = r.abs().nan_to_num(-1).argsort(descending=True, stable=True)
    chosen = chosen[: min(top, int(r.isfinite().sum()))]
    if not len(chosen):
        raise CredmechError("No feature of this SAE varies between these prompts.")
    prompt_means = _prompt_means(row_filter.encode(coder, features=chosen.tolist()), rows)
    acts = torch.from_numpy(np.concatenate([means.toarray() for _, means in prompt_means])).float()
    columns = acts.double().numpy()
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 4, 15)))
    ridge.fit(columns[~test], y[~test])
    checks = [
        _held_out_correlation(
            column[test], y[test], rows.groups[test], positive=bool(value > 0), seed=seed
        )
        for column, value in zip(columns.T, r[chosen], strict=True)
    ]
    table = pd.DataFrame({"feature": chosen.numpy(), "r": r[chosen].numpy()})
    table[["r_held_out", "p_held_out"]] = checks
    table["fires"] = (columns != 0).mean(0)
    return Ranking(table, float(r2_score(y[test], ridge.predict(columns[test]))), test, acts)


def _in_groups(labels: list[Any], held_out: Iterable[Any]) -> PromptMask:
    chosen = [unboxed(label) for label in as_list(held_out, "held_out")]
    # In Python, True is equal to the group 1.
    if not isinstance(labels[0], bool) and any(isinstance(label, bool) for label in chosen):
        raise CredmechError(
            "held_out takes the labels of groups, not True or False. For a mask, give "
            "groups=mask and held_out=[True]."
        )
    if unknown := [label for label in chosen if label not in labels]:
        raise CredmechError(f"held_out names {unknown[0]!r:.80}, which is none of the groups.")
    return pd.Series(labels).isin(chosen).to_numpy(copy=True)


def _stratified_split(labels: RowNumbers, y: np.ndarray, held_out: float, seed: int) -> PromptMask:
    ranked = pd.Series(y).groupby(labels, sort=False).mean().sort_values(kind="stable").index
    strata = np.array_split(
        ranked.to_numpy(), max(round(len(ranked) * min(held_out, 1 - held_out)), 1)
    )
    rng = np.random.default_rng(seed)
    drawn = np.isin(labels, [rng.choice(stratum) for stratum in strata])
    return drawn if held_out <= 0.5 else ~drawn


def _prompt_means(encoded: Iterator[EncodedRows], rows: SiteRows) -> PromptMeans:
    """Each prompt's mean features, in order. One that a chunk cuts is carried into the next."""
    carried: list[csr_array] = []
    n_carried = 0.0
    for numbers, counted, features in encoded:
        prompts, slots = np.unique(prompt_of(rows.starts, numbers), return_inverse=True)
        lengths = np.bincount(slots, counted.numpy())
        lengths[0] += n_carried
        slots = np.concatenate([np.zeros(len(carried), dtype=slots.dtype), slots])
        membership = csr_array((np.ones(len(slots)), (slots, np.arange(len(slots)))))
        sums = membership @ vstack([*carried, features], format="csr")
        is_cut = bool(numbers[-1] + 1 < rows.starts[prompts[-1] + 1])
        carried, n_carried = ([sums[[-1]]], lengths[-1]) if is_cut else ([], 0.0)
        sums.data /= np.repeat(lengths, np.diff(sums.indptr))
        n_whole = len(prompts) - is_cut
        yield prompts[:n_whole], sums[:n_whole]


def _correlations(
    prompt_means: PromptMeans, d_sae: int, y: np.ndarray, mask: PromptMask
) -> Float[Tensor, " d_sae"]:
    target, sums = (y - y[mask].mean()) / y[mask].std(), np.zeros((3, d_sae))
    for prompts, means in prompt_means:
        sums += [means.sum(0), means.power(2).sum(0), target[prompts] @ means]
    total, square, product = torch.from_numpy(sums)
    n = int(mask.sum())
    variance = square / n - (total / n) ** 2
    return torch.where(variance > 1e-10 * square / n, product / n / variance.sqrt(), torch.nan)


def _held_out_correlation(
    feature: np.ndarray, y: np.ndarray, groups: np.ndarray, positive: bool, seed: int
) -> tuple[float, float]:
    if not np.ptp(feature):
        return np.nan, np.nan
    side: Any = "greater" if positive else "less"
    test = stats.pearson(feature, y, groups=groups, alternative=side, draws=2000, seed=seed)
    return np.corrcoef(feature, y)[0, 1], test.p
