"""Patch activations from donors into recipients."""

import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from credmech.arguments import Indices, as_list, as_whole
from credmech.engine import (
    BoundEdits,
    Engine,
    Job,
    NoiseFloor,
    Tap,
    Work,
    reading_row,
    require_model,
    total_of,
)
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.patching.alignment import require_lined_up
from credmech.patching.axes import PositionAxis, each_position, image_regions
from credmech.patching.grid import (
    Grid,
    Measured,
    Method,
    Target,
    first_site,
    is_each,
    require_reply,
    result_of,
)
from credmech.patching.result import PatchResult
from credmech.positions import At, frozen
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.labels import groups_in, pair_labels, require_paired
from credmech.readouts import KL, LogitDiff, LogProb, Readout, require_fit
from credmech.readouts.readings import Reading
from credmech.scoring import Edits
from credmech.sites import Site

_LEAST_KL = 1e-9
"""About the square of what rounding does to fp32 logits."""


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Donors and recipients, one to one, with each pair's labels and the one that groups them."""

    donors: list[Prompt]
    recipients: list[Prompt]
    labels: pd.DataFrame | None
    groups: str | None

    @classmethod
    def of(
        cls,
        donors: Prompts,
        recipients: Prompts,
        readout: Readout,
        groups: str | None,
        names: tuple[str, str] = ("donors", "recipients"),
    ) -> "Pairs":
        require_fit(readout, recipients, donors)
        require_paired(donors, recipients)
        theirs, ours = as_prompts(donors), as_prompts(recipients)
        if len(theirs) != len(ours):
            raise CredmechError(f"There are {len(theirs)} {names[0]} for {len(ours)} {names[1]}.")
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
    layers: Indices = None,
    window: int = 1,
    from_layer: int | None = None,
    heads: Indices = None,
    neurons: Indices = None,
    edits: Edits = (),
    method: Method = "exact",
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> PatchResult:
    """Write each donor's activations into its recipient, one layer at a time, and read the score.

    `transfer` is `[layer]`; `at="each"` adds an axis of positions, and a site with heads, such as
    `"z"`, one of heads. At a site of the image encoder, layers and positions are the encoder's.

    Args:
        at: The positions that are patched together, or `"each"` for one at a time.
        within: With `at="each"`, the positions to go through.
        groups: The label that intervals are taken over: the recipients', or `donor_<name>`.
        layers: The layers to patch; all by default.
        window: How many neighbouring layers are patched together. An even one reaches further up.
        from_layer: Read the donor at this layer, whichever is written. A prompt may then be its
            own donor.
        heads: Patch just these heads, together, so that there is no axis of heads.
        neurons: Patch just these neurons, together; or `"each"` for an axis of neurons, best with
            `method="gradient"`.
        edits: In force in the recipients, with and without a patch, and never in the donors.
        method: `"gradient"` estimates the whole grid from one backward pass. It is a screen:
            the result is marked as an estimate.
        reuse: False gives each cell a whole pass.
        batch_size: The most sequences in a pass.
    """
    require_model(model)
    pairs = Pairs.of(donors, recipients, readout, groups)
    at, within = frozen(at), frozen(within)
    axis = None
    if is_each(at, within):
        axis = each_position(model, first_site(site), pairs.recipients[0], "recipient", within)
        at = within
    grid = Grid.of(model, site, layers, window, method, heads, neurons)
    return run_grid(model, pairs, readout, grid, at, axis, from_layer, edits, reuse, batch_size)


def patch_both(
    model: Model, a: Prompts, b: Prompts, readout: Readout, *args: Any, **options: Any
) -> tuple[PatchResult, PatchResult]:
    """`patch` from `a` into `b`, and from `b` into `a`, with each image encoded once.

    From the prompt that has an effect, patching shows what suffices; into it, what is necessary.
    """
    require_model(model)
    # An iterator would be empty the second time.
    a, b, *rest = map(_reusable, (a, b, *args))
    options = {name: _reusable(value) for name, value in options.items()}
    # The second way must not fail after the first has run.
    Pairs.of(b, a, readout, options.get("groups"))
    with model.remember():
        there = patch(model, a, b, readout, *rest, **options)
        return there, patch(model, b, a, readout, *rest, **options)


def _reusable(value: Any) -> Any:
    return as_list(value, "An iterator") if isinstance(value, Iterator) else value


def patch_image(
    model: Model,
    donors: Prompts,
    recipients: Prompts,
    readout: Readout,
    site: str = "resid_pre",
    *,
    grid: tuple[int, int] = (4, 4),
    layers: Indices = None,
    window: int = 1,
    from_layer: int | None = None,
    heads: Indices = None,
    neurons: Indices = None,
    edits: Edits = (),
    method: Method = "exact",
    groups: str | None = None,
    reuse: bool = True,
    batch_size: int | None = None,
) -> PatchResult:
    """Patch the image's tokens one region at a time; `.overlay()` draws the result on the page.

    `grid` is (rows, columns), and `transfer` is `[layer, region]`, row by row. A token, or in the
    image encoder a patch, belongs to the region that holds its centre. The other options are
    `patch`'s, but for a kind of site `layers` is 0 by default.
    """
    pairs = Pairs.of(donors, recipients, readout, groups)
    axis = image_regions(first_site(site), pairs.donors, pairs.recipients, grid)
    if layers is None and not Site.is_name(site):
        layers = 0
    require_model(model)
    cells = Grid.of(model, site, layers, window, method, heads, neurons)
    return run_grid(
        model, pairs, readout, cells, "image", axis, from_layer, edits, reuse, batch_size
    )


def run_grid(
    model: Model,
    pairs: Pairs,
    readout: Readout,
    grid: Grid,
    at: At,
    axis: PositionAxis | None = None,
    from_layer: int | None = None,
    edits: Edits = (),
    reuse: bool = True,
    batch_size: int | None = None,
) -> PatchResult:
    """Read each donor at the grid's sites, and have the grid measure its recipient's cells."""
    donors, recipients = pairs.donors, pairs.recipients
    bound, floor = BoundEdits(model, edits, len(donors)), NoiseFloor(readout)
    first, sources = grid.sites[0], _sources(model, grid, from_layer)
    tapped = list(dict.fromkeys(sources.values()))
    own_donors: set[int] = set()

    def job(
        engine: Engine, pair: int, donor: Encoded, recipient: Encoded
    ) -> Job[tuple[float, Measured]]:
        require_lined_up(model, first, donor, recipient, at)
        theirs = engine.readings(readout, donor, pair, len(donors), recipient, reference=recipient)
        ours = engine.readings(readout, recipient, pair, len(donors), donor)
        require_same_replies(theirs, ours, donor, recipient, at)
        replies = [0 if axis else len(reading.reply) for reading in ours]
        groups = axis.groups(recipient) if axis else None
        placed = [bound.place(recipient, pair, len(reading.reply)) for reading in ours]
        rows = [
            reading_row(donor, r, taps=[Tap(s, donor.positions_in(s, at, n)) for s in tapped])
            for r, n in zip(theirs, replies, strict=True)
        ]
        if first.in_encoder:  # What it computes does not depend on the reply.
            rows[1:] = [dataclasses.replace(row, taps=()) for row in rows[1:]]
        outcomes = yield rows
        targets = []
        for reading, reply, own, outcome in zip(ours, replies, placed, outcomes, strict=True):
            positions = recipient.positions_in(first, at, reply)
            taps = dict(zip(tapped, outcome.taps or outcomes[0].taps, strict=True))
            values = {each: taps[source] for each, source in sources.items()}
            together = groups or [list(range(len(positions)))]
            target = Target(recipient, reading, positions, values, together, own)
            if from_layer is None and not first.in_encoder:
                unchanged = _unchanged(engine, donor, donor.positions_in(first, at), target)
                target = dataclasses.replace(target, unchanged=unchanged)
            targets.append(target)
        measured = yield from grid.measure(targets)
        total = total_of(theirs, outcomes)[0]
        same_prompt = (donor.ids, donor.image_key) == (recipient.ids, recipient.image_key)
        if same_prompt and not any(placed):
            total = measured.recipient
            own_donors.add(pair)
        floor.see(theirs, total[:1], lambda _: rows)
        grid.show_scores(floor, targets, measured)
        return float(total[0]), measured

    both, roles = list(zip(donors, recipients, strict=True)), ("donor", "recipient")
    found = Work(model, job, both, reuse, batch_size, roles, grid.rows(bool(axis))).run(floor)
    donor_scores = torch.tensor([score for score, _ in found])
    measured = [each for _, each in found]
    recipient_scores = torch.stack([each.recipient[0] for each in measured])
    undefined = why_undefined(model, readout, donor_scores, recipient_scores, floor.value)
    if from_layer is not None and len(own_donors) == len(donors):
        undefined = "transfer is undefined: each prompt is its own donor, so read `effect`"
    elif undefined:
        warnings.warn(undefined, stacklevel=3)
    return result_of(
        grid, donor_scores, measured, axis, undefined=undefined, pair_labels=pairs.labels,
        groups=pairs.groups, noise_floor=floor.value,
        from_layer=None if from_layer is None else tapped[0].layer,
    )  # fmt: skip


def _sources(model: Model, grid: Grid, from_layer: int | None) -> dict[Site, Site]:
    """For each site that is written, the donor's site that is read."""
    if from_layer is None:
        return {site: site for site in grid.sites}
    kind = grid.sites[0].kind
    if not grid.sites[0].in_block:
        raise CredmechError(f"{kind} lies in no layer, so it has no from_layer.")
    return dict.fromkeys(grid.sites, model.sites(kind, as_whole(from_layer, "from_layer"))[0])


def require_same_replies(
    theirs: Sequence[Reading], ours: Sequence[Reading], donor: Encoded, recipient: Encoded, at: At
) -> None:
    """Raise unless both prompts are followed by the same tokens."""
    if [reading.reply for reading in theirs] != [reading.reply for reading in ours]:
        raise CredmechError(
            f"The answers tokenize differently after {donor.label} and {recipient.label}."
        )
    require_reply(ours, at)


def _unchanged(engine: Engine, donor: Encoded, positions: Sequence[int], target: Target) -> int:
    """How many of the patched positions lie in a prefix that the two prompts could share.

    It ends at the recipient's first edit.
    """
    recipient, reply = target.prompt, len(target.reading.reply)
    can_share = all(engine.shares_prefix(p, len(p.ids) + reply) for p in (donor, recipient))
    edited = [0 if edit.site.in_encoder else edit.positions[0] for edit in target.edits]
    shared = min([len(os.path.commonprefix([donor.ids, recipient.ids])), *edited])
    if not can_share or donor.image_key != recipient.image_key or shared < recipient.first_cut:
        return 0
    both = zip(positions, target.positions, strict=False)
    return sum(1 for _ in takewhile(lambda each: each[0] == each[1] < shared, both))


def why_undefined(
    model: Model, readout: Readout, donor: Tensor, recipient: Tensor, floor: float | None
) -> str | None:
    """A gap within rounding is no gap. A log-probability is rounded as its logits are."""
    size, precision = float(torch.cat([donor, recipient]).abs().mean()), model.anatomy.precision
    gap = abs(float((donor.double() - recipient.double()).mean()))
    is_log_p = isinstance(readout, LogitDiff | LogProb)
    rounding = max(1e-4, precision.eps) if is_log_p else 2e-5 * size
    if gap <= (_LEAST_KL if isinstance(readout, KL) else rounding):
        return "transfer is undefined: donors and recipients score the same on average"
    if floor is not None and gap <= floor:
        return (
            f"transfer is undefined: the gap of {gap:.2g} is under the noise floor of {floor:.2g} "
            f"in {precision.name}; compute in float32"
        )
    return None
