"""Whether work that was done again gives what is saved, as far as rounding lets one tell."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from torch import Tensor


def tolerance(in_16_bits: bool) -> float:
    """The relative change that other batches or another device can make in a model's results."""
    return 3e-2 if in_16_bits else 1e-4


def same_frames(new: pd.DataFrame, saved: pd.DataFrame, within: float) -> bool:
    """Floats may differ by that share of their column's largest. All else must be equal."""
    if not len(new) and not len(saved):
        return True
    if len(new) != len(saved) or set(new) != set(saved):
        return False
    return all(_same_arrays(new[name].to_numpy(), saved[name].to_numpy(), within) for name in new)


def same_tensors(new: Mapping[str, "Tensor"], saved: Mapping[str, "Tensor"], within: float) -> bool:
    """Each vector of floats may move by that share of its own length."""
    import torch

    def same(a: "Tensor", b: "Tensor") -> bool:
        if a.shape != b.shape or b.ndim < 2 or not b.is_floating_point():
            allowed = within if b.is_floating_point() else 0
            return _same_arrays(a.double().numpy(), b.double().numpy(), allowed)
        a, b = (torch.nan_to_num(x.float()).double() for x in (a, b))
        return bool(((a - b).norm(dim=-1) <= within * b.norm(dim=-1)).all())

    return set(new) == set(saved) and all(same(new[n].detach().cpu(), saved[n]) for n in saved)


def same_values(new: Any, saved: Any, within: float) -> bool:
    """The same for JSON, and for what a cell of a table can hold."""
    if isinstance(new, dict) and isinstance(saved, dict):
        return set(new) == set(saved) and all(same_values(new[k], saved[k], within) for k in new)
    if isinstance(new, list | np.ndarray) and isinstance(saved, list | np.ndarray):
        pairs = zip(new, saved, strict=False)
        return len(new) == len(saved) and all(same_values(a, b, within) for a, b in pairs)
    if isinstance(new, float | np.floating) and isinstance(saved, float | np.floating):
        return bool(np.isclose(new, saved, rtol=within, atol=within / 10, equal_nan=True))
    return repr(new) == repr(saved)


def _same_arrays(new: np.ndarray, saved: np.ndarray, within: float) -> bool:
    if new.shape != saved.shape:
        return False
    if new.dtype.kind == saved.dtype.kind and new.dtype.kind in "mM":  # In whatever unit.
        return bool(np.array_equal(new, saved, equal_nan=True))
    if new.dtype.kind != "f" or saved.dtype.kind != "f":
        return same_values(new.tolist(), saved.tolist(), within)
    largest = np.abs(saved[np.isfinite(saved)]).max(initial=0)
    return bool(np.allclose(new, saved, rtol=0, atol=within * largest, equal_nan=True))
