"""Keys of saved work: digests that tolerate rounding in floats.

A direction that is computed again from saved activations differs in its last bits on another
machine, and so would its digest. So a key has an exact digest of all but the floats, and a few
random projections of those. The distance of two keys' projections estimates the relative change of
the floats (Johnson and Lindenstrauss).
"""

import dataclasses
import hashlib
import math
from typing import Any, Self

import numpy as np

from credmech.store.digests import FUNCTION, parts
from credmech.store.origin import Origin

# About 16 steps of float32: how far summing in another order moves a mean or a norm.
ROUNDING = 2e-6
# Floats that differ by less than this may be the same ones, from an ill-conditioned fit.
PERHAPS_ROUNDING = 1e-3
# The fraction of its norm by which another batch or device can move a 16-bit activation.
ROUNDING_IN_16_BITS = 3e-2
_PROJECTIONS = 8
_WIDTH = 1024
_BLOCK = 4096 * _WIDTH


@dataclasses.dataclass(frozen=True)
class Key:
    """An `exact` digest of all but the floats, and `projections` of the `count` float values."""

    exact: str
    count: int
    projections: list[float]
    holds_function: bool

    @classmethod
    def of(cls, value: Any) -> Self:
        """The key of anything that has a digest. Which model a direction came from is left out."""
        exact, count, holds_function = hashlib.sha256(), 0, False
        # Unlike a Generator's, this stream is the same in every version of NumPy.
        random, projections = np.random.RandomState(0), np.zeros(_PROJECTIONS)
        for part in parts(value, ignore=(Origin,)):
            holds_function |= part is FUNCTION
            if isinstance(part, np.ndarray):
                floats, count = part.ravel(), count + 1
                non_finite = np.flatnonzero(~np.isfinite(floats))
                part = non_finite.tobytes() + np.nan_to_num(floats[non_finite]).tobytes()
                projections += _project(floats, random)
            exact.update(len(part).to_bytes(8, "little"))
            exact.update(part)
        return cls(exact.hexdigest(), count, projections.tolist(), holds_function)

    def distance(self, other: "Key") -> float:
        """The root-mean-square relative change of the floats; infinite if anything else differs."""
        if self.exact != other.exact:
            return math.inf
        distance = math.dist(self.projections, other.projections)
        return distance / math.sqrt(_PROJECTIONS * max(self.count, 1))


def _project(floats: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Project the unit vector and the log of its norm, so that small tensors count as well."""
    width = max(min(len(floats), _WIDTH), 1)
    projection = random.standard_normal((width, _PROJECTIONS))
    projected, squares = np.zeros(_PROJECTIONS), 0.0
    for start in range(0, len(floats), _BLOCK):
        block = floats[start : start + _BLOCK].astype(np.float64)
        block[~np.isfinite(block)] = 0
        rows = np.pad(block, (0, -len(block) % width)).reshape(-1, width)
        projected += (rows @ projection * random.standard_normal((len(rows), _PROJECTIONS))).sum(0)
        squares += float(block @ block)
    norm_axis, zero_point = random.standard_normal((2, _PROJECTIONS))
    norm = math.sqrt(squares)
    return projected / norm + norm_axis * math.log(norm) if norm else zero_point
