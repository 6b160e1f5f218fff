"""Plan, execute and verify a list of rows. If a shortcut fails, run them again without it."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from credmech.engine.hooks.encoder import (
    ImageVariants,
    merge_encoder_taps,
    require_finite_taps,
    works_in_encoder,
)
from credmech.engine.hooks.wiring import has_edges
from credmech.engine.over_positions import kl_reading, loss_reading
from credmech.engine.placing.functions import with_fixed_draws
from credmech.engine.plan.budget import Budget
from credmech.engine.plan.passes import Plan
from credmech.engine.plan.planner import ModelFacts, make_plan
from credmech.engine.rows import Row, RowOutcome, keeps_graph
from credmech.engine.run.decode import recorded
from credmech.engine.run.deferred_head import DeferredHead, needs_deferred_head
from credmech.engine.run.execute import execute
from credmech.engine.run.forward import Forward
from credmech.engine.run.hf_generate import generate_alone
from credmech.engine.run.idle import equate_idle_rows
from credmech.engine.run.images import IMAGE_BYTES, Images
from credmech.engine.run.resume import Resuming
from credmech.engine.shortcuts import Shortcut, ShortcutError, Shortcuts, admitted
from credmech.engine.verify.checked import Checked, checked_on
from credmech.engine.verify.compare import verify
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.devices import is_out_of_memory
from credmech.model.gradients import require_gradients
from credmech.model.hooks.torch_hooks import evaluating
from credmech.model.inputs.memory import BoundedCache
from credmech.model.loading.weight_sizes import gigabytes
from credmech.model.sites.token_mixing import Mixer
from credmech.model.survey import find_opaque
from credmech.model.text.encoded import Encoded
from credmech.readouts import KL, Loss, Readout
from credmech.readouts.readings import Reading, readings

_log = logging.getLogger("credmech.engine")


class Engine:
    """Runs rows on a model in its present state. Make and use one while the model is locked.

    Args:
        shortcuts: Those that it may take. With none it is the plain path.
        memory: Where to keep image features outside a `remember` scope.
    """

    def __init__(
        self,
        model: Model,
        shortcuts: Shortcuts = frozenset(Shortcut),
        batch_size: int | None = None,
        memory: BoundedCache | None = None,
    ) -> None:
        self.model = model
        self.precision = model.anatomy.precision
        self.opaque = find_opaque(model.anatomy)
        self.shortcuts = shortcuts and shortcuts & admitted(model.anatomy)
        if self.opaque.outer:
            self.shortcuts &= {Shortcut.KV_CACHE}
        elif self.opaque.decoder:
            self.shortcuts &= {Shortcut.KV_CACHE, Shortcut.IMAGE}
        self.budget = Budget.of(model, batch_size)
        self.checked = checked_on(model)
        self._images = Images(model, memory or BoundedCache(IMAGE_BYTES))
        self._variants = ImageVariants()
        self._resuming = Resuming(model, model.scope.memory) if model.scope.memory else None
        self._position_limit = model.anatomy.position_limit or math.inf

    def run(self, rows: Sequence[Row]) -> list[RowOutcome]:
        """Each row's outcome. The rows either all generate, all want gradients, or do neither."""
        if any(map(needs_deferred_head, rows)):
            is_hooked = bool(self.opaque.outer or self.opaque.decoder)
            return DeferredHead(self.model, self.run, self._in_chunks, is_hooked).run(rows)
        if rows and rows[0].objective:
            require_gradients(self.model.anatomy)
            self._variants.forget()  # Each step of a fit has new edits.
        by_shortcuts: dict[Shortcuts, list[int]] = {}
        for index, row in enumerate(rows):
            usable = self._usable(row.prompt, len(row.ids), row.longest)
            by_shortcuts.setdefault(usable, []).append(index)
        outcomes: dict[int, RowOutcome] = {}
        with torch.inference_mode(False), torch.no_grad(), evaluating(self.model.hf):
            for shortcuts, indices in by_shortcuts.items():
                group_outcomes = self._run_until_exact(
                    [rows[index] for index in indices], shortcuts
                )
                outcomes.update(zip(indices, group_outcomes, strict=True))
        return [outcomes[index] for index in range(len(rows))]

    def plan(self, rows: Sequence[Row], shortcuts: Shortcuts) -> Plan:
        """The passes that these rows would take."""
        anatomy, budget = self.model.anatomy, self.budget
        is_circuit = has_edges(rows[0])
        if rows[0].objective:
            # No gradient goes back into a prefix, and none of a circuit's edges lies in one.
            sharing = {Shortcut.PREFIX, Shortcut.GAPS} if is_circuit else set()
            shortcuts &= {Shortcut.BATCH, Shortcut.IMAGE, *sharing}
        if rows[0].objective or is_circuit:
            budget = budget.with_gradients()
        may_skip = Shortcut.LAYERS in shortcuts and len(rows) > 1 and not rows[0].decoding
        facts = self._facts(tuple(range(self.model.n_layers + 1)) if may_skip else (0,))
        plan = make_plan(rows, shortcuts, facts, budget)
        # Finding where a pass can start costs a probe for each block, so wait until it matters.
        if any(pass_.first_layer for pass_ in plan.passes) and anatomy.starts != facts.starts:
            return make_plan(rows, shortcuts, replace(facts, starts=anatomy.starts), budget)
        return plan

    def shares_prefix(self, prompt: Encoded, length: int) -> bool:
        """Whether a prompt, continued to `length` tokens, may share a prefix's KV cache."""
        return Shortcut.PREFIX in self._usable(prompt, len(prompt.ids), length)

    def readings(
        self,
        readout: Readout,
        prompt: Encoded,
        index: int,
        count: int,
        *partners: Encoded,
        reference: Encoded | None = None,
    ) -> list[Reading]:
        """The sequences that a readout needs for prompt number `index` of `count`.

        `partners`, such as a donor, must be able to run the same answers. A KL is from the
        unedited `reference`, by default the prompt itself.
        """
        if isinstance(readout, KL):
            return [kl_reading(readout, prompt, reference or prompt)]
        if isinstance(readout, Loss):
            return [loss_reading(self.model, readout, prompt)]
        room = min(
            self._position_limit - len(encoded.ids)
            if self.shares_prefix(encoded, len(encoded.ids))
            else 0
            for encoded in (prompt, *partners)
        )
        encoder = self.model.prompt_encoder
        tokenize = partial(encoder.answer, prompt)
        return readings(readout, index, count, tokenize, room, encoder.given_space(prompt))

    def without_mass(self, readings: Sequence[Reading]) -> list[Reading]:
        """Readings for a score alone, which may need few logits. The plain path computes all."""
        return [reading.without_mass() if self.shortcuts else reading for reading in readings]

    def _facts(self, starts: tuple[int, ...]) -> ModelFacts:
        model, config = self.model, self.model.anatomy.block_config
        heads = getattr(config, "num_attention_heads", 1)
        grouped = (getattr(config, "num_key_value_heads", None) or heads) / heads
        return ModelFacts(
            n_layers=model.n_layers,
            starts=starts,
            kv_bytes=2 * model.n_layers * model.d_model * grouped * model.dtype.itemsize,
            low_precision=self.precision.is_low,
            never_stops_early=self._needs_all_logits or bool(self.opaque.decoder),
            d_model=model.d_model,
        )

    def _resumes(self, rows: Sequence[Row], shortcuts: Shortcuts) -> Resuming | None:
        """What runs these rows from remembered starts, if they are steps of a fit."""
        is_step = all(keeps_graph(row) and not has_edges(row) for row in rows)
        return (
            self._resuming if is_step and shortcuts & {Shortcut.PREFIX, Shortcut.LAYERS} else None
        )

    def _in_chunks(self, work: Callable[[int], None]) -> None:
        """Call `work(n)`, which holds `n` rows of logits at a time: fewer if memory runs out."""
        while True:
            n_rows = max(1, self.budget.logit_bytes // (4 * self.model.anatomy.config.vocab_size))
            try:
                return work(n_rows)
            except RuntimeError as error:
                if n_rows == 1 or not is_out_of_memory(error) or self.model.anatomy.shards:
                    raise
                self.budget = self.budget.halved()

    def _usable(self, prompt: Encoded, shortest: int, longest: int) -> Shortcuts:
        if prompt.image_key is not None and self.opaque.vision:
            return self.shortcuts & {Shortcut.KV_CACHE}
        shortcuts = self.shortcuts
        if longest > self._position_limit:
            # Past its limit, LongRoPE changes the positions of all tokens in a pass.
            shortcuts &= {Shortcut.IMAGE, Shortcut.LAYERS}
        if self.checked.refused:
            shortcuts -= self.checked.off(shortest, longest)
        if self._runs_user_code(prompt):
            shortcuts |= self.shortcuts & {Shortcut.KV_CACHE}
        return shortcuts

    def _runs_user_code(self, prompt: Encoded) -> bool:
        in_encoder = prompt.image_key is not None and self.opaque.vision
        return bool(self._needs_all_logits or self.opaque.decoder or in_encoder)

    def _run_until_exact(self, rows: Sequence[Row], shortcuts: Shortcuts) -> list[RowOutcome]:
        """Drop shortcuts one by one until the check passes. The last one dropped is blamed."""
        # A user's function may change between calls, so its checks are not remembered,
        # except among the steps of a fit. Each call still tries it for mixing rows.
        has_function = any(edit.op.function for row in rows for edit in row.edits)
        checked = self.checked
        if has_function:
            resuming = self._resumes(rows, shortcuts)
            checked = resuming.checked if resuming else Checked()
        blamed: tuple[Shortcut, list[int], str] | None = None
        while True:
            try:
                prepared = [self._variants.split(with_fixed_draws(row)) for row in rows]
                outcomes = self._runner(prepared)(prepared, shortcuts)
                verify(self.model, prepared, outcomes, checked, partial(self._plain, shortcuts))
                break
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self.model.anatomy.shards:
                    raise CredmechError(
                        f"Out of memory on {self.model.device}. The other processes of a sharded "
                        "model cannot follow a retry, so lower batch_size or use more GPUs."
                    ) from error
                if self.budget.rows == 1 or Shortcut.BATCH not in shortcuts:
                    raise _out_of_memory_error(self.model, rows) from error
                self.budget = self.budget.halved()
            except ShortcutError as error:
                suspect = _suspect(error, shortcuts)
                blamed = (suspect, error.lengths, str(error))
                shortcuts -= {suspect}
        if blamed is not None:
            checked.refuse(*blamed)
            message = "The shortcut '%s' is off for %s: %s."
            _log.warning(message, blamed[0], self.model.name, blamed[2])
        self.checked.used.update(shortcut for outcome in outcomes for shortcut in outcome.shortcuts)
        if self.precision.is_low:
            equate_idle_rows(prepared, outcomes, self.model.n_layers)
        if rows[0].decoding:
            for row, outcome in zip(prepared, outcomes, strict=True):
                outcome.taps = recorded(row, outcome)
        return list(map(merge_encoder_taps, rows, outcomes))

    def _runner(
        self, rows: Sequence[Row]
    ) -> Callable[[Sequence[Row], Shortcuts], list[RowOutcome]]:
        return self._run_with_encoder if any(map(works_in_encoder, rows)) else self._run_passes

    def _run_with_encoder(self, rows: Sequence[Row], shortcuts: Shortcuts) -> list[RowOutcome]:
        """Run rows that edit or read the image encoder."""
        if Shortcut.IMAGE in shortcuts and self._resuming and all(map(keeps_graph, rows)):
            outcomes = []
            for row in rows:
                with self._images.lower_blocks_remembered(row.prompt):
                    outcomes += self._run_passes([row], frozenset())
        elif rows[0].objective or Shortcut.IMAGE not in shortcuts:
            outcomes = self._run_passes(rows, shortcuts & {Shortcut.KV_CACHE})
        else:
            encoder_taps = self._images.read(rows)
            decoder_rows = [row for row in rows if row.reads or row.taps]
            decoder_outcomes = iter(
                self._run_passes(decoder_rows, shortcuts) if decoder_rows else ()
            )
            outcomes = [
                next(decoder_outcomes) if r.reads or r.taps else RowOutcome(len(r.ids))
                for r in rows
            ]
            for outcome, taps in zip(outcomes, encoder_taps, strict=True):
                outcome.encoder_taps = taps
        for row, outcome in zip(rows, outcomes, strict=True):
            require_finite_taps(row, outcome)
        return outcomes

    def _run_passes(self, rows: Sequence[Row], shortcuts: Shortcuts) -> list[RowOutcome]:
        images = self._images if Shortcut.IMAGE in shortcuts else None
        is_compared = len(rows) > 1 and not (rows[0].decoding or rows[0].objective)
        rounds_alike = self.precision.is_low and is_compared and Shortcut.BATCH in shortcuts
        room = self.budget.logit_bytes
        forward = Forward(self.model, images, room, self._needs_all_logits, rounds_alike)
        if rows[0].decoding and Shortcut.KV_CACHE in shortcuts:
            is_hooked = any(self._runs_user_code(row.prompt) for row in rows)
            if is_hooked or Mixer.UNKNOWN in self.model.anatomy.mixers:
                return [generate_alone(forward, row, is_shortcut=not is_hooked) for row in rows]
        if resuming := self._resumes(rows, shortcuts):
            facts = self._facts(self.model.anatomy.starts if Shortcut.LAYERS in shortcuts else (0,))
            return resuming.run(rows, shortcuts, facts, self.budget, forward)
        plan = self.plan(rows, shortcuts)
        _log.debug("The plan for %d %s:\n%s", len(rows), "rows" if rows[1:] else "row", plan)
        return execute(plan, rows, forward)

    def _plain(self, shortcuts: Shortcuts, row: Row) -> RowOutcome:
        """Run one row unbatched. It reuses only image features, which have their own check."""
        return self._runner([row])([row], shortcuts & {Shortcut.IMAGE})[0]

    @property
    def _needs_all_logits(self) -> bool:
        return bool(self.opaque.outer) or self.model.anatomy.is_bridge


def _suspect(error: ShortcutError, shortcuts: Shortcuts) -> Shortcut:
    """The shortcut to give up next. With none left, raise the model's own error."""
    suspects = [shortcut for shortcut in Shortcut if shortcut in error.suspects & shortcuts]
    if not suspects:
        raise error.__cause__ or error from None
    return suspects[0]


def _out_of_memory_error(model: Model, rows: Sequence[Row]) -> CredmechError:
    """The error for memory that runs out with one sequence in a pass."""
    longest = max(rows, key=lambda row: row.longest)
    return CredmechError(
        f"Out of memory on {model.device} with one sequence at a time. The weights of {model.name} "
        f"take {gigabytes(model.hf.get_memory_footprint())}, and the longest sequence, "
        f"{longest.prompt.label}, has {longest.longest} tokens. Options: shorter prompts or fewer "
        'image tiles; dtype="bfloat16" (--dtype); load_in_4bit=True (--load-in-4bit); more GPUs.'
    )
