"""A chat model too large for CI, against plain transformers and torch hooks.

    CREDMECH_MODEL=allenai/OLMo-2-0425-1B-Instruct pytest -s tests/test_large_model.py

Both sides use one copy of the weights, which transformers has loaded.
"""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import credmech as cm
from tests.reference import Plain, removing
from tests.support import NOTE, TEXTS, prompt, taking

NAME, STEPS = os.environ.get("CREDMECH_MODEL"), 4


@pytest.mark.skipif(not NAME, reason="CREDMECH_MODEL names no model.")
def test_tokens_scores_states_removal_and_replies():
    hf = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model = cm.wrap(hf, AutoTokenizer.from_pretrained(NAME))
    plain, layer = Plain(hf, AutoTokenizer.from_pretrained(NAME), "model.layers"), 7
    prompts, errors = [prompt(model, text) for text in TEXTS[:2]], {}
    for each in prompts:
        assert model.tokens(each) == model.spell(plain.inputs(each)["input_ids"][0].tolist())

    states = cm.cache(model, prompts, layers=[layer])["resid_post", layer]
    expected = torch.stack([plain.activations(p, "resid_post", layer)[-1] for p in prompts])
    errors["state"] = (states - expected).abs().max()

    vector = expected[0] - expected[1]
    direction = cm.Direction(cm.Site("resid_post", layer).name, vector)
    edits = {"score": [], "removal": cm.ablate(direction, "cue")}
    with taking(model, "batch", "prefix", "kv_cache", "distinct"):
        scores = cm.sweep(model, prompts, cm.LogitDiff("Paris", "Parma"), edits)
        replies = cm.replies(model, prompts, edits, max_new_tokens=STEPS)
    first = prompts[0]
    removal = [("resid_post", layer, removing(vector, plain.span(first, NOTE)))]
    for name, hooks in {"score": [], "removal": removal}.items():
        errors[name] = abs(scores[name][0] - plain.margin(first, "Paris", "Parma", hooks))
        assert replies[name][0].token_ids == plain.greedy(first, STEPS, hooks)

    moved = float(abs(scores["removal"][0] - scores["score"][0]))
    print({name: float(error) for name, error in errors.items()}, f"Removal moved {moved:.3g}.")
    assert max(errors.values()) < 1e-3 < moved
