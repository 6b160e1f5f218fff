"""Write tables and reports into a folder, without overwriting the user's own files there."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from credmech.errors import CredmechError
from credmech.store import files
from credmech.store.manifest import MANIFEST_NAME, Manifest

RECORD_NAME = ".credmech-outputs.json"


@contextlib.contextmanager
def writing_outputs(folder: Path, obsolete: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a temporary folder whose files move into `folder` when the block ends.

    An existing file is replaced, or removed if it is `obsolete`, only if credmech wrote it and it
    is unchanged. If another file is in the way, that is an error, and nothing changes.
    """
    obsolete = list(dict.fromkeys(obsolete))
    with files.scratch_folder(folder) as drafts:
        yield drafts
        paths = sorted(path for path in drafts.rglob("*") if path.is_file())
        new = {path.relative_to(drafts).as_posix(): files.file_digest(path) for path in paths}
        existing = {name: _digest(folder / name) for name in [*new, *obsolete]}
        record = _read_record(folder)
        # The new digest is recorded first, so that after a kill every output is still recognised.
        updated = record | {name: sorted({*record.get(name, []), new[name]}) for name in new}
        for name in new:
            is_replaceable = existing[name] is None or existing[name] in updated[name]
            if not is_replaceable and (name in record or not _from_version_1(folder, drafts, name)):
                raise CredmechError(
                    f"{folder / name} was not written by credmech, or was changed since, and is "
                    "left as it is. Move or delete it, and run the same command again: all other "
                    "work is saved."
                )
            updated[name] = sorted({*updated[name], existing[name] or new[name]})
        if updated != record:
            files.write_json(folder / RECORD_NAME, updated)
        # Obsolete files go first, so that a kill leaves none of them among the new ones.
        for name in obsolete:
            if existing[name] != new.get(name) and existing[name] in record.get(name, []):
                (folder / name).unlink()
        for name, digest in new.items():
            if existing[name] != digest:
                files.move(drafts / name, folder / name)


def written_outputs(folder: Path, prefixes: tuple[str, ...] = ("",)) -> list[str]:
    """The files that credmech has written in `folder`, whose names have one of `prefixes`."""
    return [name for name in _read_record(folder) if name.startswith(prefixes)]


def is_as_written(folder: Path, name: str) -> bool:
    """Whether credmech wrote a file in `folder`, and it is unchanged."""
    return _digest(folder / name) in _read_record(folder).get(name, [])


def _digest(path: Path) -> str | None:
    return files.file_digest(path) if path.is_file() else "a folder" if path.exists() else None


def _read_record(folder: Path) -> dict[str, list[str]]:
    """Every digest that each output file has had."""
    path = folder / RECORD_NAME
    record = files.read_json(path) if path.exists() else {}
    if not isinstance(record, dict) or not all(isinstance(v, list) for v in record.values()):
        raise CredmechError(f"{path} is damaged. Delete it and run the same command again.")
    return record


def _from_version_1(folder: Path, drafts: Path, name: str) -> bool:
    """Whether format version 1, which kept no record, wrote the file.

    Its files are recognised by their first line, such as a CSV's header. A table may have gained
    columns at its end since.
    """
    if not (folder / MANIFEST_NAME).exists() or Manifest.read(folder).begun_in_version > 1:
        return False
    if not (folder / name).is_file():
        return False
    old, new = ((parent / name).read_bytes().partition(b"\n")[0] for parent in (folder, drafts))
    if name.endswith(".safetensors"):
        return b"credmech.directions" in old
    return new == old or new.startswith(old + b",")
