"""The files of a run's stages and notes.

The ledger has an empty file for each that was finished, so that a lost one is noticed.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import pandas as pd
import pyarrow as pa

from credmech.errors import CredmechError
from credmech.store import files
from credmech.store.manifest import Manifest
from credmech.store.requests import Request
from credmech.store.runs.engine_cache import EngineCache
from credmech.store.seals import Seal, checksum, file_checksum

_SUFFIXES = {"rows": "parquet", "tensors": "safetensors"}


@dataclasses.dataclass(frozen=True)
class StagePlan:
    """The content of `stage.json`. A chunk is done when its file exists.

    Each chunk's seal derives from `id`, the digest of the first request. Version 1 had no
    `request`, and its chunks are not `sealed`.
    """

    kind: str
    n_items: int
    chunk_size: int
    id: str
    request: Request | None
    sealed: bool = True

    @classmethod
    def new(cls, kind: str, n_items: int, chunk_size: int, request: Request) -> Self:
        """The plan of a stage that begins now."""
        plan_id = files.json_digest([kind, n_items, chunk_size, dataclasses.asdict(request)])
        return cls(kind, n_items, chunk_size, plan_id, request)

    @property
    def spans(self) -> list[range]:
        """The items of each chunk."""
        starts = range(0, self.n_items, self.chunk_size)
        return [range(start, min(start + self.chunk_size, self.n_items)) for start in starts]


class Stage:
    """One stage of the run in `run_folder`, whether it is begun or not."""

    def __init__(self, run_folder: Path, manifest: Manifest, name: str) -> None:
        self.name, self._manifest = name, manifest
        self.folder = run_folder / "chunks" / _file_name(name)
        self.plan_path = self.folder / "stage.json"
        self.ledger_entry = run_folder / "ledger" / "stages" / _file_name(name)
        self.set_aside_mark = self.folder / "set-aside"
        # While it exists, some chunks are of new code and others may be of the old.
        self.replacing = self.folder / "replacing"

    def plan(self) -> StagePlan | None:
        if not self.plan_path.exists():
            return None
        seal = self._plan_seal()
        saved = seal.read_json()
        try:
            if "items_digest" in saved:
                saved = {"id": saved.pop("items_digest"), "request": None, "sealed": False, **saved}
            saved["request"] = saved["request"] and Request.from_json(saved["request"])
            plan = StagePlan(**saved)
            if plan.kind in _SUFFIXES and plan.chunk_size > 0 and plan.n_items >= 0:
                return plan
        except (KeyError, TypeError, AttributeError):
            pass
        raise seal.damaged("it does not describe a stage")

    def write_plan(self, plan: StagePlan) -> None:
        self._plan_seal().write_json(dataclasses.asdict(plan))

    def chunk_path(self, plan: StagePlan, span: range) -> Path:
        return self.folder / f"{span.start:08d}.{_SUFFIXES[plan.kind]}"

    def missing(self, plan: StagePlan) -> list[range]:
        """The chunks that are not saved."""
        return [span for span in plan.spans if not self.chunk_path(plan, span).exists()]

    def why_incomplete(self) -> str | None:
        """What the stage lacks, for a message; None if it is complete."""
        if (plan := self.plan()) is None:
            return f"the stage {self.name!r} lacks {self.plan_path}"
        if missing := self.missing(plan):
            done, first = len(plan.spans) - len(missing), self.chunk_path(plan, missing[0])
            return (
                f"the stage {self.name!r} has {done} of its {len(plan.spans)} chunks, and lacks "
                f"{first}"
            )
        if self.replacing.exists():
            return f"the stage {self.name!r} was stopped while its chunks were being replaced"
        return None

    def content_id(self) -> str:
        """A digest of its chunks' files."""
        return files.json_digest([*map(file_checksum, self._chunk_paths())])

    def engine_cache(self, plan: StagePlan, span: range) -> EngineCache:
        """The engine's saved results for one chunk."""
        asked = files.json_digest([self._manifest.id, "engine", self.name, span.start])
        seal = Seal(self.folder / f"engine-{span.start:08d}.safetensors", asked)
        return EngineCache(seal, len(plan.spans), is_resumed=self.chunk_path(plan, span).exists())

    def read(self, plan: StagePlan, span: range) -> Any:
        """One chunk's table or tensors."""
        seal = self._chunk_seal(plan, span)
        return seal.read_frame() if plan.kind == "rows" else seal.read_tensors()

    def write(self, plan: StagePlan, span: range, result: Any) -> None:
        """Save one chunk. A saved one with other content is first copied into `replacing`."""
        path, seal = self.chunk_path(plan, span), self._chunk_seal(plan, span)
        content = self._to_arrow(result) if plan.kind == "rows" else result
        if path.exists():
            if _is_same(content, self.read(plan, span)):
                return
            self._back_up(path)
        (seal.write_frame if plan.kind == "rows" else seal.write_tensors)(content)

    def begin_anew(self, plan: StagePlan) -> None:
        """Move all chunks into `replacing`, and save a plan with other spans."""
        for path in self._chunk_paths():
            self._back_up(path)
            path.unlink()
        self.write_plan(plan)

    def end_replacing(self) -> Path | None:
        """Rename `replacing` to `replaced-N`, and return that folder if there is one."""
        if not self.replacing.exists():
            return None
        folders = (self.folder / f"replaced-{number}" for number in itertools.count(1))
        return self.replacing.rename(next(folder for folder in folders if not folder.exists()))

    def _chunk_paths(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]" * 8 + ".*"))

    def _back_up(self, path: Path) -> None:
        # After a kill the folder may have it already, from when the stage was last complete.
        if not (self.replacing / path.name).exists():
            files.write_bytes(self.replacing / path.name, path.read_bytes())

    def _to_arrow(self, frame: pd.DataFrame) -> pa.Table:
        if not isinstance(frame, pd.DataFrame):
            raise CredmechError(f"compute must return a DataFrame, not a {type(frame).__name__}.")
        try:
            return pa.Table.from_pandas(frame, preserve_index=False)
        except (pa.ArrowException, ValueError) as error:
            raise CredmechError(
                f"The rows of {self.name!r} cannot be saved; each column needs a name of its own "
                f"and one plain type: {error}"
            ) from error

    def _plan_seal(self) -> Seal:
        asked = files.json_digest([self._manifest.id, "stage", self.name])
        return Seal(self.plan_path, asked, required=self._manifest.begun_in_version > 1)

    def _chunk_seal(self, plan: StagePlan, span: range) -> Seal:
        asked = files.json_digest([self._manifest.id, self.name, plan.id, span.start])
        return Seal(self.chunk_path(plan, span), asked, required=plan.sealed)


class Note:
    """One note of the run in `run_folder`, whether it is written or not."""

    def __init__(self, run_folder: Path, manifest: Manifest, name: str) -> None:
        self.name, self.path = name, run_folder / "notes" / f"{_file_name(name)}.json"
        self.ledger_entry = run_folder / "ledger" / "notes" / _file_name(name)
        asked = files.json_digest([manifest.id, "note", name])
        self._seal = Seal(self.path, asked, required=manifest.begun_in_version > 1)

    def engine_cache(self) -> EngineCache:
        return EngineCache(Seal(self.path.with_suffix(".safetensors"), self._seal.asked))

    def why_incomplete(self) -> str | None:
        return None if self.path.exists() else f"the note {self.name!r} lacks {self.path}"

    def read(self) -> tuple[Any, Request | None]:
        """The value, and its request if that was recorded."""
        saved = self._seal.read_json()
        # In version 1 the file is the bare value.
        if not isinstance(saved, Mapping) or set(saved) != {"value", "request"}:
            return saved, None
        return saved["value"], saved["request"] and Request.from_json(saved["request"])

    def write(self, value: Any, request: Request | None) -> None:
        self._seal.write_json({"value": value, "request": request and dataclasses.asdict(request)})
        files.touch(self.ledger_entry)


def _is_same(new: pa.Table | Mapping[str, Any], saved: Any) -> bool:
    if isinstance(new, pa.Table):
        return saved.equals(new.to_pandas())
    return set(new) == set(saved) and all(checksum(new[n]) == checksum(saved[n]) for n in saved)


def _file_name(name: str) -> str:
    if not name or name.startswith("."):
        raise CredmechError(
            f"{name!r} cannot name a stage or note: it is empty or starts with '.'."
        )
    return quote(name, safe="")
