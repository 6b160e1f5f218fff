"""Read the tables that users bring, as people and spreadsheets save them.

    table = read_table(path, {"word": ["term"], "valence": []}, optional=["note"])
    valence = numbers(table, "valence")

Cells stay text, so `None`, `NA` and `007` survive. The index holds each row's number in the file.
"""

import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from credmech.errors import CredmechError
from credmech.store.files import PathLike
from credmech.store.tables import records, sheets, user_files
from credmech.store.tables.cells import refuse_rows
from credmech.store.tables.headers import (
    HEADER_WITHIN_ROWS,
    Columns,
    ColumnSpec,
    column_key,
    list_columns,
)
from credmech.store.tables.totals import is_total, refuse_totals

_FOOTER_ROWS = 3


def read_table(
    path: PathLike,
    columns: Columns,
    optional: Columns = (),
    *,
    headerless: Sequence[str] | Mapping[str, str] | None = None,
    totals: Literal["refuse", "keep"] = "refuse",
) -> pd.DataFrame:
    """Read `columns`, and those of `optional` that exist, from CSV, TSV, .xlsx, JSON or Parquet.

    The result has every column asked for, under your names; an absent optional one is "".
    Headers match whatever their case, spaces and punctuation. Nested JSON fields are named like
    `base.question`, and a list becomes JSON text, which `split_list` takes apart. Spaces around
    a cell, empty rows and rows above the header are dropped. `headerless` names the columns of a
    format that may come with no header; it applies if none is found and the width fits. As a dict,
    it gives each column a regular expression, which tells that format from others of its width.
    A last row labelled as a total is refused. Keep it where "mean" or "sum" may be a row's word.

    The result's `attrs` hold the `file`; its `name`, for a report; the columns `found`; the file's
    `columns`, for a message; the rows labelled as `totals`; and the `layout`, which is "records",
    "sheet" or "headerless".
    """
    path, is_legacy = Path(path), False
    spec, suffix = ColumnSpec(str(path), columns, optional), user_files.format_of(path)
    if not isinstance(headerless, Mapping):
        headerless = dict.fromkeys(headerless or (), "(?s).*")
    if suffix in records.COLUMNAR:
        table = _from_records(records.columnar_records(path, whole=True), spec)
    elif suffix in sheets.WORKBOOKS:
        table = _from_workbook(path, spec, headerless)
    else:
        text, is_legacy = user_files.decode(user_files.read_bytes(path), path)
        if "\0" in text:
            raise CredmechError(f"{path} holds NUL characters, so it is damaged or is not text.")
        if suffix in records.JSON:
            lines = io.StringIO(text, newline=None)
            table = _from_records(records.json_records(lines, path, str), spec)
        else:
            table = _from_text(text, path, spec, headerless)
    table.attrs["name"] = f"{path.name} (read as {user_files.LEGACY})" if is_legacy else path.name
    if totals == "refuse":
        refuse_totals(table, table.attrs["totals"])
    return table


def table_from_records(
    rows: Iterable[Mapping[str, Any]], columns: Columns, optional: Columns = (), *, file: str
) -> pd.DataFrame:
    """Do as `read_table` does for rows held in memory, such as a hub dataset called `file`."""
    return _from_records(enumerate(rows, 1), ColumnSpec(file, columns, optional))


def _from_text(
    text: str, path: Path, spec: ColumnSpec, headerless: Mapping[str, str]
) -> pd.DataFrame:
    separators = ",\t;|" if user_files.format_of(path) == ".csv" else "\t,;|"
    grids = {sep: sheets.first_rows(text, sep, HEADER_WITHIN_ROWS) for sep in separators}
    separator, header_row, header = spec.find_header(grids, headerless)
    if len(header) == 1 and separator != "\t":
        separator = sheets.NO_SEPARATOR  # With one column, a comma is part of the cell.
    return _from_sheet(sheets.split(text, separator, header_row, path), header_row, header, spec)


def _from_workbook(path: Path, spec: ColumnSpec, headerless: Mapping[str, str]) -> pd.DataFrame:
    book = sheets.workbook(path)
    name, header_row, header = spec.find_header(book, headerless)
    needed = set(spec.required or spec.match(header))
    fitting = [
        title
        for title, rows in book.items()
        if needed and any(needed <= spec.match(row).keys() for row in rows[:HEADER_WITHIN_ROWS])
    ]
    if len(fitting) > 1:
        raise CredmechError(f"{path} has such a table on each of the sheets {fitting}. Keep one.")
    # A workbook's cells cannot slip into another column, so notes beside the table are cut off.
    width = max(position for position, cell in enumerate(header, 1) if cell)
    rows = [(row + [""] * width)[:width] for row in book[name]]
    return _from_sheet(rows, header_row, header[:width], spec)


def _from_sheet(
    rows: list[list[str]], header_row: int, header: list[str], spec: ColumnSpec
) -> pd.DataFrame:
    advice = " If that is a row of data, the header is missing: add a first row of column names."
    positions = spec.positions(header, advice)
    # A row typed by hand may stop before optional columns at the end, but no earlier.
    may_lack = {positions[name] for name in spec.optional if name in positions}
    named = [position for position, cell in enumerate(header) if cell.strip()]
    min_cells = 1 + max((position for position in named if position not in may_lack), default=0)
    # A last column may have no name, as pandas's index has none. Then every row fills it.
    fills_last = (len(row) == len(header) and row[-1] for row in rows[header_row:] if any(row))
    max_cells = len(header) if all(fills_last) else named[-1] + 1

    kept, faults, stripped_header = {}, [], [cell.strip() for cell in header]
    for number, raw in enumerate(rows[header_row:], header_row + 1):
        cells = [cell.strip() for cell in raw]
        if not any(cells) or cells == stripped_header:
            continue
        is_long = any(cells[max_cells:])
        if is_long or len(cells) < min_cells:
            why = f" has {len(cells)} cells, but the header names {len(named)}: {cells!r:.80}."
            advice = " A cell that holds the separator needs double quotes." if is_long else ""
            faults.append((number, why + advice))
        for name, position in positions.items():
            if position < len(raw) and isinstance(raw[position], sheets.Unreadable):
                why = f": {name} holds {raw[position]}."
                faults.append((number, f"{why} Format the column as text, and type it again."))
        kept[number] = cells + [""] * (len(header) - len(cells))
    refuse_rows(spec.file, faults)
    return _to_frame(kept, header, spec, "sheet" if header_row else "headerless")


def _from_records(numbered: Iterable[tuple[int, Any]], spec: ColumnSpec) -> pd.DataFrame:
    flat: dict[int, dict[str, str]] = {}
    spellings: dict[str, str] = {}
    for number, record in numbered:
        if not isinstance(record, Mapping):
            raise CredmechError(f"{spec.file}, row {number} is not an object with named fields.")
        cells: dict[str, str] = {}
        for name, value in _flatten(record):
            # Records may spell a field in several ways, but one record's two fields stay two.
            usual = spellings.setdefault(column_key(name), name)
            cells[name if usual in record or usual in cells else usual] = _as_text(value)
        if any(cells.values()):
            flat[number] = cells
    header = list(dict.fromkeys(name for cells in flat.values() for name in cells))
    rows = {number: [cells.get(name, "") for name in header] for number, cells in flat.items()}
    return _to_frame(rows, header, spec, "records")


def _flatten(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _as_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | tuple):
        return json.dumps([_as_text(item) for item in value], ensure_ascii=False)
    return json.dumps(value) if isinstance(value, bool) else str(value).strip()


def _to_frame(
    rows: dict[int, list[str]], header: list[str], spec: ColumnSpec, layout: str
) -> pd.DataFrame:
    if not rows:
        raise CredmechError(f"{spec.file} has no rows.")
    positions = spec.positions(header)
    cells = {name: [row[at] for row in rows.values()] for name, at in positions.items()}
    table = pd.DataFrame(cells, index=pd.Index(list(rows), name="row"), dtype=str)
    table = table.reindex(columns=list(spec.spellings), fill_value="")
    table.attrs = {"file": spec.file, "name": spec.file, "found": list(positions), "layout": layout}
    table.attrs["columns"] = list_columns(header)
    table.attrs["totals"] = [n for n in list(rows)[1:][-_FOOTER_ROWS:] if is_total(rows[n])]
    return table
