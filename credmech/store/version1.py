"""What a run folder of format version 1 recorded of a stage's items."""

from collections.abc import Mapping, Sequence
from typing import Any

from credmech.store.files import json_digest


class _NotWhole(Exception):
    pass


def items_digest(items: Sequence[Any]) -> str | None:
    """Their `items_digest`, or None where that left out something and so proves nothing.

    It left out folders, all but five digits of a float, and the content of objects.
    """
    try:
        return json_digest(_outline(list(items)))
    except _NotWhole:
        return None


def _outline(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and float(f"{value:.5g}") == value:
        return f"{value:.5g}"
    if isinstance(value, Mapping):
        return {str(key): _outline(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_outline(inner) for inner in value]
    raise _NotWhole
