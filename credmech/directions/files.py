"""Directions on disk: one safetensors file, with sites and origins in its metadata."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError

from credmech.edits import Direction
from credmech.errors import CredmechError
from credmech.results.files import may_write, read_header
from credmech.store.files import PathLike, json_digest
from credmech.store.origin import Origin
from credmech.store.seals import Seal

FORMAT_VERSION = 3
_KEY = "credmech.directions"
_PICKLES = (".pt", ".pth", ".bin", ".pkl")
_ADVICE = "Restore it from a copy, or delete it and save the directions again."


def save_directions(directions: Mapping[str, Direction] | Direction, path: PathLike) -> None:
    """Write named directions, or one under its site's name, atomically.

    It replaces earlier directions at `path`, and no other kind of file.
    """
    named = {directions.site: directions} if isinstance(directions, Direction) else directions
    if not all(isinstance(k, str) and isinstance(v, Direction) for k, v in named.items()):
        raise CredmechError("save_directions takes a dict from names to Directions.")
    path = Path(path)
    if not may_write(path, _KEY):
        raise CredmechError(
            f"{path} was not written by save_directions, and is left as it is. Choose another "
            "name, or delete it."
        )
    # An origin is far larger than an entry, and most directions share theirs.
    origins = list(dict.fromkeys(d.origin for d in named.values() if d.origin))
    entries = [
        {"name": name, "site": d.site, "origin": d.origin and origins.index(d.origin)}
        for name, d in named.items()
    ]
    listed = {"directions": entries, "origins": [origin.to_dict() for origin in origins]}
    header = json.dumps({"format_version": FORMAT_VERSION, **listed})
    vectors = {str(index): d.vector for index, d in enumerate(named.values())}
    Seal(path, json_digest(header)).write_tensors(vectors, {_KEY: header})


def load_directions(path: PathLike) -> dict[str, Direction]:
    """Read what `save_directions` wrote, in the same order."""
    path = Path(path)
    try:
        text = read_header(path, _KEY)
    except OSError as error:
        raise CredmechError(f"{path} is missing or cannot be read: {error}") from error
    except SafetensorError as error:
        if path.suffix.lower() in _PICKLES or zipfile.is_zipfile(path):
            raise CredmechError(
                f"{path} is a PyTorch or pickle file, which credmech never opens, since a pickle "
                "can run code. Read it with torch.load(path, weights_only=True), and give its "
                "vector to Direction(site, vector)."
            ) from error
        raise CredmechError(f"{path} is damaged, or is not a safetensors file: {error}") from error
    if text is None:
        raise CredmechError(f"{path} was not written by save_directions.")
    try:
        header = json.loads(text)
        if (version := header["format_version"]) > FORMAT_VERSION:
            raise CredmechError(
                f"{path} has format version {version}; upgrade credmech to read it."
            )
        seal = Seal(path, json_digest(text), version > 1, _ADVICE)
        vectors = seal.read_tensors()
        origins = [Origin.from_dict(stored) for stored in header.get("origins", [])]
        directions = {}
        for index, entry in enumerate(header["directions"]):
            if (origin := entry["origin"]) is not None:
                origin = origins[origin] if version > 2 else Origin.from_dict(origin)
            directions[entry["name"]] = Direction(entry["site"], vectors[str(index)], origin)
        return directions
    except (json.JSONDecodeError, LookupError, TypeError) as error:
        raise CredmechError(f"{path} is damaged: its header cannot be read. {_ADVICE}") from error
