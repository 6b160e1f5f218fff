"""Digests of content: equal for equal data, in any process and on any machine.

Saved work, seeds and noise depend on them, so no class's name or module enters one. A class of
credmech's has a `digest_tag` instead. Neither that nor the names of its fields may ever change.
"""

import dataclasses
import datetime
import enum
import hashlib
import os
from collections.abc import Iterator, Mapping, Set
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from credmech.errors import CredmechError
from credmech.store.files import file_digest

FUNCTION = b"function"
_IS_PANDAS_2 = pd.__version__.startswith("2.")


def digest(value: Any) -> str:
    """The SHA-256 of plain data, tensors, tables, images and dataclasses, nested in any way.

    A `Path` counts by its file name and content, not by its folder. A class whose fields are not
    its content, such as a prompt that names an image file, returns that content from a method
    `content()`. All functions have the same digest, and appear as `FUNCTION` among the `parts`.
    """
    hasher = hashlib.sha256()
    for part in parts(value):
        data = part if isinstance(part, bytes) else part.tobytes()
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()


def tag_of(value: Any) -> str | None:
    """The `digest_tag` of the value's class. Callables inherit none: a subclass has other code."""
    kind = type(value)
    return vars(kind).get("digest_tag") if callable(value) else getattr(kind, "digest_tag", None)


def parts(value: Any, ignore: tuple[type, ...] = ()) -> Iterator[bytes | np.ndarray]:
    """Yield a value's content piece by piece: floats as arrays, and all else as bytes.

    Values of the types in `ignore` count as None.
    """
    if value is None or issubclass(type(value), ignore):
        yield b"None"
    elif isinstance(value, enum.Enum):
        yield from parts((value.name, value.value), ignore)
    elif isinstance(value, bool | slice | datetime.date | datetime.timedelta):
        yield repr(value).encode()
    elif isinstance(value, str):
        yield b"text " + value.encode(errors="surrogatepass")
    elif isinstance(value, bytes):
        yield b"bytes " + value
    elif isinstance(value, Integral):
        yield f"integer {int(value)}".encode()
    elif isinstance(value, Real):
        yield b"real"
        yield np.array(float(value))
    elif (tag := tag_of(value)) and hasattr(value, "content"):
        yield tag.encode()
        yield from parts(value.content(), ignore)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield tag.encode() if tag else FUNCTION if callable(value) else b"record"
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        yield from parts({name: getattr(value, name) for name in fields}, ignore)
    elif isinstance(value, Mapping):
        yield f"mapping {len(value)}".encode()
        for key in sorted(value, key=digest):
            yield from parts((key, value[key]), ignore)
    elif isinstance(value, list | tuple | range | Set):
        yield f"sequence {len(value)}".encode()
        for item in sorted(value, key=digest) if isinstance(value, Set) else value:
            yield from parts(item, ignore)
    elif isinstance(value, os.PathLike):
        yield b"path"
        yield from parts(_path_content(Path(value)))
    elif isinstance(value, Image.Image):
        yield b"image"
        appearance = value.getpalette(), value.info.get("transparency"), value.getexif().tobytes()
        yield from parts((value.mode, value.size, *appearance, value.tobytes()))
    elif isinstance(value, pd.DataFrame):
        yield b"table"
        yield from parts(list(value.items()), ignore)
    elif isinstance(value, pd.Series | pd.Index):
        yield from parts(_column_values(value), ignore)
    elif value is pd.NA:
        yield b"missing"
    elif hasattr(value, "detach"):
        tensor = value.detach().cpu()
        yield from parts((tensor.float() if tensor.dtype.itemsize < 4 else tensor).numpy())
    elif isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biuf":
            yield f"array {value.dtype} {value.shape}".encode()
            yield np.asarray(value) if value.dtype.kind == "f" else value.tobytes()
        else:
            yield from parts(value.tolist(), ignore)
    elif callable(value):
        yield FUNCTION
    else:
        raise CredmechError(f"A {type(value).__name__} has no digest: {value!r:.80}")


def _column_values(column: pd.Series | pd.Index) -> np.ndarray:
    """A column's cells in the types that pandas 3 infers, whichever pandas made it."""
    cells = column.to_numpy()
    if _IS_PANDAS_2 and cells.dtype.kind in "mM":
        microseconds = cells.astype(f"{cells.dtype.kind}8[us]")
        return microseconds if np.array_equal(microseconds, cells, equal_nan=True) else cells
    if _IS_PANDAS_2 and column.dtype == object and pd.api.types.infer_dtype(cells) == "string":
        return np.where(pd.isna(cells), np.nan, cells)
    return cells


def _path_content(path: Path) -> tuple[str, Any]:
    if path.is_dir():
        return path.name, [_path_content(child) for child in sorted(path.iterdir())]
    return path.name, file_digest(path) if path.is_file() else None
