"""A prompt as an endpoint's messages: what is sent, and what its saved reply is known by."""

import base64
import io
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from credmech.errors import CredmechError
from credmech.prompts import Prompt
from credmech.prompts.images import ImageLike, content_digest, open_image
from credmech.store.files import json_digest

Messages = Sequence[Mapping[str, Any]]

# Opening an image sets the warning filters, which threads share.
_OPENING = threading.Lock()


def conversation(prompt: Prompt) -> Messages:
    """The messages. One with no image has its text as one str; images are not yet read."""
    messages = prompt.messages()
    if not prompt.chat or messages[-1]["role"] == "assistant":
        raise CredmechError("An endpoint takes a chat Prompt, with no prefill.")
    for message in messages:
        if all(part["type"] == "text" for part in message["content"]):
            message["content"] = "".join(part["text"] for part in message["content"])
    return messages


def key_of(messages: Messages) -> str:
    """The digest of the text and of each image's content. Released folders depend on it."""
    return json_digest([_with_images(message, content_digest) for message in messages])


def on_the_wire(message: Mapping[str, Any], url_of: Callable[[ImageLike], str]) -> Any:
    """Chat templates take a tool call's arguments as a mapping, and the API takes them as JSON."""
    sent = _with_images(message, url_of)
    if "tool_calls" in message:
        (call,) = message["tool_calls"]
        function = {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}
        sent["tool_calls"] = [{**call, "function": function}]
    return sent


def data_url(given: ImageLike) -> str:
    """A PNG of the pixels that a local model would be given."""
    with _OPENING:
        image = open_image(given)
    image.info.clear()  # A server might apply a colour profile, which local models do not.
    png = io.BytesIO()
    image.save(png, "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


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
