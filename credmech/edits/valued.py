"""A user's function that is also given values of each prompt's own."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.edits.ops import Map, Op, OpRanks, Ranks, Shaped
from credmech.edits.selection import Selection
from credmech.errors import CredmechError
from credmech.transfers import upload


@dataclass(frozen=True, eq=False, repr=False)
class MapWithValues(Op):
    """fn(rows, values), with one row of `values` for every token, or one per token.

    The values are the user's own tensors and no copies, so that gradients reach them.
    """

    digest_tag = "MapWithValues"
    any_width = True

    fn: Callable[..., Shaped]
    values: Float[Tensor, "position *k"]
    selection: Selection | None = None

    def __call__(self, rows: Shaped, ranks: Ranks) -> Shaped:
        index = upload(ranks * (len(self.values) > 1), rows.device)
        values = upload(self.values, rows.device)[index]
        return Map(lambda selected: self.fn(selected, values), self.selection)(rows, ranks)

    @property
    def batch_key(self) -> Hashable:
        return id(self.fn), self.selection, self.values.shape[1:]

    def joined(self, runs: OpRanks, ranks: Ranks, device: torch.device) -> tuple[Op, Ranks]:
        by_token = [
            op.values.expand(len(run), *op.values.shape[1:])
            if op.n_positions is None
            else op.values[run.start : run.stop]
            for op, run in runs
        ]
        return replace(self, values=torch.cat(by_token)), torch.arange(len(ranks))

    @property
    def n_positions(self) -> int | None:
        return None if len(self.values) == 1 else len(self.values)

    @cached_property
    def function(self) -> Map:
        """For its trial. Each row gets a value that follows from that row alone and differs from
        the others', so that a function which mixes values is seen to mix rows.
        """

        def with_varied_values(rows: Shaped) -> Shaped:
            first = upload(self.values[0], rows.device)
            values = first.expand(len(rows), *first.shape)
            if first.is_floating_point():
                shares = rows.flatten(1)[:, 0].sin().abs().view(-1, *[1] * first.ndim)
                values = values + (shares * (1 + first.abs())).to(first.dtype)
            return self.fn(rows, values)

        with_varied_values.__name__ = Map(self.fn).name
        return Map(with_varied_values, self.selection)

    def content(self) -> Any:
        """For a digest: a function, whatever else the callable may be."""
        return self.__call__, self.values, self.selection


def values_by_prompt(values: Any) -> list[Float[Tensor, "position *k"]]:
    """From `[prompt, ...]`, or from a list with a `[position, ...]` for each prompt."""
    listed = list(values.split(1)) if isinstance(values, Tensor) and values.ndim else values
    is_valid = isinstance(listed, list | tuple) and all(
        isinstance(value, Tensor) and value.ndim and len(value) for value in listed
    )
    if not is_valid or len({value.shape[1:] for value in listed}) != 1:
        raise CredmechError(
            "values= is a tensor with a first axis of prompts, or a list with a tensor for each "
            "prompt whose first axis is its positions."
        )
    return list(listed)
