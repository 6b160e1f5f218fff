"""Labels: the other columns of a DataFrame of prompts. They are matched to prompts by position."""

import copy
from collections import Counter
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from credmech.errors import CredmechError
from credmech.prompts.lists import as_prompts
from credmech.stats.samples import as_array, group_codes, is_reordered, require_aligned
from credmech.store.tables.row_names import named_index_as_columns

_MUTABLE = (list, dict, set, tuple, np.ndarray)


def labels_of(prompts: object) -> pd.DataFrame | None:
    """A copy of a DataFrame's named index and its columns other than `prompt`, if it has any."""
    if not isinstance(prompts, pd.DataFrame):
        return None
    if not prompts.columns.is_unique:
        raise CredmechError(f"The DataFrame has a column twice: {list(prompts.columns)}.")
    all_columns = named_index_as_columns(prompts).items()
    columns = {name: _deep_copy(values) for name, values in all_columns if name != "prompt"}
    return pd.DataFrame(columns) if columns else None


def index_of(prompts: object) -> pd.Index | None:
    """The index of prompts that came as a DataFrame, or as a column of one."""
    return prompts.index if isinstance(prompts, pd.DataFrame | pd.Series) else None


def rows_of(values: object) -> pd.Series | None:
    """A Series' index with no values, to check its order later."""
    return pd.Series(0, values.index) if isinstance(values, pd.Series) else None


def require_paired(donors: Any, recipients: Any) -> None:
    """Refuse frames with the same rows in other orders, unless one is a shuffle of the other."""
    donor_index, index = index_of(donors), index_of(recipients)
    if donor_index is None or index is None or not is_reordered(donor_index, index):
        return
    if Counter(as_prompts(donors)) != Counter(as_prompts(recipients)):
        raise CredmechError(
            "Donors and recipients have the same rows in another order, but are paired by "
            "position. Take them from one DataFrame, or reset_index(drop=True) if that is meant."
        )


def pair_labels(donors: object, recipients: object) -> pd.DataFrame | None:
    """The recipients' labels under their own names, then the donors' as `donor_<name>`."""
    donor_labels, labels = labels_of(donors), labels_of(recipients)
    if donor_labels is None:
        return labels
    donor_labels = donor_labels.add_prefix("donor_")
    if labels is None:
        return donor_labels
    return pd.concat([_prefix_clashes(labels, donor_labels.columns), donor_labels], axis=1)


def with_labels(table: pd.DataFrame, labels: pd.DataFrame | None, by: str) -> pd.DataFrame:
    """`table`, followed by the labels at the positions in its column `by`.

    A label that has the name of one of the table's columns comes as `label_<name>`.
    """
    if labels is None:
        return table
    rows = _prefix_clashes(labels, table.columns).iloc[table[by].to_numpy()]
    return pd.concat([table, rows.set_axis(table.index)], axis=1)


def with_factors(table: pd.DataFrame) -> pd.DataFrame:
    """`table`, with a column for each field of its conditions if they are named tuples."""
    if not all(hasattr(condition, "_asdict") for condition in table["condition"]):
        return table
    factors = pd.DataFrame([condition._asdict() for condition in table["condition"]], table.index)
    if taken := [name for name in factors if name in table]:
        raise CredmechError(f"A condition's field cannot be called {taken[0]!r}, as a column is.")
    return pd.concat([table, factors], axis=1)


def label_column(labels: pd.DataFrame | None, name: str) -> pd.Series:
    """The label of that name, which every prompt must have."""
    if labels is None:
        raise CredmechError(
            f"{name!r} names a label, and these prompts have none. Give them as a DataFrame with "
            f"the columns 'prompt' and {name!r}."
        )
    if name not in labels:
        raise CredmechError(f"There is no label {name!r}; the labels are {list(labels)}.")
    if len(missing := np.flatnonzero(labels[name].isna())):
        raise CredmechError(f"The label {name!r} is missing for prompt {missing[0]}.")
    return labels[name]


def per_prompt_values(acts: object, values: Any) -> Any:
    """The label column of `acts` that a str names, or else `values` themselves."""
    if isinstance(values, str):
        return label_column(getattr(acts, "labels", None), values)
    require_same_order(values, getattr(acts, "frame_index", None), getattr(acts, "labels", None))
    return as_array(values) if hasattr(values, "detach") else values


def per_prompt_columns(acts: object, *columns: Any) -> list[Any]:
    """`per_prompt_values` of each column. If `acts` has no DataFrame, Series must be aligned."""
    if getattr(acts, "frame_index", None) is None and getattr(acts, "labels", None) is None:
        require_aligned(*columns)
    return [per_prompt_values(acts, column) for column in columns]


def require_same_order(
    values: object, index: pd.Index | None, labels: pd.DataFrame | None = None
) -> None:
    """Refuse a Series that has the rows of `index` in another order, unless it is from `labels`."""
    if index is None or not isinstance(values, pd.Series):
        return
    is_from_labels = labels is not None and values.index.is_(labels.index)
    if not is_from_labels and is_reordered(values.index, index):
        raise CredmechError(
            "This Series has the prompts' rows in another order than their DataFrame, but is "
            "matched by position. Take it from that DataFrame or the activations' .labels, or pass "
            ".to_numpy() if its order is the right one."
        )


def groups_in(labels: pd.DataFrame | None, groups: str | None) -> Int[np.ndarray, " prompt"] | None:
    """Each prompt's group as a number, by the label that `groups` names."""
    if groups is None:
        return None
    if not isinstance(groups, str):
        raise CredmechError(
            'groups names a column of the DataFrame of prompts, as in groups="article"; it cannot '
            f"be a {type(groups).__name__}."
        )
    values = label_column(labels, groups)
    return group_codes(values, len(values), f"groups={groups!r}")


def _deep_copy(values: pd.Series) -> pd.Series:
    """Copy a column with the lists and dicts in its cells, which pandas's deep copy shares."""
    if values.dtype != object:
        return values.reset_index(drop=True).copy()
    cells = (copy.deepcopy(cell) if isinstance(cell, _MUTABLE) else cell for cell in values)
    return pd.Series(np.fromiter(cells, object, len(values)), dtype=object)


def _prefix_clashes(labels: pd.DataFrame, taken: Collection[Hashable]) -> pd.DataFrame:
    used, names = {*taken, *labels.columns}, {}
    for name in labels.columns:
        if name in taken:
            free = f"label_{name}"
            while free in used:
                free = f"label_{free}"
            used.add(free)
            names[name] = free
    return labels.rename(columns=names)
