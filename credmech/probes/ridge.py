"""The ridge probe: can a number be read from a layer, for groups that the probe never saw?"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from credmech.arguments import as_seed, as_whole
from credmech.errors import CredmechError
from credmech.probes.fitting import assign_folds, cross_validate, jackknife
from credmech.probes.inputs import ActivationsByName, load_sites, plot_by_site, with_layers
from credmech.prompts.labels import per_prompt_columns, with_labels
from credmech.results import Result
from credmech.stats.samples import Labels, as_sample, group_codes, is_constant

_R2 = "Held-out R²"


@dataclass(frozen=True, eq=False)
class RidgeProbe(Result, kind="ridge_probe"):
    """The result of `ridge_probe`.

    `table` has a row for each site: `site, layer, r2, low, high`. `predictions` has a row for each
    site and input row: `site, layer, row, fold, target, prediction`, all held out, and its labels.
    `layer` is missing for a site in no block, and for a name of your own.
    """

    table: pd.DataFrame
    predictions: pd.DataFrame

    def plot(self) -> go.Figure:
        """Draw held-out R² by layer or name. R² has no floor, so intervals are cut off at -1."""
        table = self.table
        figure = plot_by_site(table.assign(value=table["r2"], measure=""), "Ridge probe", _R2, 0)
        floor = min(0, table["r2"].min(), max(-1, table["low"].min()))
        axis = "yaxis" if figure.layout.yaxis.title.text == _R2 else "xaxis"
        return figure.update_layout({axis: {"range": [floor - 0.05, 1.05]}})


def ridge_probe(
    acts: ActivationsByName,
    target: ArrayLike | str,
    groups: Labels | str,
    *,
    max_folds: int = 20,
    seed: int = 0,
) -> RidgeProbe:
    """Predict `target` from each site of `acts`, leaving one group out at a time.

    `acts` is what `cache` gives, or a dict from any names to `[row, d]` tensors or arrays.
    Scaling and the penalty are fitted inside each fold, the penalty by leaving out groups again.
    R² is taken over all held-out predictions together, and is about 0 or below where nothing
    carries over to a new group. More than `max_folds` groups are dealt into that many folds, by
    `seed`. A str names a label of `acts`.
    """
    target, groups = per_prompt_columns(acts, target, groups)
    y, max_folds = as_sample(target, "target"), as_whole(max_folds, "max_folds", 3)
    folds = assign_folds(group_codes(groups, len(y)), max_folds, as_seed(seed))
    if folds.max() < 2:
        raise CredmechError(
            f"A probe needs at least 3 groups, not {folds.max() + 1}: one to score it, one to "
            "choose its penalty and one to fit it."
        )
    if is_constant(y):
        raise CredmechError("The target is the same in every row, so R² is undefined.")

    scores, predictions = [], []
    for site, x in load_sites(acts, len(y)):
        predicted = np.empty_like(y)
        for fold in cross_validate(x, y[:, None, None], folds):
            predicted[fold.held_out] = fold.predictions[fold.held_out, 0, 0]
        scores.append({"site": site} | held_out_r2(y, predicted, folds))
        rows = {"row": range(len(y)), "fold": folds, "target": y, "prediction": predicted}
        predictions.append(pd.DataFrame({"site": site} | rows))
    held_out = with_layers(pd.concat(predictions, ignore_index=True))
    labels = getattr(acts, "labels", None)
    if labels is not None and len(labels) != len(y):  # A store's rows can be tokens.
        labels = None
    return RidgeProbe(with_layers(pd.DataFrame(scores)), with_labels(held_out, labels, "row"))


def held_out_r2(
    y: Float[np.ndarray, " row"],
    predicted: Float[np.ndarray, " row"],
    folds: Int[np.ndarray, " row"],
    n_fits: int | None = None,
) -> dict[str, float]:
    """Take the interval on log(1 - R²), which is nearly symmetric and keeps R² below 1."""
    estimate, least, most = jackknife(
        lambda kept: np.log(np.mean((y - predicted)[kept] ** 2) / y[kept].var()), folds, n_fits
    )
    r2, low, high = 1 - np.exp([estimate, most, least])
    return {"r2": r2, "low": low, "high": high}
