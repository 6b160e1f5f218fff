"""The KL divergence between two models' next-token distributions.

At a few positions, logits are read as usual, in batches of prompts. For more, each model gives the
output of its last block, and those are unembedded a chunk at a time. Where that is not exact, as
under a user's hooks, each chunk of positions takes a pass.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.arguments import as_flag
from credmech.engine.jobs import OtherRow
from credmech.engine.noise_floor import NoiseFloor
from credmech.engine.relatives import Relatives
from credmech.engine.rows import Job, Row, Tap
from credmech.engine.run.divergence import DivergenceFrom, kl
from credmech.engine.run.head import States, can_unembed, unembed
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.positions import require_reply_if_named
from credmech.readouts import KL
from credmech.readouts.readings import MeanReading
from credmech.readouts.reductions import Logits, WholeLogits
from credmech.sites import Site

_FEW_POSITIONS = 16
_CHUNK_BYTES = 2**26
"""The most that one chunk of one model's logits takes."""


class ModelDivergence:
    """Jobs for KL(model ‖ other), in a `Work` that has both models."""

    def __init__(self, relatives: Relatives, readout: KL, floor: NoiseFloor, reuse: bool) -> None:
        relatives.require_same_vocabulary()
        self._models = relatives.model, relatives.other
        self._at, self._floor, self._reuse = readout.at, floor, as_flag(reuse, "reuse")
        self._logit_bytes = 4 * relatives.model.anatomy.config.vocab_size
        self._chunk_size = max(_FEW_POSITIONS, _CHUNK_BYTES // self._logit_bytes)

    def held_bytes(self, prompt: Encoded) -> int:
        """About how much of `model`'s logits a job holds while it waits for its rows."""
        count = len(self._positions(prompt))
        return 0 if self._uses_states(count) else min(count, self._chunk_size) * self._logit_bytes

    def measure(self, prompt: Encoded, other_prompt: Encoded) -> Job[float]:
        """The mean KL between `model` on one prompt and `other` on another, position by position.

        They must have equally many at the readout's `at`.
        """
        reads, other_reads = self._positions(prompt), self._positions(other_prompt)
        by_states = self._uses_states(len(reads))
        if by_states:
            site, other_site = map(_last_site, self._models)
            ours, theirs = yield [
                Row(prompt, taps=[Tap(site, reads)]),
                OtherRow(other_prompt, taps=[Tap(other_site, other_reads)]),
            ]
        chunks = []
        for start in range(0, len(reads), self._chunk_size):
            chunk = slice(start, start + self._chunk_size)
            if by_states:
                logits = _unembedded(self._models[0], ours.taps[0][chunk])
                other_logits = _unembedded(self._models[1], theirs.taps[0][chunk])
                chunks.append(kl(logits.to(other_logits.device), other_logits).cpu())
            else:
                (outcome,) = yield [Row(prompt, reads=reads[chunk], reduce=WholeLogits())]
                logits = outcome.value
                row = OtherRow(
                    other_prompt, reads=other_reads[chunk], reduce=DivergenceFrom(logits)
                )
                chunks.append((yield [row])[0].value[:, 0])
        if (mean := torch.cat(chunks).mean()).isnan():
            raise CredmechError(f"NaN or infinite logits for {prompt.label}.")
        self._update_noise_floor(other_prompt, other_reads[chunk], logits, chunks[-1])
        return float(mean)

    def _update_noise_floor(
        self, prompt: Encoded, reads: Sequence[int], logits: Logits, values: Float[Tensor, " read"]
    ) -> None:
        """The last few positions stand for all."""
        last = slice(-_FEW_POSITIONS, None)
        reduce = DivergenceFrom(logits[last].clone())
        reading = MeanReading.over(reads[last], reduce)
        row = OtherRow(prompt, reads=reads[last], reduce=reduce)
        self._floor.add_scores([reading], values[last].mean()[None], lambda _: [row])

    def _positions(self, prompt: Encoded) -> Sequence[int]:
        require_reply_if_named(self._at, prompt)
        return prompt.positions(self._at)

    def _uses_states(self, n_positions: int) -> bool:
        return self._reuse and n_positions > _FEW_POSITIONS and self._can_unembed

    @cached_property
    def _can_unembed(self) -> bool:
        for model in self._models:
            with model.anatomy.locked():
                if model.opaque() or not can_unembed(model):
                    return False
        return True


def _last_site(model: Model) -> Site:
    return Site("resid_post", model.n_layers - 1)


def _unembedded(model: Model, states: States) -> Logits:
    with model.anatomy.locked():
        return unembed(model, states)
