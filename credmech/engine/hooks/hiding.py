"""Hide keys from queries in the mask that an attention kernel is given.

An edit of attention scores recomputes its queries' attention. Where hundreds of queries only lose
some keys, the kernel can do that itself, at no cost.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool
from torch import Tensor

from credmech.edits.ops import Op
from credmech.engine.hooks.computed_hooks import SegmentEdits
from credmech.engine.layout import Layout
from credmech.model.hooks.kernel import KernelCall, KernelHook, hide_keys, on_kernel
from credmech.model.sites.anatomy import Anatomy
from credmech.transfers import upload


@dataclass(frozen=True, eq=False, repr=False)
class Hide(Op):
    """No head of an edit's positions attends to its `keys`. The two do not overlap."""

    digest_tag = "Hide"


class Hiding:
    """One pass's `Hide` edits. Layers with the same edits and as many keys share their work."""

    def __init__(self, layout: Layout, members: SegmentEdits) -> None:
        self._layout = layout
        self._by_layer: dict[int, SegmentEdits] = {}
        for number, edit in members:
            self._by_layer.setdefault(edit.site.layer, []).append((number, edit))
        self._hidden: dict[object, Bool[Tensor, "lane 1 query key"]] = {}

    def attach(self, stack: ExitStack, anatomy: Anatomy) -> None:
        """Hook the kernels until `stack` closes."""
        for layer, members in self._by_layer.items():
            module = anatomy.decoder_tower.module("attn_scores", layer)
            on_kernel(stack, module, KernelHook(before=partial(self._hide, members)))

    def _hide(self, members: SegmentEdits, call: KernelCall) -> None:
        n_keys, device = call.k.shape[2], call.k.device
        key = n_keys, device, *((n, id(edit.positions), id(edit.keys)) for n, edit in members)
        if key not in self._hidden:
            layout = self._layout
            hidden = torch.zeros(*layout.ids.shape, n_keys, dtype=torch.bool, device=device)
            starts = torch.tensor([layout.start_of(number) for number, _ in members])
            is_key = layout.marks([edit.keys or () for _, edit in members]).to(device)
            by_member = is_key.gather(1, layout.key_positions(starts, n_keys, device))
            queries = layout.select([(number, edit.positions) for number, edit in members])
            hidden[queries.places(device)] = by_member[upload(queries.owners, device)]
            self._hidden[key] = hidden[:, None]
        hide_keys(call, self._hidden[key])
