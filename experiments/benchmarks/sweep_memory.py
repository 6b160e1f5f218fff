"""Peak memory of a last-token sweep on SmolVLM-500M at its default 13 tiles, beside a plain pass.

    python experiments/benchmarks/sweep_memory.py

Each runs in a process of its own, on the CPU under Linux. The sweep includes its check.
"""

import subprocess
import sys
import time

import numpy as np
import torch
from PIL import Image
from smolvlm import ASK, inputs, plain_pass
from timing import peak_mib, reset_peak_memory

import credmech as cm

if len(sys.argv) == 1:
    jobs = [[sys.executable, __file__, job] for job in ("plain", "sweep")]
    plain, sweep = (float(subprocess.check_output(job)) for job in jobs)
    print(f"The sweep's peak is {sweep / plain:.2f}x that of one plain pass.")
    sys.exit()

model = cm.load("HuggingFaceTB/SmolVLM-500M-Instruct", device="cpu")
pixels = np.random.default_rng(0).integers(0, 256, (2, 12, 16, 3), dtype=np.uint8)
images = [Image.fromarray(noise).resize((1024, 768)) for noise in pixels]
reset_peak_memory()
start = time.perf_counter()
if sys.argv[1] == "plain":
    batch = inputs(model, images[0])
    assert batch["pixel_values"].shape[1] == 13
    with torch.no_grad():
        plain_pass(model, batch)
else:
    cm.patch(model, *(cm.Prompt(ASK, image) for image in images), cm.LogitDiff("Yes", "No"))
peak = peak_mib() / 2**10
print(f"{sys.argv[1]}: {peak:.2f} GiB, {time.perf_counter() - start:.0f} s", file=sys.stderr)
print(peak)
