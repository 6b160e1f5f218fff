"""Pairs of prompts whose activations are interchanged within a subspace."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import cast

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.edits.ops import InSpan, Op, Replace
from credmech.engine import Engine, Job, Row, Tap, Work
from credmech.learning.fitting import EditedPrompts, Example, run_examples
from credmech.model.text.encoded import Encoded
from credmech.patching.alignment import require_lined_up
from credmech.patching.grid import require_reply
from credmech.patching.pairs import Pairs
from credmech.positions import At
from credmech.prompts.labels import groups_in
from credmech.prompts.prompt import without_spans
from credmech.readouts import Choice, LogitDiff, Metric, Readout
from credmech.readouts.readings import ChoiceReading, Ids, Reading, signed_answers, totals
from credmech.sites import Site
from credmech.stats.samples import group_codes

Basis = Float[Tensor, "rank d"]
Targets = Mapping[int, int]
"""For some pairs, another pair whose answers they are scored on."""

_PAIRS_AT_ONCE = 128
_IMAGES_AT_ONCE = 16


class Interchanges:
    """Makes the rows of patched recipients. Use it within `fitting`, after `read_donors`.

    `groups` numbers each pair's group. Without a label for those, equal pairs are one group.
    """

    def __init__(self, engine: Engine, pairs: Pairs, readout: Readout, site: Site, at: At) -> None:
        self._engine, self._readout = engine, readout
        self._recipients = EditedPrompts(engine.model, pairs.recipients, "recipient", site, at)
        self._units = list(zip(pairs.donors, pairs.recipients, strict=True))
        self._readings: dict[tuple[int, int], list[Reading]] = {}
        self._replacements: dict[tuple[int, Ids], Replace] = {}
        groups = groups_in(pairs.labels, pairs.groups)
        if groups is None:
            distinct = [hash(tuple(map(without_spans, unit))) for unit in self._units]
            groups = group_codes(distinct, len(distinct))
        self.groups: list[int] = groups.tolist()

    def targets_differ(self, pairs: Sequence[int]) -> bool:
        """Whether the readout can ask different things of these pairs."""
        readout, count = self._readout, len(self._units)
        if isinstance(readout, Metric):
            return True
        if not hasattr(readout, "answer_fields"):
            return False
        return len({tuple(signed_answers(readout, pair, count)) for pair in pairs}) > 1

    def read_donors(self, all_targets: Sequence[Targets]) -> torch.Size:
        """Read each donor once, for all these targets. Returns the shape of an activation."""
        recipients, count = self._recipients, len(self._units)
        model, site, at = recipients.model, recipients.site, recipients.at

        def job(engine: Engine, pair: int, donor: Encoded, recipient: Encoded) -> Job[torch.Size]:
            require_lined_up(model, site, donor, recipient, at)
            replies: dict[Ids, Ids] = {}
            for target in dict.fromkeys(targets.get(pair, pair) for targets in all_targets):
                readings = engine.readings(self._readout, recipient, target, count, donor)
                require_reply(recipient, readings, at)
                self._readings[pair, target] = engine.without_mass(readings)
                for reading in readings:
                    last = recipients.positions(donor, len(reading.reply))[-1]
                    reaches_reply = not site.in_encoder and last >= len(donor.ids)
                    replies[reading.reply] = reading.reply if reaches_reply else ()
            rows = {
                reply: Row(donor, reply, taps=[Tap(site, recipients.positions(donor, len(reply)))])
                for reply in replies.values()
            }
            outcomes = dict(zip(rows, (yield list(rows.values())), strict=True))
            for reply, read_with in replies.items():
                self._replacements[pair, reply] = Replace(outcomes[read_with].taps[0])
            return outcomes[read_with].taps[0].shape[1:]

        return Work(model, job, self._units, roles=("donor", "recipient")).run()[0]

    def examples(
        self, pairs: Sequence[int], targets: Targets, basis: Basis | None
    ) -> list[Example]:
        """These recipients, patched within the span of `basis`, or with none at the whole site."""
        examples = []
        for pair in pairs:
            prompt, readings = self._recipients[pair], self._readings[pair, targets.get(pair, pair)]
            rows = []
            for reading in readings:
                op: Op = self._replacements[pair, reading.reply]
                op = op if basis is None else InSpan(op, basis)
                rows.append(self._recipients.row(prompt, reading, op))
            examples.append(Example(readings, rows))
        return examples

    def measure(
        self, conditions: Mapping[str, tuple[Targets, Basis | None]]
    ) -> dict[str, Float[Tensor, "pair 2"]]:
        """Each pair's score, and 1 or 0 for whether its target wins. That is NaN with no rival."""
        pairs = range(len(self._units))
        measured: dict[str, list[list[float]]] = {name: [] for name in conditions}
        size = _IMAGES_AT_ONCE if any(p.images() for _, p in self._units) else _PAIRS_AT_ONCE
        for start, name in product(pairs[::size], conditions):
            examples = self.examples(pairs[start : start + size], *conditions[name])
            measured[name] += map(
                self._score_and_win, examples, run_examples(self._engine, examples)
            )
        return {name: torch.tensor(by_pair) for name, by_pair in measured.items()}

    def _score_and_win(self, example: Example, values: list[Tensor]) -> list[float]:
        score = float(totals(example.readings, values)[0].detach())
        if isinstance(self._readout, Choice):
            readings = cast(Sequence[ChoiceReading], example.readings)
            return [
                score,
                float(totals([replace(r, is_accuracy=True) for r in readings], values)[0]),
            ]
        return [score, float(score > 0) if isinstance(self._readout, LogitDiff) else math.nan]
