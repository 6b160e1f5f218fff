"""Text is decoded in its context, and a reply ends where its turn does."""

import random

import pytest

import credmech as cm
from credmech.model.reply import stop_tokens
from credmech.model.text.spelling import spell_text
from tests.model.pieces import reciting, sentencepiece
from tests.support import shared
from tests.tiny import templates
from tests.tiny.tokenizer import make_tokenizer

TOKENIZERS = [sentencepiece, make_tokenizer]
PLAIN_TURNS = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
OPENED_TURNS = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def bare(tokenizer, text):
    return tokenizer(text, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize("make", TOKENIZERS)
def test_spaces_and_whole_characters_go_to_their_tokens(make):
    tokenizer = make()
    text = "the cat猫は the\ufffd cat"
    pieces = spell_text(tokenizer, bare(tokenizer, text))
    assert "".join(pieces) == text
    assert pieces[-12:-4] == [" cat", "", "", "猫", "", "", "は", " the"]
    assert pieces[-1] == " cat"


@pytest.mark.parametrize("make", TOKENIZERS)
def test_any_tokens_join_to_their_decoded_text_and_stay_in_step(make):
    tokenizer, draw = make(), random.Random(0)
    words = bare(tokenizer, "the cat on the")[-3:]
    assert spell_text(tokenizer, []) == []
    for _ in range(200):
        ids = draw.choices(range(len(tokenizer)), k=12) + words
        pieces = spell_text(tokenizer, ids)
        assert len(pieces) == len(ids) and "".join(pieces) == tokenizer.decode(ids)
        assert pieces[-2:] == [" on", " the"]


def test_a_reply_continues_raw_text_or_a_prefill_and_opens_a_turn_with_no_space():
    tokenizer = sentencepiece(PLAIN_TURNS)
    said = [*bare(tokenizer, "on the mat"), tokenizer.eos_token_id]
    model = cm.wrap(reciting(tokenizer, said), tokenizer)
    prompts = ["the cat sat", cm.Prompt("Where?", prefill="the cat sat"), cm.Prompt("Where?")]
    assert cm.generate(model, prompts) == [" on the mat", " on the mat", "on the mat"]
    assert model.spell_text(said[:3]) == ["on", " the", " mat"]


@pytest.mark.parametrize(
    ("template", "end"), [(templates.QWEN3_VL, "<|im_end|>"), (OPENED_TURNS, "<|user|>")]
)
def test_a_reply_stops_at_a_token_that_only_the_template_knows(template, end):
    tokenizer = make_tokenizer(["</s>", end], template=template, eos_token="</s>")
    model = cm.wrap(reciting(tokenizer, bare(tokenizer, f"Yes{end} the cat")), tokenizer)
    (reply,) = cm.replies(model, cm.Prompt("Is it?"), {0: []})[0]
    assert (reply.text, reply.finished) == ("Yes", True)


def test_a_reply_ends_where_a_plain_text_template_starts_the_next_turn():
    tokenizer = make_tokenizer(["</s>"], template=PLAIN_TURNS, eos_token="</s>")
    model = cm.wrap(reciting(tokenizer, bare(tokenizer, " Yes.\nUser:")), tokenizer)
    chat, raw = cm.replies(model, [cm.Prompt("Is it?"), "Is it?"], {0: []}, max_new_tokens=7)[0]
    assert (chat.text, chat.finished) == (" Yes.", True)
    assert list(chat.token_ids) == bare(tokenizer, " Yes.")
    assert (raw.text, raw.finished) == (" Yes.\nUser: Yes.", False)


def test_the_token_that_ends_a_thought_does_not_end_the_reply():
    controls = ["</s>", "<|end|>", "<|return|>"]
    tokenizer = make_tokenizer(controls, template=templates.GPT_OSS, eos_token="</s>")
    model = cm.wrap(reciting(tokenizer, [0]), tokenizer)
    assert stop_tokens(model) == set(bare(tokenizer, "</s><|return|>"))


def test_a_model_with_no_template_stops_at_its_own_end():
    model = shared("gpt2")
    assert stop_tokens(model) == {model.tokenizer.eos_token_id}
