"""Run circuits on pairs of prompts: their scores, and gradients for their edges' weights."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from credmech.circuits.admission import final_stream
from credmech.engine import (
    Engine,
    Job,
    PlacedEdit,
    Row,
    RowOutcome,
    Tap,
    Work,
    reading_row,
    score_and_mass,
)
from credmech.engine.hooks.wiring import Edges, Weights
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.hooks.computed import agrees
from credmech.model.sites.graph import Graph
from credmech.model.text.encoded import Encoded
from credmech.patching.alignment import require_lined_up
from credmech.patching.pairs import Pairs, pair_readings
from credmech.prompts import Prompts
from credmech.readouts import KL, Readout
from credmech.readouts.readings import Reading
from credmech.readouts.reductions import Apply, WholeLogits
from credmech.sites import Site

_INPUT = Site("resid_pre", 0)
_KINDS = ("resid_pre", "z", "attn_out", "mlp_out")
_BYTES_A_ROW = 2**16
"""The engine bounds memory by counting rows, so each this many bytes of gradient count as one."""


def as_pairs(clean: Prompts, corrupted: Prompts, readout: Readout, groups: str | None) -> Pairs:
    """Pair the prompts, with the corrupted ones as donors."""
    return Pairs.of(corrupted, clean, readout, groups, ("corrupted prompts", "clean ones"))


@dataclass(frozen=True)
class Task:
    """A readout on pairs of clean and corrupted prompts. Use it while the model is locked."""

    model: Model
    graph: Graph
    pairs: Pairs
    readout: Readout
    reuse: bool = True
    batch_size: int | None = None

    def __len__(self) -> int:
        return len(self.pairs.recipients)

    def model_scores(self) -> Float[Tensor, "2 pair"]:
        """The whole model's scores on the clean and on the corrupted prompts."""

        def job(engine: Engine, pair: int, clean: Encoded, corrupted: Encoded) -> Job[Tensor]:
            corrupted_readings, readings = self._readings(engine, pair, clean, corrupted)
            rows = [reading_row(clean, reading) for reading in readings]
            rows += [reading_row(corrupted, reading) for reading in corrupted_readings]
            outcomes, n = (yield rows), len(readings)
            totals = (
                score_and_mass(readings, outcomes[:n]),
                score_and_mass(corrupted_readings, outcomes[n:]),
            )
            return torch.cat(totals)[:, 0]

        return torch.stack(self._work(job, range(len(self)), 2).run(), 1)

    def scores(
        self, circuits: Sequence[Weights], pairs: Sequence[int]
    ) -> Float[Tensor, "circuit pair"]:
        """Each circuit's exact scores."""

        def job(engine: Engine, pair: int, clean: Encoded, corrupted: Encoded) -> Job[Tensor]:
            _, readings = self._readings(engine, pair, clean, corrupted)
            rows = yield from self._rows(engine, clean, corrupted, readings, circuits)
            return score_and_mass(readings, (yield rows))[:, 0]

        return torch.stack(self._work(job, pairs, len(circuits)).run(), 1)

    def gradients(
        self, circuits: Callable[[int], Sequence[Weights]], pairs: Sequence[int]
    ) -> Iterator[tuple[int, Float[Tensor, " circuit"], Float[Tensor, "circuit target source"]]]:
        """For each pair, in any order: the scores of its `circuits(pair)`, and their gradients."""

        def job(
            engine: Engine, pair: int, clean: Encoded, corrupted: Encoded
        ) -> Job[tuple[int, Tensor, Tensor]]:
            _, readings = self._readings(engine, pair, clean, corrupted)
            weights = circuits(pair)
            if isinstance(self.readout, KL):
                if self.readout.at != "last":
                    raise CredmechError("A circuit is found for KL(), at the last token alone.")
                (unedited,) = yield [Row(clean, reads=[len(clean.ids) - 1], reduce=WholeLogits())]
                readings = [Reading.at_start(Apply(partial(_kl, unedited.value)))]
            rows = yield from self._rows(engine, clean, corrupted, readings, weights)
            scores = [reading.score for reading in readings for _ in weights]
            outcomes = yield [replace(r, objective=s) for r, s in zip(rows, scores, strict=True)]
            gradients = torch.stack([outcome.gradients[0] for outcome in outcomes])
            by_reading = gradients.unflatten(0, (len(readings), -1))
            return pair, score_and_mass(readings, outcomes)[:, 0], by_reading.sum(0)

        size = len(circuits(pairs[0])) * (1 + 4 * self.graph.edges.numel() // _BYTES_A_ROW)
        return (returned for _, returned in self._work(job, pairs, size).stream())

    def _work(self, job: Callable[..., Job], pairs: Sequence[int], rows: int) -> Work:
        def of_pair(engine: Engine, index: int, clean: Encoded, corrupted: Encoded) -> Job:
            return job(engine, pairs[index], clean, corrupted)

        units = [(self.pairs.recipients[pair], self.pairs.donors[pair]) for pair in pairs]
        roles = ("clean prompt", "corrupted prompt")
        return Work(self.model, of_pair, units, self.reuse, self.batch_size, roles, rows)

    def _readings(
        self, engine: Engine, pair: int, clean: Encoded, corrupted: Encoded
    ) -> tuple[list[Reading], list[Reading]]:
        require_lined_up(self.model, _INPUT, corrupted, clean, "all")
        return pair_readings(engine, self.readout, corrupted, clean, pair, len(self))

    def _rows(
        self,
        engine: Engine,
        clean: Encoded,
        corrupted: Encoded,
        readings: Sequence[Reading],
        circuits: Sequence[Weights],
    ) -> Job[list[Row]]:
        """Run the corrupted prompt, and return a clean row for each reading and then circuit."""
        sites = [Site(kind, layer) for layer in range(self.model.n_layers) for kind in _KINDS]
        sites.append(final_stream(self.model))
        runs = []
        for reading in readings:
            length = len(clean.ids) + len(reading.reply)
            span = range(_first_change(engine, clean, corrupted, length), length)
            runs.append(Row(corrupted, reading.reply, taps=[Tap(site, span) for site in sites]))
        rows = []
        for reading, run, outcome in zip(readings, runs, (yield runs), strict=True):
            values, changed = self._corrupted_activations(run, outcome), run.taps[0].positions
            edits = [
                PlacedEdit(_INPUT, changed, Edges(self.graph, weights, values))
                for weights in circuits
            ]
            rows += [reading_row(clean, reading, [edit]) for edit in edits]
        return rows

    def _corrupted_activations(self, row: Row, outcome: RowOutcome) -> dict[Site, Tensor]:
        """The activations that `Edges` needs, after checking that each block's parts add up.

        That is checked for each prompt, since a model may add to the stream only at image tokens.
        """
        values = {tap.site: rows for tap, rows in zip(row.taps, outcome.taps, strict=True)}
        eps = self.model.anatomy.precision.eps
        for layer, is_parallel in enumerate(self.graph.parallel):
            before = values[Site("resid_pre", layer)]
            middle = before + values.pop(Site("attn_out", layer))
            values[Site("resid_mid", layer)] = before if is_parallel else middle
            after = values.get(Site("resid_pre", layer + 1), values[final_stream(self.model)])
            whole = middle + values[Site("mlp_out", layer)]
            if not agrees(whole[None], after[None], eps):
                raise CredmechError(
                    f"For {row.prompt.label}, {self.model.name} adds something to the stream after "
                    f"block {layer} that is not a head or MLP, such as further image features. The "
                    "graph has no node for that."
                )
        return values


def _first_change(engine: Engine, clean: Encoded, corrupted: Encoded, length: int) -> int:
    """The first position at which the prompts differ. Cutting edges before it changes nothing."""
    shared = min(len(os.path.commonprefix([clean.ids, corrupted.ids])), len(clean.ids) - 1)
    is_alike = clean.image_key == corrupted.image_key and shared >= clean.first_split
    return shared if is_alike and engine.shares_prefix(clean, length) else 0


def _kl(reference: Float[Tensor, "1 vocab"], logits: Float[Tensor, "1 vocab"]) -> Tensor:
    """`KL()`, in a form that has a gradient."""
    p = reference.to(logits.device).softmax(-1)
    return functional.kl_div(logits.log_softmax(-1).where(p > 0, 0), p, reduction="sum")
