"""When the name's effect leaves the name's tokens (the cue), and when it arrives at the last."""

import pandas as pd
import plotly.graph_objects as go

from credmech import stats
from credmech.report import Verdict
from credmech.report.builders import fit_to_shares, interval_curves
from credmech.studies.brand.chain.results import BrandResults
from credmech.studies.brand.chain.sections.common import prose
from credmech.studies.brand.chain.stages import cue
from credmech.studies.brand.chain.stages.cue import CueCurve

PATCHED, BLOCKED, DIRECT = "cue patched", "cue hidden", "cue hidden from the last token"
ARRIVED = "last token patched"
PROSE = prose(__name__, MOST_PAIRS=cue.MOST_PAIRS)


def curves(results: BrandResults) -> dict[str, CueCurve]:
    """Each curve that was run, and that of the last token on the same pages."""
    rows, by_name = results.rows, {}
    if results.ran("cue_patching"):
        by_name[PATCHED] = cue.pooled(rows["cue_patching"])
    if results.ran("cue_blocking"):
        by_name[BLOCKED] = cue.gap_removed(rows["cue_blocking"], "every token")
        by_name[DIRECT] = cue.gap_removed(rows["cue_blocking"], "last token")
    pages = rows["cue_blocking" if BLOCKED in by_name else "cue_patching"][cue.LABELS]
    if results.ran("patching") and results.cumulative:
        by_name[ARRIVED] = cue.pooled(rows["patching"].merge(pages.drop_duplicates()))
    return by_name


def curve_table(results: BrandResults) -> pd.DataFrame:
    """`curve, after_layer, estimate, low, high`: shares of the gap, or log-odds if it may be 0."""
    return stats.tabulate(_points(results, curves(results)), "curve", "after_layer")


def travel_figure(results: BrandResults) -> go.Figure:
    """All of `curves`, against the last layer that has run."""
    by_name = curves(results)
    points, x_title = _points(results, by_name), "After layer (from 0; at -1 none has run)"
    if not _are_shares(by_name):
        return interval_curves(points, x_title, "Part of the gap (log-odds)")
    figure = interval_curves(points, x_title, "Share of the gap")
    return fit_to_shares(figure, [point.estimate for point in points.values()])


def verdict(results: BrandResults) -> Verdict:
    """The layers by which half of the effect has left the cue, and half has arrived."""
    by_name = curves(results)
    if not _are_shares(by_name):
        return PROSE.verdict("no_gap", results, next(iter(by_name.values())).curve.gap)
    patched, blocked, direct, arrived = map(by_name.get, (PATCHED, BLOCKED, DIRECT, ARRIVED))
    layers = {curve.layer for curve in (patched, blocked) if curve and curve.layer is not None}
    arrival = arrived.curve.crossing if arrived else None
    finding = PROSE.verdict("finding", results, sorted(layers), arrival, patched, blocked, direct)
    return results.floor.qualify(finding, [c.curve.shift[0] for c in (patched, blocked) if c])


def _points(
    results: BrandResults, by_name: dict[str, CueCurve]
) -> dict[tuple[str, float], stats.Interval]:
    points = {}
    for name, pooled in by_name.items():
        band = pooled.curve.transfer if _are_shares(by_name) else pooled.curve.shift
        for layer, point in zip(pooled.layers, band, strict=True):
            layers_run = results.layers_run(layer) if name == ARRIVED else layer
            points[name, layers_run - 1] = point
    return points


def _are_shares(by_name: dict[str, CueCurve]) -> bool:
    return all(pooled.curve.defined for pooled in by_name.values())
