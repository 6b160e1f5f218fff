"""Names for the places in a model where activations are read or edited."""

import re
from dataclasses import dataclass
from enum import Enum

from credmech.errors import CredmechError


class Found(Enum):
    """Which tensor a kind of site is."""

    BLOCK_INPUT = "the block's input"
    BLOCK_OUTPUT = "the block's output"
    INPUT = "the input of"
    OUTPUT = "the output of"
    RESIDUAL = "the stream that enters"
    """A submodule's input that the block also holds as its residual, so it is edited in place."""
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
    def position_axis(self) -> int:
        """The axis that runs over tokens in the model's own tensor."""
        return 2 if "key" in self.shape else 1


KINDS = {
    kind.name: kind
    for kind in (
        Kind("resid_pre", None, ("d_model",), Found.BLOCK_INPUT),
        Kind("q", "attn", ("head", "d_head"), Found.BRIDGE),
        Kind("k", "attn", ("head", "d_head"), Found.BRIDGE),
        Kind("v", "attn", ("head", "d_head"), Found.BRIDGE),
        Kind("attn_scores", "attn", ("head", "key"), Found.BRIDGE),
        Kind("pattern", "attn", ("head", "key"), Found.BRIDGE),
        Kind("z", "attn", ("head", "d_head"), Found.INPUT),
        Kind("result", "attn", ("head", "d_model"), Found.BRIDGE),
        Kind("attn_out", None, ("d_model",), Found.OUTPUT),
        Kind("resid_mid", None, ("d_model",), Found.RESIDUAL),
        Kind("pre", "mlp", ("d_mlp",), Found.BRIDGE),
        Kind("pre_linear", "mlp", ("d_mlp",), Found.BRIDGE),
        Kind("post", "mlp", ("d_mlp",), Found.BRIDGE),
        Kind("mlp_out", None, ("d_model",), Found.OUTPUT),
        Kind("resid_post", None, ("d_model",), Found.BLOCK_OUTPUT),
    )
}
"""In the order in which a block reaches them."""

NATIVE = [name for name, kind in KINDS.items() if kind.found is not Found.BRIDGE]
"""The kinds that are found in any transformers model."""


@dataclass(frozen=True)
class Site:
    """One kind of activation in one block, with TransformerLens's names and meanings."""

    kind: str
    layer: int

    @property
    def spec(self) -> Kind:
        """This site's row of `KINDS`. A bridge has further hook points, of unknown shape."""
        return KINDS.get(self.kind) or Kind(self.kind, None, ("d",), Found.BRIDGE)

    @property
    def name(self) -> str:
        """The full name, such as `blocks.3.hook_resid_post` or `blocks.3.attn.hook_z`."""
        if "." in self.kind:
            return f"blocks.{self.layer}.{self.kind}"
        owner = f"{self.spec.component}." if self.spec.component else ""
        return f"blocks.{self.layer}.{owner}hook_{self.kind}"

    @classmethod
    def parse(cls, name: "str | Site") -> "Site":
        """Read a full name."""
        if isinstance(name, Site):
            return name
        found = re.fullmatch(r"blocks\.(\d+)\.((?:\w+\.)*hook_(\w+))", name)
        if not found:
            raise CredmechError(
                f"{name!r} is not a site's full name, such as 'blocks.3.hook_resid_post'."
            )
        short = cls(found[3], int(found[1]))
        return short if short.name == name else cls(found[2], short.layer)

    def __str__(self) -> str:
        return self.name
