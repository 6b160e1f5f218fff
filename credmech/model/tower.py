"""The blocks of the decoder or of the image encoder, and the way to each site in them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property

from torch import nn

from credmech.model import heads, points
from credmech.model.branches import Branches, Point
from credmech.model.computed import Demand, on_attention, on_result
from credmech.model.torch_hooks import Change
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
        if found in (Found.COLUMNS, Found.KERNEL, Found.COMPUTED):
            return self._attention_point(kind, layer)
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

    def packs_images(self, layer: int) -> bool:
        """Whether a block's attention gets one flat sequence, which it cuts up for its kernel."""
        attended = self._attended[layer]
        return isinstance(attended, heads.Attended) and attended.is_packed

    def _attention_point(self, kind: str, layer: int) -> Point | str:
        attended, known = self._attended[layer], self._in_attention[layer]
        if isinstance(attended, str):
            return attended
        if self.is_encoder and KINDS[kind].found is Found.KERNEL:
            return "the image encoder has q and k before any rotary embedding only"
        if attended.calls > 1 and not self.is_encoder:
            return "its attention calls the kernel several times"
        if kind not in known:
            with self._probing():
                if KINDS[kind].by_key:
                    known |= heads.find_pattern(attended, self._eps)
                else:
                    known |= heads.find_projections(attended)
        return known[kind]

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
    def _attended(self) -> list[heads.Attended | str]:
        with self._probing():
            return heads.find_attention(self.blocks, self.probe)
