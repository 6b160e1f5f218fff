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
from credmech.model.text.chat.template import Rendered, Template, template_owner
from credmech.model.text.chat.turns import RenderedChat
from credmech.model.text.encoded import TAIL_CHARACTERS, Encoded, followed_by
from credmech.model.text.offsets import TokenizedText
from credmech.model.text.own_tokens import OwnTokens, split_off_tokens, with_own_tokens
from credmech.model.text.spans import character_spans
from credmech.model.text.transcript import Transcript
from credmech.model.vision.geometry import Geometry, Tracer
from credmech.model.vision.processing import ImageSizes, Processing, PromptImages
from credmech.prompts import Message, Prompt, image_identity
from credmech.prompts.prompt import template_messages, text_of

_LONGEST_TOKEN = 256
_MAX_TOOL_SETS = 64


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

        def expand(text: str, special: bool, label: str) -> tuple[ImageSizes, dict[str, Any]]:
            if (identity := image_identity(prompt)) not in shown:
                opened = [open_image(image) for image in prompt.images()]
                shown[identity] = PromptImages(opened, image_digest(opened))
            images = shown[identity]
            inputs = dict(self.processing.inputs(text, images, special=special, label=label))
            inputs.pop("attention_mask", None)
            inputs["input_ids"] = inputs["input_ids"][0].tolist()
            return [image.size for image in images.images], inputs

        encoded = self._tokenize(prompt, index, role, expand, to_reply)
        if not prompt.images():
            return encoded
        encoded = replace(encoded, image_key=shown[image_identity(prompt)].key)
        if prompt.generated and prompt.generated.prompt_digest != encoded.given_digest:
            raise CredmechError(
                f"The reply in {encoded.label} was for other pixels: its image has changed."
            )
        return encoded

    def outline(
        self, prompt: Prompt, index: int = 0, role: str = "prompt", to_reply: bool = False
    ) -> Encoded:
        """`encode` without the images' inputs, to check a prompt cheaply. It cannot be run.

        Only the headers of image files are read.
        """

        def expand(text: str, special: bool, label: str) -> tuple[ImageSizes, dict[str, Any]]:
            sizes = [image_size(image) for image in prompt.images()]
            ids = self.processing.ids(text, sizes, special=special, label=label)
            return sizes, {"input_ids": ids}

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
        self._with_tools: dict[str, Template] = {}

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
        expand: Callable[[str, bool, str], tuple[ImageSizes, dict[str, Any]]],
        to_reply: bool,
    ) -> Encoded:
        """All but the images' key. `expand` gives the images' sizes, and the model's inputs."""
        texts, has_images = prompt.texts(), bool(prompt.images())
        label = f"{role} {index} ({_first_words(texts)!r})"
        self._require_plausible_length(label, sum(map(len, texts)))
        if has_images and not self.sees_images:
            raise CredmechError(f"This is a text-only model, and {label} has an image.")
        chat, rendered, own = self._render(prompt, label, to_reply or prompt.generated is not None)
        text = rendered.text
        self._require_plausible_length(label, len(text))
        special = self._adds_special_tokens(prompt, text)
        spans = character_spans(prompt, chat, rendered.prefill)
        text_tokens = self.tokenizer(
            text, add_special_tokens=special, return_offsets_mapping=bool(spans)
        )
        text_ids, offsets = text_tokens["input_ids"], text_tokens.get("offset_mapping")
        sizes, inputs = expand(text, special, label) if has_images else ([], {})
        expanded = inputs.pop("input_ids", text_ids)
        tokenized = TokenizedText(self.tokenizer, text, special, text_ids, expanded, offsets)
        tokenized = with_own_tokens(tokenized, chat, own)
        if not (ids := tokenized.ids):
            raise CredmechError(f"There are no tokens in {label}.")
        positions = {
            name: list(tokenized.tokens_over(span, f"the span {name!r} of {label}"))
            for name, span in spans.items()
        }
        geometry = None
        if has_images:
            image_tokens = [i for i, token in enumerate(ids) if token == self.image_id]
            if image_tokens:
                positions["image"] = image_tokens
            geometry = Geometry(self._tracer, text, sizes, image_tokens, label)
        per_token = {
            name: inputs.pop(name)[0][tokenized.sources or slice(None)]
            for name in list(inputs)
            if name.endswith("token_type_ids") or name == "cross_attention_mask"
        }
        could_have_bos = not prompt.chat and self.tokenizer.bos_token_id is not None
        encoded = Encoded(
            label,
            tuple(ids),
            positions,
            tail=text[-TAIL_CHARACTERS:],
            lead=rendered.lead if prompt.chat else None,
            per_token=per_token,
            visual=inputs,
            prefill=rendered.prefill,
            geometry=geometry,
            bos=ids[0] == self.tokenizer.bos_token_id or (False if could_have_bos else None),
            aliases={name: s for name, s in prompt.spans.items() if not isinstance(s, str)},
            transcript=Transcript(chat, tokenized, rendered.prefill, (), to_reply),
        )
        if prompt.generated is not None:
            encoded = followed_by(encoded, prompt.generated, self.tokenizer)
        self.require_fit(label, len(encoded.ids))
        self._require_embedded(label, encoded.ids)
        return encoded

    def _render(
        self, prompt: Prompt, label: str, to_reply: bool
    ) -> tuple[RenderedChat, Rendered, OwnTokens]:
        messages = template_messages(prompt)
        template = self._template_for(prompt, label) if prompt.chat else self._template
        tools = [{"role": "system", "tools": prompt.tools}] if prompt.tools else []
        # Raw text writes its own placeholders for its images.
        for message in [*tools, *messages] if prompt.chat or prompt.image is None else ():
            if token := self._control_token(message, prompt.chat):
                raise CredmechError(
                    f"The text of {label} holds the control token {token}, which the model "
                    "would not read as text."
                )
        if not prompt.chat:
            text = str(prompt.text)
            return RenderedChat(template, [], to_reply, text, label), Rendered(text), {}
        self._require_no_ignored_template()
        messages, own = split_off_tokens(messages, template)
        try:
            rendered = template.render(messages, to_reply)
        except CredmechError as error:
            raise CredmechError(f"Cannot render {label}. {error}") from error
        text = rendered.text
        ends_in_space = text.endswith(" ") and not rendered.prefill
        if ends_in_space and not self._answers.keeps(text[-TAIL_CHARACTERS:], "Yes"):
            # The template's closing space would merge into the answer's first token.
            rendered = Rendered(text[:-1], " ")
        return RenderedChat(template, messages, to_reply, text, label), rendered, own

    def _template_for(self, prompt: Prompt, label: str) -> Template:
        """The template, with a prompt's own tools in place of any in `template_kwargs`."""
        if (template := self.template).jinja is None:
            raise CredmechError(
                f"This model has no chat template, so give {label} as a plain str, or as "
                "Prompt(..., chat=False)."
            )
        if not prompt.tools:
            return template
        if (key := repr(prompt.tools)) not in self._with_tools:
            if len(self._with_tools) >= _MAX_TOOL_SETS:
                self._with_tools.clear()
            variables = self._template_kwargs | {"tools": prompt.tools}
            try:
                self._with_tools[key] = Template(self.processor, variables)
            except CredmechError as error:
                raise CredmechError(f"Cannot show the tools of {label}. {error}") from error
        return self._with_tools[key]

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


def _first_words(texts: list[str], width: int = 70) -> str:
    """The start of a prompt, for its label. `textwrap.shorten` would slow encoding by a tenth."""
    words = " ".join(" ".join(texts)[:400].split())
    return words if len(words) <= width else words[: width - 2].rsplit(" ", 1)[0] + "..."


def _token_pattern(tokens: set[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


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
