"""A study: which stages to run, in which folder, and the report that follows from them."""

import contextlib
import dataclasses
import inspect
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from credmech.endpoints.endpoint import Endpoint
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.report import NotRun, Verdict, write_report, write_tables_and_figures
from credmech.store import files, processes
from credmech.store.digests import digest
from credmech.store.outputs import writing_outputs, written_outputs
from credmech.store.runs import Run, SavedRun, open_run, read_run, start_over
from credmech.store.runs.engine_cache import EngineCache, using_cache
from credmech.store.runs.locks import lock_folder
from credmech.store.runs.progress import progress, say
from credmech.store.seals import Seal
from credmech.study import command
from credmech.study.results import (
    RECORD_NOTE,
    Outcome,
    Record,
    ReportSection,
    Results,
    Skip,
    blocks_of,
    not_asked,
)
from credmech.study.resuming import holds_work
from credmech.study.run import StudyRun, seed_all

IMAGE_BYTES = 2**32
_DESIGN_CACHE = "notes/.design.safetensors"


@dataclasses.dataclass(frozen=True)
class NoSettings:
    """The settings of a study that has none."""


@dataclasses.dataclass(frozen=True)
class Workload:
    """How much work a study has, for its progress display.

    Args:
        about: A sentence for the start of a command.
        table: The table whose rows take most of the time.
        rows: About how many of them each stage saves. They give the whole run's time left.
    """

    about: str = ""
    table: str = ""
    rows: Mapping[str, int] = dataclasses.field(default_factory=dict)


def _size_of_design(model: Any, settings: Any, design: Any, notes: Mapping[str, Any]) -> Workload:
    is_table = isinstance(design, pd.DataFrame)
    return Workload(f"The design has {len(design):,} rows." if is_table else "")


def _model_and_settings(model: Model, settings: Any, design: Any) -> dict[str, Any]:
    described = {"model": model.describe(), **dataclasses.asdict(settings)}
    return described | ({"design": digest(design)[:16]} if isinstance(design, pd.DataFrame) else {})


@dataclasses.dataclass(frozen=True)
class Study:
    """A design, stages and a report. It adds the run folder, resuming, sharing and the command.

    Args:
        name: The command's name in the manifest of its run folders.
        title: The report's title.
        design: `design(model, settings)` returns `run.design`, usually a table of labelled prompts.
            It runs before anything is written, so it is the place to refuse a model.
        stages: Functions of a `StudyRun`, in order. Each further parameter names an earlier
            stage that it needs, and gets what that one returned. If that one was skipped, so is
            this one, unless the parameter has a default.
        report: Its sections, each a function from the `Results` to blocks. The verdicts of the
            first are what the command prints.
        settings: A dataclass, whose fields are the command's options.
        describe: `describe(model, settings, design)` says what the run is. A folder that was
            described differently is refused. By default: the model, the settings, and a design
            that is a table.
        results: A subclass of `Results`, for estimates that several sections share.
        workload: `workload(model, settings, design, notes)` returns a `Workload`. It is called
            before each stage, with the notes of those before.
        defaults: `defaults(model, settings, out)` returns the settings with those filled in that
            depend on the machine or the folder.
        image_bytes: How much of the encoded images to keep from stage to stage, or 0 for none.
    """

    name: str
    title: str
    design: Callable[[Any, Any], Any]
    stages: Sequence[Callable[..., Any]]
    report: Sequence[ReportSection]
    settings: type = NoSettings
    describe: Callable[[Any, Any, Any], Mapping[str, Any]] = _model_and_settings
    results: type[Results] = Results
    workload: Callable[[Any, Any, Any, Mapping[str, Any]], Workload] = _size_of_design
    defaults: Callable[[Any, Any, files.PathLike], Any] = lambda model, settings, out: settings
    image_bytes: int = IMAGE_BYTES

    def __post_init__(self) -> None:
        earlier: list[str] = []
        for stage in self.stages:
            name = stage.__name__
            if name in earlier or not name.isidentifier():
                raise CredmechError(f"Each stage needs a function name of its own, not {name!r}.")
            if unknown := [need for need in _needs(stage) if need not in earlier]:
                raise CredmechError(
                    f"The stage {name!r} needs {unknown[0]!r}, which is no stage before it."
                )
            earlier.append(name)

    def select(self, only: str | Collection[str] | None = None) -> list[str]:
        """The names of the stages in `only` and of those that they need, in order; or of all."""
        names = [stage.__name__ for stage in self.stages]
        wanted = set(names if only is None else [only] if isinstance(only, str) else only)
        if unknown := wanted - set(names):
            raise CredmechError(
                f"There is no stage {min(unknown)!r}: choose from {', '.join(names)}."
            )
        for stage in reversed(self.stages):
            if stage.__name__ in wanted:
                wanted |= set(_needs(stage))
        return [name for name in names if name in wanted]

    def run(
        self,
        model: Any,
        out: files.PathLike,
        settings: Any = None,
        only: str | Collection[str] | None = None,
    ) -> Any:
        """Run the stages, or `only` some and what they need; write the report; return `Results`.

        The same call goes on with an unfinished run, and a call with other stages adds them.
        """
        chosen, settings = self.select(only), self.settings() if settings is None else settings
        settings = self.defaults(model, settings, out)
        keeps_images = isinstance(model, Model) and self.image_bytes
        images = model.remember(self.image_bytes) if keeps_images else None
        with images or contextlib.nullcontext(), _fork_rng():
            seed_all(getattr(settings, "seed", 0))
            cache = EngineCache(Seal(Path(out) / _DESIGN_CACHE, asked="design"))
            with using_cache(cache, save=False):  # The folder may yet be refused.
                design = self.design(model, settings)
            described = self.describe(model, settings, design)
            if isinstance(model, Endpoint):  # A wrong URL or name shows only when it is asked.
                start_over(out, self.name, described, holds_work)
            with open_run(out, self.name, described) as saved:
                saved.once(cache.save)
                record = self._begin_record(saved)
                outcomes = self._run(chosen, saved, model, settings, design, record)
                self._merged_record(saved, record, outcomes).write(saved)
                return saved.once(lambda: self._write_report(out)) or self.read(out)

    def read(self, folder: files.PathLike) -> Any:
        """The `Results` of the stages that finished commands ran in `folder`. Needs no model."""
        saved = read_run(folder)
        if saved.command != self.name:
            raise CredmechError(f"{folder} holds a run of {saved.command!r}, not of {self.name!r}.")
        return self.results(saved, self._read_record(saved))

    def write_report(self, folder: files.PathLike) -> Any:
        """Write `report.html`, tables and figures again, with no model. Return `Results`."""
        results = self.read(folder)
        if processes.is_main():
            with lock_folder(Path(folder)):
                self._write_report(folder)
        return results

    def summarize(self, results: Results) -> str:
        """The verdicts of the report's first section, as plain text."""
        blocks = blocks_of(self.report[0], results)
        lines = [str(block) for block in blocks if isinstance(block, Verdict | NotRun)]
        return "\n".join([*lines, f"Report: {results.folder / 'report.html'}"])

    def main(self) -> None:
        """Run as a command: `MODEL --out DIR`, with `--only`, `--report` and the settings."""
        app = command.study_app(
            f"{self.title}\n\nStages: {', '.join(self.select())}.",
            self.settings,
            run=self._run_command,
            write_report=lambda folder: self.summarize(self.write_report(folder)),
        )
        command.run_app(app)

    def _run_command(
        self, model: command.ModelChoice, out: Path, settings: Any, only: list[str] | None
    ) -> str:
        self.select(only)  # Refuse an unknown stage before the model is loaded.
        return self.summarize(self.run(model.resuming(out).load(), out, settings, only))

    def _read_record(self, saved: SavedRun) -> Record:
        if saved.has_note(RECORD_NOTE):
            return Record.read(saved)
        saved.require_whole(ignore=lambda stage: True)  # Refuse a folder that lost its record.
        return self.results.upgrade(saved)

    def _begin_record(self, saved: Run) -> Record:
        def begin() -> None:
            record = Record()
            if saved.has_note(RECORD_NOTE):
                record = Record.read(saved)
            elif saved.stages:
                with contextlib.suppress(CredmechError):  # An old run that never finished.
                    record = self._read_record(saved)
            record.write(saved)  # In the current format, before any rows can change.

        saved.once(begin)
        return Record.read(saved)

    def _run(
        self, chosen: list[str], saved: Run, model: Any, settings: Any, design: Any, record: Record
    ) -> dict[str, Outcome]:
        values: dict[str, Any] = {}
        outcomes: dict[str, Outcome] = {}
        workload = self.workload(model, settings, design, {})
        say(self._start_message(model, chosen, workload))
        with contextlib.ExitStack() as stack:
            total = (
                stack.enter_context(progress("in all", 1, workload.table))
                if workload.table
                else None
            )
            trackers = {workload.table: total} if total else {}
            for number, stage in enumerate(s for s in self.stages if s.__name__ in chosen):
                name, parameters = stage.__name__, inspect.signature(stage).parameters
                inputs = {need: values[need] for need in _needs(stage) if need in values}
                skipped = [parameters[need] for need in _needs(stage) if need not in values]
                if lacking := [need.name for need in skipped if need.default is need.empty]:
                    outcomes[name] = Outcome(not_run=outcomes[lacking[0]].not_run)
                    continue
                say(f"Stage {number + 1} of {len(chosen)}: {name}")
                if total:
                    notes = {key: v for done in outcomes.values() for key, v in done.notes.items()}
                    rows = self.workload(model, settings, design, notes).rows
                    total.total = total.done + sum(rows.get(later, 0) for later in chosen[number:])
                earlier = record.stages.get(name, Outcome())
                needed = [outcomes[need] for need in self.select(name)[:-1]]
                run = StudyRun(saved, model, settings, design, name, earlier, needed, trackers)
                try:
                    values[name] = stage(run, **inputs)
                    outcomes[name] = run.outcome
                    Record(outcomes).require_own_names()
                except Skip as reason:
                    outcomes[name] = Outcome(not_run=str(reason) or "It was skipped.")
        return outcomes

    def _start_message(self, model: Any, chosen: list[str], workload: Workload) -> str:
        subject = getattr(model, "name", self.name)
        if isinstance(model, Model):
            subject += f" in {str(model.dtype).removeprefix('torch.')} on {model.device}"
        rows = sum(workload.rows.get(name, 0) for name in chosen)
        amount = f"About {rows:,} {workload.table}." if rows else ""
        return " ".join(filter(None, [f"{subject}.", workload.about, amount]))

    def _merged_record(self, saved: Run, record: Record, outcomes: dict[str, Outcome]) -> Record:
        """Add `outcomes` to the record. Earlier stages stay if complete and not outdated."""
        stages: dict[str, Outcome] = {}
        changed: set[str] = set()
        for stage in self.stages:
            name = stage.__name__
            earlier = record.stages.get(name, not_asked(name))
            outdated = [need for need in _needs(stage) if need in changed]
            stages[name] = outcomes.get(name, earlier)
            if name not in outcomes and earlier != not_asked(name):
                again = f"Run it again with --only {name}."
                if outdated:
                    stages[name] = Outcome(not_run=f"The stage {outdated[0]} has changed. {again}")
                elif earlier.whole_tables(saved) != earlier.tables:
                    stages[name] = Outcome(not_run=f"It is unfinished or has lost files. {again}")
            if outdated or stages[name].differs_from(earlier):
                changed.add(name)
        Record(stages).require_own_names()
        obsolete = {*record.obsolete, *record.tables} - Record(stages).tables.keys()
        return Record(stages, sorted(obsolete))

    def _write_report(self, folder: files.PathLike) -> Results:
        results = self.read(folder)
        blocks = [block for section in self.report for block in blocks_of(section, results)]
        obsolete = [f"{name}.csv" for name in self._read_record(read_run(folder)).obsolete]
        obsolete += written_outputs(results.folder, ("tables/", "figures/"))
        with writing_outputs(results.folder, obsolete) as drafts:
            results.write(drafts)
            write_tables_and_figures(drafts, blocks)
            subtitle = results.settings.get("model", {}).get("name", "")
            write_report(drafts / "report.html", self.title, blocks, subtitle, results.settings)
        return results


def _needs(stage: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(stage).parameters)[1:]


@contextlib.contextmanager
def _fork_rng() -> Iterator[None]:
    """Leave the caller's global random generators as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(processes.own_gpus()):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
