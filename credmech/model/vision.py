"""Find the blocks of a model's image encoder."""

from typing import Any

from torch import nn


def find_vision_blocks(core: Any) -> str | None:
    """The path of the largest list of blocks with attention in the image encoder, if there is one."""
    encoder = core.get_encoder(modality="image")
    inside = set(encoder.modules())
    if core.get_input_embeddings() in inside:  # Without an encoder, a model gives itself.
        return None
    sizes = {
        path: sum(weight.numel() for weight in module.parameters())
        for path, module in core.named_modules()
        if module in inside and isinstance(module, nn.ModuleList) and _attends(module)
    }
    return max(sizes, key=sizes.__getitem__, default=None)


def _attends(blocks: nn.ModuleList) -> bool:
    return any("att" in name for block in blocks[:1] for name, _ in block.named_modules())
