"""One call of the model on a batch of segments."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from credmech.engine.hooks.encoder import edits_of, encoder_hooks
from credmech.engine.hooks.pass_hooks import PassHooks
from credmech.engine.layout import Layout, Segment, TokenSelection
from credmech.engine.plan.distinct import Distinct
from credmech.engine.run.distinct import run_distinct_only
from credmech.engine.run.images import Images
from credmech.engine.run.kv_cache import KVCache, cache_of_all_columns
from credmech.engine.run.placeholders import hide_placeholders
from credmech.engine.shortcuts import FULL, SLIDING, ShortcutError, sliding_window
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.devices import is_out_of_memory
from credmech.model.head import read_in_fp32
from credmech.model.hooks.products import use_onednn
from credmech.model.hooks.torch_hooks import Stop, on_call, on_input, on_output
from credmech.model.inputs import batch
from credmech.readouts.reductions import Logits
from credmech.sites import Site


class ModelError(Exception):
    """The model's own code raised the error that is this one's cause. A shortcut may be why."""


@contextmanager
def in_the_model(hooks: Sequence[PassHooks] = ()) -> Iterator[None]:
    """Wrap the model's own errors in `ModelError`. Ours and a user's function's pass through."""
    try:
        yield
    except (CredmechError, ShortcutError):
        raise
    except Exception as error:
        if is_out_of_memory(error) or any(error is pass_hooks.error for pass_hooks in hooks):
            raise
        raise ModelError(str(error) or type(error).__name__) from error


@dataclass(frozen=True)
class PassOutput:
    """What a pass gave. `logits` holds those of all reads in order, a bounded chunk at a time.

    `hooks` has the decoder's, and then the image encoder's if that was edited or read in the pass.
    """

    logits: Iterator[Logits]
    hooks: list[PassHooks]
    kv: KVCache | None


@dataclass(frozen=True)
class Forward:
    """Calls one model.

    Args:
        images: Features to use in place of pixels.
        logit_bytes: The most for a chunk of logits, and for the taps that wait on the device.
        all_logits: Give the head every token, not only those that are read.
        rounds_alike: Keep edited rows rounded as their unedited one is, as far as can be.
    """

    model: Model
    images: Images | None
    logit_bytes: int
    all_logits: bool
    rounds_alike: bool = False

    def lay_out(self, lanes: Sequence[Sequence[Segment]], keeps_kv: bool) -> Layout:
        """Lanes whose cache is kept are padded on the left, so that all end in the last column."""
        return Layout(
            lanes, "left" if keeps_kv else "right", self.model.filler_id, self.model.device
        )

    def __call__(
        self,
        layout: Layout,
        kv: KVCache | None = None,
        *,
        packed: bool = False,
        reads_only: bool = False,
        distinct: Distinct | None = None,
        below: tuple[int, Tensor] | None = None,
        keep: Sequence[Site] = (),
        last_site: Site | None = None,
        columns: Tensor | None = None,
    ) -> PassOutput:
        """Run the segments after `kv`, which is used up. Gradients are on if torch's are.

        Args:
            packed: Let each segment see only its own part of its lane and of the cache.
            reads_only: Run the last MLP only on the tokens whose logits are read.
            distinct: The tokens that linear layers run, if not all.
            below: A layer to start at, and the output of the block under it.
            keep: Sites whose whole tensors are wanted.
            last_site: Where to stop, for a pass that needs no logits.
            columns: The logits that are needed, if not all.
        """
        anatomy, keeps_kv = self.model.anatomy, layout.side == "left"
        layout.cached = None if kv is None else kv.mask
        inputs = self.first_inputs(layout) if kv is None else self._inputs_after(layout, kv, packed)
        inputs["use_cache"] = keeps_kv or kv is not None
        if keeps_kv and kv is None and self._window:
            inputs["past_key_values"] = cache_of_all_columns(anatomy.core.config)
        with_gradients = torch.is_grad_enabled()
        hooks = [
            PassHooks(
                layout, keep, with_gradients, room=self.logit_bytes, notes_idle=self.rounds_alike
            )
        ]
        alone = layout.segments[0]  # Without reuse of images, such a row has its pass to itself.
        if not self.images and kv is None and (alone.encoder_taps or edits_of(alone.prompt)):
            hooks.append(encoder_hooks(alone.prompt, alone.encoder_taps, self.model.device))
        reads = layout.select([(n, s.reads) for n, s in enumerate(layout.segments) if s.reads])
        chunk = max(1, self.logit_bytes // (4 * anatomy.config.vocab_size))
        states: list[Tensor] = []
        logits: list[Logits] = []
        caches: list[Any] = []
        positions: list[Tensor] = []

        def read(value: Tensor) -> Tensor:
            if value.shape[:2] != layout.ids.shape:
                raise CredmechError(
                    f"The model gives logits at {value.shape[1]} positions for "
                    f"{layout.ids.shape[1]} tokens, as with virtual tokens, so it cannot be used."
                )
            return reads.of(value)

        def first_chunk(state: Tensor) -> Tensor:
            states.extend(read(state).split(chunk))
            return states.pop(0)[None]

        with ExitStack() as stack:
            if kv is None and any(segment.prompt.image_key for segment in layout.segments):
                inputs["input_ids"] = hide_placeholders(stack, self.model, layout)
            for pass_hooks in hooks:
                pass_hooks.attach(stack, anatomy)
            use_onednn(stack, anatomy.blocks, layout.ids.numel())
            if reads_only:
                _last_mlp_at(stack, anatomy.blocks[-1], reads, layout)
            if distinct:
                run_distinct_only(stack, distinct, anatomy.blocks, layout.mask, layout.device)
            if below is not None:
                anatomy.skipping.start_at(stack, *below)
            if keeps_kv and kv is None:
                positions = batch.count_from_mask(stack, anatomy, layout.mask)
            if last_site is not None:
                self._stop_at(stack, last_site, layout, caches)
            read_in_fp32(stack, anatomy.head, None if self.all_logits else columns)
            if not self.all_logits:
                on_input(stack, anatomy.head, first_chunk)
            with suppress(Stop), in_the_model(hooks):
                output, cache = anatomy.forward(batch.on_device(inputs, anatomy))
                caches.insert(0, cache)
                logits.append((read(output) if self.all_logits else output[0]).float())
        for pass_hooks, end in zip(hooks, (last_site, None), strict=False):
            pass_hooks.require_fired(end)
        hooks[0].watches.store()
        kept = self._cache_after(layout, kv, caches[0], positions) if keeps_kv else None
        later_logits = (self._logits_of(later, columns) for later in states)
        return PassOutput(chain(logits, later_logits), hooks, kept)

    def first_inputs(self, layout: Layout) -> dict[str, Any]:
        """The model's inputs for segments that follow no KV cache."""
        prompts = [segment.prompt for segment in layout.segments]
        lengths = [len(segment.ids) for segment in layout.segments]
        inputs = {"input_ids": layout.ids, "attention_mask": layout.mask}
        inputs |= batch.per_token_inputs(prompts, lengths, layout.side)
        if self.model.anatomy.is_prefix_lm:  # The prompt has the type 0, and its reply 1.
            prompt_lengths = torch.tensor([[prompt.n_given] for prompt in prompts])
            inputs["token_type_ids"] = (layout.positions() >= prompt_lengths).long()
        if self.images is not None and any(prompt.image_key for prompt in prompts):
            return inputs | self.images.inputs(prompts)
        return inputs | batch.visual_inputs(prompts)

    def _inputs_after(self, layout: Layout, kv: KVCache, packed: bool) -> dict[str, Any]:
        inputs = {"input_ids": layout.ids, "past_key_values": kv.cache}
        is_after_gap = layout.side == "left" and not layout.mask.all()
        if packed or (kv.window and (is_after_gap or kv.has_gaps)):
            inputs["attention_mask"] = self._own_masks(layout, kv)
        elif not (mask := torch.cat([kv.mask, layout.mask], 1)).all() or kv.offset is None:
            inputs["attention_mask"] = mask  # The model waits for the device to look into it.
        if kv.offset is not None:
            # Never left to the model: Qwen-VL would use the offsets of the last image it saw.
            inputs["position_ids"] = kv.offset + layout.positions()
        return inputs

    def _own_masks(self, layout: Layout, kv: KVCache) -> Tensor | dict[str, Tensor]:
        """Masks that go by tokens' positions, where the model's would go by their columns."""
        full = layout.packed_mask(kv.mask, self.model.dtype)
        if kv.window is None:
            return full
        sliding = layout.within_window(full, kv.window, kv.n_sliding)
        is_mixed = FULL in (getattr(self.model.anatomy.config, "layer_types", None) or ())
        return {FULL: full, SLIDING: sliding} if is_mixed else sliding

    @cached_property
    def _window(self) -> int | None:
        return sliding_window(self.model.anatomy)

    def _cache_after(
        self, layout: Layout, before: KVCache | None, cache: Any, positions: list[Tensor]
    ) -> KVCache:
        if before is not None:
            return replace(before, cache=cache, mask=torch.cat([before.mask, layout.mask], 1))
        offset = positions[0][..., -1:].cpu() - layout.positions()[:, -1:] if positions else None
        return KVCache(cache, layout.mask, offset, layout.device, self._window)

    def _stop_at(self, stack: ExitStack, site: Site, layout: Layout, caches: list[Any]) -> None:
        """End the pass at a site. A KV cache to keep is taken from the first block's inputs."""

        def find_cache(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
            caches.extend(v for v in (*args, *kwargs.values()) if hasattr(v, "reorder_cache"))

        def stop(value: Tensor) -> Tensor:
            if caches or layout.side == "right":
                raise Stop
            return value

        on_call(stack, self.model.anatomy.blocks[0], find_cache)
        self.model.anatomy.attach(stack, site.name, stop, [len(layout.ids)])

    def _logits_of(self, states: Float[Tensor, "read d_model"], columns: Tensor | None) -> Logits:
        """More of a pass's logits. One token runs through no block, and the head is handed
        `states`, so that any soft cap or scale after it is still the model's own.
        """
        anatomy = self.model.anatomy
        skipping = anatomy.skipping
        with anatomy.without_user_hooks(), ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(states.requires_grad))
            skipping.start_at(stack, anatomy.n_layers, skipping.last_output[:, :1].clone())
            read_in_fp32(stack, anatomy.head, columns)
            on_input(stack, anatomy.head, lambda _: states[None])
            token = torch.full([1, 1], self.model.filler_id, device=anatomy.device)
            return anatomy.forward({"input_ids": token})[0][0].float()


def _last_mlp_at(stack: ExitStack, block: nn.Module, reads: TokenSelection, layout: Layout) -> None:
    """Run the last block's MLP only on the tokens that are read. Nothing looks at the others."""
    mlp = getattr(block, "mlp", None)
    if mlp is None or len(inspect.signature(mlp.forward).parameters) != 1:
        return

    def spread(value: Float[Tensor, "1 read d"]) -> Float[Tensor, "lane column d"]:
        whole = value.new_zeros(*layout.ids.shape, value.shape[-1])
        whole[reads.places(value.device)] = value
        return whole

    # Inside any edits of the MLP's input and output.
    on_input(stack, mlp, lambda value: reads.of(value)[None])
    on_output(stack, mlp, spread, first=True)
