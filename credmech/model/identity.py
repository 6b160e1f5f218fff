"""Digests and weight samples that identify a model and its settings."""

import contextlib
import hashlib
import json
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import xxhash
from accelerate.utils import align_module_device, has_offloaded_params
from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from credmech.model.adapters import adapter_configs, adapter_state, base_modules
from credmech.model.hooks.walk import paths_in
from credmech.model.sharding import is_shard, is_sharded, take
from credmech.model.sites.anatomy import Anatomy
from credmech.model.text.encoding import PromptEncoder
from credmech.prompts import Prompt
from credmech.store import processes
from credmech.store.digests import digest
from credmech.store.manifest import TOKENIZER_RULES

_IGNORED_CONFIG = ("_name_or_path", "transformers_version", "use_cache")
_IGNORED_ADAPTER_CONFIG = (
    "base_model_name_or_path",
    "auto_mapping",
    "peft_version",
    "inference_mode",
)
_WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter)\b")
"""What an adapter adds to the path of the module that it wraps."""
_SAMPLES = 8
_BLOCK = 64
"""How many weights in a row share one scale in bitsandbytes' 4 bits."""
_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_PRIME_WIDTH = 4093
"""A prime, so that the checksum's rows never line up with a weight matrix's."""
_TOKENIZER_TEST_TEXT = "It's 1234567.89:  DON'T\r\n\n\tre-split ﬁne café x_y() 漢字 🙂 "

_last_digests: WeakKeyDictionary[nn.Module, tuple[bytes, str]] = WeakKeyDictionary()

Sketch = dict[str, tuple[float, ...]]


def sketch(anatomy: Anatomy) -> Sketch:
    """Sample a few weights of every tensor, by name. It is cached while the model is locked.

    Adapters are left out, so that what was fitted on the base model works with them on or off.
    An entry begins with the largest magnitudes in some blocks of weights. bitsandbytes keeps just
    those exactly, as its scales, so a 4-bit matrix has them alone. A model of another quantiser has
    only the embedding, and so has a bridge, whose weights may be rewritten.
    """
    cache = {} if anatomy.locked_cache is None else anatomy.locked_cache
    if (shards := anatomy.shards) and "sketch" not in cache:
        if processes.in_group():  # Alone, a process can neither read nor change the whole model.
            processes.require_in_step("sampling the weights")
            shards.last_sketch = _as_numbers(dict(_samples(anatomy)))
        cache["sketch"] = shards.last_sketch
    if "sketch" not in cache:
        cache["sketch"] = _as_numbers(dict(_samples(anatomy)))
    return cache["sketch"]


def weights_digest(hf: nn.Module) -> str:
    """A hash that changes when any weight does. It is the same on any device, so it is saved.

    It is slow, so it is recomputed only when the `quick_checksum` changes.
    """
    modules, shapes = paths_in(hf), []

    def weights() -> Iterator[Tensor]:
        for _, name, weight in _weights(modules):
            shapes.append((name, weight.shape))
            yield weight

    quick = quick_checksum(weights()) + str(shapes).encode()
    if is_sharded(hf):
        quick = b"".join(processes.gather("hashing the weights", quick))
    if _last_digests.get(hf, (None,))[0] != quick:
        hashed = hashlib.sha256()
        for _, name, weight in _weights(modules):
            hashed.update(f"{name}{tuple(weight.shape)}".encode())
            hashed.update(_portable_checksum(weight))
        _last_digests[hf] = quick, hashed.hexdigest()[:32]
    return _last_digests[hf][1]


def quick_checksum(weights: Iterable[Tensor]) -> bytes:
    """A checksum of the tensors' bytes, at memory speed. It differs by device: do not save it."""
    hashed, on_device = xxhash.xxh3_128(), []
    for data in map(_bytes_of, weights):
        if data.is_cpu:
            hashed.update(data.numpy().data)
            continue
        data = data.clone() if data.storage_offset() % 8 else data
        aligned = len(data) - len(data) % (8 * _PRIME_WIDTH)
        words = data[:aligned].view(torch.int64).view(-1, _PRIME_WIDTH)
        sums = [words.sum(axis).view(torch.uint8) for axis in (0, 1)] if aligned else []
        on_device.append(torch.cat([*sums, data[aligned:]]))
    for summary in on_device:  # Only now is the device waited for.
        hashed.update(summary.cpu().numpy().data)
    return hashed.digest()


def config_digest(hf: Any) -> str:
    """A digest of a model's config that does not depend on where it was loaded from."""
    return _short_digest(_without_paths(hf.config.to_dict()))


def settings(anatomy: Anatomy, encoder: PromptEncoder) -> dict[str, Any]:
    """Everything but the weights that can change a result, as plain data."""
    hf, tokenizer = anatomy.hf, encoder.tokenizer
    images = encoder.processor.image_processor.to_dict() if encoder.sees_images else {}
    quantization: Any = getattr(hf.config, "quantization_config", None)
    if hasattr(quantization, "to_dict"):
        quantization = quantization.to_dict()
    example = None
    if encoder.template.jinja is not None:
        example = encoder.template.render(Prompt("...").messages()).text
    described = {
        "dtype": str(hf.dtype).removeprefix("torch."),
        "quantization": quantization,
        "config": config_digest(hf),
        "tokenizer": _vocab_digest(tokenizer, len(tokenizer), tuple(tokenizer("a b")["input_ids"])),
        TOKENIZER_RULES: _tokenizer_rules(tokenizer),
        "stop_tokens": getattr(hf.generation_config, "eos_token_id", None),
        "processor": {**images, **encoder.image_kwargs},
        "template": {
            "source": _short_digest(encoder.template.jinja),
            "variables": encoder.template.variables,
            "example": example,
        },
    }
    # Pillow resizes to other pixels, and transformers falls back on it with an old torchvision.
    if images and getattr(encoder.processor.image_processor, "backend", None) == "pil":
        described["image_backend"] = "pil"
    if encoder.template.thinks:
        described["replies_think"] = True
    if anatomy.precision.is_low and anatomy.precision.name != described["dtype"]:
        described["computes_in"] = anatomy.precision.name
    if state := adapter_state(hf):
        described["adapters"] = _adapter_settings(state, adapter_configs(hf))
    return json.loads(json.dumps(described, default=str))


def _adapter_settings(state: dict[str, dict[str, Any]], configs: dict[str, Any]) -> dict[str, Any]:
    acting = (layer["active_adapters"] for layer in state.values() if not layer["disable_adapters"])
    options = {
        name: {
            key: sorted(value) if isinstance(value, set) else value
            for key, value in config.to_dict().items()
            if key not in _IGNORED_ADAPTER_CONFIG
        }
        for name, config in configs.items()
    }
    return {
        "active": sorted({name for names in acting for name in names}),
        "layers": _short_digest(state),
        "config": _short_digest(options),
    }


@lru_cache(maxsize=4)
def _vocab_digest(tokenizer: Any, size: int, example: tuple[int, ...]) -> str:
    """Cached by `size`: sorting a vocabulary is slow, and it changes only by growing."""
    return _short_digest([sorted(tokenizer.get_vocab().items()), example])


def _tokenizer_rules(tokenizer: Any) -> str:
    """A digest of the normaliser, regex, merges, added tokens and EOS, but not of padding.

    A rule that is written in Python has no state to read, and shows only in what it does to a text.
    """
    added = {n: token.__getstate__() for n, token in tokenizer.added_tokens_decoder.items()}
    rules = [_short_digest(added), tokenizer.eos_token_id, tokenizer.split_special_tokens]
    rules.append(tokenizer(_TOKENIZER_TEST_TEXT)["input_ids"])
    if not tokenizer.is_fast:
        with tempfile.TemporaryDirectory() as folder:
            return digest([rules, [*map(Path, tokenizer.save_vocabulary(folder))]])[:16]
    for step in ("normalizer", "pre_tokenizer", "model", "post_processor", "decoder"):
        with contextlib.suppress(Exception):  # What `tokenizers` raises for a step in Python.
            rules.append(getattr(tokenizer.backend_tokenizer, step).__getstate__())
    return digest(rules)[:16]


def _samples(anatomy: Anatomy) -> Iterator[tuple[str, Tensor]]:
    """Yield samples of weights by name. "embedding" and "block N" match older saved origins."""
    embedding = next(base_modules(anatomy.hf.get_input_embeddings()))
    yield "embedding", _sample_diagonal(getattr(embedding, "original_component", embedding))
    quantizer = getattr(anatomy.hf, "quantization_method", None)
    if anatomy.is_bridge or quantizer not in (None, "bitsandbytes"):
        return
    for layer in () if quantizer else sorted({0, anatomy.n_layers // 2, anatomy.n_layers - 1}):
        owners: list[Any] = list(filter(_has_matrix, base_modules(anatomy.blocks[layer])))
        largest = max(owners, key=lambda module: module.weight.numel())
        yield f"block {layer}", _sample_diagonal(largest)
    modules = paths_in(anatomy.core)
    # Blocks go by their numbers, which are the same whichever class holds the decoder.
    blocks = f"{modules[anatomy.blocks]}."
    if adapter_configs(anatomy.hf):
        modules = {base: _WRAPPED.sub("", modules[base]) for base in base_modules(anatomy.core)}
    for module, name, weight in _weights(modules, "cpu"):
        if not weight.ndim or not weight.numel() or weight.is_meta:
            continue
        if name.endswith(".weight_orig"):  # torch.nn.utils.prune keeps the pruned one apart.
            name, weight = name.removesuffix("_orig"), vars(module).get("weight", weight)
        name = name.removeprefix(blocks)
        is_8_bit = hasattr(weight, "SCB") and weight.dtype == torch.int8
        if is_8_bit or hasattr(weight, "quant_state"):
            yield from _sample_scales(name, module)
        elif weight.dtype in _FLOATS:
            matrix = weight.data.t() if isinstance(module, Conv1D) else weight.data
            is_wide = matrix.ndim == 2 and matrix.shape[1] >= _BLOCK
            yield name, _sample_blocks(matrix) if is_wide else _sample_evenly(matrix)


def _sampled_rows(n_rows: int, width: int) -> range:
    """Evenly spaced rows of a matrix, each of which begins a block."""
    least = _BLOCK // math.gcd(width, _BLOCK)
    return range(0, n_rows, least * max(n_rows // least // _SAMPLES, 1))[:_SAMPLES]


def _sample_blocks(matrix: Float[Tensor, "out in"]) -> Float[Tensor, "row block"]:
    rows, (down, across) = _sampled_rows(*matrix.shape), matrix.stride()
    return _strided(matrix, [len(rows), _BLOCK], [rows.step * down, across])


def _strided(weight: Tensor, size: list[int], stride: list[int]) -> Tensor:
    if not is_shard(weight):
        return torch.as_strided_copy(weight, size, stride)
    axes = torch.meshgrid(*map(torch.arange, size), indexing="ij")
    flat = (torch.stack(axes, -1) * torch.tensor(stride)).sum(-1)
    return take(weight, torch.unravel_index(flat, weight.shape))


def _sample_scales(name: str, linear: Any) -> Iterator[tuple[str, Tensor]]:
    """A bitsandbytes layer's scales. Those that are not block maxima get a distinct name."""
    state, width = getattr(linear.weight, "quant_state", None), linear.in_features
    if state is None:
        scales = linear.state.SCB if linear.weight.SCB is None else linear.weight.SCB
        yield f"{name} in 8 bits", scales[:_SAMPLES]
    elif state.nested:
        yield f"{name} quantised twice", state.state2.absmax[:_SAMPLES] + state.offset
    elif state.blocksize == _BLOCK <= width and not getattr(state, "original_nested", False):
        is_packed = getattr(state, "packing_format_for_cpu", False)
        firsts = [row * width // _BLOCK for row in _sampled_rows(linear.out_features, width)]
        yield name, (state.absmax.T.flatten() if is_packed else state.absmax)[firsts]


def _sample_diagonal(module: Any) -> Tensor:
    with align_module_device(module):
        rows, columns = (torch.arange(24) * (size - 1) // 23 for size in module.weight.shape)
        weight = module.weight.detach()
        return take(weight, (rows, columns)) if is_shard(weight) else weight[rows, columns]


def _sample_evenly(weight: Tensor) -> Tensor:
    """Evenly spaced weights, with one from each expert in a stack of them."""
    is_stack = weight.ndim == 3 and weight.shape[1:].numel() > len(weight)
    count = min(max(_SAMPLES, weight.shape[0] * is_stack), weight.numel())
    step = (weight.numel() - 1) // max(count - 1, 1)
    return _strided(weight.contiguous(), [count], [step])


def _as_numbers(samples: dict[str, Tensor]) -> Sketch:
    """Move samples to the CPU, one transfer per shape. A block gives its maximum and a weight."""
    by_shape = defaultdict(list)
    for name, sample in samples.items():
        by_shape[sample.device, sample.shape].append(name)
    numbers: Sketch = {}
    for names in by_shape.values():
        values = torch.stack([samples[name] for name in names])
        if values.ndim == 3:
            values = torch.cat([values.abs().amax(2), values.diagonal(dim1=1, dim2=2)], 1)
        numbers |= dict(zip(names, map(tuple, values.tolist()), strict=True))
    return {name: numbers[name] for name in samples}


def _weights(
    modules: Mapping[nn.Module, str], device: str | None = None
) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Yield the modules' parameters. An offloaded one is on `device` until the next is taken."""
    for module, path in modules.items():
        # Torch's own iterators would take longer than all else in a sketch.
        if not module._parameters:
            continue
        is_offloaded = "_hf_hook" in vars(module) and has_offloaded_params(module)
        with align_module_device(module, device) if is_offloaded else contextlib.nullcontext():
            for name, weight in list(module._parameters.items()):
                if weight is not None:
                    yield module, f"{path}.{name}", weight


def _bytes_of(weight: Any) -> Tensor:
    weight = weight.data.to_local() if is_shard(weight) else weight
    return weight.data.contiguous().reshape(-1).view(torch.uint8)


def _portable_checksum(weight: Any) -> bytes:
    """Sums of a tensor's 32-bit words by column and by row, and its last bytes."""
    weight, parts = weight.data.full_tensor() if is_shard(weight) else weight, []
    for chunk in _bytes_of(weight).split(2**24):
        aligned = len(chunk) // 2**12 * 2**12
        words = chunk[:aligned].view(torch.int32).view(-1, 2**10)
        parts += [*_sums(words), chunk[aligned:].cpu().numpy()]
    return b"".join(part.tobytes() for part in parts)


def _sums(words: Tensor) -> list[np.ndarray]:
    """The column and row sums. On a CPU, torch would copy to 64 bits first: ten times slower."""
    if words.is_cpu:
        return [words.numpy().sum(axis, dtype=np.int64) for axis in (0, 1)]
    return [words.sum(axis).cpu().numpy() for axis in (0, 1)]


def _has_matrix(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and weight.ndim == 2


def _without_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(k): _without_paths(v) for k, v in value.items() if k not in _IGNORED_CONFIG}


def _short_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
