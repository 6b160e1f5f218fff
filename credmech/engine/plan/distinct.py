"""Multiply only the distinct tokens of a pass by a block's weights.

In a causal model, two tokens are equal in a block if their sequences agree up to them: in ids, in
the image, and in the edits that act before the block's end. So conditions are equal under their
first edited block for as long as their replies agree, and prompts for as long as they begin alike.
Linear layers are nearly all of a block's work, and act on each token alone. They are given the
first of each set of equal tokens, and no padding. All else in the block sees the whole batch.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int, UInt64

from credmech.engine.hooks.wiring import has_edges
from credmech.engine.rows import Row
from credmech.engine.shortcuts import Shortcut, Use
from credmech.sites import Site

Fingerprints = UInt64[np.ndarray, "layer token"]
"""Equal for tokens that are equal in a block."""

_COPYING = 1 / 16
"""About what it costs to pick and spread a block's tokens, as a share of running them all."""


@dataclass(frozen=True, eq=False)
class Distinct:
    """A pass's tokens, counted through its lanes without the padding.

    Args:
        firsts: For each token, the first that equals it, with the blocks for which that holds.
        borrows: Whether a token takes another's result in some block.
    """

    firsts: list[tuple[Int[np.ndarray, " token"], list[int]]]
    borrows: Bool[np.ndarray, " token"]

    def __str__(self) -> str:
        counts = sorted({len(np.unique(firsts)) for firsts, _ in self.firsts})
        return f"{counts[0]} to {counts[-1]} distinct" if counts[1:] else f"{counts[0]} distinct"

    def uses(self, lengths: Sequence[int]) -> list[Use]:
        """How each sequence uses the shortcut, given the sequences' lengths in order."""
        borrowed = np.logical_or.reduceat(self.borrows, np.cumsum([0, *lengths[:-1]]))
        return [
            Use(Shortcut.DISTINCT, "borrowed" if does_borrow else "") for does_borrow in borrowed
        ]


def fingerprints(row: Row, n_layers: int, begin: int, end: int, edited_to: int) -> Fingerprints:
    """Hashes of a row's tokens from `begin` to `end`, counting its edits before `edited_to`.

    Each is a sum of random-looking numbers, one for every id and edit up to it. Past the row's
    ids, a reply's are left for `reply_fingerprints` to add.
    """
    ids = np.array(row.ids[:end], dtype=np.uint64)
    marks = np.zeros((n_layers + 1, end), dtype=np.uint64)
    marks[0, : len(ids)] = _marks(ids + _hashed(row.prompt.image_key), range(len(ids)))
    turns: Counter[Site] = Counter()
    for edit in row.edits:
        site, positions = edit.site, edit.positions[: bisect_left(edit.positions, edited_to)]
        turns[site] += 1
        # An operation on a pattern sees how long the prompt is.
        keys = (len(row.prompt.ids),) if site.spec.by_key else ()
        key = _hashed((site, turns[site], id(edit.op), *(edit.keys or keys)))
        marks[site.first_layer_needed, positions] += _marks(key, positions)
    # Within an image, attention may run both ways.
    marks[:, 0] += marks[:, 1 : row.prompt.first_split].sum(1)
    return marks.cumsum(1)[:n_layers, begin:].cumsum(0)


def reply_fingerprints(replies: Sequence[Sequence[int]]) -> UInt64[np.ndarray, " reply"]:
    """What replies of one length add to the fingerprints of their last tokens."""
    ids = np.array(replies, dtype=np.uint64)
    return _marks(ids, range(ids.shape[1])).sum(1)


def find_distinct(
    marks: Fingerprints, layers: Collection[int], size: int, least_saving: float
) -> Distinct | None:
    """The distinct tokens in those of `layers` where that pays, for a pass of `size` with padding.

    `least_saving` is the fewest tokens that a block must be spared.
    """
    equal_layers: dict[bytes, list[int]] = {}
    for layer in layers:
        equal_layers.setdefault(marks[layer].tobytes(), []).append(layer)
    by_layers, borrows = [], np.zeros(marks.shape[1], dtype=bool)
    for group in equal_layers.values():
        _, firsts, ranks = np.unique(marks[group[0]], return_index=True, return_inverse=True)
        if size - len(firsts) > least_saving + _COPYING * size:
            by_layers.append((firsts[ranks], group))
            borrows |= firsts[ranks] != np.arange(len(borrows))
    return Distinct(by_layers, borrows) if by_layers else None


def shareable_layers(rows: Sequence[Row], layers: range) -> list[int]:
    """The layers without a `result` site, which calls a projection on other things than tokens.

    A circuit does so in every layer.
    """
    if any(map(has_edges, rows)):
        return []
    sites = {edit.site for row in rows for edit in row.edits}
    sites |= {tap.site for row in rows for tap in row.taps}
    return [layer for layer in layers if Site("result", layer) not in sites]


def _hashed(key: object) -> UInt64[np.ndarray, "1"]:
    return _scrambled(np.array([hash(key) % 2**64], dtype=np.uint64))


def _marks(keys: UInt64[np.ndarray, "..."], positions: Sequence[int]) -> UInt64[np.ndarray, "..."]:
    return _scrambled(_scrambled(keys) + np.array(positions, dtype=np.uint64))


def _scrambled(values: UInt64[np.ndarray, "..."]) -> UInt64[np.ndarray, "..."]:
    """SplitMix64's step: every bit of a value moves about half of the result's."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
