"""Readouts of the probabilities of given answers."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

import pandas as pd
from pandas.api.types import is_string_dtype

from credmech.arguments import as_list, as_whole
from credmech.errors import CredmechError
from credmech.prompts.labels import index_of, require_same_order, rows_of
from credmech.readouts.metric import Metric
from credmech.store.digests import digest

AnswerTexts = str | Sequence[str]


class _Column(tuple[Any, ...]):
    """Answers, with the `rows` of the Series that they came from, if any: its index alone."""

    rows: pd.Series | None

    def __new__(cls, answers: Iterable[Any], source: object = None) -> Self:
        column = super().__new__(cls, answers)
        column.rows = rows_of(source)
        return column


@dataclass(frozen=True)
class _AnswerReadout:
    """A readout whose fields are answers, of which it holds copies."""

    def __post_init__(self) -> None:
        for field in fields(self):
            answers = getattr(self, field.name)
            if isinstance(answers, str):
                continue
            if not isinstance(answers, Iterable) or isinstance(answers, Mapping | Set):
                raise CredmechError(
                    f"An answer is a str, or a list with one for each prompt, not {answers!r:.80}."
                )
            copy = _Column(answers, answers) if isinstance(answers, pd.Series) else tuple(answers)
            object.__setattr__(self, field.name, copy)

    @property
    def answer_fields(self) -> list[Any]:
        """The fields that may hold something for each prompt."""
        return list(vars(self).values())

    @property
    def digest(self) -> str:
        """The SHA-256 of the readout's content."""
        return digest(self)


@dataclass(frozen=True)
class LogitDiff(_AnswerReadout):
    """log p(positive) − log p(negative), each answer scored whole.

    For answers of one token this is the difference of their logits. Each is a str, or one str per
    prompt.
    """

    digest_tag = "LogitDiff"

    positive: AnswerTexts
    negative: AnswerTexts


@dataclass(frozen=True)
class LogProb(_AnswerReadout):
    """The log-probability of a whole answer: a str, or one str per prompt."""

    digest_tag = "LogProb"

    answer: AnswerTexts


@dataclass(frozen=True)
class Choice(_AnswerReadout):
    """The log of the correct option's share of the probability on all options, each scored whole.

    Args:
        options: The answers to choose from, or a list of them for each prompt.
        correct: The right one's text or its index from 0, or one of those for each prompt.
        score: `"accuracy"` gives 1 where the correct option is the likeliest, and otherwise 0.
    """

    digest_tag = "Choice"

    options: Sequence[str] | Sequence[Sequence[str]]
    correct: str | int | Sequence[str | int]
    score: Literal["log_prob", "accuracy"] = "log_prob"

    def __post_init__(self) -> None:
        if self.score not in ("log_prob", "accuracy"):
            raise CredmechError(f'score is "log_prob" or "accuracy", not {self.score!r:.80}.')
        options = self.options
        if isinstance(options, pd.DataFrame):
            options = pd.Series(options.to_numpy().tolist(), options.index)
        if isinstance(options, str):
            raise CredmechError(f"options is a list of answers, not the one str {options!r:.80}.")
        listed = as_list(options, "options", ordered=True)
        if not all(isinstance(option, Iterable) for option in listed):
            raise CredmechError(f"Options are text, such as '1', and not {listed!r:.80}.")
        if not all(isinstance(option, str) for option in listed):
            listed = [tuple(as_list(row, "options", ordered=True)) for row in listed]
        object.__setattr__(self, "options", _Column(listed, options))
        correct: Any = self.correct
        is_one = isinstance(correct, str) or getattr(correct, "ndim", 1) == 0
        if isinstance(correct, Iterable) and not is_one:
            correct = _Column(as_list(correct, "correct", ordered=True), correct)
        elif not isinstance(correct, str):
            correct = as_whole(correct, "correct", 0)
        object.__setattr__(self, "correct", correct)

    @property
    def answer_fields(self) -> list[Any]:
        return [self.options, self.correct]

    @property
    def shares_options(self) -> bool:
        """Whether all prompts have the same options."""
        return all(isinstance(option, str) for option in self.options)

    def for_prompt(self, index: int, count: int) -> tuple[Sequence[str], int]:
        """The options of prompt `index` of `count`, and the index of the correct one."""
        options: Any = self.options
        correct: Any = self.correct
        if not self.shares_options:
            options = _one_of(options, index, count, "lists of options")
        if isinstance(correct, tuple):
            correct = _one_of(correct, index, count, "correct answers")
        if len(options) < 2:
            raise CredmechError(f"Prompt {index} needs two or more options, not {list(options)}.")
        if isinstance(correct, str):
            if correct not in options:
                raise CredmechError(
                    f"The correct answer of prompt {index}, {correct!r}, is not among its options "
                    f"{list(options)!r:.200}."
                )
            return options, options.index(correct)
        place = as_whole(correct, f"The correct index for prompt {index}", 0, len(options) - 1)
        texts = [str(option).strip() for option in options]
        if self.shares_options and str(place) in texts and texts[place] != str(place):
            raise CredmechError(
                f"correct={place} could be the option {str(place)!r}, or by its index "
                f"{options[place]!r}. Give the correct option's text."
            )
        return options, place


def _one_of(values: Sequence[Any], index: int, count: int, what: str) -> Any:
    if len(values) != count:
        raise CredmechError(f"The readout has {len(values)} {what} for {count} prompts.")
    return values[index]


def require_fit(readout: object, prompts: object, donors: object = None) -> None:
    """Raise if a readout would be paired with a DataFrame's prompts in a way that was not meant.

    A pair's answers may come from either side. Those in the recipients' order are theirs.
    """
    if not isinstance(readout, _AnswerReadout | Metric):
        return
    index = index_of(prompts)
    for answers in [readout] if isinstance(readout, Metric) else readout.answer_fields:
        rows = getattr(answers, "rows", None)
        if rows is not None and not rows.index.equals(index):
            require_same_order(rows, index)
            require_same_order(rows, index_of(donors))
        for frame in (prompts, donors):
            if not isinstance(frame, pd.DataFrame) or not isinstance(answers, str):
                continue
            if answers in frame and is_string_dtype(frame[answers]):
                raise CredmechError(
                    f"The answer {answers!r} is also a column of the prompts. For its values, pass "
                    f"frame[{answers!r}]; for the word itself, [{answers!r}] * len(frame)."
                )
