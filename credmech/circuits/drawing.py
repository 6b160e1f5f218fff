"""A circuit as a figure: a row of heads and a row of the MLP for each layer that it uses."""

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
    "": "into an MLP or the logits",
}
_COLORS = dict(zip(_KINDS, (*plots.COLORS[:3], "#6b7280"), strict=True))
_LEVELS = 8
"""Of line width, which goes by the square root of an edge's share of the largest score."""
_BENDS = {"q": -0.015, "k": 0.0, "v": 0.015, "": 0.0}
_DETOURS = np.array([0, 1, -1, 2, -2, 3, -3, 4, -4, 5, -5, 6, -6]) * 0.03
_BOX = (0.042, 0.36)
"""Half a node's label and a margin, in the figure's widths and in rows."""
_ROW_PIXELS = 44
_SIDE_BY_SIDE = 8
"""More heads than these in a row are staggered."""


def draw(graph: Graph, edges: pd.DataFrame, title: str) -> go.Figure:
    """Colour says what an edge leads into, width its estimated score, and dots a negative one."""
    parts = edges["target"].str.removesuffix(">").str.split("<")
    edges = edges.assign(node=[p[0] for p in parts], kind=["".join(p[1:]) for p in parts])
    strength = (edges["score"].abs() / edges["score"].abs().max()).fillna(0.03) ** 0.5
    edges = edges.assign(level=np.ceil(_LEVELS * strength) / _LEVELS, negative=edges["score"] < 0)
    places = _places(graph, {"input", "logits", *edges["source"], *edges["node"]})
    rows = max(y for _, y in places.values())
    figure = plots.new_figure(title, height=int(220 + _ROW_PIXELS * rows))
    for (level, kind, negative), same in edges.groupby(["level", "kind", "negative"]):
        ends = zip(same["source"], same["node"], strict=True)
        points = np.concatenate([_arc(places, a, b, _BENDS[kind]) for a, b in ends])
        line = {
            "color": _COLORS[kind],
            "width": 0.3 + 5 * level,
            "dash": "dot" if negative else None,
        }
        figure.add_scatter(
            x=points[:, 0], y=points[:, 1], mode="lines", line=line, opacity=min(0.9, 0.3 + level),
            legendgroup=_KINDS[kind], showlegend=False, hoverinfo="skip",
        )  # fmt: skip
    for kind in (kind for kind in _KINDS if kind in set(edges["kind"])):
        name, line = _KINDS[kind], {"color": _COLORS[kind], "width": 3}
        figure.add_scatter(x=[None], y=[None], mode="lines", line=line, name=name, legendgroup=name)
    for name, (x, y) in places.items():
        figure.add_annotation(
            x=x, y=y, text=name, showarrow=False, borderpad=3, bordercolor="#1f2630",
            bgcolor="white" if name.startswith("a") else "#eceef1", hovertext=_about(edges, name),
        )  # fmt: skip
    note = "Width: an edge's share, estimated by integrated gradients. Dotted: negative."
    hidden = {"showticklabels": False, "showgrid": False, "showline": False, "ticks": ""}
    figure.update_xaxes(
        range=(-0.1, 1.12), title_text=note if edges["score"].any() else "", **hidden
    )
    figure.update_yaxes(range=(-0.5, rows + 1.2), **hidden)
    return figure.update_layout(legend={"orientation": "h", "y": 1, "yanchor": "top"})


def _places(graph: Graph, used: set[str]) -> dict[str, Place]:
    """Heads lie on the left, in their order. MLPs zigzag on the right, so that no edge hides."""
    names = [name for name in [*graph.sources, "logits"] if name in used]
    places = {}
    for y, (row, same) in enumerate(groupby(names, lambda name: name.partition(".")[0])):
        own = list(same)
        for rank, name in enumerate(own):
            if row.startswith("a"):
                x = 0.7 * (rank + 0.35 + 0.3 * (int(row[1:]) % 2)) / len(own)
            else:
                x = 0.8 + 0.08 * (int(row[1:]) % 3) if row.startswith("m") else 0.5
            places[name] = x, y + (0.45 * (rank % 2) - 0.22 if len(own) > _SIDE_BY_SIDE else 0)
    return places


def _arc(
    places: dict[str, Place], source: str, node: str, bend: float
) -> Float[np.ndarray, "point 2"]:
    """The least bent curve that passes behind no other node, or behind fewest. A gap follows it."""
    t = np.linspace(0, 1, 81)[:, None]
    line = (1 - t) * places[source] + t * places[node]
    curves = line + (_DETOURS + bend)[:, None, None] * (4 * t * (1 - t) * (1, 0))
    others = np.reshape([at for name, at in places.items() if name not in (source, node)], (-1, 2))
    hits = (np.abs(curves[:, :, None] - others) < _BOX).all(-1).any(1).sum(1)
    return np.vstack([curves[hits.argmin(), ::4], [np.nan, np.nan]])


def _about(edges: pd.DataFrame, node: str) -> str:
    """A node's strongest edges."""
    own = edges[(edges["source"] == node) | (edges["node"] == node)].head(12)
    lines = [
        f"{e.source} → {e.target}  {e.score:+.3g}".removesuffix("+nan") for e in own.itertuples()
    ]
    return "<br>".join(map(plots.escape, lines)) or node
