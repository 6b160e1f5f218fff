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
CHOOSING, NEW = range(40), range(1000, 1014)
CLAMPED = "red"

shapes = runpy.run_path(str(Path(__file__).parents[2] / "saes" / "draw_shapes.py"))
draw, colours, out = shapes["draw"], list(shapes["COLOURS"]), Path(sys.argv[1])
sae = cm.load_sae(out / SITE / "seed-0").requires_grad_(False)


def covered(drawing):
    """[patch, colour]: whether a shape of that colour covers half of the patch."""
    found = torch.zeros(GRID**2, len(colours), dtype=torch.bool)
    for colour, _, mask in drawing.things:
        shares = np.asarray(mask.reduce(mask.width // GRID)).flatten()
        found[:, colours.index(colour)] |= torch.from_numpy(shares > 127)
    return found


store = cm.open_store(out / "activations")
acts = sae.encode(store.read(SITE, range(len(CHOOSING) * GRID**2)))
truth, fires = torch.cat([covered(draw(seed)) for seed in CHOOSING]).float(), (acts > 0).float()
f1 = 2 * truth.T @ fires / (truth.sum(0)[:, None] + fires.sum(0))
features = dict(zip(colours, f1.argmax(1).tolist(), strict=True))

# Each new picture has one shape, and the colours take turns.
model = cm.load(MODEL, processor_kwargs=PROCESSOR)
own = [colours[seed % len(colours)] for seed in NEW]
drawings = [draw(seed, [colour]) for seed, colour in zip(NEW, own, strict=True)]
prompts = [
    cm.Prompt("What colour is the shape?", d.image, prefill="The shape is") for d in drawings
]
truth = torch.cat([covered(drawing) for drawing in drawings])
fires = sae.encode(torch.cat(cm.cache(model, prompts, SITE, at="image")[SITE]))
fires = fires[:, list(features.values())] > 0
hits = (fires & truth).sum(0)
shares = {"precision": hits / fires.sum(0), "recall": hits / truth.sum(0)}
print(pd.DataFrame({"feature": features.values(), **shares}, colours).round(2))

# On the shape, the feature is held at its highest value in training. So is another, as a control.
feature, value = features[CLAMPED], float(acts[:, features[CLAMPED]].max())
control = int((acts > 0).sum(0).nonzero()[torch.randint(1000, [], generator=torch.manual_seed(0))])
rows = []
for colour, drawing, prompt in zip(own, drawings, prompts, strict=True):
    shape = cm.Region(mask=np.asarray(drawing.things[0][2]) > 0)
    conditions = {"plain": [], "clamped": cm.clamp(sae, {feature: value}, at=shape)}
    conditions["control"] = cm.clamp(sae, {control: value}, at=shape)
    replies = cm.replies(model, prompt, conditions, max_new_tokens=2).table
    rows.append({"colour": colour, **dict(zip(conditions, replies["text"], strict=True))})
print(f"Feature {feature} ({CLAMPED}) and feature {control}, at {value:.3g}:")
print(pd.DataFrame(rows))
