"""Files that record what was asked of them and what they hold, and are checked as they are read.

`asked` is a digest that says where a file belongs. The checksums are XXH3, which is as fast as
memory: they are against accidents, not against forgery. Files of format version 1 have no seal.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from credmech.errors import CredmechError
from credmech.store import files

if TYPE_CHECKING:
    from torch import Tensor

KEY = "credmech.seal"
REDO = "Delete it and run the same command again."
_BLANK = b"0" * 32


class Seal:
    """What the file at `path` must record. With `required=False`, one with no seal passes too."""

    def __init__(self, path: Path, asked: str, required: bool = True, advice: str = REDO) -> None:
        self.path, self.asked, self.required, self.advice = path, asked, required, advice

    def write_json(self, content: Mapping[str, Any]) -> None:
        """Write `content` with the seal as one more field."""
        seal = {"asked": self.asked, "holds": files.json_digest(content)}
        files.write_json(self.path, {**content, KEY: seal})

    def read_json(self) -> Any:
        """The content without its seal."""
        try:
            content = files.read_json(self.path)
        except CredmechError as error:
            raise self.damaged(str(error).removeprefix(f"{self.path} ").rstrip(".")) from error
        seal: Any = content.pop(KEY, None) if isinstance(content, dict) else None
        if self._belongs(seal) and seal.get("holds") != files.json_digest(content):
            raise self.damaged()
        return content

    def write_frame(self, table: pa.Table) -> None:
        """Write Parquet. Its checksum is that of the whole file, with zeros in its own place."""
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(sink, table.schema) as writer:
            writer.write_table(table)
            writer.add_key_value_metadata({KEY: self._stamp(_BLANK)})
        data = sink.getvalue().to_pybytes()
        stamp = self._stamp(xxhash.xxh3_128_hexdigest(data).encode())
        files.write_bytes(self.path, data.replace(self._stamp(_BLANK), stamp))

    def read_frame(self) -> pd.DataFrame:
        """Read what `write_frame` wrote."""
        try:
            data = self.path.read_bytes()
            metadata = pq.read_metadata(pa.BufferReader(data)).metadata or {}
            stamp = metadata.get(KEY.encode(), b"")
            asked, _, holds = stamp.partition(b" ")
            if self._belongs({"asked": asked.decode()} if stamp else None):
                blank = data.replace(stamp, self._stamp(_BLANK))
                if xxhash.xxh3_128_hexdigest(blank).encode() != holds:
                    raise self.damaged()
            return pd.read_parquet(pa.BufferReader(data))
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise self.damaged("it cannot be read as Parquet") from error

    def metadata(self, tensors: Mapping[str, "Tensor"]) -> dict[str, str]:
        """The seal as safetensors metadata. Each tensor has a checksum, to be read by itself."""
        holds = {name: checksum(tensor) for name, tensor in tensors.items()}
        return {KEY: json.dumps({"asked": self.asked, "holds": holds})}

    def write_tensors(
        self, tensors: Mapping[str, "Tensor"], metadata: Mapping[str, str] | None = None
    ) -> None:
        """Write a safetensors file."""
        tensors = dict(tensors)
        files.write_tensors(self.path, tensors, {**(metadata or {}), **self.metadata(tensors)})

    def read_tensors(self) -> dict[str, "Tensor"]:
        """Read what `write_tensors` wrote."""
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(self.path, "pt") as file:
                holds, names = self._checksums(file), self.tensor_names(file)
                return {name: self._checked(file, name, holds) for name in names}
        except (OSError, SafetensorError) as error:
            raise self.damaged(str(error)) from error

    def tensor_names(self, file: Any) -> list[str]:
        """The names in the open safetensors `file`, which must be those that were written."""
        names, holds = file.offset_keys(), self._checksums(file)
        if holds is not None and set(holds) != set(names):
            raise self.damaged()
        return names

    def checked_tensor(self, file: Any, name: str) -> "Tensor":
        """One tensor of the open safetensors `file`."""
        return self._checked(file, name, self._checksums(file))

    def damaged(self, how: str = "it does not match its checksum") -> CredmechError:
        """The error that names this file."""
        return CredmechError(f"{self.path} is damaged: {how}. {self.advice}")

    def _checked(self, file: Any, name: str, holds: Mapping[str, str] | None) -> "Tensor":
        tensor = file.get_tensor(name)
        if holds is not None and holds.get(name) != checksum(tensor):
            raise self.damaged(f"{name} does not match its checksum")
        return tensor

    def _checksums(self, file: Any) -> dict[str, str] | None:
        try:
            seal = json.loads((file.metadata() or {}).get(KEY, "null"))
            return dict(seal["holds"]) if self._belongs(seal) else None
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise self.damaged("its seal cannot be read") from error

    def _belongs(self, seal: Any) -> bool:
        """Whether there is a seal. One of another place is an error, and so is a missing one."""
        if seal is None and not self.required:
            return False
        if not isinstance(seal, dict):
            raise self.damaged("it has no checksum")
        if seal.get("asked") != self.asked:
            raise CredmechError(
                f"{self.path} is damaged or does not belong here: it was written under another "
                f"name or for other work. {self.advice}"
            )
        return True

    def _stamp(self, holds: bytes) -> bytes:
        return self.asked.encode() + b" " + holds


def file_checksum(path: Path) -> str:
    """Of a whole file."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
    except OSError as error:
        raise CredmechError(f"Cannot read {path}: {error.strerror}.") from error


def checksum(tensor: "Tensor") -> str:
    """Of a tensor's type, shape and bytes."""
    import torch

    found = xxhash.xxh3_128(f"{tensor.dtype} {list(tensor.shape)}".encode())
    if tensor.numel():
        flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
        found.update(flat.view(torch.uint8).numpy().data)
    return found.hexdigest()
