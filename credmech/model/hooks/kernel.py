"""Intercept an attention module's call to its kernel, and recompute it for a few queries.

    scores = softcap(q · k × scaling) + mask        pattern = softmax([scores, sink])[:-1]
    z = pattern · v

Modules fetch their kernel from transformers' `ALL_ATTENTION_FUNCTIONS` on every call.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import einops
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from credmech.errors import CredmechError
from credmech.model.hooks.torch_hooks import Mark, marks_on
from credmech.transfers import upload

ByKey = Float[Tensor, "n head key"]
KernelOutput = Float[Tensor, "batch query head d_head"]


@dataclass
class KernelCall:
    """What a kernel is given. Keys and values include the KV cache, and are not yet repeated."""

    module: nn.Module
    q: Float[Tensor, "batch head query d_head"]
    k: Float[Tensor, "batch kv_head key d_head"]
    v: Float[Tensor, "batch kv_head key d_value"]
    mask: Any
    options: dict[str, Any]

    @property
    def is_eager(self) -> bool:
        """Whether the kernel is the eager one, and not SDPA. Any other is an error."""
        kernel = self.module.config._attn_implementation  # type: ignore[union-attr]
        if kernel not in ("eager", "sdpa"):
            raise CredmechError(
                f"The masks of the attention kernel {kernel!r} cannot be read. Load the model with "
                'attn_implementation="sdpa" or "eager".'
            )
        return kernel == "eager"

    def later_keys(self, queries: Int[Tensor, " n"]) -> Bool[Tensor, "n key"]:
        """The keys that are hidden when there is no mask: SDPA is causal in a causal module."""
        is_causal = self.options.get("is_causal")
        if is_causal is None:
            is_causal = getattr(self.module, "is_causal", True)
        later = torch.arange(self.k.shape[2], device=self.q.device) > queries[:, None]
        return later & bool(is_causal and not self.is_eager and self.q.shape[2] > 1)


@dataclass(eq=False)
class KernelHook(Mark):
    """`before` may change a call's inputs, and `after` its output."""

    before: Callable[[KernelCall], None] = lambda call: None
    after: Callable[[KernelCall, KernelOutput], KernelOutput] = lambda call, output: output


def on_kernel(stack: ExitStack, module: nn.Module, hook: KernelHook) -> None:
    """Hook the kernel calls of one attention module. All other modules' go straight through."""
    stack.enter_context(_intercepting())
    stack.enter_context(module.register_forward_pre_hook(hook))


def hide_keys(call: KernelCall, hidden: Bool[Tensor, "batch 1 query key"]) -> None:
    """Add to what a call's mask hides."""
    mask, is_eager = call.mask, call.is_eager
    if mask is None:
        hidden = hidden | call.later_keys(torch.arange(call.q.shape[2], device=call.q.device))
        mask = call.q.new_zeros(()) if is_eager else hidden.new_ones(())
    else:
        mask = mask[..., : call.k.shape[2]]
    is_bool = mask.dtype == torch.bool
    call.mask = torch.where(hidden, False if is_bool else torch.finfo(mask.dtype).min, mask)


class Queries:
    """Recomputes attention in fp32 for some of a call's queries, sorted by batch index."""

    def __init__(
        self, call: KernelCall, batch_index: Int[Tensor, " n"], query_index: Int[Tensor, " n"]
    ) -> None:
        self.call, self._is_eager = call, call.is_eager
        used, block, counts = batch_index.unique_consecutive(
            return_inverse=True, return_counts=True
        )
        slot = torch.arange(len(batch_index)) - (counts.cumsum(0) - counts)[block]
        index = upload(torch.stack([batch_index, query_index, block, slot]), call.q.device)
        self.batch_index, self.query_index, self._block, self._slot = index
        self._used = slice(None) if len(used) == len(call.q) else upload(used, call.q.device)
        self._padded = len(used), int(counts.max())

    @property
    def rounds_scores(self) -> bool:
        """Whether the kernel may round scores. SDPA keeps fp32, but for autocast and TF32."""
        return self._is_eager or self.call.q.dtype == torch.float32

    def scores(self) -> tuple[ByKey, Bool[Tensor, "n #head key"]]:
        """The scores, which are −inf at hidden keys, and which keys those are."""
        call, options = self.call, self.call.options
        scores = self._matmul(call.q[self.batch_index, :, self.query_index], call.k.mT)
        scaling = options.get("scaling")
        scores = scores * (call.q.shape[-1] ** -0.5 if scaling is None else scaling)
        if cap := options.get("softcap"):
            scores = cap * (scores / cap).tanh()
        if call.mask is None:
            hidden = call.later_keys(self.query_index)[:, None]
        else:
            batch_size, _, width, _ = call.q.shape
            mask = call.mask.expand(batch_size, -1, width, -1)
            mask = mask[self.batch_index, :, self.query_index, : scores.shape[-1]]
            hidden = ~mask if mask.dtype == torch.bool else mask < torch.finfo(mask.dtype).min / 2
            scores = scores if mask.dtype == torch.bool else scores + mask
        return scores.masked_fill(hidden, -math.inf), hidden

    def pattern(self, scores: ByKey) -> ByKey:
        """A query that is left with no key attends to nothing, as in TransformerLens."""
        if (sinks := self.call.options.get("s_aux")) is not None:
            sinks = sinks.float().reshape(1, -1, 1).expand(len(scores), -1, -1)
            return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        has_no_key = scores.amax(-1, keepdim=True).isneginf()
        return scores.masked_fill(has_no_key, 0).softmax(-1).masked_fill(has_no_key, 0)

    def z(self, pattern: ByKey) -> Float[Tensor, "n head d_value"]:
        """What the kernel puts out for a pattern."""
        return self._matmul(pattern, self.call.v)

    def _matmul(
        self, rows: Float[Tensor, "n head a"], matrices: Float[Tensor, "batch kv_head a b"]
    ) -> Float[Tensor, "n head b"]:
        """Multiply each row by the matrix of its own sequence and KV head."""
        padded = rows.new_zeros(*self._padded, *rows.shape[1:], dtype=torch.float32)
        padded[self._block, self._slot] = rows.float()
        sizes = {"group": matrices.shape[1], "slot": self._padded[1]}
        grouped = einops.rearrange(padded, "b slot (group h) a -> b group (slot h) a", **sizes)
        with torch.autocast(rows.device.type, enabled=False):
            product = grouped @ matrices[self._used].float()
        by_slot = einops.rearrange(product, "b group (slot h) d -> b slot group h d", **sizes)
        return by_slot[self._block, self._slot].flatten(1, 2)


def _hooked(
    kernel: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> Any:
    hooks = marks_on(module, KernelHook)
    call = KernelCall(module, query, key, value, attention_mask, options)
    for hook in hooks:
        hook.before(call)
    output, *rest = kernel(module, call.q, call.k, call.v, call.mask, **options)
    for hook in hooks:
        output = hook.after(call, output)
    return output, *rest


def _get_interface(*args: Any, **kwargs: Any) -> Callable[..., Any]:
    kernel = type(ALL_ATTENTION_FUNCTIONS).get_interface(ALL_ATTENTION_FUNCTIONS, *args, **kwargs)

    def dispatch(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_hooked = isinstance(module, nn.Module) and marks_on(module, KernelHook)
        return (partial(_hooked, kernel) if is_hooked else kernel)(module, *args, **kwargs)

    return dispatch


_lock = threading.Lock()
_users = 0


@contextmanager
def _intercepting() -> Iterator[None]:
    """Patch the attention registry. All threads share it, so the last to leave restores it."""
    global _users
    with _lock:
        _users += 1
        ALL_ATTENTION_FUNCTIONS.get_interface = _get_interface
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                del ALL_ATTENTION_FUNCTIONS.get_interface
