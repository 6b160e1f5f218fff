"""The loss of a TopK SAE and its gradients, worked out without a dense backward pass.

    pre     = (x - b_dec) @ W_enc.T + b_enc
    error   = relu(top k of pre) @ W_dec + b_dec - x
    aux     = relu(top k_aux of the dead latents' pre) @ W_dec + error.detach()
    loss    = mean(row_weights * (|error|² + aux_weight * min(n_dead / k_aux, 1) * |aux|²))

Only `pre` is a dense product. The rest touches k rows per sample, and AuxK only the dead latents.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from credmech.model.hooks.products import onednn_linear, takes_onednn
from credmech.sae.training.selection import dense_product, row_dots, top_latents


class SAEWeights(NamedTuple):
    """An SAE in training. Both matrices have one row per latent; SAELens's W_enc is transposed."""

    W_enc: Float[Tensor, "d_sae d_in"]
    W_dec: Float[Tensor, "d_sae d_in"]
    b_enc: Float[Tensor, " d_sae"]
    b_dec: Float[Tensor, " d_in"]


@dataclass(frozen=True)
class RowGradient:
    """A matrix's gradient in factors: row i is the sum of coefficient × vector over its entries.

    `block` multiplies out a few rows at a time, so the whole gradient need never be in memory.
    """

    offsets: Int[Tensor, " d_sae_plus_1"]
    samples: Int[Tensor, " entry"]
    coefficients: Float[Tensor, " entry"]
    vectors: Float[Tensor, "batch d_in"]
    dead: Int[Tensor, " dead"]
    dead_rows: Float[Tensor, "dead d_in"]

    def block(self, start: int, stop: int) -> Float[Tensor, "latent d_in"]:
        """Rows `start` to `stop` of the gradient."""
        offsets = self.offsets[start : stop + 1]
        # A GPU takes all rows at once, and looking up their bounds would force a synchronisation.
        is_whole = len(offsets) == len(self.offsets)
        first, last = (0, len(self.samples)) if is_whole else offsets[[0, -1]].tolist()
        rows = F.embedding_bag(
            self.samples[first:last],
            self.vectors,
            offsets[:-1] - first,
            mode="sum",
            per_sample_weights=self.coefficients[first:last],
        )
        if is_whole:
            rows.index_add_(0, self.dead, self.dead_rows)
        elif len(self.dead):
            low, high = torch.searchsorted(self.dead, self.dead.new_tensor([start, stop])).tolist()
            rows.index_add_(0, self.dead[low:high] - start, self.dead_rows[low:high])
        return rows


@dataclass(frozen=True)
class Gradients:
    """One batch's loss, its gradient for each weight, and the latents that the batch used.

    `radial` is each decoder row's dot product with its gradient, which the trainer projects out.
    """

    loss: Float[Tensor, ""]
    W_enc: RowGradient
    W_dec: RowGradient
    b_enc: Float[Tensor, " d_sae"]
    b_dec: Float[Tensor, " d_in"]
    radial: Float[Tensor, " d_sae"]
    values: Float[Tensor, "batch k"]
    indices: Int[Tensor, "batch k"]


def gradients(
    weights: SAEWeights,
    x: Float[Tensor, "batch d_in"],
    row_weights: Float[Tensor, " batch"],
    dead: Int[Tensor, " dead"],
    pre: Float[Tensor, "batch d_sae"],
    *,
    k: int,
    k_aux: int,
    aux_weight: float,
) -> Gradients:
    """Differentiate the loss on batch `x`. `dead` lists the dead latents in rising order.

    `pre` is scratch space, kept by the caller because allocating it anew costs a tenth of a step
    on a CPU. Its dtype is the precision of the dense products.
    """
    W_enc, W_dec, b_enc, b_dec = weights
    centred = x - b_dec
    values, indices = top_latents(centred, W_enc, b_enc, k, pre)
    with torch.enable_grad():
        leaf = values.relu_().detach().requires_grad_(not x.is_cpu)
        decoded = F.embedding_bag(indices, W_dec, mode="sum", per_sample_weights=leaf)
    error = decoded.detach().sub_(centred)
    per_row = row_weights[:, None] * (2 / len(x))
    d_error = error * per_row
    loss = error.flatten() @ d_error.flatten() / 2
    if x.is_cpu:
        d_values = row_dots(d_error, W_dec, indices)
    else:
        (d_values,) = torch.autograd.grad(decoded, leaf, d_error)
    d_values *= values > 0

    # Sorted by latent, the entries make each weight gradient an embedding_bag over the batch.
    latents, order = indices.flatten().sort(stable=True)
    offsets = torch.searchsorted(latents, torch.arange(len(b_enc) + 1, device=x.device))
    samples, entries, d_entries = order // k, values.flatten()[order], d_values.flatten()[order]

    def by_latent(numbers: Float[Tensor, " entry"]) -> Float[Tensor, " d_sae"]:
        # index_add_ would sum in a varying order on a GPU, and a resumed run would drift.
        ones = x.new_ones(len(x), 1)
        bags = F.embedding_bag(samples, ones, offsets[:-1], mode="sum", per_sample_weights=numbers)
        return bags.squeeze(1)

    d_b_enc, d_radial = by_latent(d_entries), by_latent(entries * d_entries)

    d_dead_enc = d_dead_dec = x.new_empty(0, x.shape[1])
    if len(dead):
        low, scratch = pre.dtype, pre.view(-1)[: len(x) * len(dead)].view(len(x), -1)
        centred_low = centred.to(low)
        dead_pre = dense_product(centred_low, W_enc.index_select(0, dead), b_enc[dead], scratch)
        acts = _keep_top(dead_pre, k_aux).relu_()
        dead_dec = W_dec.index_select(0, dead).to(low)
        aux = _product(acts, dead_dec).to(x.dtype).add_(error)
        d_aux = aux * (per_row * (aux_weight * min(len(dead) / k_aux, 1.0)))
        loss += (aux * d_aux).sum() / 2
        d_aux = d_aux.to(low)
        d_acts = _product(d_aux, dead_dec.T).mul_(acts > 0)
        d_dead_enc = _product(d_acts.T, centred_low).to(x.dtype)
        d_dead_dec = _product(acts.T, d_aux).to(x.dtype)
        d_b_enc[dead] += d_acts.sum(0, dtype=x.dtype)
        d_radial[dead] += torch.linalg.vecdot(W_dec.index_select(0, dead), d_dead_dec)

    return Gradients(
        loss=loss,
        W_enc=RowGradient(offsets, samples, d_entries, centred, dead, d_dead_enc),
        W_dec=RowGradient(offsets, samples, entries, d_error, dead, d_dead_dec),
        b_enc=d_b_enc,
        b_dec=d_error.sum(0) - d_b_enc @ W_enc,
        radial=d_radial,
        values=values,
        indices=indices,
    )


def _product(a: Float[Tensor, "n m"], b: Float[Tensor, "m d"]) -> Float[Tensor, "n d"]:
    return onednn_linear(a, b.T) if takes_onednn(a, b) else a @ b


def _keep_top(pre: Float[Tensor, "batch dead"], k: int) -> Float[Tensor, "batch dead"]:
    if pre.shape[1] <= k:
        return pre
    values, indices = pre.topk(k, sorted=False)
    return pre.zero_().scatter_(1, indices, values)
