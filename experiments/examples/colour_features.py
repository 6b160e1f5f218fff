"""Colour features in SmolVLM-256M's image encoder, and what clamping one does to an answer.

    python saes/draw_shapes.py && python saes/train.py saes/smolvlm-256m-encoder.toml
    python experiments/examples/colour_features.py saes/weights/smolvlm-256m-encoder

Each colour's feature is chosen on training pictures. All figures are from new ones.
"""

import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import credmech as cm

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROCESSOR = {"do_image_splitting": False}
SITE = "vision.blocks.8.hook_resid_post"
GRID = 32  # Patches a side, row by row.
COVERED = 0.5  # The share of a patch that a shape must cover.
CHOOSING = range(80)  # The seeds of pictures.
NEW = range(1000, 1007)
STRENGTHS = (1, 4)  # Times a feature's highest activation on the choosing pictures.

shapes = runpy.run_path(str(Path(__file__).parents[2] / "saes" / "draw_shapes.py"))
draw, colours, out = shapes["draw"], list(shapes["COLOURS"]), Path(sys.argv[1])
sae = cm.load_sae(out / SITE / "seed-0").requires_grad_(False)


def covered(drawing):
    """[patch, colour]: whether a shape of that colour covers the patch."""
    is_covered = torch.zeros(GRID**2, len(colours), dtype=torch.bool)
    for colour, _, mask in drawing.things:
        shares = np.asarray(mask.reduce(mask.width // GRID)).flatten()
        is_covered[:, colours.index(colour)] |= torch.from_numpy(shares > 255 * COVERED)
    return is_covered


def correlations(acts, truth):
    """[colour, feature], over the patches."""
    truth = truth.float() - truth.float().mean(0)
    return (
        truth.T @ acts / truth.norm(dim=0)[:, None] / acts.std(0) / len(acts) ** 0.5
    ).nan_to_num()


store = cm.open_store(out / "activations")
acts = torch.cat([sae.encode(store.read(SITE, range(*store.starts[n : n + 2]))) for n in CHOOSING])
features = correlations(acts, torch.cat([covered(draw(seed)) for seed in CHOOSING])).argmax(1)
highest = acts[:, features].amax(0)
del acts

# Each new picture has one shape. On it, each colour's feature is clamped in turn.
model, acts, truth, answers = cm.load(MODEL, processor_kwargs=PROCESSOR), [], [], []
for seed, colour in zip(NEW, colours, strict=True):
    drawing = draw(seed, [colour])
    prompt = cm.Prompt("What colour is the shape?", drawing.image, prefill="The shape is")
    shape = cm.Region(mask=np.asarray(drawing.things[0][2]) > 0)
    conditions = {("none", 0): []} | {
        (name, strength): cm.clamp(sae, {int(feature): strength * float(value)}, at=shape)
        for name, feature, value in zip(colours, features, highest, strict=True)
        for strength in STRENGTHS
    }
    with model.remember():
        acts.append(sae.encode(cm.cache(model, prompt, SITE, at="image")[SITE][0])[:, features])
        replies = cm.replies(model, prompt, conditions, max_new_tokens=1).table["text"]
    truth.append(covered(drawing))
    answers += [(colour, *key, text.strip()) for key, text in zip(conditions, replies, strict=True)]

acts, truth = torch.cat(acts), torch.cat(truth)
table = pd.DataFrame({"feature": features, "r": correlations(acts, truth).diag()}, colours)
table["on its colour"] = ((acts * truth).sum(0) / acts.sum(0)).numpy()
print(table.round(2))
answers = pd.DataFrame(answers, columns=["drawn", "clamped", "strength", "answer"])
print(answers.pivot(index=["strength", "clamped"], columns="drawn", values="answer").to_string())
