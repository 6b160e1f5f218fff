"""Open the files that users bring: unpacked, decoded, and within a limit on their size."""

import bz2
import contextlib
import gzip
import io
import lzma
import math
import re
import tomllib
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import charset_normalizer
import pyarrow as pa

from credmech.errors import CredmechError

MAX_BYTES = 256 * 2**20
"""The most that is held in memory: a file that is read whole, or a line of one that is streamed."""
LEGACY = "Windows-1252"

# Best first. Left to rank them, charset-normalizer takes some short UTF-8 files for Windows-1252.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# charset-normalizer's measure of garbled text. Western text is under it, Cyrillic is not.
_MAX_CHAOS = 1.0
# UTF-8's accents, quotes and byte-order mark. In a file that is not UTF-8, they show a mix.
_UTF_8_BYTES = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80|\xef\xbb\xbf")
_ANY_ENCODING_BYTES = 32 * 2**20
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def _open_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
        names = [name for name in names if not Path(name).name.startswith(".")]
        if len(names) != 1:
            raise OSError(f"it holds {len(names)} files. Unpack it, and give a file or the folder")
        try:
            return archive.open(names[0])
        except RuntimeError as error:  # A password, or a method that zipfile lacks.
            raise OSError(error) from error


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, compression="zstd"),
    ".lz4": lambda path: pa.input_stream(path, compression="lz4"),
    ".zip": _open_zip,
}


def is_compressed(path: Path) -> bool:
    """Whether a file's name says that it is compressed."""
    return path.suffix.lower() in _OPENERS


def format_of(path: Path) -> str:
    """The suffix that names a file's format, in lower case: ".jsonl" for `a.JSONL.gz`."""
    if path.suffix.lower() == ".zip":
        with open_bytes(path) as member:
            return Path(member.name).suffix.lower()
    return Path(path.stem if is_compressed(path) else path).suffix.lower()


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Open a file, decompressed. A read error inside the block becomes one that names it."""
    opener = _OPENERS.get(path.suffix.lower(), lambda path: path.open("rb"))
    try:
        if not path.is_file():
            why = "is not a file" if path.exists() else "does not exist"
            raise CredmechError(f"{path} {why}.")
        with opener(path) as file:
            yield file
    except _READ_ERRORS as error:
        raise CredmechError(f"Cannot read {path}: {error}.") from error


def require_size(name: object, size: int) -> None:
    """Refuse what is too large to hold in memory."""
    if size > MAX_BYTES:
        raise CredmechError(
            f"{name} is too large: the limit for a table is {MAX_BYTES // 2**20} MiB, unpacked. "
            "Keep only the rows and columns that you need."
        )


def read_bytes(path: Path) -> bytes:
    """A file's whole unpacked content."""
    with open_bytes(path) as file:
        require_size(path, path.stat().st_size)
        data = file.read(MAX_BYTES + 1)
    require_size(path, len(data))
    return data


def decode(data: bytes, path: Path) -> tuple[str, bool]:
    """The text in `data`, and whether it is Windows-1252. If so, a warning says that too."""
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    best = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    is_legacy = best is not None and best.encoding == "cp1252"
    if (
        best is None
        or "\0" in str(best)[:1000]
        or (is_legacy and (best.chaos > _MAX_CHAOS or _UTF_8_BYTES.search(data)))
    ):
        raise CredmechError(
            f"{path} is not UTF-8, UTF-16 or {LEGACY} text throughout. Save it again as UTF-8; "
            'spreadsheets call that "CSV UTF-8".'
        )
    if is_legacy:
        warnings.warn(f"{path} is not UTF-8, and is read as {LEGACY}.", stacklevel=1)
    return str(best), is_legacy


def read_lines(path: Path) -> Iterator[str]:
    """Stream a file's lines, each with its "\\n". A large file must be UTF-8."""
    with open_bytes(path) as file:
        start = file.read(_ANY_ENCODING_BYTES + 1)
    if len(start) <= _ANY_ENCODING_BYTES:
        yield from io.StringIO(decode(start, path)[0], newline=None)
        return
    del start
    with open_bytes(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig")
        try:
            while line := text.readline(MAX_BYTES + 1):
                require_size(f"A line of {path}", len(line))
                yield line
        except UnicodeDecodeError as error:
            raise CredmechError(
                f"{path} is not UTF-8, as a file over {_ANY_ENCODING_BYTES // 2**20} MiB must be: "
                f"it holds {error.object[max(error.start - 20, 0) : error.end + 20]!r}."
            ) from error


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(decode(read_bytes(path), path)[0])
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise CredmechError(f"{path} is not valid TOML: {error}.") from error
