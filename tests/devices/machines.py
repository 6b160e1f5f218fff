"""The machines that labs have, and how to compare their results with a CPU's."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache, partial
from numbers import Real

import numpy as np
import pandas as pd
import torch

import credmech as cm
from tests.devices import pretend
from tests.support import shared
from tests.tiny import checkpoint


@dataclasses.dataclass(frozen=True)
class Machine:
    pretend: Callable
    devices: tuple[str, ...]
    dtype: str = "float32"

    @cache  # noqa: B019
    def model(self, family):
        """Where `load` puts it when it is told nothing but how to split it."""
        split = {"device_map": pretend.halves(shared(family))} if len(self.devices) > 1 else {}
        options = {"device": "cpu"} if self.devices == ("cpu",) else split
        with self.pretend():
            model = cm.load(checkpoint(family), dtype=self.dtype, **options)
            assert {str(p.device) for p in model.anatomy.blocks.parameters()} == set(self.devices)
        return model

    @property
    def on_cpu(self):
        return Machine(nullcontext, ("cpu",), self.dtype)


MACHINES = {
    "one_gpu": Machine(pretend.cuda, ("cuda:0",)),
    "two_gpus": Machine(partial(pretend.cuda, count=2), ("cuda:0", "cuda:1")),
    "capability_7": Machine(partial(pretend.cuda, capability=7), ("cuda:0",), "bfloat16"),
    "apple": Machine(pretend.mps, ("mps:0",)),
}


def leaves(value, path="result"):
    """Each array, number and text in a result, by its path. A tensor must lie on the CPU."""
    if isinstance(value, torch.Tensor):
        assert value.device.type == "cpu", f"{path} lies on {value.device}"
        return {path: value.detach().numpy()}
    if isinstance(value, pd.Series | np.ndarray | Real):
        return {path: np.asarray(value)}
    if isinstance(value, Mapping | pd.DataFrame):
        parts = value.items()
    elif isinstance(value, list | tuple):
        parts = enumerate(value)
    elif dataclasses.is_dataclass(value):
        parts = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    else:
        return {path: np.asarray(repr(value))}
    return {k: v for name, part in parts for k, v in leaves(part, f"{path}/{name}").items()}


def require_equal(found, expected, dtype):
    """A GPU's plan has other batches than a CPU's, so sums are rounded in another order."""
    assert found.keys() == expected.keys()
    for path, theirs in expected.items():
        if theirs.dtype.kind == "f":
            size = np.abs(np.nan_to_num(theirs)).max(initial=1)
            tolerance = size * (1e-4 if dtype == "float32" else 0.1)
            np.testing.assert_allclose(found[path], theirs, rtol=0, atol=tolerance, err_msg=path)
        else:
            np.testing.assert_array_equal(found[path], theirs, err_msg=path)
