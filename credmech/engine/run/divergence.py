"""KL(p ‖ q) = Σ p (log p − log q), between two next-token distributions."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.model.text.encoded import Encoded
from credmech.readouts.reductions import Logits, Reduce
from credmech.transfers import float64_device, upload

_ROWS = 16
"""How many distributions are held in float64 at a time."""


@dataclass(frozen=True, eq=False)
class Divergence(Reduce):
    """Asks for the KL from `reference`, unedited. `DeferredHead` adds that row, and takes it.

    `reads` are the reference's positions, for a KL over several.
    """

    digest_tag = "Divergence"

    reference: Encoded
    reads: tuple[int, ...] = ()

    def content(self) -> object:
        """For a digest, in which the default does not show."""
        return (self.reference, self.reads) if self.reads else self.reference


@dataclass(frozen=True, eq=False)
class DivergenceFrom(Reduce):
    """The KL from logits that are known, one row of them for each read."""

    reference: Logits

    def alone(self, logits: Logits, reads: slice) -> Float[Tensor, "read 1"]:
        return kl(upload(self.reference[reads], logits.device), logits)[:, None]


def kl(p: Float[Tensor, "n vocab"], q: Logits) -> Float[Tensor, " read"]:
    """From the logits of each q and of its p, or of one p for all.

    The terms are as large as the logits' changes, and their sum as their square. So fp32 would
    leave a KL under 1e-6 no digit, and it is taken in float64.
    """
    device = float64_device(q.device)

    def log_probs(logits: Logits) -> Tensor:
        return logits.to(device).log_softmax(-1, dtype=torch.float64)

    chunks = []
    for start in range(0, len(q), _ROWS):
        if not start or len(p) > 1:
            log_p = log_probs(p[start : start + _ROWS])
            weights = log_p.exp()
        change = log_probs(q[start : start + _ROWS]).neg_().add_(log_p)
        # A model may rule tokens out with −inf, and 0 log 0 is 0.
        chunks.append(change.mul_(weights).masked_fill_(weights == 0, 0).sum(-1))
    return torch.cat(chunks).clamp(min=0).float()
