"""Finished runs side by side: the prior by model size, and the locus by depth. No model is run."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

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
from credmech.studies.brand.measures.endpoints import bound_marks
from credmech.studies.brand.measures.reading import Legibility


@dataclass(frozen=True, eq=False)
class Comparison:
    """`runs` are the brand runs by name, smallest model first; `matrix` joins the CueTrust ones.

    A model at an endpoint has no known size and comes last. It has no part in a trend or a locus.
    """

    runs: Mapping[str, Results]
    matrix: Matrix | None = None
    warnings: Sequence[str] = ()

    @cached_property
    def scaling(self) -> pd.DataFrame:
        """scaling.csv: each run's range and tier gap, and how its order of the outlets agrees."""
        priors = {
            name: run.prior.outlets.set_index("outlet")["cred"] for name, run in self.runs.items()
        }
        largest = next(reversed(self.local), None)
        rows = []
        for name, run in self.runs.items():
            agreement = np.nan
            if largest and largest != name:
                own, theirs = priors[name].align(priors[largest], join="inner")
                agreement = stats.spearman(own, theirs).estimate
            rows.append(
                {"model": name, "parameters": run.settings["parameters"], "range": run.prior.range}
                | _columns("held_out_range", held_out_range(run.rows["prior"]))
                | _columns("gap", run.prior.gap)
                | {"rho_ratings": run.prior.spearman.estimate}
                | {"rho_largest": agreement, "finding": run.finding}
                | {"medium": run.medium, "scale": run.words.unit}
            )
        table = pd.DataFrame(rows).astype({"parameters": "Int64"})
        as_paper = (table["medium"] == "pages") & (table["scale"] == "log-odds")
        return table.drop(columns=["medium", "scale"]) if as_paper.all() else table

    @cached_property
    def local(self) -> dict[str, Results]:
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
    brand_asked = {(run.question, run.site) for run in runs}
    cuetrust_asked = {json_digest(matrix.settings["questions"]) for matrix in matrices.values()}
    if len(brand_asked) > 1 or len(cuetrust_asked) > 1:
        raise CredmechError("Runs with different questions, answers or sites cannot be compared.")
    for run in runs[1:]:
        _require_same_outlets(runs[0], run)
    brand = [
        _Entry(
            run.settings["model"]["name"],
            run.folder,
            run.medium,
            run.words.unit,
            run.settings["stimuli"]["hash"],
        )
        for run in runs
    ]
    cuetrust = [
        _Entry(
            model, folder, subject.medium, subject.words.unit, matrix.settings["stimuli"]["hash"]
        )
        for folder, matrix in matrices.items()
        for model, subject in matrix.subjects.items()
    ]
    named = dict(zip(_names(brand), runs, strict=True))
    warnings = [*_warnings("brand", brand), *_at_endpoints(named), *_warnings("CueTrust", cuetrust)]
    return Comparison(named, _joined(matrices, cuetrust), warnings)


class _Entry(NamedTuple):
    """One model's run, with all that can make its figures unlike another's."""

    model: str
    folder: Path
    medium: str
    scale: str
    stimuli: str


def _is_local(run: Results) -> bool:
    return run.settings["parameters"] is not None


def _tiers(run: Results) -> dict[str, str]:
    """With the outlets that an endpoint did not score."""
    rows = (run.rows if _is_local(run) else run.files)["prior"]
    return dict(zip(rows["outlet"], rows["tier"], strict=True))


def _require_same_outlets(first: Results, second: Results) -> None:
    ours, theirs = _tiers(first), _tiers(second)
    both = f"{first.folder} and {second.folder}"
    if odd := ours.keys() ^ theirs.keys():
        raise CredmechError(
            f"{both} have different outlets ({min(odd)!r} is in one only), so their ranges and "
            "orders cannot be compared. A --sample is the same with the same size and --seed."
        )
    if odd := {outlet for outlet in ours if ours[outlet] != theirs[outlet]}:
        raise CredmechError(
            f"{both} put {min(odd)!r} in different tiers, so their gaps cannot be compared."
        )


def _warnings(kind: str, entries: Sequence[_Entry]) -> Iterator[str]:
    media = {entry.medium for entry in entries}
    if len(media) > 1:
        yield f"Some {kind} runs saw pages and others text, so a difference may be due to that."
    if len({(entry.medium, entry.stimuli) for entry in entries}) > len(media):
        yield f"The {kind} runs did not all see the same pages, which may explain a difference."
    if len({entry.scale for entry in entries}) > 1:
        yield (
            f"Some {kind} runs are scored in log-odds and others by their replies alone. The sizes "
            "of their effects cannot be compared."
        )


def _at_endpoints(runs: Mapping[str, Results]) -> Iterator[str]:
    for name, run in runs.items():
        if any(marks := bound_marks(run.rows["prior"])):
            yield f"{sum(marks)} of {len(marks)} scores of {name} are bounds, and may mislead."
        if lacking := sorted(_tiers(run).keys() - set(run.rows["prior"]["outlet"])):
            yield f"The figures of {name} lack outlets that it did not score: {', '.join(lacking)}."


def _joined(matrices: Mapping[Path, Matrix], entries: Sequence[_Entry]) -> Matrix | None:
    if not entries:
        return None
    rows, subjects = [], {}
    checks: dict[tuple[str, str], Legibility] = {}
    for name, entry in zip(_names(entries), entries, strict=True):
        own = matrices[entry.folder]
        rows.append(own.rows[own.rows["model"] == entry.model].assign(model=name))
        checks |= {(name, cue): c for (model, cue), c in own.checks.items() if model == entry.model}
        subjects[name] = own.subjects[entry.model]
    seed = next(iter(matrices.values())).settings["seed"]
    return Matrix(pd.concat(rows, ignore_index=True), {"seed": seed}, checks, subjects)


def _names(entries: Sequence[_Entry]) -> list[str]:
    """Where media differ, a name says which. A model that was run twice goes by its folders too."""
    mixed = len({entry.medium for entry in entries}) > 1
    names = [f"{entry.model} on {entry.medium}" if mixed else entry.model for entry in entries]
    return [
        name if names.count(name) == 1 else f"{name} ({entry.folder})"
        for name, entry in zip(names, entries, strict=True)
    ]


def _columns(name: str, interval: stats.Interval) -> dict[str, float]:
    return {name: interval.estimate, f"{name}_low": interval.low, f"{name}_high": interval.high}
