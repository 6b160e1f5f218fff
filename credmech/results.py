"""How results show in a notebook."""

from typing import Any


class Displayed:
    """A result with a `plot()` and a `table` shows both when it ends a notebook's cell."""

    def _ipython_display_(self: Any) -> None:
        from IPython.display import display

        display(self.plot(), self.table)
