"""Save edits to a file, and load them.

The file lists objects: edits, operations, gates, SAEs and so on. Each has a `kind` and `fields`,
in which `{"object": 3}` stands for an earlier one, so what edits share is stored once and stays
shared. A kind selects one of `_CLASSES`; nothing in a file is imported or called.
"""

import dataclasses
import inspect
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from credmech.edits import Edit, ops
from credmech.edits.attention import Reweigh
from credmech.edits.monitor import Gate, Monitor
from credmech.edits.probe import Probe
from credmech.edits.selection import Selection
from credmech.engine.placing import as_edits
from credmech.errors import CredmechError
from credmech.positions import at_from_json, at_to_json
from credmech.results.files import FileFormat
from credmech.sae.edits import Clamp, FeatureProbe, Splice
from credmech.sae.frozen import FrozenCoder
from credmech.sites import Site
from credmech.store.files import PathLike
from credmech.store.origin import Origin

FORMAT_VERSION = 1
_FORMAT = FileFormat(
    "credmech.edits",
    FORMAT_VERSION,
    noun="a file of edits",
    not_written="save_edits did not write it",
    advice="Restore it from a copy, or delete it and save the edits again.",
)
_TAGGED: tuple[Any, ...] = (
    *(Edit, Site, Selection, Gate, Probe, FeatureProbe, FrozenCoder),
    *(ops.Add, ops.AddNoise, ops.Displace, ops.Interpolate, ops.LowRank, ops.Project),
    *(ops.InSpan, ops.Replace, ops.Selected, ops.Zero, Reweigh, Clamp, Splice),
)
_CLASSES = {cls.digest_tag: cls for cls in _TAGGED} | {"Origin": Origin}
_KINDS = {cls: kind for kind, cls in _CLASSES.items()}
_POSITION_FIELDS = ("at", "keys")


def save_edits(edits: Edit | Iterable[Edit], path: PathLike) -> None:
    """Write one edit or a list to a safetensors file, with their gates, probes and SAEs.

    It replaces an earlier file of edits, and no other file. A `transform` holds code, and is
    refused.
    """
    if isinstance(edits, Mapping):
        raise CredmechError("save_edits takes an edit or a list. Of a dict, give its .values().")
    listed, table = as_edits(edits), _ObjectTable()
    references = []
    for index, edit in enumerate(listed):
        try:
            references.append(table.flatten(edit))
        except CredmechError as error:
            raise CredmechError(
                f"{path} was not written. Edit {index} is at {edit.site}. {error}"
            ) from error
    _FORMAT.write(Path(path), "edits", {"objects": table.objects, "edits": tuple(references)})


def load_edits(path: PathLike) -> list[Edit]:
    """The edits that `save_edits` wrote, as a list. Each still refuses any model but its own."""
    return _FORMAT.read(Path(path), lambda kind: partial(_build_edits, path))


class _ObjectTable:
    """The objects within some edits by number, each after those that it holds."""

    def __init__(self) -> None:
        self.objects: dict[int, dict[str, Any]] = {}
        self._numbers: dict[int, int] = {}

    def flatten(self, value: Any) -> Any:
        """`value` as plain data, with a reference in place of each object."""
        if type(value) is tuple:
            return tuple(map(self.flatten, value))
        if type(value) not in _KINDS:
            _require_data(value)
            return value
        if id(value) not in self._numbers:
            fields = {
                name: at_to_json(field) if _is_positions(name, field) else self.flatten(field)
                for name, field in _fields_of(value).items()
            }
            number = self._numbers[id(value)] = len(self.objects)
            self.objects[number] = {"kind": _KINDS[type(value)], "fields": fields}
        return {"object": self._numbers[id(value)]}


def _require_data(value: Any) -> None:
    if isinstance(value, ops.Op) and value.function:
        raise CredmechError(
            "It runs your own code, as a transform or an SAE with your own hooks or classes does, "
            "and a file holds only data. Save the others, and build this one where it is used."
        )
    if isinstance(value, Edit | ops.Op | Gate | Monitor):
        raise CredmechError(f"load_edits could not build its {type(value).__name__} again.")


def _fields_of(value: Any) -> dict[str, Any]:
    """The arguments from which `_build` makes the value again."""
    if isinstance(value, FrozenCoder):
        return value.to_fields()
    if isinstance(value, FeatureProbe):
        return dict(zip(("coder", "feature"), value.content(), strict=True))
    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}


def _is_positions(name: str, field: Any) -> bool:
    return name in _POSITION_FIELDS and field is not None


def _build_edits(path: PathLike, saved: dict[str, Any]) -> list[Edit]:
    objects: dict[int, Any] = {}

    def restore(value: Any) -> Any:
        match value:
            case {"object": int(number)}:
                return objects[number]
        return tuple(map(restore, value)) if type(value) is tuple else value

    for number, record in saved["objects"].items():
        fields = {
            name: at_from_json(field) if _is_positions(name, field) else restore(field)
            for name, field in record["fields"].items()
        }
        objects[number] = _build(path, record["kind"], fields)
    return as_edits(restore(saved["edits"]))


def _build(path: PathLike, kind: str, fields: dict[str, Any]) -> Any:
    """A field that an older file lacks takes its default. One that is unknown cannot be ignored."""
    upgrade = "If a newer credmech wrote it, upgrade to read it."
    if kind not in _CLASSES:
        raise CredmechError(f"{path} holds an object of the unknown kind {kind!r}. {upgrade}")
    build = getattr(_CLASSES[kind], "from_fields", _CLASSES[kind])
    if unknown := sorted(fields.keys() - inspect.signature(build).parameters.keys()):
        raise CredmechError(f"In {path}, {kind} has the unknown field {unknown[0]!r}. {upgrade}")
    return build(**fields)
