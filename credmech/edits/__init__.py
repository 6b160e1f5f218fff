"""Edits and directions, as plain data."""

from credmech.edits.build import ablate, displace, interpolate, replace, steer, transform
from credmech.edits.direction import Direction
from credmech.edits.edit import Edit

__all__ = [
    "Direction",
    "Edit",
    "ablate",
    "displace",
    "interpolate",
    "replace",
    "steer",
    "transform",
]
