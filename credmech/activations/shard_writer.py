"""Add prompts to a store, so that an interrupted run loses at most two minutes of work."""

import json
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from safetensors.torch import save
from torch import Tensor

from credmech.activations import shards
from credmech.activations.row_files import RowFile, smallest_dtype
from credmech.errors import CredmechError
from credmech.store import files
from credmech.store.manifest import Manifest

SHARD_BYTES = 2**30
SAVE_SECONDS = 120
# A shard's index is held in memory, and written anew at each save.
_MAX_INDEX_BYTES = 2**25
_INDEX_BYTES_PER_PROMPT = 2048


@dataclass(frozen=True)
class ShardEntry:
    """One prompt's rows. `digest` identifies the prompt; a `group` is held out as a whole.

    `bos` is as in `Activations`, and `boxes` as in `ActivationStore.boxes`.
    """

    prompt: int
    digest: int
    group: int
    record: Mapping[str, Any]
    positions: Int[Tensor, " row"]
    token_ids: Int[Tensor, " row"]
    values: Mapping[str, Float[Tensor, "row *d"]]
    bos: bool | None = None
    boxes: Float[Tensor, "row 5"] | None = None


class ShardWriter:
    """Appends rows to their sites' files. They are part of the store once `flush` indexes them.

    A new shard begins when a site has `shard_bytes`.
    """

    def __init__(self, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
        self._folder, self._shard_bytes = folder, shard_bytes
        self._manifest = Manifest.read(folder)
        self._dtypes: dict[str, str] = defaultdict(lambda: "BF16")
        self._shard: _OpenShard | None = None
        self._next_save = time.monotonic() + SAVE_SECONDS

    def add(self, entry: ShardEntry) -> None:
        """Append one prompt's rows; NaN or infinite ones are refused."""
        for name, rows in entry.values.items():
            if not rows.isfinite().all():
                raise CredmechError(f"Prompt {entry.prompt} has NaN or infinite values at {name}.")
            if (dtype := smallest_dtype(rows, self._dtypes[name])) != self._dtypes[name]:
                self._close()
                self._dtypes[name] = dtype
        try:
            self._shard = self._shard or _OpenShard(self._folder, entry, self._dtypes)
            self._shard.add(entry)
        except OSError as error:
            raise files.cannot_write(self._folder / shards.ROWS, error) from error
        is_full = self._shard.row_bytes >= self._shard_bytes
        if is_full or self._shard.index_bytes >= _MAX_INDEX_BYTES:
            self._close()
        elif time.monotonic() >= self._next_save:
            self.flush()

    def flush(self) -> None:
        """Save all that was added, atomically."""
        self._next_save = time.monotonic() + SAVE_SECONDS
        if self._shard:
            self._shard.save(self._manifest)

    def _close(self) -> None:
        self.flush()
        self._shard = None


class _OpenShard:
    def __init__(self, folder: Path, first: ShardEntry, dtypes: Mapping[str, str]) -> None:
        self.path = shards.shard_path(folder, first.prompt)
        self.files = {
            name: RowFile(shards.rows_path(self.path, name), dtypes[name], tuple(rows.shape[1:]))
            for name, rows in first.values.items()
        }
        for file in self.files.values():
            file.create()
        self.added: list[tuple[ShardEntry, bytes, list[int]]] = []
        self.row_bytes = self.index_bytes = self.n_saved = 0

    def add(self, entry: ShardEntry) -> None:
        checksums = [file.append(entry.values[name]) for name, file in self.files.items()]
        record, length = json.dumps(entry.record).encode() + b"\n", len(entry.positions)
        self.added.append((replace(entry, values={}, record={}), record, checksums))
        self.row_bytes += length * max(file.row_bytes for file in self.files.values())
        self.index_bytes += _INDEX_BYTES_PER_PROMPT + len(record) + 16 * length

    def save(self, manifest: Manifest) -> None:
        if self.n_saved == len(self.added):
            return
        entries, records, checksums = zip(*self.added, strict=True)
        lengths = [len(entry.positions) for entry in entries]
        try:
            for file in self.files.values():
                file.end_at(sum(lengths))
        except OSError as error:
            raise files.cannot_write(file.path, error) from error
        layout = {name: [file.dtype, file.row_shape] for name, file in self.files.items()}
        tensors = {
            "prompt": torch.tensor([entry.prompt for entry in entries]),
            "length": torch.tensor(lengths),
            "digest": torch.tensor([entry.digest for entry in entries]),
            "group": torch.tensor([entry.group for entry in entries]),
            "bos": torch.tensor([shards.BOS_CODES[entry.bos] for entry in entries]),
            "position": torch.cat([entry.positions for entry in entries]),
            "token_id": torch.cat([entry.token_ids for entry in entries]),
            "record_lines": _as_tensor(b"".join(records)),
            "record_end": torch.tensor(list(map(len, records))).cumsum(0),
            "sites": _as_tensor(json.dumps(layout).encode()),
        }
        for name, column in zip(self.files, torch.tensor(checksums).T, strict=True):
            tensors[f"{name}.checksum"] = column.clone(memory_format=torch.contiguous_format)
        if any(entry.boxes is not None for entry in entries):
            tensors["box"] = torch.cat([_boxes(entry) for entry in entries])
        seal = shards.seal_of(self.path, manifest)
        files.write_bytes(self.path, save(tensors, seal.metadata(tensors)))
        self.n_saved = len(self.added)


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _boxes(entry: ShardEntry) -> Float[Tensor, "row 5"]:
    return shards.no_boxes(len(entry.positions)) if entry.boxes is None else entry.boxes
