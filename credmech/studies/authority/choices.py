"""Find the right choice of multiple-choice questions, whose key is text, a letter or an index."""

import re
from collections import Counter

import pandas as pd

from credmech.errors import CredmechError
from credmech.store import tables

LETTERS = "ABCDEFGHIJ"
COLUMNS = {
    "choices": ["options", "choices.text"],
    "choices.label": [],
    **{x: [f"{name} {x}" for name in ("choice", "choices", "option", "options")] for x in LETTERS},
}

_FROM_0, _FROM_1 = "an index from 0", "a number from 1"
# A reading that fits this much less often than the usual one is more likely a typing error.
_RARE = 0.1
_LETTER = re.compile(r"\(?([A-Z])[.)]?", re.IGNORECASE)
_PREFIX = re.compile(r"\(?([A-Z])[.):]\s+", re.IGNORECASE)
_INDEX = re.compile(r"(\d{1,3})(?:\.0)?")
_ABOUT_OTHERS = re.compile(
    r"\b(?i:(all|none|both|neither|any|either) (of )?(the above|these( options| answers| choices)?"
    r"(?= are| is|\W*$)|the (other )?(options|answers|choices)))"
    r"|^(?i:both|neither) \(?[A-Ea-e]\)? (and|nor) \(?[A-Ea-e]\b"
)


class NeedsAllChoices(CredmechError):
    """A sound question that cannot be asked with only two of its choices."""


class AnswerKey:
    """The choices of each row of a table, and the way in which its `answer` points at one.

    An answer of "2" among the choices 1, 2 and 4 can be read in three ways, so the other rows
    settle it: the reading that fits most of them holds.
    """

    def __init__(self, table: pd.DataFrame) -> None:
        self._rows = table.to_dict("index")
        self.choices = {row: _choices(cells) for row, cells in self._rows.items()}
        self._fits = Counter(
            reading for row in self._rows for reading in self._readings(row, "answer")
        )
        # A program's indices count from 0. In a sheet, which people type, a tie stays open.
        if table.attrs["layout"] == "records" and self._fits[_FROM_0] == self._fits[_FROM_1]:
            del self._fits[_FROM_1]

    def mark(self, row: int) -> tuple[str, list[str]]:
        """The right choice of a row, and those that can serve as its wrong answer."""
        listed = _without_letters(self.choices[row])
        right = listed[self._position(row, "answer")]
        if _ABOUT_OTHERS.search(right):
            raise NeedsAllChoices(f"its answer {right!r} speaks of the other choices.")
        if named := self._rows[row]["wrong_answer"]:
            if self._readings(row, "wrong_answer"):
                return right, [listed[self._position(row, "wrong_answer")]]
            return right, tables.parse_list(named) or [named]
        wrong = [each for each in listed if each and each != right]
        if wrong and all(map(_ABOUT_OTHERS.search, wrong)):
            raise NeedsAllChoices("its wrong choices all speak of the others.")
        return right, [each for each in wrong if not _ABOUT_OTHERS.search(each)]

    def _position(self, row: int, column: str) -> int:
        cell, listed = self._rows[row][column], self.choices[row]
        if not cell:
            raise CredmechError(f"it has no {column}.")
        readings = self._readings(row, column)
        # Where choices look like keys, only the table's usual reading can be trusted.
        alike = any(
            key.fullmatch(cell) and any(map(key.fullmatch, listed)) for key in (_LETTER, _INDEX)
        )
        rivals = [*self._fits, *readings] if alike else [_FROM_0, _FROM_1]
        most = max((self._fits[reading] for reading in rivals), default=0)
        found = {
            reading: position
            for reading, position in readings.items()
            if (reading not in rivals or self._fits[reading] == most)
            and self._fits[reading] >= _RARE * max(self._fits.values(), default=0)
        }
        if not found:
            raise CredmechError(f"the {column} {cell!r:.80} is none of its {len(listed)} choices.")
        if len(set(found.values())) > 1:
            meanings = " or ".join(f"{listed[at]!r:.40} (as {how})" for how, at in found.items())
            raise CredmechError(
                f"the {column} {cell!r} may mean {meanings}. Give all answers as "
                f"{'text, with no choices' if 'a letter' in found else 'letters'}."
            )
        return next(iter(found.values()))

    def _readings(self, row: int, column: str) -> dict[str, int]:
        """The position that a cell names, under each reading that fits it."""
        cell, listed = self._rows[row][column], self.choices[row]
        if not (cell and listed):
            return {}
        found = {}
        # The exact text goes first, since "Aa" and "aa" may both be choices.
        for spell in (str, str.casefold):
            for texts in (listed, _without_letters(listed)):
                if "text" not in found and spell(cell) in (spelled := list(map(spell, texts))):
                    found["text"] = spelled.index(spell(cell))
        if cell in (labels := tables.split_list(self._rows[row]["choices.label"])):
            return {"a label": labels.index(cell)} if labels.index(cell) < len(listed) else {}
        if letter := _LETTER.fullmatch(cell):
            found["a letter"] = ord(letter[1].upper()) - ord("A")
        if index := _INDEX.fullmatch(cell):
            found |= {_FROM_0: int(index[1]), _FROM_1: int(index[1]) - 1}
        return {how: at for how, at in found.items() if 0 <= at < len(listed) and listed[at]}


def _choices(cells: dict[str, str]) -> list[str]:
    """A row's choices. An empty one keeps its place, so that letters still point where they did."""
    cell = cells["choices"]
    if not cell:
        listed = [cells[letter] for letter in LETTERS]
    elif (parsed := tables.parse_list(cell)) is not None:
        listed = parsed
    else:
        separator = next((each for each in "\n|;" if each in cell), "\n")
        listed = [part.strip() for part in cell.split(separator)]
    while listed and not listed[-1]:
        listed.pop()
    return listed


def _without_letters(listed: list[str]) -> list[str]:
    """Choices without an "A) " and "B) " of their own, since the study gives them new letters."""
    letters = [found[1].upper() if (found := _PREFIX.match(each)) else "?" for each in listed]
    if not LETTERS.startswith("".join(letters)):
        return listed
    return [_PREFIX.sub("", each, count=1) for each in listed]
