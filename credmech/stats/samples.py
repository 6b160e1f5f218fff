"""Check the rows that a statistic is given, and gather them into their groups."""

from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from credmech.arguments import as_list, as_real, as_whole, unboxed
from credmech.errors import CredmechError

Labels = Iterable[Hashable]

ONE_GROUP = "it takes at least two groups"
NO_SPREAD = "the values do not vary"


def as_array(values: Any) -> np.ndarray:
    """`np.asarray` that also takes a tensor on a GPU, in bfloat16 or with a gradient."""
    return np.asarray(values.tolist() if hasattr(values, "detach") else values)


def as_sample(
    values: ArrayLike, name: str = "values", ndim: int = 1
) -> Float[np.ndarray, "row ..."]:
    """Give `values` in double precision, refusing the wrong shape, no rows, NaN and infinity."""
    try:
        array = as_array(values).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise CredmechError(f"{name} must be numbers: {error}") from error
    if array.ndim != ndim:
        shape = "[row]" if ndim == 1 else "[row, point]"
        raise CredmechError(f"{name} must have the shape {shape}, not {list(array.shape)}.")
    if not array.size:
        raise CredmechError(f"There are no rows in {name}.")
    if len(bad := np.argwhere(~np.isfinite(array))):
        raise CredmechError(f"Row {bad[0][0]} of {name} is {array[tuple(bad[0])]}.")
    return array


def as_pair(
    a: ArrayLike, b: ArrayLike
) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
    """Give two samples whose rows belong together."""
    first, second = as_sample(a, "the first sample"), as_sample(b, "the second sample")
    if len(first) != len(second):
        raise CredmechError(f"Paired samples have {len(first)} and {len(second)} rows.")
    return first, second


def is_reordered(index: pd.Index, other: pd.Index) -> bool:
    """Whether two indexes have the same rows in different orders."""
    return not index.equals(other) and Counter(index) == Counter(other)


def require_aligned(*columns: object) -> None:
    """Refuse Series with the same index in different orders, since rows are paired by position."""
    indexes = [column.index for column in columns if isinstance(column, pd.Series | pd.DataFrame)]
    if any(is_reordered(a, b) for a, b in combinations(indexes, 2)):
        raise CredmechError(
            "Two of these Series have the same rows in another order, and would go by position. "
            "Take them from one DataFrame, or pass .to_numpy() if their order is the right one."
        )


def differences(a: ArrayLike, b: ArrayLike | None) -> Float[np.ndarray, " row"]:
    """Give `a - b` row by row, or `a` alone."""
    return as_sample(a) if b is None else np.subtract(*as_pair(a, b))


def group_codes(
    groups: Labels | None, n_rows: int, name: str = "groups"
) -> Int[np.ndarray, " row"]:
    """Number the groups from 0 as they appear. Without groups, each row is its own."""
    if groups is None:
        return np.arange(n_rows)
    if isinstance(groups, str):
        raise CredmechError(f"{name} takes a value for each row, not the name {groups!r}.")
    labels = as_list(groups, name, ordered=True)
    if not hasattr(groups, "tolist"):  # Tensors in a list would be told apart by their identity.
        labels = list(map(unboxed, labels))
    if len(labels) != n_rows:
        raise CredmechError(f"There are {len(labels)} {name} for {n_rows} rows; give one a row.")
    try:
        codes = pd.factorize(pd.Series(labels, dtype=object))[0]
    except TypeError as error:
        raise CredmechError(f"The values of {name} cannot name groups: {error}.") from error
    if (codes < 0).any():
        raise CredmechError(f"Row {codes.argmin()} of {name} is missing.")
    return codes


def group_sums(
    values: Float[np.ndarray, "row ..."], codes: Int[np.ndarray, " row"]
) -> Float[np.ndarray, "group ..."]:
    """Add up the rows of each group."""
    sums = np.zeros((codes.max() + 1, *values.shape[1:]))
    np.add.at(sums, codes, values)
    return sums


def group_means(
    values: Float[np.ndarray, "row ..."], codes: Int[np.ndarray, " row"]
) -> Float[np.ndarray, "group ..."]:
    """Average the rows of each group."""
    return (group_sums(values, codes).T / np.bincount(codes)).T


def mean_of_groups(
    values: Float[np.ndarray, "row cell"], groups: Labels | None
) -> Float[np.ndarray, " cell"]:
    """The mean in which each group counts once. Without groups, each row does."""
    return group_means(values, group_codes(groups, len(values))).mean(0)


def group_sides(side: ArrayLike, codes: Int[np.ndarray, " row"]) -> Bool[np.ndarray, " group"]:
    """Say on which side of a gap each group is, given that of each row."""
    rows = as_sample(side, "side")
    if len(rows) != len(codes) or not np.isin(rows, (0, 1)).all():
        raise CredmechError(f"side must be True or False for each of the {len(codes)} rows.")
    share = group_means(rows, codes)
    if not np.isin(share, (0, 1)).all():
        raise CredmechError(
            "A group has rows on both sides of the gap. Such data are paired: use t_interval "
            "or paired_test on the differences."
        )
    if share.min() == share.max():
        raise CredmechError("All rows are on one side of the gap.")
    return share == 1


def is_constant(values: Float[np.ndarray, "..."]) -> bool:
    """Say whether `values` differ by no more than rounding."""
    return bool(np.ptp(values) <= 1e-12 * np.abs(values).max())


def as_level(level: float) -> float:
    """A confidence level, such as 0.95."""
    return as_real(level, "level", 0, 1, exclusive=True)


def as_draws(draws: int) -> int:
    """A number of resamples."""
    return as_whole(draws, "draws", 1, 10**7)
