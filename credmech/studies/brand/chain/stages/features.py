"""Sparse autoencoders on the last token's activations, and their credibility features."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import credmech as cm
from credmech import stats
from credmech.studies.brand.chain.stages.asking import chunk_size, last_states, score, show
from credmech.studies.brand.chain.stages.patching import LayerChoice
from credmech.studies.brand.chain.stages.probes import masthead_effect, varies
from credmech.studies.brand.measures.questions import with_question
from credmech.study import Skip, StudyRun

if TYPE_CHECKING:
    from sae_lens import SAE

SEEDS = 5
TRAINING: dict[str, Any] = {"k": 32, "expansion": 8, "steps": 300}
POLES = ("positive", "negative")
RANKED = 20
LEAST_ARTICLES = 2
WEIGHTS_NAME = "sae_weights.safetensors"  # In SAELens's format.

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
OTHER_QUESTIONS = (*(f"{question} Yes or No?" for question in _YES_OR_NO), *_OPEN)

LastTokens = Float[Tensor, "row d_model"]


@dataclass(frozen=True, eq=False)
class TrainedSae:
    """The first seed's SAE at the chosen layer, and the pages that chose its two `poles`.

    Those are the features that correlate most positively and most negatively with credibility.
    Saved work identifies the SAE by the file of its `weights`.
    """

    sae: SAE
    weights: Path
    poles: dict[str, int]
    choosing: cm.Activations


def sae(run: StudyRun, states: cm.Activations, patching: LayerChoice) -> TrainedSae:
    """Train an SAE for each seed on the choosing articles, and try its features on the others."""
    if patching.layer is None:
        raise Skip(f"There was no layer to work at. {patching.describe()}")
    design, site = run.design, cm.Site(run.settings.site, patching.layer).name
    seeds = range(run.settings.seed, run.settings.seed + SEEDS)
    folders = {seed: run.folder / "saes" / f"layer{patching.layer}-seed{seed}" for seed in seeds}
    training_pages = design.choosing(design.with_content(design.named))
    training = _question_states(run, "training", training_pages, site)

    def sae_of(seed: int) -> SAE:
        # It trains on all rows, since the held-out ones are those of other articles.
        train = partial(cm.train_sae, site=site, seed=seed, held_out=0, **TRAINING)
        return run.sae(folders[seed], training, train)

    run.share(seeds, sae_of)

    choosing = states.where(design.named["article"].isin(design.choosing_articles))

    def load(seed: int) -> TrainedSae:
        trained = sae_of(seed)
        poles = find_poles(trained, choosing[site], choosing.labels)
        return TrainedSae(trained, folders[seed] / WEIGHTS_NAME, poles, choosing)

    first = load(seeds[0])
    if not first.poles:
        raise Skip("No feature of the SAE correlates with what the masthead adds.")
    reported_pages = design.reported(design.in_one_skin(design.named))
    unseen = _question_states(run, "unseen", reported_pages, site)
    by_held_out = {False: states}
    if "held-out" in design.sets:
        rows = score(run, "held_out_prior", design.pages("held-out"))
        by_held_out[True] = last_states(run, "states", rows)
    activations, qualities = [], []
    for seed in seeds:
        trained = first if seed == seeds[0] else load(seed)
        for held_out, acts in by_held_out.items():
            rows = feature_rows(trained.sae, acts[site], acts.labels, trained.poles)
            activations.append(rows.assign(held_out=held_out, seed=seed))
        r2 = held_out_r2(trained.sae, states[site], states.labels, design.reported_articles)
        quality = _quality(trained.sae, unseen)
        qualities.append({"seed": seed, **quality, "r2": r2, **_cosines(trained, first)})
    run.keep("sae", pd.DataFrame(qualities))
    run.keep("features", pd.concat(activations))
    return first


def find_poles(sae: SAE, states: LastTokens, rows: pd.DataFrame) -> dict[str, int]:
    """The features that correlate most with and against what the masthead adds to `rows["cred"]`.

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
    sae: SAE, states: LastTokens, rows: pd.DataFrame, poles: dict[str, int]
) -> pd.DataFrame:
    """For each `pole` and page: the `feature`, its `activation`, and the masthead's `effect`."""
    features = _encode(sae, states)
    pages = rows[["outlet", "tier", "article", "skin"]].assign(effect=masthead_effect(rows))
    return pd.concat(
        pages.assign(pole=pole, feature=feature, activation=features[:, feature].numpy())
        for pole, feature in poles.items()
    )


def held_out_r2(
    sae: SAE, states: LastTokens, rows: pd.DataFrame, held_out: Collection[str]
) -> float:
    """R² on the `held_out` articles of a fit to the features that rank first on the others."""
    target = masthead_effect(rows)
    if not varies(target[rows["article"].isin(held_out)]):
        return math.nan
    ranking = cm.rank_features(sae, states, target, rows["article"], top=RANKED, held_out=held_out)
    return ranking.r2_held_out


def pole_summary(rows: pd.DataFrame, reported: Collection[str]) -> pd.DataFrame:
    """Each seed's two features, summed up from `feature_rows`.

    `r` is on the `reported` articles, and `r_new` on the `held_out` outlets. The one-sided `p`
    permutes those outlets: the study's own chose the feature, and their mastheads' pixels are the
    same above every article. The leader is the study's outlet on which the feature is most active,
    and should be of the pole's tier.
    """
    summaries = []
    for (seed, pole, feature), pages in rows.groupby(["seed", "pole", "feature"], sort=False):
        is_reported, positive = pages["article"].isin(reported), pole == "positive"
        reported_pages = pages[is_reported & ~pages["held_out"]]
        new_outlets = pages[pages["held_out"]]
        means = reported_pages.groupby(["outlet", "tier"])["activation"].mean()
        leader, tier = means.idxmax() if means.nunique() > 1 else (None, None)
        r = [_r(part) for part in (pages[~is_reported], reported_pages, new_outlets)]
        matches = tier == ("high" if positive else "low")
        summaries.append((seed, pole, feature, *r, _p(new_outlets, positive), leader, matches))
    columns = ["seed", "pole", "feature", "r_chosen", "r", "r_new", "p", "leader", "leader_matches"]
    return pd.DataFrame(summaries, columns=columns)


def _question_states(run: StudyRun, name: str, pages: pd.DataFrame, site: str) -> LastTokens:
    """The last token's state for each page, under the study's question and the others."""
    texts = (run.settings.question.text, *OTHER_QUESTIONS)
    prompts = pd.DataFrame(
        {"image": page.image, "prompt": with_question(page.prompt, text)}
        for page in show(run, pages).itertuples()
        for text in texts
    )
    size = chunk_size(run) * len(texts)
    acts = run.activations(
        name, cm.cache, run.model, prompts, site, by="image", part=site, chunk_size=size
    )
    return acts[site]


def _quality(sae: SAE, unseen: LastTokens) -> dict[str, float]:
    quality = cm.evaluate_sae(sae, unseen)
    counts = {"training_rows": sae.cfg.metadata.training_rows, "held_out_rows": quality.rows}
    return {**counts, "fvu": quality.fvu, "unused": quality.unused}


def _cosines(trained: TrainedSae, first: TrainedSae) -> dict[str, float]:
    cosines = {}
    for pole in trained.poles:
        direction = cm.feature_direction(trained.sae, trained.poles[pole])
        first_direction = cm.feature_direction(first.sae, first.poles[pole])
        cosines[f"{pole}_cosine"] = float(cm.cosine(direction, first_direction))
    return cosines


def _encode(sae: SAE, states: LastTokens) -> Float[Tensor, "row d_sae"]:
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
