"""Read the rows of a file of outlets or articles, and normalise the text in their cells."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from credmech import CredmechError
from credmech.store.files import PathLike
from credmech.store.tables import Columns, read_table, table_from_records
from credmech.store.tables.user_files import format_of, read_toml


def read_rows(path: PathLike, key: str, required: Columns, optional: Columns) -> pd.DataFrame:
    """`read_table`, and also TOML's array of tables `key`, in which a list is lines of text."""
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


def clean_text(text: str) -> str:
    """The text with composed accents, single spaces, and no invisible characters."""
    visible = (c for c in unicodedata.normalize("NFC", text) if unicodedata.category(c) != "Cf")
    return " ".join("".join(visible).split())


def choice(cell: str, choices: Sequence[str], column: str) -> str:
    """The one of `choices` that a cell spells, whatever its case, spaces and hyphens."""
    value = re.sub(r"[\s-]+", "_", clean_text(cell).lower())
    if value not in choices:
        allowed = ", ".join(filter(None, choices))
        raise CredmechError(f"{column} is {cell!r}. Choose from {allowed}.")
    return value


def slug(text: str) -> str:
    """Lower-case words joined by hyphens, fit for a file's name."""
    # In Indic scripts, vowels are combining marks.
    kept = (c if c == "_" or unicodedata.category(c)[0] in "LNM" else " " for c in text.lower())
    return "-".join("".join(kept).split())


def name_key(name: str) -> str:
    """What two spellings of an outlet's name share, whatever their case, spacing and "The"."""
    return re.sub(r"^the[-_]|[-_]", "", slug(name))
