"""Part a thought from the answer, where a server with no reasoning parser gives both as one text.

An endpoint shows no template to learn the marks from, so these are the published ones.
"""

import re
from collections.abc import Mapping
from typing import Any

_MARKS = [
    (r"<(?:seed:)?think>", r"</(?:seed:)?think>"),
    ("<(?:thought|thinking)>", "</(?:thought|thinking)>"),
    (r"\[THINK\]", r"\[/THINK\]"),
    ("◁think▷", "◁/think▷"),
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),
    (r"<\|channel>thought", r"<channel\|>"),
    # GPT-OSS's channels, with their special tokens and as they read without them.
    (
        r"<\|channel\|>analysis|\Aanalysis(?=[A-Z])",
        r"<\|channel\|>final<\|message\|>|assistantfinal",
    ),
]
_OPENING, _CLOSING = (re.compile("|".join(marks)) for marks in zip(*_MARKS, strict=True))


def split_thought(text: str) -> tuple[str, str, bool]:
    """The thought with its marks, the answer, and whether a thought is still open at the end."""
    after_thoughts = _CLOSING.split(text)[-1]
    answer, *unclosed = _OPENING.split(after_thoughts, maxsplit=1)
    return text.removesuffix(answer), answer, bool(unclosed)


def began_in_thought(thought: str) -> bool:
    """Whether it is closed but never opened, so that the model's template must have opened it."""
    before, *after = _CLOSING.split(thought, maxsplit=1)
    return bool(after) and not _OPENING.search(before)


def may_be_thought(reply: Mapping[str, Any]) -> bool:
    """Whether a reply was cut off with no sign of reasoning, as one is within such a thought."""
    is_cut_off = not reply["finished"] and reply.get("finish_reason", "") in ("length", "")
    return is_cut_off and not (reply.get("reasoned") or reply["thought"] or reply["thinking"])


def reread(reply: Mapping[str, Any], begins_in_thought: bool | None) -> dict[str, Any]:
    """A reply with no thought left in its answer, given what is now known of the model.

    Earlier releases knew fewer marks, and a later reply may have shown that the model thinks.
    """
    thought, answer, is_open = split_thought(reply["reply"])
    if not thought and begins_in_thought and may_be_thought(reply):
        thought, answer, is_open = reply["reply"], "", True
    if reply["thought"] or not thought:
        return dict(reply)
    parted = {"thought": thought, "reply": answer.strip(), "thinking": is_open, "reasoned": True}
    return {**reply, **parted}
