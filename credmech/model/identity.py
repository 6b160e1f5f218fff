"""What tells one model, with its settings, from another."""

import hashlib
import json
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from credmech.model.adapters import adapter_configs, adapter_state, base_modules
from credmech.model.anatomy import Anatomy
from credmech.model.encoding import Encoder
from credmech.prompts import Prompt

_NOT_RESULTS = ("_name_or_path", "transformers_version", "use_cache")
_NOT_RESULTS_OF_ADAPTERS = (
    "base_model_name_or_path",
    "auto_mapping",
    "peft_version",
    "inference_mode",
)


def sketch(anatomy: Anatomy) -> dict[str, tuple[float, ...]]:
    """A few weights of the embedding, and of the first, middle and last block's largest matrix.

    Quantised matrices are left out, and so is all of a bridge whose weights may be rewritten.
    Adapters are too, so that what was found on the base model can be used with them on or off.
    """
    embedding: Any = next(base_modules(anatomy.hf.get_input_embeddings()))
    modules = {"embedding": getattr(embedding, "original_component", embedding)}
    if anatomy.has_shortcuts and not getattr(anatomy.hf, "is_quantized", False):
        for layer in sorted({0, anatomy.n_layers // 2, anatomy.n_layers - 1}):
            owners: list[Any] = [
                m for m in base_modules(anatomy.blocks[layer]) if _weight(m) is not None
            ]
            modules[f"block {layer}"] = max(owners, key=lambda module: module.weight.numel())
    found = {}
    for name, module in modules.items():
        with align_module_device(module):
            weight = module.weight.detach()
            rows, columns = (torch.arange(24) * (size - 1) // 23 for size in weight.shape)
            found[name] = tuple(weight[rows, columns].float().tolist())
    return found


def weights_digest(hf: nn.Module) -> str:
    """A hash that changes when any weight does, from sums taken where the weights lie."""
    digest = hashlib.sha256()
    for path, module in hf.named_modules():
        with align_module_device(module):
            for name, weight in module.named_parameters(recurse=False):
                digest.update(f"{path}.{name}{tuple(weight.shape)}".encode())
                digest.update(checksum(weight))
    return digest.hexdigest()[:32]


def checksum(weight: Tensor) -> bytes:
    """Sums of a tensor's 32-bit words by column and by row, and its last bytes."""
    parts = []
    for piece in weight.data.contiguous().reshape(-1).view(torch.uint8).split(2**24):
        whole = len(piece) // 2**12 * 2**12
        words = piece[:whole].view(torch.int32).view(-1, 2**10)
        parts += [*_sums(words), piece[whole:].cpu().numpy()]
    return b"".join(part.tobytes() for part in parts)


def settings(anatomy: Anatomy, encoder: Encoder) -> dict[str, Any]:
    """Everything but the weights that can change a result, as plain data."""
    hf, tokenizer = anatomy.hf, encoder.tokenizer
    images = encoder.processor.image_processor.to_dict() if encoder.sees_images else {}
    quantization: Any = getattr(hf.config, "quantization_config", None)
    example = None
    if encoder.template.jinja is not None:
        example = encoder.template.render(Prompt("...").messages()).text
    found = {
        "dtype": str(hf.dtype).removeprefix("torch."),
        "quantization": quantization.to_dict()
        if hasattr(quantization, "to_dict")
        else quantization,
        "config": _short(_without_paths(hf.config.to_dict())),
        "tokenizer": _vocabulary(tokenizer, len(tokenizer), tuple(tokenizer("a b")["input_ids"])),
        "stop_tokens": getattr(hf.generation_config, "eos_token_id", None),
        "processor": {**images, **encoder.image_kwargs},
        "template": {
            "source": _short(encoder.template.jinja),
            "variables": encoder.template.variables,
            "example": example,
        },
    }
    # Pillow resizes to other pixels, and stands in for an older torchvision unasked.
    if images and getattr(encoder.processor.image_processor, "backend", None) == "pil":
        found["image_backend"] = "pil"
    if encoder.template.thinks:
        found["replies_think"] = True
    if anatomy.precision.is_low and anatomy.precision.name != found["dtype"]:
        found["computes_in"] = anatomy.precision.name
    if state := adapter_state(hf):
        found["adapters"] = _adapters(state, adapter_configs(hf))
    return json.loads(json.dumps(found, default=str))


def _adapters(state: dict[str, dict[str, Any]], configs: dict[str, Any]) -> dict[str, Any]:
    acting = (layer["active_adapters"] for layer in state.values() if not layer["disable_adapters"])
    options = {
        name: {
            key: sorted(value) if isinstance(value, set) else value
            for key, value in config.to_dict().items()
            if key not in _NOT_RESULTS_OF_ADAPTERS
        }
        for name, config in configs.items()
    }
    return {
        "active": sorted({name for names in acting for name in names}),
        "layers": _short(state),
        "config": _short(options),
    }


@lru_cache(maxsize=4)
def _vocabulary(tokenizer: Any, size: int, example: tuple[int, ...]) -> str:
    """Sorting it takes longer than hashing the weights, and it changes only by growing."""
    return _short([sorted(tokenizer.get_vocab().items()), example])


def _sums(words: Tensor) -> list[np.ndarray]:
    """Of columns and rows. On a CPU, torch would copy all to 64 bits first: ten times slower."""
    if words.is_cpu:
        return [words.numpy().sum(axis, dtype=np.int64) for axis in (0, 1)]
    return [words.sum(axis).cpu().numpy() for axis in (0, 1)]


def _weight(module: nn.Module) -> Tensor | None:
    weight = getattr(module, "weight", None)
    return weight if isinstance(weight, Tensor) and weight.ndim == 2 else None


def _without_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(k): _without_paths(v) for k, v in value.items() if k not in _NOT_RESULTS}


def _short(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
