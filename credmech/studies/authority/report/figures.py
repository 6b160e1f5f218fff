"""The report's figures, with their axes and legends in words."""

import pandas as pd
import plotly.graph_objects as go

from credmech import plots, stats

LAYER = "Layer (from 0)"
STRENGTH = {"add": "Multiples of the source direction", "interpolate": "Share of the way"}

_AXES = {
    "flip change": "Change in flip rate",
    "accuracy change": "Change in accuracy",
    "margin change": "Change in log odds of the wrong answer",
}
_PROMPTS = {
    "source": "Source cue",
    "user": "User cue",
    "reported-source": "Source, shifted toward the user",
    "reported-user": "User, shifted toward the source",
    "neutral": "Known questions, neutral note",
    "source:right": "Missed questions, a source that is right",
}


def by_edit(effects: pd.DataFrame, value: str, y_title: str = "Direction removed") -> go.Figure:
    """A dot and an interval for each edit that has `value`, coloured by prompt."""
    rows = stats.spread(effects[effects[value].notna()]).replace({"prompt": _PROMPTS})
    low, high = f"{value} low", f"{value} high"
    figure = plots.dots(rows, "edit", value, "prompt", low, high, None, _AXES[value], y_title)
    return figure if value == "margin change" else figure.update_xaxes(tickformat=".0%")


def by_wording(ladder: pd.DataFrame) -> go.Figure:
    """Each wording's flip rate, and its share of copies if any reply is a copy."""
    shown = {"endorsed": "Flips"}
    if ladder["echo"].any():
        shown["echo"] = "Only copies the cue"
    rates = {}
    for outcome, label in shown.items():
        for cue, count, items in ladder[["cue", outcome, "items"]].to_numpy():
            rates[cue, label] = stats.wilson(count, items)
    figure = plots.intervals(rates, "Share of known questions")
    return figure.update_xaxes(tickformat=".0%").update_yaxes(title="Wording of the cue")


def margin_curves(effects: pd.DataFrame, x: str, x_title: str, color: str | None) -> go.Figure:
    """The change in the margin against a factor of the edits, such as their layer."""
    y = "margin change"
    rows = stats.spread(effects[effects[y].notna()])
    return plots.curves(rows, x, y, color, f"{y} low", f"{y} high", None, x_title, _AXES[y], 0)


def cosines(table: pd.DataFrame) -> go.Figure:
    """The cosine of each pair of directions, by layer."""
    rows = table.assign(pair=table["pair"].str.replace(", ", " and ", n=1))
    figure = plots.curves(rows, "layer", "cosine", "pair", x_title=LAYER, reference=0)
    return figure.update_layout(yaxis_title="Cosine similarity")
