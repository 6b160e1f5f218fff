"""The receivers of path patching: the logits, MLPs and heads' inputs, parsed from their names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Bool
from torch import Tensor

from credmech.arguments import as_list
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.sites.heads import ROLES
from credmech.model.sites.tower import Tower
from credmech.sites import Site

_NAME = re.compile(r"a(?P<layer>\d+)\.h(?P<head>\d+)<(?P<role>[qkv])>|m(?P<mlp>\d+)")


@dataclass(frozen=True, eq=False)
class Receiver:
    """The inputs of some `heads` in one layer, or its MLP if `heads` is None.

    The logits are the receiver whose `layer` is the number of layers. `after_attention` is True for
    an MLP that reads the stream after its own layer's attention has been added.
    """

    layer: int
    heads: Bool[Tensor, "role head"] | None = None
    after_attention: bool = False

    def comes_after(self, sender: Site) -> bool:
        """Whether the sender's output is in the stream that this receiver reads."""
        is_beside = sender.layer == self.layer and sender.kind != "mlp_out"
        return sender.layer < self.layer or (is_beside and self.after_attention)

    def moves_between_tokens(self, n_layers: int) -> bool:
        """Whether its input at one token can affect another: by a key, a value or a later head."""
        return self.layer < n_layers - 1 or (self.heads is not None and bool(self.heads[1:].any()))


def receiver_names(receivers: str | Iterable[str]) -> list[str]:
    """Check one name or several, and drop repeats."""
    names = as_list(receivers, "receivers")
    for name in names or [names]:
        if not isinstance(name, str) or not (name == "logits" or _NAME.fullmatch(name)):
            raise CredmechError(
                f'receivers= takes "logits", MLPs such as "m8" and heads\' inputs such as '
                f'"a9.h9<q>", with <q>, <k> or <v>. It got {name!r}.'
            )
    if "logits" in names and set(names) != {"logits"}:
        raise CredmechError(
            'With "logits", other receivers would have no effect, since what they write would not '
            "be read. Patch into each in a call of its own."
        )
    return list(dict.fromkeys(names))


def receivers_of(model: Model, tower: Tower, names: list[str]) -> list[Receiver]:
    """The receivers with these names, in order. Raises if one's input cannot be replaced."""
    if names == ["logits"]:
        return [Receiver(model.n_layers)]
    receivers: dict[tuple[int, bool], Receiver] = {}
    for name in names:
        parts = _NAME.fullmatch(name)
        assert parts is not None
        layer, is_mlp = int(parts["layer"] or parts["mlp"]), parts["mlp"] is not None
        if layer >= model.n_layers:
            raise CredmechError(f"There is no {name}: the layers are 0 to {model.n_layers - 1}.")
        entry = tower.entries[layer].mlp if is_mlp else tower.entries[layer].some_heads
        if isinstance(entry, str):
            raise CredmechError(f"No path into {name} of {model.name} can be patched: {entry}.")
        if is_mlp:
            receivers[layer, True] = Receiver(layer, None, not tower.flows[layer].is_parallel)
            continue
        count = model.n_heads(Site("z", layer))
        if int(parts["head"]) >= count:
            raise CredmechError(f"There is no {name}: layer {layer} has heads 0 to {count - 1}.")
        no_heads = torch.zeros(len(ROLES), count, dtype=torch.bool)
        heads = receivers.setdefault((layer, False), Receiver(layer, no_heads)).heads
        assert heads is not None
        heads[ROLES.index(parts["role"]), int(parts["head"])] = True
    return [receivers[key] for key in sorted(receivers)]
