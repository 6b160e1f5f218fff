"""Each training row's k largest pre-activations.

On an x86 CPU, a product in 8-bit integers screens the latents, at twice the speed of fp32 or more.
Half as many again as k pass, and the top k of these are chosen by their exact values. So every
value is exact, but a latent that rounding pushed far down can be passed over for the next best.
"""

import warnings
from functools import cache

import torch
from jaxtyping import Float, Int
from torch import Tensor

from credmech.model.products import onednn_linear, takes_onednn

_LEAST_SPARE = 16
# Below these, the exact values and the rounding cost what the integers save.
_LATENTS_A_CANDIDATE, _LEAST_WIDTH, _LEAST_BATCH = 64, 256, 128
_GROUP = 8
_LATENTS_AT_ONCE = 1024
# Without VNNI, a CPU adds two products in 16 bits, so one factor may have only 7.
_ZERO_POINT, _WEIGHT_LIMIT, _INPUT_LIMIT = 64, 63, 127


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
    n_candidates = k + max(k // 2, _LEAST_SPARE)
    if not _screens(x, len(W_enc), n_candidates):
        values, indices = dense_product(x, W_enc, b_enc, pre).topk(k, sorted=False)
        return values.to(x.dtype), indices
    rough = _rough_product(x, W_enc, b_enc, out=pre.view(len(W_enc), len(x)))
    candidates = _top_rows(rough, n_candidates)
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
    rising, order = indices.sort()
    starts = torch.arange(0, indices.numel() + 1, indices.shape[1])
    with warnings.catch_warnings(action="ignore"):  # That sparse tensors are in beta.
        wanted = torch.sparse_csr_tensor(
            starts, rising.flatten(), x.new_zeros(indices.numel()), (len(x), len(W)),
            check_invariants=False,
        )  # fmt: skip
    dots = torch.sparse.sampled_addmm(wanted, x, W.T, beta=0).values().view(indices.shape)
    return torch.empty_like(dots).scatter_(1, order, dots)


def _screens(x: Float[Tensor, "batch d_in"], d_sae: int, n_candidates: int) -> bool:
    is_wide = d_sae >= _LATENTS_A_CANDIDATE * n_candidates and x.shape[1] >= _LEAST_WIDTH
    suits = x.is_cpu and x.dtype == torch.float32 and len(x) >= _LEAST_BATCH
    return is_wide and suits and d_sae % _GROUP == 0 and _has_integer_product()


def _rough_product(
    x: Float[Tensor, "batch d_in"],
    W: Float[Tensor, "d_sae d_in"],
    bias: Float[Tensor, " d_sae"],
    out: Float[Tensor, "d_sae batch"],
) -> Float[Tensor, "d_sae batch"]:
    """Each row of both has its own scale. `x` is the factor that is packed, since it is smaller."""
    x_steps = _steps(x, _INPUT_LIMIT)
    integers = (x / x_steps).round_().to(torch.int8)
    packed = torch.ops.onednn.qlinear_prepack(integers, [_LATENTS_AT_ONCE, x.shape[1]])
    x_zeros, rounding = torch.zeros(len(x), dtype=torch.int64), x.new_tensor(_ZERO_POINT + 0.5)
    for start in range(0, len(W), _LATENTS_AT_ONCE):
        own = slice(start, start + _LATENTS_AT_ONCE)
        steps = _steps(W[own], _WEIGHT_LIMIT)
        weights = W[own].mul(1 / steps).add_(rounding).to(torch.int32).to(torch.uint8)
        found = torch.ops.onednn.qlinear_pointwise(
            weights, 1.0, _ZERO_POINT, packed, x_steps[:, 0], x_zeros, None, 1.0, 0, torch.float32,
            "none", [], "",
        )  # fmt: skip
        torch.add(found.mul_(steps), bias[own, None], out=out[own])
    return out


def _steps(rows: Float[Tensor, "n d"], limit: int) -> Float[Tensor, "n 1"]:
    largest = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
    return largest.clamp_(min=1e-30) / limit


def _top_rows(values: Float[Tensor, "latent batch"], n: int) -> Int[Tensor, "batch n"]:
    """The top n of each column lie in the n groups of rows with the largest maxima."""
    grouped = values.unflatten(0, (-1, _GROUP))
    groups = _about_top(grouped.amax(1).T, n)
    members = (groups[:, :, None] * _GROUP + torch.arange(_GROUP)).flatten(1)
    return members.gather(1, _about_top(values.T.gather(1, members), n))


def _about_top(values: Float[Tensor, "batch m"], n: int) -> Int[Tensor, "batch n"]:
    """`topk`'s indices, several times as fast: each value's last bits give way to its index."""
    low_bits = 2 ** (values.shape[1] - 1).bit_length() - 1
    keys = values.contiguous().view(torch.int32) & ~low_bits
    keys |= torch.arange(values.shape[1], dtype=torch.int32)
    keys.view(torch.float32).numpy().partition(-n)
    return (keys[:, -n:] & low_bits).clamp_(max=values.shape[1] - 1).long()  # A NaN loses its own.


@cache
def _has_integer_product() -> bool:
    """These operators are torch's own, and not public. So try them, on the largest integers."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    signs = (torch.arange(64 * 64, dtype=torch.float32).view(64, 64) % 5 - 1.5).sign()
    try:
        found = _rough_product(signs, signs, signs[0], torch.empty_like(signs))
    except (AttributeError, RuntimeError):
        return False
    return torch.allclose(found, signs @ signs.T + signs[0, :, None], atol=1e-3)
