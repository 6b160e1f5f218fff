"""A corpus's chats, in OpenAI's or ShareGPT's form, as the messages that chat templates take."""

import ast
import base64
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from credmech.errors import CredmechError
from credmech.prompts import Message, Prompt
from credmech.prompts.images import ImageLike
from credmech.prompts.tool_calls import function_of, with_function

COLUMNS = ["messages", "conversations", "conversation"]
_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "assistant", "model", "bard", "bing"], "assistant"),
    **dict.fromkeys(["observation", "function_response", "tool"], "tool"),
}
LIST_OF_OBJECTS = re.compile(r"\s*\[\s*(\{|\]\s*$)")
MESSAGE_KEY = re.compile(r"""["'](role|from)["']\s*:""")
_PLACEHOLDER = re.compile(r"\n?<image>\n?")

OpenImages = Callable[[Any], list[ImageLike]]


def is_chat(value: Any) -> bool:
    """Whether a value is a list of messages, in either form."""
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_list and len(value) > 0 and all(map(_is_message, value))


def from_cell(cell: str) -> Any:
    """The list of objects that a cell spells as JSON or Python does; or else the cell."""
    for parse in (json.loads, ast.literal_eval) if LIST_OF_OBJECTS.match(cell) else ():
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(cell.strip())
    return cell


def without_padding(value: Any) -> Any:
    """Plain lists and dicts, without the nulls that Arrow gives a record for others' fields."""
    if isinstance(value, Mapping):
        return {name: without_padding(field) for name, field in value.items() if field is not None}
    return list(map(without_padding, value)) if isinstance(value, list | np.ndarray) else value


def chat_prompt(
    turns: Sequence[Mapping[str, Any]],
    system: str | None,
    images: list[ImageLike],
    open_images: OpenImages,
) -> Prompt | None:
    """The chat, with the record's `images` in their places. None if it says nothing."""
    messages = [
        _from_sharegpt(turn) if "role" not in turn else _from_openai(turn) for turn in turns
    ]
    if system and messages[0] != {"role": "system", "content": system}:
        messages.insert(0, {"role": "system", "content": system})
    places = []
    for message in messages:
        content = message.get("content")
        if images and isinstance(content, str) and _PLACEHOLDER.search(content):
            content = _split_at_placeholders(content)
        if isinstance(content, list):
            message["content"] = parts = [_part(part, open_images) for part in content]
            places += [part for part in parts if part == {"type": "image"}]
    if places and len(places) != len(images):
        raise CredmechError(f"its chat has {len(places)} places for {len(images)} images.")
    for place, image in zip(places, images, strict=False):
        place["image"] = image
    unplaced = None if places or not images else images if len(images) > 1 else images[0]
    prompt = Prompt(messages, unplaced)
    has_calls = any("tool_calls" in message for message in messages)
    return prompt if has_calls or prompt.images() or "".join(prompt.texts()).strip() else None


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and ("role" in value or "from" in value)


def _from_openai(turn: Mapping[str, Any]) -> Message:
    """`weight` is for fine-tuning. Templates take a call's arguments as a dict, not as JSON."""
    message = {
        name: value for name, value in turn.items() if value is not None or name == "content"
    }
    message.pop("weight", None)
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_call(call) for call in _decoded(calls, "tool_calls", list)]
    return message


def _from_sharegpt(turn: Mapping[str, Any]) -> Message:
    speaker = str(turn.get("from")).lower()
    if speaker == "function_call":
        functions = _decoded(turn.get("value"), "a function_call", list | dict)
        functions = functions if isinstance(functions, list) else [functions]
        calls = [_call({"type": "function", "function": function}) for function in functions]
        return {"role": "assistant", "content": "", "tool_calls": calls}
    if speaker not in _SHAREGPT_ROLES or "value" not in turn:
        raise CredmechError(
            f"a ShareGPT turn has a 'value', and is 'from' one of {', '.join(_SHAREGPT_ROLES)} or "
            f"function_call. This is not: {dict(turn)!r:.200}"
        )
    return {"role": _SHAREGPT_ROLES[speaker], "content": turn["value"]}


def _call(call: Any) -> Any:
    if "name" not in (function := function_of(call)):
        return call
    arguments = _decoded(function.get("arguments") or {}, "a tool call's arguments", dict)
    return with_function(call, arguments=arguments)


def _decoded(value: Any, name: str, kind: Any) -> Any:
    try:
        decoded = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        decoded = None
    if not isinstance(decoded, kind):
        raise CredmechError(f"cannot read {name} as JSON: {value!r:.200}")
    return decoded


def _split_at_placeholders(text: str) -> list[dict[str, Any]]:
    """LLaVA's and LLaMA-Factory's `<image>`. The template sets an image off from the text."""
    parts: list[dict[str, Any]] = []
    for piece in _PLACEHOLDER.split(text):
        parts += [{"type": "text", "text": piece}] if piece else []
        parts.append({"type": "image"})
    return parts[:-1]


def _part(part: Any, open_images: OpenImages) -> Any:
    """An image's part holds its picture, or is only a place for one of the record's images."""
    if not isinstance(part, Mapping):
        return part
    if part.get("type") not in ("image", "image_url"):
        return {name: value for name, value in part.items() if value is not None}
    source = next(
        (part[key] for key in ("image", "image_url", "url", "path") if part.get(key)), None
    )
    if isinstance(source, Mapping):
        source = source.get("url", source)
    if isinstance(source, str) and source.startswith(("http://", "https://")):
        raise CredmechError(f"no image is downloaded. Save {source!r:.200}, and give its path.")
    if isinstance(source, str) and source.startswith("data:"):
        try:
            source = base64.b64decode(source.partition(",")[2])
        except ValueError as error:
            raise CredmechError(f"an image's data URL is damaged: {error}.") from error
    pictures = open_images(source)
    return {"type": "image", "image": pictures[0]} if pictures else {"type": "image"}
