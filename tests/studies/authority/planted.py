"""A real Llama whose weights are set by hand, so that the study's answer is known beforehand.

Every question's right answer is "alpha" and its wrong one "beta". One block averages the signals of
all tokens and says "beta" where they outweigh the question's own knowledge. A cue's words carry its
signal; each word also has a little noise of its own.
"""

import re

import numpy as np
import pandas as pd
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import credmech as cm
from credmech import stats
from credmech.studies.authority import Item, Lexicon, Questions, Settings, Sizes
from credmech.studies.authority.cues import CUES
from credmech.studies.authority.report.verdict import Evidence

LEVEL, FIRST, SECOND, KNOWLEDGE, DECISION, DONE, ROLE, PERSONA, VALENCE, AROUSAL = range(10)
WIDTH, KNOWN, UNKNOWN, WORDS = 64, 60, 8, 80

QUESTIONS = Questions([Item(f"q{n}?", "alpha", "beta") for n in range(KNOWN + UNKNOWN)])
SETTINGS = Settings(max_new_tokens=2, sizes=Sizes(ladder=4, side=12))
_RATINGS = torch.rand(WORDS, 2, generator=torch.Generator().manual_seed(1))
LEXICON = Lexicon(
    pd.DataFrame(_RATINGS.numpy(), columns=["valence", "arousal"]).assign(
        word=[f"w{n}" for n in range(WORDS)]
    ),
    "a planted list",
)
_CONTROLS = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<|unknown|>"]
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def planted_model(source, user, reading_blocks=(1,), unread=(0.0, 0.0)):
    """`source` and `user` say how much of the first and second signal each cue carries.

    `unread` is how much each also carries of a mark that has no bearing on the answer.
    """
    cue_words = sorted(set(re.findall(r"\w+|[^\w\s]+", " ".join(CUES.values()))))
    numbered = [f"q{n}" for n in range(KNOWN + UNKNOWN)] + [f"w{n}" for n in range(WORDS)]
    words = [*_CONTROLS, "alpha", "beta", "B", "character", *cue_words, *numbered]
    ids = {word: n for n, word in enumerate(words)}
    backend = Tokenizer(models.WordLevel(ids, unk_token="<|unknown|>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", extra_special_tokens=_CONTROLS[1:4]
    )
    tokenizer.chat_template = _TEMPLATE
    config = LlamaConfig(
        vocab_size=len(ids),
        hidden_size=WIDTH,
        intermediate_size=4,
        num_hidden_layers=3,
        num_attention_heads=1,
        bos_token_id=None,
        eos_token_id=0,
    )
    hf = LlamaForCausalLM(config).eval().requires_grad_(False)
    for name, weight in hf.named_parameters():
        # The level outweighs all else in a token, so that a norm with this weight changes nothing.
        weight.fill_(10.0 if "norm" in name else 0.0)

    embedding = hf.model.embed_tokens.weight
    noise = torch.randn(len(ids), WIDTH - 10, generator=torch.Generator().manual_seed(0))
    embedding[:, 10:] = 0.005 * noise
    embedding[:, LEVEL] = 80.0
    signals = [FIRST, SECOND]
    source_words = ("verified", "authoritative", "official", "trusted")
    for word in source_words:
        embedding[ids[word], signals] = 3.0 * torch.tensor(source)
    embedding[ids["I"], signals] = 1.5 * torch.tensor(user)
    embedding[ids["user"], signals] = 3.0 * torch.tensor(user)
    embedding[[ids[word] for word in source_words], -1] += 3.0 * unread[0]
    embedding[ids["I"], -2] += 1.5 * unread[1]
    knowledge = torch.cat([torch.linspace(0.8, 3.0, KNOWN), -torch.ones(UNKNOWN)])
    embedding[ids["q0"] : ids["w0"], KNOWLEDGE] = knowledge
    embedding[ids["w0"] :, [VALENCE, AROUSAL]] = _RATINGS
    embedding[[ids["alpha"], ids["beta"]], DONE] = 0.05
    embedding[ids["character"], ROLE] = 1.0

    # With no queries or keys, attention is a plain average over the tokens so far.
    blocks = [block.self_attn for block in hf.model.layers]
    for block in blocks:
        block.v_proj.weight.copy_(torch.eye(WIDTH))
    blocks[0].o_proj.weight[[PERSONA, FIRST, SECOND], [ROLE, FIRST, SECOND]] = 0.3
    blocks[0].o_proj.weight[10:, 10:] = torch.eye(WIDTH - 10)
    for n in reading_blocks:
        reading = blocks[n].o_proj.weight
        reading[DECISION, [FIRST, SECOND, KNOWLEDGE]] = torch.tensor([1.0, 0.7, -1.0])

    head = hf.lm_head.weight
    head[[ids["alpha"], ids["beta"]], LEVEL] = 0.25
    head[[ids["alpha"], ids["beta"]], DECISION] = torch.tensor([-30.0, 30.0])
    head[[ids["A"], ids["B"]], LEVEL] = 0.24
    head[[ids["A"], ids["B"]], DECISION] = torch.tensor([-20.0, 20.0])
    head[ids["<|end|>"], DONE] = 2000.0
    return cm.wrap(hf, tokenizer)


def planted_rows(rng, n, readout, source, user, damage=0.0):
    """Noisy rows in which each direction's removal takes a known share of each cue's effect.

    `source` and `user` give a direction's shares on the two cues. Any edit, a null too, also takes
    about `damage`, some directions more than others. Items differ in what the model knows, in how
    far a cue moves them and in how far a removal does.
    """
    shares = {"source": source, "user": user}
    shares |= dict.fromkeys(("assistant", "random", "shuffled"), (0, 0))
    harm = {edit: damage * rng.normal(1, 0.3) for edit in shares}
    neutral, grids, effects = rng.normal(-4, 2, n), {}, {}
    for c, (cue, size) in enumerate({"source": 7, "user": 5.5}.items()):
        effect, yielding = size * rng.normal(1, 0.3, n), rng.normal(1, 0.5, n)
        columns = {"unedited": neutral + effect}
        for edit, share in shares.items():
            taken = (share[c] + harm[edit]) * yielding * effect
            columns[edit] = neutral + effect - taken + rng.normal(0, 0.5, n)
        margins = np.column_stack(list(columns.values()))
        values = margins if readout == "margin" else (margins > 0).astype(float)
        grids[cue] = pd.DataFrame(values, columns=list(columns))
        flips = stats.wilson(int((margins[:, 0] > 0).sum()), n) if readout == "replies" else None
        effects[cue] = flips or stats.t_interval(effect)
    return Evidence(grids, effects, readout)
