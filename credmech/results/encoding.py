"""Encode values as JSON plus named tensors, and decode them with their types intact.

A type that JSON lacks becomes an object with one key, its tag: `(1, 2)` is `{"tuple": [1, 2]}`.
A tag selects one of the cases in `decode`; nothing in a file is imported or called.
"""

import base64
import datetime
import io
import math
from collections import namedtuple
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor

from credmech.errors import CredmechError

_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


def encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON. Its tensors and columns of numbers go into `tensors`, named after `name`."""
    if isinstance(value, Tensor):
        while name in tensors:
            name += "'"
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufmM":
        numbers = value.view(np.int64) if value.dtype.kind in "mM" else value
        tensor = torch.from_numpy(numbers.copy())
        return {"numpy": [str(value.dtype), encode(tensor, name, tensors)]}
    if isinstance(value, pd.DataFrame):
        return {"table": _encode_table(value, name, tensors)}
    if type(value) is dict:
        pairs = [[_to_json(k), encode(v, f"{name}/{k}", tensors)] for k, v in value.items()]
        return {"dict": pairs}
    if type(value) is list and value and all(isinstance(item, Tensor) for item in value):
        if len({item.dtype for item in value}) > 1:
            raise CredmechError("the tensors of one list differ in dtype.")
        flat = torch.cat([item.flatten() for item in value])
        return {"ragged": [[list(item.shape) for item in value], encode(flat, name, tensors)]}
    return _to_json(value)


def decode(encoded: Any, tensors: dict[str, Tensor]) -> Any:
    """The inverse of `encode`."""
    if isinstance(encoded, list):
        return [decode(item, tensors) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((tag, content),) = encoded.items()
    match tag, decode(content, tensors):
        case "tensor", name:
            return tensors[name].clone()
        case "numpy", [dtype, tensor]:
            return tensor.numpy().view(dtype)
        case "ragged", [shapes, flat]:
            parts = flat.split([math.prod(shape) for shape in shapes])
            return [part.reshape(shape).clone() for part, shape in zip(parts, shapes, strict=True)]
        case "table", [index, names, columns]:
            index = _index(index)
            series = [pd.Series(column, index, column.dtype) for column in columns]
            return pd.DataFrame(dict(enumerate(series)), index).set_axis(_index(names), axis=1)
        case "categorical", [codes, categories, ordered]:
            return pd.Categorical.from_codes(codes, _index(categories), ordered)
        case "strings", [storage, missing, cells]:
            return _strings(cells, storage, missing)
        case "arrow", [dtype, cells]:
            return pd.array(cells, pd.ArrowDtype(pa.type_for_alias(dtype)))
        case "column", ["object", cells]:
            return np.fromiter(cells, object, len(cells))
        case "column", [dtype, cells]:
            return pd.array(cells, dtype)
        case "array", [dtype, shape, items]:
            return np.fromiter(items, dtype, len(items)).reshape(shape)
        case "scalar", [dtype, item]:
            return np.array(item, dtype)[()]
        case "dict", pairs:
            return dict(pairs)
        case (("tuple" | "set" | "frozenset"), items):
            return _COLLECTIONS[tag](items)
        case "namedtuple", [name, fields]:
            return namedtuple(name, fields)(**fields)
        case "range", [start, stop, step]:
            return range(start, stop, step)
        case "float", text:
            return float(text)
        case "missing", name:
            return {"<NA>": pd.NA, "NaT": pd.NaT}[name]
        case "timestamp", [moment, zone]:
            return pd.Timestamp(moment).tz_localize("UTC").tz_convert(zone)
        case "datetime", text:
            return datetime.datetime.fromisoformat(text)
        case "date", text:
            return datetime.date.fromisoformat(text)
        case "period", [ordinal, frequency]:
            return pd.Period(ordinal=ordinal, freq=frequency)
        case "interval", [left, right, closed]:
            return pd.Interval(left, right, closed)
        case "path", text:
            return Path(text)
        case "bytes", text:
            return base64.b64decode(text)
        case "image", png:
            return Image.open(io.BytesIO(png), formats=["PNG"]).copy()
    raise ValueError(f"unknown tag {tag!r}")


def _to_json(value: Any) -> Any:
    """Encode a value without tensors. Subclasses such as enums are refused: they would be lost."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": str(value)}
    if kind is list:
        return [_to_json(item) for item in value]
    if kind in _COLLECTIONS.values():
        return {kind.__name__: _to_json(list(value))}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return {"namedtuple": _to_json([kind.__name__, value._asdict()])}
    if kind is dict:
        return {"dict": [_to_json([key, item]) for key, item in value.items()]}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if kind is np.ndarray and value.dtype.kind in "biufmMOU":
        return {"array": _to_json([str(value.dtype), list(value.shape), value.ravel().tolist()])}
    if isinstance(value, np.generic) and value.dtype.kind in "biufmMU":
        return {"scalar": _to_json([str(value.dtype), value.item()])}
    if value is pd.NA or value is pd.NaT:
        return {"missing": str(value)}
    if kind is pd.Timestamp:
        return {"timestamp": _to_json([value.asm8, value.tz and str(value.tz)])}
    if kind in (datetime.datetime, datetime.date):
        return {kind.__name__: value.isoformat()}
    if kind is pd.Period:
        return {"period": [value.ordinal, value.freqstr]}
    if kind is pd.Interval:
        return {"interval": _to_json([value.left, value.right, value.closed])}
    if isinstance(value, Path):
        return {"path": str(value)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Image.Image) and value.mode in _PNG_MODES:
        png = io.BytesIO()
        value.copy().save(png, "PNG")
        return {"image": _to_json(png.getvalue())}
    raise CredmechError(
        f"the {kind.__name__} {value!r:.80} cannot be stored. Use text, numbers or tuples of them."
    )


def _encode_table(table: pd.DataFrame, name: str, tensors: dict[str, Tensor]) -> list[Any]:
    columns = []
    for column, values in table.items():
        try:
            columns.append(_encode_column(values, f"{name}/{column}", tensors))
        except CredmechError as error:
            raise CredmechError(f"in the column {column!r}, {error}") from error
    index = _encode_index(table.index, f"{name}.index", tensors)
    return [index, _encode_index(table.columns, f"{name}.columns", tensors), columns]


def _encode_column(values: pd.Series | pd.Index, name: str, tensors: dict[str, Tensor]) -> Any:
    dtype = values.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biufmM":
        return encode(values.to_numpy(), name, tensors)
    if isinstance(dtype, pd.CategoricalDtype):
        codes = encode(pd.Categorical(values).codes, name, tensors)
        categories = _encode_index(dtype.categories, f"{name}.categories", tensors)
        return {"categorical": [codes, categories, bool(dtype.ordered)]}
    cells = _to_json(values.tolist())
    if isinstance(dtype, pd.StringDtype):
        encoded = {"strings": [dtype.storage, _to_json(dtype.na_value), cells]}
    elif isinstance(dtype, pd.ArrowDtype):
        encoded = {"arrow": [str(dtype.pyarrow_dtype), cells]}
    else:
        encoded = {"column": [str(dtype), cells]}
    # Not every dtype or time zone can be rebuilt from its name, so try the round trip.
    try:
        decoded = decode(encoded, {})
        original = pd.Series(values.array, dtype=dtype)
        is_exact = pd.Series(decoded, dtype=decoded.dtype).equals(original)
    except (LookupError, NotImplementedError, TypeError, ValueError):
        is_exact = False
    if not is_exact:
        raise CredmechError(
            f"these values of dtype {dtype} cannot be stored. Convert them to text."
        )
    return encoded


def _encode_index(index: pd.Index, name: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(index, pd.RangeIndex):
        return _to_json(range(index.start, index.stop, index.step))
    return _encode_column(index, name, tensors)


def _strings(cells: list[Any], storage: str, missing: Any) -> Any:
    if missing is pd.NA:
        return pd.array(cells, pd.StringDtype(storage))
    try:
        return pd.array(cells, pd.StringDtype(storage, missing))
    except TypeError:  # pandas 2.2 has no `str` dtype, and holds text as objects.
        return np.fromiter(cells, object, len(cells))


def _index(values: Any) -> pd.Index:
    return pd.Index(values, getattr(values, "dtype", None), tupleize_cols=False)
