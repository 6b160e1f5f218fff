"""Run a block's linear layers on the distinct tokens of a pass only. See `plan/distinct.py`."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from credmech.engine.plan.distinct import Distinct
from credmech.model.hooks.torch_hooks import override
from credmech.model.hooks.walk import all_modules
from credmech.transfers import move_together


def run_distinct_only(
    stack: ExitStack,
    distinct: Distinct,
    blocks: Sequence[nn.Module],
    mask: Int[Tensor, "lane column"],
    device: torch.device,
) -> None:
    """Patch the linear layers until `stack` closes. Hooks lie outside, and see every token."""
    linears = [
        [m for m in all_modules(block) if type(m) in (nn.Linear, Conv1D)] for block in blocks
    ]
    n_blocks = Counter(linear for in_block in linears for linear in in_block)
    places = mask.flatten().nonzero()[:, 0]
    # Padding copies a token of its own lane, so that one row's NaN cannot reach another.
    counts = mask.sum(1)
    tokens = (counts.cumsum(0) - counts)[:, None] + (mask.cumsum(1) - 1).clamp(min=0)
    for firsts, layers in distinct.firsts:
        needed, ranks = torch.from_numpy(firsts).unique(return_inverse=True)
        picked, spread = move_together([places[needed], ranks[tokens]], device)
        for linear in (linear for layer in layers for linear in linears[layer]):
            if n_blocks[linear] == 1:
                forward = partial(_on_distinct, linear.forward, picked, spread)
                override(stack, linear, "forward", forward)


def _on_distinct(
    forward: Callable[..., Tensor],
    picked: Int[Tensor, " distinct"],
    spread: Int[Tensor, "lane column"],
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """An input with another shape, such as an expert's tokens, is run as it is."""
    if kwargs or len(args) != 1 or args[0].shape[:-1] != spread.shape:
        return forward(*args, **kwargs)
    output = forward(args[0].flatten(0, 1).index_select(0, picked.to(args[0].device)))
    return output.index_select(0, spread.flatten().to(output.device)).unflatten(0, spread.shape)
