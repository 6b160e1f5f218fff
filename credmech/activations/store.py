"""Activations on disk, read a few rows at a time. `collect` writes them, `open_store` reads."""

import ast
import base64
import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from credmech.activation_cache import (
    Activations,
    SiteKey,
    common_bos,
    outsize_share,
    record_share,
)
from credmech.activations.shards import BOS_CODES, ShardIndex, missing_indexes, no_boxes, shard_path
from credmech.activations.shuffling import prefetched, prompt_of, shuffled_batches
from credmech.arguments import as_index, as_index_array, as_seed, as_whole
from credmech.errors import CredmechError
from credmech.positions import at_to_json
from credmech.sites import Site
from credmech.special_tokens import TokenInfo
from credmech.store import files
from credmech.store.manifest import MANIFEST_NAME, same_settings
from credmech.store.origin import Origin
from credmech.store.runs import SavedRun, read_run

COMMAND = "collect"
FORMAT_VERSION = 3
_ROWS_AT_ONCE = 2048
_NO_INTEGERS = torch.empty(0, dtype=torch.int64)


@dataclass(frozen=True)
class StoredPrompt:
    """A stored prompt: a string for each stored token, and a `thumbnail` of its first image."""

    text: str
    tokens: list[str]
    image_paths: list[str]
    thumbnail: Image.Image | None
    other_thumbnails: list[Image.Image] = field(default_factory=list)


class ActivationStore(Activations):
    """A mapping from site to `[row, d]`, like `cache`'s, that loads only what is asked for.

    Rows are in the order of the prompts, then of the positions: those of prompt `i` run from
    `starts[i]` to `starts[i + 1]`. `store[name]` loads a whole site; `read`, `mean` and `batches`
    work on stores larger than memory. `where` loads the prompts that it selects.
    """

    digest_tag = "ActivationStore"

    def __init__(self, folder: files.PathLike) -> None:
        runs = [read_run(path) for path in _store_folders(Path(folder))]
        indexes = [_complete_index(run) for run in runs]
        notes = [run.read_note("model") for run in runs]
        self.folder, self.settings = Path(folder).absolute(), runs[0].settings
        self._index = index = indexes[0]
        self._indexes: dict[str, ShardIndex] = {}
        for run, site_index in zip(runs, indexes, strict=True):
            if site_index is not index and not same_settings(
                _row_identity(run, site_index), _row_identity(runs[0], index)
            ):
                raise CredmechError(
                    f"{runs[0].folder} and {run.folder} are stores of different rows. Open one."
                )
            self._indexes |= dict.fromkeys(run.settings["sites"], site_index)
        self.settings = self.settings | {"sites": list(self._indexes)}
        self.starts = np.concatenate([[0], index.length.cumsum()])
        self.groups, self.digests = index.group, index.digest
        self.n_prompts, self.n_rows = len(index.prompt), int(self.starts[-1])
        row_ids = [
            note.get("rows", run.manifest.fingerprint)
            for run, note in zip(runs, notes, strict=True)
        ]
        self.fingerprint = files.json_digest([*row_ids, index.digest])
        # The base class's mapping holds each site's row shape in place of its values.
        shapes = {name: self._indexes[name].shards[0].row_shape(name) for name in self._indexes}
        super().__init__(
            shapes, Origin.from_dict(notes[0]["origin"]), notes[0]["n_layers"],
            n_vision_layers=notes[0].get("n_vision_layers", 0), bos=_bos(index),
            token_info=notes[0].get("token_info", _legacy_token_info(self.settings.get("at", ""))),
        )  # fmt: skip

    def __getitem__(self, key: SiteKey) -> Float[Tensor, "row *d"]:
        return self.read(key, np.arange(self.n_rows))

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str | Site | tuple) and self._name(key) in self._values

    def __repr__(self) -> str:
        return f"ActivationStore({self.n_rows} rows of {self.n_prompts} prompts: {self._summary()})"

    def content(self) -> str:
        """The fingerprint, which stands for the store in a digest so that no rows are read."""
        return self.fingerprint

    def read(self, key: SiteKey, rows: ArrayLike) -> Float[Tensor, "row *d"]:
        """The rows with these numbers at one site, in float32."""
        return self.read_stored(key, rows).float()

    def read_stored(self, key: SiteKey, rows: ArrayLike) -> Float[Tensor, "row *d"]:
        """`read` in the dtype that the rows are stored in, which is 16 bits for a 16-bit model."""
        shape = super().__getitem__(key)
        return self._gather(self._name(key), rows, torch.empty(0, *shape))

    def by_prompt(self, key: SiteKey) -> Iterator[Float[Tensor, "position *d"]]:
        """Each prompt's rows at one site, in order, with a few prompts in memory at a time."""
        step = max(_ROWS_AT_ONCE // int(self._index.length.max()), 1)
        for first in range(0, self.n_prompts, step):
            starts = self.starts[first : first + step + 1]
            rows = self.read(key, np.arange(starts[0], starts[-1]))
            yield from rows.split(np.diff(starts).tolist())

    def mean(self, name: SiteKey) -> Float[Tensor, "*d"]:
        """The mean over prompts at one site. Each prompt counts once, however long it is."""
        total = torch.zeros(super().__getitem__(name), dtype=torch.float64)
        for start in range(0, self.n_rows, _ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_AT_ONCE, self.n_rows))
            weights = torch.from_numpy(1 / self._index.length[prompt_of(self.starts, rows)])
            total += torch.tensordot(weights, self.read(name, rows).double(), dims=1)
        return (total / self.n_prompts).float()

    def first_token(self, name: SiteKey) -> Float[Tensor, "*d"] | float:
        """What the prompts' first tokens add to a site's `mean`, where they are outsize."""
        if self.n_rows == self.n_prompts or len(super().__getitem__(name)) > 1:
            return 0.0
        first_positions = self.provenance(self.starts[:-1])["position"].tolist()
        if 0 not in first_positions:
            return 0.0
        share_of = partial(outsize_share, self._name(name))
        shares = map(share_of, self.by_prompt(name), first_positions)
        return sum(share for share in shares if share is not None) / self.n_prompts

    def batches(
        self, key: SiteKey, batch_size: int, *, seed: int = 0, epochs: int | None = 1
    ) -> Iterator[Float[Tensor, "batch *d"]]:
        """Shuffled batches that hold each row once an epoch; `epochs=None` never ends."""
        batch_size, seed = as_whole(batch_size, "batch_size", 1), as_seed(seed)
        epochs = None if epochs is None else as_whole(epochs, "epochs", 0)
        keep = np.ones(self.n_prompts, dtype=bool)
        read = partial(self.read_stored, key)
        batches = shuffled_batches(read, self.starts, keep, batch_size, seed=seed, epochs=epochs)
        return (batch.float() for batch in prefetched(batches))

    def provenance(self, rows: ArrayLike | None = None) -> pd.DataFrame:
        """The `prompt`, `position` and `token_id` of those rows, or of all; -1 in a pooled row.

        In the image encoder, a position is a patch's index, and has the token id -1.
        """
        numbers = np.arange(self.n_rows) if rows is None else self._row_numbers(rows)
        table = {
            name: self._gather(name, numbers, _NO_INTEGERS).numpy()
            for name in ("position", "token_id")
        }
        return pd.DataFrame({"prompt": prompt_of(self.starts, numbers), **table}, index=numbers)

    def prompt(self, index: int) -> StoredPrompt:
        """The text, tokens and pictures of one prompt."""
        index = as_index(index, "index", self.n_prompts)
        record = self._index.shards[self._index.shard[index]].record(int(self._index.slot[index]))
        jpegs = [record.pop("thumbnail"), *record.pop("other_thumbnails", [])]
        pictures: list[Image.Image] = [
            Image.open(io.BytesIO(base64.b64decode(jpeg))) for jpeg in jpegs if jpeg
        ]
        first = pictures[0] if pictures else None
        return StoredPrompt(**record, thumbnail=first, other_thumbnails=pictures[1:])

    def positions(self, index: int) -> Int[Tensor, " row"]:
        """The positions of one prompt's rows."""
        return self._index.rows(as_index(index, "index", self.n_prompts), "position")

    def boxes(self, index: int) -> Float[Tensor, "row 5"]:
        """Each row's (image index, left, top, right, bottom), as fractions of that image's size.

        They are -1 and NaN for text, and in a store from before version 3.
        """
        index = as_index(index, "index", self.n_prompts)
        if self._index.shards[self._index.shard[index]].has("box"):
            return self._index.rows(index, "box")
        return no_boxes(int(self._index.length[index]))

    def save(self, path: files.PathLike) -> None:
        """Raise, since a store is on disk already. What `where` selects can be saved."""
        raise CredmechError(
            f"This store is saved already: open_store({str(self.folder)!r}) opens it. For one file "
            "with some of its prompts, use store.where(mask).save(path)."
        )

    def _fields(self) -> dict[str, Any]:
        return {"fingerprint": self.fingerprint, "labels": self.labels}

    def _count(self) -> int:
        return self.n_prompts

    def _select(self, kept: Int[np.ndarray, " prompt"]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        rows = np.concatenate([np.arange(*self.starts[index : index + 2]) for index in kept])
        if self.n_rows == self.n_prompts:
            return {name: self.read(name, rows) for name in self}, {}
        lengths = self._index.length[kept].tolist()
        values = {name: list(self.read(name, rows).split(lengths)) for name in self}
        first_positions = self.provenance(self.starts[kept])["position"].tolist()
        first_tokens: dict[str, Tensor] = {}
        for name, prompts in values.items():
            shares = map(partial(outsize_share, name), prompts, first_positions)
            for index, share in enumerate(shares):
                record_share(first_tokens, name, index, len(kept), share)
        return values, first_tokens

    def _tokens_of(self, kept: Int[np.ndarray, " prompt"]) -> list[Tensor] | None:
        if self.n_rows == self.n_prompts:
            return None
        return [torch.stack([self.positions(n), self._index.rows(n, "token_id")]) for n in kept]

    def _row_numbers(self, rows: ArrayLike) -> Int[np.ndarray, " row"]:
        return as_index_array(rows, "rows", self.n_rows, from_end=False)

    def _gather(self, name: str, numbers: ArrayLike, empty: Tensor) -> Tensor:
        rows = self._row_numbers(numbers)
        if not len(rows):
            return empty
        prompts = prompt_of(self.starts, rows)
        within = rows - self.starts[prompts]
        return self._indexes.get(name, self._index).gather(name, prompts, within)


def open_store(folder: files.PathLike) -> ActivationStore:
    """Open a finished store. It needs no model.

    A folder of stores with the same rows at other sites, as `train_layers` fills, opens as one.
    """
    return ActivationStore(folder)


def _store_folders(folder: Path) -> list[Path]:
    manifests = [] if (folder / MANIFEST_NAME).exists() else folder.glob(f"*/{MANIFEST_NAME}")
    return sorted(path.parent for path in manifests) or [folder]


def _complete_index(run: SavedRun) -> ShardIndex:
    folder = run.folder.absolute()
    if run.command != COMMAND:
        raise CredmechError(f"{run.folder} is a run of {run.command!r}, not an activation store.")
    if (version := run.settings["store_version"]) > FORMAT_VERSION:
        raise CredmechError(
            f"{run.folder} has store version {version}, and this credmech reads up to "
            f"{FORMAT_VERSION}. Upgrade credmech to use it."
        )
    index = ShardIndex.read(folder)
    total = run.read_note("prompts") if run.has_note("prompts") else None
    if total is None or not np.array_equal(index.prompt, np.arange(total)):
        missing = [*missing_indexes(folder), shard_path(folder, index.first_missing)][0]
        if total is None:
            missing = folder / "notes" / "prompts.json"
        raise CredmechError(
            f"The store {run.folder} is unfinished or has lost a shard: it holds "
            f"{len(index.prompt)} prompts, and lacks {missing}. Collect again into the same "
            "folder to complete it."
        )
    return index


def _row_identity(run: SavedRun, index: ShardIndex) -> dict[str, Any]:
    """What must agree for two stores to hold the same rows at different sites."""
    note, settings = run.read_note("model"), run.settings
    in_encoder = Site.parse(settings["sites"][0]).in_encoder
    id_if_user_code = note.get("opaque") and run.manifest.id
    compared = {name: settings[name] for name in ("model", "at", "pool")}
    edits = settings["edits"] and note.get("edits", run.manifest.id)
    rest = files.json_digest([edits, id_if_user_code, in_encoder, index.digest, index.length])
    return compared | {"rest": rest}


def _legacy_token_info(at_repr: str) -> TokenInfo:
    """Recover `at` from its repr, for a store that recorded no token info."""
    at = None
    with suppress(ValueError, SyntaxError):
        value = ast.literal_eval(at_repr.removeprefix("slice"))
        at = at_to_json(slice(*value) if at_repr.startswith("slice") else value)
    return TokenInfo(at=at, special_ids=[], image_id=None)


def _bos(index: ShardIndex) -> bool | None:
    if not all(shard.has("bos") for shard in index.shards):
        return None
    codes = {code for shard in index.shards for code in shard.read("bos").unique().tolist()}
    return common_bos(bos for bos, code in BOS_CODES.items() if code in codes)
