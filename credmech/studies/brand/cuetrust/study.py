"""Score CueTrust's pages on one model, into a run folder that other models may share."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import pandas as pd

import credmech as cm
from credmech.store.files import PathLike, json_digest
from credmech.store.manifest import Manifest, without_names
from credmech.studies.brand.cuetrust import report
from credmech.studies.brand.cuetrust.matrix import Matrix, Results
from credmech.studies.brand.questions import CITE, CREDIBLE, Question, answer_columns
from credmech.studies.brand.stimuli import StimulusSet
from credmech.study import Study, StudyRun

PAGES_A_CHUNK = 4


@dataclass(frozen=True)
class Settings:
    """What `run_cuetrust` is given."""

    stimuli: StimulusSet
    question: Question
    seed: int
    min_mass: float


def run_cuetrust(
    model: cm.Model,
    out: PathLike,
    stimuli: StimulusSet,
    *,
    seed: int = 0,
    min_mass: float = 0.01,
    question: str = CREDIBLE,
    answers: tuple[str, str] = ("Yes", "No"),
    only: str | Collection[str] | None = None,
) -> Matrix:
    """Add a model to the matrix in `out`, and write the report of every model that is there.

    `stimuli` comes from `cue_set`. The same call goes on with an unfinished run. Other pages, or
    a model of the same name with other weights or settings, are refused.
    """
    settings = Settings(stimuli, Question(question, *answers), seed, min_mass)
    return STUDY.run(model, out, settings, only).matrix


def design(model: cm.Model, settings: Settings) -> pd.DataFrame:
    """The table of pages, for a model that can answer."""
    if not model.sees_images:
        raise cm.CredmechError(
            f"{model.name} is a text-only model, and CueTrust shows it pictures of pages. "
            "Choose a vision-language model."
        )
    if settings.seed < 0:
        raise cm.CredmechError(f"The seed must be 0 or more, not {settings.seed}.")
    stimuli, question = settings.stimuli, settings.question
    first = cm.Prompt(question.text, stimuli.picture(stimuli.table["image"][0]))
    cm.require_mass(model, [first], question.readout, settings.min_mass)
    return stimuli.table


def scores(run: StudyRun) -> None:
    """Ask the question and the cite probe. Each model has a table, and a note that describes it."""
    run.write(run.settings.stimuli.write)
    earlier, described = run.keep_earlier(), {"model": run.model.describe()}
    name = _name(run, earlier, described)
    run.note(name, earlier.get(name, {"settings": described, "order": len(earlier)}))
    questions = {"cred": run.settings.question, "cite": CITE}
    prompts = [run.settings.stimuli.shown(image, run.folder) for image in run.design["image"]]
    pages = run.design.assign(prompt=prompts)
    run.table(name, answer_columns, run.model, pages, questions, chunk_size=PAGES_A_CHUNK)


def _name(run: StudyRun, earlier: dict[str, Any], described: dict[str, Any]) -> str:
    """What this model's table is called, however its folder is spelled."""

    def path(settings: dict[str, Any]) -> str:
        return os.path.normpath(settings["model"]["name"])

    for name, note in earlier.items():
        if without_names(note["settings"]) == without_names(described):
            return name
    for note in earlier.values():
        if path(note["settings"]) == path(described):
            was, now = (Manifest.new(STUDY.name, one) for one in (note["settings"], described))
            was.require_same_run(now, run.folder)
    return f"model-{json_digest(without_names(described))[:16]}"


def _describe(model: cm.Model, settings: Settings, pages: pd.DataFrame) -> dict[str, Any]:
    """The model is no part of it."""
    question = settings.question
    return {
        "stimuli": {
            "hash": settings.stimuli.hash,
            "pages": len(pages),
            "cues": pages["cue"].unique().tolist(),
            "articles": pages["article"].unique().tolist(),
        },
        "questions": {"cred": question.text, "cite": CITE.text, **question.own_answers},
        "seed": settings.seed,
    }


TITLE = "CueTrust: which cues outweigh the evidence?"
STUDY = Study("cuetrust", TITLE, design, [scores], report.SECTIONS, Settings, _describe, Results)
