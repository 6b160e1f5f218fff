"""The files of an activation store: safetensors shards that each hold some whole prompts.

A shard has one `[row, ...]` tensor for each site; `position` and `token_id` for each row; `prompt`,
`length`, `digest` and `group` for each prompt; and `records`, the prompts as UTF-8 JSON. Its
seal has a checksum for each tensor, so that reading one site does not mean reading them all.
"""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from credmech.errors import CredmechError
from credmech.store import files
from credmech.store.manifest import Manifest
from credmech.store.seals import Seal

SHARD_BYTES = 2**25
# Few rows from a slow model could take hours to fill a shard, all of which a kill would lose.
SHARD_SECONDS = 120
_PER_PROMPT = ["prompt", "length", "digest", "group"]
_SHARDS = "[0-9]" * 9 + ".safetensors"
_ADVICE = "Delete it and collect again into the same folder: only its prompts are redone."


@dataclass(frozen=True)
class Entry:
    """One prompt's rows. `digest` tells prompts apart; a `group` is held out as a whole."""

    prompt: int
    digest: int
    group: int
    record: Mapping[str, Any]
    positions: Int[Tensor, " row"]
    token_ids: Int[Tensor, " row"]
    values: Mapping[str, Float[Tensor, "row *d"]]


class ShardWriter:
    """Gather entries, and write them as a shard at `shard_bytes`, or after two minutes."""

    def __init__(self, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
        self._folder, self._shard_bytes = folder, shard_bytes
        self._manifest = Manifest.read(folder)
        self._entries: list[Entry] = []
        self._bytes = 0
        self._due = time.monotonic() + SHARD_SECONDS

    def add(self, entry: Entry) -> None:
        """Take one prompt's rows; NaN or infinite ones are refused."""
        for name, rows in entry.values.items():
            if not rows.isfinite().all():
                raise CredmechError(f"Prompt {entry.prompt} has NaN or infinite values at {name}.")
        self._entries.append(entry)
        self._bytes += sum(rows.nbytes for rows in entry.values.values())
        if self._bytes >= self._shard_bytes or time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        """Write what is gathered, atomically."""
        entries, self._entries, self._bytes = sorted(self._entries, key=lambda e: e.prompt), [], 0
        self._due = time.monotonic() + SHARD_SECONDS
        if not entries:
            return
        table = torch.tensor([[e.prompt, len(e.positions), e.digest, e.group] for e in entries])
        records = bytearray(json.dumps([entry.record for entry in entries]).encode())
        tensors = {
            **{name: column.clone() for name, column in zip(_PER_PROMPT, table.T, strict=True)},
            "position": torch.cat([entry.positions for entry in entries]),
            "token_id": torch.cat([entry.token_ids for entry in entries]),
            "records": torch.frombuffer(records, dtype=torch.uint8),
        }
        for name in entries[0].values:
            tensors[name] = _smallest(torch.cat([entry.values[name] for entry in entries]))
        path = shard_path(self._folder, entries[0].prompt)
        files.write_bytes(path, save(tensors, _seal(path, self._manifest).metadata(tensors)))


class Shard:
    """One file. A tensor is checked when it is first read, and again if the file changes."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self._seal = path, _seal(path, manifest)
        self._checked: dict[str, tuple[int, ...]] = {}

    def read(self, name: str, rows: Int[Tensor, " n"] | None = None) -> Tensor:
        """A tensor, or some of its rows. Once it is checked, only those are read from disk."""
        with self._open() as file:
            stat = self.path.stat()
            version = stat.st_ino, stat.st_size, stat.st_ctime_ns
            if self._checked.get(name) == version:
                tensor = file.get_tensor(name)
            else:
                tensor = self._seal.checked_tensor(file, name)
                self._checked[name] = version
            return tensor.clone() if rows is None else tensor.index_select(0, rows)

    def per_prompt(self) -> list[Int[np.ndarray, " prompt"]]:
        """Each prompt's number, length, digest and group."""
        with self._open() as file:
            return [self._seal.checked_tensor(file, name).numpy().copy() for name in _PER_PROMPT]

    def row_shape(self, name: str) -> list[int]:
        """The shape of one row of a tensor."""
        with self._open() as file:
            return file.get_slice(name).get_shape()[1:]

    def check(self) -> None:
        """Check every tensor."""
        with self._open() as file:
            for name in self._seal.tensor_names(file):
                self._seal.checked_tensor(file, name)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with safe_open(self.path, framework="pt") as file:
                yield file
        except (OSError, SafetensorError) as error:
            raise CredmechError(
                f"The shard {self.path} is truncated or damaged ({error}). {_ADVICE}"
            ) from error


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
        return self.shards[self.shard[at]].read(name, torch.arange(first, first + self.length[at]))


def shard_path(folder: Path, first_prompt: int) -> Path:
    """The file of the shard that begins with that prompt."""
    return folder / "shards" / f"{first_prompt:09d}.safetensors"


def _seal(path: Path, manifest: Manifest) -> Seal:
    asked = files.json_digest([manifest.id, "shard", path.name])
    return Seal(path, asked, required=manifest.begun_in_version > 1, advice=_ADVICE)


def _smallest(rows: Float[Tensor, "row *d"]) -> Float[Tensor, "row *d"]:
    """The rows in 16 bits if that loses nothing, as it does not for a 16-bit model."""
    for dtype in (torch.bfloat16, torch.float16):
        # The first row settles it cheaply for a 32-bit model.
        if all(torch.equal(part.to(dtype).to(rows.dtype), part) for part in (rows[:1], rows)):
            return rows.to(dtype)
    return rows
