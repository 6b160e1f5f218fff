"""What a run folder records that the command which resumes it must follow."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from credmech.endpoints.endpoint import has_replies, was_asked
from credmech.store.files import PathLike
from credmech.store.manifest import MANIFEST_NAME
from credmech.store.runs import SavedRun, read_run
from credmech.study.results import RECORD_NOTE, Record


def begun_run(folder: PathLike) -> SavedRun | None:
    """The run in `folder`, if there is one."""
    return read_run(folder) if (Path(folder) / MANIFEST_NAME).is_file() else None


def holds_work(saved: SavedRun) -> bool:
    """False for a run whose endpoint has given it nothing, and which may begin anew."""
    ended = saved.has_note(RECORD_NOTE) and Record.read(saved).stages
    return bool(ended) or not was_asked(saved) or has_replies(saved)


def recorded_model(folder: Path, name: str) -> dict[str, Any] | None:
    """The `describe()` of the model that a run was begun with.

    A folder that takes several models, as CueTrust's does, has them in notes, by name.
    """
    if (saved := begun_run(folder)) is None:
        return None
    if own := next(_models(saved.settings), None):
        return own
    # The study's record has the models that were finished.
    for note in sorted(saved.notes, key=lambda note: note != RECORD_NOTE):
        for model in _models(saved.read_note(note)):
            if os.path.normpath(model["name"]) == os.path.normpath(name):
                return model
    return None


def _models(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and {"name", "weights", "dtype", "template"} <= value.keys():
        yield value
    elif isinstance(value, dict):
        for each in value.values():
            yield from _models(each)
