"""Seconds per whole SAE training step on the CPU: credmech, SAELens and EleutherAI's sparsify.

    python experiments/benchmarks/sae_speed.py

sae_tools.py says what a step is, and gpu.py times it on a GPU. Needs the `benchmarks` extra.
"""

import argparse
import statistics
from functools import partial

import pandas as pd
import sae_tools
import torch
from timing import timed

TOOLS = {
    "credmech": sae_tools.credmech,
    "SAELens": sae_tools.saelens,
    "sparsify": sae_tools.sparsify,
    "sparsify, Adam": partial(sae_tools.sparsify, adam=True),
}
FLOOR = "the encoder's fp32 product"
parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--shapes", nargs="+", default=["768x2048", "3584x256"], help="DxBATCH")
parser.add_argument("--steps", type=int, default=3, help="timed steps a cell")
parser.add_argument("--tools", nargs="+", default=list(TOOLS), choices=TOOLS)
args = parser.parse_args()

torch.manual_seed(0)
rows = []
for shape in args.shapes:
    d, batch = map(int, shape.split("x"))
    W_dec, batches = sae_tools.first_decoder(d, "cpu"), torch.randn(args.steps, batch, d)
    rank = torch.randperm(len(W_dec))
    for tool in args.tools:
        step = TOOLS[tool](W_dec, batch).step
        step(batches[0], rank < 0)  # The first step allocates the optimiser's state.
        for share in (0.0, 0.1):
            dead = rank < share * len(rank)
            times = [timed(partial(step, x, dead), grad=True)[0] for x in batches]
            rows.append((d, batch, f"{share:.0%}", tool, statistics.median(times)))
            print(*rows[-1], flush=True)
        del step
    out = torch.empty(batch, len(W_dec))
    times = [timed(partial(torch.mm, x, W_dec.T, out=out))[0] for x in batches]
    rows += [(d, batch, share, FLOOR, statistics.median(times)) for share in ("0%", "10%")]

table = pd.DataFrame(rows, columns=["d", "batch", "dead", "tool", "seconds"])
table = table.pivot(index=["d", "batch", "dead"], columns="tool", values="seconds")[
    [*args.tools, FLOOR]
]
print(f"\nMedian seconds a step on {torch.get_num_threads()} threads, torch {torch.__version__}")
print(table.to_string(float_format="{:.3g}".format))
print("\nTimes slower than credmech")
print(table.div(table.pop("credmech"), axis=0).to_string(float_format="{:.2f}".format))
