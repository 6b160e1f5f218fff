"""Matrix products by oneDNN. No other module calls torch's private operators.

- fp32 products. Torch multiplies with MKL, which on an AMD EPYC with AVX-512 reaches under half of
  oneDNN's speed. The two differ only in the order of their sums. The choice goes by the CPU and
  never by a timing, so that a machine rounds alike in every run.
- 8-bit products, which screen an SAE's latents in training.

`torch.backends.mkldnn.enabled = False` switches both off. Each operator is tried once on a known
product, and any call of it that fails gives way to the plain product.
"""

from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from types import BuiltinFunctionType
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from credmech.model.hooks.opaque import comes_from, has_replaced_forward
from credmech.model.hooks.torch_hooks import override
from credmech.model.hooks.walk import all_modules

_LEAST_ROWS = 4
_LEAST_WEIGHTS = 2**16
"""With fewer rows or weights than these, oneDNN gains nothing."""
_INT8_ROWS_AT_ONCE = 1024
# Without VNNI, a CPU adds two products in 16 bits, so one factor may have only 7.
_ZERO_POINT, _WEIGHT_LIMIT, _INPUT_LIMIT = 64, 63, 127


def use_onednn(stack: ExitStack, root: nn.Module, rows: int) -> None:
    """Run large linear layers on oneDNN until `stack` closes, if faster for `rows` tokens.

    A layer whose `forward` was replaced is left alone.
    """
    if rows < _LEAST_ROWS or not _is_on():
        return
    kinds = [kind for kind in (nn.Linear, Conv1D) if comes_from(kind.forward)]
    for module in all_modules(root):
        if type(module) in kinds and "forward" not in vars(module) and _is_large(module.weight):
            override(stack, module, "forward", partial(_forward, module))


def takes_onednn(state: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether `onednn_linear` is right for these, and faster. It gives weights no gradient."""
    learns = weight.requires_grad or (bias is not None and bias.requires_grad)
    if learns and torch.is_grad_enabled():
        return False
    is_plain = type(state) is Tensor and state.is_cpu and state.dtype == torch.float32
    return is_plain and state.shape[:-1].numel() >= _LEAST_ROWS and _is_large(weight) and _is_on()


def onednn_linear(
    state: Float[Tensor, "*batch d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, " d_out"] | None = None,
) -> Float[Tensor, "*batch d_out"]:
    """`functional.linear`, by the operator that `torch.compile` calls for it."""
    product = _Product.apply(state.reshape(-1, state.shape[-1]), weight, bias)
    return product.view(*state.shape[:-1], len(weight))


def int8_product(
    x: Float[Tensor, "batch d_in"],
    W: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, " d_out"],
    out: Float[Tensor, "d_out batch"],
) -> Float[Tensor, "d_out batch"] | None:
    """Roughly `(x @ W.T + bias).T`, written to `out`; or None if there is no 8-bit kernel."""
    if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.enabled and _has_int8():
        with suppress(Exception):
            return _int8_operator(x, W, bias, out)
    return None


def plain_weight(module: Any) -> Float[Tensor, "d_out d_in"] | None:
    """The matrix of a linear layer with no adapter, quantising, offloading, shards or user code."""
    is_changed = has_replaced_forward(module) or "_hf_hook" in vars(module)
    if type(module) not in (nn.Linear, Conv1D) or is_changed:
        return None
    if type(module.weight) not in (Tensor, nn.Parameter):  # As torchao's, or a shard.
        return None
    return module.weight.T if type(module) is Conv1D else module.weight


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        with suppress(Exception):  # If the inputs are at fault, the plain product raises too.
            return _fp32_operator(rows, weight, bias)
        return functional.linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return onednn_linear(gradient, ctx.saved_tensors[0].T), None, None


def _fp32_operator(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.contiguous()  # The operator ignores its stride.
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def _int8_operator(x: Tensor, W: Tensor, bias: Tensor, out: Tensor) -> Tensor:
    """Each row of both has its own scale. `x` is the factor that is packed, since it is smaller."""
    x_steps = _quantization_steps(x, _INPUT_LIMIT)
    integers = (x / x_steps).round_().to(torch.int8)
    packed = torch.ops.onednn.qlinear_prepack(integers, [_INT8_ROWS_AT_ONCE, x.shape[1]])
    x_zeros, rounding = torch.zeros(len(x), dtype=torch.int64), x.new_tensor(_ZERO_POINT + 0.5)
    for start in range(0, len(W), _INT8_ROWS_AT_ONCE):
        rows = slice(start, start + _INT8_ROWS_AT_ONCE)
        steps = _quantization_steps(W[rows], _WEIGHT_LIMIT)
        weights = W[rows].mul(1 / steps).add_(rounding).to(torch.int32).to(torch.uint8)
        product = torch.ops.onednn.qlinear_pointwise(
            weights, 1.0, _ZERO_POINT, packed, x_steps[:, 0], x_zeros, None, 1.0, 0, torch.float32,
            "none", [], "",
        )  # fmt: skip
        torch.add(product.mul_(steps), bias[rows, None], out=out[rows])
    return out


def _quantization_steps(rows: Float[Tensor, "n d"], limit: int) -> Float[Tensor, "n 1"]:
    largest = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
    return largest.clamp_(min=1e-30) / limit


def _forward(module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    weight = module.weight.T if type(module) is Conv1D else module.weight
    if len(args) == 1 and takes_onednn(args[0], weight, module.bias):
        return onednn_linear(args[0], weight, module.bias)
    return type(module).forward(module, *args, **kwargs)


def _is_large(weight: Any) -> bool:
    """Whether a weight is a plain fp32 tensor on the CPU, and large enough for oneDNN to gain."""
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu
    return is_plain and weight.dtype == torch.float32 and weight.numel() >= _LEAST_WEIGHTS


def _is_on() -> bool:
    onednn: Any = torch.backends.mkldnn
    return (
        onednn.enabled
        and onednn.matmul.fp32_precision in ("none", "ieee")
        and not torch.is_autocast_enabled("cpu")
        and isinstance(functional.linear, BuiltinFunctionType)  # A user may have replaced it.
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
    """Whether oneDNN multiplies in full fp32. One of its environment variables can lower that."""
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    fine = identity * (1 + 2**-20)
    with suppress(Exception):
        return torch.equal(_fp32_operator(fine, identity, None), fine)
    return False


@cache
def _has_int8() -> bool:
    """Whether the 8-bit product is exact on the largest integers."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    signs = (torch.arange(64 * 64, dtype=torch.float32).view(64, 64) % 5 - 1.5).sign()
    with suppress(Exception):
        product = _int8_operator(signs, signs, signs[0], torch.empty_like(signs))
        return torch.allclose(product, signs @ signs.T + signs[0, :, None], atol=1e-3)
    return False
