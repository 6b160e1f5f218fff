"""Part a thought from the answer, where a server with no reasoning parser gives both as one text.

An endpoint shows no template to learn the marks from, so the published ones serve.
"""

from collections.abc import Mapping
from typing import Any

from credmech.model.text.thoughts import CONVENTIONAL


def split_thought(text: str) -> tuple[str, str, bool]:
    """The thought with its marks, the answer, and whether a thought is still open at the end."""
    for marks in CONVENTIONAL:
        if marks.found_in(text):
            _, answer, is_open = marks.split(text)
            if answer != text:
                return text.removesuffix(answer), answer, is_open
    return "", text, False


def began_in_thought(thought: str) -> bool:
    """Whether it is closed but never opened, so that the model's template must have opened it."""
    marks = next((marks for marks in CONVENTIONAL if marks.found_in(thought)), None)
    return marks is not None and marks.end in thought and marks.start not in thought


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
