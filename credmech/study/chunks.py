"""Cut a call over many prompts into calls over a few, which give the same rows."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from credmech.edits import Edit
from credmech.errors import CredmechError
from credmech.generation import replies
from credmech.model.core import Model
from credmech.prompts import Prompt, as_prompts
from credmech.readouts import LogitDiff, LogProb
from credmech.scoring import measure, sweep
from credmech.store.requests import Call

# They change how long a primitive takes, and not its result.
_ABOUT_SPEED = ("batch_size", "reuse")
# Prompts that a mean is taken over.
_WHOLE = "reference"
# How far a number may move with its batch, as a share of its column's largest, or of 1.
_DRIFT = {False: 1e-3, True: 0.25}


class ChunkedCall:
    """A function with its arguments, of which some have a row for each prompt.

    `groups` lists the rows that stay together. It is `[[]]` where no argument holds prompts.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        options: Mapping[str, Any],
        by: str | Sequence[str] | None,
    ) -> None:
        self.function, self.arguments, self.options = function, arguments, options
        own = [*arguments, *(value for name, value in options.items() if name != _WHOLE)]
        self.given = [each for each in own if _holds_prompts(each)]
        counts = sorted({len(each) for each in self.given})
        if len(counts) > 1:
            raise CredmechError(
                f"The prompts of one call are cut into chunks together, so there must be as many "
                f"of each, not {counts[0]} and {counts[1]}."
            )
        self.count = counts[0] if counts else 0
        self.groups = self._groups(by) if self.given else [[]]
        self._untried = function not in (measure, sweep, replies)

    @property
    def asked(self) -> Call:
        """All that the rows depend on."""
        bound = inspect.signature(self.function).bind(*self.arguments, **self.options)
        bound.apply_defaults()
        named = {**bound.arguments, **self.options}
        for name, parameter in bound.signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                del named[name]
        return Call(self.function, {n: v for n, v in named.items() if n not in _ABOUT_SPEED})

    def on(self, rows: list[int]) -> Any:
        """Call the function on these rows alone."""
        options = {n: v if n == _WHOLE else self._cut(v, rows) for n, v in self.options.items()}
        return self.function(*(self._cut(value, rows) for value in self.arguments), **options)

    def is_untried(self, groups: list[list[int]]) -> bool:
        """Whether to try on this chunk that the function treats each group by itself."""
        untried = self._untried and len(groups) > 1
        self._untried &= not untried
        return untried

    def require_rowwise(self, alone: pd.DataFrame, among: pd.DataFrame, name: str) -> None:
        """Refuse a function whose numbers for a few prompts change with the others in the call."""
        columns = [c for c in among.select_dtypes("floating") if c in alone]
        own, others = (np.nan_to_num(t[columns].to_numpy(float)) for t in (alone, among))
        arguments = (*self.arguments, *self.options.values())
        in_16_bits = any(isinstance(m, Model) and m.dtype.itemsize < 4 for m in arguments)
        within = _DRIFT[in_16_bits] * np.abs(others).max(0, initial=1)
        if not all((np.abs(others - row) <= within).all(1).any() for row in own):
            raise CredmechError(
                f"The rows of {name!r} for one prompt depend on the other prompts in the call, or "
                "on chance, so it cannot be cut into chunks. Take means over prompts in the stage "
                "or the report, keep rows together with by=, give knock_out its reference=, and "
                "seed what is random."
            )

    def numbering(self, table: pd.DataFrame) -> str | None:
        """The column of a result's table that says which prompt or pair a row is about."""
        labels = {name for each in self.given for name in getattr(each, "columns", ())}
        is_label = "pair" in labels and "label_pair" not in table
        for name in ("prompt",) if is_label else ("prompt", "pair"):
            if self.given and name in table and pd.api.types.is_integer_dtype(table[name]):
                return name
        return None

    def _groups(self, by: str | Sequence[str] | None) -> list[list[int]]:
        """Rows with the same labels under `by` stay together, and so do equal prompts.

        A prompt that is repeated draws another sample each time only within one call.
        """
        prompts = zip(*map(as_prompts, self.given), strict=True)
        contents = [" ".join(replace(each, spans={}).digest for each in row) for row in prompts]
        keys = [pd.factorize(pd.Series(contents))[0]]
        if by is not None:
            columns = [by] if isinstance(by, str) else list(by)
            labels = pd.DataFrame(self.given[-1])
            if unknown := [name for name in columns if name not in labels]:
                raise CredmechError(f"by= names {unknown[0]!r}; the prompts have {list(labels)}.")
            keys.append(labels.groupby(columns, sort=False, dropna=False).ngroup().to_numpy())
        rows = np.arange(self.count)
        firsts = np.concatenate([np.unique(key, return_index=True)[1][key] for key in keys])
        links = np.ones(len(firsts)), (np.tile(rows, len(keys)), firsts)
        _, group = connected_components(coo_array(links, shape=(self.count,) * 2), directed=False)
        return [own.tolist() for _, own in pd.Series(rows).groupby(group, sort=False)]

    def _cut(self, value: Any, rows: list[int]) -> Any:
        if not self.given:
            return value
        if _holds_prompts(value):
            is_pandas = isinstance(value, pd.DataFrame | pd.Series)
            return value.iloc[rows].reset_index(drop=True) if is_pandas else _take(value, rows)
        if isinstance(value, LogitDiff | LogProb):
            each = {n: own for n, own in vars(value).items() if not isinstance(own, str)}
            cut = {name: self._own(own, rows, "answers") for name, own in each.items()}
            return type(value)(**vars(value) | cut)
        if isinstance(value, Edit) and value.prompts is not None:
            return replace(value, ops=self._own(value.ops, rows, "edits"), prompts=len(rows))
        if type(value) in (list, tuple):
            return type(value)(self._cut(each, rows) for each in value)
        if type(value) is dict:
            return {key: self._cut(each, rows) for key, each in value.items()}
        return value

    def _own(self, values: Sequence[Any], rows: list[int], what: str) -> tuple[Any, ...]:
        if len(values) != self.count:
            raise CredmechError(f"There are {len(values)} {what} for {self.count} prompts.")
        return tuple(_take(values, rows))


def _holds_prompts(value: Any) -> bool:
    if isinstance(value, pd.DataFrame):
        return "prompt" in value and not pd.api.types.is_numeric_dtype(value["prompt"])
    return isinstance(value, list | tuple | pd.Series) and any(isinstance(v, Prompt) for v in value)


def _take(values: Sequence[Any], rows: list[int]) -> list[Any]:
    return [values[row] for row in rows]
