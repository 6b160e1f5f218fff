"""The precision that a model computes in, which may be lower than that of its weights."""

import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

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
_MATMUL_PRECISIONS = {"tf32": Precision("tf32", 2**-10), "bf16": _BF16}
_TEST_MATRIX_SIZE = 256
"""Large enough to be multiplied by the same kernels as a model's weights."""


def precision_of(block: nn.Module, dtype: torch.dtype, device: torch.device) -> Precision:
    """The coarsest of the stream's `dtype`, a block's own, autocast, and what kernels round to."""
    dtypes = [dtype, *(weight.dtype for weight in block.parameters())]
    four_bit: list[Any] = [layer for layer in block.modules() if "compute_dtype" in vars(layer)]
    # bitsandbytes multiplies in this one, whatever it is given.
    dtypes += [layer.compute_dtype or dtype for layer in four_bit]
    if torch.is_autocast_enabled(device.type):
        dtypes.append(torch.get_autocast_dtype(device.type))
    precisions = [Precision.of(used) for used in {*dtypes} & {dtype, torch.bfloat16, torch.float16}]
    if dtype == torch.float32 and not any(precision.is_low for precision in precisions):
        precisions.append(_matmul_precision(device))
        if four_bit:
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


class _ConvolutionsInFP32:
    """Turns off cuDNN's default TF32, which would round an image's patch embedding.

    The setting is global, so it is restored when the last thread leaves.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_users = 0
        self._saved_rnn_precision: str | None = None

    def __enter__(self) -> None:
        cudnn: Any = torch.backends.cudnn
        with self._lock:
            self._n_users += 1
            if _uses_cuda() and cudnn.conv.fp32_precision == "tf32":
                self._saved_rnn_precision = cudnn.rnn.fp32_precision
                # The older switch too: torch refuses to read it while the two disagree.
                cudnn.allow_tf32, cudnn.conv.fp32_precision = False, "ieee"

    def __exit__(self, *error: object) -> None:
        cudnn: Any = torch.backends.cudnn
        with self._lock:
            self._n_users -= 1
            if self._saved_rnn_precision is not None and not self._n_users:
                cudnn.allow_tf32, cudnn.rnn.fp32_precision = True, self._saved_rnn_precision
                self._saved_rnn_precision = None


_uses_cuda = torch.cuda.is_initialized
convolutions_in_fp32 = _ConvolutionsInFP32()
