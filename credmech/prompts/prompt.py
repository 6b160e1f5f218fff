"""What a model is asked, as plain data."""

import copy
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from credmech.errors import CredmechError
from credmech.images import ImageLike, content_digest, freeze
from credmech.positions import Named, Region, Turn, at_from_json, at_to_json
from credmech.prompts.tool_calls import as_tools
from credmech.store import digests

Message = dict[str, Any]

_RESERVED = frozenset({"last", "all", "image", "generated", "each", "prefill"})


@dataclass(frozen=True)
class GeneratedTokens:
    """Tokens that a model wrote after a prompt. By `prompt_digest`, another model checks that it
    reads the same tokens and pixels before them.
    """

    digest_tag = "GeneratedTokens"

    ids: tuple[int, ...]
    text: str
    prompt_digest: str


@dataclass(frozen=True, eq=False, repr=False)
class Prompt:
    """A chat turn, rendered by the model's own template with the image first.

    It holds copies of what it is given. Prompts are equal if they say the same and hold the same
    pixels or name the same files.

    Args:
        text: The user's message, or a list of messages with `role` and `content`. A content is
            a str, or a list of `{"type": "text", "text": ...}` and `{"type": "image", "image":
            ...}` parts. A last message by the assistant is the `prefill`. Other fields, such as
            `tool_calls` and `reasoning_content`, go to the template, which must print them.
            An assistant's `token_ids` say how the end of its content is tokenized.
        image: A path, a PIL image or a list of them, put before the first user message's text.
        system: A system message.
        tools: What the model may call, as JSON schemas or as functions with docstrings.
        spans: Names to use as `at=`. Each is for a `Turn`, a `Region`, or a piece of the text that
            occurs exactly once.
        prefill: A fixed start of the assistant's turn. `at="prefill"` names its tokens.
        chat: False takes `text` as raw text, with no template.
        generated: Set by `Reply.cut`: the tokens that follow, which `at="generated"` names.
    """

    digest_tag = "Prompt"

    text: str | Sequence[Mapping[str, Any]]
    image: ImageLike | Sequence[ImageLike] | None = None
    _: KW_ONLY
    system: str | None = None
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None
    spans: Mapping[str, Named] = field(default_factory=dict)
    prefill: str | None = None
    chat: bool = True
    generated: GeneratedTokens | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.chat, bool | np.bool_):
            raise _wrong_type("chat", "True or False", self.chat)
        copies = {
            "text": _copy_text(self.text),
            "image": _copy_images(self.image),
            "system": None if self.system is None else _plain_str("system", self.system),
            "tools": None if self.tools is None else as_tools(_without_arrays(self.tools)) or None,
            "spans": _copy_spans(self.spans),
            "prefill": None if self.prefill is None else _plain_str("prefill", self.prefill),
            "chat": bool(self.chat),
        }
        vars(self).update(copies)
        if not isinstance(self.generated, GeneratedTokens | None):
            raise _wrong_type("generated", "left to Reply.cut", self.generated)
        needs_chat = not isinstance(self.text, str) or self.system or self.prefill or self.tools
        if needs_chat and not self.chat:
            raise CredmechError(
                "Raw text (chat=False) takes no messages, system or prefill, and no tools."
            )
        roles = ["user"] if isinstance(self.text, str) else [m["role"] for m in self.text]
        if self.image is not None and "user" not in roles:
            raise CredmechError("An image needs a user message to go in.")

    def __repr__(self) -> str:
        defaults = vars(Prompt(""))
        changed = [f"{k}={v!r}" for k, v in vars(self).items() if k != "text" and v != defaults[k]]
        return f"Prompt({', '.join([repr(self.text), *changed])})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Prompt):
            return NotImplemented
        return self._as_data(_image_name) == other._as_data(_image_name)

    def __hash__(self) -> int:
        return hash((*self.texts(), *field_texts(self), *map(_image_name, self.images())))

    @property
    def digest(self) -> str:
        """The SHA-256 of `content()`."""
        return digests.digest(self)

    def content(self) -> dict[str, Any]:
        """The whole prompt as plain data. Each image becomes its digest; files are read now."""
        return self._as_data(content_digest)

    @property
    def form(self) -> str:
        """What `content()` leaves out and a template may show: contents' types, and keys' order.

        It is empty where the messages are plain text, and there are no tools.
        """
        shapes = []
        for message in [] if isinstance(self.text, str) else self.text:
            fields = [message[key] for key in sorted(message.keys() - {"role", "content"})]
            shapes.append((type(message.get("content")).__name__, fields))
        if self.tools:
            shapes.append(("tools", list(self.tools)))
        is_plain = all(shape == ("str", []) for shape in shapes)
        return "" if is_plain else json.dumps(shapes, default=str)

    def messages(self) -> list[Message]:
        """The whole conversation, prefill included, with every content as a list of parts."""
        return [{**m, "content": content_parts(m.get("content"))} for m in self.conversation()]

    def images(self) -> list[ImageLike]:
        """Every image, in the order in which the model sees them."""
        if self.image is None and isinstance(self.text, str):
            return []
        parts = (part for message in self.messages() for part in message["content"])
        return [part["image"] for part in parts if part["type"] == "image"]

    def texts(self) -> list[str]:
        """Every piece of text, in order."""
        if isinstance(self.text, str):
            return [text for text in (self.system, self.text, self.prefill) if text is not None]
        parts = (part for message in self.messages() for part in message["content"])
        return [part["text"] for part in parts if part["type"] == "text"]

    def conversation(self) -> list[Message]:
        """`messages`, with each content in the form in which it was given."""
        if isinstance(self.text, str):
            messages: list[Message] = [{"role": "user", "content": self.text}]
        else:
            messages = [dict(message) for message in self.text]
        if self.system is not None:
            messages.insert(0, {"role": "system", "content": self.system})
        if self.prefill is not None:
            messages.append({"role": "assistant", "content": self.prefill})
        if self.image is not None:
            images = self.image if isinstance(self.image, tuple) else [self.image]
            user = next(message for message in messages if message["role"] == "user")
            parts = [{"type": "image", "image": image} for image in images]
            user["content"] = parts + content_parts(user["content"])
        return messages

    def _as_data(self, describe: Callable[[ImageLike], str]) -> dict[str, Any]:
        messages = self.messages()
        for message in messages:
            for part in message["content"]:
                if part["type"] == "image":
                    part["image"] = describe(part["image"])
        data = {"messages": messages, "spans": dict(self.spans), "chat": self.chat}
        optional = {"tools": self.tools, "generated": self.generated}
        return data | {name: value for name, value in optional.items() if value}


def image_identity(prompt: Prompt) -> tuple[str, ...]:
    """A key that is equal for prompts that name the same files or hold the same pixels."""
    return tuple(map(_image_name, prompt.images()))


def template_messages(prompt: Prompt) -> list[Message]:
    """The conversation for a chat template: as it was given, without the images' pixels."""
    messages = prompt.conversation()
    for message in messages:
        if isinstance(parts := message.get("content"), list):
            message["content"] = [{k: v for k, v in p.items() if k != "image"} for p in parts]
    return messages


def without_spans(prompt: Prompt) -> Prompt:
    """The prompt without its spans, which the model does not see."""
    return replace(prompt, spans={}) if prompt.spans else prompt


def to_fields(prompt: Prompt) -> dict[str, Any]:
    """The prompt as data that a result can save, and `from_fields` reads."""
    spans = {name: at_to_json(span) for name, span in prompt.spans.items()}
    generated = prompt.generated and asdict(prompt.generated)
    return vars(prompt) | {"spans": spans, "generated": generated}


def from_fields(fields: dict[str, Any]) -> Prompt:
    """The inverse of `to_fields`."""
    spans = {name: at_from_json(span) for name, span in fields["spans"].items()}
    generated = fields["generated"] and GeneratedTokens(**fields["generated"])
    fields.update(spans=spans, generated=generated)
    return Prompt(**fields)


def field_texts(prompt: Prompt) -> list[str]:
    """The texts beside the messages' contents, such as thoughts and a tool call's arguments."""
    messages = [] if isinstance(prompt.text, str) else prompt.text
    fields = [v for m in messages for name, v in m.items() if name not in ("role", "content")]
    return sorted(strings_in(fields))


def content_parts(content: Any) -> list[dict[str, Any]]:
    """A message's content as a new list of parts. A tool's structured result becomes JSON."""
    if isinstance(content, Mapping):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if content is None or isinstance(content, str):
        return [{"type": "text", "text": content or ""}]
    return [dict(part) for part in content]


def text_of(message: Message) -> str:
    """All the text of a message's content."""
    return "".join(part.get("text") or "" for part in content_parts(message.get("content")))


def strings_in(value: Any) -> Iterator[str]:
    """Every str in a nest of mappings and lists."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(item)


def _without_arrays(value: Any) -> Any:
    """Turn nested numpy arrays into lists. pandas reads a Parquet file's lists as arrays."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, list):
        return list(map(_without_arrays, value))
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value


def _image_name(image: ImageLike) -> str:
    return freeze(image).digest if isinstance(image, Image.Image) else os.fspath(image)


def _copy_text(text: Any) -> str | list[Message]:
    if isinstance(text, str):
        return _plain_str("text", text)
    text = _without_arrays(text)
    if not (
        isinstance(text, Sequence)
        and text
        and all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in text)
    ):
        raise _wrong_type("text", "a str, or messages with 'role' and 'content'", text)
    for message in text:
        if "token_ids" in message and message["role"] != "assistant":
            raise CredmechError("Only an assistant's message can have 'token_ids'.")
        # An assistant's or a tool's message may say all in other fields.
        if "content" not in message and message["role"] not in ("assistant", "tool"):
            raise CredmechError(
                f"The {message['role']} message has no 'content', only {list(message)}."
            )
    return [
        {key: _copy_content(m) if key == "content" else copy.deepcopy(v) for key, v in m.items()}
        for m in text
    ]


def _copy_content(message: Mapping[str, Any]) -> Any:
    content = message["content"]
    if content is None or isinstance(content, str):
        return content
    if isinstance(content, Mapping) and message["role"] == "tool":
        return copy.deepcopy(dict(content))
    if not isinstance(content, Sequence):
        raise _wrong_type("message content", "a str or a list of parts", content)
    return [_copy_part(part) for part in content]


def _copy_part(part: Any) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind not in ("text", "image") or kind not in part:
        raise CredmechError(
            f"Cannot use the message part {part!r:.200}: give {{'type': 'text', 'text': ...}} or "
            "{'type': 'image', 'image': a path or a PIL image}."
        )
    value = _plain_str("text", part["text"]) if kind == "text" else _copy_image(part["image"])
    return copy.deepcopy({**part, kind: value})


def _copy_images(image: Any) -> ImageLike | tuple[ImageLike, ...] | None:
    if isinstance(image, list | tuple):
        return tuple(map(_copy_image, image))
    return None if image is None else _copy_image(image)


def _copy_image(image: Any) -> ImageLike:
    if not isinstance(image, str | os.PathLike | Image.Image):
        raise _wrong_type("image", "a path or a PIL image", image)
    return freeze(image) if isinstance(image, Image.Image) else image


def _copy_spans(spans: Any) -> dict[str, Named]:
    if not isinstance(spans, Mapping):
        raise _wrong_type("spans", "a dict from names to pieces of its text", spans)
    if taken := _RESERVED & spans.keys():
        raise CredmechError(f"A span cannot be called {min(taken)!r}: `at=` uses that name.")
    return {_plain_str("span name", name): _copy_span(name, span) for name, span in spans.items()}


def _copy_span(name: str, span: Any) -> Named:
    if not isinstance(span, Named):
        raise _wrong_type(f"span {name!r}", "a str, a Region, or a Turn(role, index, text=)", span)
    return span if isinstance(span, Region | Turn) else _plain_str("span", span)


def _plain_str(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise _wrong_type(name, "a str", value)
    return str.__str__(value)  # A plain str, also of numpy's strings and of enums.


def _wrong_type(name: str, wanted: str, value: Any) -> CredmechError:
    return CredmechError(
        f"A Prompt's {name} must be {wanted}, not the {type(value).__name__} {value!r:.80}."
    )
