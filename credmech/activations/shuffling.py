"""Shuffled batches from more rows than fit in memory."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

Indices = Int[np.ndarray, " row"]
Read = Callable[[Indices], Float[Tensor, "row *d"]]

# Rows are read in runs of BLOCK neighbours from all over the data, which disks are good at, and
# mixed within a window of BLOCK batches, so that a batch gets about one row of each run.
BLOCK = 16
WINDOW_BYTES = 2**27


def prompt_of(starts: Int[np.ndarray, " prompt_plus_1"], rows: Indices) -> Indices:
    """The prompt that each row belongs to, given each prompt's first row and the total."""
    return np.searchsorted(starts, rows, side="right") - 1


def shuffled_batches(
    read: Read,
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
    row_bytes = read(np.zeros(1, dtype=np.int64)).nbytes
    window = max(min(BLOCK * batch_size, WINDOW_BYTES // row_bytes) // BLOCK, 1)
    n_rows, to_skip = int(starts[-1]), skip * batch_size
    pieces: list[Tensor] = []
    missing = batch_size
    for epoch in itertools.count() if epochs is None else range(epochs):
        random = np.random.default_rng([seed, epoch])
        blocks = random.permutation(-(-n_rows // BLOCK))
        for chosen in np.array_split(blocks, -(-len(blocks) // window)):
            rows = (np.sort(chosen)[:, None] * BLOCK + np.arange(BLOCK)).ravel()
            rows = rows[rows < n_rows]
            rows = rows[keep[prompt_of(starts, rows)]]
            order = torch.from_numpy(random.permutation(len(rows)))[to_skip:]
            to_skip = max(to_skip - len(rows), 0)
            if not len(order):
                continue
            values = read(rows)
            while len(order):
                pieces.append(values.index_select(0, order[:missing]))
                order, missing = order[missing:], missing - len(pieces[-1])
                if not missing:
                    yield pieces[0] if len(pieces) == 1 else torch.cat(pieces)
                    pieces, missing = [], batch_size
            del values
    if pieces:
        yield torch.cat(pieces)
