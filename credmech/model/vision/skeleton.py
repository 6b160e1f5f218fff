"""A copy of a model's path from pixels to image tokens that only moves and averages its input.

It is built from the config, with no weights. Linear layers and convolutions average what they are
given, and norms, activations, gates and the encoder's blocks pass it on. What remains is the
model's own code for cutting, reordering, pooling and unpadding. So each output is a constant plus a
weighted mean of the pixels behind it: given each pixel's x, it tells where those pixels lie.
"""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from credmech.errors import CredmechError
from credmech.model.hooks.torch_hooks import Stop, first_input
from credmech.model.vision.encoder import find_vision_blocks

_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")
_WIDTH = 16
_POOLS = {2: nn.functional.avg_pool2d, 3: nn.functional.avg_pool3d}


class _TupleExpected(Exception):
    """The encoder took item 0 of a block's output, which was a bare tensor."""


class Skeleton:
    """A weightless copy of a model's image encoder and projector. It is not thread-safe.

    Attributes:
        patch_side: How many pixels wide a patch is, after a first call.
        is_padding: Which rows of the last call no query could attend to.
    """

    def __init__(self, core: Any) -> None:
        config = copy.deepcopy(core.config)
        config._attn_implementation = "sdpa" if core._supports_sdpa else "eager"
        _narrow(config.vision_config)
        with torch.device("meta"):
            model = type(core)(config).eval()
        if (path := find_vision_blocks(model)) is None:
            raise CredmechError("its image encoder has no list of attention blocks")
        blocks = model.get_submodule(path)
        self._signature = inspect.signature(blocks[0].forward)
        owner = model if hasattr(model.base_model, "lm_head") else model.base_model
        self._encode = owner.get_image_features
        self._skip_gates = _SkipGates()
        for module in model.modules():
            self._simplify(module)
        for block in blocks:
            block.forward = self._later_block
        blocks[0].forward = self._first_block
        self.patch_side = 0
        self.is_padding: Bool[Tensor, "tile row"] = torch.empty(0, 0, dtype=torch.bool)
        self._received: list[Tensor] = []
        self._replacement: Tensor | None = None
        self._returns_tuples = False

    def encoder_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a prompt's inputs that go to the image encoder."""
        names = inspect.signature(self._encode).parameters
        return {name: value for name, value in inputs.items() if name in names}

    def rows(self, inputs: Mapping[str, Any]) -> Float[Tensor, "tile row"]:
        """What the encoder's first block receives. Images packed in one sequence are one tile."""
        self._received, self._replacement = [], None
        with suppress(Stop):
            self._encode(**inputs)
        return self._received[0]

    def tokens(
        self, inputs: Mapping[str, Any], rows: Float[Tensor, "tile row"]
    ) -> list[Float[Tensor, " token"]]:
        """The image tokens that these rows become, in the model's own groups: tiles or images."""
        self._received, self._replacement = [], rows
        try:
            with self._skip_gates:
                output = self._encode(**inputs, return_dict=True)
        except _TupleExpected:
            self._returns_tuples = True
            return self.tokens(inputs, rows)
        features = (
            output.last_hidden_state if output.pooler_output is None else output.pooler_output
        )
        if len(self._received) != 1:
            raise CredmechError("it runs its image encoder more than once for a prompt")
        if isinstance(features, Tensor) and features.ndim == 2:
            features = [features]
        return [group[..., 0].flatten().double() for group in features]

    def _first_block(self, *args: Any, **kwargs: Any) -> Any:
        state = first_input(args, kwargs)
        self._ndim = state.ndim
        rows = state[..., 0].reshape(-1, state.shape[-2]).clone()
        self._received.append(rows)
        if self._replacement is not None:
            replaced = self._replacement.reshape(*state.shape[:-1], 1).expand(state.shape)
            return self._later_block(replaced.contiguous())
        mask = self._signature.bind_partial(*args, **kwargs).arguments.get("attention_mask")
        self.is_padding = _hidden_keys(mask).expand(rows.shape)
        raise Stop

    def _later_block(self, *args: Any, **kwargs: Any) -> Any:
        state = first_input(args, kwargs)
        if state.ndim < self._ndim and not self._returns_tuples:
            raise _TupleExpected
        return (state,) if self._returns_tuples else state

    def _simplify(self, module: Any) -> None:
        """Replace a module's tensors by constants, and its `forward` by a mean or the identity."""
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and tensor.is_floating_point():
                    tensors[name] = torch.ones((), dtype=torch.float64).expand(tensor.shape)
                elif tensor is not None:
                    tensors[name] = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
        module_class = type(module)
        if "Linear" in module_class.__name__:  # Gemma 4 wraps its own in a module that clips.
            inner = [child for child in module.modules() if isinstance(child, nn.Linear)]
            if len(inner) == 1:
                module.forward = partial(self._linear, inner[0])
        elif isinstance(module, nn.Conv2d | nn.Conv3d):
            module.forward = partial(self._convolution, module)  # type: ignore[method-assign]
        elif "Norm" in module_class.__name__:
            module.forward = lambda state: state
        elif module_class.__module__ in _ACTIVATIONS and module_class is not nn.MultiheadAttention:
            module.forward = self._skip_gates.activation

    def _linear(self, layer: nn.Linear, state: Tensor) -> Tensor:
        self.patch_side = self.patch_side or round((layer.in_features / 3) ** 0.5)
        return _mean(state, -1).expand(*state.shape[:-1], layer.out_features)

    def _convolution(self, layer: nn.Conv2d | nn.Conv3d, state: Tensor) -> Tensor:
        self.patch_side = self.patch_side or layer.kernel_size[-1]
        padding: Any = 0 if layer.padding == "valid" else layer.padding
        pool = _POOLS[len(layer.kernel_size)]
        mean = pool(_mean(state, 1), layer.kernel_size, layer.stride, padding)
        return mean.expand(-1, layer.out_channels, *mean.shape[2:])


class _SkipGates(TorchFunctionMode):
    """In act(gate) × up, both factors are the same mean, so the product is left at `up`."""

    _activated: Tensor | None = None

    def activation(self, state: Tensor, *_: Any, **__: Any) -> Tensor:
        self._activated = state.view_as(state)
        return self._activated

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function in (nn.functional.gelu, nn.functional.silu):
            return self.activation(args[0])
        if function in (Tensor.clamp, torch.clamp) and args[0].dtype == torch.float64:
            return args[0]  # A gate's limit would cut coordinates off.
        if function in (Tensor.mul, Tensor.__mul__, torch.mul):
            others = [factor for factor in args if factor is not self._activated]
            shapes = {getattr(factor, "shape", None) for factor in args}
            if len(others) == len(shapes) == 1:
                return others[0]
        return function(*args, **(kwargs or {}))


def _narrow(vision: Any) -> None:
    """No width changes where a patch goes, so a narrow encoder with one head will do."""
    vision.hidden_size = _WIDTH
    for name in ("num_heads", "num_attention_heads", "num_key_value_heads"):
        if hasattr(vision, name):
            setattr(vision, name, 1)


def _mean(state: Tensor, axis: int) -> Tensor:
    return state.sum(axis, keepdim=True, dtype=torch.float64).div_(state.shape[axis])


def _hidden_keys(mask: Tensor | None) -> Bool[Tensor, "#tile #row"]:
    """The keys that a boolean or additive `[tile, head, query, key]` mask always hides."""
    if mask is None:
        return torch.tensor([[False]])
    best = mask.flatten(1, -2).amax(1)
    return ~best if best.dtype == torch.bool else best < -1e4
