"""Tokens as text, decoded in their context.

Alone, a SentencePiece token loses its leading space, and a token that holds part of a character
decodes to U+FFFD.
"""

from collections.abc import Iterable, Sequence
from os.path import commonprefix
from typing import Any

_PART_OF_A_CHARACTER = "\ufffd"


def spell_text(tokenizer: Any, ids: Iterable[int]) -> list[str]:
    """One string a token, which join to the decoded text.

    A character that takes several tokens goes to the last of them.
    """
    ids = [int(token) for token in ids]
    text = tokenizer.decode(ids)
    pieces: list[str] = []
    # ids[:settled] spell whole[:offset]; ids[context:settled] are decoded again as context.
    context = settled = offset = emitted = 0
    before = ""
    for stop in range(1, len(ids)):
        new = tokenizer.decode(ids[context:stop])[len(before) :]
        agreed = commonprefix([new, text[offset : offset + len(new)]])
        end = max(emitted, offset + len(agreed))
        pieces.append(text[emitted:end])
        emitted = end
        if new and agreed == new and not new.endswith(_PART_OF_A_CHARACTER):
            context, settled, offset = settled, stop, offset + len(new)
            before = tokenizer.decode(ids[context:settled])
    return [*pieces, text[emitted:]] if ids else []


def spell_reply(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """`spell_text` for tokens that follow others, so that the first keeps its leading space."""
    context = tokenizer("a", add_special_tokens=False)["input_ids"][-1]
    return spell_text(tokenizer, [context, *ids])[1:]


def continuation(tokenizer: Any, context: Sequence[int], ids: Sequence[int]) -> str:
    """The text that `ids` add to `context`, without control tokens."""
    before = tokenizer.decode(list(context), skip_special_tokens=True)
    text = tokenizer.decode([*context, *ids], skip_special_tokens=True)
    if text.startswith(before):
        return text[len(before) :]
    # A character that is cut off spoils the whole run of byte tokens that it ends.
    return tokenizer.decode(list(ids), skip_special_tokens=True)
