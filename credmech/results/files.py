"""A result on disk: one sealed safetensors file, with its kind and version in the metadata."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open

from credmech.errors import CredmechError
from credmech.results.encoding import Tensors, decode, encode
from credmech.store.files import json_digest
from credmech.store.seals import Seal

FORMAT_VERSION = 1
_KEY = "credmech.result"
_FIELDS = "fields.json"
"""A tensor of bytes, since safetensors limits its metadata to 100 MB."""
_ADVICE = "Restore it from a copy, or delete it and save the result again."

T = TypeVar("T")


def write_result(path: Path, kind: str, fields: Mapping[str, Any]) -> None:
    """Write nothing unless every field can be stored and `path` is free, empty or a result."""
    if path.exists() and not _may_replace(path):
        raise CredmechError(
            f"{path} is not a saved result, and is left as it is. Choose another name, or "
            "delete it."
        )
    tensors: Tensors = {}
    encoded = {}
    for name, value in fields.items():
        try:
            encoded[name] = encode(value, name, tensors)
        except CredmechError as error:
            raise CredmechError(f"{path} was not written. In {name}: {error}") from error
    text = json.dumps(encoded, allow_nan=False)
    tensors[_FIELDS] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    header = json.dumps({"format_version": FORMAT_VERSION, "kind": kind})
    Seal(path, json_digest(header)).write_tensors(tensors, {_KEY: header})


def read_result(path: Path, kinds: Mapping[str, Callable[[dict[str, Any]], T]]) -> T:
    """Check the file, and give its fields to the function that `kinds` has for its kind."""
    if not path.is_file():
        raise CredmechError(f"There is no file {path}.")
    try:
        header = _header(path)
    except (OSError, SafetensorError) as error:
        raise CredmechError(f"{path} is damaged, or is not a saved result: {error}") from error
    if header is None:
        raise CredmechError(f"{path} is not a saved result: no result's .save() wrote it.")
    seal = Seal(path, json_digest(header), advice=_ADVICE)
    try:
        about = json.loads(header)
        if (version := about["format_version"]) > FORMAT_VERSION:
            raise CredmechError(
                f"{path} has format version {version}; upgrade credmech to read it."
            )
        tensors = seal.read_tensors()
        if about["kind"] not in kinds:
            raise CredmechError(
                f"{path} holds a result of the unknown kind {about['kind']!r}. If a newer "
                "credmech wrote it, upgrade to read it."
            )
        encoded = json.loads(tensors[_FIELDS].numpy().tobytes())
        return kinds[about["kind"]]({name: decode(each, tensors) for name, each in encoded.items()})
    except CredmechError:
        raise
    except (AttributeError, LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise seal.damaged(f"its fields cannot be read ({error!r:.200})") from error


def _header(path: Path) -> str | None:
    with safe_open(path, "pt") as file:
        return (file.metadata() or {}).get(_KEY)


def _may_replace(path: Path) -> bool:
    try:
        return path.is_file() and (not path.stat().st_size or _header(path) is not None)
    except (OSError, SafetensorError):
        return False
