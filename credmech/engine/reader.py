"""Run the rows whose value takes more than their own logits: the logit lens and KL.

Both keep states, which are far smaller than logits, and put them through the head alone afterwards,
a bounded chunk at a time. So a KL's unedited row runs among the edited ones, in any order: it
shares their prefix and is rounded as they are. Where the user's own code may lie after the last
block, every state takes a whole pass instead.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.edits.ops import Replace
from credmech.engine.engine import Engine
from credmech.engine.rows import Outcome, Placed, Row, Tap
from credmech.engine.run.divergence import Divergence, DivergenceFrom, kl
from credmech.engine.run.head import States, can_unembed, unembed
from credmech.engine.run.logits import read_logits
from credmech.errors import CredmechError
from credmech.model.text.encoded import Encoded
from credmech.readouts.readings import Logits, WholeLogits
from credmech.sites import Site

Reference = tuple[Encoded, tuple[int, ...]]
"""An unedited prompt, and the positions at which it is read."""


@dataclass(frozen=True, eq=False)
class LensRow(Row):
    """A row whose `taps` lie at its `reads`, and are each taken for the last block's output.

    Its value is `[tap, read, k]`.
    """


class Reader(Engine):
    """An engine that also runs a `LensRow`, and a row that is reduced by a `Divergence`."""

    def run(self, rows: Sequence[Row]) -> list[Outcome]:
        if not any(isinstance(row, LensRow) or _reference(row) for row in rows):
            return super().run(rows)
        if any(row.objective for row in rows):
            raise CredmechError(
                "KL has no gradient estimate: it is least where nothing is edited, so its gradient "
                'there is 0. Use method="exact".'
            )
        with torch.inference_mode(False), torch.no_grad():
            if self.opaque.outer or self.opaque.decoder or not can_unembed(self.model):
                return list(self._by_whole_passes(rows))
            return self._by_states(rows)

    @property
    def _last(self) -> Site:
        return Site("resid_post", self.model.n_layers - 1)

    @property
    def _chunk(self) -> int:
        return max(1, self.budget.logit_bytes // (4 * self.model.anatomy.config.vocab_size))

    def _by_states(self, rows: Sequence[Row]) -> list[Outcome]:
        asked = list(rows)
        unedited = {_reference(row): n for n, row in enumerate(rows) if _is_reference(row)}
        for row in rows:
            if (reference := _reference(row)) and reference not in unedited:
                unedited[reference] = len(asked)
                asked.append(Row(reference[0], reads=reference[1], reduce=row.reduce))
        outcomes = super().run([self._for_states(row) for row in asked])
        finals = {n: outcomes[n].taps.pop() for n, row in enumerate(asked) if _reference(row)}

        compared, lenses = [], []
        pairs: list[tuple[Tensor, States]] = []
        for number, (row, outcome) in enumerate(zip(rows, outcomes, strict=False)):
            if reference := _reference(row):
                final = finals[unedited[reference]]
                own = final if _is_reference(row) else finals[number]
                states = torch.stack(outcome.taps if isinstance(row, LensRow) else [own], 1)
                compared.append((row, outcome))
                pairs += zip(final, states, strict=True)
            elif isinstance(row, LensRow):
                lenses.append((row, outcome))
        values = iter(self._divergences(pairs))
        for row, outcome in compared:
            by_tap = torch.stack(list(islice(values, len(row.reads))), 1)[..., None]
            outcome.value = by_tap if isinstance(row, LensRow) else by_tap[0]
            _require_sound(row, not by_tap.isnan().any())
        self._read_lenses(lenses)
        return outcomes[: len(rows)]

    def _for_states(self, row: Row) -> Row:
        """The row with no logits read. For a KL, the last block's output is one more tap."""
        if _reference(row):
            return replace(row, taps=[*row.taps, Tap(self._last, row.reads)], reads=(), reduce=None)
        return replace(row, reads=(), reduce=None) if isinstance(row, LensRow) else row

    def _divergences(
        self, pairs: Sequence[tuple[Float[Tensor, " d_model"], States]]
    ) -> Sequence[Float[Tensor, " read"]]:
        """For each pair, the KL of some states from one. A state that is that one has 0."""
        if not pairs:
            return []
        states = torch.cat([own for _, own in pairs])
        references = torch.cat([reference.expand_as(own) for reference, own in pairs])
        values = torch.zeros(len(states))
        moved = (states != references).any(-1).nonzero()[:, 0]
        for some in moved.split(max(1, self._chunk // 2)) if len(moved) else ():
            distinct, counts = references[some].unique_consecutive(dim=0, return_counts=True)
            logits = unembed(self.model, torch.cat([distinct, states[some]]))
            ps, qs = logits[: len(distinct)].split(1), logits[len(distinct) :]
            values[some] = torch.cat(list(map(kl, ps, qs.split(counts.tolist())))).cpu()
        return values.split([len(own) for _, own in pairs])

    def _read_lenses(self, lenses: Sequence[tuple[Row, Outcome]]) -> None:
        taps = [tap for _, outcome in lenses for tap in outcome.taps]
        by_tap = [[Outcome(outcome.length) for _ in outcome.taps] for _, outcome in lenses]
        rows = [row for row, outcome in lenses for _ in outcome.taps]
        read_logits(self._logits(taps), rows, [each for own in by_tap for each in own])
        for (row, outcome), own in zip(lenses, by_tap, strict=True):
            _require_sound(row, all(each.finite for each in own))
            outcome.value = torch.stack([each.value for each in own])

    def _logits(self, states: Sequence[States]) -> Iterator[Logits]:
        """The logits of all states in order, a full chunk at a time."""
        rows = (row for some in states for row in some)
        while chunk := list(islice(rows, self._chunk)):
            yield unembed(self.model, torch.stack(chunk))

    def _by_whole_passes(self, rows: Sequence[Row]) -> Iterator[Outcome]:
        for reference, group in groupby(rows, _reference):
            own = list(group)
            if reference is None:
                yield from map(self._whole, own)
                continue
            plain = Row(reference[0], reads=reference[1], reduce=WholeLogits())
            (unedited,) = super().run([plain])
            reduce = DivergenceFrom(unedited.value)
            for row in own:
                if _is_reference(row) and not row.taps:
                    yield replace(unedited, value=torch.zeros(len(row.reads), 1))
                else:
                    yield self._whole(replace(row, reduce=reduce))

    def _whole(self, row: Row) -> Outcome:
        if not isinstance(row, LensRow):
            return super().run([row])[0]
        (outcome,) = super().run([replace(row, reads=(), reduce=None)])
        written = [
            replace(row, edits=[Placed(self._last, row.reads, Replace(state))], taps=())
            for state in outcome.taps
        ]
        outcome.value = torch.stack([each.value for each in super().run(written)])
        return outcome


def _reference(row: Row) -> Reference | None:
    """What a row's KL is from. Another prompt is read where its own answer starts."""
    if not isinstance(row.reduce, Divergence):
        return None
    prompt = row.reduce.reference
    return prompt, tuple(row.reads) if prompt is row.prompt else (len(prompt.ids) - 1,)


def _is_reference(row: Row) -> bool:
    return not row.edits and _reference(row) == (row.prompt, tuple(row.reads))


def _require_sound(row: Row, is_sound: bool) -> None:
    if not is_sound:
        raise CredmechError(f"NaN or infinite logits for {row.prompt.label}.")
