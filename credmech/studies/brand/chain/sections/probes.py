"""Probes by layer: the paper's Figure 9."""

import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.studies.brand.chain.sections.common import OUR_DESIGN, PAPER_DESIGN, prose
from credmech.studies.brand.chain.stages.probes import chosen_r2

PROSE = prose(__name__, chosen_r2=chosen_r2)
_MEASURES = {
    "accuracy": "tier, known outlets",
    "control_accuracy": "control task",
    "new_group_accuracy": "tier, new outlets",
    "selectivity": "selectivity",
}


def regression_figure(probes: pd.DataFrame) -> go.Figure:
    """Held-out R² by layer under each design. R² has no lower bound, so the axis stops at -1."""
    rows = probes[probes["measure"] == "r2"]
    names = rows["design"].map({"ours": OUR_DESIGN, "paper": PAPER_DESIGN})
    return _by_layer(rows, names, "R² on held-out outlets", 0).update_yaxes(range=[-1.05, 1.05])


def classifier_figure(probes: pd.DataFrame, design: str) -> go.Figure:
    """The tier classifier and its control task by layer, under the design "ours" or "paper"."""
    rows = probes[(probes["design"] == design) & (probes["measure"] != "r2")]
    return _by_layer(rows, rows["measure"].map(_MEASURES), "Held-out accuracy", 0.5)


def _by_layer(rows: pd.DataFrame, names: pd.Series, y_title: str, reference: float) -> go.Figure:
    return plots.curves(
        rows.assign(curve=names),
        *("layer", "value", "curve", "low", "high"),
        x_title="Layer (from 0)",
        y_title=y_title,
        reference=reference,
    )
