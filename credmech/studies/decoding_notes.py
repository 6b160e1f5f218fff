"""What a study's report says of how the model answered: after a thought, or by sampling."""

from collections.abc import Iterator

import credmech as cm
from credmech.endpoints.endpoint import count_replies
from credmech.report import Verdict
from credmech.store.files import PathLike
from credmech.store.runs import read_run
from credmech.study import StudyRun

_NOTE = "thinks"


def record(run: StudyRun) -> None:
    """Save whether thinking was enabled, for a local model that can think."""
    if isinstance(run.model, cm.Model) and run.model.thinks is not None:
        run.saved.write_note(_NOTE, run.model.thinks)


def recorded(folder: PathLike) -> bool | None:
    """What `record` saved. None for a model that cannot think, and in an older folder."""
    saved = read_run(folder)
    return saved.read_note(_NOTE) if saved.has_note(_NOTE) else None


def on_replies(thinks: bool | None, thought: int, replies: int) -> Iterator[Verdict]:
    """For a local model, of whose `replies` some number `thought` first."""
    if thought:
        yield Verdict(
            f"The model thought before {thought:,} of its {replies:,} replies.",
            "Only what follows a thought is graded. Margins and directions are read with no "
            "thought before them.",
        )
    elif thinks:
        yield Verdict("Thinking was enabled, but none of the replies has a thought.")
    elif thinks is False:
        yield Verdict(
            "The model can think before it answers, but did not here.",
            "It may answer otherwise when it does. To let it, start a new run with --template "
            "enable_thinking=true, or its template's own switch, and a larger --max-new-tokens.",
            "warning",
        )


def on_scores(thinks: bool | None, name: str = "The model") -> Iterator[Verdict]:
    """For a local model that is scored by the probabilities of its answers."""
    if thinks is not None:
        yield Verdict(
            f"{name} can think before it answers, but its scores are read with no thought.",
            "It may answer otherwise after one. To measure that, serve it at an --endpoint.",
            "warning",
        )


def at_endpoint(folder: PathLike) -> Iterator[Verdict]:
    """For a closed model, by all replies that the folder holds; also if they were sampled."""
    counts = count_replies(read_run(folder))
    if counts.reasoned:
        yield Verdict(
            f"The model thought before {counts.reasoned:,} of its {counts.replies:,} replies.",
            "Only what follows a thought is graded.",
        )
    if counts.sampled:
        yield Verdict(
            f"{counts.sampled:,} replies were sampled, not greedy: they were not asked at "
            "temperature 0.",
            "Any of them may have come out otherwise by chance.",
            "warning",
        )
