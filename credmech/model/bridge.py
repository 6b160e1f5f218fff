"""A TransformerLens `TransformerBridge` as a model: its own hooks and sites, on the plain path."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from credmech.errors import CredmechError
from credmech.model.anatomy import Anatomy, Parts
from credmech.model.torch_hooks import Change, in_place
from credmech.sites import Found, Site


class BridgeAnatomy(Anatomy):
    """The sites are whatever hook points the bridge has, with the bridge's meanings."""

    has_shortcuts = False

    def __init__(self, bridge: Any, tokenizer: Any) -> None:
        super().__init__(bridge.original_model, tokenizer, Parts())
        self.root = bridge
        self._points = bridge.hook_dict

    @property
    def head(self) -> Any:
        head = super().head
        return getattr(head, "original_component", head)

    def _call(self, inputs: Mapping[str, Any]) -> tuple[Tensor, Any]:
        rest = {key: value for key, value in inputs.items() if key != "input_ids"}
        return self.root(inputs["input_ids"], **rest), None

    def names(self) -> list[str]:
        return list(self._points)

    def why_not(self, site: Site) -> str | None:
        return None if site.name in self._points else "the bridge has no hook point of that name"

    def where(self, site: Site) -> str:
        return Found.BRIDGE.value

    def attach(self, stack: ExitStack, name: str, change: Change, batch: list[int]) -> None:
        if name not in self._points:
            raise CredmechError(f"There is no site {name} in the bridge's hook_dict.")
        # A bridge's resid_mid is a norm's input: a new tensor there would reach the MLP alone.
        changed = in_place(change) if name.endswith("hook_resid_mid") else change
        handle = self._points[name].add_hook(lambda value, hook: changed(value))
        stack.callback(self._points[name].fwd_hooks.remove, handle)
        stack.callback(handle.hook.remove)
