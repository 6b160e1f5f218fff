"""Count what a call asks of a pretend GPU: waits, queued copies and operators.

    with pretend.cuda(), Traffic() as seen:
        cm.score(model, prompts, readout)
    seen.waits.most_common()

A wait is what `torch.cuda.set_sync_debug_mode` warns of: a copy to the host, a copy from memory
that is not pinned, or an operator whose result's size the host must learn.
"""

import sys
from collections import Counter

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.devices.pretend import CPU, _device, _storage, _tensors

_READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "__format__"}
_READS |= {"equal", "allclose", "__contains__"}
_SIZED_BY_VALUES = {"nonzero", "unique", "unique_consecutive", "masked_select", "bincount"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_FROM_LISTS = {"tensor", "as_tensor", "new_tensor"}


class Traffic(TorchFunctionMode):
    """Each counter goes by the calling line. `fetched` has the bytes of each copy to the host."""

    def __init__(self):
        super().__init__()
        self.waits, self.queued, self.operators = Counter(), Counter(), Counter()
        self.fetched = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        result = function(*args, **kwargs)
        if name != "__get__":
            with torch._C.DisableTorchFunction():
                self._count(name, args, kwargs, result)
        return result

    def _count(self, name, args, kwargs, result):
        inputs, outputs = _tensors([*args, *kwargs.values()]), _tensors([result])
        if name == "pin_memory":
            _storage(result).is_pretend_pinned = True
        if all(_device(tensor) == CPU for tensor in (*inputs, *outputs)):
            return
        if name in ("to", "cpu", "cuda", "copy_"):
            source, target = (args[1], args[0]) if name == "copy_" else (args[0], result)
            if _device(source) != CPU and _device(target) == CPU:
                self.fetched.append(target.nbytes)
                self.waits[_caller()] += 1
            elif _device(source) == CPU and _device(target) != CPU:
                is_pinned = getattr(_storage(source), "is_pretend_pinned", False)
                is_queued = is_pinned and kwargs.get("non_blocking")
                (self.queued if is_queued else self.waits)[_caller()] += 1
        elif name in _READS | _SIZED_BY_VALUES or _copies_or_counts(name, args, result):
            self.waits[_caller()] += 1
        known = {id(_storage(tensor)) for tensor in inputs}
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if is_in_place or any(id(_storage(tensor)) not in known for tensor in outputs):
            self.operators[_caller()] += 1


def _copies_or_counts(name, args, result):
    """Whether a list or a CPU tensor must go to the device, or a mask's hits must be counted."""
    if name in _FROM_LISTS:
        is_from_host = not isinstance(args[-1], Tensor) or _device(args[-1]) == CPU
        return is_from_host and result.numel() > 0
    if name not in _INDEXING:
        return False
    parts = args[1] if isinstance(args[1], tuple) else (args[1],)
    indices = [part for part in parts if isinstance(part, Tensor) and part.ndim]
    is_listed = any(isinstance(part, list) for part in parts)
    return is_listed or any(_device(index) == CPU or index.dtype == torch.bool for index in indices)


def _caller():
    """The innermost line of credmech or transformers, past the helpers that only copy."""
    frame = sys._getframe()
    while frame.f_back:
        file = frame.f_code.co_filename
        for package in ("credmech", "transformers"):
            path = file.rpartition(f"/{package}/")[2]
            if (
                path not in (file, "transfers.py")
                and "site-packages" not in path
                and "tests/" not in path
            ):
                return f"{package}/{path}:{frame.f_lineno}"
        frame = frame.f_back
    return "elsewhere"
