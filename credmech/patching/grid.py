"""The cells of a patching grid, and the rows that measure them for one prompt."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from credmech.arguments import Indices, as_whole
from credmech.edits import ops
from credmech.edits.selection import Selection
from credmech.engine import DeviceTap, Job, NoiseFloor, PlacedEdit, Row, Shortcut, Tap, reading_row
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.patching.axes import PositionAxis
from credmech.patching.result import PatchResult
from credmech.patching.subspace import PatchSubspace
from credmech.positions import At, parts_of
from credmech.readouts.readings import Reading, totals
from credmech.sites import Site
from credmech.transfers import upload

PatchMethod = Literal["exact", "gradient"]
CellIndex = tuple[int, int, int]
"""A cell's index along the axes of layers, groups of positions, and heads or neurons."""

_TYPICAL_AXIS_LENGTH = 16
"""Stands for the number of positions or heads when the engine sizes its batches of prompts."""


@dataclass(frozen=True)
class PatchGrid:
    """Which sites are patched together at each step of the layer axis, and how.

    Args:
        windows: For each of `layers`, the sites that are patched together.
        n_layers: The depth of the decoder, or of the image encoder for its sites.
        selection: Heads or neurons that are patched together, in place of an axis of heads.
        unit: "head" or "neuron", if the grid has an axis of those.
        subspace: If given, only the components in it are patched.
    """

    layers: list[int]
    windows: list[list[Site]]
    n_layers: int
    method: PatchMethod = "exact"
    selection: Selection | None = None
    unit: str | None = None
    subspace: PatchSubspace | None = None

    @classmethod
    def of(
        cls,
        model: Model,
        site: str,
        layers: Indices,
        window: int,
        method: PatchMethod = "exact",
        heads: Indices | Literal["each"] = None,
        neurons: Indices | Literal["each"] = None,
        subspace: PatchSubspace | None = None,
    ) -> "PatchGrid":
        """A window is centred on its layer, and cut short at the decoder's or encoder's ends."""
        first, window = first_site(site), as_whole(window, "window", 1)
        if method not in ("exact", "gradient") or (method == "gradient" and window != 1):
            raise CredmechError('method must be "exact", or "gradient" with a window of 1.')
        if subspace and first.spec.by_key:
            raise CredmechError(f"{first.kind} has a value for each key, and so no subspace.")
        if subspace and (heads is not None or neurons is not None):
            raise CredmechError(
                "A subspace spans a whole site. Give no heads= or neurons= with it."
            )
        each_head, each_neuron = (isinstance(x, str) and x == "each" for x in (heads, neurons))
        chosen: tuple[Any, Any] = 0 if each_head else heads, 0 if each_neuron else neurons
        selection = Selection.at(first, *chosen)
        selection = None if each_head or each_neuron else selection
        by_head = first.spec.by_head and (heads is None or each_head) and not subspace
        unit = "neuron" if each_neuron else "head" if by_head else None
        centres = model.sites(site, layers)
        if window > 1 and unit:
            raise CredmechError("window must be 1 with heads or neurons, which differ by layer.")
        if window > 1 and not first.in_block:
            raise CredmechError(f"{first.kind} lies in no layer, so it has no window.")
        n_layers, windows = model.anatomy.depth(first), []
        for centre in centres:
            window_layers = window_around(centre.layer, window, range(n_layers))
            windows.append([Site(first.kind, layer) for layer in window_layers])
        grid = cls([c.layer for c in centres], windows, n_layers, method, selection, unit, subspace)
        model.sites(grid.sites)  # Raises if a window reaches a layer that lacks the site.
        return grid

    @property
    def sites(self) -> list[Site]:
        return list(dict.fromkeys(site for window in self.windows for site in window))

    @cached_property
    def zero(self) -> Callable[[Selection | None], ops.Op]:
        """The operation that zeroes a selection. Prompts share it, so that it runs once for all."""
        return cache(partial(ops.selected, ops.Zero()))

    def tap(self, site: Site, positions: Sequence[int]) -> Tap:
        """A tap for a donor's values."""
        return (DeviceTap if self.method == "exact" else Tap)(site, positions)

    def measure(self, targets: Sequence["PatchTarget"], floor: NoiseFloor) -> Job["GridScores"]:
        """Score every cell for one recipient, summed over the sequences that its readout needs."""
        if self.method == "exact":
            return run_exact(self, targets, floor)
        return run_gradient(self, targets)

    def update_noise_floor(
        self, floor: NoiseFloor, targets: Sequence["PatchTarget"], measured: "GridScores"
    ) -> None:
        """Give the noise floor one recipient's unpatched score, and then its cells' scores."""
        is_cell = ~measured.cells[..., 0].isnan()

        def rows_of(index: int) -> list[Row]:
            layer, group, head = is_cell.nonzero()[index - 1].tolist()
            both = zip(targets, _edits_by_cell(self, targets), strict=True)
            return [
                target.row(edits[layer, group, head] if index else ()) for target, edits in both
            ]

        scores = torch.cat([measured.recipient[:1], measured.cells[..., 0][is_cell]])
        floor.add_scores([target.reading for target in targets], scores, rows_of)

    def rows_per_prompt(self, by_position: bool) -> int:
        """Roughly how many forward sequences one prompt takes."""
        return len(self.layers) * (_TYPICAL_AXIS_LENGTH if by_position or self.unit else 1)


@dataclass(frozen=True)
class PatchTarget:
    """One sequence of a recipient, and what to write into it.

    `values[site]` has a row for each of `positions`. `groups` holds, for each step of the position
    axis, the indices into `positions` that are patched together.

    Args:
        edits: Applied in the unpatched run, and before the patch in every cell.
        unchanged: How many leading `positions` lie in a prefix shared with the donor. In a causal
            model, patching them changes nothing, so they are skipped.
        is_zero: Write zeros, of any width. `values` then give only the number of heads.
        same_sites: Where `values` are known to be the recipient's own, and so are not written.
    """

    prompt: Encoded
    reading: Reading
    positions: Sequence[int]
    values: Mapping[Site, Float[Tensor, "position *d"]]
    groups: Sequence[Sequence[int]]
    edits: Sequence[PlacedEdit] = ()
    unchanged: int = 0
    is_zero: bool = False
    same_sites: Collection[Site] = ()

    def row(self, patch: Sequence[PlacedEdit] = (), taps: Sequence[Tap] = ()) -> Row:
        return reading_row(self.prompt, self.reading, [*self.edits, *patch], taps)


@dataclass(frozen=True)
class GridScores:
    """The score and the answers' mass, unpatched and in each cell. NaN for a missing head."""

    recipient: Float[Tensor, "2"]
    cells: Float[Tensor, "layer group head 2"]

    def __add__(self, other: "GridScores") -> "GridScores":
        return GridScores(self.recipient + other.recipient, self.cells + other.cells)


def window_around(centre: int, window: int, layers: Iterable[int]) -> list[int]:
    """Those of `layers` in a window around `centre`. An even window reaches one further up."""
    return [layer for layer in layers if -window < 2 * (layer - centre) <= window]


def first_site(site: str) -> Site:
    """The site of a full name, or a kind's site in layer 0."""
    if not isinstance(site, str | Site):
        raise CredmechError('Patch one kind of site at a time, such as site="resid_post".')
    return Site.parse(site) if Site.is_name(site) else Site.of(site, 0)


def is_each(at: At, within: At) -> bool:
    """Whether positions are patched one at a time. Pass both through `frozen` first."""
    if at != "each" and within != "all":
        raise CredmechError('within= goes with at="each".')
    return at == "each"


def require_reply(prompt: Encoded, readings: Sequence[Reading], at: At) -> None:
    """Raise if `at` is only "generated" and an answer is one token, so that none is fed back."""
    has_reply = prompt.positions("generated") or all(reading.reply for reading in readings)
    if parts_of(at) == ("generated",) and not has_reply:
        raise CredmechError(
            'at="generated" has nothing to patch for an answer of one token: the prompt\'s last '
            "token decides it."
        )


def run_exact(
    grid: PatchGrid, targets: Sequence[PatchTarget], floor: NoiseFloor
) -> Job[GridScores]:
    """Run every cell of one recipient's sequences, beside the unpatched ones."""
    cells = _edits_by_cell(grid, targets)
    rows = [
        target.row(edits)
        for target, cell_edits in zip(targets, cells, strict=True)
        for edits in [[], *filter(None, cell_edits.values())]
    ]
    readings = [target.reading for target in targets]
    outcomes = yield from floor.run_with_draws(rows, readings, [target.row() for target in targets])
    # The engine reuses a prefix's KV cache only after checking that the model is causal.
    is_causal = any(Shortcut.PREFIX in outcome.shortcuts for outcome in outcomes)
    if not is_causal and any(target.unchanged for target in targets):
        whole = [replace(target, unchanged=0) for target in targets]
        return (yield from run_exact(grid, whole, floor))
    values, by_sequence = (outcome.value for outcome in outcomes), []
    for cell_edits in cells:
        unpatched = next(values)
        patched = [next(values) if edits else unpatched for edits in cell_edits.values()]
        by_sequence.append(torch.stack([unpatched, *patched]))
    scored, steps = totals(readings, by_sequence), torch.tensor(list(cells[0]))
    filled = torch.full([*(steps.amax(0) + 1).tolist(), 2], math.nan)
    filled[tuple(steps.T)] = scored[1:]
    return GridScores(scored[0], filled)


def run_gradient(grid: PatchGrid, targets: Sequence[PatchTarget]) -> Job[GridScores]:
    """Take each cell's effect to first order: (new − old activation) · gradient of the score."""
    rows = []
    for target in targets:
        taps = [Tap(site, target.positions) for site in grid.sites]
        rows.append(replace(target.row(taps=taps), objective=target.reading.score))
    outcomes = yield rows
    by_sequence = []
    for target, outcome in zip(targets, outcomes, strict=True):
        layers = []
        for site, activation, gradient in zip(
            grid.sites, outcome.taps, outcome.gradients, strict=True
        ):
            change = _activation_change(target, site, activation)
            if grid.subspace:
                change = ops.within_span(change, upload(grid.subspace.basis, change.device))
            products = change * gradient * (site not in target.same_sites)
            products = grid.selection.read(products) if grid.selection else products
            by_head = products.reshape(
                len(activation), products.shape[1] if grid.unit else 1, -1
            ).sum(-1)
            layers.append(torch.stack([by_head[list(group)].sum(0) for group in target.groups]))
        heads = max(layer.shape[1] for layer in layers)
        padded = [functional.pad(x, (0, heads - x.shape[1]), value=math.nan) for x in layers]
        unpatched = target.reading.total(outcome.value)
        scores = unpatched[0] + torch.stack(padded)
        by_sequence.append(GridScores(unpatched, torch.stack([scores, scores * math.nan], -1)))
    return sum(by_sequence[1:], by_sequence[0])


def result_of(
    grid: PatchGrid, measured: Sequence[GridScores], axis: PositionAxis | None
) -> PatchResult:
    """Stack the recipients' scores into a result. Its donors' scores are NaN."""
    cells = torch.stack([scores.cells for scores in measured])
    recipient = torch.stack([scores.recipient[0] for scores in measured])
    axes = {"layer": grid.layers}
    if axis:
        axes[axis.name] = list(axis.steps)
    if grid.unit:
        axes[grid.unit] = list(range(cells.shape[3]))
    patched, mass = cells.reshape(len(cells), *map(len, axes.values()), 2).unbind(-1)
    result = PatchResult(
        site=grid.sites[0].kind,
        n_layers=grid.n_layers,
        axes=axes,
        donor=torch.full([len(cells)], math.nan),
        recipient=recipient,
        patched=patched.clone(),
        mass=mass.clone(),
        estimate=grid.method == "gradient",
        selection=str(part) if (part := grid.selection or grid.subspace) else None,
    )
    if axis is None:
        return result
    labels = list(axis.labels)
    return replace(result, labels=labels, page=axis.page, images=axis.images, boxes=axis.boxes)


def _activation_change(
    target: PatchTarget, site: Site, old: Tensor
) -> Float[Tensor, "position *d"]:
    """New − old activation. A masked key's score is −inf before and after, and counts as 0."""
    new = torch.zeros_like(old) if target.is_zero else target.values[site]
    if site.spec.by_key:  # A mean over prompts lacks the reply's keys, which are masked anyway.
        new = functional.pad(new, (0, old.shape[-1] - new.shape[-1]))
    if new.shape != old.shape:
        raise CredmechError(
            f"The patch has the shape {list(new.shape[1:])}, and {site} {list(old.shape[1:])}."
        )
    change = (new - old).masked_fill(old.isneginf(), 0)
    if change.isinf().any():
        raise CredmechError(
            f"The patch hides keys that {site} sees. A gradient cannot estimate that change: use "
            'method="exact".'
        )
    return change


def _edits_by_cell(
    grid: PatchGrid, targets: Sequence[PatchTarget]
) -> list[dict[CellIndex, list[PlacedEdit]]]:
    """Each sequence's patches. Sequences share those in the encoder, so that it runs only once."""
    if grid.sites[0].in_encoder:
        return [dict(_cell_edits(grid, targets[0]))] * len(targets)
    return [dict(_cell_edits(grid, target)) for target in targets]


def _cell_edits(
    grid: PatchGrid, target: PatchTarget
) -> Iterator[tuple[CellIndex, list[PlacedEdit]]]:
    groups = [[index for index in group if index >= target.unchanged] for group in target.groups]
    by_group = {site: _split(target.values[site], groups) for site in grid.sites}

    def placed(site: Site, positions: list[int], values: Tensor, head: int | None) -> PlacedEdit:
        if target.is_zero:
            selection = grid.selection if head is None else Selection("heads", (head,))
            return PlacedEdit(site, positions, grid.zero(selection))
        op = ops.selected(ops.Replace(values, head), grid.selection)
        if grid.subspace:
            op = ops.InSpan(op, grid.subspace.basis)
        return PlacedEdit(site, positions, op, tuple(values.shape[1:]))

    for group_index, indices in enumerate(groups):
        positions = [target.positions[index] for index in indices]
        for step, window in enumerate(grid.windows):
            values = {site: by_group[site][group_index] for site in window}
            written = [site for site in window if site not in target.same_sites]
            heads = range(values[window[0]].shape[1]) if grid.unit else [None]
            for head in heads:
                edits = [placed(site, positions, values[site], head) for site in written]
                yield (step, group_index, head or 0), edits if positions else []


def _split(values: Tensor, groups: list[list[int]]) -> Sequence[Tensor]:
    """Each group's rows. Where they lie in order, these are views."""
    order = [index for group in groups for index in group]
    first = len(values) - len(order)
    if order == list(range(first, len(values))):
        return values[first:].split(list(map(len, groups)))
    index = upload(torch.tensor(order, dtype=torch.long), values.device)
    return values[index].split(list(map(len, groups)))
