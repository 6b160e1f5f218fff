"""The ways in which a pass can save work, and which of them a model's structure allows."""

import inspect
from enum import StrEnum
from typing import NamedTuple

from credmech.model.sites.anatomy import Anatomy
from credmech.model.sites.token_mixing import Mixer


class Shortcut(StrEnum):
    """In the order in which they are given up when a check fails."""

    DISTINCT = "distinct"
    """A block's linear layers run once for tokens that are equal there, and not on padding."""
    PACK = "pack"
    """Several sequences share one lane and one copy of a KV cache, each from its first edit on."""
    LAYERS = "layers"
    """A sequence starts at its first edited block, from the unedited one's stream."""
    GAPS = "gaps"
    """Padding lies between a prefix and the rest of its sequence."""
    PREFIX = "prefix"
    """Tokens that sequences share run once, and the rest go on from their KV cache."""
    BATCH = "batch"
    """Sequences run together."""
    KV_CACHE = "kv_cache"
    """A reply's tokens go on from a KV cache."""
    IMAGE = "image"
    """An image is encoded once, and the model is handed its features."""


Shortcuts = frozenset[Shortcut]
PLAIN: Shortcuts = frozenset()


class Use(NamedTuple):
    """One use of a shortcut. Each `case`, such as left or right padding, is checked separately.

    Within a case, a fault shows most in the row with the highest `risk`: the one with the most
    padding, or with the fewest tokens after its prefix.
    """

    shortcut: Shortcut
    case: str = ""
    risk: int = 0

    @property
    def kind(self) -> tuple[Shortcut, str]:
        return self.shortcut, self.case


class ShortcutError(Exception):
    """The model raised an error under these shortcuts, or they did not match the plain path."""

    def __init__(self, why: str, suspects: set[Shortcut], lengths: list[int]) -> None:
        super().__init__(why)
        self.suspects = suspects
        self.lengths = lengths


def admitted(anatomy: Anatomy) -> Shortcuts:
    """The shortcuts that a model's structure allows. Checks may then refuse more."""
    core, mixers = anatomy.core, anatomy.mixers
    allowed = {Shortcut.KV_CACHE} if anatomy.is_bridge else set(Shortcut)
    takes_features = "mm_encoder_outputs" in inspect.signature(core.forward).parameters
    encodes = hasattr(core.base_model, "get_image_features") and anatomy.decoder is not core
    if not (takes_features and encodes):
        allowed.discard(Shortcut.IMAGE)
    # Sliding windows and recurrent states count padding and other sequences' tokens.
    if not mixers <= {Mixer.ATTENTION}:
        allowed -= {Shortcut.GAPS, Shortcut.PACK, Shortcut.DISTINCT}
    # What is left pads on the right only, where no token of a causal model can see it.
    if Mixer.UNKNOWN in mixers:
        allowed.discard(Shortcut.PREFIX)
    if anatomy.is_prefix_lm:  # A prompt's first tokens depend on its last.
        allowed -= {Shortcut.PREFIX, Shortcut.GAPS, Shortcut.PACK, Shortcut.DISTINCT}
    # Tokens before the first image attend to the images that pad a batch.
    if anatomy.cross_attends:
        allowed.discard(Shortcut.BATCH)
    takes_any_mask = (
        anatomy.config._attn_implementation in ("eager", "sdpa")
        and getattr(anatomy.decoder, "_supports_attention_backend", False)
        and anatomy.takes_positions
    )
    if not takes_any_mask or anatomy.precision.is_low:
        allowed.discard(Shortcut.PACK)
    return frozenset(allowed)
