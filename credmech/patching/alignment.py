"""Whether two prompts' positions line up."""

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
    if len(parts_of(at)) > 1 and _ranks(site, donor, at) != _ranks(site, recipient, at):
        how = "come in another order, or have parts of other lengths; patch each part with replace"
        raise _misaligned(model, site, *pair, at, how)
    if site.spec.by_key:
        theirs, ours = donor.n_keys(site), recipient.n_keys(site)
        if theirs != ours:
            raise CredmechError(
                f"{site.kind} has a value for each key, so patching it needs equal lengths: "
                f"{donor.label} has {theirs} positions, and {recipient.label} has {ours}."
            )
    if not site.in_encoder:
        _require_same_kinds(model, site, *pair, at)
    if site.kind.startswith(VISION) and not _show_same_places(site, *pair, at):
        raise _misaligned(model, site, *pair, at, "show different parts of their images")


def _ranks(site: Site, prompt: Encoded, at: At) -> list[list[int]]:
    """Where each part of a list of positions lies within their union."""
    rank = {position: place for place, position in enumerate(prompt.positions_in(site, at))}
    return [[rank[each] for each in prompt.positions_in(site, part)] for part in parts_of(at)]


def _require_same_kinds(model: Model, site: Site, a: Encoded, b: Encoded, at: At) -> None:
    images = [set(prompt.spans.get("image", ())) for prompt in (a, b)]
    kinds = [
        [p in own for p in prompt.positions_in(site, at)]
        for prompt, own in zip((a, b), images, strict=True)
    ]
    if kinds[0] != kinds[1]:
        raise _misaligned(model, site, a, b, at, "are image tokens in one and text in the other")
    for name in ("image_grid_thw", "image_position_ids") if any(kinds[0]) else ():
        if name in a.visual and not torch.equal(a.visual[name], b.visual[name]):
            raise _misaligned(model, site, a, b, at, "lie on image grids of different shapes")


def _show_same_places(site: Site, a: Encoded, b: Encoded, at: At) -> bool:
    """Images of different sizes line up if they are resized and tiled alike."""
    if _sizes(a) == _sizes(b):
        return True
    theirs, ours = (_relative_boxes(site, prompt, at) for prompt in (a, b))
    half = (ours[:, 2:] - ours[:, :2]).repeat(1, 2) / 2
    return bool((((theirs - ours).abs() < half) | (theirs.isnan() & ours.isnan())).all())


def _relative_boxes(site: Site, prompt: Encoded, at: At) -> Float[Tensor, "position 4"]:
    images, boxes = prompt.boxes_in(site, prompt.positions_in(site, at))
    return boxes / torch.tensor(_sizes(prompt))[images].repeat(1, 2)


def _sizes(prompt: Encoded) -> list[tuple[int, int]]:
    return [] if prompt.geometry is None else list(prompt.geometry.sizes)


def _misaligned(
    model: Model, site: Site, a: Encoded, b: Encoded, at: At, how: str
) -> CredmechError:
    lines = [f"The positions to patch do not line up: they {how}."]
    for prompt in (a, b):
        positions = prompt.positions_in(site, at)
        if site.kind.startswith(VISION):
            lines.append(f"{prompt.label} has {len(positions)}, in images of {_sizes(prompt)}")
        else:
            tokens = model.spell(prompt.ids[position] for position in positions)
            shown = tokens if len(tokens) <= 120 else [*tokens[:60], "...", *tokens[-60:]]
            lines.append(f"{prompt.label} has {len(tokens)}: {shown}")
    return CredmechError("\n".join(lines))
