"""Distributed alignment search at GPT-2's layer 8, beside TransformerLens's `fit_das`.

python experiments/benchmarks/learning.py

Both train a subspace of rank 2 at the last token, on the same 64 pairs for 20 epochs of 16. A donor
repeats the other name, so its answer is the other one. credmech's time includes its fit to shuffled
targets and its table. The peer runs twice: on the model's whole logits, and with a loss that is
written to unembed only the last token's two names. One loop of TransformerLens hooks scores all
subspaces, on 200 further pairs.
"""

import random
from functools import partial
from itertools import permutations, product

import torch
from timing import same_kernels, timed
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis.interchange import fit_das

import credmech as cm

NAME, SITE = "openai-community/gpt2", "blocks.8.hook_resid_post"
NAMES = [" John", " Mary", " Tom", " James", " Dan", " Amy", " Martin", " Laura", " Paul", " Anna"]
SCENES = [("shops", "bag"), ("park", "ball"), ("office", "key"), ("station", "ticket")]
FRAME = "<|endoftext|>When{} and{} went to the {},{} gave the {} to"
OPTIONS = {"rank": 2, "epochs": 20, "batch_size": 16}

cases = list(product(permutations(NAMES, 2), SCENES, (0, 1)))
random.Random(0).shuffle(cases)
cases = list({(names, scene): (names, scene, who) for names, scene, who in cases}.values())[:280]
donors = [FRAME.format(*n, place, n[1 - who], thing) for n, (place, thing), who in cases]
recipients = [FRAME.format(*n, place, n[who], thing) for n, (place, thing), who in cases]
targets, others = [n[who] for n, _, who in cases], [n[1 - who] for n, _, who in cases]

model = cm.load(NAME)
same_kernels(model)
bridge = TransformerBridge.boot_transformers(NAME, device=model.device).eval()
donor_ids, recipient_ids, target_ids, other_ids = (
    torch.tensor(model.tokenizer(texts)["input_ids"], device=model.device)
    for texts in (donors, recipients, targets, others)
)
answer_ids = torch.cat([target_ids, other_ids], 1)
answers_of = dict(
    zip(map(tuple, [*donor_ids.tolist(), *recipient_ids.tolist()]), [*answer_ids] * 2, strict=True)
)


def answers_for(ids):
    return torch.stack([answers_of[tuple(row)] for row in ids.tolist()])


def from_whole_logits(ids):
    return bridge(ids)[:, -1].gather(1, answers_for(ids))


def two_logits(ids):
    final = bridge.ln_final(bridge(ids, stop_at_layer=model.n_layers)[:, -1:])[:, 0]
    return torch.einsum("bd,dba->ba", final, bridge.W_U[:, answers_for(ids)])


@torch.no_grad()
def accuracy(basis, pairs=slice(80, None)):
    donor = bridge.run_with_cache(donor_ids[pairs], names_filter=SITE, stop_at_layer=9)[1][SITE]

    def interchange(value, hook):
        value[:, -1] += (donor - value)[:, -1] @ basis @ basis.T
        return value

    with bridge.hooks([(SITE, interchange)]):
        return float((two_logits(recipient_ids[pairs]).argmax(1) == 0).float().mean())


def ours(seed):
    readout = cm.LogitDiff(targets[:80], others[:80])
    return cm.learn_subspace(
        model, donors[:80], recipients[:80], readout, SITE, seed=seed, **OPTIONS
    )


def theirs(train, task_logits):
    last = torch.full([len(train)], recipient_ids.shape[1] - 1)
    inputs = recipient_ids[train], donor_ids[train], torch.zeros_like(last), task_logits
    return fit_das(bridge, SITE, *inputs, base_positions=last, source_positions=last, **OPTIONS)


seconds, fit = timed(lambda: ours(0), grad=True)
later_seconds, _ = timed(lambda: ours(0), grad=True)
train = [pair for pair in range(80) if pair not in fit.held_out]
basis = torch.stack([direction.vector for direction in fit.directions], 1).to(model.device)
print(fit.table.round(2).to_string())
print(f"credmech {seconds:.2f} s (again {later_seconds:.2f} s), accuracy {accuracy(basis):.3f}")
for task_logits in (from_whole_logits, two_logits):
    peer_seconds, peer_fit = timed(partial(theirs, train, task_logits), grad=True)
    result = f"accuracy {accuracy(peer_fit.subspace.basis):.3f}, {peer_seconds / seconds:.1f}x"
    print(f"fit_das, {task_logits.__name__}, {len(train)} pairs: {peer_seconds:.2f} s, {result}")
