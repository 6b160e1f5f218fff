"""Shuffled batches from more rows than fit in memory."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from credmech.activations.row_files import as_bytes, from_bytes

RowNumbers = Int[np.ndarray, " row"]

# Rows are read in runs of BLOCK neighbours from all over the data, which disks are good at, and
# mixed within a window of BLOCK batches, so that a batch gets about one row of each run.
BLOCK = 16
WINDOW_BYTES = 2**27


def prompt_of(starts: Int[np.ndarray, " prompt_plus_1"], rows: RowNumbers) -> RowNumbers:
    """The prompt that each row belongs to, given each prompt's first row and the total."""
    return np.searchsorted(starts, rows, side="right") - 1


def shuffled_batches(
    read: Callable[[RowNumbers], Float[Tensor, "row *d"]],
    starts: Int[np.ndarray, " prompt_plus_1"],
    keep: Bool[np.ndarray, " prompt"],
    batch_size: int,
    *,
    seed: int,
    epochs: int | None,
    skip: int = 0,
) -> Iterator[Float[Tensor, "batch *d"]]:
    """Every row of the kept prompts once an epoch, without end if `epochs` is None.

    Batches run on from one epoch into the next, and only the very last can be short. The order
    depends on the arguments alone; `skip` passes over that many batches without reading them.
    """
    row_bytes = 4 * read(np.zeros(1, dtype=np.int64)).numel()  # The same order in any dtype.
    blocks_per_window = max(min(batch_size, WINDOW_BYTES // row_bytes // BLOCK), 1)
    n_rows, to_skip = int(starts[-1]), skip * batch_size
    pieces: list[Tensor] = []
    n_missing = batch_size
    for epoch in itertools.count() if epochs is None else range(epochs):
        rng = np.random.default_rng([seed, epoch])
        blocks = rng.permutation(-(-n_rows // BLOCK))
        for window_blocks in np.array_split(blocks, -(-len(blocks) // blocks_per_window)):
            rows = (np.sort(window_blocks)[:, None] * BLOCK + np.arange(BLOCK)).ravel()
            rows = rows[rows < n_rows]
            rows = rows[keep[prompt_of(starts, rows)]]
            order = rng.permutation(len(rows))[to_skip:]
            to_skip = max(to_skip - len(rows), 0)
            if not len(order):
                continue
            values = read(rows)
            while len(order):
                data = as_bytes(values).take(order[:n_missing], axis=0)
                pieces.append(from_bytes(data, values.dtype, values.shape[1:]))
                order, n_missing = order[n_missing:], n_missing - len(pieces[-1])
                if not n_missing:
                    yield pieces[0] if len(pieces) == 1 else torch.cat(pieces)
                    pieces, n_missing = [], batch_size
            del values
    if pieces:
        yield torch.cat(pieces)


def prefetched(batches: Iterator[Tensor]) -> Generator[Tensor, None, None]:
    """The same batches, read about a window ahead by another thread. It stops when closed."""
    if (batch := next(batches, None)) is None:
        return
    count = min(max(WINDOW_BYTES // batch.nbytes, 2), BLOCK)
    reader = ThreadPoolExecutor(1, "credmech-prefetch")
    try:
        ahead = deque(reader.submit(next, batches, None) for _ in range(count))
        while batch is not None:
            yield batch
            ahead.append(reader.submit(next, batches, None))
            batch = ahead.popleft().result()
    finally:
        reader.shutdown(cancel_futures=True)
