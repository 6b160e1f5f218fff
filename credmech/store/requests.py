"""The inputs of a stage, as keys that decide whether its saved chunks can be reused.

    Items, arguments, the model and `depends_on`       must be the same, or the stage is refused
    The same to rounding, and `depends_on` is given    saved chunks are reused
    In any other case                                  every chunk is computed again

A stage's code is never analysed. A chunk that is computed again gets the results in its
`EngineCache`, so it needs no forward pass.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, Self, runtime_checkable

import pandas as pd

from credmech.errors import CredmechError
from credmech.store.digests import tag_of
from credmech.store.files import IMAGE_SUFFIXES, file_digest
from credmech.store.keys import PERHAPS_ROUNDING, ROUNDING, Key
from credmech.store.manifest import TOKENIZER_RULES, without_names


@runtime_checkable
class _DescribedModel(Protocol):
    def describe(self) -> dict[str, Any]: ...
    def opaque(self) -> list[str]: ...
    def details(self) -> str: ...


@dataclasses.dataclass(frozen=True)
class ModelState:
    """A snapshot of a model's identity. It hashes every weight: take it once for many stages."""

    description: dict[str, Any]
    opaque: list[str]
    details: str

    @classmethod
    def of(cls, model: _DescribedModel) -> Self:
        """Take the snapshot of a `Model`."""
        return cls(model.describe(), model.opaque(), model.details())


@dataclasses.dataclass(frozen=True)
class StudyCall:
    """What a study passes as `depends_on`: a function's arguments and the user's `depends_on`.

    Where that is None, the function may read anything. `upstream_digest` is the digest of the saved
    results that the arguments may have been derived from.
    """

    arguments: Mapping[str, Any]
    depends_on: Any
    upstream_digest: str


@dataclasses.dataclass(frozen=True)
class Request:
    """The keys of a stage's inputs.

    A change in one of the `fixed` inputs is refused; a change in the `rest` has the stage computed
    again. The results of an `opaque` request may also depend on code, or on a value with no digest.
    `upstream_digest` is a `StudyCall`'s, and None in format version 2.
    """

    fixed: dict[str, Key]
    rest: Key
    opaque: bool
    upstream_digest: str | None

    @classmethod
    def of(cls, items: Sequence[Any], depends_on: Any) -> Self:
        """The request of a stage, or with no items of a note."""
        inputs = _InputCollector(in_call=isinstance(depends_on, StudyCall))
        fixed, upstream = {"items": inputs.add(items)}, ""
        if isinstance(depends_on, StudyCall):
            fixed |= {f"`{name}`": inputs.add(v) for name, v in depends_on.arguments.items()}
            depends_on, upstream = depends_on.depends_on, depends_on.upstream_digest
            inputs.rest.append(inputs.add(depends_on))
        elif depends_on is not None and not (isinstance(depends_on, tuple) and not depends_on):
            fixed["inputs"] = inputs.add(depends_on)
        if inputs.models:
            fixed["model"] = inputs.models
        fixed["rest"], keys = inputs.rest, {}
        for name, value in fixed.items():
            with contextlib.suppress(CredmechError):  # It has no digest.
                keys[name] = Key.of(value)
        holds_code = len(keys) < len(fixed) or any(key.holds_function for key in keys.values())
        rest = keys.pop("rest", Key.of([]))
        return cls(keys, rest, depends_on is None or holds_code or inputs.has_hooks, upstream)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        fixed = {name: Key(**key) for name, key in saved["fixed"].items()}
        rest = Key(**saved["rest"]) if saved["rest"] else Key.of([])
        return cls(fixed, rest, saved["opaque"], saved.get("upstream_digest"))

    def differences(self, saved: "Request") -> list[str]:
        """The names of the fixed inputs that differ from those of the saved work."""
        both = [name for name in self.fixed if name in saved.fixed]
        return [n for n in both if self.fixed[n].distance(saved.fixed[n]) > PERHAPS_ROUNDING]

    def can_reuse(self, saved: "Request | None") -> bool:
        """Whether the work that was saved for another request is valid for this one."""
        if saved is None or self.opaque or saved.opaque or self.fixed.keys() != saved.fixed.keys():
            return False
        distances = [key.distance(saved.fixed[name]) for name, key in self.fixed.items()]
        return max(self.rest.distance(saved.rest), *distances) <= ROUNDING


class _InputCollector:
    """Prepares values for `Key.of`, and collects their models and what a digest leaves out."""

    def __init__(self, in_call: bool = False) -> None:
        self.in_call, self.has_hooks = in_call, False
        self.models: list[Any] = []
        self.rest: list[Any] = []

    def add(self, value: Any) -> Any:
        if isinstance(value, str):
            if value.lower().endswith(IMAGE_SUFFIXES) and os.path.isfile(value):
                self.rest.append(file_digest(value))
            return value
        if isinstance(value, float):
            # A number as it was typed is exact, unlike the floats inside an edit or a tensor.
            return "number", f"{value:.12g}"
        if isinstance(value, int) or hasattr(type(value), "digest_tag"):
            self._add_forms([value])
            return value
        if isinstance(value, list | tuple):
            return self._with_labels([*map(self.add, value)], [*getattr(value, "_fields", ())])
        if isinstance(value, pd.DataFrame | pd.Series):
            for _, cells in pd.DataFrame(value).items():
                self._add_forms(cells if cells.dtype == object else ())
            return self._with_labels(value, [value.index])
        if isinstance(value, Mapping):
            pairs = [(self.add(key), self.add(item)) for key, item in value.items()]
            ordered = sorted(pairs, key=lambda pair: str(pair[0]))
            labels = getattr(value, "labels", None)  # Cached activations have them.
            return self._with_labels(ordered, [[key for key, _ in pairs], labels])
        if isinstance(value, ModelState | _DescribedModel):
            return self._add_model(value if isinstance(value, ModelState) else ModelState.of(value))
        if dataclasses.is_dataclass(value) and not callable(value):
            return self.add({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
        return value

    def _add_forms(self, values: Iterable[Any]) -> None:
        """Prompts with one digest can differ in their `form`, and so in their tokens."""
        self.rest += [value.form for value in values if tag_of(value) == "Prompt" and value.form]

    def _with_labels(self, data: Any, labels: list[Any]) -> Any:
        """Outside a call, labels go into `rest`, so that the keys of version 2 still match."""
        if self.in_call and labels:
            return data, labels
        self.rest += labels
        return data

    def _add_model(self, state: ModelState) -> None:
        description = without_names(state.description)
        # Version 2 did not record the tokenizer's rules, and its keys must still match.
        self.rest += [state.details, description.pop(TOKENIZER_RULES, None)]
        self.models.append(_InputCollector().add(description))
        self.has_hooks |= bool(state.opaque)
