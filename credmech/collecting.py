"""Fill an activation store on disk, in one pass over the data."""

import base64
import contextlib
import dataclasses
import hashlib
import io
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from tqdm.auto import tqdm

from credmech.edits import Edit
from credmech.engine import BoundEdits
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.positions import At
from credmech.prompts import Prompt, image_digest, open_image
from credmech.sources import Source
from credmech.store import files, processes
from credmech.store.activations import COMMAND, FORMAT_VERSION, ActivationStore
from credmech.store.activations_shards import SHARD_BYTES, Entry, ShardIndex, ShardWriter
from credmech.store.runs import Run, open_run
from credmech.streaming import Cached, Layers, Sites, iter_cache

# The engine gets the same chunks of prompts in a resumed run, so it makes the same batches, and
# the stored numbers are the same to the last bit.
CHUNK = 64
THUMBNAIL_SIDE = 256


def collect(
    model: Model,
    data: Source | str | os.PathLike[str] | Iterable[Any],
    site: Sites = "resid_post",
    *,
    out: files.PathLike,
    at: At = "all",
    layers: Layers = None,
    pool: Literal["mean"] | None = None,
    edits: Edit | Iterable[Edit] = (),
    reuse: bool = True,
    batch_size: int | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> ActivationStore:
    """Run `data` through the model and keep the activations in the folder `out`.

    `data` is a `Source` or anything that one takes; a str is a path. The other arguments
    mean what they do in `cache`, but `at` is `"all"` by default. The same call resumes
    a store that was stopped, and only checks one that is finished. Another model, other settings
    or other prompts are refused. Several processes take turns at chunks of 64 prompts.
    """
    if pool not in (None, "mean"):
        raise CredmechError(f'pool is "mean" or None, not {pool!r}.')
    names = [each.name for each in model.sites(site, layers)]
    edits = [edits] if isinstance(edits, Edit) else list(edits)
    prompts: Iterable[Prompt] = data if isinstance(data, Source) else Source(data)
    if any(not isinstance(edit, Edit) or edit.prompts is not None for edit in edits):
        prompts = list(prompts)
        BoundEdits(model, edits, len(prompts))
    chunks = _chunks(prompts)
    first = next(chunks, None)
    if first is None:
        raise CredmechError("The data holds no prompts.")

    def cached(start: int, chunk: list[Prompt]) -> Iterator[Cached]:
        shifted = [edit.for_prompts(start, len(chunk)) for edit in edits]
        try:
            yield from iter_cache(
                model, chunk, names, at, edits=shifted, reuse=reuse, batch_size=batch_size
            )
        except CredmechError as error:
            if not start:
                raise
            raise CredmechError(f"Counting prompts from number {start}: {error}") from error

    # Before anything is written, so that a mistyped `at` does not claim the folder.
    (probe,) = cached(0, first[1][:1])
    for name in names:
        if name.endswith(("pattern", "attn_scores")):
            raise CredmechError(f"{name} is as wide as its prompt is long, so it cannot be stored.")
    settings = {
        "store_version": FORMAT_VERSION,
        "model": model.describe(),
        "sites": names,
        "at": repr(at),
        "pool": pool,
        "edits": [_describe_edit(edit) for edit in edits],
    }
    with open_run(out, COMMAND, settings) as run:
        stored = ShardIndex.read(run.folder)
        _require_same_prompt(run, stored, 0, first[1][0])
        _require_same_behaviour(run, model, probe, anything_stored=bool(stored.paths))
        writer, total = ShardWriter(run.folder, shard_bytes), 0
        finished = run.read_note("prompts") if run.has_note("prompts") else math.inf
        hidden = None if run.is_main else True

        def counted() -> Iterator[tuple[int, list[Prompt]]]:
            nonlocal total
            with tqdm(desc="collecting", unit=" prompts", disable=hidden, leave=False) as progress:
                for start, chunk in itertools.chain([first], chunks):
                    if (total := start + len(chunk)) > finished:
                        raise _other_data(run, "it has fewer prompts")
                    yield start, chunk
                    progress.update(len(chunk))

        with processes.apart("collecting") as mine, contextlib.ExitStack() as ending:
            ending.callback(writer.flush)
            for start, chunk in mine(counted()):
                done = [
                    _require_same_prompt(run, stored, number, prompt)
                    for number, prompt in enumerate(chunk, start)
                ]
                for found in () if all(done) else cached(start, chunk):
                    if not done[found.index]:
                        writer.add(_entry(model, start, chunk[found.index], found, pool))
        if stored.paths and stored.prompt[-1] >= total:
            raise _other_data(run, f"it has more than {total} prompts")
        run.note("prompts", lambda: total)
    return ActivationStore(out)


def _chunks(prompts: Iterable[Prompt]) -> Iterator[tuple[int, list[Prompt]]]:
    stream, start = iter(prompts), 0
    while chunk := list(itertools.islice(stream, CHUNK)):
        yield start, chunk
        start += len(chunk)


def _entry(model: Model, start: int, prompt: Prompt, found: Cached, pool: str | None) -> Entry:
    positions, token_ids = torch.as_tensor(found.positions), torch.as_tensor(found.token_ids)
    values, tokens = found.values, [] if pool else model.spell(token_ids.tolist())
    if pool:
        positions = token_ids = torch.tensor([-1])
        values = {
            name: rows.mean(0, keepdim=True, dtype=torch.float64).float()
            for name, rows in values.items()
        }
    images, jpeg = prompt.images(), io.BytesIO()
    if images:
        picture = open_image(images[0])
        picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        picture.save(jpeg, "JPEG")
    record = {
        "text": "\n".join(prompt.texts()),
        "tokens": tokens,
        "image_paths": [os.fspath(path) for path in images if isinstance(path, str | os.PathLike)],
        "thumbnail": base64.b64encode(jpeg.getvalue()).decode(),
    }
    digest = _digest(prompt)
    # Image tokens come before the text, so prompts with the same images have rows in common.
    group = _number(_describe_images(prompt)) if images else digest
    return Entry(start + found.index, digest, group, record, positions, token_ids, values)


def _require_same_prompt(run: Run, stored: ShardIndex, number: int, prompt: Prompt) -> bool:
    """Whether a prompt of that number is stored; an error if it is another one."""
    digest = stored.find(number)
    if digest is not None and digest != _digest(prompt):
        raise _other_data(run, f"its prompt {number} is another")
    return digest is not None


def _require_same_behaviour(run: Run, model: Model, probe: Cached, anything_stored: bool) -> None:
    """Catch what no setting shows, the user's own hooks and functions, on the first prompt."""
    # The last row depends on all that came before it, and is rarely one of the huge ones.
    now = torch.cat([rows[-1].flatten()[:256] for rows in probe.values.values()]).double()
    if not anything_stored:
        note = {"origin": model.origin.to_dict(), "n_layers": model.n_layers, "probe": now}
        run.write_note("model", note)
    before = torch.tensor(run.read_note("model")["probe"], dtype=torch.float64)
    tolerance = 1e-4 if model.dtype.itemsize >= 4 else 3e-2
    if (now - before).norm() > tolerance * before.norm():
        raise CredmechError(
            f"The store {run.folder} holds other activations for the first prompt than the model "
            "gives now: the hooks or edits in force differ. Choose another folder."
        )


def _other_data(run: Run, reason: str) -> CredmechError:
    return CredmechError(f"The store {run.folder} is of other data: {reason}. Use another folder.")


def _digest(prompt: Prompt) -> int:
    messages = [
        {**message, "content": [part.get("text") for part in message["content"]]}
        for message in prompt.messages()
    ]
    return _number([messages, _describe_images(prompt), prompt.spans, prompt.chat])


def _describe_images(prompt: Prompt) -> list[str]:
    return [
        files.file_digest(image)
        if isinstance(image, str | os.PathLike)
        else image_digest([open_image(image)])
        for image in prompt.images()
    ]


def _number(value: Any) -> int:
    return int(files.json_digest(value)[:15], 16)


def _describe_edit(edit: Edit) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            return hashlib.sha256(value.float().cpu().numpy().tobytes()).hexdigest()
        if dataclasses.is_dataclass(value):
            given = (field.name for field in dataclasses.fields(value) if field.init)
            return [type(value).__name__, *(plain(getattr(value, name)) for name in given)]
        return "function" if callable(value) else repr(value)

    ops = [plain(edit.op_at(edit.site, prompt)) for prompt in range(edit.prompts or 1)]
    where = {"site": edit.site.name, "at": repr(edit.at), "layers": edit.layers}
    return {**where, "operation": files.json_digest(ops)}
