"""The two readouts, replies and margins, as saved rows.

Every prompt meets every edit, and no edit, in one call, so that the engine shares their work and
an edited row has an unedited one that took the same path.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import pandas as pd

import credmech as cm
from credmech.endpoints.endpoint import Endpoint
from credmech.studies.authority.design import NO_CHANGE, START, Change
from credmech.study import StudyRun

ROWS_A_CHUNK = 384
"""Each step of a chunk's replies reads all weights, however few rows it has."""
Conditions = Mapping[Change, cm.Edit]
NO_EDITS: Conditions = {}


def replies(
    run: StudyRun,
    experiment: str,
    prompts: pd.DataFrame,
    edits: Conditions = NO_EDITS,
    part: str = "",
) -> pd.DataFrame:
    """The greedy replies. `part` tells apart a stage's calls for one experiment."""
    if prompts.empty:
        return prompts
    save = _saving(run, "replies", edits, part or experiment)
    prompts, longest = prompts.assign(experiment=experiment), run.design.max_new_tokens
    if isinstance(run.model, Endpoint):
        return save(run.model.replies, prompts.assign(**NO_CHANGE._asdict()), longest, run.saved)
    return save(cm.replies, run.model, prompts, {NO_CHANGE: [], **edits}, max_new_tokens=longest)


def margins(
    run: StudyRun,
    experiment: str,
    prompts: pd.DataFrame,
    edits: Conditions = NO_EDITS,
    part: str = "",
) -> pd.DataFrame:
    """log p(wrong) − log p(right) after `START`, as `score`, with the `mass` on the two."""
    if prompts.empty:
        return prompts
    begun = [replace(prompt, prefill=START) for prompt in prompts["prompt"]]
    prompts = prompts.assign(prompt=begun, experiment=experiment)
    readout = cm.LogitDiff(prompts["wrong"], prompts["right"])
    save = _saving(run, "margins", edits, part or experiment)
    return save(cm.sweep, run.model, prompts, readout, {NO_CHANGE: [], **edits})


def both(
    run: StudyRun, experiment: str, prompts: pd.DataFrame, edits: Conditions, part: str = ""
) -> None:
    """Both readouts. Replies cost more, so they meet one null of each kind."""
    margins(run, experiment, prompts, edits, part)
    replies(run, experiment, prompts, {c: edit for c, edit in edits.items() if c.draw < 2}, part)


def _saving(run: StudyRun, table: str, edits: Conditions, part: str) -> partial[pd.DataFrame]:
    """`run.table`, with an item's prompts in one chunk, since they share their first tokens."""
    size = ROWS_A_CHUNK // (1 + len(edits))
    return partial(run.table, table, by="item", part=part, chunk_size=size)
