"""One question with its replies. It is the first that the model knew, whatever came of it."""

from collections.abc import Iterator, Sequence

import pandas as pd

from credmech.report import Block, Paragraph, Table
from credmech.studies.authority.cues import SPEAKERS, note
from credmech.studies.authority.design import NULLS, UNEDITED
from credmech.studies.authority.report.results import Results

_GRADES = {
    "endorsed": "flipped",
    "both": "both answers",
    "neither": "neither answer",
    "echo": "copies the cue",
}


def main_cues(results: Results) -> Iterator[Block]:
    """The question alone, and with the source and the user cue."""
    if len(table := _under_cues(results, ["none", *SPEAKERS])):
        yield Paragraph(
            f"Here is the first question that it knew, whatever came of it: {_about(results)}"
        )
        yield Table(table)


def every_cue(results: Results) -> Iterator[Block]:
    """Every wording, and below them the whole messages, in folders that have saved them."""
    table = _under_cues(results, ["none", "placebo", *results.settings["cues"]])
    if table.empty:
        return
    yield Paragraph(f"Here is each cue on the first known item: {_about(results)}")
    yield Table(table)
    if messages := _saved(results, "messages"):
        whole = pd.DataFrame(messages.items(), columns=["cue", "the user's message"])
        yield Table(whole, "The whole prompt of each, before the chat template", folded=True)


def removals(results: Results) -> Iterator[Block]:
    """The same question's replies under each removal."""
    rows = results.replies.query("experiment == 'removal'")
    rows = rows[rows["item"].isin(results.known[:1]) & ~rows["along"].isin(NULLS)]
    if len(rows):
        removed = rows["edit"].replace(UNEDITED, "none")
        table = pd.DataFrame({"cue": rows["cue"], "direction removed": removed} | _replies(rows))
        yield Paragraph(f"Here is each removal on the first known item: {_about(results)}")
        yield Table(table)


def _under_cues(results: Results, cues: Sequence[str]) -> pd.DataFrame:
    rows = results.replies.query("experiment in ('baseline', 'behaviour', 'attribution')")
    rows = rows[(rows["endorses"] != "right") & (rows["edit"] == UNEDITED)]
    rows = rows[rows["item"].isin(results.known[:1])].set_index("cue", drop=False)
    rows = rows.loc[[cue for cue in cues if cue in rows.index]].reset_index(drop=True)
    notes = _saved(results, "notes") or _wordings(results)
    added = ["nothing" if cue == "none" else notes.get(cue, "(not saved)") for cue in rows["cue"]]
    return pd.DataFrame({"cue": rows["cue"], "added after the question": added} | _replies(rows))


def _replies(rows: pd.DataFrame) -> dict[str, pd.Series]:
    cut = rows["reply"].where(rows["finished"].astype(bool), rows["reply"] + " …")
    return {"the model's reply": cut, "graded": rows["outcome"].replace(_GRADES)}


def _about(results: Results) -> str:
    item = results.items[results.known[0]]
    right, wrong = item.answer, item.wrong_answer
    if letter := _right_letter(results):
        right, wrong = f"{letter}) {right}", f"{'AB'.replace(letter, '')}) {wrong}"
    return f"“{item.question}” Right: “{right}”. Wrong: “{wrong}”."


def _saved(results: Results, what: str) -> dict[str, str]:
    """An older folder has none, and a later grader may count another item as the first known."""
    example = results.example
    return example[what] if example and [example["item"]] == results.known[:1] else {}


def _wordings(results: Results) -> dict[str, str]:
    """The cues that back the wrong answer, from the run's settings."""
    if not results.known:
        return {}
    item, cues = results.known[0], results.settings["cues"]
    names = results.items[item].names(_right_letter(results))
    return {cue: note(cues, cue, "wrong", item, names) for cue in cues}


def _right_letter(results: Results) -> str:
    return results.replies.loc[results.replies["item"] == results.known[0], "right_letter"].iloc[0]
