"""Write result tables as CSV that is safe to open in a spreadsheet, and read them back exactly.

Text is always quoted, and numbers never are. Text that a spreadsheet would run as a formula, such
as a reply of `=1+1`, gets an apostrophe in front, which `read_csv` takes off again.
"""

import csv
import io
import re
import uuid

import pandas as pd

from credmech.errors import CredmechError
from credmech.store.files import PathLike, read_text, write_text

# Apostrophes already in front count too, so that taking one off is always right.
_FORMULA = r"(?!-\d+(?:\.\d+)?\Z)(?='*(?:[\t\r]|\s*[=+\-@＝＋－＠]))"


def write_csv(table: pd.DataFrame, path: PathLike) -> None:
    """Write `table`, without its index, atomically as UTF-8. Missing values are left empty."""
    rows = [table.columns, *table.itertuples(index=False, name=None)]
    cells = pd.DataFrame([[_escape_formula(cell) for cell in row] for row in rows], dtype=object)
    missing = uuid.uuid4().hex  # pandas would write "", which is the empty text.
    text = cells.to_csv(
        header=False, index=False, quoting=csv.QUOTE_NONNUMERIC, na_rep=missing, lineterminator="\n"
    )
    write_text(path, text.replace(f'"{missing}"', ""))


def read_csv(path: PathLike) -> pd.DataFrame:
    """Read a file of `write_csv`: every float to the last bit, and text such as "007" as text."""
    # No CSV reader says which cells were quoted, so mark those with a leading quote.
    marked = re.sub(r'"((?:[^"]++|"")*+")', r'"""\1', read_text(path))
    csv.field_size_limit(max(csv.field_size_limit(), len(marked)))
    rows: list[list[object]] = []
    try:
        for cells in csv.reader(io.StringIO(marked, newline=""), strict=True):
            if rows and max(len(cells), 1) != len(rows[0]):
                raise ValueError(f"it has {len(cells)} cells of {len(rows[0])}")
            rows.append([_parse_cell(cell) for cell in cells or [""]])
    except (ValueError, csv.Error) as error:
        raise CredmechError(
            f"{path}, row {len(rows) + 1} is not as write_csv writes it ({error}). "
            "For other tables, use read_table."
        ) from error
    return pd.DataFrame(rows[1:], columns=rows[0] if rows else [])


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and re.match(_FORMULA, cell) else cell


def _parse_cell(cell: str) -> object:
    if cell.startswith('"'):
        return re.sub(rf"\A'{_FORMULA}", "", cell[1:])
    if cell in ("True", "False"):
        return cell == "True"
    return int(cell) if cell.removeprefix("-").isdigit() else float(cell or "nan")
