"""A set of edges, and how much of a behaviour it keeps."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from credmech import plots, stats
from credmech.arguments import as_whole
from credmech.circuits.admission import graph_of
from credmech.circuits.drawing import draw
from credmech.circuits.selection import EdgeMask
from credmech.circuits.task import Task, as_pairs
from credmech.engine import require_model
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.sites.graph import Graph
from credmech.prompts import Prompts
from credmech.readouts import Readout
from credmech.results import Result
from credmech.store.origin import Origin

_NONE_HELD = "no pair was held out"


def _empty() -> Tensor:
    return torch.empty(0)


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(Result, kind="circuit"):
    """The `kept` edges of a model's graph. Get one from `find_circuit` or `Circuit.of`.

    Args:
        estimates: Every edge's share of clean − corrupted, by integrated gradients.
        held_out: The pairs that the search never saw. The fields below are measured on them.
        clean: The whole model's scores on the clean prompts; `corrupted` likewise.
        sizes: The numbers of edges of this circuit, and of smaller and larger ones.
        found: The exact scores of the circuits of those sizes.
        random: The mean scores of random connected circuits of those sizes.
        groups: Each held-out pair's group.
        by_size: The edges of the circuit of each size.
    """

    graph: Graph
    origin: Origin
    kept: EdgeMask
    estimates: Float[Tensor, "target source"]
    held_out: list[int] = field(default_factory=list)
    clean: Float[Tensor, " pair"] = field(default_factory=_empty)
    corrupted: Float[Tensor, " pair"] = field(default_factory=_empty)
    sizes: list[int] = field(default_factory=list)
    found: Float[Tensor, "size pair"] = field(default_factory=_empty)
    random: Float[Tensor, "size pair"] = field(default_factory=_empty)
    groups: list[int] = field(default_factory=list)
    by_size: list[EdgeMask] = field(default_factory=list)

    @classmethod
    def of(cls, model: Model, edges: pd.DataFrame | Iterable[tuple[str, str]]) -> Self:
        """The circuit of just these edges: (source, target) pairs, or a table like `edges`."""
        require_model(model)
        table = _as_table(edges)
        with model.anatomy.locked():
            graph = graph_of(model, "A circuit")
        sources = {name: index for index, name in enumerate(graph.sources)}
        targets = {name: index for index, name in enumerate(graph.targets)}
        kept, estimates = torch.zeros_like(graph.edges), torch.full(graph.edges.shape, math.nan)
        for source, target, score in table.itertuples(index=False):
            place = targets.get(target), sources.get(source)
            if None in place or not graph.edges[place]:
                why = _why_no_edge(graph, source, target)
                raise CredmechError(f"{model.name} has no edge {(source, target)!r}: {why}.")
            kept[place], estimates[place] = True, score
        return cls(graph, model.origin, kept, estimates)

    def __repr__(self) -> str:
        size = f"{int(self.kept.sum())} of {int(self.graph.edges.sum())} edges"
        return f"Circuit({self.origin}, {size}, held-out faithfulness {self.faithfulness})"

    @property
    def edges(self) -> pd.DataFrame:
        """A row for each edge, the strongest first: `source`, `target` and `score`.

        The score is the edge's share of clean − corrupted, and negative if it works against that.
        `estimate` is always True: these scores come from gradients, not from exact effects.
        """
        return self._rows(self.kept).drop(columns="kept")

    table = edges

    @property
    def all_edges(self) -> pd.DataFrame:
        """The same for the model's whole graph, and whether each edge is `kept`."""
        return self._rows(self.graph.edges)

    @property
    def faithfulness(self) -> stats.Interval:
        """(circuit − corrupted) / (clean − corrupted) on the held-out pairs, from their means."""
        if not self.held_out:
            return stats.Interval.undefined(_NONE_HELD)
        return self._band(self.found)[self.sizes.index(int(self.kept.sum()))]

    def curve(self) -> pd.DataFrame:
        """A row for each number of `edges`, for the `circuit`s "found" and "random".

        It has the held-out `faithfulness` with `low` and `high`, the mean `score`, and the mean
        distance of a pair's score from its clean one, `error`.
        """
        if not self.held_out:
            raise CredmechError(f"There is no curve: {_NONE_HELD}. Use .score on other pairs.")
        tables = []
        for name, scores in {"found": self.found, "random": self.random}.items():
            band = self._band(scores)
            columns = {"faithfulness": band.estimate, "low": band.low, "high": band.high}
            means = {"score": scores.mean(1), "error": (scores - self.clean).abs().mean(1)}
            columns |= {column: values.numpy() for column, values in means.items()}
            tables.append(pd.DataFrame({"circuit": name, "edges": self.sizes, **columns}))
        return pd.concat(tables, ignore_index=True)

    def at_size(self, edges: int) -> Self:
        """The circuit on the curve that has this number of edges."""
        edges = as_whole(edges, "edges")
        if edges not in self.sizes:
            raise CredmechError(f"The curve has circuits of {self.sizes} edges, not of {edges!r}.")
        return replace(self, kept=self.by_size[self.sizes.index(edges)])

    def score(
        self,
        model: Model,
        clean: Prompts,
        corrupted: Prompts,
        readout: Readout,
        *,
        reuse: bool = True,
        batch_size: int | None = None,
    ) -> Float[Tensor, " prompt"]:
        """Each clean prompt's exact score, when every other edge carries its corrupted value."""
        require_model(model)
        pairs = as_pairs(clean, corrupted, readout, None)
        with model.anatomy.locked():
            if not self.origin.matches(model.origin):
                raise CredmechError(
                    f"This circuit is from {self.origin}, and {model.name} has other weights. To "
                    "try its edges there, use Circuit.of(model, circuit.edges)."
                )
            if graph_of(model, "A circuit") != self.graph:
                raise CredmechError(f"{model.name} has other layers or heads than this circuit.")
            task = Task(model, self.graph, pairs, readout, reuse, batch_size)
            return task.scores([self.kept], range(len(task)))[0]

    def plot(self, title: str | None = None, most: int = 250) -> go.Figure:
        """The graph from the input up to the logits, with the `most` strongest edges if known."""
        edges, most = self.edges, as_whole(most, "most", 1)
        most = most if edges["score"].notna().all() else len(edges)
        shown = f"the {most} strongest of " if len(edges) > most else ""
        faithfulness = f"\nHeld-out faithfulness {self.faithfulness}" if self.held_out else ""
        title = title or f"Circuit: {shown}{len(edges)} edges{faithfulness}"
        return draw(self.graph, edges.head(most), title)

    def plot_curve(self, title: str | None = None) -> go.Figure:
        """Held-out faithfulness by size, beside that of random circuits."""
        title = title or f"Faithfulness on {len(self.held_out)} held-out pairs"
        if not self.faithfulness.defined:
            title += f"\n(no interval: {self.faithfulness.reason})"
        curve = self.curve()
        titles = title, "Edges in the circuit", "Share of the gap recovered"
        figure = plots.curves(
            curve, "edges", "faithfulness", "circuit", "low", "high", *titles, reference=1
        )
        if size := int(self.kept.sum()):
            figure.add_vline(size, line={"color": "#8b929c", "dash": "dot", "width": 1})
        shown = np.append(curve["faithfulness"].dropna(), [0, 1])
        figure.update_yaxes(range=(shown.min() - 0.15, shown.max() + 0.15))
        return figure.update_xaxes(type="log", tickvals=self.sizes, dtick=None)

    def _band(self, scores: Float[Tensor, "size pair"]) -> stats.Band:
        """Faithfulness by size. With no interval, there is an estimate if no two gaps oppose."""
        kept, gap = (scores - self.corrupted).T.double(), (self.clean - self.corrupted).double()
        band = stats.ratio_band(kept.numpy(), gap.numpy(), groups=self.groups)
        if (gap > 0).all() or (gap < 0).all():
            why, ratios = f"only {len(set(self.groups))} held out", kept.mean(0) / gap.mean()
        else:
            why, ratios = "the held-out pairs' gaps go both ways", kept.mean(0) * math.nan
        intervals = [
            interval if interval.defined else stats.Interval.undefined(why, ratio)
            for interval, ratio in zip(band, ratios.tolist(), strict=True)
        ]
        return stats.Band(tuple(intervals))

    def _rows(self, chosen: EdgeMask) -> pd.DataFrame:
        targets, sources = chosen.nonzero().T.tolist()
        table = pd.DataFrame(
            {
                "source": pd.Series([self.graph.sources[node] for node in sources], dtype=str),
                "target": pd.Series([self.graph.targets[node] for node in targets], dtype=str),
                "score": self.estimates[chosen].numpy(),
                "estimate": True,
                "kept": self.kept[chosen].numpy(),
            }
        )
        return table.sort_values("score", key=lambda x: -x.abs(), kind="stable", ignore_index=True)

    def _fields(self) -> dict[str, Any]:
        graph = {"heads": self.graph.heads, "parallel": self.graph.parallel}
        return super()._fields() | {"graph": graph, "origin": self.origin.to_dict()}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        graph, origin = Graph(**fields.pop("graph")), Origin.from_dict(fields.pop("origin"))
        return cls(graph, origin, **fields)


def _as_table(edges: Any) -> pd.DataFrame:
    """Edges as a table with the columns source, target and score."""
    if not isinstance(edges, pd.DataFrame):
        pairs = list(edges) if isinstance(edges, Iterable) else [edges]
        for edge in pairs:
            if not isinstance(edge, tuple | list) or len(edge) != 2:
                raise CredmechError(
                    "Edges are a table such as circuit.edges, or pairs such as ('m0', 'logits'), "
                    f"not {edge!r:.80}."
                )
        edges = pd.DataFrame(pairs, columns=["source", "target"])
    if not {"source", "target"} <= set(edges):
        raise CredmechError(f"Edges need a source and a target; these have {list(edges)}.")
    return edges.reindex(columns=["source", "target", "score"]).astype({"score": float})


def _why_no_edge(graph: Graph, source: str, target: str) -> str:
    if f"{target}<q>" in graph.targets:
        return "a head as a target needs its <q>, <k> or <v>"
    if source not in graph.sources or target not in graph.targets:
        return (
            "its nodes are input, logits, and heads and MLPs such as a0.h1 and m2, in "
            f"{len(graph.heads)} layers of {max(graph.heads)} heads"
        )
    return "the source does not come before the target"
