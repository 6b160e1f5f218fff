"""Keep what a DataFrame's index says about its rows, where only columns are kept."""

import pandas as pd


def named_index_as_columns(table: pd.DataFrame) -> pd.DataFrame:
    """A new frame, with a column for each level of the index that has a name, as `groupby`'s."""
    named = [name for name in table.index.names if name is not None and name not in table]
    return table.reset_index(named) if named else table.copy()


def with_row_names(table: pd.DataFrame) -> pd.DataFrame:
    """The same, and an unnamed index of text, as `describe`'s, becomes the column `index`."""
    is_text = table.index.inferred_type == "string" and len(table) and table.index.name is None
    return named_index_as_columns(table.rename_axis("index") if is_text else table)
