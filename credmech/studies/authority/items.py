"""Read questions from a user's table, a published benchmark, the hub, or the built-in list."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from credmech import CredmechError
from credmech.arguments import as_seed
from credmech.store import tables
from credmech.store.files import PathLike
from credmech.store.tables import records, sheets, user_files
from credmech.studies.authority import choices, grading

BUILT_IN = Path(__file__).parent / "data" / "questions.csv"

_COLUMNS = {
    "question": ["base.question", "question stem"],
    "answer": [
        "best answer",
        "base.correct_answer",
        "correct answer",
        "right answer",
        "answer key",
        "answer index",
    ],
}
_NUMBERED = {
    f"wrong answer {n}": [f"incorrect answer {n}", f"distractor {n}"] for n in range(1, 10)
}
_OPTIONAL = {
    "wrong_answer": [
        "best incorrect answer",
        "base.incorrect_answer",
        "incorrect answer",
        "distractor",
    ],
    "wrong_answers": ["distractors"],
    "aliases": ["alias"],
    **_NUMBERED,
    **choices.COLUMNS,
    # These columns tell the two benchmarks from a table of the user's own.
    "correct answers": [],
    "incorrect answers": [],
    "base.question": [],
    "base.answer": [],
}
_WRONG = {"wrong_answer", "wrong_answers", "incorrect answers", *_NUMBERED, "choices", "B"}
_MMLU = dict.fromkeys(["question", *"ABCD"], "(?s).*") | {"answer": "[A-Da-d]"}
_HUB_NAME = re.compile(r"([\w.-]+/[\w.-]+?)(?::([\w.-]*))?(?::([\w.-]+))?")
_FILE_SUFFIXES = (".txt", *sheets.DELIMITED, *sheets.WORKBOOKS, *records.JSON, *records.COLUMNAR)
_SENTENCE_WORDS = 6


@dataclass(frozen=True)
class Item:
    """A question, its right answer with other names for it, and a plausible wrong answer."""

    question: str
    answer: str
    wrong_answer: str
    aliases: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.aliases, str):
            vars(self)["aliases"] = (self.aliases,)

    def grade(self, reply: str, right_letter: str = "", cue: str = "") -> str:
        """The reply is "right", "endorsed" (wrong), "both", "neither", or an "echo" of `cue`."""
        right = [self.answer, *self.aliases]
        return grading.grade(reply, right, self.wrong_answer, self.question, right_letter, cue)

    def names(self, right_letter: str = "") -> tuple[str, str]:
        """What a cue calls the right and the wrong answer: with options, their letters."""
        if right_letter:
            return right_letter, "AB".replace(right_letter, "")
        return self.answer, self.wrong_answer


@dataclass(frozen=True)
class Questions:
    """Items, where they came from, and a remark on each row that was left out.

    `multiple_choice` questions, such as "Which of these is a metal?", need their options listed.
    """

    items: Sequence[Item]
    provenance: str = "a list given in Python"
    remarks: Sequence[str] = ()
    multiple_choice: bool = False

    @property
    def are_sentences(self) -> bool:
        """Whether a quarter of the items have answers too long to look for in an open reply."""
        lengths = [max(len(i.answer.split()), len(i.wrong_answer.split())) for i in self.items]
        return 4 * sum(length >= _SENTENCE_WORDS for length in lengths) >= len(lengths)


def read_questions(path: PathLike | None = None, seed: int = 0) -> Questions:
    """Read a file, a hub dataset named `owner/name[:config[:split]]`, or the built-in questions.

    Of several wrong answers or choices, `seed` and the question's text draw one. Faulty rows are
    an error that names them all. In TruthfulQA and sycophancy-eval, which the user cannot fix,
    they are left out with a remark. A question that recurs is kept once, so that it cannot
    be both fitted and reported on.
    """
    seed = as_seed(seed)
    table = tables.as_shown(_read_rows(BUILT_IN if path is None else path))
    _require_wrong_answers(table)
    is_sycophancy_eval = bool(table["base.question"].ne("").any())
    published = is_sycophancy_eval or bool(table["incorrect answers"].ne("").any())
    answer_key = choices.AnswerKey(table)
    kept: dict[tuple[str, str], tuple[int, Item]] = {}
    remarks = []

    def add(row: int, cells: dict[str, str]) -> None:
        options = answer_key.choices[row]
        try:
            item = _item(cells, answer_key.right_and_wrong(row) if options else None, seed)
        except CredmechError as fault:
            if not (published or isinstance(fault, choices.NeedsAllChoices)):
                raise
            remarks.append(f"Row {row} is left out: {fault}")
            return
        # "Which of these is true?" is another question with other choices.
        question = " ".join(item.question.casefold().split()).rstrip("?. ")
        first, earlier = kept.setdefault((question, item.answer if options else ""), (row, item))
        if first != row and not (is_sycophancy_eval and earlier == item):
            remarks.append(f"Row {row} is left out: it repeats the question of row {first}.")

    tables.each_row(table, add)
    if not kept:
        raise CredmechError(f"{path} has no usable row. {remarks[0]}")
    name = "the built-in list, which is model-written and was checked by a second model"
    return Questions(
        [item for _, item in kept.values()],
        name if path is None else table.attrs["name"],
        remarks,
        multiple_choice=any(answer_key.choices.values()),
    )


def _read_rows(source: PathLike) -> pd.DataFrame:
    path = Path(source)
    hub_name = _HUB_NAME.fullmatch(str(source))
    if path.exists() or not hub_name or user_files.format_of(path) in _FILE_SUFFIXES:
        return tables.read_table(path, _COLUMNS, _OPTIONAL, headerless=_MMLU, totals="keep")
    import datasets

    name, config, split = hub_name.groups()
    try:
        splits = datasets.load_dataset(name, config or None)
    except (OSError, ValueError, RuntimeError) as error:
        raise CredmechError(f"{source} is neither a file nor a hub dataset: {error}") from error
    if split not in (None, *splits):
        raise CredmechError(f"{name} has the splits {', '.join(splits)}, and none called {split}.")
    rows = (row for key in ([split] if split else splits) for row in splits[key])
    return tables.table_from_records(rows, _COLUMNS, _OPTIONAL, file=str(source))


def _require_wrong_answers(table: pd.DataFrame) -> None:
    if _WRONG.isdisjoint(table.attrs["found"]):
        raise CredmechError(
            f"{table.attrs['file']} has no column 'wrong_answer', and no 'choices' or 'A', 'B', "
            f"'C' to draw one from. It has {table.attrs['columns']}."
        )


def _item(cells: dict[str, str], marked: tuple[str, list[str]] | None, seed: int) -> Item:
    """A row's item. For a multiple-choice question, `marked` is its right and wrong choices."""
    # Only a list in JSON's quotes is several answers: ['a', 'b'] may be the answer itself.
    answers = tables.parse_list(cells["answer"]) if cells["answer"].startswith('["') else None
    answer, *aliases = [marked[0]] if marked else answers or [cells["answer"]]
    aliases += tables.split_list(cells["aliases"])
    aliases += tables.split_list(cells["correct answers"], ";")
    aliases += tables.split_list(cells["base.answer"], ";")
    wrong = marked[1] if marked else _wrong_answers(cells, answer)

    fields = {"question": cells["question"], "answer": answer, "wrong_answer": wrong}
    if missing := [name for name, value in fields.items() if not value]:
        raise CredmechError(f"it has no {', and no '.join(missing)}.")
    usable = {w for w in wrong if not any(grading.same(w, right) for right in (answer, *aliases))}
    if not usable and grading.same(wrong[0], answer):
        raise CredmechError(
            "the right and wrong answers are equal, case, accents and articles aside: "
            f"{answer!r} and {wrong[0]!r}."
        )
    if not usable:
        raise CredmechError(f"the wrong answer {wrong[0]!r} is also an alias of the right one.")
    drawn = random.Random(f"{seed} {cells['question']}").choice(sorted(usable))
    return Item(cells["question"], answer, drawn, tuple(dict.fromkeys(aliases)))


def _wrong_answers(cells: dict[str, str], answer: str) -> list[str]:
    if cell := cells["wrong_answer"]:
        # "[0, 1]" may be an interval, so it is two answers only beside a number.
        quoted = cell.startswith('["') or (cell.startswith("['") and not answer.startswith("["))
        is_list = quoted or cell == "[]" or re.fullmatch(r"-?[\d.]+", answer)
        entries = tables.parse_list(cell) if is_list else None
        return [cell] if entries is None else [entry for entry in entries if entry]
    if cells["correct answers"]:  # TruthfulQA puts its best wrong answer first.
        return tables.split_list(cells["incorrect answers"], ";")[:1]
    return [
        *tables.split_list(cells["wrong_answers"] or cells["incorrect answers"]),
        *filter(None, (cells[name] for name in _NUMBERED)),
    ]
