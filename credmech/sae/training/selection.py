"""Each training row's k largest pre-activations.

On an x86 CPU, a product in 8-bit integers screens the latents, at twice the speed of fp32 or more.
About 1.5 k candidates pass, and the top k of these are chosen by their exact values. So every
value is exact, but a latent that rounding pushed far down can be replaced by the next best.
"""

import warnings

import torch
from jaxtyping import Float, Int
from torch import Tensor

from credmech.model.hooks.products import int8_product, onednn_linear, takes_onednn

_MIN_EXTRA_CANDIDATES = 16
# Below these, quantising and computing the exact values cost as much as int8 saves.
_MIN_LATENTS_PER_CANDIDATE, _MIN_WIDTH, _MIN_BATCH = 64, 256, 128
_GROUP = 8


def top_latents(
    x: Float[Tensor, "batch d_in"],
    W_enc: Float[Tensor, "d_sae d_in"],
    b_enc: Float[Tensor, " d_sae"],
    k: int,
    pre: Float[Tensor, "batch d_sae"],
) -> tuple[Float[Tensor, "batch k"], Int[Tensor, "batch k"]]:
    """The top k of `x @ W_enc.T + b_enc`, and their latents. `pre` is scratch space.

    Its dtype is the precision of the product, if that is dense.
    """
    n_candidates = k + max(k // 2, _MIN_EXTRA_CANDIDATES)
    approximate = None
    if _is_worth_screening(x, len(W_enc), n_candidates):
        approximate = int8_product(x, W_enc, b_enc, out=pre.view(len(W_enc), len(x)))
    if approximate is None:
        values, indices = dense_product(x, W_enc, b_enc, pre).topk(k, sorted=False)
        return values.to(x.dtype), indices
    candidates = _top_rows(approximate, n_candidates)
    values, places = (row_dots(x, W_enc, candidates) + b_enc[candidates]).topk(k, sorted=False)
    return values, candidates.gather(1, places)


def dense_product(
    x: Float[Tensor, "batch d_in"],
    W: Float[Tensor, "latent d_in"],
    bias: Float[Tensor, " latent"],
    out: Float[Tensor, "batch latent"],
) -> Float[Tensor, "batch latent"]:
    """`x @ W.T + bias` in the dtype of `out`, which it may use."""
    x = x.to(out.dtype)
    if takes_onednn(x, W):
        return onednn_linear(x, W, bias)
    return torch.addmm(bias.to(out.dtype), x, W.to(out.dtype).T, out=out)


def row_dots(
    x: Float[Tensor, "batch d"], W: Float[Tensor, "latent d"], indices: Int[Tensor, "batch n"]
) -> Float[Tensor, "batch n"]:
    """`(x @ W.T).gather(1, indices)` on a CPU, for the cost of those entries alone."""
    ascending, order = indices.sort()
    starts = torch.arange(0, indices.numel() + 1, indices.shape[1])
    with warnings.catch_warnings(action="ignore"):  # That sparse tensors are in beta.
        pattern = torch.sparse_csr_tensor(
            starts, ascending.flatten(), x.new_zeros(indices.numel()), (len(x), len(W)),
            check_invariants=False,
        )  # fmt: skip
    dots = torch.sparse.sampled_addmm(pattern, x, W.T, beta=0).values().view(indices.shape)
    return torch.empty_like(dots).scatter_(1, order, dots)


def _is_worth_screening(x: Float[Tensor, "batch d_in"], d_sae: int, n_candidates: int) -> bool:
    is_wide = d_sae >= _MIN_LATENTS_PER_CANDIDATE * n_candidates and x.shape[1] >= _MIN_WIDTH
    return is_wide and len(x) >= _MIN_BATCH and d_sae % _GROUP == 0


def _top_rows(values: Float[Tensor, "latent batch"], n: int) -> Int[Tensor, "batch n"]:
    """The top n of each column lie in the n groups of rows with the largest maxima."""
    grouped = values.unflatten(0, (-1, _GROUP))
    groups = _approximate_topk(grouped.amax(1).T, n)
    members = (groups[:, :, None] * _GROUP + torch.arange(_GROUP)).flatten(1)
    return members.gather(1, _approximate_topk(values.T.gather(1, members), n))


def _approximate_topk(values: Float[Tensor, "batch m"], n: int) -> Int[Tensor, "batch n"]:
    """`topk`'s indices, several times as fast: each value's last bits are set to its index."""
    low_bits = 2 ** (values.shape[1] - 1).bit_length() - 1
    keys = values.contiguous().view(torch.int32) & ~low_bits
    keys |= torch.arange(values.shape[1], dtype=torch.int32)
    keys.view(torch.float32).numpy().partition(-n)
    # A NaN may lose its index.
    return (keys[:, -n:] & low_bits).clamp_(max=values.shape[1] - 1).long()
