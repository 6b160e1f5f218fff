"""A decoder as a graph of heads and MLPs, with the names of the MIB benchmark."""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from credmech.model.sites.heads import ROLES


@dataclass(frozen=True)
class Graph:
    """An edge leads from a source to every target that reads the stream after it.

    Sources are `input`, and then each layer's heads and its MLP. Targets are each layer's queries,
    keys, values and MLP, and then `logits`.

    Args:
        heads: The number of heads in each layer.
        parallel: For each layer, whether its MLP reads the stream before its heads add to it.
    """

    heads: tuple[int, ...]
    parallel: tuple[bool, ...]

    @cached_property
    def sources(self) -> list[str]:
        names = ["input"]
        for layer, count in enumerate(self.heads):
            names += [*(f"a{layer}.h{head}" for head in range(count)), f"m{layer}"]
        return names

    @cached_property
    def targets(self) -> list[str]:
        names = []
        for layer, count in enumerate(self.heads):
            names += [f"a{layer}.h{head}<{role}>" for role in ROLES for head in range(count)]
            names.append(f"m{layer}")
        return [*names, "logits"]

    def head_sources(self, layer: int) -> slice:
        """A layer's heads among the sources. Its MLP comes next."""
        start = 1 + sum(self.heads[:layer]) + layer
        return slice(start, start + self.heads[layer])

    def head_targets(self, layer: int) -> slice:
        """A layer's queries, keys and values among the targets. Its MLP comes next."""
        start = len(ROLES) * sum(self.heads[:layer]) + layer
        return slice(start, start + len(ROLES) * self.heads[layer])

    @cached_property
    def n_before(self) -> list[int]:
        """For each target, the number n of sources that lead to it: they are `sources[:n]`."""
        counts = []
        for layer, is_parallel in enumerate(self.parallel):
            heads = self.head_sources(layer)
            counts += [heads.start] * len(ROLES) * self.heads[layer]
            counts.append(heads.start if is_parallel else heads.stop)
        return [*counts, len(self.sources)]

    @cached_property
    def edges(self) -> Bool[Tensor, "target source"]:
        return torch.arange(len(self.sources)) < torch.tensor(self.n_before)[:, None]

    @cached_property
    def nodes(self) -> Int[Tensor, " target"]:
        """The source that each target is an input of. `logits` has the number after the last."""
        numbers = {name: number for number, name in enumerate([*self.sources, "logits"])}
        return torch.tensor([numbers[name.partition("<")[0]] for name in self.targets])
