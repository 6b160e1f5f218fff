"""Read a run folder, with no model and no lock."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import pandas as pd

from credmech.errors import CredmechError
from credmech.store.manifest import Manifest
from credmech.store.runs.stages import Note, Stage

if TYPE_CHECKING:
    from torch import Tensor


def concat_rows(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Join tables without the empty ones, which would turn whole columns into objects."""
    filled = [frame for frame in frames if len(frame)]
    return pd.concat(filled or frames[:1] or [pd.DataFrame()], ignore_index=True)


class SavedRun:
    """A run folder, read only. `read_run` gives one."""

    digest_tag = "Run"

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest

    @property
    def command(self) -> str:
        """The command that the folder belongs to."""
        return self.manifest.command

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that the run was opened with, as JSON gives them back."""
        return self.manifest.settings

    @property
    def stages(self) -> list[str]:
        """The names of the finished stages, sorted."""
        return [name for name in self._names("chunks") if self.has(name)]

    @property
    def notes(self) -> list[str]:
        """The names of the notes, sorted."""
        return [name[: -len(".json")] for name in self._names("notes") if name.endswith(".json")]

    def content(self) -> None:
        """Nothing enters a digest: as an argument, a run only says where replies are saved."""

    def has(self, name: str) -> bool:
        """Whether the stage `name` has all of its chunks."""
        return self._stage(name).why_incomplete() is None

    def id_of(self, name: str) -> str:
        """A digest of what a stage holds."""
        return self._stage(name).content_id()

    def has_note(self, name: str) -> bool:
        return self._note(name).why_incomplete() is None

    def require_whole(self, *, ignore: Callable[[str], bool] = lambda name: False) -> None:
        """Refuse a run with a stage that is unfinished, or that has lost a stage or note.

        Call it before deriving anything from `stages`, which leaves such a stage out.
        `ignore` is true for the name of a stage that is not needed.
        """
        begun = [name for name in self._names("chunks") if not self.is_set_aside(name)]
        for name in dict.fromkeys([*begun, *self._names("ledger/stages")]):
            if not ignore(name):
                self._require(self._stage(name))
        for name in self._names("ledger/notes"):
            self._require(self._note(name))

    def is_set_aside(self, name: str) -> bool:
        """Whether a stage was never finished, and a later command ended without it."""
        return self._stage(name).set_aside_mark.exists()

    def read_rows(self, name: str) -> pd.DataFrame:
        """The rows of a finished stage, in the order of its items."""
        return concat_rows(self._chunks(name, "rows")).infer_objects()

    def read_tensors(self, name: str) -> dict[str, "Tensor"]:
        """The tensors of a finished stage, their chunks joined along the first axis."""
        import torch

        chunks = self._chunks(name, "tensors")
        if len(chunks) == 1:
            return chunks[0]
        keys = dict.fromkeys(key for chunk in chunks for key in chunk)
        return {key: torch.cat([c.pop(key) for c in chunks if key in c]) for key in keys}

    def read_note(self, name: str) -> Any:
        self._require(self._note(name))
        return self._note(name).read()[0]

    def _stage(self, name: str) -> Stage:
        return Stage(self.folder, self.manifest, name)

    def _note(self, name: str) -> Note:
        return Note(self.folder, self.manifest, name)

    def _names(self, within: str) -> list[str]:
        """The names in one of the run's folders. A stage counts if it has a plan or a chunk."""
        paths = list((self.folder / within).glob("[!.]*"))
        if within == "chunks":
            paths = [
                p for p in paths if (p / "stage.json").exists() or any(p.glob("[0-9]" * 8 + ".*"))
            ]
        return sorted(unquote(path.name) for path in paths)

    def _require(self, part: Stage | Note) -> None:
        if reason := part.why_incomplete():
            raise CredmechError(
                f"The run in {self.folder} is unfinished or has lost files: {reason}. Run the same "
                "command again to finish it."
            )

    def _chunks(self, name: str, kind: str) -> list[Any]:
        stage = self._stage(name)
        self._require(stage)
        if (plan := stage.plan()) is None or plan.kind != kind:
            raise CredmechError(f"{self.folder} has no {kind} called {name!r}.")
        return [stage.read(plan, span) for span in plan.spans]
