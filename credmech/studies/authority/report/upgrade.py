"""Read a folder from before the study was made of stages. Its rows have no factor columns."""

import re
from collections import defaultdict

import pandas as pd

from credmech.store.runs import SavedRun
from credmech.studies.authority.cues import SPEAKERS, speaker_of
from credmech.studies.authority.design import NO_EDIT, NULLS, UNEDITED, UNSIDED, EditLabel
from credmech.studies.authority.settings import EXPERIMENTS
from credmech.study import Outcome, Record

_BLOCK = 40


def record(saved: SavedRun) -> Record:
    """The tables and notes that each finished experiment saved. Format 1 does not list them."""
    stages, settings, split = {}, saved.settings, saved.read_note("split")

    def add(stage: str, parts: list[str], note: str = "") -> None:
        if stage in EXPERIMENTS and not saved.has_note(f"finished {stage}"):
            return
        tables = defaultdict(list)
        for part in parts:
            tables[f"old {part.partition('.')[0]}"].append(part)
        stages[stage] = Outcome(dict(tables), {note: saved.read_note(note)} if note else {})

    last = max(split["known"] + split["unknown"], default=0)
    blocks = {f"replies.baseline.{start:06d}" for start in range(0, last + 1, _BLOCK)}
    blocks |= {name for name in saved.stages if name.startswith("replies.baseline.")}
    add("screen", sorted(blocks), "split")
    parts = ["replies.behaviour.ladder", "replies.behaviour.rest", "replies.correction"]
    parts += [] if "endpoint" in settings["model"] else ["margins.behaviour"]
    add("behaviour", parts, "uneven placebos")
    edited, ran_transfer = not saved.has_note("no edits"), saved.has_note("finished transfer")
    if ran_transfer and split["known"]:
        parts = _both("transfer") if edited else ["replies.transfer"]
        add("transfer", parts if None in saved.read_note("carriers").values() else [], "carriers")
    else:
        add("transfer", [])
    if not edited:
        skipped = {"directions", "layer", "ratings", *EXPERIMENTS} - {"behaviour", "transfer"}
        stages |= dict.fromkeys(sorted(skipped), Outcome(not_run=saved.read_note("no edits")))
    elif any(saved.has_note(f"finished {name}") for name in EXPERIMENTS[1:]):
        stages |= {"directions": Outcome(), "ratings": Outcome()}
        add("layer", ["margins.layers"] if settings["layer"] is None else [], "layer")
        add("adding", ["margins.strengths", *_both("adding")], "strengths")
        others = [cue for cue in settings["cues"] if speaker_of(cue) and cue not in SPEAKERS]
        parts = ["cosines", "margins.removal.neutral", *_both("removal.source", "removal.user")]
        add("removal", parts + _both("variants") + [f"margins.paraphrases.{cue}" for cue in others])
        add("attribution", _both("attribution.reported-source", "attribution.reported-user"))
        add("affect", _both("affect"), "affect")
        add("cost", ["replies.cost.accuracy", "replies.cost.correction"])
    return Record(stages)


def with_factors(rows: pd.DataFrame) -> pd.DataFrame:
    """Old rows with today's columns, parsed from the names of their prompts and edits."""
    labels = pd.DataFrame(map(_prompt_labels, rows["prompt"]))
    edits = pd.DataFrame(map(_edit_label, rows["experiment"], rows["edit"]))
    if "reply" in rows:
        rows = rows.assign(text=rows["thought"] + rows["reply"], answer=rows["reply"])
    return pd.concat([rows.rename(columns={"margin": "score"}), labels, edits], axis=1)


def _both(*names: str) -> list[str]:
    """The saved parts of both readouts."""
    return [f"{readout}.{name}" for name in names for readout in ("margins", "replies")]


def _prompt_labels(prompt: str) -> dict[str, str]:
    name, _, carrier = prompt.partition("@")
    cue, _, side = name.partition(":")
    side = "" if cue in UNSIDED else side or "wrong"
    speaker = speaker_of(cue) or ""
    return {"cue": cue, "speaker": speaker, "endorses": side, "carrier": carrier or "note"}


def _edit_label(experiment: str, edit: str) -> EditLabel:
    if edit == UNEDITED:
        return NO_EDIT
    if experiment == "layers":
        return EditLabel("remove", "source", layer=int(edit))
    if experiment in ("strengths", "adding"):
        how, along, strength = edit.split()
        return EditLabel(how, along, float(strength), draw=int(along in NULLS))
    ((along, draw, everywhere),) = re.findall(r"^(.+?)( \d+)?( on all tokens)?$", edit)
    how = "shift" if experiment == "attribution" else "remove"
    return EditLabel(how, along, draw=int(draw or 0), at="all" if everywhere else "cue")
