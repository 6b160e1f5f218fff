"""One optimiser step of a TopK SAE, and the state that carries over to the next."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.optim.adam import adam

from credmech.sae.training.gradients import SAEWeights, gradients

# On a CPU, this many numbers of each matrix are updated at a time, while they are in the cache.
CPU_BLOCK = 2**20
BETAS = (0.9, 0.999)
# The encoder's learning rate is this times the decoder's. At equal rates a few latents win every
# row early on, and most of the others die.
ENCODER_RATE = 0.15


class Trainer:
    """Call `step` with batches of centred, scaled rows; `weights` is updated in place.

    A latent that has not fired for `dead_after` rows is dead, and AuxK trains it on what the
    others leave unexplained. All is in float32, but the dense products are in bfloat16 on a CUDA
    GPU that has it in hardware, from compute capability 8.
    """

    def __init__(self, weights: SAEWeights, *, k: int, dead_after: int, aux_weight: float) -> None:
        self.weights = weights
        self.k, self.dead_after, self.aux_weight = k, dead_after, aux_weight
        d_sae, d_in = weights.W_dec.shape
        device = weights.W_dec.device
        self.k_aux = max(d_in // 2, 1)
        self.exp_avg = SAEWeights(*map(torch.zeros_like, weights))
        self.exp_avg_sq = SAEWeights(*map(torch.zeros_like, weights))
        self.idle = torch.zeros(d_sae, dtype=torch.int64, device=device)
        self.steps = 0
        mixed = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        self._block = max(CPU_BLOCK // d_in, 1) if device.type == "cpu" else d_sae
        if device.type == "cpu":
            # Once a block of nearly 32 MiB is freed, glibc keeps smaller ones for reuse. Until
            # then a step's temporaries go back to the system, and page faults take a quarter of it.
            torch.empty(31 * 2**20, dtype=torch.uint8, device=device)
        self._pre = weights.W_dec.new_empty(0, dtype=torch.bfloat16 if mixed else None)

    def step(
        self, x: Float[Tensor, "batch d_in"], row_weights: Float[Tensor, " batch"], lr: float
    ) -> Float[Tensor, ""]:
        """Take one Adam step, keep the decoder's rows at length 1, and return the loss."""
        d_sae = len(self.idle)
        grads = gradients(
            self.weights,
            x,
            row_weights,
            dead=((self.idle >= self.dead_after) & (self.aux_weight > 0)).nonzero().squeeze(1),
            pre=self._pre.resize_(len(x), d_sae),
            k=self.k,
            k_aux=self.k_aux,
            aux_weight=self.aux_weight,
        )
        for start in range(0, d_sae, self._block):
            rows = slice(start, min(start + self._block, d_sae))
            W_dec, d_dec = self.weights.W_dec[rows], grads.W_dec.block(rows.start, rows.stop)
            d_dec.addcmul_(W_dec, grads.radial[rows, None], value=-1)
            self._adam({"W_dec": d_dec}, rows, lr)
            W_dec /= W_dec.norm(dim=1, keepdim=True)
            self._adam({"W_enc": grads.W_enc.block(rows.start, rows.stop)}, rows, lr * ENCODER_RATE)
        self._adam({"b_enc": grads.b_enc, "b_dec": grads.b_dec}, slice(None), lr)

        # No value is negative, so the order of this sum cannot change whether it is 0.
        fired = x.new_zeros(d_sae).index_add_(0, grads.indices.flatten(), grads.values.flatten())
        self.idle.add_(len(x)).masked_fill_(fired > 0, 0)
        self.steps += 1
        return grads.loss

    def state(self) -> dict[str, Tensor]:
        """What a resumed run needs besides `steps` and the two matrices. These are not copies."""
        return {
            "b_enc": self.weights.b_enc,
            "b_dec": self.weights.b_dec,
            "idle": self.idle,
            **{f"mean.{name}": value for name, value in self.exp_avg._asdict().items()},
            **{f"square.{name}": value for name, value in self.exp_avg_sq._asdict().items()},
        }

    def _adam(self, grads: dict[str, Tensor], rows: slice, lr: float) -> None:
        def pick(group: SAEWeights) -> list[Tensor]:
            return [getattr(group, name)[rows] for name in grads]

        adam(
            pick(self.weights),
            list(grads.values()),
            pick(self.exp_avg),
            pick(self.exp_avg_sq),
            max_exp_avg_sqs=[],
            state_steps=[self.idle.new_full((), self.steps, dtype=torch.float32) for _ in grads],
            fused=True,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=lr,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
