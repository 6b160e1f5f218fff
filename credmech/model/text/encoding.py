"""Turn a prompt and its answers into exactly the tokens that the model would be given."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from credmech.errors import CredmechError
from credmech.images import image_digest, image_size, open_image
from credmech.model.text.answers import AnswerTokenizer
from credmech.model.text.chat import Rendered, Template, template_owner
from credmech.model.text.encoded import Encoded
from credmech.model.text.message_fields import text_of
from credmech.model.vision.geometry import Geometry, Tracer
from credmech.model.vision.processing import ImageSizes, Processing, PromptImages
from credmech.prompts import Message, Prompt, image_identity
from credmech.prompts.prompt import field_texts, template_messages

_TAIL_CHARACTERS = 48
_LONGEST_TOKEN = 256


class PromptEncoder:
    """Tokenizes prompts and answers, and refuses those that the model would read wrongly."""

    def __init__(
        self,
        processor: Any,
        hf: Any,
        image_kwargs: Mapping[str, Any],
        template_kwargs: Mapping[str, Any],
    ) -> None:
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self._template_kwargs = dict(template_kwargs)
        self._read_template()
        self.image_kwargs = dict(image_kwargs)
        self.processing = Processing(processor, self.image_kwargs)
        self.sees_images = getattr(processor, "image_processor", None) is not None
        self._hf = hf
        self._tracer = Tracer(hf, self.processing)
        text = hf.config.get_text_config()
        self._vocab_size = getattr(text, "vocab_size", 0)
        self.context = getattr(text, "max_position_embeddings", getattr(text, "max_seq_len", None))
        self.image_id = getattr(hf.config, "image_token_id", None)
        placeholders = [getattr(processor, f"{kind}_token", None) for kind in ("image", "video")]
        self._placeholders = _token_pattern({str(token) for token in placeholders if token})
        self._answers = AnswerTokenizer(self.tokenizer)

    @property
    def template(self) -> Template:
        """The chat template that the processor or tokenizer has now."""
        if not self._template.is_current(self.processor):
            self._read_template()
        return self._template

    def encode(
        self,
        prompt: Prompt,
        index: int = 0,
        role: str = "prompt",
        shown: dict[object, PromptImages] | None = None,
        to_reply: bool = False,
    ) -> Encoded:
        """Tokenize one prompt; `role` and `index` name it in errors.

        `shown` caches images, so that prompts that share it open and process each image once.
        `to_reply` leaves a thinking block to the model, if the template was asked for one.
        """
        shown = {} if shown is None else shown
        inputs: dict[str, Any] = {}

        def expand(text: str, special: bool, label: str) -> tuple[list[int], ImageSizes]:
            if (identity := image_identity(prompt)) not in shown:
                opened = [open_image(image) for image in prompt.images()]
                shown[identity] = PromptImages(opened, image_digest(opened))
            images = shown[identity]
            inputs.update(self.processing.inputs(text, images, special=special, label=label))
            inputs.pop("attention_mask", None)
            sizes = [image.size for image in images.images]
            return inputs.pop("input_ids")[0].tolist(), sizes

        encoded = self._tokenize(prompt, index, role, expand, to_reply)
        if not prompt.images():
            return encoded
        per_token = {
            name: inputs.pop(name)[0]
            for name in list(inputs)
            if name.endswith("token_type_ids") or name == "cross_attention_mask"
        }
        key = shown[image_identity(prompt)].key
        return replace(encoded, image_key=key, per_token=per_token, visual=inputs)

    def outline(
        self, prompt: Prompt, index: int = 0, role: str = "prompt", to_reply: bool = False
    ) -> Encoded:
        """`encode` without the images' inputs, to check a prompt cheaply. It cannot be run.

        Only the headers of image files are read.
        """

        def expand(text: str, special: bool, label: str) -> tuple[list[int], ImageSizes]:
            sizes = [image_size(image) for image in prompt.images()]
            return self.processing.ids(text, sizes, special=special, label=label), sizes

        return self._tokenize(prompt, index, role, expand, to_reply)

    def answer(self, prompt: Encoded, answer: str) -> tuple[int, ...]:
        """An answer's tokens: literal after raw text, and in a chat spaced as ordinary text is."""
        is_chat = prompt.lead is not None
        if not isinstance(answer, str) or not (answer.strip(" ") if is_chat else answer):
            raise CredmechError(f"The answer for {prompt.label} must be some text, not {answer!r}.")
        if prompt.prefill and not prompt.lead:
            text = self._answers.after_prefill(prompt.prefill, answer, prompt.label)
        else:
            text = answer if prompt.lead is None else prompt.lead + answer.lstrip(" ")
        ids = self._answers.ids(prompt.tail, text)
        self._require_embedded(f"the answer {answer!r}", ids)
        self.require_fit(f"{prompt.label} with its answer", len(prompt.ids) + len(ids) - 1)
        return ids

    def given_space(self, prompt: Encoded) -> tuple[int, ...]:
        """The token of a space that ends the prefill, or none. It is left to the answer."""
        return self._answers.space if prompt.prefill and prompt.lead else ()

    def require_fit(self, label: str, length: int) -> None:
        """Raise if a sequence is longer than the model's context."""
        if self.context is not None and length > self.context:
            raise CredmechError(
                f"Too long for the context of {self.context} tokens: {label} takes {length}."
            )

    def _read_template(self) -> None:
        template = Template(self.processor, self._template_kwargs)
        added = self.tokenizer.added_tokens_decoder.values()
        named = getattr(self.tokenizer, "chat_control_tokens", None) or ()
        self._special = {token.content for token in added if token.special} | {*named}
        bracketed = {t.content for t in added if re.fullmatch(r"<.+>|\[.+\]", t.content)}
        self._markup_tokens = _token_pattern(self._special | bracketed)
        self._tokenizer_template = copy.copy(self.tokenizer.chat_template)
        self._template = template

    def _require_no_ignored_template(self) -> None:
        current = self.tokenizer.chat_template
        if current not in (self._tokenizer_template, template_owner(self.processor).chat_template):
            raise CredmechError(
                "The tokenizer's chat template was replaced, but this model's chats are rendered "
                "with its processor's. Set model.processor.chat_template."
            )

    def _require_plausible_length(self, label: str, n_characters: int) -> None:
        """Refuse a huge text before it is tokenized."""
        if self.context is not None and n_characters > _LONGEST_TOKEN * self.context:
            raise CredmechError(f"Too long for the context of {self.context} tokens: {label}.")

    def _require_embedded(self, label: str, ids: Sequence[int]) -> None:
        if max(ids) < self._vocab_size:
            return
        rows = len(self._hf.get_input_embeddings().weight)
        if beyond := [token for token in ids if token >= rows and token != self.image_id]:
            raise CredmechError(
                f"The token {self.tokenizer.decode(beyond[:1])!r} in {label} has the id "
                f"{beyond[0]}, and the model's embedding has only {rows} rows. After adding "
                "tokens, call resize_token_embeddings(len(tokenizer)) on the model."
            )

    def _tokenize(
        self,
        prompt: Prompt,
        index: int,
        role: str,
        expand: Callable[[str, bool, str], tuple[list[int], ImageSizes]],
        to_reply: bool,
    ) -> Encoded:
        """All but the images' inputs. `expand` gives a text's ids and its images' sizes."""
        texts, has_images = prompt.texts(), bool(prompt.images())
        label = f"{role} {index} ({_first_words(texts)!r})"
        self._require_plausible_length(label, sum(map(len, texts)))
        if has_images and not self.sees_images:
            raise CredmechError(f"This is a text-only model, and {label} has an image.")
        rendered = self._render(prompt, label, to_reply)
        self._require_plausible_length(label, len(rendered.text))
        special = self._adds_special_tokens(prompt, rendered.text)
        spans = self._character_spans(prompt, rendered, label)
        text_tokens = self.tokenizer(
            rendered.text, add_special_tokens=special, return_offsets_mapping=bool(spans)
        )
        ids = text_tokens["input_ids"]
        if has_images:
            ids, sizes = expand(rendered.text, special, label)
        if not ids:
            raise CredmechError(f"There are no tokens in {label}.")
        self.require_fit(label, len(ids))
        self._require_embedded(label, ids)
        positions = {
            name: _span_tokens(span, text_tokens, ids, name, label) for name, span in spans.items()
        }
        lead = rendered.lead if prompt.chat else None
        tail = rendered.text[-_TAIL_CHARACTERS:]
        geometry = None
        if has_images:
            image_tokens = [i for i, token in enumerate(ids) if token == self.image_id]
            if image_tokens:
                positions["image"] = image_tokens
            geometry = Geometry(self._tracer, rendered.text, sizes, image_tokens, label)
        could_have_bos = not prompt.chat and self.tokenizer.bos_token_id is not None
        bos = True if ids[0] == self.tokenizer.bos_token_id else False if could_have_bos else None
        return Encoded(
            label, tuple(ids), positions, tail, lead,
            prefill=rendered.prefill, geometry=geometry, bos=bos,
        )  # fmt: skip

    def _render(self, prompt: Prompt, label: str, to_reply: bool) -> Rendered:
        messages = template_messages(prompt)
        template = self.template if prompt.chat else self._template
        # Raw text writes its own placeholders for its images.
        for message in messages if prompt.chat or prompt.image is None else ():
            if token := self._control_token(message, prompt.chat):
                raise CredmechError(
                    f"The text of {label} holds the control token {token}, which the model "
                    "would not read as text."
                )
        if not prompt.chat:
            return Rendered(str(prompt.text))
        if template.jinja is None:
            raise CredmechError(
                f"This model has no chat template, so give {label} as a plain str, or as "
                "Prompt(..., chat=False)."
            )
        self._require_no_ignored_template()
        try:
            rendered = template.render(messages, to_reply)
        except CredmechError as error:
            raise CredmechError(f"Cannot render {label}. {error}") from error
        text = rendered.text
        ends_in_space = text.endswith(" ") and not rendered.prefill
        if ends_in_space and not self._answers.keeps(text[-_TAIL_CHARACTERS:], "Yes"):
            # The template's closing space would merge into the answer's first token.
            return Rendered(text[:-1], " ")
        return rendered

    def _control_token(self, message: Message, is_chat: bool) -> str | None:
        """The first token in a message that the model would take for markup.

        An added token that is neither special nor the template's, as Gemma's `<b>`, is text.
        """
        others = (str(value) for name, value in message.items() if name not in ("role", "content"))
        text = "\n".join([text_of(message), *others])
        if placeholder := self._placeholders.search(text):
            return placeholder[0]
        # Raw text and the assistant's own turns may use the other tokens on purpose.
        if is_chat and message["role"] != "assistant":
            for mark in dict.fromkeys(self._markup_tokens.findall(text)):
                if mark in self._special or mark in self.template.own_text:
                    return mark
        return None

    def _adds_special_tokens(self, prompt: Prompt, text: str) -> bool:
        """Follow `apply_chat_template`: a tokenizer adds none, a processor none after a BOS."""
        if not prompt.chat:
            return True
        bos = self.tokenizer.bos_token
        return self.processor is not self.tokenizer and not (bos and text.startswith(bos))

    def _character_spans(
        self, prompt: Prompt, rendered: Rendered, label: str
    ) -> dict[str, tuple[int, int]]:
        spans = {}
        for name, piece in prompt.spans.items():
            if not piece.strip():
                raise CredmechError(f"The span {name!r} of {label} is empty.")
            count = _occurrences(piece, prompt.texts()) or _occurrences(piece, field_texts(prompt))
            if count != 1:
                times = f"occurs {count} times in" if count else "is missing from"
                raise CredmechError(f"The span {name!r} ({piece!r}) {times} {label}.")
            if piece not in rendered.text:  # Templates trim the ends of a message.
                piece = piece.strip()
            start = rendered.text.find(piece)
            if prompt.chat:
                start = self.template.offset(template_messages(prompt), rendered.text, piece)
            if start < 0:
                raise CredmechError(
                    f"The chat template rewrites, repeats or leaves out the span {name!r} of "
                    f"{label}. Choose a piece that stands once in model.tokens(prompt)."
                )
            spans[name] = (start, start + len(piece))
        if rendered.prefill:
            spans["prefill"] = (len(rendered.text) - len(rendered.prefill), len(rendered.text))
        return spans


def _occurrences(piece: str, texts: list[str]) -> int:
    """Count `piece` in the texts, overlapping occurrences included."""
    return sum(len(re.findall(f"(?={re.escape(piece)})", text)) for text in texts)


def _first_words(texts: list[str], width: int = 70) -> str:
    """The start of a prompt, for its label. `textwrap.shorten` would slow encoding by a tenth."""
    words = " ".join(" ".join(texts)[:400].split())
    return words if len(words) <= width else words[: width - 2].rsplit(" ", 1)[0] + "..."


def _token_pattern(tokens: set[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _span_tokens(
    span: tuple[int, int], text_tokens: Mapping[str, Any], ids: Sequence[int], name: str, label: str
) -> list[int]:
    """The tokens that overlap some characters, after image placeholders have expanded."""
    overlapping = [
        index
        for index, (start, end) in enumerate(text_tokens["offset_mapping"])
        # A token that is only a space can have an empty range, just after that space.
        if (start < span[1] and end > span[0]) or span[0] < start == end < span[1]
    ]
    if not overlapping:
        raise CredmechError(f"The span {name!r} of {label} covers no token.")
    text_ids, first, stop = list(text_tokens["input_ids"]), overlapping[0], overlapping[-1] + 1
    n_added = len(ids) - len(text_ids)
    shifts = [
        s for s in range(n_added + 1) if list(ids[first + s : stop + s]) == text_ids[first:stop]
    ]
    if list(ids[first + n_added :]) == text_ids[first:]:
        shifts = [n_added]
    elif list(ids[:stop]) == text_ids[:stop]:
        shifts = [0]
    if len(shifts) != 1:
        raise CredmechError(f"Cannot place the span {name!r} among the images of {label}.")
    return list(range(first + shifts[0], stop + shifts[0]))


def tensor_bytes(value: Any) -> int:
    """The size of all tensors in a nest of mappings, lists and objects' attributes."""
    if isinstance(value, torch.Tensor):
        return value.nbytes
    if isinstance(value, Mapping):
        return sum(map(tensor_bytes, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(tensor_bytes, value))
    if type(value).__module__.startswith("transformers.") and hasattr(value, "__dict__"):
        return tensor_bytes(vars(value))
    return 0
