"""Compare the curves of models that differ in their number of layers."""

from collections.abc import Mapping

import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.engine import noise_note
from credmech.errors import CredmechError
from credmech.patching.lens import Lens
from credmech.patching.result import PatchResult


def plot_by_depth(results: Mapping[str, PatchResult | Lens], title: str | None = None) -> go.Figure:
    """Patching curves or lenses of several models in one figure, by fractional depth."""
    quantities = {result.quantity for result in results.values()}
    if len(quantities) != 1:
        raise CredmechError(f"One figure shows one quantity; these hold {sorted(quantities)}.")
    curves = []
    for name, result in results.items():
        curve = result.curve()
        note = noise_note(curve["noise_floor"].max() if "noise_floor" in curve else None)
        curves.append(curve.assign(name=f"{name} ({note})" if note else name))
    table = pd.concat(curves, ignore_index=True)
    x_title, y_title = "Fractional depth", quantities.pop().capitalize()
    return plots.curves(table, "depth", "value", "name", "low", "high", title, x_title, y_title, 0)
