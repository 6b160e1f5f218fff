"""Patch activations from donors into recipients."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor

from credmech.activations.streaming import Layers
from credmech.engine import Engine, Job, NoiseFloor, Tap, Work, reading_row, require_model, total_of
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.encoding import Encoded
from credmech.model.layout import image_regions
from credmech.patching.alignment import position_labels, require_lined_up, require_same_count
from credmech.patching.grid import (
    Grid,
    Measured,
    Target,
    estimate,
    result_of,
    run_exact,
    show_scores,
)
from credmech.patching.result import PatchResult
from credmech.positions import At
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.images import open_image
from credmech.prompts.labels import groups_in, pair_labels
from credmech.readouts import Reading, Readout

Method = Literal["exact", "gradient"]


@dataclasses.dataclass(frozen=True)
class PositionAxis:
    """An axis of the grid over positions: `groups(pair, recipient)` gives each step's ranks."""

    name: str
    steps: list[int]
    labels: list[str]
    groups: Callable[[int, Encoded], list[list[int]]]


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Donors and recipients, one to one, with each pair's labels and the one that groups them."""

    donors: list[Prompt]
    recipients: list[Prompt]
    labels: pd.DataFrame | None
    groups: str | None

    @classmethod
    def of(cls, donors: Prompts, recipients: Prompts, groups: str | None) -> "Pairs":
        theirs, ours = as_prompts(donors), as_prompts(recipients)
        if len(theirs) != len(ours):
            raise CredmechError(f"There are {len(theirs)} donors for {len(ours)} recipients.")
        labels = pair_labels(donors, recipients)
        groups_in(labels, groups)
        return cls(theirs, ours, labels, groups)


def patch(
    model: Model,
    donors: Prompts,
    recipients: Prompts,
    readout: Readout,
    site: str = "resid_post",
    at: At = "last",
    *,
    within: At = "all",
    groups: str | None = None,
    **options: Any,
) -> PatchResult:
    """Write each donor's activations into its recipient, one layer at a time, and read the score.

    `transfer` is `[layer]`; `at="each"` adds an axis of positions, and `site="z"` one of heads.

    Args:
        at: The positions that are patched together, or `"each"` for one at a time.
        within: With `at="each"`, the positions to go through.
        groups: The label that intervals are taken over: the recipients', or `donor_<name>`.
        layers: The layers to patch; all by default.
        window: How many neighbouring layers are patched together.
        method: `"gradient"` estimates the whole grid from one backward pass. It is a screen:
            the result is marked as an estimate.
        reuse: False gives each cell a whole pass.
        batch_size: The most sequences in a pass.
    """
    pairs = Pairs.of(donors, recipients, groups)
    if at != "each":
        if within != "all":
            raise CredmechError('within= goes with at="each".')
        return _patch(model, pairs, readout, site, at, None, **options)
    first = model.encoder.encode(pairs.recipients[0], 0, "recipient")
    steps = list(first.positions(within))

    def each(pair: int, recipient: Encoded) -> list[list[int]]:
        require_same_count(model, first, recipient, within)
        return [[rank] for rank in range(len(steps))]

    axis = PositionAxis("position", steps, position_labels(model, first, steps), each)
    return _patch(model, pairs, readout, site, within, axis, **options)


def patch_both(
    model: Model, a: Prompts, b: Prompts, readout: Readout, *args: Any, **options: Any
) -> tuple[PatchResult, PatchResult]:
    """`patch` from `a` into `b`, and from `b` into `a`, with each image encoded once.

    From the prompt that has an effect, patching shows what suffices; into it, what is necessary.
    """
    a, b = (side if isinstance(side, pd.DataFrame) else as_prompts(side) for side in (a, b))
    Pairs.of(b, a, options.get("groups"))  # The second way must not fail after the first has run.
    with model.remember():
        return patch(model, a, b, readout, *args, **options), patch(
            model, b, a, readout, *args, **options
        )


def patch_image(
    model: Model,
    donors: Prompts,
    recipients: Prompts,
    readout: Readout,
    site: str = "resid_pre",
    *,
    grid: tuple[int, int] = (4, 4),
    layers: Layers = 0,
    groups: str | None = None,
    **options: Any,
) -> PatchResult:
    """Patch the image's tokens one region at a time; `.overlay()` draws the result on the page.

    `grid` is (rows, columns), and `transfer` is `[layer, region]`, row by row. A token belongs to
    the region that holds its centre. The other options are `patch`'s.
    """
    pairs = Pairs.of(donors, recipients, groups)
    known: dict[tuple[int, int], list[list[int]]] = {}

    def regions(pair: int, recipient: Encoded) -> list[list[int]]:
        sizes = [_only_image(side[pair]).size for side in (pairs.donors, pairs.recipients)]
        if sizes[0] != sizes[1]:
            raise CredmechError(
                f"The images of pair {pair} differ in size: {sizes[0]}, {sizes[1]}."
            )
        if sizes[0] not in known:
            count = len(recipient.positions("image"))
            known[sizes[0]] = image_regions(model.encoder, sizes[0], count, grid)
        if not all(known[sizes[0]]):
            raise CredmechError(
                f"A grid of {grid} has regions that hold no image token; coarsen it."
            )
        return known[sizes[0]]

    labels = [f"row {row}, column {column}" for row in range(grid[0]) for column in range(grid[1])]
    axis = PositionAxis("region", list(range(len(labels))), labels, regions)
    where = None if site.startswith("blocks.") else layers
    result = _patch(model, pairs, readout, site, "image", axis, layers=where, **options)
    return dataclasses.replace(result, page=(_only_image(pairs.recipients[0]), grid))


def _patch(
    model: Model,
    pairs: Pairs,
    readout: Readout,
    site: str,
    at: At,
    axis: PositionAxis | None,
    *,
    layers: Layers = None,
    window: int = 1,
    method: Method = "exact",
    reuse: bool = True,
    batch_size: int | None = None,
) -> PatchResult:
    require_model(model)
    donors, recipients = pairs.donors, pairs.recipients
    if method not in ("exact", "gradient") or (method == "gradient" and window != 1):
        raise CredmechError('method is "exact", or "gradient" with a window of 1.')
    grid, floor = Grid.of(model, site, layers, window), NoiseFloor(readout)

    def job(
        engine: Engine, pair: int, donor: Encoded, recipient: Encoded
    ) -> Job[tuple[float, Measured]]:
        require_lined_up(model, donor, recipient, at)
        theirs = engine.readings(readout, donor, pair, len(donors), recipient)
        ours = engine.readings(readout, recipient, pair, len(donors), donor)
        _require_same_replies(theirs, ours, donor, recipient, at)
        replies = [0 if axis else len(reading.reply) for reading in ours]
        groups = axis.groups(pair, recipient) if axis else None
        rows = [
            reading_row(donor, reading, taps=[Tap(s, donor.positions(at, n)) for s in grid.sites])
            for reading, n in zip(theirs, replies, strict=True)
        ]
        outcomes = yield rows
        targets = []
        for reading, reply, outcome in zip(ours, replies, outcomes, strict=True):
            positions = recipient.positions(at, reply)
            values = dict(zip(grid.sites, outcome.taps, strict=True))
            unchanged = _unchanged(engine, donor, recipient, at, len(reading.reply))
            own = groups or [list(range(len(positions)))]
            targets.append(Target(recipient, reading, positions, values, own, unchanged))
        measured = yield from (run_exact if method == "exact" else estimate)(grid, targets)
        is_same = (donor.ids, donor.image_key) == (recipient.ids, recipient.image_key)
        total = measured.recipient if is_same else total_of(theirs, outcomes)[0]
        floor.see(theirs, total[:1], lambda _: rows)
        show_scores(floor, grid, targets, measured)
        return float(total[0]), measured

    both, roles = list(zip(donors, recipients, strict=True)), ("donor", "recipient")
    found = floor.run(Work(model, job, both, reuse, batch_size, roles, grid.rows(bool(axis))))
    donor_scores = torch.tensor([score for score, _ in found])
    measured = [each for _, each in found]
    recipient_scores = torch.stack([each.recipient[0] for each in measured])
    undefined = _why_undefined(model, readout, donor_scores, recipient_scores, floor.value)
    if undefined:
        warnings.warn(undefined, stacklevel=3)
    steps, labels = ({axis.name: axis.steps}, axis.labels) if axis else ({}, [])
    return result_of(
        grid, model.n_layers, donor_scores, measured, steps, labels=labels, undefined=undefined,
        estimate=method == "gradient", pair_labels=pairs.labels, groups=pairs.groups,
        noise_floor=floor.value,
    )  # fmt: skip


def _require_same_replies(
    theirs: Sequence[Reading], ours: Sequence[Reading], donor: Encoded, recipient: Encoded, at: At
) -> None:
    if [reading.reply for reading in theirs] != [reading.reply for reading in ours]:
        raise CredmechError(
            f"The answers tokenize differently after {donor.label} and {recipient.label}."
        )
    if at == "generated" and not all(reading.reply for reading in ours):
        raise CredmechError('at="generated" has nothing to patch for an answer of one token.')


def _unchanged(engine: Engine, donor: Encoded, recipient: Encoded, at: At, reply: int) -> int:
    """How many of the patched positions lie in a prefix that the two prompts could share."""
    pair = (donor, recipient)
    can_share = all(engine.shares_prefix(prompt, len(prompt.ids) + reply) for prompt in pair)
    shared = len(os.path.commonprefix([donor.ids, recipient.ids]))
    if not can_share or donor.image_key != recipient.image_key or shared < recipient.first_cut:
        return 0
    both = zip(donor.positions(at), recipient.positions(at), strict=True)
    return sum(1 for _ in takewhile(lambda each: each[0] == each[1] < shared, both))


def _why_undefined(
    model: Model, readout: Readout, donor: Tensor, recipient: Tensor, floor: float | None
) -> str | None:
    """A gap within rounding is no gap. A log-probability is rounded as its logits are."""
    size, precision = float(torch.cat([donor, recipient]).abs().mean()), model.anatomy.precision
    gap = abs(float((donor.double() - recipient.double()).mean()))
    if gap <= (2e-5 * size if callable(readout) else max(1e-4, precision.eps)):
        return "transfer is undefined: donors and recipients score the same on average"
    if floor is not None and gap <= floor:
        return (
            f"transfer is undefined: the gap of {gap:.2g} is under the noise floor of {floor:.2g} "
            f"in {precision.name}; compute in float32"
        )
    return None


def _only_image(prompt: Prompt) -> Any:
    if len(images := prompt.images()) != 1:
        raise CredmechError(f"patch_image needs one image in each prompt, not {len(images)}.")
    return open_image(images[0])
