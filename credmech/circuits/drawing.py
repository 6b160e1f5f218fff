"""A circuit as a figure: a row of heads and a row of the MLP for each layer that it uses."""

import math
from itertools import groupby

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from credmech import plots
from credmech.model.sites.graph import Graph

Place = tuple[float, float]

_KINDS = {
    "q": "into a query",
    "k": "into a key",
    "v": "into a value",
    "": "into an MLP or logits",
}
_COLORS = dict(zip(_KINDS, (*plots.COLORS[:3], "#6b7280"), strict=True))
_WIDTH_LEVELS = 8
"""How many line widths there are. Width goes by the square root of an edge's score."""
_BENDS = {"q": -0.015, "k": 0.0, "v": 0.015, "": 0.0}
"""Keep the edges into one head's query, key and value apart."""
_DETOURS = np.array([0, 1, -1, 2, -2, 3, -3, 4, -4, 5, -5, 6, -6]) * 0.03
_HALF_LABEL = (0.06, 0.36)
"""Half the size of a node's label with its margin, in figure widths and in rows."""
_ROW_PIXELS = 30
_HEADS_A_ROW = 5
_NOTE = "Width: score, by integrated gradients. Dotted: negative."


def draw(graph: Graph, edges: pd.DataFrame, title: str) -> go.Figure:
    """Colour says what an edge leads into, width its estimated score, and dots a negative one."""
    parts = edges["target"].str.removesuffix(">").str.split("<")
    edges = edges.assign(node=[p[0] for p in parts], kind=["".join(p[1:]) for p in parts])
    strength = (edges["score"].abs() / edges["score"].abs().max()).fillna(0.03) ** 0.5
    edges["level"] = np.ceil(_WIDTH_LEVELS * strength) / _WIDTH_LEVELS
    edges["dash"] = np.where(edges["score"] < 0, "dot", "solid")
    places = _node_places(graph, {"input", "logits", *edges["source"], *edges["node"]})
    top = places["logits"][1]
    figure = plots.new_figure(title, height=int(170 + _ROW_PIXELS * top))
    for (level, kind, dash), alike in edges.groupby(["level", "kind", "dash"]):
        ends = zip(alike["source"], alike["node"], strict=True)
        x, y = np.concatenate([_arc(places, a, b, _BENDS[kind]) for a, b in ends]).T
        line = {"color": _COLORS[kind], "width": 0.3 + 4 * level, "dash": dash}
        opacity = min(0.9, 0.3 + level)
        figure.add_scatter(x=x, y=y, line=line, opacity=opacity, legendgroup=_KINDS[kind])
    figure.update_traces(mode="lines", showlegend=False, hoverinfo="skip")
    for kind in (kind for kind in _KINDS if kind in set(edges["kind"])):
        line = {"color": _COLORS[kind], "width": 3}
        figure.add_scatter(
            x=[None], y=[None], mode="lines", line=line, name=_KINDS[kind], legendgroup=_KINDS[kind]
        )
    for name, (x, y) in places.items():
        fill = "white" if name.startswith("a") else "#eceef1"
        figure.add_annotation(x=x, y=y, text=name, bgcolor=fill, hovertext=_hover_text(edges, name))
    figure.update_annotations(showarrow=False, borderpad=1, bordercolor="#1f2630", font_size=11)
    hidden = {"showticklabels": False, "showgrid": False, "showline": False, "ticks": ""}
    note = {"text": _NOTE if edges["score"].any() else "", "font_size": 12}
    figure.update_xaxes(range=(-0.04, 1.04), title=note, **hidden)
    figure.update_yaxes(range=(-0.5, top + 0.5), **hidden)
    return figure.update_layout(margin={"l": 8, "r": 8})


def _node_places(graph: Graph, used: set[str]) -> dict[str, Place]:
    """Heads lie on the left, in their order. MLPs zigzag on the right, so that no edge hides."""
    names = [name for name in [*graph.sources, "logits"] if name in used]
    places, y = {}, 0.0
    for branch, group in groupby(names, lambda name: name.partition(".")[0]):
        nodes = list(group)
        n_rows = math.ceil(len(nodes) / _HEADS_A_ROW)  # Many heads are staggered over several rows.
        for rank, name in enumerate(nodes):
            if branch.startswith("a"):
                x = 0.04 + 0.74 * (rank + 0.35 + 0.3 * (int(branch[1:]) % 2)) / len(nodes)
            elif branch.startswith("m"):
                x = 0.86 + 0.06 * (int(branch[1:]) % 3)
            else:
                x = 0.5
            places[name] = x, y + 0.7 * (rank % n_rows)
        y += 1 + 0.7 * (n_rows - 1)
    return places


def _arc(
    places: dict[str, Place], source: str, node: str, bend: float
) -> Float[np.ndarray, "point 2"]:
    """The least bent curve that passes behind the fewest other nodes. A NaN point ends it."""
    t = np.linspace(0, 1, 81)[:, None]
    line = (1 - t) * places[source] + t * places[node]
    curves = line + (_DETOURS + bend)[:, None, None] * (4 * t * (1 - t) * (1, 0))
    others = np.reshape([at for name, at in places.items() if name not in (source, node)], (-1, 2))
    hits = (np.abs(curves[:, :, None] - others) < _HALF_LABEL).all(-1).any(1).sum(1)
    return np.vstack([curves[hits.argmin(), ::4], [np.nan, np.nan]])


def _hover_text(edges: pd.DataFrame, node: str) -> str:
    """List a node's strongest edges."""
    touching = edges[(edges["source"] == node) | (edges["node"] == node)].head(12)
    lines = [
        f"{e.source} → {e.target}  {e.score:+.3g}".removesuffix("+nan")
        for e in touching.itertuples()
    ]
    return "<br>".join(map(plots.escape, lines)) or node
