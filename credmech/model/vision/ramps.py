"""Put float images through an image processor, so that a linear gradient stays exactly linear."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from jaxtyping import Float
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode

from credmech.model.vision.processing import ImageSizes, Processing, PromptImages

_WHITE = 255.0


def pixels_of(
    processing: Processing, text: str, sizes: ImageSizes, greys: Sequence[Float[Tensor, "#y #x"]]
) -> Tensor:
    """The `pixel_values` for a text with images of these sizes, in which 1 is white."""
    images = [
        (grey * _WHITE).expand(3, height, width)
        for grey, (width, height) in zip(greys, sizes, strict=True)
    ]
    processing, shown = _on_tensors(processing), PromptImages(images, "")
    with _ExactResizing(images):
        return processing.inputs(text, shown, special=False, label="a grey image")["pixel_values"]


def _on_tensors(processing: Processing) -> Processing:
    """Swap Pillow's backend, which rounds to 8 bits, for torchvision's, which cuts the same way."""
    image_processor = processing.processor.image_processor
    if getattr(image_processor, "backend", None) != "pil":
        return processing
    torchvision_class = getattr(transformers, type(image_processor).__name__.removesuffix("Pil"))
    processor = copy.copy(processing.processor)
    settings = image_processor.to_dict() | {"resample": Image.Resampling.BILINEAR}
    processor.image_processor = torchvision_class(**settings)
    return Processing(processor, processing.image_kwargs)


class _ExactResizing(TorchFunctionMode):
    """Resize without a filter, which would bend a ramp at its ends. `images` are never copied."""

    def __init__(self, images: Sequence[Tensor]) -> None:
        super().__init__()
        self.images = images

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.contiguous and any(args[0] is image for image in self.images):
            return args[0]
        if function is Tensor.to and torch.bfloat16 in (*args[1:], kwargs.get("dtype")):
            return args[0].float()  # Llama 4's processor rounds to 16 bits.
        if function is torch.nn.functional.interpolate and kwargs.get("size"):
            height, width = kwargs["size"]
            return _stretched(_stretched(args[0], height, -2), width, -1)
        return function(*args, **kwargs)


def _stretched(image: Tensor, length: int, axis: int) -> Tensor:
    """Interpolate along one axis, and extrapolate at its ends."""
    image = image.movedim(axis, -1)
    shape, old_length = (*image.shape[:-1], length), image.shape[-1]
    # An axis that was only expanded is constant, and one line of it will do.
    image = image[tuple(slice(None if stride else 1) for stride in image.stride())]
    if image.shape[-1] > 1:
        position = (torch.arange(length, dtype=torch.float64) + 0.5) * old_length / length - 0.5
        low = position.floor().clamp(0, old_length - 2).long()
        image = image[..., low].lerp(image[..., low + 1], (position - low).to(image.dtype))
    return image.expand(shape).movedim(-1, axis)
