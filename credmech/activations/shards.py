"""Read the shards of an activation store, each of which holds some whole prompts.

A shard is an index in `shards/`, and a file of rows for each site in `rows/`. Before version 3,
the rows were tensors of the index, under their sites' names.
Each tensor of an index has a checksum, and so do each prompt's rows at each site.
"""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from safetensors import SafetensorError, safe_open
from torch import Tensor

from credmech.activations.row_files import RowFile, as_bytes, from_bytes
from credmech.errors import CredmechError
from credmech.store import files
from credmech.store.manifest import Manifest
from credmech.store.seals import Seal

ROWS = "rows"
BOS_CODES = {True: 1, False: 0, None: -1}
_PER_PROMPT = ["prompt", "length", "digest", "group"]
_SHARDS = "[0-9]" * 9 + ".safetensors"
_ADVICE = "Delete it and collect again into the same folder: only its prompts are redone."

FileVersion = tuple[int, ...]
"""A file's inode, size and change time."""


class Shard:
    """One shard. Checksums are verified on the first read, and again if a file changes."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self._seal = path, seal_of(path, manifest)
        self._checked: dict[str, FileVersion] = {}
        self._checked_prompts: dict[str, tuple[FileVersion, Bool[np.ndarray, " prompt"]]] = {}
        self._files: dict[str, RowFile] = {}
        with self._open() as file:
            self._names = set(self._seal.tensor_names(file))
            self.per_prompt = [
                self._seal.checked_tensor(file, name).clone() for name in _PER_PROMPT
            ]
        layout = json.loads(self.read("sites").numpy().tobytes()) if self.has("sites") else {}
        for name, (dtype, shape) in layout.items():
            self._files[name] = RowFile(rows_path(path, name), dtype, tuple(shape))
        self._starts = np.concatenate([[0], self.read("length").numpy().cumsum()])

    def has(self, name: str) -> bool:
        """Whether the index has that tensor."""
        return name in self._names

    @property
    def lacks_rows(self) -> bool:
        """Whether a site's file has been deleted."""
        return not all(file.path.exists() for file in self._files.values())

    def read(self, name: str, rows: Int[np.ndarray, " n"] | slice = slice(None)) -> Tensor:
        """Some rows of a site or of a tensor of the index, in the dtype that they are stored in."""
        if name in self._files:
            assert not isinstance(rows, slice)
            with self._checking(name, np.searchsorted(self._starts, rows, side="right") - 1):
                return self._files[name].read(rows)
        with self._open() as file:
            if self._checked.get(name) == (version := _file_version(self.path)):
                tensor = file.get_tensor(name)
            else:
                tensor = self._seal.checked_tensor(file, name)
                self._require_same_prompts(file)
                self._checked[name] = version
            if isinstance(rows, slice):
                return tensor[rows].clone()
            return tensor.index_select(0, torch.from_numpy(rows))

    def record(self, slot: int) -> dict[str, Any]:
        """The text, tokens and thumbnails of the shard's prompt number `slot`."""
        if self.has("records"):
            return dict(_parse_records(self.read("records").numpy().tobytes())[slot])
        ends = [0, *self.read("record_end", slice(max(slot - 1, 0), slot + 1)).tolist()]
        return json.loads(self.read("record_lines", slice(*ends[-2:])).numpy().tobytes())

    def row_shape(self, name: str) -> list[int]:
        """The shape of one row of a site."""
        if name in self._files:
            return list(self._files[name].row_shape)
        with self._open() as file:
            return file.get_slice(name).get_shape()[1:]

    def check(self) -> None:
        """Verify every checksum."""
        with self._open() as file:
            for name in self._seal.tensor_names(file):
                self._seal.checked_tensor(file, name)
        for name in () if self.lacks_rows else self._files:
            with self._checking(name, np.arange(len(self._starts) - 1)):
                pass

    def trim(self) -> None:
        """Cut off rows that an interrupted run wrote and did not list in the index."""
        n_rows = int(self._starts[-1])
        for file in self._files.values():
            if file.path.stat().st_size > file.size(n_rows):
                file.end_at(n_rows)

    def _require_same_prompts(self, file: Any) -> None:
        """Refuse a shard that was collected again, since its prompts may be in another order."""
        if not all(map(torch.equal, map(file.get_tensor, _PER_PROMPT), self.per_prompt)):
            raise CredmechError(
                f"The shard {self.path} has changed since the store was opened. Open it again."
            )

    @contextlib.contextmanager
    def _checking(self, name: str, slots: Int[np.ndarray, " n"]) -> Iterator[None]:
        """Verify these prompts' rows at a site, and name the file if reading it fails."""
        file, starts = self._files[name], self._starts
        try:
            version = _file_version(file.path) + _file_version(self.path)
            if self._checked_prompts.get(name, [None])[0] != version:
                if not file.holds(int(starts[-1])):
                    raise _damaged(file.path, "its size or header is wrong")
                self._checked_prompts[name] = version, np.zeros(len(starts) - 1, dtype=bool)
            checked = self._checked_prompts[name][1]
            if len(unchecked := np.unique(slots[~checked[slots]])):
                expected = self.read(f"{name}.checksum", unchecked).tolist()
                if file.checksums(starts[unchecked], starts[unchecked + 1]) != expected:
                    raise _damaged(file.path, "its rows do not match their checksums")
                checked[unchecked] = True
            yield
        except OSError as error:
            raise _damaged(Path(error.filename or file.path), str(error.strerror)) from error

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with safe_open(self.path, framework="pt") as file:
                yield file
        except (OSError, SafetensorError) as error:
            raise _damaged(self.path, str(error)) from error


@dataclass(frozen=True)
class ShardIndex:
    """Each stored prompt's shard, its first row and its slot there, sorted by prompt number."""

    shards: list[Shard]
    prompt: Int[np.ndarray, " prompt"]
    length: Int[np.ndarray, " prompt"]
    digest: Int[np.ndarray, " prompt"]
    group: Int[np.ndarray, " prompt"]
    shard: Int[np.ndarray, " prompt"]
    first_row: Int[np.ndarray, " prompt"]
    slot: Int[np.ndarray, " prompt"]

    @classmethod
    def read(cls, folder: Path) -> "ShardIndex":
        """Index the shards of the store in `folder`; a damaged one is an error that names it."""
        manifest, paths = Manifest.read(folder), (folder / "shards").glob(_SHARDS)
        shards = [Shard(path, manifest) for path in sorted(paths)]
        tables = [np.zeros((7, 0), dtype=np.int64)]
        for number, shard in enumerate(shards):
            prompt, length, *keys = (column.numpy() for column in shard.per_prompt)
            if shard.path != shard_path(folder, prompt[0]):
                raise CredmechError(f"The shard {shard.path} is damaged or was renamed. {_ADVICE}")
            location = np.full(len(prompt), number), length.cumsum() - length, range(len(prompt))
            tables.append(np.stack([prompt, length, *keys, *location]))
        table = np.concatenate(tables, axis=1)
        return cls(shards, *table[:, table[0].argsort()])

    @property
    def first_missing(self) -> int:
        """The lowest number of a prompt that is not stored."""
        return int(np.setdiff1d(np.arange(len(self.prompt) + 1), self.prompt)[0])

    def find(self, prompt: int) -> int | None:
        """The prompt's entry in the index's arrays, or None if it is not stored."""
        entry = int(np.searchsorted(self.prompt, prompt))
        return entry if entry < len(self.prompt) and self.prompt[entry] == prompt else None

    def rows(self, entry: int, name: str) -> Tensor:
        """All rows of the prompt at this entry of the index."""
        first = int(self.first_row[entry])
        return self.shards[self.shard[entry]].read(
            name, np.arange(first, first + self.length[entry])
        )

    def gather(
        self, name: str, prompts: Int[np.ndarray, " n"], rows: Int[np.ndarray, " n"]
    ) -> Tensor:
        """One row of each of these prompts, counted from that prompt's first."""
        shard_rows, shard_of_row = self.first_row[prompts] + rows, self.shard[prompts]
        order = np.lexsort((shard_rows, shard_of_row))
        numbers, firsts = np.unique(shard_of_row[order], return_index=True)
        by_shard = np.split(order, firsts[1:])
        parts = [
            self.shards[n].read(name, shard_rows[picked])
            for n, picked in zip(numbers, by_shard, strict=True)
        ]
        dtype = reduce(torch.promote_types, (part.dtype for part in parts))
        gathered = np.empty((len(order), parts[0][0].numel() * dtype.itemsize), dtype=np.uint8)
        for picked, part in zip(by_shard, parts, strict=True):
            gathered[picked] = as_bytes(part.to(dtype))
        return from_bytes(gathered, dtype, parts[0].shape[1:])


def shard_path(folder: Path, first_prompt: int) -> Path:
    """The file of the shard that begins with that prompt."""
    return folder / "shards" / f"{first_prompt:09d}.safetensors"


def rows_path(index: Path, site: str) -> Path:
    """The file of a site's rows in the shard of that index."""
    return index.parents[1] / ROWS / site / index.name


def missing_indexes(folder: Path) -> list[Path]:
    """The paths of indexes that are missing though their rows exist."""
    names = {path.name for path in (folder / ROWS).glob(f"*/{_SHARDS}")}
    return sorted(path for name in names if not (path := folder / "shards" / name).exists())


def remove_incomplete(folder: Path, shards: list[Shard]) -> None:
    """Remove the rows that no index lists, and the shards that have lost a site."""
    for shard in shards:
        if shard.lacks_rows:
            shard.path.unlink()
        else:
            shard.trim()
    for index in missing_indexes(folder):
        for path in (folder / ROWS).glob(f"*/{index.name}"):
            path.unlink()


def no_boxes(n_rows: int) -> Float[Tensor, "row 5"]:
    """The boxes of rows that show no part of an image."""
    return torch.tensor([[-1.0, *[torch.nan] * 4]]).repeat(n_rows, 1)


def seal_of(path: Path, manifest: Manifest) -> Seal:
    """The seal that ties the index at `path` to its name and its store."""
    identity = files.json_digest([manifest.id, "shard", path.name])
    return Seal(path, identity, required=manifest.begun_in_version > 1, advice=_ADVICE)


@lru_cache(maxsize=1)
def _parse_records(records: bytes) -> list[dict[str, Any]]:
    return json.loads(records)


def _file_version(path: Path) -> FileVersion:
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_ctime_ns


def _damaged(path: Path, how: str) -> CredmechError:
    return CredmechError(f"The shard {path} is truncated or damaged ({how}). {_ADVICE}")
