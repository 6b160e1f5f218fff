"""A model's reply, which is also a prompt: the one that it answers, and then its own tokens."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from credmech.arguments import as_whole
from credmech.errors import CredmechError
from credmech.positions import Named, Region, Turn
from credmech.prompts.prompt import GeneratedTokens, Message, Prompt, text_of
from credmech.report.shading import shaded_html

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor


@dataclass(frozen=True)
class Reply:
    """One reply. It goes wherever a prompt goes, as its `prompt` followed by its `token_ids`.

    Replies that say the same are equal. A notebook shows `recorded` as shaded text.

    Attributes:
        text: What it says, without control tokens.
        token_ids: Its tokens, without the one that ended it. `tokens` spells each.
        finished: False if it was cut off.
        thinking: Whether it ended inside its `thought`.
        answer: The text after any thought. `answer_start` is the index of its first token.
        recorded: For each name in `record=`, a value `[token]`, read where that token was chosen.
    """

    text: str
    token_ids: tuple[int, ...]
    finished: bool
    thinking: bool
    answer: str
    thought: str = ""
    _: KW_ONLY
    tokens: tuple[str, ...] = field(default=(), compare=False, repr=False)
    answer_start: int = field(default=0, compare=False, repr=False)
    recorded: Mapping[str, 'Float[Tensor, " token"]'] = field(
        default_factory=dict, compare=False, repr=False
    )
    prompt: Prompt | None = field(default=None, compare=False, repr=False)
    prompt_digest: str = field(default="", compare=False, repr=False)

    def cut(self, n_tokens: int) -> Prompt:
        """The prompt and the reply's first tokens, to score or to generate from there.

        `reply.cut(reply.answer_start)` ends after the thought, where the answer is still open.
        A reply that is generated from there is whole again: it begins with these tokens.
        """
        n_tokens = as_whole(n_tokens, "n_tokens", 0, len(self.token_ids))
        if self.prompt is None:
            raise CredmechError(
                "This Reply does not hold its prompt, as those saved before credmech 0.11 do not. "
                "Generate it again with `replies`."
            )
        text = "".join(self.tokens[:n_tokens])
        generated = GeneratedTokens(self.token_ids[:n_tokens], text, self.prompt_digest)
        messages = self.prompt.conversation()
        spans = {name: _pinned(span, messages) for name, span in self.prompt.spans.items()}
        return replace(self.prompt, generated=generated, spans=spans)

    def then(self, *messages: str | Mapping[str, Any]) -> Prompt:
        """The conversation so far, and further messages. A str is the user's.

        The template lays it out, and may drop an earlier thought. What it keeps of the reply has
        the reply's own tokens.
        """
        prompt = self.cut(len(self.token_ids))
        if not prompt.chat:
            raise CredmechError("A reply to raw text has no turns. Ask with a chat Prompt.")
        if self.thinking:
            raise CredmechError("This reply was cut off while thinking. Raise max_new_tokens.")
        if not messages or not all(isinstance(message, str | Mapping) for message in messages):
            raise CredmechError(
                "then takes one or more messages, each a str or a dict, as in then(*messages)."
            )
        given = prompt.conversation()
        later = [{"role": "user", "content": m} if isinstance(m, str) else m for m in messages]
        n_images = len(prompt.images())
        spans = {name: _in_its_turn(span, given, n_images) for name, span in prompt.spans.items()}
        assert prompt.generated is not None
        return Prompt(
            [*_with_reply(given, prompt.generated), *later], tools=prompt.tools, spans=spans
        )

    def _repr_html_(self) -> str | None:
        return shaded_html({"": self}) if self.recorded else None


def continues_last_message(messages: list[Message]) -> bool:
    """Whether a reply goes on with the last message, and does not begin one of its own."""
    return messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


def _with_reply(messages: list[Message], generated: GeneratedTokens) -> list[Message]:
    if not continues_last_message(messages):
        messages = [*messages, {"role": "assistant"}]
    *earlier, last = messages
    prefill = text_of(last)
    # A space at a prefill's end was left to the reply.
    content = prefill.removesuffix(" ") + generated.text if prefill else generated.text.lstrip(" ")
    return [*earlier, {**last, "content": content, "token_ids": list(generated.ids)}]


def _pinned(span: Named, messages: list[Message]) -> Named:
    """A span that names one message, by an index that later messages do not change."""
    if not isinstance(span, Turn):
        return span
    texts = [text_of(message) for message in messages if message["role"] == span.role]
    if span.index is not None:
        return (
            replace(span, index=span.index % len(texts)) if -len(texts) <= span.index < 0 else span
        )
    holders = [n for n, text in enumerate(texts) if span.text is not None and span.text in text]
    return replace(span, index=holders[0]) if len(holders) == 1 and span.part == "content" else span


def _in_its_turn(span: Named, messages: list[Message], n_images: int) -> Named:
    """A text or a region as a span of its own message, since later ones may have their like."""
    if isinstance(span, Region) and span.image is None and n_images == 1:
        return replace(span, image=0)
    for message in messages:
        if isinstance(span, str) and span in text_of(message):
            return _pinned(Turn(message["role"], text=span), messages)
    return span
