"""How much work goes into one forward pass."""

import math
from dataclasses import dataclass, replace

from credmech.model.core import Model
from credmech.model.devices import memory_of
from credmech.model.hooks.walk import all_weights
from credmech.store import processes

_CPU_BYTES = 2**28
_BACKWARD_MEMORY = 8
"""About how many times more memory a token takes in a pass with gradients, or in a circuit's."""
_WEIGHTS_A_BLOCK = 16
"""About how many times d_model² a block has."""
_HOOK_COST = 2**26
"""About the multiplications that a CPU does in the time that it takes to hook a block's layers."""


@dataclass(frozen=True)
class Budget:
    """Limits for one pass. They shape speed and memory, never a result.

    Args:
        rows: The most sequences.
        tokens: The most tokens, padding included. One sequence always fits.
        bytes: The most for copies of a KV cache.
        overhead: What starting a pass costs, in tokens: it reads all weights even for one.
        least_saving: The fewest tokens that a block must skip for `Shortcut.DISTINCT` to pay.
    """

    rows: int
    tokens: int
    bytes: int
    overhead: int
    least_saving: float = math.inf

    @classmethod
    def of(cls, model: Model, batch_size: int | None) -> "Budget":
        """Limits that suit the model's device."""
        if model.device.type != "cuda":
            # A wide model has a large KV cache, and loses most by small batches.
            weights = _WEIGHTS_A_BLOCK * model.d_model**2
            room = max(_CPU_BYTES, model.n_layers * weights * model.dtype.itemsize // 3)
            room = min(room, max(_CPU_BYTES, _least(model, memory_of(model.device).total) // 16))
            return cls(batch_size or 512, 2048, room, 40, _HOOK_COST / weights)
        in_blocks = all_weights(model.anatomy.blocks)
        devices = {model.device, *(weight.device for weight in in_blocks if weight.is_cuda)}
        spare = _least(model, min(memory_of(device).free for device in devices)) // 6
        per_token = 3 * model.n_layers * model.d_model * model.dtype.itemsize
        tokens = max(512, min(32768, spare // per_token))
        return cls(batch_size or 4096, tokens, spare, 1024, 1024)

    @property
    def logit_bytes(self) -> int:
        """The most for logits at a time. Reducing them takes a few copies."""
        return self.bytes // 4

    def with_gradients(self) -> "Budget":
        """The limits for passes that keep their activations."""
        return replace(self, tokens=self.tokens // _BACKWARD_MEMORY)

    def halved(self) -> "Budget":
        """The limits to go on with after running out of memory."""
        rows, tokens = max(1, self.rows // 2), max(1, self.tokens // 2)
        return replace(self, rows=rows, tokens=tokens, bytes=self.bytes // 2)


def _least(model: Model, size: int) -> int:
    """The processes that share a model must make the same batches."""
    return min(processes.gather("sizing a batch", size)) if model.anatomy.shards else size
