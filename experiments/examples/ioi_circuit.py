"""Trace GPT-2's circuit for indirect objects back from the logits, as Wang et al. (2023) do.

    python experiments/examples/ioi_circuit.py OUT

A corrupted prompt has three other names. The heads of one step are the next one's receivers.
"""

import random
import sys
from pathlib import Path

import credmech as cm

MODEL = "openai-community/gpt2"
PAIRS = 32
EDGES = 400
TEMPLATES = [
    "<|endoftext|>When {} and {} went to the store, {} gave a drink to",
    "<|endoftext|>Then, {} and {} had a lot of fun at the school. {} gave a ring to",
    "<|endoftext|>After {} and {} went to the garden, {} gave a snack to",
    "<|endoftext|>While {} and {} were working at the office, {} gave a computer to",
]
NAMES = ["Michael", "Jessica", "Matthew", "Jennifer", "Daniel", "Amanda", "David", "Sarah"]
NAMES += ["James", "Nicole", "Robert", "Rachel", "John", "Laura", "Andrew", "Emily"]

rng, clean, corrupted, right, wrong = random.Random(0), [], [], [], []
for pair in range(PAIRS):
    indirect, subject, *others = rng.sample(NAMES, 5)
    both = (indirect, subject) if pair % 2 else (subject, indirect)
    template = TEMPLATES[pair // 2 % len(TEMPLATES)]
    clean.append(template.format(*both, subject))
    corrupted.append(template.format(*others))
    right.append(f" {indirect}")
    wrong.append(f" {subject}")
readout = cm.LogitDiff(right, wrong)

out = Path(sys.argv[1])
out.mkdir(parents=True, exist_ok=True)
model, heads = cm.load(MODEL), {}


def strongest(name, result, count, lowest=False):
    result.cells.to_csv(out / f"{name}.csv", index=False)
    result.plot().write_html(out / f"{name}.html")
    top = result.cells.sort_values("value", ascending=lowest).head(count)
    heads[name] = [f"a{cell.layer}.h{cell.head}" for cell in top.itertuples()]
    print(name, ", ".join(map("{} {:+.2f}".format, heads[name], top["value"])), sep=": ")


strongest("direct effects", cm.direct_effects(model, clean, readout), 3)
into_logits = cm.patch_paths(model, corrupted, clean, readout, receivers="logits")
strongest("name movers", into_logits, 3)
strongest("negative name movers", into_logits, 2, lowest=True)
queries = [f"{head}<q>" for head in heads["name movers"]]
strongest(
    "S-inhibition heads", cm.patch_paths(model, corrupted, clean, readout, queries, at="last"), 4
)
values = [f"{head}<v>" for head in heads["S-inhibition heads"]]
strongest("their inputs", cm.patch_paths(model, corrupted, clean, readout, values), 4)

circuit = cm.find_circuit(model, clean, corrupted, readout, edges=EDGES)
circuit.save(out / "circuit.safetensors")
circuit.plot().write_html(out / "circuit.html")
print(circuit, circuit.curve().round(2), sep="\n")
