"""Parse the text cells of a `read_table` result, with errors that name every bad row."""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

import pandas as pd

from credmech.errors import CredmechError

T = TypeVar("T")

_FAULTS_IN_FULL, _FAULTS_BY_NUMBER = 20, 1000
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_ELEMENT = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d[\d.e+-]*+|null|None""")
_LIST = re.compile(rf"\[\s*(?:(?:{_ELEMENT.pattern})[\s,]*+)*+\]")


def as_shown(table: pd.DataFrame) -> pd.DataFrame:
    """The table with no-break spaces and combining accents normalised: they tokenize otherwise."""
    return table.map(lambda cell: unicodedata.normalize("NFC", cell).replace("\xa0", " "))


def where(table: pd.DataFrame, row: object) -> str:
    """Name a row for a message, as in "questions.csv, row 7"."""
    return f"{table.attrs.get('file', 'the table')}, row {row}"


def each_row(table: pd.DataFrame, read: Callable[[int, dict[str, str]], T]) -> dict[int, T]:
    """Call `read(row, cells)` on each row. Its `CredmechError`s become one that names them all."""
    results, faults = {}, []
    for row, cells in table.to_dict("index").items():
        try:
            results[row] = read(row, cells)
        except CredmechError as error:
            faults.append((row, f": {error}"))
    refuse_rows(table.attrs.get("file", "the table"), faults)
    return results


def refuse_rows(file: str, faults: Sequence[tuple[int, str]]) -> None:
    """Raise one error for all `faults`: each is a row's number and the rest of its sentence."""
    if not faults:
        return
    message = f"{file}, " + "\nAlso ".join(f"row {n}{why}" for n, why in faults[:_FAULTS_IN_FULL])
    if rest := [f"row {row}" for row, _ in faults[_FAULTS_IN_FULL:]]:
        message += f"\n{len(rest):,} more are faulty: {', '.join(rest[:_FAULTS_BY_NUMBER])}."
    raise CredmechError(message)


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
    with_comma = [cell for cell in cells[column] if "," in cell and NUMBER.fullmatch(cell)]
    decimal_mark = decimal or ("." if all(map(_MAYBE_THOUSANDS.fullmatch, with_comma)) else ",")

    def number(row: int, cells: dict[str, str]) -> float:
        cell = cells[column]
        if not (NUMBER.fullmatch(cell) or (allow_empty and not cell)):
            why = "which is not a plain number such as 1234.5"
        elif decimal_mark == "." and "," in cell:
            why = "whose comma may mark decimals or thousands. Write 1.234 or 1234"
        elif decimal_mark == "," and "." in cell:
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

    if not _LIST.fullmatch(cell):
        return None
    try:
        with warnings.catch_warnings(
            action="ignore"
        ):  # Python warns of escapes like LaTeX's "\pi".
            return [value(element).strip() for element in _ELEMENT.findall(cell)]
    except (ValueError, SyntaxError):
        return None


def split_list(cell: str, separators: str = ";|") -> list[str]:
    """Take apart a cell that holds several values: a list, or text such as "UK; Britain"."""
    parts = parse_list(cell)
    if parts is None:
        parts = re.split(f"[{re.escape(separators)}]", cell)
    return [part.strip() for part in parts if part.strip()]
