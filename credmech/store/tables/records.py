"""Stream the records of JSON, Parquet and Arrow files, each with its number in the file."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from credmech.errors import CredmechError
from credmech.store.tables import user_files

JSON = (".json", ".jsonl", ".ndjson", ".jsonlines", ".jl")
COLUMNAR = (".parquet", ".pq", ".arrow", ".feather")

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def json_records(
    lines: Iterable[str],
    path: Path,
    parse_number: Callable[[str], Any],
    is_record: Callable[[Any], bool] = lambda document: False,
) -> Iterator[tuple[int, Any]]:
    """Read the `lines` of `path` as JSON Lines, or as one document that holds the records.

    A document for which `is_record` is true counts as a single record.
    """
    numbered = ((row, line) for row, line in enumerate(lines, 1) if line.strip())
    head = list(itertools.islice(numbered, 2))
    first = head[0][1].strip() if head else ""
    is_lines = len(head) == 2 and first[0] + first[-1] in ("{}", "[]")
    if head and not is_lines and (first[0] == "[" or user_files.format_of(path) == ".json"):
        document = _read_document(path, parse_number)
        yield from enumerate([document] if is_record(document) else _records_in(document, path), 1)
        return
    for row, line in itertools.chain(head, numbered):
        try:
            yield row, _parse(line, parse_number)
        except (ValueError, RecursionError) as error:
            why = getattr(error, "msg", error)
            raise CredmechError(
                f"{path}, row {row} is not one JSON object on one line: {why}."
            ) from error


def columnar_records(path: Path, whole: bool) -> Iterator[tuple[int, Any]]:
    """Read Parquet or Arrow. With `whole`, a file too large to hold in memory is refused."""
    unpacked = user_files.read_bytes(path) if user_files.is_compressed(path) else None
    is_parquet = user_files.format_of(path) in (".parquet", ".pq")
    try:
        with pa.OSFile(str(path)) if unpacked is None else pa.BufferReader(unpacked) as file:
            if whole:
                user_files.require_size(path, file.size())
            rows, size = itertools.count(1), 0
            batches = pq.ParquetFile(file).iter_batches(64) if is_parquet else _arrow_batches(file)
            for batch in batches:
                size += batch.nbytes
                if whole:
                    user_files.require_size(path, size)
                yield from ((next(rows), record) for record in batch.to_pylist())
    except (pa.ArrowException, OSError) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise CredmechError(f"{path} is not a readable {kind} file: {error}") from error


def _arrow_batches(file: pa.NativeFile) -> Iterable[pa.RecordBatch]:
    """Arrow has a file layout, which Feather uses, and a stream layout, which `datasets` does."""
    if file.read_at(6, 0) != b"ARROW1":
        file.seek(0)
        return pa.ipc.open_stream(file)
    reader = pa.ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))


def _read_document(path: Path, parse_number: Callable[[str], Any]) -> Any:
    text, _ = user_files.decode(user_files.read_bytes(path), path)
    try:
        return _parse(text, parse_number)
    except (ValueError, RecursionError) as error:
        raise CredmechError(f"{path} is not valid JSON: {error}.") from error


def _records_in(document: Any, path: Path) -> list[Any]:
    """The records of a list, of an object of columns, or of an object around one list of them."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    lists = [value for value in values if isinstance(value, list)]
    if tables := [rows for rows in lists if rows and all(isinstance(row, dict) for row in rows)]:
        if len(tables) > 1:
            raise CredmechError(
                f"{path} has the parts {list(document)}. Save one of them by itself."
            )
        return tables[0]
    # An object of columns, as lists or as pandas writes them: {"name": {"0": ..., "1": ...}}.
    of_lists = lists == values and len(set(map(len, lists))) == 1
    of_dicts = all(isinstance(value, dict) and "".join(value).isdigit() for value in values)
    if of_lists or of_dicts:
        return pd.DataFrame(document, dtype=object).to_dict("records")
    return [document]


def _parse(text: str, number: Callable[[str], Any]) -> Any:
    value = json.loads(text, parse_int=number, parse_float=number, object_pairs_hook=_unique_fields)
    if _SURROGATE.search(text):  # A lone surrogate is valid JSON, but cannot be encoded.
        json.dumps(value, ensure_ascii=False).encode()
    return value


def _unique_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"two fields are called {max(keys, key=keys.count)!r}")
    return fields
