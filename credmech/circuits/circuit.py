"""A set of edges, and how much of a behaviour it keeps."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from credmech import plots, stats
from credmech.circuits.admission import graph_of
from credmech.circuits.drawing import draw
from credmech.circuits.selection import Mask
from credmech.circuits.task import Task
from credmech.engine import require_model
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.graph import Graph
from credmech.model.origin import Origin
from credmech.patching.pairs import Pairs
from credmech.prompts import Prompts
from credmech.readouts import Readout
from credmech.results import Result

_NONE_HELD = "no pair was held out"


def _nothing() -> Tensor:
    return torch.empty(0)


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(Result, kind="circuit"):
    """The `kept` edges of a model's graph. Get one from `find_circuit` or `Circuit.of`.

    Args:
        estimates: Every edge's share of clean − corrupted, by integrated gradients.
        held_out: The pairs that played no part in the search. The rest is measured on them.
        clean: The model's own scores, as are `corrupted`.
        sizes: Those of this circuit, and of smaller and larger ones.
        found: Their exact scores.
        random: The mean scores of random connected circuits of those sizes.
        groups: Each held-out pair's group.
    """

    graph: Graph
    origin: Origin
    kept: Mask
    estimates: Float[Tensor, "target source"] | None = None
    held_out: list[int] = field(default_factory=list)
    clean: Float[Tensor, " pair"] = field(default_factory=_nothing)
    corrupted: Float[Tensor, " pair"] = field(default_factory=_nothing)
    sizes: list[int] = field(default_factory=list)
    found: Float[Tensor, "size pair"] = field(default_factory=_nothing)
    random: Float[Tensor, "size pair"] = field(default_factory=_nothing)
    groups: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, model: Model, edges: pd.DataFrame | Iterable[tuple[str, str]]) -> Self:
        """The circuit of these edges: (source, target) pairs, or a table with those columns."""
        require_model(model)
        with model.anatomy.turn():
            graph = graph_of(model, "A circuit")
        if isinstance(edges, pd.DataFrame):
            if not {"source", "target"} <= set(edges):
                raise CredmechError(f"Edges need a source and a target; these have {list(edges)}.")
            edges = zip(edges["source"], edges["target"], strict=True)
        sources, targets = ({n: i for i, n in enumerate(x)} for x in (graph.sources, graph.targets))
        kept = torch.zeros_like(graph.edges)
        for edge in edges:
            is_pair = isinstance(edge, tuple | list) and len(edge) == 2
            place = (targets.get(edge[1]), sources.get(edge[0])) if is_pair else (None,)
            if None in place or not graph.edges[place]:
                raise CredmechError(
                    f"{model.name} has no edge {edge!r}. One is a pair such as ('a0.h1', 'm2'), "
                    "('input', 'a1.h0<q>') or ('m0', 'logits'), in layers 0 to "
                    f"{model.n_layers - 1}, whose source comes before its target."
                )
            kept[place] = True
        return cls(graph, model.origin, kept)

    def __repr__(self) -> str:
        size = f"{int(self.kept.sum())} of {int(self.graph.edges.sum())} edges"
        return f"Circuit({self.origin}, {size}, held-out faithfulness {self.faithfulness})"

    @property
    def edges(self) -> pd.DataFrame:
        """A row for each edge, the strongest first: `source`, `target` and `score`.

        The score is marked as an `estimate`. It is the edge's share of clean − corrupted.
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
        pairs = Pairs.of(corrupted, clean, readout, None)
        with model.anatomy.turn():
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
        """The graph from the input up to the logits, with the `most` strongest edges."""
        edges = self.edges
        shown = f"the {most} strongest of " if len(edges) > most else ""
        kept = f"; held-out faithfulness {self.faithfulness}" if self.held_out else ""
        return draw(
            self.graph, edges.head(most), title or f"Circuit: {shown}{len(edges)} edges{kept}"
        )

    def plot_curve(self, title: str | None = None) -> go.Figure:
        """Held-out faithfulness by size, beside that of random circuits."""
        title = title or f"Faithfulness on {len(self.held_out)} held-out pairs"
        if not self.faithfulness.defined:
            title += f" (no interval: {self.faithfulness.reason})"
        figure = plots.curves(
            self.curve(), "edges", "faithfulness", "circuit", "low", "high", title, reference=1
        )
        return figure.update_xaxes(type="log", tickvals=self.sizes, dtick=None)

    def _band(self, scores: Float[Tensor, "size pair"]) -> stats.Band:
        """Where the pairs give no interval, there is still their ratio."""
        kept, gap = (scores - self.corrupted).T.double(), (self.clean - self.corrupted).double()
        band = stats.ratio_band(kept.numpy(), gap.numpy(), groups=self.groups)
        ratios = (kept.mean(0) / gap.mean()).nan_to_num(math.nan, math.nan, math.nan).tolist()
        return stats.Band(
            tuple(
                each if each.defined else stats.Interval.undefined(each.reason or "", ratio)
                for each, ratio in zip(band, ratios, strict=True)
            )
        )

    def _rows(self, chosen: Mask) -> pd.DataFrame:
        targets, sources = chosen.nonzero().T.tolist()
        table = pd.DataFrame(
            {
                "source": pd.Series([self.graph.sources[each] for each in sources], dtype=str),
                "target": pd.Series([self.graph.targets[each] for each in targets], dtype=str),
                "score": math.nan if self.estimates is None else self.estimates[chosen].numpy(),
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
