"""bitsandbytes' 4-bit layers as on a CPU with or without AVX-512 bf16, on any CPU.

With it, a layer repacks its weight in its first pass, and from then on multiplies in bf16 whatever
its `compute_dtype` says, by an operator that has no backward pass.
"""

from contextlib import contextmanager
from unittest import mock

import bitsandbytes  # noqa: F401  It defines the operator.
import pytest
import torch


def _product_in_bf16(A, B, shapeB, absmax, code, blocksize):
    """The operator `gemv_4bit`, on the layout of `_convert_weight_packed_for_cpu`."""
    n, k = shapeB
    packed = B.reshape(-1, 32).long()
    codes = torch.cat([packed & 15, packed >> 4], 1).view(n // 32, k // 2, 32, 2).transpose(1, 2)
    weight = code[codes.reshape(n, k)] * absmax.T.repeat_interleave(blocksize, 1)
    factors = (factor.detach().bfloat16().float() for factor in (A, weight))
    return torch.nn.functional.linear(*factors).bfloat16().to(A.dtype)


@contextmanager
def cpu_with_bf16(has_it=True):
    """A layer goes by the CPU that it was made on. One that takes bf16 must also run inside."""
    if has_it:
        pytest.importorskip("bitsandbytes", minversion="0.49")  # The first with this kernel.
    operators = torch.library.Library("bitsandbytes", "IMPL")
    operators.impl("gemv_4bit", _product_in_bf16, "CPU", allow_override=True)
    try:
        with mock.patch("bitsandbytes.nn.modules.has_avx512bf16", lambda: has_it, create=True):
            yield
    finally:
        operators._destroy()
