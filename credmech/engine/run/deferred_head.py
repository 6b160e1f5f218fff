"""Run the rows whose value needs more than their own logits: the logit lens and KL.

Both keep hidden states, which are far smaller than logits, and put them through the unembedding
afterwards, a bounded chunk at a time. So a KL's unedited row runs among the edited ones, in any
order: it shares their prefix and is rounded as they are. Where a user's hook may lie after the last
block, every state takes a whole pass instead.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.edits.ops import Replace
from credmech.engine.rows import LensRow, PlacedEdit, Row, RowOutcome, Tap
from credmech.engine.run.divergence import Divergence, DivergenceFrom, kl
from credmech.engine.run.head import States, can_unembed, unembed
from credmech.engine.run.logits import needed_columns, read_logits
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.readouts.reductions import Logits, Margins, WholeLogits
from credmech.sites import Site

Reference = tuple[Encoded, tuple[int, ...]]
"""An unedited prompt, and the positions at which it is read."""


def needs_deferred_head(row: Row) -> bool:
    """Whether a row asks for the logit lens or a KL."""
    return (isinstance(row, LensRow) and bool(row.reads)) or isinstance(row.reduce, Divergence)


@dataclass(frozen=True)
class DeferredHead:
    """Turns lens and KL rows into ordinary ones, which it gives to `run_rows`.

    Args:
        in_chunks: Calls a function with the number of logit rows that it may hold at a time.
        is_hooked: Whether a user's code runs in the decoder or after it.
    """

    model: Model
    run_rows: Callable[[Sequence[Row]], list[RowOutcome]]
    in_chunks: Callable[[Callable[[int], None]], None]
    is_hooked: bool

    def run(self, rows: Sequence[Row]) -> list[RowOutcome]:
        """Each row's outcome."""
        if any(row.objective for row in rows):
            raise CredmechError(
                "KL has no gradient estimate: it is least where nothing is edited, so its gradient "
                'there is 0. Use method="exact".'
            )
        with torch.inference_mode(False), torch.no_grad():
            if self.is_hooked or not can_unembed(self.model):
                return list(self._by_whole_passes(rows))
            return self._by_states(rows)

    @property
    def _last_site(self) -> Site:
        return Site("resid_post", self.model.n_layers - 1)

    def _by_states(self, rows: Sequence[Row]) -> list[RowOutcome]:
        all_rows = list(rows)
        unedited = {_reference(row): n for n, row in enumerate(rows) if _is_reference(row)}
        for row in rows:
            if (reference := _reference(row)) and reference not in unedited:
                unedited[reference] = len(all_rows)
                all_rows.append(Row(reference[0], reads=reference[1], reduce=row.reduce))
        outcomes = self.run_rows([self._without_logits(row) for row in all_rows])
        finals = {n: outcomes[n].taps.pop() for n, row in enumerate(all_rows) if _reference(row)}

        compared, lenses = [], []
        pairs: list[tuple[Tensor, States]] = []
        for number, (row, outcome) in enumerate(zip(rows, outcomes, strict=False)):
            if reference := _reference(row):
                unedited_final = finals[unedited[reference]]
                final = unedited_final if _is_reference(row) else finals[number]
                states = torch.stack(outcome.taps if isinstance(row, LensRow) else [final], 1)
                compared.append((row, outcome))
                pairs += zip(unedited_final, states, strict=True)
            elif isinstance(row, LensRow):
                lenses.append((row, outcome))
        values = iter(self._divergences(pairs))
        for row, outcome in compared:
            by_tap = torch.stack(list(islice(values, len(row.reads))), 1)[..., None]
            outcome.value = by_tap if isinstance(row, LensRow) else by_tap[0]
            _require_finite(row, not by_tap.isnan().any())
        for _, alike in groupby(lenses, lambda lens: isinstance(lens[0].reduce, Margins)):
            self.in_chunks(partial(self._read_lenses, list(alike)))
        return outcomes[: len(rows)]

    def _without_logits(self, row: Row) -> Row:
        """The row with no logits read. For a KL, the last block's output is one more tap."""
        if _reference(row):
            taps = [*row.taps, Tap(self._last_site, row.reads)]
            return replace(row, taps=taps, reads=(), reduce=None)
        return replace(row, reads=(), reduce=None) if isinstance(row, LensRow) else row

    def _divergences(
        self, pairs: Sequence[tuple[Float[Tensor, " d_model"], States]]
    ) -> Sequence[Float[Tensor, " read"]]:
        """For each (reference, states), each state's KL from the reference. Equal states have 0."""
        if not pairs:
            return []
        states = torch.cat([edited for _, edited in pairs])
        references = torch.cat([reference.expand_as(edited) for reference, edited in pairs])
        values = torch.zeros(len(states))
        moved = (states != references).any(-1).nonzero()[:, 0]

        def fill(chunk_size: int) -> None:
            for chunk in moved.split(max(1, chunk_size // 2)) if len(moved) else ():
                distinct, counts = references[chunk].unique_consecutive(dim=0, return_counts=True)
                logits = unembed(self.model, torch.cat([distinct, states[chunk]]))
                ps, qs = logits[: len(distinct)].split(1), logits[len(distinct) :]
                values[chunk] = torch.cat(list(map(kl, ps, qs.split(counts.tolist())))).cpu()

        self.in_chunks(fill)
        return values.split([len(edited) for _, edited in pairs])

    def _read_lenses(self, lenses: Sequence[tuple[Row, RowOutcome]], chunk_size: int) -> None:
        taps = [tap for _, outcome in lenses for tap in outcome.taps]
        by_tap = [[RowOutcome(outcome.length) for _ in outcome.taps] for _, outcome in lenses]
        rows = [row for row, outcome in lenses for _ in outcome.taps]
        columns = needed_columns(self.model.anatomy, (row.reduce for row, _ in lenses))
        read_logits(
            self._logits(taps, chunk_size, columns),
            rows,
            [layer for layers in by_tap for layer in layers],
        )
        for (row, outcome), layers in zip(lenses, by_tap, strict=True):
            _require_finite(row, all(layer.finite for layer in layers))
            outcome.value = torch.stack([layer.value for layer in layers])

    def _logits(
        self, taps: Sequence[States], chunk_size: int, columns: Tensor | None
    ) -> Iterator[Logits]:
        """The logits of all states in order, a full chunk at a time."""
        states = (state for tap in taps for state in tap)
        while chunk := list(islice(states, chunk_size)):
            yield unembed(self.model, torch.stack(chunk), columns=columns)

    def _by_whole_passes(self, rows: Sequence[Row]) -> Iterator[RowOutcome]:
        for reference, group in groupby(rows, _reference):
            if reference is None:
                yield from map(self._run_alone, group)
                continue
            plain = Row(reference[0], reads=reference[1], reduce=WholeLogits())
            (unedited,) = self.run_rows([plain])
            reduce = DivergenceFrom(unedited.value)
            for row in group:
                if _is_reference(row) and not row.taps:
                    yield replace(unedited, value=torch.zeros(len(row.reads), 1))
                else:
                    yield self._run_alone(replace(row, reduce=reduce))

    def _run_alone(self, row: Row) -> RowOutcome:
        """A lens writes each tapped state over the last block's output, in a pass of its own."""
        if not isinstance(row, LensRow):
            return self.run_rows([row])[0]
        (outcome,) = self.run_rows([replace(row, reads=(), reduce=None)])
        patched = []
        for state in outcome.taps:
            edit = PlacedEdit(self._last_site, row.reads, Replace(state))
            patched.append(Row(row.prompt, row.reply, [edit], (), row.reads, row.reduce))
        outcome.value = torch.stack([layer.value for layer in self.run_rows(patched)])
        return outcome


def _reference(row: Row) -> Reference | None:
    """What a row's KL is from. Another prompt is read where its own answer starts."""
    if not isinstance(row.reduce, Divergence):
        return None
    prompt = row.reduce.reference
    if prompt is row.prompt:
        return prompt, tuple(row.reads)
    return prompt, row.reduce.reads or (len(prompt.ids) - 1,)


def _is_reference(row: Row) -> bool:
    return not row.edits and _reference(row) == (row.prompt, tuple(row.reads))


def _require_finite(row: Row, is_finite: bool) -> None:
    if not is_finite:
        raise CredmechError(f"NaN or infinite logits for {row.prompt.label}.")
