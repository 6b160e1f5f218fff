"""A layer norm or RMS norm with its scale frozen, which makes it linear.

    y = gain ⊙ centre(x) × scale + bias

Gain, bias and centring are read off the norm's outputs for three fixed inputs, so this works
whatever its class and however it stores its weights.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.model.hooks.computed import agrees

StreamVectors = Float[Tensor, "n d_model"]
_LARGE = 100.0
"""At this size of input, a norm's epsilon is negligible."""


@dataclass(frozen=True)
class FrozenNorm:
    """A norm with the `scale` that it applied to each of n inputs."""

    gain: Float[Tensor, " d_model"]
    bias: Float[Tensor, " d_model"]
    centres: bool
    scale: Float[Tensor, "n 1"]

    @classmethod
    def of(
        cls, norm: Callable[[StreamVectors], StreamVectors], x: StreamVectors, eps: float
    ) -> "FrozenNorm | None":
        """Freeze `norm` at the inputs `x`. None if it is not a layer norm or RMS norm."""
        ones = torch.ones(x.shape[1])
        signs = 1 - 2.0 * (torch.arange(x.shape[1]) % 2)
        outputs = norm(torch.cat([torch.stack([0 * ones, _LARGE * ones, _LARGE * signs]), x]))
        if outputs.shape[1] != x.shape[1]:
            return None
        bias, (of_ones, of_signs), y = (
            outputs[0],
            outputs[1:3] - outputs[0],
            outputs[3:] - outputs[0],
        )
        gain, centres = of_signs * signs, bool(of_ones.norm() < of_signs.norm() / 2)
        unscaled = gain * (x - x.mean(-1, keepdim=True) if centres else x)
        squares = unscaled.square().sum(-1, keepdim=True)
        scale = ((y * unscaled).sum(-1, keepdim=True) / squares).where(squares > 0, 0)
        return cls(gain, bias, centres, scale) if agrees(unscaled * scale, y, eps) else None

    def pull_back(self, direction: StreamVectors) -> StreamVectors:
        """The u with u · x = direction · (y − bias)."""
        scaled = direction * self.gain * self.scale
        return scaled - scaled.mean(-1, keepdim=True) if self.centres else scaled
