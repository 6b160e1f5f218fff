"""Give a head's query, key or value, or an MLP, another stream than its block's.

The stream goes through the block's own norm, projection and rotary embedding. Where heads share
keys and values, each gets a copy of its own at the kernel, so that its group is left as it is.
Only this pass's tokens can be fed: a KV cache holds no such copies.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import einops
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from credmech.model.hooks.computed import TokenIndices
from credmech.model.hooks.kernel import KernelCall, KernelHook, on_kernel
from credmech.model.hooks.products import plain_weight
from credmech.model.hooks.torch_hooks import (
    Stop,
    first_input,
    on_call,
    on_input,
    on_output,
    override,
)
from credmech.model.sites.heads import ROLES
from credmech.model.sites.points import HeadColumns
from credmech.transfers import upload

Streams = Float[Tensor, "n d_model"]
ByHead = Float[Tensor, "batch head position d_head"]


@dataclass(frozen=True)
class Entry:
    """A module that reads the residual stream, with the norm before it, if any."""

    module: nn.Module
    norm: nn.Module | None

    def normed(self, streams: Float[Tensor, "*batch d_model"], like: Tensor) -> Tensor:
        """Apply the norm to `streams`, in the dtype and on the device of `like`."""
        streams = streams.to(like)
        return streams if self.norm is None else self.norm(streams).to(like)

    def with_streams(self, module_input: Tensor, tokens: TokenIndices, streams: Streams) -> Tensor:
        """The module's input, with some tokens' streams replaced."""
        normed = self.normed(streams[None], module_input)[0]
        index = upload(tokens, module_input.device)
        return module_input.flatten(0, -2).index_copy(0, index, normed).view_as(module_input)


@dataclass(frozen=True)
class AttentionEntry(Entry):
    """An attention module. `projections` has the module and columns of each of q, k and v."""

    projections: Mapping[str, tuple[nn.Module, HeadColumns]]

    @property
    def n_heads(self) -> int:
        return self.projections["q"][1].heads

    @property
    def group(self) -> int:
        """How many heads share keys and values."""
        return self.n_heads // self.projections["k"][1].heads


def feed_mlp(
    stack: ExitStack, entry: Entry, tokens: TokenIndices, streams: Callable[[], Streams]
) -> None:
    """Make an MLP read `streams()` at `tokens`, in place of its block's stream."""
    on_input(stack, entry.module, lambda state: entry.with_streams(state, tokens, streams()))


def feed_some_heads(
    stack: ExitStack,
    entry: AttentionEntry,
    tokens: TokenIndices,
    streams: Streams,
    chosen: Bool[Tensor, "n role head"],
) -> None:
    """Make the `chosen` queries, keys and values read `streams` at `tokens`."""

    def change(call: KernelCall) -> None:
        other = attention.rerun(entry.with_streams(attention.input, tokens, streams))
        batch_size, heads, width, _ = call.q.shape
        mask = chosen.new_zeros(batch_size * width, len(ROLES), heads).index_copy(0, tokens, chosen)
        by_role = einops.rearrange(mask, "(b p) role head -> role b head p 1", p=width)
        for role, is_fed in zip(ROLES, upload(by_role, call.q.device), strict=True):
            original, fed = (_repeat_kv(getattr(source, role), heads) for source in (call, other))
            mixed = fed.where(is_fed, original[:, :, -width:])
            setattr(call, role, _with_last_positions(original, mixed))

    attention = _AttentionHook(stack, entry, change)


def feed_each_head(
    stack: ExitStack,
    entry: AttentionEntry,
    tokens: TokenIndices,
    streams: Callable[[], Float[Tensor, "role head n d_model"]],
) -> None:
    """Make every head's query, key and value read a separate stream at `tokens`.

    A projection has columns for one member of each group, so the steps between it and the kernel
    run once for each member.
    """
    projected: dict[str, Float[Tensor, "member n head d_head"]] = {}
    original_outputs: dict[nn.Module, Tensor] = {}
    member = 0

    def write(projection: nn.Module, output: Tensor) -> Tensor:
        if not projected:
            for role, states in zip(ROLES, entry.normed(streams(), attention.input), strict=True):
                projected[role] = _project_by_head(*entry.projections[role], states)
        original_outputs.setdefault(projection, output)
        flat, index = output.flatten(0, -2), upload(tokens, output.device)
        rows = flat[index]
        for role, (module, columns) in entry.projections.items():
            if module is projection:
                indices = columns.of(torch.arange(flat.shape[1], device=flat.device)).flatten()
                values = projected[role][0 if role == "q" else member]
                rows = rows.index_copy(1, indices, values.flatten(1).to(rows))
        return flat.index_copy(0, index, rows).view_as(output)

    def change(call: KernelCall) -> None:
        nonlocal member
        calls, (_, heads, width, _) = [call], call.q.shape
        with ExitStack() as rerun_stack:
            for projection, output in original_outputs.items():
                override(rerun_stack, projection, "forward", lambda *_, out=output: out)
            for member in range(1, entry.group):  # noqa: B007
                calls.append(attention.rerun(attention.input))
        for role in "kv" if entry.group > 1 else ():
            members = torch.stack([getattr(rerun, role)[:, :, -width:] for rerun in calls], 2)
            repeated = _repeat_kv(getattr(call, role), heads)
            setattr(call, role, _with_last_positions(repeated, members.flatten(1, 2)))
        # This closure lies in a cycle, and these hold the pass's graph.
        projected.clear()
        original_outputs.clear()

    attention = _AttentionHook(stack, entry, change)
    for projection in {module for module, _ in entry.projections.values()}:
        on_output(stack, projection, partial(write, projection))


class _AttentionHook:
    """Passes an attention module's kernel call to `change`, which must repeat the KV heads."""

    def __init__(
        self, stack: ExitStack, entry: AttentionEntry, change: Callable[[KernelCall], None]
    ) -> None:
        self._module, self._change = entry.module, change
        self._arguments: Any = None
        self._rerun_calls: list[KernelCall] | None = None
        on_call(stack, entry.module, self._note_arguments)
        on_kernel(stack, entry.module, KernelHook(before=self._before))
        override(stack, entry.module, "num_key_value_groups", 1)

    @property
    def input(self) -> Float[Tensor, "batch position d_model"]:
        return first_input(*self._arguments)

    def rerun(self, state: Float[Tensor, "batch position d_model"]) -> KernelCall:
        """What the kernel would be given for another input, with no KV cache."""

        def swapped(value: Any) -> Any:
            if value is self.input:
                return state
            if hasattr(value, "reorder_cache"):
                return None
            # A module may leave its keys in a dict, for later layers.
            return copy(value) if isinstance(value, Mapping) else value

        args, kwargs = self._arguments
        caught = self._rerun_calls = []
        with suppress(Stop):
            self._module.forward(*map(swapped, args), **{k: swapped(v) for k, v in kwargs.items()})
        self._rerun_calls = None
        return caught[0]

    def _note_arguments(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._arguments = args, kwargs

    def _before(self, call: KernelCall) -> None:
        if self._rerun_calls is not None:
            self._rerun_calls.append(call)
            raise Stop
        self._change(call)
        self._arguments = None


def _project_by_head(
    projection: Any, columns: HeadColumns, states: Float[Tensor, "query_head n d_model"]
) -> Float[Tensor, "member n head d_head"]:
    """Each query head's state through its own columns, or its group's."""
    grouped = einops.rearrange(states, "(head g) n d -> head (g n) d", head=columns.heads)
    if (weight := plain_weight(projection)) is None:  # With an adapter, it computes all columns.
        outputs = (columns.of(projection.forward(head_states[None])[0]) for head_states in grouped)
        projected = torch.stack([output[:, head] for head, output in enumerate(outputs)])
    else:
        projected = grouped @ columns.of(weight.T).transpose(0, 1)
        if projection.bias is not None:
            projected = projected + columns.of(projection.bias)[:, None]
    return einops.rearrange(projected, "head (g n) d -> g n head d", n=states.shape[1])


def _repeat_kv(values: ByHead, heads: int) -> ByHead:
    return values.repeat_interleave(heads // values.shape[1], 1)


def _with_last_positions(values: ByHead, last: ByHead) -> ByHead:
    """Replace the last positions of `values`. Those before them come from the KV cache."""
    return torch.cat([values[:, :, : -last.shape[2]], last], 2)
