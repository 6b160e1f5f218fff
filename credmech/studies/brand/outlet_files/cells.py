"""What the readers of outlets and of articles share."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from credmech.errors import CredmechError
from credmech.store.files import PathLike
from credmech.store.tables import Columns, read_table, table_from_records
from credmech.store.tables.user_files import format_of, read_toml


def read_rows(path: PathLike, key: str, required: Columns, optional: Columns) -> pd.DataFrame:
    """In TOML the rows are an array of tables, in which a list stands for lines of text."""
    if format_of(Path(path)) != ".toml":
        return read_table(path, required, optional)
    document = read_toml(Path(path))
    entries = document.get(key, document.get(key.removesuffix("s")))
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise CredmechError(f"{path} has no {key}. Start each one with the line [[{key}]].")
    records = [
        {k: "\n".join(map(str, v)) if isinstance(v, list) else v for k, v in entry.items()}
        for entry in entries
    ]
    return table_from_records(records, required, optional, file=str(path))


def words(text: str) -> str:
    """Text as it reads: accents composed, single spaces, and no invisible characters."""
    shown = (c for c in unicodedata.normalize("NFC", text) if unicodedata.category(c) != "Cf")
    return " ".join("".join(shown).split())


def choice(cell: str, known: Sequence[str], column: str) -> str:
    """The one of `known` that a cell spells."""
    value = re.sub(r"[\s-]+", "_", words(cell).lower())
    if value not in known:
        raise CredmechError(f"{column} is {cell!r}. Choose from {', '.join(filter(None, known))}.")
    return value
