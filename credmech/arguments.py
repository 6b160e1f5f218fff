"""One parser for each kind of argument. Each returns a plain value, or raises an error naming it.

Python's, numpy's, torch's and pandas's numbers are all alike, and 2.0 is 2. Text is never a number,
and neither is True or False, so a boolean mask is never taken for the indices 0 and 1.
"""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
from jaxtyping import Int

from credmech.errors import CredmechError

Indices = Literal["all"] | int | Iterable[int] | None

MAX_ITEMS = 2**21
"""The most items that are taken from a range or an iterator, which may have no end."""
_MAX_LAYERS = 10_000


def as_whole(value: Any, name: str, least: int | None = None, most: int | None = None) -> int:
    """A whole number from `least` to `most`."""
    number = _to_int(value)
    low = -sys.maxsize if least is None else least
    high = sys.maxsize if most is None else most
    if number is None or not low <= number <= high:
        bounds = _describe_bounds(least, high if number and number > high else most)
        raise CredmechError(f"{name} must be a whole number{bounds}, not {value!r:.80}.")
    return number


def as_real(
    value: Any,
    name: str,
    least: float | None = None,
    most: float | None = None,
    *,
    exclusive: bool = False,
) -> float:
    """A finite number from `least` to `most`, or with `exclusive`, strictly between them."""
    number = _to_float(value)
    low = -math.inf if least is None else least
    high = math.inf if most is None else most
    if number is None or not low <= number <= high or (exclusive and number in (low, high)):
        bounds = _describe_bounds(least, most, exclusive)
        raise CredmechError(f"{name} must be a finite number{bounds}, not {value!r:.80}.")
    return number


def as_seed(value: Any, name: str = "seed") -> int:
    """A seed that numpy and torch both take. scikit-learn needs it modulo 2**32."""
    return as_whole(value, name, 0, 2**64 - 1)


def as_batch_size(value: Any) -> int | None:
    """A number of sequences or rows, or None to have it chosen."""
    return None if value is None else as_whole(value, "batch_size", 1)


def as_flag(value: Any, name: str) -> bool:
    """True or False, which may be given as 1 or 0."""
    flag = unboxed(value)
    if not isinstance(flag, Real) or flag not in (0, 1):
        raise CredmechError(f"{name} must be True or False, not {value!r:.80}.")
    return bool(flag)


def as_list(values: Any, name: str, *, ordered: bool = False) -> list[Any]:
    """The items of any collection or iterator, or one item alone in a list.

    A Series gives its values, whatever its index. A set has no order, so it is sorted,
    or refused if `ordered` says that the items' positions matter.
    """
    is_set = isinstance(values, set | frozenset)
    if isinstance(values, Mapping) or hasattr(values, "columns") or (is_set and ordered):
        raise CredmechError(f"{name} must be a list, not a {type(values).__name__}.")
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        return [values]
    if isinstance(values, list | tuple):
        return list(values)
    if is_set:
        return sorted(values, key=lambda item: (_to_float(item) or 0.0, str(item)))
    items = values if isinstance(values, range) else list(islice(values, MAX_ITEMS + 1))
    if items[MAX_ITEMS:]:
        raise CredmechError(f"{name} has more than {MAX_ITEMS:,} items.")
    return list(items)


def as_reals(values: Any, name: str) -> list[float]:
    """One or more finite numbers."""
    if not (items := as_list(values, name)):
        raise CredmechError(f"{name} is empty: give at least one number.")
    return [as_real(item, f"Each of {name}") for item in items]


def as_index(value: Any, name: str, count: int, *, from_end: bool = True) -> int:
    """An index into `count` items, made non-negative. With `from_end`, -1 is the last."""
    return as_whole(value, name, -count if from_end else 0, count - 1) % count


def as_indices(
    values: Any,
    name: str,
    count: int | None = None,
    *,
    from_end: bool = True,
    repeats: Literal["drop", "refuse"] = "drop",
) -> list[int]:
    """One or more indices, each once, in the order given.

    With the `count` of things to choose from, `"all"` and a slice work too, and negative indices
    are counted from the end. Without it they stay negative. `from_end=False` refuses them.
    """
    indices = as_index_array(values, name, count, from_end=from_end).tolist()
    if not indices:
        raise CredmechError(f"{name} is empty: it selects nothing.")
    counts = Counter(indices)
    if repeats == "refuse" and len(counts) < len(indices):
        raise CredmechError(f"{name} has {counts.most_common(1)[0][0]} more than once.")
    return list(counts)


def as_index_array(
    values: Any, name: str, count: int | None = None, *, from_end: bool = True
) -> Int[np.ndarray, " n"]:
    """Like `as_indices`, for a table's rows: there may be none, repeats, or many millions."""
    if count is not None and is_all(values):
        return np.arange(count)
    if count is not None and isinstance(values, slice):
        return np.arange(*as_slice(values, name).indices(count))
    high = sys.maxsize if count is None else count - 1
    low = -high - 1 if from_end else 0

    def require_within(*ends: int) -> None:
        for end in ends:
            if not low <= end <= high:
                allowed = "count from 0" if count is None else f"run from 0 to {high}"
                raise CredmechError(f"{name} has {end}, and its indices {allowed}.")

    values = values.numpy(force=True) if _is_integer_tensor(values) else values
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu" and values.ndim == 1:
        require_within(*([int(values.min()), int(values.max())] if len(values) else []))
        indices = values.astype(np.int64)
    elif isinstance(values, range) and values and count is not None:
        require_within(values[0], values[-1])
        indices = np.arange(values.start, values.stop, values.step)
    else:
        items = [_listed_index(item, name) for item in as_list(values, name)]
        require_within(*([min(items), max(items)] if items else []))
        indices = np.array(items, np.int64)
    return indices if count is None else np.where(indices < 0, indices + count, indices)


def as_layers(layers: Any) -> Literal["all"] | tuple[int, ...] | None:
    """`layers=` before the model's depth is known. None is left for the caller's default."""
    if layers is None or is_all(layers):
        return layers
    if len(listed := as_list(layers, "layers")) > _MAX_LAYERS:
        raise CredmechError(f"layers has {len(listed):,} items, far more than any model has.")
    return tuple(as_indices(listed, "layers"))


def as_slice(value: slice, name: str) -> slice:
    """The same slice, of plain ints."""
    start, stop, step = (
        None if bound is None else as_whole(bound, f"Each part of the slice in {name}")
        for bound in (value.start, value.stop, value.step)
    )
    if step == 0:
        raise CredmechError(f"The slice in {name} needs a step that is not 0.")
    return slice(start, stop, step)


def is_all(value: Any) -> bool:
    """Whether it is `"all"`. An array would answer `==` item by item."""
    return isinstance(value, str) and value == "all"


def unboxed(value: Any) -> Any:
    """The Python value in a numpy scalar, or in an array, tensor or Series of one element."""
    is_array = hasattr(value, "shape") and callable(getattr(value, "item", None))
    return value.item() if is_array and math.prod(value.shape) == 1 else value


def _listed_index(item: Any, name: str) -> int:
    if (index := _to_int(item)) is not None:
        return index
    if isinstance(unboxed(item), bool):
        raise CredmechError(
            f"{name} takes indices, not True or False. For a mask, give np.flatnonzero(mask)."
        )
    raise CredmechError(f"{name} takes a whole number or a flat list of them, not {item!r:.80}.")


def _is_integer_tensor(value: Any) -> bool:
    return hasattr(value, "is_floating_point") and not value.is_floating_point()


def _to_float(value: Any) -> float | None:
    number = unboxed(value)
    is_number = isinstance(number, Real) and not isinstance(number, bool)
    return float(number) if is_number and abs(number) <= sys.float_info.max else None


def _to_int(value: Any) -> int | None:
    if type(value) is int:
        return value
    number = unboxed(value)
    if isinstance(number, Integral):
        return None if isinstance(number, bool) else int(number)
    real = _to_float(number)
    return int(real) if real is not None and real.is_integer() else None


def _describe_bounds(least: float | None, most: float | None, exclusive: bool = False) -> str:
    if least is not None and most is not None and not exclusive:
        return f" from {least} to {most}"
    words = ("above", "below") if exclusive else ("of at least", "of at most")
    bounds = zip(words, (least, most), strict=True)
    return " and".join(f" {word} {bound}" for word, bound in bounds if bound is not None)
