"""The matrix of models by cues, from saved rows. No model is needed."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from credmech import stats
from credmech.errors import CredmechError
from credmech.store.files import PathLike
from credmech.store.manifest import without_names
from credmech.store.runs import read_run
from credmech.studies.brand.override import (
    Override,
    PaperOverride,
    estimate_override,
    override_as_paper,
    reads_body,
)
from credmech.studies.brand.stimuli import in_paper_skins

COMMAND = "cuetrust"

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

    def name_of(self, described: dict[str, Any]) -> str:
        """What a model, given as `describe()` gives it, was called when it was first run."""
        wanted = without_names(described)
        return next(n for n, own in self.settings["models"].items() if without_names(own) == wanted)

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


def read_matrix(folder: PathLike) -> Matrix:
    """Read the finished models of a `credmech cuetrust` folder, in the order of their runs."""
    run = read_run(folder)
    if run.command != COMMAND:
        raise CredmechError(f"{folder} holds a run of {run.command!r}, not of {COMMAND!r}.")
    run.require_whole([name for name in run.notes if not run.is_set_aside(name)])
    notes = {stage: run.read_note(stage) for stage in run.stages}
    if not notes:
        raise CredmechError(f"The run in {folder} is unfinished. Run the same command again.")
    models, parts = {}, []
    for stage in sorted(notes, key=lambda stage: notes[stage]["order"]):
        model = notes[stage]["settings"]["model"]
        models[model["name"]] = model
        parts.append(run.read_rows(stage))
        parts[-1].insert(0, "model", model["name"])
    return Matrix(pd.concat(parts, ignore_index=True), run.settings | {"models": models})
