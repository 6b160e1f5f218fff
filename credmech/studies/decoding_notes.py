"""What a study's report says of how the model answered: after a thought, or by sampling."""

import credmech as cm
from credmech.endpoints.endpoint import count_replies
from credmech.report import Verdict
from credmech.report.prose import Prose
from credmech.store.files import PathLike
from credmech.store.runs import read_run
from credmech.study import StudyRun

_NOTE = "thinks"
_PROSE = Prose("studies/templates/decoding_notes.j2")


def record(run: StudyRun) -> None:
    """Save whether thinking was enabled, for a local model that can think."""
    if isinstance(run.model, cm.Model) and run.model.thinks is not None:
        run.saved.write_note(_NOTE, run.model.thinks)


def recorded(folder: PathLike) -> bool | None:
    """What `record` saved. None for a model that cannot think, and in an older folder."""
    saved = read_run(folder)
    return saved.read_note(_NOTE) if saved.has_note(_NOTE) else None


def on_replies(thinks: bool | None, thought: int, replies: int) -> list[Verdict]:
    """Verdicts for a local model that gave `replies` replies, `thought` of them after a thought."""
    return _PROSE.verdicts("on_replies", thinks, thought, replies)


def on_scores(thinks: bool | None, name: str = "The model") -> list[Verdict]:
    """A warning if a local model can think, since its answers' probabilities are read without."""
    return [] if thinks is None else _PROSE.verdicts("on_scores", name)


def at_endpoint(folder: PathLike) -> list[Verdict]:
    """Verdicts on how many of an endpoint's saved replies had a thought, or were sampled."""
    return _PROSE.verdicts("at_endpoint", count_replies(read_run(folder)))
