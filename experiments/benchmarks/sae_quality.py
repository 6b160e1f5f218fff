"""Held-out FVU and dead latents of credmech and SAELens, on the same activations and token budget.

    apt install fortunes && python experiments/benchmarks/sae_quality.py

Both tools see each training row once, in batches of the same size. Rows of over ten times the
median norm, first tokens and a few just after, are left out of training and of the measure.
SAELens gets what helps it: input scaling, b_dec at the mean, credmech's warm-up, decay and dead
window, and several learning rates. credmech's other settings are its defaults. Three more credmech
runs keep the huge rows in training, as a store does, or leave it the batch size and steps too.
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from jaxtyping import Float
from sae_lens import SAE, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer
from torch import Tensor

import credmech as cm

K, EXPANSION = 32, 8
Rows = Float[Tensor, "row d"]


def fortunes(folder: Path) -> list[str]:
    """The quotations, jokes and verses of Debian's `fortunes` package, shuffled."""
    files = [
        path for path in sorted(folder.iterdir()) if not path.suffix and path.name != "ascii-art"
    ]
    texts = [text for path in files for text in path.read_text("utf-8", "replace").split("\n%\n")]
    random.Random(0).shuffle(texts)
    return texts


def with_saelens(x: Rows, batch: int, steps: int, lr: float) -> SAE:
    torch.manual_seed(0)
    d = x.shape[1]
    config = TopKTrainingSAEConfig(
        d_in=d, d_sae=EXPANSION * d, k=K, normalize_activations="expected_average_only_in"
    )
    sae = TopKTrainingSAE(config)
    schedule = SAETrainerConfig(
        total_training_samples=batch * steps,
        train_batch_size_samples=batch,
        lr=lr,
        lr_end=0.0,
        lr_warm_up_steps=steps // 20,
        lr_decay_steps=3 * steps // 10,
        dead_feature_window=steps // 10,
    )
    batches = (x[rows] for rows in torch.randperm(len(x)).split(batch))
    trainer = SAETrainer(schedule, sae, batches)
    scale = trainer.activation_scaler.scaling_factor = d**0.5 / float(x.norm(dim=1).mean())
    sae.b_dec.data = x.mean(0) * scale
    return trainer.fit()


@torch.no_grad()
def quality(sae: SAE, x: Rows) -> dict[str, float]:
    """Measured through SAELens's own encode and decode. Dead: fires on no held-out row."""
    error, fired = 0.0, torch.zeros(sae.cfg.d_sae, dtype=torch.bool)
    for part in x.split(1024):
        features = sae.encode(part)
        error += float((sae.decode(features) - part).square().sum())
        fired |= features.any(0)
    variance = float((x - x.mean(0)).square().sum())
    return {"fvu": error / variance, "dead": float((~fired).float().mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--site", default="blocks.11.hook_resid_post")
    parser.add_argument("--fortunes", type=Path, default="/usr/share/games/fortunes")
    parser.add_argument("--store", default="runs/sae-quality")
    parser.add_argument("--prompts", type=int, default=2000, help="of 80 words; a tenth held out")
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--rates", type=float, nargs="*", default=[3e-4, 1e-3, 3e-3, 6e-3])
    args = parser.parse_args()

    source = cm.Source(fortunes(args.fortunes), words=80, limit=args.prompts)
    store = cm.collect(cm.load(args.model, dtype="float32"), source, args.site, out=args.store)
    rows, where = store[args.site], store.provenance()
    huge = rows.norm(dim=1) > 10 * rows.norm(dim=1).median()
    unseen = torch.tensor(where["prompt"].to_numpy() % 10 == 0)
    train, held_out = rows[~unseen & ~huge], rows[unseen & ~huge]
    steps = len(train) // args.batch
    print(f"{steps} steps of {args.batch} rows; {len(held_out)} held-out rows")

    credmech = partial(
        cm.train_sae, k=K, expansion=EXPANSION, batch_size=args.batch, steps=steps, held_out=0
    )
    saelens = partial(with_saelens, train, args.batch, steps)
    few = train[:: len(train) // 3000][:3000]
    runs: dict[str, Callable[[], SAE]] = {
        "credmech": partial(credmech, train, device="cpu"),
        **{f"SAELens, lr {lr:g}": partial(saelens, lr) for lr in args.rates},
        "credmech, huge rows kept": partial(credmech, rows[~unseen], device="cpu"),
        "credmech, all defaults, 3000 rows": partial(cm.train_sae, few, device="cpu"),
        "credmech, all defaults": partial(cm.train_sae, train, device="cpu"),
    }
    results = {}
    for name, run in runs.items():
        start = time.process_time()
        sae = run()
        results[name] = {"cpu_seconds": time.process_time() - start, **quality(sae, held_out)}
        print(name, results[name], flush=True)
    print(pd.DataFrame(results).T.to_string(float_format="{:.4g}".format))


if __name__ == "__main__":
    main()
