"""What a stage works with: calls whose results are saved, resumed and shared among processes."""

import contextlib
import random
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch

from credmech.activations.values import Activations
from credmech.errors import CredmechError
from credmech.prompts import Prompt
from credmech.store import processes
from credmech.store.digests import digest
from credmech.store.runs import Run
from credmech.study.chunks import ChunkedCall
from credmech.study.results import Outcome, Skip, in_order

Item = TypeVar("Item")

PROMPTS_A_CHUNK = 32
_FIRST = "first token"


class StudyRun:
    """A stage's first argument. It has the `model`, `settings`, `design` and `folder`.

    Under several processes each runs the stage. Every method here divides its work among them
    and gives all the same result, so a stage is written as for one process.
    """

    def __init__(
        self, saved: Run, model: Any, settings: Any, design: Any, stage: str, earlier: Outcome
    ) -> None:
        self.model, self.settings, self.design, self.folder = model, settings, design, saved.folder
        self.saved, self.outcome = saved, Outcome()
        self._stage, self._earlier, self._inside = stage, earlier, False
        self._tables: dict[str, list[str]] = {}
        self._reseed("")

    def table(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *arguments: Any,
        by: str | Sequence[str] | None = None,
        part: str = "",
        chunk_size: int = PROMPTS_A_CHUNK,
        **options: Any,
    ) -> pd.DataFrame:
        """Save and give the table of `function(*arguments, **options)`, as `<name>.csv`.

        The function is a primitive, or your own that gives a DataFrame or a result. It is called
        on a chunk of the prompts at a time, with their own answers and edits. Saved chunks are
        keyed on the content of all arguments. Rows come in the order of the prompts.

        Args:
            by: Columns of the prompts whose rows must be in one call.
            part: Tells apart several calls of one stage whose rows form one table.
            chunk_size: About how many prompts are in a call.
        """
        call = ChunkedCall(function, arguments, options, by)

        def compute(groups: list[list[int]]) -> pd.DataFrame:
            table = _table(call, groups)
            if call.is_untried(groups):
                call.require_rowwise(_table(call, groups[:1]), table, name)
            return table

        saved_as = self._name(name, part)
        table = self._save(self.saved.rows, saved_as, call, compute, chunk_size)
        self._add(name, saved_as)
        if numbering := call.numbering(table):
            self.outcome.numbering[saved_as] = numbering
        return in_order(table, numbering)

    def activations(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *arguments: Any,
        by: str | Sequence[str] | None = None,
        part: str = "",
        chunk_size: int = PROMPTS_A_CHUNK,
        **options: Any,
    ) -> Activations:
        """As `table`, for `cm.cache` or a function like it. Each value has a row a prompt.

        They are for later stages, and no part of the results.
        """
        call = ChunkedCall(function, arguments, options, by)

        def compute(groups: list[list[int]]) -> dict[str, torch.Tensor]:
            return _tensors(call, groups, name)

        found = self._save(self.saved.tensors, self._name(name, part), call, compute, chunk_size)
        order = np.argsort([row for group in call.groups for row in group]).tolist() or ...
        keys = sorted((key for key in found if not key.startswith(_FIRST)), key=_in_numeric_order)
        values = {key: found[key][order] for key in keys}
        first_tokens = {}
        for key in (key for key in keys if f"{_FIRST} {key}" in found):
            first_tokens[key] = torch.zeros_like(values[key], dtype=torch.float64)
            first_tokens[key][found[f"{_FIRST} rows {key}"]] = found[f"{_FIRST} {key}"].double()
        frames = [each for each in call.given if isinstance(each, pd.DataFrame)]
        labels = frames[-1].drop(columns="prompt").reset_index(drop=True) if frames else None
        model = self.model
        return Activations(values, model.origin, model.n_layers, first_tokens, labels=labels)

    def keep(self, name: str, table: pd.DataFrame) -> None:
        """Save a table that the stage has worked out itself, as `<name>.csv`."""
        saved_as = self._name(name, self._agreed(f"{name} digest", digest(table)[:16]))
        self.saved.rows(saved_as, [0], lambda _: table, depends_on=())
        self._add(name, saved_as)

    def note(self, name: str, value: Any) -> Any:
        """Save a small value for the report, such as a chosen layer. It comes back as JSON has it.

        If a later command notes another value, the stages that need this one leave the results
        until they are run again.
        """
        self.outcome.notes[name] = self._agreed(name, value)
        return self.outcome.notes[name]

    def share(self, items: Iterable[Item], work: Callable[[Item], object]) -> None:
        """Call `work` once on each item, for files that it writes, such as an SAE a seed.

        It is called again in a resumed run.
        """
        with self._apart("share"):
            self.saved.share(items, work)

    def write(self, save: Callable[[Path], object]) -> None:
        """Call `save(run.folder)` once, to write files of your own."""
        self.share([self.folder], save)

    def keep_earlier(self) -> dict[str, Any]:
        """Keep the tables and notes that this stage saved in earlier commands; give those notes."""
        self.outcome.tables = self._earlier.whole_tables(self.saved) | self.outcome.tables
        self.outcome.numbering = self._earlier.numbering | self.outcome.numbering
        self.outcome.notes = self._earlier.notes | self.outcome.notes
        return dict(self._earlier.notes)

    def _add(self, name: str, saved_as: str) -> None:
        parts = self.outcome.tables[name] = self._tables.setdefault(name, [])
        if saved_as not in parts:
            parts.append(saved_as)

    def _agreed(self, name: str, value: Any) -> Any:
        """The first process's value."""
        saved_as = self._name(name, "")
        self.saved.write_note(saved_as, value)
        return self.saved.read_note(saved_as)

    def _name(self, name: str, part: str) -> str:
        if not re.fullmatch(r"\w[\w -]*", name):
            raise CredmechError(f"{name!r} must be made of letters, digits, spaces, - and _.")
        self._require_outside()
        return ".".join(filter(None, [self._stage, name, part]))

    def _save(
        self,
        save: Callable[..., Any],
        name: str,
        call: ChunkedCall,
        compute: Callable[..., Any],
        chunk_size: int,
    ) -> Any:
        most = max(1, chunk_size * len(call.groups) // max(call.count, 1))
        size = processes.even_chunk_size(len(call.groups), most)
        with self._apart(name):
            return save(name, call.groups, compute, size, depends_on=call.asked)

    @contextlib.contextmanager
    def _apart(self, name: str) -> Iterator[None]:
        self._require_outside()
        self._inside = True
        try:
            yield
        except Skip as reason:  # Only one of several processes would skip.
            raise CredmechError(f"Raise Skip in the stage itself: {reason}") from reason
        finally:
            self._inside = False
        self._reseed(name)

    def _require_outside(self) -> None:
        if self._inside:
            raise CredmechError(
                "Call the run's methods from the stage itself, not from a function that it was "
                "given: that one works on a part of the whole."
            )

    def _reseed(self, after: str) -> None:
        """What a stage draws must not depend on which chunks its process has computed."""
        seed_all(getattr(self.settings, "seed", 0), self._stage, after)


def seed_all(*place: object) -> None:
    """Seed Python's, NumPy's and torch's global generators by a place in the study."""
    seed = int(digest(place)[:8], 16)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _table(call: ChunkedCall, groups: list[list[int]]) -> pd.DataFrame:
    rows = [row for group in groups for row in group]
    with warnings.catch_warnings():
        # A table holds no transfer, and whether there is one is not for a chunk to say.
        warnings.filterwarnings("ignore", "transfer is undefined")
        result = call.on(rows)
    table = result if isinstance(result, pd.DataFrame) else getattr(result, "table", None)
    if not isinstance(table, pd.DataFrame):
        raise CredmechError(
            f"run.table needs a DataFrame or a result with a .table, not a {type(result).__name__}."
            " Use cm.measure for cm.score, cm.replies for cm.generate, and run.activations for "
            "cm.cache."
        )
    if "condition" in table and any(isinstance(cell, tuple) for cell in table["condition"]):
        if not all(hasattr(cell, "_fields") for cell in table["condition"]):
            raise CredmechError("Name conditions by a str, a number or a NamedTuple of factors.")
        table = table.drop(columns="condition")
    if numbering := call.numbering(table):
        return table.assign(**{numbering: np.array(rows)[table[numbering]]})
    has_objects = "prompt" in table and any(isinstance(cell, Prompt) for cell in table["prompt"])
    return table.drop(columns="prompt") if has_objects else table


def _tensors(call: ChunkedCall, groups: list[list[int]], name: str) -> dict[str, torch.Tensor]:
    rows = [row for group in groups for row in group]
    acts = call.on(rows)
    values = dict(acts)
    for key, value in values.items():
        if not torch.is_tensor(value) or (rows and len(value) != len(rows)):
            raise CredmechError(
                f"{key} of {name!r} must be a tensor with a row for each prompt. Cache one "
                "position, or pass pool='mean'; cm.collect stores all positions."
            )
    # Only some chunks may have an outsize first token, so those say which rows are theirs.
    for key, shares in acts.first_tokens.items() if isinstance(acts, Activations) else ():
        values |= {f"{_FIRST} {key}": shares, f"{_FIRST} rows {key}": torch.tensor(rows)}
    return values


def _in_numeric_order(name: str) -> list[Any]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]
