"""Find the tokens that rows share."""

from bisect import bisect_left
from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import UInt64

from credmech.engine.rows import Row

Signature = UInt64[np.ndarray, " position"]
Group = tuple[int, list[int]]
"""The length of a prefix, and the indices of the rows that go on from it."""

_MIX = np.uint64(0x9E3779B97F4A7C15)
_PREFIX_COST = 4
"""What one more prefix costs beside its tokens, in tokens."""


def signature(row: Row, length: int) -> Signature:
    """One number for each of the first `length` tokens, covering its id, its image and its edits.

    In a causal model, two rows compute the same for as long as their signatures agree.
    """
    marks = np.array(row.ids[:length], dtype=np.uint64)

    def mix(positions: Sequence[int], key: object) -> None:
        index = np.asarray(positions[: bisect_left(positions, length)], dtype=np.intp)
        mixed = (marks[index] + np.uint64(hash(key) % 2**64)) * _MIX
        marks[index] = mixed ^ (mixed >> np.uint64(29))

    if row.prompt.image_key is not None:
        mix([0], row.prompt.image_key)
    for edit in row.edits:
        if edit.positions[0] < length:
            # An operation on a pattern sees how long the prompt is.
            keys = (len(row.prompt.ids),) if edit.site.spec.by_key else ()
            mix(edit.positions, (edit.site, id(edit.op), *(edit.keys or keys)))
    return marks


def shared_prefixes(
    rows: Sequence[Row],
    weights: Sequence[float],
    first_splits: Sequence[int],
    together: Collection[int],
) -> list[Group]:
    """The groups of rows worth running a prefix for once.

    Rows form a tree by their signatures. Going up from the leaves, a node takes the rows beneath
    it when what they save over its parent's prefix exceeds the cost of one more prefix. A row's
    weight is the share of the layers that it would run, and its first cut its shortest prefix. The
    rows in `together` that have the same prompt get the same prefix.
    """
    marks = [signature(row, row.first_needed) for row in rows]
    common: dict[object, Signature] = {}
    for index in together:
        mark, prompt = marks[index], rows[index].prompt
        common[prompt] = mark[: _common_length(mark, common.get(prompt, mark))]
    for index in together:
        marks[index] = common[rows[index].prompt]
    order = sorted(range(len(rows)), key=lambda index: marks[index].tobytes())
    groups = []
    open_nodes: list[Group] = [(0, [])]
    for place, index in enumerate(order):
        is_last = place + 1 == len(order)
        ahead = 0 if is_last else _common_length(marks[index], marks[order[place + 1]])
        pool = [index]
        while open_nodes[-1][0] > ahead:
            depth, members = open_nodes.pop()
            pool = members + pool
            able = sorted(member for member in pool if first_splits[member] <= depth)
            parent = max(ahead, open_nodes[-1][0])
            if able and parent < first_splits[able[0]]:
                parent = 0
            saved = sum(weights[member] for member in able) * (depth - parent)
            if len(able) > 1 and saved > depth + _PREFIX_COST:
                groups.append((depth, able))
                pool = sorted(set(pool) - set(able))
        if open_nodes[-1][0] == ahead:
            open_nodes[-1][1].extend(pool)
        else:
            open_nodes.append((ahead, pool))
    # Signatures hold hashes and ids, whose order differs in every process. Batches must not.
    return sorted(groups, key=lambda group: group[1])


def _common_length(a: Signature, b: Signature) -> int:
    length = min(len(a), len(b))
    differs = np.flatnonzero(a[:length] != b[:length])
    return int(differs[0]) if len(differs) else length
