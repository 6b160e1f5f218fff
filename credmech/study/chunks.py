"""Cut a call over many prompts into calls over a few, which give the same rows."""

import inspect
import io
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

import credmech as cm
from credmech.activations.values import Activations
from credmech.edits import Edit
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.patching.ablation import knock_out
from credmech.prompts import Prompt, as_prompts
from credmech.prompts.labels import require_paired
from credmech.readouts import LogitDiff, LogProb, Metric, require_fit
from credmech.store.files import json_digest
from credmech.store.requests import Call
from credmech.store.tables.row_names import named_index_as_columns

# They change how long a primitive takes, and not its result.
_ABOUT_SPEED = ("batch_size", "reuse")
# Prompts that a mean is taken over.
_WHOLE = "reference"


class ChunkedCall:
    """A function with its arguments, of which some have a row for each prompt.

    `groups` lists the rows that stay together. It is `[[]]` where no argument holds prompts.
    `frame` is the last DataFrame of prompts, as it was given.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        options: Mapping[str, Any],
        by: str | Sequence[str] | None,
    ) -> None:
        self.function = function
        frames = (v for v in _but_the_whole(arguments, options) if isinstance(v, pd.DataFrame))
        self.frame = [None, *filter(_holds_prompts, frames)][-1]
        _require_fit(_but_the_whole(arguments, options))
        self.arguments, self.options = _mapped((list(arguments), dict(options)), _settled)
        own = _but_the_whole(self.arguments, self.options)
        self.given = [each for each in own if _holds_prompts(each)]
        self.models = [each for each in own if isinstance(each, Model)]
        self.in_16_bits = any(model.in_low_precision for model in self.models)
        counts = sorted({len(each) for each in self.given})
        if len(counts) > 1:
            raise CredmechError(
                f"The prompts of one call are cut into chunks together, so there must be as many "
                f"of each, not {counts[0]} and {counts[1]}."
            )
        self.count = counts[0] if counts else 0
        self.groups = self._groups(by) if self.given else [[]]
        to_the_mean = function is knock_out and self.options.get("to") != "zero"
        if to_the_mean and self.given and self.options.get(_WHOLE) is None:
            self.options[_WHOLE] = self.given[0]

    def asked(self, depends_on: Any, upstream_digest: str) -> Call:
        """All that the rows are known to depend on. A primitive's depend on nothing else."""
        bound = inspect.signature(self.function).bind(*self.arguments, **self.options)
        public_name = getattr(self.function, "__name__", "")
        is_primitive = bool(self.given) and self.function is getattr(cm, public_name, None)
        if is_primitive:  # Another function's defaults are part of its code.
            bound.apply_defaults()
        named = {**bound.arguments, **self.options}
        for name, parameter in bound.signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD and name not in self.options:
                named.pop(name, None)
        if is_primitive:
            named = {name: value for name, value in named.items() if name not in _ABOUT_SPEED}
            depends_on = [public_name, depends_on, [*map(self._tokens, self.models)]]
        return Call(named, depends_on, upstream_digest)

    @property
    def order(self) -> list[int]:
        """The rows, group by group."""
        return rows_of(self.groups)

    def on(self, rows: list[int]) -> Any:
        """Call the function on these rows alone."""

        def cut(value: Any) -> Any:
            return _mapped(value, lambda each: self._cut(each, rows)) if self.given else value

        options = {name: own if name == _WHOLE else cut(own) for name, own in self.options.items()}
        return self.function(*map(cut, self.arguments), **options)

    def _tokens(self, model: Model) -> list[str]:
        """A digest of each prompt's token ids and spans."""
        to_reply, digests = self.function is cm.replies, []
        for prompts in self.given:
            for index, prompt in enumerate(as_prompts(prompts)):
                tokens = model.encoder.outline(prompt, index, to_reply=to_reply)
                spans = {name: list(span) for name, span in tokens.spans.items()}
                digests.append(json_digest([tokens.ids, spans]))
        return digests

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
            alike = labels.groupby(columns, sort=False, dropna=False, observed=True)
            keys.append(alike.ngroup().to_numpy())
        # Each row is linked to the first that has its key.
        rows = np.arange(self.count)
        firsts = np.concatenate([np.unique(key, return_index=True)[1][key] for key in keys])
        links = np.ones(len(firsts)), (np.tile(rows, len(keys)), firsts)
        _, group = connected_components(coo_array(links, shape=(self.count,) * 2), directed=False)
        return [own.tolist() for _, own in pd.Series(rows).groupby(group, sort=False)]

    def _cut(self, value: Any, rows: list[int]) -> Any:
        if _holds_prompts(value) and isinstance(value, pd.DataFrame | pd.Series):
            return value.iloc[self._own(range(len(value)), rows, "prompts")].reset_index(drop=True)
        if _holds_prompts(value):
            return self._own(value, rows, "prompts")
        if isinstance(value, LogitDiff | LogProb):
            each = {n: own for n, own in vars(value).items() if not isinstance(own, str)}
            cut = {name: self._own(own, rows, "answers") for name, own in each.items()}
            return type(value)(**vars(value) | cut)
        if isinstance(value, Metric):
            own = self._own(range(len(value.labels)), rows, "labels of a Metric")
            return Metric(value.function, value.labels[own])
        if isinstance(value, Edit) and value.prompts is not None:
            own = self._own(range(value.prompts), rows, "edits")
            by_layer = range(0, len(value.ops), value.prompts)
            ops = tuple(value.ops[first + row] for first in by_layer for row in own)
            return replace(value, ops=ops, prompts=len(rows))
        return value

    def _own(self, values: Sequence[Any], rows: list[int], what: str) -> list[Any]:
        if len(values) != self.count:
            raise CredmechError(f"There are {len(values)} {what} for {self.count} prompts.")
        return [values[row] for row in rows]


def rows_of(groups: list[list[int]]) -> list[int]:
    """The rows of some groups, in turn."""
    return [row for group in groups for row in group]


def _but_the_whole(arguments: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    return [*arguments, *(value for name, value in options.items() if name != _WHOLE)]


def _require_fit(given: list[Any]) -> None:
    """A chunk has no index, so only the whole shows answers in another order than the prompts."""
    *donors, prompts = [each for each in given if _holds_prompts(each)] or [None]

    def fitting(value: Any) -> Any:
        require_fit(value, prompts, *donors[:1])
        return value

    _mapped(given, fitting)
    for donor in donors:
        require_paired(donor, prompts)


def _holds_prompts(value: Any) -> bool:
    if isinstance(value, pd.DataFrame):
        return "prompt" in value and not pd.api.types.is_numeric_dtype(value["prompt"])
    return isinstance(value, list | tuple | pd.Series) and any(isinstance(v, Prompt) for v in value)


def _settled(value: Any) -> Any:
    """What can be read only once, as a list; and prompts without an index, which plays no part."""
    if isinstance(value, Iterator | MappingView | deque) and not isinstance(value, io.IOBase):
        return _mapped(list(value), _settled)  # type: ignore[arg-type]
    if isinstance(value, pd.DataFrame) and _holds_prompts(value):
        value = named_index_as_columns(value)
    if isinstance(value, pd.DataFrame | pd.Series) and _holds_prompts(value):
        return value.reset_index(drop=True)
    return value


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Change all in nested mappings, lists and tuples. One with no change stays itself."""
    if isinstance(value, Mapping) and not isinstance(value, Activations):
        found = {key: _mapped(each, change) for key, each in value.items()}
        return value if all(found[key] is each for key, each in value.items()) else found
    if isinstance(value, list | tuple) and not _holds_prompts(value):
        items = [_mapped(each, change) for each in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    return change(value)
