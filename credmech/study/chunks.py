"""Split a call over many prompts into calls over a few, which return the same rows."""

import inspect
import io
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

import credmech as cm
from credmech.activation_cache import Activations
from credmech.edits import Edit
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.patching.ablation import knock_out
from credmech.prompts import Prompt, Reply, as_prompts
from credmech.prompts.labels import require_paired
from credmech.readouts import Choice, LogitDiff, LogProb, Metric, require_fit
from credmech.store.files import json_digest
from credmech.store.requests import StudyCall
from credmech.store.tables.row_names import named_index_as_columns

# They change how long a primitive takes, and not its result.
_SPEED_KEYWORDS = ("batch_size", "reuse")
# The keyword for the prompts that a mean is taken over. Every chunk gets them all.
_KEPT_WHOLE = ("reference", "keep")


class ChunkedCall:
    """A function with its arguments, of which some have a row for each prompt.

    `prompt_sets` are the arguments that hold prompts, and `frame` is the last DataFrame among them,
    with its original index. `groups` lists the rows that must stay in one chunk. It is `[[]]` where
    no argument holds prompts.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        options: Mapping[str, Any],
        by: str | Sequence[str] | None,
    ) -> None:
        self.function = function
        original = _splittable(arguments, options)
        frames = (value for value in reversed(original) if isinstance(value, pd.DataFrame))
        self.frame = next(filter(_holds_prompts, frames), None)
        _require_aligned(original)
        self.arguments, self.options = _map_nested((list(arguments), dict(options)), _normalise)
        values = _splittable(self.arguments, self.options)
        self.prompt_sets = [value for value in values if _holds_prompts(value)]
        self.models = [value for value in values if isinstance(value, Model)]
        self.in_16_bits = any(model.in_low_precision for model in self.models)
        counts = sorted({len(value) for value in self.prompt_sets})
        if len(counts) > 1:
            raise CredmechError(
                f"The prompts of one call are split into chunks together, so there must be as many "
                f"of each, not {counts[0]} and {counts[1]}."
            )
        self.count = counts[0] if counts else 0
        self.groups = self._groups(by) if self.prompt_sets else [[]]
        uses_mean = function is knock_out and self.options.get("to") != "zero"
        if uses_mean and self.prompt_sets and self.options.get("reference") is None:
            self.options["reference"] = self.prompt_sets[0]

    def dependencies(self, depends_on: Any, upstream_digest: str) -> StudyCall:
        """Everything that the rows are known to depend on. A primitive's depend on no more."""
        bound = inspect.signature(self.function).bind(*self.arguments, **self.options)
        public_name = getattr(self.function, "__name__", "")
        is_primitive = bool(self.prompt_sets) and self.function is getattr(cm, public_name, None)
        if is_primitive:  # Another function's defaults are part of its code.
            bound.apply_defaults()
        named = {**bound.arguments, **self.options}
        for name, parameter in bound.signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD and name not in self.options:
                named.pop(name, None)
        if is_primitive:
            named = {name: value for name, value in named.items() if name not in _SPEED_KEYWORDS}
            depends_on = [public_name, depends_on, [*map(self._token_digests, self.models)]]
        return StudyCall(named, depends_on, upstream_digest)

    @property
    def order(self) -> list[int]:
        """The rows, group by group."""
        return rows_of(self.groups)

    def run_on(self, rows: list[int]) -> Any:
        """Call the function on these rows alone."""
        if not self.prompt_sets:
            return self.function(*self.arguments, **self.options)
        sliced = partial(_map_nested, change=lambda leaf: self._slice(leaf, rows))
        options = {
            name: v if name in _KEPT_WHOLE else sliced(v) for name, v in self.options.items()
        }
        return self.function(*map(sliced, self.arguments), **options)

    def _token_digests(self, model: Model) -> list[str]:
        """A digest of each prompt's token ids and spans."""
        to_reply, digests = self.function is cm.replies, []
        for prompts in self.prompt_sets:
            for index, prompt in enumerate(as_prompts(prompts)):
                tokens = model.prompt_encoder.outline(prompt, index, to_reply=to_reply)
                spans = {name: list(span) for name, span in tokens.spans.items()}
                digests.append(json_digest([tokens.ids, spans]))
        return digests

    def _groups(self, by: str | Sequence[str] | None) -> list[list[int]]:
        """Rows with the same labels under `by` stay together, and so do equal prompts.

        Repeats of a prompt draw different samples only if they are in the same call.
        """
        prompts = zip(*map(as_prompts, self.prompt_sets), strict=True)
        contents = [" ".join(replace(prompt, spans={}).digest for prompt in row) for row in prompts]
        keys = [pd.factorize(pd.Series(contents))[0]]
        if by is not None:
            columns = [by] if isinstance(by, str) else list(by)
            labels = pd.DataFrame(self.prompt_sets[-1])
            if unknown := [name for name in columns if name not in labels]:
                raise CredmechError(f"by= names {unknown[0]!r}; the prompts have {list(labels)}.")
            grouped = labels.groupby(columns, sort=False, dropna=False, observed=True)
            keys.append(grouped.ngroup().to_numpy())
        # Each row is linked to the first that has its key.
        rows = np.arange(self.count)
        firsts = np.concatenate([np.unique(key, return_index=True)[1][key] for key in keys])
        links = np.ones(len(firsts)), (np.tile(rows, len(keys)), firsts)
        _, group = connected_components(coo_array(links, shape=(self.count,) * 2), directed=False)
        return [members.tolist() for _, members in pd.Series(rows).groupby(group, sort=False)]

    def _slice(self, value: Any, rows: list[int]) -> Any:
        if _holds_prompts(value) and isinstance(value, pd.DataFrame | pd.Series):
            indices = self._select(range(len(value)), rows, "prompts")
            return value.iloc[indices].reset_index(drop=True)
        if _holds_prompts(value):
            return self._select(value, rows, "prompts")
        if isinstance(value, LogitDiff | LogProb):
            lists = {name: v for name, v in vars(value).items() if not isinstance(v, str)}
            sliced = {name: self._select(field, rows, "answers") for name, field in lists.items()}
            return type(value)(**vars(value) | sliced)
        if isinstance(value, Choice):
            options, correct = value.options, value.correct
            if not value.shares_options:
                options = self._select(options, rows, "lists of options")
            if isinstance(correct, tuple):
                correct = self._select(correct, rows, "correct answers")
            return Choice(options, correct, value.score)
        if isinstance(value, Metric):
            indices = self._select(range(len(value.labels)), rows, "labels of a Metric")
            return Metric(value.function, value.labels[indices])
        if isinstance(value, Edit) and value.prompts is not None:
            indices = self._select(range(value.prompts), rows, "edits")
            by_layer = range(0, len(value.ops), value.prompts)
            ops = tuple(value.ops[first + row] for first in by_layer for row in indices)
            return replace(value, ops=ops, prompts=len(rows))
        return value

    def _select(self, values: Sequence[Any], rows: list[int], what: str) -> list[Any]:
        if len(values) != self.count:
            raise CredmechError(f"There are {len(values)} {what} for {self.count} prompts.")
        return [values[row] for row in rows]


def rows_of(groups: list[list[int]]) -> list[int]:
    """The rows of some groups, in turn."""
    return [row for group in groups for row in group]


def _splittable(arguments: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    return [*arguments, *(value for name, value in options.items() if name not in _KEPT_WHOLE)]


def _require_aligned(values: list[Any]) -> None:
    """Refuse answers in another order than the prompts. A chunk has no index to show that."""
    *donors, prompts = [value for value in values if _holds_prompts(value)] or [None]

    def check(value: Any) -> Any:
        require_fit(value, prompts, *donors[:1])
        return value

    _map_nested(values, check)
    for donor in donors:
        require_paired(donor, prompts)


def _holds_prompts(value: Any) -> bool:
    if isinstance(value, pd.DataFrame):
        return "prompt" in value and not pd.api.types.is_numeric_dtype(value["prompt"])
    is_list = isinstance(value, list | tuple | pd.Series)
    return is_list and any(isinstance(item, Prompt | Reply) for item in value)


def _normalise(value: Any) -> Any:
    """Turn a one-shot iterator into a list, and drop the index of a table of prompts."""
    if isinstance(value, Iterator | MappingView | deque) and not isinstance(value, io.IOBase):
        return _map_nested(list(value), _normalise)  # type: ignore[arg-type]
    if isinstance(value, pd.DataFrame) and _holds_prompts(value):
        value = named_index_as_columns(value)
    if isinstance(value, pd.DataFrame | pd.Series) and _holds_prompts(value):
        return value.reset_index(drop=True)
    return value


def _map_nested(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each leaf of mappings, lists and tuples. Unchanged ones are not copied."""
    if isinstance(value, Mapping) and not isinstance(value, Activations):
        mapped = {key: _map_nested(item, change) for key, item in value.items()}
        return value if all(mapped[key] is item for key, item in value.items()) else mapped
    if isinstance(value, list | tuple) and not _holds_prompts(value):
        items = [_map_nested(item, change) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    return change(value)
