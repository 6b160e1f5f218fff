"""Find which pixels lie behind each encoder row and image token, for images of given sizes.

The processor is given images whose values are their own coordinates, and a `Skeleton` is given
what it makes of them. Both are affine, so differences from a blank image yield the mean and the
variance of x and y behind each output. A uniform box of width w has the variance w² / 12.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.overrides import TorchFunctionMode

from credmech.errors import CredmechError
from credmech.model.processing import Processing, Shown, Sizes
from credmech.model.skeleton import Skeleton

_WHITE = 255.0
_NOTHING = 1e-3
"""A smaller share of a patch or token that lies on the image counts as none."""
_STEP = 2**-7
"""Boxes are rounded to this many pixels, so that a centre on a region's edge is exactly on it."""


@dataclass(frozen=True)
class Places:
    """Where some rows or tokens lie.

    Attributes:
        share: How much of each shows an image, and not padding.
        image: Which image each was made from, or -1 where that is not known.
        centre: The mean (x, y) of what it shows, in that image's pixels; NaN where it shows none.
        variance: Their variance.
    """

    share: Float[Tensor, " n"]
    image: Int[Tensor, " n"]
    centre: Float[Tensor, "n 2"]
    variance: Float[Tensor, "n 2"]

    @cached_property
    def boxes(self) -> Float[Tensor, "n 4"]:
        """Each as (left, top, right, bottom)."""
        centre = (self.centre / _STEP).round() * _STEP
        half = ((3 * self.variance.clamp(min=0)).sqrt() / _STEP).round().clamp(min=1) * _STEP
        return torch.cat([centre - half, centre + half], -1).float()


class Trace:
    """The rows and tokens of one set of image sizes. Each part is worked out when first used."""

    def __init__(self, skeleton: Skeleton, processing: Processing, text: str, sizes: Sizes) -> None:
        self._skeleton, self._processing, self._text, self._sizes = (
            skeleton,
            processing,
            text,
            sizes,
        )
        self._others = self._process([torch.zeros(1, 1)] * len(sizes))
        self._shape = self._others.pop("pixel_values").shape
        self._blank = skeleton.rows(self._inputs(torch.zeros(())))
        self.is_padding: Bool[Tensor, " row"] = skeleton.is_padding.flatten()
        self._gain = skeleton.rows(self._inputs(torch.ones(()))) - self._blank
        self.is_patch: Bool[Tensor, " row"] = (self._gain != 0).flatten() & ~self.is_padding

    @cached_property
    def rows(self) -> Places:
        """The places of the encoder's rows."""
        sizes = self._sizes
        blank = self._pixels([torch.zeros(1, 1)] * len(sizes))
        white = self._pixels([torch.ones(1, 1)] * len(sizes)) - blank
        # Normalising scales the colours differently, which no mean over them all may depend on.
        inside = (white.abs() > white.abs().max() / 4).double()

        def at_pixels(fields: Sequence[Tensor]) -> Tensor:
            return ((self._pixels(fields) - blank) / white).where(inside > 0, 0).double()

        share = self._row_means(inside)
        image = torch.zeros_like(share)
        if len(sizes) > 1:
            indices = [torch.full((1, 1), float(index)) for index in range(len(sizes))]
            image = self._row_means(at_pixels(indices)) / share
        longest = max(map(max, sizes))
        across = [(torch.arange(width)[None] + 0.5) / longest for width, _ in sizes]
        down = [(torch.arange(height)[:, None] + 0.5) / longest for _, height in sizes]
        means, variances = [], []
        for ramps in (across, down):
            coordinate = at_pixels(ramps)
            means.append(self._row_means(coordinate) / share)
            variances.append(self._row_means(coordinate.square_()) / share - means[-1] ** 2)
        side = self._skeleton.patch_side
        # That was the variance of n pixels' centres, (n² - 1) / 12, and not of the area they cover.
        variance = torch.stack(variances, -1) * side**2 / (side**2 - 1) * longest**2
        tiles = [self._blank.shape[1]] * len(self._blank)
        return self._places(share, image, torch.stack(means, -1) * longest, variance, tiles)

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
        if not torch.allclose(mean(-3.0).nan_to_num(), -3 * share, atol=_NOTHING):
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
        """Check what was measured. A tile's padding and separators go with the rest of it."""
        shows = share > _NOTHING
        index = image.nan_to_num().round().long().where(shows, -1)
        limits = torch.tensor(self._sizes)[index.clamp(0, len(self._sizes) - 1)]
        is_sound = ((image - index).abs() < _NOTHING) & ((centre > 0) & (centre < limits)).all(-1)
        if not is_sound[shows].all() or len(index[shows].unique()) != len(self._sizes):
            raise CredmechError("it does more to an image than resize, cut, pad and pool it")
        for group in index.split(groups):
            if len(owners := group[group >= 0].unique()) == 1:
                group.copy_(owners)
        return Places(
            share.where(shows, 0), index, centre.where(shows[:, None], torch.nan), variance
        )

    def _row_means(self, pixels: Tensor) -> Float[Tensor, " row"]:
        means = (self._skeleton.rows(self._inputs(pixels)) - self._blank) / self._gain
        return means.flatten().where(self.is_patch, 0)

    def _inputs(self, pixels: Tensor) -> dict[str, Any]:
        # Idefics3 drops a tile that is all zeros, so 1 stands for blank.
        return self._others | {"pixel_values": (1 + pixels.double()).expand(self._shape)}

    def _pixels(self, fields: Sequence[Float[Tensor, "#y #x"]]) -> Tensor:
        return self._process(fields)["pixel_values"]

    def _process(self, fields: Sequence[Float[Tensor, "#y #x"]]) -> dict[str, Any]:
        images = [
            (field * _WHITE).expand(3, height, width)
            for field, (width, height) in zip(fields, self._sizes, strict=True)
        ]
        with _ExactResizing():
            return self._processing.inputs(
                self._text, Shown(images, ""), special=False, label="an image of floats"
            )


class _ExactResizing(TorchFunctionMode):
    """Resize so that a ramp stays a ramp up to its edges, which the usual filters blur."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is not torch.nn.functional.interpolate or not kwargs.get("size"):
            return function(*args, **kwargs)
        height, width = kwargs["size"]
        return _stretched(_stretched(args[0], height, -2), width, -1)


def _stretched(image: Tensor, length: int, axis: int) -> Tensor:
    """Interpolate along one axis, and extrapolate at its ends."""
    image = image.movedim(axis, -1)
    shape, given = (*image.shape[:-1], length), image.shape[-1]
    # An axis that was only expanded is constant, and one line of it will do.
    image = image[tuple(slice(None if stride else 1) for stride in image.stride())]
    if image.shape[-1] > 1:
        position = (torch.arange(length, dtype=torch.float64) + 0.5) * given / length - 0.5
        low = position.floor().clamp(0, given - 2).long()
        image = image[..., low].lerp(image[..., low + 1], (position - low).to(image.dtype))
    return image.expand(shape).movedim(-1, axis)
