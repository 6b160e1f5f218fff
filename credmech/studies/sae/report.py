"""The report that `train_layers` writes. Its prose is in `templates/report.j2`."""

from collections.abc import Iterator

import pandas as pd
import plotly.graph_objects as go

import credmech as cm
from credmech import plots
from credmech.report import Block, Heading, Links, Table
from credmech.report.prose import Prose
from credmech.store.runs import SavedRun
from credmech.study import Outcome, Record, Results

_PROSE = Prose("studies/sae/templates/report.j2")
_COLUMNS = {
    "fvu": ("FVU", ".3f"),
    "fvu_all": ("FVU with outliers", ".3f"),
    "dead": ("dead latents", ".1%"),
    "loss_added": ("loss added", "+z.3f"),
    "loss_kept": ("loss kept", "z.1%"),
    "kl_kept": ("KL kept", "z.1%"),
    "readout_kept": ("readout R²", "z.2f"),
    "readout_change": ("readout change", ".2f"),
    "shared": ("shared by seeds", ".1%"),
}


class SAEResults(Results):
    """`tables["saes"]` has a row for each SAE of the last call that spliced them in."""

    def __init__(self, saved: SavedRun, record: Record) -> None:
        super().__init__(saved, record)
        if self.ran("splice"):
            summary = self.notes["summary"]
            self.tables["saes"] = pd.DataFrame(summary["saes"])
            settings = self.settings | summary["settings"]
            self.settings = {name: value for name, value in settings.items() if name != "seed"}

    @staticmethod
    def upgrade(saved: SavedRun) -> Record:
        """The record for a folder from before there were records, which has the same summary."""
        spliced = Outcome(notes={"summary": saved.read_note("summary")})
        return Record({"collect": Outcome(), "train": Outcome(), "splice": spliced})


def summary(results: SAEResults) -> Iterator[Block]:
    """Each site's mean over the seeds, and any warnings."""
    yield Heading("Summary")
    saes, measures = _saes(results)
    by_site = saes.groupby("site", sort=False)[measures]
    means = by_site.agg(lambda values: values.mean(skipna=False)).reset_index()
    prompts = results.notes["summary"]["prompts"]
    yield from _PROSE.blocks("summary", saes, results.settings, prompts)
    n_seeds = saes["seed"].nunique()
    yield _table(means, measures, f"The mean of {n_seeds} seeds." if n_seeds > 1 else "")


def pages(results: SAEResults) -> Iterator[Block]:
    """A link to each SAE's features."""
    yield Heading("Features")
    results.require("features")
    yield from _PROSE.blocks("pages", Links(dict(results.notes["pages"])))


def curves(results: SAEResults) -> Iterator[Block]:
    """Each measure by layer."""
    if results.ran("splice"):
        saes, measures = _saes(results)
        figures = {measure: _by_layer(saes, measure) for measure in measures}
        yield from _PROSE.blocks("curves", saes, results.settings, figures, _COLUMNS)
        if saes["seed"].nunique() > 1:
            yield _table(saes[["site", "seed", *measures]], measures, "Every SAE", folded=True)


def _saes(results: SAEResults) -> tuple[pd.DataFrame, list[str]]:
    """A row for each SAE, and the measures that are defined for some."""
    results.require("splice")
    saes = results.tables["saes"]
    saes = saes.assign(kind=[cm.Site.parse(site).kind for site in saes["site"]])
    if "loss" in saes:
        saes["loss_added"] = saes["loss_spliced"] - saes["loss"]
    return saes, [name for name in _COLUMNS if name in saes and saes[name].notna().any()]


def _by_layer(saes: pd.DataFrame, measure: str) -> go.Figure:
    title, number_format = _COLUMNS[measure]
    spans = saes.groupby(["kind", "layer"])[measure].agg(["mean", "min", "max"]).reset_index()
    color = "kind" if saes["kind"].nunique() > 1 else None
    figure = plots.curves(spans, "layer", "mean", color, "min", "max", y_title=title)
    figure.update_layout(height=300).update_xaxes(tickvals=sorted(set(saes["layer"])))
    return figure.update_yaxes(rangemode="tozero", tickformat=".1%" if "%" in number_format else "")


def _table(rows: pd.DataFrame, measures: list[str], caption: str, folded: bool = False) -> Table:
    titles = {name: _COLUMNS[name][0] for name in measures}
    formats = dict(_COLUMNS[name] for name in measures)
    return Table(rows.rename(columns=titles), caption, formats, folded)
