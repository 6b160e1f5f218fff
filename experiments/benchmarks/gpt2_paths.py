"""Path patching from all of GPT-2's heads, 8 pairs of 15 tokens, beside TransformerLens hooks.

python experiments/benchmarks/gpt2_paths.py

The loop takes all pairs in a batch, and only senders that lie before a receiver. For each, one pass
holds the other heads and the MLPs, and stops at the last receiver. A second writes in the queries
that it saw. Into the logits, the first alone is enough.
"""

import runpy
from functools import partial
from itertools import product
from pathlib import Path

import torch
from timing import peer, same_kernels, timed
from transformer_lens.model_bridge import TransformerBridge

import credmech as cm

NAME = "openai-community/gpt2"
NAME_MOVERS = [(9, 6), (9, 9), (10, 0)]
ioi = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "ioi.py"))
CLEAN, SWAPPED, READOUT = ioi["CLEAN"], ioi["SWAPPED"], ioi["READOUT"]
model = cm.load(NAME)
same_kernels(model)
bridge = TransformerBridge.boot_transformers(NAME, device=model.device)
clean, swapped, right, wrong = (
    torch.tensor(model.tokenizer(texts)["input_ids"], device=model.device)
    for texts in (CLEAN, SWAPPED, READOUT.positive, READOUT.negative)
)


def margin(logits):
    return (logits[:, -1].gather(1, right) - logits[:, -1].gather(1, wrong)).mean()


def loop(receivers):
    names = [f"blocks.{n}.{hook}" for n in range(12) for hook in ("attn.hook_z", "hook_mlp_out")]
    (swapped_logits, donor), (clean_logits, recipient) = (
        bridge.run_with_cache(x, names_filter=names) for x in (swapped, clean)
    )
    queries, patched_queries = {f"blocks.{layer}.attn.hook_q" for layer, _ in receivers}, {}
    last = max((layer for layer, _ in receivers), default=12)

    def hold(value, hook, name, layer, head):
        value = recipient[name].clone()
        if name == f"blocks.{layer}.attn.hook_z":
            value[:, :, head] = donor[name][:, :, head]
        return value

    def record(q, hook):
        patched_queries[hook.name] = q.clone()

    def write(q, hook):
        heads = [head for layer, head in receivers if layer == hook.layer()]
        q[:, :, heads] = patched_queries[hook.name][:, :, heads]
        return q

    scores = margin(clean_logits).repeat(12, 12)
    for layer, head in product(range(last), range(12)):
        hooks = [(name, partial(hold, name=name, layer=layer, head=head)) for name in names]
        hooks += [(name, record) for name in queries]
        logits = bridge.run_with_hooks(
            clean, fwd_hooks=hooks, stop_at_layer=last + 1 if receivers else None
        )
        if receivers:
            logits = bridge.run_with_hooks(clean, fwd_hooks=[(name, write) for name in queries])
        scores[layer, head] = margin(logits)
    return (scores - margin(clean_logits)) / (margin(swapped_logits) - margin(clean_logits))


print(model, "on tokens of shape", list(clean.shape))
for name, receivers in {"the logits": [], "the name movers' queries": NAME_MOVERS}.items():
    names = [f"a{layer}.h{head}<q>" for layer, head in receivers] or "logits"
    patch = partial(cm.patch_paths, cm.load(NAME), SWAPPED, CLEAN, READOUT, names)
    (first, result), (later, _) = timed(patch), timed(patch)
    print(f"  {f'credmech, into {name}':<44}{first:8.3f} s   (later {later:.2f} s)")
    peer("TransformerLens", partial(loop, receivers), result.transfer, first)
