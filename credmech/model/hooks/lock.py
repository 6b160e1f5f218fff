"""Calls on one model take turns, since a call hooks the model for as long as it lasts."""

import threading
from weakref import WeakKeyDictionary

from torch import nn


class _Scopes(threading.local):
    """How many `model.hooks` blocks the present thread is in, and if one hooks the encoder."""

    depth = 0
    in_encoder = False


class Turns:
    """What all wrappers of one torch model share."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.hook_scopes = _Scopes()
        self.in_pass = False


_turns: WeakKeyDictionary[nn.Module, Turns] = WeakKeyDictionary()


def turns_of(model: nn.Module) -> Turns:
    """The same object for as long as the model lives."""
    return _turns.setdefault(model, Turns())
