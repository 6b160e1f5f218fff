"""Patching the last token: the paper's Table 6 and Figure 4a."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.report import Block, Verdict
from credmech.report.builders import fit_to_shares
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections.common import PAPER, SHIFT, TRANSFER, prose
from credmech.studies.brand.chain.stages.patching import Curve

# Among more pairs than this, some have a gap by chance, and their curves cross anywhere.
FEW_PAIRS = 8
_MOST_CURVES = len(plots.COLORS)
_PROSE = prose("patching", MOST_CURVES=_MOST_CURVES)


def crossing_table(results: Results) -> pd.DataFrame:
    """Each pair's gap and the layer at which its transfer crosses one half, if it has one."""
    curves = [("both", curve) for curve in results.curves]
    if results.curve_as_paper:
        curves.append(("tabloid (paper)", results.curve_as_paper))
    rows = [(c.name, skins, c.gap, _PROSE.text("crossing", results, c)) for skins, c in curves]
    skins = f"{results.words.skin.capitalize()}s"
    return pd.DataFrame(rows, columns=["Pair", skins, "Gap (log-odds)", "Crosses one half"])


def depth_figure(results: Results, curve: Curve) -> go.Figure:
    """The paper's curve by fractional depth, with this model's beside it if it has a transfer."""
    points = curve.transfer.table.rename(columns={"estimate": "transfer"})
    points = points.assign(depth=points.index.map(results.depth), model="This model")
    paper = published.transfer().assign(model=f"{PAPER} ({published.MODEL})")
    figure = plots.curves(
        pd.concat([points if curve.defined else points[:0], paper], ignore_index=True),
        *("depth", "transfer", "model", "low", "high"),
        x_title="depth (share of the layers passed)",
        y_title=TRANSFER,
        reference=0.5,
    )
    return fit_to_shares(figure, points["transfer"].dropna()).update_layout(showlegend=True)


def layer_table(curve: Curve) -> pd.DataFrame:
    """A pair's transfer and raw shift at each layer. The paper counts layers from 1."""
    table = pd.DataFrame({"transfer": list(curve.transfer), "shift": list(curve.shift)})
    return table.assign(paper_layer=table.index + 1).reset_index(names="layer")


def verdict(results: Results) -> Verdict:
    """Where the name's effect reaches the last token, or why no layer is named."""
    curves = results.curves
    layers = sorted(curve.crossing for curve in curves if curve.crossing is not None)
    bounds = [bound for curve in curves for bound in curve.crossing_bounds if bound is not None]
    trimmed = len(layers) // 4 if len(layers) > FEW_PAIRS else 0
    return _PROSE.verdict("finding", results, layers, bounds, trimmed)


def blocks(results: Results) -> list[Block]:
    """The section."""
    transfers = {curve.name: curve.transfer for curve in results.curves if curve.defined}
    shifts = {curve.name: curve.shift for curve in results.curves if not curve.defined}
    figures = {}
    if drawn := dict(list(transfers.items())[:_MOST_CURVES]):
        shares = np.concatenate([band.estimate for band in drawn.values()])
        figures["transfer"] = fit_to_shares(plots.by_layer(drawn, TRANSFER, 0.5), shares.tolist())
    if drawn := dict(list(shifts.items())[:_MOST_CURVES]):
        figures["shift"] = plots.by_layer(drawn, SHIFT)
    curve = results.curve_as_paper or results.curves[0]  # A user's outlets may lack that pair.
    return _PROSE.blocks(
        "section",
        results,
        crossings=crossing_table(results),
        figures=figures,
        curve=curve,
        by_depth=depth_figure(results, curve),
        by_layer=layer_table(curve),
    )
