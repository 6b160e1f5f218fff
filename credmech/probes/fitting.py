"""Nested cross-validation of ridge regression, which all probes use.

One eigendecomposition for each training set serves every penalty and every target. A probe makes
thousands of fits, and scikit-learn, whose predictions these equal, would take minutes over them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import scipy.stats
from jaxtyping import Bool, Float, Int

# Multiplied by the number of features, which is the mean squared norm of a standardised row.
PENALTIES = np.logspace(-4, 3, 15)
MAX_INNER_FOLDS = 10


@dataclass(frozen=True)
class Fold:
    """One outer fold: which rows were held out, and the fit's prediction for every row."""

    held_out: Bool[np.ndarray, " row"]
    predictions: Float[np.ndarray, "row task output"]


def assign_folds(
    codes: Int[np.ndarray, " row"], max_folds: int, seed: int
) -> Int[np.ndarray, " row"]:
    """Make each group a fold, or deal whole groups into `max_folds` if there are more."""
    n_groups = codes.max() + 1
    if n_groups <= max_folds:
        return codes
    return np.random.default_rng(seed).permutation(n_groups)[codes] % max_folds


def folds_of_whole_groups(
    classes: Int[np.ndarray, " row"],
    codes: Int[np.ndarray, " row"],
    max_folds: int,
    rng: np.random.Generator,
) -> Int[np.ndarray, " row"]:
    """Deal whole groups into folds, so that a fold holds out one group of each class.

    Holding out a single group would make its class the rarer one in training. The probe is then
    biased against the right answer, and scores far below chance where there is no signal.
    """
    counts = pd.crosstab(codes, classes).to_numpy()
    n_folds = np.clip((counts > 0).sum(0).min(), 3, max_folds)
    return (np.lexsort((rng.random(len(counts)), counts.argmax(1))).argsort() % n_folds)[codes]


def cross_validate(
    x: Float[np.ndarray, "row d"],
    y: Float[np.ndarray, "row task output"],
    folds: Int[np.ndarray, " row"],
) -> Iterator[Fold]:
    """Hold out each fold in turn, choosing each task's penalty by holding out the other folds."""
    all_folds = np.unique(folds).tolist()

    # The fit without folds i and j serves twice: for i's choice of penalty, and for j's.
    @cache
    def errors_without(left_out: frozenset[int]) -> dict[int, Float[np.ndarray, "penalty task"]]:
        is_out = np.isin(folds, list(left_out))
        squares = ((ridge_path(x[~is_out], y[~is_out], x[is_out]) - y[is_out]) ** 2).sum(3)
        return {fold: squares[:, folds[is_out] == fold].sum(1) for fold in left_out}

    for fold in all_folds:
        others = [other for other in all_folds if other != fold]
        error = np.zeros((len(PENALTIES), y.shape[1]))
        for first in range(min(len(others), MAX_INNER_FOLDS)):
            inner = others[first::MAX_INNER_FOLDS]
            errors = errors_without(frozenset([fold, *inner]))
            error += sum(errors[inner_fold] for inner_fold in inner)
        train = folds != fold
        chosen = ridge_path(x[train], y[train], x)[error.argmin(0), :, np.arange(y.shape[1])]
        yield Fold(~train, chosen.swapaxes(0, 1))


def ridge_path(
    x: Float[np.ndarray, "row d"],
    y: Float[np.ndarray, "row task output"],
    x_new: Float[np.ndarray, "new d"],
) -> Float[np.ndarray, "penalty new task output"]:
    """Standardise by `x` alone, fit `y` at every penalty, and predict for `x_new`."""
    x, mean, scale = standardised(x)
    x_new = (x_new - mean) * scale
    targets = (y - y.mean(0)).reshape(len(y), -1)
    if len(x) <= x.shape[1]:
        values, vectors = np.linalg.eigh(x @ x.T)
        left, right = x_new @ x.T @ vectors, vectors.T @ targets
    else:
        values, vectors = np.linalg.eigh(x.T @ x)
        left, right = x_new @ vectors, vectors.T @ (x.T @ targets)
    shrunk = right / (values[:, None] + PENALTIES[:, None, None] * x.shape[1])
    return (left @ shrunk).reshape(len(PENALTIES), len(x_new), *y.shape[1:]) + y.mean(0)


def standardised(
    x: Float[np.ndarray, "row d"],
) -> tuple[Float[np.ndarray, "row d"], Float[np.ndarray, " d"], Float[np.ndarray, " d"]]:
    """(x − mean) × scale, which has a standard deviation of 1, with that mean and scale."""
    mean = x.mean(0)
    x = x - mean
    spread = np.sqrt(np.einsum("nd,nd->d", x, x) / len(x))
    # A feature that varies only by float32 rounding must not be scaled up into a signal.
    scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-6 * np.abs(mean))
    x *= scale
    return x, mean, scale


def jackknife(
    statistic: Callable[[Bool[np.ndarray, " row"]], float],
    folds: Int[np.ndarray, " row"],
    n_fits: int | None = None,
) -> tuple[float, float, float]:
    """A statistic of a mask of rows, on all rows, with a 95% t interval from leaving out each fold.

    The bounds are NaN if all folds give the same value. `n_fits` allows for scores from that
    many fits that share training rows: for k, Nadeau and Bengio (2003) take 1/k + 1/(k − 1) of
    their variance in place of 1/k, and k − 1 degrees of freedom.
    """
    with np.errstate(all="ignore"):
        estimate = statistic(np.ones(len(folds), dtype=bool))
        partial = np.array([statistic(folds != fold) for fold in np.unique(folds)])
        error = np.sqrt((len(partial) - 1) * partial.var())
    error *= np.sqrt(1 + n_fits / (n_fits - 1)) if n_fits else 1
    half = (
        scipy.stats.t.ppf(0.975, (n_fits or len(partial)) - 1) * error if error > 1e-12 else np.nan
    )
    return float(estimate), float(estimate - half), float(estimate + half)
