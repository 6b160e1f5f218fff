"""Training an SAE turns a last bit into another feature, so a restart must give the same bits."""

import torch

import credmech as cm
from credmech.engine.plan import prefixes
from tests.reference import picture
from tests.support import TEXTS, shared


def test_activations_do_not_depend_on_the_hashes_of_a_process(monkeypatch):
    model = shared("qwen2_5_vl")
    images = [picture(seed, (112, 112)) for seed in range(7)]
    prompts = [cm.Prompt(text[: 20 + n], image) for n, image in enumerate(images) for text in TEXTS]
    results = []
    for salt in range(4):
        monkeypatch.setattr(
            prefixes, "hash", lambda key, salt=salt: hash((salt, key)), raising=False
        )
        results.append(
            cm.cache(model, prompts, "resid_post", layers=1, batch_size=5)["resid_post", 1]
        )
    assert all(torch.equal(result, results[0]) for result in results)
