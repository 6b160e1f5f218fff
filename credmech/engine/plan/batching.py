"""Group work into passes, and a pass's pieces into lanes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from credmech.engine.plan.budget import Budget
from credmech.engine.plan.passes import Lane, Piece

Unit = TypeVar("Unit")

_SLACK = 1e-6
"""Sums of depths round, and rows that are alike waste nothing."""


@dataclass(frozen=True)
class Size:
    """What one lane adds to a pass: tokens, the share of layers that it needs, bytes and rows."""

    tokens: int
    depth: float = 1.0
    bytes: float = 0
    rows: int = 1


def batches(
    items: Sequence[Unit], size: Callable[[Unit], Size], budget: Budget
) -> Iterator[list[Unit]]:
    """Split items into passes, deepest and longest first. One at a time, they stay in order.

    A pass pads its lanes to the longest, and starts at the lowest layer that any needs. It is
    closed once that waste costs more than another pass would.
    """
    if budget.rows == 1:
        yield from ([item] for item in items)
        return
    by_size: dict[tuple[float, int], list[tuple[Size, Unit]]] = {}
    for item in items:
        item_size = size(item)
        by_size.setdefault((item_size.depth, item_size.tokens), []).append((item_size, item))
    batch: list[Unit] = []
    width, depth, useful, n_bytes, rows = 0, 0.0, 0.0, 0.0, 0
    for _, same_size in sorted(by_size.items(), reverse=True):
        for place, (item_size, item) in enumerate(same_size):
            # Those that are alike come in together, or begin the next pass together.
            count, wider = len(same_size) - place, max(width, item_size.tokens)
            waste = (
                (len(batch) + count) * wider * depth
                - useful
                - count * item_size.tokens * item_size.depth
            )
            full = (
                rows + item_size.rows > budget.rows
                or (len(batch) + 1) * wider > budget.tokens
                or n_bytes + item_size.bytes > budget.bytes
            )
            if batch and (full or waste > budget.overhead * depth + _SLACK):
                yield batch
                batch, width, depth, useful, n_bytes, rows = [], 0, 0.0, 0.0, 0.0, 0
            batch.append(item)
            width, depth = max(width, item_size.tokens), max(depth, item_size.depth)
            useful += item_size.tokens * item_size.depth
            n_bytes += item_size.bytes
            rows += item_size.rows
    if batch:
        yield batch


def bundles(pieces: Sequence[Piece], width: int, most: int) -> list[Lane]:
    """Up to `most` pieces in a lane, where they follow one KV cache and start at one layer."""
    by_start: dict[object, list[Lane]] = {}
    for piece in pieces:
        by_start.setdefault((piece.kv_lane, piece.first_layer), []).append((piece,))
    return [lane for lanes in by_start.values() for lane in _joined(lanes, width, most)]


def fewer_lanes(lanes: Sequence[Lane], most_tokens: int) -> list[Lane]:
    """Join a pass's lanes that follow one KV cache, to the width that needs the fewest tokens."""
    by_cache: dict[int | None, list[Lane]] = {}
    for lane in lanes:
        by_cache.setdefault(lane[0].kv_lane, []).append(lane)
    widest = max(map(_tokens, lanes))
    widths = {
        widest,
        *(min(sum(map(_tokens, cache_lanes)), most_tokens) for cache_lanes in by_cache.values()),
    }
    layouts = [
        [lane for cache_lanes in by_cache.values() for lane in _joined(cache_lanes, width)]
        for width in sorted(widths)
    ]
    # Each lane needs a copy of its cache, which counts as one more token.
    return min(layouts, key=lambda layout: len(layout) * (max(map(_tokens, layout)) + 1))


def _joined(lanes: Sequence[Lane], width: int, most: float = math.inf) -> list[Lane]:
    joined: list[Lane] = []
    used = 0
    for lane in lanes:
        tokens = _tokens(lane)
        if joined and used + tokens <= width and len(joined[-1]) + len(lane) <= most:
            joined[-1] += lane
            used += tokens
        else:
            joined.append(lane)
            used = tokens
    return joined


def _tokens(lane: Lane) -> int:
    return sum(map(len, lane))
