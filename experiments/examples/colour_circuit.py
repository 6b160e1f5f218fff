"""The edges by which SmolVLM-256M names the colour of a circle.

    python experiments/examples/colour_circuit.py OUT

The two images of a pair differ only in the circle's colour. Their tokens are the graph's input.
"""

import random
import sys
from itertools import permutations
from pathlib import Path

from PIL import Image, ImageDraw

import credmech as cm

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROCESSOR = {"do_image_splitting": False}
COLOURS = ["red", "green", "purple", "blue", "yellow", "orange"]
PAIRS = 24
EDGES = 1000
ROUNDS = 2


def ask(colour, left, top, size):
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((left, top, left + size, top + size), fill=colour)
    return cm.Prompt("What colour is the circle?", image, prefill="The circle is")


rng = random.Random(0)
right, wrong = zip(*rng.sample(list(permutations(COLOURS, 2)), PAIRS), strict=True)
circles = [(rng.randrange(256), rng.randrange(256), rng.randrange(160, 256)) for _ in right]
clean, corrupted = (
    [ask(colour, *circle) for colour, circle in zip(colours, circles, strict=True)]
    for colours in (right, wrong)
)

model, out = cm.load(MODEL, processor_kwargs=PROCESSOR), Path(sys.argv[1])
readout = cm.LogitDiff(right, wrong)
circuit = cm.find_circuit(model, clean, corrupted, readout, EDGES, rounds=ROUNDS, held_out=1 / 3)
out.mkdir(parents=True, exist_ok=True)
circuit.save(out / "circuit.safetensors")
circuit.plot().write_html(out / "circuit.html")
circuit.plot_curve().write_html(out / "curve.html")
print(circuit, circuit.curve().round(2), circuit.edges.head(10), sep="\n")
