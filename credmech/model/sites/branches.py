"""Find what attention and the MLP add to the stream, from the numbers of one short pass.

Names mislead here: OLMo and Gemma normalise a branch after its module, Granite scales it, Bloom
adds the stream inside it. So a branch is whichever tensor makes the block's sum come out.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from credmech.model.hooks.opaque import is_own
from credmech.model.hooks.torch_hooks import first_input, first_tensor, override

_MIXER = re.compile(r"att|mixer|mamba|conv|temporal|recurrent", re.IGNORECASE)
_HEAD_WIDTHS = ("head_v_dim", "v_head_dim", "head_dim", "head_size", "attention_head_size")
_CLAMPED = 0.05
"""How much of an MLP's output may differ from that of its last linear map."""
_ROWS = 8
"""How many tokens of a pass are kept."""


@dataclass(frozen=True)
class Columns:
    """Some heads' columns in a projection's output: `size` of them in every `stride`."""

    start: int
    stride: int
    heads: int
    size: int

    def of(self, value: Float[Tensor, "*tokens width"]) -> Float[Tensor, "*tokens head d_head"]:
        """A view of them."""
        return value[..., self.start :].unfold(-1, self.size, self.stride)[..., : self.heads, :]


@dataclass(frozen=True)
class Point:
    """A submodule's path in its block, and what turns its tensor into the site's.

    `scale` is a number, or the name of a vector in the block that a branch is multiplied by.
    """

    path: str
    scale: float | str = 1.0
    heads: int = 0
    columns: Columns | None = None


Branches = dict[str, Point | str]
"""For each kind of site inside a block: where it is, or why it cannot be right."""


@dataclass(frozen=True)
class Event:
    """A tensor that went into or came out of a submodule. A block's own path is empty."""

    path: str
    is_output: bool
    value: Float[Tensor, "position width"]
    eps: float


def trace(blocks: Sequence[nn.Module], run: Callable[[], Any]) -> list[list[Event]]:
    """Every per-token tensor that enters or leaves a submodule, in order, for each block."""
    events: list[list[Event]] = [[] for _ in blocks]
    tokens: list[torch.Size] = []

    def note(log: list[Event], path: str, is_output: bool, value: Any) -> None:
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return
        if not tokens:  # As the first block gets them, or flattened.
            tokens.extend([value.shape[:-1], value.flatten(0, -2).shape[:1]])
        if value.shape[:-1] in tokens:
            # The first token's huge activations would drown every sum in rounding.
            rows = value.flatten(0, -2)[1:_ROWS].to("cpu", torch.float32, copy=True)
            log.append(Event(path, is_output, rows, torch.finfo(value.dtype).eps))

    def traced(log: list[Event], path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        note(log, path, False, first_input(args, kwargs))
        output = forward(*args, **kwargs)
        note(log, path, True, first_tensor(output))
        return output

    # Not with hooks, which a wrapper that calls `forward` itself would pass by.
    with ExitStack() as stack:
        for block, log in zip(blocks, events, strict=True):
            for path, module in block.named_modules():
                override(stack, module, "forward", partial(traced, log, path, module.forward))
        run()
    return events


def find_branches(block: nn.Module, events: list[Event], n_heads: int | None) -> Branches:
    """Where one block's `attn_out`, `resid_mid`, `mlp_out`, `z` and `post` are."""
    kinds = ("z", "attn_out", "resid_mid", "post", "mlp_out")
    ran = dict.fromkeys(event.path.split(".")[0] for event in events if event.path)
    if inner := _wrapped_block(block, ran):
        within = find_branches(block.get_submodule(inner), _inside(events, inner), n_heads)
        return {
            kind: replace(point, path=f"{inner}.{point.path}")
            if isinstance(point, Point)
            else point
            for kind, point in within.items()
        }
    mixers = [n for n in ran if _MIXER.search(n) and any(block.get_submodule(n).children())]
    mixer = next((name for name in mixers if "att" in name.lower()), next(iter(mixers), None))
    # A module that runs twice, such as one dropout for both branches, cannot stand for either.
    calls = Counter(event.path for event in events if event.is_output)
    events = [event for event in events if calls[event.path] <= 1]
    if mixer is None or not all(event.value.isfinite().all() for event in events):
        why = "it holds NaN values" if mixer else "no attention module ran in it on text"
        return dict.fromkeys(kinds, why)
    no_sum = "no submodules' outputs add up to what the block returns"
    found: Branches = dict.fromkeys(kinds, no_sum)
    found["z"] = _heads(block, mixer, events, n_heads)
    stream = [event for event in events if event.value.shape == events[0].value.shape]
    after = max(
        (i for i, e in enumerate(stream) if e.is_output and _within(e.path, mixer)), default=0
    )
    attention = _addition(block, stream, 0, after)
    if attention is not None and attention[1] < len(stream) - 1:
        found["attn_out"], middle = attention
        found["resid_mid"] = Point(stream[middle].path)
        if mlp := _addition(block, stream, middle, middle):
            found["mlp_out"] = mlp[0]
    elif attention is not None:
        found["attn_out"] = attention[0]
        found["resid_mid"] = found["mlp_out"] = "the block has no MLP"
    elif pair := _parallel(stream, mixer):
        found["attn_out"], found["mlp_out"] = pair
        found["resid_mid"] = "attention and MLP run in parallel, so no stream lies between them"
    mlp_out = found["mlp_out"]
    found["post"] = mlp_out if isinstance(mlp_out, str) else _neurons(block, mixer, events, mlp_out)
    return found


def _wrapped_block(block: nn.Module, children: Iterable[str]) -> str | None:
    """In a user's wrapper, the child that holds the checkpoint's block: attention lies within."""
    if is_own(block):
        return None
    for name in children:
        below = (path for path, _ in block.get_submodule(name).named_modules())
        if not _MIXER.search(name) and any(map(_MIXER.search, below)):
            return name
    return None


def _inside(events: list[Event], child: str) -> list[Event]:
    """The events as a child sees them."""
    inside = (event for event in events if _within(event.path, child))
    return [replace(event, path=event.path[len(child) + 1 :]) for event in inside]


def _within(path: str, parent: str) -> bool:
    return path == parent or path.startswith(parent + ".")


def _addition(
    block: nn.Module, stream: list[Event], start: int, after: int
) -> tuple[Point, int] | None:
    """The first later state that is `stream[start]` plus a submodule's output, and that output."""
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
                for scale, factor in _scales(block, branch).items():
                    if _adds_up(added, factor * branch.value, state):
                        return Point(branch.path, scale), end
    return None


def _scales(block: nn.Module, branch: Event) -> dict[float | str, float | Tensor]:
    """1, and the constants and vectors (a layer scale) that a block might multiply a branch by."""
    owners = (block, block.get_submodule(branch.path.split(".")[0]))
    constants = [v for owner in owners for v in vars(owner).values() if isinstance(v, float) and v]
    scales: dict[float | str, float | Tensor] = {each: each for each in [1.0, *constants]}
    for name, vector in block.named_parameters(recurse=False):
        if vector.shape == branch.value.shape[1:] and not vector.is_meta and vector.all():
            scales[name] = vector.to("cpu", torch.float32)
    return scales


def _parallel(stream: list[Event], mixer: str) -> tuple[Point, Point] | None:
    added = stream[-1].value - stream[0].value
    outputs = [event for event in reversed(stream[:-1]) if event.is_output]
    for attention in (event for event in outputs if _within(event.path, mixer)):
        for mlp in (event for event in outputs if not _MIXER.search(event.path.split(".")[0])):
            if _adds_up(added, attention.value + mlp.value, stream[-1]):
                return Point(attention.path), Point(mlp.path)
    return None


def _adds_up(added: Tensor, branch: Tensor, state: Event) -> bool:
    """Whether `branch` explains `added` to rounding, and far better than nothing would."""
    error = (added - branch).norm()
    rounding = 2 * state.eps * (state.value.norm() + branch.norm())
    return bool(error <= rounding and error < 0.25 * added.norm())


def _heads(block: nn.Module, mixer: str, events: list[Event], n_heads: int | None) -> Point | str:
    """`z` is what enters the last linear map of the attention module, with any adapter on it."""
    entered = {e.path: e for e in events if _within(e.path, mixer) and not e.is_output}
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


def _neurons(block: nn.Module, mixer: str, events: list[Event], mlp_out: Point) -> Point | str:
    """`post` is what enters the MLP's last linear map, if that makes the MLP's whole output."""
    end = max(i for i, event in enumerate(events) if event.path == mlp_out.path)
    own = [event for event in events[: end + 1] if not _within(event.path, mixer)]
    if any("expert" in path for path, _ in block.named_modules()):
        return "a mixture of experts has no one layer of neurons"
    if last := _last_projection(block, [event.path for event in own if not event.is_output], ""):
        outputs = {event.path: event.value for event in own if event.is_output}
        inputs = {event.path: event.value for event in own if not event.is_output}
        made, mlp = outputs.get(last[0]), last[0].split(".")[0]
        linear = [path for path in inputs if is_linear(block.get_submodule(path))]
        if torch.equal(inputs[last[0]], inputs[linear[0]]):
            return "its MLP's last linear map cannot be told from the whole MLP"
        for whole in (outputs.get(mlp), outputs[mlp_out.path]):
            if made is None or whole is None or made.shape != whole.shape:
                continue
            if (made - whole).norm() <= _CLAMPED * whole.norm():  # Gemma 4 clamps the output.
                return Point(last[0])
    return "no linear map makes its MLP's output"


def _last_projection(block: nn.Module, entered: list[str], top: str) -> tuple[str, str] | None:
    """The last linear map among some modules, with any adapter on it, and the module it is in."""
    linear = [path for path in entered if is_linear(block.get_submodule(path))]
    owners = {path: _own_ancestor(block, path) for path in linear}
    # A map outside all of the checkpoint's modules is an adapter around a branch as a whole.
    linear = [path for path in linear if owners[path]] or linear
    if not linear:
        return None
    owner = owners[linear[-1]] or top
    around = [path for path in entered if _within(linear[-1], path) and len(path) > len(owner)]
    # A Sequential right under the block is a whole MLP, and no adapter.
    around = [p for p in around if "." in p or type(block.get_submodule(p)) is not nn.Sequential]
    return min(around, key=len, default=linear[-1]), owner


def is_linear(module: nn.Module) -> bool:
    """Whether a module is a linear map, in torch's form or GPT-2's."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _own_ancestor(block: nn.Module, path: str) -> str:
    """The nearest module above `path` that is the checkpoint's own, or "" for the block."""
    while (path := path.rpartition(".")[0]) and not is_own(block.get_submodule(path)):
        pass
    return path
