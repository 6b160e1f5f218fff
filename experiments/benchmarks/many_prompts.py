"""Time and memory of a sweep through a run folder, with ten times the prompts.

    python experiments/benchmarks/many_prompts.py [MODEL] [PROMPTS]

Each size runs in a process of its own, on the CPU under Linux, after a first run that warms it up.
"""

import json
import random
import subprocess
import sys
import tempfile
import time

from timing import peak_mib, reset_peak_memory

import credmech as cm
from credmech.store.runs import open_run

NAME = sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2"
COUNT = int(sys.argv[2]) if sys.argv[2:] else 128
WORDS = "the cat sat on a mat while two dogs ran past our old red house in May"

if not sys.argv[3:]:
    jobs = [[sys.executable, __file__, NAME, str(n), "one"] for n in (COUNT, 10 * COUNT)]
    few, many = (json.loads(subprocess.check_output(job)) for job in jobs)
    print(few, many, sep="\n")
    print(f"Time grows {many['seconds'] / few['seconds']:.1f}x.")
    grown, results = (many[key] - few[key] for key in ("peak MiB", "results MiB"))
    print(f"The peak grows by {grown:.0f} MiB, and the results by {results:.0f} MiB.")
    sys.exit()

model, rng = cm.load(NAME, device="cpu"), random.Random(0)
readout = cm.LogitDiff(" Yes", " No")


def sweep(count: int) -> int:
    """Score and cache that many prompts, and give the bytes of the results."""
    prompts = [" ".join(rng.choices(WORDS.split(), k=rng.randint(4, 8))) for _ in range(count)]
    with tempfile.TemporaryDirectory() as folder, open_run(folder, "benchmark", {}) as run:
        rows = run.rows("scores", prompts, lambda chunk: cm.measure(model, chunk, readout))
        states = run.tensors("states", prompts, lambda chunk: cm.cache(model, chunk, "resid_post"))
    return int(rows.memory_usage().sum()) + sum(tensor.nbytes for tensor in states.values())


sweep(64)
reset_peak_memory()
start = time.perf_counter()
size = sweep(COUNT) / 2**20
seconds = time.perf_counter() - start
figures = {"prompts": COUNT, "seconds": seconds, "peak MiB": peak_mib(), "results MiB": size}
print(json.dumps({name: round(value, 1) for name, value in figures.items()}))
