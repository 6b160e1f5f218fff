"""A model that would give wrong numbers is refused, with the cause."""

import pytest
import torch
import transformers as hf

import credmech as cm
from tests import reference
from tests.support import TEXTS, close, fresh, shared
from tests.tiny import FAMILIES, UNSEEN, checkpoint

YES_NO = cm.LogitDiff("Yes", "No")


def bert(kind, **options):
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
    return kind(hf.BertConfig(vocab_size=len(shared("gpt2").tokenizer), **sizes, **options))


def llama():
    return hf.AutoModelForCausalLM.from_pretrained(checkpoint("llama"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [hf.BertForMaskedLM, hf.BertLMHeadModel])
def test_an_encoder_is_refused(kind, dtype):
    with pytest.raises(cm.CredmechError, match="not causal"):
        cm.wrap(bert(kind).to(dtype), shared("gpt2").tokenizer)


def test_an_encoder_is_refused_in_inference_mode():
    with torch.inference_mode(), pytest.raises(cm.CredmechError, match="not causal"):
        cm.wrap(bert(hf.BertForMaskedLM), shared("gpt2").tokenizer)


def test_a_decoder_with_bidirectional_attention_is_refused():
    config = hf.AutoConfig.from_pretrained(checkpoint("llama"))
    config.is_causal = False
    with pytest.raises(cm.CredmechError, match="not causal"):
        fresh("llama", config=config)


def test_the_same_architecture_as_a_decoder_is_taken():
    decoder, plain = bert(hf.BertLMHeadModel, is_decoder=True).eval(), reference.tiny("gpt2")
    expected = reference.Plain(decoder, plain.tokenizer, "bert.encoder.layer")
    score = cm.score(cm.wrap(decoder, plain.tokenizer), TEXTS[0], YES_NO)
    close(score[0], expected.margin(TEXTS[0], "Yes", "No"))


@pytest.mark.parametrize("name", [*FAMILIES, *UNSEEN])
def test_rounding_is_not_taken_for_a_look_ahead(name):
    model = fresh(name, dtype="bfloat16")
    block = model.anatomy.blocks[1]
    forward = block.forward
    block.forward = lambda h, *a, **k: forward(h + 0.05 * torch.randn_like(h), *a, **k)
    assert cm.wrap(model.hf, model.processor).n_layers == model.n_layers


def test_a_soft_prompt_of_the_users_own_is_refused():
    model = llama()
    forward, soft = model.forward, torch.randn(1, 3, 64)

    def prompted(input_ids, attention_mask=None, **kwargs):
        embedded = model.get_input_embeddings()(input_ids)
        return forward(inputs_embeds=torch.cat([soft, embedded], 1), **kwargs)

    model.forward = prompted
    wrapped = cm.wrap(model, shared("llama").tokenizer)
    with pytest.raises(cm.CredmechError, match="6 positions for 3 tokens"):
        cm.score(wrapped, " Yes No", cm.LogProb(" Yes"))


@pytest.mark.parametrize("how", ["wrapped", "in place", "forward", "block"])
def test_a_compiled_model_is_refused(how):
    model = llama()
    if how == "wrapped":
        model = torch.compile(model, backend="eager")
    elif how == "in place":
        model.compile(backend="eager")
    elif how == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    else:
        model.model.layers[1].compile(backend="eager")
    with pytest.raises(cm.CredmechError, match=r"torch\.compile"):
        cm.wrap(model, shared("llama").tokenizer)


def test_a_token_that_was_added_needs_a_row_in_the_embedding():
    model = fresh("llama")
    cm.score(model, "Is it", cm.LogProb("Zorp"))
    model.tokenizer.add_tokens(["Zorp"])
    for prompt, answer in [("Is it Zorp?", "Yes"), ("Is it", "Zorp")]:
        with pytest.raises(cm.CredmechError, match=r"'Zorp'.*resize_token_embeddings"):
            cm.score(model, prompt, cm.LogProb(answer))
    model.hf.resize_token_embeddings(len(model.tokenizer))
    model = cm.wrap(model.hf, model.tokenizer)
    plain = reference.Plain(model.hf, model.tokenizer, "model.layers")
    close(cm.score(model, "Zorp is", cm.LogProb("Zorp"))[0], plain.log_prob("Zorp is", "Zorp"))


def test_a_folder_is_the_same_with_a_slash_at_its_end():
    folder = f"{checkpoint('llama')}/"
    wrapped = cm.wrap(hf.AutoModelForCausalLM.from_pretrained(folder), shared("llama").tokenizer)
    expected = shared("llama").describe()
    assert cm.load(folder, device="cpu").describe() == wrapped.describe() == expected
