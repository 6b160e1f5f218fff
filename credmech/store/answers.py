"""The model's answers to one chunk of a stage, kept so that its code can run again with no pass.

A run opens them around each `compute`, and `engine.replay` fills and reads them.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

from credmech.store.seals import Seal

if TYPE_CHECKING:
    from torch import Tensor

_STAGE_BYTES = 2**30
_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES = 2**22, 2**28


class Answers:
    """Tensors of bytes by key. Past `max_bytes`, those not asked for go first, then the largest.

    A key that is asked twice has two answers, so a chunk's first run takes nothing from here.
    """

    def __init__(self, seal: Seal, n_chunks: int = 1, is_resumed: bool = False) -> None:
        self.max_bytes = min(max(_STAGE_BYTES // n_chunks, _LEAST_CHUNK_BYTES), _MOST_CHUNK_BYTES)
        self.is_resumed = is_resumed
        self._seal, self._has_new = seal, False
        self._kept = seal.read_tensors() if seal.path.exists() else {}
        self._bytes = sum(map(len, self._kept.values()))
        self._times_asked: Counter[str] = Counter()

    def ask(self, key: str) -> "Tensor | None":
        """The saved answer, if there is one."""
        self._times_asked[key] += 1
        return self._kept.get(f"{key} {self._times_asked[key]}")

    def add(self, key: str, answer: "Tensor") -> None:
        """Keep the answer that `ask` has just lacked."""
        self._kept[f"{key} {self._times_asked[key]}"], self._has_new = answer, True
        self._bytes += len(answer)
        while self._bytes > self.max_bytes:
            self._bytes -= len(self._kept.pop(min(self._kept, key=self._worth)))

    def save(self) -> None:
        """Write the file, if there is anything new."""
        if self._has_new:
            self._seal.write_tensors(self._kept)

    def _worth(self, name: str) -> tuple[bool, int]:
        return name.partition(" ")[0] in self._times_asked, -len(self._kept[name])


current_answers: ContextVar[Answers | None] = ContextVar("current_answers", default=None)


@contextlib.contextmanager
def answering_from(answers: Answers | None, save: bool = True) -> Iterator[None]:
    """Use these in this thread. They are saved after an error too, for when that is mended."""
    token = current_answers.set(answers)
    try:
        yield
    finally:
        current_answers.reset(token)
        if answers and save:
            answers.save()
