"""A TransformerLens `TransformerBridge` as a model: its own hooks and sites, on the plain path."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from credmech.errors import CredmechError
from credmech.model.hooks.computed import RowChunk, RowHook
from credmech.model.hooks.torch_hooks import Change, in_place
from credmech.model.sites.anatomy import Anatomy
from credmech.model.sites.structure import Parts
from credmech.sites import Site, TensorRole


class BridgeAnatomy(Anatomy):
    """The sites are whatever hook points the bridge has, with the bridge's meanings."""

    is_bridge = True

    def __init__(self, bridge: Any, processor: Any) -> None:
        super().__init__(bridge.original_model, processor, Parts())
        self.root = bridge
        self._points = bridge.hook_dict

    @property
    def head(self) -> Any:
        head = super().head
        return getattr(head, "original_component", head)

    def _call(self, inputs: Mapping[str, Any]) -> tuple[Tensor, Any]:
        rest = {key: value for key, value in inputs.items() if key != "input_ids"}
        return self.root(inputs["input_ids"], **rest), None

    def names(self, vision: bool = False) -> list[str]:
        return [] if vision else list(self._points)

    def why_not(self, site: Site) -> str | None:
        if site.kind == "embed" and self._vision_blocks:
            return "the bridge's embed holds no image features, so use blocks.0.hook_resid_pre"
        return None if site.name in self._points else "the bridge has no hook point of that name"

    def where(self, site: Site) -> str:
        return TensorRole.BRIDGE.value

    def on_tokens(self, stack: ExitStack, site: Site, change: Change, batch: list[int]) -> None:
        self.attach(stack, site.name, change, batch)

    def hook_rows(self, stack: ExitStack, site: Site, row_hook: RowHook, batch: list[int]) -> None:
        """Hook every token, since a bridge holds the whole tensor.

        It masks only its scores, and its softmax is NaN for a query that has no key left.
        """
        hidden: Tensor | None = None
        has_no_key: Tensor | None = None

        def note_hidden(scores: Tensor) -> Tensor:
            nonlocal hidden
            hidden = scores.transpose(1, 2).flatten(0, 1) < torch.finfo(scores.dtype).min / 2
            return scores

        def change(value: Tensor) -> Tensor:
            nonlocal has_no_key
            by_position = value.movedim(site.spec.position_axis, 1)
            rows, width = by_position.flatten(0, 1).float(), by_position.shape[1]
            tokens = torch.arange(len(rows))
            if site.kind == "attn_scores" and hidden is not None:
                rows = rows.masked_fill(hidden, -torch.inf)
            new = row_hook.change(rows, RowChunk(tokens, width, tokens - tokens % width, hidden))
            if new is not rows:
                value = new.to(value).reshape(by_position.shape).movedim(1, site.spec.position_axis)
            if site.kind == "attn_scores":
                has_no_key = value.amax(-1, keepdim=True).isneginf()
                return value.masked_fill(has_no_key, 0)
            return value

        def zero_empty_queries(pattern: Tensor) -> Tensor:
            return pattern if has_no_key is None else pattern.masked_fill(has_no_key, 0)

        if site.spec.by_key:
            self._hook(stack, Site("attn_scores", site.layer).name, note_hidden, first=True)
            self._hook(stack, Site("pattern", site.layer).name, zero_empty_queries, first=True)
        self.attach(stack, site.name, change, batch)

    def n_heads(self, site: Site) -> int:
        return self.example(site).shape[1]

    def attach(self, stack: ExitStack, name: str, change: Change, batch: list[int]) -> None:
        # A bridge's resid_mid is a norm's input: a new tensor there would reach the MLP alone.
        self._hook(stack, name, in_place(change) if name.endswith("hook_resid_mid") else change)

    def _hook(self, stack: ExitStack, name: str, change: Change, first: bool = False) -> None:
        if name not in self._points:
            raise CredmechError(f"There is no site {name} in the bridge's hook_dict.")
        handle = self._points[name].add_hook(lambda value, hook: change(value), prepend=first)
        stack.callback(self._points[name].fwd_hooks.remove, handle)
        stack.callback(handle.hook.remove)
