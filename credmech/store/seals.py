"""Files with a seal: a checksum of their content, and a digest of where they belong.

Both are checked as the file is read. In a file, the digest is stored as `asked` and the checksum as
`holds`. The checksums are XXH3, which is as fast as memory: they detect accidents, not forgery.
Files of format version 1 have no seal.
"""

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
_BLANK_CHECKSUM = b"0" * 32


class Seal:
    """Writes and reads the file at `path`, which belongs to the work with the digest `asked`.

    With `required=False`, a file with no seal is accepted too. `advice` ends each error.
    """

    def __init__(self, path: Path, asked: str, required: bool = True, advice: str = REDO) -> None:
        self.path, self.asked, self.required, self.advice = path, asked, required, advice

    def write_json(self, content: Mapping[str, Any]) -> None:
        """Write `content` with the seal as one more field."""
        seal = {"asked": self.asked, "holds": files.json_digest(content)}
        files.write_json(self.path, {**content, KEY: seal})

    def read_json(self) -> Any:
        """Check the file, and return its content without the seal."""
        try:
            content = files.read_json(self.path)
        except CredmechError as error:
            raise self.damaged(str(error).removeprefix(f"{self.path} ").rstrip(".")) from error
        seal: Any = content.pop(KEY, None) if isinstance(content, dict) else None
        if self._check_owner(seal) and seal.get("holds") != files.json_digest(content):
            raise self.damaged()
        return content

    def write_frame(self, table: pa.Table) -> None:
        """Write Parquet. Its checksum is that of the whole file, with zeros in its own place."""
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(sink, table.schema) as writer:
            writer.write_table(table)
            writer.add_key_value_metadata({KEY: self._stamp(_BLANK_CHECKSUM)})
        data = sink.getvalue().to_pybytes()
        stamp = self._stamp(xxhash.xxh3_128_hexdigest(data).encode())
        files.write_bytes(self.path, data.replace(self._stamp(_BLANK_CHECKSUM), stamp))

    def read_frame(self) -> pd.DataFrame:
        try:
            data = self.path.read_bytes()
            metadata = pq.read_metadata(pa.BufferReader(data)).metadata or {}
            stamp = metadata.get(KEY.encode(), b"")
            asked, _, expected = stamp.partition(b" ")
            if self._check_owner({"asked": asked.decode()} if stamp else None):
                blank = data.replace(stamp, self._stamp(_BLANK_CHECKSUM))
                if xxhash.xxh3_128_hexdigest(blank).encode() != expected:
                    raise self.damaged()
            return pd.read_parquet(pa.BufferReader(data))
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise self.damaged("it cannot be read as Parquet") from error

    def metadata(self, tensors: Mapping[str, "Tensor"]) -> dict[str, str]:
        """The seal as safetensors metadata. Each tensor has its own checksum, for partial reads."""
        checksums = {name: checksum(tensor) for name, tensor in tensors.items()}
        return {KEY: json.dumps({"asked": self.asked, "holds": checksums})}

    def write_tensors(
        self, tensors: Mapping[str, "Tensor"], metadata: Mapping[str, str] | None = None
    ) -> None:
        tensors = dict(tensors)
        files.write_tensors(self.path, tensors, {**(metadata or {}), **self.metadata(tensors)})

    def read_tensors(self) -> dict[str, "Tensor"]:
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(self.path, "pt") as file:
                checksums, names = self._checksums(file), self.tensor_names(file)
                return {name: self._read_checked(file, name, checksums) for name in names}
        except (OSError, SafetensorError) as error:
            raise self.damaged(str(error)) from error

    def tensor_names(self, file: Any) -> list[str]:
        """The names in the open safetensors `file`, which must be those that were written."""
        names, checksums = file.offset_keys(), self._checksums(file)
        if checksums is not None and set(checksums) != set(names):
            raise self.damaged()
        return names

    def checked_tensor(self, file: Any, name: str) -> "Tensor":
        """Read and check one tensor of the open safetensors `file`."""
        return self._read_checked(file, name, self._checksums(file))

    def damaged(self, how: str = "it does not match its checksum") -> CredmechError:
        return CredmechError(f"{self.path} is damaged: {how}. {self.advice}")

    def _read_checked(self, file: Any, name: str, checksums: Mapping[str, str] | None) -> "Tensor":
        tensor = file.get_tensor(name)
        if checksums is not None and checksums.get(name) != checksum(tensor):
            raise self.damaged(f"{name} does not match its checksum")
        return tensor

    def _checksums(self, file: Any) -> dict[str, str] | None:
        try:
            seal = json.loads((file.metadata() or {}).get(KEY, "null"))
            return dict(seal["holds"]) if self._check_owner(seal) else None
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise self.damaged("its seal cannot be read") from error

    def _check_owner(self, seal: Any) -> bool:
        """Whether there is a seal. One of other work is an error, as is a missing required one."""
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
    """The XXH3 of a whole file."""
    return files.file_digest(path, xxhash.xxh3_128)


def checksum(tensor: "Tensor") -> str:
    """The XXH3 of a tensor's dtype, shape and bytes."""
    import torch

    hasher = xxhash.xxh3_128(f"{tensor.dtype} {list(tensor.shape)}".encode())
    if tensor.numel():
        flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
        hasher.update(flat.view(torch.uint8).numpy().data)
    return hasher.hexdigest()
