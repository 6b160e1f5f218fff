"""A stack of blocks, with what path patching and circuits need to know of it."""

from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.model.hooks.computed import by_head
from credmech.model.hooks.products import plain_weight
from credmech.model.sites import flow
from credmech.model.sites.locator import SiteLocator


class Tower(SiteLocator):
    """The blocks of the decoder or the image encoder, and how they read and write the stream."""

    def device(self, layer: int) -> torch.device:
        """The device of a block's inputs. Offloaded weights sit on `meta`, and count as the CPU."""
        device = next(self.blocks[layer].parameters()).device
        return torch.device("cpu") if device.type == "meta" else device

    def by_head(
        self, layer: int, z: Float[Tensor, "n head d_head"], dtype: torch.dtype
    ) -> Float[Tensor, "n head d_model"]:
        """What each head adds to the stream, with no bias, in a block whose heads add up."""
        projection, z = self.module("z", layer), z.to(self.device(layer))
        # An adapter or a quantised layer takes its input in the model's dtype.
        results = by_head(projection, z if plain_weight(projection) is not None else z.to(dtype))
        point = self.usable("attn_out", layer)
        if point.scale == 1:
            return results
        return results * flow.scale_of(self.blocks[layer], point, results)

    def forget_flows(self) -> None:
        """Drop `flows` and `entries`, which depend on the weights, so that they are found anew."""
        for name in ("flows", "entries"):
            vars(self).pop(name, None)

    @cached_property
    def flows(self) -> list[flow.Flow]:
        """How each block adds to the stream."""
        with self._probing():
            return flow.find_flows(self)

    @cached_property
    def entries(self) -> list[flow.Entries]:
        """Where each block reads the stream."""
        with self._probing():
            return flow.find_entries(self, self.flows)
