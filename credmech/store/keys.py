"""Keys of saved work: digests that tell another value from the same one, rounded otherwise.

A direction that is computed again from saved activations differs in its last bits on another
machine, and so would its digest. So a key has an exact digest of all but the floats, and a few
random projections of those. The distance of two keys' projections estimates the relative change
of the floats (Johnson and Lindenstrauss).
"""

import dataclasses
import hashlib
import math
from typing import Any, Self

import numpy as np

from credmech.model.origin import Origin
from credmech.store.digests import FUNCTION, parts

# About 16 steps of float32: what sums in another order do to a mean or a norm.
ROUNDING = 2e-6
# Floats that differ by less than this may be the same ones, from an ill-conditioned fit.
PERHAPS_ROUNDING = 1e-3
# The share of its length by which another batch or device can move a 16-bit activation.
ROUNDING_IN_16_BITS = 3e-2
_PROJECTIONS = 8
_WIDTH = 1024
_BLOCK = 4096 * _WIDTH


@dataclasses.dataclass(frozen=True)
class Key:
    """`exact` is the digest of all but the floats, which are `count` numbers or tensors."""

    exact: str
    count: int
    projections: list[float]
    holds_function: bool

    @classmethod
    def of(cls, value: Any) -> Self:
        """The key of anything that has a digest. Which model a direction came from is left out."""
        exact, count, function = hashlib.sha256(), 0, False
        # Unlike a Generator's, this stream is the same in every version of NumPy.
        random, projections = np.random.RandomState(0), np.zeros(_PROJECTIONS)
        for part in parts(value, ignore=(Origin,)):
            function |= part is FUNCTION
            if isinstance(part, np.ndarray):
                floats, count = part.ravel(), count + 1
                special = np.flatnonzero(~np.isfinite(floats))
                part = special.tobytes() + np.nan_to_num(floats[special]).tobytes()
                projections += _projected(floats, random)
            exact.update(len(part).to_bytes(8, "little"))
            exact.update(part)
        return cls(exact.hexdigest(), count, projections.tolist(), function)

    def distance(self, other: "Key") -> float:
        """The root-mean-square relative change of the floats; infinite if anything else differs."""
        if self.exact != other.exact:
            return math.inf
        distance = math.dist(self.projections, other.projections)
        return distance / math.sqrt(_PROJECTIONS * max(self.count, 1))


def _projected(floats: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Project the unit vector and the log of its length, so that small tensors count as well."""
    width = max(min(len(floats), _WIDTH), 1)
    across = random.standard_normal((width, _PROJECTIONS))
    projected, squares = np.zeros(_PROJECTIONS), 0.0
    for start in range(0, len(floats), _BLOCK):
        block = floats[start : start + _BLOCK].astype(np.float64)
        block[~np.isfinite(block)] = 0
        rows = np.pad(block, (0, -len(block) % width)).reshape(-1, width)
        projected += (rows @ across * random.standard_normal((len(rows), _PROJECTIONS))).sum(0)
        squares += float(block @ block)
    of_length, of_zero = random.standard_normal((2, _PROJECTIONS))
    length = math.sqrt(squares)
    return projected / length + of_length * math.log(length) if length else of_zero
