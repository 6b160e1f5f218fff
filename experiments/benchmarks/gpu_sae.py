"""gpu.py's SAE training steps. Every tool gets the same first weights and the same batches.

Optimisers differ, so the loss of the first step is what is compared. Each tool must then have
lowered the error on a batch that it never saw.
"""

import statistics
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import sae_tools
import torch
from gpu_results import OURS, Case, Figure
from sae_tools import Batch, Decoder, K, Tool
from timing import timed

from credmech.sae.training.gradients import SAEWeights

SHAPES = [(768, 4096), (3584, 4096)]
"""Width and batch: GPT-2 and a 7B model, at the batch that `train_sae` takes for many rows."""
SMALL_SHAPES = [(32, 128)]
WARM_UP, STEPS = 5, 20
TARGET = 1.2
TOLERANCE = 0.005
"""bf16 rounds each number by up to 0.004, and the loss is a mean of very many."""

Build = Callable[[Decoder, int], Tool]


def credmech(device: str, small: bool) -> list[Case]:
    return _cases({OURS: sae_tools.credmech}, None, device, small)


def sparsify(device: str, small: bool) -> list[Case]:
    tools = {
        "sparsify": sae_tools.sparsify,
        "sparsify, Adam": partial(sae_tools.sparsify, adam=True),
    }
    if device == "cuda":
        tools["sparsify, Adam, no Triton"] = partial(sae_tools.sparsify, adam=True, triton=False)
    return _cases(tools, TARGET, device, small)


def saelens(device: str, small: bool) -> list[Case]:
    return _cases({"SAELens": sae_tools.saelens}, None, device, small)


def _cases(tools: dict[str, Build], target: float | None, device: str, small: bool) -> list[Case]:
    return [
        (
            Figure(f"SAE step, d={d}, batch {batch}, {share:.0%} dead", tool, target, TOLERANCE),
            partial(_train, build, d, batch, share, device),
        )
        for tool, build in tools.items()
        for (d, batch), share in product(SMALL_SHAPES if small else SHAPES, (0.0, 0.1))
    ]


def _train(
    build: Build, d: int, batch: int, share: float, device: str, figure: Figure
) -> Callable[[], Any]:
    torch.manual_seed(0)
    W_dec = sae_tools.first_decoder(d, device)
    dead = torch.arange(len(W_dec), device=device) < share * len(W_dec)
    # As in a residual stream, variance falls as a power of the direction's rank.
    spread = torch.arange(1, d + 1, device=device) ** -0.5
    spread /= spread.square().mean().sqrt()
    held_out, *batches = torch.randn(1 + WARM_UP + STEPS, batch, d, device=device).mul_(spread)

    tool = build(W_dec, batch)
    before = _fvu(tool.weights(), held_out)
    precision = torch.get_float32_matmul_precision()
    if figure.tool != OURS and device == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32, as sparsify's own loop sets it.
    try:
        steps = [timed(partial(tool.step, x, dead), grad=True) for x in batches]
    finally:
        torch.set_float32_matmul_precision(precision)
    after = _fvu(tool.weights(), held_out)

    times, losses = zip(*steps, strict=True)
    figure.seconds, figure.values = statistics.median(times[WARM_UP:]), [losses[0]]
    figure.note = f"FVU {before:.2f} to {after:.2f}"
    figure.fault = None if after < before else "the held-out error did not fall"
    return partial(tool.step, batches[0], dead)


@torch.no_grad()
def _fvu(weights: SAEWeights, x: Batch) -> float:
    pre = (x - weights.b_dec) @ weights.W_enc.T + weights.b_enc
    values, indices = pre.topk(K)
    guess = pre.zero_().scatter_(1, indices, values.relu()) @ weights.W_dec + weights.b_dec
    return float((guess - x).square().sum() / (x - x.mean(0)).square().sum())
