"""Patching the last token: the paper's Table 6 and Figure 4a."""

import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.report import Verdict
from credmech.report.builders import fit_to_shares
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import BrandResults
from credmech.studies.brand.chain.sections.common import PAPER, SHIFT, TRANSFER, prose
from credmech.studies.brand.chain.stages.patching import Curve

# Among more pairs than this, some have a gap by chance, and their curves cross anywhere.
FEW_PAIRS = 8
PROSE = prose(__name__, MOST_CURVES=len(plots.COLORS))


def crossing_table(results: BrandResults) -> pd.DataFrame:
    """Each pair's gap and the layer at which its transfer crosses one half, if it has one."""
    curves = [("both", curve) for curve in results.curves]
    if results.curve_as_paper:
        curves.append(("tabloid (paper)", results.curve_as_paper))
    rows = [(c.name, skins, c.gap, PROSE.text("crossing", results, c)) for skins, c in curves]
    skins = f"{results.words.skin.capitalize()}s"
    return pd.DataFrame(rows, columns=["Pair", skins, "Gap (log-odds)", "Crosses one half"])


def transfer_figure(curves: list[Curve]) -> go.Figure:
    """Some pairs' transfer by layer."""
    figure = plots.by_layer({curve.name: curve.transfer for curve in curves}, TRANSFER, 0.5)
    return fit_to_shares(figure, [share for curve in curves for share in curve.transfer.estimate])


def shift_figure(curves: list[Curve]) -> go.Figure:
    """Some pairs' change in log-odds by layer."""
    return plots.by_layer({curve.name: curve.shift for curve in curves}, SHIFT)


def depth_figure(results: BrandResults, curve: Curve) -> go.Figure:
    """The paper's curve by fractional depth, with this model's beside it if it has a transfer."""
    points = curve.transfer.table.rename(columns={"estimate": "transfer"})
    points = points.assign(depth=points.index.map(results.depth), model="This model")
    paper = published.transfer().assign(model=f"{PAPER} ({published.MODEL})")
    figure = plots.curves(
        pd.concat([points if curve.defined else points[:0], paper], ignore_index=True),
        *("depth", "transfer", "model", "low", "high"),
        x_title="Depth (share of the layers passed)",
        y_title=TRANSFER,
        reference=0.5,
    )
    return fit_to_shares(figure, points["transfer"].dropna()).update_layout(showlegend=True)


def layer_table(curve: Curve) -> pd.DataFrame:
    """A pair's transfer and raw shift at each layer. The paper counts layers from 1."""
    table = pd.DataFrame({"transfer": list(curve.transfer), "shift": list(curve.shift)})
    return table.assign(paper_layer=table.index + 1).reset_index(names="layer")


def verdict(results: BrandResults) -> Verdict:
    """Where the name's effect reaches the last token, or why no layer is named."""
    curves = results.curves
    layers = sorted(curve.crossing for curve in curves if curve.crossing is not None)
    bounds = [bound for curve in curves for bound in curve.crossing_bounds if bound is not None]
    trimmed = len(layers) // 4 if len(layers) > FEW_PAIRS else 0
    gaps = [curve.gap for curve in curves if curve.crossing is not None]
    return results.floor.qualify(PROSE.verdict("finding", results, layers, bounds, trimmed), gaps)
