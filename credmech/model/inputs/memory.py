"""An LRU cache with a bound in bytes, for encoded images and for what the steps of a fit share."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from credmech.model.text.encoding import tensor_bytes


class BoundedCache:
    """Keeps the most recently used values, up to `max_bytes` in all."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0
        self._items: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def get(self, key: Hashable) -> Any:
        """The stored value, or None."""
        if key not in self._items:
            return None
        self._items.move_to_end(key)
        return self._items[key][0]

    def put(self, key: Hashable, value: Any) -> None:
        """Store a value, dropping the least recently used to make room."""
        self.bytes -= self._items.pop(key, (None, 0))[1]
        size = tensor_bytes(value)
        if size <= self.max_bytes:
            self._items[key] = (value, size)
            self.bytes += size
        while self.bytes > self.max_bytes:
            self.bytes -= self._items.popitem(last=False)[1][1]


class RememberScope(threading.local):
    """The memory of the `remember` block that the present thread is in, if any."""

    memory: BoundedCache | None = None
