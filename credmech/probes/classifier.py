"""The classifier probe, with Hewitt and Liang's control task.

A control task gives each group (a word type for them, an outlet in the brand study) an arbitrary
but fixed label. A probe can learn that only by recognising the group, so the task means something
only where the scored rows come from groups that were in the training set. That takes folds which
cut across the groups. Whether the labels carry over to new groups is a second question, answered
by a second set of folds.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Bool, Float, Int

from credmech.arguments import as_list, as_seed, as_whole
from credmech.errors import CredmechError
from credmech.probes.fitting import assign_folds, cross_validate, folds_of_whole_groups, jackknife
from credmech.probes.inputs import ActivationsByName, load_sites, plot_by_site, with_layers
from credmech.prompts.labels import per_prompt_columns
from credmech.results import Result
from credmech.stats.samples import Labels, group_codes

_CURVES = {
    "accuracy": "known groups",
    "control_accuracy": "control task",
    "new_group_accuracy": "new groups",
    "selectivity": "selectivity",
}
_DEFAULT_FOLDS = 5
_MAX_CONTROLS = 10_000


@dataclass(frozen=True, eq=False)
class ClassifierProbe(Result, kind="classifier_probe"):
    """The result of `classifier_probe`.

    `table` has a row for each site, with `site`, `layer` and these, each with its `_low` and
    `_high`. Accuracies are balanced over the classes, so guessing scores `chance`.

    - `accuracy`: on new rows of groups that the probe was fitted on.
    - `control_accuracy`: the same for arbitrary labels of the groups, averaged over the tasks.
    - `selectivity`: the first minus the second. With no controls, both of these are NaN.
    - `new_group_accuracy`: on groups that the probe never saw, held out one a class at a time.
    """

    table: pd.DataFrame
    chance: float

    def plot(self) -> go.Figure:
        """Draw the three accuracies and the selectivity by layer or name, with a line at chance."""
        curves = [
            pd.DataFrame(
                {
                    "site": self.table["site"],
                    "measure": label,
                    "value": self.table[column],
                    "low": self.table[f"{column}_low"],
                    "high": self.table[f"{column}_high"],
                }
            )
            for column, label in _CURVES.items()
            if self.table[column].notna().any()
        ]
        table = pd.concat(curves, ignore_index=True)
        return plot_by_site(table, "Classifier probe", "Held-out balanced accuracy", self.chance)


def classifier_probe(
    acts: ActivationsByName,
    labels: Labels | str,
    groups: Labels | str,
    *,
    folds: Labels | str | None = None,
    n_controls: int = 20,
    max_folds: int = 20,
    seed: int = 0,
) -> ClassifierProbe:
    """Classify `labels` from each site of `acts`, beside control tasks that relabel `groups`.

        classifier_probe(acts, "tier", groups="outlet", folds="article")

    `acts` is what `cache` gives, or a dict from any names to `[row, d]` tensors or arrays. A str
    names a label of `acts`; otherwise give a value for each row.

    `folds` says which rows are held out together for `accuracy` and the controls; by default each
    group's rows are dealt into five. The classifier is ridge regression onto the classes, with
    scaling and penalty fitted inside each fold, and a row goes to the class whose mean training
    score is nearest. Independent rows, each its own group, allow no control task: pass
    `n_controls=0`.
    """
    n_controls = as_whole(n_controls, "n_controls", 0, _MAX_CONTROLS)
    max_folds, seed = as_whole(max_folds, "max_folds", 3), as_seed(seed)
    labels, groups, folds = per_prompt_columns(acts, labels, groups, folds)
    labels = as_list(labels, "labels", ordered=True)
    classes = group_codes(labels, len(labels), "labels")
    codes = group_codes(groups, len(classes))
    rng = np.random.default_rng(seed)
    within = (
        _folds_across_groups(codes, rng)
        if folds is None
        else group_codes(folds, len(classes), "folds")
    )
    within = assign_folds(within, max_folds, seed)
    between = folds_of_whole_groups(classes, codes, max_folds, rng)
    _require_learnable(labels, classes, within, between)
    controls = _control_tasks(classes, codes, within, n_controls, rng) if n_controls else []
    tasks = np.column_stack([classes, *controls])
    units = assign_folds(codes, max_folds, seed)
    scores = [
        {"site": site} | _score(x, tasks, within, between, units)
        for site, x in load_sites(acts, len(codes))
    ]
    return ClassifierProbe(with_layers(pd.DataFrame(scores)), chance=1 / float(classes.max() + 1))


def _folds_across_groups(
    codes: Int[np.ndarray, " row"], rng: np.random.Generator
) -> Int[np.ndarray, " row"]:
    """Deal the rows into folds, so that each group is spread over as many as it can be."""
    return np.lexsort((rng.random(len(codes)), codes)).argsort() % _DEFAULT_FOLDS


def _require_learnable(
    labels: list[Any],
    classes: Int[np.ndarray, " row"],
    within: Int[np.ndarray, " row"],
    between: Int[np.ndarray, " row"],
) -> None:
    if classes.max() < 1:
        raise CredmechError("A classifier needs at least two different labels.")
    for name, parts in (("groups", between), ("folds", within)):
        if (count := len(np.unique(parts))) < 3:
            raise CredmechError(f"A probe needs at least 3 {name}, not {count}.")
        spread = pd.Series(parts).groupby(classes).transform("nunique").to_numpy()
        if spread.min() < 2:
            raise CredmechError(
                f"The label {labels[spread.argmin()]!r} occurs in only one of the {name}, so it "
                "cannot be learnt when that one is held out."
            )


def _control_tasks(
    classes: Int[np.ndarray, " row"],
    codes: Int[np.ndarray, " row"],
    within: Int[np.ndarray, " row"],
    n_controls: int,
    rng: np.random.Generator,
) -> list[Int[np.ndarray, " row"]]:
    """Shuffle the labels among the groups, skipping shuffles that only rename the classes."""
    if pd.Series(within).groupby(codes).nunique().max() < 2:
        raise CredmechError(
            "No group has rows in two folds, so a control task could never be learnt and "
            "selectivity would mean nothing. Give each group several rows, in different folds. "
            "For independent rows, pass n_controls=0."
        )
    controls: list[Int[np.ndarray, " row"]] = []
    for _ in range(1000 * n_controls):
        # Where a group has several labels, that of a random row stands for it.
        order = rng.permutation(len(codes))
        members = order[np.unique(codes[order], return_index=True)[1]]
        control = rng.permutation(classes[members])[codes]
        if control.min() < control.max() and (pd.factorize(control)[0] != classes).any():
            controls.append(control)
        if len(controls) == n_controls:
            return controls
    raise CredmechError("These labels leave too few ways to relabel the groups for a control task.")


def _score(
    x: Float[np.ndarray, "row d"],
    tasks: Int[np.ndarray, "row task"],
    within: Int[np.ndarray, " row"],
    between: Int[np.ndarray, " row"],
    units: Int[np.ndarray, " row"],
) -> dict[str, float]:
    truth = np.eye(tasks.max() + 1)[tasks]
    known_hits = _classify(x, truth, within) == tasks
    new_hits = _classify(x, truth[:, :1], between) == tasks[:, :1]

    def accuracy(kept: Bool[np.ndarray, " row"]) -> float:
        return _balanced_accuracy(known_hits[kept, :1], truth[kept, :1])

    def control(kept: Bool[np.ndarray, " row"]) -> float:
        if tasks.shape[1] == 1:
            return np.nan
        return _balanced_accuracy(known_hits[kept, 1:], truth[kept, 1:])

    # The labels belong to the groups, so every interval is taken over groups.
    statistics = {
        "accuracy": accuracy,
        "control_accuracy": control,
        "selectivity": lambda kept: accuracy(kept) - control(kept),
        "new_group_accuracy": lambda kept: _balanced_accuracy(new_hits[kept], truth[kept, :1]),
    }
    scores: dict[str, float] = {}
    for name, statistic in statistics.items():
        least = -1 if name == "selectivity" else 0
        values = np.clip(jackknife(statistic, units, n_fits=len(np.unique(units))), least, 1)
        scores |= dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
    return scores


def _classify(
    x: Float[np.ndarray, "row d"],
    truth: Float[np.ndarray, "row task label"],
    folds: Int[np.ndarray, " row"],
) -> Int[np.ndarray, "row task"]:
    """Predict each row's class while it is held out: that with the nearest mean score."""
    predicted = np.empty(truth.shape[:2], dtype=int)
    for fold in cross_validate(x, truth, folds):
        train_truth, scores = truth[~fold.held_out], fold.predictions[~fold.held_out]
        counts = train_truth.sum(0)
        centres = np.einsum("rtl,rto->tlo", train_truth, scores) / np.maximum(counts, 1)[..., None]
        distance = ((fold.predictions[fold.held_out, :, None] - centres) ** 2).sum(-1)
        # Rounding lets classes tie where the activations are constant; the first one then wins.
        predicted[fold.held_out] = np.where(counts > 0, distance.round(24), np.inf).argmin(-1)
    return predicted


def _balanced_accuracy(
    right: Bool[np.ndarray, "row task"], truth: Float[np.ndarray, "row task label"]
) -> float:
    """Average the share of right answers over the classes that occur, then over the tasks."""
    return float(np.nanmean(np.einsum("rt,rtl->tl", right, truth) / truth.sum(0), axis=1).mean())
