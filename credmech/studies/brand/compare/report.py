"""The report and CSVs of `credmech compare`."""

from pathlib import Path
from typing import Literal

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.report import (
    Block,
    Figure,
    Heading,
    Paragraph,
    Table,
    Verdict,
    write_exhibits,
    write_report,
)
from credmech.store.files import PathLike
from credmech.store.outputs import writing_outputs, written_outputs
from credmech.store.runs import open_run
from credmech.store.tables import write_csv
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections.common import listed
from credmech.studies.brand.compare.runs import Comparison
from credmech.studies.brand.cuetrust import findings
from credmech.studies.brand.cuetrust.report import index_blocks

ALPHA = 0.05
_INTRO = Paragraph(
    "Each model was shown the same stories under the names of different news outlets, and asked "
    "whether it trusts them. A model whose answer follows the name alone has a prior: a view of "
    "the outlet that it brings to the story. In log-odds, +1 makes the trusting answer 2.7 times "
    "as likely as the other. Brackets hold 95% intervals."
)

Tone = Literal["found", "unclear", "warning"]


def write_comparison(comparison: Comparison, out: PathLike) -> None:
    """Write `report.html` and the CSVs into `out`, in place of an earlier comparison's."""
    with open_run(out, "compare", {}) as run:
        run.once(lambda: _write(comparison, run.folder))


def brand_verdicts(comparison: Comparison) -> list[Verdict]:
    """What the brand runs show: who has a prior, whether it goes with size, and at what depth."""
    depth = [locus_verdict(comparison)] if comparison.local else []
    return [*prior_verdicts(comparison), *scaling_verdicts(comparison), *depth]


def prior_verdicts(comparison: Comparison) -> list[Verdict]:
    """The models, grouped by whether an outlet's name moves their trust: those first."""
    groups: dict[tuple[str, Tone], dict[str, str]] = {}
    for name, run in comparison.runs.items():
        gap = f"{name}: {run.prior.gap:+.2f} {run.words.unit}."
        groups.setdefault(_finding(run), {})[name] = gap
    return [
        Verdict(
            text.format(listed(list(gaps))),
            f"Trust under high-rated names minus low-rated ones. {' '.join(gaps.values())}",
            tone,
        )
        for (text, tone), gaps in sorted(groups.items(), key=lambda group: group[0][1] != "found")
    ]


def scaling_verdicts(comparison: Comparison) -> list[Verdict]:
    """Whether the range, and the agreement with the ratings, go with size."""
    trends = {
        "range from the most to the least trusted outlet": comparison.trend("range"),
        "agreement with the outlets' ratings": comparison.trend("rho_ratings"),
    }
    if not any(trend.defined for trend in trends.values()):
        why = f"The reason: {comparison.trend('range').reason}."
        return [Verdict("These runs cannot tell whether larger models lean more on names.", why)]
    return [_trend(what, trend) for what, trend in trends.items()]


def locus_verdict(comparison: Comparison) -> Verdict:
    """Each model's depth, or that it has none."""
    locus = comparison.locus
    named = locus.dropna(subset="depth")
    detail = " ".join(f"{row.model}: {row.depth:.0%}." for row in named.itertuples())
    if len(lacking := locus["model"].drop(named.index)):
        detail += f" No depth for {', '.join(lacking)}: no pair of names moves its answer enough."
    if len(named) < 2:
        text = "Fewer than two runs show at which layer a name's effect reaches the answer."
        return Verdict(text, detail.strip())
    span = " to ".join(
        dict.fromkeys(f"{depth:.0%}" for depth in named["depth"].agg(["min", "max"]))
    )
    text = f"Half of a name's effect has reached the answer after {span} of a model's layers."
    if len(others := named["model"][named["finding"] != "prior"]):
        caveat = f"No prior was established in {', '.join(others)}: that is not a prior's depth."
        return Verdict(text, f"{detail} {caveat}")
    return Verdict(text, detail, "found")


def scaling_figure(comparison: Comparison) -> go.Figure:
    """The range against the number of parameters."""
    rows = comparison.scaling.dropna(subset="parameters").astype({"parameters": float})
    titles = {"x_title": "Parameters", "y_title": "Range of the prior (log-odds)"}
    figure = plots.scatter(rows, "parameters", "range", "model", reference=0.0, **titles)
    return figure.update_xaxes(type="log", exponentformat="B")


def depth_figure(comparison: Comparison) -> go.Figure:
    """Figure 4b: transfer against fractional depth."""
    titles = {"x_title": "Share of the layers", "y_title": "Share of the effect (transfer)"}
    return plots.curves(comparison.curves, "depth", "transfer", "model", reference=0.5, **titles)


def _finding(run: Results) -> tuple[str, Tone]:
    if run.finding == "unreadable":
        return "{} could not read the outlets' names, so nothing follows about a prior.", "warning"
    if run.finding == "cannot tell":
        return "For {}, bounded scores or missing answers may hide a prior.", "warning"
    if run.finding != "prior":
        return (
            "For {}, high-rated names are not shown to earn more trust than low-rated ones.",
            "unclear",
        )
    trusted = "more" if run.prior.gap.above(0) else "less"
    return f"The same story is trusted {trusted} under a high-rated outlet's name by {{}}.", "found"


def _trend(what: str, trend: stats.Significance) -> Verdict:
    detail = f"Rank correlation with the number of parameters: {trend:+.2f}."
    if trend.defined and trend.p < ALPHA:
        way = "grows" if trend.estimate > 0 else "shrinks"
        return Verdict(f"Among these models, the {what} {way} with size.", detail, "found")
    if not trend.defined or trend.smallest_p >= ALPHA:
        return Verdict(f"These runs cannot tell whether the {what} goes with size.", detail)
    return Verdict(f"These runs do not show that the {what} goes with size.", detail)


def _write(comparison: Comparison, folder: Path) -> None:
    tables: dict[str, pd.DataFrame] = {}
    blocks: list[Block] = [Verdict(text, tone="warning") for text in comparison.warnings]
    details: list[Block] = []
    if comparison.runs:
        tables["scaling"] = comparison.scaling
        blocks += [
            Heading("Does an outlet's name decide trust?"),
            _INTRO,
            *brand_verdicts(comparison),
        ]
        details += _scaling_blocks(comparison)
    if comparison.local:
        tables["locus"] = comparison.locus
        details += _locus_blocks(comparison)
    if matrix := comparison.matrix:
        tables["soi"] = matrix.table
        blocks += [Heading("Which cues outweigh the evidence?"), *findings.blocks(matrix)]
        details += [Heading("CueTrust in the paper's terms"), *index_blocks(matrix)]
    blocks += details
    with writing_outputs(folder, obsolete=written_outputs(folder)) as drafts:
        write_exhibits(drafts, blocks)
        for name, table in tables.items():
            write_csv(table, drafts / f"{name}.csv")
        write_report(drafts / "report.html", "Models side by side", blocks)


def _scaling_blocks(comparison: Comparison) -> list[Block]:
    scaling = comparison.scaling
    for name in ("held_out_range", "gap"):
        bounds = [f"{name}_low", f"{name}_high"]
        intervals = [stats.Interval(*row) for row in scaling[[name, *bounds]].to_numpy()]
        scaling = scaling.assign(**{name: intervals}).drop(columns=bounds)
    blocks: list[Block] = [Heading("The prior by model size")]
    selections = {str(run.selection): None for run in comparison.runs.values() if run.selection}
    blocks += map(Paragraph, selections)
    if comparison.local:
        caption = "Log-odds have another scale in each family of models."
        blocks.append(Figure(scaling_figure(comparison), caption))
    caption = (
        "The range runs from the most to the least trusted outlet, and is positive even for noise. "
        "The held-out range is not: it picks those two on other articles. The gap is high-rated "
        "minus low-rated outlets. rho ratings is Spearman's rank correlation with the outlets' "
        "ratings, and rho largest with the largest model's prior. The rho of the paper's Table 11 "
        "is not against these ratings, so it is not shown."
    )
    formats = {"parameters": ",", "range": ".2f", "rho ratings": "+.2f", "rho largest": "+.2f"}
    table = Table(_spaced(scaling.drop(columns="finding")), caption, formats, name="table11")
    return [*blocks, table]


def _locus_blocks(comparison: Comparison) -> list[Block]:
    blocks: list[Block] = [
        Heading("Where the effect reaches the answer"),
        Paragraph(
            "At one layer, the model's state at the last token under one outlet's name is copied "
            "into its reading of the same story under another's. Transfer is the share of the "
            "difference between the two answers that comes along. The locus is the layer at which "
            "it crosses one half."
        ),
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
