"""The blocks of the decoder or of the image encoder, and the way to each site in them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from credmech.model.hooks.computed import Demand, by_head, on_attention, on_result
from credmech.model.hooks.products import plain_weight
from credmech.model.hooks.torch_hooks import Change
from credmech.model.sites import flow, heads, points
from credmech.model.sites.branches import Branches, Point
from credmech.sites import KINDS, Found

Undisturbed = Callable[[Collection[nn.Module]], AbstractContextManager[None]]


class Tower:
    """Finds each kind of site when it is first asked for, by running `probe` while `undisturbed`.

    `packs_images` is known once a pattern is: attention gets one flat sequence, and cuts it up.

    Args:
        named: The modules that the user named for some kinds of site.
        eps: How coarsely the blocks round.
    """

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        probe: points.Probe,
        undisturbed: Undisturbed,
        named: Mapping[str, str],
        n_heads: int | None,
        eps: float,
        is_encoder: bool = False,
    ) -> None:
        self.blocks = blocks
        self.probe = probe
        self.is_encoder = is_encoder
        self._undisturbed = undisturbed
        self._named = named
        self._n_heads = n_heads
        self._eps = eps
        self.packs_images = False

    def point(self, kind: str, layer: int) -> Point | str:
        """Where a site is, or why it cannot be right."""
        found = KINDS[kind].found
        if found in (Found.BLOCK_INPUT, Found.BLOCK_OUTPUT):
            return Point("")
        if found is Found.RESIDUAL:
            return self._middles[layer]
        if kind == "result":
            return self._results[layer]
        if found is Found.KERNEL and self.is_encoder:
            return "the image encoder has q and k, before any rotary embedding, only"
        if found in (Found.COLUMNS, Found.KERNEL, Found.COMPUTED):
            own = (self._patterns if KINDS[kind].by_key else self._projections)[layer]
            return own if isinstance(own, str) else own[kind]
        return self._branches[layer][kind]

    def attach(
        self, stack: ExitStack, kind: str, layer: int, change: Change, batch: list[int]
    ) -> None:
        """Pass a usable site's whole tensor through `change` until `stack` closes."""
        if KINDS[kind].found is Found.COMPUTED:
            self.demand(stack, layer, Demand.whole(kind, change), batch)
        else:
            points.attach(stack, self.blocks[layer], kind, self.usable(kind, layer), change, batch)

    def demand(self, stack: ExitStack, layer: int, demand: Demand, batch: list[int]) -> None:
        """Have a usable computed site served until `stack` closes."""
        point = self.usable(demand.kind, layer)
        module = self.blocks[layer].get_submodule(point.path)
        if demand.kind == "result":
            on_result(stack, module, point.heads, demand, batch)
        else:
            on_attention(stack, module, demand, self._eps)

    def usable(self, kind: str, layer: int) -> Point:
        """The point of a site that is known to have one."""
        point = self.point(kind, layer)
        assert isinstance(point, Point)
        return point

    def module(self, kind: str, layer: int) -> nn.Module:
        """The module of a usable site."""
        return self.blocks[layer].get_submodule(self.usable(kind, layer).path)

    def device(self, layer: int) -> torch.device:
        """Where a block's inputs go. Offloaded weights sit on `meta`; accelerate moves those."""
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
        """`flows` and `entries` rest on the weights, so a call finds them anew."""
        for name in ("flows", "entries"):
            vars(self).pop(name, None)

    @cached_property
    def flows(self) -> list[flow.Flow]:
        """How each block adds to the stream."""
        has_middle = [isinstance(branches["resid_mid"], Point) for branches in self._branches]
        with self._probing():
            return flow.find_flows(self, has_middle, self._eps)

    @cached_property
    def entries(self) -> list[flow.Entries]:
        """Where each block reads it."""
        with self._probing():
            return flow.find_entries(self, self.flows, self._eps)

    def _in_attention(self, find: Callable[[heads.Attended], Branches]) -> list[Branches | str]:
        found: list[Branches | str] = []
        with self._probing():
            for attended in heads.find_attention(self.blocks, self.probe):
                if isinstance(attended, str):
                    found.append(attended)
                elif attended.calls > 1 and not self.is_encoder:
                    found.append("its attention calls the kernel several times")
                else:
                    found.append(find(attended))
                    self.packs_images |= attended.is_packed
        return found

    def _probing(self) -> AbstractContextManager[None]:
        return self._undisturbed(self._rewritten)

    @cached_property
    def _rewritten(self) -> Collection[nn.Module]:
        with self._undisturbed(self.blocks):
            return points.rewritten_blocks(self.blocks, self.probe)

    @cached_property
    def _branches(self) -> list[Branches]:
        with self._probing():
            return points.find_points(self.blocks, self.probe, self._named, self._n_heads)

    @cached_property
    def _middles(self) -> list[Point | str]:
        branches = self._branches
        with self._probing():
            return points.checked_middles(self.blocks, self.probe, branches)

    @cached_property
    def _results(self) -> list[Point | str]:
        zs = [branches["z"] for branches in self._branches]
        with self._probing():
            return heads.find_results(self.blocks, self.probe, zs, self._eps)

    @cached_property
    def _patterns(self) -> list[Branches | str]:
        return self._in_attention(partial(heads.find_pattern, eps=self._eps))

    @cached_property
    def _projections(self) -> list[Branches | str]:
        return self._in_attention(heads.find_projections)
