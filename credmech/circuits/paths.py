"""Path patching, as in Wang et al. (2023).

First find the stream that each receiver would read if one sender took its donor's value, and all
other heads and MLPs wrote what they did in the recipient. Then run the recipient with its receivers
reading that. Where the stream is a plain sum, the first step is one addition.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import torch
from jaxtyping import Float
from torch import Tensor

from credmech.arguments import Indices, as_flag
from credmech.circuits.admission import last_stream, tower_of
from credmech.circuits.receivers import Receiver, names_in, receivers_of
from credmech.edits import ops
from credmech.engine import Job, NoiseFloor, Placed, Row, Tap, answer_positions, require_model
from credmech.engine.hooks.wiring import Feed
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.patching.grid import Grid, Measured, Target, first_site
from credmech.patching.pairs import Pairs, run_grid
from credmech.patching.result import PatchResult
from credmech.positions import At, frozen
from credmech.prompts import Prompts
from credmech.readouts import Readout
from credmech.sites import Site

Stream = Float[Tensor, "position d_model"]
Sender = tuple[Site, int | None]
"""A site, and one of its heads if it has any."""

_SENDERS = ("z", "attn_out", "mlp_out")
_BYTES_AT_ONCE = 2**26
"""Of the streams that one pair's rows are fed."""


def patch_paths(
    model: Model,
    donors: Prompts,
    recipients: Prompts,
    readout: Readout,
    to: str | Iterable[str] = "logits",
    site: str = "z",
    at: At = "all",
    *,
    through_mlps: bool = False,
    layers: Indices = None,
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> PatchResult:
    """Give each head its donor's output on its direct way into `to`, and nowhere else.

    On that way, all other heads and MLPs pass on what they did in the recipient. The receivers,
    and what follows them, are computed anew. `transfer` is `[layer, head]`, and exactly 0 for a
    sender that comes after all receivers.

    Args:
        to: `"logits"`, or any MLPs such as `"m8"` and heads' inputs such as `"a9.h9<q>"`, `<k>` and
            `<v>`. They are patched together. Where heads share keys and values, only the named
            head sees the change.
        site: The senders: `"z"` for heads, or `"mlp_out"` or `"attn_out"` for a `[layer]`.
        at: The positions at which a sender takes its donor's value.
        through_mlps: Let MLPs respond on the way, as Wang et al. do.
        layers: The senders' layers; all by default.
        groups: The label that intervals are taken over.
    """
    require_model(model)
    pairs, names = Pairs.of(donors, recipients, readout, groups), names_in(to)
    if first_site(site).kind not in _SENDERS:
        raise CredmechError(f"A path starts at one of the sites {_SENDERS}, not at {site!r}.")
    at, reuse = frozen(at), as_flag(reuse, "reuse")
    through_mlps = as_flag(through_mlps, "through_mlps")
    if at == "each":
        raise CredmechError('patch_paths has no at="each". Name the positions, a call for each.')
    with model.anatomy.turn():
        tower = tower_of(model, "patch_paths")
        receivers, plain = receivers_of(model, tower, names), Grid.of(model, site, layers, 1)
        senders = [each for each in plain.sites if any(r.hears(each) for r in receivers)]
        if not senders:
            raise CredmechError(f"No sender at {site!r} comes before {', '.join(names)}.")
        between = range(min(s.layer for s in senders), min(receivers[-1].layer + 1, model.n_layers))
        for kind in ("attn_out", "mlp_out"):
            model.sites(kind, between)
        flows = [tower.flows[layer] for layer in between]
        is_sum = all(flow.is_sum and (flow.heads_add_up or not plain.unit) for flow in flows)
        paths = _Paths(
            model, receivers, between, through_mlps, reuse and is_sum and not through_mlps
        )
        grid = _PathGrid(plain.layers, plain.windows, plain.n_layers, unit=plain.unit, paths=paths)
        found = run_grid(model, pairs, readout, grid, at, reuse=reuse, batch_size=batch_size)
    return replace(found, selection=f"into {', '.join(names)}" + " through MLPs" * through_mlps)


@dataclass(frozen=True)
class _PathGrid(Grid):
    paths: "_Paths" = field(kw_only=True)

    def measure(self, targets: Sequence[Target]) -> Job[Measured]:
        shares = []
        for target in targets:
            shares.append((yield from self.paths.measure(self.sites, target)))
        return sum(shares[1:], shares[0])

    def show_scores(self, floor: NoiseFloor, targets: Sequence[Target], measured: Measured) -> None:
        readings = [target.reading for target in targets]
        floor.see(readings, measured.recipient[:1], lambda _: [each.row() for each in targets])

    def rows(self, by_position: bool) -> int:
        return super().rows(by_position) * len(self.paths.receivers)


@dataclass(frozen=True)
class _Paths:
    """`between` has the layers from the first sender to the last receiver."""

    model: Model
    receivers: list[Receiver]
    between: range
    through_mlps: bool
    by_addition: bool

    def measure(self, sites: list[Site], target: Target) -> Job[Measured]:
        """The cells of one of a recipient's sequences."""
        ranks = self._ranks(target)
        heads = {s: range(target.values[s].shape[1]) if s.spec.by_head else [None] for s in sites}
        senders = [(site, head) for site in sites for head in heads[site]]
        senders = [each for each in senders if ranks and self._hearing(each[0])]
        scores: dict[Sender, Tensor] = {}
        if senders:
            unpatched, way = yield from self._way(target, ranks, senders)
            size = 4 * len(way.span) * self.model.d_model * len(self.receivers)
            waiting = iter(senders)
            while some := list(islice(waiting, max(1, _BYTES_AT_ONCE // size))):
                if self.by_addition:
                    streams = self._added(way, some)
                else:
                    streams = yield from self._passed_on(way, some)
                outcomes = yield [target.row(list(self._feeds(way, each))) for each in streams]
                values = torch.stack([outcome.value for outcome in outcomes])
                scores |= zip(some, target.reading.total(values), strict=True)
        else:
            unpatched = (yield [target.row()])[0].value
        plain = target.reading.total(unpatched)
        cells = torch.full([len(sites), 1, max(map(len, heads.values())), 2], math.nan)
        for step, site in enumerate(sites):
            for head in heads[site]:
                cells[step, 0, head or 0] = scores.get((site, head), plain)
        return Measured(plain, cells)

    def _ranks(self, target: Target) -> list[int]:
        """Those of the patched positions from which anything can reach the readout."""
        ranks = list(range(len(target.positions)))
        if not any(each.moves_between_tokens(self.model.n_layers) for each in self.receivers):
            reads = answer_positions(target.prompt, target.reading.reply)
            if not (ranks := [rank for rank in ranks if target.positions[rank] in reads]):
                raise CredmechError(
                    f"The logits are read at the last token of {target.prompt.label}, and at= "
                    "leaves it out. No later head can bring anything there from these receivers: "
                    "patch into a head's <k> or <v>."
                )
        return [rank for rank in ranks if rank >= target.unchanged]

    def _hearing(self, sender: Site) -> list[Receiver]:
        return [receiver for receiver in self.receivers if receiver.hears(sender)]

    def _read_by(self, receiver: Receiver) -> list[Site]:
        """The sites whose sum a receiver reads."""
        if receiver.layer == self.model.n_layers:
            return [last_stream(self.model)]
        kinds = ["resid_pre", "attn_out"] if receiver.after_attention else ["resid_pre"]
        return [Site(kind, receiver.layer) for kind in kinds]

    def _way(
        self, target: Target, ranks: list[int], senders: list[Sender]
    ) -> Job[tuple[Tensor, "_Way"]]:
        """Run the recipient as it is."""
        positions = [target.positions[rank] for rank in ranks]
        span = range(positions[0], len(target.row().ids))
        if self.by_addition:
            written = [site for site, _ in senders]
        else:
            written = [Site(kind, n) for n in self.between for kind in ("attn_out", "mlp_out")]
        read = [site for receiver in self.receivers for site in self._read_by(receiver)]
        sites = list(dict.fromkeys([*written, *read]))
        (outcome,) = yield [target.row(taps=[Tap(site, span) for site in sites])]
        donor = {site: values[ranks] for site, values in target.values.items()}
        own = dict(zip(sites, outcome.taps, strict=True))
        return outcome.value, _Way(target, positions, span, donor, own)

    def _added(self, way: "_Way", senders: list[Sender]) -> list[dict[Receiver, Stream]]:
        """What each sender's receivers read, where the stream is a plain sum."""
        anatomy, changes = self.model.anatomy, {}
        for site in dict.fromkeys(site for site, _ in senders):
            change = way.donor[site] - way.own[site][way.places]
            if site.spec.by_head:
                with anatomy.undisturbed():
                    change = anatomy.decoder_tower.by_head(
                        site.layer, change, self.model.dtype
                    ).cpu()
            changes[site] = change
        own = {each: self._stream(each, way.own)[way.places] for each in self.receivers}
        return [
            {
                receiver: own[receiver] + changes[site][:, slice(None) if head is None else head]
                for receiver in self._hearing(site)
            }
            for site, head in senders
        ]

    def _passed_on(self, way: "_Way", senders: list[Sender]) -> Job[list[dict[Receiver, Stream]]]:
        """The same from the model itself, with all other branches held."""
        kinds = ("attn_out",) if self.through_mlps else ("attn_out", "mlp_out")
        held = [
            Placed(site, way.positions, ops.Replace(way.own[site][way.places]))
            for site in (Site(kind, layer) for layer in self.between for kind in kinds)
        ]
        rows = []
        for site, head in senders:
            sent = Placed(site, way.positions, ops.Replace(way.donor[site], head))
            branch = Site("mlp_out" if site.kind == "mlp_out" else "attn_out", site.layer)
            later = [edit for edit in held if edit.site.order > branch.order]
            read = dict.fromkeys(s for each in self._hearing(site) for s in self._read_by(each))
            taps = [Tap(each, way.positions) for each in read]
            rows.append(Row(way.target.prompt, way.target.reading.reply, [sent, *later], taps))
        found = []
        for (site, _), row, outcome in zip(senders, rows, (yield rows), strict=True):
            seen = {tap.site: rows for tap, rows in zip(row.taps, outcome.taps, strict=True)}
            found.append({each: self._stream(each, seen) for each in self._hearing(site)})
        return found

    def _stream(self, receiver: Receiver, seen: Mapping[Site, Stream]) -> Stream:
        return torch.stack([seen[site] for site in self._read_by(receiver)]).sum(0)

    def _feeds(self, way: "_Way", streams: Mapping[Receiver, Stream]) -> Iterator[Placed]:
        """At the span's other positions a receiver is held, and does not hear an earlier one."""
        for receiver, patched in streams.items():
            stream = self._stream(receiver, way.own).index_copy(0, way.places, patched)
            if receiver.layer == self.model.n_layers:
                yield Placed(last_stream(self.model), way.span, ops.Replace(stream))
            else:
                yield Placed(
                    Site("resid_pre", receiver.layer), way.span, Feed(stream, receiver.heads)
                )


@dataclass(frozen=True)
class _Way:
    """The `donor`'s values at the patched `positions`, and the recipient's `own` over the `span`
    from the first of those to its end.
    """

    target: Target
    positions: list[int]
    span: range
    donor: Mapping[Site, Tensor]
    own: Mapping[Site, Tensor]

    @property
    def places(self) -> Tensor:
        """Where the positions lie in the span."""
        return torch.tensor(self.positions) - self.span.start
