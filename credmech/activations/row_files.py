"""One site's rows in a shard: a safetensors file that grows at its end, and is read by memory map.

Its header has a fixed length, so that the number of rows can be written again in place.
"""

import json
import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import xxhash
from jaxtyping import Float, Int, UInt8
from torch import Tensor

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_HEADER_BYTES = 256
# Mapped pages count as a process's memory, and one row can bring in 2 MiB of them.
_MAPPED_BYTES = 2**25


@dataclass(frozen=True)
class RowFile:
    """The tensor `rows` in the file at `path`. `dtype` is a key of `DTYPES`."""

    path: Path
    dtype: str
    row_shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * DTYPES[self.dtype].itemsize

    def create(self) -> None:
        """Write the file with no rows."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_bytes(self._header(0))

    def append(self, rows: Float[Tensor, "row *d"]) -> int:
        """Add rows at the end, and return their checksum."""
        data = as_bytes(rows.to(DTYPES[self.dtype]))
        with self.path.open("ab") as file:
            file.write(data.data)
        return _checksum(data)

    def end_at(self, n_rows: int) -> None:
        """Truncate to `n_rows`, put that count in the header, and sync to disk."""
        with self.path.open("rb+") as file:
            file.write(self._header(n_rows))
            file.truncate(self.size(n_rows))
            file.flush()
            os.fsync(file.fileno())

    def size(self, n_rows: int) -> int:
        """The file's size in bytes when it has `n_rows`."""
        return _HEADER_BYTES + n_rows * self.row_bytes

    def holds(self, n_rows: int) -> bool:
        """Whether it has `n_rows`. An interrupted run leaves more, under an unreliable header."""
        if (size := self.path.stat().st_size) != self.size(n_rows):
            return size > self.size(n_rows)
        with self.path.open("rb") as file:
            return file.read(_HEADER_BYTES) == self._header(n_rows)

    def read(self, rows: Int[np.ndarray, " n"]) -> Float[Tensor, "n *d"]:
        """The rows with these numbers, in the file's dtype. Ascending order is fastest."""
        data = np.empty((len(rows), self.row_bytes), dtype=np.uint8)
        step = max(_MAPPED_BYTES // self.row_bytes, 1)
        ends = [*(np.flatnonzero(np.diff(rows // step)) + 1), len(rows)]
        for start, end in zip([0, *ends], ends, strict=False):
            first, last = rows[start:end].min(), rows[start:end].max()
            shape = last + 1 - first, self.row_bytes
            mapped = np.memmap(self.path, np.uint8, "r", self.size(first), shape)
            # In its default mode, `take` would fill a buffer first.
            mapped.take(rows[start:end] - first, axis=0, out=data[start:end], mode="clip")
        return from_bytes(data, DTYPES[self.dtype], self.row_shape)

    def checksums(self, starts: Int[np.ndarray, " n"], stops: Int[np.ndarray, " n"]) -> list[int]:
        """The checksum of each of these ranges of rows, as `append` computes it."""
        checksums = []
        with self.path.open("rb", buffering=0) as file:
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                file.seek(self.size(start))
                data = np.fromfile(file, np.uint8, (stop - start) * self.row_bytes)
                checksums.append(_checksum(data))
        return checksums

    def _header(self, n_rows: int) -> bytes:
        rows = {"dtype": self.dtype, "shape": [n_rows, *self.row_shape]}
        text = json.dumps({"rows": rows | {"data_offsets": [0, n_rows * self.row_bytes]}})
        return struct.pack("<Q", _HEADER_BYTES - 8) + text.encode().ljust(_HEADER_BYTES - 8)


def smallest_dtype(rows: Float[Tensor, "row *d"], least: str = "BF16") -> str:
    """The first of `DTYPES`, from `least` on, that holds the rows exactly."""
    for name in list(DTYPES)[list(DTYPES).index(least) : -1]:
        if torch.equal(rows.to(DTYPES[name]).to(rows.dtype), rows):
            return name
    return "F32"


def as_bytes(rows: Tensor) -> UInt8[np.ndarray, "row byte"]:
    """A view as bytes, for NumPy, which lacks bfloat16 but copies without a thread pool."""
    return rows.reshape(len(rows), -1).contiguous().view(torch.uint8).numpy()


def from_bytes(
    data: UInt8[np.ndarray, "row byte"], dtype: torch.dtype, row_shape: tuple[int, ...]
) -> Tensor:
    """The inverse of `as_bytes`."""
    return torch.from_numpy(data).view(dtype).view(len(data), *row_shape)


def _checksum(data: UInt8[np.ndarray, "*byte"]) -> int:
    """XXH3-64, as the signed number that a tensor can hold."""
    return int.from_bytes(xxhash.xxh3_64_digest(data.data), signed=True)
