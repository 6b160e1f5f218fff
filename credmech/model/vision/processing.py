"""Call a processor on a prompt's images, preprocessing each image once."""

import copy
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch import Tensor

from credmech.errors import CredmechError
from credmech.model.hooks.torch_hooks import override

_MAX_CACHED_SIZES = 1024
_PREPROCESS_LOCK = threading.Lock()

ImageSizes = list[tuple[int, int]]
"""The width and height of each of a prompt's images."""


@dataclass
class PromptImages:
    """A prompt's opened images, their digest, and the image processor's output once it has run."""

    images: list[Any]
    key: str
    processed: Any = None


class Processing:
    """An image-text processor, with the settings to repeat in each call."""

    def __init__(self, processor: Any, image_kwargs: Mapping[str, Any]) -> None:
        self.processor = processor
        self.image_kwargs = image_kwargs
        self._by_size: dict[object, Any] = {}

    @property
    def settings(self) -> str:
        """A key for the image processor's settings, which a user may change at any time."""
        return repr((vars(self.processor.image_processor), self.image_kwargs))

    def inputs(
        self, text: str, shown: PromptImages, *, special: bool, label: str
    ) -> dict[str, Any]:
        """The model's inputs for one text and its images."""
        options = {} if special else {"add_special_tokens": False}

        def preprocess_once(*args: Any, **kwargs: Any) -> Any:
            shown.processed = shown.processed or preprocess(*args, **kwargs)
            return copy.copy(shown.processed)

        try:
            with _PREPROCESS_LOCK, ExitStack() as stack:
                preprocess = self.processor.image_processor.preprocess
                override(stack, self.processor.image_processor, "preprocess", preprocess_once)
                inputs = self.processor(
                    text=[text],
                    images=[shown.images],
                    return_tensors="pt",
                    **options,
                    **self.image_kwargs,
                )
        except ValueError as error:
            raise CredmechError(f"The processor refuses {label}: {error}") from error
        return {name: value for name, value in inputs.items() if name != "labels"}

    def ids(self, text: str, sizes: ImageSizes, *, special: bool, label: str) -> list[int]:
        """The token ids for one text and any images of these sizes."""
        key = (*sizes, self.settings)
        cached = self._by_size.get(key)
        blank = PromptImages([Image.new("RGB", size, None) for size in sizes], "", cached)
        ids = self.inputs(text, blank, special=special, label=label)["input_ids"][0].tolist()
        if cached is None and blank.processed is not None:
            if len(self._by_size) >= _MAX_CACHED_SIZES:
                self._by_size.clear()
            self._by_size[key] = copy.copy(blank.processed)
            for name, value in blank.processed.items():
                if "pixel_" in name:
                    self._by_size[key][name] = _shape_only(value)
        return ids


def _shape_only(pixels: Any) -> Any:
    """Tensors of the same shapes that take no memory."""
    if isinstance(pixels, list | tuple):
        return [_shape_only(tensor) for tensor in pixels]
    return pixels.new_zeros(()).expand(pixels.shape) if isinstance(pixels, Tensor) else pixels
