"""Find the sites inside attention, from what each block hands to its kernel in one short pass.

Which columns of which projection are the queries differs by model: apart, side by side, head by
head, or beside a gate. So a layout is tried by turning all other columns into NaN.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from credmech.errors import CredmechError
from credmech.model.hooks.computed import RowHook, agrees, by_head, on_attention
from credmech.model.hooks.kernel import KernelCall, KernelHook, on_kernel
from credmech.model.hooks.precision import precision_of
from credmech.model.hooks.torch_hooks import Stop, first_input, on_call, on_output
from credmech.model.sites.branches import is_linear
from credmech.model.sites.points import HeadColumns, Locations, Point, ProbePass, unusable
from credmech.sites import KINDS, Search

ROLES = ("q", "k", "v")
_CACHE_ARGUMENTS = ("past_key_values", "layer_past")
_FIRST_ROWS = torch.arange(8)
_NO_KERNEL = (
    "it has no softmax attention that goes through transformers' attention interface; z and "
    "result need none"
)


@dataclass
class AttentionTrace:
    """A block's attention module, with its arguments and its kernel's, from one pass."""

    path: str
    arguments: tuple[Any, dict[str, Any]]
    call: KernelCall
    calls: int = 0

    @property
    def is_packed(self) -> bool:
        return first_input(*self.arguments).ndim == 2

    def run_again(self, cache: DynamicCache | None = None) -> None:
        """Call the module again, on copies of any dicts: it may write its keys into those."""
        args, kwargs = self.arguments
        copies = {name: copy(v) if isinstance(v, Mapping) else v for name, v in kwargs.items()}
        copies |= {name: cache for name in _CACHE_ARGUMENTS if name in copies and cache is not None}
        self.call.module(*args, **copies)


def find_attention(blocks: Sequence[nn.Module], probe: ProbePass) -> list[AttentionTrace | str]:
    """For each block, the one module that calls an attention kernel, or why there is none."""
    callers: list[dict[str, AttentionTrace]] = [{} for _ in blocks]
    arguments: dict[nn.Module, tuple[Any, dict[str, Any]]] = {}

    def note_arguments(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        arguments[module] = args, kwargs

    def count_call(layer: int, path: str, call: KernelCall) -> None:
        attention = AttentionTrace(path, arguments[call.module], call)
        callers[layer].setdefault(path, attention).calls += 1

    with ExitStack() as stack:
        for layer, block in enumerate(blocks):
            for path, module in block.named_modules():
                if hasattr(module, "config"):
                    on_call(stack, module, note_arguments)
                    on_kernel(stack, module, KernelHook(before=partial(count_call, layer, path)))
        probe()
    several = "several of its modules attend"
    return [several if len(c) > 1 else next(iter(c.values()), _NO_KERNEL) for c in callers]


def find_pattern(attention: AttentionTrace, eps: float) -> Locations:
    """`attn_scores` and `pattern`, if the pattern that we compute gives the kernel's output."""
    call, point = attention.call, Point(attention.path, heads=attention.call.q.shape[1])
    try:
        with ExitStack() as stack:
            on_attention(stack, call.module, RowHook("pattern", _FIRST_ROWS, lambda x, _: x), eps)
            attention.run_again()
    except CredmechError as error:
        return unusable(str(error).rstrip("."))
    return {name: point for name, kind in KINDS.items() if kind.search is Search.PATTERN}


def find_projections(attention: AttentionTrace) -> Locations:
    """Locate `q`, `k`, `v`, `rot_q` and `rot_k` in one attention module."""
    call = attention.call
    try:
        outputs, caches_keys = _projection_outputs(attention)
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        return unusable(f"its attention cannot be tried on a plain KV cache ({error!r:.80})")
    borrowed = _finite_roles(attention, outputs, None)
    locations: Locations = {
        role: f"its {role} is borrowed from an earlier layer"
        if role in borrowed
        else f"no columns of one projection give its {role} and nothing else"
        for role in ROLES
    }
    for role in (role for role in ROLES if role not in borrowed):
        for name, columns in _candidate_columns(call, role, outputs):
            if _finite_roles(attention, outputs, (name, columns)) == borrowed | {role}:
                path = f"{attention.path}.{name}"
                locations[role] = Point(path, heads=columns.heads, columns=columns)
                break
    for role in "qk":
        kernel_input, point = getattr(call, role), locations[role]
        locations[f"rot_{role}"] = Point(attention.path, heads=kernel_input.shape[1])
        if role in borrowed:
            locations[f"rot_{role}"] = point
        elif isinstance(point, Point) and point.columns:
            projected = point.columns.of(outputs[point.path.removeprefix(f"{attention.path}.")])
            if _is_multiple(kernel_input[0].transpose(0, 1), projected.flatten(0, -3)):
                locations[f"rot_{role}"] = f"it has no rotary embedding, so use {role}"
    if isinstance(locations["rot_k"], Point) and not caches_keys:
        locations["rot_k"] = "its KV cache does not hold these keys, as in latent attention"
    return locations


def find_results(
    blocks: Sequence[nn.Module], probe: ProbePass, branches: list[Locations], eps: float
) -> list[Locations]:
    """Locate `result` at `z`'s projection, if the heads' shares add up to its output."""
    results: list[Locations] = [{"result": locations["z"]} for locations in branches]

    def check(layer: int, heads: int, module: Any, args: Any, kwargs: Any, output: Tensor) -> None:
        z = first_input(args, kwargs).flatten(0, -2)[: len(_FIRST_ROWS)]
        bias = module.forward(torch.zeros_like(z)[None])[0]
        total = by_head(module, z.unflatten(-1, (heads, -1))).sum(1) + bias
        rounding = max(eps, precision_of(module, z.dtype, z.device).eps)
        if not agrees(total, output.flatten(0, -2)[: len(z)], rounding):
            results[layer] = unusable("its heads' shares do not add up to the projection's output")

    with ExitStack() as stack:
        for layer, block in enumerate(blocks):
            if isinstance(point := branches[layer]["z"], Point):
                register = block.get_submodule(point.path).register_forward_hook
                stack.enter_context(register(partial(check, layer, point.heads), with_kwargs=True))
        probe()
    return results


def _projection_outputs(attention: AttentionTrace) -> tuple[dict[str, Tensor], bool]:
    """The output of each projection that runs before the KV cache, with any adapter on it; and
    whether that cache holds the very keys that the kernel gets, so that an edit of them lasts.
    """
    recorded: dict[str, list[Tensor]] = {}
    cache = DynamicCache()

    def keep(name: str, value: Tensor) -> Tensor:
        recorded.setdefault(name, []).append(value)
        return value

    with ExitStack() as stack:
        for name, child in attention.call.module.named_children():
            if any(map(is_linear, child.modules())):
                on_output(stack, child, partial(keep, name))
        _run_to_kernel(attention, cache)
        keys = _run_to_kernel(attention, cache).k
    # What is made from the cache is twice as long the second time.
    outputs = {name: runs[0] for name, runs in recorded.items() if runs[0].shape == runs[-1].shape}
    return outputs, any(layer.keys is keys for layer in cache.layers)


def _candidate_columns(
    call: KernelCall, role: str, outputs: dict[str, Tensor]
) -> Iterator[tuple[str, HeadColumns]]:
    """Where a role's columns might lie, the likeliest by name first."""
    widths = [getattr(call, other).shape[1] * getattr(call, other).shape[3] for other in ROLES]
    _, heads, _, size = getattr(call, role).shape
    role_index = ROLES.index(role)
    for name in sorted(outputs, key=lambda name: not name.startswith(role)):
        width = outputs[name].shape[-1]
        if width == sum(widths):
            yield name, HeadColumns(sum(widths[:role_index]), size, heads, size)
        if width % (heads * size) == 0:
            parts = width // (heads * size)
            yield name, HeadColumns(size * min(role_index, parts - 1), size * parts, heads, size)


def _finite_roles(
    attention: AttentionTrace, outputs: dict[str, Tensor], spared: tuple[str, HeadColumns] | None
) -> set[str]:
    """The roles that stay finite when all projected columns but the `spared` are NaN."""

    def fill_with_nan(name: str, value: Tensor) -> Tensor:
        value = torch.full_like(value, math.nan)
        if spared is not None and spared[0] == name:
            spared[1].of(value).copy_(spared[1].of(outputs[name]))
        return value

    with ExitStack() as stack:
        for name in outputs:
            projection = attention.call.module.get_submodule(name)
            on_output(stack, projection, partial(fill_with_nan, name))
        call = _run_to_kernel(attention)
    return {role for role in ROLES if getattr(call, role).isfinite().all()}


def _run_to_kernel(attention: AttentionTrace, cache: DynamicCache | None = None) -> KernelCall:
    calls = []

    def stop(call: KernelCall) -> None:
        calls.append(call)
        raise Stop

    with ExitStack() as stack, suppress(Stop):
        on_kernel(stack, attention.call.module, KernelHook(before=stop))
        attention.run_again(cache)
    return calls[0]


def _is_multiple(a: Tensor, b: Tensor) -> bool:
    """Whether `a` is a positive multiple of `b`, to within 1%."""
    a, b = a.float().flatten(), b[: len(a)].float().flatten()
    return bool((a - b * (a.norm() / b.norm())).norm() <= 0.01 * a.norm())
