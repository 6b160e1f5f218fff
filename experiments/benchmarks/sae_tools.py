"""One training step of a TopK SAE in credmech, SAELens and EleutherAI's sparsify.

Every tool starts from the same weights, with expansion 8, k=32 and k_aux = d/2. A step is all that
its own training loop does with a batch: scaling, forward, backward, optimiser, decoder norms, the
dead-latent counters and reading the loss. Before it, the counters are set to a given dead mask.

The dense products are in bf16 on a GPU that has it, and in fp32 elsewhere. Weights are fp32.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from credmech.sae.training.gradients import SAEWeights
from credmech.sae.training.trainer import Trainer

K, EXPANSION, AUX_WEIGHT, LONG_AGO = 32, 8, 1 / 32, 10**9
Batch = Float[Tensor, "batch d_in"]
Dead = Bool[Tensor, " d_sae"]
Decoder = Float[Tensor, "d_sae d_in"]


class Tool(NamedTuple):
    """`step` returns a row's mean squared error plus weighted AuxK; `weights` those of now."""

    step: Callable[[Batch, Dead], float]
    weights: Callable[[], SAEWeights]


def first_decoder(d: int, device: str) -> Decoder:
    """Random unit rows. The encoder starts as the same, and the biases as 0."""
    return torch.nn.functional.normalize(torch.randn(EXPANSION * d, d, device=device))


def in_bf16(W_dec: Decoder) -> bool:
    return W_dec.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)


def learning_rate(W_dec: Decoder) -> float:
    """A hundredth of the size of a unit row's numbers."""
    return 0.01 * W_dec.shape[1] ** -0.5


def credmech(W_dec: Decoder, batch: int) -> Tool:
    d_sae, d = W_dec.shape
    weights = SAEWeights(W_dec.clone(), W_dec.clone(), W_dec.new_zeros(d_sae), W_dec.new_zeros(d))
    trainer = Trainer(weights, k=K, dead_after=LONG_AGO, aux_weight=AUX_WEIGHT)
    mean, lr = W_dec.new_zeros(d), learning_rate(W_dec)

    def step(x: Batch, dead: Dead) -> float:
        trainer.idle.copy_(dead * LONG_AGO)
        centred = x - mean
        row_weights = (1e4 / centred.norm(dim=1)).clamp(max=1).square()
        return float(trainer.step(centred.mul_(1.0), row_weights, lr))

    return Tool(step, lambda: trainer.weights)


def saelens(W_dec: Decoder, batch: int) -> Tool:
    """`SAETrainer.step`. Its docs advise sparse activations only for fp32 without autocast."""
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    (d_sae, d), device, lr = W_dec.shape, str(W_dec.device), learning_rate(W_dec)
    sae = TopKTrainingSAE(
        TopKTrainingSAEConfig(d, d_sae, k=K, aux_loss_coefficient=AUX_WEIGHT, device=device)
    )
    sae.load_state_dict({"W_enc": W_dec.T, "W_dec": W_dec}, strict=False)
    config = SAETrainerConfig(LONG_AGO, batch, lr, lr, device=device, autocast=in_bf16(W_dec))
    trainer = SAETrainer(config, sae, iter(()))

    def step(x: Batch, dead: Dead) -> float:
        trainer.n_forward_passes_since_fired.copy_(dead * LONG_AGO)
        return trainer.step(x).loss.item()

    def weights() -> SAEWeights:
        norms = sae.W_dec.norm(dim=1, keepdim=True)
        return SAEWeights(
            sae.W_enc.T * norms, sae.W_dec / norms, sae.b_enc * norms[:, 0], sae.b_dec
        )

    return Tool(step, weights)


def sparsify(W_dec: Decoder, batch: int, adam: bool = False, triton: bool = True) -> Tool:
    """The body of sparsify's `Trainer.fit`, which cannot be called without a language model."""
    from schedulefree import ScheduleFreeWrapper
    from sparsify import SparseCoder, SparseCoderConfig, sparse_coder, utils
    from sparsify.sign_sgd import SignSGD

    # It picks its decoder on import, and takes Triton's even where there is no GPU.
    sparse_coder.decoder_impl = (
        utils.triton_decode if triton and W_dec.is_cuda else utils.eager_decode
    )
    config = SparseCoderConfig(expansion_factor=EXPANSION, k=K)
    sae, lr = SparseCoder(W_dec.shape[1], config, W_dec.device), learning_rate(W_dec)
    sae.load_state_dict({"encoder.weight": W_dec, "W_dec": W_dec}, strict=False)
    # Its `forward` is wrapped in bf16 autocast even on a card that only emulates bf16, slowly.
    forward = sae if in_bf16(W_dec) else partial(SparseCoder.forward.__wrapped__, sae)
    if adam:
        optimizer = torch.optim.Adam(sae.parameters(), lr=lr, fused=W_dec.is_cuda)
    else:
        optimizer = ScheduleFreeWrapper(SignSGD(sae.parameters(), lr=lr), momentum=0.95)
        optimizer.train()
    idle = W_dec.new_zeros(len(W_dec), dtype=torch.long)

    def step(x: Batch, dead: Dead) -> float:
        sae.set_decoder_norm_to_unit_norm()
        variance = (x - x.mean(0)).pow(2).sum()
        out = forward(x, dead_mask=dead, total_variance=variance)
        loss = out.fvu + AUX_WEIGHT * out.auxk_loss
        loss.backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        optimizer.step()
        optimizer.zero_grad()
        idle.add_(batch)[out.latent_indices.flatten()] = 0
        return float(loss.detach() * variance) / batch

    return Tool(
        step, lambda: SAEWeights(sae.encoder.weight, sae.W_dec, sae.encoder.bias, sae.b_dec)
    )
