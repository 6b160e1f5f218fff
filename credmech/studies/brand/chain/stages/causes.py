"""Which SAE features the tier gap depends on. The paper only ranks them by correlation."""

from __future__ import annotations

from pathlib import Path

import pandas as pd

import credmech as cm
from credmech.studies.brand.chain.stages.asking import ask, chunk_size, readout
from credmech.studies.brand.chain.stages.features import TrainedSae
from credmech.study import StudyRun

CHOSEN = 5
_PAGE = ["outlet", "tier", "article", "skin"]


def causes(run: StudyRun, sae: TrainedSae) -> None:
    """Choose features on the choosing articles; remove them, and the paper's two, on the others."""
    design, site = run.design, sae.sae.cfg.metadata.hook_name
    pages = design.in_one_skin(design.named)
    pages = pages[pages["tier"].isin(["high", "low"])][[*_PAGE, "image"]]
    choosing = ask(run, design.choosing(pages)).assign(together=True)
    arguments = run.model, sae.weights, choosing, readout(run)
    chosen = run.table("cause_choice", gap_features, *arguments, by="together", part=site)
    rules = pd.DataFrame(
        [(pole, feature) for pole, feature in sae.poles.items()]
        + [("removal", feature) for feature in chosen["feature"].tolist()],
        columns=["rule", "feature"],
    )
    run.note("cause_rules", rules.to_dict("list"))
    features = rules["feature"].unique().tolist()
    arguments = run.model, sae.weights, ask(run, design.reported(pages)), readout(run)
    run.table("causes", removal_rows, *arguments, features, part=site, chunk_size=chunk_size(run))


def gap_features(
    model: cm.Model, weights: Path, pages: pd.DataFrame, cred: cm.LogitDiff
) -> pd.DataFrame:
    """The features whose removal changes the gap most, with that `estimate` and `effect`."""
    is_high = (pages["tier"] == "high").tolist()
    toward_tier = cm.LogitDiff(
        [str(cred.positive if high else cred.negative) for high in is_high],
        [str(cred.negative if high else cred.positive) for high in is_high],
    )
    sae = cm.load_sae(weights.parent, str(model.device))
    removals = cm.feature_effects(model, sae, pages, toward_tier, CHOSEN, at="last", groups="tier")
    # The mean over the two tiers is half of their gap.
    return removals.table[["feature"]].join(2 * removals.table[["estimate", "effect"]])


def removal_rows(
    model: cm.Model, weights: Path, pages: pd.DataFrame, cred: cm.LogitDiff, features: list[int]
) -> pd.DataFrame:
    """For each page and `feature`: `cred`, whether it `fires`, and the `effect` of removing it."""
    sae = cm.load_sae(weights.parent, str(model.device))
    removals = cm.feature_effects(model, sae, pages, cred, features=features, at="last")
    rows = pages[_PAGE].assign(cred=removals.scores.numpy()).reset_index(drop=True)
    by_feature = [
        rows.assign(feature=feature, fires=fires.numpy(), effect=effects.numpy())
        for feature, fires, effects in zip(features, removals.fires, removals.effects, strict=True)
    ]
    return pd.concat(by_feature).sort_index(kind="stable", ignore_index=True)
