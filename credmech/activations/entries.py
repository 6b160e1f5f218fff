"""What a store keeps of a prompt beside its rows: its text, thumbnails and digests."""

import os
from typing import Any

import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from credmech.activations.shard_writer import ShardEntry
from credmech.activations.streaming import Cached
from credmech.errors import CredmechError
from credmech.images import ImageLike, image_digest, image_size, open_image
from credmech.model.core import Model
from credmech.positions import at_to_json
from credmech.prompts import Prompt
from credmech.sites import Site
from credmech.store import files
from credmech.store.images import to_base64

THUMBNAIL_SIDE = 256


def rows_to_store(cached: Cached, pool: str | None) -> dict[str, Tensor]:
    """The prompt's activations by site, or with `pool` their mean as a single row."""
    if not pool:
        return cached.values
    means = (rows.mean(0, keepdim=True, dtype=torch.float64) for rows in cached.values.values())
    return {name: mean.float() for name, mean in zip(cached.values, means, strict=True)}


def entry_of(
    model: Model, start: int, prompt: Prompt, cached: Cached, pool: str | None
) -> ShardEntry:
    """The entry of a prompt in the chunk that begins with number `start`."""
    positions, token_ids = torch.as_tensor(cached.positions), torch.as_tensor(cached.token_ids)
    has_tokens = not pool and cached.token_ids[0] >= 0
    if pool:
        positions = token_ids = torch.tensor([-1])
    images = prompt.images()
    first, *others = [to_base64(thumbnail(image), "jpeg") for image in images] or [""]
    record = {
        "text": "\n".join(prompt.texts()),
        "tokens": model.spell_text(cached.token_ids) if has_tokens else [],
        "image_paths": [os.fspath(path) for path in images if isinstance(path, str | os.PathLike)],
        "thumbnail": first,
        "other_thumbnails": others,
    }
    shows_patches = (
        images and not pool and {-1, model.prompt_encoder.image_id} & set(cached.token_ids)
    )
    site = Site.parse(next(iter(cached.values)))
    boxes = _boxes(model, prompt, site, cached.positions) if shows_patches else None
    digest = prompt_digest(prompt) ^ _form_digest(prompt)
    return ShardEntry(
        start + cached.index, digest, group_of(prompt), record, positions, token_ids,
        rows_to_store(cached, pool), cached.bos, boxes,
    )  # fmt: skip


def prompt_digest(prompt: Prompt) -> int:
    """A digest of the prompt's text, images and spans."""
    messages = [
        {**message, "content": [part.get("text") for part in message["content"]]}
        for message in prompt.messages()
    ]
    spans = {name: at_to_json(span) for name, span in prompt.spans.items()}
    return _integer_digest([messages, _image_digests(prompt), spans, prompt.chat])


def matches_digest(prompt: Prompt, stored: int, allow_legacy: bool = True) -> bool:
    """Whether a store's digest is this prompt's. Before version 3, it left out `prompt.form`."""
    difference = stored ^ prompt_digest(prompt)
    return difference == _form_digest(prompt) or (allow_legacy and difference == 0)


def _form_digest(prompt: Prompt) -> int:
    form = prompt.form + (str(prompt.generated.ids) if prompt.generated else "")
    return _integer_digest(form) if form else 0


def group_of(prompt: Prompt) -> int:
    """A digest of the images, if any: prompts that begin with the same image share its rows."""
    return _integer_digest(_image_digests(prompt)) if prompt.images() else prompt_digest(prompt)


def thumbnail(image: ImageLike, side: int = THUMBNAIL_SIDE) -> Image.Image:
    """A copy of the image that is at most `side` pixels wide and high."""
    picture = open_image(image)
    picture.thumbnail((side, side))
    return picture


def _boxes(
    model: Model, prompt: Prompt, site: Site, positions: list[int]
) -> Float[Tensor, "row 5"] | None:
    """Each position's box in its image, or None if the model's patch layout is unknown."""
    try:
        boxes = model.prompt_encoder.outline(prompt).placed_boxes(site, positions).float()
    except CredmechError:
        return None
    sizes = torch.tensor([image_size(image) for image in prompt.images()])
    boxes[:, 1:] /= sizes[boxes[:, 0].long()].repeat(1, 2)
    return boxes


def _image_digests(prompt: Prompt) -> list[str]:
    return [
        files.file_digest(image)
        if isinstance(image, str | os.PathLike)
        else image_digest([open_image(image)])
        for image in prompt.images()
    ]


def _integer_digest(value: Any) -> int:
    return int(files.json_digest(value)[:15], 16)
