"""Brand-axis against content-axis patching (the paper's Appendix G), and the other sites."""

from collections.abc import Iterator

import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.report import Block, Figure, Paragraph, Table, Verdict
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections.common import SHIFT, TRANSFER, listed
from credmech.studies.brand.chain.stages import axes

# Two transfers count as alike if their difference is known to lie within this much.
ALIKE = 0.1


def axis_table(results: Results) -> pd.DataFrame:
    """Both axes' transfer at each layer, and their difference."""
    rows = results.rows["axes"]
    curves = {axis: axes.axis_curve(rows, axis).transfer for axis in axes.AXES}
    return pd.DataFrame(
        {"Layer": layer}
        | {f"{n.capitalize()} axis": c and c[layer] for n, c in curves.items()}
        | {"Difference": axes.transfer_difference(rows, [layer])}
        for layer in sorted(rows["layer"].unique())
    )


def axis_figure(results: Results) -> go.Figure:
    """Both axes by layer: as transfer if both have one, and otherwise in log-odds."""
    curves = {f"{axis} axis": axes.axis_curve(results.rows["axes"], axis) for axis in axes.AXES}
    transfers = {name: c.transfer for name, c in curves.items() if c.transfer}
    if len(transfers) == len(curves):
        return plots.by_layer(transfers, TRANSFER, 0.5)
    return plots.by_layer({name: c.shift for name, c in curves.items()}, SHIFT)


def site_figure(results: Results, axis: str) -> go.Figure:
    """Each site by layer on one axis: as transfer if there is one, and otherwise in log-odds."""
    curves = axes.site_curves(results.rows["sites"], axis)
    if all(curve.defined for curve in curves.values()):
        return plots.by_layer({n: c.transfer for n, c in curves.items()}, TRANSFER)
    return plots.by_layer({name: c.shift for name, c in curves.items()}, SHIFT)


def verdict(results: Results) -> Verdict:
    """Whether the brand and the content reach the last token alike, around the chosen layer."""
    rows, layer = results.rows["axes"], results.choice.layer
    if layer is None:
        return Verdict(
            "The name's and the sourcing's routes are not compared: there was no layer for it.",
            results.choice.describe(),
        )
    layers = [n for n in (layer - 1, layer, layer + 1) if n in set(rows["layer"])]
    difference = axes.transfer_difference(results.reported(rows), layers)
    detail = (
        f"Over layers {listed(layers)}, the share of the name's effect that has reached the last "
        f"token, minus that of the sourcing's, is {difference:+.2f}, on articles that had no say "
        f"in the choice of layer. The paper's shares are {published.AXES}."
    )
    if pd.isna(difference.estimate):
        detail = f"Their shares cannot be compared, since {difference.reason}."
    if not difference.holds(0) and not difference.within(-ALIKE, ALIKE):
        first, second = ("name", "sourcing") if difference.above(0) else ("sourcing", "name")
        text = f"More of the {first}'s effect than of the {second}'s has arrived by layer {layer}."
        return Verdict(text, detail, "found")
    if difference.within(-ALIKE, ALIKE):
        text = f"Name and sourcing reach the last token alike, to within {ALIKE:.0%} of their gaps."
        return Verdict(text, f"{detail} Like timing does not prove a shared mechanism.", "found")
    return Verdict("These data cannot say whether name and sourcing arrive alike.", detail)


def blocks(results: Results) -> list[Block]:
    """The section."""
    brand, content = (axes.axis_curve(results.rows["axes"], axis).gap for axis in axes.AXES)
    return [
        Paragraph(
            "The last token is patched between pages that differ in the outlet alone (the brand "
            "axis) or in the sourcing alone (the content axis). Intervals are over pairs of "
            f"outlets and articles. The gaps are {brand:+.2f} log-odds for the brand and "
            f"{content:+.2f} for the content; if either may be 0, raw log-odds are drawn."
        ),
        verdict(results),
        Figure(axis_figure(results), "Both axes by layer, on all articles.", "appendix-g"),
        Table(axis_table(results), "Transfer by layer", folded=True, name="appendix-g"),
    ]


def site_blocks(results: Results) -> Iterator[Block]:
    """The section on the other sites."""
    in_image = "Patching the image tokens shows how long the effect still sits in the picture."
    yield Paragraph(
        "Patching what one layer's attention or MLP adds to the last token shows which of them "
        "brings the effect there; unlike the stream's, these curves are not cumulative. "
        f"{in_image if results.medium == 'pages' else 'Text has no image tokens to patch.'} "
        "Intervals are over articles."
    )
    high, low = results.settings["chain"]["site_pair"]
    captions = {
        "brand": f"The brand axis: {high} into {low}.",
        "content": f"The content axis: well-sourced into red-flag, under {high}.",
    }
    for axis in results.rows["sites"]["axis"].unique():
        yield Figure(site_figure(results, axis), captions[axis], f"appendix-g-sites-{axis}")
