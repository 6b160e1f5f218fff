"""Find which pixels lie behind each encoder row and image token, for images of given sizes.

The processor is given images whose values are their own coordinates, and a `Skeleton` is given
what it makes of them. Both are affine, so differences from a blank image yield the mean and the
variance of x and y behind each output. A uniform box of width w has the variance w² / 12.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from PIL import Image
from torch import Tensor

from credmech.errors import CredmechError
from credmech.model.vision.processing import ImageSizes, Processing, PromptImages
from credmech.model.vision.ramps import pixels_of
from credmech.model.vision.skeleton import Skeleton

_MIN_SHARE = 1e-3
"""A smaller share of a patch or token that lies on the image counts as none."""
_BOX_GRID = 2**-7
"""Boxes are rounded to this many pixels, so that a centre on a region's edge is exactly on it."""


@dataclass(frozen=True)
class Places:
    """Where some rows or tokens lie.

    Attributes:
        share: How much of each shows an image, and not padding.
        image: Which image each was made from, or -1 where that is not known.
        centre: The mean (x, y) of what it shows, in that image's pixels; NaN where it shows none.
        variance: Their variance.
        size: That image's width and height.
    """

    share: Float[Tensor, " n"]
    image: Int[Tensor, " n"]
    centre: Float[Tensor, "n 2"]
    variance: Float[Tensor, "n 2"]
    size: Int[Tensor, "n 2"]

    @cached_property
    def boxes(self) -> Float[Tensor, "n 4"]:
        """Each as (left, top, right, bottom)."""
        centre = (self.centre / _BOX_GRID).round() * _BOX_GRID
        half_width = (3 * self.variance.clamp(min=0)).sqrt()
        half = (half_width / _BOX_GRID).round().clamp(min=1) * _BOX_GRID
        return torch.cat(
            [(centre - half).clamp(min=0), (centre + half).minimum(self.size)], -1
        ).float()


class Trace:
    """The rows and tokens of one set of image sizes. Each part is worked out when first used."""

    def __init__(
        self, skeleton: Skeleton, processing: Processing, text: str, sizes: ImageSizes
    ) -> None:
        self._skeleton, self._sizes = skeleton, sizes
        self._pixels = partial(pixels_of, processing, text, sizes)
        blank = PromptImages([Image.new("RGB", size) for size in sizes], "")
        inputs = skeleton.encoder_inputs(
            processing.inputs(text, blank, special=False, label="a blank image")
        )
        self._shape = inputs.pop("pixel_values").shape
        self._other_inputs = {name: _compact(value) for name, value in inputs.items()}
        self._blank = skeleton.rows(self._inputs(torch.zeros(())))
        self.is_padding: Bool[Tensor, " row"] = skeleton.is_padding.flatten()
        self._gain = skeleton.rows(self._inputs(torch.ones(()))) - self._blank
        self.is_patch: Bool[Tensor, " row"] = (self._gain != 0).flatten() & ~self.is_padding

    @cached_property
    def rows(self) -> Places:
        """The places of the encoder's rows."""
        sizes = self._sizes
        blank = self._pixels([torch.zeros(1, 1)] * len(sizes))
        white = self._pixels([torch.ones(1, 1)] * len(sizes)).sub_(blank)
        # It is 0 on padding. Dividing by it also undoes each colour's normalisation.
        weight = (white / white.max()).clamp_(min=0)
        share = self._row_means(weight)

        def at_pixels(fields: Sequence[Tensor]) -> Tensor:
            return self._pixels(fields).sub_(blank).div_(white).nan_to_num_(0, 0, 0).double()

        image = torch.zeros_like(share)
        if len(sizes) > 1:
            indices = [torch.full((1, 1), float(index)) for index in range(len(sizes))]
            image = self._row_means(at_pixels(indices).mul_(weight)) / share
        longest = max(map(max, sizes))
        across = [(torch.arange(width)[None] + 0.5) / longest for width, _ in sizes]
        down = [(torch.arange(height)[:, None] + 0.5) / longest for _, height in sizes]
        means, squares = [], []
        for ramps in (across, down):
            coordinate = at_pixels(ramps)
            means.append(self._row_means(weighted := coordinate * weight) / share)
            squares.append(self._row_means(weighted.mul_(coordinate)) / share)
        centre = torch.stack(means, -1) * longest
        variance = torch.stack(squares, -1) * longest**2 - centre**2
        # That is the variance of n pixels' centres, (n² - 1) / 12; their area has 1 / 12 more.
        # Where padding cuts a patch short, its other axis tells the size of a pixel.
        is_whole = (share > share.max() * (1 - _MIN_SHARE))[:, None]
        uncut = variance.where(is_whole, variance.amax(-1, keepdim=True))
        variance += uncut / (self._skeleton.patch_side**2 - 1)
        return self._places(
            share, image, centre, variance, [self._blank.shape[1]] * len(self._blank)
        )

    @cached_property
    def tokens(self) -> Places:
        """The places of the image tokens, in the order in which they fill the placeholders."""
        rows, inputs = self.rows, self._inputs(torch.zeros(()))

        def run(values: Tensor) -> list[Tensor]:
            return self._skeleton.tokens(inputs, values.nan_to_num().reshape(self._blank.shape))

        groups = run(torch.zeros_like(rows.share))
        blank = torch.cat(groups)
        gain = torch.cat(run(torch.ones_like(rows.share))) - blank

        def mean(values: Tensor | float) -> Tensor:
            return (torch.cat(run(rows.share * values)) - blank) / gain

        share = mean(1.0).nan_to_num()
        if not torch.allclose(mean(-3.0).nan_to_num(), -3 * share, atol=_MIN_SHARE):
            raise CredmechError("its projector mixes patches by their content")
        image = mean(rows.image) / share if len(self._sizes) > 1 else torch.zeros_like(share)
        centre = torch.stack([mean(axis) / share for axis in rows.centre.T], -1)
        squares = [mean(axis) / share for axis in (rows.variance + rows.centre**2).T]
        variance = torch.stack(squares, -1) - centre**2
        places = self._places(share, image, centre, variance, [len(group) for group in groups])
        if len(places.boxes) > len(groups) and len(places.boxes.unique(dim=0)) <= len(groups):
            raise CredmechError("each of them is made from a whole image or tile")
        return places

    def _places(
        self, share: Tensor, image: Tensor, centre: Tensor, variance: Tensor, groups: list[int]
    ) -> Places:
        """Check the measurements. Padding and separators are assigned to their tile's image."""
        on_image = share > _MIN_SHARE
        index = image.nan_to_num().round().long().where(on_image, -1)
        limits = torch.tensor(self._sizes)[index.clamp(0, len(self._sizes) - 1)]
        is_valid = ((image - index).abs() < _MIN_SHARE) & ((centre > 0) & (centre < limits)).all(-1)
        if not is_valid[on_image].all() or len(index[on_image].unique()) != len(self._sizes):
            raise CredmechError("it does more to an image than resize, cut, pad and pool it")
        for group in index.split(groups):
            if len(owners := group[group >= 0].unique()) == 1:
                group.copy_(owners)
        centre = centre.where(on_image[:, None], torch.nan)
        return Places(share.where(on_image, 0), index, centre, variance, limits)

    def _row_means(self, pixels: Tensor) -> Float[Tensor, " row"]:
        means = (self._skeleton.rows(self._inputs(pixels)) - self._blank) / self._gain
        return means.flatten().where(self.is_patch, 0)

    def _inputs(self, pixels: Tensor) -> dict[str, Any]:
        # Idefics3 drops a tile that is all zeros, so 1 stands for blank.
        return self._other_inputs | {"pixel_values": (1 + pixels.double()).expand(self._shape)}


def _compact(value: Any) -> Any:
    """If a mask has one value at every pixel, return it as a view that takes no memory."""
    if isinstance(value, Tensor) and value.ndim > 2 and value.min() == value.max():
        return value.max().expand(value.shape)
    return value
