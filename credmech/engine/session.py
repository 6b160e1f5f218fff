"""One call of a primitive: take shortcuts, check them against the plain path, fall back."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from credmech.engine.budget import Budget
from credmech.engine.decode import Decoding, Generation
from credmech.engine.execute import Execution
from credmech.engine.foreign import Interference, foreign_hooks, watching
from credmech.engine.forward import Runner
from credmech.engine.gradients import differentiate
from credmech.engine.images import Images, can_reuse_images
from credmech.engine.past import allows_gaps
from credmech.engine.rows import Outcome, Row, Tap, answer_positions
from credmech.engine.verdicts import SHORTCUTS, Verdicts, difference, shortcut_of, verdicts_of
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.memory import ImageMemory
from credmech.model.sites import Site
from credmech.model.torch_hooks import evaluating

_log = logging.getLogger("credmech")
_IMAGE_BYTES = 2**28

Attempt = Callable[[Sequence[int], Collection[str]], list[Outcome]]
Twin = Callable[[Row, Outcome], Row]


class _Differs(Exception):
    """A row that took shortcuts did not match the plain path."""

    def __init__(self, outcome: Outcome, excess: float) -> None:
        super().__init__(f"at {outcome.length} tokens it is {excess:.3g} times the tolerance off")
        self.outcome = outcome


class _NotFinite(CredmechError):
    """The plain path itself gives NaN or infinity, so no fallback can help."""


class Engine:
    """Runs rows for one call. `reuse=False` gives each its own whole pass."""

    def __init__(self, model: Model, reuse: bool = True, batch_size: int | None = None) -> None:
        if not isinstance(model, Model):
            raise CredmechError("The first argument is a model from credmech's load or wrap.")
        if batch_size is not None and batch_size < 1:
            raise CredmechError(f"batch_size must be at least 1, not {batch_size}.")
        self.model = model
        self.budget = Budget.of(model, batch_size)
        self.verdicts = verdicts_of(model)
        self.shortcuts = set(SHORTCUTS if reuse else ["batch"])
        if model.hook_scopes:
            # Hook functions may keep state, so they see each sequence once: no check, no retry.
            self.shortcuts &= {"image"} if self._knows_images() else set()
        if not can_reuse_images(model):
            self.shortcuts.discard("image")
        if not model.anatomy.has_shortcuts:
            self.shortcuts.clear()
        self._foreign = foreign_hooks(model.anatomy) if self.shortcuts else []
        # A hook may act only on whole sequences, so under one, every call sees a plain pass.
        watched = any(hook.in_decoder for hook in self._foreign)
        self._checked = Verdicts(None) if watched else self.verdicts
        self._images = self._image_store()

    def run(self, rows: Sequence[Row]) -> list[Outcome]:
        """Each row's outcome."""

        def attempt(indices: Sequence[int], shortcuts: Collection[str]) -> list[Outcome]:
            some = [rows[index] for index in indices]
            return Execution(self._runner(shortcuts), some, shortcuts, self.budget)()

        shortcuts = self.shortcuts - {"kv_cache", "gaps"}
        return self._run(rows, 0, shortcuts, attempt, lambda row, outcome: row)

    def generate(self, rows: Sequence[Row], decoding: Decoding) -> list[Outcome]:
        """Each row's outcome, whose `value` holds the ids of its reply."""

        def attempt(indices: Sequence[int], shortcuts: Collection[str]) -> list[Outcome]:
            seeds = [decoding.seeds[index] for index in indices] if decoding.seeds else []
            own = dataclasses.replace(decoding, seeds=seeds)
            some = [rows[index] for index in indices]
            return Generation(self._runner(shortcuts), some, shortcuts, self.budget, own)()

        def twin(row: Row, outcome: Outcome) -> Row:
            reply = tuple(outcome.value[:-1].tolist())
            return dataclasses.replace(row, reply=reply, reads=answer_positions(row.prompt, reply))

        shortcuts = self.shortcuts - {"layers"}
        if "gaps" in shortcuts and not allows_gaps(self.model.hf.config):
            shortcuts.remove("gaps")
        return self._run(rows, decoding.max_new_tokens, shortcuts, attempt, twin)

    def gradients(
        self, row: Row, sites: Sequence[Site], positions: Sequence[int]
    ) -> tuple[Tensor, dict[Site, tuple[Tensor, Tensor]]]:
        """A row's value, and at each site its activations with the score's gradient."""
        probed = dataclasses.replace(row, taps=[Tap(site, positions) for site in sites])
        (outcome,) = self.run([probed])
        shortcuts = {shortcut_of(tag) for tag in outcome.tags}
        found = differentiate(self._runner(shortcuts), probed, outcome.taps)
        return outcome.value, dict(zip(sites, zip(outcome.taps, found, strict=True), strict=True))

    def _run(
        self, rows: Sequence[Row], more: int, shortcuts: set[str], attempt: Attempt, twin: Twin
    ) -> list[Outcome]:
        if len(rows) == 1 and not more and self.model.memory is None and not self._knows_images():
            shortcuts = shortcuts - {"image"}  # Nothing to share, so not worth a check.
        lengths = [len(row.ids) + more for row in rows]
        limit = self.model.anatomy.position_limit or max(lengths, default=0)
        short = [index for index, length in enumerate(lengths) if length <= limit]
        long = [index for index, length in enumerate(lengths) if length > limit]
        outcomes: dict[int, Outcome] = {}
        with torch.no_grad(), evaluating(self.model.hf):
            for indices, usable in ((short, shortcuts), (long, shortcuts & {"image", "layers"})):
                if indices:
                    own = [lengths[index] for index in indices]
                    found = self._checked_run(rows, indices, own, usable, attempt, twin)
                    outcomes.update(zip(indices, found, strict=True))
        return [outcomes[index] for index in range(len(rows))]

    def _checked_run(
        self,
        rows: Sequence[Row],
        indices: list[int],
        lengths: list[int],
        usable: set[str],
        attempt: Attempt,
        twin: Twin,
    ) -> list[Outcome]:
        """Give up shortcuts one by one until the result stands; the last one was at fault."""
        shortcuts = self.verdicts.allowed(usable & self.shortcuts, lengths)
        blamed: tuple[str, list[int], str] | None = None
        while True:
            try:
                with watching(self._foreign if shortcuts else []):
                    outcomes = attempt(indices, shortcuts)
                    self._compare([rows[index] for index in indices], outcomes, twin)
                break
            except Interference:
                self.shortcuts, shortcuts, blamed = set(), set(), None
            except torch.OutOfMemoryError:
                if self.budget.rows == 1:
                    raise
                self.budget = self.budget.halved()
            except Exception as error:
                if not shortcuts or self.model.hook_scopes or isinstance(error, _NotFinite):
                    raise
                taken, where = shortcuts, lengths
                if isinstance(error, _Differs):
                    taken, where = {*map(shortcut_of, error.outcome.tags)}, [error.outcome.length]
                suspect = next(shortcut for shortcut in SHORTCUTS if shortcut in taken & shortcuts)
                blamed = (suspect, where, str(error) or type(error).__name__)
                shortcuts = shortcuts - {suspect}
        if blamed is not None:
            self.verdicts.refuse(*blamed)
            _log.warning(
                "The shortcut %r is off for %s: %s.", blamed[0], self.model.name, blamed[2]
            )
        for outcome in outcomes:
            self.verdicts.used.update({shortcut_of(tag) for tag in outcome.tags})
        return outcomes

    def _compare(self, rows: Sequence[Row], outcomes: Sequence[Outcome], twin: Twin) -> None:
        """Run the plain path for the longest row of every kind not yet known to be exact."""

        def priority(index: int) -> tuple[bool, int, bool, int]:
            own = outcomes[index]
            return not own.finite, own.length, bool(rows[index].edits), len(own.tags)

        matched = Verdicts(None)
        for index in sorted(range(len(rows)), key=priority, reverse=True):
            outcome = outcomes[index]
            known = (self._checked, matched)
            unknown = [tag for tag in outcome.tags if not any(v.knows(tag, outcome) for v in known)]
            if outcome.finite and (not unknown or self.model.hook_scopes):
                continue
            row = dataclasses.replace(twin(rows[index], outcome), reduce=None)
            trusted = "image" in outcome.tags and any(
                verdicts.knows("image", outcome) for verdicts in (self.verdicts, matched)
            )
            plain = self._plain(row, ["image"] if trusted else []) if outcome.tags else outcome
            if not plain.finite:
                self._blame(row)
            excess = difference(outcome, plain, self.model.dtype) if outcome.finite else torch.inf
            if excess > 1:
                raise _Differs(outcome, excess)
            matched.accept(outcome)
        for verdicts in (self.verdicts, self._checked):
            for key, length in matched.exact.items():
                verdicts.exact[key] = max(length, verdicts.exact.get(key, 0))

    def _plain(self, row: Row, shortcuts: Collection[str] = ()) -> Outcome:
        return Execution(self._runner(shortcuts), [row], shortcuts, self.budget)()[0]

    def _blame(self, row: Row) -> NoReturn:
        """Raise an error that names the first site at which a row's activations are not finite."""
        anatomy, everywhere = self.model.anatomy, range(len(row.ids))
        kinds = ("resid_pre", "attn_out", "mlp_out", "resid_post")
        sites = [Site(kind, layer) for layer in range(self.model.n_layers) for kind in kinds]
        taps = [Tap(site, everywhere) for site in sites if anatomy.why_not(site) is None]
        found = self._plain(Row(row.prompt, row.reply, row.edits, taps)).taps
        bad = (
            str(tap.site)
            for tap, rows in zip(taps, found, strict=True)
            if not rows.isfinite().all()
        )
        advice = " float16 overflows easily: try bfloat16." * (self.model.dtype == torch.float16)
        raise _NotFinite(
            f"NaN or infinite activations for {row.prompt.label}, first at "
            f"{next(bad, 'the logits')}.{advice}"
        )

    def _knows_images(self) -> bool:
        return any(tag == "image" for tag, _ in self.verdicts.exact)

    def _runner(self, shortcuts: Iterable[str]) -> Runner:
        return Runner(self.model, self._images if "image" in shortcuts else None)

    def _image_store(self) -> Images:
        """The scope's memory if there is one, unless a hook could make what it holds stale."""
        memory = self.model.memory
        if memory is None or any(not hook.in_decoder for hook in self._foreign):
            return Images(self.model, ImageMemory(_IMAGE_BYTES), None)
        weights = tuple(
            (p.data_ptr(), p.is_inference() or p._version) for p in self.model.hf.parameters()
        )
        images = getattr(self.model.processor, "image_processor", None)
        settings = repr((images.to_dict() if images else None, self.model.encoder.image_kwargs))
        return Images(self.model, memory, hash((weights, settings, self.verdicts.setup)))
