"""What a stage asks, and whether the work that is saved for it still answers that.

The items are there to be read. The rest is found in `compute`: in the values that it closes over,
names as globals or binds with `partial`, and in the functions of the user's that it calls.

    Items, the model, and prompts, edits and readouts by name     must be the same
    Other values, and the code itself                             if changed, work is checked
    A user's hook, or function in an edit or readout              work is always checked
"""

import dataclasses
import functools
import importlib.util
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Mapping, Sequence, Set
from numbers import Number
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from PIL import Image

from credmech.errors import CredmechError
from credmech.store import closures
from credmech.store.digests import holds_function
from credmech.store.files import IMAGE_SUFFIXES
from credmech.store.keys import ROUNDING, Key
from credmech.store.manifest import without_names

# Floats that differ by less than this may be the same ones, from an ill-conditioned fit.
_PERHAPS_ROUNDING = 1e-3
_KINDS = {
    "credmech.prompts.prompt": "prompts",
    "credmech.readouts": "readout",
    "credmech.edits": "edits",
    "credmech.sae.edits": "edits",
    "credmech.positions": "positions",
    "sae_lens": "SAE",
}
_READS_A_RUN = ("read_rows", "read_tensors", "read_note")
_NO_MODEL = tuple(f"credmech.{name}" for name in ("errors", "plots", "report", "stats", "store"))
# Whose objects a function may use without being opaque: files, logs, locks, bars and tokenizers.
_HARMLESS = {"io", "_io", "logging", "threading", "_thread", "tqdm", "rich", "transformers"}
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib")})


@dataclasses.dataclass(frozen=True)
class ModelState:
    """What a model is at one moment. It hashes every weight: take it once for many stages."""

    description: dict[str, Any]
    opaque: list[str]
    details: str

    @classmethod
    def of(cls, model: Any) -> Self:
        """Of a `Model`."""
        return cls(model.describe(), model.opaque(), model.details())


@dataclasses.dataclass(frozen=True)
class Call:
    """A `depends_on` that says what a stage calls. Each of the arguments must stay the same."""

    function: Callable[..., Any]
    arguments: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Request:
    """`fixed` has a key for each thing that must stay the same, and `rest` is that of all else."""

    fixed: dict[str, Key]
    rest: Key | None
    opaque: bool
    in_16_bits: bool

    @classmethod
    def of(cls, items: Sequence[Any], compute: Callable[..., Any], depends_on: Any) -> Self:
        """Look at a stage. `depends_on`, unless None, takes the place of `compute`."""
        search = _Search()
        fixed = {"items": search.data(items, passed=True)}
        search.opaque_data |= search.opaque_code
        if isinstance(depends_on, Call):
            search.in_call = True
            for name, value in depends_on.arguments.items():
                if isinstance(value, str) and os.path.isfile(value):
                    search.files.append(Path(value))
                fixed[f"`{name}`"] = search.data(value, passed=True)
            search.opaque_data |= search.opaque_code
            search.in_code = True
            search.rest.append(search.data(depends_on.function))
        elif depends_on is None:
            search.in_code = True
            search.rest.append(search.data(compute))
        elif not isinstance(depends_on, tuple) or depends_on:
            fixed["inputs"] = search.data(depends_on, passed=True)
        search.in_code = True
        search.rest += [search.data(each) for each in search.classes]
        keys = {name: Key.of(value) for name, value in (fixed | search.fixed).items()}
        asks = search.runs_a_model or len(fixed) > 1
        # A function of its items alone may be any, such as one that must not be called.
        counts = asks or search.reads_data
        rest = [*search.rest, *search.files] if counts else search.files
        rest_key = Key.of(rest) if counts or rest else None
        opaque = search.opaque_data or (asks and search.opaque_code)
        opaque |= any(key.holds_function for key in [*keys.values(), rest_key] if key)
        return cls(keys, rest_key, opaque, search.in_16_bits)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        fixed = {name: Key(**key) for name, key in saved["fixed"].items()}
        rest = saved["rest"] and Key(**saved["rest"])
        return cls(fixed, rest, saved["opaque"], saved["in_16_bits"])

    @property
    def only_items(self) -> bool:
        """Whether the items are all that is known to matter."""
        return list(self.fixed) == ["items"] and self.rest is None and not self.opaque

    def differences(self, saved: "Request") -> list[str]:
        """The names of the fixed things that are not those of the saved work."""
        both = [name for name in self.fixed if name in saved.fixed]
        return [n for n in both if self.fixed[n].distance(saved.fixed[n]) > _PERHAPS_ROUNDING]

    def surely_equals(self, saved: "Request") -> bool:
        """Whether the saved work can be taken unchecked."""
        ours, theirs = ({**each.fixed, "": each.rest} for each in (self, saved))
        if self.opaque or saved.opaque or ours.keys() != theirs.keys():
            return False
        pairs = ((ours[name], theirs[name]) for name in ours)
        return all(a.distance(b) <= ROUNDING if a and b else a is b for a, b in pairs)


class _Search:
    """Turns any value into data that has a digest, and notes on the way what it meets."""

    def __init__(self) -> None:
        self.fixed: dict[str, list[Any]] = {}
        self.rest: list[Any] = []
        self.files: list[Path] = []
        self.classes: dict[type, None] = {}  # Of the user's objects among the items.
        self.runs_a_model = self.reads_data = self.in_16_bits = False
        # Something that cannot be seen into: met in a function, or among the items or on a model.
        self.opaque_code = self.opaque_data = False
        self._met: dict[Any, Any] = {}
        # A path in code may as well be where results go, and an unknown object a progress bar.
        self.in_code = False
        # Other keys leave out an index and a named tuple's fields, and saved ones must still hold.
        self.in_call = False

    def data(self, value: Any, passed: bool = False) -> Any:
        """`value` as plain data. A function is `passed` if it is handed on, not just called."""
        if value is None or isinstance(value, bool | int | bytes | range | slice):
            return value
        if isinstance(value, float):
            # A number as it was typed is exact, unlike the floats inside an edit or a tensor.
            return "number", f"{value:.12g}"
        if isinstance(value, str | Path):
            return self._path_or_text(value)
        if _is_model(value):
            return self._model(value)
        if _kind(value) == "SAE" and hasattr(value, "state_dict"):
            return dict(value.state_dict()), str(value.cfg.to_dict() | {"device": None})
        if _kind(value) not in (None, "SAE") or callable(getattr(type(value), "content", None)):
            return value
        if isinstance(value, functools.partial):
            given = [*value.args, *value.keywords.values()]
            self.reads_data |= not all(map(_is_code, given))
            bound = [self._read(each, passed=True) for each in given]
            return self.data(value.func, passed), list(value.keywords), bound
        if isinstance(value, types.FunctionType | types.MethodType | type | types.ModuleType):
            return self._function(value, passed)
        if isinstance(value, tuple):
            fields = getattr(value, "_fields", ()) if self.in_call else ()
            return [*fields, *(self.data(each, passed) for each in value)]
        if id(value) in self._met:
            return self._met[id(value)][1]
        self._met[id(value)] = value, None  # It may hold itself; and kept, its id stays its own.
        self._met[id(value)] = value, self._object(value, passed)
        return self._met[id(value)][1]

    def _object(self, value: Any, passed: bool) -> Any:
        if isinstance(value, list):
            return [self.data(each, passed) for each in value]
        if isinstance(value, Mapping):
            pairs = [(self.data(key), self.data(each, passed)) for key, each in value.items()]
            found = sorted(pairs, key=lambda pair: str(pair[0]))
            labels = getattr(value, "labels", None)  # Of cached activations.
            return (found, labels) if isinstance(labels, pd.DataFrame) else found
        if isinstance(value, pd.DataFrame | pd.Series) and self.in_call and _has_digest(value):
            return value, value.index
        if isinstance(value, Set):
            return sorted((self.data(each, passed) for each in value), key=str)
        module, name = type(value).__module__, type(value).__name__
        if module in ("credmech.store.runs", "credmech.store.saved_runs"):
            return None
        if hasattr(type(value), "named_modules"):  # A bare torch module may have any hooks.
            self.runs_a_model = self.opaque_code = True
            return name
        if _is_followed(module) or module.startswith(("credmech", "types", "argparse")):
            return name, self.data(_fields(value), passed), self._methods(value, passed)
        if isinstance(value, types.BuiltinFunctionType):  # Such as a template's `format`.
            return value.__qualname__, self.data(value.__self__)
        if isinstance(value, np.ufunc):
            return value.__name__
        if hasattr(value, "__wrapped__"):  # A library's wrapper, such as a cache.
            return self.data(value.__wrapped__, passed)
        if _has_digest(value):
            return value
        if isinstance(value, Number) or name in ("dtype", "device", "Pattern"):
            return repr(value)
        self.opaque_code |= module.partition(".")[0] not in _HARMLESS
        self.opaque_data |= not self.in_code
        return name

    def _path_or_text(self, value: str | Path) -> Any:
        text = os.fspath(value)
        if not isinstance(value, str) and not self.in_code:
            return Path(text)
        if text.lower().endswith(IMAGE_SUFFIXES) and os.path.isfile(text):
            self.files.append(Path(text))
        return text

    def _model(self, model: Any) -> None:
        if id(model) not in self._met:
            self._met[id(model)] = model, None
            state = model if isinstance(model, ModelState) else ModelState.of(model)
            self.fixed.setdefault("model", []).append(self.data(without_names(state.description)))
            self.rest.append(state.details)
            self.runs_a_model = True
            self.opaque_data |= bool(state.opaque)
            self.in_16_bits |= state.description.get("dtype") in ("bfloat16", "float16")
            self.in_16_bits |= "computes_in" in state.description

    def _function(self, value: Any, passed: bool) -> Any:
        """Follow the user's functions and the studies'. Any other counts by its name."""
        function, owner = getattr(value, "__func__", value), getattr(value, "__self__", None)
        if isinstance(value, types.ModuleType):
            self.opaque_code |= _is_users(value.__name__)  # Any of its values may be read.
            return value.__name__
        wraps = isinstance(value, types.FunctionType) and hasattr(value, "__wrapped__")
        if wraps and not _is_followed(value.__globals__.get("__name__", "__main__")):
            return self.data(value.__wrapped__, passed)
        module = getattr(function, "__module__", None) or "__main__"
        if not _is_followed(module):
            self.runs_a_model |= module.startswith("credmech") and not module.startswith(_NO_MODEL)
            return function.__qualname__, self.data(owner)
        own = not module.startswith("credmech")
        self.opaque_code |= passed and own and not isinstance(value, type)
        if (id(function), id(owner)) not in self._met:
            self._met[id(function), id(owner)] = value
            within, self.in_code = self.in_code, True
            if isinstance(function, type):
                self.rest.append(self._methods(function, False))
            elif isinstance(function, types.FunctionType):
                for read in closures.reads(function, owner, _is_whole):
                    if isinstance(read.value, types.CodeType):
                        self.opaque_code |= own
                    elif isinstance(read.value, closures.Import):
                        self.opaque_code |= _is_users(read.value.module)
                    elif isinstance(read.value, str) and read.value in _READS_A_RUN:
                        self.opaque_data |= own
                    elif (found := self._read(read.value, read.passed)) is not None:
                        self.rest.append(found)
                        self.reads_data |= read.by_name and not _is_code(read.value)
            self.in_code = within
        return None

    def _read(self, value: Any, passed: bool) -> Any:
        """A value that a function has by name. It is fixed if it is a prompt, edit or readout."""
        first = value[0] if isinstance(value, list | tuple) and value else value
        kind = "images" if isinstance(first, Image.Image) else _kind(first)
        found = self.data(value, passed)
        if kind is None:
            return found
        if (kind, id(value)) not in self._met:
            self._met[kind, id(value)] = value
            self.fixed.setdefault(kind, []).append(found)
        return kind

    def _methods(self, value: Any, passed: bool) -> list[Any]:
        """The methods and constants of a user's class."""
        classes = (value if isinstance(value, type) else type(value)).__mro__
        own = [c for c in classes if _is_followed(c.__module__) and "credmech" not in c.__module__]
        self.opaque_code |= passed and bool(own) and callable(value)
        if not self.in_code and not callable(value):
            self.classes |= dict.fromkeys(own)
            return []
        found = []
        for name, member in (item for each in own for item in vars(each).items()):
            if not name.startswith("__") or name in ("__init__", "__call__"):
                inner = (getattr(member, part, None) for part in ("fget", "func", "__func__"))
                found.append(self.data(next(filter(None, inner), member)))
        return found


def _is_code(value: Any) -> bool:
    return isinstance(value, types.ModuleType) or callable(value)


def _has_digest(value: Any) -> bool:
    """A callable object has none, since it may hold anything."""
    try:
        # A tensor has one, and may be large.
        return hasattr(value, "detach") or not holds_function(value)
    except CredmechError:
        return False


def _kind(value: Any) -> str | None:
    module = type(value).__module__
    return next((kind for start, kind in _KINDS.items() if module.startswith(start)), None)


def _is_model(value: Any) -> bool:
    return isinstance(value, ModelState) or any(
        (each.__module__, each.__name__) == ("credmech.model.core", "Model")
        for each in type(value).__mro__
    )


def _is_whole(value: Any) -> bool:
    """Whether a value counts as one, whichever of its attributes a function reads."""
    module = type(value).__module__
    has_parts = isinstance(value, type) or module in ("types", "argparse") or _is_followed(module)
    return not isinstance(value, types.ModuleType) and not has_parts


@functools.cache
def _is_followed(module: str) -> bool:
    """Whether a module is the user's own or a study's, and not a library's."""
    package = module.partition(".")[0]
    if package == "credmech":
        return module.startswith("credmech.studies")
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    installed = file.startswith(_INSTALLED) or "-packages" in file
    return package == "__main__" or not (installed or package in sys.stdlib_module_names)


def _is_users(module: str) -> bool:
    """Whether a module is the user's own. It may not have been imported yet."""
    package = module.partition(".")[0]
    if package in ("credmech", *sys.stdlib_module_names):
        return False
    spec = importlib.util.find_spec(package) if package and package not in sys.modules else None
    return "-packages" not in (spec.origin or "") if spec else _is_followed(package)


def _fields(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    slots = [name for each in type(value).__mro__ for name in getattr(each, "__slots__", ())]
    return {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
