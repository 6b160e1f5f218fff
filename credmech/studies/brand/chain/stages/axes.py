"""Patching along the brand axis and the content axis, and at sites other than the last token."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from credmech import stats
from credmech.studies.brand.chain.design import BLOCK
from credmech.studies.brand.chain.stages.patching import (
    Curve,
    LayerChoice,
    patch,
    patching_curves,
    shifts_and_gaps,
)
from credmech.studies.brand.materials import EVIDENCE
from credmech.study import StudyRun

AXES = ("brand", "content")
SITES = {
    "stream, last token": ("resid_post", "last"),
    "stream, image tokens": ("resid_post", "image"),
    "attention, last token": ("attn_out", "last"),
    "MLP, last token": ("mlp_out", "last"),
}
_CONTRAST = ("axis", "donor_image", "recipient_image")


@dataclass(frozen=True, eq=False)
class Axis:
    """One axis's curve, with pairs of outlets and articles as crossed units.

    `transfer` is None where the gap may be 0.
    """

    gap: stats.Interval
    shift: stats.Band
    transfer: stats.Band | None


def axes(run: StudyRun, patching: LayerChoice) -> None:
    """Patch the last token along each side of each pair's square of outlet by content.

    The brand axis goes from the high outlet into the low one, and the content axis from the
    well-sourced version into the red-flag one.
    """
    contrasts = []
    for block, image in _blocks(run.design.in_one_skin(run.design.pages("content"))):
        for high, low in run.design.tier_pairs:
            pair = f"{high} and {low}"
            for content in EVIDENCE:
                contrasts.append(("brand", image[high, content], image[low, content], pair, *block))
            for outlet in (high, low):
                sides = image[outlet, "well_sourced"], image[outlet, "red_flag"]
                contrasts.append(("content", *sides, pair, *block))
    table = pd.DataFrame(contrasts, columns=[*_CONTRAST, "pair", *BLOCK])
    patch(run, "axes", table, run.settings.site, "last", list(table))


def sites(run: StudyRun, pages: None) -> None:
    """Patch each of `SITES`. Image tokens cost half a pass a layer, hence one pair of outlets.

    The brand axis takes the neutral pages, and the content axis the high outlet's two versions,
    where the article has them. Text has no image tokens.
    """
    design, contrasts = run.design, []
    high, low = design.tier_pairs[0]
    for block, image in _blocks(design.with_content(design.in_one_skin(design.named))):
        contrasts.append(("brand", image[high, "neutral"], image[low, "neutral"], *block))
        if (high, "red_flag") in image:
            sides = image[high, "well_sourced"], image[high, "red_flag"]
            contrasts.append(("content", *sides, *block))
    table = pd.DataFrame(contrasts, columns=[*_CONTRAST, *BLOCK])
    for name, (site, at) in SITES.items():
        if at != "image" or design.main.medium == "pages":
            patch(run, "sites", table.assign(site=name), site, at, [*table, "site"])


def axis_curve(rows: pd.DataFrame, axis: str) -> Axis:
    """The curve of "brand" or "content" from the rows of `axes`."""
    shifts, gaps = _cells(rows, axis)
    units = _units(gaps)
    shares = _shares(shifts, gaps)
    transfer = None if shares is None else stats.t_band(shares, **units)
    return Axis(stats.t_interval(gaps, **units), stats.t_band(shifts, **units), transfer)


def transfer_difference(rows: pd.DataFrame, layers: Sequence[int]) -> stats.Interval:
    """The brand axis's mean transfer over `layers`, minus the content axis's."""
    means = []
    for axis in AXES:
        if (shares := _shares(*_cells(rows, axis))) is None:
            return stats.Interval.undefined(f"the {axis} axis's gap may be 0")
        means.append(shares[list(layers)].mean(axis=1))
    return stats.t_interval(*means, **_units(means[0]))


def site_curves(rows: pd.DataFrame, axis: str) -> dict[str, Curve]:
    """A curve for each site from the rows of `sites`, with articles as the units."""
    rows = rows[rows["axis"] == axis].assign(donor=axis, recipient=axis)
    return {str(site): patching_curves(part)[0] for site, part in rows.groupby("site", sort=False)}


def _blocks(pages: pd.DataFrame) -> Iterator[tuple[tuple[Any, ...], pd.Series]]:
    """Each article and skin, with its images by outlet and content."""
    for block, block_pages in pages.groupby(BLOCK, sort=False):
        yield block, block_pages.set_index(["outlet", "content"])["image"]


def _cells(rows: pd.DataFrame, axis: str) -> tuple[pd.DataFrame, pd.Series]:
    """The shift by layer and the gap, for each pair and article."""
    return shifts_and_gaps(rows[rows["axis"] == axis], ["pair", "article"])


def _units(cells: pd.Series) -> dict[str, Any]:
    labels = cells.index.to_frame()
    return {"groups": labels["pair"], "crossed": labels["article"]}


def _shares(shifts: pd.DataFrame, gaps: pd.Series) -> pd.DataFrame | None:
    """Each cell's part in the ratio of means, to first order: the delta method.

    Their mean is the transfer, and unlike two ratios they can be paired across the axes.
    """
    if stats.t_interval(gaps, **_units(gaps)).holds(0):
        return None
    transfer = shifts.mean() / gaps.mean()
    return transfer + (shifts - np.outer(gaps, transfer)) / gaps.mean()
