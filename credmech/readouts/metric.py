"""A readout that is the user's own function of the logits and a label."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from credmech.errors import CredmechError
from credmech.prompts.labels import rows_of
from credmech.store.digests import digest
from credmech.transfers import upload


@dataclass(frozen=True, eq=False, repr=False)
class Metric:
    """Your own `function(logits [batch, vocab], labels [batch]) -> [batch]`.

    `labels` is a tensor, array, list or Series with one label for each prompt, by position. The
    function gets numbers as a tensor on the logits' device, and strings as a numpy array.
    """

    digest_tag = "Metric"

    function: Callable[[Float[Tensor, "batch vocab"], Any], Float[Tensor, " batch"]]
    labels: Any

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise CredmechError(
                f"Metric takes a function and then labels, not a {type(self.function).__name__}."
            )
        object.__setattr__(self, "rows", rows_of(self.labels))
        object.__setattr__(self, "labels", _copy_of_labels(self.labels))

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"Metric({name}, {len(self.labels)} labels)"

    @property
    def digest(self) -> str:
        """The SHA-256 of the labels. The function is not part of it."""
        return digest(self)

    def content(self) -> tuple[Any, Any]:
        """For a digest: a function, whatever else the callable may be, and the labels."""
        return self.for_prompt, self.labels

    def for_prompt(self, index: int, count: int) -> "Function":
        """The function of the logits alone, for prompt `index` of `count`."""
        if len(self.labels) != count:
            raise CredmechError(f"The Metric has {len(self.labels)} labels for {count} prompts.")

        def function(logits: Float[Tensor, "1 vocab"]) -> Float[Tensor, "1"]:
            label = self.labels[[index]]  # A copy, which the function may change.
            is_number = isinstance(label, Tensor)
            return self.function(logits, upload(label, logits.device) if is_number else label)

        return function


def _copy_of_labels(labels: Any) -> Tensor | np.ndarray:
    """Strings in an array; numbers in a tensor, in fp32 as the logits are, or in int64."""
    is_scalar = getattr(labels, "ndim", 1) == 0 or not isinstance(labels, Iterable)
    if is_scalar or isinstance(labels, str | Mapping | Set | pd.DataFrame):
        raise CredmechError(
            "A Metric's labels are a tensor, array, list or Series with one for each prompt, such "
            f"as frame['target'], not {labels!r:.80}."
        )
    if isinstance(labels, Tensor):
        array = (labels.float() if labels.is_floating_point() else labels).numpy(force=True)
    elif isinstance(labels, np.ndarray) and labels.dtype.kind in "biuf":
        array = labels
    else:
        listed = [label.tolist() if hasattr(label, "tolist") else label for label in labels]
        if missing := [n for n, label in enumerate(listed) if pd.isna(label) is True]:
            raise CredmechError(f"The Metric's label for prompt {missing[0]} is missing.")
        if listed and all(isinstance(label, str) for label in listed):
            return np.array(listed, dtype=object)
        try:
            array = np.array(listed)
        except ValueError as error:
            raise CredmechError("A Metric's labels must all have one shape.") from error
    dtypes = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}
    if array.dtype.kind not in dtypes:
        raise CredmechError(f"A Metric's labels are all numbers or all strings: {labels!r:.80}.")
    if len(nans := np.argwhere(np.isnan(array))):
        raise CredmechError(f"The Metric's label for prompt {nans[0, 0]} is missing.")
    return torch.from_numpy(np.array(array, dtypes[array.dtype.kind], order="C"))


Function = Callable[[Float[Tensor, "batch vocab"]], Float[Tensor, " batch"]]
