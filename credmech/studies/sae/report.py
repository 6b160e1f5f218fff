"""The page that `train_layers` writes."""

from collections.abc import Iterator

import pandas as pd

from credmech import plots
from credmech.report import Block, Figure, Heading, Links, NotRun, Paragraph, Table, Verdict
from credmech.sites import Site
from credmech.store.runs import SavedRun
from credmech.study import results
from credmech.study.results import Outcome, Record

_COLUMNS = {
    "fvu": ("FVU", ".3f"),
    "fvu_all": ("FVU with outliers", ".3f"),
    "dead": ("dead", ".1%"),
    "loss_added": ("loss added", "+.3f"),
    "loss_kept": ("loss kept", ".1%"),
    "kl_kept": ("KL kept", ".1%"),
    "readout_kept": ("readout R²", ".2f"),
    "readout_change": ("readout change", ".2f"),
    "shared": ("shared by seeds", ".1%"),
}


class Results(results.Results):
    """`tables["saes"]` has a row for each SAE of the last call that spliced them in."""

    def __init__(self, saved: SavedRun, record: Record) -> None:
        super().__init__(saved, record)
        if self.ran("splice"):
            summary = self.notes["summary"]
            self.tables["saes"] = pd.DataFrame(summary["saes"])
            shown = self.settings | summary["settings"]
            self.settings = {name: value for name, value in shown.items() if name != "seed"}

    @staticmethod
    def upgrade(saved: SavedRun) -> Record:
        """Such a folder has the same summary."""
        spliced = Outcome(notes={"summary": saved.read_note("summary")})
        return Record({"collect": Outcome(), "train": Outcome(), "splice": spliced})


def summary(found: Results) -> Iterator[Block]:
    """Each site's figures, and any warning."""
    yield Heading("Summary")
    table, shown = _rows(found)
    first, seeds, prompts = (
        table.iloc[0],
        table["seed"].nunique(),
        found.notes["summary"]["prompts"],
    )
    yield Paragraph(
        f"Each SAE, with k = {found.settings['k']} and an expansion of "
        f"{found.settings['expansion']}, was trained on {first['training_rows']:,} rows. "
        f"{prompts['held_out']:,} of the {prompts['all']:,} prompts, with "
        f"{first['held_out_rows']:,} rows that no training prompt has, were held out to measure "
        f"FVU, and the SAEs were spliced in on {prompts['spliced']:,} of those prompts."
    )
    yield from _warnings(table)
    by_site = table.groupby("site", sort=False)[shown]
    means = by_site.agg(lambda values: values.mean(skipna=False)).reset_index()
    yield _table(means, shown, f"The mean of {seeds} seeds." if seeds > 1 else "")


def pages(found: Results) -> Iterator[Block]:
    """A link to each SAE's features."""
    yield Heading("Features")
    found.require("features")
    yield Paragraph("Each SAE's page shows what its features fire on, and can be searched by word.")
    yield Links(dict(found.notes["pages"]))


def curves(found: Results) -> list[Block]:
    """Each measure by layer."""
    if not found.ran("splice"):
        return []
    table, shown = _rows(found)
    first, seeds, settings = table.iloc[0], table["seed"].nunique(), found.settings
    band = " The band spans the seeds." if seeds > 1 else ""

    def curve(column: str, caption: str) -> Block:
        if column not in shown:
            return NotRun(_COLUMNS[column][0], "It is undefined on these prompts.")
        spans = table.groupby(["kind", "layer"])[column].agg(["mean", "min", "max"]).reset_index()
        color = "kind" if table["kind"].nunique() > 1 else None
        figure = plots.curves(
            spans, "layer", "mean", color, "min", "max", y_title=_COLUMNS[column][0]
        )
        figure.update_layout(height=300).update_xaxes(tickvals=sorted(set(table["layer"])))
        figure.update_yaxes(
            rangemode="tozero", tickformat=".1%" if "%" in _COLUMNS[column][1] else ""
        )
        return Figure(figure, caption + band)

    kl_caption = (
        "The KL of the answer's first token from the unedited model's: 100% is none, and 0% is "
        "that with the mean activation in the SAE's place."
    )
    blocks: list[Block] = [
        Heading("Reconstruction"),
        curve(
            "fvu",
            "Fraction of variance unexplained, on held-out rows. Outliers such as the first token "
            f"(at most {table['outliers'].max():.1%} of the rows) would flatter it, and are "
            "left out.",
        ),
        curve("dead", f"Latents that fired on none of the last {settings['dead_after']:,} rows."),
        Heading("With the SAE spliced in"),
        curve(
            "loss_kept",
            f"100% is the unedited loss, {first['loss']:.2f} nats a text token; 0% is the loss "
            "with the mean activation in the SAE's place. Both leave special tokens and an outsize "
            "first token alone. It is undefined where the two do not "
            "clearly differ, and can pass 100% on text that the model predicts badly.",
        )
        if "loss" in table
        else NotRun("Loss", "The last token predicts nothing within its prompt."),
        *([curve("kl_kept", kl_caption)] if "kl_kept" in table else []),
        curve("readout_kept", "How well the spliced readouts give the unedited ones, as R².")
        if "mass" in table
        else NotRun("Readout", "No answers were given (--answers)."),
        Heading("Stability across seeds"),
        curve("shared", "Features with a mutual nearest decoder row at a cosine of 0.7 or more.")
        if seeds > 1
        else NotRun("Stability", "It takes two seeds or more."),
    ]
    if seeds > 1:
        blocks.append(_table(table[["site", "seed", *shown]], shown, "Every SAE", folded=True))
    return blocks


def _rows(found: Results) -> tuple[pd.DataFrame, list[str]]:
    """A row for each SAE, and the columns that are worth showing."""
    found.require("splice")
    table = found.tables["saes"]
    table = table.assign(kind=[Site.parse(site).kind for site in table["site"]])
    if "loss" in table:
        table["loss_added"] = table["loss_spliced"] - table["loss"]
    return table, [name for name in _COLUMNS if name in table and table[name].notna().any()]


def _table(rows: pd.DataFrame, shown: list[str], caption: str, folded: bool = False) -> Table:
    titles = {name: _COLUMNS[name][0] for name in shown}
    return Table(rows.rename(columns=titles), caption, dict(_COLUMNS[n] for n in shown), folded)


def _warnings(table: pd.DataFrame) -> list[Verdict]:
    found = []
    if len(poor := table[~(table["fvu"] < 0.5)]):
        text = f"{len(poor)} of {len(table)} SAEs explain less than half of the held-out variance."
        found.append(Verdict(text, "More rows or a larger k would help.", "warning"))
    if len(dying := table[table["dead"] > 0.1]):
        text = f"{len(dying)} of {len(table)} SAEs have more than 10% dead latents."
        found.append(
            Verdict(text, "The data may be too little or too alike for this width.", "warning")
        )
    if "mass" in table and len(lossy := table[table["readout_kept"] < 0.5]):
        text = f"{len(lossy)} of {len(table)} SAEs keep less than half of the readout's variance."
        found.append(Verdict(text, "Their features miss much of what decides it.", "warning"))
    if "mass" in table and (mass := table["mass"].iloc[0]) < 0.05:
        text = f"The model puts a probability of only {mass:.2g} on the answers."
        found.append(
            Verdict(text, "The readout compares things it was not going to say.", "warning")
        )
    return found
