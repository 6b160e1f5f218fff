"""The number that is read from a model's answer."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from pandas.api.types import is_string_dtype
from torch import Tensor

from credmech.errors import CredmechError
from credmech.prompts.labels import index_of, require_same_order
from credmech.store.digests import digest
from credmech.transfers import upload

AnswerTexts = str | Sequence[str]


class _Column(tuple[str, ...]):
    """Answers that came in a Series, with its `rows`: the index, and no values."""

    def __init__(self, series: Iterable[str]) -> None:
        self.rows = _rows_of(series)


def _rows_of(values: object) -> pd.Series | None:
    return pd.Series(0, values.index) if isinstance(values, pd.Series) else None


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
            copy = _Column(answers) if isinstance(answers, pd.Series) else tuple(answers)
            object.__setattr__(self, field.name, copy)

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
class KL:
    """KL(unedited ‖ edited) of the next token at the answer's start, in nats.

    The reference is the same prompt with no edits, whose own score is exactly 0. In `patch` it is
    the recipient, and a donor's score is its KL from that.
    """

    digest_tag = "KL"

    @property
    def digest(self) -> str:
        """The SHA-256 of the readout's content."""
        return digest(self)


@dataclass(frozen=True, eq=False, repr=False)
class Metric:
    """Your own `function(logits [batch, vocab], labels [batch]) -> [batch]`.

    `labels` is a tensor, array, list or Series with one label for each prompt, by position. The
    function gets numbers as a tensor on the logits' device, and strings as a numpy array.
    """

    digest_tag = "Metric"

    function: Callable[[Float[Tensor, "batch vocab"], Any], Float[Tensor, " batch"]]
    labels: Any

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise CredmechError(
                f"Metric takes a function and then labels, not a {type(self.function).__name__}."
            )
        object.__setattr__(self, "rows", _rows_of(self.labels))
        object.__setattr__(self, "labels", _copy_of_labels(self.labels))

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"Metric({name}, {len(self.labels)} labels)"

    @property
    def digest(self) -> str:
        """The SHA-256 of the labels. The function is not part of it."""
        return digest(self)

    def content(self) -> tuple[Any, Any]:
        """For a digest: a function, whatever else the callable may be, and the labels."""
        return self.for_prompt, self.labels

    def for_prompt(self, index: int, count: int) -> "Function":
        """The function of the logits alone, for prompt `index` of `count`."""
        if len(self.labels) != count:
            raise CredmechError(f"The Metric has {len(self.labels)} labels for {count} prompts.")

        def function(logits: Float[Tensor, "1 vocab"]) -> Float[Tensor, "1"]:
            label = self.labels[[index]]  # A copy, which the function may change.
            is_number = isinstance(label, Tensor)
            return self.function(logits, upload(label, logits.device) if is_number else label)

        return function


def _copy_of_labels(labels: Any) -> Tensor | np.ndarray:
    """Strings in an array; numbers in a tensor, in fp32 as the logits are, or in int64."""
    is_scalar = getattr(labels, "ndim", 1) == 0 or not isinstance(labels, Iterable)
    if is_scalar or isinstance(labels, str | Mapping | Set | pd.DataFrame):
        raise CredmechError(
            "A Metric's labels are a tensor, array, list or Series with one for each prompt, such "
            f"as frame['target'], not {labels!r:.80}."
        )
    if isinstance(labels, Tensor):
        array = (labels.float() if labels.is_floating_point() else labels).numpy(force=True)
    elif isinstance(labels, np.ndarray) and labels.dtype.kind in "biuf":
        array = labels
    else:
        listed = [label.tolist() if hasattr(label, "tolist") else label for label in labels]
        if missing := [n for n, label in enumerate(listed) if pd.isna(label) is True]:
            raise CredmechError(f"The Metric's label for prompt {missing[0]} is missing.")
        if listed and all(isinstance(label, str) for label in listed):
            return np.array(listed, dtype=object)
        try:
            array = np.array(listed)
        except ValueError as error:
            raise CredmechError("A Metric's labels must all have one shape.") from error
    dtypes = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}
    if array.dtype.kind not in dtypes:
        raise CredmechError(f"A Metric's labels are all numbers or all strings: {labels!r:.80}.")
    if len(nans := np.argwhere(np.isnan(array))):
        raise CredmechError(f"The Metric's label for prompt {nans[0, 0]} is missing.")
    return torch.from_numpy(np.array(array, dtypes[array.dtype.kind], order="C"))


Function = Callable[[Float[Tensor, "batch vocab"]], Float[Tensor, " batch"]]
Readout = LogitDiff | LogProb | KL | Metric | Function


def require_fit(readout: Readout | None, prompts: object, donors: object = None) -> None:
    """Raise if a readout would be paired with a DataFrame's prompts in a way that was not meant.

    A pair's answers may come from either side. Those in the recipients' order are theirs.
    """
    if not isinstance(readout, _AnswerReadout | Metric):
        return
    index = index_of(prompts)
    for answers in [readout] if isinstance(readout, Metric) else vars(readout).values():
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
