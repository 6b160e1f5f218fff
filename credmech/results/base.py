"""The base class of results."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from PIL import Image

from credmech.errors import CredmechError
from credmech.results.files import write_result
from credmech.store.files import PathLike


class Result:
    """Has a `.table`, a `.plot()` and `.save(path)`. A notebook shows the first two.

    `load_result` reads what `save` wrote. Results with equal content are equal, NaN included.

    A subclass gives its name in files, as in `class Scores(Result, kind="scores")`, and is listed
    in `results/loading.py`. That name and those of its fields are part of the file format: they
    never change, and a new field needs a default. A dataclass passes `eq=False`.
    """

    _kind: ClassVar[str | None]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__()
        cls._kind = kind

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Result) or type(other) is not type(self):
            return NotImplemented
        return _same(self._fields(), other._fields())

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically. It replaces a saved result, and no other file."""
        if self._kind is None:
            raise CredmechError(
                f"A {type(self).__name__} cannot be saved: load_result can read only credmech's "
                "own result classes."
            )
        if Path(path).suffix.lower() in (".html", ".htm", ".csv", ".png", ".jpg", ".svg", ".pdf"):
            raise CredmechError(
                f"save writes a safetensors file, not {path}. Use .table.to_csv for the table, or "
                ".plot().write_html or .write_image for the figure."
            )
        write_result(Path(path), self._kind, self._fields())

    def _ipython_display_(self: Any) -> None:
        from IPython.display import display

        display(self.plot(), self.table)

    def _fields(self: Any) -> dict[str, Any]:
        """What is saved and compared: plain data, tensors, tables and images, by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(**fields)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor | np.ndarray):
        if type(a) is not type(b) or (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        equal: Any = a == b
        both_nan = (a != a) & (b != b)
        return bool((equal | both_nan).all())
    if isinstance(a, pd.DataFrame):
        return a.equals(b)
    if isinstance(a, Image.Image) and isinstance(b, Image.Image):
        return (a.mode, a.size, a.tobytes()) == (b.mode, b.size, b.tobytes())
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return _same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        # A named tuple comes back from a file with its name and fields, but not its class.
        alike = type(a).__name__ == type(b).__name__
        return alike and len(a) == len(b) and all(map(_same, a, b))
    if isinstance(b, torch.Tensor | np.ndarray | pd.DataFrame):
        return False
    return a is b or bool(a == b) or bool(a != a and b != b)
