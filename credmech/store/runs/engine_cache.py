"""Cache the engine's results for one chunk of a stage, so that a resume needs no forward pass.

A run opens a cache around each `compute`, and `engine.replay` fills and reads it.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

from credmech.store import processes
from credmech.store.seals import Seal

if TYPE_CHECKING:
    from torch import Tensor

_STAGE_BYTES = 2**30
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 2**22, 2**28


class EngineCache:
    """Named tensors by key. Past `max_bytes`, unused results are evicted, then the largest.

    The nth identical call gets the nth saved result, so a chunk's first run gets none.
    """

    def __init__(self, seal: Seal, n_chunks: int = 1, is_resumed: bool = False) -> None:
        self.max_bytes = min(max(_STAGE_BYTES // n_chunks, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES)
        self.is_resumed = is_resumed
        self._seal, self._has_new = seal, False
        self._results: dict[str, dict[str, Tensor]] = {}
        for path, tensor in (seal.read_tensors() if seal.path.exists() else {}).items():
            call, name = path.split("/")
            self._results.setdefault(call, {})[name] = tensor
        self._bytes = sum(map(_nbytes, self._results.values()))
        self._n_calls: Counter[str] = Counter()

    def next_result(self, key: str) -> dict[str, "Tensor"] | None:
        """Count a call, and return its saved result if there is one."""
        self._n_calls[key] += 1
        return self._results.get(f"{key} {self._n_calls[key]}")

    def add(self, key: str, result: dict[str, "Tensor"]) -> None:
        """Keep the result of the latest call with that key."""
        self._results[f"{key} {self._n_calls[key]}"], self._has_new = result, True
        self._bytes += _nbytes(result)
        while self._bytes > self.max_bytes:
            self._bytes -= _nbytes(self._results.pop(min(self._results, key=self._priority)))

    def save(self) -> None:
        """Write the file, if there is anything new."""
        if self._has_new:
            tensors: dict[str, Tensor] = {}
            for call, result in self._results.items():
                tensors |= {f"{call}/{name}": tensor for name, tensor in result.items()}
            self._seal.write_tensors(tensors)

    def _priority(self, call: str) -> tuple[bool, int]:
        return call.partition(" ")[0] in self._n_calls, -_nbytes(self._results[call])


def _nbytes(result: dict[str, "Tensor"]) -> int:
    return sum(tensor.nbytes for tensor in result.values())


current_cache: ContextVar[EngineCache | None] = ContextVar("current_cache", default=None)


@contextlib.contextmanager
def using_cache(cache: EngineCache | None, save: bool = True) -> Iterator[None]:
    """Make `cache` this thread's. It is saved after an error too, for the next attempt."""
    token = current_cache.set(cache)
    try:
        yield
    finally:
        current_cache.reset(token)
        if cache and save and processes.is_writer():
            cache.save()
