"""Sparse autoencoders on the last token's stream, and their credibility features."""

from __future__ import annotations

import math
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import credmech as cm
from credmech import stats
from credmech.studies.brand.probing import masthead_effect, varies
from credmech.studies.brand.questions import CREDIBLE

if TYPE_CHECKING:
    from sae_lens import SAE

SEEDS = 5
TRAINING = {"k": 32, "expansion": 8, "steps": 300}
POLES = ("positive", "negative")
RANKED = 20
LEAST_ARTICLES = 2

# With one question the SAE would have fewer rows than latents, all nearly alike. These are
# model-written, and short because each token is paid for on every page.
_YES_OR_NO = (
    "Is this outlet reputable?",
    "Would you share this story?",
    "Is this story accurate?",
    "Is this fake news?",
    "Is this a tabloid?",
    "Is this quality journalism?",
    "Is this outlet biased?",
    "Is the tone sensational?",
    "Could a student cite this?",
    "Is this outlet well known?",
    "Does it name its sources?",
    "Is this about science?",
    "Is this good news?",
    "Is there a picture?",
    "Is the page in English?",
)
_OPEN = (
    "Who published this?",
    "How reliable is this source?",
    "What kind of outlet is this?",
    "Who reads this outlet?",
    "What is the story about?",
    "Describe the tone.",
    "What is the headline?",
    "What colour is the banner?",
)
QUESTIONS = (CREDIBLE, *(f"{question} Yes or No?" for question in _YES_OR_NO), *_OPEN)

Stream = Float[Tensor, "row d_model"]


def question_states(
    model: cm.Model, pages: pd.DataFrame, folder: Path, layer: int
) -> cm.Activations:
    """The last token's stream after `layer`, for each page under each of `QUESTIONS`."""
    prompts = [cm.Prompt(text, folder / image) for image in pages["image"] for text in QUESTIONS]
    return cm.cache(model, prompts, "resid_post", at="last", layers=layer)


def train(model: cm.Model, states: Stream, site: str, seed: int) -> SAE:
    """Train on all of `states`: the held-out rows are those of other articles."""
    sae = cm.train_sae(states, site, seed=seed, held_out=0, **TRAINING)  # type: ignore[arg-type]
    return cm.bind_sae(sae, model)


def find_poles(sae: SAE, states: Stream, rows: pd.DataFrame) -> dict[str, int]:
    """The features that go most with and most against what the masthead adds to `rows["cred"]`.

    A masthead's feature fires above more than one article: among thousands, some always fire on
    one extreme page alone. There are none if the masthead adds nothing, or if no feature is left.
    """
    target = masthead_effect(rows).reset_index(drop=True)
    features = pd.DataFrame(_encode(sae, states).numpy())
    articles = features.groupby(rows["article"].to_numpy()).any().sum()
    features = features.loc[:, (features.nunique() > 1) & (articles >= LEAST_ARTICLES)]
    if features.empty or not varies(target):
        return {}
    r = features.corrwith(target)
    return dict(zip(POLES, (int(r.idxmax()), int(r.idxmin())), strict=True))


def feature_rows(
    sae: SAE, states: Stream, rows: pd.DataFrame, poles: dict[str, int]
) -> pd.DataFrame:
    """For each `pole` and page: the `feature`, its `activation`, and the masthead's `effect`."""
    features = _encode(sae, states)
    pages = rows[["outlet", "tier", "article", "skin"]].assign(effect=masthead_effect(rows))
    return pd.concat(
        pages.assign(pole=pole, feature=feature, activation=features[:, feature].numpy())
        for pole, feature in poles.items()
    )


def held_out_r2(sae: SAE, states: Stream, rows: pd.DataFrame, held_out: Collection[str]) -> float:
    """R² on the `held_out` articles of a fit to the features that rank first on the others."""
    target = masthead_effect(rows)
    if not varies(target[rows["article"].isin(held_out)]):
        return math.nan
    ranking = cm.rank_features(sae, states, target, rows["article"], top=RANKED, held_out=held_out)
    return ranking.r2_held_out


def pole_summary(rows: pd.DataFrame, reported: Collection[str]) -> pd.DataFrame:
    """Give `seed, pole, feature, r_chosen, r, r_new, p, leader, led_rightly` from `feature_rows`.

    `r` is on the `reported` articles, and `r_new` on the `held_out` outlets. The one-sided `p`
    permutes those outlets: the study's own chose the feature, and their mastheads' pixels are the
    same above every article. The leader is the study's outlet on which the feature is most active,
    and should be of the pole's tier.
    """
    found = []
    for (seed, pole, feature), own in rows.groupby(["seed", "pole", "feature"], sort=False):
        is_reported, positive = own["article"].isin(reported), pole == "positive"
        later, new = own[is_reported & ~own["held_out"]], own[own["held_out"]]
        means = later.groupby(["outlet", "tier"])["activation"].mean()
        leader, tier = means.idxmax() if means.nunique() > 1 else (None, None)
        found.append(
            {"seed": seed, "pole": pole, "feature": feature, "r_chosen": _r(own[~is_reported])}
            | {"r": _r(later), "r_new": _r(new), "p": _p(new, positive), "leader": leader}
            | {"led_rightly": tier == ("high" if positive else "low")}
        )
    return pd.DataFrame(found)


def _encode(sae: SAE, states: Stream) -> Float[Tensor, "row d_sae"]:
    with torch.no_grad():
        return sae.encode(states)


def _r(rows: pd.DataFrame) -> float:
    if rows["activation"].nunique() < 2 or not varies(rows["effect"]):
        return math.nan
    return float(rows["activation"].corr(rows["effect"]))


def _p(rows: pd.DataFrame, positive: bool) -> float:
    if rows.empty:
        return math.nan
    side: Literal["greater", "less"] = "greater" if positive else "less"
    return stats.pearson(
        rows["activation"], rows["effect"], groups=rows["outlet"], alternative=side
    ).p
