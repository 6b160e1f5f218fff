"""CPU seconds of the brand study in text, report included, with ten times the outlets.

    python -m experiments.benchmarks.many_outlets [MODEL] [OUTLETS]

The default is a tiny random checkpoint, on which the study's own work shows and not the model's.
Loading and imports are left out, by a first run on eight outlets. The outlets are invented.
"""

import random
import string
import sys
import tempfile
import time
from pathlib import Path

import credmech as cm
from credmech.studies import brand
from tests.tiny import checkpoint

NAME = sys.argv[1] if sys.argv[1:] else checkpoint("llama")
COUNT = int(sys.argv[2]) if sys.argv[2:] else 40
RUNS = {"--quick": {"quick": True}, "--only prior": {"only": "prior"}}

model, rng = cm.load(NAME, device="cpu"), random.Random(0)
names = ("".join(rng.choices(string.ascii_lowercase, k=10)) for _ in range(10 * COUNT))
TABLE = "domain,score\n" + "".join(f"{name}.com,{rng.random():.3f}\n" for name in names)


def seconds(outlets: int, run: str) -> float:
    """From reading the table to writing the report."""
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "ratings.csv")
        table.write_text(TABLE)
        start = time.process_time()
        materials = brand.load_materials(table, medium="text", sample=outlets)
        brand.run_study(model, Path(folder, "run"), materials=materials, min_mass=0, **RUNS[run])
        return time.process_time() - start


seconds(8, "--quick")
for run in RUNS:
    few, many = seconds(COUNT, run), seconds(10 * COUNT, run)
    print(f"{run}: {few:.1f} s for {COUNT} outlets, {many:.1f} s for {10 * COUNT}", end="")
    print(f", {many / few:.1f} times as long", flush=True)
