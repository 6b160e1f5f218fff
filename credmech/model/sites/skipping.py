"""Start a pass at a later block, and find the blocks at which that is exact."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from credmech.model.hooks.torch_hooks import Stop, first_tensor, on_output, override

Stream = Float[Tensor, "batch position d_model"]


class Skipping:
    """What one short pass tells of a model's blocks. `probe` runs it, until any `Stop`."""

    def __init__(self, blocks: Sequence[nn.Module], probe: Callable[[], object]) -> None:
        self.blocks = blocks
        self._probe = probe
        self.outputs: dict[int, Stream] = {}
        self._tuple_lengths: dict[int, int | None] = {}
        with ExitStack() as stack:
            for layer, block in enumerate(blocks):
                stack.enter_context(block.register_forward_hook(partial(self._keep, layer)))
            probe()

    @property
    def last_output(self) -> Stream:
        """What the last block that ran put out."""
        return self.outputs[max(self.outputs)]

    def start_at(self, stack: ExitStack, layer: int, below: Stream) -> None:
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
        last = max((layer for layer in layers if not self._is_exact(layer, layer)), default=0)
        found = [layer for layer in layers if layer > last or self._is_exact(layer, last)]
        return (0, *found, len(self.blocks))

    def _keep(self, layer: int, module: nn.Module, args: Any, output: Any) -> None:
        self._tuple_lengths[layer] = None if isinstance(output, Tensor) else len(output)
        self.outputs[layer] = first_tensor(output).clone()

    def _is_exact(self, first: int, last: int) -> bool:
        """Whether the blocks from `first` to `last` give the same without those under them."""
        seen = []

        def keep(value: Stream) -> Stream:
            seen.append(value)
            raise Stop

        # Whatever a skipped block failed to provide, it was needed.
        with ExitStack() as stack, suppress(Exception):
            below = max(layer for layer in self.outputs if layer < first)
            self.start_at(stack, first, self.outputs[below].clone())
            on_output(stack, self.blocks[last], keep)
            self._probe()
        whole = self.outputs[last]
        rounding = 8 * torch.finfo(whole.dtype).eps * whole.float().norm(dim=-1)
        return bool(seen) and bool(((seen[0] - whole).float().norm(dim=-1) <= rounding).all())
