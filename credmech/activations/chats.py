"""Convert a corpus's chats, in OpenAI's or ShareGPT's form, to messages for chat templates."""

import ast
import base64
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from credmech.errors import CredmechError
from credmech.images import ImageLike
from credmech.prompts import Message, Prompt
from credmech.prompts.tool_calls import function_of, with_function
from credmech.store.tables import column_key

COLUMNS = ["messages", "conversations", "conversation"]
_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "assistant", "model", "bard", "bing"], "assistant"),
    **dict.fromkeys(["observation", "function_response", "tool"], "tool"),
}
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*(\{|\]\s*$)")
_MESSAGE_KEY = re.compile(r"""["'](role|from)["']\s*:""")
_PLACEHOLDER = re.compile(r"\n?<image>\n?")

OpenImages = Callable[[Any], list[ImageLike]]


def is_chat(value: Any) -> bool:
    """Whether a value is a list of messages, in either form."""
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    if not is_list or not len(value):
        return False
    return all(isinstance(turn, Mapping) and turn.keys() & {"role", "from"} for turn in value)


def parse_cell(cell: str, column: str) -> Any:
    """The chat that a table's cell holds as JSON or Python; None for `[]`; or else its text."""
    if not _LIST_OF_OBJECTS.match(cell):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if (value := parse(cell.strip())) == [] or is_chat(value):
                return value or None
    if column_key(column) in COLUMNS or _MESSAGE_KEY.search(cell):
        raise CredmechError(
            f"{column!r} is not a complete list of messages: {cell!r:.80}. It may be cut off, or "
            "be a printed NumPy array, with no commas, which is what a data set's to_csv writes. "
            "Save it with to_json or to_parquet."
        )
    return cell


def without_nulls(value: Any) -> Any:
    """Plain lists and dicts, without the nulls that Arrow adds for other records' fields."""
    if isinstance(value, Mapping):
        return {name: without_nulls(field) for name, field in value.items() if field is not None}
    return list(map(without_nulls, value)) if isinstance(value, list | np.ndarray) else value


def chat_prompt(
    turns: Sequence[Mapping[str, Any]],
    system: str | None,
    images: list[ImageLike],
    open_images: OpenImages,
) -> Prompt | None:
    """The chat as a prompt, with `images` at its placeholders. None if it is blank."""
    messages = [_from_openai(turn) if "role" in turn else _from_sharegpt(turn) for turn in turns]
    if system and messages[0] != {"role": "system", "content": system}:
        messages.insert(0, {"role": "system", "content": system})
    placeholders = []
    for message in messages:
        content = message.get("content")
        if images and isinstance(content, str) and _PLACEHOLDER.search(content):
            content = _split_at_placeholders(content)
        if isinstance(content, list):
            message["content"] = parts = [_content_part(part, open_images) for part in content]
            placeholders += [part for part in parts if part == {"type": "image"}]
    if placeholders and len(placeholders) != len(images):
        raise CredmechError(
            f"the chat has {len(placeholders)} placeholders for {len(images)} images."
        )
    for placeholder, image in zip(placeholders, images, strict=False):
        placeholder["image"] = image
    prompt = Prompt(messages) if placeholders or not images else with_images(messages, images)
    has_calls = any("tool_calls" in message for message in messages)
    return prompt if has_calls or prompt.images() or "".join(prompt.texts()).strip() else None


def with_images(text: str | list[Message], images: list[ImageLike]) -> Prompt:
    """A prompt with one or more images before its text."""
    return Prompt(text, images if len(images) > 1 else images[0])


def with_tools(prompt: Prompt, tools: Any) -> Prompt:
    """The prompt with a record's tools, which a table may hold as JSON."""
    if isinstance(tools, str):
        tools = _parse_json(tools.strip() or "[]", "tools", list)
    return replace(prompt, tools=tools)


def _from_openai(turn: Mapping[str, Any]) -> Message:
    """Drop nulls and the fine-tuning `weight`, and parse tool calls' arguments into dicts."""
    message = {
        name: value for name, value in turn.items() if value is not None or name == "content"
    }
    message.pop("weight", None)
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [
            _tool_call(call) for call in _parse_json(calls, "tool_calls", list)
        ]
    return message


def _from_sharegpt(turn: Mapping[str, Any]) -> Message:
    speaker = str(turn.get("from")).lower()
    if speaker == "function_call":
        functions = _parse_json(turn.get("value"), "a function_call", list | dict)
        functions = functions if isinstance(functions, list) else [functions]
        calls = [_tool_call({"type": "function", "function": function}) for function in functions]
        return {"role": "assistant", "content": "", "tool_calls": calls}
    if speaker not in _SHAREGPT_ROLES or "value" not in turn:
        raise CredmechError(
            f"a ShareGPT turn has a 'value', and is 'from' one of {', '.join(_SHAREGPT_ROLES)} or "
            f"function_call. This is not: {dict(turn)!r:.200}"
        )
    return {"role": _SHAREGPT_ROLES[speaker], "content": turn["value"]}


def _tool_call(call: Any) -> Any:
    if "name" not in (function := function_of(call)):
        return call
    arguments = _parse_json(function.get("arguments") or {}, "a tool call's arguments", dict)
    return with_function(call, arguments=arguments)


def _parse_json(value: Any, name: str, kind: Any) -> Any:
    try:
        decoded = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        decoded = None
    if not isinstance(decoded, kind):
        raise CredmechError(f"cannot read {name} as JSON: {value!r:.200}")
    return decoded


def _split_at_placeholders(text: str) -> list[dict[str, Any]]:
    """Content parts for text with `<image>` in it, as LLaVA and LLaMA-Factory write it."""
    parts: list[dict[str, Any]] = []
    for piece in _PLACEHOLDER.split(text):
        parts += [{"type": "text", "text": piece}] if piece else []
        parts.append({"type": "image"})
    return parts[:-1]


def _content_part(part: Any, open_images: OpenImages) -> Any:
    """Normalise a part of a message. An image part with no source is a placeholder."""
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
        raise CredmechError(f"images are not downloaded. Save {source!r:.200}, and give its path.")
    if isinstance(source, str) and source.startswith("data:"):
        try:
            source = base64.b64decode(source.partition(",")[2])
        except ValueError as error:
            raise CredmechError(f"an image's data URL is damaged: {error}.") from error
    pictures = open_images(source)
    return {"type": "image", "image": pictures[0]} if pictures else {"type": "image"}
