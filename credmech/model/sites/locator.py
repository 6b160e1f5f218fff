"""Locate the sites in the blocks of the decoder or of the image encoder, and hook them."""

import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from inspect import unwrap
from typing import Any

from torch import nn

from credmech.model.hooks.computed import RowHook, on_attention, on_result
from credmech.model.hooks.opaque import has_replaced_forward
from credmech.model.hooks.torch_hooks import Change, on_call
from credmech.model.sites import branches, heads, points
from credmech.model.sites.points import Locations, Point, ProbePass, unusable
from credmech.sites import KINDS, Search, TensorRole


class SiteLocator:
    """Runs the search for a kind of site when that kind is first asked for.

    Args:
        probe: Runs a short pass through the blocks.
        without_user_hooks: `Structure.without_user_hooks`, inside which each search runs.
        named: The module paths that the user gave in `Parts`, by kind of site.
        eps: The machine epsilon of the precision that the blocks compute in.

    Attributes:
        packs_images: Whether attention gets all images as one flat sequence, and splits it. It is
            set once a site inside attention has been located.
    """

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        probe: ProbePass,
        without_user_hooks: Callable[[Collection[nn.Module]], AbstractContextManager[None]],
        named: Mapping[str, str],
        n_heads: int | None,
        eps: float,
        is_encoder: bool = False,
    ) -> None:
        self.blocks = blocks
        self.probe = probe
        self.eps = eps
        self.packs_images = False
        self._is_encoder = is_encoder
        self._without_user_hooks = without_user_hooks
        self._named = named
        self._n_heads = n_heads
        self._searched: dict[Search, list[Locations]] = {}

    def point(self, kind: str, layer: int) -> Point | str:
        """Where a site is, or why the block has none."""
        spec = KINDS[kind]
        if spec.search is None:
            return Point("")
        if self._is_encoder and spec.decoder_only:
            return f"{kind} is a site of the decoder only"
        return self.locations(spec.search)[layer][kind]

    def locations(self, search: Search) -> list[Locations]:
        """What a search finds in each block."""
        if search not in self._searched:
            with self._probing():
                self._searched[search] = self._search(search)
        return self._searched[search]

    def attach(
        self, stack: ExitStack, kind: str, layer: int, change: Change, batch: list[int]
    ) -> None:
        """Pass a usable site's whole tensor through `change` until `stack` closes."""
        if KINDS[kind].role is TensorRole.COMPUTED:
            self.hook_rows(stack, layer, RowHook.whole(kind, change), batch)
        else:
            points.attach(stack, self.blocks[layer], kind, self.usable(kind, layer), change, batch)

    def hook_rows(self, stack: ExitStack, layer: int, row_hook: RowHook, batch: list[int]) -> None:
        """Hook a usable computed site at the tokens that `row_hook` names, until `stack` closes."""
        point = self.usable(row_hook.kind, layer)
        module = self.blocks[layer].get_submodule(point.path)
        if KINDS[row_hook.kind].by_key:
            on_attention(stack, module, row_hook, self.eps)
        else:
            on_result(stack, module, point.heads, row_hook, batch)

    def usable(self, kind: str, layer: int) -> Point:
        """The point of a site that is known to have one."""
        point = self.point(kind, layer)
        assert isinstance(point, Point)
        return point

    def module(self, kind: str, layer: int) -> nn.Module:
        """The module of a usable site."""
        return self.blocks[layer].get_submodule(self.usable(kind, layer).path)

    def _search(self, search: Search) -> list[Locations]:
        blocks, probe = self.blocks, self.probe
        match search:
            case Search.BRANCHES:
                return branches.find_branches(blocks, probe, self._named, self._n_heads)
            case Search.MID_STREAM:
                return branches.verify_resid_mid(blocks, probe, self.locations(Search.BRANCHES))
            case Search.HEAD_RESULTS:
                return heads.find_results(blocks, probe, self.locations(Search.BRANCHES), self.eps)
            case Search.PROJECTIONS:
                return self._search_attention(heads.find_projections)
            case Search.PATTERN:
                return self._search_attention(partial(heads.find_pattern, eps=self.eps))

    def _search_attention(
        self, find: Callable[[heads.AttentionTrace], Locations]
    ) -> list[Locations]:
        by_layer = []
        for attention in heads.find_attention(self.blocks, self.probe):
            if isinstance(attention, str):
                by_layer.append(unusable(attention))
            elif attention.calls > 1 and not self._is_encoder:
                by_layer.append(unusable("its attention calls the kernel several times"))
            else:
                by_layer.append(find(attention))
                self.packs_images |= attention.is_packed
        return by_layer

    def _probing(self) -> AbstractContextManager[None]:
        return self._without_user_hooks(self._rewritten)

    @cached_property
    def _rewritten(self) -> Collection[nn.Module]:
        """The blocks whose replaced `forward` does not call the original, and so has to be kept."""
        rewritten = {block for block in self.blocks if has_replaced_forward(block)}

        def note_call(block: nn.Module, *_: Any) -> None:
            original = unwrap(type(block).forward).__code__
            if any(frame.f_code is original for frame, _ in traceback.walk_stack(None)):
                rewritten.discard(block)

        if rewritten:
            with self._without_user_hooks(self.blocks), ExitStack() as stack:
                for block in rewritten:
                    for child in block.children():
                        on_call(stack, child, partial(note_call, block))
                self.probe()
        return rewritten
