"""Draw the pages into the run folder, and ask about them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import credmech as cm
from credmech.studies import decoding_notes, rounding
from credmech.studies.brand.chain.design import NEEDS_WEIGHTS
from credmech.studies.brand.measures.endpoints import find_scoring, require_scored
from credmech.studies.brand.measures.questions import Question, answer_columns, with_question
from credmech.studies.brand.medium import takes_chat
from credmech.study import Endpoint, Skip, StudyRun

# Activations are cached along with the scores only up to this many values: 512 MiB.
_MOST_AHEAD = 2**27
# Texts of one article share a prefix, which is reused only within a chunk.
_PAGES_A_CHUNK = {"pages": 16, "text": 40}


class ScoredPages(NamedTuple):
    """Pages with their `cred`, and their last-token activations if those were cached too."""

    rows: pd.DataFrame
    states: cm.Activations | None


def pages(run: StudyRun) -> None:
    """Save every set's pages and table, and the noise floor or how an endpoint is scored."""

    def save(folder: Path) -> None:
        run.design.main.write(folder)
        for name, stimuli in run.design.sets.items():
            stimuli.write(folder, f"stimuli-{name}")

    run.write(save)
    decoding_notes.record(run)
    if isinstance(run.model, Endpoint):
        first = show(run, run.design.main.table[:1])["prompt"][0]
        run.note("scoring", find_scoring(run, first, run.settings.question))
    else:
        rounding.record(run, ask(run, run.design.named[: rounding.N_PROMPTS]), readout(run))


def require_weights(run: StudyRun) -> None:
    """Skip a stage that looks inside the model, if that is behind an endpoint."""
    if isinstance(run.model, Endpoint):
        raise Skip(NEEDS_WEIGHTS)


def show(run: StudyRun, table: pd.DataFrame, image: str = "image") -> pd.DataFrame:
    """Add a `prompt` to each row: the page that its `image` names, with no question yet."""
    design, chat = run.design, takes_chat(run.model)
    shown = [design.set_of(name).shown(name, run.folder, chat) for name in table[image]]
    return table.assign(prompt=shown)


def ask(run: StudyRun, table: pd.DataFrame, text: str = "", image: str = "image") -> pd.DataFrame:
    """As `show`, with the study's question after each page, or `text`."""
    text = text or run.settings.question.text
    return table.assign(
        prompt=[with_question(page, text) for page in show(run, table, image)["prompt"]]
    )


def readout(run: StudyRun) -> cm.LogitDiff:
    """The readout of the study's question."""
    return run.settings.question.readout(takes_chat(run.model))


def chunk_size(run: StudyRun) -> int:
    """How many pages are saved at a time."""
    return _PAGES_A_CHUNK[run.design.main.medium]


def score(
    run: StudyRun, name: str, table: pd.DataFrame, questions: Mapping[str, Question] | None = None
) -> pd.DataFrame:
    """Save the pages with a column for each of `questions`: by default `cred`, for the study's."""
    questions = questions or {"cred": run.settings.question}
    pages = table if "prompt" in table else show(run, table)
    arguments = run.model, pages, questions, run.saved
    return require_scored(run.table(name, answer_columns, *arguments, chunk_size=chunk_size(run)))


def last_states(run: StudyRun, name: str, table: pd.DataFrame) -> cm.Activations:
    """Cache the study's site in each layer, at the token from which the answer is read."""
    require_weights(run)
    prompts, site = ask(run, table), run.settings.site
    return run.activations(name, cm.cache, run.model, prompts, site, chunk_size=chunk_size(run))


def score_with_states(run: StudyRun, name: str, table: pd.DataFrame) -> ScoredPages:
    """`score`, and `last_states` from the same pass if the model is local and they are few."""
    model = run.model
    if isinstance(model, Endpoint) or len(table) * model.n_layers * model.d_model > _MOST_AHEAD:
        return ScoredPages(score(run, name, table), None)
    arguments, size = (model, ask(run, table)["prompt"], run.settings.site), chunk_size(run)
    acts = run.activations(name, cm.cache, *arguments, readout=readout(run), chunk_size=size)
    assert acts.labels is not None
    rows = table.assign(cred=acts.labels["score"].to_numpy(), mass=acts.labels["mass"].to_numpy())
    run.keep(name, rows)
    return ScoredPages(rows, cm.Activations(acts, model.origin, model.n_layers, labels=rows))
