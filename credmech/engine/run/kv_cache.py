"""The state that a pass leaves for the next: a KV cache, its mask, and where positions go on."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers.cache_utils import DynamicLayer

KeysOrValues = Float[Tensor, "lane *head column d_head"]

_ROOM = 24
"""How many more tokens a growing layer makes room for at a time."""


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
        return replace(self, cache=_without_copying_tensors(self.cache)).keep(lanes)

    def keep(self, lanes: list[int]) -> "KVCache":
        """This cache, which is used up, with only these lanes."""
        index = torch.tensor(lanes)
        self.cache.reorder_cache(index)
        offset = None if self.offset is None else self.offset.index_select(-2, index)
        return KVCache(self.cache, self.mask[index], offset)

    def grow_in_place(self) -> None:
        """From now on, write new tokens where the old ones lie. It cannot be copied afterwards.

        Otherwise each step of a reply copies the whole cache, which for a hundred replies on a
        CPU takes a third as long as the step itself.
        """
        layers = getattr(self.cache, "layers", [])
        for number, layer in enumerate(layers):
            if type(layer) is DynamicLayer and layer.get_seq_length():
                layers[number] = _GrowingLayer(layer)


class _GrowingLayer(DynamicLayer):
    """Its keys and values are the first lanes and columns of larger tensors."""

    keys: KeysOrValues
    values: KeysOrValues

    def __init__(self, layer: DynamicLayer) -> None:
        self.__dict__.update(vars(layer))
        self._whole = [self.keys, self.values]

    def update(
        self, key_states: KeysOrValues, value_states: KeysOrValues, *_: Any, **__: Any
    ) -> Any:
        lanes, old = len(self.keys), self.keys.shape[-2]
        new = old + key_states.shape[-2]
        if new > self._whole[0].shape[-2]:
            self._whole = [_with_room(states, new + _ROOM) for states in (self.keys, self.values)]
        self.keys, self.values = (whole[:lanes, ..., :new, :] for whole in self._whole)
        self.keys[..., old:, :], self.values[..., old:, :] = key_states, value_states
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """For no more lanes than before. Only those that change their place are copied."""
        moved = (beam_idx != torch.arange(len(beam_idx))).nonzero()[:, 0]
        to, origin = moved.to(self.keys.device), beam_idx[moved].to(self.keys.device)
        self.keys[to], self.values[to] = self.keys[origin], self.values[origin]
        self.keys, self.values = self.keys[: len(beam_idx)], self.values[: len(beam_idx)]


def _with_room(states: KeysOrValues, columns: int) -> KeysOrValues:
    *first, filled, d_head = states.shape
    whole = states.new_empty(*first, columns, d_head)
    whole[..., :filled, :] = states
    return whole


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
