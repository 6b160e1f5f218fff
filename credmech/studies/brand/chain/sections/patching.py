"""Patching the last token: the paper's Table 6 and Figure 4a."""

from collections.abc import Iterable

import pandas as pd
import plotly.graph_objects as go

from credmech import plots
from credmech.report import Block, Figure, Paragraph, Table, Verdict
from credmech.studies.brand import published
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.sections.common import PAPER, SHIFT, TRANSFER
from credmech.studies.brand.chain.stages.patching import Curve

# Among more pairs, some have a gap by chance, and cross anywhere.
FEW_PAIRS = 8


def crossing_table(results: Results) -> pd.DataFrame:
    """Each pair's gap and the layer at which its transfer crosses one half, if it has one."""
    designs = [("both", curve) for curve in results.curves]
    if results.curve_as_paper:
        designs.append(("tabloid (paper)", results.curve_as_paper))
    return pd.DataFrame(
        {
            "Pair": curve.name,
            f"{results.words.skin.capitalize()}s": skins,
            "Gap (log-odds)": curve.gap,
            "Crosses one half": describe_crossing(results, curve),
        }
        for skins, curve in designs
    )


def describe_crossing(results: Results, curve: Curve) -> str:
    """Where a curve crosses one half, in words."""
    if not curve.defined:
        return "undefined"
    if curve.crossing is None:
        return "never"
    earliest, latest = curve.crossing_bounds
    band = "" if None in (earliest, latest) else f" [{earliest}, {latest}]"
    return f"layer {curve.crossing}{band}, depth {results.depth(curve.crossing):.2f}"


def depth_figure(results: Results, curve: Curve) -> go.Figure:
    """The paper's curve by fractional depth, with this model's beside it if it has a transfer."""
    ours = curve.transfer.table.rename(columns={"estimate": "transfer"})
    ours = ours.assign(depth=ours.index.map(results.depth), model="This model")
    theirs = published.transfer().assign(model=f"{PAPER} ({published.MODEL})")
    figure = plots.curves(
        pd.concat([ours if curve.defined else ours[:0], theirs], ignore_index=True),
        *("depth", "transfer", "model", "low", "high"),
        x_title="depth (share of the layers passed)",
        y_title=TRANSFER,
        reference=0.5,
    )
    return _fit_to_transfer(figure, ours["transfer"].dropna()).update_layout(showlegend=True)


def layer_table(curve: Curve) -> pd.DataFrame:
    """A pair's transfer and raw shift at each layer. The paper counts layers from 1."""
    table = pd.DataFrame({"transfer": list(curve.transfer), "shift": list(curve.shift)})
    return table.assign(paper_layer=table.index + 1).reset_index(names="layer")


def verdict(results: Results) -> Verdict:
    """Where the name's effect reaches the last token, or why no layer is named."""
    curves = results.curves
    layers = sorted(curve.crossing for curve in curves if curve.crossing is not None)
    if not layers:
        return Verdict(
            "No layer is named at which the name's effect reaches the answer.",
            "That takes a pair of outlets whose scores clearly differ, and a layer that carries "
            "half of the difference. No pair has both.",
        )
    bounds = [bound for curve in curves for bound in curve.crossing_bounds if bound is not None]
    bands = f", whose intervals allow layers {min(bounds)} to {max(bounds)}" if bounds else ""
    first, last = layers[0], layers[-1]
    if len(layers) > FEW_PAIRS:
        first, last = layers[len(layers) // 4], layers[-1 - len(layers) // 4]
        bands = ", and names the layers of the middle half of them"
    where = f"layer {first}" if first == last else f"layers {first} to {last}"
    is_prior = results.finding == "prior"
    text = f"One layer's {results.site} first carries half of the name's effect"
    if results.cumulative:
        text = "Half of the name's effect has reached the last token, where the answer is read,"
    detail = (
        "That is where copying the token's state from one outlet's prompt into another's moves "
        f"half of their difference. It rests on {len(layers)} of {len(curves)} pairs of "
        f"outlets{bands}."
    )
    if not is_prior:
        detail += " With no prior shown, it locates their effect, not a credibility prior."
    text += f" at {where}, of layers 0 to {len(curves[0].shift) - 1}."
    return Verdict(text, detail, "found" if is_prior else "unclear")


def blocks(results: Results) -> list[Block]:
    """The section."""
    defined = [curve for curve in results.curves if curve.defined]
    undefined = [curve for curve in results.curves if not curve.defined]
    paper = published.transfer().query("transfer >= 0.5").iloc[0]
    meaning = "It is that one layer's part, and not cumulative as the paper's is."
    if results.cumulative:
        meaning = "It nears 1 by construction, and shows where the effect arrives, no more."
    blocks: list[Block] = [
        Paragraph(
            f"Two prompts differ only in the name. In one layer, the last token's {results.site} "
            "is copied from one, the donor, into the other, and the model runs on. Transfer is "
            f"the share of the gap between their credibilities that moves with it. {meaning} Where "
            "the gap's interval holds 0 there is nothing to take a share of, and no layer is "
            "named. The pairs were fixed beforehand; intervals are over articles, pair by pair."
        ),
        Table(
            crossing_table(results),
            "Layers count from 0; brackets give where the band crosses. The paper's value is "
            f"layer {paper['layer']} (its {paper['paper_layer']}), depth {paper['depth']:.2f}.",
            {"Gap (log-odds)": "+.3f"},
        ),
    ]
    if defined:
        caption = "Transfer by layer. Where a gap is barely clear of 0, its band runs off the axis."
        defined, caption = _first_few(defined, caption)
        figure = plots.by_layer({c.name: c.transfer for c in defined}, TRANSFER, 0.5)
        values = [value for curve in defined for value in curve.transfer.estimate]
        blocks.append(Figure(_fit_to_transfer(figure, values), caption, "transfer"))
    if undefined:
        caption = "Raw log-odds for the pairs whose transfer is undefined."
        undefined, caption = _first_few(undefined, caption)
        figure = plots.by_layer({c.name: c.shift for c in undefined}, SHIFT)
        blocks.append(Figure(figure, caption, "shift"))
    # Your own outlets may lack the paper's pair.
    curve = results.curve_as_paper or results.curves[0]
    pair = f"{curve.name} as tabloids" if results.curve_as_paper else curve.name
    caption = f"{pair}, beside the paper's Table 6, whose earlier layers are all at 0.01 or less."
    if not curve.defined:
        caption += " This model's transfer is undefined there."
    return [
        *blocks,
        Figure(depth_figure(results, curve), caption, "figure4"),
        Table(layer_table(curve), f"{pair}, by layer", folded=True, name="table6"),
    ]


def _first_few(curves: list[Curve], caption: str) -> tuple[list[Curve], str]:
    """No more curves than there are colours."""
    if len(curves) > (most := len(plots.COLORS)):
        caption += f" It shows the first {most} of {len(curves):,} such pairs."
    return curves[:most], caption


def _fit_to_transfer(figure: go.Figure, values: Iterable[float]) -> go.Figure:
    """Scale by the curves: a gap close to 0 has a band so wide that it would flatten them."""
    shown = [0, 1, *values]
    return figure.update_yaxes(range=[min(shown) - 0.3, max(shown) + 0.3])
