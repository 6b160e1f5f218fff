"""Encode each image once, and hand the model its features in place of the pixels.

The features are those that the model's own `forward` makes of the pixels. Each image is checked:
the decoder must be given the very same inputs either way, which takes no block and no encoder.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from credmech.engine.hooks.encoder import (
    EditedImagePrompt,
    edits_of,
    encoder_hooks,
    first_block,
    replay,
)
from credmech.engine.rows import Row, Tap
from credmech.engine.shortcuts import Shortcut, ShortcutError
from credmech.model.core import Model
from credmech.model.hooks.products import use_onednn
from credmech.model.hooks.torch_hooks import Stop, override, stop
from credmech.model.inputs import batch
from credmech.model.inputs.memory import BoundedCache
from credmech.model.survey import setup_of, vision_weights
from credmech.model.text.encoded import Encoded
from credmech.sites import Site

IMAGE_BYTES = 2**28
"""The most that one call keeps of its images' features."""

_REPLAY_BYTES = 2**30
"""The most that it keeps of the encoder's block outputs, from which edited images start."""

_RECORDED = {"hidden_states", "attentions"}
ImageFeatures = tuple[type, dict[str, Any]]


class Images:
    """Image features for one call, kept in the `remember` scope if there is one."""

    def __init__(self, model: Model, memory: BoundedCache) -> None:
        self.model = model
        self.memory = model.scope.memory or memory
        self._edited = BoundedCache(IMAGE_BYTES)
        self._replays = model.scope.memory or BoundedCache(_REPLAY_BYTES)
        self._in_variants: set[str | None] = set()
        self._replay_is_checked = False

    def read(self, rows: Sequence[Row]) -> list[list[Tensor]]:
        """What each row's encoder taps read. Call it before any of the rows runs."""
        by_image: dict[str | None, list[Row]] = {}
        for row in rows:
            by_image.setdefault(row.prompt.image_key, []).append(row)
        variants = Counter(_unedited(image_rows[0].prompt) for image_rows in by_image.values())
        self._in_variants = {key for key, count in variants.items() if count > 1}
        by_place: dict[object, Tensor] = {}
        for key, image_rows in by_image.items():
            if taps := {_place(key, tap): tap for row in image_rows for tap in row.encoder_taps}:
                needs_features = any(row.reads or row.taps for row in image_rows)
                read = self._run(image_rows[0].prompt, list(taps.values()), needs_features)[1]
                by_place |= zip(taps, read, strict=True)
        return [
            [by_place[_place(row.prompt.image_key, t)] for t in row.encoder_taps] for row in rows
        ]

    def inputs(self, prompts: Sequence[Encoded]) -> dict[str, Any]:
        """The image inputs of a batch."""
        with_images = [prompt for prompt in prompts if prompt.image_key is not None]
        distinct = {prompt.image_key: prompt for prompt in with_images}
        features = {key: self._features(prompt) for key, prompt in distinct.items()}
        return _as_inputs(with_images, [features[prompt.image_key] for prompt in with_images])

    @contextmanager
    def lower_blocks_remembered(self, prompt: Encoded) -> Iterator[None]:
        """For a pass from the pixels: skip the encoder's blocks under the prompt's edits."""
        with ExitStack() as stack:
            if edits_of(prompt):
                self._replay(stack, prompt, [])
            yield

    @cached_property
    def _state(self) -> Hashable:
        """All that features depend on, so that none from before a change is served."""
        if self.model.scope.memory is None:
            return None
        processor = (
            self.model.processor.image_processor.to_dict(),
            self.model.prompt_encoder.image_kwargs,
        )
        return repr(processor), setup_of(self.model.anatomy), vision_weights(self.model.anatomy)

    def _features(self, prompt: Encoded) -> ImageFeatures:
        features = self._memory_for(prompt).get((prompt.image_key, self._state))
        return self._run(prompt, [], True)[0] if features is None else features

    def _memory_for(self, prompt: Encoded) -> BoundedCache:
        """The key of an edited image means nothing to a later call."""
        return self._edited if edits_of(prompt) else self.memory

    def _run(self, prompt: Encoded, taps: list[Tap], whole: bool) -> tuple[Any, list[Tensor]]:
        """Encode a prompt's images, to the last tap or `whole`: their features, and the taps."""
        anatomy, outputs = self.model.anatomy, []
        owner = anatomy.core.base_model
        encode, is_hooked = owner.get_image_features, bool(taps or edits_of(prompt))

        def keep(*args: Any, **kwargs: Any) -> Any:
            outputs.append(encode(*args, **kwargs))
            return outputs[-1]

        hooks = encoder_hooks(prompt, taps, anatomy.device) if is_hooked else None
        last = None if whole else Site("vision.resid_post", max(tap.site.layer for tap in taps))
        with ExitStack() as stack:
            if hooks:
                hooks.attach(stack, anatomy)
            if last:
                anatomy.on_tokens(stack, last, stop, [1])
            is_remembered = is_hooked and self.model.scope.memory is not None
            if is_remembered or _unedited(prompt) in self._in_variants:
                self._replay(stack, prompt, taps)
            use_onednn(stack, anatomy.core, len(prompt.ids))
            override(stack, owner, "get_image_features", keep)
            from_pixels = self._decoder_inputs(prompt, batch.visual_inputs([prompt]))
        features = None
        if whole:
            features = self._checked(prompt, outputs, from_pixels)
            self._memory_for(prompt).put((prompt.image_key, self._state), features)
        if hooks:
            hooks.require_fired(last)
        return features, hooks.taps()[0] if hooks else []

    def _replay(self, stack: ExitStack, prompt: Encoded, taps: list[Tap]) -> None:
        """Skip the blocks under the edits, if another variant of the image has run them."""
        anatomy, key = self.model.anatomy, ("blocks", _unedited(prompt), self._state)
        depth, edits = len(anatomy.vision_blocks), edits_of(prompt)
        outputs = self._replays.get(key) or []
        first, unedited = first_block([*edits, *taps], depth), first_block(edits, depth)
        check = not self._replay_is_checked
        self._replay_is_checked |= replay(stack, anatomy, outputs, first, unedited, check)
        stack.callback(self._replays.put, key, outputs)

    def _checked(self, prompt: Encoded, outputs: list[Any], from_pixels: Any) -> ImageFeatures:
        try:
            (output,) = outputs
            # Llama 4 has no `pooler_output`, and projects the encoder's last state itself.
            unused = {*_RECORDED, "last_hidden_state"} if "pooler_output" in output else _RECORDED
            features = type(output), {k: v for k, v in output.items() if k not in unused}
            if _same(self._decoder_inputs(prompt, _as_inputs([prompt], [features])), from_pixels):
                return features
            why = "the decoder is given other inputs than from the pixels"
        except (AttributeError, KeyError, TypeError, ValueError, IndexError) as error:
            why = f"the model does not take its own features back ({error})"
        raise ShortcutError(why, {Shortcut.IMAGE}, [len(prompt.ids)])

    def _decoder_inputs(self, prompt: Encoded, visual: dict[str, Any]) -> Any:
        anatomy, calls = self.model.anatomy, []

        def see(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
            calls.append((args, kwargs))
            raise Stop

        inputs = batch.pad([prompt.ids], "right", 0) | visual
        inputs |= batch.per_token_inputs([prompt], [len(prompt.ids)], "right")
        hook = anatomy.decoder.register_forward_pre_hook(see, prepend=True, with_kwargs=True)
        with hook, torch.no_grad(), suppress(Stop):
            anatomy.forward(batch.on_device(inputs, anatomy))
        return calls[0] if calls else None


def _unedited(prompt: Encoded) -> str | None:
    return prompt.unedited if isinstance(prompt, EditedImagePrompt) else prompt.image_key


def _place(image_key: str | None, tap: Tap) -> object:
    return image_key, tap.site, tuple(tap.positions), tap.pooled


def _as_inputs(prompts: Sequence[Encoded], features: Sequence[ImageFeatures]) -> dict[str, Any]:
    """Only the pixels are dropped: grids and sizes set positions."""
    kind, first = features[0]
    joined = {name: _join(name, [fields[name] for _, fields in features]) for name in first}
    return {
        **batch.visual_inputs(prompts, pixels=False),
        "mm_encoder_outputs": {"image": kind(**joined)},
    }


def _join(name: str, values: list[Any]) -> Any:
    """One prompt's features after another's. Lists other than the main one run over layers."""
    if isinstance(values[0], Tensor):
        return torch.cat(values)
    if name == "pooler_output":
        return [image for value in values for image in value]
    return [_join("pooler_output", list(layer)) for layer in zip(*values, strict=True)]


def _same(a: Any, b: Any) -> bool:
    """Whether all tensors in two nests are equal. NaN is left for a later check to name."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return all(_same(a.get(key), b.get(key)) for key in {*a, *b})
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return not isinstance(a, Tensor) and not isinstance(b, Tensor)
