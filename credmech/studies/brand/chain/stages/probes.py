"""Probes by layer: where credibility can be read from the last token's residual stream."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import scipy.linalg
import torch
from jaxtyping import Float
from torch import Tensor

import credmech as cm
from credmech import stats
from credmech.studies.brand.chain.stages.asking import ScoredPages, last_states
from credmech.studies.brand.stimuli import in_paper_skins
from credmech.study import StudyRun

StatesBySite = Mapping[str, Float[Tensor, "page d_model"]]

ACCURACIES = ("accuracy", "control_accuracy", "selectivity", "new_group_accuracy")
# The paper's eight outlets are a fold each. More share the folds, and their states are narrowed.
FOLDS, COMPONENTS = 8, 256
# Fits are saved under this version, so that a resume skips them. Raise it if their results change.
_FITS_VERSION = 1
_CHOICE_COLUMNS = ["outlet", "article", "skin", "layer", "target", "prediction"]


def states(run: StudyRun, prior: ScoredPages) -> cm.Activations:
    """The last token's states on the pages that name an outlet, labelled with their scores."""
    named = prior.rows["level"] == "name"
    if prior.states is None:
        return last_states(run, "states", prior.rows[named].reset_index(drop=True))
    return prior.states.where(named)


def probes(run: StudyRun, states: cm.Activations) -> None:
    """Fit the probes of every layer, and choose a layer for each fold of outlets on the others."""
    rows, seed = states.labels, run.settings.seed
    assert rows is not None
    is_many = rows["outlet"].nunique() > FOLDS
    narrow = is_many and any(values.shape[1] > COMPONENTS for values in states.values())
    if is_many:
        run.note("probe_folds", {"folds": FOLDS, "components": COMPONENTS if narrow else None})
    probed: dict[str, Tensor] = {}
    method = _FITS_VERSION, FOLDS, COMPONENTS
    table, activations = (partial(save, depends_on=method) for save in (run.table, run.activations))
    for site, values in states.items():
        layer: StatesBySite = {site: values}
        if narrow:
            layer = activations("components", leading_components, layer, seed, part=site)
        table("probes", probe_rows, layer, rows, seed, part=site)
        probed[site] = layer[site]
    for fold in np.unique(outlet_folds(rows, seed)).tolist():
        table("probe_choice", probe_choice_rows, probed, rows, seed, fold, part=f"fold{fold}")


def leading_components(states: StatesBySite, seed: int = 0) -> StatesBySite:
    """The standardised states in the span of their first `COMPONENTS` principal components.

    A ridge fit takes the cube of the rows or of the width, whichever is less, so a bounded width
    keeps the work linear in the outlets. The span depends on no score or tier. A Hadamard
    rotation gives all coordinates one variance, so that the probe's scaling does not whiten them.
    """
    rotation = torch.from_numpy(scipy.linalg.hadamard(COMPONENTS)).float() / COMPONENTS**0.5
    components = {}
    for site, values in states.items():
        mean, spread = values.double().mean(0), values.double().std(0, correction=0)
        # As in the probes, a feature that varies only by rounding is no signal.
        x = torch.where(spread > 1e-6 * mean.abs(), (values - mean) / spread, 0).float()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            u, s, _ = torch.svd_lowrank(x, min(COMPONENTS, *x.shape), niter=4)
        components[site] = (u * s) @ rotation[: len(s)]
    return components


def outlet_folds(rows: pd.DataFrame, seed: int = 0) -> pd.Series:
    """Each page's fold: its outlet's own, or with more than `FOLDS` outlets, a random one."""
    folds, outlets = pd.factorize(rows["outlet"])
    if len(outlets) > FOLDS:
        folds = np.random.default_rng(seed).permutation(len(outlets))[folds] % FOLDS
    return pd.Series(folds, rows.index)


def probe_rows(states: StatesBySite, rows: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """A table of `design, measure, layer, value, low, high`, where `rows` label and score `states`.

    The design "ours" has both skins, and regresses what the masthead adds to cred. In "paper",
    which text lacks, the skin gives the tier away, and the target is cred itself. A constant
    target has no `r2`.
    """
    rows = rows.reset_index(drop=True)
    folds, paper = outlet_folds(rows, seed), in_paper_skins(rows)
    # With few outlets it is the articles that are bounded, by the probe's own default.
    most_folds = FOLDS if rows["outlet"].nunique() > FOLDS else 20
    tables = []
    for design, pages, target in [
        ("ours", rows, masthead_effect(rows)),
        ("paper", paper, paper["cred"]),
    ]:
        if pages.empty:
            continue
        design_states = _take(states, pages)
        if varies(target):
            ridge = cm.ridge_probe(design_states, target, folds[pages.index]).table
            tables.append(ridge.assign(design=design, measure="r2", value=ridge["r2"]))
        labels = pages["tier"], pages["outlet"]
        tiers = cm.classifier_probe(
            design_states, *labels, folds=pages["article"], max_folds=most_folds, seed=seed
        ).table
        for name in ACCURACIES:
            columns = {name: "value", f"{name}_low": "low", f"{name}_high": "high"}
            tables.append(tiers.rename(columns=columns).assign(design=design, measure=name))
    joined = pd.concat(tables, ignore_index=True)
    return joined[["design", "measure", "layer", "value", "low", "high"]]


def probe_choice_rows(
    states: StatesBySite, rows: pd.DataFrame, seed: int = 0, fold: int | None = None
) -> pd.DataFrame:
    """Predict each fold of outlets, or `fold` alone, from the layer that does best on the others.

    The columns are `outlet, article, skin, layer, target, prediction`. There are no rows where
    the masthead adds nothing that could be learnt from the other outlets.
    """
    rows = rows.reset_index(drop=True)
    folds = outlet_folds(rows, seed)
    splits = {n: (fold_rows, rows.drop(fold_rows.index)) for n, fold_rows in rows.groupby(folds)}
    if not all(varies(masthead_effect(others)) for _, others in splits.values()):
        return pd.DataFrame(columns=_CHOICE_COLUMNS)
    chosen = []
    for fold_rows, others in splits.values() if fold is None else [splits[fold]]:
        fit = cm.ridge_probe(_take(states, others), masthead_effect(others), folds[others.index])
        site = fit.table["site"][fit.table["r2"].idxmax()]
        held_out = cm.ridge_probe({site: states[site]}, masthead_effect(rows), folds).predictions
        chosen.append(fold_rows.join(held_out.set_index("row")[["layer", "target", "prediction"]]))
    return pd.concat(chosen, ignore_index=True)[_CHOICE_COLUMNS]


def chosen_r2(choices: pd.DataFrame) -> stats.Interval:
    """R² of `probe_choice_rows`, with a t interval over outlets."""
    if choices.empty:
        return stats.Interval.undefined("the masthead does not move the score")
    target = choices["target"]
    gain = (target - target.mean()) ** 2 - (target - choices["prediction"]) ** 2
    r2 = stats.t_interval(gain / target.var(ddof=0), groups=choices["outlet"])
    return replace(r2, high=float(np.minimum(r2.high, 1)))


def masthead_effect(rows: pd.DataFrame) -> pd.Series:
    """Cred minus the mean for its article and skin, so that knowing those does not help a probe."""
    return rows["cred"] - rows.groupby(["article", "skin"])["cred"].transform("mean")


def _take(states: StatesBySite, pages: pd.DataFrame) -> StatesBySite:
    return {site: values[pages.index.tolist()] for site, values in states.items()}


def varies(target: pd.Series) -> bool:
    """Whether log-odds differ by more than single precision resolves."""
    return bool(target.max() - target.min() > 1e-5)
