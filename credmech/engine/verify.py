"""Compare rows that took shortcuts with the plain path."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor

from credmech.engine.checked import Checked
from credmech.engine.rows import Outcome, Row, Tap, answer_positions
from credmech.engine.shortcuts import Shortcut, ShortcutError, Use
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.sites import NATIVE, Site

Plain = Callable[[Row], Outcome]

_SPREAD = {torch.bfloat16: 0.06, torch.float16: 0.01}
"""What rounding explains in 16 bits, as a share of the values' spread."""
_FP32 = 5e-5
"""And in 32, as a share of the largest value."""


def verify(
    model: Model, rows: Sequence[Row], outcomes: Sequence[Outcome], known: Checked, plain: Plain
) -> None:
    """Run the plain path for the longest row of every use that is not yet checked.

    A mismatch raises `ShortcutError`, and then nothing is added to what is `known`.
    """

    def priority(index: int) -> tuple[bool, int, bool, bool, int]:
        row, own = rows[index], outcomes[index]
        has_function = any(edit.op.function for edit in row.edits)
        return not own.finite, own.length, has_function, bool(row.edits), len(own.uses)

    matched = Checked(dict(known.exact))
    for index in sorted(range(len(rows)), key=priority, reverse=True):
        outcome = outcomes[index]
        # Image features are checked as they are made.
        uses = outcome.uses - {Use(Shortcut.IMAGE)}
        if outcome.finite and all(matched.knows(use, outcome.length_for(use)) for use in uses):
            continue
        row = _as_read(rows[index], outcome)
        twin = plain(row) if uses else outcome
        if not twin.finite:
            _raise_not_finite(model, row, plain)
        excess = difference(outcome, twin, model.dtype) if outcome.finite else torch.inf
        if excess > 1:
            why = f"at {outcome.length} tokens it is {excess:.3g} times the tolerance off"
            raise ShortcutError(why, {use.shortcut for use in uses}, [outcome.length])
        for use in uses:
            matched.accept(use, outcome.length_for(use))
    known.exact = matched.exact


def difference(fast: Outcome, plain: Outcome, dtype: torch.dtype) -> float:
    """How far two paths lie apart, in units of what rounding in `dtype` explains."""
    pairs: list[tuple[Tensor, Tensor]] = list(zip(fast.taps, plain.taps, strict=True))
    if fast.sample is not None and plain.sample is not None:
        ruled_out = plain.sample.isneginf() & fast.sample.isneginf()
        pairs.append(
            (fast.sample.masked_fill(ruled_out, 0), plain.sample.masked_fill(ruled_out, 0))
        )
    worst = [torch.zeros(())]
    for a, b in pairs:
        a, b = a.flatten(1), b.flatten(1)
        if dtype in _SPREAD:
            # Low precision moves single values far, so compare root mean squares. A shift of all
            # logits together changes no probability.
            rounding = _SPREAD[dtype] * b.std(-1, correction=0)
            ratio = (a - b).std(-1, correction=0) / (rounding + 1e-6)
        else:
            ratio = (a - b).abs().amax(-1) / (_FP32 * b.abs().amax(-1) + 1e-6)
        worst.append(ratio.max())
    return float(torch.stack(worst).max().nan_to_num(torch.inf))


def _as_read(row: Row, outcome: Outcome) -> Row:
    """The sequence that the model read for a row, with any reply that it generated."""
    if row.decoding is None:
        return replace(row, reduce=None, objective=None)
    reply = tuple(outcome.value[:-1].tolist())
    return replace(row, reply=reply, reads=answer_positions(row.prompt, reply), decoding=None)


def _raise_not_finite(model: Model, row: Row, plain: Plain) -> NoReturn:
    """Name the first site at which a row's activations are not finite."""
    sites = [Site(kind, layer) for layer in range(model.n_layers) for kind in NATIVE]
    usable = [site for site in sites if site.spec.in_stream and not model.anatomy.why_not(site)]
    taps = [Tap(site, range(len(row.ids))) for site in usable]
    found = plain(Row(row.prompt, row.reply, row.edits, taps)).taps
    bad = (site for site, rows in zip(usable, found, strict=True) if not rows.isfinite().all())
    advice = " float16 overflows easily: try bfloat16." if model.dtype == torch.float16 else ""
    raise CredmechError(
        f"NaN or infinite activations for {row.prompt.label}, first at "
        f"{next(bad, 'the logits')}.{advice}"
    )
