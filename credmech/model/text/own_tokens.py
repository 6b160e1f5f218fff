"""Earlier replies in a conversation, with the tokens that the model wrote.

A text has many tokenizations, and a model does not always write the tokenizer's. So an assistant's
message may carry `token_ids`. It is rendered like any other, and those then replace the tokenizer's
wherever the template has kept their text.
"""

from collections.abc import Mapping, Sequence

from credmech.errors import CredmechError
from credmech.model.text.chat.message_fields import render_or_empty
from credmech.model.text.chat.template import Template
from credmech.model.text.chat.thoughts import THOUGHT_FIELDS
from credmech.model.text.chat.turns import RenderedChat, stripped
from credmech.model.text.offsets import TokenizedText
from credmech.model.text.spelling import spell_reply
from credmech.prompts import Message
from credmech.prompts.prompt import text_of

OwnTokens = Mapping[int, Sequence[int]]
"""The token ids of some messages, by their place in the conversation."""


def split_off_tokens(
    messages: list[Message], template: Template
) -> tuple[list[Message], OwnTokens]:
    """The messages for the template, and their `token_ids`.

    A reply's thought moves into a field of its own if the template takes one there.
    """
    ids_by_message = {turn: m["token_ids"] for turn, m in enumerate(messages) if "token_ids" in m}
    inline = [{name: v for name, v in m.items() if name != "token_ids"} for m in messages]
    apart = [
        _with_thought_apart(m, template) if n in ids_by_message else m for n, m in enumerate(inline)
    ]
    takes_field = apart != inline and render_or_empty(lambda m: template.render(m).text, apart)
    return apart if takes_field else inline, ids_by_message


def with_own_tokens(
    tokenized: TokenizedText, chat: RenderedChat, ids_by_message: OwnTokens
) -> TokenizedText:
    """The rendered conversation, with each message's own tokens in its thought and its answer."""
    for turn, ids in ids_by_message.items():
        what = f"message {turn} of {chat.label}"
        pieces = spell_reply(tokenized.tokenizer, ids)
        text = "".join(pieces)
        thoughts, answer = chat.template.locate(text)
        if not text_of(chat.messages[turn]).rstrip().endswith(text[answer].strip()):
            raise CredmechError(
                f"The token_ids of {what} spell {text!r:.80}, which is not how its content ends. "
                "Do they come from another tokenizer?"
            )
        for part, in_reply in (("thinking", thoughts[-1:]), ("content", [answer])):
            in_chat = chat.locate([turn], part)
            if in_chat and in_reply and text[in_reply[0]].strip():
                # A prefill may come before the reply's tokens, so they are lined up at the end.
                start = in_chat[-1].stop - stripped(text, in_reply[0]).stop
                tokenized = tokenized.with_tokens(ids, pieces, start, in_chat[-1], what)
    return tokenized


def _with_thought_apart(message: Message, template: Template) -> Message:
    text = text_of(message)
    if not (marks := template.marks):
        return message
    thought, answer, _ = marks.split(text)
    if answer == text:
        return message
    fields = dict.fromkeys(THOUGHT_FIELDS, thought.strip()) if thought.strip() else {}
    return {**message, "content": answer.lstrip(), **fields}
