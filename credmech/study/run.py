"""The `run` that a stage gets: calls that are saved, resumed and shared among processes."""

import contextlib
import itertools
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch

from credmech.activation_cache import Activations
from credmech.activations.caching import cache
from credmech.arguments import as_whole
from credmech.errors import CredmechError
from credmech.generation import replies
from credmech.sae.coder import bind_sae
from credmech.sae.saving import has_sae
from credmech.sae.training.job import load_from_run, save_in_run
from credmech.scoring import measure, sweep
from credmech.store import processes
from credmech.store.digests import digest
from credmech.store.files import PLAIN_NAME, json_digest
from credmech.store.keys import PERHAPS_ROUNDING, ROUNDING_IN_16_BITS, Key
from credmech.store.runs import Run
from credmech.store.runs.engine_cache import current_cache
from credmech.store.runs.progress import Progress, progress, say
from credmech.study.chunk_results import (
    activations_of,
    numbering_column,
    require_rowwise,
    storable,
    table_of,
    tensors_of,
)
from credmech.study.chunks import ChunkedCall, rows_of
from credmech.study.results import Outcome, Skip, in_order

T = TypeVar("T")

PROMPTS_PER_CHUNK = 32
# Seconds. A job that is over sooner has probably found its files from an earlier command.
_RESUMED_JOB_SECONDS = 2
# Their rows are known not to depend on each other.
_ROWWISE = (measure, sweep, replies, cache)


class StudyRun:
    """A stage's first argument. It has the `model`, `settings`, `design` and `folder`.

    Under several processes each runs the stage. Every method here divides its work among them
    and returns the same result to all, so a stage is written as for one process.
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
        trackers: Mapping[str, Progress],
    ) -> None:
        self.model, self.settings, self.design, self.folder = model, settings, design, saved.folder
        self.saved, self.outcome = saved, Outcome()
        self._stage, self._earlier, self._is_in_function = stage, earlier, False
        self._needed, self._trackers = needed, trackers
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
        chunk_size: int = PROMPTS_PER_CHUNK,
        depends_on: Any = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Save and return the table of `function(*arguments, **options)`, as `<name>.csv`.

        The function is a primitive, or your own that returns a DataFrame or a result. It is called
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
        call, saved_as = ChunkedCall(function, arguments, options, by), self._saved_name(name, part)
        table = self._save(self.saved.rows, saved_as, call, table_of, chunk_size, depends_on, name)
        self._add_part(name, saved_as)
        if call.prompt_sets and (column := numbering_column(table)):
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
        chunk_size: int = PROMPTS_PER_CHUNK,
        depends_on: Any = None,
        **options: Any,
    ) -> Activations:
        """As `table`, for `cm.cache` or a function like it that has one row for each prompt.

        The activations are for later stages, and are not part of the results.
        """
        call, saved_as = ChunkedCall(function, arguments, options, by), self._saved_name(name, part)
        saved = self._save(self.saved.tensors, saved_as, call, tensors_of, chunk_size, depends_on)
        return activations_of(call, saved, next(iter(call.models), self.model))

    def keep(self, name: str, table: Any) -> None:
        """Save a table or a result that the stage has computed itself, as `<name>.csv`."""
        table = storable(table)
        content = self._broadcast(f"{name} digest", digest(table)[:16])
        saved_as = f"{self._saved_name(name, '')}@{len(self._tables.get(name, ()))}-{content}"
        self.saved.rows(saved_as, [0], lambda _: table, depends_on=())
        self.outcome.asked[saved_as] = self.saved.id_of(saved_as)
        self._add_part(name, saved_as)

    def note(self, name: str, value: Any) -> Any:
        """Save a small value for the report, such as a chosen layer, and return it as read back.

        If a later command notes or saves something else, the stages that need this one leave the
        results until they are run again.
        """
        self.outcome.notes[name] = self._broadcast(name, value)
        return self.outcome.notes[name]

    def share(
        self, items: Iterable[T], work: Callable[[T], object], *, uses_model: bool = False
    ) -> None:
        """Call `work` once on each item, for files that it writes, such as one SAE per seed.

        It is called again in a resumed run. To run a sharded model it needs `uses_model`: every
        process then calls it on every item, and it writes files within `run.saved.once`.
        """
        listed = list(items)
        with self._in_user_function(), progress(self._stage, len(listed), "jobs") as tracker:

            def job(number: int) -> None:
                began = time.monotonic()
                work(listed[number])
                count = (
                    tracker.skip
                    if time.monotonic() - began < _RESUMED_JOB_SECONDS
                    else tracker.advance
                )
                count(number + 1 - tracker.done)  # Other processes have done those in between.

            self.saved.share(range(len(listed)), job, uses_model=uses_model)

    def write(self, save: Callable[[Path], object]) -> None:
        """Call `save(run.folder)` once, to write files of your own."""
        self.share([self.folder], save)

    def sae(
        self, folder: Path, activations: torch.Tensor, train: Callable[[torch.Tensor], Any]
    ) -> Any:
        """Return the SAE in `folder`, within the run. If there is none, save `train(activations)`.

        One that was trained on other activations is refused. Train within `share`.
        """
        key = Key.of(activations)
        if not has_sae(folder):
            trained = train(activations)
            trained.cfg.metadata.credmech_states = asdict(key)
            save_in_run(bind_sae(trained, self.model), self.saved, folder)
        saved = load_from_run(self.saved, folder)
        # An SAE from before version 3 of the run folder does not record what it was trained on.
        saved_key = saved.cfg.metadata.credmech_states
        rounding = ROUNDING_IN_16_BITS if self.model.in_low_precision else PERHAPS_ROUNDING
        if saved_key is not None and key.distance(Key(**saved_key)) > rounding:
            raise CredmechError(
                f"The SAE in {folder} was trained on other activations than the model gives now. "
                f"Choose another folder, or delete {folder.parent} to train anew."
            )
        return saved

    def keep_earlier(self) -> dict[str, Any]:
        """Keep this stage's tables and notes from earlier commands, and return those notes."""
        self.outcome.tables = self._earlier.whole_tables(self.saved) | self.outcome.tables
        self.outcome.numbering = self._earlier.numbering | self.outcome.numbering
        self.outcome.asked = self._earlier.asked | self.outcome.asked
        self.outcome.notes = self._earlier.notes | self.outcome.notes
        return dict(self._earlier.notes)

    def _add_part(self, name: str, saved_as: str) -> None:
        parts = self.outcome.tables[name] = self._tables.setdefault(name, [])
        if saved_as not in parts:
            parts.append(saved_as)

    def _broadcast(self, name: str, value: Any) -> Any:
        """Return the main process's value in every process."""
        saved_as = self._saved_name(name, "")
        self.saved.write_note(saved_as, value)
        return self.saved.read_note(saved_as)

    def _saved_name(self, name: str, part: object) -> str:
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
        max_groups = max(1, chunk_size * len(call.groups) // max(call.count, 1))
        size = processes.even_chunk_size(len(call.groups), max_groups)
        unchecked = [call] if call.function not in _ROWWISE else []
        counter = _RowCounter(self._trackers[table], call) if table in self._trackers else None
        if call.count and not self.saved.has(name):
            say(f"  {name}: {call.count:,} prompts")

        def compute_chunk(groups: list[list[int]]) -> Any:
            self._reseed(name, groups[0])
            result = compute(call, rows_of(groups))
            if unchecked and len(groups) > 1:
                try:
                    alone = compute(unchecked.pop(), groups[-1])
                except CredmechError as error:
                    raise CredmechError(
                        f"{name!r} is split into chunks, and fails on one prompt alone: {error} "
                        "Keep rows together with by=, or give two sets of prompts as two arguments."
                    ) from error
                require_rowwise(call, alone, result, name)
            if counter and not ((cache := current_cache.get()) and cache.is_resumed):
                counter.add(rows_of(groups), len(result))
            return result

        upstream = json_digest([outcome.asked for outcome in (*self._needed, self.outcome)])
        with self._in_user_function():
            dependencies = call.dependencies(depends_on, upstream)
            result = save(name, call.groups, compute_chunk, size, depends_on=dependencies)
        if counter:
            counter.reach(len(result))
        self.outcome.asked[name] = self.saved.id_of(name)
        return result

    @contextlib.contextmanager
    def _in_user_function(self) -> Iterator[None]:
        self._require_outside()
        self._is_in_function = True
        try:
            yield
        except Skip as reason:  # Only one of several processes would skip.
            raise CredmechError(f"Raise Skip in the stage itself: {reason}") from reason
        finally:
            self._is_in_function = False
        self._reseed(next(self._calls))

    def _require_outside(self) -> None:
        if self._is_in_function:
            raise CredmechError(
                "Call the run's methods from the stage itself, not from a function that it was "
                "given: that function sees only one chunk of the work."
            )

    def _reseed(self, *place: object) -> None:
        """Seed by position, so that draws do not depend on which chunks a process computed."""
        seed_all(getattr(self.settings, "seed", 0), self._stage, *place)


class _RowCounter:
    """Counts a call's rows toward the run's progress, including those computed elsewhere."""

    def __init__(self, tracker: Progress, call: ChunkedCall) -> None:
        self._tracker, self._before, self._shared = tracker, tracker.done, processes.in_group()
        self._places = {prompt: place for place, prompt in enumerate(call.order, 1)}
        self._computing = False

    def add(self, prompts: list[int], n_rows: int) -> None:
        """Count a chunk. Those before it were saved earlier, or are other processes'."""
        self._tracker.advance(n_rows)
        if prompts:
            self.reach(n_rows * self._places[prompts[-1]] // len(prompts))
        self._computing = True

    def reach(self, n_rows: int) -> None:
        """Count the call's first `n_rows` as done."""
        count = self._tracker.advance if self._shared and self._computing else self._tracker.skip
        count(self._before + n_rows - self._tracker.done)


def seed_all(*place: object) -> None:
    """Seed Python's, NumPy's and torch's global generators with a digest of `place`."""
    seed = int(digest(place)[:8], 16)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
