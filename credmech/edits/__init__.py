"""Edits and directions, as plain data. The functions that build edits are in `build`."""

from credmech.edits.direction import Direction
from credmech.edits.edit import Edit

__all__ = ["Direction", "Edit"]
