"""The state that a pass leaves for the next: a KV cache, its mask, and where positions go on."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor


@dataclass(frozen=True)
class KVCache:
    """A transformers cache of lanes that were padded on the left.

    A later token's position id is its index in its sequence plus `offset`, which is not 0 after
    an image in Qwen-VL. It is None for a model that takes no positions.
    """

    cache: Any
    mask: Int[Tensor, "lane column"]
    offset: Int[Tensor, "*axes lane 1"] | None

    def take(self, lanes: list[int]) -> "KVCache":
        """A separate cache of these lanes, which may repeat."""
        index = torch.tensor(lanes)
        cache = _without_copying_tensors(self.cache)
        cache.reorder_cache(index)
        offset = None if self.offset is None else self.offset.index_select(-2, index)
        return KVCache(cache, self.mask[index], offset)


def _without_copying_tensors(value: Any) -> Any:
    """Copy a cache's containers only: `reorder_cache` then makes new tensors for the copy."""
    if type(value) is dict:
        return {key: _without_copying_tensors(item) for key, item in value.items()}
    if type(value) is list:
        return [_without_copying_tensors(item) for item in value]
    if hasattr(value, "reorder_cache") and not isinstance(value, type):
        value = copy.copy(value)
        vars(value).update(_without_copying_tensors(vars(value)))
    return value
