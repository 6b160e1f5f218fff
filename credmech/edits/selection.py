"""Some of a site's heads or neurons."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.arguments import Indices, as_indices, as_list, is_all
from credmech.errors import CredmechError
from credmech.sites import Site
from credmech.transfers import upload


@dataclass(frozen=True, repr=False)
class Selection:
    """Indices along the first axis of a token's activation. `axis` is "heads" or "neurons"."""

    digest_tag = "Selection"

    axis: str
    indices: tuple[int, ...]

    @classmethod
    def at(cls, site: Site, heads: Indices, neurons: Indices) -> "Selection | None":
        """What a user's `heads=` and `neurons=` select, or None for the whole activation."""
        if heads is not None and not site.spec.by_head:
            raise CredmechError(f"{site.kind} has no heads; heads= needs a site such as z or v.")
        if neurons is not None and site.spec.shape != ("d_mlp",):
            raise CredmechError(f"{site.kind} has no neurons; neurons= needs the MLP's post.")
        axis, indices = ("neurons", neurons) if heads is None else ("heads", heads)
        if indices is None or is_all(indices):
            return None
        listed = as_list(indices, axis)
        if nested := [item for item in listed if isinstance(item, list | tuple)]:
            raise CredmechError(
                f"{axis}= takes a flat list of numbers within a layer, not {nested[0]!r:.80} among "
                f"them: flatten what nonzero() gives. For different {axis} in different layers, "
                "give a list of edits, each with its own layers=."
            )
        # Values are written in this order, so a repeat cannot simply be dropped.
        return cls(axis, tuple(as_indices(listed, axis, from_end=False, repeats="refuse")))

    def read(self, rows: Float[Tensor, "n all *d"]) -> Float[Tensor, "n selected *d"]:
        """A copy of the selected part, in the order of `indices`."""
        return rows.index_select(1, self._index(rows))

    def write(
        self, rows: Float[Tensor, "n all *d"], part: Float[Tensor, "n selected *d"]
    ) -> Float[Tensor, "n all *d"]:
        """A copy of `rows` with `part` in the selected place."""
        return rows.index_copy(1, self._index(rows), part)

    def unit(self, vector: Float[Tensor, "all *d"]) -> Float[Tensor, "all *d"]:
        """A direction's part within the selection, at length 1."""
        part = self.read(vector[None])
        if not part.any():
            raise CredmechError(f"The direction has no part within {self}.")
        return self.write(torch.zeros_like(vector)[None], part / part.norm())[0]

    def __repr__(self) -> str:
        shown = ", ".join(map(str, self.indices[:8]))
        return f"{self.axis}=[{shown}{', ...' if self.indices[8:] else ''}]"

    def _index(self, rows: Tensor) -> Tensor:
        if max(self.indices) >= rows.shape[1]:
            note = " At k, v and rot_k these are the KV heads." if self.axis == "heads" else ""
            raise CredmechError(
                f"{self.axis}= has {max(self.indices)}, and this site has {self.axis} 0 to "
                f"{rows.shape[1] - 1}.{note}"
            )
        return upload(torch.tensor(self.indices), rows.device)
