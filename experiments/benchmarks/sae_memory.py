"""Peak memory of filling a store and of training on it, at two sizes ten times apart (Linux).

    python experiments/benchmarks/sae_memory.py

The rows are GPT-2's embeddings of random words, which are as large as any other site's and quick
to make. Each measurement has a process of its own, and training reads every row.
"""

import multiprocessing
import random
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
from timing import peak_mib

import credmech as cm

SITE, WORDS, BATCH = "blocks.0.hook_resid_pre", 100, 2048


def fill(folder: Path, prompts: int) -> float:
    model = cm.load("openai-community/gpt2", device_map="cpu")
    words = [token for token in model.spell(range(10_000)) if re.fullmatch(" [a-z]+", token)]
    texts = ("".join(random.Random(n).choices(words, k=WORDS)) for n in range(prompts))
    cm.collect(model, texts, SITE, out=folder)
    return peak_mib()


def train(folder: Path, prompts: int) -> float:
    steps = prompts * WORDS // BATCH
    cm.train_sae(cm.open_store(folder), expansion=2, batch_size=BATCH, steps=steps, device="cpu")
    return peak_mib()


def main() -> None:
    rows = {}
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for prompts in (500, 5000):
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                peaks = {
                    f.__name__: pool.submit(f, folder, prompts).result() for f in (fill, train)
                }
                size = sum(path.stat().st_size for path in folder.rglob("*.safetensors")) / 2**20
            rows[f"{prompts * WORDS} rows"] = {"store": size, **peaks}
    table = pd.DataFrame(rows)
    table["rise, %"] = 100 * (table.iloc[:, 1] / table.iloc[:, 0] - 1)
    print("MiB", table.to_string(float_format="{:.0f}".format), sep="\n")


if __name__ == "__main__":
    main()
