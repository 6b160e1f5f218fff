"""Which token ids are no text. Caches and stores record them, since they open with no model."""

from typing import Any, TypedDict

_ROLES = ("bos", "eos", "pad", "sep", "decoder_start")


class TokenInfo(TypedDict):
    """What tells some rows' tokens apart. `at` is the repr of the positions that were asked for."""

    at: str
    special_ids: list[int]
    image_id: int | None


def special_ids(tokenizer: Any) -> list[int]:
    """As SAELens's `get_special_token_ids`: a chat template's other control tokens are not."""
    ids = (getattr(tokenizer, f"{role}_token_id", None) for role in _ROLES)
    return sorted({token for token in ids if token is not None})


def token_info(encoder: Any, at: object) -> TokenInfo:
    """The record of rows that are taken at a frozen `at`, from a model with that encoder."""
    return TokenInfo(
        at=repr(at), special_ids=special_ids(encoder.tokenizer), image_id=encoder.image_id
    )
