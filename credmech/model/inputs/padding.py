"""Refuse a padded batch where the model would read its padding.

The engine compares such batches with the plain path, and falls back on it. A user who calls the
model itself has asked for one batch, so there is nothing to fall back on.
"""

from collections.abc import Sequence
from contextlib import ExitStack

from jaxtyping import Float
from torch import Tensor

from credmech.errors import CredmechError
from credmech.model.inputs.batch import BatchIds, count_from_mask
from credmech.model.sites.anatomy import Anatomy
from credmech.model.sites.token_mixing import Mixer
from credmech.model.text.encoded import Encoded

_FP32_TOLERANCE, _ROUNDINGS = 1e-4, 8
"""The tolerance, relative to the logits' spread: this share, or so many times the dtype's eps."""


def require_inert_padding(anatomy: Anatomy, ids: BatchIds, mask: BatchIds) -> None:
    """Raise if the row with the most padding on its left has other logits without it."""
    embeds_itself = anatomy.hf.get_input_embeddings() in set(anatomy.decoder.modules())
    is_safe = anatomy.takes_positions and embeds_itself and Mixer.UNKNOWN not in anatomy.mixers
    n_padded, row = map(int, mask.argmax(1).max(0))
    if is_safe or not n_padded or anatomy.is_bridge:
        return
    ids, mask = ids[row, None].to(anatomy.device), mask[row, None].to(anatomy.device)
    padded = _logits(anatomy, ids, mask)[n_padded:]
    alone = _logits(anatomy, ids[:, n_padded:], mask[:, n_padded:])
    tolerance = max(_FP32_TOLERANCE, _ROUNDINGS * anatomy.precision.eps)
    if (padded - alone).nan_to_num(0, 0, 0).std() > tolerance * alone.nan_to_num(0, 0, 0).std():
        raise CredmechError(
            f"In {type(anatomy.core).__name__}, padding on the left changes a prompt's logits. "
            'Pass padding_side="right", or prompts of one length; or use score or cache.'
        )


def require_equal_images(anatomy: Anatomy, prompts: Sequence[Encoded]) -> None:
    """Refuse ragged images under cross-attention, where early tokens would see the padding."""
    if anatomy.cross_attends and len({prompt.shapes for prompt in prompts}) > 1:
        raise CredmechError(
            f"In {type(anatomy.core).__name__}, one batch cannot hold prompts with different "
            "numbers of images. Run them apart, or use score or cache."
        )


def _logits(anatomy: Anatomy, ids: BatchIds, mask: BatchIds) -> Float[Tensor, "position vocab"]:
    with anatomy.without_user_hooks(), ExitStack() as stack:
        count_from_mask(stack, anatomy, mask)
        return anatomy.forward({"input_ids": ids, "attention_mask": mask})[0][0].float()
