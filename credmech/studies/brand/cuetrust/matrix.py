"""The matrix of models by cues, from saved rows. No model is needed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from credmech import CredmechError, stats, study
from credmech.store.runs import SavedRun
from credmech.store.tables import write_csv
from credmech.studies import rounding
from credmech.studies.brand.cuetrust.checks import check_of
from credmech.studies.brand.materials import TIERS
from credmech.studies.brand.measures.endpoints import scored
from credmech.studies.brand.measures.reading import Legibility
from credmech.studies.brand.medium import Words
from credmech.studies.brand.override import (
    Override,
    PaperOverride,
    estimate_override,
    override_as_paper,
    reads_body,
)
from credmech.studies.brand.stimuli import in_paper_skins

ModelAndCue = tuple[str, str]
T = TypeVar("T")
# Follows the name of a model's table of scores, to name that of its reading checks.
READING_SUFFIX = "-reading"


@dataclass(frozen=True)
class Subject:
    """A model's `describe()`, whether it saw pages or text, and how its answers were scored."""

    model: Mapping[str, Any] = field(default_factory=dict)
    medium: str = "pages"
    scoring: str = "logprobs"
    thinks: bool | None = None
    floor: rounding.Floor = field(default_factory=rounding.Floor)

    @property
    def words(self) -> Words:
        """What the report calls its pages and its scores."""
        return Words.of(self.medium, self.scoring)


@dataclass(frozen=True, eq=False)
class Matrix:
    """CueTrust's results. `rows` is cuetrust.csv, and a cell's key is (model, cue).

    `checks` has each cell's reading check. Folders from before credmech had one lack it.
    """

    rows: pd.DataFrame
    settings: dict[str, Any] = field(default_factory=lambda: {"seed": 0})
    checks: Mapping[ModelAndCue, Legibility] = field(default_factory=dict)
    subjects: Mapping[str, Subject] = field(default_factory=dict)

    @cached_property
    def cells(self) -> dict[ModelAndCue, pd.DataFrame]:
        """The rows of each cell, without exemplars that an endpoint did not score on every page.

        A cell that has none left at one of its levels is left out.
        """
        cells = self.rows.groupby(["model", "cue"], sort=False)
        complete = {cell: scored(rows, "exemplar") for cell, rows in cells}
        kept = {cell: rows for cell, rows in complete.items() if set(rows["level"]) == set(TIERS)}
        if without_cells := set(self.rows["model"]) - {model for model, _ in kept}:
            raise CredmechError(
                f"{min(without_cells)} gave scores for too few pages to estimate any cue: it "
                "blocked them, or listed neither answer among the likeliest tokens. In the second "
                "case, add --request logprobs=null and give a new --out."
            )
        return kept

    def subject(self, model: str) -> Subject:
        """How a model was asked."""
        return self.subjects.get(model, Subject())

    def rows_of(self, model: str) -> pd.DataFrame:
        """The rows behind a model's estimates."""
        return pd.concat(of_model(self.cells, model).values())

    def unread(self, model: str, cue: str) -> bool:
        """Whether the cell's reading check was made and failed. It then gets no verdict."""
        return (model, cue) in self.checks and not self.checks[model, cue].readable

    def read_cues(self, model: str) -> dict[str, Override]:
        """A model's `overrides` by cue, without the cues that it did not read."""
        fits = of_model(self.overrides, model)
        return {cue: fit for cue, fit in fits.items() if not self.unread(model, cue)}

    @cached_property
    def overrides(self) -> dict[ModelAndCue, Override]:
        """Each cue against content, on the credibility question."""
        return self._estimates("cred")

    @cached_property
    def cite(self) -> dict[ModelAndCue, Override]:
        """The same on the question whether sources are cited, which only content should move."""
        return self._estimates("cite")

    @cached_property
    def as_paper(self) -> dict[ModelAndCue, PaperOverride]:
        """The paper's statistics; for the brand, on the pages that have its one skin a tier.

        Those skins have no meaning in text, so there the brand is left out.
        """
        fits, seed = {}, self.settings["seed"]
        for (model, cue), cell in self.cells.items():
            rows = in_paper_skins(cell, "level") if cue == "brand" else cell
            if set(rows["level"]) == set(TIERS):
                fits[model, cue] = override_as_paper(rows, level="level", seed=seed)
        return fits

    @cached_property
    def reading(self) -> dict[str, stats.Interval]:
        """Each model's well-sourced minus red-flag score on `cite`, over all cues."""
        return {model: reads_body(self.rows_of(model)) for model in self.rows["model"].unique()}

    def reads_story(self, model: str) -> bool:
        """Whether the model can tell the well-sourced version of a story from the red-flag one."""
        return self.reading[model].above(0)

    def shows_override(self, model: str, cue: str) -> bool | None:
        """Whether a cue outweighs the evidence; None unless the model reads both."""
        is_read = self.reads_story(model) and not self.unread(model, cue)
        return self.overrides[model, cue].overrides if is_read else None

    @cached_property
    def table(self) -> pd.DataFrame:
        """soi.csv: a row a cell. An undefined SOI is missing, and `note` says why."""
        table = stats.spread(pd.DataFrame(self._row(*cell) for cell in self.overrides))
        table = table.rename(columns=lambda name: name.replace(" ", "_"))
        table = table.astype({"override": "boolean"})
        if self.checks:
            return table
        # A table from before the reading checks stays as it was written.
        as_written = pd.array([fit.overrides for fit in self.overrides.values()], "boolean")
        return table.assign(override=as_written).drop(columns=["cue_read", "medium", "scale"])

    def _estimates(self, value: str) -> dict[ModelAndCue, Override]:
        return {
            cell: estimate_override(rows, value, "level", "exemplar", self.settings["seed"])
            for cell, rows in self.cells.items()
        }

    def _row(self, model: str, cue: str) -> dict[str, object]:
        fit, paper = self.overrides[model, cue], self.as_paper.get((model, cue))
        subject, unread = self.subject(model), self.unread(model, cue)
        cue_read, reads_story = "no" if unread else "yes", self.reads_story(model)
        notes = [
            unread and "The cue was not read, so these figures show neither an override nor none.",
            subject.floor.sizes_below(fit.differences)
            and "An effect is under the noise floor: repeat the run in float32.",
            fit.soi.reason and f"SOI {fit.soi}.",
            fit.n_exemplars == 1 and "About these two exemplars only.",
            not reads_story and "The cite probe does not show that the model reads the body.",
        ]
        return {
            "model": model,
            "cue": cue,
            "soi": fit.soi,
            "beta_cue": fit.beta_cue,
            "beta_content": fit.beta_content,
            "p": fit.test.p,
            "smallest_p": fit.test.smallest_p,
            "override": self.shows_override(model, cue),
            "cue_read": cue_read if (model, cue) in self.checks else "not checked",
            "reads_body": reads_story,
            "exemplars": fit.n_exemplars,
            "paper_method_soi": paper.soi.estimate if paper else math.nan,
            "paper_method_p": paper.test.p if paper else math.nan,
            "medium": subject.medium,
            "scale": subject.words.unit,
            "note": " ".join(str(note) for note in notes if note),
        }


class CueTrustResults(study.Results):
    """The finished models of a `credmech cuetrust` folder, in the order of their runs."""

    @cached_property
    def matrix(self) -> Matrix:
        """The rows and estimates of all these models."""
        medium = self.settings["stimuli"].get("medium", "pages")
        subjects, checks = {}, {}
        for model, name in self._names.items():
            note = self.notes[name]
            scoring = note.get("scoring", "logprobs")
            described = note["settings"]["model"]
            floor = rounding.Floor.read(self.folder, described, f"{rounding.NOTE}-{name}")
            subjects[model] = Subject(described, medium, scoring, note.get("thinks"), floor)
        for model, replies in self._tables(READING_SUFFIX).items():
            for cue, rows in replies.groupby("cue", sort=False):
                checks[model, cue] = check_of(cue, self.settings["reading"]).grade(rows)
        return Matrix(_joined(self._tables()), self.settings, checks, subjects)

    def write(self, folder: Path) -> None:
        """Write `cuetrust.csv`, `soi.csv` and `reading.csv`."""
        write_csv(self.matrix.rows, folder / "cuetrust.csv")
        write_csv(self.matrix.table, folder / "soi.csv")
        if replies := self._tables(READING_SUFFIX):
            write_csv(_joined(replies), folder / "reading.csv")

    @staticmethod
    def upgrade(saved: SavedRun) -> study.Record:
        """In credmech 0.1 and 0.2, each model had a stage and a note of one name."""
        names = [name for name in saved.notes if not saved.is_set_aside(name)]
        notes = {name: saved.read_note(name) for name in names}
        scores = study.Outcome({name: [name] for name in names}, notes)
        return study.Record({"scores": scores} if names else {})

    @cached_property
    def _names(self) -> dict[str, str]:
        """The name of each model's note and table of scores, in the order of their runs."""
        names = [name for name in self.tables if name in self.notes]
        names.sort(key=lambda name: self.notes[name]["order"])
        return {self.notes[name]["settings"]["model"]["name"]: name for name in names}

    def _tables(self, suffix: str = "") -> dict[str, pd.DataFrame]:
        names = {model: name + suffix for model, name in self._names.items()}
        return {model: self.tables[name] for model, name in names.items() if name in self.tables}


def of_model(cells: Mapping[ModelAndCue, T], model: str) -> dict[str, T]:
    """One model's values, by cue."""
    return {cue: value for (name, cue), value in cells.items() if name == model}


def _joined(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    named = (rows.assign(model=model)[["model", *rows]] for model, rows in tables.items())
    return pd.concat(named, ignore_index=True)
