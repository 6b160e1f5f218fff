"""A prompt as the model is given it, and its positions at any site."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from credmech.errors import CredmechError
from credmech.model.text.spelling import spell_reply
from credmech.model.text.transcript import Transcript
from credmech.model.vision.geometry import Geometry
from credmech.positions import At, Named, Region, Tokens, Turn, parts_of, resolve
from credmech.prompts.prompt import GeneratedTokens
from credmech.sites import VISION, Site
from credmech.store.files import json_digest

TAIL_CHARACTERS = 48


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
    `aliases` are the spans that stand for a turn or a region. If it ends in a reply's tokens,
    `given` is the prompt without them.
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
    aliases: Mapping[str, Turn | Region] = field(default_factory=dict)
    transcript: Transcript | None = field(default=None, repr=False)
    given: "Encoded | None" = field(default=None, repr=False)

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
            return resolve(at, geometry.n_rows, rows, lambda n: geometry.rows_at(self._meant(n)))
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

    @property
    def may_think(self) -> bool:
        """Whether "thinking" includes tokens of a reply that is about to be generated."""
        is_a_span = "thinking" in self.spans or "thinking" in self.aliases
        return self.transcript is not None and self.transcript.will_reply and not is_a_span

    @property
    def given_digest(self) -> str:
        """A digest of the ids before any that a model generated, and then of any images' pixels."""
        return json_digest(self.ids[: self.n_given])[:16] + (self.image_key or "")[:16]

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

    def _meant(self, at: Named) -> Named:
        return self.aliases.get(at, at) if isinstance(at, str) else at

    def _named(self, reply: int, at: Named) -> Sequence[int]:
        at = self._meant(at)
        if isinstance(at, Region):
            return self._in_region(at)
        if isinstance(at, Turn) and self.transcript:
            return self._in_turn(at, self.transcript)
        if at == "thinking" and at not in self.spans and self.transcript:
            return self.transcript.thinking(len(self.ids), reply)
        if at == "prompt" and at not in self.spans:
            return range(self.n_given)
        return super()._named(reply, at)

    def _ended(self, at: Named) -> Sequence[int]:
        positions = self._named(0, at)
        is_growing = at == "thinking" and self.may_think
        if is_growing and self.transcript and (self.transcript.open_thought or not positions):
            raise CredmechError(
                f'End("thinking") is not known while the reply to {self.label} is being written. '
                "Generate the thought first, and go on from reply.cut(reply.answer_start)."
            )
        return positions

    def _in_turn(self, turn: Turn, transcript: Transcript) -> Sequence[int]:
        images = [self._in_region(Region(image=n)) for n in transcript.images_in(turn)]
        if positions := sorted({*transcript.turn(turn), *chain.from_iterable(images)}):
            return positions
        raise CredmechError(
            f"at={turn} names no token of {self.label}: that {turn.part} is empty, or the chat "
            "template leaves it out."
        )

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


def followed_by(prompt: Encoded, generated: GeneratedTokens, tokenizer: Any) -> Encoded:
    """A prompt with a reply's own tokens after it. Its turn stays open, as after a prefill."""
    assert prompt.transcript is not None
    pieces = spell_reply(tokenizer, generated.ids)
    text = "".join(pieces)
    if not generated.prompt_digest.startswith(prompt.given_digest):
        raise CredmechError(
            f"The reply in {prompt.label} was generated after other tokens than this model reads "
            "there. Load the model with the same tokenizer, image settings and template_kwargs, "
            "the date `today` included. To use its text alone, give that as a prefill."
        )
    n_given = len(prompt.ids)
    is_chat = prompt.lead is not None
    return replace(
        prompt,
        ids=prompt.ids + generated.ids,
        spans={**prompt.spans, "generated": range(n_given, n_given + len(generated.ids))},
        tail=(prompt.tail + text)[-TAIL_CHARACTERS:],
        lead="" if is_chat and text else prompt.lead,
        prefill=prompt.prefill + text if is_chat else "",
        transcript=replace(prompt.transcript, generated=pieces),
        given=prompt,
    )
