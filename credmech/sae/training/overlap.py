"""Find held-out rows that were trained on after all.

An activation depends only on the tokens up to it. So where a held-out prompt shares a prefix with
a training prompt, as all do under one system prompt, the prefix's rows are in the training data.
"""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

import numpy as np
from jaxtyping import Int

from credmech.positions import at_from_json
from credmech.sae.rows import PromptMask, SiteRows
from credmech.special_tokens import TokenInfo

RowTokenIds = Int[np.ndarray, " row"]

_PROMPTS_AT_ONCE = 1024


def first_position(info: TokenInfo | None) -> int | None:
    """The position at which the rows begin, if they are consecutive positions; otherwise None.

    Also None for an older store, which has no special ids and cannot tell image tokens from text.
    """
    at = at_from_json(info["at"]) if info and info["at"] and info["special_ids"] else None
    if isinstance(at, slice) and at.step in (None, 1) and (at.start or 0) >= 0:
        return at.start or 0
    return 0 if at == "all" else None


def count_seen(
    held_out: Iterable[RowTokenIds], training: Iterable[RowTokenIds], info: TokenInfo | None
) -> Int[np.ndarray, " held_out"]:
    """How many first rows each held-out prompt shares with some training prompt.

    A prefix ends at an image, since equal placeholder ids do not mean equal images.
    """
    if info is None or first_position(info) is None:
        return np.zeros(sum(1 for _ in held_out), dtype=np.int64)
    trie: dict[int, Any] = {}
    paths = []
    for ids in held_out:
        node, text = trie, takewhile(lambda n: n not in (-1, info["image_id"]), ids.tolist())
        paths.append([id(node := node.setdefault(token, {})) for token in text])
    visited = set()
    for ids in training:
        node = trie
        for token in ids.tolist():
            if token not in node:
                break
            visited.add(id(node := node[token]))
    return np.array([len(visited.intersection(path)) for path in paths], dtype=np.int64)


def seen_in(rows: SiteRows, held_out: PromptMask) -> Int[np.ndarray, " held_out"]:
    """`count_seen` for those prompts of a cache or a store, with the others for training."""

    def ids_of(prompts: PromptMask) -> Iterator[RowTokenIds]:
        numbers = np.flatnonzero(prompts).tolist()
        for start in range(0, len(numbers), _PROMPTS_AT_ONCE):
            yield from (ids for _, ids in rows.tokens(numbers[start : start + _PROMPTS_AT_ONCE]))

    training = ids_of(~held_out) if held_out.any() else ()
    return count_seen(ids_of(held_out), training, rows.token_info)
