"""Where the pieces of text that a prompt names lie in its rendering."""

import re

from credmech.errors import CredmechError
from credmech.model.text.chat.turns import RenderedChat
from credmech.prompts import Prompt
from credmech.prompts.prompt import field_texts


def character_spans(prompt: Prompt, chat: RenderedChat, prefill: str) -> dict[str, slice]:
    """The characters of each span that is a str, and of the prefill."""
    spans, text, label = {}, chat.text, chat.label
    for name, piece in prompt.spans.items():
        if not isinstance(piece, str):
            continue
        if not piece.strip():
            raise CredmechError(f"The span {name!r} of {label} is empty.")
        count = _occurrences(piece, prompt.texts()) or _occurrences(piece, field_texts(prompt))
        if count != 1:
            times = f"occurs {count} times in" if count else "is missing from"
            advice = " Name its turn: Turn(role, index, text=...)." if count and prompt.chat else ""
            raise CredmechError(f"The span {name!r} ({piece!r}) {times} {label}.{advice}")
        if piece not in text:  # Templates trim the ends of a message.
            piece = piece.strip()
        start = (
            chat.template.offset(chat.messages, text, piece) if prompt.chat else text.find(piece)
        )
        if start < 0:
            raise CredmechError(
                f"The chat template rewrites, repeats or leaves out the span {name!r} of "
                f"{label}. Choose a piece that stands once in model.tokens(prompt)."
            )
        spans[name] = slice(start, start + len(piece))
    if prefill:
        spans["prefill"] = slice(len(text) - len(prefill), len(text))
    return spans


def _occurrences(piece: str, texts: list[str]) -> int:
    """Count `piece` in the texts, overlapping occurrences included."""
    return sum(len(re.findall(f"(?={re.escape(piece)})", text)) for text in texts)
