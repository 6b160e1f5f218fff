"""Fields on disk: one safetensors file with checksums, and its kind and version as metadata."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open

from credmech.errors import CredmechError
from credmech.results.encoding import decode, encode
from credmech.store.files import json_digest
from credmech.store.seals import Seal

T = TypeVar("T")

FORMAT_VERSION = 1
_FIELDS = "fields.json"
"""The fields are stored as a tensor of bytes, since safetensors limits its metadata to 100 MB."""


@dataclass(frozen=True)
class FileFormat:
    """The files that have `key` in their metadata. The other texts are for error messages."""

    key: str
    version: int
    noun: str
    not_written: str
    advice: str

    def write(self, path: Path, kind: str, fields: Mapping[str, Any]) -> None:
        """Write nothing unless every field can be stored and `path` is free, empty or one such."""
        if not may_write(path, self.key):
            raise CredmechError(
                f"{path} is not {self.noun}, and is left as it is. Choose another name, or "
                "delete it."
            )
        tensors: dict[str, torch.Tensor] = {}
        encoded = {}
        for name, value in fields.items():
            try:
                encoded[name] = encode(value, name, tensors)
            except CredmechError as error:
                raise CredmechError(f"{path} was not written. In {name}: {error}") from error
        text = json.dumps(encoded, allow_nan=False)
        tensors[_FIELDS] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        header = json.dumps({"format_version": self.version, "kind": kind})
        Seal(path, json_digest(header)).write_tensors(tensors, {self.key: header})

    def read(self, path: Path, builder_of: Callable[[str], Callable[[dict[str, Any]], T]]) -> T:
        """Check the file, and give its fields to the function `builder_of(its kind)`."""
        if not path.is_file():
            raise CredmechError(f"There is no file {path}.")
        try:
            header = read_header(path, self.key)
        except (OSError, SafetensorError) as error:
            raise CredmechError(f"{path} is damaged, or is not {self.noun}: {error}") from error
        if header is None:
            raise CredmechError(f"{path} is not {self.noun}: {self.not_written}.")
        seal = Seal(path, json_digest(header), advice=self.advice)
        try:
            description = json.loads(header)
            if (version := description["format_version"]) > self.version:
                raise CredmechError(
                    f"{path} has format version {version}; upgrade credmech to read it."
                )
            tensors = seal.read_tensors()
            build = builder_of(description["kind"])
            encoded = json.loads(tensors[_FIELDS].numpy().tobytes())
            return build({name: decode(value, tensors) for name, value in encoded.items()})
        except CredmechError:
            raise
        except (AttributeError, LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise seal.damaged(f"its fields cannot be read ({error!r:.200})") from error


def write_result(path: Path, kind: str, fields: Mapping[str, Any]) -> None:
    """Write nothing unless every field can be stored and `path` is free, empty or a result."""
    _result_format().write(path, kind, fields)


def read_result(path: Path, classes: Mapping[str, str]) -> Any:
    """Check the file, and build the class that `classes` names for its kind."""

    def builder_of(kind: str) -> Callable[[dict[str, Any]], Any]:
        if kind not in classes:
            raise CredmechError(
                f"{path} holds a result of the unknown kind {kind!r}. If a newer credmech wrote "
                "it, upgrade to read it."
            )
        return resolve_name(classes[kind])._from_fields

    return _result_format().read(path, builder_of)


def read_header(path: Path, key: str) -> str | None:
    """One entry of a safetensors file's metadata, or None."""
    with safe_open(path, "pt") as file:
        return (file.metadata() or {}).get(key)


def may_write(path: Path, key: str) -> bool:
    """Whether `path` is free, an empty file, or a safetensors file with `key` in its metadata."""
    if not path.is_file():
        return not path.exists()
    try:
        return not path.stat().st_size or read_header(path, key) is not None
    except (OSError, SafetensorError):
        return False


def _result_format() -> FileFormat:
    return FileFormat(
        "credmech.result",
        FORMAT_VERSION,
        noun="a saved result",
        not_written="no result's .save() wrote it",
        advice="Restore it from a copy, or delete it and save the result again.",
    )
