"""Rows' feature activations, held sparsely where the SAE's encoder allows."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn import functional

from credmech.model.hooks.products import onednn_linear, takes_onednn

_GROUP = 32


class Codes(NamedTuple):
    """Row i has `values[i, j]` at the feature `features[i, j]`, and 0 at all others.

    A TopK SAE has k slots in a row. Any other has one for each of its `d_sae` features, in order.
    """

    values: Float[Tensor, "n slot"]
    features: Int[Tensor, "n slot"]
    d_sae: int

    @classmethod
    def of(cls, dense: Float[Tensor, "n d_sae"]) -> "Codes":
        d_sae = dense.shape[1]
        return cls(dense, torch.arange(d_sae, device=dense.device).expand(len(dense), -1), d_sae)

    def dense(self) -> Float[Tensor, "n d_sae"]:
        """All the activations in float32, on their device."""
        values = self.values.float()
        if values.shape[1] == self.d_sae:
            return values
        return values.new_zeros(len(values), self.d_sae).scatter_(1, self.features, values)

    def only(self, rows: Bool[Tensor, " n"]) -> "Codes":
        """The same, but 0 in all other rows."""
        return self._replace(values=self.values.where(rows.to(self.values.device)[:, None], 0))

    def counts(self) -> Int[Tensor, " d_sae"]:
        """In how many rows each feature is active."""
        if self.values.shape[1] == self.d_sae:
            return self.values.count_nonzero(dim=0)
        return self.features[self.values != 0].bincount(minlength=self.d_sae)

    def select(self, features: list[int]) -> "Codes":
        """Only these distinct features, numbered by their place in the list."""
        if self.values.shape[1] == self.d_sae:
            return Codes.of(self.values[:, features])
        # The others go to a spare column.
        places = self.features.new_full([self.d_sae], len(features))
        places[features] = torch.arange(len(features), device=places.device)
        spread = self.values.new_zeros(len(self.values), len(features) + 1)
        return Codes.of(spread.scatter_(1, places[self.features], self.values)[:, :-1])

    def nonzero(self) -> csr_array:
        """The `[n, d_sae]` matrix on the host, in float32. Only its nonzero entries go there."""
        rows, slots = self.values.nonzero(as_tuple=True)
        parts = self.values[rows, slots].float(), rows, self.features[rows, slots]
        values, *indices = (part.cpu().numpy() for part in parts)
        return csr_array((values, indices), shape=(len(self.values), self.d_sae))


def top_k(
    x: Float[Tensor, "n d"], W_enc: Float[Tensor, "d d_sae"], b_enc: Float[Tensor, " d_sae"], k: int
) -> Codes:
    """The ReLU of the k largest of `x @ W_enc + b_enc` in each row, for a k below `d_sae`.

    These lie in the k groups with the largest maxima, which spares `topk` most of its work.
    """
    linear = onednn_linear if takes_onednn(x, W_enc.T) else functional.linear
    pre, d_sae = linear(x, W_enc.T, b_enc), len(b_enc)
    size = math.gcd(d_sae, _GROUP)
    n_groups = d_sae // size
    groups = pre.unflatten(1, (size, n_groups)).amax(1).topk(min(k, n_groups), sorted=False).indices
    members = (groups[:, :, None] + torch.arange(0, d_sae, n_groups, device=x.device)).flatten(1)
    values, places = pre.gather(1, members).topk(k, sorted=False)
    return Codes(values.relu(), members.gather(1, places), d_sae)
