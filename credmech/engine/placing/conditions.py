"""Edits that act only where a gate is open, or only while a reply is thinking.

A gate's monitor is read by a `Watch`, which is placed as one more edit. So the planner knows the
layers and tokens that it needs, and shares no work that it would change.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from credmech.edits import Edit
from credmech.edits.monitor import Gate, Watch
from credmech.engine.rows import PlacedEdit, Watched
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


def with_watches(edits: Sequence[EditAtSites]) -> Iterator[EditAtSites | Edit]:
    """The edits with their `watch`. Before a gate's first use come the edits that read its monitor.

    A monitor reads its site as a cache would, after the edits there. But if its gate governs one
    of those, it reads what that one is given.
    """
    first_use: dict[str, int] = {}
    at_own_site: dict[str, int] = {}
    for index, bound in enumerate(edits):
        if gate := bound.edit.when:
            _require_read_first(gate, bound.sites)
            first_use.setdefault(gate.digest, index)
            if gate.site in bound.sites:
                at_own_site.setdefault(gate.digest, index)
    readers: dict[int, dict[Watch, Edit]] = {}
    gated = list(edits)
    for index, bound in enumerate(edits):
        if gate := bound.edit.when:
            at, skipped = (
                (bound.edit.at, bound.edit.skipped_ids) if gate.at is None else (gate.at, None)
            )
            watch = gate.watch([at, skipped], is_last=gate.digest not in at_own_site)
            place = at_own_site.get(gate.digest, first_use[gate.digest])
            reader = replace(Edit.watching(watch, at), skipped_ids=skipped)
            readers.setdefault(place, {})[watch] = reader
            gated[index] = replace(bound, watch=watch)
    for index, bound in enumerate(gated):
        yield from readers.get(index, {}).values()
        yield bound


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


class ThoughtSoFar:
    """A row's edits while its reply is generated. `add` extends those that act on thoughts."""

    def __init__(self, edits: Sequence[PlacedEdit], n_prompt: int) -> None:
        self._n_prompt = n_prompt
        self._growing: dict[int, list[int]] = {}
        self.edits = [self._narrowed(edit) for edit in edits]

    @property
    def is_needed(self) -> bool:
        return bool(self._growing)

    def add(self, position: int) -> None:
        """Note that the reply's newest token is in a thought."""
        for positions in self._growing.values():
            positions.append(position)

    def _narrowed(self, edit: PlacedEdit) -> PlacedEdit:
        if not isinstance(edit, ConditionalEdit):
            return edit
        if edit.if_thinking:
            edit = replace(edit, positions=self._in_prompt(edit.positions))
        if edit.keys_if_thinking and edit.keys:
            edit = replace(edit, keys=self._in_prompt(edit.keys))
        return edit

    def _in_prompt(self, positions: Sequence[int]) -> Sequence[int]:
        if positions[-1] < self._n_prompt:
            return positions
        given = list(positions[: bisect_left(positions, self._n_prompt)])
        return self._growing.setdefault(id(positions), given)


def as_decided(edits: Sequence[PlacedEdit], watched: Watched) -> list[PlacedEdit]:
    """The edits with each gate firing where it was seen to, whatever its monitor reads.

    A value near the threshold may fall on either side by rounding, so a check replays decisions.
    """
    decided = {e.op: replace(e.op, monitor=None) for e in edits if isinstance(e.op, Watch)}
    fixed = []
    for edit in edits:
        if isinstance(edit.op, Watch):
            fired = sorted(watched.get(edit.op, ())) if edit.op.gate else []
            edit = PlacedEdit(edit.site, fired, decided[edit.op])
        elif isinstance(edit, ConditionalEdit):
            edit = replace(edit, watches=tuple(decided.get(watch, watch) for watch in edit.watches))
        if edit.positions and (edit.keys is None or edit.keys):
            fixed.append(edit)
    return fixed
