"""The sites inside a block: find them for a whole model, and hook them."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from inspect import unwrap
from typing import Any

import einops
from torch import Tensor, nn

from credmech.model.hooks.kernel import Call, KernelHook, on_kernel
from credmech.model.hooks.opaque import has_replaced_forward
from credmech.model.hooks.torch_hooks import (
    Change,
    in_place,
    on_call,
    on_input,
    on_output,
    recorders_last,
)
from credmech.model.sites.branches import Branches, Point, find_branches, trace
from credmech.sites import KINDS, Found

Probe = Callable[[], object]


def find_points(
    blocks: Sequence[nn.Module],
    probe: Probe,
    named: Mapping[str, str],
    n_heads: int | None,
) -> list[Branches]:
    """Each block's sites, from one `probe`. Those that the user `named` stand."""
    traces = trace(blocks, probe)
    found = [find_branches(*pair, n_heads) for pair in zip(blocks, traces, strict=True)]
    for branches in found:
        for kind, path in named.items():
            branches[kind] = Point(path, heads=(n_heads or 1) if KINDS[kind].by_head else 0)
    return found


def rewritten_blocks(blocks: Sequence[nn.Module], probe: Probe) -> set[nn.Module]:
    """The blocks whose replaced `forward` does the work itself, and is no wrapper of their own."""
    rewritten = {block for block in blocks if has_replaced_forward(block)}

    def note(block: nn.Module, *_: Any) -> None:
        own = unwrap(type(block).forward).__code__
        if any(frame.f_code is own for frame, _ in traceback.walk_stack(None)):
            rewritten.discard(block)

    if rewritten:
        with ExitStack() as stack:
            for block in rewritten:
                for child in block.children():
                    on_call(stack, child, partial(note, block))
            probe()
    return rewritten


def attach(
    stack: ExitStack, block: nn.Module, kind: str, point: Point, change: Change, batch: list[int]
) -> None:
    """Pass a point's tensor through `change`, in its site's shape and units."""

    def converted(value: Tensor) -> Tensor:
        shown = whole = value if value.ndim > 2 else value.unflatten(0, (batch[0], -1))
        scale = getattr(block, point.scale) if isinstance(point.scale, str) else point.scale
        if point.columns:
            shown = point.columns.of(whole)
        elif point.heads:
            shown = einops.rearrange(shown, "b p (head d) -> b p head d", head=point.heads)
        if point.scale != 1:
            shown = shown * scale
        changed = change(shown)
        if changed is shown:
            return value
        if point.columns:
            point.columns.of(whole := whole.clone()).copy_(changed)
            changed = whole
        return (changed / scale if point.scale != 1 else changed).reshape(value.shape)

    def rotated(call: Call) -> None:
        if kind == "rot_q":
            call.q = change(call.q.transpose(1, 2)).transpose(1, 2)
        else:  # The keys of this pass are the last, and the KV cache holds the very same tensor.
            in_place(change)(call.k[:, :, -call.q.shape[2] :].transpose(1, 2))

    module, found = block.get_submodule(point.path), KINDS[kind].found
    if found is Found.KERNEL:
        on_kernel(stack, module, KernelHook(before=rotated))
    elif found in (Found.OUTPUT, Found.BLOCK_OUTPUT, Found.COLUMNS):
        on_output(stack, module, converted)
        recorders_last(stack, module)
    else:
        on_input(stack, module, in_place(converted) if found is Found.RESIDUAL else converted)


def checked_middles(
    blocks: Sequence[nn.Module], probe: Probe, found: list[Branches]
) -> list[Point | str]:
    """Each block's `resid_mid`, where adding to it does what adding to `attn_out` does."""
    middles = [branches["resid_mid"] for branches in found]
    layers = [
        layer
        for layer, branches in enumerate(found)
        if isinstance(branches["resid_mid"], Point) and isinstance(branches["attn_out"], Point)
    ]
    nudges: dict[int, Tensor] = {}
    fixed: dict[int, Tensor] = {}

    def nudge(layer: int, value: Tensor) -> Tensor:
        return value + nudges.setdefault(layer, value.roll(1, -1).clone())

    def nudged(kind: str) -> dict[int, Tensor]:
        """Each block's output when it alone is nudged; the next block gets a fixed input."""
        outputs: dict[int, Tensor] = {}

        def keep(layer: int, value: Tensor) -> Tensor:
            outputs[layer] = value.clone()
            return fixed.setdefault(layer, outputs[layer]).clone()

        with ExitStack() as stack:
            for layer in layers:
                point = found[layer][kind]
                assert isinstance(point, Point)
                attach(stack, blocks[layer], kind, point, partial(nudge, layer), [1])
                on_output(stack, blocks[layer], partial(keep, layer))
            probe()
        return outputs

    through_branch, directly = nudged("attn_out"), nudged("resid_mid")
    for layer in layers:
        missed = (directly[layer] - through_branch[layer]).float().norm()
        if not missed < 0.5 * nudges[layer].float().norm():
            middles[layer] = "the block keeps a copy of the stream out of reach"
    return middles
