"""Find the blocks of a model's image encoder, and the cheapest input that runs them."""

import inspect
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from credmech.model.vision.processing import Processing, PromptImages

_SMALL_PAGE = 512 * 384


def find_vision_blocks(core: Any) -> str | None:
    """The path of the largest list of blocks with attention in the image encoder, if any."""
    encoder = core.get_encoder(modality="image")
    inside = set(() if encoder is None else encoder.modules())
    if core.get_input_embeddings() in inside:  # Without an encoder, a model gives itself.
        return None
    sizes = {
        path: sum(weight.numel() for weight in module.parameters())
        for path, module in core.named_modules()
        if module in inside and isinstance(module, nn.ModuleList) and _attends(module)
    }
    return max(sizes, key=sizes.__getitem__, default=None)


def cross_attends(core: Any) -> bool:
    """Whether the decoder attends to images that are no tokens, as Mllama's does."""
    return "cross_attention_mask" in inspect.signature(core.forward).parameters


def fewest_tokens(image_processor: Any) -> dict[str, Any]:
    """The settings with which an image processor makes one tile, or about 512×384 pixels."""
    known = image_processor.valid_kwargs.__annotations__
    settings: dict[str, Any] = {
        key: False for key in ("do_image_splitting", "crop_to_patches") if key in known
    }
    if "max_pixels" in known and image_processor.size["longest_edge"] > _SMALL_PAGE:
        fewest = min(image_processor.size["shortest_edge"], _SMALL_PAGE)
        settings |= {"min_pixels": fewest, "max_pixels": _SMALL_PAGE}
    if "max_soft_tokens" in known:
        settings["max_soft_tokens"] = min(image_processor.max_soft_tokens, 70)
    return settings


def dummy_image_inputs(processor: Any) -> dict[str, Any]:
    """A model's inputs for a small image of noise, and no text."""
    noise = np.random.default_rng(0).integers(0, 256, (112, 112, 3), dtype=np.uint8)
    processing = Processing(processor, fewest_tokens(processor.image_processor))
    images = PromptImages([Image.fromarray(noise)], "")
    return processing.inputs(processor.image_token, images, special=False, label="a small image")


def _attends(blocks: nn.ModuleList) -> bool:
    return any("att" in name for block in blocks[:1] for name, _ in block.named_modules())
