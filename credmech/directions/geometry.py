"""Cosines between directions, and orthogonal bases."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from credmech.edits.direction import Direction, as_directions, span_of
from credmech.errors import CredmechError
from credmech.store.origin import common_origin


def cosine(a: Direction, b: Direction) -> float:
    """The cosine between two directions of one model, which may lie at different layers."""
    _require_same_model([a, b])
    return float((a.unit.double() * b.unit.double()).sum().clamp(-1, 1))


def orthogonalize(direction: Direction, against: Direction | Sequence[Direction]) -> Direction:
    """The part of `direction` that lies outside the span of `against`; it is not rescaled."""
    others = as_directions(against)
    _require_same_model([direction, *others])
    units = torch.stack([other.unit.flatten() for other in others])
    basis, _ = span_of(units, torch.zeros(len(units)))
    vector = direction.vector.flatten().double()
    rest = vector - basis.T @ (basis @ vector)
    if rest.norm() <= 1e-6 * vector.norm():
        raise CredmechError(
            f"The direction at {direction.site} lies inside the span of the others."
        )
    return replace(direction, vector=rest.reshape(direction.vector.shape))


def orthonormalize(directions: Sequence[Direction]) -> list[Direction]:
    """An orthonormal basis of their span, by Gram-Schmidt in the order given."""
    basis: list[Direction] = []
    for direction in as_directions(directions):
        rest = orthogonalize(direction, basis) if basis else direction
        basis.append(replace(rest, vector=rest.unit))
    return basis


def _require_same_model(directions: list[Direction]) -> None:
    common_origin(*(direction.origin for direction in as_directions(directions)))
