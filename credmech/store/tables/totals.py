"""Recognise the rows of totals or averages that people add under a table."""

import re
from collections.abc import Iterable

import pandas as pd

from credmech.store.tables.cells import NUMBER, refuse_rows
from credmech.store.tables.headers import column_key

# What spreadsheets and pandas call a summary row, and the other words that its label may have.
_STATISTIC = re.compile(
    r"(sub)?totals?|sum|average|avg|mean|median|count|overall|min(imum)?|max(imum)?|sd|std|"
    r"st\w?\.?dev|deviation|variance|\d+%|summe|gesamt(ergebnis)?|mittelwert|durchschnitt|somme|"
    r"moyenne|suma|promedio|totale|totaal"
)
_BESIDE_A_STATISTIC = re.compile(
    r"grand|weighted|standard|dev|of|for|in|across|the|all|n=\d+|\d+|credibility|reliability|"
    r"quality|trust|(score|rating|value|outlet|source|site|domain|row)s?"
)


def refuse_totals(table: pd.DataFrame, rows: Iterable[int]) -> None:
    """Raise an error that asks to remove these rows of totals, if there are any."""
    advice = ": remove this row of totals. If it is data, move it further up."
    refuse_rows(table.attrs["file"], [(row, advice) for row in rows])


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


def is_total(row: list[str]) -> bool:
    """Whether a row has only numbers and a total's label.

    The numbers are not added up: a total may be rounded or stale, and data may add up by chance.
    """
    texts = [cell for cell in row if any(map(str.isalpha, cell)) and not NUMBER.fullmatch(cell)]
    labels = [text for text in texts if column_key(text) not in ("na", "nan")]
    has_number = any(re.search(r"\d", cell) for cell in row if cell not in texts)
    return has_number and bool(labels) and all(map(names_a_total, labels))
