"""Run a plan, pass by pass. What a pass keeps is dropped after the last one that needs it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn

from credmech.engine.hooks.pass_hooks import PassHooks
from credmech.engine.hooks.wiring import has_edges
from credmech.engine.layout import Layout, Segment
from credmech.engine.plan.passes import Pass, Piece, Plan, Role
from credmech.engine.rows import Row, RowOutcome, are_sound
from credmech.engine.run.decode import decode
from credmech.engine.run.forward import Forward, ModelError, Passed, in_the_model
from credmech.engine.run.kv_cache import KVCache
from credmech.engine.run.logits import read_logits
from credmech.engine.shortcuts import Shortcut, ShortcutError
from credmech.errors import CredmechError
from credmech.sites import Site


@dataclass(frozen=True)
class _Kept:
    """What later passes need of one."""

    layout: Layout
    kv: KVCache | None
    outputs: dict[Site, Tensor]

    def stream(self, piece: Piece, layer: int) -> Tensor:
        """A block's output at a piece's tokens, from the lane of its base."""
        lane, first = self.layout.places[piece.stream_lane or 0]
        column = first + piece.begin - self.layout.segments[lane].begin
        return self.outputs[Site("resid_post", layer)][lane, column : column + len(piece)]


def execute(plan: Plan, rows: Sequence[Row], forward: Forward) -> list[RowOutcome]:
    """Each row's outcome."""
    outcomes = [RowOutcome(len(row.ids)) for row in rows]
    last_needed = {
        parent: number
        for number, each in enumerate(plan.passes)
        for parent in (each.kv_from, each.stream_from)
    }
    kept: dict[int, _Kept] = {}
    for number, (each, uses) in enumerate(zip(plan.passes, plan.uses(), strict=True)):
        for piece, own in zip(each.pieces, uses, strict=True):
            if piece.role is Role.ROW:
                outcomes[piece.row].uses = own
        try:
            kept[number] = _run_pass(plan, each, rows, outcomes, kept, forward)
        except ModelError as error:
            suspects = {use.shortcut for own in uses for use in own}
            if each.keeps_kv:
                suspects |= {Shortcut.PREFIX, Shortcut.KV_CACHE}
            lengths = [len(rows[piece.row].ids) for piece in each.pieces]
            raise ShortcutError(str(error), suspects, lengths) from error.__cause__
        kept = {parent: own for parent, own in kept.items() if last_needed.get(parent, 0) > number}
    return outcomes


def _run_pass(
    plan: Plan,
    each: Pass,
    rows: Sequence[Row],
    outcomes: Sequence[RowOutcome],
    kept: dict[int, _Kept],
    forward: Forward,
) -> _Kept:
    lanes = [[_segment(piece, rows[piece.row]) for piece in lane] for lane in each.lanes]
    layout = forward.lay_out(lanes, each.keeps_kv)
    kv = below = None
    if each.kv_from is not None and (parent := kept[each.kv_from].kv):
        with in_the_model():
            kv = parent.take([lane[0].kv_lane or 0 for lane in each.lanes])
    if each.stream_from is not None and (layer := each.first_layer):
        streams = [kept[each.stream_from].stream(piece, layer - 1) for piece in each.pieces]
        below = (layer, layout.fill(streams))
    asked = {n: piece.row for n, piece in enumerate(each.pieces) if piece.role is Role.ROW}
    own_rows, own = [rows[i] for i in asked.values()], [outcomes[i] for i in asked.values()]
    for number, index in asked.items() if kv and each.keeps_kv else ():
        outcomes[index].gap = layout.places[number][1]
    with _gradients(forward.model.hf, any(row.objective for row in own_rows)):
        passed = forward(
            layout,
            kv,
            packed=plan.is_packed(each),
            reads_only=each.reads_only,
            distinct=each.distinct,
            below=below,
            keep=[Site("resid_post", layer) for layer in each.keeps_layers],
            last_site=each.last_site,
        )
        if own_rows and own_rows[0].decoding:
            decode(forward, passed, own_rows, own, plan.least_saving)
        else:
            _collect(passed, list(asked), own_rows, own)
    return _Kept(layout, passed.kv, passed.hooks[0].kept)


def _segment(piece: Piece, row: Row) -> Segment:
    ids = row.ids[piece.begin : piece.end]
    if piece.role is Role.ROW:
        return Segment(
            row.prompt, ids, piece.begin, row.edits, row.taps, row.reads, row.encoder_taps
        )
    return Segment(row.prompt, ids, piece.begin, row.edits if piece.role is Role.PREFIX else ())


def _collect(
    passed: Passed, numbers: list[int], rows: list[Row], outcomes: list[RowOutcome]
) -> None:
    """Fill in the outcomes of the segments with these numbers."""
    taps, *in_encoder = (hooks.taps() for hooks in passed.hooks)
    for number, row, outcome in zip(numbers, rows, outcomes, strict=True):
        outcome.taps, outcome.encoder_taps = taps[number], in_encoder[0][0] if in_encoder else []
        outcome.finite = are_sound(row.taps, outcome.taps)
    read_logits(passed.logits, rows, outcomes)
    # With an objective and no taps, a row's value keeps its graph for the caller.
    has_taps = any(row.taps or row.encoder_taps or has_edges(row) for row in rows)
    if torch.is_grad_enabled() and has_taps and all(outcome.finite for outcome in outcomes):
        pairs = zip(rows, outcomes, strict=True)
        # Rows do not meet, so the gradient of their sum is each one's own.
        total = torch.stack([row.objective(own.value) for row, own in pairs if row.objective]).sum()
        if not total.requires_grad:
            raise CredmechError("Gradients need a readout that torch can differentiate.")
        gradients, *in_encoder = _gradients_of(total, passed.hooks)
        for number, outcome in zip(numbers, outcomes, strict=True):
            outcome.value, outcome.gradients = outcome.value.detach(), gradients[number]
            outcome.encoder_gradients = in_encoder[0][0] if in_encoder else []


def _gradients_of(total: Tensor, hooks: list[PassHooks]) -> list[list[list[Tensor]]]:
    """For each of a pass's hooks, the gradient at each segment's taps."""
    nudges = [nudge for each in hooks for nudge in each.nudges]
    found = iter(torch.autograd.grad(total, nudges, materialize_grads=True))
    return [each.gradients(list(islice(found, len(each.nudges)))) for each in hooks]


@contextmanager
def _gradients(hf: nn.Module, wanted: bool) -> Iterator[None]:
    """Gradients for activations only, or none."""
    with ExitStack() as stack, torch.set_grad_enabled(wanted):
        for weight in hf.parameters() if wanted else ():
            if weight.requires_grad:
                stack.callback(weight.requires_grad_)
                weight.requires_grad_(False)
        yield
