"""Run rows in two stages: shared prefixes once, then the rest from its first edited layer."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from credmech.engine import plan
from credmech.engine.budget import Budget
from credmech.engine.forward import Runner
from credmech.engine.interventions import Piece
from credmech.engine.past import Past
from credmech.engine.rows import Outcome, Row
from credmech.model.sites import Site


@dataclass(eq=False)
class _Branch:
    """The rest of a row after its prefix, which is row `trunk` of a `Past`.

    A branch with `start` above 0 takes the lower blocks' work from `base`, the same tokens
    unedited, which keeps its `outputs` by layer. `index` is None for a base that nobody asked for.
    """

    index: int | None
    piece: Piece
    trunk: int
    tags: set[str]
    first_layer: int | None = None
    start: int = 0
    base: "_Branch | None" = None
    outputs: dict[int, Tensor] = field(default_factory=dict)


def sample(logits: Float[Tensor, "read vocab"]) -> Float[Tensor, "read column"]:
    """A few hundred columns of the logits, enough to tell two paths apart."""
    return logits[:, :: max(1, logits.shape[1] // 256)].clone()


def is_sound(logits: Float[Tensor, "read vocab"]) -> Tensor:
    """For each read, whether its logits are numbers. A model may rule tokens out with −inf."""
    return logits.amax(-1).isfinite()


class Execution:
    """One run of some rows with some shortcuts. With none, this is the plain path."""

    def __init__(
        self, run: Runner, rows: Sequence[Row], shortcuts: Collection[str], budget: Budget
    ) -> None:
        self.run = run
        self.rows = rows
        self.shortcuts = shortcuts
        self.budget = budget if "batch" in shortcuts else replace(budget, rows=1)
        self.n_layers = run.model.n_layers
        self.vocab_bytes = 4 * run.model.anatomy.config.vocab_size
        self.outcomes = [Outcome.of(row) for row in rows]

    def __call__(self) -> list[Outcome]:
        groups = self._groups()
        grouped = {index for _, members in groups for index in members}
        alone = [self._branch(i, 0, 0, set()) for i in range(len(self.rows)) if i not in grouped]
        self._run_branches(alone, None)
        for batch in plan.passes(groups, lambda group: plan.Size(group[0]), self.budget):
            self._run_groups(batch)
        return self.outcomes

    def _groups(self) -> list[tuple[int, list[int]]]:
        if "prefix" not in self.shortcuts or len(self.rows) < 2:
            return []
        skipped = [plan.first_layer(row, 0) or 0 for row in self.rows]
        weights = [1 - ("layers" in self.shortcuts) * n / (self.n_layers + 1) for n in skipped]
        rounds = self.run.model.dtype != torch.float32
        groups = plan.shared_prefixes(self.rows, weights, one_cut_a_prompt=rounds)
        saved = sum(cut * (sum(weights[i] for i in members) - 1) for cut, members in groups)
        return groups if saved > self.budget.overhead else []

    def _run_groups(self, groups: list[tuple[int, list[int]]]) -> None:
        firsts = [(cut, self.rows[members[0]]) for cut, members in groups]
        trunks = [Piece(row.prompt, row.ids[:cut], 0, row.edits) for cut, row in firsts]
        rows = [self.rows[index] for _, members in groups for index in members]
        last_layer = self.n_layers - 1
        if not any(row.reads for row in rows):
            last_layer = max(tap.site.layer for row in rows for tap in row.taps)
        passed = self.run(trunks, go_on=True, last_layer=last_layer)
        branches = []
        for trunk, (cut, members) in enumerate(groups):
            after = "prefix:image" if trunks[trunk].prompt.image_key else "prefix"
            for index in members:
                # Recurrent layers have one kernel for a single token and another for several.
                kernel = "prefix:step" if len(self.rows[index].ids) == cut + 1 else "prefix:chunk"
                branches.append(
                    self._branch(index, cut, trunk, {after, kernel, *passed.tags[trunk]})
                )
        self._run_branches(branches, passed.past)

    def _branch(self, index: int, cut: int, trunk: int, tags: set[str]) -> _Branch:
        row = self.rows[index]
        piece = Piece(row.prompt, row.ids[cut:], cut, row.edits, row.taps, row.reads)
        return _Branch(index, piece, trunk, tags, plan.first_layer(row, cut))

    def _run_branches(self, branches: list[_Branch], past: Past | None) -> None:
        families = self._families(branches)
        layered = {branch for _, members in families for branch in members}
        layered.update(base for base, _ in families)
        self._run_passes([branch for branch in branches if branch not in layered], past)
        # A base keeps one tensor for each layer, so only one pass's worth of bases is held at once.
        roomy = replace(self.budget, overhead=self.budget.tokens)
        for some in plan.passes(families, lambda f: plan.Size(len(f[0].piece.ids)), roomy):
            starts = {member.start for _, members in some for member in members}
            keep = [Site("resid_post", start - 1) for start in sorted(starts)]
            self._run_passes([base for base, _ in some], past, keep)
            self._run_passes([member for _, members in some for member in members], past)
            for base, _ in some:
                base.outputs.clear()

    def _families(self, branches: list[_Branch]) -> list[tuple[_Branch, list[_Branch]]]:
        """Unedited bases, each with the edited branches that can skip its lower blocks."""
        if "layers" not in self.shortcuts:
            return []
        same_tokens: dict[object, list[_Branch]] = {}
        for branch in branches:
            key = (branch.trunk, branch.piece.ids, branch.piece.prompt.image_key)
            same_tokens.setdefault(key, []).append(branch)
        found, saved = [], 0.0
        for family in same_tokens.values():
            base = next((branch for branch in family if branch.first_layer is None), None)
            edited = [branch for branch in family if branch.first_layer]
            gain = sum(b.first_layer or 0 for b in edited) / self.n_layers - (base is None)
            if gain > 0:
                found.append((base, edited))
                saved += gain * len(family[0].piece.ids)
        if saved <= self.budget.overhead:
            return []
        starts = self.run.model.anatomy.starts
        families = []
        for base, edited in found:
            for branch in edited:
                branch.start = starts[bisect_right(starts, branch.first_layer or 0) - 1]
            if members := [branch for branch in edited if branch.start]:
                bare = replace(members[0].piece, edits=(), taps=(), reads=())
                base = base or _Branch(None, bare, members[0].trunk, set())
                for member in members:
                    member.base = base
                families.append((base, members))
        return families

    def _run_passes(
        self, branches: list[_Branch], past: Past | None, keep: Sequence[Site] = ()
    ) -> None:
        bytes_a_token, before = (past.bytes_a_token, past.mask.shape[1]) if past else (0, 0)

        def size(branch: _Branch) -> plan.Size:
            tokens = len(branch.piece.ids)
            held = bytes_a_token * (before + tokens) + self.vocab_bytes * len(branch.piece.reads)
            return plan.Size(tokens, 1 - branch.start / (self.n_layers + 1), int(held))

        for batch in plan.passes(branches, size, self.budget):
            start = min(branch.start for branch in batch)
            below = None
            if start:
                states = [branch.base.outputs[start - 1] for branch in batch if branch.base]
                below = (start, pad_sequence(states, batch_first=True))
            own_past = past.take([branch.trunk for branch in batch]) if past else None
            passed = self.run([branch.piece for branch in batch], own_past, below=below, keep=keep)
            del own_past
            reads = [len(branch.piece.reads) for branch in batch]
            logits = passed.logits if any(reads) else None
            for row, branch in enumerate(batch):
                branch.tags |= passed.tags[row]
                if branch.base is not None:
                    branch.tags |= {"layers", *branch.base.tags}
                for site, value in passed.kept.items():
                    branch.outputs[site.layer] = value[row, : len(branch.piece.ids)]
                if branch.index is not None:
                    outcome = self.outcomes[branch.index]
                    outcome.tags, outcome.taps = branch.tags, passed.taps[row]
                    outcome.finite = all(bool(tap.sum().isfinite()) for tap in outcome.taps)
            if logits is not None:
                self._read(batch, logits, reads)

    def _read(self, batch: list[_Branch], logits: Tensor, reads: list[int]) -> None:
        """Reduce every row's logits on their device, and bring the results over in one transfer."""
        parts = (
            logits.split(reads),
            sample(logits).cpu().split(reads),
            is_sound(logits).cpu().split(reads),
        )
        reduced = []
        for branch, own, some, sound in zip(batch, *parts, strict=True):
            if branch.index is not None and len(own):
                outcome, reduce = self.outcomes[branch.index], self.rows[branch.index].reduce
                outcome.sample = some
                outcome.finite &= bool(sound.all())
                if reduce is not None and outcome.finite:
                    reduced.append((outcome, reduce(own)))
        if reduced:
            flat = torch.cat([value.flatten() for _, value in reduced]).cpu()
            values = flat.split([value.numel() for _, value in reduced])
            for (outcome, like), value in zip(reduced, values, strict=True):
                outcome.value = value.view(like.shape)
