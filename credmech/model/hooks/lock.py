"""The lock that serialises calls on one model, since a call hooks the model while it lasts."""

import threading
from weakref import WeakKeyDictionary

from torch import nn


class _Scopes(threading.local):
    """How many `model.hooks` blocks the present thread is in, and if one hooks the encoder."""

    depth = 0
    in_encoder = False


class ModelLock:
    """The lock and hook state that all `Model`s around one torch model share."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.hook_scopes = _Scopes()
        self.in_pass = False


_locks: WeakKeyDictionary[nn.Module, ModelLock] = WeakKeyDictionary()


def lock_of(model: nn.Module) -> ModelLock:
    """The model's lock, which is the same object for as long as the model lives."""
    return _locks.setdefault(model, ModelLock())
