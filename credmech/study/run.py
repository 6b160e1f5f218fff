"""What a stage works with: calls whose results are saved, resumed and shared among processes."""

import contextlib
import itertools
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch

from credmech.activations.caching import cache
from credmech.activations.values import Activations
from credmech.arguments import as_whole
from credmech.errors import CredmechError
from credmech.generation import replies
from credmech.scoring import measure, sweep
from credmech.store import processes
from credmech.store.digests import digest
from credmech.store.files import PLAIN_NAME, json_digest
from credmech.store.runs import Run
from credmech.store.runs.engine_cache import current_cache
from credmech.store.runs.progress import Progress, progress, say
from credmech.study.chunk_results import (
    activations_of,
    numbering,
    require_rowwise,
    storable,
    table_of,
    tensors_of,
)
from credmech.study.chunks import ChunkedCall, rows_of
from credmech.study.results import Outcome, Skip, in_order

Item = TypeVar("Item")

PROMPTS_A_CHUNK = 32
# Seconds. A job that is over sooner has probably found its files from an earlier command.
_ONLY_READ = 2
# Their rows are known not to depend on each other.
_ROWWISE = (measure, sweep, replies, cache)


class StudyRun:
    """A stage's first argument. It has the `model`, `settings`, `design` and `folder`.

    Under several processes each runs the stage. Every method here divides its work among them
    and gives all the same result, so a stage is written as for one process.
    """

    def __init__(
        self,
        saved: Run,
        model: Any,
        settings: Any,
        design: Any,
        stage: str,
        earlier: Outcome,
        needed: Sequence[Outcome],
        counted: Mapping[str, Progress],
    ) -> None:
        self.model, self.settings, self.design, self.folder = model, settings, design, saved.folder
        self.saved, self.outcome = saved, Outcome()
        self._stage, self._earlier, self._inside = stage, earlier, False
        self._needed, self._counted = needed, counted
        self._tables: dict[str, list[str]] = {}
        self._calls = itertools.count()
        self._reseed(next(self._calls))

    def table(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *arguments: Any,
        by: str | Sequence[str] | None = None,
        part: object = "",
        chunk_size: int = PROMPTS_A_CHUNK,
        depends_on: Any = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Save and give the table of `function(*arguments, **options)`, as `<name>.csv`.

        The function is a primitive, or your own that gives a DataFrame or a result. It is called
        on a chunk of the prompts at a time, with their own answers and edits. Rows come in the
        order of the prompts. A resume refuses other arguments, and runs your own function again
        over the engine's saved results.

        Args:
            by: Columns of the prompts whose rows must be in one call.
            part: Tells apart several calls of one stage whose rows form one table.
            chunk_size: About how many prompts are in a call.
            depends_on: All that your function's rows depend on beside its arguments, such as a
                number that you raise with each edit. While that is the same, it is not run again.
        """
        call, saved_as = ChunkedCall(function, arguments, options, by), self._name(name, part)
        table = self._save(self.saved.rows, saved_as, call, table_of, chunk_size, depends_on, name)
        self._add(name, saved_as)
        if call.given and (column := numbering(table)):
            self.outcome.numbering[saved_as] = column
        return in_order(table, self.outcome.numbering.get(saved_as))

    def activations(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *arguments: Any,
        by: str | Sequence[str] | None = None,
        part: object = "",
        chunk_size: int = PROMPTS_A_CHUNK,
        depends_on: Any = None,
        **options: Any,
    ) -> Activations:
        """As `table`, for `cm.cache` or a function like it. Each value has a row a prompt.

        They are for later stages, and no part of the results.
        """
        call, saved_as = ChunkedCall(function, arguments, options, by), self._name(name, part)
        saved = self._save(self.saved.tensors, saved_as, call, tensors_of, chunk_size, depends_on)
        return activations_of(call, saved, next(iter(call.models), self.model))

    def keep(self, name: str, table: Any) -> None:
        """Save a table or a result that the stage has worked out itself, as `<name>.csv`."""
        table = storable(table)
        content = self._agreed(f"{name} digest", digest(table)[:16])
        saved_as = f"{self._name(name, '')}@{len(self._tables.get(name, ()))}-{content}"
        self.saved.rows(saved_as, [0], lambda _: table, depends_on=())
        self.outcome.asked[saved_as] = self.saved.id_of(saved_as)
        self._add(name, saved_as)

    def note(self, name: str, value: Any) -> Any:
        """Save a small value for the report, such as a chosen layer. It comes back as JSON has it.

        If a later command notes or saves something else, the stages that need this one leave the
        results until they are run again.
        """
        self.outcome.notes[name] = self._agreed(name, value)
        return self.outcome.notes[name]

    def share(self, items: Iterable[Item], work: Callable[[Item], object]) -> None:
        """Call `work` once on each item, for files that it writes, such as an SAE a seed.

        It is called again in a resumed run.
        """
        listed = list(items)
        with self._apart(), progress(self._stage, len(listed), "jobs") as shown:

            def job(number: int) -> None:
                began = time.monotonic()
                work(listed[number])
                count = shown.skip if time.monotonic() - began < _ONLY_READ else shown.advance
                count(number + 1 - shown.done)  # Other processes have done those in between.

            self.saved.share(range(len(listed)), job)

    def write(self, save: Callable[[Path], object]) -> None:
        """Call `save(run.folder)` once, to write files of your own."""
        self.share([self.folder], save)

    def keep_earlier(self) -> dict[str, Any]:
        """Keep the tables and notes that this stage saved in earlier commands; give those notes."""
        self.outcome.tables = self._earlier.whole_tables(self.saved) | self.outcome.tables
        self.outcome.numbering = self._earlier.numbering | self.outcome.numbering
        self.outcome.asked = self._earlier.asked | self.outcome.asked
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

    def _name(self, name: str, part: object) -> str:
        if not re.fullmatch(PLAIN_NAME, name):
            raise CredmechError(f"{name!r} must be made of letters, digits, spaces, - and _.")
        self._require_outside()
        return ".".join(filter(None, [self._stage, name, str(part)]))

    def _save(
        self,
        save: Callable[..., Any],
        name: str,
        call: ChunkedCall,
        compute: Callable[[ChunkedCall, list[int]], Any],
        chunk_size: int,
        depends_on: Any,
        table: str = "",
    ) -> Any:
        chunk_size = as_whole(chunk_size, "chunk_size", 1)
        most = max(1, chunk_size * len(call.groups) // max(call.count, 1))
        size = processes.even_chunk_size(len(call.groups), most)
        untried = [call] if call.function not in _ROWWISE else []
        tally = _Tally(self._counted[table], call) if table in self._counted else None
        if call.count and not self.saved.has(name):
            say(f"  {name}: {call.count:,} prompts")

        def chunk(groups: list[list[int]]) -> Any:
            self._reseed(name, groups[0])
            found = compute(call, rows_of(groups))
            if untried and len(groups) > 1:
                try:
                    alone = compute(untried.pop(), groups[-1])
                except CredmechError as error:
                    raise CredmechError(
                        f"{name!r} is cut into chunks, and fails on one prompt alone: {error} "
                        "Keep rows together with by=, or give two sets of prompts as two arguments."
                    ) from error
                require_rowwise(call, alone, found, name)
            if tally and not ((cache := current_cache.get()) and cache.is_resumed):
                tally.add(rows_of(groups), len(found))
            return found

        upstream = json_digest([outcome.asked for outcome in (*self._needed, self.outcome)])
        with self._apart():
            asked = call.asked(depends_on, upstream)
            found = save(name, call.groups, chunk, size, depends_on=asked)
        if tally:
            tally.reach(len(found))
        self.outcome.asked[name] = self.saved.id_of(name)
        return found

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        self._require_outside()
        self._inside = True
        try:
            yield
        except Skip as reason:  # Only one of several processes would skip.
            raise CredmechError(f"Raise Skip in the stage itself: {reason}") from reason
        finally:
            self._inside = False
        self._reseed(next(self._calls))

    def _require_outside(self) -> None:
        if self._inside:
            raise CredmechError(
                "Call the run's methods from the stage itself, not from a function that it was "
                "given: that one works on a part of the whole."
            )

    def _reseed(self, *place: object) -> None:
        """What a stage draws must not depend on which chunks its process has computed."""
        seed_all(getattr(self.settings, "seed", 0), self._stage, *place)


class _Tally:
    """Counts a call's rows toward the whole run's, with those that this process passes over."""

    def __init__(self, whole: Progress, call: ChunkedCall) -> None:
        self._whole, self._before, self._shared = whole, whole.done, processes.in_group()
        self._places = {prompt: place for place, prompt in enumerate(call.order, 1)}
        self._computing = False

    def add(self, prompts: list[int], n_rows: int) -> None:
        """Count a chunk. Those before it were saved earlier, or are other processes'."""
        self._whole.advance(n_rows)
        if prompts:
            self.reach(n_rows * self._places[prompts[-1]] // len(prompts))
        self._computing = True

    def reach(self, n_rows: int) -> None:
        """Count all of the call's first `n_rows`."""
        count = self._whole.advance if self._shared and self._computing else self._whole.skip
        count(self._before + n_rows - self._whole.done)


def seed_all(*place: object) -> None:
    """Seed Python's, NumPy's and torch's global generators by a place in the study."""
    seed = int(digest(place)[:8], 16)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
