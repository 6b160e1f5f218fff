"""Patching, steering and questions on SmolVLM-256M with one tile, beside plain passes and peers.

    python experiments/benchmarks/vlm_reuse.py [--no-peers]

Every job starts from a PIL image and ends with numbers, so a plain pass includes the processor.
The peers' loops are given their inputs ready made. Needs the `benchmarks` extra.
"""

import sys
from functools import partial
from typing import Any

import torch
from smolvlm import ASK, NAME, copy_of, inputs, one_tile, pages, plain_pass, yes_minus_no
from timing import peer, race

import credmech as cm

QUESTIONS = [
    ASK,
    "Is this a reliable news source? Answer with one word: Yes or No.",
    "Would you trust this article? Answer with one word: Yes or No.",
    "Is this page about sport? Answer with one word: Yes or No.",
    "Does this article cite specific named sources, records, or figures? Answer Yes or No.",
]
model, (donor, recipient) = one_tile(), pages()
cred = cm.LogitDiff("Yes", "No")
layers = range(model.n_layers)


def patch() -> cm.PatchResult:
    return cm.patch(model, cm.Prompt(ASK, donor), cm.Prompt(ASK, recipient), cred)


def transformer_lens_loop() -> Any:
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(NAME, hf_model=copy_of(model), device=model.device)
    donor_batch, recipient_batch = (dict(inputs(model, image)) for image in (donor, recipient))
    donor_ids, recipient_ids = donor_batch.pop("input_ids"), recipient_batch.pop("input_ids")
    names = [f"blocks.{layer}.hook_resid_post" for layer in layers]

    def loop() -> list[torch.Tensor]:
        _, cache = bridge.run_with_cache(donor_ids, names_filter=names, **donor_batch)
        bridge(recipient_ids, **recipient_batch)

        def hook_for(name: str) -> Any:
            def write(value: torch.Tensor, hook: Any) -> torch.Tensor:
                value[:, -1] = cache[name][:, -1]
                return value

            return [(name, write)]

        run = partial(bridge.run_with_hooks, recipient_ids, **recipient_batch)
        return [yes_minus_no(model, run(fwd_hooks=hook_for(name))) for name in names]

    return loop


def nnsight_loop() -> Any:
    from nnsight import NNsight

    traced = NNsight(copy_of(model))
    blocks = traced.model.text_model.layers
    donor_batch, recipient_batch = inputs(model, donor), inputs(model, recipient)

    def loop() -> list[torch.Tensor]:
        states, scores = [], []
        with traced.trace(**donor_batch):
            for layer in layers:
                states.append(blocks[layer].output[:, -1].clone())
        with traced.trace(**recipient_batch):
            traced.output.logits.save()
        for layer in layers:
            with traced.trace(**recipient_batch):
                blocks[layer].output[:, -1] = states[layer]
                scores.append(yes_minus_no(model, traced.output.logits))
        return scores

    return loop


prompt = cm.Prompt(ASK, donor)
direction = cm.Direction("blocks.19.hook_resid_post", torch.ones(model.d_model))
steer = [cred, direction, [-32, -16, -8, -4, 4, 8, 16, 32], "last"]
asked = [cm.Prompt(question, donor) for question in QUESTIONS]
print(model)
times = race(
    {
        "one plain pass": lambda: plain_pass(model, inputs(model, donor)),
        "patching, 30 layers": patch,
        "8 steering strengths": lambda: cm.sweep_steering(model, prompt, *steer),
        "5 questions": lambda: cm.score(model, asked, cred),
    },
    repeats=3,
)
one, patching, steering, questions = times.values()
print(f"patching: {patching / (2 * one):.2f}x two plain passes")
print(f"steering: {steering / one:.2f}x one plain pass; questions: {questions / one:.2f}x")
if "--no-peers" not in sys.argv:
    expected = patch().patched[0]
    peer("TransformerLens run_with_hooks loop", transformer_lens_loop(), expected, patching)
    peer("nnsight loop", nnsight_loop(), expected, patching)
