"""Which part of an image each image token stands for."""

import math
from typing import Any

import einops
import numpy as np
import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from credmech.errors import CredmechError
from credmech.model.encoding import Encoder
from credmech.model.processing import Shown


def image_regions(
    encoder: Encoder, size: tuple[int, int], tokens: int, grid: tuple[int, int]
) -> list[list[int]]:
    """For each region of a grid, row by row, the ranks of the image tokens centred in it."""
    centres = token_centres(encoder, size, tokens)
    cells = (centres * torch.tensor(grid)).floor().clamp(min=0).minimum(torch.tensor(grid) - 1)
    region = cells[:, 0] * grid[1] + cells[:, 1]
    return [(region == index).nonzero()[:, 0].tolist() for index in range(grid[0] * grid[1])]


def token_centres(encoder: Encoder, size: tuple[int, int], tokens: int) -> Float[Tensor, "token 2"]:
    """Each token's (y, x) as a share of the image, or NaN for one that shows only padding.

    The processor is given an image whose colours spell out their own coordinates, so that its
    crops, tiles and thumbnails need not be known.
    """
    width, height = size
    y, x = np.meshgrid(
        (np.arange(height) + 0.5) / height, (np.arange(width) + 0.5) / width, indexing="ij"
    )
    ramp = Image.fromarray((np.stack([y, x, np.ones_like(x)], -1) * 255).round().astype(np.uint8))
    text = encoder.processor.image_token
    inputs = encoder.processing.inputs(
        text, Shown([ramp], ""), special=False, label="an image of this size"
    )
    shape = _token_grid(encoder.processor.image_processor, inputs)
    if shape is not None and math.prod(shape) == tokens:
        return torch.cartesian_prod(*((torch.arange(n) + 0.5) / n for n in shape))
    pixels = inputs.get("pixel_values")
    if (
        shape is None
        and isinstance(pixels, Tensor)
        and pixels.ndim >= 4
        and "image_sizes" not in inputs
    ):
        tiles = pixels.reshape(-1, *pixels.shape[-3:])
        side = math.isqrt(tokens // len(tiles))
        if side**2 * len(tiles) == tokens and tiles.shape[-1] == tiles.shape[-2]:
            return _from_tiles(encoder.processor.image_processor, tiles, side)
    raise CredmechError(
        f"Cannot tell where on the page the {tokens} image tokens of "
        f'{type(encoder.processor).__name__} lie. Patch them with at="each", within="image".'
    )


def _token_grid(processor: Any, inputs: dict[str, Any]) -> tuple[int, int] | None:
    """Rows and columns of tokens, for processors that keep an image whole and state its grid."""
    if "image_grid_thw" in inputs:
        rows, columns = inputs["image_grid_thw"][0, 1:] // processor.merge_size
    elif "image_position_ids" in inputs:
        columns, rows = (
            inputs["image_position_ids"][0].amax(0) + 1
        ) // processor.pooling_kernel_size
    else:
        return None
    return int(rows), int(columns)


def _from_tiles(
    processor: Any, tiles: Float[Tensor, "tile 3 y x"], side: int
) -> Float[Tensor, "token 2"]:
    pooled = torch.nn.functional.adaptive_avg_pool2d(tiles.float(), side)
    colours = einops.rearrange(pooled, "tile colour y x -> (tile y x) colour")
    if processor.do_normalize:
        colours = colours * torch.tensor(processor.image_std) + torch.tensor(processor.image_mean)
    return colours[:, :2].where(colours[:, 2:] > 0.9, torch.nan)
