"""Write files so that a kill or a full disk never leaves half of one."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from credmech.errors import CredmechError

if TYPE_CHECKING:
    from torch import Tensor

PathLike = str | os.PathLike[str]

LOCK_NAME = ".credmech-lock"
PLAIN_NAME = r"\w[\w -]*"
"""What a user's name for a table or figure must match, since it names a file."""
IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
PARTIAL_SUFFIX = ".credmech-partial"


@contextlib.contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError in the block into the error of `cannot_write`."""
    try:
        yield
    except OSError as error:
        raise cannot_write(path, error) from error


@contextlib.contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block raises no error.

    Missing parent folders are made. On any failure, what was at `path` before is still there.
    """
    path = Path(path)
    partial = path.with_name(_scratch_name())
    try:
        with explain_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a temporary folder in `parent`, which is removed when the block ends."""
    folder = parent / _scratch_name()
    with explain_write_errors(parent):
        folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def move(origin: Path, target: Path) -> None:
    """Move a finished file to `target` atomically."""
    with atomic_path(target) as partial:
        origin.replace(partial)


def touch(path: Path) -> None:
    """Make an empty file, unless there is one."""
    with explain_write_errors(path):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()


def write_bytes(path: PathLike, data: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(data)


def write_text(path: PathLike, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8 with its line ends unchanged."""
    write_bytes(path, text.encode())


def write_json(path: PathLike, value: Any) -> None:
    """Write `value` to `path` atomically. Paths, arrays and NumPy numbers become plain JSON."""
    write_text(path, json.dumps(as_json(value), indent=2, ensure_ascii=False) + "\n")


def write_tensors(
    path: PathLike, tensors: Mapping[str, "Tensor"], metadata: dict[str, str] | None = None
) -> None:
    """Write `tensors` to a safetensors file atomically. Views of one tensor are fine."""
    import torch
    from safetensors.torch import save

    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    write_bytes(path, save(copies, metadata))


def read_text(path: PathLike) -> str:
    """Read a UTF-8 file, with or without a byte-order mark, leaving its line ends unchanged."""
    try:
        return Path(path).read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise CredmechError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise CredmechError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it again as UTF-8; "
            'spreadsheets call that "CSV UTF-8".'
        ) from error


def read_json(path: PathLike) -> Any:
    """Read a JSON file; a missing or damaged one is an error that names it."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise CredmechError(f"{path} is not valid JSON: {error}.") from error


def as_json(value: Any) -> Any:
    """Return `value` as it would come back from a JSON file: tuples as lists, keys as text."""

    def plain(unknown: Any) -> Any:
        if isinstance(unknown, os.PathLike):
            return os.fspath(unknown)
        if isinstance(unknown, Mapping):
            return dict(unknown)
        if hasattr(unknown, "tolist"):
            return unknown.tolist()
        raise CredmechError(f"A {type(unknown).__name__} cannot be saved as JSON: {unknown!r:.80}")

    return json.loads(json.dumps(value, default=plain))


def json_digest(value: Any) -> str:
    """The SHA-256 of a JSON-able value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(as_json(value), sort_keys=True).encode()).hexdigest()


def file_digest(path: PathLike, algorithm: Any = "sha256") -> str:
    """The digest of a file's content, to put an input file into a run's settings."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, algorithm).hexdigest()
    except OSError as error:
        raise CredmechError(f"Cannot read {path}: {error.strerror}.") from error


def is_scratch(path: Path) -> bool:
    """Whether `path` is a lock or a half-written file, such as a killed process leaves."""
    return path.name.startswith(LOCK_NAME) or path.name.endswith(PARTIAL_SUFFIX)


def _scratch_name() -> str:
    return f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"


def cannot_write(path: Path, error: OSError) -> CredmechError:
    """The error for a failed write, which names a full disk as such."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return CredmechError(
            f"The disk is full, so {path} was not written. Finished work is kept: "
            "free some space and run again."
        )
    return CredmechError(f"Cannot write {path}: {error.strerror or error}.")
