"""Probes by layer: where credibility can be read from the last token's residual stream."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

import credmech as cm
from credmech import stats
from credmech.studies.brand.chain.stages.asking import last_states
from credmech.studies.brand.stimuli import in_paper_skins
from credmech.study import StudyRun

States = Mapping[str, Float[Tensor, "page d_model"]]

ACCURACIES = ("accuracy", "control_accuracy", "selectivity", "new_group_accuracy")
_CHOICE_COLUMNS = ["outlet", "article", "skin", "layer", "target", "prediction"]


def states(run: StudyRun, prior: pd.DataFrame) -> cm.Activations:
    """The last token's states on the pages that name an outlet, labelled with their scores."""
    return last_states(run, "states", prior)


def probes(run: StudyRun, states: cm.Activations) -> None:
    """Fit the probes of every layer, and choose a layer for each outlet on the others."""
    run.table("probes", probe_rows, states, states.labels, run.settings.seed)
    run.table("probe_choice", probe_choice_rows, states, states.labels, run.settings.seed)


def probe_rows(states: States, rows: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Give `design, measure, layer, value, low, high`, where `rows` label and score `states`.

    The design "ours" has both skins, and regresses what the masthead adds to cred. In "paper",
    the skin gives the tier away, and the target is cred itself. A constant target has no `r2`.
    """
    rows = rows.reset_index(drop=True)
    paper = in_paper_skins(rows)
    tables = []
    for design, pages, target in [
        ("ours", rows, masthead_effect(rows)),
        ("paper", paper, paper["cred"]),
    ]:
        own = _take(states, pages)
        if varies(target):
            ridge = cm.ridge_probe(own, target, pages["outlet"], seed=seed).table
            tables.append(ridge.assign(design=design, measure="r2", value=ridge["r2"]))
        tiers = cm.classifier_probe(
            own, pages["tier"], pages["outlet"], folds=pages["article"], seed=seed
        ).table
        for name in ACCURACIES:
            columns = {name: "value", f"{name}_low": "low", f"{name}_high": "high"}
            tables.append(tiers.rename(columns=columns).assign(design=design, measure=name))
    joined = pd.concat(tables, ignore_index=True)
    return joined[["design", "measure", "layer", "value", "low", "high"]]


def probe_choice_rows(states: States, rows: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Predict each outlet's pages from the layer that does best among the other outlets.

    The columns are `outlet, article, skin, layer, target, prediction`. There are no rows where
    the masthead adds nothing that could be learnt from the other outlets.
    """
    rows = rows.reset_index(drop=True)
    splits = [(own, rows.drop(own.index)) for _, own in rows.groupby("outlet", sort=False)]
    if not all(varies(masthead_effect(others)) for _, others in splits):
        return pd.DataFrame(columns=_CHOICE_COLUMNS)
    held_out = cm.ridge_probe(states, masthead_effect(rows), rows["outlet"], seed=seed).predictions
    chosen = []
    for own, others in splits:
        fit = cm.ridge_probe(
            _take(states, others), masthead_effect(others), others["outlet"], seed=seed
        ).table
        layer = fit["layer"][fit["r2"].idxmax()]
        predicted = held_out[held_out["layer"] == layer].set_index("row")
        chosen.append(own.join(predicted[["layer", "target", "prediction"]]))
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
    """Cred less the mean for its article and skin, so that knowing those earns a probe nothing."""
    return rows["cred"] - rows.groupby(["article", "skin"])["cred"].transform("mean")


def _take(states: States, pages: pd.DataFrame) -> States:
    return {site: values[pages.index.tolist()] for site, values in states.items()}


def varies(target: pd.Series) -> bool:
    """Say whether log-odds differ by more than single precision resolves."""
    return bool(target.max() - target.min() > 1e-5)
