"""GPT-2's circuit for "from the year 1352 to the year 13", the task of Hanna et al. (2023).

    python experiments/examples/greater_than.py greater_than_data.csv OUT

The table is that of the EAP-IG repository, with the columns clean, corrupted and label. The score
is the probability of the later two-digit years, less that of the others.
"""

import sys
import time
from pathlib import Path

import pandas as pd
import torch

import credmech as cm

MODEL = "openai-community/gpt2"
START = "<|endoftext|>"
PAIRS = 100  # The circuit is found on the table's last pairs, and tried on the others.
EDGES = 200

model, table, out = cm.load(MODEL), pd.read_csv(sys.argv[1]), Path(sys.argv[2])
years = torch.tensor([model.tokenizer.encode(f"{year:02}")[0] for year in range(100)])


def later_less_others(logits, first):
    is_later = torch.arange(100, device=logits.device) > first[:, None]
    return (logits.softmax(-1)[:, years.to(logits.device)] * (2 * is_later - 1)).sum(-1)


def task(rows):
    readout = cm.Metric(later_less_others, rows["label"])
    return START + rows["clean"], START + rows["corrupted"], readout


started = time.perf_counter()
circuit = cm.find_circuit(model, *task(table[-PAIRS:]), edges=EDGES)
print(f"{circuit}, in {time.perf_counter() - started:.0f} s", circuit.curve().round(3), sep="\n")
out.mkdir(parents=True, exist_ok=True)
circuit.save(out / "circuit.safetensors")
circuit.plot().write_html(out / "circuit.html")
circuit.plot_curve().write_html(out / "curve.html")

clean, _, readout = task(table)
whole, kept = cm.score(model, clean, readout), circuit.score(model, *task(table[:-PAIRS]))
print(f"The model scores {whole.mean():.4f} on all {len(table)} prompts.")
share, error = cm.stats.ratio(kept, whole[:-PAIRS]), (kept - whole[:-PAIRS]).abs().mean()
print(f"On the {len(kept)} other pairs the circuit scores {kept.mean():.4f}: {share:.3f} of it.")
print(f"A pair's score lies {error:.3f} from the model's, on average.")
