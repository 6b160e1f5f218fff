"""The state that a pass leaves for the next: a KV cache, its mask, and where positions go on."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from credmech.model.hooks.torch_hooks import override
from credmech.transfers import move_together

KeysOrValues = Float[Tensor, "lane *head column d_head"]

_ROOM = 24
"""How many more tokens a growing layer makes room for at a time."""
_UNLIMITED = 2**40


class Prefix(NamedTuple):
    """One sequence's part of a `KVCache`. A layer that later passes skip has no tensors."""

    layers: Mapping[int, tuple[Float[Tensor, "token *head d_head"], ...]]
    length: int
    offset: Int[Tensor, "*axes 1 1"] | None


@dataclass(frozen=True)
class KVCache:
    """A transformers cache of lanes that were padded on the left.

    A later token's position id is its index in its sequence plus `offset`, which is not 0 after
    an image in Qwen-VL. It is None for a model that takes no positions. `window` is that of the
    sliding layers, if they began as a `cache_of_all_columns`.
    """

    cache: Any
    mask: Int[Tensor, "lane column"]
    offset: Int[Tensor, "*axes lane 1"] | None
    device: torch.device
    window: int | None

    @classmethod
    def of(
        cls, prefixes: Sequence[Prefix], config: Any, device: torch.device, window: int | None
    ) -> "KVCache":
        """The cache with a lane for each prefix."""
        lengths = torch.tensor([prefix.length for prefix in prefixes])
        width, cache = int(lengths.max()), cache_of_all_columns(config)
        for layer, first in prefixes[0].layers.items():
            if not first:  # The model still asks such a layer for the cache's length.
                keys = values = torch.zeros(1, 1, width, 1, device=device)
            else:
                keys, values = (
                    pad_sequence(list(states), batch_first=True, padding_side="left").movedim(1, -2)
                    for states in zip(*(prefix.layers[layer] for prefix in prefixes), strict=True)
                )
            cache.update(keys, values, layer)
        mask = (torch.arange(width) >= width - lengths[:, None]).long()
        offsets = [prefix.offset for prefix in prefixes if prefix.offset is not None]
        offset = torch.cat(torch.broadcast_tensors(*offsets), -2) if offsets else None
        return cls(cache, mask, offset, device, window)

    def prefix(self, lane: int, length: int, first_layer: int) -> Prefix:
        """A copy of a lane's first tokens, in the layers from `first_layer` on."""
        start = int(self.mask[lane].argmax())

        def cut(states: KeysOrValues) -> Tensor:
            return states[lane, ..., start : start + length, :].movedim(-2, 0).clone()

        layers = {
            number: (cut(layer.keys), cut(layer.values)) if number >= first_layer else ()
            for number, layer in enumerate(self.cache.layers)
            if layer.keys is not None  # Some layers borrow another's.
        }
        offset = None if self.offset is None else self.offset[..., [lane], :]
        return Prefix(layers, length, offset)

    @property
    def has_gaps(self) -> bool:
        """Whether padding follows a token in some lane."""
        return bool((self.mask.diff() < 0).any())

    @property
    def n_sliding(self) -> int:
        """How many columns the sliding layers hold."""
        return _sliding_layers(self.cache)[0].keys.shape[-2]

    def slack(self, lanes: Sequence[int], begins: Sequence[int]) -> int:
        """The most columns by which a window must reach further back than usual, for segments that
        follow these lanes from these positions: a lane's gap, and its tokens past that position.
        """
        columns = self.mask.shape[1] - self.mask.argmax(1)
        return int((columns[list(lanes)] - torch.tensor(begins)).max())

    def n_unseen(self, lanes: Sequence[int], begins: Sequence[int]) -> int:
        """How many of the last columns none of those segments sees. One column always stays."""
        later = self.mask.sum(1)[list(lanes)] - torch.tensor(begins)
        return min(int(later.min()), self.mask.shape[1] - 1)

    def take(self, lanes: list[int], slack: int, n_unseen: int) -> "KVCache":
        """A separate cache of these lanes, which may repeat, less its last `n_unseen` columns."""
        separate = replace(self, cache=_without_copying_tensors(self.cache))
        separate.narrow(slack)
        if n_unseen:
            separate = replace(separate, mask=self.mask[:, :-n_unseen])
            for layer in separate.cache.layers:
                if getattr(layer, "keys", None) is not None:
                    layer.keys = layer.keys[..., :-n_unseen, :]
                    layer.values = layer.values[..., :-n_unseen, :]
        return separate.keep(lanes)

    def keep(self, lanes: list[int]) -> "KVCache":
        """This cache, which is used up, with only these lanes."""
        index = torch.tensor(lanes)
        moved = (index != torch.arange(len(index))).nonzero()[:, 0]
        on_device, moved = move_together([index, moved], self.device)
        with ExitStack() as stack:
            for layer in getattr(self.cache, "layers", []):
                if isinstance(layer, _GrowingLayer):
                    override(stack, layer, "reorder_cache", partial(layer.keep, moved))
            self.cache.reorder_cache(on_device)
        offset = None if self.offset is None else self.offset.index_select(-2, index)
        return replace(self, mask=self.mask[index], offset=offset)

    def narrow(self, slack: int) -> None:
        """From now on, sliding layers hold only their window and `slack` more columns."""
        if self.window is None:
            return
        for layer in _sliding_layers(self.cache):
            layer.sliding_window = min(layer.sliding_window, self.window + slack)
            first = max(0, layer.keys.shape[-2] + 1 - layer.sliding_window)
            layer.keys, layer.values = layer.keys[:, :, first:], layer.values[:, :, first:]

    def grow_in_place(self) -> None:
        """From now on, write new tokens where the old ones lie. It cannot be copied afterwards.

        Otherwise each step of a reply copies the whole cache, which for a hundred replies on a
        CPU takes a third as long as the step itself.
        """
        layers = getattr(self.cache, "layers", [])
        for number, layer in enumerate(layers):
            if type(layer) is DynamicLayer and layer.get_seq_length():
                layers[number] = _GrowingLayer(layer)


def cache_of_all_columns(config: Any) -> DynamicCache:
    """An empty cache whose sliding layers drop nothing, so that a later pass may start anywhere.

    A model takes its window from its config, and only the number of keys from its cache.
    """
    cache = DynamicCache(config=config)
    for layer in cache.layers:
        if type(layer) is DynamicSlidingWindowLayer:
            layer.sliding_window = _UNLIMITED
    return cache


def _sliding_layers(cache: Any) -> list[Any]:
    layers = (layer for layer in cache.layers if type(layer) is DynamicSlidingWindowLayer)
    return [layer for layer in layers if layer.is_initialized]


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

    def keep(self, moved: Int[Tensor, " n"], lanes: Int[Tensor, " lane"]) -> None:
        """`reorder_cache` for no more lanes than before. It copies only those that have `moved`."""
        to = moved.to(self.keys.device)
        origin = lanes.to(self.keys.device)[to]
        self.keys[to], self.values[to] = self.keys[origin], self.values[origin]
        self.keys, self.values = self.keys[: len(lanes)], self.values[: len(lanes)]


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
