"""Read the shards of an activation store, each of which holds some whole prompts.

A shard is an index in `shards/`, and a file of rows for each site in `rows/`. Before version 3,
the rows were tensors of the index, under their sites' names. docs/activation-store.md lists the
rest. Each tensor of an index has a checksum, and so do each prompt's rows at each site.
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

Version = tuple[int, ...]
"""Changes whenever a file does."""


class Shard:
    """One shard. What it holds is checked when it is first read, and again if its file changes."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self._seal = path, seal_of(path, manifest)
        self._checked: dict[str, Version] = {}
        self._checked_prompts: dict[str, tuple[Version, Bool[np.ndarray, " prompt"]]] = {}
        self._files: dict[str, RowFile] = {}
        with self._open() as file:
            self._names = set(self._seal.tensor_names(file))
            self._prompts = [self._seal.checked_tensor(file, name).clone() for name in _PER_PROMPT]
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
            if self._checked.get(name) == (version := _version(self.path)):
                tensor = file.get_tensor(name)
            else:
                tensor = self._seal.checked_tensor(file, name)
                self._require_same_prompts(file)
                self._checked[name] = version
            if isinstance(rows, slice):
                return tensor[rows].clone()
            return tensor.index_select(0, torch.from_numpy(rows))

    def record(self, slot: int) -> dict[str, Any]:
        """The text, tokens and pictures of the prompt that has that place in the shard."""
        if self.has("records"):
            return dict(_parsed(self.read("records").numpy().tobytes())[slot])
        ends = [0, *self.read("record_end", slice(max(slot - 1, 0), slot + 1)).tolist()]
        return json.loads(self.read("record_lines", slice(*ends[-2:])).numpy().tobytes())

    def per_prompt(self) -> list[Int[np.ndarray, " prompt"]]:
        """Each prompt's number, length, digest and group."""
        return [column.numpy() for column in self._prompts]

    def row_shape(self, name: str) -> list[int]:
        """The shape of one row of a site."""
        if name in self._files:
            return list(self._files[name].row_shape)
        with self._open() as file:
            return file.get_slice(name).get_shape()[1:]

    def check(self) -> None:
        """Check all that it holds."""
        with self._open() as file:
            for name in self._seal.tensor_names(file):
                self._seal.checked_tensor(file, name)
        for name in () if self.lacks_rows else self._files:
            with self._checking(name, np.arange(len(self._starts) - 1)):
                pass

    def trim(self) -> None:
        """Cut off the rows that a kill left unlisted."""
        n_rows = int(self._starts[-1])
        for file in self._files.values():
            if file.path.stat().st_size > file.size(n_rows):
                file.end_at(n_rows)

    def _require_same_prompts(self, file: Any) -> None:
        """A shard that is collected anew may have its prompts in another order."""
        if not all(map(torch.equal, map(file.get_tensor, _PER_PROMPT), self._prompts)):
            raise CredmechError(
                f"The shard {self.path} has changed since the store was opened. Open it again."
            )

    @contextlib.contextmanager
    def _checking(self, name: str, slots: Int[np.ndarray, " n"]) -> Iterator[None]:
        """Check those prompts' rows at a site, and name the file if reading it fails."""
        file, starts = self._files[name], self._starts
        try:
            version = _version(file.path) + _version(self.path)
            if self._checked_prompts.get(name, [None])[0] != version:
                if not file.holds(int(starts[-1])):
                    raise _damaged(file.path, "its size or header is wrong")
                self._checked_prompts[name] = version, np.zeros(len(starts) - 1, dtype=bool)
            checked = self._checked_prompts[name][1]
            if len(new := np.unique(slots[~checked[slots]])):
                expected = self.read(f"{name}.checksum", new).tolist()
                if file.checksums(starts[new], starts[new + 1] - starts[new]) != expected:
                    raise _damaged(file.path, "its rows do not match their checksums")
                checked[new] = True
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
    """Where each stored prompt is, in rising order of `prompt`. It holds nothing per row."""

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
            prompt, length, *keys = shard.per_prompt()
            if shard.path != shard_path(folder, prompt[0]):
                raise CredmechError(f"The shard {shard.path} is damaged or was renamed. {_ADVICE}")
            where = np.full(len(prompt), number), length.cumsum() - length, range(len(prompt))
            tables.append(np.stack([prompt, length, *keys, *where]))
        table = np.concatenate(tables, axis=1)
        return cls(shards, *table[:, table[0].argsort()])

    @property
    def first_missing(self) -> int:
        """The lowest number of a prompt that is not stored."""
        return int(np.setdiff1d(np.arange(len(self.prompt) + 1), self.prompt)[0])

    def find(self, prompt: int) -> int | None:
        """Where that prompt is in the index, or None if it is not stored."""
        at = int(np.searchsorted(self.prompt, prompt))
        return at if at < len(self.prompt) and self.prompt[at] == prompt else None

    def rows(self, at: int, name: str) -> Tensor:
        """The rows of the prompt that is `at` that place in the index."""
        first = int(self.first_row[at])
        return self.shards[self.shard[at]].read(name, np.arange(first, first + self.length[at]))

    def gather(
        self, name: str, prompts: Int[np.ndarray, " n"], rows: Int[np.ndarray, " n"]
    ) -> Tensor:
        """One row of each of these prompts, counted from that prompt's first."""
        within, owners = self.first_row[prompts] + rows, self.shard[prompts]
        order = np.lexsort((within, owners))
        numbers, firsts = np.unique(owners[order], return_index=True)
        places = np.split(order, firsts[1:])
        parts = [
            self.shards[n].read(name, within[at]) for n, at in zip(numbers, places, strict=True)
        ]
        dtype = reduce(torch.promote_types, (part.dtype for part in parts))
        found = np.empty((len(order), parts[0][0].numel() * dtype.itemsize), dtype=np.uint8)
        for at, part in zip(places, parts, strict=True):
            found[at] = as_bytes(part.to(dtype))
        return from_bytes(found, dtype, parts[0].shape[1:])


def shard_path(folder: Path, first_prompt: int) -> Path:
    """The file of the shard that begins with that prompt."""
    return folder / "shards" / f"{first_prompt:09d}.safetensors"


def rows_path(index: Path, site: str) -> Path:
    """The file of a site's rows in the shard of that index."""
    return index.parents[1] / ROWS / site / index.name


def lost_shards(folder: Path) -> list[Path]:
    """The indexes that are missing for files of rows."""
    names = {path.name for path in (folder / ROWS).glob(f"*/{_SHARDS}")}
    return sorted(path for name in names if not (path := folder / "shards" / name).exists())


def tidy(folder: Path, shards: list[Shard]) -> None:
    """Remove the rows that no index lists, and the shards that have lost a site."""
    for shard in shards:
        if shard.lacks_rows:
            shard.path.unlink()
        else:
            shard.trim()
    for index in lost_shards(folder):
        for path in (folder / ROWS).glob(f"*/{index.name}"):
            path.unlink()


def no_boxes(n_rows: int) -> Float[Tensor, "row 5"]:
    """The boxes of rows that show no part of an image."""
    return torch.tensor([[-1.0, *[torch.nan] * 4]]).repeat(n_rows, 1)


def seal_of(path: Path, manifest: Manifest) -> Seal:
    """What the index at `path` must record."""
    asked = files.json_digest([manifest.id, "shard", path.name])
    return Seal(path, asked, required=manifest.begun_in_version > 1, advice=_ADVICE)


@lru_cache(maxsize=1)
def _parsed(records: bytes) -> list[dict[str, Any]]:
    return json.loads(records)


def _version(path: Path) -> Version:
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_ctime_ns


def _damaged(path: Path, how: str) -> CredmechError:
    return CredmechError(f"The shard {path} is truncated or damaged ({how}). {_ADVICE}")
