"""Pairs of donors and recipients, and the rows that patch a grid's cells between them."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import pandas as pd
import torch
from torch import Tensor

from credmech.arguments import as_whole
from credmech.engine import (
    BoundEdits,
    Engine,
    Job,
    NoiseFloor,
    Row,
    Work,
    reading_row,
    score_and_mass,
)
from credmech.engine.jobs import OtherModel, OtherRow
from credmech.engine.relatives import Relatives
from credmech.engine.relatives.divergence import ModelDivergence
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.patching.alignment import require_lined_up
from credmech.patching.axes import PositionAxis
from credmech.patching.grid import (
    GridScores,
    PatchGrid,
    PatchTarget,
    require_reply,
    result_of,
)
from credmech.patching.result import PatchResult
from credmech.positions import At
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.labels import groups_in, pair_labels, require_paired
from credmech.readouts import KL, Choice, LogitDiff, LogProb, Loss, Readout, require_fit
from credmech.readouts.readings import Reading
from credmech.scoring import Edits
from credmech.sites import Site

_LEAST_KL = 1e-9
"""A KL below this is rounding: it is about the square of the error in fp32 logits."""


@dataclass(frozen=True)
class Pairs:
    """Donors and recipients, one to one, with each pair's labels and the name of its groups."""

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
        labels = pair_labels(donors, recipients)
        donors, recipients = as_prompts(donors), as_prompts(recipients)
        if len(donors) != len(recipients):
            raise CredmechError(
                f"There are {len(donors)} {names[0]} for {len(recipients)} {names[1]}."
            )
        groups_in(labels, groups)
        return cls(donors, recipients, labels, groups)


def run_grid(
    model: Model,
    pairs: Pairs,
    readout: Readout,
    grid: PatchGrid,
    at: At,
    axis: PositionAxis | None = None,
    from_layer: int | None = None,
    edits: Edits = (),
    reuse: bool = True,
    batch_size: int | None = None,
    relatives: Relatives | None = None,
) -> PatchResult:
    """Run each donor to read its activations, and then score its recipient in every cell.

    With `relatives`, the donors run on its `other`.
    """
    donors, recipients = pairs.donors, pairs.recipients
    bound_edits, floor = BoundEdits(model, edits, len(donors)), NoiseFloor(readout)
    first, sources = grid.sites[0], _donor_sites(model, grid, from_layer)
    tapped = list(dict.fromkeys(sources.values()))
    self_patched: set[int] = set()
    other, divergence = None, None
    if relatives:
        relatives.require_same_sites(tapped)
        relatives.require_same_inputs(donors, "donor")
        if isinstance(readout, KL):
            divergence = ModelDivergence(relatives, readout, floor, reuse)
        held_bytes = divergence.held_bytes if divergence else None
        other = OtherModel(relatives.other, relatives.share_images, held_bytes)

    def job(
        engine: Engine, pair: int, donor: Encoded, recipient: Encoded
    ) -> Job[tuple[float, GridScores]]:
        require_lined_up(model, first, donor, recipient, at)
        if relatives:
            relatives.require_same_answers(readout, donor, pair, len(donors))
        reader = relatives.cautious_engine(engine, donor) if relatives else engine
        donor_readings, readings = pair_readings(
            reader, readout, donor, recipient, pair, len(donors)
        )
        require_reply(recipient, readings, at)
        donor_readings = engine.without_mass(donor_readings)
        readings = engine.without_mass(readings) if grid.method == "gradient" else readings
        reply_lengths = [0 if axis else len(reading.reply) for reading in readings]
        position_groups = axis.groups(recipient) if axis else None
        placed = [bound_edits.place(recipient, pair, len(reading.reply)) for reading in readings]
        rows: list[Row] = []
        for reading, reply_length in zip(donor_readings, reply_lengths, strict=True):
            # The image encoder's activations do not depend on the reply, so one row reads them.
            sites = [] if first.in_encoder and rows else tapped
            taps = [grid.tap(site, donor.positions_in(site, at, reply_length)) for site in sites]
            row = Row(donor, taps=taps) if divergence else reading_row(donor, reading, taps=taps)
            rows.append(OtherRow(**vars(row)) if relatives else row)
        # A gradient's own rows cannot run beside the draws, which take none.
        if grid.method == "gradient" and not divergence:
            outcomes = yield from floor.run_with_draws(rows, donor_readings, rows)
        else:
            outcomes = yield rows
        same_prompt = (donor.ids, donor.image_key) == (recipient.ids, recipient.image_key)
        is_own_donor, targets = same_prompt and not any(placed), []
        for index, (reading, outcome) in enumerate(zip(readings, outcomes, strict=True)):
            positions = recipient.positions_in(first, at, reply_lengths[index])
            activations = dict(zip(tapped, outcome.taps or outcomes[0].taps, strict=True))
            values = {site: activations[source] for site, source in sources.items()}
            if grid.subspace:
                for site, rows_at_site in values.items():
                    grid.subspace.require_fit(site, rows_at_site.shape[1:])
            together = position_groups or [list(range(len(positions)))]
            target = PatchTarget(recipient, reading, positions, values, together, placed[index])
            if relatives and is_own_donor and from_layer is None and reuse:
                target = replace(target, same_sites=set(filter(relatives.is_shared, tapped)))
            elif not relatives and from_layer is None and not first.in_encoder:
                unchanged = _count_unchanged(engine, donor, donor.positions_in(first, at), target)
                target = replace(target, unchanged=unchanged)
            targets.append(target)
        measured = yield from grid.measure(targets, floor)
        if divergence:
            grid.update_noise_floor(floor, targets, measured)
            return (yield from divergence.measure(recipient, donor)), measured
        total = score_and_mass(donor_readings, outcomes)[0]
        if is_own_donor and not relatives:
            total = measured.recipient
            self_patched.add(pair)
        floor.add_scores(donor_readings, total[:1], lambda _: rows)
        grid.update_noise_floor(floor, targets, measured)
        return float(total[0]), measured

    units, roles = list(zip(donors, recipients, strict=True)), ("donor", "recipient")
    n_rows = grid.rows_per_prompt(bool(axis))
    work = Work(model, job, units, reuse, batch_size, roles, n_rows, other=other)
    donor_scores, measured = zip(*work.run(floor), strict=True)
    result = replace(result_of(grid, measured, axis), donor=torch.tensor(donor_scores))
    undefined = why_undefined(model, readout, result.donor, result.recipient, floor.value)
    if from_layer is not None and len(self_patched) == len(donors):
        undefined = "transfer is undefined: each prompt is its own donor, so read `effect`"
    elif undefined:
        warnings.warn(undefined, stacklevel=3)
    source = "from another model" if relatives else None
    return replace(
        result,
        selection=", ".join(filter(None, [result.selection, source])) or None,
        undefined=undefined,
        pair_labels=pairs.labels,
        groups=pairs.groups,
        noise_floor=floor.value,
        from_layer=None if from_layer is None else tapped[0].layer,
    )


def _donor_sites(model: Model, grid: PatchGrid, from_layer: int | None) -> dict[Site, Site]:
    """For each site that is written, the donor's site that is read."""
    if from_layer is None:
        return {site: site for site in grid.sites}
    kind = grid.sites[0].kind
    if not grid.sites[0].in_block:
        raise CredmechError(f"{kind} lies in no layer, so it has no from_layer.")
    return dict.fromkeys(grid.sites, model.sites(kind, as_whole(from_layer, "from_layer"))[0])


def pair_readings(
    engine: Engine, readout: Readout, donor: Encoded, recipient: Encoded, pair: int, n_pairs: int
) -> tuple[list[Reading], list[Reading]]:
    """The donor's and the recipient's readings. Raises unless their answers tokenize alike."""
    donor_readings = engine.readings(readout, donor, pair, n_pairs, recipient, reference=recipient)
    readings = engine.readings(readout, recipient, pair, n_pairs, donor)
    if [reading.reply for reading in donor_readings] != [reading.reply for reading in readings]:
        raise CredmechError(
            f"The answers tokenize differently after {donor.label} and {recipient.label}."
        )
    return donor_readings, readings


def _count_unchanged(
    engine: Engine, donor: Encoded, positions: Sequence[int], target: PatchTarget
) -> int:
    """How many patched positions lie in the prompts' common prefix, before the first edit."""
    recipient, reply = target.prompt, len(target.reading.reply)
    can_share = all(engine.shares_prefix(p, len(p.ids) + reply) for p in (donor, recipient))
    edited = [0 if edit.site.in_encoder else edit.positions[0] for edit in target.edits]
    shared = min([len(os.path.commonprefix([donor.ids, recipient.ids])), *edited])
    if not can_share or donor.image_key != recipient.image_key or shared < recipient.first_split:
        return 0
    both = zip(positions, target.positions, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1] < shared, both))


def why_undefined(
    model: Model, readout: Readout, donor: Tensor, recipient: Tensor, floor: float | None
) -> str | None:
    """Why `transfer` is undefined, or None: a gap within rounding error counts as 0.

    A log-probability has the absolute error of its logits, and any other score a relative error.
    """
    size, precision = float(torch.cat([donor, recipient]).abs().mean()), model.anatomy.precision
    gap = abs(float((donor.double() - recipient.double()).mean()))
    is_log_p = isinstance(readout, LogitDiff | LogProb | Choice | Loss)
    rounding = max(1e-4, precision.eps) if is_log_p else 2e-5 * size
    if gap <= (_LEAST_KL if isinstance(readout, KL) else rounding):
        return "transfer is undefined: donors and recipients score the same on average"
    if floor is not None and gap <= floor:
        return (
            f"transfer is undefined: the gap of {gap:.2g} is under the noise floor of {floor:.2g} "
            f"in {precision.name}; compute in float32"
        )
    return None
