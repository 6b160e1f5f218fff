"""Find the header of a user's table, and in it the columns that the caller asks for."""

import functools
import re
from collections.abc import Mapping, Sequence

from credmech.errors import CredmechError

# Column names, or each name with the other headers that it may have in a file, best first.
Columns = Sequence[str] | Mapping[str, Sequence[str]]
HEADER_WITHIN_ROWS = 50


@functools.lru_cache(maxsize=4096)
def column_key(header: str) -> str:
    """A column's name in lower case, without spaces and punctuation, to compare spellings by."""
    return re.sub(r"[\W_]+", "", header).casefold()


def list_columns(header: Sequence[str]) -> str:
    """The first column names, for a message."""
    return ", ".join(f"{cell!r:.40}" for cell in header[:20])


class ColumnSpec:
    """The required and optional columns to read from `file`, each with its spellings."""

    def __init__(self, file: str, required: Columns, optional: Columns) -> None:
        self.file, self.required, self.optional = file, list(required), list(optional)
        self.spellings: dict[str, list[str]] = {}
        for columns in (required, optional):
            for name in columns:
                aliases = columns[name] if isinstance(columns, Mapping) else []
                self.spellings[name] = [name, *aliases]

    def match(self, header: Sequence[str]) -> dict[str, list[int]]:
        """For each column that `header` has, all positions of its best spelling."""
        keys = [column_key(cell) for cell in header]
        matches = {}
        for name, spellings in self.spellings.items():
            if best := next((key for key in map(column_key, spellings) if key in keys), None):
                matches[name] = [position for position, key in enumerate(keys) if key == best]
        return matches

    def missing(self, header: Sequence[str]) -> list[str]:
        """The required columns that `header` lacks."""
        matches = self.match(header)
        return [name for name in self.required if name not in matches]

    def positions(self, header: Sequence[str], advice: str = "") -> dict[str, int]:
        """The position of each column in `header`. Refuse a missing or a repeated one."""
        matches, missing = self.match(header), self.missing(header)
        if missing or not matches:
            choices = [self.spellings[name] for name in missing] or [self.optional]
            wanted = ", and no ".join(" or ".join(map(repr, names[:3])) for names in choices)
            message = f"{self.file} has no column {wanted}. It has {list_columns(header)}."
            raise CredmechError(message if matches else message + advice)
        for first, *repeats in matches.values():
            if repeats:
                raise CredmechError(
                    f"{self.file} has {1 + len(repeats)} columns called {header[first].strip()!r}. "
                    "Rename or remove all but one."
                )
        return {name: positions[0] for name, positions in matches.items()}

    def find_header(
        self, grids: Mapping[str, list[list[str]]], headerless: Mapping[str, str]
    ) -> tuple[str, int, list[str]]:
        """The row that names the most columns, as (its grid's key, its number, its cells).

        `grids` are a workbook's sheets, or one text split by each separator. If the file has no
        header and fits `headerless`, the number is 0 and the cells are that format's columns.
        """
        candidates = [
            (key, number, cells)
            for key, rows in grids.items()
            for number, cells in enumerate(rows[:HEADER_WITHIN_ROWS], 1)
            if any(cell.strip() for cell in cells)
        ]
        if not candidates:
            raise CredmechError(f"{self.file} has no rows.")

        def rank(candidate: tuple[str, int, list[str]]) -> tuple[int, ...]:
            _, number, cells = candidate
            n_required = len(self.required) - len(self.missing(cells))
            n_columns = len(self.match(cells)) if n_required or not self.required else 0
            return n_required, n_columns, sum(map(bool, cells)) > 1, -number, len(cells)

        best = max(candidates, key=rank)
        if headerless and self.missing(best[2]):
            for key in grids:
                if _fits(headerless, [cells for grid, _, cells in candidates if grid == key]):
                    return key, 0, list(headerless)
        return best


def _fits(patterns: Mapping[str, str], rows: list[list[str]]) -> bool:
    """Whether the first row, and most rows, match the columns of a format with no header."""
    if not rows or len(patterns) not in (len(rows[0]), sum(map(bool, rows[0]))):
        return False
    matches = [all(map(re.fullmatch, patterns.values(), map(str.strip, row))) for row in rows]
    return matches[0] and 2 * sum(matches) > len(rows)
