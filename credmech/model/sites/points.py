"""Where a site lies in its block, and how to hook it there."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import einops
from jaxtyping import Float
from torch import Tensor, nn

from credmech.model.hooks.kernel import KernelCall, KernelHook, on_kernel
from credmech.model.hooks.torch_hooks import (
    Change,
    in_place,
    on_input,
    on_output,
    recorders_last,
)
from credmech.sites import KINDS, TensorRole

ProbePass = Callable[[], object]
"""Runs a short forward pass through the blocks."""


@dataclass(frozen=True)
class HeadColumns:
    """Where q, k or v lies in a projection's output: `size` columns in every `stride`."""

    start: int
    stride: int
    heads: int
    size: int

    def of(self, value: Float[Tensor, "*tokens width"]) -> Float[Tensor, "*tokens head d_head"]:
        """A view of these columns, split by head."""
        return value[..., self.start :].unfold(-1, self.size, self.stride)[..., : self.heads, :]


@dataclass(frozen=True)
class Point:
    """The path of a site's submodule in its block, and how to convert that module's tensor.

    `scale` is a number, or the name of a vector in the block that a branch is multiplied by.
    """

    path: str
    scale: float | str = 1.0
    heads: int = 0
    columns: HeadColumns | None = None


Locations = dict[str, Point | str]
"""For each kind of site in one block: where it is, or why the block has none."""


def unusable(reason: str) -> Locations:
    """Locations that give `reason` for every kind of site that is not set in them."""
    return defaultdict(lambda: reason)


def attach(
    stack: ExitStack, block: nn.Module, kind: str, point: Point, change: Change, batch: list[int]
) -> None:
    """Pass a site's tensor through `change`, reshaped and scaled as TransformerLens has it."""

    def convert(value: Tensor) -> Tensor:
        activation = batched = value if value.ndim > 2 else value.unflatten(0, (batch[0], -1))
        scale = getattr(block, point.scale) if isinstance(point.scale, str) else point.scale
        if point.columns:
            activation = point.columns.of(batched)
        elif point.heads:
            activation = einops.rearrange(batched, "b p (head d) -> b p head d", head=point.heads)
        if point.scale != 1:
            activation = activation * scale
        changed = change(activation)
        if changed is activation:
            return value
        if point.columns:
            point.columns.of(batched := batched.clone()).copy_(changed)
            changed = batched
        return (changed / scale if point.scale != 1 else changed).reshape(value.shape)

    def change_kernel_input(call: KernelCall) -> None:
        if kind == "rot_q":
            call.q = change(call.q.transpose(1, 2)).transpose(1, 2)
        else:  # The keys of this pass are the last, and the KV cache holds the very same tensor.
            in_place(change)(call.k[:, :, -call.q.shape[2] :].transpose(1, 2))

    module, tensor_kind = block.get_submodule(point.path), KINDS[kind].role
    if tensor_kind is TensorRole.KERNEL:
        on_kernel(stack, module, KernelHook(before=change_kernel_input))
    elif tensor_kind in (TensorRole.OUTPUT, TensorRole.BLOCK_OUTPUT, TensorRole.COLUMNS):
        on_output(stack, module, convert)
        recorders_last(stack, module)
    else:
        on_input(
            stack, module, in_place(convert) if tensor_kind is TensorRole.RESIDUAL else convert
        )
