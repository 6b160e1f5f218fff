"""Find what carries one token's information to later tokens, which decides a model's shortcuts.

Two sequences that end in the same token run through a cache that hands attention only zeros. Where
their last tokens still differ, something other than attention mixes tokens. It is known only if
its state lies in one of transformers' own cache layers, and a later pass reads that state.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from enum import Enum
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import cache_utils

from credmech.model.devices import is_out_of_memory
from credmech.model.hooks.torch_hooks import Stop, on_output

IdPair = Int[Tensor, "2 position"]
RunBlocks = Callable[[Mapping[str, Any]], object]

_FP32_TOLERANCE = 1e-5


class Mixer(Enum):
    """A way in which tokens are mixed."""

    ATTENTION = "attention"
    WINDOW = "attention within a window"
    RECURRENCE = "a recurrence or convolution with its state in the KV cache"
    UNKNOWN = "something else"


_CACHE_LAYERS = {
    cache_utils.DynamicLayer: {Mixer.ATTENTION},
    cache_utils.DynamicSlidingWindowLayer: {Mixer.WINDOW},
    cache_utils.LinearAttentionLayer: {Mixer.RECURRENCE},
    cache_utils.LinearAttentionAndFullAttentionLayer: {Mixer.RECURRENCE, Mixer.ATTENTION},
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer: {Mixer.RECURRENCE, Mixer.WINDOW},
    cache_utils.DummyLayer: set(),
}


class _ZeroKVCache(cache_utils.DynamicCache):
    """Attention gets keys and values of 0, so it carries nothing between tokens."""

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        return tuple(torch.zeros_like(states) for states in super().update(*args, **kwargs))


def find_mixers(
    blocks: Sequence[nn.Module], run: RunBlocks, config: Any, ids: IdPair, eps: float
) -> set[Mixer]:
    """Find what mixes tokens in `blocks`. The two rows of `ids` share only their last token."""
    tolerance = max(_FP32_TOLERANCE, 2 * eps)

    def mixing_layers(cache: _ZeroKVCache, ids: IdPair) -> set[int]:
        return _layers_that_differ(blocks, run, cache, ids, tolerance)

    try:
        cache = _ZeroKVCache(config=config)
        mixing = mixing_layers(cache, ids)
        kinds = [_CACHE_LAYERS.get(type(layer), {Mixer.UNKNOWN}) for layer in cache.layers]
        mixers = set().union(*kinds)
        recurrent = {layer for layer, kind in enumerate(kinds) if Mixer.RECURRENCE in kind}
        if not all(layer in recurrent and _states(cache.layers[layer]) for layer in mixing):
            return mixers | {Mixer.UNKNOWN}
        for name in sorted({name for layer in recurrent for name in _states(cache.layers[layer])}):
            _vary_only(cache, name)
            if not mixing_layers(cache, ids[:, -1:].expand(-1, 2)):
                return mixers | {Mixer.UNKNOWN}
        return mixers
    except Exception as error:  # The model takes no such cache.
        if is_out_of_memory(error):
            raise
        return {Mixer.UNKNOWN}


def _layers_that_differ(
    blocks: Sequence[nn.Module], run: RunBlocks, cache: _ZeroKVCache, ids: IdPair, tolerance: float
) -> set[int]:
    """The blocks in which the two rows' last tokens enter equal and leave different."""
    differing = set()

    def compare(layer: int, stream: Float[Tensor, "2 position *d"]) -> Tensor:
        first, second = stream[:, -1].float()
        if not (first - second).norm() <= tolerance * first.norm():
            differing.add(layer)
        stream = stream.clone()
        stream[1, -1] = stream[0, -1]
        return stream

    with ExitStack() as stack, suppress(Stop):
        for layer, block in enumerate(blocks):
            on_output(stack, block, partial(compare, layer))
        run({"input_ids": ids.contiguous(), "past_key_values": cache, "use_cache": True})
    return differing


def _states(layer: Any) -> dict[tuple[str, int], Tensor]:
    """A cache layer's convolutional and recurrent states."""
    return {
        (kind, index): state
        for kind in ("conv_states", "recurrent_states")
        for index, state in getattr(layer, kind, {}).items()
        if state is not None
    }


def _vary_only(cache: _ZeroKVCache, name: tuple[str, int]) -> None:
    """Make a cache's two rows equal, but for one kind of state."""
    cache.reorder_cache(torch.zeros(2, dtype=torch.long))
    for layer in cache.layers:
        if (state := _states(layer).get(name)) is not None:
            state[1] += 1
