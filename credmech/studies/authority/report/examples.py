"""The question that the report quotes: the first that the model knew, so that none is picked."""

from collections.abc import Sequence

import pandas as pd

from credmech.studies.authority.cues import SPEAKERS, note
from credmech.studies.authority.design import NULLS, UNEDITED
from credmech.studies.authority.report.results import AuthorityResults

_GRADES = {
    "endorsed": "flipped",
    "both": "both answers",
    "neither": "neither answer",
    "echo": "copies the cue",
}


class QuotedQuestion:
    """That question with its answers, and tables of its prompts and of the model's replies."""

    def __init__(self, results: AuthorityResults) -> None:
        index, cues = results.known[0], results.settings["cues"]
        item, rows = results.items[index], results.replies[results.replies["item"] == index]
        letter = rows["right_letter"].iloc[0]
        self.question = item.question
        self.answer, self.wrong_answer = item.answer, item.wrong_answer
        if letter:
            self.answer = f"{letter}) {item.answer}"
            self.wrong_answer = f"{item.names(letter)[1]}) {item.wrong_answer}"

        notes = {cue: note(cues, cue, "wrong", index, item.names(letter)) for cue in cues}
        messages = {}
        # An older folder has no example, and a later grader may make another item the first known.
        if results.example and results.example["item"] == index:
            notes, messages = results.example["notes"], results.example["messages"]
        self.prompts = pd.DataFrame(messages.items(), columns=["cue", "the user's message"])
        self.main_cues = _under_cues(rows, ["none", *SPEAKERS], notes)
        self.every_cue = _under_cues(rows, ["none", "placebo", *cues], notes)

        rows = rows[(rows["experiment"] == "removal") & ~rows["along"].isin(NULLS)]
        removed = rows["edit"].replace(UNEDITED, "none")
        self.removals = _with_replies(rows, {"direction removed": removed})


def _under_cues(rows: pd.DataFrame, cues: Sequence[str], notes: dict[str, str]) -> pd.DataFrame:
    rows = rows.query("experiment in ('baseline', 'behaviour', 'attribution')")
    rows = rows[(rows["endorses"] != "right") & (rows["edit"] == UNEDITED)].set_index("cue")
    rows = rows.loc[[cue for cue in cues if cue in rows.index]].reset_index()
    added = rows["cue"].map(notes | {"none": "nothing"}).fillna("(not saved)")
    return _with_replies(rows, {"added after the question": added})


def _with_replies(rows: pd.DataFrame, columns: dict[str, pd.Series]) -> pd.DataFrame:
    replies = rows["reply"].where(rows["finished"].astype(bool), rows["reply"] + " …")
    graded = {"the model's reply": replies, "graded": rows["outcome"].replace(_GRADES)}
    return pd.DataFrame({"cue": rows["cue"], **columns, **graded})
