"""Start a pass at a later block, and find the blocks at which that is exact."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from credmech.model.hooks.torch_hooks import Stop, first_tensor, on_output, override
from credmech.model.sites.points import ProbePass

BlockOutput = Float[Tensor, "batch position d_model"]


class Skipping:
    """Skips a model's lower blocks. One short pass shows the form of each block's output."""

    def __init__(self, blocks: Sequence[nn.Module], probe: ProbePass) -> None:
        self.blocks = blocks
        self._probe = probe
        self.outputs: dict[int, BlockOutput] = {}
        self._tuple_lengths: dict[int, int | None] = {}
        with ExitStack() as stack:
            for layer, block in enumerate(blocks):
                stack.enter_context(block.register_forward_hook(partial(self._keep, layer)))
            probe()

    @property
    def last_output(self) -> BlockOutput:
        """The output of the last block that ran."""
        return self.outputs[max(self.outputs)]

    def start_at(self, stack: ExitStack, layer: int, below: BlockOutput) -> None:
        """Skip the blocks under `layer`, and have the last of them put out `below`.

        The decoder's own loop still runs, with its masks and whatever it adds between blocks.
        """
        # What it adds may be written in place, and must not reach `below`.
        ignored = below.clone()
        for index in range(layer):
            length = self._tuple_lengths.get(index)
            state = ignored if index < layer - 1 else below
            output = state if length is None else (state, *[None] * (length - 1))
            override(stack, self.blocks[index], "forward", lambda *_, out=output, **__: out)

    def find_starts(self) -> tuple[int, ...]:
        """The layers at which a pass can begin, since later blocks need only the stream.

        Blocks that borrow a lower block's keys and values, for example, rule some out.
        """
        layers = sorted(self.outputs)[1:]
        inexact = max((layer for layer in layers if not self._is_exact(layer, layer)), default=0)
        starts = [layer for layer in layers if layer > inexact or self._is_exact(layer, inexact)]
        return (0, *starts, len(self.blocks))

    def _keep(self, layer: int, module: nn.Module, args: Any, output: Any) -> None:
        self._tuple_lengths[layer] = None if isinstance(output, Tensor) else len(output)
        self.outputs[layer] = first_tensor(output).clone()

    def _is_exact(self, first: int, last: int) -> bool:
        """Whether blocks `first` to `last` give the same output when those below are skipped."""
        outputs = []

        def keep(value: BlockOutput) -> BlockOutput:
            outputs.append(value)
            raise Stop

        # Any error means that a later block needs something from a skipped one.
        with ExitStack() as stack, suppress(Exception):
            below = max(layer for layer in self.outputs if layer < first)
            self.start_at(stack, first, self.outputs[below].clone())
            on_output(stack, self.blocks[last], keep)
            self._probe()
        expected = self.outputs[last]
        rounding = 8 * torch.finfo(expected.dtype).eps * expected.float().norm(dim=-1)
        if not outputs:
            return False
        return bool(((outputs[0] - expected).float().norm(dim=-1) <= rounding).all())
