"""Names for the places in a model where activations are read or edited."""

import re
from dataclasses import dataclass
from enum import Enum

from credmech.arguments import as_whole
from credmech.errors import CredmechError


class Found(Enum):
    """Which tensor a kind of site is."""

    BLOCK_INPUT = "the block's input"
    BLOCK_OUTPUT = "the block's output"
    INPUT = "the input of"
    OUTPUT = "the output of"
    RESIDUAL = "the stream that enters"
    """A submodule's input that the block also holds as its residual, so it is edited in place."""
    EMBEDDING = "the decoder's input embeddings"
    COLUMNS = "columns of the output of"
    KERNEL = "an input of the attention kernel in"
    COMPUTED = "computed from the inputs of"
    """The model never holds it. It is computed for the tokens that are asked for, and no others."""
    BRIDGE = "the bridge's hook point"


@dataclass(frozen=True)
class Kind:
    """A kind of site. `shape` is that of one token's activation, the same in every function."""

    name: str
    component: str | None
    shape: tuple[str, ...]
    found: Found

    @property
    def in_stream(self) -> bool:
        """Whether it is the residual stream, or is added to it."""
        return self.shape == ("d_model",)

    @property
    def by_head(self) -> bool:
        return self.shape[:1] == ("head",)

    @property
    def by_key(self) -> bool:
        """Whether it is as wide as its sequence is long."""
        return "key" in self.shape

    @property
    def position_axis(self) -> int:
        """The axis that runs over tokens in the model's own tensor."""
        return 2 if self.by_key else 1


VISION = "vision."
"""The prefix of the sites in the image encoder and its projector."""

KINDS = {
    kind.name: kind
    for kind in (
        Kind("vision.projected", None, ("d_model",), Found.EMBEDDING),
        Kind("embed", None, ("d_model",), Found.EMBEDDING),
        Kind("resid_pre", None, ("d_model",), Found.BLOCK_INPUT),
        Kind("q", "attn", ("head", "d_head"), Found.COLUMNS),
        Kind("k", "attn", ("head", "d_head"), Found.COLUMNS),
        Kind("v", "attn", ("head", "d_head"), Found.COLUMNS),
        Kind("rot_q", "attn", ("head", "d_head"), Found.KERNEL),
        Kind("rot_k", "attn", ("head", "d_head"), Found.KERNEL),
        Kind("attn_scores", "attn", ("head", "key"), Found.COMPUTED),
        Kind("pattern", "attn", ("head", "key"), Found.COMPUTED),
        Kind("z", "attn", ("head", "d_head"), Found.INPUT),
        Kind("result", "attn", ("head", "d_model"), Found.COMPUTED),
        Kind("attn_out", None, ("d_model",), Found.OUTPUT),
        Kind("resid_mid", None, ("d_model",), Found.RESIDUAL),
        Kind("pre", "mlp", ("d_mlp",), Found.BRIDGE),
        Kind("pre_linear", "mlp", ("d_mlp",), Found.BRIDGE),
        Kind("post", "mlp", ("d_mlp",), Found.INPUT),
        Kind("mlp_out", None, ("d_model",), Found.OUTPUT),
        Kind("resid_post", None, ("d_model",), Found.BLOCK_OUTPUT),
    )
}
"""In the order in which a pass reaches them."""

NATIVE = [n for n, kind in KINDS.items() if kind.found not in (Found.BRIDGE, Found.EMBEDDING)]
"""The kinds that are looked for in each block of a transformers model."""

_BEFORE_BLOCKS = {"vision.projected": "vision.hook_projected", "embed": "hook_embed"}


@dataclass(frozen=True)
class Site:
    """One kind of activation in one block, with TransformerLens's names and meanings.

    The image encoder's kinds begin with `vision.`. Those that lie in no block have the layer 0.
    """

    digest_tag = "Site"

    kind: str
    layer: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "layer", as_whole(self.layer, "layer"))

    @property
    def in_block(self) -> bool:
        """False for `embed` and `vision.projected`."""
        return self.kind not in _BEFORE_BLOCKS

    @property
    def in_encoder(self) -> bool:
        """Whether it lies in a block of the image encoder, whose positions are patches."""
        return self.in_block and self.kind.startswith(VISION)

    @property
    def spec(self) -> Kind:
        """This site's row of `KINDS`. A bridge has further hook points, of unknown shape."""
        kind = self.kind.removeprefix(VISION) if self.in_encoder else self.kind
        return KINDS.get(kind) or Kind(kind, None, ("d",), Found.BRIDGE)

    @property
    def order(self) -> tuple[bool, int, int]:
        """Sites sort by this as a pass reaches them."""
        kind = self.spec.name
        return not self.in_encoder, self.layer, list(KINDS).index(kind) if kind in KINDS else 0

    @property
    def name(self) -> str:
        """The full name, such as `blocks.3.attn.hook_z` or `vision.blocks.5.hook_resid_post`."""
        if not self.in_block:
            return _BEFORE_BLOCKS[self.kind]
        spec, block = self.spec, f"{VISION if self.in_encoder else ''}blocks.{self.layer}"
        if "." in spec.name:
            return f"{block}.{spec.name}"
        return ".".join(filter(None, [block, spec.component, f"hook_{spec.name}"]))

    @classmethod
    def of(cls, kind: str, layer: int) -> "Site":
        """The site of a kind, which may be written with `hook_`."""
        site = cls(re.sub(r"^(vision\.)?hook_", r"\1", kind), layer)
        return site if site.in_block else cls(site.kind, 0)

    @classmethod
    def is_name(cls, text: "str | Site") -> bool:
        """Whether this stands for one site, and not for a kind of site in any block."""
        if isinstance(text, Site):
            return True
        if not isinstance(text, str):
            raise CredmechError(f"site is a name such as 'resid_post', not {text!r:.80}.")
        return text.removeprefix(VISION).startswith("blocks.") or not cls.of(text, 0).in_block

    @classmethod
    def parse(cls, name: "str | Site") -> "Site":
        """Read a full name."""
        if isinstance(name, Site):
            return name
        if cls.is_name(name) and not (alone := cls.of(name, 0)).in_block:
            return alone
        found = re.fullmatch(r"(vision\.|)blocks\.(\d+)\.((?:\w+\.)*hook_(\w+))", name)
        if not found:
            raise CredmechError(
                f"{name!r} is not a site's full name, such as 'blocks.3.hook_resid_post'."
            )
        short = cls(found[1] + found[4], int(found[2]))
        return short if short.name == name else cls(found[1] + found[3], short.layer)

    def __str__(self) -> str:
        return self.name
