"""Patching grids on GPT-2, 8 pairs of 14 tokens, beside `transformer_lens.patching`.

python experiments/benchmarks/gpt2_grids.py [DTYPE]

A pair first differs at its tenth token. Each grid gets a newly loaded model, so that its first
call pays for all of the engine's probes and checks.
"""

import runpy
import sys
from functools import partial
from pathlib import Path

import torch
from timing import peer, same_kernels, timed
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge

import credmech as cm

NAME = "openai-community/gpt2"
ioi = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "ioi.py"))
load = partial(cm.load, NAME, dtype=sys.argv[1] if sys.argv[1:] else "float32")
model = load()
same_kernels(model)
CLEAN, SWAPPED = (
    [text.removeprefix("<|endoftext|>") for text in ioi[name]] for name in ("CLEAN", "SWAPPED")
)
READOUT = ioi["READOUT"]
bridge = TransformerBridge.boot_transformers(NAME, device=model.device, dtype=model.dtype)
clean, swapped, right, wrong = (
    torch.tensor(model.tokenizer(texts)["input_ids"], device=model.device)
    for texts in (CLEAN, SWAPPED, READOUT.positive, READOUT.negative)
)


def margin(logits: torch.Tensor) -> torch.Tensor:
    last = logits[:, -1].float()
    return (last.gather(1, right) - last.gather(1, wrong)).mean()


with torch.no_grad():
    clean_logits, cache = bridge.run_with_cache(clean)
    high, low = margin(clean_logits), margin(bridge(swapped))

print(model, "on tokens of shape", list(clean.shape))
for site, at, peer_name in [
    ("resid_pre", "each", "get_act_patch_resid_pre"),
    ("z", "all", "get_act_patch_attn_head_out_all_pos"),
]:
    patch = partial(cm.patch, load(), CLEAN, SWAPPED, READOUT, site, at)
    (first, result), (later, _) = timed(patch), timed(patch)
    print(f"  {f'credmech, {site} at {at}, first call':<44}{first:8.3f} s   (later {later:.2f} s)")
    job = partial(
        getattr(patching, peer_name),
        bridge,
        swapped,
        cache,
        lambda x: (margin(x) - low) / (high - low),
    )
    peer(peer_name, job, result.transfer, first)
