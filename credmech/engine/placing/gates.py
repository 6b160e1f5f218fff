"""Edits that act only where a gate is open, or only while a reply is thinking.

A gate's monitor is read by a `Watch`, which is placed as one more edit. So the planner knows the
layers and tokens that it needs, and shares no work that it would change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from credmech.edits import Edit
from credmech.edits.monitor import Gate, Watch
from credmech.engine.rows import PlacedEdit
from credmech.errors import CredmechError
from credmech.positions import At, parts_of
from credmech.sites import Site


@dataclass(frozen=True, eq=False)
class ConditionalEdit(PlacedEdit):
    """Acts at those of its positions where the gates of all `watches` are open.

    With `if_thinking`, the positions in a reply that is being generated count only within a
    thought. `keys_if_thinking` says the same of its keys.
    """

    digest_tag = "Conditional"

    watches: tuple[Watch, ...] = ()
    if_thinking: bool = False
    keys_if_thinking: bool = False


@dataclass(frozen=True)
class EditAtSites:
    """An edit, the sites that it stands for in one model, and the `Watch` of its gate."""

    edit: Edit
    sites: list[Site]
    watch: Watch | None = None


def watches_of(edit: PlacedEdit) -> tuple[Watch, ...]:
    """The watches whose gates must be open for an edit to act."""
    return edit.watches if isinstance(edit, ConditionalEdit) else ()


def with_watches(
    edits: Sequence[Edit], sites_of: Callable[[Edit], list[Site]]
) -> list[EditAtSites]:
    """The edits at their sites, and among them those that read their gates' monitors.

    A monitor reads its site as a cache would, after the edits there. But if its gate governs one
    of those, it reads what the first such edit is given.
    """
    bound = [EditAtSites(edit, sites_of(edit)) for edit in edits]
    first_at_own_site: dict[str, int] = {}
    for index, item in enumerate(bound):
        if (gate := item.edit.when) and gate.site in item.sites:
            first_at_own_site.setdefault(gate.digest, index)
    readers_before: dict[int, dict[Watch, Edit]] = {}
    for index, item in enumerate(bound):
        if gate := item.edit.when:
            _require_read_first(gate, item.sites)
            watch, reader = _reader(item.edit, gate, gate.digest not in first_at_own_site)
            readers_before.setdefault(first_at_own_site.get(gate.digest, 0), {})[watch] = reader
            bound[index] = replace(item, watch=watch)
    in_order = []
    for index, item in enumerate(bound):
        readers = readers_before.get(index, {}).values()
        in_order += [*(EditAtSites(reader, sites_of(reader)) for reader in readers), item]
    return in_order


def _reader(edit: Edit, gate: Gate, after_edits: bool) -> tuple[Watch, Edit]:
    """The watch for an edit's gate, and the edit that places it."""
    at, skipped_ids = (edit.at, edit.skipped_ids) if gate.at is None else (gate.at, None)
    watch = gate.watch([at, skipped_ids], after_edits=after_edits)
    return watch, replace(Edit.watching(watch, at), skipped_ids=skipped_ids)


def _require_read_first(gate: Gate, sites: Sequence[Site]) -> None:
    first = min(sites, key=lambda site: site.order)
    if gate.site.in_encoder != first.in_encoder:
        raise CredmechError(
            f"A gate at {gate.site} cannot govern an edit at {first}: the image encoder's patches "
            "are not the decoder's tokens."
        )
    if gate.site.order > first.order:
        raise CredmechError(
            f"The gate reads {gate.site}, which comes after the edit at {first}. Fit the probe at "
            "or below that site, or edit only later layers."
        )


def names_only_thoughts(at: At | None) -> bool:
    """Whether `at` names a reply's tokens if they are in a thought, and not otherwise."""
    parts = () if at is None else parts_of(at)
    return "thinking" in parts and "all" not in parts and "generated" not in parts
