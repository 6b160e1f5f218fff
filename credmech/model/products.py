"""fp32 products by oneDNN, on the CPUs where torch's default kernel is the slower one.

Torch multiplies fp32 matrices with MKL, which on an AMD EPYC with AVX-512 reaches under half of
oneDNN's speed. Both are in torch, and differ only in the order of their sums. The choice goes by
the CPU and never by a timing, so that a machine rounds alike in every run.
"""

from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from credmech.model.opaque import comes_from, has_replaced_forward
from credmech.model.torch_hooks import override

_LEAST_ROWS = 4
_LEAST_WEIGHTS = 2**16
"""With fewer rows or weights than these, oneDNN gains nothing."""


def use_onednn(stack: ExitStack, root: nn.Module, rows: int) -> None:
    """Have the large linear layers take oneDNN until `stack` closes, if that is faster for a pass
    of so many tokens. A layer that anyone has changed is left alone.
    """
    if rows < _LEAST_ROWS or not _is_on():
        return
    kinds = [kind for kind in (nn.Linear, Conv1D) if comes_from(kind.forward)]
    for module in root.modules():
        if type(module) in kinds and "forward" not in vars(module) and _suits(module.weight):
            override(stack, module, "forward", partial(_forward, module))


def takes_onednn(state: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether `onednn_linear` is right for these, and faster. It gives weights no gradient."""
    learns = weight.requires_grad or (bias is not None and bias.requires_grad)
    if learns and torch.is_grad_enabled():
        return False
    is_plain = type(state) is Tensor and state.is_cpu and state.dtype == torch.float32
    return is_plain and state.shape[:-1].numel() >= _LEAST_ROWS and _suits(weight) and _is_on()


def onednn_linear(
    state: Float[Tensor, "*batch d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, " d_out"] | None = None,
) -> Float[Tensor, "*batch d_out"]:
    """`functional.linear`, by the operator that `torch.compile` calls for it."""
    found = _Product.apply(state.reshape(-1, state.shape[-1]), weight, bias)
    return found.view(*state.shape[:-1], len(weight))


def plain_weight(module: Any) -> Float[Tensor, "d_out d_in"] | None:
    """The matrix of a linear layer with no adapter, quantisation, offloading or user's code."""
    is_changed = has_replaced_forward(module) or "_hf_hook" in vars(module)
    if type(module) not in (nn.Linear, Conv1D) or is_changed:
        return None
    return module.weight.T if type(module) is Conv1D else module.weight


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        bias = None if bias is None else bias.contiguous()  # The operator ignores its stride.
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return onednn_linear(gradient, ctx.saved_tensors[0].T), None, None


def _forward(module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    weight = module.weight.T if type(module) is Conv1D else module.weight
    if len(args) == 1 and takes_onednn(args[0], weight, module.bias):
        return onednn_linear(args[0], weight, module.bias)
    return type(module).forward(module, *args, **kwargs)


def _suits(weight: Any) -> bool:
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu
    return is_plain and weight.dtype == torch.float32 and weight.numel() >= _LEAST_WEIGHTS


def _is_on() -> bool:
    onednn: Any = torch.backends.mkldnn
    return (
        onednn.enabled
        and onednn.matmul.fp32_precision in ("none", "ieee")
        and not torch.is_autocast_enabled("cpu")
        and functional.linear is torch._C._nn.linear
        and _is_amd_with_avx512()
        and _keeps_fp32()
    )


@cache
def _is_amd_with_avx512() -> bool:
    cpus = Path("/proc/cpuinfo")
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and cpus.exists() and "AuthenticAMD" in cpus.read_text("utf-8")


@cache
def _keeps_fp32() -> bool:
    """An environment variable of oneDNN's own can lower its precision."""
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    fine = identity * (1 + 2**-20)
    return torch.backends.mkldnn.is_available() and torch.equal(onednn_linear(fine, identity), fine)
