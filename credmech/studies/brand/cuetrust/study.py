"""Score CueTrust's pages on one model, into a run folder that other models may share."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

import credmech as cm
from credmech.arguments import as_real, as_seed
from credmech.store.files import PathLike, json_digest
from credmech.store.manifest import Manifest, same_settings, without_names
from credmech.store.runs.progress import say
from credmech.studies import rounding
from credmech.studies.brand.cuetrust import report
from credmech.studies.brand.cuetrust.checks import check_of, checked_pages, describe_checks
from credmech.studies.brand.cuetrust.matrix import READING_SUFFIX, CueTrustResults, Matrix
from credmech.studies.brand.measures.endpoints import find_scoring
from credmech.studies.brand.measures.questions import (
    CITE,
    CREDIBLE,
    Question,
    answer_columns,
    with_question,
)
from credmech.studies.brand.measures.reading import reading_rows, what_to_try
from credmech.studies.brand.medium import require_medium, takes_chat
from credmech.studies.brand.outlet_files.selection import OutletSelection
from credmech.studies.brand.stimuli import StimulusSet
from credmech.study import Endpoint, Study, StudyRun, Workload

PAGES_PER_CHUNK = 4


@dataclass(frozen=True)
class CueTrustSettings:
    """What `run_cuetrust` is given. `selection` says how the outlets were taken from a table."""

    stimuli: StimulusSet
    question: Question
    seed: int
    min_mass: float
    selection: OutletSelection | None = None

    def __post_init__(self) -> None:
        min_mass = as_real(self.min_mass, "min_mass", 0, 1)
        vars(self).update(seed=as_seed(self.seed), min_mass=min_mass)


def run_cuetrust(
    model: cm.Model | Endpoint,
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
    a model of the same name with other weights or settings, are refused. An `Endpoint` needs a
    folder of its own.
    """
    settings = CueTrustSettings(stimuli, Question(question, *answers), seed, min_mass)
    return STUDY.run(model, out, settings, only).matrix


def design(model: cm.Model | Endpoint, settings: CueTrustSettings) -> StimulusSet:
    """Refuse a model that cannot take the prompts, and return the reading checks' pages."""
    stimuli, question = settings.stimuli, settings.question
    require_medium(model, stimuli.medium)
    if isinstance(model, cm.Model):
        texts = stimuli.table.itertuples() if stimuli.medium == "text" else ()
        for page in texts:
            try:
                model.tokens(
                    with_question(stimuli.shown(page.image, chat=takes_chat(model)), question.text)
                )
            except cm.CredmechError as error:
                raise cm.CredmechError(
                    f"Article {page.article!r} with {page.exemplar!r}: {error}"
                ) from error
        first = stimuli.shown(stimuli.table["image"][0], chat=takes_chat(model))
        readout = question.readout(first.chat)
        cm.require_mass(model, [with_question(first, question.text)], readout, settings.min_mass)
    return checked_pages(stimuli)


def scores(run: StudyRun) -> None:
    """Check that each cue is read; then ask about trust, and whether sources are cited.

    Each model gets a table of its reading checks, one of its scores, and a note that describes it.
    """
    stimuli, question = run.settings.stimuli, run.settings.question
    run.write(stimuli.write)
    run.write(lambda folder: run.design.write(folder, "stimuli-reading"))
    earlier, described = run.keep_earlier(), {"model": run.model.describe()}
    name, pages = _table_name(run, earlier, described), _with_prompts(run, stimuli)
    scoring = find_scoring(run, pages["prompt"][0], question)
    note: dict[str, Any] = {"settings": described, "order": len(earlier), "scoring": scoring}
    if isinstance(run.model, cm.Model) and run.model.thinks is not None:
        note["thinks"] = run.model.thinks
    run.note(name, earlier.get(name, note))
    first = [with_question(page, question.text) for page in pages["prompt"][: rounding.N_PROMPTS]]
    rounding.record(run, first, question.readout(first[0].chat), f"{rounding.NOTE}-{name}")
    if unread := _check_reading(run, name + READING_SUFFIX):
        say(f"  Not read: {', '.join(unread)}. {what_to_try(described['model'], stimuli.medium)}")
    arguments = run.model, pages, {"cred": question, "cite": CITE}, run.saved
    if stimuli.medium == "text":  # A story's texts share their start, but only within a chunk.
        run.table(name, answer_columns, *arguments, by=["cue", "article"], chunk_size=1)
    else:
        run.table(name, answer_columns, *arguments, chunk_size=PAGES_PER_CHUNK)


def _check_reading(run: StudyRun, table: str) -> list[str]:
    """Save each cue's check as a part of `table`, and give the cues that were not read."""
    described, unread = describe_checks(run.design), []
    for cue, pages in _with_prompts(run, run.design).groupby("cue", sort=False):
        check = check_of(cue, described)
        prompts = [with_question(page, described[cue]["question"]) for page in pages["prompt"]]
        arguments = run.model, pages.assign(prompt=prompts), check, run.saved
        if not check.grade(run.table(table, reading_rows, *arguments, by="cue", part=cue)).readable:
            unread.append(cue)
    return unread


def _with_prompts(run: StudyRun, stimuli: StimulusSet) -> pd.DataFrame:
    chat = takes_chat(run.model)
    prompts = [stimuli.shown(image, run.folder, chat) for image in stimuli.table["image"]]
    return stimuli.table.assign(prompt=prompts)


def _table_name(run: StudyRun, earlier: dict[str, Any], described: dict[str, Any]) -> str:
    """The name of this model's table. A changed model with an earlier one's name is refused."""

    def path(settings: dict[str, Any]) -> str:
        return os.path.normpath(settings["model"]["name"])

    for name, note in earlier.items():
        if same_settings(note["settings"], described):
            return name
    for note in earlier.values():
        if path(note["settings"]) == path(described):
            saved = Manifest.new(STUDY.name, note["settings"])
            saved.require_same_run(Manifest.new(STUDY.name, described), run.folder)
    return f"model-{json_digest(without_names(described))[:16]}"


def _describe(
    model: cm.Model | Endpoint, settings: CueTrustSettings, checked: StimulusSet
) -> dict[str, Any]:
    """The folder's settings. They name a model only at an endpoint: local ones share a folder."""
    question, pages = settings.question, settings.stimuli.table
    described: dict[str, Any] = {
        "stimuli": {
            "hash": settings.stimuli.hash,
            "medium": settings.stimuli.medium,
            "pages": len(pages),
            "cues": pages["cue"].unique().tolist(),
            "articles": pages["article"].unique().tolist(),
        },
        "questions": {"cred": question.text, "cite": CITE.text, **question.own_answers},
        "reading": describe_checks(checked),
        "seed": settings.seed,
    }
    if settings.selection:
        described["outlets"] = asdict(settings.selection)
    return described | ({"model": model.describe()} if isinstance(model, Endpoint) else {})


def _workload(
    model: cm.Model | Endpoint, settings: CueTrustSettings, checked: StimulusSet, notes: Any
) -> Workload:
    pages = "texts" if settings.stimuli.medium == "text" else "pages"
    return Workload(f"{len(settings.stimuli.table):,} {pages}.")


STUDY = Study(
    "cuetrust",
    "CueTrust: which cues outweigh the evidence?",
    design,
    [scores],
    [report.opening, report.details],
    CueTrustSettings,
    _describe,
    CueTrustResults,
    _workload,
)
