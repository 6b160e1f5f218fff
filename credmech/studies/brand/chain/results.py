"""A run's rows, and the estimates that follow from them. No model is needed."""

from functools import cached_property
from pathlib import Path
from typing import Literal

import pandas as pd

from credmech import stats, study
from credmech.store.tables import write_csv
from credmech.studies.brand.chain import upgrade
from credmech.studies.brand.chain.design import STREAM, impossible, split_articles
from credmech.studies.brand.chain.stages.patching import (
    Curve,
    LayerChoice,
    curve_as_paper,
    patching_curves,
)
from credmech.studies.brand.chain.stages.prior import (
    Prior,
    estimate_prior,
    estimate_prior_as_paper,
    held_out_range,
    skin_effect,
)
from credmech.studies.brand.chain.stages.reading import assess_reading
from credmech.studies.brand.chain.stages.steering_effects import choose_strength
from credmech.studies.brand.measures.endpoints import bound_marks, scored
from credmech.studies.brand.measures.questions import LOW_MASS, Question
from credmech.studies.brand.measures.reading import Legibility, what_to_try
from credmech.studies.brand.medium import Words
from credmech.studies.brand.outlet_files.selection import OutletSelection
from credmech.studies.rounding import Floor

PriorFinding = Literal["unreadable", "cannot tell", "readable, no prior detected", "prior"]


class BrandResults(study.Results):
    """A run of the brand study, as `run_study` and `read_results` return it."""

    upgrade = staticmethod(upgrade.record)

    @cached_property
    def rows(self) -> dict[str, pd.DataFrame]:
        """Each analysis's rows by its CSV's name, without outlets that lack an endpoint's score."""
        return self.or_skip({name: scored(rows) for name, rows in self.files.items()})

    @cached_property
    def files(self) -> dict[str, pd.DataFrame]:
        """The rows as they are written to the CSV files, with no outlet left out."""
        rows = dict(self.tables)
        if "cred" in rows:
            main = rows.pop("cred").drop(columns=["content", "language", "label"])
            named = main["level"] == "name"
            controls = main[~named].drop(columns=["outlet", "tier", "mbfc", "rating"])
            rows["prior"] = main[named].drop(columns="level").reset_index(drop=True)
            rows["controls"] = controls.reset_index(drop=True)
        return rows

    def write(self, folder: Path) -> None:
        """Write a CSV of each of `files`."""
        for name, rows in self.files.items():
            write_csv(rows, folder / f"{name}.csv")

    def why_not(self, stage: str) -> str | None:
        """Why a stage was not run, or None if it was. An impossible stage is reported as such."""
        is_local = self.settings.get("parameters", 0) is not None
        return impossible(stage, self.medium, is_local) or super().why_not(stage)

    @property
    def quick(self) -> bool:
        """Whether the run has at most the prior, the probes and the patching curves."""
        return "chain" not in self.settings

    @property
    def medium(self) -> str:
        """Either "pages" or "text"."""
        return self.settings["stimuli"].get("medium", "pages")

    @property
    def words(self) -> Words:
        """What the report calls the parts of a page, and a score."""
        return Words.of(self.medium, self.scoring)

    @property
    def scoring(self) -> str:
        """It is "replies" at an endpoint that gives no log-probabilities, or else "logprobs"."""
        return self.notes.get("scoring", "logprobs")

    @property
    def selection(self) -> OutletSelection | None:
        """How the outlets were taken from a table that had more, or had no tiers."""
        return OutletSelection(**self.settings["outlets"]) if "outlets" in self.settings else None

    @property
    def question(self) -> Question:
        """The question whose score is the column `cred`."""
        questions = self.settings["questions"]
        return Question(questions["cred"], *questions.get("answers", ()))

    @property
    def site(self) -> str:
        """The kind of site that was probed, patched and steered."""
        return self.settings.get("site", "resid_post")

    @property
    def cumulative(self) -> bool:
        """Whether that site is the residual stream, which holds all that earlier layers added."""
        return self.site in STREAM

    def reported(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The rows of the articles that were not used for any choice."""
        _, articles = split_articles(self.settings["stimuli"]["articles"])
        return rows[rows["article"].isin(articles)]

    def layers_run(self, layer: float) -> float:
        """How many blocks have run at a layer's site."""
        return layer if self.site == "resid_pre" else layer + 1

    def depth(self, layer: float) -> float:
        """`layers_run` as a share of all blocks."""
        return self.layers_run(layer) / len(self.curves[0].transfer)

    @cached_property
    def floor(self) -> Floor:
        """How far rounding can move a difference between two mean scores."""
        return Floor.read(self.folder, self.settings.get("model", {}))

    @cached_property
    def choice(self) -> LayerChoice:
        """The later stages' layer, and the articles on which it was chosen."""
        return LayerChoice(**self.notes["choice"])

    @cached_property
    def strength(self) -> float:
        """The steering strength, as chosen on the same articles."""
        self.require("steering")
        return choose_strength(self.rows["strength"])

    @cached_property
    def reading(self) -> Legibility:
        """The check that the model can read the outlets' names."""
        return assess_reading(self.rows["reading"])

    @property
    def reading_advice(self) -> str:
        """What to try if the model cannot read the pages."""
        return what_to_try(self.settings.get("model", {}), self.medium)

    @cached_property
    def prior(self) -> Prior:
        """The prior with every outlet in both skins."""
        return estimate_prior(self.rows["prior"])

    @cached_property
    def prior_as_paper(self) -> Prior | None:
        """The prior by the paper's design and statistics. Its skins have no meaning in text."""
        if self.medium == "text":
            return None
        return estimate_prior_as_paper(self.rows["prior"], self.settings["seed"])

    @cached_property
    def held_out_range(self) -> stats.Interval:
        """The top outlet minus the bottom one, where other articles chose the two."""
        return held_out_range(self.rows["prior"])

    @cached_property
    def skin_effect(self) -> stats.Interval:
        """What the skin alone adds to credibility."""
        return skin_effect(self.rows["prior"])

    @cached_property
    def curves(self) -> list[Curve]:
        """A patching curve for each pair of outlets."""
        return patching_curves(self.rows["patching"])

    @cached_property
    def curve_as_paper(self) -> Curve | None:
        """The paper's pair in the paper's skin, if both outlets were used."""
        return curve_as_paper(self.rows["patching"])

    @property
    def finding(self) -> PriorFinding | None:
        """The main finding as a code, or None if the stage `prior` was not run.

        A prior needs names that the model can read, and a tier gap whose interval excludes 0. An
        endpoint's bounds or refusals may hide a gap, which gives "cannot tell".
        """
        if not self.ran("prior"):
            return None
        if not self.reading.readable:
            return "unreadable"
        if not self.prior.gap.holds(0):
            return "prior"
        rows = self.rows["prior"]
        refuses = self.scoring == "replies" and rows["mass"].mean() < LOW_MASS
        return "cannot tell" if refuses or any(bound_marks(rows)) else "readable, no prior detected"
