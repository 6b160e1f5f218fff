"""Held-out rows that were trained on after all.

A row depends only on the tokens up to it. So where a held-out prompt begins as a training prompt
does, as all do under one system prompt, those first rows are the training prompt's.
"""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

import numpy as np
from jaxtyping import Int

from credmech.model.text.special_tokens import TokenInfo
from credmech.positions import at_from_json
from credmech.sae.rows import Mask, Rows

Ids = Int[np.ndarray, " row"]

_PROMPTS_AT_ONCE = 1024


def first_position(info: TokenInfo | None) -> int | None:
    """Where rows begin that follow their prompt without a gap; None for any others.

    A store of an earlier release has no special ids, and does not tell image tokens from text.
    """
    at = at_from_json(info["at"]) if info and info["at"] and info["special_ids"] else None
    if isinstance(at, slice) and at.step in (None, 1) and (at.start or 0) >= 0:
        return at.start or 0
    return 0 if at == "all" else None


def count_seen(held_out: Iterable[Ids], training: Iterable[Ids], info: TokenInfo | None) -> Ids:
    """How many first rows each held-out prompt shares with some training prompt.

    Sharing ends at an image, whose tokens' ids say nothing of it.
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


def seen_in(rows: Rows, held_out: Mask) -> Ids:
    """`count_seen` for those prompts of a cache or a store, with the others for training."""

    def ids_of(prompts: Mask) -> Iterator[Ids]:
        numbers = np.flatnonzero(prompts).tolist()
        for start in range(0, len(numbers), _PROMPTS_AT_ONCE):
            yield from (ids for _, ids in rows.tokens(numbers[start : start + _PROMPTS_AT_ONCE]))

    training = ids_of(~held_out) if held_out.any() else ()
    return count_seen(ids_of(held_out), training, rows.token_info)
