"""The ways in which a pass can save work, and which of them a model's structure allows."""

import inspect
from enum import StrEnum
from typing import NamedTuple

from credmech.model.sites.anatomy import Anatomy
from credmech.model.sites.token_mixing import Mixer

FULL, SLIDING = "full_attention", "sliding_attention"
"""Two of transformers' `layer_types`."""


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


LAST_MLP = Use(Shortcut.PACK, "last MLP")
"""The last MLP runs only where logits are read. This alone needs no mask."""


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
    # Recurrent states count padding and other sequences' tokens.
    if not mixers <= {Mixer.ATTENTION, Mixer.WINDOW}:
        allowed -= {Shortcut.GAPS, Shortcut.PACK, Shortcut.DISTINCT}
    # What is left pads on the right only, where no token of a causal model can see it.
    if Mixer.UNKNOWN in mixers:
        allowed.discard(Shortcut.PREFIX)
    if anatomy.is_prefix_lm:  # A prompt's first tokens depend on its last.
        allowed -= {Shortcut.PREFIX, Shortcut.GAPS, Shortcut.PACK, Shortcut.DISTINCT}
    # Tokens before the first image attend to the images that pad a batch.
    if anatomy.cross_attends:
        allowed.discard(Shortcut.BATCH)
    if not takes_our_masks(anatomy):
        # The model's own mask counts a window in columns, of which a gap would take up some.
        allowed -= {Shortcut.PACK, Shortcut.GAPS} if Mixer.WINDOW in mixers else {Shortcut.PACK}
    return frozenset(allowed)


def takes_our_masks(anatomy: Anatomy) -> bool:
    """Whether tokens mix only by full or sliding attention, under any mask that it is given."""
    config = anatomy.config
    layer_types = set(getattr(config, "layer_types", None) or ())
    has_plain_window = layer_types <= {FULL, SLIDING} and getattr(config, "sliding_window", None)
    return (
        anatomy.mixers <= {Mixer.ATTENTION, Mixer.WINDOW}
        and (Mixer.WINDOW not in anatomy.mixers or bool(has_plain_window))
        and config._attn_implementation in ("eager", "sdpa")
        and getattr(anatomy.decoder, "_supports_attention_backend", False)
        and anatomy.takes_positions
    )


def sliding_window(anatomy: Anatomy) -> int | None:
    """How many tokens a sliding layer sees, its own included, if our masks can say so."""
    slides = Mixer.WINDOW in anatomy.mixers and takes_our_masks(anatomy)
    return anatomy.config.sliding_window if slides else None
