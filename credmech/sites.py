"""Names for the places in a model where activations are read or edited."""

import re
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from credmech.arguments import as_whole
from credmech.errors import CredmechError


class TensorRole(Enum):
    """Which of the model's tensors a kind of site is. `check` prints the value."""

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
    BRIDGE = "the bridge's hook point"


class Search(Enum):
    """Which function in `model/sites/` locates a kind of site in a block."""

    BRANCHES = "branches.find_branches"
    MID_STREAM = "branches.verify_resid_mid"
    PROJECTIONS = "heads.find_projections"
    PATTERN = "heads.find_pattern"
    HEAD_RESULTS = "heads.find_results"


@dataclass(frozen=True)
class Kind:
    """A kind of site, and what can be done with it.

    Args:
        component: The part of its full name between the block and the hook, if any.
        shape: The axes of one token's activation, the same in every function.
        search: None if there is nothing to search for, as at a block's input.
        in_stream: It is the residual stream, or is added to it.
        decoder_only: The image encoder's blocks do not have it.
        cached_by_default: `run_with_cache` keeps it when it is given no names.
    """

    name: str
    component: str | None
    shape: tuple[str, ...]
    role: TensorRole
    search: Search | None = None
    in_stream: bool = False
    decoder_only: bool = False
    cached_by_default: bool = True

    @property
    def at_block_edge(self) -> bool:
        """Whether it is the input or the output of a whole block."""
        return self.role in (TensorRole.BLOCK_INPUT, TensorRole.BLOCK_OUTPUT)

    @property
    def in_attention(self) -> bool:
        """Whether it lies inside the attention module, whose parts may run in any order."""
        return self.role in (TensorRole.COLUMNS, TensorRole.KERNEL, TensorRole.COMPUTED)

    @property
    def is_computed(self) -> bool:
        """Whether the model never holds it, so that it is computed for the requested tokens."""
        return self.role is TensorRole.COMPUTED

    @property
    def by_head(self) -> bool:
        return self.shape[:1] == ("head",)

    @property
    def by_key(self) -> bool:
        """Whether it has an axis over the keys, as an attention pattern has."""
        return "key" in self.shape

    @property
    def position_axis(self) -> int:
        """The axis that runs over tokens in the model's own tensor."""
        return 2 if self.by_key else 1


VISION = "vision."
"""The prefix of the sites in the image encoder and its projector."""

_D_MODEL, _HEADS = ("d_model",), ("head", "d_head")

KINDS = {
    kind.name: kind
    for kind in (
        Kind("vision.projected", None, _D_MODEL, TensorRole.EMBEDDING, in_stream=True),
        Kind("embed", None, _D_MODEL, TensorRole.EMBEDDING, in_stream=True),
        Kind("resid_pre", None, _D_MODEL, TensorRole.BLOCK_INPUT, in_stream=True),
        Kind("q", "attn", _HEADS, TensorRole.COLUMNS, Search.PROJECTIONS),
        Kind("k", "attn", _HEADS, TensorRole.COLUMNS, Search.PROJECTIONS),
        Kind("v", "attn", _HEADS, TensorRole.COLUMNS, Search.PROJECTIONS),
        Kind("rot_q", "attn", _HEADS, TensorRole.KERNEL, Search.PROJECTIONS, decoder_only=True),
        Kind("rot_k", "attn", _HEADS, TensorRole.KERNEL, Search.PROJECTIONS, decoder_only=True),
        Kind("attn_scores", "attn", ("head", "key"), TensorRole.COMPUTED, Search.PATTERN),
        Kind("pattern", "attn", ("head", "key"), TensorRole.COMPUTED, Search.PATTERN),
        Kind("z", "attn", _HEADS, TensorRole.INPUT, Search.BRANCHES),
        Kind(
            "result",
            "attn",
            ("head", "d_model"),
            TensorRole.COMPUTED,
            Search.HEAD_RESULTS,
            cached_by_default=False,
        ),
        Kind("attn_out", None, _D_MODEL, TensorRole.OUTPUT, Search.BRANCHES, in_stream=True),
        Kind("resid_mid", None, _D_MODEL, TensorRole.RESIDUAL, Search.MID_STREAM, in_stream=True),
        Kind("pre", "mlp", ("d_mlp",), TensorRole.BRIDGE),
        Kind("pre_linear", "mlp", ("d_mlp",), TensorRole.BRIDGE),
        Kind("post", "mlp", ("d_mlp",), TensorRole.INPUT, Search.BRANCHES),
        Kind("mlp_out", None, _D_MODEL, TensorRole.OUTPUT, Search.BRANCHES, in_stream=True),
        Kind("resid_post", None, _D_MODEL, TensorRole.BLOCK_OUTPUT, in_stream=True),
    )
}
"""Every kind of site, in the order in which a forward pass reaches them."""

NATIVE = [
    n for n, kind in KINDS.items() if kind.role not in (TensorRole.BRIDGE, TensorRole.EMBEDDING)
]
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

    @cached_property
    def in_block(self) -> bool:
        """False for `embed` and `vision.projected`."""
        return self.kind not in _BEFORE_BLOCKS

    @cached_property
    def in_encoder(self) -> bool:
        """Whether it lies in a block of the image encoder, whose positions are patches."""
        return self.in_block and self.kind.startswith(VISION)

    @property
    def first_layer_needed(self) -> int:
        """The lowest block that must run to hook it. A skipped block's output can be hooked."""
        return self.layer + (self.spec.role is TensorRole.BLOCK_OUTPUT)

    @cached_property
    def spec(self) -> Kind:
        """This site's row of `KINDS`. A bridge has further hook points, of unknown shape."""
        kind = self.kind.removeprefix(VISION) if self.in_encoder else self.kind
        return KINDS.get(kind) or Kind(kind, None, ("d",), TensorRole.BRIDGE)

    @property
    def order(self) -> tuple[bool, int, int]:
        """A key that sorts sites in the order in which a forward pass reaches them."""
        kind = self.spec.name
        return not self.in_encoder, self.layer, list(KINDS).index(kind) if kind in KINDS else 0

    @cached_property
    def name(self) -> str:
        """The full name, such as `blocks.3.attn.hook_z` or `vision.blocks.5.hook_resid_post`."""
        if not self.in_block:
            return _BEFORE_BLOCKS[self.kind]
        spec, block = self.spec, f"{VISION if self.in_encoder else ''}blocks.{self.layer}"
        if "hook_" in spec.name:
            return f"{block}.{spec.name}"
        return ".".join(filter(None, [block, spec.component, f"hook_{spec.name}"]))

    @classmethod
    def of(cls, kind: str, layer: int) -> "Site":
        """The site of a kind, which may be written with `hook_`."""
        site = cls(re.sub(r"^(vision\.)?hook_", r"\1", kind), layer)
        return site if site.in_block else cls(site.kind, 0)

    @classmethod
    def is_name(cls, text: "str | Site") -> bool:
        """Whether `text` is one site's full name, as opposed to a kind such as `resid_post`."""
        if isinstance(text, Site):
            return True
        if not isinstance(text, str):
            raise CredmechError(f"site is a name such as 'resid_post', not {text!r:.80}.")
        return text.removeprefix(VISION).startswith("blocks.") or not cls.of(text, 0).in_block

    @classmethod
    def parse(cls, name: "str | Site") -> "Site":
        """The site with this full name."""
        if isinstance(name, Site):
            return name
        if cls.is_name(name) and not (before_blocks := cls.of(name, 0)).in_block:
            return before_blocks
        match = re.fullmatch(r"(vision\.|)blocks\.(\d+)\.((?:\w+\.)*hook_(\w+))", name)
        if not match:
            raise CredmechError(
                f"{name!r} is not a site's full name, such as 'blocks.3.hook_resid_post'."
            )
        short = cls(match[1] + match[4], int(match[2]))
        return short if short.name == name else cls(match[1] + match[3], short.layer)

    def __str__(self) -> str:
        return self.name
