"""Which part of which image each of a prompt's image tokens and encoder rows stands for."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from credmech.errors import CredmechError
from credmech.model.hooks.lock import lock_of
from credmech.model.hooks.torch_hooks import unhooked
from credmech.model.vision.encoder import cross_attends
from credmech.model.vision.processing import ImageSizes, Processing
from credmech.model.vision.skeleton import Skeleton
from credmech.model.vision.tracing import Places, Trace
from credmech.positions import Named, Region

_MAX_TRACES = 128
"""A trace takes about 100 bytes for each row of the encoder."""


class Tracer:
    """Traces where a model's patches and image tokens lie, cached by image sizes and settings."""

    def __init__(self, hf: Any, processing: Processing) -> None:
        self._core = hf.get_base_model() if hasattr(type(hf), "get_base_model") else hf
        self._processing = processing
        self._config: str | None = None
        self._traces: OrderedDict[object, Trace] = OrderedDict()

    def frozen(self) -> "Tracer":
        """A tracer that keeps the processor's current settings, even if they are changed later."""
        processor = copy.copy(self._processing.processor)
        processor.image_processor = copy.deepcopy(processor.image_processor)
        return Tracer(self._core, Processing(processor, dict(self._processing.image_kwargs)))

    def trace(self, text: str, sizes: ImageSizes) -> Trace:
        """The trace for any text with images of these sizes. Call it while `tracing`."""
        if (config := repr(vars(self._core.config))) != self._config:
            if cross_attends(self._core):
                raise CredmechError("its images reach the decoder by cross-attention")
            self._skeleton = Skeleton(self._core)
            self._config = config
            self._traces.clear()
        key = (*sizes, self._processing.settings)
        if key not in self._traces:
            self._traces[key] = Trace(self._skeleton, self._processing, text, sizes)
        self._traces.move_to_end(key)
        if len(self._traces) > _MAX_TRACES:
            self._traces.popitem(last=False)
        return self._traces[key]

    @contextmanager
    def tracing(self, what: str) -> Iterator[None]:
        """Lock the model and hide global hooks. An error says that `what` cannot be located."""
        try:
            with lock_of(self._core).lock, unhooked(nn.Module()), torch.device("cpu"):
                yield
        except Exception as error:  # It runs the model's own code on inputs that are new to it.
            reason = error if isinstance(error, CredmechError) else f"it raised {error!r:.200}"
            raise CredmechError(
                f"Cannot tell where {what} lie in {type(self._core).__name__}: {reason}."
            ) from error


@dataclass(frozen=True, eq=False)
class Geometry:
    """Where one prompt's patches and image tokens lie in its images, computed on first use.

    A token's rank is its index in `image_tokens`, the positions of the prompt's placeholders.
    """

    tracer: Tracer
    text: str
    sizes: ImageSizes
    image_tokens: Sequence[int]
    label: str

    @property
    def n_rows(self) -> int:
        """How many rows the encoder's blocks have, padding included."""
        return len(self._trace.is_patch)

    def rows_at(self, at: Named) -> list[int]:
        """The encoder's rows that a name or a region stands for."""
        if at == "all":
            return _indices(~self._trace.is_padding)
        if at == "image" or (isinstance(at, Region) and self._is_whole_image(at)):
            return _indices(self._trace.is_patch)
        if isinstance(at, Region):
            return self._select(at, self._rows, self._trace.is_patch, "patch")
        raise CredmechError(
            f"The image encoder's positions are patches, so at={at!r} names none of them. Use "
            'at="image", a Region or indices.'
        )

    def tokens_in(self, region: Region) -> list[int]:
        """The ranks of the image tokens in a region."""
        tokens = torch.tensor(self.image_tokens)
        if self._is_whole_image(region):
            return list(range(len(tokens)))
        run = (tokens.diff(prepend=tokens[:1]) > 1).cumsum(0)
        if region.box is None and region.mask is None and run[-1] + 1 == len(self.sizes):
            return _indices(run == (region.image or 0))  # Each image is one unbroken run.
        return self._select(region, self._tokens, torch.ones_like(run).bool(), "image token")

    def row_boxes(self, rows: Sequence[int]) -> tuple[Int[Tensor, " n"], Float[Tensor, "n 4"]]:
        """The image and the box of each of these rows."""
        return _boxes(self._rows, rows)

    def token_boxes(self, ranks: Sequence[int]) -> tuple[Int[Tensor, " n"], Float[Tensor, "n 4"]]:
        """The image and the box of each of these tokens. The rank -1 stands for text."""
        return _boxes(self._tokens, ranks)

    @cached_property
    def _trace(self) -> Trace:
        with self.tracer.tracing(f"the patches of {self.label}"):
            return self.tracer.trace(self.text, self.sizes)

    @cached_property
    def _rows(self) -> Places:
        trace = self._trace
        with self.tracer.tracing(f"the patches of {self.label}"):
            return trace.rows

    @cached_property
    def _tokens(self) -> Places:
        trace = self._trace
        with self.tracer.tracing(f"the image tokens of {self.label}"):
            if (n_traced := len(trace.tokens.image)) != len(self.image_tokens):
                raise CredmechError(
                    f"it makes {n_traced} of them for {len(self.image_tokens)} placeholders"
                )
            return trace.tokens

    def _is_whole_image(self, region: Region) -> bool:
        """Whether it is the whole of the only image. Raises if it does not fit the images."""
        image = region.which_image(len(self.sizes), self.label)
        region.require_within(self.sizes[image], self.label)
        return len(self.sizes) == 1 and region.box is None and region.mask is None

    def _select(
        self, region: Region, places: Places, among: Bool[Tensor, " n"], unit: str
    ) -> list[int]:
        chosen = among & (places.image == (region.image or 0))
        if region.box is None and region.mask is None:
            if (places.image[among] < 0).any():
                raise CredmechError(f"Cannot tell the image of every {unit} in {self.label}.")
            return _indices(chosen)
        candidates = (chosen & (places.share > 0)).nonzero()[:, 0]
        boxes = places.boxes[candidates]
        if selected := candidates[region.holds(boxes.numpy())].tolist():
            return selected
        width, height = (boxes[:, 2:] - boxes[:, :2]).median(0).values.tolist()
        raise CredmechError(
            f"at={region} holds the centre of no {unit} of {self.label}. Each is about "
            f"{width:.3g} by {height:.3g} pixels of that image."
        )


def _indices(chosen: Bool[Tensor, " n"]) -> list[int]:
    return chosen.nonzero()[:, 0].tolist()


def _boxes(
    places: Places, indices: Sequence[int]
) -> tuple[Int[Tensor, " n"], Float[Tensor, "n 4"]]:
    index = torch.as_tensor(indices, dtype=torch.long)
    on_image = (index >= 0) & (places.share[index] > 0)
    boxes = places.boxes[index].where(on_image[:, None], torch.nan)
    return places.image[index].where(on_image, -1), boxes
