"""The matrix of models by cues, from saved rows. No model is needed."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from credmech import stats, study
from credmech.store.runs import SavedRun
from credmech.store.tables import write_csv
from credmech.studies.brand.override import (
    Override,
    PaperOverride,
    estimate_override,
    override_as_paper,
    reads_body,
)
from credmech.studies.brand.stimuli import in_paper_skins

Cell = tuple[str, str]


@dataclass(frozen=True, eq=False)
class Matrix:
    """CueTrust's results. `rows` is cuetrust.csv, and a cell's key is (model, cue)."""

    rows: pd.DataFrame
    settings: dict[str, Any] = field(default_factory=lambda: {"seed": 0})

    @cached_property
    def cells(self) -> dict[Cell, pd.DataFrame]:
        """The rows of each cell."""
        return dict(iter(self.rows.groupby(["model", "cue"], sort=False)))

    @cached_property
    def overrides(self) -> dict[Cell, Override]:
        """Each cue against content, on the credibility question."""
        return self._estimates("cred")

    @cached_property
    def cite(self) -> dict[Cell, Override]:
        """The same on the cite probe, which only the content should move."""
        return self._estimates("cite")

    @cached_property
    def as_paper(self) -> dict[Cell, PaperOverride]:
        """The paper's statistics; for the brand, on the pages that have its one skin a tier."""
        return {
            (model, cue): override_as_paper(
                in_paper_skins(rows, "level") if cue == "brand" else rows,
                level="level",
                seed=self.settings["seed"],
            )
            for (model, cue), rows in self.cells.items()
        }

    @cached_property
    def reading(self) -> dict[str, stats.Interval]:
        """Each model's well-sourced minus red-flag score on the cite probe, over all cues."""
        return {model: reads_body(rows) for model, rows in self.rows.groupby("model", sort=False)}

    @cached_property
    def table(self) -> pd.DataFrame:
        """soi.csv: a row a cell. An undefined SOI is missing, and `note` says why."""
        return pd.DataFrame(self._row(*cell) for cell in self.overrides)

    def _estimates(self, value: str) -> dict[Cell, Override]:
        return {
            cell: estimate_override(rows, value, "level", "exemplar", self.settings["seed"])
            for cell, rows in self.cells.items()
        }

    def _row(self, model: str, cue: str) -> dict[str, object]:
        found, paper = self.overrides[model, cue], self.as_paper[model, cue]
        row: dict[str, object] = {"model": model, "cue": cue}
        for name in ("soi", "beta_cue", "beta_content"):
            one = getattr(found, name)
            row |= {name: one.estimate, f"{name}_low": one.low, f"{name}_high": one.high}
        reads = self.reading[model].above(0)
        notes = [
            found.soi.reason and f"SOI {found.soi}.",
            found.n_exemplars == 1 and "About these two exemplars only.",
            not reads and "The cite probe does not show that the model reads the body.",
        ]
        return row | {
            "p": found.test.p,
            "smallest_p": found.test.smallest_p,
            "override": found.overrides,
            "reads_body": reads,
            "exemplars": found.n_exemplars,
            "paper_method_soi": paper.soi.estimate,
            "paper_method_p": paper.test.p,
            "note": " ".join(note for note in notes if note),
        }


class Results(study.Results):
    """The finished models of a `credmech cuetrust` folder, in the order of their runs."""

    @cached_property
    def matrix(self) -> Matrix:
        """All their rows."""
        models, parts = {}, []
        for name in sorted(self.tables, key=lambda name: self.notes[name]["order"]):
            model, rows = self.notes[name]["settings"]["model"], self.tables[name]
            models[model["name"]] = model
            parts.append(rows.assign(model=model["name"])[["model", *rows]])
        return Matrix(pd.concat(parts, ignore_index=True), self.settings | {"models": models})

    def write(self, folder: Path) -> None:
        """Write `cuetrust.csv` and `soi.csv`."""
        write_csv(self.matrix.rows, folder / "cuetrust.csv")
        write_csv(self.matrix.table, folder / "soi.csv")

    @staticmethod
    def upgrade(saved: SavedRun) -> study.Record:
        """In credmech 0.1 and 0.2, each model had a stage and a note of one name."""
        names = [name for name in saved.notes if not saved.is_set_aside(name)]
        notes = {name: saved.read_note(name) for name in names}
        scores = study.Outcome({name: [name] for name in names}, notes)
        return study.Record({"scores": scores} if names else {})
