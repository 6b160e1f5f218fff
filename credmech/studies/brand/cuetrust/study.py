"""Score CueTrust's pages on one model, into a run folder that other models may share."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import pandas as pd

import credmech as cm
from credmech.errors import CredmechError
from credmech.store.files import PathLike, json_digest
from credmech.store.manifest import Manifest, without_names
from credmech.store.requests import ModelState
from credmech.store.runs import Run, open_run
from credmech.studies.brand.cuetrust.matrix import COMMAND, Matrix, read_matrix
from credmech.studies.brand.cuetrust.report import rebuild_report
from credmech.studies.brand.questions import CITE, CRED, CREDIBLE
from credmech.studies.brand.stimuli import StimulusSet

PAGES_A_CHUNK = 4


def run_cuetrust(
    model: cm.Model, out: PathLike, stimuli: StimulusSet, *, seed: int = 0, min_mass: float = 0.01
) -> Matrix:
    """Add a model to the matrix in `out`, and write the report of every model that is there.

    `stimuli` comes from `cue_set`. The same call goes on with an unfinished run. Other pages, or
    a model of the same name with other weights or settings, are refused.
    """
    if not model.sees_images:
        raise CredmechError(
            f"{model.name} is a text-only model, and CueTrust shows it pictures of pages. "
            "Choose a vision-language model."
        )
    if seed < 0:
        raise CredmechError(f"The seed must be 0 or more, not {seed}.")
    pages = stimuli.table
    settings = {
        "stimuli": {
            "hash": stimuli.hash,
            "pages": len(pages),
            "cues": pages["cue"].unique().tolist(),
            "articles": pages["article"].unique().tolist(),
        },
        "questions": {"cred": CREDIBLE, "cite": CITE.text},
        "seed": seed,
    }
    state = ModelState.of(model)
    with model.remember():
        first = cm.Prompt(CREDIBLE, stimuli.picture(pages["image"][0]))
        cm.require_mass(model, [first], CRED, min_mass)
        with open_run(out, COMMAND, settings) as run:
            run.once(lambda: stimuli.write(run.folder))
            stage = _stage(run, {"model": state.description})
            images, compute = pages["image"].unique().tolist(), partial(_rows, model, stimuli)
            asked = state, stimuli.hash, _rows
            run.rows(stage, images, compute, PAGES_A_CHUNK, depends_on=asked)
            run.set_aside_unfinished()
            run.once(lambda: rebuild_report(run.folder))
    return read_matrix(out)


def _stage(run: Run, described: dict[str, Any]) -> str:
    """The stage of this model, however its folder is spelled. A note of that name describes it."""

    def path(settings: dict[str, Any]) -> str:
        return os.path.normpath(settings["model"]["name"])

    begun = {name: run.read_note(name)["settings"] for name in run.notes}
    same = [name for name, was in begun.items() if without_names(was) == without_names(described)]
    same += [name for name, was in begun.items() if path(was) == path(described)]
    stage = same[0] if same else f"model-{json_digest(path(described))[:16]}"
    if same:
        was, now = (Manifest.new(COMMAND, one) for one in (begun[stage], described))
        was.require_same_run(now, run.folder)
    run.note(stage, lambda: {"settings": described, "order": len(begun)}, depends_on=())
    return stage


def _rows(model: cm.Model, stimuli: StimulusSet, images: list[str]) -> pd.DataFrame:
    """Both questions go in one call, so that they share each page's image and prefix."""
    prompts = [
        cm.Prompt(question, picture)
        for picture in map(stimuli.picture, images)
        for question in (CREDIBLE, CITE.text)
    ]
    measured = cm.measure(model, prompts, CRED)
    scores, masses = (measured[name].to_numpy().reshape(-1, 2).T for name in ("score", "mass"))
    rows = {"cred": scores[0], "mass": masses[0], "cite": scores[1], "cite_mass": masses[1]}
    return stimuli.table.merge(pd.DataFrame({"image": images, **rows}), on="image")
