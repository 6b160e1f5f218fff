"""A prompt as the model is given it, and its positions at any site."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from credmech.errors import CredmechError
from credmech.model.vision.geometry import Geometry
from credmech.positions import At, Region, Tokens, parts_of, resolve
from credmech.sites import VISION, Site


class Shapes(NamedTuple):
    """How many images a prompt has, and the shapes of the tensors that they became."""

    n_images: int
    tensors: tuple[tuple[int, ...], ...]


@dataclass(frozen=True, eq=False)
class Encoded(Tokens):
    """One prompt as the model's inputs, unbatched and unpadded.

    `tail` is the end of its text. `lead` is a space that the template or the prefill leaves to
    the answer, and None for raw text. `prefill` is the given start of the assistant's turn.
    `bos` is True if it begins with a BOS, and False for raw text that could, and does not.
    """

    digest_tag = "Encoded"

    tail: str = ""
    lead: str | None = None
    image_key: str | None = None
    per_token: Mapping[str, Tensor] = field(default_factory=dict)
    visual: Mapping[str, Any] = field(default_factory=dict)
    prefill: str = ""
    geometry: Geometry | None = field(default=None, repr=False)
    bos: bool | None = None

    def content(self) -> tuple[Any, ...]:
        """The model's inputs, for a digest."""
        return self.ids, self.per_token, self.visual

    def positions_in(self, site: Site, at: At, reply: int = 0) -> Sequence[int]:
        """`positions` at any site. In the image encoder they index its rows for this prompt."""
        if not site.kind.startswith(VISION):
            return self.positions(at, reply)
        geometry = self._geometry(str(site))
        if site.in_encoder:
            rows = f"rows of the image encoder for {self.label}"
            return resolve(at, geometry.n_rows, rows, geometry.rows_at)
        positions = self.positions(["image" if part == "all" else part for part in parts_of(at)], 1)
        if not set(positions) <= set(self.positions("image")):
            raise CredmechError(
                f"{site} holds image tokens only, and at={at!r:.80} names other tokens of "
                f'{self.label}. Use at="image" or a Region.'
            )
        return positions

    def boxes_in(
        self, site: Site, positions: Sequence[int]
    ) -> tuple[Int[Tensor, " n"], Float[Tensor, "n 4"]]:
        """Which image each position shows, and its (left, top, right, bottom) in that image.

        They are -1 and NaN for text, class tokens, row separators and padding.
        """
        geometry = self._geometry("A box")
        if site.in_encoder:
            return geometry.row_boxes(positions)
        ranks = {position: rank for rank, position in enumerate(self.positions("image"))}
        return geometry.token_boxes([ranks.get(int(position), -1) for position in positions])

    def placed_boxes(self, site: Site, positions: Sequence[int]) -> Float[Tensor, "n 5"]:
        """`boxes_in` as one tensor with the image's index first, which is how results store it."""
        images, boxes = self.boxes_in(site, positions)
        return torch.cat([images[:, None], boxes], 1)

    @cached_property
    def shapes(self) -> Shapes | None:
        """The number and the shapes of the prompt's images, or None if it has none."""
        if self.geometry is None:
            return None
        tensors = (value for value in self.visual.values() if isinstance(value, Tensor))
        return Shapes(len(self.geometry.sizes), tuple(tuple(value.shape) for value in tensors))

    @property
    def n_encoder_rows(self) -> int:
        """How many rows the image encoder's blocks have for this prompt, padding included."""
        return 0 if self.geometry is None else self.geometry.n_rows

    def n_keys(self, site: Site) -> int:
        """How wide this prompt's pattern is at a site."""
        return self.n_encoder_rows if site.in_encoder else len(self.ids)

    def _in_region(self, region: Region) -> Sequence[int]:
        geometry, tokens = self._geometry(f"at={region}"), self.positions("image")
        return [tokens[rank] for rank in geometry.tokens_in(region)]

    def _geometry(self, needed_by: str) -> Geometry:
        if self.geometry is None:
            raise CredmechError(f"{needed_by} needs an image, and {self.label} has none.")
        return self.geometry

    @property
    def first_split(self) -> int:
        """The length of the shortest reusable prefix: all images, and one token of text."""
        if self.image_key is None:
            return 1
        return self.spans["image"][-1] + 2 if "image" in self.spans else len(self.ids)
