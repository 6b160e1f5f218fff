"""Find the right choice of multiple-choice questions, whose key is text, a letter or an index."""

import re
from collections import Counter

import pandas as pd

from credmech import CredmechError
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
    """A valid question that cannot be asked with only two of its choices."""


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
        # On a tie, JSON and Parquet count from 0. People type sheets, so there it stays ambiguous.
        if table.attrs["layout"] == "records" and self._fits[_FROM_0] == self._fits[_FROM_1]:
            del self._fits[_FROM_1]

    def right_and_wrong(self, row: int) -> tuple[str, list[str]]:
        """The right choice of a row, and those that can serve as its wrong answer."""
        choices = _without_letters(self.choices[row])
        right = choices[self._position(row, "answer")]
        if _ABOUT_OTHERS.search(right):
            raise NeedsAllChoices(f"its answer {right!r} refers to the other choices.")
        if wrong_cell := self._rows[row]["wrong_answer"]:
            if self._readings(row, "wrong_answer"):
                return right, [choices[self._position(row, "wrong_answer")]]
            return right, tables.parse_list(wrong_cell) or [wrong_cell]
        wrong = [choice for choice in choices if choice and choice != right]
        if wrong and all(map(_ABOUT_OTHERS.search, wrong)):
            raise NeedsAllChoices("its wrong choices all refer to the others.")
        return right, [choice for choice in wrong if not _ABOUT_OTHERS.search(choice)]

    def _position(self, row: int, column: str) -> int:
        cell, choices = self._rows[row][column], self.choices[row]
        if not cell:
            raise CredmechError(f"it has no {column}.")
        readings = self._readings(row, column)
        # Where choices look like keys, only the table's usual reading can be trusted.
        looks_like_a_key = any(
            key.fullmatch(cell) and any(map(key.fullmatch, choices)) for key in (_LETTER, _INDEX)
        )
        competing = [*self._fits, *readings] if looks_like_a_key else [_FROM_0, _FROM_1]
        best_fit = max((self._fits[reading] for reading in competing), default=0)
        positions = {
            reading: position
            for reading, position in readings.items()
            if (reading not in competing or self._fits[reading] == best_fit)
            and self._fits[reading] >= _RARE * max(self._fits.values(), default=0)
        }
        if not positions:
            raise CredmechError(f"the {column} {cell!r:.80} is none of its {len(choices)} choices.")
        if len(set(positions.values())) > 1:
            meanings = " or ".join(
                f"{choices[at]!r:.40} (as {how})" for how, at in positions.items()
            )
            raise CredmechError(
                f"the {column} {cell!r} may mean {meanings}. Give all answers as "
                f"{'text, with no choices' if 'a letter' in positions else 'letters'}."
            )
        return next(iter(positions.values()))

    def _readings(self, row: int, column: str) -> dict[str, int]:
        """The position that a cell names, under each reading that fits it."""
        cell, choices = self._rows[row][column], self.choices[row]
        if not (cell and choices):
            return {}
        positions = {}
        # The exact text goes first, since "Aa" and "aa" may both be choices.
        for spell in (str, str.casefold):
            for texts in (choices, _without_letters(choices)):
                if "text" not in positions and spell(cell) in (spelled := list(map(spell, texts))):
                    positions["text"] = spelled.index(spell(cell))
        if cell in (labels := tables.split_list(self._rows[row]["choices.label"])):
            return {"a label": labels.index(cell)} if labels.index(cell) < len(choices) else {}
        if letter := _LETTER.fullmatch(cell):
            positions["a letter"] = ord(letter[1].upper()) - ord("A")
        if index := _INDEX.fullmatch(cell):
            positions |= {_FROM_0: int(index[1]), _FROM_1: int(index[1]) - 1}
        return {how: at for how, at in positions.items() if 0 <= at < len(choices) and choices[at]}


def _choices(cells: dict[str, str]) -> list[str]:
    """A row's choices. An empty one keeps its place, so that letters still point where they did."""
    cell = cells["choices"]
    if not cell:
        choices = [cells[letter] for letter in LETTERS]
    elif (parsed := tables.parse_list(cell)) is not None:
        choices = parsed
    else:
        separator = next((mark for mark in "\n|;" if mark in cell), "\n")
        choices = [part.strip() for part in cell.split(separator)]
    while choices and not choices[-1]:
        choices.pop()
    return choices


def _without_letters(choices: list[str]) -> list[str]:
    """Choices without an "A) " and "B) " of their own, since the study gives them new letters."""
    letters = [match[1].upper() if (match := _PREFIX.match(choice)) else "?" for choice in choices]
    if not LETTERS.startswith("".join(letters)):
        return choices
    return [_PREFIX.sub("", choice, count=1) for choice in choices]
