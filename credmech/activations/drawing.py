"""Draw what was computed from a cache over the prompt's image."""

from collections.abc import Sequence

import plotly.graph_objects as go
from numpy.typing import ArrayLike

from credmech import overlays
from credmech.arguments import as_whole
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.positions import At, Region, as_at
from credmech.prompts import Prompt, as_prompts
from credmech.sites import Site


def overlay(
    model: Model,
    prompt: Prompt,
    values: ArrayLike,
    site: str | Site = "resid_post",
    at: At = "image",
    image: int = 0,
    *,
    combine: overlays.Combine = "finest",
    text: Sequence[object] | None = None,
    title: str | None = None,
    color_title: str | None = None,
    limit: float | None = None,
) -> go.Figure:
    """Draw `[position]` values over a prompt's image. `site` and `at` are those of their `cache`.

    Positions that show no part of that image are left out.

    Args:
        image: Which of the prompt's images to draw.
        combine: What to show where tiles and a thumbnail overlap. `"finest"` shows the smallest
            token's value, which suits a score. `"sum"` suits amounts that add, such as attention.
        text: A word for each position, shown on hover and written where it fits.
        limit: The magnitude at which the colours end; by default the largest.
    """
    prompts, at = as_prompts(prompt), as_at(at)
    if len(prompts) != 1:
        raise CredmechError(f"An overlay is drawn on one prompt, not on {len(prompts)}.")
    encoded, images = model.prompt_encoder.outline(prompts[0]), prompts[0].images()
    image = Region(image=as_whole(image, "image", 0)).which_image(len(images), encoded.label)
    first_site = model.sites(site)[0]
    positions = encoded.positions_in(first_site, at)
    values = overlays.as_floats(values)
    if values.shape != (len(positions),):
        raise CredmechError(
            f"at={at!r:.80} names {len(positions)} positions of {first_site.kind}, and the values "
            f"have the shape {values.shape}. Give one number for each, and the site and at= that "
            "they came from."
        )
    image_indices, boxes = encoded.boxes_in(first_site, positions)
    if not (image_indices == image).any():
        raise CredmechError(f"at={at!r:.80} names no part of image {image} of {encoded.label}.")
    boxes[image_indices != image] = float("nan")
    return overlays.overlay(images[image], boxes, values, title, color_title, text, combine, limit)
