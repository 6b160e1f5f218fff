"""The cells of a patching grid, and the rows that measure them for one prompt."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from credmech.arguments import Indices, as_whole
from credmech.edits import ops
from credmech.edits.selection import Selection
from credmech.engine import Job, NoiseFloor, Placed, Row, Shortcut, Tap, reading_row
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.patching.axes import PositionAxis
from credmech.patching.result import PatchResult
from credmech.positions import At, parts_of
from credmech.readouts.readings import Reading
from credmech.sites import Site

Method = Literal["exact", "gradient"]
Cell = tuple[int, int, int]
"""The steps along the axes of layers, groups of positions, and heads or neurons."""

_STEPS_AN_AXIS = 16
"""A guess at the length of an axis of positions or heads, by which windows are sized."""


@dataclass(frozen=True)
class Grid:
    """Which sites are patched together at each step of the layer axis, and how.

    Args:
        n_layers: Of the decoder, or of the image encoder for its sites.
        selection: Heads or neurons that are patched together, in place of an axis of heads.
        unit: "head" or "neuron", if the grid has an axis of those.
    """

    layers: list[int]
    windows: list[list[Site]]
    n_layers: int
    method: Method = "exact"
    selection: Selection | None = None
    unit: str | None = None

    @classmethod
    def of(
        cls,
        model: Model,
        site: str,
        layers: Indices,
        window: int,
        method: Method = "exact",
        heads: Indices | Literal["each"] = None,
        neurons: Indices | Literal["each"] = None,
    ) -> "Grid":
        """A window is centred on its layer, and cut short at the decoder's or encoder's ends."""
        first, window = first_site(site), as_whole(window, "window", 1)
        if method not in ("exact", "gradient") or (method == "gradient" and window != 1):
            raise CredmechError('method is "exact", or "gradient" with a window of 1.')
        each_head, each_neuron = (isinstance(x, str) and x == "each" for x in (heads, neurons))
        chosen: tuple[Any, Any] = 0 if each_head else heads, 0 if each_neuron else neurons
        selection = Selection.at(first, *chosen)
        selection = None if each_head or each_neuron else selection
        by_head = first.spec.by_head and (heads is None or each_head)
        unit = "neuron" if each_neuron else "head" if by_head else None
        centres = model.sites(site, layers)
        if window > 1 and unit:
            raise CredmechError("window is 1 for heads or neurons, which differ by layer.")
        if window > 1 and not first.in_block:
            raise CredmechError(f"{first.kind} lies in no layer, so it has no window.")
        reach = [window_around(centre.layer, window) for centre in centres]
        n_layers = model.anatomy.depth(first)
        windows = [
            [Site(first.kind, layer) for layer in range(n_layers) if layer in r] for r in reach
        ]
        grid = cls([c.layer for c in centres], windows, n_layers, method, selection, unit)
        model.sites(grid.sites)
        return grid

    @property
    def sites(self) -> list[Site]:
        return list(dict.fromkeys(site for window in self.windows for site in window))

    def measure(self, targets: Sequence["Target"]) -> Job["Measured"]:
        """The cells of one recipient's sequences."""
        return (run_exact if self.method == "exact" else estimate)(self, targets)

    def show_scores(
        self, floor: NoiseFloor, targets: Sequence["Target"], measured: "Measured"
    ) -> None:
        """Show one recipient's scores to the noise floor: its own, and then its cells'."""
        is_cell = ~measured.cells[..., 0].isnan()

        def rows_of(place: int) -> list[Row]:
            layer, group, head = is_cell.nonzero()[place - 1].tolist()
            both = zip(targets, _cells(self, targets), strict=True)
            return [target.row(own[layer, group, head] if place else ()) for target, own in both]

        scores = torch.cat([measured.recipient[:1], measured.cells[..., 0][is_cell]])
        floor.see([target.reading for target in targets], scores, rows_of)

    def rows(self, by_position: bool) -> int:
        """About how many rows one prompt takes."""
        return len(self.layers) * (_STEPS_AN_AXIS if by_position or self.unit else 1)


@dataclass(frozen=True)
class Target:
    """One sequence of a recipient, and what to write into it.

    `values[site]` has a row for each of `positions`. `groups` holds, for each step of the position
    axis, the ranks within `positions` that are patched together. The first `unchanged` positions
    get the values that they have already, provided that they do not see later tokens.

    Args:
        edits: In force in every cell, before its patch, and without one.
        is_zero: Write zeros, of any width. `values` then only tell the number of heads.
    """

    prompt: Encoded
    reading: Reading
    positions: Sequence[int]
    values: Mapping[Site, Float[Tensor, "position *d"]]
    groups: Sequence[Sequence[int]]
    edits: Sequence[Placed] = ()
    unchanged: int = 0
    is_zero: bool = False

    def row(self, patch: Sequence[Placed] = (), taps: Sequence[Tap] = ()) -> Row:
        return reading_row(self.prompt, self.reading, [*self.edits, *patch], taps)


@dataclass(frozen=True)
class Measured:
    """The (score, mass) of one recipient and its cells. A missing head's is NaN."""

    recipient: Float[Tensor, "2"]
    cells: Float[Tensor, "layer group head 2"]

    def __add__(self, other: "Measured") -> "Measured":
        return Measured(self.recipient + other.recipient, self.cells + other.cells)


def window_around(layer: int, window: int) -> range:
    """So many layers, centred on one. An even number reaches one further up."""
    return range(layer - (window - 1) // 2, layer + window // 2 + 1)


def first_site(site: str) -> Site:
    """The site of a full name, or a kind's site in layer 0."""
    if not isinstance(site, str | Site):
        raise CredmechError('Patch one kind of site at a time, such as site="resid_post".')
    return Site.parse(site) if Site.is_name(site) else Site.of(site, 0)


def is_each(at: At, within: At) -> bool:
    """Whether the positions of `within` are patched one at a time. Both are frozen."""
    if at != "each" and within != "all":
        raise CredmechError('within= goes with at="each".')
    return at == "each"


def require_reply(readings: Sequence[Reading], at: At) -> None:
    """Raise if `at` names only a reply's tokens, and an answer has none to read back."""
    if parts_of(at) == ("generated",) and not all(reading.reply for reading in readings):
        raise CredmechError(
            'at="generated" has nothing to patch for an answer of one token: the prompt\'s last '
            "token decides it."
        )


def run_exact(grid: Grid, targets: Sequence[Target]) -> Job[Measured]:
    """Run every cell of one recipient's sequences, beside the unpatched ones."""
    cells = _cells(grid, targets)
    rows = [
        target.row(edits)
        for target, own in zip(targets, cells, strict=True)
        for edits in [[], *filter(None, own.values())]
    ]
    outcomes = yield rows
    # Rows that went on from a prefix were checked: that shows that it does not see later tokens.
    is_causal = any(Shortcut.PREFIX in outcome.shortcuts for outcome in outcomes)
    if not is_causal and any(target.unchanged for target in targets):
        return (yield from run_exact(grid, [replace(target, unchanged=0) for target in targets]))
    values, shares = (outcome.value for outcome in outcomes), []
    for target, own in zip(targets, cells, strict=True):
        plain = next(values)
        patched = [next(values) if edits else plain for edits in own.values()]
        totals = target.reading.total(torch.stack([plain, *patched]))
        steps = torch.tensor(list(own))
        filled = torch.full([*(steps.amax(0) + 1).tolist(), 2], math.nan)
        filled[tuple(steps.T)] = totals[1:]
        shares.append(Measured(totals[0], filled))
    return sum(shares[1:], shares[0])


def estimate(grid: Grid, targets: Sequence[Target]) -> Job[Measured]:
    """Take each cell's effect to first order: (new − old activation) · gradient of the score."""
    rows = []
    for target in targets:
        taps = [Tap(site, target.positions) for site in grid.sites]
        rows.append(replace(target.row(taps=taps), objective=target.reading.score))
    outcomes = yield rows
    shares = []
    for target, outcome in zip(targets, outcomes, strict=True):
        layers = []
        for site, own, gradient in zip(grid.sites, outcome.taps, outcome.gradients, strict=True):
            products = _change(target, site, own) * gradient
            products = grid.selection.read(products) if grid.selection else products
            by_head = products.reshape(len(own), products.shape[1] if grid.unit else 1, -1).sum(-1)
            layers.append(torch.stack([by_head[list(group)].sum(0) for group in target.groups]))
        heads = max(layer.shape[1] for layer in layers)
        padded = [functional.pad(x, (0, heads - x.shape[1]), value=math.nan) for x in layers]
        plain = target.reading.total(outcome.value)
        scores = plain[0] + torch.stack(padded)
        shares.append(Measured(plain, torch.stack([scores, scores * math.nan], -1)))
    return sum(shares[1:], shares[0])


def result_of(
    grid: Grid,
    donor: Float[Tensor, " pair"],
    measured: Sequence[Measured],
    axis: PositionAxis | None,
    **notes: Any,
) -> PatchResult:
    """The finished grid."""
    cells = torch.stack([each.cells for each in measured])
    recipient = torch.stack([each.recipient[0] for each in measured])
    axes = {"layer": grid.layers}
    if axis:
        axes[axis.name] = list(axis.steps)
        notes |= {"labels": list(axis.labels), "page": axis.page}
        notes |= {"images": axis.images, "boxes": axis.boxes}
    if grid.unit:
        axes[grid.unit] = list(range(cells.shape[3]))
    selection = repr(grid.selection) if grid.selection else None
    patched, mass = cells.reshape(len(cells), *map(len, axes.values()), 2).unbind(-1)
    return PatchResult(
        grid.sites[0].kind, grid.n_layers, axes, donor, recipient, patched.clone(), mass.clone(),
        estimate=grid.method == "gradient", selection=selection,
        **notes,
    )  # fmt: skip


def _change(target: Target, site: Site, own: Tensor) -> Float[Tensor, "position *d"]:
    """New − old activation. A hidden key's score is −inf before and after, and so has none."""
    new = torch.zeros_like(own) if target.is_zero else target.values[site]
    if site.spec.by_key:  # A mean has no keys for the reply, which its queries do not see.
        new = functional.pad(new, (0, own.shape[-1] - new.shape[-1]))
    if new.shape != own.shape:
        raise CredmechError(
            f"The patch has the shape {list(new.shape[1:])}, and {site} {list(own.shape[1:])}."
        )
    change = (new - own).masked_fill(own.isneginf(), 0)
    if change.isinf().any():
        raise CredmechError(
            f"The patch hides keys that {site} sees. A gradient cannot estimate that change: use "
            'method="exact".'
        )
    return change


def _cells(grid: Grid, targets: Sequence[Target]) -> list[dict[Cell, list[Placed]]]:
    """Each sequence's patches. An image is encoded once for all that hold the same operations."""
    if grid.sites[0].in_encoder:
        return [dict(_patches(grid, targets[0]))] * len(targets)
    return [dict(_patches(grid, target)) for target in targets]


def _patches(grid: Grid, target: Target) -> Iterator[tuple[Cell, list[Placed]]]:
    def placed(site: Site, positions: list[int], values: Tensor, head: int | None) -> Placed:
        if target.is_zero:
            selection = grid.selection if head is None else Selection("heads", (head,))
            return Placed(site, positions, ops.selected(ops.Zero(), selection))
        op = ops.selected(ops.Replace(values, head), grid.selection)
        return Placed(site, positions, op, tuple(values.shape[1:]))

    for place, group in enumerate(target.groups):
        ranks = [rank for rank in group if rank >= target.unchanged]
        positions = [target.positions[rank] for rank in ranks]
        for step, window in enumerate(grid.windows):
            values = {site: target.values[site][ranks] for site in window}
            heads = range(values[window[0]].shape[1]) if grid.unit else [None]
            for head in heads:
                edits = [placed(site, positions, value, head) for site, value in values.items()]
                yield (step, place, head or 0), edits if positions else []
