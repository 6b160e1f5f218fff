"""Where a model's reply ends, and what it says."""

import re
from dataclasses import dataclass
from itertools import accumulate

from credmech.model.chat import OPEN_THOUGHT
from credmech.model.core import Model
from credmech.model.encoded import Encoded
from credmech.model.spelling import continuation

_OPENS = r"<think>|<\|channel\|>analysis|<\|channel>thought"
_CLOSES = r"</think>|<\|channel\|>final<\|message\|>|<channel\|>"


@dataclass(frozen=True)
class Reply:
    """One reply. `text` leaves out control tokens, and `token_ids` the token that ended it.

    `finished` is False if it was cut off. `thinking` is True if it ended inside a thinking block,
    and `answer` is the text after any such block.
    """

    text: str
    token_ids: tuple[int, ...]
    finished: bool
    thinking: bool
    answer: str


def stop_tokens(model: Model) -> frozenset[int]:
    """The tokens that end a reply, by the generation config, the tokenizer or the chat template."""
    configured = getattr(model.hf.generation_config, "eos_token_id", None)
    listed = configured if isinstance(configured, list | tuple) else [configured]
    known = [*listed, model.tokenizer.eos_token_id, *model.encoder.template.turn_ends.tokens]
    return frozenset(token for token in known if token is not None)


def read_reply(model: Model, prompt: Encoded, ids: list[int], stops: frozenset[int]) -> Reply:
    """The reply that these generated tokens make to a prompt."""
    tokenizer, is_chat = model.tokenizer, prompt.lead is not None
    finished = ids[-1] in stops
    ids = ids[:-1] if finished else ids
    context = () if is_chat and not prompt.prefill else prompt.ids
    text = continuation(tokenizer, context, ids)
    if prompt.prefill and prompt.lead:  # The prefill has that space already.
        text = text.removeprefix(prompt.lead)
    if is_chat and (end := model.encoder.template.turn_ends.find(text)) is not None:
        text, finished = text[:end], True
        ids = ids[: _tokens_before_the_end(model, ids)]
    said = tokenizer.decode(ids)
    if opened := OPEN_THOUGHT.search(prompt.tail):
        said = "<think>" + said.replace(f"</{opened[1]}>", "</think>")
    *thought, last = re.split(_CLOSES, said)
    thinking = re.search(_OPENS, last) is not None
    answer = text
    if thought or thinking:
        tail = tokenizer(re.split(_OPENS, last)[0], add_special_tokens=False)["input_ids"]
        answer = tokenizer.decode(tail, skip_special_tokens=True)
    return Reply(text, tuple(ids), finished, thinking, answer)


def _tokens_before_the_end(model: Model, ids: list[int]) -> int:
    pieces = model.spell_text(ids)
    end = model.encoder.template.turn_ends.find("".join(pieces)) or 0
    return sum(start < end for start in accumulate(map(len, pieces[:-1]), initial=0))
