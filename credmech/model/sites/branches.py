"""Find what attention and the MLP add to the stream, from the numbers of one short pass.

Names mislead here: OLMo and Gemma normalise a branch after its module, Granite scales it, Bloom
adds the stream inside it. So a branch is whichever tensor makes the block's sum come out.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from credmech.model.hooks.opaque import is_checkpoint_module
from credmech.model.hooks.torch_hooks import first_input, first_tensor, on_output, override
from credmech.model.sites.points import Locations, Point, ProbePass, attach, unusable
from credmech.sites import KINDS

_MIXER = re.compile(r"att|mixer|mamba|conv|temporal|recurrent", re.IGNORECASE)
_HEAD_WIDTHS = ("head_v_dim", "v_head_dim", "head_dim", "head_size", "attention_head_size")
_CLAMP_TOLERANCE = 0.05
"""How much of an MLP's output may differ from that of its last linear map."""
_TRACED_TOKENS = 8
"""How many tokens of a pass are kept."""


@dataclass(frozen=True)
class Event:
    """A tensor that entered or left a submodule in a traced pass. The block's own path is ""."""

    path: str
    is_output: bool
    value: Float[Tensor, "position width"]
    eps: float


def trace(blocks: Sequence[nn.Module], probe: ProbePass) -> list[list[Event]]:
    """Every per-token tensor that enters or leaves a submodule, in order, for each block."""
    events: list[list[Event]] = [[] for _ in blocks]
    token_shapes: list[torch.Size] = []

    def record(log: list[Event], path: str, is_output: bool, value: Any) -> None:
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return
        if not token_shapes:  # As the first block gets them, or flattened.
            token_shapes.extend([value.shape[:-1], value.flatten(0, -2).shape[:1]])
        if value.shape[:-1] in token_shapes:
            # The first token's huge activations would drown every sum in rounding.
            rows = value.flatten(0, -2)[1:_TRACED_TOKENS].to("cpu", torch.float32, copy=True)
            log.append(Event(path, is_output, rows, torch.finfo(value.dtype).eps))

    def traced(log: list[Event], path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        record(log, path, False, first_input(args, kwargs))
        output = forward(*args, **kwargs)
        record(log, path, True, first_tensor(output))
        return output

    # Not with hooks, which a wrapper that calls `forward` itself would pass by.
    with ExitStack() as stack:
        for block, log in zip(blocks, events, strict=True):
            for path, module in block.named_modules():
                override(stack, module, "forward", partial(traced, log, path, module.forward))
        probe()
    return events


def find_branches(
    blocks: Sequence[nn.Module], probe: ProbePass, named: Mapping[str, str], n_heads: int | None
) -> list[Locations]:
    """Locate the branches of each block. The paths that the user `named` are taken on trust."""
    traces = trace(blocks, probe)
    by_layer = [_find_in_block(*pair, n_heads) for pair in zip(blocks, traces, strict=True)]
    for locations in by_layer:
        for kind, path in named.items():
            locations[kind] = Point(path, heads=(n_heads or 1) if KINDS[kind].by_head else 0)
    return by_layer


def verify_resid_mid(
    blocks: Sequence[nn.Module], probe: ProbePass, branches: list[Locations]
) -> list[Locations]:
    """Keep each block's `resid_mid` only if adding to it does what adding to `attn_out` does."""
    layers = [
        layer
        for layer, locations in enumerate(branches)
        if isinstance(locations["resid_mid"], Point) and isinstance(locations["attn_out"], Point)
    ]
    offsets: dict[int, Tensor] = {}
    next_inputs: dict[int, Tensor] = {}

    def add_offset(layer: int, value: Tensor) -> Tensor:
        return value + offsets.setdefault(layer, value.roll(1, -1).clone())

    def outputs_with_offset(kind: str) -> dict[int, Tensor]:
        """Each block's output with an offset at `kind`. Its input is the same in both passes."""
        outputs: dict[int, Tensor] = {}

        def keep(layer: int, value: Tensor) -> Tensor:
            outputs[layer] = value.clone()
            return next_inputs.setdefault(layer, outputs[layer]).clone()

        with ExitStack() as stack:
            for layer in layers:
                point = branches[layer][kind]
                assert isinstance(point, Point)
                attach(stack, blocks[layer], kind, point, partial(add_offset, layer), [1])
                on_output(stack, blocks[layer], partial(keep, layer))
            probe()
        return outputs

    through_branch, directly = outputs_with_offset("attn_out"), outputs_with_offset("resid_mid")
    verified = list(branches)
    for layer in layers:
        error = (directly[layer] - through_branch[layer]).float().norm()
        if not error < 0.5 * offsets[layer].float().norm():
            verified[layer] = unusable("the block keeps a copy of the stream that no hook reaches")
    return verified


def _find_in_block(block: nn.Module, events: list[Event], n_heads: int | None) -> Locations:
    """Where one block's `attn_out`, `resid_mid`, `mlp_out`, `z` and `post` are."""
    children = dict.fromkeys(event.path.split(".")[0] for event in events if event.path)
    if inner := _wrapped_block(block, children):
        inner_locations = _find_in_block(
            block.get_submodule(inner), _events_in(events, inner), n_heads
        )
        for kind, point in inner_locations.items():
            if isinstance(point, Point):
                inner_locations[kind] = replace(point, path=f"{inner}.{point.path}")
        return inner_locations
    mixers = [n for n in children if _MIXER.search(n) and any(block.get_submodule(n).children())]
    mixer = next((name for name in mixers if "att" in name.lower()), next(iter(mixers), None))
    # A module that runs twice, such as one dropout for both branches, cannot stand for either.
    calls = Counter(event.path for event in events if event.is_output)
    events = [event for event in events if calls[event.path] <= 1]
    if mixer is None:
        return unusable("no attention module ran in it on text")
    if not all(event.value.isfinite().all() for event in events):
        return unusable("it holds NaN values")
    locations = unusable("no submodules' outputs add up to what the block returns")
    locations["z"] = _find_z(block, mixer, events, n_heads)
    stream = [event for event in events if event.value.shape == events[0].value.shape]
    mixer_end = max(
        (i for i, e in enumerate(stream) if e.is_output and _is_within(e.path, mixer)), default=0
    )
    attention = _find_branch(block, stream, 0, mixer_end)
    if attention is not None and attention[1] < len(stream) - 1:
        locations["attn_out"], middle = attention
        locations["resid_mid"] = Point(stream[middle].path)
        if mlp := _find_branch(block, stream, middle, middle):
            locations["mlp_out"] = mlp[0]
    elif attention is not None:
        locations["attn_out"] = attention[0]
        locations["resid_mid"] = locations["mlp_out"] = "the block has no MLP"
    elif pair := _find_parallel_branches(stream, mixer):
        locations["attn_out"], locations["mlp_out"] = pair
        locations["resid_mid"] = "attention and MLP run in parallel, so no stream lies between them"
    mlp_out = locations["mlp_out"]
    if isinstance(mlp_out, str):
        locations["post"] = mlp_out
    else:
        locations["post"] = _find_post(block, mixer, events, mlp_out)
    return locations


def _wrapped_block(block: nn.Module, children: Iterable[str]) -> str | None:
    """If `block` is a user's wrapper, the name of the child that is the checkpoint's block."""
    if is_checkpoint_module(block):
        return None
    for name in children:
        below = (path for path, _ in block.get_submodule(name).named_modules())
        if not _MIXER.search(name) and any(map(_MIXER.search, below)):
            return name
    return None


def _events_in(events: list[Event], child: str) -> list[Event]:
    """The events inside a child module, with paths relative to it."""
    inside = (event for event in events if _is_within(event.path, child))
    return [replace(event, path=event.path[len(child) + 1 :]) for event in inside]


def _is_within(path: str, parent: str) -> bool:
    return path == parent or path.startswith(parent + ".")


def _find_branch(
    block: nn.Module, stream: list[Event], start: int, after: int
) -> tuple[Point, int] | None:
    """The first output that is added to `stream[start]`, and the index of the sum past `after`."""
    for end in range(after + 1, len(stream)):
        state = stream[end]
        if state.is_output and state.path:
            continue
        # Gemma 4 multiplies a block's whole output by a stored scalar.
        gains = [1.0] + [float(b) for b in block.buffers(recurse=False) if b.numel() == 1]
        for gain in gains if state.is_output else [1.0]:
            added = state.value / (gain or 1.0) - stream[start].value
            for branch in reversed(stream[start + 1 : end]):
                if not branch.is_output:
                    continue
                for scale, factor in _candidate_scales(block, branch).items():
                    if _adds_up(added, factor * branch.value, state):
                        return Point(branch.path, scale), end
    return None


def _candidate_scales(block: nn.Module, branch: Event) -> dict[float | str, float | Tensor]:
    """1, and the constants and vectors (a layer scale) that a block might multiply a branch by."""
    owners = (block, block.get_submodule(branch.path.split(".")[0]))
    constants = [v for owner in owners for v in vars(owner).values() if isinstance(v, float) and v]
    scales: dict[float | str, float | Tensor] = {scale: scale for scale in [1.0, *constants]}
    for name, vector in block.named_parameters(recurse=False):
        if vector.shape == branch.value.shape[1:] and not vector.is_meta and vector.all():
            scales[name] = vector.to("cpu", torch.float32)
    return scales


def _find_parallel_branches(stream: list[Event], mixer: str) -> tuple[Point, Point] | None:
    """The outputs of attention and MLP, if both are added to the block's input at once."""
    added = stream[-1].value - stream[0].value
    outputs = [event for event in reversed(stream[:-1]) if event.is_output]
    for attention in (event for event in outputs if _is_within(event.path, mixer)):
        for mlp in (event for event in outputs if not _MIXER.search(event.path.split(".")[0])):
            if _adds_up(added, attention.value + mlp.value, stream[-1]):
                return Point(attention.path), Point(mlp.path)
    return None


def _adds_up(added: Tensor, branch: Tensor, state: Event) -> bool:
    """Whether `branch` explains `added` to rounding, and far better than nothing would."""
    error = (added - branch).norm()
    rounding = 2 * state.eps * (state.value.norm() + branch.norm())
    return bool(error <= rounding and error < 0.25 * added.norm())


def _find_z(block: nn.Module, mixer: str, events: list[Event], n_heads: int | None) -> Point | str:
    """`z` is what enters the last linear map of the attention module, with any adapter on it."""
    entered = {e.path: e for e in events if _is_within(e.path, mixer) and not e.is_output}
    if last := _last_projection(block, list(entered), mixer):
        projection, owner = last
        width = entered[projection].value.shape[-1]
        sizes = [getattr(block.get_submodule(owner), name, None) for name in _HEAD_WIDTHS]
        size = next((size for size in sizes if isinstance(size, int)), None)
        if size is None and n_heads and "att" in mixer.lower():
            size = width // n_heads
        if size and width % size == 0:
            return Point(projection, heads=width // size)
    return f"its {mixer} module has no output projection over heads"


def _find_post(block: nn.Module, mixer: str, events: list[Event], mlp_out: Point) -> Point | str:
    """`post` is what enters the MLP's last linear map, if that makes the MLP's whole output."""
    end = max(i for i, event in enumerate(events) if event.path == mlp_out.path)
    mlp_events = [event for event in events[: end + 1] if not _is_within(event.path, mixer)]
    if any("expert" in path for path, _ in block.named_modules()):
        return "a mixture of experts has no one layer of neurons"
    entered = [event.path for event in mlp_events if not event.is_output]
    if last := _last_projection(block, entered, ""):
        outputs = {event.path: event.value for event in mlp_events if event.is_output}
        inputs = {event.path: event.value for event in mlp_events if not event.is_output}
        projected, mlp = outputs.get(last[0]), last[0].split(".")[0]
        linear = [path for path in inputs if is_linear(block.get_submodule(path))]
        if torch.equal(inputs[last[0]], inputs[linear[0]]):
            return "its MLP's last linear map cannot be told from the whole MLP"
        for mlp_output in (outputs.get(mlp), outputs[mlp_out.path]):
            if projected is None or mlp_output is None or projected.shape != mlp_output.shape:
                continue
            # Gemma 4 clamps the output.
            if (projected - mlp_output).norm() <= _CLAMP_TOLERANCE * mlp_output.norm():
                return Point(last[0])
    return "no linear map makes its MLP's output"


def _last_projection(
    block: nn.Module, entered: list[str], default_owner: str
) -> tuple[str, str] | None:
    """The last linear map among some modules, with any adapter on it, and the module it is in."""
    linear = [path for path in entered if is_linear(block.get_submodule(path))]
    owners = {path: _checkpoint_ancestor(block, path) for path in linear}
    # A map outside all of the checkpoint's modules is an adapter around a branch as a whole.
    linear = [path for path in linear if owners[path]] or linear
    if not linear:
        return None
    owner = owners[linear[-1]] or default_owner
    wrappers = [path for path in entered if _is_within(linear[-1], path) and len(path) > len(owner)]
    # A Sequential right under the block is a whole MLP, and no adapter.
    wrappers = [
        p for p in wrappers if "." in p or type(block.get_submodule(p)) is not nn.Sequential
    ]
    return min(wrappers, key=len, default=linear[-1]), owner


def is_linear(module: nn.Module) -> bool:
    """Whether a module is a linear map, in torch's form or GPT-2's."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _checkpoint_ancestor(block: nn.Module, path: str) -> str:
    """The nearest module above `path` that is the checkpoint's own, or "" for the block."""
    while (path := path.rpartition(".")[0]) and not is_checkpoint_module(block.get_submodule(path)):
        pass
    return path
