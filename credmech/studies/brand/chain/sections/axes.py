"""Patching the name against patching the evidence (the paper's Appendix G), and other sites."""

import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.report import Verdict
from credmech.studies.brand.chain.results import BrandResults
from credmech.studies.brand.chain.sections.common import SHIFT, TRANSFER, prose
from credmech.studies.brand.chain.stages import axes

# Two transfers count as alike if the interval of their difference lies within this much of 0.
ALIKE = 0.1
PROSE = prose(__name__, ALIKE=ALIKE, axis_curve=axes.axis_curve, site_curves=axes.site_curves)


def axis_table(results: BrandResults) -> pd.DataFrame:
    """Both axes' transfer at each layer, and their difference."""
    rows = results.rows["axes"]
    layers = sorted(rows["layer"].unique())
    table = pd.DataFrame({"Layer": layers})
    for axis in axes.AXES:
        transfer = axes.axis_curve(rows, axis).transfer
        table[f"{axis.capitalize()} axis"] = list(transfer) if transfer else None
    return table.assign(Difference=[axes.transfer_difference(rows, [layer]) for layer in layers])


def axis_figure(results: BrandResults) -> go.Figure:
    """Both axes by layer: as transfer if both have one, and otherwise in log-odds."""
    curves = {f"{axis} axis": axes.axis_curve(results.rows["axes"], axis) for axis in axes.AXES}
    transfers = {name: curve.transfer for name, curve in curves.items() if curve.transfer}
    if len(transfers) == len(curves):
        return plots.by_layer(transfers, TRANSFER, 0.5)
    return plots.by_layer({name: curve.shift for name, curve in curves.items()}, SHIFT)


def site_figure(results: BrandResults, axis: str) -> go.Figure:
    """Each site by layer on one axis: as transfer if there is one, and otherwise in log-odds."""
    curves = axes.site_curves(results.rows["sites"], axis)
    if all(curve.defined for curve in curves.values()):
        return plots.by_layer({name: curve.transfer for name, curve in curves.items()}, TRANSFER)
    return plots.by_layer({name: curve.shift for name, curve in curves.items()}, SHIFT)


def verdict(results: BrandResults) -> Verdict:
    """Whether the name and the evidence reach the last token alike, around the chosen layer."""
    rows, layer = results.rows["axes"], results.choice.layer
    if layer is None:
        return PROSE.verdict("no_layer", results.choice)
    layers = [n for n in (layer - 1, layer, layer + 1) if n in set(rows["layer"])]
    difference = axes.transfer_difference(results.reported(rows), layers)
    gaps = [axes.axis_curve(results.reported(rows), axis).gap for axis in axes.AXES]
    return results.floor.qualify(PROSE.verdict("finding", layer, layers, difference), gaps)
