"""Find the sites inside attention, from what each block hands to its kernel in one short pass.

Which columns of which projection are the queries differs by model: apart, side by side, head by
head, or beside a gate. So a layout is tried by turning all other columns into NaN.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from credmech.errors import CredmechError
from credmech.model.hooks.computed import Demand, agrees, by_head, on_attention
from credmech.model.hooks.kernel import Call, KernelHook, on_kernel
from credmech.model.hooks.precision import precision_of
from credmech.model.hooks.torch_hooks import Stop, first_input, on_call, on_output
from credmech.model.sites.branches import Branches, Columns, Point, is_linear

ROLES = ("q", "k", "v")
_CACHES = ("past_key_values", "layer_past")
_FIRST_ROWS = torch.arange(8)
_NO_KERNEL = (
    "it has no softmax attention that goes through transformers' attention interface; z and "
    "result need none"
)


@dataclass
class Attended:
    """A block's attention module, with what it and its kernel were given."""

    path: str
    given: tuple[Any, dict[str, Any]]
    call: Call
    calls: int = 0

    @property
    def is_packed(self) -> bool:
        return first_input(*self.given).ndim == 2

    def run_again(self, cache: DynamicCache | None = None) -> None:
        """On copies of any dicts, into which a module may write its keys for later layers."""
        args, kwargs = self.given
        own = {name: copy(v) if isinstance(v, Mapping) else v for name, v in kwargs.items()}
        own |= {name: cache for name in _CACHES if name in own and cache is not None}
        self.call.module(*args, **own)


def find_attention(
    blocks: Sequence[nn.Module], probe: Callable[[], object]
) -> list[Attended | str]:
    """For each block, the one module that calls a kernel, or why there is none."""
    found: list[dict[str, Attended]] = [{} for _ in blocks]
    given: dict[nn.Module, tuple[Any, dict[str, Any]]] = {}

    def note(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        given[module] = args, kwargs

    def called(own: dict[str, Attended], path: str, call: Call) -> None:
        own.setdefault(path, Attended(path, given[call.module], call)).calls += 1

    with ExitStack() as stack:
        for block, own in zip(blocks, found, strict=True):
            for path, module in block.named_modules():
                if hasattr(module, "config"):
                    on_call(stack, module, note)
                    on_kernel(stack, module, KernelHook(before=partial(called, own, path)))
        probe()
    several = "several of its modules attend"
    return [next(iter(o.values())) if len(o) == 1 else several if o else _NO_KERNEL for o in found]


def find_pattern(attended: Attended, eps: float) -> Branches:
    """`attn_scores` and `pattern`, if the pattern that we compute gives the kernel's output."""
    call, point = attended.call, Point(attended.path, heads=attended.call.q.shape[1])
    try:
        with ExitStack() as stack:
            on_attention(stack, call.module, Demand("pattern", _FIRST_ROWS, lambda x, _: x), eps)
            attended.run_again()
    except CredmechError as error:
        return dict.fromkeys(("attn_scores", "pattern"), str(error).rstrip("."))
    return dict.fromkeys(("attn_scores", "pattern"), point)


def find_projections(attended: Attended) -> Branches:
    """`q`, `k`, `v`, `rot_q` and `rot_k`."""
    call = attended.call
    try:
        outputs, caches_keys = _projected(attended)
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        why = f"its attention cannot be tried on a plain KV cache ({error!r:.80})"
        return dict.fromkeys([*ROLES, "rot_q", "rot_k"], why)
    starved = _reached(attended, outputs, None)
    found: Branches = {
        role: f"its {role} is borrowed from an earlier layer"
        if role in starved
        else f"no columns of one projection give its {role} and nothing else"
        for role in ROLES
    }
    for role in (role for role in ROLES if role not in starved):
        for name, columns in _layouts(call, role, outputs):
            if _reached(attended, outputs, (name, columns)) == starved | {role}:
                found[role] = Point(f"{attended.path}.{name}", heads=columns.heads, columns=columns)
                break
    for role in "qk":
        given, point = getattr(call, role), found[role]
        found[f"rot_{role}"] = Point(attended.path, heads=given.shape[1])
        if role in starved:
            found[f"rot_{role}"] = point
        elif isinstance(point, Point) and point.columns:
            projected = point.columns.of(outputs[point.path.removeprefix(f"{attended.path}.")])
            if _is_multiple(given[0].transpose(0, 1), projected.flatten(0, -3)):
                found[f"rot_{role}"] = f"it has no rotary embedding, so use {role}"
    if isinstance(found["rot_k"], Point) and not caches_keys:
        found["rot_k"] = "its KV cache does not hold these keys, as in latent attention"
    return found


def find_results(
    blocks: Sequence[nn.Module], probe: Callable[[], object], zs: Sequence[Point | str], eps: float
) -> list[Point | str]:
    """`result` lies at `z`'s projection, where the heads' shares add up to its output."""
    found = list(zs)

    def check(layer: int, z: Point, module: Any, args: Any, kwargs: Any, output: Tensor) -> None:
        given = first_input(args, kwargs).flatten(0, -2)[: len(_FIRST_ROWS)]
        bias = module.forward(torch.zeros_like(given)[None])[0]
        total = by_head(module, given.unflatten(-1, (z.heads, -1))).sum(1) + bias
        rounding = max(eps, precision_of(module, given.dtype, given.device).eps)
        if not agrees(total, output.flatten(0, -2)[: len(given)], rounding):
            found[layer] = "its heads' shares do not add up to the output of their projection"

    with ExitStack() as stack:
        for layer, (block, z) in enumerate(zip(blocks, zs, strict=True)):
            if isinstance(z, Point):
                register = block.get_submodule(z.path).register_forward_hook
                stack.enter_context(register(partial(check, layer, z), with_kwargs=True))
        probe()
    return found


def _projected(attended: Attended) -> tuple[dict[str, Tensor], bool]:
    """The output of each projection that runs before the KV cache, with any adapter on it; and
    whether that cache holds the very keys that the kernel gets, so that an edit of them lasts.
    """
    seen: dict[str, list[Tensor]] = {}
    cache = DynamicCache()

    def keep(name: str, value: Tensor) -> Tensor:
        seen.setdefault(name, []).append(value)
        return value

    with ExitStack() as stack:
        for name, child in attended.call.module.named_children():
            if any(map(is_linear, child.modules())):
                on_output(stack, child, partial(keep, name))
        _until_kernel(attended, cache)
        keys = _until_kernel(attended, cache).k
    # What is made from the cache is twice as long the second time.
    outputs = {name: own[0] for name, own in seen.items() if own[0].shape == own[-1].shape}
    return outputs, any(layer.keys is keys for layer in cache.layers)


def _layouts(call: Call, role: str, outputs: dict[str, Tensor]) -> Iterator[tuple[str, Columns]]:
    """Where a role's columns might lie, the likeliest by name first."""
    widths = [getattr(call, each).shape[1] * getattr(call, each).shape[3] for each in ROLES]
    _, heads, _, size = getattr(call, role).shape
    place = ROLES.index(role)
    for name in sorted(outputs, key=lambda name: not name.startswith(role)):
        width = outputs[name].shape[-1]
        if width == sum(widths):
            yield name, Columns(sum(widths[:place]), size, heads, size)
        if width % (heads * size) == 0:
            parts = width // (heads * size)
            yield name, Columns(size * min(place, parts - 1), size * parts, heads, size)


def _reached(
    attended: Attended, outputs: dict[str, Tensor], kept: tuple[str, Columns] | None
) -> set[str]:
    """The roles that stay finite when all projected columns but the `kept` are NaN."""

    def starve(name: str, value: Tensor) -> Tensor:
        value = torch.full_like(value, math.nan)
        if kept is not None and kept[0] == name:
            kept[1].of(value).copy_(kept[1].of(outputs[name]))
        return value

    with ExitStack() as stack:
        for name in outputs:
            on_output(stack, attended.call.module.get_submodule(name), partial(starve, name))
        call = _until_kernel(attended)
    return {role for role in ROLES if getattr(call, role).isfinite().all()}


def _until_kernel(attended: Attended, cache: DynamicCache | None = None) -> Call:
    seen = []

    def stop(call: Call) -> None:
        seen.append(call)
        raise Stop

    with ExitStack() as stack, suppress(Stop):
        on_kernel(stack, attended.call.module, KernelHook(before=stop))
        attended.run_again(cache)
    return seen[0]


def _is_multiple(a: Tensor, b: Tensor) -> bool:
    a, b = a.float().flatten(), b[: len(a)].float().flatten()
    return bool((a - b * (a.norm() / b.norm())).norm() <= 0.01 * a.norm())
