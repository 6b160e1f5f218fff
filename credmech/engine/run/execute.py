"""Run a plan, pass by pass. What a pass keeps is dropped after the last one that needs it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice

import torch
from jaxtyping import Float
from torch import Tensor, nn

from credmech.edits.ops import Replace
from credmech.engine.hooks.pass_hooks import PassHooks
from credmech.engine.hooks.wiring import has_edges
from credmech.engine.layout import Layout, Segment
from credmech.engine.plan.passes import Pass, Piece, Plan, Role
from credmech.engine.rows import PlacedEdit, Row, RowOutcome, Watched, all_finite
from credmech.engine.run.decode import decode
from credmech.engine.run.forward import Forward, ModelError, PassOutput, in_the_model
from credmech.engine.run.kv_cache import KVCache
from credmech.engine.run.logits import needed_columns, read_logits
from credmech.engine.shortcuts import Shortcut, ShortcutError, Use
from credmech.errors import CredmechError
from credmech.model.head import fp32_copy_kept
from credmech.model.hooks.walk import all_weights
from credmech.sites import Site

_STEPS_FOR_A_COPY = 6
"""A copy of the head in fp32 costs about as much as converting it in pieces this many times."""


@dataclass(frozen=True)
class _KeptPass:
    """What later passes need from a finished one."""

    layout: Layout
    kv: KVCache | None
    outputs: dict[Site, Tensor]

    def streams(self, pieces: Sequence[Piece], layer: int) -> Float[Tensor, "token d_model"]:
        """A block's output at the pieces' tokens, from the lanes of their bases."""
        members = [(piece.stream_lane or 0, range(piece.begin, piece.end)) for piece in pieces]
        return self.layout.select(members).of(self.outputs[Site("resid_post", layer)])

    def watched_before(self, piece: Piece) -> Watched:
        """What monitors read at the tokens that a piece takes from this pass's KV cache."""
        watched = self.layout.segments[piece.kv_lane or 0].watched
        return {
            watch: {position: value for position, value in values.items() if position < piece.begin}
            for watch, values in watched.items()
        }

    def with_base_streams(
        self, segments: dict[Piece, Segment], start: int
    ) -> Iterator[tuple[Piece, Segment]]:
        """In a pass that starts lower than it needs, a segment gets its base's stream where it
        would have started, so that all below its edits is rounded as in the base.
        """
        for layer in sorted({piece.first_layer for piece in segments} - {start}):
            pieces = [piece for piece in segments if piece.first_layer == layer]
            streams = self.streams(pieces, layer - 1).split(list(map(len, pieces)))
            for piece, stream in zip(pieces, streams, strict=True):
                site, tokens = Site("resid_post", layer - 1), range(piece.begin, piece.end)
                edits = [PlacedEdit(site, tokens, Replace(stream)), *segments[piece].edits]
                yield piece, replace(segments[piece], edits=edits)


def execute(plan: Plan, rows: Sequence[Row], forward: Forward) -> list[RowOutcome]:
    """Each row's outcome."""
    outcomes = [RowOutcome(len(row.ids)) for row in rows]
    last_needed = {
        parent: number
        for number, pass_ in enumerate(plan.passes)
        for parent in (pass_.kv_from, pass_.stream_from)
    }
    kept: dict[int, _KeptPass] = {}
    for number, (pass_, uses) in enumerate(zip(plan.passes, plan.uses(), strict=True)):
        end = pass_.last_site.layer + 1 if pass_.last_site else forward.model.n_layers
        for piece, piece_uses in zip(pass_.pieces, uses, strict=True):
            if piece.role is Role.ROW:
                outcomes[piece.row].uses = piece_uses
                outcomes[piece.row].depth = end - piece.first_layer
        with blaming(pass_, uses, rows):
            kept[number] = run_pass(plan, pass_, rows, outcomes, kept, forward)
        kept = {parent: kept[parent] for parent in kept if last_needed.get(parent, 0) > number}
    return outcomes


@contextmanager
def blaming(pass_: Pass, uses: Sequence[set[Use]], rows: Sequence[Row]) -> Iterator[None]:
    """Blame the model's own errors in a pass on the shortcuts that its pieces take."""
    try:
        yield
    except ModelError as error:
        suspects = {use.shortcut for piece_uses in uses for use in piece_uses}
        if pass_.keeps_kv:
            suspects |= {Shortcut.PREFIX, Shortcut.KV_CACHE}
        lengths = [len(rows[piece.row].ids) for piece in pass_.pieces]
        raise ShortcutError(str(error), suspects, lengths) from error.__cause__


def run_pass(
    plan: Plan,
    pass_: Pass,
    rows: Sequence[Row],
    outcomes: Sequence[RowOutcome],
    kept: dict[int, _KeptPass],
    forward: Forward,
) -> _KeptPass:
    """Run one pass after those that are `kept`, and fill in its rows' outcomes."""
    segments = {piece: segment_of(piece, rows[piece.row]) for piece in pass_.pieces}
    for piece, segment in segments.items():
        if pass_.kv_from is not None:
            segment.watched.update(kept[pass_.kv_from].watched_before(piece))
        if piece.role is Role.ROW:
            outcomes[piece.row].watched = segment.watched
    if forward.rounds_alike and pass_.stream_from is not None:
        segments |= list(kept[pass_.stream_from].with_base_streams(segments, pass_.first_layer))
    lanes = [[segments[piece] for piece in lane] for lane in pass_.lanes]
    layout = forward.lay_out(lanes, pass_.keeps_kv)
    kv = below = None
    if pass_.kv_from is not None and (parent := kept[pass_.kv_from].kv):
        origins, begins = zip(*((p.kv_lane or 0, p.begin) for p in pass_.pieces), strict=True)
        slack, n_unseen = parent.slack(origins, begins), parent.n_unseen(origins, begins)
        slack += layout.width if pass_.keeps_kv else 0  # A later pass may start within this one.
        with in_the_model():
            kv = parent.take([lane[0].kv_lane or 0 for lane in pass_.lanes], slack, n_unseen)
    if pass_.stream_from is not None and (layer := pass_.first_layer):
        below = (layer, layout.spread(kept[pass_.stream_from].streams(pass_.pieces, layer - 1)))
    row_of_segment = {
        n: piece.row for n, piece in enumerate(pass_.pieces) if piece.role is Role.ROW
    }
    pass_rows, pass_outcomes = (
        [rows[i] for i in row_of_segment.values()],
        [outcomes[i] for i in row_of_segment.values()],
    )
    for number, index in row_of_segment.items() if kv and pass_.keeps_kv else ():
        outcomes[index].gap = layout.places[number][1]
    with activation_gradients(forward.model.hf, any(row.objective for row in pass_rows)):
        pass_output = forward(
            layout,
            kv,
            packed=plan.is_packed(pass_),
            reads_only=pass_.reads_only,
            distinct=pass_.distinct,
            below=below,
            keep=[Site("resid_post", layer) for layer in pass_.keeps_layers],
            last_site=pass_.last_site,
            columns=needed_columns(forward.model.anatomy, (r.reduce for r in pass_rows if r.reads)),
        )
        if pass_rows and pass_rows[0].decoding:
            is_long = pass_rows[0].decoding.max_new_tokens > _STEPS_FOR_A_COPY
            room = 4 * forward.logit_bytes if is_long else 0
            with fp32_copy_kept(forward.model.anatomy.head, room):
                decode(forward, pass_output, pass_rows, pass_outcomes, plan.least_saving)
        else:
            collect(pass_output, list(row_of_segment), pass_rows, pass_outcomes)
    return _KeptPass(layout, pass_output.kv, pass_output.hooks[0].kept)


def segment_of(piece: Piece, row: Row) -> Segment:
    """A piece's tokens, with those of its row's edits, taps and reads that its role takes."""
    ids = row.ids[piece.begin : piece.end]
    if piece.role is Role.ROW:
        return Segment(
            row.prompt, ids, piece.begin, row.edits, row.taps, row.reads, row.encoder_taps
        )
    return Segment(row.prompt, ids, piece.begin, row.edits if piece.role is Role.PREFIX else ())


def collect(
    pass_output: PassOutput, numbers: list[int], rows: list[Row], outcomes: list[RowOutcome]
) -> None:
    """Fill in the outcomes of the segments with these numbers."""
    taps, *in_encoder = (hooks.taps() for hooks in pass_output.hooks)
    surely_finite = pass_output.hooks[0].surely_finite
    for number, row, outcome in zip(numbers, rows, outcomes, strict=True):
        outcome.taps, outcome.encoder_taps = taps[number], in_encoder[0][0] if in_encoder else []
        outcome.finite = surely_finite or all_finite(row.taps, outcome.taps)
    outcome_of = dict(zip(numbers, outcomes, strict=True))
    for number, edit in pass_output.hooks[0].idle_edits():
        if number in outcome_of:
            outcome_of[number].idle_edits.append(edit)
    read_logits(pass_output.logits, rows, outcomes)
    # With an objective and no taps, a row's value keeps its graph for the caller.
    has_taps = any(row.taps or row.encoder_taps or has_edges(row) for row in rows)
    if torch.is_grad_enabled() and has_taps and all(outcome.finite for outcome in outcomes):
        pairs = zip(rows, outcomes, strict=True)
        # Rows do not interact, so the gradient of their sum is each one's own.
        total = torch.stack(
            [row.objective(outcome.value) for row, outcome in pairs if row.objective]
        ).sum()
        if not total.requires_grad:
            raise CredmechError("Gradients need a readout that torch can differentiate.")
        gradients, *in_encoder = _gradients_of(total, pass_output.hooks)
        for number, outcome in zip(numbers, outcomes, strict=True):
            outcome.value, outcome.gradients = outcome.value.detach(), gradients[number]
            outcome.encoder_gradients = in_encoder[0][0] if in_encoder else []


def _gradients_of(total: Tensor, hooks: list[PassHooks]) -> list[list[list[Tensor]]]:
    """For each of a pass's hooks, the gradient at each segment's taps."""
    leaves = [leaf for pass_hooks in hooks for leaf in pass_hooks.grad_leaves]
    gradients = iter(torch.autograd.grad(total, leaves, materialize_grads=True))
    return [
        pass_hooks.gradients(list(islice(gradients, len(pass_hooks.grad_leaves))))
        for pass_hooks in hooks
    ]


@contextmanager
def activation_gradients(hf: nn.Module, wanted: bool) -> Iterator[None]:
    """Gradients for activations only, or none."""
    with ExitStack() as stack, torch.set_grad_enabled(wanted):
        for weight in all_weights(hf) if wanted else ():
            if weight.requires_grad:
                stack.callback(weight.requires_grad_)
                weight.requires_grad_(False)
        yield
