"""Finished runs side by side: the prior by model size, and the locus by depth. No model is run."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from credmech import stats
from credmech.errors import CredmechError
from credmech.store.files import PathLike, json_digest
from credmech.store.runs import read_run
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.stages.prior import held_out_range
from credmech.studies.brand.chain.study import STUDY
from credmech.studies.brand.cuetrust import Matrix, read_matrix


@dataclass(frozen=True, eq=False)
class Comparison:
    """`runs` are the brand runs by name, smallest model first; `matrix` joins the CueTrust ones."""

    runs: Mapping[str, Results]
    matrix: Matrix | None = None
    warnings: Sequence[str] = ()

    @cached_property
    def scaling(self) -> pd.DataFrame:
        """scaling.csv: each run's range and tier gap, and how its order of the outlets agrees."""
        priors = {
            name: run.prior.outlets.set_index("outlet")["cred"] for name, run in self.runs.items()
        }
        largest = [*priors.values()][-1]
        rows = []
        for name, run in self.runs.items():
            own = priors[name]
            agreement = stats.spearman(own, largest[own.index]).estimate
            rows.append(
                {"model": name, "parameters": run.settings["parameters"], "range": run.prior.range}
                | _columns("held_out_range", held_out_range(run.rows["prior"]))
                | _columns("gap", run.prior.gap)
                | {"rho_ratings": run.prior.spearman.estimate}
                | {"rho_largest": np.nan if own is largest else agreement, "finding": run.finding}
            )
        return pd.DataFrame(rows)

    def trend(self, column: str) -> stats.Significance:
        """Spearman's correlation of size with a column of `scaling`. One model counts once."""
        models = [run.settings["model"]["name"] for run in self.runs.values()]
        rows = self.scaling.assign(unit=models).dropna(subset=column)
        if rows["unit"].nunique() < 3:
            return stats.Significance.undefined("a trend takes at least three models")
        return stats.spearman(rows["parameters"], rows[column], groups=rows["unit"])

    @cached_property
    def locus(self) -> pd.DataFrame:
        """locus.csv: where transfer crosses one half, as the median over the pairs that have one.

        Depth is the share of the blocks that have run.
        """
        rows = []
        for name, run in self.runs.items():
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
        for name, run in self.runs.items():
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
    runs.sort(key=lambda run: run.settings["parameters"])
    for run in runs:
        if lacking := [stage for stage in ("prior", "patching") if not run.ran(stage)]:
            raise CredmechError(f"{run.folder} lacks a stage: add it with --only {lacking[0]}.")
    brand_asked = {(run.question, run.site) for run in runs}
    cuetrust_asked = {json_digest(matrix.settings["questions"]) for matrix in matrices.values()}
    if len(brand_asked) > 1 or len(cuetrust_asked) > 1:
        raise CredmechError("Runs with different questions, answers or sites cannot be compared.")
    for run in runs[1:]:
        if odd := set(run.rows["prior"]["outlet"]) ^ set(runs[0].rows["prior"]["outlet"]):
            raise CredmechError(
                f"{runs[0].folder} and {run.folder} have different outlets ({min(odd)!r} is in "
                "one only), so their ranges and orders cannot be compared."
            )
    names = _names([(run.settings["model"]["name"], run.folder) for run in runs])
    hashes = {
        "brand": {run.settings["stimuli"]["hash"] for run in runs},
        "CueTrust": {matrix.settings["stimuli"]["hash"] for matrix in matrices.values()},
    }
    warnings = [
        f"The {kind} runs did not all see the same pages, so a difference may be due to those."
        for kind, found in hashes.items()
        if len(found) > 1
    ]
    return Comparison(dict(zip(names, runs, strict=True)), _joined(matrices), warnings)


def _joined(matrices: Mapping[Path, Matrix]) -> Matrix | None:
    parts = [
        ((model, folder), rows)
        for folder, matrix in matrices.items()
        for model, rows in matrix.rows.groupby("model", sort=False)
    ]
    if not parts:
        return None
    names = _names([key for key, _ in parts])
    named = [rows.assign(model=name) for name, (_, rows) in zip(names, parts, strict=True)]
    seed = next(iter(matrices.values())).settings["seed"]
    return Matrix(pd.concat(named, ignore_index=True), {"seed": seed})


def _names(runs: Sequence[tuple[str, Path]]) -> list[str]:
    """A model that was run twice, at two resolutions say, goes by its folders too."""
    models = [model for model, _ in runs]
    return [model if models.count(model) == 1 else f"{model} ({folder})" for model, folder in runs]


def _columns(name: str, interval: stats.Interval) -> dict[str, float]:
    return {name: interval.estimate, f"{name}_low": interval.low, f"{name}_high": interval.high}
