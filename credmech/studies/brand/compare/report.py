"""The report and CSVs of `credmech compare`."""

from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.report import Block, Figure, Heading, Table, Verdict, write_exhibits, write_report
from credmech.store.files import PathLike
from credmech.store.outputs import writing_outputs, written_outputs
from credmech.store.runs import open_run
from credmech.store.tables import write_csv
from credmech.studies.brand.compare.runs import Comparison
from credmech.studies.brand.cuetrust.report import matrix_blocks

ALPHA = 0.05


def write_comparison(comparison: Comparison, out: PathLike) -> None:
    """Write `report.html` and the CSVs into `out`, in place of an earlier comparison's."""
    with open_run(out, "compare", {}) as run:
        run.once(lambda: _write(comparison, run.folder))


def scaling_verdicts(comparison: Comparison) -> list[Verdict]:
    """Whether the range, and the agreement with the ratings, go with size."""
    found = [
        _trend(what, comparison.trend(column))
        for what, column in [("range", "range"), ("agreement with the ratings", "rho_ratings")]
    ]
    if blind := [name for name, run in comparison.runs.items() if run.finding == "unreadable"]:
        text = f"The mastheads were unreadable to {', '.join(blind)}."
        found.append(Verdict(text, "Their figures are not those of a prior.", "warning"))
    return found


def locus_verdict(comparison: Comparison) -> Verdict:
    """Each model's depth, or that it has none."""
    locus = comparison.locus
    named = locus.dropna(subset="depth")
    detail = " ".join(f"{row.model}: {row.depth:.2f}." for row in named.itertuples())
    if len(lacking := locus["model"].drop(named.index)):
        detail += f" No locus for {', '.join(lacking)}: no pair of outlets has a transfer."
    if len(named) < 2:
        return Verdict("Fewer than two runs have a locus, so none is compared.", detail.strip())
    depths = named["depth"]
    text = f"Transfer crosses one half between depth {depths.min():.2f} and {depths.max():.2f}."
    if len(others := named["model"][named["finding"] != "prior"]):
        caveat = f"No prior was established in {', '.join(others)}: that is not a prior's depth."
        return Verdict(text, f"{detail} {caveat}")
    return Verdict(text, detail, "found")


def scaling_figure(comparison: Comparison) -> go.Figure:
    """The range against the number of parameters."""
    rows = comparison.scaling
    titles = {"x_title": "Parameters", "y_title": "Range of the prior (log-odds)"}
    figure = plots.scatter(rows, "parameters", "range", "model", reference=0.0, **titles)
    return figure.update_xaxes(type="log", exponentformat="B")


def depth_figure(comparison: Comparison) -> go.Figure:
    """Figure 4b: transfer against fractional depth."""
    titles = {"x_title": "Fractional depth", "y_title": "Transfer"}
    return plots.curves(comparison.curves, "depth", "transfer", "model", reference=0.5, **titles)


def _trend(what: str, trend: stats.Significance) -> Verdict:
    detail = f"Spearman with the number of parameters: {trend:+.2f}."
    if trend.defined and trend.p < ALPHA:
        way = "grows" if trend.estimate > 0 else "shrinks"
        return Verdict(f"Among these models, the {what} {way} with size.", detail, "found")
    if not trend.defined or trend.smallest_p >= ALPHA:
        return Verdict(f"These runs cannot tell whether the {what} goes with size.", detail)
    return Verdict(f"These runs do not show that the {what} goes with size.", detail)


def _write(comparison: Comparison, folder: Path) -> None:
    tables: dict[str, pd.DataFrame] = {}
    blocks: list[Block] = [Verdict(text, tone="warning") for text in comparison.warnings]
    if comparison.runs:
        tables |= {"scaling": comparison.scaling, "locus": comparison.locus}
        blocks += _brand_blocks(comparison)
    if comparison.matrix:
        tables["soi"] = comparison.matrix.table
        blocks += [Heading("CueTrust"), *matrix_blocks(comparison.matrix)]
    with writing_outputs(folder, obsolete=written_outputs(folder)) as drafts:
        write_exhibits(drafts, blocks)
        for name, table in tables.items():
            write_csv(table, drafts / f"{name}.csv")
        write_report(drafts / "report.html", "Models side by side", blocks)


def _brand_blocks(comparison: Comparison) -> list[Block]:
    scaling = comparison.scaling
    for name in ("held_out_range", "gap"):
        bounds = [f"{name}_low", f"{name}_high"]
        intervals = [stats.Interval(*row) for row in scaling[[name, *bounds]].to_numpy()]
        scaling = scaling.assign(**{name: intervals}).drop(columns=bounds)
    blocks: list[Block] = [
        Heading("Scaling"),
        *scaling_verdicts(comparison),
        Figure(scaling_figure(comparison), "Log-odds have another scale in each family."),
        Table(
            _spaced(scaling.drop(columns="finding")),
            "The plain range is positive even for noise; the held-out range is not. rho ratings "
            "is Spearman's correlation with the outlets' ratings, and rho largest with the "
            "largest model's prior. The rho of the paper's Table 11 is not against these "
            "ratings, so it is not shown.",
            {"parameters": ",", "range": ".2f", "rho ratings": "+.2f", "rho largest": "+.2f"},
            name="table11",
        ),
        Heading("The locus by depth"),
        locus_verdict(comparison),
    ]
    if len(comparison.curves):
        caption = "The mean over pairs with a transfer."
        blocks.append(Figure(depth_figure(comparison), caption, "figure4b"))
    caption = (
        "Depth is the share of the blocks that have run at the median pair's crossing, with the "
        "earliest and the latest pair's. By that rule the paper's Table 6 gives 0.71 for "
        "Qwen2.5-VL-7B and 0.68 for InternVL3-8B."
    )
    formats = {"layer": ".0f"} | dict.fromkeys(["depth", "depth min", "depth max"], ".2f")
    return [*blocks, Table(_spaced(comparison.locus), caption, formats)]


def _spaced(table: pd.DataFrame) -> pd.DataFrame:
    """Headings that can wrap, so that a wide table fits the page."""
    return table.rename(columns=lambda name: name.replace("_", " "))
