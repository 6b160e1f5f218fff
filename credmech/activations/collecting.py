"""Fill an activation store on disk, in one pass over the data."""

import contextlib
import dataclasses
import itertools
import math
import os
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from jaxtyping import Float
from torch import Tensor

from credmech.activation_cache import without_outsize
from credmech.activations.corpus import Source
from credmech.activations.entries import entry_of, matches_digest, rows_to_store
from credmech.activations.shard_writer import SHARD_BYTES, ShardWriter
from credmech.activations.shards import ShardIndex, remove_incomplete
from credmech.activations.store import COMMAND, FORMAT_VERSION, ActivationStore
from credmech.activations.streaming import Cached, Sites, iter_cache
from credmech.arguments import Indices, as_whole
from credmech.edits import Edit
from credmech.engine import BoundEdits, require_model
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.positions import At, as_at
from credmech.prompts import Prompt
from credmech.sites import Site
from credmech.special_tokens import TokenInfo, token_info
from credmech.store import files, processes
from credmech.store.keys import ROUNDING, ROUNDING_IN_16_BITS, Key
from credmech.store.manifest import MANIFEST_NAME, Manifest, without_names
from credmech.store.runs import Run, open_run
from credmech.store.runs.progress import progress

# The engine gets the same chunks of prompts in a resumed run, so it makes the same batches, and
# the stored numbers are the same to the last bit.
CHUNK = 64
# The relative error that another batch or device can cause in a row.
_FP32_TOLERANCE = 1e-4
# What is recorded as `at` for `pool` with no `at`. Such means leave out an outsize first token.
_POOLED_BY_DEFAULT = "None"

PromptChunk = tuple[int, list[Prompt]]
"""The number of a chunk's first prompt, and its prompts."""


def collect(
    model: Model,
    data: Source | str | os.PathLike[str] | Iterable[Any],
    site: Sites = "resid_post",
    *,
    out: files.PathLike,
    at: At | None = None,
    layers: Indices = None,
    pool: Literal["mean"] | None = None,
    edits: Edit | Iterable[Edit] = (),
    reuse: bool = True,
    batch_size: int | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> ActivationStore:
    """Run `data` through the model and keep the activations in the folder `out`.

    `data` is a `Source` or anything that one takes; a str is a path. The other arguments
    mean what they do in `cache`. With no `at`, every token is stored, but pooled means and fitted
    directions leave out an outsize first token. The same call resumes a store that was stopped, and
    only checks one that is finished. Another model, other settings or other prompts are refused.
    Several processes take turns at chunks of 64 prompts, unless they share a sharded model.

    Under your own hook or `transform`, then or now, stored rows are computed again and must agree.
    `shard_bytes` is the size at which a site begins a new file.
    """
    if pool not in (None, "mean"):
        raise CredmechError(f'pool is "mean" or None, not {pool!r}.')
    require_model(model)
    shard_bytes = as_whole(shard_bytes, "shard_bytes", 1)
    sites = model.sites(site, layers)
    names, at_is_default = [site.name for site in sites], at is None
    at = "all" if at is None else as_at(at)
    tokens = token_info(model.prompt_encoder, at)
    if at_is_default and not pool:
        tokens["at_is_default"] = True
    if patterns := [site for site in sites if site.spec.by_key]:
        raise CredmechError(f"{patterns[0]} varies in width with its prompt, and cannot be stored.")
    edits = [edits] if isinstance(edits, Edit) else list(edits)
    source = data if isinstance(data, Source) else Source(data)
    prompts: Iterable[Prompt] = source
    if any(not isinstance(edit, Edit) or edit.prompts is not None for edit in edits):
        prompts = list(prompts)
        BoundEdits(model, edits, len(prompts))
    read_once = prompts is source and isinstance(source.data, Iterator)
    chunks = _chunks(prompts)
    first = next(chunks, None)
    if first is None:
        raise CredmechError("The data holds no prompts.")
    settings: dict[str, Any] = {
        "store_version": FORMAT_VERSION,
        "model": model.describe(),
        "sites": names,
        "at": _POOLED_BY_DEFAULT if pool and at_is_default else repr(at),
        "pool": pool,
        "edits": [edit.site.name for edit in edits],
    }
    settings = _resumed_settings(settings, Path(out))

    def compute(start: int, chunk: list[Prompt]) -> Iterator[Cached]:
        shifted = [edit.for_prompts(start, len(chunk)) for edit in edits]
        try:
            for cached in iter_cache(
                model, chunk, names, at, edits=shifted, reuse=reuse, batch_size=batch_size
            ):
                if settings["at"] == _POOLED_BY_DEFAULT:
                    for name, rows in cached.values.items():
                        cached.values[name] = without_outsize(name, rows)
                yield cached
        except CredmechError as error:
            if not start:
                raise
            raise CredmechError(f"Counting prompts from number {start}: {error}") from error

    # Before anything is written, so that a mistyped `at` does not claim the folder.
    (first_cached,) = compute(0, first[1][:1])
    if not pool:
        _require_same_positions(sites, first_cached)
    if pool and any(first_cached.first_token(name) is not None for name in names):
        warnings.warn(
            "The first token's outsize activation is pooled into these means, and weighs more in "
            "a shorter prompt's. Collect with at=slice(1, None) to leave it out.",
            stacklevel=2,
        )
    with open_run(out, COMMAND, settings) as run:
        filler = _StoreFiller(run, model, settings["model"], Key.of(edits), pool, compute)
        chunks = itertools.chain([first], chunks)
        if filler.must_check_first():
            again, chunks = itertools.tee(chunks) if read_once else (_chunks(prompts), chunks)
            filler.check(again)
            del again  # A tee buffers all that one of its readers has not consumed.
        expected = run.read_note("prompts") if run.has_note("prompts") else source.count()
        filler.check_first_chunk(first, first_cached)
        filler.write_note(tokens)
        filler.fill(chunks, shard_bytes, expected)
    return ActivationStore(out)


class _StoreFiller:
    """Checks that what a store holds fits this call of `collect`, and then adds the rest."""

    def __init__(
        self,
        run: Run,
        model: Model,
        description: dict[str, Any],
        edits: Key,
        pool: str | None,
        compute: Callable[[int, list[Prompt]], Iterator[Cached]],
    ) -> None:
        self.run, self.model, self.edits, self.pool, self.compute = run, model, edits, pool, compute
        self.has_user_code = edits.holds_function or bool(model.opaque())
        # The description is part of this digest since an older store's settings lack some of it.
        self.details = files.json_digest([model.details(), without_names(description)])
        self.stored = ShardIndex.read(run.folder)
        self.note = run.read_note("model") if self.stored.shards and run.has_note("model") else {}
        # Version 1 did not record whether a user's hook or function was active.
        self.must_recompute = self.has_user_code or self.note.get("opaque", True)
        self.must_recompute |= self.note.get("details") != self.details
        if "edits" in self.note and edits.distance(Key(**self.note["edits"])) > ROUNDING:
            raise CredmechError(f"The store {run.folder} has other edits. Use another folder.")
        run.share(self.stored.shards, lambda shard: shard.check())

    def must_check_first(self) -> bool:
        """Whether stored rows must be recomputed, or other data could fill a gap between them."""
        has_gap = self.stored.first_missing < len(self.stored.prompt)
        has_gap |= any(shard.lacks_rows for shard in self.stored.shards)
        return bool(self.stored.shards) and (self.must_recompute or has_gap)

    def check(self, chunks: Iterator[PromptChunk]) -> None:
        """Compare every stored prompt with the data, and if need be its rows with the model's."""
        last = self.stored.prompt[-1]
        reached = itertools.takewhile(lambda chunk: chunk[0] <= last, chunks)
        with (
            processes.dividing_work("checking the store", uses_model=True) as for_this_process,
            progress("checking", int(last) + 1, "prompts") as bar,
        ):
            for start, chunk in for_this_process(reached):
                if any(self._which_are_stored(start, chunk)) and self.must_recompute:
                    for cached in self.compute(start, chunk):
                        self._require_same_rows(start + cached.index, cached, slice(None))
                bar.advance(start + len(chunk) - bar.done)

    def check_first_chunk(self, chunk: PromptChunk, first: Cached) -> None:
        """Catch unrecorded changes, such as a library's version, by the first prompt's last row."""
        self._which_are_stored(*chunk)
        if not self.must_recompute:
            self._require_same_rows(0, first, slice(-1, None))

    def fill(self, chunks: Iterator[PromptChunk], shard_bytes: int, expected: int | None) -> None:
        """Store the missing prompts. `expected` is their rough total, for the progress bar."""
        run, total = self.run, 0
        n_when_finished = run.read_note("prompts") if run.has_note("prompts") else math.inf
        run.once(lambda: remove_incomplete(run.folder, self.stored.shards))
        # Every process must have read the index before any adds to it.
        with processes.together("reading the store"):
            self.stored = ShardIndex.read(run.folder)

        def counted() -> Iterator[PromptChunk]:
            nonlocal total
            for start, chunk in chunks:
                if (total := start + len(chunk)) > n_when_finished:
                    raise self._other_data_error("it has fewer prompts")
                yield start, chunk

        writer = ShardWriter(run.folder, shard_bytes)
        with (
            processes.dividing_work("collecting", uses_model=True) as for_this_process,
            contextlib.ExitStack() as stack,
        ):
            stack.callback(writer.flush)
            bar = stack.enter_context(progress("collecting", expected, "prompts"))
            for start, chunk in for_this_process(counted()):
                done = self._which_are_stored(start, chunk)
                for cached in () if all(done) else self.compute(start, chunk):
                    if not done[cached.index] and processes.is_writer():
                        prompt = chunk[cached.index]
                        writer.add(entry_of(self.model, start, prompt, cached, self.pool))
                (bar.skip if all(done) else bar.advance)(start + len(chunk) - bar.done)
        if total < n_when_finished < math.inf or (self.stored.prompt >= total).any():
            raise self._other_data_error(f"it has more than {total} prompts")
        run.note("prompts", lambda: total)

    def write_note(self, tokens: TokenInfo) -> None:
        """Record the model and edits. `rows` identifies the data to an SAE, and never changes."""
        manifest, edits = self.run.manifest, dataclasses.asdict(self.edits)
        rows = manifest.fingerprint
        if manifest.begun_in_version > 1:
            rows = uuid.uuid4().hex if self.has_user_code else files.json_digest([rows, edits])
        origin, n_layers = self.model.origin.to_dict(), self.model.n_layers
        note = {"origin": origin, "n_layers": n_layers, "edits": edits, "rows": rows} | self.note
        note["n_vision_layers"] = self.model.n_vision_layers
        note["token_info"] = tokens
        self.run.write_note("model", note | {"opaque": self.has_user_code, "details": self.details})

    def _which_are_stored(self, start: int, chunk: list[Prompt]) -> list[bool]:
        """Whether each prompt is stored. Raises if another one is stored under its number."""
        is_legacy = self.run.manifest.begun_in_version <= 2
        entries = [self.stored.find(number) for number in range(start, start + len(chunk))]
        for number, (at, prompt) in enumerate(zip(entries, chunk, strict=True), start):
            if at is not None and not matches_digest(prompt, self.stored.digest[at], is_legacy):
                raise self._other_data_error(f"its prompt {number} is another")
        return [at is not None for at in entries]

    def _require_same_rows(self, number: int, cached: Cached, rows: slice) -> None:
        if (at := self.stored.find(number)) is None:
            return
        if (shard := self.stored.shards[self.stored.shard[at]]).lacks_rows:
            return
        # Only the rows can show that a user's function has changed, so then 16 bits get no slack.
        has_code = self.has_user_code or self.note.get("opaque", False)
        is_lenient = self.model.in_low_precision and not has_code
        tolerance = ROUNDING_IN_16_BITS if is_lenient else _FP32_TOLERANCE
        for name, new in rows_to_store(cached, self.pool).items():
            if not _agree(new[rows], self.stored.rows(at, name)[rows], tolerance):
                raise CredmechError(
                    f"{shard.path} holds other activations for prompt {number} than the model "
                    "gives now: the tokens, hooks or edits in force differ, or draw random "
                    "numbers, or 16 bits round differently on this machine. Use another folder."
                )

    def _other_data_error(self, reason: str) -> CredmechError:
        folder = self.run.folder
        return CredmechError(f"The store {folder} is of other data: {reason}. Use another folder.")


def _agree(new: Float[Tensor, "row *d"], saved: Float[Tensor, "row *d"], tolerance: float) -> bool:
    new, saved = new.cpu().double(), saved.double()
    if new.shape != saved.shape:
        return False
    return bool(((new - saved).norm(dim=-1) <= tolerance * saved.norm(dim=-1)).all())


def _require_same_positions(sites: list[Site], cached: Cached) -> None:
    """Raise unless the sites have the same positions, as a store's row is one position at all."""
    first, positions = sites[0], cached.positions_at
    for site in sites:
        if site.in_encoder != first.in_encoder or positions[site.name] != positions[first.name]:
            raise CredmechError(
                f"{first} and {site} have different positions, so they cannot share a store's "
                'rows. Collect each into a folder of its own, or use pool="mean".'
            )


def _resumed_settings(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The settings as an older store in `folder` recorded them, so that it can be resumed.

    Version 1 described edits differently; recomputing its rows shows whether they are these.
    """
    saved = Manifest.read(folder).settings if (folder / MANIFEST_NAME).is_file() else {}
    if settings["at"] == _POOLED_BY_DEFAULT and saved.get("at") == repr("all"):
        settings = settings | {"at": saved["at"]}
    if (version := saved.get("store_version")) in (1, 2):
        settings = settings | {"store_version": version}
    if version == 1 and [edit["site"] for edit in saved.get("edits", [])] == settings["edits"]:
        settings = settings | {"edits": saved.get("edits")}
    return settings


def _chunks(prompts: Iterable[Prompt]) -> Iterator[PromptChunk]:
    stream, start = iter(prompts), 0
    while chunk := list(itertools.islice(stream, CHUNK)):
        yield start, chunk
        start += len(chunk)
