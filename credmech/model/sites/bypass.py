"""Hook the stream around a block that a pass may skip, as Mllama skips cross-attention on text.

Such a block leaves the stream unchanged. If it does not run, the hooks on its input and output act
on the input of the next module that does.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from credmech.model.hooks.torch_hooks import Change, Mark, marks_on, on_call, on_input, on_output
from credmech.model.sites.points import ProbePass
from credmech.sites import Site


@dataclass(eq=False)
class _Bypass(Mark):
    site: Site
    change: Change
    block_ran: bool = False


def find_successors(
    decoder: nn.Module, blocks: Sequence[nn.Module], probe: ProbePass
) -> dict[int, nn.Module]:
    """For each block that `probe` leaves out, the next block that runs, or the final norm."""
    called: list[nn.Module] = []
    with ExitStack() as stack:
        for module in (*decoder.children(), *blocks):
            on_call(stack, module, lambda module, *_: called.append(module))
        probe()
    stream = [*blocks, called[-1]]
    return {
        layer: next(module for module in stream[layer:] if module in called)
        for layer, block in enumerate(blocks)
        if block not in called
    }


def on_bypass(
    stack: ExitStack, block: nn.Module, successor: nn.Module, site: Site, change: Change
) -> None:
    """In the passes that leave `block` out, pass its successor's input through `change`."""
    bypass = _Bypass(site, change)

    def note_run(stream: Any) -> Any:
        bypass.block_ran = True
        return stream

    on_output(stack, block, note_run)
    stack.enter_context(successor.register_forward_pre_hook(bypass))
    on_input(stack, successor, partial(_apply_all, successor, bypass), first=True)


def _apply_all(successor: nn.Module, caller: _Bypass, stream: Tensor) -> Tensor:
    """The first bypass on a module applies all of them, in the order of their sites."""
    bypasses = marks_on(successor, _Bypass)
    if caller is bypasses[0]:
        for bypass in sorted(bypasses, key=lambda bypass: bypass.site.order):
            stream = stream if bypass.block_ran else bypass.change(stream)
            bypass.block_ran = False
    return stream
