"""The sites of `ablate(everywhere=True)`: all places at which something enters the stream.

As a rule those are the first block's input and each block's two branches. Where more is added, by
a third branch (Gemma 4) or between blocks (Qwen3-VL's image features), the stream just after is
one of them too. It held none of the direction before, so only what was added changes.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import BatchFeature

from credmech.model.core import Model
from credmech.model.hooks.opaque import CHECKPOINT_PACKAGES, comes_from
from credmech.model.hooks.torch_hooks import on_input, on_output
from credmech.model.vision.encoder import dummy_image_inputs
from credmech.sites import Site


def stream_inputs(model: Model) -> list[Site]:
    """The sites, in the order of a pass. The model must be locked."""
    anatomy = model.anatomy
    find = partial(_fed_between_blocks, model, _recorders(anatomy.vision_blocks))
    fed = anatomy.probed("fed between blocks", find) if model.sees_images else []
    sites = [Site("resid_pre", layer) for layer in (0, *fed)] + model.sites("attn_out")
    sites += [Site("mlp_out", layer) for layer in anatomy.layers_with("mlp_out")]
    for layer, flow in enumerate(anatomy.decoder_tower.flows):
        if not flow.is_sum:
            sites.append(Site("resid_post", layer))
    return sorted(sites, key=lambda site: site.order)


def image_inputs(model: Model) -> dict[str, Any]:
    """A vision-language model's inputs for a small image, on its device."""
    inputs = BatchFeature(dummy_image_inputs(model.processor))
    return dict(inputs.to(model.device, dtype=model.dtype))


def _recorders(blocks: Iterable[nn.Module]) -> list[tuple[nn.Module, Any]]:
    """transformers' own hooks, which a probe switches off. LLaVA's image features need them."""
    hooks = [(block, hook) for block in blocks for hook in block._forward_hooks.values()]
    return [(block, hook) for block, hook in hooks if comes_from(hook, CHECKPOINT_PACKAGES)]


def _fed_between_blocks(model: Model, recorders: list[tuple[nn.Module, Any]]) -> list[int]:
    """The layers whose input, given an image, is not the output of the block before."""
    last_output: list[Tensor] = []
    layers = []

    def keep(value: Tensor) -> Tensor:
        last_output[:] = [value.clone()]
        return value

    def compare(layer: int, value: Tensor) -> Tensor:
        if last_output and not value.equal(last_output[0].to(value.device)):
            layers.append(layer)
        return value

    with ExitStack() as stack:
        for block, hook in recorders:
            stack.enter_context(block.register_forward_hook(hook))
        for layer, block in enumerate(model.anatomy.blocks):
            on_input(stack, block, partial(compare, layer))
            on_output(stack, block, keep)
        model.anatomy.probe(image_inputs(model))
    return layers
