"""Edits for path patching and circuits: they change a head's or MLP's input, not the stream.

Such an edit is placed at `resid_pre` of its first layer, which tells the planner what it leaves
untouched. No two rows share one, so no shared KV cache holds a token that it has changed.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import einops
import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from credmech.edits.ops import Op
from credmech.engine.hooks.computed_hooks import SegmentEdits
from credmech.engine.hooks.weighted_sums import WeightedSums
from credmech.engine.layout import Layout
from credmech.engine.rows import Row
from credmech.model.hooks.torch_hooks import on_output
from credmech.model.sites.anatomy import Anatomy
from credmech.model.sites.feeding import (
    AttentionEntry,
    Entry,
    feed_each_head,
    feed_mlp,
    feed_some_heads,
)
from credmech.model.sites.graph import Graph
from credmech.model.sites.heads import ROLES
from credmech.sites import Site
from credmech.transfers import upload

Weights = Shaped[Tensor, "target source"]


class Wiring(Op):
    """`Wires` applies these, and no hook at their site does."""


@dataclass(frozen=True, eq=False, repr=False)
class Feed(Wiring):
    """Some `heads` of one layer read `streams`. Without any, its MLP does."""

    digest_tag = "Feed"

    streams: Float[Tensor, "position d_model"]
    heads: Bool[Tensor, "role head"] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Edges(Wiring):
    """Each target reads its corrupted stream + Σ weight × (source's output − corrupted output).

    `corrupted` has `z` and `mlp_out`, and the streams `resid_pre`, `resid_mid` (what the MLP
    reads) and the last `resid_post`. A row's objective is also differentiated for the `weights`.
    """

    digest_tag = "Edges"

    graph: Graph
    weights: Weights
    corrupted: Mapping[Site, Float[Tensor, "position *d"]]


def has_edges(row: Row) -> bool:
    """Whether a row is a run of a circuit."""
    return any(isinstance(edit.op, Edges) for edit in row.edits)


class Wires:
    """One pass's wiring. With gradients, `weights` has those of the segments in `with_edges`."""

    def __init__(self, layout: Layout, members: SegmentEdits) -> None:
        self.layout = layout
        self._feeds = [(n, edit) for n, edit in members if isinstance(edit.op, Feed)]
        self._edges = [(n, edit) for n, edit in members if isinstance(edit.op, Edges)]
        self.with_edges = [number for number, _ in self._edges]
        self.weights: Float[Tensor, "row target source"] | None = None

    def attach(self, stack: ExitStack, anatomy: Anatomy) -> None:
        """Hook the model until `stack` closes."""
        by_receiver: dict[tuple[int, bool], SegmentEdits] = {}
        for number, edit in self._feeds:
            assert isinstance(edit.op, Feed)
            by_receiver.setdefault((edit.site.layer, edit.op.heads is None), []).append(
                (number, edit)
            )
        for (layer, _), members in by_receiver.items():
            self._feed(stack, anatomy, layer, members)
        if self._edges:
            run = _CircuitRun(anatomy, self.layout, self._edges)
            run.attach(stack)
            self.weights = run.weights

    def _feed(self, stack: ExitStack, anatomy: Anatomy, layer: int, members: SegmentEdits) -> None:
        tokens = self.layout.select([(number, edit.positions) for number, edit in members]).flat
        feeds = [edit.op for _, edit in members if isinstance(edit.op, Feed)]
        streams, entries = (
            torch.cat([f.streams for f in feeds]),
            anatomy.decoder_tower.entries[layer],
        )
        chosen = [f.heads.expand(len(f.streams), -1, -1) for f in feeds if f.heads is not None]
        if chosen:
            assert isinstance(entries.some_heads, AttentionEntry)
            feed_some_heads(stack, entries.some_heads, tokens, streams, torch.cat(chosen))
        else:
            assert isinstance(entries.mlp, Entry)
            feed_mlp(stack, entries.mlp, tokens, lambda: streams)


class _CircuitRun:
    """The rows of a pass that have `Edges`, each padded to the most edited tokens."""

    def __init__(self, anatomy: Anatomy, layout: Layout, members: SegmentEdits) -> None:
        self.anatomy, self.lanes = anatomy, len(layout.ids)
        self.ops: Sequence[Edges] = [edit.op for _, edit in members if isinstance(edit.op, Edges)]
        self.graph, device = self.ops[0].graph, anatomy.device
        where = layout.select([(number, edit.positions) for number, edit in members])
        self.tokens = where.flat
        self.padded = pad_sequence(list(where.flat.split(where.counts)), batch_first=True)
        is_real = torch.arange(self.padded.shape[1]) < torch.tensor(where.counts)[:, None]
        self.real = slice(None) if is_real.all() else is_real.flatten().nonzero()[:, 0].to(device)
        self.weights = torch.stack([op.weights for op in self.ops]).to(device, torch.float32)
        self.weights.requires_grad_(torch.is_grad_enabled())
        size = self.padded.shape[1] * anatomy.config.hidden_size
        self.sums = WeightedSums(len(members), len(self.graph.sources), size, device)

    def attach(self, stack: ExitStack) -> None:
        def source(site: Site, first: int) -> None:
            self.anatomy.on_tokens(stack, site, partial(self._write, site, first), [self.lanes])

        # The hooks lie in cycles, which would keep the buffers until the next collection.
        stack.callback(delattr, self, "sums")
        source(Site("resid_pre", 0), 0)
        for layer, entries in enumerate(self.anatomy.decoder_tower.entries):
            assert isinstance(entries.each_head, AttentionEntry) and isinstance(entries.mlp, Entry)
            source(Site("z", layer), self.graph.head_sources(layer).start)
            source(Site("mlp_out", layer), self.graph.head_sources(layer).stop)
            feed_each_head(stack, entries.each_head, self.tokens, partial(self._for_heads, layer))
            feed_mlp(stack, entries.mlp, self.tokens, partial(self._for_mlp, layer))
        on_output(stack, self.anatomy.blocks[-1], self._for_logits, first=True)

    def _corrupted(self, site: Site, like: Tensor) -> Float[Tensor, "row position *d"]:
        values = [op.corrupted[site] for op in self.ops]
        return upload(pad_sequence(values, batch_first=True), like.device)

    def _write(self, site: Site, first: int, value: Tensor) -> Tensor:
        output = value.flatten(0, 1)[upload(self.padded, value.device)].float()
        change = (output - self._corrupted(site, output)).flatten(0, 1)
        if site.kind == "z":
            change = self.anatomy.decoder_tower.by_head(site.layer, change, value.dtype)
        by_source = change.reshape(*self.padded.shape, -1, change.shape[-1])
        self.sums.write(first, einops.rearrange(by_source, "row p source d -> row source (p d)"))
        return value

    def _read(self, site: Site, start: int, stop: int) -> Float[Tensor, "target n d_model"]:
        mixed = self.sums.read(self.weights[:, start:stop, : self.graph.n_before[start]])
        streams = mixed.add_(self._corrupted(site, mixed).flatten(1)[:, None])
        by_token = "row target (p d) -> target (row p) d"
        return einops.rearrange(streams, by_token, p=self.padded.shape[1])[:, self.real]

    def _for_heads(self, layer: int) -> Float[Tensor, "role head n d_model"]:
        targets = self.graph.head_targets(layer)
        streams = self._read(Site("resid_pre", layer), targets.start, targets.stop)
        return streams.unflatten(0, (len(ROLES), -1))

    def _for_mlp(self, layer: int) -> Float[Tensor, "n d_model"]:
        target = self.graph.head_targets(layer).stop
        return self._read(Site("resid_mid", layer), target, target + 1)[0]

    def _for_logits(self, block_output: Tensor) -> Tensor:
        last, count = Site("resid_post", len(self.graph.heads) - 1), len(self.graph.targets)
        streams = self._read(last, count - 1, count)[0].to(block_output)
        return (
            block_output.flatten(0, 1)
            .index_copy(0, upload(self.tokens, block_output.device), streams)
            .view_as(block_output)
        )
