"""What a stage is asked, as far as that is data. Its code is never looked into.

    Items, arguments, the model and `depends_on`       must be the same, or the stage is refused
    The same to rounding, and `depends_on` is given    saved chunks are taken as they are
    In any other case                                  every chunk is computed again

A chunk that is computed again gets the results in its `EngineCache`, so it takes no pass.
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
class _Model(Protocol):
    def describe(self) -> dict[str, Any]: ...
    def opaque(self) -> list[str]: ...
    def details(self) -> str: ...


@dataclasses.dataclass(frozen=True)
class ModelState:
    """What a model is at one moment. It hashes every weight: take it once for many stages."""

    description: dict[str, Any]
    opaque: list[str]
    details: str

    @classmethod
    def of(cls, model: _Model) -> Self:
        """Of a `Model`."""
        return cls(model.describe(), model.opaque(), model.details())


@dataclasses.dataclass(frozen=True)
class Call:
    """A study's `depends_on`. With a `depends_on` of None, the function may read anything.

    `upstream_digest` is of the saved results that the arguments may have been derived from.
    """

    arguments: Mapping[str, Any]
    depends_on: Any
    upstream_digest: str


@dataclasses.dataclass(frozen=True)
class Request:
    """`fixed` has a key for each thing that must stay the same, and `rest` is that of all else.

    The results of an `opaque` request may also depend on code, or on a value with no digest.
    `upstream_digest` is a `Call`'s, and None in version 2.
    """

    fixed: dict[str, Key]
    rest: Key
    opaque: bool
    upstream_digest: str | None

    @classmethod
    def of(cls, items: Sequence[Any], depends_on: Any) -> Self:
        """The request of a stage, or with no items of a note."""
        found = _Contents(in_call=isinstance(depends_on, Call))
        fixed, upstream = {"items": found.data(items)}, ""
        if isinstance(depends_on, Call):
            fixed |= {f"`{name}`": found.data(v) for name, v in depends_on.arguments.items()}
            depends_on, upstream = depends_on.depends_on, depends_on.upstream_digest
            found.rest.append(found.data(depends_on))
        elif depends_on is not None and not (isinstance(depends_on, tuple) and not depends_on):
            fixed["inputs"] = found.data(depends_on)
        if found.models:
            fixed["model"] = found.models
        fixed["rest"], keys = found.rest, {}
        for name, value in fixed.items():
            with contextlib.suppress(CredmechError):  # It has no digest.
                keys[name] = Key.of(value)
        holds_code = len(keys) < len(fixed) or any(key.holds_function for key in keys.values())
        rest = keys.pop("rest", Key.of([]))
        return cls(keys, rest, depends_on is None or holds_code or found.has_hooks, upstream)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        fixed = {name: Key(**key) for name, key in saved["fixed"].items()}
        rest = Key(**saved["rest"]) if saved["rest"] else Key.of([])
        return cls(fixed, rest, saved["opaque"], saved.get("upstream_digest"))

    def differences(self, saved: "Request") -> list[str]:
        """The names of the fixed things that are not those of the saved work."""
        both = [name for name in self.fixed if name in saved.fixed]
        return [n for n in both if self.fixed[n].distance(saved.fixed[n]) > PERHAPS_ROUNDING]

    def is_answered_by(self, saved: "Request | None") -> bool:
        """Whether the work that was saved for another request can be taken as it is."""
        if saved is None or self.opaque or saved.opaque or self.fixed.keys() != saved.fixed.keys():
            return False
        distances = [key.distance(saved.fixed[name]) for name, key in self.fixed.items()]
        return max(self.rest.distance(saved.rest), *distances) <= ROUNDING


class _Contents:
    """Adds to a value what its digest leaves out, and sets the models in it apart."""

    def __init__(self, in_call: bool = False) -> None:
        self.in_call, self.has_hooks = in_call, False
        self.models: list[Any] = []
        self.rest: list[Any] = []

    def data(self, value: Any) -> Any:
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
            return self._labelled([*map(self.data, value)], [*getattr(value, "_fields", ())])
        if isinstance(value, pd.DataFrame | pd.Series):
            for _, cells in pd.DataFrame(value).items():
                self._add_forms(cells if cells.dtype == object else ())
            return self._labelled(value, [value.index])
        if isinstance(value, Mapping):
            pairs = [(self.data(key), self.data(each)) for key, each in value.items()]
            ordered = sorted(pairs, key=lambda pair: str(pair[0]))
            labels = getattr(value, "labels", None)  # Of cached activations.
            return self._labelled(ordered, [[key for key, _ in pairs], labels])
        if isinstance(value, ModelState | _Model):
            return self._model(value if isinstance(value, ModelState) else ModelState.of(value))
        if dataclasses.is_dataclass(value) and not callable(value):
            return self.data({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
        return value

    def _add_forms(self, values: Iterable[Any]) -> None:
        """Prompts with one digest can differ in their `form`, and so in their tokens."""
        self.rest += [value.form for value in values if tag_of(value) == "Prompt" and value.form]

    def _labelled(self, data: Any, labels: list[Any]) -> Any:
        """Outside a call, labels go into `rest`, so that the keys of version 2 still hold."""
        if self.in_call and labels:
            return data, labels
        self.rest += labels
        return data

    def _model(self, state: ModelState) -> None:
        description = without_names(state.description)
        # Version 2 had no rules, and its notes' keys must still hold.
        self.rest += [state.details, description.pop(TOKENIZER_RULES, None)]
        self.models.append(_Contents().data(description))
        self.has_hooks |= bool(state.opaque)
