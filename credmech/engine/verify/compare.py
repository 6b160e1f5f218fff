"""Compare rows that took shortcuts with the plain path."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice, repeat
from typing import NoReturn

import torch

from credmech.engine.hooks.wiring import Wiring
from credmech.engine.rows import Row, RowOutcome, Tap, answer_positions
from credmech.engine.shortcuts import Shortcut, ShortcutError, Use
from credmech.engine.verify.checked import Checked
from credmech.engine.verify.noise import Noise, Plain, distance
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.sites import NATIVE, Site, TensorRole

_FURTHER_ROWS = 2
"""How many more rows are measured before a shortcut is refused."""


def verify(
    model: Model,
    rows: Sequence[Row],
    outcomes: Sequence[RowOutcome],
    checked: Checked,
    plain: Plain,
) -> None:
    """Run the plain path for the riskiest row and the longest of every use that is not yet checked.

    A mismatch raises `ShortcutError`, and then nothing is added to `checked`.
    """

    def priority(index: int) -> tuple[bool, int, int, bool, bool, int]:
        row, outcome = rows[index], outcomes[index]
        has_function = any(edit.op.function for edit in row.edits)
        columns = outcome.length + outcome.gap
        return (
            not outcome.finite,
            columns,
            outcome.gap,
            has_function,
            bool(row.edits),
            len(outcome.uses),
        )

    matched = Checked(dict(checked.exact), dict(checked.risk))
    noise = Noise(plain, model.anatomy.precision)
    order = sorted(range(len(rows)), key=priority, reverse=True)
    for index in _riskiest_first(order, outcomes):
        outcome = outcomes[index]
        # Image features are checked as they are made.
        uses = outcome.uses - {Use(Shortcut.IMAGE)}
        uses |= {
            Use(use.shortcut, f"{use.case} {kind}")
            for use in uses
            for kind in _layout_sensitive_sites(rows[index])
        }
        if outcome.finite and all(matched.knows(use, outcome.length_for(use)) for use in uses):
            continue
        row = as_read(rows[index], outcome)
        twin = plain(row) if uses else outcome
        if not twin.finite:
            _raise_not_finite(model, row, plain)
        kinds = {use.kind for use in uses}
        others = (i for i in order if i != index and outcomes[i].finite)
        same_uses = (i for i in others if any(use.kind in kinds for use in outcomes[i].uses))
        further = ((as_read(rows[i], outcomes[i]), outcomes[i]) for i in same_uses)
        excess = excess_of(noise, row, outcome, twin, further)
        if excess > 1:
            why = (
                f"at {outcome.length} tokens it is off by {excess:.3g} times what rounding explains"
            )
            raise ShortcutError(why, {use.shortcut for use in uses}, [outcome.length])
        for use in uses:
            matched.accept(use, outcome.length_for(use))
    checked.exact, checked.risk = matched.exact, matched.risk


def _riskiest_first(order: list[int], outcomes: Sequence[RowOutcome]) -> list[int]:
    """The same rows. Once each use's riskiest has matched, the others need not be compared."""
    riskiest: dict[tuple[Shortcut, str], tuple[int, int]] = {}
    for index in order:
        for use in outcomes[index].uses:
            if use.kind not in riskiest or use.risk > riskiest[use.kind][0]:
                riskiest[use.kind] = use.risk, index
    leading = {index for _, index in riskiest.values()}
    return sorted(order, key=lambda index: index not in leading)


def _layout_sensitive_sites(row: Row) -> set[str]:
    """The kinds of a row's sites that depend on the batch's layout. Each is checked apart."""
    kinds = {edit.site.spec for edit in row.edits} | {tap.site.spec for tap in row.taps}
    wirings = {type(edit.op).__name__ for edit in row.edits if isinstance(edit.op, Wiring)}
    return wirings | {kind.name for kind in kinds if kind.by_key or kind.role is TensorRole.KERNEL}


def excess_of(
    noise: Noise,
    row: Row,
    fast: RowOutcome,
    twin: RowOutcome,
    further: Iterable[tuple[Row, RowOutcome]] = (),
) -> float:
    """How far a row lies from its plain `twin`, in units of what rounding explains.

    In low precision noise has a long tail, as when one token goes to another expert. If this
    row's noise does not explain the distance, `further` rows are measured too.
    """
    if not fast.finite:
        return torch.inf
    observed = distance(fast, twin, noise.precision)
    if not noise.precision.is_low:  # Noise past fp32's tolerance is no rounding, but int8's, say.
        return float(observed.max())
    explained = noise.explains(observed, row, twin)
    for other, other_fast in islice(chain(further, repeat((row, fast))), _FURTHER_ROWS):
        if explained:
            break
        plain = twin if other is row else noise.plain(other)
        observed = observed.maximum(distance(other_fast, plain, noise.precision))
        explained = noise.explains(observed, other, plain)
    return noise.excess(observed)


def as_read(row: Row, outcome: RowOutcome) -> Row:
    """The sequence that the model read for a row, with any reply that it generated."""
    row = replace(row, encoder_taps=())
    if row.decoding is None:
        return replace(row, reduce=None, objective=None)
    reply = tuple(outcome.value[:-1].tolist())
    return replace(row, reply=reply, reads=answer_positions(row.prompt, reply), decoding=None)


def _raise_not_finite(model: Model, row: Row, plain: Plain) -> NoReturn:
    """Name the first site at which a row's activations are not finite."""
    sites = [Site(kind, layer) for layer in range(model.n_layers) for kind in NATIVE]
    usable = [site for site in sites if site.spec.in_stream and not model.anatomy.why_not(site)]
    taps = [Tap(site, range(len(row.ids))) for site in usable]
    activations = plain(Row(row.prompt, row.reply, row.edits, taps)).taps
    bad = (
        site for site, rows in zip(usable, activations, strict=True) if not rows.isfinite().all()
    )
    is_fp16 = model.anatomy.precision.name == "float16"
    advice = " float16 overflows easily: try bfloat16." if is_fp16 else ""
    raise CredmechError(
        f"NaN or infinite activations for {row.prompt.label}, first at "
        f"{next(bad, 'the logits')}.{advice}"
    )
