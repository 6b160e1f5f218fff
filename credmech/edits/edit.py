"""An edit as a value: which site, which positions, which operation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from credmech.edits.monitor import Gate, Watch
from credmech.edits.ops import Op
from credmech.edits.selection import Selection
from credmech.errors import CredmechError
from credmech.positions import At, as_at
from credmech.sites import Site
from credmech.store.digests import digest
from credmech.store.origin import Origin


@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    """A change to activations, as data. Build one with `steer`, `ablate`, `replace` and so on.

    It holds its own copy of what it was built from. Edits with the same content are equal.

    Args:
        ops: One operation for everything, or one for each of the `prompts` in each of `op_layers`.
        layers: The layers in which it acts at this kind of site, if not the site's own.
        shape: That of one token's activation, or its flat width, where the edit needs one.
        keys: For an edit of attention, the positions that those of `at` attend to.
        selection: The heads or neurons that its operations are confined to.
        detached: Whether it holds a copy of a tensor that required a gradient.
        unclear_rows: For a replacement of one head, the length of the values' first axis, which was
            read as heads. If it equals the number of prompts or positions, the edit is refused.
        needs_bos: Whether it holds an SAE that was trained on text with a BOS.
        module: The part of the block whose own output that SAE was trained on, if not the site.
        skipped_ids: Given if `at` is that SAE's default. Special tokens, these further token ids
            and an outsize first token are then left alone.
        when: The gate that must be open at a token for the edit to act there.
        everywhere: Whether it acts on all that enters the decoder's stream, from `site` on.
    """

    digest_tag = "Edit"

    site: Site
    at: At
    ops: tuple[Op, ...]
    layers: Literal["all"] | tuple[int, ...] | None = None
    origin: Origin | None = None
    shape: tuple[int, ...] | None = None
    op_layers: tuple[int, ...] | None = None
    prompts: int | None = None
    keys: At | None = None
    selection: Selection | None = None
    detached: bool = False
    unclear_rows: int | None = None
    needs_bos: bool = False
    module: str | None = None
    skipped_ids: tuple[int, ...] | None = None
    when: Gate | None = None
    everywhere: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "at", as_at(self.at))
        if self.keys is not None:
            object.__setattr__(self, "keys", as_at(self.keys))
        if not isinstance(self.when, Gate | None):
            raise CredmechError(
                f"when= takes a gate, such as probe.above(0.5), not {self.when!r:.80}."
            )

    @classmethod
    def watching(cls, watch: Watch, at: At) -> "Edit":
        """The edit that changes nothing, and has a monitor read at some tokens."""
        monitor = watch.monitor
        assert monitor is not None
        return cls(
            Site.parse(monitor.site),
            at,
            (watch,),
            origin=monitor.origin,
            shape=monitor.shape,
            needs_bos=monitor.needs_bos,
            module=monitor.module,
        )

    def op_at(self, site: Site, prompt: int) -> Op:
        """The operation at one of the edit's sites, for the prompt of that index."""
        if self.op_layers is not None and site.layer not in self.op_layers:
            raise CredmechError(f"The reference activations hold nothing at {site}.")
        step = 0 if self.op_layers is None else self.op_layers.index(site.layer)
        index = step if self.prompts is None else step * self.prompts + prompt
        # Rows share work where they hold the very same operation.
        return self._at_sites.setdefault((index, site), self.ops[index].at_site(site))

    def for_prompts(self, start: int, count: int) -> "Edit":
        """The edit for `count` of its prompts, from number `start` on."""
        if self.prompts is None:
            return self
        kept = range(self.prompts)[start : start + count]
        ops = tuple(op for index, op in enumerate(self.ops) if index % self.prompts in kept)
        return replace(self, ops=ops, prompts=len(kept))

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the edit's content. A `transform`'s function is not part of it."""
        return digest(self)

    def content(self) -> tuple[object, ...]:
        """What decides the result. The origin only says which models to refuse."""
        content = self.site, self.at, self.ops, self.layers, self.op_layers, self.prompts
        if self.everywhere:
            return *content, self.keys, self.skipped_ids, self.when, "everywhere"
        if self.when is not None:
            return *content, self.keys, self.skipped_ids, self.when
        if self.skipped_ids is not None:
            return *content, self.keys, self.skipped_ids
        return content if self.keys is None else (*content, self.keys)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Edit):
            return NotImplemented
        return (self.digest, self._functions) == (other.digest, other._functions)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        site = self.site.name if self.keys is None else self.site.kind
        where = "everywhere" if self.everywhere else f"site={site!r}"
        parts = [repr(self.ops[0].without_selection), where, f"at={self.at!r}"]
        if self.selection is not None:
            parts.append(repr(self.selection))
        if self.keys is not None:
            parts.append(f"keys={self.keys!r}")
        if self.skipped_ids is not None:
            parts.append("special tokens skipped")
        if self.layers is not None:
            parts.append(f"layers={self.layers!r}")
        if self.prompts is not None:
            parts.append(f"prompts={self.prompts}")
        if self.when is not None:
            parts.append(f"when={self.when}")
        return f"Edit({', '.join(parts)})"

    @cached_property
    def _at_sites(self) -> dict[tuple[int, Site], Op]:
        return {}

    @property
    def _functions(self) -> list[Callable[..., object]]:
        return [op.function.fn for op in self.ops if op.function]
