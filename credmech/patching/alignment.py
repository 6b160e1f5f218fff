"""Check that a donor's and a recipient's positions correspond one to one."""

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.positions import At, parts_of
from credmech.sites import VISION, Site


def require_same_count(model: Model, site: Site, a: Encoded, b: Encoded, at: At) -> None:
    """Raise, showing both tokenizations, unless `at` names equally many positions in both."""
    if len(a.positions_in(site, at)) != len(b.positions_in(site, at)):
        raise _misaligned(model, site, a, b, at, "differ in number")


def require_lined_up(model: Model, site: Site, donor: Encoded, recipient: Encoded, at: At) -> None:
    """Raise unless the positions that `at` names correspond one to one, and any keys do too."""
    pair = donor, recipient
    require_same_count(model, site, *pair, at)
    if len(parts_of(at)) > 1 and _indices_by_part(site, donor, at) != _indices_by_part(
        site, recipient, at
    ):
        how = "come in another order, or have parts of other lengths; patch each part with replace"
        raise _misaligned(model, site, *pair, at, how)
    if site.spec.by_key and donor.n_keys(site) != recipient.n_keys(site):
        raise CredmechError(
            f"{site.kind} has a value for each key, so patching it needs equal lengths: "
            f"{donor.label} has {donor.n_keys(site)} positions, and {recipient.label} has "
            f"{recipient.n_keys(site)}."
        )
    if not site.in_encoder:
        _require_same_modality(model, site, *pair, at)
    if site.kind.startswith(VISION) and not _cover_same_pixels(site, *pair, at):
        raise _misaligned(model, site, *pair, at, "show different parts of their images")


def _indices_by_part(site: Site, prompt: Encoded, at: At) -> list[list[int]]:
    """For each item of a list `at`, the indices of its positions among all that `at` names."""
    index_of = {position: index for index, position in enumerate(prompt.positions_in(site, at))}
    return [[index_of[p] for p in prompt.positions_in(site, part)] for part in parts_of(at)]


def _require_same_modality(model: Model, site: Site, a: Encoded, b: Encoded, at: At) -> None:
    def is_image(prompt: Encoded) -> list[bool]:
        image = set(prompt.spans.get("image", ()))
        return [position in image for position in prompt.positions_in(site, at)]

    if is_image(a) != is_image(b):
        raise _misaligned(model, site, a, b, at, "are image tokens in one and text in the other")
    for name in ("image_grid_thw", "image_position_ids") if any(is_image(a)) else ():
        if name in a.visual and not torch.equal(a.visual[name], b.visual[name]):
            raise _misaligned(model, site, a, b, at, "lie on image grids of different shapes")


def _cover_same_pixels(site: Site, a: Encoded, b: Encoded, at: At) -> bool:
    """Images of different sizes line up if they are resized and tiled alike."""
    if _image_sizes(a) == _image_sizes(b):
        return True
    a_boxes, b_boxes = (_relative_boxes(site, prompt, at) for prompt in (a, b))
    half_box = (b_boxes[:, 2:] - b_boxes[:, :2]).repeat(1, 2) / 2
    is_close = (a_boxes - b_boxes).abs() < half_box
    return bool((is_close | (a_boxes.isnan() & b_boxes.isnan())).all())


def _relative_boxes(site: Site, prompt: Encoded, at: At) -> Float[Tensor, "position 4"]:
    images, boxes = prompt.boxes_in(site, prompt.positions_in(site, at))
    return boxes / torch.tensor(_image_sizes(prompt))[images].repeat(1, 2)


def _image_sizes(prompt: Encoded) -> list[tuple[int, int]]:
    return [] if prompt.geometry is None else list(prompt.geometry.sizes)


def _misaligned(
    model: Model, site: Site, a: Encoded, b: Encoded, at: At, how: str
) -> CredmechError:
    lines = [f"The positions to patch do not line up: they {how}."]
    for prompt in (a, b):
        positions = prompt.positions_in(site, at)
        if site.kind.startswith(VISION):
            lines.append(
                f"{prompt.label} has {len(positions)}, in images of {_image_sizes(prompt)}"
            )
        else:
            tokens = model.spell(prompt.ids[position] for position in positions)
            shown = tokens if len(tokens) <= 120 else [*tokens[:60], "...", *tokens[-60:]]
            lines.append(f"{prompt.label} has {len(tokens)}: {shown}")
    return CredmechError("\n".join(lines))
