"""Compare rows that took shortcuts with the plain path."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice, repeat
from typing import NoReturn

import torch

from credmech.engine.hooks.wiring import Wiring
from credmech.engine.rows import Row, RowOutcome, Tap, answer_positions
from credmech.engine.shortcuts import LAST_MLP, Shortcut, ShortcutError, Use
from credmech.engine.verify.checked import Checked
from credmech.engine.verify.decisions import as_decided
from credmech.engine.verify.noise import Noise, Plain, distance
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.sites import NATIVE, Site, TensorRole

_FURTHER_ROWS = 2
"""How many more rows are measured before a shortcut is refused."""
_AT_ANY_DEPTH = {LAST_MLP, Use(Shortcut.IMAGE)}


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
    matched = Checked(dict(checked.exact), dict(checked.risk))
    noise = Noise(plain, model.anatomy.precision)
    all_uses = list(map(_uses_to_check, rows, outcomes))
    _add_depths(all_uses, outcomes)
    for index in _fewest_rows(rows, outcomes, all_uses, matched):
        outcome, uses = outcomes[index], all_uses[index]
        row = as_read(rows[index], outcome)
        twin = plain(row) if uses else outcome
        if not twin.finite:
            _raise_not_finite(model, row, plain)
        kinds = {use.kind for use in uses}
        others = (i for i, other in enumerate(outcomes) if i != index and other.finite)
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


def _uses_to_check(row: Row, outcome: RowOutcome) -> set[Use]:
    uses = outcome.uses - {Use(Shortcut.IMAGE)}  # Image features are checked as they are made.
    kinds = _layout_sensitive_sites(row) if uses else ()
    return uses | {Use(use.shortcut, f"{use.case} {kind}") for use in uses for kind in kinds}


def _add_depths(all_uses: list[set[Use]], outcomes: Sequence[RowOutcome]) -> None:
    """A row that crosses few blocks says little of a mask or a cache. So each shortcut has one more
    case, in its deepest rows, for the range between two powers of two that their depth lies in.
    """
    depths = [outcome.depth.bit_length() for outcome in outcomes]
    by_row = [{use.shortcut for use in outcome.uses - _AT_ANY_DEPTH} for outcome in outcomes]
    for shortcut in set().union(*by_row):
        takers = [index for index, shortcuts in enumerate(by_row) if shortcut in shortcuts]
        deepest = max(depths[index] for index in takers)
        for index in takers:
            if depths[index] == deepest:
                all_uses[index].add(Use(shortcut, f"under {2**deepest} blocks"))


def _fewest_rows(
    rows: Sequence[Row], outcomes: Sequence[RowOutcome], all_uses: list[set[Use]], known: Checked
) -> list[int]:
    """Few rows that hold each new use at its highest risk, and at its longest in each range.

    A row that is not finite comes first. After that, rows with a function or an edit are preferred.
    """
    highest: dict[tuple[object, ...], tuple[int, set[int]]] = {}
    for index, (outcome, uses) in enumerate(zip(outcomes, all_uses, strict=True)):
        for use in uses:
            if known.knows(use, length := outcome.length_for(use)):
                continue
            for goal, value in [(use.kind, use.risk), ((*use.kind, length.bit_length()), length)]:
                if goal not in highest or value > highest[goal][0]:
                    highest[goal] = value, set()
                if value == highest[goal][0]:
                    highest[goal][1].add(index)

    def priority(index: int) -> tuple[bool, bool, int, int, int]:
        edits, outcome = rows[index].edits, outcomes[index]
        has_function = any(edit.op.function for edit in edits)
        n_goals = sum(index in holders for holders in unmet)
        return has_function, bool(edits), n_goals, outcome.length + outcome.gap, -index

    chosen = [index for index, outcome in enumerate(outcomes) if not outcome.finite][:1]
    unmet = [holders for _, holders in highest.values()]
    while unmet:
        chosen.append(max(set().union(*unmet), key=priority))
        unmet = [holders for holders in unmet if chosen[-1] not in holders]
    return chosen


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
    edits = outcome.reply_edits if row.decoding else row.edits
    row = replace(row, edits=as_decided(edits, outcome.watched), encoder_taps=())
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
