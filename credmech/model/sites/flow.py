"""How a block reads the residual stream and adds to it, for path patching and circuits.

The modules that read the stream are guessed from one short pass, and then tested: a head or MLP
that is fed another stream must put out what it does when the whole block is given that stream.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from credmech.model.devices import is_out_of_memory
from credmech.model.hooks.computed import agrees
from credmech.model.hooks.torch_hooks import on_input
from credmech.model.sites.branches import Event, trace
from credmech.model.sites.feeding import (
    AttentionEntry,
    Entry,
    feed_each_head,
    feed_mlp,
    feed_some_heads,
)
from credmech.model.sites.heads import ROLES
from credmech.model.sites.locator import SiteLocator
from credmech.model.sites.points import Point
from credmech.sites import Search

Recording = dict[tuple[str, int], Tensor]
"""The tensors of a short pass, by kind of site and layer, on the CPU."""


@dataclass(frozen=True)
class Flow:
    """How one block's branches combine.

    Args:
        is_sum: The next block gets this one's input plus `attn_out` plus `mlp_out`.
        heads_add_up: `attn_out` is the heads' projection, times at most a constant.
        is_parallel: The MLP reads the block's input.
    """

    is_sum: bool
    heads_add_up: bool
    is_parallel: bool


@dataclass(frozen=True)
class Entries:
    """Where one block reads the stream, or why that cannot be told.

    `each_head` is for feeding all heads different streams at once.
    """

    some_heads: AttentionEntry | str
    each_head: AttentionEntry | str
    mlp: Entry | str


def find_flows(tower: SiteLocator) -> list[Flow]:
    """Find how the branches of each block combine."""
    traces, flows = trace(tower.blocks, tower.probe), []
    for layer, events in enumerate(traces):
        block, outputs = tower.blocks[layer], {e.path: e.value for e in events if e.is_output}
        points = {kind: tower.point(kind, layer) for kind in ("z", "attn_out", "mlp_out")}
        usable = {kind: point for kind, point in points.items() if isinstance(point, Point)}
        values = {kind: outputs[point.path] for kind, point in usable.items()}
        added = [values[k] * scale_of(block, usable[k], values[k]) for k in usable if k != "z"]
        next_input = traces[layer + 1][0] if layer + 1 < len(traces) else events[-1]
        total = events[0].value + sum(added)
        is_sum = len(added) == 2 and agrees(total, next_input.value, tower.eps)
        adds_up = {"z", "attn_out"} <= values.keys() and values["z"].equal(values["attn_out"])
        # Where attention adds nothing, the numbers alone cannot tell.
        has_middle = isinstance(tower.locations(Search.BRANCHES)[layer]["resid_mid"], Point)
        mlp = not has_middle and _mlp_path(tower, layer, events)
        is_parallel = bool(mlp and _before_norm(block, events, mlp)[1].equal(events[0].value))
        flows.append(Flow(is_sum, adds_up, is_parallel))
    return flows


def scale_of(block: nn.Module, point: Point, like: Tensor) -> Tensor | float:
    """What a block multiplies a branch's module's output by."""
    return getattr(block, point.scale).to(like) if isinstance(point.scale, str) else point.scale


def find_entries(tower: SiteLocator, flows: Sequence[Flow]) -> list[Entries]:
    """Find and test the modules at which each block reads the stream."""
    traces = trace(tower.blocks, tower.probe)
    guessed = [_guess_entries(tower, layer, events) for layer, events in enumerate(traces)]
    clean = _record_pass(tower, {})
    reversed_inputs = {key: value.flip(1) for key, value in clean.items() if key[0] == "resid_pre"}
    corrupted = _record_pass(tower, reversed_inputs)
    tokens = torch.arange(clean["resid_pre", 0].shape[1])

    def feed(per_head: bool, stack: ExitStack, layer: int) -> None:
        """The even heads and the MLP get the other stream."""
        entries, stream = guessed[layer], corrupted["resid_pre", layer][0]
        if isinstance(entries.mlp, Entry):
            attn_out = 0 if flows[layer].is_parallel else corrupted["attn_out", layer][0]
            feed_mlp(stack, entries.mlp, tokens, lambda: stream + attn_out)
        if isinstance(entry := entries.some_heads, AttentionEntry):
            is_even = (torch.arange(entry.n_heads) % 2 == 0).expand(len(ROLES), -1)
            mixed = stream.where(is_even[..., None, None], clean["resid_pre", layer])
            if per_head:
                feed_each_head(stack, entry, tokens, lambda: mixed)
            else:
                feed_some_heads(stack, entry, tokens, stream, is_even.expand(len(tokens), -1, -1))

    def heads_agree(fed: Recording, layer: int) -> bool:
        expected = clean["z", layer].clone()
        expected[:, :, ::2] = corrupted["z", layer][:, :, ::2]
        return agrees(fed["z", layer][0], expected[0], tower.eps)

    try:
        fed_some = _record_pass(tower, clean, partial(feed, False))
        fed_each = _record_pass(tower, clean, partial(feed, True))
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        reason = f"the model fails when a part is given another stream ({error!r:.80})"
        return [Entries(reason, reason, reason)] * len(guessed)
    verified = []
    for layer, entries in enumerate(guessed):
        if isinstance(entries.mlp, Entry) and not agrees(
            fed_some["mlp_out", layer][0], corrupted["mlp_out", layer][0], tower.eps
        ):
            entries = replace(entries, mlp="its MLP reads the stream in more than one place")
        if isinstance(entries.some_heads, Entry) and not heads_agree(fed_some, layer):
            reason = "its heads read more than their queries, keys and values, such as a gate"
            entries = replace(entries, some_heads=reason, each_head=reason)
        if isinstance(entries.each_head, Entry) and not heads_agree(fed_each, layer):
            entries = replace(entries, each_head="it normalises all heads' queries together")
        verified.append(entries)
    return verified


def _guess_entries(tower: SiteLocator, layer: int, events: list[Event]) -> Entries:
    block = tower.blocks[layer]
    points = {kind: tower.point(kind, layer) for kind in ("z", *ROLES, "attn_out", "mlp_out")}

    def missing(*kinds: str) -> str | None:
        return next((reason for kind in kinds if isinstance(reason := points[kind], str)), None)

    attention: AttentionEntry | str | None = missing("z", *ROLES)
    if attention is None:
        usable = {role: tower.usable(role, layer) for role in ROLES}
        path = usable["q"].path.rpartition(".")[0]
        projections = {
            role: (block.get_submodule(point.path), point.columns)
            for role, point in usable.items()
            if point.columns
        }
        norm = _before_norm(block, events, path)[0]
        attention = AttentionEntry(block.get_submodule(path), norm, projections)
    mlp: Entry | str | None = missing("z", "attn_out", "mlp_out")
    if mlp is None and (path := _mlp_path(tower, layer, events)):
        mlp = Entry(block.get_submodule(path), _before_norm(block, events, path)[0])
    return Entries(attention, attention, mlp or "no module of its MLP was found")


def _mlp_path(tower: SiteLocator, layer: int, events: list[Event]) -> str:
    """The first module with a matrix that runs outside attention, or ""."""
    if isinstance(z := tower.point("z", layer), str):
        return ""
    for event in events:
        is_outside = event.path.split(".")[0] not in ("", z.path.split(".")[0])
        if is_outside and _has_matrix(tower.blocks[layer].get_submodule(event.path)):
            return event.path
    return ""


def _before_norm(
    block: nn.Module, events: list[Event], path: str
) -> tuple[nn.Module | None, Tensor]:
    """The norm that makes a module's input, if any, and the stream that it is made of."""
    index = next(n for n, event in enumerate(events) if event.path == path)
    inputs = {event.path: event.value for event in events[:index] if not event.is_output}
    producers = [
        event.path
        for event in events[:index]
        if event.is_output
        and torch.equal(event.value, events[index].value)
        and not _has_matrix(block.get_submodule(event.path))
    ]
    if producers:  # The first is the norm, and an adapter's wrapper may lie around it.
        enclosing = [name for name in producers if f"{producers[0]}.".startswith(f"{name}.")]
        outermost = min(enclosing, key=len)
        return block.get_submodule(outermost), inputs[outermost]
    return None, events[index].value


def _has_matrix(module: nn.Module) -> bool:
    return any(weight.ndim > 1 for weight in module.parameters())


def _record_pass(
    tower: SiteLocator,
    inputs: Recording,
    feed: Callable[[ExitStack, int], None] | None = None,
) -> Recording:
    """A short pass in which each block is given its `resid_pre` from `inputs`, if that has one."""
    activations: Recording = {}

    def keep(key: tuple[str, int], value: Tensor) -> Tensor:
        activations[key] = value.to("cpu", copy=True)
        return value

    with ExitStack() as stack:
        for layer, block in enumerate(tower.blocks):
            if (stream := inputs.get(("resid_pre", layer))) is not None:
                on_input(stack, block, partial(lambda new, old: new.to(old, copy=True), stream))
            for kind in ("resid_pre", "z", "attn_out", "mlp_out"):
                if isinstance(tower.point(kind, layer), Point):
                    tower.attach(stack, kind, layer, partial(keep, (kind, layer)), [1])
            if feed:
                feed(stack, layer)
        tower.probe()
    return activations
