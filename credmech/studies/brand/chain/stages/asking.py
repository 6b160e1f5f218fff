"""Draw the pages into the run folder, and ask about them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

import credmech as cm
from credmech.studies.brand.questions import Question, answer_columns
from credmech.study import StudyRun

PAGES_A_CHUNK = 16


def pages(run: StudyRun) -> None:
    """Save every set's pages and table."""

    def save(folder: Path) -> None:
        run.design.main.write(folder)
        for name, each in run.design.sets.items():
            each.write(folder, f"stimuli-{name}")

    run.write(save)


def ask(run: StudyRun, table: pd.DataFrame, text: str = "", image: str = "image") -> pd.DataFrame:
    """Label a prompt with each row: the study's question, or `text`, about the row's `image`."""
    text = text or run.settings.question.text
    return table.assign(prompt=[cm.Prompt(text, run.folder / name) for name in table[image]])


def score(
    run: StudyRun, name: str, table: pd.DataFrame, questions: Mapping[str, Question] | None = None
) -> pd.DataFrame:
    """Save the pages with a column for each of `questions`: by default `cred`, for the study's."""
    questions = questions or {"cred": run.settings.question}
    prompts = ask(run, table)
    return run.table(name, answer_columns, run.model, prompts, questions, chunk_size=PAGES_A_CHUNK)


def last_states(run: StudyRun, name: str, table: pd.DataFrame) -> cm.Activations:
    """The study's site in each layer, at the token from which the answer is read."""
    prompts, site = ask(run, table), run.settings.site
    return run.activations(name, cm.cache, run.model, prompts, site, chunk_size=PAGES_A_CHUNK)
