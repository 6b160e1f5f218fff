"""A grid's axis over positions: one token or patch a step, or one region of the image."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from jaxtyping import Float
from PIL import Image
from torch import Tensor

from credmech.arguments import as_list, as_whole
from credmech.errors import CredmechError
from credmech.images import image_size, open_image
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.patching.alignment import require_same_count
from credmech.positions import At
from credmech.prompts import Prompt
from credmech.sites import Site


@dataclass(frozen=True)
class PositionAxis:
    """`groups(prompt)` gives, for each step, its indices among the patched positions.

    `page`, `images` and `boxes` are for an overlay, as in `PatchResult`.
    """

    name: str
    steps: Sequence[int]
    labels: Iterable[str]
    groups: Callable[[Encoded], list[list[int]]]
    page: tuple[Image.Image, tuple[int, int]] | None = None
    images: list[Image.Image] = field(default_factory=list)
    boxes: Float[Tensor, "step 5"] | None = None


def each_position(model: Model, site: Site, prompt: Prompt, role: str, within: At) -> PositionAxis:
    """A step for each position of `within`, labelled by the first prompt's tokens."""
    first = model.prompt_encoder.encode(prompt, 0, role)
    steps = list(first.positions_in(site, within))

    def groups(other: Encoded) -> list[list[int]]:
        require_same_count(model, site, first, other, within)
        return [[index] for index in range(len(steps))]

    if site.in_encoder:
        labels = [str(step) for step in steps]
    else:
        tokens = model.spell(first.ids[step] for step in steps)
        labels = [f"{step} {token}" for step, token in zip(steps, tokens, strict=True)]
    axis = PositionAxis("position", steps, labels, groups)
    if site.in_encoder or set(steps) & set(first.spans.get("image", ())):
        # If tokens cannot be mapped to pixels in this model, the result just has no overlay.
        with contextlib.suppress(CredmechError):
            images = list(map(open_image, prompt.images()))
            axis = replace(axis, images=images, boxes=first.placed_boxes(site, steps))
    return axis


def image_regions(
    site: Site, donors: Sequence[Prompt], recipients: Sequence[Prompt], grid: tuple[int, int]
) -> PositionAxis:
    """A step for each region of a grid, row by row, with the positions centred in it."""
    sides = as_list(grid, "grid", ordered=True)
    if len(sides) != 2:
        raise CredmechError(f"grid must be (rows, columns), not {grid!r:.80}.")
    down, across = (as_whole(side, "Each side of grid", 1, 2**31) for side in sides)
    for pair, prompts in enumerate(zip(donors, recipients, strict=True)):
        donor_size, recipient_size = map(_only_size, prompts)
        if donor_size != recipient_size:
            raise CredmechError(
                f"The images of pair {pair} differ in size: {donor_size} and {recipient_size}."
            )

    def groups(prompt: Encoded) -> list[list[int]]:
        _, boxes = prompt.boxes_in(site, prompt.positions_in(site, "image"))
        assert prompt.geometry is not None
        width, height = prompt.geometry.sizes[0]
        x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).T
        region = (y * down / height).floor() * across + (x * across / width).floor()
        if len(region[(region >= 0) & (region < down * across)].unique()) < down * across:
            raise CredmechError(
                f"A grid of {(down, across)} has regions that hold no image token; coarsen it."
            )
        return [(region == index).nonzero()[:, 0].tolist() for index in range(down * across)]

    # A generator, since `groups` may still refuse a grid of millions.
    labels = (f"row {row}, column {column}" for row in range(down) for column in range(across))
    page = open_image(recipients[0].images()[0]), (down, across)
    return PositionAxis("region", range(down * across), labels, groups, page)


def _only_size(prompt: Prompt) -> tuple[int, int]:
    if len(images := prompt.images()) != 1:
        raise CredmechError(f"patch_image needs one image in each prompt, not {len(images)}.")
    return image_size(images[0])
