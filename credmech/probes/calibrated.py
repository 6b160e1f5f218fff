"""Fit a probe to keep, and calibrate it on groups that were held out.

The probe is a ridge regression, onto the target or onto its one-hot classes. For classes, its
held-out scores s then give logits a s + b, with a > 0, by Platt's (1999) method. That stays linear.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import scipy
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from credmech.activation_cache import SiteKey, site_named
from credmech.activations.store import ActivationStore
from credmech.arguments import as_list, as_seed
from credmech.edits.probe import Probe
from credmech.errors import CredmechError
from credmech.probes.fitting import (
    PENALTIES,
    assign_folds,
    folds_of_whole_groups,
    jackknife,
    ridge_path,
    standardised,
)
from credmech.probes.inputs import (
    ActivationsByName,
    as_matrix,
    names_by_depth,
    plot_by_site,
    with_layers,
)
from credmech.probes.ridge import held_out_r2
from credmech.prompts.labels import per_prompt_columns
from credmech.results import Result
from credmech.sites import Site
from credmech.stats.samples import Labels, as_sample, group_codes, is_constant

Scores = Float[np.ndarray, "row output"]

_FOLDS = 5
_JACKKNIFE_BLOCKS = 20
_LOG_SLOPES = (-10, 10)
"""The bounds of log a, for scores with a standard deviation of 1."""


class Probes(dict[str, Probe], Result, kind="probes"):
    """What `fit_probe` returns: a `Probe` for each site, as in `probes["resid_post", 12]`.

    `table` has a row for each site, with its held-out `r2` for a number, or `auroc` for classes,
    and that one's interval over groups, `low` to `high`. That is NaN where every group is perfect.
    """

    def __init__(self, probes: Mapping[str, Probe], table: pd.DataFrame) -> None:
        super().__init__(probes)
        self.table = table

    def __missing__(self, key: SiteKey) -> Probe:
        name = str(Site.of(*key) if isinstance(key, tuple) else site_named(str(key)))
        if name not in self:
            raise KeyError(f"There is no probe at {key!r}, only at {list(self)!r:.200}.")
        return self[name]

    def plot(self) -> go.Figure:
        """The held-out score by layer, with a line at chance."""
        name, title, chance = ("r2", "R²", 0) if "r2" in self.table else ("auroc", "AUROC", 0.5)
        table = self.table.assign(value=self.table[name], measure="")
        return plot_by_site(table, "Fitted probes", f"Held-out {title}", chance)

    def _fields(self) -> dict[str, Any]:
        probes = {name: probe._fields() for name, probe in self.items()}
        origins = [fields.pop("origin") for fields in probes.values()]
        return {"probes": probes, "origin": origins[0], "table": self.table}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        origin, saved = {"origin": fields["origin"]}, fields["probes"]
        return cls(
            {name: Probe._from_fields(saved[name] | origin) for name in saved}, fields["table"]
        )


def fit_probe(
    acts: ActivationsByName, target: Any, groups: Labels | str | None = None, *, seed: int = 0
) -> Probes:
    """Fit a linear probe at each site of `acts`, to use on other activations and in generation.

    A cache of one position, or with `pool="mean"`, gives a row for each prompt. Otherwise each
    token is a row. Five folds of whole groups choose the penalty, calibrate the probabilities and
    give the table's score. The probe is then fitted on all rows.

    Args:
        target: A value for each prompt, a list of values for each prompt's tokens, or the name of a
            label. Text, categories, booleans, and 0 and 1 are classes, in sorted order. Of two,
            the probe gives the probability of the second. Other numbers are predicted as such.
        groups: Which prompts are held out together; by default each is on its own.
    """
    seed = as_seed(seed)
    target, groups = per_prompt_columns(acts, target, groups)
    probes, scores = {}, []
    for name, key in names_by_depth(acts):
        site = Site.parse(name)
        rows, counts = _token_rows(acts, key, site)
        x = as_matrix(name, rows, sum(counts))
        task = _Task.of(target, groups, counts, seed)
        weight, bias, score = task.fit(x)
        class_axis = bias.shape  # Empty unless there are more than two classes.
        weight = weight.reshape(*class_axis, *rows.shape[1:])
        origin = getattr(acts, "origin", None)
        probes[site.name] = Probe(name, torch.tensor(weight), bias, origin, classes=task.classes)
        scores.append({"site": site.name} | score)
    return Probes(probes, with_layers(pd.DataFrame(scores)))


@dataclass(frozen=True)
class _Task:
    """What is predicted for each row, its fold, and its block in the jackknife."""

    y: Scores
    classes: tuple[Any, ...] | None
    folds: Int[np.ndarray, " row"]
    blocks: Int[np.ndarray, " row"]

    @classmethod
    def of(cls, target: Any, groups: Any, counts: list[int], seed: int) -> "_Task":
        values = _target_by_row(target, counts)
        codes = np.repeat(group_codes(groups, len(counts)), counts)
        if (n_groups := codes.max() + 1) < 3:
            raise CredmechError(f"A probe needs at least 3 groups or prompts, not {n_groups}.")
        blocks = assign_folds(codes, _JACKKNIFE_BLOCKS, seed)
        if pd.api.types.is_numeric_dtype(values) and not values.isin([0, 1]).all():
            if is_constant(y := as_sample(values, "target")):
                raise CredmechError("The target is the same in every row.")
            return cls(y[:, None], None, assign_folds(codes, _FOLDS, seed), blocks)
        categories = pd.Categorical(values).remove_unused_categories()
        classes, numbers = tuple(categories.categories.tolist()), np.array(categories.codes, int)
        if len(classes) < 2:
            raise CredmechError("The target is the same in every row.")
        folds = folds_of_whole_groups(numbers, codes, _FOLDS, np.random.default_rng(seed))
        if (spread := pd.Series(folds).groupby(numbers).nunique()).min() < 2:
            raise CredmechError(
                f"The class {classes[int(spread.argmin())]!r} occurs in too few groups or prompts "
                "to be learnt while some are held out."
            )
        return cls(np.eye(len(classes))[numbers], classes, folds, blocks)

    def fit(self, x: Float[np.ndarray, "row d"]) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
        """The weight and the bias for raw activations, and the held-out score."""
        from sklearn.linear_model import ridge_regression

        penalty, held_out = self._cross_validate(x)
        standard, mean, scale = standardised(x)
        centred = self.y - self.y.mean(0)
        weight = ridge_regression(standard, centred, penalty).reshape(-1, x.shape[1]) * scale
        if self.classes is None:
            score = held_out_r2(self.y[:, 0], held_out[:, 0], self.blocks, self.folds.max() + 1)
            return weight[0], self.y.mean() - weight[0] @ mean, score
        slope, intercepts = _platt(held_out, self.y)
        weight, bias = slope * weight, intercepts - slope * weight @ mean
        if len(self.classes) == 2:
            weight, bias = weight[1] - weight[0], bias[1] - bias[0]
        return weight, bias, self._auroc(held_out)

    def _cross_validate(self, x: Float[np.ndarray, "row d"]) -> tuple[float, Scores]:
        """The best penalty, and the held-out predictions under it."""
        paths = np.empty((len(PENALTIES), *self.y.shape))
        for fold in np.unique(self.folds):
            is_out = self.folds == fold
            y = self.y[~is_out]
            # A class that is rarer in training is commoner in the fold, which would bias a ranking.
            y = y if self.classes is None else y - y.mean(0) + self.y.mean(0)
            paths[:, is_out] = ridge_path(x[~is_out], y[:, None], x[is_out])[:, :, 0]
        best = int(((paths - self.y) ** 2).sum((1, 2)).argmin())
        centre = 0 if self.classes is None else self.y.mean(0)
        return PENALTIES[best] * x.shape[1], paths[best] - centre

    def _auroc(self, held_out: Scores) -> dict[str, float]:
        """Of each class against the others, averaged."""
        from sklearn.metrics import roc_auc_score

        def auroc(kept: Bool[np.ndarray, " row"]) -> float:
            has_all_classes = self.y[kept].any(0).all()
            return roc_auc_score(self.y[kept], held_out[kept]) if has_all_classes else np.nan

        estimates = np.clip(jackknife(auroc, self.blocks, n_fits=self.folds.max() + 1), 0, 1)
        return dict(zip(("auroc", "low", "high"), estimates, strict=True))


def _platt(scores: Scores, one_hot: Scores) -> tuple[float, Float[np.ndarray, " output"]]:
    """The likeliest a and b. With smoothed targets, separable classes have a finite slope."""
    n_classes, class_sizes = one_hot.shape[1], one_hot @ one_hot.sum(0)
    targets = (class_sizes[:, None] * one_hot + 1) / (class_sizes[:, None] + n_classes)
    spread = max(float(scores.std()), 1e-12)

    def loss(parameters: np.ndarray) -> float:
        logits = np.exp(parameters[0]) * scores / spread + parameters[1:]
        return -(targets * scipy.special.log_softmax(logits, 1)).sum(1).mean()

    bounds = [_LOG_SLOPES, *[(None, None)] * n_classes]
    best = scipy.optimize.minimize(loss, np.zeros(1 + n_classes), bounds=bounds).x
    return np.exp(best[0]) / spread, best[1:]


def _token_rows(
    acts: ActivationsByName, key: Any, site: Site
) -> tuple[Float[Tensor, "row *d"], list[int]]:
    """All rows of a site, and how many each prompt has."""
    values = list(acts.by_prompt(key)) if isinstance(acts, ActivationStore) else acts[key]
    by_prompt = [torch.as_tensor(rows) for rows in values]
    by_prompt = [rows if rows.ndim > len(site.spec.shape) else rows[None] for rows in by_prompt]
    return torch.cat(by_prompt), list(map(len, by_prompt))


def _target_by_row(target: Any, counts: Sequence[int]) -> pd.Series:
    listed = as_list(target, "target", ordered=True)
    if len(listed) != len(counts):
        raise CredmechError(f"There are {len(listed)} targets for {len(counts)} prompts.")
    if any(isinstance(value, Iterable) and not isinstance(value, str) for value in listed):
        by_token = [as_list(token_targets, "target", ordered=True) for token_targets in listed]
        for index, (token_targets, count) in enumerate(zip(by_token, counts, strict=True)):
            if len(token_targets) != count:
                raise CredmechError(
                    f"Prompt {index} has {len(token_targets)} targets for {count} tokens."
                )
        values = pd.Series([value for token_targets in by_token for value in token_targets])
    else:
        is_categorical = isinstance(getattr(target, "dtype", None), pd.CategoricalDtype)
        values = pd.Series(target if is_categorical else listed).repeat(counts)
    if values.isna().any():
        index = np.repeat(range(len(counts)), counts)[values.isna().argmax()]
        raise CredmechError(f"The target is missing for prompt {index}.")
    return values
