"""Run folders: long work, saved in chunks, that goes on where it stopped.

with open_run("out", "my-sweep", {"model": model.describe(), "seed": 0}) as run:
    table = run.rows("scores", prompts, lambda chunk: cm.measure(model, chunk, readout))

read_run("out").read_rows("scores")  # later, with no model

Under `torchrun` or `accelerate launch` the same code shares out its chunks among the processes.
"""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd

from credmech.arguments import as_whole
from credmech.errors import CredmechError
from credmech.store import files, processes
from credmech.store.manifest import MANIFEST_NAME, Manifest
from credmech.store.requests import Request
from credmech.store.runs.engine_cache import using_cache
from credmech.store.runs.locks import lock_folder
from credmech.store.runs.progress import progress, say
from credmech.store.runs.saved_runs import SavedRun
from credmech.store.runs.stages import Note, Stage, StagePlan

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
R = TypeVar("R")


class Run(SavedRun):
    """A run folder that this process may write. `open_run` gives one.

    Every result is read back from the disk, so that a resumed run and an unbroken one see the
    very same values and types. With several processes, each must make the same calls in the same
    order, and each gets every result. Calls inside a `compute` or `work` are that process's own,
    unless the processes share a sharded model: then all call each `compute`, and one saves.
    """

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        self.is_main = processes.is_writer()
        self._closed = False

    def rows(
        self,
        name: str,
        items: Sequence[T],
        compute: Callable[[list[T]], pd.DataFrame],
        chunk_size: int | None = None,
        *,
        depends_on: Any = None,
    ) -> pd.DataFrame:
        """Return the rows of all `items`, from `compute` on a chunk of them at a time.

        `compute` may return any number of rows for its chunk. Each column holds one type, and
        the index is not kept. A stage keeps the `chunk_size` that it began with: by default 32,
        or less where that evens out the work of several processes.

        On a resume `compute` runs again, and its primitives get the engine's saved results.
        Rows that differ replace the saved ones. Other items are refused.

        Args:
            depends_on: All that the rows depend on beside the items and the run's settings, or
                `()`. Saved chunks are then reused with no call, and other values are refused.
        """
        self._run_stage(name, "rows", items, chunk_size, compute, depends_on)
        return self.read_rows(name)

    def tensors(
        self,
        name: str,
        items: Sequence[T],
        compute: Callable[[list[T]], Mapping[str, "Tensor"]],
        chunk_size: int | None = None,
        *,
        depends_on: Any = None,
    ) -> dict[str, "Tensor"]:
        """Like `rows`, for named tensors such as `cm.cache` gives; chunks join on the first axis.

        To save tensors that are computed in one go, pass a single item.
        """
        self._run_stage(name, "tensors", items, chunk_size, compute, depends_on)
        return self.read_tensors(name)

    def note(self, name: str, compute: Callable[[], Any], *, depends_on: Any = None) -> Any:
        """Compute and save a small JSON value, such as a chosen layer. It resumes like `rows`."""

        def save(note: Note) -> None:
            request = Request.of([], depends_on)
            saved = None if note.why_incomplete() else note.read()[1]
            if saved is not None:
                self._require_same(f"The note {name!r}", note.path, request, saved)
            if not request.can_reuse(saved):
                with using_cache(note.engine_cache() if request.opaque else None):
                    value = compute()
                self.once(lambda: note.write(value, request))
            self.once(lambda: files.touch(note.ledger_entry))

        notes = self.folder / "notes"
        self._share(f"the note {name!r}", [self._note(name)], save, notes, uses_model=True)
        return self.read_note(name)

    def write_note(self, name: str, value: Any) -> None:
        """Save a small JSON-able value, in place of any earlier note of that name."""
        note, notes = self._note(name), self.folder / "notes"
        self._share(f"writing {name!r}", [note], lambda _: note.write(value, None), notes)

    def share(
        self, items: Iterable[T], work: Callable[[T], object], *, uses_model: bool = False
    ) -> None:
        """Have one of the processes call `work` on each item, and wait until all are done.

        `work` keeps its results in stages, notes or files with names of the item's own, which
        every process can read afterwards. It is called again in a resumed run.

        Args:
            uses_model: With a sharded model, have every process call `work` on every item. It
                then writes files of its own only within `once`.
        """
        self._share("run.share", items, work, self.folder / "chunks", uses_model)

    def once(self, work: Callable[[], R]) -> R | None:
        """Have the main process call `work`, to write a report say. The others wait, for None."""
        if not (processes.in_group() or self._closed):
            return work()  # Finished work is saved even if another process has failed.
        results: list[R] = []
        self._share("run.once", [work], lambda _: results.append(work()), self.folder)
        return results[0] if results else None

    def _share(
        self,
        label: str,
        items: Iterable[Any],
        work: Callable[[Any], object],
        written: Path,
        uses_model: bool = False,
    ) -> None:
        if self._closed:
            raise CredmechError(f"{self.folder} can be written only inside `with open_run(...)`.")
        with processes.dividing_work(label, uses_model) as my_share:
            for item in my_share(items):
                work(item)
        _refresh_nfs_cache(self.folder, written)

    def _run_stage(
        self,
        name: str,
        kind: str,
        items: Sequence[T],
        chunk_size: int | None,
        compute: Callable[[list[T]], Any],
        depends_on: Any,
    ) -> None:
        if isinstance(items, pd.DataFrame):
            raise CredmechError("items must be a sequence: pass table.to_dict('records').")
        listed, stage = list(items), self._stage(name)
        if chunk_size is None:
            chunk_size = processes.even_chunk_size(len(listed), 32)
        request = Request.of(listed, depends_on)
        wanted = StagePlan.new(kind, len(listed), as_whole(chunk_size, "chunk_size", 1), request)
        items_digest = request.fixed["items"].exact[:8] if "items" in request.fixed else "none"
        label = f"the stage {name!r} ({len(listed)} items, digest {items_digest})"
        self._share(label, [stage], lambda _: self._begin(stage, wanted), stage.folder)
        plan = stage.plan()
        assert plan is not None
        missing = set(stage.missing(plan))
        is_reusable = request.can_reuse(plan.request) and not stage.replacing.exists()
        earlier = _request_to_match(plan, request)
        if processes.in_group() and earlier and (names := request.differences(earlier)):
            raise CredmechError(
                f"The processes are out of step: for {label} they have different "
                f"{' and '.join(names)}. Seed what is random, and sort what comes from a set."
            )

        def save(span: range) -> None:
            is_final = not request.opaque and span in missing
            with using_cache(None if is_final else stage.engine_cache(plan, span)):
                result = compute(listed[span.start : span.stop])
            self.once(lambda: stage.write(plan, span, result))

        def finish_replacing(_: Stage) -> None:
            if request != plan.request:
                stage.write_plan(dataclasses.replace(plan, request=request))
            if kept := stage.end_replacing():
                say(f"  {name} has other results than before. The earlier ones are in {kept}.")

        # Update saved chunks before adding any, so that a kill never mixes old and new results.
        to_repeat = [] if is_reusable else [span for span in plan.spans if span not in missing]
        self._run_chunks(label, f"repeating {name}", plan, to_repeat, save)
        self._share(label, [stage], finish_replacing, stage.folder)
        self._run_chunks(label, name, plan, missing, save)
        self._share(label, [stage.ledger_entry], files.touch, stage.folder)

    def _run_chunks(
        self,
        label: str,
        title: str,
        plan: StagePlan,
        todo: Iterable[range],
        work: Callable[[range], None],
    ) -> None:
        """Have each process call `work` on its share of the chunks in `todo`."""
        with processes.dividing_work(label, uses_model=True) as my_share:
            my_spans, wanted = list(my_share(plan.spans)), set(todo)
            spans = [span for span in my_spans if span in wanted]
            total, left = (sum(map(len, part)) for part in (my_spans, spans))
            unit = "items" if len(my_spans) == len(plan.spans) else "items of this process"
            with progress(title, total, unit, done=total - left) as tracker:
                for span in spans:
                    processes.stop_if_another_failed()
                    work(span)
                    tracker.advance(len(span))

    def _begin(self, stage: Stage, wanted: StagePlan) -> None:
        """Save the plan of a new stage, or check that the saved plan is for the same work."""
        saved, what = stage.plan(), f"The stage {stage.name!r}"
        assert wanted.request
        if saved is None or len(stage.missing(saved)) == len(saved.spans):
            if saved != wanted:
                stage.write_plan(wanted)
        elif (saved.kind, saved.n_items) == (wanted.kind, wanted.n_items):
            if earlier := _request_to_match(saved, wanted.request):
                self._require_same(what, stage.folder, wanted.request, earlier)
        elif wanted.request.upstream_digest and not _request_to_match(saved, wanted.request):
            stage.begin_anew(wanted)
        else:
            counts = f"{saved.kind} for {saved.n_items}; now {wanted.kind} for {wanted.n_items}"
            raise self._mismatch_error(what, stage.folder, f"other items ({counts})")
        stage.set_aside_mark.unlink(missing_ok=True)

    def _require_same(self, what: str, path: Path, request: Request, saved: Request) -> None:
        if names := request.differences(saved):
            other = (f"{'other' if n.strip('`').endswith('s') else 'another'} {n}" for n in names)
            raise self._mismatch_error(what, path, " and ".join(other))

    def _mismatch_error(self, what: str, path: Path, difference: str) -> CredmechError:
        return CredmechError(
            f"{what} in {self.folder} was begun with {difference}. Choose another folder or name, "
            f"or delete {path} to do it anew."
        )


@contextlib.contextmanager
def open_run(folder: files.PathLike, command: str, settings: Mapping[str, Any]) -> Iterator[Run]:
    """Begin a run in `folder`, or go on with the one that is there.

    `settings` must be JSON-able, and say what the run is: the model's `describe()`, the seed, a
    digest of each file that `compute` opens itself. A folder that holds another run or somebody
    else's files, or that another process is writing, is refused and left as it is.
    """
    folder = Path(folder)
    wanted = Manifest.new(command, settings)
    with contextlib.ExitStack() as held:
        with processes.dividing_work(f"opening the folder {folder.name!r}") as my_share:
            for _ in my_share([folder]):
                _saved_manifest(folder, wanted)  # Refuse before even the lock file is put there.
                held.enter_context(lock_folder(folder))
                _begin_or_resume(folder, wanted)
        # The lock outlasts this block, which no process leaves before all have stopped writing.
        with processes.failures_in(folder), processes.together(f"the run in {folder.name!r}"):
            _refresh_nfs_cache(folder.parent, folder)
            if (saved := _saved_manifest(folder, wanted)) is None:
                raise CredmechError(
                    f"{folder} is not the folder that the main process writes. Put it on a file "
                    "system that all machines share."
                )
            run = Run(folder, saved)
            try:
                yield run
            finally:
                run._closed = True


def start_over(
    folder: files.PathLike,
    command: str,
    settings: Mapping[str, Any],
    holds_work: Callable[[SavedRun], bool],
) -> None:
    """Give `folder` these settings, if its run of `command` has no chunk and no other work."""
    folder, wanted = Path(folder), Manifest.new(command, settings)

    def can_restart(saved: SavedRun) -> bool:
        differs = saved.command == command and saved.settings != wanted.settings
        return differs and not any(folder.glob("chunks/*/[0-9]*")) and not holds_work(saved)

    with processes.dividing_work(f"looking at the folder {folder.name!r}") as my_share:
        for _ in my_share([folder]):
            if (folder / MANIFEST_NAME).is_file() and can_restart(read_run(folder)):
                with lock_folder(folder):
                    if can_restart(read_run(folder)):
                        _forget_notes_and_plans(folder)
                        wanted.write(folder)


def read_run(folder: files.PathLike) -> SavedRun:
    """Open a run folder to read its rows, with no model and no lock."""
    return SavedRun(Path(folder), Manifest.read(Path(folder)))


def _request_to_match(plan: StagePlan, request: Request) -> Request | None:
    """The saved request that this one must match; None if upstream results have changed since.

    It is None too for a stage of version 2, whose keys were made otherwise.
    """
    saved = plan.request
    return saved if saved and saved.upstream_digest == request.upstream_digest else None


def _begin_or_resume(folder: Path, wanted: Manifest) -> None:
    saved = _saved_manifest(folder, wanted)
    if saved is None:
        wanted.write(folder)
        return
    if saved.format_version < 3 and any(folder.glob("chunks/*")):
        say(f"  {folder} does not record what the model read, so its stages are done once more.")
    if (resumed := saved.resumed(wanted.versions)) != saved:
        resumed.write(folder)
    if changed := [
        f"{library} {version} (now {wanted.versions.get(library)})"
        for library, version in saved.versions.items()
        if wanted.versions.get(library) != version
    ]:
        warnings.warn(f"{folder} was begun with {', '.join(changed)}.", stacklevel=4)


def _forget_notes_and_plans(folder: Path) -> None:
    for entry in list(folder.glob("ledger/*/*")):
        if entry.parent.name == "notes":
            (folder / "notes" / f"{entry.name}.json").unlink(missing_ok=True)
        entry.unlink()
    for plan in list(folder.glob("chunks/*/stage.json")):
        plan.unlink()


def _refresh_nfs_cache(top: Path, folder: Path) -> None:
    """List the folders from `top` down: until then NFS may hide what another machine wrote."""
    if processes.in_group():
        for path in [*reversed(folder.parents), folder]:
            if path.is_relative_to(top):
                with contextlib.suppress(OSError):
                    os.listdir(path)


def _saved_manifest(folder: Path, wanted: Manifest) -> Manifest | None:
    """The manifest of the same run, or None for a new or empty folder. Refuse all else."""
    try:
        names = sorted(path.name for path in folder.iterdir() if not files.is_scratch(path))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise CredmechError(f"Cannot use {folder} as a run folder: {error.strerror}.") from error
    if not names:
        return None
    if MANIFEST_NAME not in names:
        raise CredmechError(
            f"{folder} holds files that are not from a credmech run ({', '.join(names[:3])}"
            f"{', ...' if names[3:] else ''}). Choose a new or empty folder."
        )
    saved = Manifest.read(folder)
    saved.require_same_run(wanted, folder)
    return saved
