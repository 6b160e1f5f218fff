"""Read the tables that users bring, as people and spreadsheets save them.

    table = read_table(path, {"word": ["term"], "valence": []}, optional=["note"])
    valence = numbers(table, "valence")

Cells stay text, so `None`, `NA` and `007` survive. The index holds each row's number in the file,
and `where(table, row)` words it for a message.
"""

import ast
import functools
import io
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import pandas as pd

from credmech.errors import CredmechError
from credmech.store.files import PathLike
from credmech.store.tables import records, sheets, user_files
from credmech.store.tables.user_files import MAX_BYTES as MAX_BYTES

# The names of columns, or each name with the other headers that it may go by, best first.
Columns = Sequence[str] | Mapping[str, Sequence[str]]
# The columns of a format that has no header, or each with a pattern that its cells match.
Headerless = Sequence[str] | Mapping[str, str] | None
_Names = dict[str, list[str]]
_Numbered = dict[int, list[str]]
T = TypeVar("T")

_HEADER_WITHIN, _FOOTER_ROWS = 50, 3
_FAULTS_IN_FULL, _FAULTS_BY_NUMBER = 20, 1000
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# What spreadsheets and pandas call a summary, and the words that go with one in its label.
_STATISTIC = re.compile(
    r"(sub)?totals?|sum|average|avg|mean|median|count|overall|min(imum)?|max(imum)?|sd|std|"
    r"st\w?\.?dev|deviation|variance|\d+%|summe|gesamt(ergebnis)?|mittelwert|durchschnitt|somme|"
    r"moyenne|suma|promedio|totale|totaal"
)
_BESIDE_A_STATISTIC = re.compile(
    r"grand|weighted|standard|dev|of|for|in|across|the|all|n=\d+|\d+|credibility|reliability|"
    r"quality|trust|(score|rating|value|outlet|source|site|domain|row)s?"
)
_ELEMENT = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d[\d.e+-]*+|null|None""")
_LIST = re.compile(rf"\[\s*(?:(?:{_ELEMENT.pattern})[\s,]*+)*+\]")


def read_table(
    path: PathLike,
    columns: Columns,
    optional: Columns = (),
    *,
    headerless: Headerless = None,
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

    The result's `attrs` hold the `file`; its `name`, for a report; the columns `found`; its own
    `columns`, for a message; the rows labelled as `totals`; and the `layout`, which is "records",
    "sheet" or "headerless".
    """
    path, legacy = Path(path), False
    required, extra = _names(columns), _names(optional)
    kind = user_files.format_of(path)
    if kind in records.COLUMNAR:
        table = _from_records(records.columnar_records(path, True), required, extra, str(path))
    elif kind in sheets.WORKBOOKS:
        table = _from_workbook(path, required, extra, headerless)
    else:
        text, legacy = user_files.decode(user_files.read_bytes(path), path)
        if "\0" in text:
            raise CredmechError(f"{path} holds NUL characters, so it is damaged or is not text.")
        if kind in records.JSON:
            found = records.json_records(io.StringIO(text, newline=None), path, number=str)
            table = _from_records(found, required, extra, str(path))
        else:
            table = _from_text(text, path, required, extra, headerless)
    table.attrs["name"] = path.name + f" (read as {user_files.LEGACY})" * legacy
    if totals == "refuse":
        refuse_totals(table, table.attrs["totals"])
    return table


def table_from_records(
    rows: Iterable[Mapping[str, Any]], columns: Columns, optional: Columns = (), *, file: str
) -> pd.DataFrame:
    """Do as `read_table` does for rows held in memory, such as a hub dataset called `file`."""
    return _from_records(enumerate(rows, 1), _names(columns), _names(optional), file)


@functools.lru_cache(maxsize=4096)
def column_key(header: str) -> str:
    """What two spellings of a column's name share, whatever their case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", header).casefold()


def refuse_totals(table: pd.DataFrame, rows: Iterable[int]) -> None:
    """Refuse these rows, if there are any, as totals."""
    advice = ": remove this row of totals. If it is data, move it further up."
    _refuse(table.attrs["file"], [(row, advice) for row in rows])


def names_a_total(cell: str) -> bool:
    """Whether a cell is a label such as "Total", "Average of all outlets" or "Mean bias".

    "Total Croatia News" is a name, by its capitals.
    """
    first, *rest = [word.strip("().,:") for word in cell.split()] or [""]
    if _STATISTIC.fullmatch(first.lower()) and not any(word.istitle() for word in rest):
        return True
    words = [word.lower() for word in (first, *rest)]
    others = [word for word in words if not _STATISTIC.fullmatch(word)]
    has_statistic = len(others) < len(words) or words[0] == "all"
    return has_statistic and all(map(_BESIDE_A_STATISTIC.fullmatch, others))


def as_shown(table: pd.DataFrame) -> pd.DataFrame:
    """The table with plain spaces and composed accents: others look alike, but are other tokens."""
    return table.map(lambda cell: unicodedata.normalize("NFC", cell).replace("\xa0", " "))


def where(table: pd.DataFrame, row: object) -> str:
    """Name a row for a message, as in "questions.csv, row 7"."""
    return f"{table.attrs.get('file', 'the table')}, row {row}"


def each_row(table: pd.DataFrame, read: Callable[[int, dict[str, str]], T]) -> dict[int, T]:
    """Call `read(row, cells)` on each row. Its `CredmechError`s become one that names them all."""
    found, faults = {}, []
    for row, cells in table.to_dict("index").items():
        try:
            found[row] = read(row, cells)
        except CredmechError as error:
            faults.append((row, f": {error}"))
    _refuse(table.attrs.get("file", "the table"), faults)
    return found


def numbers(
    table: pd.DataFrame,
    column: str,
    *,
    allow_empty: bool = False,
    decimal: Literal[".", ","] | None = None,
) -> pd.Series:
    """Read a column of `read_table` as floats, with decimal points or decimal commas.

    "1,234" could be either of two numbers. It is refused unless another cell of the column, such
    as "0,5", or `decimal` settles it. With `allow_empty`, an empty cell gives NaN.
    """
    cells = table[[column]].replace("\N{MINUS SIGN}", "-", regex=True)
    commas = [cell for cell in cells[column] if "," in cell and _NUMBER.fullmatch(cell)]
    mark = decimal or ("." if all(map(_MAYBE_THOUSANDS.fullmatch, commas)) else ",")

    def number(row: int, cells: dict[str, str]) -> float:
        cell = cells[column]
        if not (_NUMBER.fullmatch(cell) or (allow_empty and not cell)):
            why = "which is not a plain number such as 1234.5"
        elif mark == "." and "," in cell:
            why = "whose comma may mark decimals or thousands. Write 1.234 or 1234"
        elif mark == "," and "." in cell:
            why = "but the column has decimal commas. Use one mark, and none for 1000s"
        elif math.isinf(value := float(cell.replace(",", ".") or "nan")):
            why = "which is too large"
        else:
            return value
        raise CredmechError(f"{column} is {cell!r:.80}, {why}.")

    return pd.Series(each_row(cells, number), index=table.index, name=column, dtype=float)


def parse_list(cell: str) -> list[str] | None:
    """The values of a list as JSON, Python or NumPy writes it, or None if the cell is no list."""

    def value(element: str) -> str:
        if element[0] not in "'\"":
            return "" if element in ("null", "None") else element
        return json.loads(element) if element[0] == '"' else ast.literal_eval(element)

    try:
        with warnings.catch_warnings(action="ignore"):  # Of escapes such as LaTeX's "\pi".
            found = _LIST.fullmatch(cell) and [value(each) for each in _ELEMENT.findall(cell)]
    except (ValueError, SyntaxError):
        return None
    return None if found is None else [each.strip() for each in found]


def split_list(cell: str, separators: str = ";|") -> list[str]:
    """Take apart a cell that holds several values: a list, or text such as "UK; Britain"."""
    parts = parse_list(cell)
    if parts is None:
        parts = re.split(f"[{re.escape(separators)}]", cell)
    return [part.strip() for part in parts if part.strip()]


def _refuse(file: str, faults: Sequence[tuple[int, str]]) -> None:
    """Name all bad rows at once, each with the rest of its sentence."""
    if not faults:
        return
    message = f"{file}, " + "\nAlso ".join(f"row {n}{why}" for n, why in faults[:_FAULTS_IN_FULL])
    if rest := [f"row {row}" for row, _ in faults[_FAULTS_IN_FULL:]]:
        message += f"\n{len(rest):,} more are faulty: {', '.join(rest[:_FAULTS_BY_NUMBER])}."
    raise CredmechError(message)


def _names(columns: Columns) -> _Names:
    aliases = columns if isinstance(columns, Mapping) else dict.fromkeys(columns, ())
    return {name: [name, *others] for name, others in aliases.items()}


def _match(header: Sequence[str], names: _Names) -> dict[str, list[int]]:
    """Give, for each name that `header` has, every position of its best spelling."""
    keys = [column_key(cell) for cell in header]
    found = {}
    for name, spellings in names.items():
        if best := next((key for key in map(column_key, spellings) if key in keys), None):
            found[name] = [position for position, key in enumerate(keys) if key == best]
    return found


def _positions(
    header: Sequence[str], required: _Names, extra: _Names, file: str, advice: str = ""
) -> dict[str, int]:
    found = _match(header, required | extra)
    missing = [spellings for name, spellings in required.items() if name not in found]
    if missing or not found:
        wanted = (" or ".join(map(repr, spellings[:3])) for spellings in missing or [list(extra)])
        raise CredmechError(
            f"{file} has no column {', and no '.join(wanted)}. It has {_listed(header)}."
            + ("" if found else advice)
        )
    for positions in found.values():
        if len(positions) > 1:
            raise CredmechError(
                f"{file} has {len(positions)} columns called {header[positions[0]].strip()!r}. "
                "Rename or remove all but one."
            )
    return {name: positions[0] for name, positions in found.items()}


def _listed(header: Sequence[str]) -> str:
    return ", ".join(f"{cell!r:.40}" for cell in header[:20])


def _find_header(
    readings: Mapping[str, sheets.Cells],
    required: _Names,
    extra: _Names,
    headerless: Headerless,
    path: Path,
) -> tuple[str, int, list[str]]:
    """Of several sheets or separators, the one whose row names the most columns; and that row.

    Its number is 0 where there is no header, and `headerless` stands in.
    """
    candidates = [
        (reading, number, cells)
        for reading, rows in readings.items()
        for number, cells in enumerate(rows[:_HEADER_WITHIN], 1)
        if any(cell.strip() for cell in cells)
    ]
    if not candidates:
        raise CredmechError(f"{path} has no rows.")

    def merit(candidate: tuple[str, int, list[str]]) -> tuple[int, ...]:
        _, number, cells = candidate
        found = len(_match(cells, required))
        more = len(_match(cells, extra)) if found or not required else 0
        return found, more, sum(map(bool, cells)) > 1, -number, len(cells)

    best = max(candidates, key=merit)
    if headerless and merit(best)[0] < len(required):
        for reading in readings:
            if _fits(headerless, [cells for name, _, cells in candidates if name == reading]):
                return reading, 0, list(headerless)
    return best


def _fits(columns: Sequence[str] | Mapping[str, str], rows: sheets.Cells) -> bool:
    """Whether the first row, and most rows, are data of a format that has no header."""
    if not rows or len(columns) not in (len(rows[0]), sum(map(bool, rows[0]))):
        return False
    patterns = list(columns.values()) if isinstance(columns, Mapping) else []
    matches = [all(map(re.fullmatch, patterns, map(str.strip, row))) for row in rows]
    return matches[0] and 2 * sum(matches) > len(rows)


def _from_text(
    text: str, path: Path, required: _Names, extra: _Names, headerless: Headerless
) -> pd.DataFrame:
    separators = ",\t;|" if user_files.format_of(path) == ".csv" else "\t,;|"
    starts = {each: sheets.first_rows(text, each, _HEADER_WITHIN) for each in separators}
    separator, header_row, header = _find_header(starts, required, extra, headerless, path)
    if len(header) == 1 and separator != "\t":
        separator = sheets.NO_SEPARATOR  # Which one was meant cannot be seen, and none is needed.
    rows = sheets.split(text, separator, header_row, path)
    return _from_sheet(rows, header_row, header, required, extra, str(path))


def _from_workbook(
    path: Path, required: _Names, extra: _Names, headerless: Headerless
) -> pd.DataFrame:
    book = sheets.workbook(path)
    name, header_row, header = _find_header(book, required, extra, headerless, path)
    needed = required or {each: extra[each] for each in _match(header, extra)}
    twins = [
        title
        for title, rows in book.items()
        if needed and any(len(_match(row, needed)) == len(needed) for row in rows[:_HEADER_WITHIN])
    ]
    if len(twins) > 1:
        raise CredmechError(f"{path} has such a table on each of the sheets {twins}. Keep one.")
    # Here cells cannot slip into another column, so notes beside the table do no harm.
    width = max(position for position, cell in enumerate(header, 1) if cell)
    rows = [(row + [""] * width)[:width] for row in book[name]]
    return _from_sheet(rows, header_row, header[:width], required, extra, str(path))


def _from_sheet(
    rows: sheets.Cells,
    header_row: int,
    header: list[str],
    required: _Names,
    extra: _Names,
    file: str,
) -> pd.DataFrame:
    advice = " If that is a row of data, the header is missing: add a first row of column names."
    positions = _positions(header, required, extra, file, advice)
    # A row typed by hand may stop before optional columns at the end, but no earlier.
    may_lack = {positions[name] for name in extra if name in positions}
    named = [position for position, cell in enumerate(header) if cell.strip()]
    fewest = 1 + max((position for position in named if position not in may_lack), default=0)
    # A last column may have no name, as pandas's index has none. Then every row fills it.
    filled = (len(row) == len(header) and row[-1] for row in rows[header_row:] if any(row))
    most = len(header) if all(filled) else named[-1] + 1

    kept, faults, heading = {}, [], [cell.strip() for cell in header]
    for number, raw in enumerate(rows[header_row:], header_row + 1):
        cells = [cell.strip() for cell in raw]
        if not any(cells) or cells == heading:
            continue
        if (is_long := any(cells[most:])) or len(cells) < fewest:
            why = f" has {len(cells)} cells, but the header names {len(named)}: {cells!r:.80}."
            advice = " A cell that holds the separator needs double quotes." if is_long else ""
            faults.append((number, why + advice))
        for name, at in positions.items():
            if at < len(raw) and isinstance(raw[at], sheets.Unreadable):
                why = f": {name} holds {raw[at]}."
                faults.append((number, f"{why} Format the column as text, and type it again."))
        kept[number] = cells + [""] * (len(header) - len(cells))
    _refuse(file, faults)
    layout = "sheet" if header_row else "headerless"
    return _frame(kept, header, positions, required | extra, file, layout)


def _fields(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, Mapping):
            yield from _fields(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | tuple):
        return json.dumps([_text(each) for each in value], ensure_ascii=False)
    return json.dumps(value) if isinstance(value, bool) else str(value).strip()


def _from_records(
    found: Iterable[tuple[int, Any]], required: _Names, extra: _Names, file: str
) -> pd.DataFrame:
    flat: dict[int, dict[str, str]] = {}
    spellings: dict[str, str] = {}
    for number, record in found:
        if not isinstance(record, Mapping):
            raise CredmechError(f"{file}, row {number} is not an object with named fields.")
        cells: dict[str, str] = {}
        for name, value in _fields(record):
            # Records may spell a field in several ways, but one record's two fields stay two.
            usual = spellings.setdefault(column_key(name), name)
            cells[name if usual in record or usual in cells else usual] = _text(value)
        if any(cells.values()):
            flat[number] = cells
    if not flat:
        raise CredmechError(f"{file} has no rows.")
    header = list(dict.fromkeys(name for cells in flat.values() for name in cells))
    rows = {number: [cells.get(name, "") for name in header] for number, cells in flat.items()}
    positions = _positions(header, required, extra, file)
    return _frame(rows, header, positions, required | extra, file, "records")


def _frame(
    rows: _Numbered,
    header: Sequence[str],
    positions: Mapping[str, int],
    names: Iterable[str],
    file: str,
    layout: str,
) -> pd.DataFrame:
    if not rows:
        raise CredmechError(f"{file} has no rows.")
    cells = {name: [row[at] for row in rows.values()] for name, at in positions.items()}
    table = pd.DataFrame(cells, index=pd.Index(list(rows), name="row"), dtype=str)
    table = table.reindex(columns=list(names), fill_value="")
    table.attrs = {"file": file, "name": file, "found": list(positions), "layout": layout}
    table.attrs["columns"] = _listed(header)
    table.attrs["totals"] = [n for n in list(rows)[1:][-_FOOTER_ROWS:] if _is_total(rows[n])]
    return table


def _is_total(row: list[str]) -> bool:
    """By its label alone: a total may be rounded or stale, and data may add up by chance."""
    texts = [cell for cell in row if any(map(str.isalpha, cell)) and not _NUMBER.fullmatch(cell)]
    labels = [text for text in texts if column_key(text) not in ("na", "nan")]
    has_number = any(re.search(r"\d", cell) for cell in row if cell not in texts)
    return has_number and bool(labels) and all(map(names_a_total, labels))
