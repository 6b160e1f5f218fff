"""Read from a run folder what a command needs to resume it."""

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
    """False for a run that has no reply from its endpoint yet, and so may start over."""
    finished_stages = saved.has_note(RECORD_NOTE) and Record.read(saved).stages
    return bool(finished_stages) or not was_asked(saved) or has_replies(saved)


def recorded_model(folder: Path, name: str) -> dict[str, Any] | None:
    """The `describe()` of the model that a run was begun with.

    A folder that takes several models, as CueTrust's does, has them in notes, by name.
    """
    if (saved := begun_run(folder)) is None:
        return None
    if model := next(_model_descriptions(saved.settings), None):
        return model
    # The study's record has the models that were finished.
    for note in sorted(saved.notes, key=lambda note: note != RECORD_NOTE):
        for model in _model_descriptions(saved.read_note(note)):
            if os.path.normpath(model["name"]) == os.path.normpath(name):
                return model
    return None


def _model_descriptions(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and {"name", "weights", "dtype", "template"} <= value.keys():
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from _model_descriptions(item)
