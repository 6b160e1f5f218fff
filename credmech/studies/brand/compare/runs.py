"""Finished runs side by side: the effect of outlets' names by model size, and by depth."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from credmech import CredmechError, stats
from credmech.report import Block
from credmech.report.prose import Prose
from credmech.store.files import PathLike, json_digest
from credmech.store.runs import read_run
from credmech.studies.brand.chain.results import BrandResults
from credmech.studies.brand.chain.stages.prior import held_out_range
from credmech.studies.brand.chain.study import STUDY
from credmech.studies.brand.cuetrust import Matrix, read_matrix
from credmech.studies.brand.cuetrust.matrix import ModelAndCue, of_model
from credmech.studies.brand.measures.endpoints import bound_marks
from credmech.studies.brand.measures.reading import Legibility

PROSE = Prose("studies/brand/compare/templates/compare.j2", ALPHA=0.05)


@dataclass(frozen=True, eq=False)
class Comparison:
    """`runs` are the brand runs by name, smallest model first; `matrix` joins the CueTrust ones.

    A model at an endpoint has no known size and comes last. It has no part in a trend or a depth.
    """

    runs: Mapping[str, BrandResults]
    matrix: Matrix | None = None
    warnings: Sequence[str] = ()

    @cached_property
    def scaling(self) -> pd.DataFrame:
        """scaling.csv: `priors`, with three columns of numbers for each interval."""
        return stats.spread(self.priors).rename(columns=lambda name: name.replace(" ", "_"))

    @cached_property
    def priors(self) -> pd.DataFrame:
        """Each run's range and tier gap, and how its order of the outlets agrees with others."""
        trust = {
            name: run.prior.outlets.set_index("outlet")["cred"] for name, run in self.runs.items()
        }
        largest = next(reversed(self.local), None)
        rows = []
        for name, run in self.runs.items():
            agreement = np.nan
            if largest and largest != name:
                agreement = stats.spearman(*trust[name].align(trust[largest], "inner")).estimate
            rows.append(
                {"model": name, "parameters": run.settings["parameters"], "range": run.prior.range}
                | {"held_out_range": held_out_range(run.rows["prior"]), "gap": run.prior.gap}
                | {"rho_ratings": run.prior.spearman.estimate, "rho_largest": agreement}
                | {"finding": run.finding, "medium": run.medium, "scale": run.words.unit}
            )
        table = pd.DataFrame(rows).astype({"parameters": "Int64"})
        as_paper = (table["medium"] == "pages") & (table["scale"] == "log-odds")
        return table.drop(columns=["medium", "scale"]) if as_paper.all() else table

    @cached_property
    def local(self) -> dict[str, BrandResults]:
        """The runs that were not at an endpoint. Their scores are all log-odds."""
        return {name: run for name, run in self.runs.items() if _is_local(run)}

    def trend(self, column: str) -> stats.Significance:
        """Spearman's correlation of size with a column of `scaling`. One model counts once."""
        if len({run.medium for run in self.local.values()}) > 1:
            return stats.Significance.undefined("some models saw pages, and others text")
        models = [run.settings["model"]["name"] for run in self.runs.values()]
        rows = self.scaling.assign(unit=models).dropna(subset=["parameters", column])
        if rows["unit"].nunique() < 3:
            return stats.Significance.undefined("a trend takes at least three models")
        return stats.spearman(rows["parameters"].astype(float), rows[column], groups=rows["unit"])

    @cached_property
    def locus(self) -> pd.DataFrame:
        """locus.csv: where transfer crosses one half, as the median over the pairs that have one.

        Depth is the share of the blocks that have run.
        """
        rows = []
        for name, run in self.local.items():
            n_layers = len(run.curves[0].transfer)
            layers = sorted(c.crossing for c in run.curves if c.crossing is not None)
            layer = statistics.median_low(layers) if layers else np.nan
            low, high = (layers[0], layers[-1]) if layers else (np.nan, np.nan)
            depths = {"depth": layer, "depth_min": low, "depth_max": high}
            rows.append(
                {"model": name, "layers": n_layers, "layer": layer}
                | {column: run.depth(at) for column, at in depths.items()}
                | {"pairs_with_locus": len(layers), "pairs": len(run.curves)}
                | {"finding": run.finding}
            )
        return pd.DataFrame(rows)

    @cached_property
    def curves(self) -> pd.DataFrame:
        """`model, depth, transfer`: the mean curve of each run's pairs that have a transfer."""
        rows = []
        for name, run in self.local.items():
            if defined := [curve.transfer.estimate for curve in run.curves if curve.defined]:
                mean = np.mean(defined, axis=0)
                rows += [(name, run.depth(at), value) for at, value in enumerate(mean)]
        return pd.DataFrame(rows, columns=["model", "depth", "transfer"])


def compare_runs(folders: Sequence[PathLike]) -> Comparison:
    """Read finished folders of `credmech brand` and `credmech cuetrust`, in any mix."""
    distinct = {Path(folder).resolve(): Path(folder) for folder in folders}.values()
    if not distinct:
        raise CredmechError("Give at least one run folder.")
    matrices = {f: read_matrix(f) for f in distinct if read_run(f).command == "cuetrust"}
    runs = [STUDY.read(folder) for folder in distinct if folder not in matrices]
    runs.sort(key=lambda run: run.settings["parameters"] or math.inf)
    for run in runs:
        for stage in ("prior", "patching") if _is_local(run) else ("prior",):
            if reason := run.why_not(stage):
                raise CredmechError(f"{run.folder} lacks the stage {stage}. {reason}")
    brand_questions = {(run.question, run.site) for run in runs}
    cuetrust_questions = {json_digest(m.settings["questions"]) for m in matrices.values()}
    if len(brand_questions) > 1 or len(cuetrust_questions) > 1:
        raise CredmechError("Runs with different questions, answers or sites cannot be compared.")
    for run in runs[1:]:
        _require_same_outlets(runs[0], run)
    brand = [
        _ModelRun(run.settings["model"]["name"], run.folder, run.medium, run.words.unit, _hash(run))
        for run in runs
    ]
    cuetrust = [
        _ModelRun(model, folder, subject.medium, subject.words.unit, _hash(matrix))
        for folder, matrix in matrices.items()
        for model, subject in matrix.subjects.items()
    ]
    named = dict(zip(_unique_names(brand), runs, strict=True))
    warnings = _warnings("brand", brand)
    for name, run in named.items():
        rows = run.rows["prior"]
        unscored = sorted(_tiers(run).keys() - set(rows["outlet"]))
        warnings += PROSE.blocks("incomplete_scores", name, bound_marks(rows), unscored)
    warnings += _warnings("CueTrust", cuetrust)
    return Comparison(named, _joined_matrix(matrices, cuetrust), list(map(str, warnings)))


class _ModelRun(NamedTuple):
    """One model's run, with all that can make its figures unlike another's."""

    model: str
    folder: Path
    medium: str
    scale: str
    stimuli: str


def _hash(run: BrandResults | Matrix) -> str:
    return run.settings["stimuli"]["hash"]


def _is_local(run: BrandResults) -> bool:
    return run.settings["parameters"] is not None


def _tiers(run: BrandResults) -> dict[str, str]:
    """Each outlet's tier, including the outlets that an endpoint did not score."""
    rows = (run.rows if _is_local(run) else run.files)["prior"]
    return dict(zip(rows["outlet"], rows["tier"], strict=True))


def _require_same_outlets(first: BrandResults, second: BrandResults) -> None:
    tiers, other_tiers = _tiers(first), _tiers(second)
    both = f"{first.folder} and {second.folder}"
    if differing := tiers.keys() ^ other_tiers.keys():
        raise CredmechError(
            f"{both} have different outlets ({min(differing)!r} is in one only), so their ranges "
            "and orders cannot be compared. A --sample is the same with the same size and --seed."
        )
    if differing := {outlet for outlet in tiers if tiers[outlet] != other_tiers[outlet]}:
        raise CredmechError(
            f"{both} put {min(differing)!r} in different tiers, so their gaps cannot be compared."
        )


def _warnings(study: str, runs: Sequence[_ModelRun]) -> list[Block]:
    """Warn where the runs of one study differ in their medium, pages or scale."""
    media, scales = {run.medium for run in runs}, {run.scale for run in runs}
    are_pages_different = len({(run.medium, run.stimuli) for run in runs}) > len(media)
    return PROSE.blocks("unlike_runs", study, media, are_pages_different, scales)


def _joined_matrix(matrices: Mapping[Path, Matrix], runs: Sequence[_ModelRun]) -> Matrix | None:
    """One matrix of the models of all folders."""
    if not runs:
        return None
    rows, subjects = [], {}
    checks: dict[ModelAndCue, Legibility] = {}
    for name, run in zip(_unique_names(runs), runs, strict=True):
        matrix = matrices[run.folder]
        rows.append(matrix.rows[matrix.rows["model"] == run.model].assign(model=name))
        checks |= {(name, cue): check for cue, check in of_model(matrix.checks, run.model).items()}
        subjects[name] = matrix.subjects[run.model]
    seed = next(iter(matrices.values())).settings["seed"]
    return Matrix(pd.concat(rows, ignore_index=True), {"seed": seed}, checks, subjects)


def _unique_names(runs: Sequence[_ModelRun]) -> list[str]:
    """Each model's name, with its medium if media differ, and its folder if it was run twice."""
    mixed = len({run.medium for run in runs}) > 1
    names = [f"{run.model} on {run.medium}" if mixed else run.model for run in runs]
    return [
        name if names.count(name) == 1 else f"{name} ({run.folder})"
        for name, run in zip(names, runs, strict=True)
    ]
