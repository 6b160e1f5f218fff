"""The cost of the SAE tools for each token, with a random TopK SAE of 65,536 features.

    python experiments/benchmarks/sae_scan.py [WIDTH] [TOKENS]

They run where they do by default. Read the CPU time on a CPU, and the wall time on a GPU.
"""

import sys
import time

import torch
from sae_lens import TopKSAE, TopKSAEConfig

import credmech as cm

FEATURES, K, PROMPT_TOKENS = 65_536, 32, 128

width = int(sys.argv[1]) if sys.argv[1:] else 768
n_tokens = int(sys.argv[2]) if sys.argv[2:] else 8192
torch.manual_seed(0)
sae = TopKSAE(TopKSAEConfig(width, FEATURES, k=K))
x = torch.randn(n_tokens // PROMPT_TOKENS, PROMPT_TOKENS, width)
scores = torch.randn(len(x))
tools = {
    "top_examples": lambda: cm.top_examples(sae, x).table["activation"].sum(),
    "rank_features": lambda: cm.rank_features(sae, x, scores).table["r"].abs().sum(),
    "evaluate_sae": lambda: cm.evaluate_sae(sae, x).fvu,
}
cm.evaluate_sae(sae, x[:1])
for name, tool in tools.items():
    cpu, wall = time.process_time(), time.perf_counter()
    checksum = tool()
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    print(
        f"{name}: {1e6 * cpu / n_tokens:.0f} µs of CPU time a token, "
        f"{1e6 * wall / n_tokens:.0f} µs of wall time (checksum {checksum:.7g})"
    )
