"""Weighted sums of a growing list of tensors, with gradients, in the memory of the list alone.

    input[target] = Σ weight[target, source] × change[source]

Autograd would keep a copy of the list for each reader, which grows with edges × tokens. Here all
readers share one buffer, and add to one buffer of gradients. A chain of dummy scalars tells
autograd to come to a writer only after all who read it.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

Changes = Float[Tensor, "row source size"]


class WeightedSums:
    """Each source is written once, before anything reads it."""

    def __init__(self, rows: int, sources: int, size: int, device: torch.device) -> None:
        self._values = torch.empty(rows, sources, size, dtype=torch.float32, device=device)
        self._gradients = torch.zeros_like(self._values) if torch.is_grad_enabled() else None
        self._order = self._values.new_zeros(())

    def write(self, first: int, changes: Changes) -> None:
        """The sources from number `first` on."""
        sources, changes = slice(first, first + changes.shape[1]), changes.to(self._values.device)
        self._values[:, sources] = changes.detach()
        if self._gradients is not None:
            self._order = _Write.apply(self._order, changes, [self._gradients[:, sources]])

    def read(self, weights: Float[Tensor, "row target source"]) -> Float[Tensor, "row target size"]:
        """Sums over the first sources."""
        sources = slice(weights.shape[2])
        gradients = None if self._gradients is None else self._gradients[:, sources]
        return _Read.apply(self._order, weights, [self._values[:, sources], gradients])


class _Write(torch.autograd.Function):
    """Buffers come in a list, so that autograd does not track them."""

    @staticmethod
    def forward(ctx: Any, order: Tensor, changes: Changes, buffers: list[Tensor]) -> Tensor:
        (ctx.gradients,) = buffers
        return order.clone()

    @staticmethod
    def backward(ctx: Any, order: Tensor) -> tuple[Tensor, Changes, None]:
        return order, ctx.gradients.clone(), None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, order: Tensor, weights: Tensor, buffers: list[Tensor]) -> Tensor:
        ctx.values, ctx.gradients = buffers
        ctx.save_for_backward(weights)
        with torch.autocast(weights.device.type, enabled=False):
            return weights @ ctx.values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        with torch.autocast(gradient.device.type, enabled=False):
            ctx.gradients.baddbmm_(ctx.saved_tensors[0].mT, gradient)
            return gradient.new_zeros(()), gradient @ ctx.values.mT, None
