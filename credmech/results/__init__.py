"""What all results share: they compare by content, show in a notebook, and save to one file."""

from credmech.results.base import Result

__all__ = ["Result"]
