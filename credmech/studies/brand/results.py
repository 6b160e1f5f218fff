"""A finished run's rows, and the estimates that follow from them. No model is needed."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from credmech.errors import CredmechError
from credmech.store.files import PathLike
from credmech.store.runs import SavedRun, read_run
from credmech.studies.brand.blocks import READING_BLOCKS
from credmech.studies.brand.chain.choice import Choice
from credmech.studies.brand.chain.steering import choose_strength
from credmech.studies.brand.pages import SKINS
from credmech.studies.brand.patching import Curve, curve_as_paper, patching_curves
from credmech.studies.brand.prior import Prior, estimate_prior, estimate_prior_as_paper
from credmech.studies.brand.reading import Reading, assess_reading
from credmech.studies.brand.verdict import Finding, conclude

COMMAND = "brand"
OUTCOME = "outcome"
QUICK = "It is part of the full study, and this run used --quick."
_QUICK_ANALYSES = ("reading", "patching", "probes", "probe_choice")
AT_ANY_LAYER = (
    *("social", "labels", "texts", "logos", "override", "axes", "sites", "prompts"),
    *("language_es", "language_zh", "screenshots"),
)
AT_THE_LAYER = ("sae", "features", "signed", "strength", "steering", "held_out")


@dataclass(frozen=True, eq=False)
class Results:
    """What `run_study` and `read_results` give. `rows` has each analysis's CSV, by its stem."""

    folder: Path
    settings: dict[str, Any]
    rows: dict[str, pd.DataFrame]
    outcome: dict[str, Any] = field(default_factory=dict)

    @property
    def quick(self) -> bool:
        """Whether the run has only the prior, the probes and the patching curves."""
        return "chain" not in self.settings

    def why_not(self, analysis: str) -> str | None:
        """Why `rows` lacks an analysis, or None if it is there."""
        if analysis in self.rows:
            return None
        return QUICK if self.quick else self.outcome["not_run"][analysis]

    def require(self, analysis: str) -> pd.DataFrame:
        """An analysis's rows, or an error that says why it was not run."""
        if reason := self.why_not(analysis):
            raise CredmechError(f"The analysis {analysis!r} was not run. {reason}")
        return self.rows[analysis]

    @cached_property
    def choice(self) -> Choice:
        """The later stages' layer, and the articles on which it was chosen."""
        if self.quick:
            raise CredmechError(f"No layer was chosen. {QUICK}")
        return Choice(**self.outcome["choice"])

    @cached_property
    def strength(self) -> float:
        """The steering strength, as chosen on the same articles."""
        return choose_strength(self.require("strength"))

    @cached_property
    def reading(self) -> Reading:
        """The masthead-reading check."""
        return assess_reading(self.rows["reading"])

    @cached_property
    def prior(self) -> Prior:
        """The prior with every outlet in both skins."""
        return estimate_prior(self.rows["prior"])

    @cached_property
    def prior_as_paper(self) -> Prior:
        """The prior by the paper's design and statistics."""
        return estimate_prior_as_paper(self.rows["prior"], self.settings["seed"])

    @cached_property
    def curves(self) -> list[Curve]:
        """A patching curve for each pair of outlets."""
        return patching_curves(self.rows["patching"])

    @cached_property
    def curve_as_paper(self) -> Curve | None:
        """The paper's pair in the paper's skin, if both outlets were used."""
        return curve_as_paper(self.rows["patching"])

    @property
    def finding(self) -> Finding:
        """One of "unreadable", "readable, no prior detected" and "prior"."""
        return conclude(self.reading, self.prior)


def read_results(folder: PathLike) -> Results:
    """Read the saved rows of a finished `credmech brand` run."""
    run = read_run(folder)
    if run.command != COMMAND:
        raise CredmechError(f"{folder} holds a run of {run.command!r}, not of {COMMAND!r}.")
    outcome = run.read_note(OUTCOME) if "chain" in run.settings else {}
    needed = _stages(run, outcome)
    # Stages at another layer than the last command's play no part.
    own = Choice(**outcome["choice"]).stage("") if outcome else ""
    run.require_whole(
        [stage for stages in needed.values() for stage in stages],
        ignore=lambda stage: stage.startswith("layer") and not stage.startswith(own),
    )

    def joined(analysis: str) -> pd.DataFrame:
        return pd.concat(map(run.read_rows, needed[analysis]), ignore_index=True)

    scored = joined("cred").drop(columns=["content", "language", "label"])
    named = scored["level"] == "name"
    controls = scored[~named].drop(columns=["outlet", "tier", "mbfc", "rating"])
    rows = {
        "prior": scored[named].drop(columns="level").reset_index(drop=True),
        "controls": controls.reset_index(drop=True),
        **{name: joined(name) for name in needed if name != "cred"},
    }
    return Results(run.folder, run.settings, rows, outcome)


def _stages(run: SavedRun, outcome: dict[str, Any]) -> dict[str, list[str]]:
    """Each analysis's stages: one, or one for each of some blocks, with the block's number.

    They follow from the design, so that one that is gone is missed even where there is no ledger.
    """
    articles = run.settings["stimuli"]["articles"]
    article = [name for name in articles for _ in SKINS]
    every = range(len(article))
    blocks: dict[str, Iterable[int]] = {
        "cred": every,
        "reading": range(READING_BLOCKS),
        "patching": every,
    }
    names = {name: name for name in ("cred", *_QUICK_ANALYSES)}
    if outcome:
        choice = Choice(**outcome["choice"])
        names |= {name: name for name in AT_ANY_LAYER}
        names |= {name: choice.stage(name) for name in AT_THE_LAYER}
        names = {name: stage for name, stage in names.items() if name not in outcome["not_run"]}
        leading = {n for n in every if n % len(SKINS) == n // len(SKINS) % len(SKINS)}
        reported = {n for n in every if article[n] in choice.reported_articles}
        blocks |= {"override": every, "strength": leading - reported}
        blocks |= dict.fromkeys(["axes", "sites", "prompts"], leading)
        blocks |= dict.fromkeys(["signed", "steering", "held_out"], reported)
    return {
        name: [f"{stage}-{n:03d}" for n in sorted(blocks[name])] if name in blocks else [stage]
        for name, stage in names.items()
    }
