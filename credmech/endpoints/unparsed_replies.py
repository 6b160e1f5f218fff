"""Split a thought from the answer, where a server with no reasoning parser sends one text.

An endpoint does not show its chat template, so the delimiters of published models are tried.
"""

from collections.abc import Mapping
from typing import Any

from credmech.model.text.chat.thoughts import CONVENTIONAL


def split_thought(text: str) -> tuple[str, str, bool]:
    """The thought with its delimiters, the answer, and whether the thought is still open."""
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
    """Whether a reply was cut off with no delimiter, as a thought is if the template opened it."""
    is_cut_off = not reply["finished"] and reply.get("finish_reason", "") in ("length", "")
    return is_cut_off and not (reply.get("reasoned") or reply["thought"] or reply["thinking"])


def reread(reply: Mapping[str, Any], begins_in_thought: bool | None) -> dict[str, Any]:
    """The reply with any thought moved out of its answer, by what is now known of the model.

    Earlier releases knew fewer delimiters, and a later reply may have shown that the model thinks.
    """
    thought, answer, is_open = split_thought(reply["reply"])
    if not thought and begins_in_thought and may_be_thought(reply):
        thought, answer, is_open = reply["reply"], "", True
    if reply["thought"] or not thought:
        return dict(reply)
    updates = {"thought": thought, "reply": answer.strip(), "thinking": is_open, "reasoned": True}
    return {**reply, **updates}
