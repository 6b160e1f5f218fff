"""A layer norm or RMS norm with its scale held, which makes it linear.

    y = gain ⊙ centre(x) × scale + bias

Gain, bias and centring are read off the norm's answers to three fixed inputs, so its class and the
form of its weights play no part.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.model.hooks.computed import agrees

Vectors = Float[Tensor, "n d_model"]
_LARGE = 100.0
"""An input of this size leaves a norm's epsilon no part."""


@dataclass(frozen=True)
class HeldNorm:
    """A norm at the `scale` that it took for each of some inputs."""

    gain: Float[Tensor, " d_model"]
    bias: Float[Tensor, " d_model"]
    centres: bool
    scale: Float[Tensor, "n 1"]

    @classmethod
    def of(cls, norm: Callable[[Vectors], Vectors], x: Vectors, eps: float) -> "HeldNorm | None":
        """None if the function is no such norm."""
        ones = torch.ones(x.shape[1])
        signs = 1 - 2.0 * (torch.arange(x.shape[1]) % 2)
        found = norm(torch.cat([torch.stack([0 * ones, _LARGE * ones, _LARGE * signs]), x]))
        if found.shape[1] != x.shape[1]:
            return None
        bias, (of_ones, of_signs), y = found[0], found[1:3] - found[0], found[3:] - found[0]
        gain, centres = of_signs * signs, bool(of_ones.norm() < of_signs.norm() / 2)
        unscaled = gain * (x - x.mean(-1, keepdim=True) if centres else x)
        squares = unscaled.square().sum(-1, keepdim=True)
        scale = ((y * unscaled).sum(-1, keepdim=True) / squares).where(squares > 0, 0)
        return cls(gain, bias, centres, scale) if agrees(unscaled * scale, y, eps) else None

    def before(self, direction: Vectors) -> Vectors:
        """The u with u · x = direction · (y − bias)."""
        scaled = direction * self.gain * self.scale
        return scaled - scaled.mean(-1, keepdim=True) if self.centres else scaled
