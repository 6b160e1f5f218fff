"""A tokenizer like Llama 2's: "▁" for a space, one before the text, and bytes for the rest."""

import string

import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WORDS = ["the", "cat", "sat", "on", "mat", "Yes", "No", "A", "B"]


def sentencepiece(template=None):
    pieces = [("<unk>", 0.0), *((f"<0x{byte:02X}>", 0.0) for byte in range(256))]
    pieces += [(letter, -5.0) for letter in "▁" + string.ascii_letters + string.punctuation]
    pieces += [(f"▁{word}", -1.0) for word in WORDS]
    backend = Tokenizer(models.Unigram(pieces, unk_id=0, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return hf.TokenizersBackend(tokenizer_object=backend, eos_token="</s>", chat_template=template)


def reciting(tokenizer, ids):
    """A model that follows each of these tokens with the next, and any other with the first."""
    size = len(tokenizer) + len(tokenizer) % 2
    config = hf.LlamaConfig(
        vocab_size=size,
        hidden_size=size,
        intermediate_size=4,
        num_hidden_layers=1,
        num_attention_heads=1,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = hf.LlamaForCausalLM(config).eval().requires_grad_(False)
    model.model.embed_tokens.weight.zero_().fill_diagonal_(1)
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    model.lm_head.weight.zero_()[ids[0]] = 0.5
    model.lm_head.weight[ids[1:], ids[:-1]] = 1
    return model
