"""Path patching, as in Wang et al. (2023).

First find the stream that each receiver would read if one sender took its donor's value, and all
other heads and MLPs were frozen. Then run the recipient with the receivers reading that stream.
Where the stream is a plain sum, the first step is one addition.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.arguments import Indices, as_flag
from credmech.circuits.admission import decoder_of, final_stream
from credmech.circuits.receivers import Receiver, receiver_names, receivers_of
from credmech.edits import ops
from credmech.engine import Job, NoiseFloor, PlacedEdit, Row, Tap, require_model
from credmech.engine.hooks.wiring import Feed
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.patching.grid import GridScores, PatchGrid, PatchTarget, first_site
from credmech.patching.pairs import Pairs, run_grid
from credmech.patching.result import PatchResult
from credmech.positions import At, as_at
from credmech.prompts import Prompts
from credmech.readouts import Readout
from credmech.sites import Site
from credmech.transfers import CPU, move_together

ReceiverInput = Float[Tensor, "position d_model"]
Sender = tuple[Site, int | None]
"""A site, with the index of a head if the site has heads."""

_SENDERS = ("z", "attn_out", "mlp_out")
_BYTES_AT_ONCE = 2**26
"""Bounds the memory of the receivers' inputs for one pair."""


def patch_paths(
    model: Model,
    donors: Prompts,
    recipients: Prompts,
    readout: Readout,
    receivers: str | Iterable[str] = "logits",
    site: str = "z",
    at: At = "all",
    *,
    through_mlps: bool = False,
    layers: Indices = None,
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> PatchResult:
    """Patch each head's output from the donor along its direct path to the `receivers` only.

    All other heads and MLPs on the way are frozen at their outputs in the recipient. The receivers,
    and what follows them, are recomputed. `transfer` is `[layer, head]`, and exactly 0 for a
    sender that comes after all receivers.

    Args:
        receivers: `"logits"`, or any MLPs such as `"m8"` and heads' inputs such as `"a9.h9<q>"`,
            `<k>` and `<v>`. They are patched together. Where heads share keys and values, only
            the named head sees the change.
        site: The senders: `"z"` for heads, or `"mlp_out"` or `"attn_out"` for a `[layer]`.
        at: The positions at which a sender takes its donor's value.
        through_mlps: Recompute the MLPs on the way, as Wang et al. do.
        layers: The senders' layers; all by default.
        groups: The label that intervals are taken over.
    """
    require_model(model)
    pairs, names = Pairs.of(donors, recipients, readout, groups), receiver_names(receivers)
    if first_site(site).kind not in _SENDERS:
        raise CredmechError(f"A path starts at one of the sites {_SENDERS}, not at {site!r}.")
    at, reuse = as_at(at), as_flag(reuse, "reuse")
    through_mlps = as_flag(through_mlps, "through_mlps")
    if at == "each":
        raise CredmechError('patch_paths has no at="each". Name the positions, a call for each.')
    with model.anatomy.locked():
        tower = decoder_of(model, "patch_paths")
        ends, cells = receivers_of(model, tower, names), PatchGrid.of(model, site, layers, 1)
        senders = [sender for sender in cells.sites if ends[-1].comes_after(sender)]
        if not senders:
            raise CredmechError(f"No sender at {site!r} comes before {', '.join(names)}.")
        between = range(min(s.layer for s in senders), min(ends[-1].layer + 1, model.n_layers))
        for kind in ("attn_out", "mlp_out"):
            model.sites(kind, between)  # Raises if a layer lacks the site.
        flows = [tower.flows[layer] for layer in between]
        is_sum = all(flow.is_sum and (flow.heads_add_up or not cells.unit) for flow in flows)
        by_addition = reuse and is_sum and not through_mlps
        paths = _PathPatcher(model, ends, between, through_mlps, by_addition)
        grid = _PathGrid(cells.layers, cells.windows, cells.n_layers, unit=cells.unit, paths=paths)
        result = run_grid(model, pairs, readout, grid, at, reuse=reuse, batch_size=batch_size)
    suffix = " through MLPs" if through_mlps else ""
    return replace(result, selection=f"into {', '.join(names)}{suffix}")


@dataclass(frozen=True)
class _PathGrid(PatchGrid):
    paths: "_PathPatcher" = field(kw_only=True)

    def measure(self, targets: Sequence[PatchTarget], floor: NoiseFloor) -> Job[GridScores]:
        by_sequence = []
        for target in targets:
            by_sequence.append((yield from self.paths.measure(self.sites, target)))
        return sum(by_sequence[1:], by_sequence[0])

    def tap(self, site: Site, positions: Sequence[int]) -> Tap:
        return Tap(site, positions)

    def update_noise_floor(
        self, floor: NoiseFloor, targets: Sequence[PatchTarget], measured: GridScores
    ) -> None:
        readings = [target.reading for target in targets]
        floor.add_scores(
            readings, measured.recipient[:1], lambda _: [target.row() for target in targets]
        )

    def rows_per_prompt(self, by_position: bool) -> int:
        return super().rows_per_prompt(by_position) * len(self.paths.receivers)


@dataclass(frozen=True)
class _PathPatcher:
    """Scores each sender's path. `between` spans the first sender and the last receiver."""

    model: Model
    receivers: list[Receiver]
    between: range
    through_mlps: bool
    by_addition: bool

    def measure(self, sites: list[Site], target: PatchTarget) -> Job[GridScores]:
        """Score every sender for one of a recipient's sequences."""
        indices = self._effective_indices(target)
        heads = {s: range(target.values[s].shape[1]) if s.spec.by_head else [None] for s in sites}
        live = [site for site in sites if indices and self._downstream(site)]
        senders = [(site, head) for site in live for head in heads[site]]
        scores: dict[Sender, Tensor] = {}
        if senders:
            unpatched, run = yield from self._run_recipient(target, indices, senders)
            size = 4 * len(run.span) * self.model.d_model * len(self.receivers)
            waiting = iter(senders)
            while batch := list(islice(waiting, max(1, _BYTES_AT_ONCE // size))):
                if self.by_addition:
                    streams = self._inputs_by_addition(run, batch)
                else:
                    streams = yield from self._inputs_by_forward(run, batch)
                outcomes = yield [target.row(list(self._receiver_edits(run, x))) for x in streams]
                values = torch.stack([outcome.value for outcome in outcomes])
                scores |= zip(batch, target.reading.total(values), strict=True)
        else:
            unpatched = (yield [target.row()])[0].value
        baseline = target.reading.total(unpatched)
        cells = torch.full([len(sites), 1, max(map(len, heads.values())), 2], math.nan)
        for step, site in enumerate(sites):
            for head in heads[site]:
                cells[step, 0, head or 0] = scores.get((site, head), baseline)
        return GridScores(baseline, cells)

    def _effective_indices(self, target: PatchTarget) -> list[int]:
        """The indices of the patched positions that can affect the readout."""
        indices = list(range(len(target.positions)))
        if not any(end.moves_between_tokens(self.model.n_layers) for end in self.receivers):
            reads = target.row().reads
            if not (indices := [index for index in indices if target.positions[index] in reads]):
                raise CredmechError(
                    f"The logits are read at the last token of {target.prompt.label}, and at= "
                    "leaves it out. No later head can bring anything there from these receivers: "
                    "patch into a head's <k> or <v>."
                )
        return [index for index in indices if index >= target.unchanged]

    def _downstream(self, sender: Site) -> list[Receiver]:
        return [receiver for receiver in self.receivers if receiver.comes_after(sender)]

    def _input_sites(self, receiver: Receiver) -> list[Site]:
        """The sites whose sum a receiver reads."""
        if receiver.layer == self.model.n_layers:
            return [final_stream(self.model)]
        kinds = ["resid_pre", "attn_out"] if receiver.after_attention else ["resid_pre"]
        return [Site(kind, receiver.layer) for kind in kinds]

    def _run_recipient(
        self, target: PatchTarget, indices: list[int], senders: list[Sender]
    ) -> Job[tuple[Tensor, "_RecipientRun"]]:
        """Run the recipient unpatched. Returns its readout, and the activations that paths need."""
        positions = [target.positions[rank] for rank in indices]
        span = range(positions[0], len(target.row().ids))
        if self.by_addition:
            written = [site for site, _ in senders]
        else:
            written = [Site(kind, n) for n in self.between for kind in ("attn_out", "mlp_out")]
        read = [site for receiver in self.receivers for site in self._input_sites(receiver)]
        sites = list(dict.fromkeys([*written, *read]))
        (outcome,) = yield [target.row(taps=[Tap(site, span) for site in sites])]
        donor = {site: values[indices] for site, values in target.values.items()}
        recipient = dict(zip(sites, outcome.taps, strict=True))
        return outcome.value, _RecipientRun(target, positions, span, donor, recipient)

    def _inputs_by_addition(
        self, run: "_RecipientRun", senders: list[Sender]
    ) -> list[dict[Receiver, ReceiverInput]]:
        """Each sender's receivers' inputs, where the stream is a plain sum of its parts."""
        sites = list(dict.fromkeys(site for site, _ in senders))
        by_site = [run.donor[site] - run.recipient[site][run.offsets] for site in sites]
        if sites[0].spec.by_head:
            anatomy, dtype = self.model.anatomy, self.model.dtype
            pairs = zip(sites, move_together(by_site, self.model.device), strict=True)
            with anatomy.without_user_hooks():
                by_site = [anatomy.decoder_tower.by_head(s.layer, z, dtype) for s, z in pairs]
        changes = dict(zip(sites, move_together(by_site, CPU), strict=True))
        unpatched = {end: self._input_of(end, run.recipient)[run.offsets] for end in self.receivers}
        return [
            {
                receiver: unpatched[receiver]
                + changes[site][:, slice(None) if head is None else head]
                for receiver in self._downstream(site)
            }
            for site, head in senders
        ]

    def _inputs_by_forward(
        self, run: "_RecipientRun", senders: list[Sender]
    ) -> Job[list[dict[Receiver, ReceiverInput]]]:
        """Each sender's receivers' inputs, from a forward pass with the other branches frozen."""
        kinds = ("attn_out",) if self.through_mlps else ("attn_out", "mlp_out")
        frozen_outputs = [
            PlacedEdit(site, run.positions, ops.Replace(run.recipient[site][run.offsets]))
            for site in (Site(kind, layer) for layer in self.between for kind in kinds)
        ]
        rows = []
        for site, head in senders:
            sent = PlacedEdit(site, run.positions, ops.Replace(run.donor[site], head))
            branch = Site("mlp_out" if site.kind == "mlp_out" else "attn_out", site.layer)
            later = [edit for edit in frozen_outputs if edit.site.order > branch.order]
            read = dict.fromkeys(
                s for end in self._downstream(site) for s in self._input_sites(end)
            )
            taps = [Tap(tapped, run.positions) for tapped in read]
            rows.append(Row(run.target.prompt, run.target.reading.reply, [sent, *later], taps))
        inputs = []
        for (site, _), row, outcome in zip(senders, rows, (yield rows), strict=True):
            activations = dict(zip([tap.site for tap in row.taps], outcome.taps, strict=True))
            inputs.append({end: self._input_of(end, activations) for end in self._downstream(site)})
        return inputs

    def _input_of(self, receiver: Receiver, activations: Mapping[Site, Tensor]) -> ReceiverInput:
        return torch.stack([activations[site] for site in self._input_sites(receiver)]).sum(0)

    def _receiver_edits(
        self, run: "_RecipientRun", streams: Mapping[Receiver, ReceiverInput]
    ) -> Iterator[PlacedEdit]:
        """Edits that replace each receiver's input over the whole span.

        Unpatched positions get their original input, so that one receiver cannot affect another.
        """
        for receiver, patched in streams.items():
            stream = self._input_of(receiver, run.recipient).index_copy(0, run.offsets, patched)
            if receiver.layer == self.model.n_layers:
                yield PlacedEdit(final_stream(self.model), run.span, ops.Replace(stream))
            else:
                yield PlacedEdit(
                    Site("resid_pre", receiver.layer), run.span, Feed(stream, receiver.heads)
                )


@dataclass(frozen=True)
class _RecipientRun:
    """The `donor`'s activations at the patched `positions`, and the `recipient`'s over the `span`
    from the first of those to the end of the sequence.
    """

    target: PatchTarget
    positions: list[int]
    span: range
    donor: Mapping[Site, Tensor]
    recipient: Mapping[Site, Tensor]

    @property
    def offsets(self) -> Tensor:
        """The positions, counted from the start of the span."""
        return torch.tensor(self.positions) - self.span.start
