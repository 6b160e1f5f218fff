"""Which token ids are special. Caches and stores record them, since they open without a model."""

from typing import Any, NotRequired, TypedDict

from credmech.positions import At, at_to_json

_ROLES = ("bos", "eos", "pad", "sep", "decoder_start")


class TokenInfo(TypedDict):
    """Which tokens some activations were taken at. `at` is from `at_to_json`, or None."""

    at: Any
    special_ids: list[int]
    image_id: int | None
    at_is_default: NotRequired[bool]
    """Whether `collect` took all tokens by default. A fit then drops a first token of huge norm."""


def special_ids(tokenizer: Any) -> list[int]:
    """The ids of BOS, EOS, padding and the like, as SAELens's `get_special_token_ids` has them."""
    ids = (getattr(tokenizer, f"{role}_token_id", None) for role in _ROLES)
    return sorted({token for token in ids if token is not None})


def token_info(encoder: Any, at: At) -> TokenInfo:
    """The record for activations that are taken at `at`, from a model with this encoder."""
    return TokenInfo(
        at=at_to_json(at), special_ids=special_ids(encoder.tokenizer), image_id=encoder.image_id
    )
