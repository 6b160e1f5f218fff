"""The two readouts, replies and margins, as saved rows.

One call runs each prompt unedited and under every edit, so that the engine shares their work, and
an edited row is compared with an unedited one that was computed in the same way.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import pandas as pd

import credmech as cm
from credmech.studies.authority.design import NO_EDIT, START, EditLabel
from credmech.study import Endpoint, StudyRun

ROWS_A_CHUNK = 384
"""Large, since each decoding step reads all the weights, however few rows it has."""
LabelledEdits = Mapping[EditLabel, cm.Edit]
NO_EDITS: LabelledEdits = {}


def replies(
    run: StudyRun,
    experiment: str,
    prompts: pd.DataFrame,
    edits: LabelledEdits = NO_EDITS,
    part: str = "",
) -> pd.DataFrame:
    """The greedy replies. `part` tells apart a stage's calls for one experiment."""
    if prompts.empty:
        return prompts
    save = _table_saver(run, "replies", edits, part or experiment)
    prompts, longest = prompts.assign(experiment=experiment), run.design.max_new_tokens
    if isinstance(run.model, Endpoint):
        return save(run.model.replies, prompts.assign(**NO_EDIT._asdict()), longest, run.saved)
    return save(cm.replies, run.model, prompts, {NO_EDIT: [], **edits}, max_new_tokens=longest)


def margins(
    run: StudyRun,
    experiment: str,
    prompts: pd.DataFrame,
    edits: LabelledEdits = NO_EDITS,
    part: str = "",
) -> pd.DataFrame:
    """log p(wrong) − log p(right) after `START`, as `score`, with the `mass` on the two."""
    if prompts.empty:
        return prompts
    prefilled = [replace(prompt, prefill=START) for prompt in prompts["prompt"]]
    prompts = prompts.assign(prompt=prefilled, experiment=experiment)
    readout = cm.LogitDiff(prompts["wrong"], prompts["right"])
    save = _table_saver(run, "margins", edits, part or experiment)
    return save(cm.sweep, run.model, prompts, readout, {NO_EDIT: [], **edits})


def both_readouts(
    run: StudyRun, experiment: str, prompts: pd.DataFrame, edits: LabelledEdits, part: str = ""
) -> None:
    """Save both readouts. Replies cost more, so they get only the first null of each kind."""
    margins(run, experiment, prompts, edits, part)
    fewer_edits = {label: edit for label, edit in edits.items() if label.draw < 2}
    replies(run, experiment, prompts, fewer_edits, part)


def _table_saver(
    run: StudyRun, table: str, edits: LabelledEdits, part: str
) -> partial[pd.DataFrame]:
    """`run.table`, with an item's prompts in one chunk, since they share their first tokens."""
    size = ROWS_A_CHUNK // (1 + len(edits))
    return partial(run.table, table, by="item", part=part, chunk_size=size)
