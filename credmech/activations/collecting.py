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

from credmech.activations.corpus import Source
from credmech.activations.entries import entry_of, form_digest, pooled, prompt_digest
from credmech.activations.shard_writer import SHARD_BYTES, ShardWriter
from credmech.activations.shards import ShardIndex, tidy
from credmech.activations.store import COMMAND, FORMAT_VERSION, ActivationStore
from credmech.activations.streaming import Cached, Sites, iter_cache
from credmech.activations.values import without_outsize
from credmech.arguments import Indices, as_whole
from credmech.edits import Edit
from credmech.engine import BoundEdits, require_model
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.special_tokens import TokenInfo, token_info
from credmech.positions import At, frozen
from credmech.prompts import Prompt
from credmech.sites import Site
from credmech.store import files, processes
from credmech.store.keys import ROUNDING, ROUNDING_IN_16_BITS, Key
from credmech.store.manifest import MANIFEST_NAME, Manifest, without_names
from credmech.store.runs import Run, open_run
from credmech.store.runs.progress import progress

# The engine gets the same chunks of prompts in a resumed run, so it makes the same batches, and
# the stored numbers are the same to the last bit.
CHUNK = 64
# The share of its length by which another batch or device can move a row in fp32.
_DRIFT = 1e-4
# The setting `at` of a store that was pooled with no `at`: its means lack an outsize first token.
_POOLED_BY_DEFAULT = "None"

Chunk = tuple[int, list[Prompt]]
"""The number of its first prompt, and the prompts."""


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
    Several processes take turns at chunks of 64 prompts.

    Under your own hook or `transform`, then or now, stored rows are computed again and must agree.
    `shard_bytes` is the size at which a site begins a new file.
    """
    if pool not in (None, "mean"):
        raise CredmechError(f'pool is "mean" or None, not {pool!r}.')
    require_model(model)
    shard_bytes = as_whole(shard_bytes, "shard_bytes", 1)
    sites = model.sites(site, layers)
    names, at_is_default = [each.name for each in sites], at is None
    at = "all" if at is None else frozen(at)
    tokens = token_info(model.encoder, at)
    if at_is_default and not pool:
        tokens["at_is_default"] = True
    for each in sites:
        if each.spec.by_key:
            raise CredmechError(f"{each} is as wide as its prompt is long, so it cannot be stored.")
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
    settings = {
        "store_version": FORMAT_VERSION,
        "model": model.describe(),
        "sites": names,
        "at": _POOLED_BY_DEFAULT if pool and at_is_default else repr(at),
        "pool": pool,
        "edits": [edit.site.name for edit in edits],
    }
    settings = _as_begun(settings, Path(out))

    def cached(start: int, chunk: list[Prompt]) -> Iterator[Cached]:
        shifted = [edit.for_prompts(start, len(chunk)) for edit in edits]
        try:
            for found in iter_cache(
                model, chunk, names, at, edits=shifted, reuse=reuse, batch_size=batch_size
            ):
                yield _to_pool(found) if settings["at"] == _POOLED_BY_DEFAULT else found
        except CredmechError as error:
            if not start:
                raise
            raise CredmechError(f"Counting prompts from number {start}: {error}") from error

    # Before anything is written, so that a mistyped `at` does not claim the folder.
    (probe,) = cached(0, first[1][:1])
    if not pool:
        _require_same_positions(sites, probe)
    if pool and any(probe.first_token(name) is not None for name in names):
        warnings.warn(
            "The first token's outsize activation is pooled into these means, and weighs more in "
            "a shorter prompt's. Collect with at=slice(1, None) to leave it out.",
            stacklevel=2,
        )
    with open_run(out, COMMAND, settings) as run:
        filling = _Filling(run, model, settings["model"], Key.of(edits), tokens, pool, cached)
        chunks = itertools.chain([first], chunks)
        if filling.must_check_first():
            again, chunks = itertools.tee(chunks) if read_once else (_chunks(prompts), chunks)
            filling.check(again)
            del again  # A tee keeps all that one of its readers has not had.
        known = run.read_note("prompts") if run.has_note("prompts") else source.count()
        filling.fill(chunks, first, probe, shard_bytes, known)
    return ActivationStore(out)


class _Filling:
    """One call's work on a store. Nothing is added before what is stored is known to fit."""

    def __init__(
        self,
        run: Run,
        model: Model,
        description: Any,
        edits: Key,
        tokens: TokenInfo,
        pool: str | None,
        cached: Callable[[int, list[Prompt]], Iterator[Cached]],
    ) -> None:
        self.run, self.model, self.edits, self.pool, self.cached = run, model, edits, pool, cached
        self.tokens = tokens
        self.opaque = edits.holds_function or bool(model.opaque())
        # An older store's settings lack a part of the description.
        self.details = files.json_digest([model.details(), without_names(description)])
        self.stored = ShardIndex.read(run.folder)
        self.note = run.read_note("model") if self.stored.shards and run.has_note("model") else {}
        # Version 1 did not record what was in force.
        self.doubtful = self.opaque or self.note.get("opaque", True)
        self.doubtful |= self.note.get("details") != self.details
        if "edits" in self.note and edits.distance(Key(**self.note["edits"])) > ROUNDING:
            raise CredmechError(f"The store {run.folder} has other edits. Use another folder.")
        run.share(self.stored.shards, lambda shard: shard.check())

    def must_check_first(self) -> bool:
        """Whether the rows are in doubt, or there is a gap that other data could slip into."""
        has_gap = self.stored.first_missing < len(self.stored.prompt)
        has_gap |= any(shard.lacks_rows for shard in self.stored.shards)
        return bool(self.stored.shards) and (self.doubtful or has_gap)

    def check(self, chunks: Iterator[Chunk]) -> None:
        """Compare every stored prompt with the data, and if in doubt its rows with the model's."""
        last = self.stored.prompt[-1]
        reached = itertools.takewhile(lambda c: c[0] <= last, chunks)
        with (
            processes.apart("checking the store") as mine,
            progress("checking", int(last) + 1, "prompts") as shown,
        ):
            for start, chunk in mine(reached):
                if any(self._are_stored(start, chunk)) and self.doubtful:
                    for found in self.cached(start, chunk):
                        self._require_same_rows(start + found.index, found, slice(None))
                shown.advance(start + len(chunk) - shown.done)

    def fill(
        self,
        chunks: Iterator[Chunk],
        first: Chunk,
        probe: Cached,
        shard_bytes: int,
        count: int | None,
    ) -> None:
        """Store the prompts that are missing, of about `count`."""
        run, total = self.run, 0
        finished = run.read_note("prompts") if run.has_note("prompts") else math.inf
        self._are_stored(*first)
        # For what nothing shows, such as another version of a library. The last row depends on all.
        if not self.doubtful:
            self._require_same_rows(0, probe, slice(-1, None))
        self._write_note()
        run.once(lambda: tidy(run.folder, self.stored.shards))
        # Every process must have read the index before any adds to it.
        with processes.together("reading the store"):
            self.stored = ShardIndex.read(run.folder)

        def counted() -> Iterator[Chunk]:
            nonlocal total
            for start, chunk in chunks:
                if (total := start + len(chunk)) > finished:
                    raise self._other_data("it has fewer prompts")
                yield start, chunk

        writer = ShardWriter(run.folder, shard_bytes)
        with processes.apart("collecting") as mine, contextlib.ExitStack() as ending:
            ending.callback(writer.flush)
            shown = ending.enter_context(progress("collecting", count, "prompts"))
            for start, chunk in mine(counted()):
                done = self._are_stored(start, chunk)
                for found in () if all(done) else self.cached(start, chunk):
                    if not done[found.index]:
                        writer.add(
                            entry_of(self.model, start, chunk[found.index], found, self.pool)
                        )
                (shown.skip if all(done) else shown.advance)(start + len(chunk) - shown.done)
        if total < finished < math.inf or (self.stored.shards and self.stored.prompt[-1] >= total):
            raise self._other_data(f"it has more than {total} prompts")
        run.note("prompts", lambda: total)

    def _write_note(self) -> None:
        """Record what is in force. `rows` is for an SAE to know its data by, and never changes."""
        manifest, edits = self.run.manifest, dataclasses.asdict(self.edits)
        rows = manifest.fingerprint
        if manifest.begun_in_version > 1:
            rows = uuid.uuid4().hex if self.opaque else files.json_digest([rows, edits])
        origin, n_layers = self.model.origin.to_dict(), self.model.n_layers
        note = {"origin": origin, "n_layers": n_layers, "edits": edits, "rows": rows} | self.note
        note["n_vision_layers"] = self.model.n_vision_layers
        note["token_info"] = self.tokens
        self.run.write_note("model", note | {"opaque": self.opaque, "details": self.details})

    def _are_stored(self, start: int, chunk: list[Prompt]) -> list[bool]:
        """Whether a prompt of each number is stored; an error if it is another one."""
        places = [self.stored.find(number) for number in range(start, start + len(chunk))]
        for number, (at, prompt) in enumerate(zip(places, chunk, strict=True), start):
            if at is None:
                continue
            form = self.stored.digest[at] ^ prompt_digest(prompt)
            if form != form_digest(prompt) and (form or self.run.manifest.begun_in_version > 2):
                raise self._other_data(f"its prompt {number} is another")
        return [at is not None for at in places]

    def _require_same_rows(self, number: int, found: Cached, rows: slice) -> None:
        if (at := self.stored.find(number)) is None:
            return
        if (shard := self.stored.shards[self.stored.shard[at]]).lacks_rows:
            return
        # Nothing but the rows tells one function from another, so 16 bits get no more room.
        has_code = self.opaque or self.note.get("opaque", False)
        drift = ROUNDING_IN_16_BITS if self.model.in_low_precision and not has_code else _DRIFT
        now = pooled(found, self.pool)
        if not all(_agree(now[n][rows], self.stored.rows(at, n)[rows], drift) for n in now):
            raise CredmechError(
                f"{shard.path} holds other activations for prompt {number} than the model gives "
                "now: the tokens, hooks or edits in force differ, or draw random numbers, or 16 "
                "bits round otherwise on this machine. Use another folder."
            )

    def _other_data(self, reason: str) -> CredmechError:
        folder = self.run.folder
        return CredmechError(f"The store {folder} is of other data: {reason}. Use another folder.")


def _to_pool(found: Cached) -> Cached:
    values = {name: without_outsize(name, rows) for name, rows in found.values.items()}
    return dataclasses.replace(found, values=values)


def _agree(new: Float[Tensor, "row *d"], saved: Float[Tensor, "row *d"], drift: float) -> bool:
    new, saved = new.cpu().double(), saved.double()
    if new.shape != saved.shape:
        return False
    return bool(((new - saved).norm(dim=-1) <= drift * saved.norm(dim=-1)).all())


def _require_same_positions(sites: list[Site], found: Cached) -> None:
    """A row of a store is one position at all of its sites."""
    first, positions = sites[0], found.positions_at
    for site in sites:
        if site.in_encoder != first.in_encoder or positions[site.name] != positions[first.name]:
            raise CredmechError(
                f"{first} and {site} have different positions, so they cannot share a store's "
                'rows. Collect each into a folder of its own, or use pool="mean".'
            )


def _as_begun(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A store keeps the version that it began with, and version 1 its own words for its edits.

    Its rows show if they are these. A store of means over every token goes on as that.
    """
    saved = Manifest.read(folder).settings if (folder / MANIFEST_NAME).is_file() else {}
    if settings["at"] == _POOLED_BY_DEFAULT and saved.get("at") == repr("all"):
        settings = settings | {"at": saved["at"]}
    if saved.get("store_version") != 1:
        return settings | ({"store_version": 2} if saved.get("store_version") == 2 else {})
    same_sites = [edit["site"] for edit in saved.get("edits", [])] == settings["edits"]
    return settings | {"store_version": 1} | ({"edits": saved.get("edits")} if same_sites else {})


def _chunks(prompts: Iterable[Prompt]) -> Iterator[Chunk]:
    stream, start = iter(prompts), 0
    while chunk := list(itertools.islice(stream, CHUNK)):
        yield start, chunk
        start += len(chunk)
