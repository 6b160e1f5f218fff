"""Edits and directions, as plain data."""

from credmech.edits.build import (
    ablate,
    add_noise,
    displace,
    interpolate,
    replace,
    steer,
    transform,
    zero,
)
from credmech.edits.direction import Direction
from credmech.edits.edit import Edit

__all__ = [
    "Direction",
    "Edit",
    "ablate",
    "add_noise",
    "displace",
    "interpolate",
    "replace",
    "steer",
    "transform",
    "zero",
]
