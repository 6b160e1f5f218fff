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
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from credmech.model.hooks.kernel import Call, KernelHook, on_kernel
from credmech.model.hooks.products import plain_weight
from credmech.model.hooks.torch_hooks import (
    Stop,
    first_input,
    on_call,
    on_input,
    on_output,
    override,
)
from credmech.model.sites.branches import Columns
from credmech.model.sites.heads import ROLES

Tokens = Int[Tensor, " n"]
"""Indices into a pass's tokens, flattened lane by lane."""
Streams = Float[Tensor, "n d_model"]
ByHead = Float[Tensor, "lane head column d_head"]


@dataclass(frozen=True)
class Entry:
    """A module that reads the stream, after a `norm` or none."""

    module: nn.Module
    norm: nn.Module | None

    def normed(self, streams: Float[Tensor, "*batch d_model"], like: Tensor) -> Tensor:
        streams = streams.to(like)
        return streams if self.norm is None else self.norm(streams).to(like)

    def with_streams(self, given: Tensor, tokens: Tokens, streams: Streams) -> Tensor:
        """The module's input, with some tokens' streams replaced."""
        normed = self.normed(streams[None], given)[0]
        return given.flatten(0, -2).index_copy(0, tokens.to(given.device), normed).view_as(given)


@dataclass(frozen=True)
class AttentionEntry(Entry):
    """`projections` has the module and its columns for each of q, k and v."""

    projections: Mapping[str, tuple[nn.Module, Columns]]

    @property
    def n_heads(self) -> int:
        return self.projections["q"][1].heads

    @property
    def group(self) -> int:
        """How many heads share keys and values."""
        return self.n_heads // self.projections["k"][1].heads


def feed_mlp(
    stack: ExitStack, entry: Entry, tokens: Tokens, streams: Callable[[], Streams]
) -> None:
    """Have an MLP read `streams()` at some tokens."""
    on_input(stack, entry.module, lambda given: entry.with_streams(given, tokens, streams()))


def feed_some_heads(
    stack: ExitStack,
    entry: AttentionEntry,
    tokens: Tokens,
    streams: Streams,
    chosen: Bool[Tensor, "n role head"],
) -> None:
    """Have the `chosen` queries, keys and values read one other stream."""

    def change(call: Call) -> None:
        other = attention.again(entry.with_streams(attention.input, tokens, streams))
        lanes, heads, width, _ = call.q.shape
        marks = chosen.new_zeros(lanes * width, len(ROLES), heads).index_copy(0, tokens, chosen)
        by_role = einops.rearrange(marks, "(b p) role head -> role b head p 1", p=width)
        for role, is_fed in zip(ROLES, by_role.to(call.q.device), strict=True):
            own, fed = (_ungrouped(getattr(each, role), heads) for each in (call, other))
            setattr(call, role, _ending_in(own, fed.where(is_fed, own[:, :, -width:])))

    attention = _Attention(stack, entry, change)


def feed_each_head(
    stack: ExitStack,
    entry: AttentionEntry,
    tokens: Tokens,
    streams: Callable[[], Float[Tensor, "role head n d_model"]],
) -> None:
    """Have every head's query, key and value read a stream of its own.

    A projection has columns for one member of each group, so the steps between it and the kernel
    run once for each member.
    """
    projected: dict[str, Float[Tensor, "member n head d_head"]] = {}
    unfed: dict[nn.Module, Tensor] = {}
    member = 0

    def write(projection: nn.Module, output: Tensor) -> Tensor:
        if not projected:
            by_role = zip(ROLES, entry.normed(streams(), attention.input), strict=True)
            projected.update({role: _projected(*entry.projections[role], x) for role, x in by_role})
        unfed.setdefault(projection, output)
        flat, index = output.flatten(0, -2), tokens.to(output.device)
        rows = flat[index]
        for role, (module, columns) in entry.projections.items():
            if module is projection:
                places = columns.of(torch.arange(flat.shape[1], device=flat.device)).flatten()
                values = projected[role][0 if role == "q" else member]
                rows = rows.index_copy(1, places, values.flatten(1).to(rows))
        return flat.index_copy(0, index, rows).view_as(output)

    def change(call: Call) -> None:
        nonlocal member
        calls, (_, heads, width, _) = [call], call.q.shape
        with ExitStack() as again:
            for projection, output in unfed.items():
                override(again, projection, "forward", lambda *_, out=output: out)
            for member in range(1, entry.group):  # noqa: B007
                calls.append(attention.again(attention.input))
        for role in "kv" if entry.group > 1 else ():
            members = torch.stack([getattr(each, role)[:, :, -width:] for each in calls], 2)
            whole = _ungrouped(getattr(call, role), heads)
            setattr(call, role, _ending_in(whole, members.flatten(1, 2)))
        # This closure lies in a cycle, and these hold the pass's graph.
        projected.clear()
        unfed.clear()

    attention = _Attention(stack, entry, change)
    for projection in {module for module, _ in entry.projections.values()}:
        on_output(stack, projection, partial(write, projection))


class _Attention:
    """Hands an attention module's kernel call to `change`, which must ungroup keys and values."""

    def __init__(
        self, stack: ExitStack, entry: AttentionEntry, change: Callable[[Call], None]
    ) -> None:
        self._module, self._change = entry.module, change
        self._given: Any = None
        self._caught: list[Call] | None = None
        on_call(stack, entry.module, self._note)
        on_kernel(stack, entry.module, KernelHook(before=self._before))
        override(stack, entry.module, "num_key_value_groups", 1)

    @property
    def input(self) -> Float[Tensor, "lane column d_model"]:
        return first_input(*self._given)

    def again(self, state: Float[Tensor, "lane column d_model"]) -> Call:
        """What the kernel would be given for another input, with no KV cache."""

        def swapped(value: Any) -> Any:
            if value is self.input:
                return state
            if hasattr(value, "reorder_cache"):
                return None
            # A module may leave its keys in a dict, for later layers.
            return copy(value) if isinstance(value, Mapping) else value

        args, kwargs = self._given
        caught = self._caught = []
        with suppress(Stop):
            self._module.forward(*map(swapped, args), **{k: swapped(v) for k, v in kwargs.items()})
        self._caught = None
        return caught[0]

    def _note(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._given = args, kwargs

    def _before(self, call: Call) -> None:
        if self._caught is not None:
            self._caught.append(call)
            raise Stop
        self._change(call)
        self._given = None


def _projected(
    projection: Any, columns: Columns, states: Float[Tensor, "query_head n d_model"]
) -> Float[Tensor, "member n head d_head"]:
    """Each query head's state through its own columns, or its group's."""
    grouped = einops.rearrange(states, "(head g) n d -> head (g n) d", head=columns.heads)
    if (weight := plain_weight(projection)) is None:  # With an adapter, it computes all columns.
        wholes = (columns.of(projection.forward(own[None])[0]) for own in grouped)
        found = torch.stack([whole[:, head] for head, whole in enumerate(wholes)])
    else:
        found = grouped @ columns.of(weight.T).transpose(0, 1)
        found = found if projection.bias is None else found + columns.of(projection.bias)[:, None]
    return einops.rearrange(found, "head (g n) d -> g n head d", n=states.shape[1])


def _ungrouped(values: ByHead, heads: int) -> ByHead:
    return values.repeat_interleave(heads // values.shape[1], 1)


def _ending_in(values: ByHead, last: ByHead) -> ByHead:
    """The keys of a pass's own tokens come after those of its KV cache."""
    return torch.cat([values[:, :, : -last.shape[2]], last], 2)
