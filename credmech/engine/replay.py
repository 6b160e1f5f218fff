"""Save the engine's outcomes in a run folder, so that a resumed run need not call the model.

The rows of one `run` are saved and served together. In 16 bits a row's rounding depends on its
batch, so an edited row must never be set beside a baseline from another call.
"""

import dataclasses
import json
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import torch
import xxhash
from torch import Tensor

from credmech.engine.engine import Engine
from credmech.engine.rows import LensRow, Row, RowOutcome
from credmech.engine.shortcuts import Shortcut, Use
from credmech.errors import CredmechError
from credmech.model.identity import weights_digest
from credmech.readouts.readings import ChoiceReading, Reading
from credmech.store.digests import FUNCTION, digest, parts, tag_of
from credmech.store.runs.engine_cache import current_cache
from credmech.store.seals import checksum
from credmech.transfers import CPU, move_together


class Replay:
    """One engine's saved outcomes. Outside a run's `compute`, or under a user's hooks, none."""

    def __init__(self, engine: Engine) -> None:
        self._model = engine.model
        self._cache = None if engine.opaque.anywhere else current_cache.get()

    def key(self, rows: Sequence[Row]) -> str | None:
        """What these rows' outcomes are saved under, or None if they cannot be saved."""
        if self._cache is None or (content := rows_digest(rows)) is None:
            return None
        return digest([self._model_digest, content])[:32]

    def load(self, key: str | None) -> list[RowOutcome] | None:
        """The outcomes that were saved under a key, if any."""
        if self._cache is None or key is None:
            return None
        saved = self._cache.next_result(key)
        return None if saved is None else _unpacked(saved)

    def save(self, key: str | None, outcomes: Sequence[RowOutcome]) -> None:
        """Keep outcomes for a resumed run, unless they are too large."""
        if self._cache is None or key is None:
            return
        # A later digest would fetch each slice of a `DeviceTap` on its own.
        taps = iter(move_together([tap for outcome in outcomes for tap in outcome.taps], CPU))
        for outcome in outcomes:
            outcome.taps = list(islice(taps, len(outcome.taps)))
        size = sum(tensor.nbytes for outcome in outcomes for tensor in _tensors(outcome))
        if size < self._cache.max_bytes:
            self._cache.add(key, _packed(outcomes))

    @cached_property
    def _model_digest(self) -> list[str]:
        """Taken for each engine, since a `compute` may change weights between its calls."""
        return [weights_digest(self._model.hf), self._model.details()]


class _NotData(Exception):
    pass


def rows_digest(rows: Sequence[Row]) -> str | None:
    """Of their token ids, pixels, edits and reads; None if any of those holds a function."""
    # Rows share prompts, operations and tensors. Each is held here, so that its id stays its own.
    known: dict[int, tuple[Any, str]] = {}

    def as_text(value: Any) -> str:
        if value is None or isinstance(value, int | float | str):
            return str(value)
        if id(value) not in known:
            text = checksum(value) if isinstance(value, Tensor) else joined(value)
            known[id(value)] = value, xxhash.xxh3_128_hexdigest(text.encode())
        return known[id(value)][1]

    def joined(value: Any) -> str:
        if isinstance(value, list | tuple | range):
            return ",".join(map(as_text, value))
        return ";".join(map(as_text, _content(value)))

    try:
        return as_text([rows, [isinstance(row, LensRow) for row in rows]])
    except (_NotData, CredmechError):  # The second is for a value with no digest.
        return None


def _content(value: Any) -> Sequence[Any]:
    """One level of what `digests.parts` takes apart, which would hash shared tensors each time."""
    if getattr(value, "__func__", None) in (Reading.score, ChoiceReading.score):
        return [value.__self__]
    if (tag := tag_of(value)) and hasattr(value, "content"):
        return tag, value.content()
    if tag:
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        return [tag, *(getattr(value, field.name) for field in fields if field.init)]
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, frozenset):
        return sorted(value)
    if callable(value) or any(part is FUNCTION for part in parts(value)):
        raise _NotData
    return [digest(value)]


def _packed(outcomes: Sequence[RowOutcome]) -> dict[str, Tensor]:
    """One flat tensor for each dtype, and their `layout` as compressed JSON.

    A named tensor for each row would take four times as long to write.
    """
    pieces: dict[str, list[Tensor]] = defaultdict(list)
    sizes: Counter[str] = Counter()

    def stored(tensor: Tensor) -> tuple[str, int, torch.Size]:
        start = sizes[dtype := str(tensor.dtype)]
        pieces[dtype].append(tensor.detach().cpu().flatten())
        sizes[dtype] += tensor.numel()
        return dtype, start, tensor.shape

    rows = [
        (o.length, sorted(o.shortcuts), len(o.taps), [*map(stored, _tensors(o))]) for o in outcomes
    ]
    layout = bytearray(zlib.compress(json.dumps(rows).encode(), level=1))
    flat = {dtype: torch.cat(tensors) for dtype, tensors in pieces.items()}
    return flat | {"layout": torch.frombuffer(layout, dtype=torch.uint8)}


def _unpacked(saved: Mapping[str, Tensor]) -> list[RowOutcome]:
    rows, outcomes = json.loads(zlib.decompress(saved["layout"].numpy().data)), []
    for length, shortcuts, n_taps, places in rows:
        uses = {Use(shortcut) for shortcut in Shortcut if shortcut in shortcuts}
        value, *rest = (
            saved[dtype][start : start + math.prod(shape)].view(shape).clone()
            for dtype, start, shape in places
        )
        outcomes.append(RowOutcome(length, uses, value, rest[:n_taps], rest[n_taps:]))
    return outcomes


def _tensors(outcome: RowOutcome) -> list[Tensor]:
    return [outcome.value, *outcome.taps, *outcome.gradients]
