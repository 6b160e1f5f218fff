"""What a study's finished stages hold, read back with no model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any, Self

import pandas as pd

from credmech.errors import CredmechError
from credmech.report import Block, Heading, NotRun
from credmech.store.runs import Run, SavedRun
from credmech.store.runs.saved_runs import concat_rows
from credmech.store.tables import write_csv

RECORD_NOTE = "study"
RECORD_VERSION = 2
POSITION = "credmech position"
"""A column that only puts saved rows back in the order of their prompts."""


class Skip(CredmechError):
    """A stage cannot run on this model or these data. The message says why.

    Raised in a stage, it also skips the stages that need that one. Raised in a section of the
    report, it ends that section with "Not run" and the message.
    """


@dataclass
class Outcome:
    """What a stage saved, or in `not_run` why it did not run.

    `tables` has, for each table, the names of its saved parts. `numbering` has each part's column
    of prompt or pair indices, by which it is sorted. `asked` has a digest of each part's content.
    """

    tables: dict[str, list[str]] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    not_run: str | None = None
    numbering: dict[str, str] = field(default_factory=dict)
    asked: dict[str, str] = field(default_factory=dict)

    def differs_from(self, earlier: "Outcome") -> bool:
        """Whether stages that used `earlier` are outdated. An upgraded outcome has no `asked`."""
        other_calls = bool(earlier.asked) and earlier.asked != self.asked
        return other_calls or (self.notes, self.not_run) != (earlier.notes, earlier.not_run)

    def whole_tables(self, saved: SavedRun) -> dict[str, list[str]]:
        """The `tables` that lack no chunk, and have not changed since the stage ended."""
        return {
            name: parts
            for name, parts in self.tables.items()
            if all(saved.has(part) and not self.has_changed(part, saved) for part in parts)
        }

    def has_changed(self, part: str, saved: SavedRun) -> bool:
        """Whether a later command, which did not finish, replaced the rows of `part`."""
        return part in self.asked and self.asked[part] != saved.id_of(part)


def not_asked(stage: str) -> Outcome:
    """The outcome of a stage that no command has run."""
    return Outcome(not_run=f"It was not asked for. Add it with --only {stage}.")


@dataclass
class Record:
    """The stages that a folder's finished commands ran or skipped, by name.

    `obsolete` are the tables that a stage had once, and has no more.
    """

    stages: dict[str, Outcome] = field(default_factory=dict)
    obsolete: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, saved: SavedRun) -> Self:
        """Read the record of a folder that has one."""
        note = saved.read_note(RECORD_NOTE)
        if note["format_version"] > RECORD_VERSION:
            raise CredmechError(f"{saved.folder} is from a later credmech. Upgrade to use it.")
        stages = {name: Outcome(**fields) for name, fields in note["stages"].items()}
        if note["format_version"] == 1:  # It has digests of the requests, not of the rows.
            for outcome in stages.values():
                outcome.asked = {part: saved.id_of(part) for part in outcome.asked}
        return cls(stages, note["obsolete"])

    def write(self, saved: Run) -> None:
        """Save the record in the run folder."""
        saved.write_note(RECORD_NOTE, {"format_version": RECORD_VERSION, **asdict(self)})

    def require_own_names(self) -> None:
        """Refuse a note or table that two stages save, unless both add to it by a `part`."""
        for (first, a), (second, b) in combinations(self.stages.items(), 2):
            for name in (a.tables.keys() & b.tables.keys()) | (a.notes.keys() & b.notes.keys()):
                saved_as = [*a.tables.get(name, ()), *b.tables.get(name, ())]
                whole = {f"{first}.{name}", f"{second}.{name}"}
                if name in a.notes or any(part.partition("@")[0] in whole for part in saved_as):
                    raise CredmechError(
                        f"The stages {first!r} and {second!r} both save {name!r}. Rename one; or, "
                        "to join two tables, give each call a part=."
                    )

    @property
    def tables(self) -> dict[str, list[str]]:
        """The saved parts of each table, over all stages that were run."""
        parts: dict[str, list[str]] = defaultdict(list)
        for outcome in self.stages.values():
            for name, saved_as in outcome.tables.items():
                parts[name] += saved_as
        return dict(parts)


class Results:
    """A study's rows. `Study.run` and `Study.read` return one.

    `tables` and `notes` hold what the stages saved, by name, and `settings` is the manifest's.
    Asking for a table or note that is not there raises `Skip`, with the reason.
    """

    def __init__(self, saved: SavedRun, record: Record) -> None:
        if not record.stages:
            raise CredmechError(
                f"The run in {saved.folder} is unfinished. Run the same command again."
            )
        self.folder, self.settings, self._record = saved.folder, saved.settings, record
        numbering: dict[str, str] = {}
        notes: dict[str, Any] = {}
        for outcome in record.stages.values():
            numbering |= outcome.numbering
            notes |= outcome.notes

        def read(part: str) -> pd.DataFrame:
            rows = saved.read_rows(part)
            if any(outcome.has_changed(part, saved) for outcome in record.stages.values()):
                raise CredmechError(
                    f"The run in {saved.folder} is unfinished: {part!r} has new rows, and what "
                    "was derived from them may be outdated. Run the same command again."
                )
            return in_order(rows, numbering.get(part))

        tables = {name: concat_rows([*map(read, parts)]) for name, parts in record.tables.items()}
        self.tables: dict[str, pd.DataFrame] = self.or_skip(tables)
        self.notes: dict[str, Any] = self.or_skip(notes)

    def why_not(self, stage: str) -> str | None:
        """Why a stage was not run, or None if it was."""
        return self._record.stages.get(stage, not_asked(stage)).not_run

    def ran(self, stage: str) -> bool:
        """Whether a stage was run to its end."""
        return self.why_not(stage) is None

    def require(self, stage: str) -> None:
        """Raise `Skip` with the reason, if a stage was not run."""
        if reason := self.why_not(stage):
            raise Skip(reason)

    def or_skip(self, values: dict[str, Any]) -> dict[str, Any]:
        """A copy of `values` in which a missing name raises `Skip`, with the reason."""
        return _SkipIfMissing(values, self._record)

    def write(self, folder: Path) -> None:
        """Write the files that go beside the report: a CSV of each table."""
        for name, rows in self.tables.items():
            write_csv(rows, folder / f"{name}.csv")

    @staticmethod
    def upgrade(saved: SavedRun) -> Record:
        """The record of a folder that was written before its study had one."""
        return Record()


ReportSection = Callable[[Any], Iterable[Block]]


def blocks_of(section: ReportSection, results: Results) -> Iterator[Block]:
    """Yield a section's blocks. If it raises `Skip`, end with a `NotRun` for its last heading."""
    heading = "This part"
    try:
        for block in section(results):
            heading = block.text if isinstance(block, Heading) else heading
            yield block
    except Skip as reason:
        yield NotRun(heading, str(reason))


def in_order(rows: pd.DataFrame, numbering: str | None) -> pd.DataFrame:
    """Rows in the order of their prompts, whichever chunks those were in."""
    if numbering:
        rows = rows.sort_values(numbering, kind="stable", ignore_index=True)
    return rows.drop(columns=POSITION, errors="ignore")


class _SkipIfMissing(dict[str, Any]):
    def __init__(self, values: dict[str, Any], record: Record) -> None:
        super().__init__(values)
        self._stages = record.stages

    def __missing__(self, name: str) -> Any:
        reasons = {stage: o.not_run for stage, o in self._stages.items() if o.not_run}
        if name in reasons:
            raise Skip(reasons[name])
        lines = [f"The stage {stage} was not run: {reason}" for stage, reason in reasons.items()]
        raise Skip(" ".join([f"No stage has saved {name!r}.", *lines]))
