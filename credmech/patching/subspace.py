"""The subspace to which a patch is confined."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.arguments import Indices, as_list
from credmech.edits.direction import Direction, as_directions, span_of
from credmech.edits.ops import squeezed
from credmech.engine.rows import require_shape
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.sites import Site

Directions = Direction | Sequence[Direction]


@dataclass(frozen=True, eq=False)
class PatchSubspace:
    """The span of some directions."""

    directions: list[Direction]

    @classmethod
    def of(cls, subspace: Directions, model: Model, donor_model: Model | None) -> "PatchSubspace":
        """Each direction must come from the recipients' model, or from the donors'."""
        listed = subspace if isinstance(subspace, Direction) else as_list(subspace, "subspace")
        directions = as_directions(listed)
        for origin in {id(d.origin): d.origin for d in directions}.values():
            if not (origin and donor_model and origin.matches(donor_model.origin)):
                model.require(origin, None, "the subspace")
        return cls(directions)

    @cached_property
    def basis(self) -> Float[Tensor, "rank d"]:
        """Orthonormal rows, with any heads flattened."""
        units = torch.stack([direction.unit.flatten() for direction in self.directions])
        return span_of(units, torch.zeros(len(units)))[0].float()

    def locate(self, site: str | None, layers: Indices) -> tuple[str, Indices]:
        """The site and layers to patch. What the caller left out is the directions' own."""
        if site is not None and (layers is not None or Site.is_name(site)):
            return site, layers
        own, *others = dict.fromkeys(Site.parse(direction.site) for direction in self.directions)
        if others:
            raise CredmechError(
                f"The subspace has directions at {own} and at {others[0]}. Say where to patch "
                "their span, with site= and layers=."
            )
        if site is not None and Site.of(site, 0).kind != own.kind:
            raise CredmechError(
                f"The subspace lies at {own}, and site={site!r}. Leave site out, or give layers= "
                "too to patch it there."
            )
        return (own.name, None) if layers is None else (own.kind, layers)

    def require_fit(self, site: Site, shape: Sequence[int]) -> None:
        """Raise unless the directions have the shape of a token's activation at a site."""
        for direction in self.directions:
            require_shape(site, squeezed(direction.vector), tuple(shape))

    def __str__(self) -> str:
        return f"in a subspace of rank {len(self.basis)}"
