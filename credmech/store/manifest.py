"""A run folder's manifest: which command, with which settings, the folder belongs to."""

import dataclasses
import importlib.metadata
import json
import platform
import uuid
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

from credmech.errors import CredmechError
from credmech.store.files import as_json, json_digest, read_json, write_json

MANIFEST_NAME = "manifest.json"
FORMAT = "credmech-run"
FORMAT_VERSION = 3
TOKENIZER_RULES = "tokenizer_rules"
"""The part of a model's description that folders before version 3 lack."""
_LIBRARIES = ("credmech", "torch", "transformers", "numpy", "pandas", "scipy")
_UNSET = object()

command_options: ContextVar[dict[str, str] | None] = ContextVar("command_options", default=None)
"""The running command's options, such as `{"--seed": "--seed 1"}`."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The content of `manifest.json`. The fingerprint covers the command and its settings.

    `id` enters the seal of each of the run's files. `versions` are those of the libraries that the
    run began with, and `resumed_with` has each other set since. A folder `begun_in_version` 1 may
    hold files with no seal. `options` are the first command's, and only serve for error messages.
    """

    command: str
    settings: dict[str, Any]
    fingerprint: str
    versions: dict[str, str]
    id: str
    resumed_with: list[dict[str, str]]
    begun_in_version: int
    format_version: int
    options: dict[str, str] | None

    @classmethod
    def new(cls, command: str, settings: Mapping[str, Any]) -> Self:
        """Describe a run of `command` with the libraries that are installed now."""
        plain = as_json(settings)
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        versions["python"] = platform.python_version()
        fingerprint, run_id = json_digest([command, plain]), uuid.uuid4().hex
        version, options = FORMAT_VERSION, command_options.get()
        return cls(command, plain, fingerprint, versions, run_id, [], version, version, options)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the manifest of `folder`, refusing other programs' files and newer formats."""
        path = folder / MANIFEST_NAME
        if not path.is_file():
            raise CredmechError(f"{folder} is not a run folder: it has no {MANIFEST_NAME}.")
        saved = read_json(path)
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise CredmechError(
                f"{folder} is not a run folder: its {MANIFEST_NAME} is damaged, or belongs to "
                "something else."
            )
        if saved.get("format_version") not in range(1, FORMAT_VERSION + 1):
            raise CredmechError(
                f"{folder} has format version {saved.get('format_version')}, and this credmech "
                f"reads up to version {FORMAT_VERSION}. Upgrade credmech to use it."
            )
        if saved["format_version"] == 1:
            saved |= {"id": saved.get("fingerprint"), "resumed_with": [], "begun_in_version": 1}
        saved.setdefault("options", None)
        try:
            manifest = cls(**{field.name: saved[field.name] for field in dataclasses.fields(cls)})
        except KeyError as error:
            raise CredmechError(f"{path} is damaged: it has no {error}.") from error
        if manifest.fingerprint != json_digest([manifest.command, manifest.settings]):
            raise CredmechError(
                f"{path} is damaged or was edited: its settings do not match its fingerprint."
            )
        return manifest

    def write(self, folder: Path) -> None:
        header = {"format": FORMAT, "format_version": self.format_version}
        write_json(folder / MANIFEST_NAME, header | dataclasses.asdict(self))

    def resumed(self, versions: dict[str, str]) -> Self:
        """This manifest in the present format, with the libraries' `versions` recorded."""
        later = self.resumed_with
        if versions != self.versions and versions not in later:
            later = [*later, versions]
        return dataclasses.replace(self, resumed_with=later, format_version=FORMAT_VERSION)

    @property
    def today(self) -> str | None:
        """The date that the model's chat template wrote into the prompts, if it writes one."""
        return self._setting("model", "template", "variables", "today")

    def require_same_run(self, wanted: "Manifest", folder: Path) -> None:
        """Raise an error that names what differs, unless `wanted` describes this run."""
        if self.command == wanted.command and same_settings(self.settings, wanted.settings):
            return
        differences = list(_differences(self.command, wanted.command, "the command"))
        advice = "Choose another folder, or restore those settings."
        if not differences and (change := _change_of_options(self.options, wanted.options)):
            advice = f"{change}, as in its first command, or choose another folder."
        differences = differences or list(_differences(self.settings, wanted.settings))
        if self.today and wanted.today not in (None, self.today):
            advice += (
                " The chat template writes the date into each prompt: keep the run's own with "
                f"--template today={self.today}, or template_kwargs={{'today': '{self.today}'}}."
            )
        dtype, wanted_dtype = (manifest._setting("model", "dtype") for manifest in (self, wanted))
        if dtype and wanted_dtype not in (None, dtype):
            advice += (
                " Rows of two precisions are never mixed: leave out --dtype, or load the model "
                f"with dtype={dtype!r}."
            )
        raise CredmechError(f"{folder} holds another run: {'; '.join(differences)}. {advice}")

    def _setting(self, *path: str) -> Any:
        value: Any = self.settings
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value


def same_settings(saved: Any, now: Any) -> bool:
    """Whether two runs' settings agree, whatever their models are called."""
    return not any(_differences(without_names(saved), without_names(now), "settings"))


def without_names(settings: Any) -> Any:
    """The settings without models' names and revisions: the weights identify a model."""
    if isinstance(settings, list):
        return [without_names(item) for item in settings]
    if not isinstance(settings, dict):
        return settings
    names = ("name", "revision") if {"weights", "config", "tokenizer"} <= settings.keys() else ()
    kept = {key: without_names(value) for key, value in settings.items() if key not in names}
    if isinstance(kept.get("model"), str):
        kept["model"] = kept["model"].rstrip("/")
    return kept


def _differences(old: Any, new: Any, name: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            inner = f"{name}.{key}" if name else key
            if key != TOKENIZER_RULES or (key in old and key in new):
                yield from _differences(old.get(key, _UNSET), new.get(key, _UNSET), inner)
    elif _are_records(old) and _are_records(new) and len(old) == len(new):
        yield from _differences(dict(enumerate(old)), dict(enumerate(new)), name)
    elif (was := _as_text(old)) != (now := _as_text(new)):
        if max(len(was), len(now)) > 80:
            yield f"{name} has changed"
        else:
            yield f"{name} was {was} and is now {now}"


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _change_of_options(first: dict[str, str] | None, now: dict[str, str] | None) -> str:
    """Advice on how to get back to the first command's options, such as "Add --quick"."""
    if first is None or now is None:
        return ""
    steps = {
        "add": [words for flag, words in first.items() if flag not in now],
        "use": [words for flag, words in first.items() if now.get(flag, words) != words],
        "leave out": [flag for flag in now if flag not in first],
    }
    text = ", and ".join(f"{verb} {' '.join(words)}" for verb, words in steps.items() if words)
    return text[:1].upper() + text[1:]


def _as_text(value: Any) -> str:
    return "not set" if value is _UNSET else json.dumps(value, sort_keys=True, ensure_ascii=False)
