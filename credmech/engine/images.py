"""Encode each image once, and hand the model its features in place of the pixels.

The features are those that the model's own `forward` makes of the pixels. Each image is checked:
the decoder must be given the very same inputs either way, which takes no block and no encoder.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from credmech.engine.shortcuts import Shortcut, ShortcutError
from credmech.model import batch
from credmech.model.core import Model
from credmech.model.encoding import Encoded
from credmech.model.memory import ImageMemory
from credmech.model.survey import setup_of, vision_weights
from credmech.model.torch_hooks import Stop, override

IMAGE_BYTES = 2**28
"""The most that one call keeps of its images' features."""

_UNUSED = ("last_hidden_state", "hidden_states", "attentions")
Features = tuple[type, dict[str, Any]]


class Images:
    """Image features for one turn at the model, kept in the `remember` scope if there is one."""

    def __init__(self, model: Model, memory: ImageMemory) -> None:
        self.model = model
        self.memory = model.scope.memory or memory

    def inputs(self, prompts: Sequence[Encoded]) -> dict[str, Any]:
        """The image inputs of a batch."""
        shown = [prompt for prompt in prompts if prompt.image_key is not None]
        distinct = {prompt.image_key: prompt for prompt in shown}
        features = {key: self._features(prompt) for key, prompt in distinct.items()}
        return _as_inputs(shown, [features[prompt.image_key] for prompt in shown])

    @cached_property
    def _state(self) -> Hashable:
        """All that features depend on, so that none from before a change is served."""
        if self.model.scope.memory is None:
            return None
        processor = self.model.processor.image_processor.to_dict(), self.model.encoder.image_kwargs
        return repr(processor), setup_of(self.model.anatomy), vision_weights(self.model.anatomy)

    def _features(self, prompt: Encoded) -> Features:
        key = (prompt.image_key, self._state)
        if (found := self.memory.get(key)) is None:
            found = self._encode(prompt)
            self.memory.put(key, found)
        return found

    def _encode(self, prompt: Encoded) -> Features:
        owner, made = self.model.anatomy.core.base_model, []
        encode = owner.get_image_features

        def keep(*args: Any, **kwargs: Any) -> Any:
            made.append(encode(*args, **kwargs))
            return made[-1]

        with ExitStack() as stack:
            override(stack, owner, "get_image_features", keep)
            from_pixels = self._decoder_inputs(prompt, batch.visual_inputs([prompt]))
        try:
            (output,) = made
            features = type(output), {k: v for k, v in output.items() if k not in _UNUSED}
            if _same(self._decoder_inputs(prompt, _as_inputs([prompt], [features])), from_pixels):
                return features
            why = "the decoder is given other inputs than from the pixels"
        except (AttributeError, KeyError, TypeError, ValueError, IndexError) as error:
            why = f"the model does not take its own features back ({error})"
        raise ShortcutError(why, {Shortcut.IMAGE}, [len(prompt.ids)])

    def _decoder_inputs(self, prompt: Encoded, visual: dict[str, Any]) -> Any:
        anatomy, seen = self.model.anatomy, []

        def stop(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
            seen.append((args, kwargs))
            raise Stop

        inputs = batch.pad([prompt.ids], "right", 0) | visual
        inputs |= batch.per_token_inputs([prompt], [len(prompt.ids)], "right")
        hook = anatomy.decoder.register_forward_pre_hook(stop, prepend=True, with_kwargs=True)
        with hook, torch.no_grad(), suppress(Stop):
            anatomy.forward(batch.on_device(inputs, anatomy))
        return seen[0]


def _as_inputs(prompts: Sequence[Encoded], features: Sequence[Features]) -> dict[str, Any]:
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
