"""Where a model's reply ends, and what it says."""

from dataclasses import replace
from itertools import accumulate

from credmech.model.core import Model
from credmech.model.text.chat.thoughts import CONVENTIONAL
from credmech.model.text.encoded import Encoded
from credmech.model.text.spelling import continuation, spell_reply
from credmech.prompts import Reply


def stop_tokens(model: Model) -> frozenset[int]:
    """The tokens that end a reply, by the generation config, the tokenizer or the chat template."""
    configured = getattr(model.hf.generation_config, "eos_token_id", None)
    listed = configured if isinstance(configured, list | tuple) else [configured]
    known = [*listed, model.tokenizer.eos_token_id, *model.prompt_encoder.template.turn_ends.tokens]
    return frozenset(token for token in known if token is not None)


def read_reply(model: Model, prompt: Encoded, ids: list[int], stops: frozenset[int]) -> Reply:
    """Decode the tokens generated for a prompt, and split them into thought and answer.

    A reply that goes on from a cut one begins with that one's tokens.
    """
    prompt_digest, ids = prompt.given_digest, [*prompt.ids[prompt.n_given :], *ids]
    prompt = prompt.given or prompt
    assert prompt.transcript is not None
    tokenizer, is_chat = model.tokenizer, prompt.lead is not None
    finished = ids[-1] in stops
    ids = ids[:-1] if finished else ids
    context = () if is_chat and not prompt.prefill else prompt.ids
    text = continuation(tokenizer, context, ids)
    if prompt.prefill and prompt.lead:  # The prefill has that space already.
        text = text.removeprefix(prompt.lead)
    if is_chat and (end := model.prompt_encoder.template.turn_ends.find(text)) is not None:
        text, finished = text[:end], True
        ids = ids[: _tokens_before_the_end(model, ids)]
    tokens = tuple(spell_reply(tokenizer, ids))
    reply = Reply(
        text,
        tuple(ids),
        finished,
        thinking=False,
        answer=text,
        tokens=tokens,
        answer_start=prompt.transcript.answer_start(tokens),
        prompt_digest=prompt_digest,
    )
    decoded, template_marks = tokenizer.decode(ids), prompt.transcript.chat.template.marks
    for marks in [template_marks] if template_marks else CONVENTIONAL:
        full_text = marks.start + decoded if marks is prompt.transcript.open_thought else decoded
        if not (template_marks or marks.found_in(full_text)):
            continue
        thought, answer, thinking = marks.split(full_text)
        if answer != full_text:
            thought = _without_special_tokens(model, thought)
            answer = _without_special_tokens(model, answer)
            return replace(reply, thinking=thinking, answer=answer, thought=thought.strip())
    return reply


def _without_special_tokens(model: Model, text: str) -> str:
    ids = model.tokenizer(text, add_special_tokens=False)["input_ids"]
    return model.tokenizer.decode(ids, skip_special_tokens=True)


def _tokens_before_the_end(model: Model, ids: list[int]) -> int:
    pieces = model.spell_text(ids)
    end = model.prompt_encoder.template.turn_ends.find("".join(pieces)) or 0
    return sum(start < end for start in accumulate(map(len, pieces[:-1]), initial=0))
