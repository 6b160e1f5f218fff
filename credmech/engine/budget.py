"""How much work goes into one forward pass."""

from dataclasses import dataclass, replace

from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.devices import memory_of


@dataclass(frozen=True)
class Budget:
    """Limits for one pass. They shape speed and memory, never a result.

    Args:
        rows: The most sequences.
        tokens: The most tokens, padding included. One sequence always fits.
        bytes: The most for copies of a KV cache.
        overhead: What starting a pass costs, in tokens: it reads all weights even for one.
    """

    rows: int
    tokens: int
    bytes: int
    overhead: int

    @classmethod
    def of(cls, model: Model, batch_size: int | None) -> "Budget":
        """Limits that suit the model's device."""
        if batch_size is not None and batch_size < 1:
            raise CredmechError(f"batch_size must be at least 1, not {batch_size}.")
        if model.device.type != "cuda":
            return cls(batch_size or 512, 2048, 2**28, 40)
        devices = {p.device for p in model.anatomy.blocks.parameters() if p.is_cuda} | {
            model.device
        }
        spare = min(memory_of(device).free for device in devices) // 6
        per_token = 3 * model.n_layers * model.d_model * model.dtype.itemsize
        return cls(batch_size or 4096, max(512, min(32768, spare // per_token)), spare, 1024)

    @property
    def logit_bytes(self) -> int:
        """The most for logits at a time. Reducing them takes a few copies."""
        return self.bytes // 4

    def halved(self) -> "Budget":
        """The limits to go on with after running out of memory."""
        rows, tokens = max(1, self.rows // 2), max(1, self.tokens // 2)
        return replace(self, rows=rows, tokens=tokens, bytes=self.bytes // 2)
