"""Which token ids are no text. Caches and stores record them, since they open with no model."""

from typing import Any, NotRequired, TypedDict

from credmech.positions import At, at_to_json

_ROLES = ("bos", "eos", "pad", "sep", "decoder_start")


class TokenInfo(TypedDict):
    """What tells some rows' tokens apart. `at` is from `at_to_json`, or None if it is unknown."""

    at: Any
    special_ids: list[int]
    image_id: int | None
    at_is_default: NotRequired[bool]
    """Whether `collect` took every token unasked. A fit then leaves out an outsize first one."""


def special_ids(tokenizer: Any) -> list[int]:
    """As SAELens's `get_special_token_ids`: a chat template's other control tokens are not."""
    ids = (getattr(tokenizer, f"{role}_token_id", None) for role in _ROLES)
    return sorted({token for token in ids if token is not None})


def token_info(encoder: Any, at: At) -> TokenInfo:
    """The record of rows that are taken at `at`, from a model with that encoder."""
    return TokenInfo(
        at=at_to_json(at), special_ids=special_ids(encoder.tokenizer), image_id=encoder.image_id
    )
