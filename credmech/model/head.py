"""Logits in fp32, at chosen positions only.

Only the head's matrix product is replaced. Whatever the model does around it, such as a soft cap or
a scale, is still its own code, and now acts on fp32 values.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from credmech.model.hooks.products import onednn_linear, takes_onednn
from credmech.model.hooks.torch_hooks import override
from credmech.transfers import upload

_CHUNK = 2**24
_CPU_CHUNK = 2**20
"""Weights per chunk. A CPU is faster on chunks that stay in its cache."""
_FEW_ROWS = 512
_fp32_copies: dict[nn.Module, Tensor] = {}


def read_in_fp32(stack: ExitStack, head: nn.Module, columns: Tensor | None = None) -> None:
    """Make `head` compute in fp32 until `stack` closes.

    Given some `columns`, it may compute only those logits, and leave the others at 0.
    """
    head = getattr(head, "base_layer", head)  # A PEFT adapter follows its base layer's precision.
    # accelerate wraps `forward` to fetch offloaded weights, and calls the original by this name.
    name = "_old_forward" if hasattr(head, "_old_forward") else "forward"
    original = getattr(head, name)
    is_plain_linear = getattr(original, "__func__", None) is nn.Linear.forward

    def forward(state: Tensor) -> Tensor:
        if isinstance(head, nn.Linear) and is_plain_linear and type(head.weight.data) is Tensor:
            with torch.autocast(state.device.type, enabled=False):
                if columns is None:
                    return _linear(state, _fp32_copies.get(head, head.weight), head.bias)
                index = upload(columns, state.device)
                bias = None if head.bias is None else head.bias[index]
                needed = _linear(state, head.weight[index], bias)
                logits = needed.new_zeros(*state.shape[:-1], len(head.weight))
                return logits.index_copy_(-1, index, needed)
        return original(state).float()

    override(stack, head, name, forward)


@contextmanager
def fp32_copy_kept(head: Any, max_bytes: int) -> Iterator[None]:
    """On a CPU, convert a 16-bit head once for all passes in a block, if the copy fits."""
    weight = head._parameters.get("weight")
    with ExitStack() as stack:
        if type(weight) is nn.Parameter and weight.is_cpu and 4 * weight.numel() <= max_bytes:
            _fp32_copies[head] = weight.detach().float()
            stack.callback(_fp32_copies.pop, head)
        yield


def _linear(
    state: Float[Tensor, "*batch d"], weight: Float[Tensor, "vocab d"], bias: Tensor | None
) -> Float[Tensor, "*batch vocab"]:
    state = state.float() if weight.dtype == torch.float32 else state
    if takes_onednn(state, weight):
        logits = onednn_linear(state, weight)
        return logits if bias is None else logits + bias.float()
    n_rows = state.shape[:-1].numel()
    few_on_cpu = state.is_cpu and n_rows <= _FEW_ROWS
    if weight.dtype == torch.float32 and (n_rows <= 1 or not few_on_cpu):
        return functional.linear(state, weight, None if bias is None else bias.float())
    if state.dtype == weight.dtype and _has_fp32_output(state) and not torch.is_grad_enabled():
        rows = torch.mm(state.reshape(-1, state.shape[-1]), weight.T, out_dtype=torch.float32)
        logits = rows.reshape(*state.shape[:-1], len(weight))
    else:
        chunks = weight.split(max(1, (_CPU_CHUNK if state.is_cpu else _CHUNK) // weight.shape[1]))
        rows = state.float().reshape(-1, state.shape[-1])
        parts = [_product(rows, chunk) for chunk in _in_fp32(chunks)]
        logits = torch.cat(parts, -1).reshape(*state.shape[:-1], len(weight))
    return logits if bias is None else logits + bias.float()


def _in_fp32(chunks: Sequence[Tensor]) -> Iterator[Tensor]:
    """Each chunk in turn. Unless autograd keeps them, they share a buffer, paged in once."""
    if chunks[0].dtype == torch.float32 or torch.is_grad_enabled():
        return (chunk.float() for chunk in chunks)
    buffer = torch.empty_like(chunks[0], dtype=torch.float32)
    return (buffer[: len(chunk)].copy_(chunk) for chunk in chunks)


def _product(rows: Float[Tensor, "n d"], weight: Float[Tensor, "m d"]) -> Float[Tensor, "n m"]:
    if takes_onednn(rows, weight):
        return onednn_linear(rows, weight)
    if rows.is_cpu and len(rows) <= _FEW_ROWS:  # MKL is up to three times as fast this way round.
        return functional.linear(weight, rows).T
    return functional.linear(rows, weight)


def _has_fp32_output(state: Tensor) -> bool:
    """cuBLAS gives the product of two bf16 matrices in fp32 only from compute capability 8 on."""
    return state.is_cuda and (
        state.dtype == torch.float16 or torch.cuda.get_device_capability(state.device) >= (8, 0)
    )
