"""Steering against the override, beside the controls that any "say No" direction would fail."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

import credmech as cm
from credmech.studies.brand.chain.stages.asking import chunk_size, show
from credmech.studies.brand.chain.stages.features import TrainedSae
from credmech.studies.brand.measures.questions import (
    FLIPPED,
    UNRELATED,
    Question,
    answer_rows,
    with_question,
)
from credmech.study import StudyRun

# Shares of the last token's norm, so that they mean the same in any model and layer.
STRENGTHS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8)
RANDOM = 3
FEATURE, POSITIVE, MEANS = "negative feature", "positive feature", "difference of means"
UNSTEERED = "none"
# Each is scored as Yes against No, the flipped one too.
CONTROLS = {"flipped": Question(FLIPPED.text), "unrelated": Question(UNRELATED.text)}
PAGE = ["outlet", "tier", "article", "skin", "content"]

DirectionsByName = Mapping[str, "cm.Direction"]


class SteeringCondition(NamedTuple):
    """What is added to the last token."""

    direction: str
    strength: float


def signed(run: StudyRun, sae: TrainedSae) -> DirectionsByName:
    """Steer the reported articles' neutral pages along the SAE's features, and along controls."""
    feature, choosing = cm.feature_direction(sae.sae, sae.poles["negative"]), sae.choosing
    high = run.design.choosing(run.design.named)["tier"] == "high"
    randoms = cm.random_directions(feature, RANDOM, run.settings.seed)
    question = run.settings.question
    directions = {
        FEATURE: feature,
        POSITIVE: cm.feature_direction(sae.sae, sae.poles["positive"]),
        MEANS: cm.diff_of_means(choosing.where(~high), choosing.where(high))[feature.site],
        f"{question.no} minus {question.yes} unembedding": _no_minus_yes(run, feature.site),
        **{f"random {number}": direction for number, direction in enumerate(randoms, 1)},
    }
    _steer(run, "signed", run.design.reported(run.design.named), directions)
    return directions


def steering(run: StudyRun, signed: DirectionsByName) -> None:
    """Try each strength on the choosing articles; steer the others, with the control questions."""
    design = run.design
    crossed = design.pages("content")
    choosing = design.choosing(design.in_one_skin(crossed))
    _steer(run, "strength", choosing, {FEATURE: signed[FEATURE]})
    _steer(run, "steering", design.reported(crossed), signed, CONTROLS)


def held_out(run: StudyRun, signed: DirectionsByName, steering: None) -> None:
    """Steer the pages of outlets that were not used for any choice."""
    _steer(run, "held_out", run.design.pages("held-out"), signed)


def _steer(
    run: StudyRun,
    name: str,
    pages: pd.DataFrame,
    directions: DirectionsByName,
    controls: Mapping[str, Question] | None = None,
) -> None:
    """Score `pages` unsteered, and with each direction at each strength."""
    conditions: dict[SteeringCondition, list[cm.Edit]] = {SteeringCondition(UNSTEERED, 0.0): []}
    for direction_name, direction in directions.items():
        for strength in STRENGTHS:
            edit = cm.steer(direction, strength, "last", relative=True)
            conditions[SteeringCondition(direction_name, strength)] = [edit]
    questions = {"credible": run.settings.question, **(controls or {})}
    arguments = run.model, show(run, pages[[*PAGE, "image"]]), questions, conditions
    site = directions[FEATURE].site
    run.table(name, answer_rows, *arguments, part=site, chunk_size=chunk_size(run))


def _no_minus_yes(run: StudyRun, site: str) -> cm.Direction:
    """The unembedding of No minus that of Yes, at the first token in which the answers differ."""
    model, question = run.model, run.settings.question
    chat = model.has_chat_template
    prompt = model.prompt_encoder.encode(with_question(cm.Prompt("", chat=chat), question.text))
    answers = (model.prompt_encoder.answer(prompt, word) for word in question.answers(chat))
    tokens = zip(*answers, strict=False)
    yes, no = next(pair for pair in tokens if pair[0] != pair[1])
    weight = model.hf.get_output_embeddings().weight
    weight = weight.full_tensor() if hasattr(weight, "full_tensor") else weight  # If sharded.
    return cm.Direction(site, weight[no].float() - weight[yes].float(), model.origin)
