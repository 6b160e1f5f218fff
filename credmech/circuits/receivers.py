"""The ends of paths, by name."""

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
    """Some `heads`' inputs in one layer; without any, its MLP; past the last layer, the logits.

    `after_attention` says that it reads the stream with its own layer's heads in it.
    """

    layer: int
    heads: Bool[Tensor, "role head"] | None = None
    after_attention: bool = False

    def hears(self, sender: Site) -> bool:
        """Whether a sender has written by the time that this reads."""
        is_beside = sender.layer == self.layer and sender.kind != "mlp_out"
        return sender.layer < self.layer or (is_beside and self.after_attention)

    def moves_between_tokens(self, n_layers: int) -> bool:
        """Whether what it reads at a token can reach another, by a key, value or later head."""
        return self.layer < n_layers - 1 or (self.heads is not None and bool(self.heads[1:].any()))


def names_in(to: str | Iterable[str]) -> list[str]:
    """One name or several, each once."""
    names = as_list(to, "to")
    for name in names or [names]:
        if not isinstance(name, str) or not (name == "logits" or _NAME.fullmatch(name)):
            raise CredmechError(
                f'to= takes "logits", MLPs such as "m8" and heads\' inputs such as "a9.h9<q>", '
                f"with <q>, <k> or <v>. It got {name!r}."
            )
    if "logits" in names and set(names) != {"logits"}:
        raise CredmechError(
            'With "logits", other receivers would have no effect, since what they write would not '
            "be read. Patch into each in a call of its own."
        )
    return list(dict.fromkeys(names))


def receivers_of(model: Model, tower: Tower, names: list[str]) -> list[Receiver]:
    """The receivers that these names stand for, if the model can be fed there."""
    if names == ["logits"]:
        return [Receiver(model.n_layers)]
    found: dict[tuple[int, bool], Receiver] = {}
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
            found[layer, True] = Receiver(layer, None, not tower.flows[layer].is_parallel)
            continue
        count = model.n_heads(Site("z", layer))
        if int(parts["head"]) >= count:
            raise CredmechError(f"There is no {name}: layer {layer} has heads 0 to {count - 1}.")
        none = torch.zeros(len(ROLES), count, dtype=torch.bool)
        heads = found.setdefault((layer, False), Receiver(layer, none)).heads
        assert heads is not None
        heads[ROLES.index(parts["role"]), int(parts["head"])] = True
    return [found[key] for key in sorted(found)]
