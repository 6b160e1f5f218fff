"""Generate replies for rows, a token at a time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.engine import plan
from credmech.engine.budget import Budget
from credmech.engine.execute import is_sound, sample
from credmech.engine.forward import Passed, Runner
from credmech.engine.interventions import Piece
from credmech.engine.rows import Outcome, Row


@dataclass(frozen=True)
class Decoding:
    """How tokens are chosen. Sampling needs one seed for each row, so that batches play no part."""

    max_new_tokens: int
    stop_tokens: frozenset[int]
    temperature: float = 0.0
    seeds: Sequence[int] = ()


class Generation:
    """One run of some rows, whose edits are placed for the longest reply.

    Each outcome's `value` holds the reply's ids. Without `kv_cache`, each token takes a whole pass.
    """

    def __init__(
        self,
        run: Runner,
        rows: Sequence[Row],
        shortcuts: Collection[str],
        budget: Budget,
        decoding: Decoding,
    ) -> None:
        self.run = run
        self.rows = rows
        self.shortcuts = shortcuts
        self.budget = budget if "batch" in shortcuts else replace(budget, rows=1)
        self.decoding = decoding
        self.outcomes = [Outcome.of(row) for row in rows]
        self.generators = [torch.Generator().manual_seed(seed) for seed in decoding.seeds]

    def __call__(self) -> list[Outcome]:
        for batch in self._batches():
            self._decode(batch)
        return self.outcomes

    def _batches(self) -> list[list[int]]:
        """Neighbouring rows with about as much left to read, as many as memory allows."""
        if self.budget.rows == 1:
            return [[index] for index in range(len(self.rows))]
        model, config = self.run.model, self.run.model.anatomy.config
        heads = getattr(config, "num_attention_heads", 1)
        grouped = (getattr(config, "num_key_value_heads", None) or heads) / heads
        a_token = 2 * model.n_layers * model.d_model * grouped * model.dtype.itemsize
        most_tokens = min(4 * self.budget.tokens, 2 * self.budget.bytes / a_token)
        steps = self.decoding.max_new_tokens
        shared = self._shared(self.rows)
        rest = [2 ** (len(r.ids) - shared.get(i, 0)).bit_length() for i, r in enumerate(self.rows)]
        batches: list[list[int]] = []
        width = 0
        for index in sorted(range(len(self.rows)), key=lambda i: (rest[i], i)):
            length = len(self.rows[index].ids) + steps
            batch, width = batches[-1] if batches else [], max(width, length)
            full = len(batch) >= self.budget.rows or (len(batch) + 1) * width > most_tokens
            padding = len(batch) * (rest[index] - rest[batch[-1]]) if batch else 0
            if not batch or full or padding > self.budget.overhead * steps:
                batches.append([])
                width = length
            batches[-1].append(index)
        return batches

    def _shared(self, rows: Sequence[Row]) -> dict[int, int]:
        """For each row that has one, the length of the prefix that it shares with others."""
        if "prefix" not in self.shortcuts:
            return {}
        reading = [replace(row, reads=[len(row.ids) - 1]) for row in rows]
        rounds = self.run.model.dtype != torch.float32
        groups = plan.shared_prefixes(reading, [1.0] * len(rows), one_cut_a_prompt=rounds)
        return {index: cut for cut, members in groups for index in members}

    def _decode(self, batch: list[int]) -> None:
        cached = "kv_cache" in self.shortcuts
        replies: dict[int, list[int]] = {index: [] for index in batch}
        samples: dict[int, list[Tensor]] = {index: [] for index in batch}
        passed = self._prefill(batch) if cached else self._whole(batch, replies)
        for step in range(self.decoding.max_new_tokens):
            assert passed.logits is not None
            tokens = self._choose(passed.logits, batch)
            sound, some = is_sound(passed.logits).tolist(), sample(passed.logits).cpu()
            going = []
            for place, index in enumerate(batch):
                self.outcomes[index].tags |= passed.tags[place]
                self.outcomes[index].finite &= sound[place]
                replies[index].append(tokens[place])
                samples[index].append(some[place])
                if sound[place] and tokens[place] not in self.decoding.stop_tokens:
                    going.append(place)
            if not going or step + 1 == self.decoding.max_new_tokens:
                break
            past = passed.past
            if past is not None and len(going) < len(batch):
                past = past.take(going)
            batch = [batch[place] for place in going]
            if cached:
                pieces = [self._piece(i, replies[i], len(self.rows[i].ids) + step) for i in batch]
                passed = self.run(pieces, past, go_on=True)
                for index in batch:
                    self.outcomes[index].tags.add("kv_cache")
            else:
                passed = self._whole(batch, replies)
        for index, reply in replies.items():
            self.outcomes[index].value = torch.tensor(reply)
            self.outcomes[index].sample = torch.stack(samples[index])
            self.outcomes[index].length += self.decoding.max_new_tokens

    def _piece(self, index: int, reply: Sequence[int], begin: int) -> Piece:
        row = self.rows[index]
        ids = (*row.ids, *reply)
        return Piece(row.prompt, ids[begin:], begin, row.edits, reads=[len(ids) - 1])

    def _whole(self, batch: list[int], replies: dict[int, list[int]]) -> Passed:
        return self.run([self._piece(index, replies[index], 0) for index in batch])

    def _prefill(self, batch: list[int]) -> Passed:
        rows = [self.rows[index] for index in batch]
        cuts = self._cuts(rows)
        if cuts is None:
            return self.run([self._piece(index, (), 0) for index in batch], go_on=True)
        trunks, trunk_of = _distinct(rows, cuts)
        first = self.run(trunks, go_on=True, last_layer=self.run.model.n_layers - 1)
        assert first.past is not None
        pieces = [self._piece(index, (), cut) for index, cut in zip(batch, cuts, strict=True)]
        passed = self.run(pieces, first.past.take(trunk_of), go_on=True)
        for tags, trunk in zip(passed.tags, trunk_of, strict=True):
            tags |= {"prefix:reply", *first.tags[trunk]}
        return passed

    def _cuts(self, rows: list[Row]) -> list[int] | None:
        """Where each prompt's shared part ends, or None if sharing saves nothing here."""
        shared = self._shared(rows)
        if not shared:
            return None
        rest = max(len(rows[index].ids) - cut for index, cut in shared.items())
        # Without gaps, every row must have equally many tokens left after its prefix.
        cuts = [len(row.ids) - rest for row in rows]
        if "gaps" in self.shortcuts:
            cuts = [shared.get(i, max(cuts[i], row.prompt.first_cut)) for i, row in enumerate(rows)]
        if not all(
            r.prompt.first_cut <= cut < len(r.ids) for r, cut in zip(rows, cuts, strict=True)
        ):
            return None
        cost = len(_distinct(rows, cuts)[0]) * max(cuts) + len(rows) * rest + self.budget.overhead
        return cuts if cost < len(rows) * max(len(row.ids) for row in rows) else None

    def _choose(self, logits: Float[Tensor, "batch vocab"], batch: list[int]) -> list[int]:
        if not self.decoding.temperature:
            return logits.argmax(-1).tolist()
        scaled = (logits / self.decoding.temperature).nan_to_num().softmax(-1)
        totals = scaled.cpu().double().cumsum(-1)
        draws = [torch.rand(1, dtype=torch.float64, generator=self.generators[i]) for i in batch]
        points = torch.stack(draws) * totals[:, -1:]
        return torch.searchsorted(totals, points, right=True)[:, 0].tolist()


def _distinct(rows: list[Row], cuts: list[int]) -> tuple[list[Piece], list[int]]:
    """The different prefixes, and which of them each row has."""
    places: dict[bytes, int] = {}
    trunks: list[Piece] = []
    trunk_of = []
    for row, cut in zip(rows, cuts, strict=True):
        place = places.setdefault(plan.signature(row, cut).tobytes(), len(trunks))
        if place == len(trunks):
            trunks.append(Piece(row.prompt, row.ids[:cut], 0, row.edits))
        trunk_of.append(place)
    return trunks, trunk_of
