"""Patching between pages that differ in the masthead only: where its effect reaches the answer."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool

import credmech as cm
from credmech import stats
from credmech.studies.brand.chain.design import BLOCK, PAPER_PAIR, Pair
from credmech.studies.brand.chain.stages import asking
from credmech.studies.brand.chain.stages.asking import ask, require_weights
from credmech.study import StudyRun


@dataclass(frozen=True, eq=False)
class Curve:
    """One pair's patching curve, with articles as the units and layers counted from 0.

    `gap` is the donor's cred minus the recipient's, `shift` is the patched cred minus the
    recipient's at each layer, and `transfer` is their ratio: undefined if the gap may be 0.
    """

    donor: str
    recipient: str
    gap: stats.Interval
    shift: stats.Band
    transfer: stats.Band

    @property
    def name(self) -> str:
        """The pair in words."""
        return f"{self.donor} into {self.recipient}"

    @property
    def defined(self) -> bool:
        """Whether there is a transfer."""
        return bool(np.isfinite(self.transfer.estimate).all())

    @property
    def crossing(self) -> int | None:
        """The first layer at which transfer reaches one half."""
        return _first(self.transfer.estimate >= 0.5)

    @property
    def crossing_bounds(self) -> tuple[int | None, int | None]:
        """The first layers at which the top and the bottom of the band reach one half."""
        return _first(self.transfer.high >= 0.5), _first(self.transfer.low >= 0.5)


@dataclass(frozen=True)
class LayerChoice:
    """The layer of the later stages: the one that the user gave, or else the one that was found."""

    choosing_articles: Sequence[str]
    reported_articles: Sequence[str]
    found_layer: int | None
    given_layer: int | None

    @property
    def layer(self) -> int | None:
        """None if patching found no layer and none was given."""
        return self.found_layer if self.given_layer is None else self.given_layer

    def describe(self) -> str:
        """Where the layer came from, in words."""
        articles = f"the first {len(self.choosing_articles)} articles"
        outcome = f"Patching found no layer on {articles}"
        if self.found_layer is not None:
            outcome = f"On {articles}, transfer crosses one half at layer {self.found_layer}"
        if self.given_layer is not None:
            return f"{outcome}; layer {self.given_layer} was given with --layer."
        return f"{outcome}, and no --layer was given." if self.layer is None else f"{outcome}."


def patching(run: StudyRun, pages: None) -> LayerChoice | None:
    """Patch the last token in each layer, and from that choose the later stages' layer."""
    design, settings = run.design, run.settings
    pairs = matched_pages(design.named, design.pairs)
    rows = patch(run, "patching", pairs, settings.site, "last", ["donor", "recipient", *BLOCK])
    if settings.quick:
        return None
    layer = find_layer(design.choosing(rows))
    choice = LayerChoice(design.choosing_articles, design.reported_articles, layer, settings.layer)
    return LayerChoice(**run.note("choice", asdict(choice)))


def matched_pages(pages: pd.DataFrame, pairs: Sequence[Pair]) -> pd.DataFrame:
    """Each pair in each article and skin, with its `donor_image` and `recipient_image`."""
    named = pd.DataFrame(list(pairs), columns=["donor", "recipient"])
    table = pages[BLOCK].drop_duplicates().merge(named, how="cross")
    images = pages.set_index([*BLOCK, "outlet"])["image"]
    for role in named:
        table = table.join(images.rename(f"{role}_image"), on=[*BLOCK, role])
    return table


def patch(
    run: StudyRun, name: str, pairs: pd.DataFrame, site: str, at: str, labels: list[str]
) -> pd.DataFrame:
    """Save the `labels` of each pair of pages for each `layer`, with three scores and `mass`."""
    require_weights(run)
    donors = ask(run, pairs, image="donor_image")["prompt"]
    recipients = ask(run, pairs, image="recipient_image")[[*labels, "prompt"]]
    arguments = run.model, donors, recipients, asking.readout(run), site, at
    return run.table(name, _patch_rows, *arguments, by=BLOCK, chunk_size=1, part=f"{site}-{at}")


def patching_curves(rows: pd.DataFrame) -> list[Curve]:
    """A curve for each pair. The skins of one article are averaged, not counted twice."""
    curves = []
    for (donor, recipient), pair_rows in rows.groupby(["donor", "recipient"], sort=False):
        shifts, gaps = shifts_and_gaps(pair_rows, ["article"])
        transfer = stats.ratio_band(shifts, gaps, method="fieller")
        curves.append(
            Curve(donor, recipient, stats.t_interval(gaps), stats.t_band(shifts), transfer)
        )
    return curves


def shifts_and_gaps(rows: pd.DataFrame, units: list[str]) -> tuple[pd.DataFrame, pd.Series]:
    """For each unit, patched minus recipient by layer, and donor minus recipient."""
    shift, gap = (rows[f"{role}_cred"] - rows["recipient_cred"] for role in ("patched", "donor"))
    rows = rows.assign(shift=shift, gap=gap)
    return rows.pivot_table("shift", units, "layer"), rows.groupby(units)["gap"].mean()


def curve_as_paper(rows: pd.DataFrame) -> Curve | None:
    """The paper's one curve: Daily Mail into National Enquirer, as tabloids, if it was run."""
    is_paper_pair = (rows[["donor", "recipient", "skin"]] == [*PAPER_PAIR, "tabloid"]).all(axis=1)
    return patching_curves(rows[is_paper_pair])[0] if is_paper_pair.any() else None


def find_layer(rows: pd.DataFrame) -> int | None:
    """The median layer at which transfer crosses one half, among the pairs that have a transfer."""
    crossings = [c.crossing for c in patching_curves(rows) if c.crossing is not None]
    return statistics.median_low(crossings) if crossings else None


def _patch_rows(
    model: cm.Model,
    donors: pd.Series,
    recipients: pd.DataFrame,
    readout: cm.LogitDiff,
    site: str,
    at: str,
) -> pd.DataFrame:
    table = cm.patch(model, donors, recipients["prompt"], readout, site, at).table
    scores = {name: f"{name}_cred" for name in ("donor", "recipient", "patched")}
    measured = table.rename(columns=scores)[["layer", *scores.values(), "mass"]]
    return recipients.iloc[table["pair"]].reset_index(drop=True).join(measured)


def _first(reached: Bool[np.ndarray, " layer"]) -> int | None:
    return int(reached.argmax()) if reached.any() else None
