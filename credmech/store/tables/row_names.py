"""Turn a DataFrame's index into columns, for formats that keep no index."""

import pandas as pd


def named_index_as_columns(table: pd.DataFrame) -> pd.DataFrame:
    """A copy with each named level of the index, as from `groupby`, as a column."""
    named = [name for name in table.index.names if name is not None and name not in table]
    return table.reset_index(named) if named else table.copy()


def with_row_names(table: pd.DataFrame) -> pd.DataFrame:
    """As `named_index_as_columns`, and an unnamed index of text becomes the column `index`."""
    is_text = table.index.inferred_type == "string" and len(table) and table.index.name is None
    return named_index_as_columns(table.rename_axis("index") if is_text else table)
