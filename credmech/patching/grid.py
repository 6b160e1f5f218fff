"""The cells of a patching grid, and the rows that measure them for one prompt."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from credmech.activations.streaming import Layers
from credmech.edits.ops import Replace
from credmech.engine import Job, NoiseFloor, Placed, Row, Shortcut, Tap, reading_row
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.encoding import Encoded
from credmech.patching.result import PatchResult
from credmech.readouts import Reading
from credmech.sites import Site

Cell = tuple[int, int, int]
"""The steps along the axes of layers, groups of positions, and heads."""

_STEPS_AN_AXIS = 16
"""A guess at the length of an axis of positions or heads, by which windows are sized."""


@dataclass(frozen=True)
class Grid:
    """Which sites are patched together at each step of the layer axis."""

    layers: list[int]
    windows: list[list[Site]]

    @classmethod
    def of(cls, model: Model, site: str, layers: Layers, window: int) -> "Grid":
        """A window is centred on its layer, and cut short at the model's ends."""
        if not isinstance(site, str | Site):
            raise CredmechError('Patch one kind of site at a time, such as site="resid_post".')
        centres = model.sites(site, layers)
        if window < 1 or (window > 1 and centres[0].spec.by_head):
            raise CredmechError("window is at least 1, and 1 for heads, which differ by layer.")
        reach = [range(c.layer - (window - 1) // 2, c.layer + window // 2 + 1) for c in centres]
        kind, n_layers = centres[0].kind, model.n_layers
        windows = [[Site(kind, layer) for layer in r if 0 <= layer < n_layers] for r in reach]
        grid = cls([centre.layer for centre in centres], windows)
        model.sites(grid.sites)
        return grid

    @property
    def sites(self) -> list[Site]:
        return list(dict.fromkeys(site for window in self.windows for site in window))

    @property
    def by_head(self) -> bool:
        return self.windows[0][0].spec.by_head

    def rows(self, by_position: bool) -> int:
        """About how many rows one prompt takes."""
        return len(self.layers) * (_STEPS_AN_AXIS if by_position or self.by_head else 1)


@dataclass(frozen=True)
class Target:
    """One sequence of a recipient, and what to write into it.

    `values[site]` has a row for each of `positions`. `groups` holds, for each step of the position
    axis, the ranks within `positions` that are patched together. The first `unchanged` positions
    get the values that they have already, provided that they do not see later tokens.
    """

    prompt: Encoded
    reading: Reading
    positions: Sequence[int]
    values: Mapping[Site, Float[Tensor, "position *d"]]
    groups: Sequence[Sequence[int]]
    unchanged: int = 0


@dataclass(frozen=True)
class Measured:
    """The (score, mass) of one recipient and its cells. A missing head's is NaN."""

    recipient: Float[Tensor, "2"]
    cells: Float[Tensor, "layer group head 2"]

    def __add__(self, other: "Measured") -> "Measured":
        return Measured(self.recipient + other.recipient, self.cells + other.cells)


def run_exact(grid: Grid, targets: Sequence[Target]) -> Job[Measured]:
    """Run every cell of one recipient's sequences, beside the unedited ones."""
    cells = [dict(_edits(grid, target)) for target in targets]
    rows = [
        reading_row(target.prompt, target.reading, edits)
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
        row = reading_row(target.prompt, target.reading, taps=taps)
        rows.append(replace(row, objective=target.reading.score))
    outcomes = yield rows
    shares = []
    for target, outcome in zip(targets, outcomes, strict=True):
        layers = []
        for site, own, gradient in zip(grid.sites, outcome.taps, outcome.gradients, strict=True):
            products = (target.values[site] - own) * gradient
            by_head = products.reshape(len(own), own.shape[1] if grid.by_head else 1, -1).sum(-1)
            layers.append(torch.stack([by_head[list(group)].sum(0) for group in target.groups]))
        heads = max(layer.shape[1] for layer in layers)
        padded = [functional.pad(x, (0, heads - x.shape[1]), value=math.nan) for x in layers]
        plain = target.reading.total(outcome.value)
        scores = plain[0] + torch.stack(padded)
        shares.append(Measured(plain, torch.stack([scores, scores * math.nan], -1)))
    return sum(shares[1:], shares[0])


def show_scores(
    floor: NoiseFloor, grid: Grid, targets: Sequence[Target], measured: Measured
) -> None:
    """Show one recipient's scores to the noise floor: its own, and then its cells'."""
    is_cell = ~measured.cells[..., 0].isnan()

    def rows_of(place: int) -> list[Row]:
        layer, group, head = is_cell.nonzero()[place - 1].tolist()
        return [
            reading_row(
                t.prompt, t.reading, dict(_edits(grid, t))[layer, group, head] if place else ()
            )
            for t in targets
        ]

    scores = torch.cat([measured.recipient[:1], measured.cells[..., 0][is_cell]])
    floor.see([target.reading for target in targets], scores, rows_of)


def result_of(
    grid: Grid,
    n_layers: int,
    donor: Float[Tensor, " pair"],
    measured: Sequence[Measured],
    axis: dict[str, list[int]],
    **notes: Any,
) -> PatchResult:
    """The finished grid. `axis` names the steps of the position axis, if it has one."""
    cells = torch.stack([each.cells for each in measured])
    recipient = torch.stack([each.recipient[0] for each in measured])
    heads = {"head": list(range(cells.shape[3]))} if grid.by_head else {}
    axes = {"layer": grid.layers, **axis, **heads}
    patched, mass = cells.reshape(len(cells), *map(len, axes.values()), 2).unbind(-1)
    kind = grid.sites[0].kind
    return PatchResult(
        kind, n_layers, axes, donor, recipient, patched.clone(), mass.clone(), **notes
    )


def _edits(grid: Grid, target: Target) -> Iterator[tuple[Cell, list[Placed]]]:
    for place, group in enumerate(target.groups):
        ranks = [rank for rank in group if rank >= target.unchanged]
        positions = [target.positions[rank] for rank in ranks]
        for step, window in enumerate(grid.windows):
            values = {site: target.values[site][ranks] for site in window}
            heads = range(values[window[0]].shape[1]) if grid.by_head else [None]
            for head in heads:
                edits = [
                    Placed(site, positions, Replace(value, head), tuple(value.shape[1:]))
                    for site, value in values.items()
                ]
                yield (step, place, head or 0), edits if positions else []
