"""Where the cue travels: when its effect leaves its own tokens, and when it arrives at the last."""

from collections.abc import Iterator

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats
from credmech.report import Block, Figure, NotRun, Paragraph, Table, Verdict
from credmech.studies.brand.chain.results import Results
from credmech.studies.brand.chain.stages import cue
from credmech.studies.brand.chain.stages.cue import Departure

PATCHED, BLOCKED, DIRECT = "cue patched", "cue hidden", "cue hidden from the last token"
ARRIVED = "last token patched"
_STAGES = {"cue_patching": "Patching the cue", "cue_blocking": "Blocking attention to the cue"}


def curves(results: Results) -> dict[str, Departure]:
    """Each curve that was run, and that of the last token on the very same pages."""
    rows, found = results.rows, {}
    if results.ran("cue_patching"):
        found[PATCHED] = cue.pooled(rows["cue_patching"])
    if results.ran("cue_blocking"):
        found[BLOCKED] = cue.gap_removed(rows["cue_blocking"], "every token")
        found[DIRECT] = cue.gap_removed(rows["cue_blocking"], "last token")
    pages = rows["cue_blocking" if BLOCKED in found else "cue_patching"][cue.LABELS]
    if results.ran("patching") and results.cumulative:
        found[ARRIVED] = cue.pooled(rows["patching"].merge(pages.drop_duplicates()))
    return found


def curve_table(results: Results) -> pd.DataFrame:
    """`curve, after_layer, estimate, low, high`: shares of the gap, or log-odds if it may be 0."""
    points = {}
    for name, own in (found := curves(results)).items():
        band = own.curve.transfer if _are_shares(found) else own.curve.shift
        for layer, point in zip(own.layers, band, strict=True):
            points[name, (results.layers_run(layer) if name == ARRIVED else layer) - 1] = point
    return stats.tabulate(points, "curve", "after_layer")


def travel_figure(results: Results) -> go.Figure:
    """All of `curves`, against the last layer that has run."""
    shares = _are_shares(curves(results))
    figure = plots.curves(
        table := curve_table(results),
        *("after_layer", "estimate", "curve", "low", "high"),
        x_title="after layer (from 0; at -1 none has run)",
        y_title="share of the gap" if shares else "part of the gap (log-odds)",
        reference=0,
    )
    if shares:
        shown = [0, 1, *table["estimate"]]
        figure.update_yaxes(range=[min(shown) - 0.3, max(shown) + 0.3])
    return figure.update_layout(showlegend=True)


def verdict(results: Results) -> Verdict:
    """The layers by which half of the effect has left the cue, and half has arrived."""
    found, masthead = curves(results), results.words.masthead
    leaving = {name: found[name] for name in (PATCHED, BLOCKED) if name in found}
    layers = sorted({own.layer for own in leaving.values() if own.layer is not None})
    if not _are_shares(found):
        gap = next(iter(found.values())).curve.gap
        return Verdict(
            f"The {masthead}'s effect cannot be followed: on these pairs it may be 0.",
            f"Their mean gap is {gap:+.2f} log-odds.",
        )
    verbs = {PATCHED: "Swapping its tokens moves", BLOCKED: "Hiding them removes"}
    detail = " ".join(
        f"{verbs[name]} {own.start:.0%} of the gap"
        + ("." if own.layer is None else f", and under half as much after {_when(own)}.")
        for name, own in leaving.items()
    )
    if not layers:
        return Verdict(f"The effect is not shown to go through the {masthead}'s tokens.", detail)
    where = f"layer {layers[0]}" if len(layers) == 1 else f"layers {layers[0]} to {layers[1]}"
    text = f"Half of the effect has been read from the {masthead} by {where}"
    if ARRIVED in found and (arrival := found[ARRIVED].curve.crossing) is not None:
        text += f", and half has reached the last token by layer {results.layers_run(arrival) - 1}"
    if DIRECT in found:
        detail += f" Hiding them from the last token alone removes {found[DIRECT].start:.0%}."
    if results.finding != "prior":
        detail += " With no prior shown, this follows these names, not a credibility prior."
    return Verdict(f"{text}.", detail, "found" if results.finding == "prior" else "unclear")


def blocks(results: Results) -> Iterator[Block]:
    """The section."""
    cue_is = (
        "The cue is the image tokens at the top of the page. The image encoder has mixed a whole "
        "tile by then, so other tokens may hold a part of the name."
    )
    if results.medium == "text":
        cue_is = (
            "The cue is the source line. Names differ in their number of tokens, which are "
            "therefore paired from the end: the swap is whole only if the donor's is no longer."
        )
    yield Paragraph(
        f"{cue_is} At one layer, the recipient's cue is given the donor's states; or from there "
        "on, it is hidden from attention under both names. Either takes effect only while the name "
        "is still to be read, so these curves fall where the effect leaves the cue. The last "
        "token's curve rises where it arrives. Between the two, it is held in other tokens."
    )
    yield verdict(results)
    for stage, what in _STAGES.items():
        if reason := results.why_not(stage):
            yield NotRun(what, reason)
    caption = (
        f"The mean of up to {cue.MOST_PAIRS} fixed pairs of a high-rated and a low-rated outlet, "
        f"with each article in one {results.words.skin}. Intervals are over articles."
    )
    yield Figure(travel_figure(results), caption, "cue")
    yield Table(curve_table(results), "The same in numbers", folded=True, name="cue")


def _when(own: Departure) -> str:
    return "layer {} (its band allows {} to {})".format(own.layer, *own.bounds)


def _are_shares(found: dict[str, Departure]) -> bool:
    return all(own.curve.defined for own in found.values())
