"""The precision that a model computes in, which may be lower than that of its weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from credmech.model.hooks.quantized import activation_scale
from credmech.model.hooks.torch_hooks import evaluating


@dataclass(frozen=True)
class Precision:
    """A number format. `eps` is the distance from 1 to its next number."""

    name: str
    eps: float

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Precision":
        return cls(str(dtype).removeprefix("torch."), torch.finfo(dtype).eps)

    @property
    def is_low(self) -> bool:
        """Whether rounding shows in a result."""
        return self.eps > FP32.eps


FP32 = Precision.of(torch.float32)
_BF16 = Precision.of(torch.bfloat16)
_QUANTIZED = Precision("quantised activations", _BF16.eps)
"""A change of this size flips enough of their roundings to show their noise, as it does in bf16.
Their own step, of up to a half, would excuse any error.
"""
_SIXTEEN_BIT_KERNELS = ("gptqmodel.", "awq.")
"""The fast kernels of these packages round an fp32 input to 16 bits."""
_MATMUL_PRECISIONS = {"tf32": Precision("tf32", 2**-10), "bf16": _BF16}
_TEST_MATRIX_SIZE = 256
"""Large enough to be multiplied by the same kernels as a model's weights."""


def precision_of(block: nn.Module, dtype: torch.dtype, device: torch.device) -> Precision:
    """The coarsest of the stream's `dtype`, a block's own, autocast, and what kernels round to."""
    dtypes = [dtype, *(weight.dtype for weight in block.parameters())]
    layers: list[Any] = list(block.modules())
    # bitsandbytes and HQQ multiply in this one, whatever they are given.
    dtypes += [vars(layer).get("compute_dtype") or dtype for layer in layers]
    if torch.is_autocast_enabled(device.type):
        dtypes.append(torch.get_autocast_dtype(device.type))
    precisions = [Precision.of(used) for used in {*dtypes} & {dtype, torch.bfloat16, torch.float16}]
    if dtype == torch.float32:
        if any(map(activation_scale, layers)):
            precisions.append(_QUANTIZED)
        if any(type(layer).__module__.startswith(_SIXTEEN_BIT_KERNELS) for layer in layers):
            precisions.append(_BF16)
    if dtype == torch.float32 and not any(precision.is_low for precision in precisions):
        precisions.append(_matmul_precision(device))
        if four_bit := [
            layer for layer in layers if {"compute_dtype", "quant_state"} <= {*vars(layer)}
        ]:
            smallest = min(four_bit, key=lambda layer: layer.weight.numel())
            precisions.append(_four_bit_precision(smallest))
    return max(precisions, key=lambda precision: (precision.eps, precision.name))


def _matmul_precision(device: torch.device) -> Precision:
    """The precision of fp32 products. Torch's setting only permits a lower one, so test it."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    if (permitted := _MATMUL_PRECISIONS.get(backend.matmul.fp32_precision)) is None:
        return FP32
    identity = torch.eye(_TEST_MATRIX_SIZE, dtype=torch.float32, device=device)
    fine = identity * (1 + permitted.eps / 16)
    return FP32 if torch.equal(functional.linear(fine, identity), fine) else permitted


def _four_bit_precision(layer: Any) -> Precision:
    """On a CPU with AVX-512 bf16, a 4-bit layer takes bf16 even where it is asked for fp32.

    So try whether it notices a change of its input that bf16 rounds away.
    """
    if not layer.weight.is_cpu:
        return FP32
    sizes = torch.tensor([0, 1, 1 + _BF16.eps / 8], dtype=torch.float32, device="cpu")
    with torch.inference_mode(False), torch.no_grad(), evaluating(layer):
        bias, plain, changed = layer.forward(sizes[:, None].repeat(1, layer.in_features))
    unnoticed = (changed == plain)[plain != bias]
    return _BF16 if unnoticed.float().mean() > 0.5 else FP32
