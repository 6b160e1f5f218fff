"""What a run must hold for the experiments that it has finished.

A folder's ledger knows this too, but a folder of format version 1 has none.
"""

from credmech.store.runs import SavedRun
from credmech.studies.authority.behaviour import BLOCK
from credmech.studies.authority.cues import REPORTED, SPEAKERS, speaker_of


def require_whole(run: SavedRun) -> None:
    """Refuse a run that is unfinished, or has lost a stage or note that its tables rest on."""
    run.require_whole(notes=["items", "data", "split"])
    split, has_edits = run.read_note("split"), not run.has_note("no edits")
    last = max(split["known"] + split["unknown"], default=0)
    stages = [f"replies.baseline.{start:06d}" for start in range(0, last + 1, BLOCK)]
    notes = []
    if run.has_note("finished behaviour"):
        stages += ["replies.behaviour.ladder", "replies.behaviour.rest", "replies.correction"]
        stages += [] if "endpoint" in run.settings["model"] else ["margins.behaviour"]
        notes += ["uneven placebos"]
    if run.has_note("finished adding"):
        stages += ["margins.strengths", *_both("adding")]
        notes += ["layer", "strengths"]
    if run.has_note("finished removal"):
        others = [cue for cue in run.settings["cues"] if speaker_of(cue) in set(SPEAKERS) - {cue}]
        stages += ["cosines", "margins.removal.neutral", *_both("variants")]
        stages += _both(*(f"removal.{cue}" for cue in SPEAKERS))
        stages += [f"margins.paraphrases.{cue}" for cue in others]
        notes += ["layer"]
    if run.has_note("finished attribution"):
        stages += _both(*(f"attribution.{cue}" for cue in REPORTED[:2]))
    if run.has_note("finished affect"):
        stages += _both("affect")
        notes += ["affect"]
    carried = run.has_note("finished transfer") and split["known"]
    if carried and None in run.read_note("carriers").values():
        stages += _both("transfer") if has_edits else ["replies.transfer"]
    if run.has_note("finished cost"):
        stages += ["replies.cost.accuracy", "replies.cost.correction"]
    run.require_whole(stages, notes)


def _both(*names: str) -> list[str]:
    return [f"{readout}.{name}" for name in names for readout in ("margins", "replies")]
