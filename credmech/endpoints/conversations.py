"""Convert a prompt into an endpoint's messages, and into the key of its saved reply."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from credmech.errors import CredmechError
from credmech.images import ImageLike, content_digest, open_image
from credmech.prompts import Prompt
from credmech.prompts.tool_calls import function_of
from credmech.store.files import json_digest
from credmech.store.images import to_base64

Messages = Sequence[Mapping[str, Any]]

# Opening an image sets the warning filters, which threads share.
_IMAGE_LOCK = threading.Lock()


def conversation(prompt: Prompt) -> Messages:
    """The prompt's messages, with text-only content as one str. Images are not read yet."""
    messages = prompt.messages()
    if not prompt.chat or prompt.generated or messages[-1]["role"] == "assistant":
        raise CredmechError("An endpoint takes a chat Prompt, with no prefill.")
    if prompt.tools:
        raise CredmechError("An endpoint cannot be given a Prompt's tools.")
    for message in messages:
        message.pop("token_ids", None)  # An endpoint tokenizes for itself.
        if all(part["type"] == "text" for part in message["content"]):
            message["content"] = "".join(part["text"] for part in message["content"])
    return messages


def key_of(messages: Messages) -> str:
    """The digest of the text and of each image's content. Saved replies are named by it."""
    return json_digest([_with_images(message, content_digest) for message in messages])


def to_api_format(messages: Messages, url_of: Callable[[ImageLike], str]) -> Messages:
    """The messages as the API defines them.

    Chat templates take a tool call with no id or type, and its arguments as a mapping. The API
    needs all three, the arguments as JSON text, and in each result the id of its call.
    """
    sent = [_with_images(message, url_of) for message in messages]
    unanswered: list[str] = []
    for turn, message in enumerate(sent):
        if calls := message.pop("tool_calls", None):
            # Mistral takes only ids of nine letters and digits.
            calls = [_tool_call(call, f"c{turn:04}n{n:03}") for n, call in enumerate(calls)]
            message["tool_calls"], unanswered = calls, [call["id"] for call in calls]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered[0])
            unanswered = [call_id for call_id in unanswered if call_id != message["tool_call_id"]]
    return sent


def _tool_call(call: Any, default_id: str) -> dict[str, Any]:
    if isinstance(call, Mapping) and call.get("type", "function") != "function":
        return {"id": default_id, **call}
    if "name" not in (function := function_of(call)):
        raise CredmechError(f"A tool call needs a function with a name, not {call!r:.120}.")
    arguments = function.get("arguments") or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    other_fields = call if "function" in call else {}
    return {
        **other_fields,
        "id": call.get("id") or default_id,
        "type": "function",
        "function": {"name": function["name"], "arguments": text},
    }


def data_url(source: ImageLike) -> str:
    """A PNG of the pixels that a local model would be given."""
    with _IMAGE_LOCK:
        image = open_image(source)
    image.info.clear()  # A server might apply a colour profile, which local models do not.
    return f"data:image/png;base64,{to_base64(image)}"


def _with_images(message: Mapping[str, Any], url_of: Callable[[ImageLike], str]) -> dict[str, Any]:
    if isinstance(message["content"], str):
        return dict(message)
    parts = [
        {"type": "image_url", "image_url": {"url": url_of(part["image"])}}
        if part["type"] == "image"
        else part
        for part in message["content"]
    ]
    return {**message, "content": parts}
