"""The cells of delimited text and of workbooks, as rows of text."""

import csv
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from credmech.errors import CredmechError
from credmech.store.tables import user_files

DELIMITED = (".csv", ".tsv", ".tab")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods", ".numbers")
NO_SEPARATOR = "\x1f"

_QUOTED = re.compile(r' *"(?:[^"]++|"")*+" *')


class Unreadable(str):
    """A workbook's cell whose typed text is lost. The string describes what it holds instead."""


def first_rows(text: str, separator: str, count: int) -> list[list[str]]:
    """The first rows of delimited text, in which to look for the header."""
    return list(itertools.islice(_csv_rows(text[: 2**20], separator, strict=False), count))


def split(text: str, separator: str, header_row: int, path: Path) -> list[list[str]]:
    """Every row of delimited text.

    Spreadsheets and pandas quote the cells of a TSV as they do a CSV's, while other programs
    write them as they are. A quote that no CSV writer would have left tells the two apart.
    """
    quoted: list[list[str]] = []
    try:
        quoted.extend(_csv_rows(text, separator, strict=True))
    except csv.Error as error:
        if separator == "\t":
            return list(_csv_rows(text, separator, quoting=csv.QUOTE_NONE))
        raise CredmechError(
            f"{path}, row {len(quoted) + 1} cannot be read ({error}). A cell that starts with a "
            "double quote must end with one, and those inside it are doubled."
        ) from error
    if separator != "\t" or '"' not in text:
        return quoted
    unquoted = list(_csv_rows(text, separator, quoting=csv.QUOTE_NONE))
    widths = {len(row) for row in unquoted[header_row:] if any(row)}
    has_stray = any('"' in cell and not _QUOTED.fullmatch(cell) for row in unquoted for cell in row)
    if len(widths) > 1 or not has_stray:
        return quoted
    if widths == {1} and len(quoted) < len(unquoted):
        if '""' in text:
            return quoted
        row = next(n for n, cells in enumerate(quoted, 1) if "\n" in "".join(cells))
        raise CredmechError(
            f"{path}, row {row} opens a quote that a later line closes, so those lines may be one "
            "cell or several. If one, name the file .csv; if several, .txt, with no header."
        )
    return unquoted


def workbook(path: Path) -> dict[str, list[list[str]]]:
    """The rows of each sheet that is not hidden, with a formula's last result in its place."""
    import openpyxl

    if user_files.format_of(path) not in (".xlsx", ".xlsm"):
        raise CredmechError(f'{path} is a workbook of another kind. Save it as .xlsx or as "CSV".')
    data = io.BytesIO(user_files.read_bytes(path))
    try:
        size = sum(part.file_size for part in zipfile.ZipFile(data).infolist())
        user_files.require_size(path, size)
        # openpyxl warns of styles and extensions that it would not write back.
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(data, read_only=True, data_only=True)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            for sheet in visible:
                sheet.reset_dimensions()  # Some programs record a size that cuts rows off.
            return {
                sheet.title: [list(map(_cell_text, row)) for row in sheet.rows] for sheet in visible
            }
    except CredmechError:
        raise
    except Exception as error:  # openpyxl lets zipfile's, XML's and its own errors through.
        raise CredmechError(f"{path} is not a readable workbook: {error}") from error


def _csv_rows(
    text: str, separator: str, strict: bool = False, quoting: Any = csv.QUOTE_MINIMAL
) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text, newline=None)
    return csv.reader(
        lines, delimiter=separator, skipinitialspace=True, strict=strict, quoting=quoting
    )


def _cell_text(cell: Any) -> str:
    """A cell's text as it was typed. A spreadsheet keeps "50%" as 0.5, and "3/4" as a date."""
    from openpyxl.utils.escape import unescape

    value, style = cell.value, (cell.number_format or "").lower()
    if value is None:
        return ""
    if cell.data_type == "e":
        return Unreadable(f"the error {value}")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n").strip()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.date) and "y" in style and "d" in style:
        return str(value).removesuffix(" 00:00:00")
    if cell.is_date or re.search(r'[$€£¥/"]', style):
        return Unreadable(f"{value} in the number format {cell.number_format}")
    if "%" in style:
        return f"{value * 100:.15g}%"
    digits = str(value).removesuffix(".0")
    return digits.zfill(len(style)) if set(style) == {"0"} else digits
