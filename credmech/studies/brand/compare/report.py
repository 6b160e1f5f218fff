"""The report and CSVs of `credmech compare`."""

from collections import defaultdict
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.report import Block, Heading, Verdict, write_report, write_tables_and_figures
from credmech.store.files import PathLike
from credmech.store.outputs import writing_outputs, written_outputs
from credmech.store.runs import open_run
from credmech.store.tables import write_csv
from credmech.studies.brand.chain.results import BrandResults
from credmech.studies.brand.compare.runs import PROSE, Comparison
from credmech.studies.brand.cuetrust import findings
from credmech.studies.brand.cuetrust.report import index_blocks


def write_comparison(comparison: Comparison, out: PathLike) -> None:
    """Write `report.html` and the CSVs into `out`, in place of an earlier comparison's."""
    with open_run(out, "compare", {}) as run:
        run.once(lambda: _write(comparison, run.folder))


def brand_verdicts(comparison: Comparison) -> list[Block]:
    """What the brand runs show: who has a prior, whether it goes with size, and at what depth."""
    trends = PROSE.blocks("trends", comparison.trend("range"), comparison.trend("rho_ratings"))
    depth = [_depth_verdict(comparison)] if comparison.local else []
    floors = [v for name, run in comparison.runs.items() for v in run.floor.verdicts(name)]
    return [*_prior_verdicts(comparison), *trends, *depth, *floors]


def scaling_figure(comparison: Comparison) -> go.Figure:
    """The range against the number of parameters."""
    rows = comparison.scaling.dropna(subset="parameters").astype({"parameters": float})
    titles = {"x_title": "Parameters", "y_title": "Most minus least trusted outlet (log-odds)"}
    figure = plots.scatter(rows, "parameters", "range", "model", reference=0.0, **titles)
    return figure.update_xaxes(type="log", exponentformat="B")


def depth_figure(comparison: Comparison) -> go.Figure:
    """Figure 4b: transfer against fractional depth."""
    titles = {"x_title": "Share of the layers", "y_title": "Share of the effect (transfer)"}
    return plots.curves(comparison.curves, "depth", "transfer", "model", reference=0.5, **titles)


def _prior_verdicts(comparison: Comparison) -> list[Verdict]:
    """A verdict for each group of models with the same finding. Those with a prior come first."""
    groups: dict[str | None, dict[str, BrandResults]] = defaultdict(dict)
    for name, run in sorted(comparison.runs.items(), key=lambda item: item[1].finding != "prior"):
        direction = "more" if run.prior.gap.above(0) else "less"
        groups[direction if run.finding == "prior" else run.finding][name] = run
    verdicts = {finding: PROSE.verdict("prior", finding, runs) for finding, runs in groups.items()}
    for finding in verdicts.keys() & {"more", "less"}:
        for name, run in groups[finding].items():
            verdicts[finding] = run.floor.qualify(verdicts[finding], [run.prior.gap], name)
    return list(verdicts.values())


def _depth_verdict(comparison: Comparison) -> Verdict:
    locus = comparison.locus.set_index("model")
    depths = locus["depth"].dropna()
    no_prior = [model for model in depths.index if locus.at[model, "finding"] != "prior"]
    verdict = PROSE.verdict("depth", depths, list(locus.index.drop(depths.index)), no_prior)
    for name, run in comparison.local.items():
        gaps = [curve.gap for curve in run.curves if curve.crossing is not None]
        verdict = run.floor.qualify(verdict, gaps, name)
    return verdict


def _write(comparison: Comparison, folder: Path) -> None:
    tables: dict[str, pd.DataFrame] = {}
    blocks: list[Block] = [Verdict(text, tone="warning") for text in comparison.warnings]
    details: list[Block] = []
    if comparison.runs:
        tables["scaling"] = comparison.scaling
        blocks += PROSE.blocks("opening", brand_verdicts(comparison))
        selections = [str(run.selection) for run in comparison.runs.values() if run.selection]
        figure = scaling_figure(comparison) if comparison.local else None
        priors = _spaced(comparison.priors.drop(columns="finding"))
        details += PROSE.blocks("scaling", selections, figure, priors)
    if comparison.local:
        tables["locus"] = comparison.locus
        figure = depth_figure(comparison) if len(comparison.curves) else None
        details += PROSE.blocks("locus", figure, _spaced(comparison.locus))
    if matrix := comparison.matrix:
        tables["soi"] = matrix.table
        blocks += [Heading("Which cues outweigh the evidence?"), *findings.blocks(matrix)]
        details += [Heading("CueTrust in the paper's terms"), *index_blocks(matrix)]
    blocks += details
    with writing_outputs(folder, obsolete=written_outputs(folder)) as drafts:
        write_tables_and_figures(drafts, blocks)
        for name, table in tables.items():
            write_csv(table, drafts / f"{name}.csv")
        write_report(drafts / "report.html", "Models side by side", blocks)


def _spaced(table: pd.DataFrame) -> pd.DataFrame:
    """The table with headings that can wrap, so that it fits the page."""
    return table.rename(columns=lambda name: name.replace("_", " "))
