"""Does patching between two models find the layers in which a behaviour was trained?

    python experiments/examples/planted_lora.py OUT

A planted test of the tool, on a small random model; it says nothing about real fine-tunes. One LoRA
learns, in three layers, whether a word's last letter is in the first half of the alphabet. A decoy
learns, in three others, whether that letter's number is odd. It is held at the first one's norm,
layer by layer, so that the size of the change in weights cannot tell them apart. Each is trained
alone and beside the other in turn, so that neither breaks the other's task.
"""

import sys
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import pandas as pd
import peft
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn.functional import softplus
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import credmech as cm

SEEDS = range(10)
OUT = Path(sys.argv[1])
LAYERS = 8
STEPS = 100
EMBEDDING_SCALE = 8  # So that late layers can still read the letter, and both tasks are learnt.
TASKS = {  # The two answers, and which of them a letter's number calls for.
    "planted": ("YN", lambda letter: letter // 13),
    "decoy": ("AB", lambda letter: letter % 2),
}

vocabulary = {byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
by_byte = Tokenizer(models.BPE(vocabulary, []))
by_byte.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
by_byte.decoder = decoders.ByteLevel()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=by_byte)
config = LlamaConfig(
    vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=LAYERS,
    num_attention_heads=4, initializer_range=0.05,
)  # fmt: skip


def examples(task, rng, count=32):
    """Random words, with their right and wrong answers."""
    answers, rule = TASKS[task]
    letters = rng.integers(26, size=(count, 6))
    words = ["".join(ascii_lowercase[letter] for letter in word) for word in letters]
    right = rule(letters[:, -1])
    return words, [answers[n] for n in right], [answers[1 - n] for n in right]


def loss_on(hf, task, rng):
    words, right, wrong = (torch.tensor(tokenizer(x).input_ids) for x in examples(task, rng))
    logits = hf(words).logits[:, -1]
    return softplus(logits.gather(1, wrong) - logits.gather(1, right)).mean()


def plant(layers, rng):
    """A random model with an adapter for each task, in that task's `layers`."""
    loras = {
        task: peft.LoraConfig(r=4, target_modules=["down_proj"], layers_to_transform=layers[task])
        for task in TASKS
    }
    hf = LlamaForCausalLM(config)
    hf.get_input_embeddings().weight.data *= EMBEDDING_SCALE
    hf = peft.get_peft_model(hf, loras["planted"], "planted")
    hf.add_adapter("decoy", loras["decoy"])
    down = [block.mlp.down_proj for block in hf.get_base_model().model.layers]
    optimizers = {
        task: torch.optim.Adam([w for name, w in hf.named_parameters() if task in name], lr=1e-2)
        for task in TASKS
    }
    for step in range(STEPS):
        for task, optimizer in optimizers.items():
            hf.base_model.set_adapter(list(TASKS) if step % 2 else task)
            optimizer.zero_grad()
            loss_on(hf, task, rng).backward()
            optimizer.step()
        for real, fake in zip(layers["planted"], layers["decoy"], strict=True):
            wanted = down[real].get_delta_weight("planted").norm()
            ratio = wanted / down[fake].get_delta_weight("decoy").norm()
            down[fake].lora_B["decoy"].weight.data *= ratio.item()
    hf.base_model.set_adapter(list(TASKS))
    return cm.wrap(hf.eval(), tokenizer)


def top_three(values):
    return sorted(torch.as_tensor(values).topk(3).indices.tolist())


rows, curves = [], {}
for seed in SEEDS:
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    planted, decoy = np.sort(rng.permutation(LAYERS)[:6].reshape(2, 3)).tolist()
    tuned = plant({"planted": planted, "decoy": decoy}, rng)
    base = cm.without_adapters(tuned)

    words, *answers = examples("planted", rng, 64)
    result, back = cm.patch_both(
        base, words, words, cm.LogitDiff(*answers), "mlp_out", "all", donor_model=tuned
    )
    shifts = cm.diff_of_models(tuned, base, words, "mlp_out")
    decoy_words, *decoy_answers = examples("decoy", rng, 64)
    decoy_scores = cm.score(tuned, decoy_words, cm.LogitDiff(*decoy_answers))
    curves[f"planted model, seed {seed}: layers {planted}"] = result
    rows.append(
        {
            "seed": seed,
            "planted": planted,
            "decoy": decoy,
            "by_patching": top_three(result.effect),
            "by_both_directions": top_three(result.effect - back.effect),
            "by_mean_shift": top_three([shift.norm for shift in shifts.values()]),
            "accuracy": float((result.donor > 0).float().mean()),
            "decoy_accuracy": float((decoy_scores > 0).float().mean()),
        }
    )

table = pd.DataFrame(rows)
print(table.round(2).to_string(index=False))
for method in ("by_patching", "by_both_directions", "by_mean_shift"):
    hits = (table[method] == table["planted"]).sum()
    print(f"{method} names the three planted layers in {hits} of {len(table)} seeds.")
OUT.mkdir(parents=True, exist_ok=True)
table.to_csv(OUT / "planted_lora.csv", index=False)
cm.plot_by_depth(curves).write_html(OUT / "planted_lora.html")
