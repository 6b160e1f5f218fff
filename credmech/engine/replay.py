"""In a run folder, answer rows from the outcomes that the same rows had on the same model.

The rows of one `run` are saved and served together. In 16 bits a row's rounding depends on its
batch, so an edited row must never be set beside a baseline from another call.
"""

import dataclasses
import json
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
import xxhash
from jaxtyping import UInt8
from torch import Tensor

from credmech.engine.reader import LensRow, Reader
from credmech.engine.rows import Decoding, Outcome, Placed, Row, Tap
from credmech.engine.shortcuts import Shortcut, Use
from credmech.errors import CredmechError
from credmech.model.encoded import Encoded
from credmech.model.identity import weights_digest
from credmech.readings import Reading
from credmech.store.answers import current_answers
from credmech.store.digests import FUNCTION, digest, parts, tag_of
from credmech.store.seals import checksum

_LENGTH_BYTES = 8


class Replaying(Reader):
    """Outside a run's `compute`, and wherever a user's code takes part, it is a plain `Reader`."""

    def run(self, rows: Sequence[Row]) -> list[Outcome]:
        answers = current_answers.get()
        if answers is None or self.opaque.anywhere or (asked := rows_digest(rows)) is None:
            return super().run(rows)
        key = digest([self._model_digest, asked])[:32]
        if (saved := answers.ask(key)) is not None:
            return _unpacked(saved)
        outcomes = super().run(rows)
        tensors = [t for each in outcomes for t in (each.value, *each.taps, *each.gradients)]
        if sum(tensor.nbytes for tensor in tensors) < answers.max_bytes:
            answers.add(key, _packed(outcomes, tensors))
        return outcomes

    @cached_property
    def _model_digest(self) -> list[str]:
        """Taken for each engine, since a `compute` may change weights between its calls."""
        return [weights_digest(self.model.hf), self.model.details()]


class _NotData(Exception):
    pass


def rows_digest(rows: Sequence[Row]) -> str | None:
    """Of their token ids, pixels, edits and reads; None if any of those holds a function."""
    # Rows share prompts, operations and tensors. Each is held here, so that its id stays its own.
    known: dict[int, tuple[Any, str]] = {}

    def spelled(value: Any) -> str:
        if value is None or isinstance(value, int | float | str):
            return str(value)
        if id(value) not in known:
            text = checksum(value) if isinstance(value, Tensor) else joined(value)
            known[id(value)] = value, xxhash.xxh3_128_hexdigest(text.encode())
        return known[id(value)][1]

    def joined(value: Any) -> str:
        if isinstance(value, list | tuple | range):
            return ",".join(map(spelled, value))
        return ";".join(map(spelled, _content(value)))

    try:
        return spelled(rows)
    except (_NotData, CredmechError):  # The second is for a value with no digest.
        return None


def _content(value: Any) -> Sequence[Any]:
    """The parts of a row, or of anything within one, that can change its outcome."""
    if isinstance(value, Encoded):
        return value.ids, value.per_token, value.visual
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(reading := getattr(value, "__self__", None), Reading) and value == reading.score:
        return _fields(reading)
    if isinstance(value, Row | Placed | Tap | Decoding):
        return [isinstance(value, LensRow), *_fields(value)]
    if callable(value):  # An operation or a reduction.
        if (tag := tag_of(value)) is None:
            raise _NotData
        return [tag, *_fields(value)]
    if any(part is FUNCTION for part in parts(value)):
        raise _NotData
    return [digest(value)]


def _fields(value: Any) -> list[Any]:
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return [getattr(value, field.name) for field in fields if field.init]


def _packed(outcomes: Sequence[Outcome], tensors: Sequence[Tensor]) -> UInt8[Tensor, " byte"]:
    """The length of a header, that header as compressed JSON, and the tensors' bytes."""
    layout = [(str(tensor.dtype).removeprefix("torch."), tensor.shape) for tensor in tensors]
    rows = [(o.length, sorted(o.shortcuts), len(o.taps), len(o.gradients)) for o in outcomes]
    header = zlib.compress(json.dumps([rows, layout]).encode())
    start = bytearray(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
    flat = (t.detach().cpu().contiguous().as_strided([t.numel()], [1]) for t in tensors)
    data = [tensor.view(torch.uint8) for tensor in flat if len(tensor)]
    return torch.cat([torch.frombuffer(start, dtype=torch.uint8), *data])


def _unpacked(saved: UInt8[Tensor, " byte"]) -> list[Outcome]:
    at = _LENGTH_BYTES + int.from_bytes(saved[:_LENGTH_BYTES].numpy().tobytes(), "little")
    rows, layout = json.loads(zlib.decompress(saved[_LENGTH_BYTES:at].numpy().tobytes()))
    tensors = []
    for dtype, shape in layout:
        tensors.append(tensor := torch.empty(shape, dtype=getattr(torch, dtype), device="cpu"))
        if tensor.nbytes:
            tensor.view(-1).view(torch.uint8).copy_(saved[at : at + tensor.nbytes])
        at += tensor.nbytes
    waiting, outcomes = iter(tensors), []
    for length, shortcuts, n_taps, n_gradients in rows:
        uses = {Use(shortcut) for shortcut in Shortcut if shortcut in shortcuts}
        value, *rest = (next(waiting) for _ in range(1 + n_taps + n_gradients))
        outcomes.append(Outcome(length, uses, value, rest[:n_taps], rest[n_taps:]))
    return outcomes
