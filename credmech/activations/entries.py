"""What a store keeps of a prompt beside its rows: its text, its pictures and who it is."""

import base64
import io
import os
from typing import Any

import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from credmech.activations.shard_writer import Entry
from credmech.activations.streaming import Cached
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.prompts import Prompt
from credmech.prompts.images import ImageLike, image_digest, image_size, open_image
from credmech.sites import Site
from credmech.store import files

THUMBNAIL_SIDE = 256


def pooled(found: Cached, pool: str | None) -> dict[str, Tensor]:
    """The rows to store."""
    if not pool:
        return found.values
    means = (rows.mean(0, keepdim=True, dtype=torch.float64) for rows in found.values.values())
    return {name: mean.float() for name, mean in zip(found.values, means, strict=True)}


def entry_of(model: Model, start: int, prompt: Prompt, found: Cached, pool: str | None) -> Entry:
    """The entry of a prompt in the chunk that begins with number `start`."""
    positions, token_ids = torch.as_tensor(found.positions), torch.as_tensor(found.token_ids)
    has_tokens = not pool and found.token_ids[0] >= 0
    if pool:
        positions = token_ids = torch.tensor([-1])
    images = prompt.images()
    first, *others = [_jpeg(thumbnail(image)) for image in images] or [""]
    record = {
        "text": "\n".join(prompt.texts()),
        "tokens": model.spell_text(found.token_ids) if has_tokens else [],
        "image_paths": [os.fspath(path) for path in images if isinstance(path, str | os.PathLike)],
        "thumbnail": first,
        "other_thumbnails": others,
    }
    shows_patches = images and not pool and {-1, model.encoder.image_id} & set(found.token_ids)
    site = Site.parse(next(iter(found.values)))
    boxes = _boxes(model, prompt, site, found.positions) if shows_patches else None
    digest = prompt_digest(prompt) ^ form_digest(prompt)
    return Entry(
        start + found.index, digest, group_of(prompt), record, positions, token_ids,
        pooled(found, pool), found.bos, boxes,
    )  # fmt: skip


def prompt_digest(prompt: Prompt) -> int:
    """A number that tells prompts apart."""
    messages = [
        {**message, "content": [part.get("text") for part in message["content"]]}
        for message in prompt.messages()
    ]
    return _number([messages, _describe_images(prompt), prompt.spans, prompt.chat])


def form_digest(prompt: Prompt) -> int:
    """A store's digests are XORed with it. It is 0 for plain text, and in earlier releases."""
    return _number(form) if (form := prompt.form) else 0


def group_of(prompt: Prompt) -> int:
    """Image tokens come before the text, so prompts with the same images have rows in common."""
    return _number(_describe_images(prompt)) if prompt.images() else prompt_digest(prompt)


def thumbnail(image: ImageLike, side: int = THUMBNAIL_SIDE) -> Image.Image:
    """A small copy."""
    picture = open_image(image)
    picture.thumbnail((side, side))
    return picture


def _jpeg(picture: Image.Image) -> str:
    picture.save(file := io.BytesIO(), "JPEG")
    return base64.b64encode(file.getvalue()).decode()


def _boxes(
    model: Model, prompt: Prompt, site: Site, positions: list[int]
) -> Float[Tensor, "row 5"] | None:
    """The rows stand even for a model whose layout of patches is unknown."""
    try:
        boxes = model.encoder.outline(prompt).placed_boxes(site, positions).float()
    except CredmechError:
        return None
    sizes = torch.tensor([image_size(image) for image in prompt.images()])
    boxes[:, 1:] /= sizes[boxes[:, 0].long()].repeat(1, 2)
    return boxes


def _describe_images(prompt: Prompt) -> list[str]:
    return [
        files.file_digest(image)
        if isinstance(image, str | os.PathLike)
        else image_digest([open_image(image)])
        for image in prompt.images()
    ]


def _number(value: Any) -> int:
    return int(files.json_digest(value)[:15], 16)
