"""Inspect a model before a call: find the user's own code in it, and fingerprint its state."""

import inspect
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from credmech.model.adapters import adapter_state
from credmech.model.hooks.opaque import SCALED_BY_PASS, comes_from, extra_attributes, opaque_modules
from credmech.model.hooks.walk import all_modules
from credmech.model.identity import config_digest, quick_checksum
from credmech.model.sites.anatomy import Anatomy
from credmech.store import files, seals

_SCALARS = {bool, int, float, str, type(None)}


@dataclass(frozen=True)
class Opaque:
    """Descriptions of what rules shortcuts out in each part of a model: mostly the user's code.

    `outer` is everything outside the decoder and the image encoder: the root, embedding and head.
    """

    decoder: tuple[str, ...] = ()
    vision: tuple[str, ...] = ()
    outer: tuple[str, ...] = ()

    @property
    def anywhere(self) -> list[str]:
        return [*self.decoder, *self.vision, *self.outer]

    @property
    def has_user_code(self) -> bool:
        """Whether there is more than layers that quantise over a whole pass."""
        return not all(text.startswith(SCALED_BY_PASS) for text in self.anywhere)


def find_opaque(anatomy: Anatomy) -> Opaque:
    """Find the hooks, wrappers and replaced functions that this thread's passes would run."""
    opaque = opaque_modules(anatomy.hf)
    decoder, vision, outer = [], [], []
    if opaque:
        outer_modules = _outer_modules(anatomy)
        inside = set(anatomy.decoder.modules()) - outer_modules
        decoder = [description for module, description in opaque.items() if module in inside]
        outer = [description for module, description in opaque.items() if module in outer_modules]
        vision = [text for text in opaque.values() if text not in (*decoder, *outer)]
    if anatomy.model_lock.hook_scopes.depth:
        decoder.append("the functions of model.hooks")
    if anatomy.model_lock.hook_scopes.in_encoder:
        vision.append("the functions of model.hooks in the image encoder")
    for name, config in {"": anatomy.config, **_sub_configs(anatomy.core.config)}.items():
        kernel = ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation)
        if kernel is not None and not comes_from(kernel):
            part = decoder if config is anatomy.config else vision
            part.append(f"a replaced attention function {name}".strip())
    return Opaque(tuple(decoder), tuple(vision), tuple(outer))


def setup_of(anatomy: Anatomy) -> Hashable:
    """A key that changes with the modules, their settings, the config, precision and device."""
    parts: list[Any] = []
    for module in all_modules(anatomy.hf):
        attributes = extra_attributes(module)
        parts += [id(module), id(type(module)), *attributes, *attributes.values()]
    return anatomy.hf.dtype, anatomy.precision, anatomy.device, hash(plain_settings(parts))


def vision_weights(anatomy: Anatomy) -> bytes:
    """A checksum of all weights outside the decoder. Torch counts no write through `.data`."""
    text_modules = {*anatomy.decoder.modules(), *anatomy.head.modules()}
    return _checksum(module for module in anatomy.hf.modules() if module not in text_modules)


def weights_checksum(anatomy: Anatomy) -> bytes:
    """The same for all weights."""
    return _checksum(all_modules(anatomy.hf))


def _checksum(modules: Iterable[nn.Module]) -> bytes:
    tensors = (t for m in modules for t in (*m.parameters(False), *m.buffers(False)))
    return quick_checksum(weight for weight in tensors if not weight.is_meta)


def details_of(anatomy: Anatomy) -> str:
    """A digest of everything that determines a pass, other than its inputs and the weights.

    It names torch's and transformers' classes, since an activation function has nothing else to go
    by. So it may differ with their versions, and with the machine.
    """
    hf, modules = anatomy.hf, []
    for path, module in hf.named_modules():
        settings = {
            name: setting
            for name, value in extra_attributes(module).items()
            if name[0] != "_"
            and name != "name_or_path"
            and (setting := _setting(value)) is not None
        }
        buffers = [seals.checksum(b) for b in module.buffers(recurse=False) if not b.is_meta]
        modules.append((path, type(module).__name__, settings, buffers))
    computing = anatomy.precision.name, anatomy.config._attn_implementation
    return files.json_digest([config_digest(hf), adapter_state(hf), computing, modules])


def plain_settings(value: Any) -> Hashable:
    """The numbers, flags and names within a value, configs included. All else counts as None."""
    return _plain(value, {})


def _setting(value: Any) -> Any:
    """A number, a text or a list of those as it is, and a function by its name. Else None."""
    if isinstance(value, list | tuple):
        return [_setting(item) for item in value]
    if inspect.isfunction(value) or inspect.isbuiltin(value):
        return value.__name__
    return value if isinstance(value, int | float | str) else None


def _outer_modules(anatomy: Anatomy) -> set[nn.Module]:
    ends = (anatomy.hf.get_input_embeddings(), anatomy.head)
    return {anatomy.hf, *anatomy.owners, *(module for end in ends for module in end.modules())}


def _sub_configs(config: Any) -> dict[str, Any]:
    configs = {name: getattr(config, name, None) for name in config.sub_configs}
    return {f"in {name}": sub for name, sub in configs.items() if sub is not None}


def _plain(value: Any, configs: dict[int, Hashable]) -> Hashable:
    """`plain_settings`. Many modules share one config, so `configs` caches each one's hash."""
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, PreTrainedConfig):
        if id(value) not in configs:
            configs[id(value)] = hash(_plain(vars(value), configs))
        return configs[id(value)]
    items: Iterable[Any] = value.items() if isinstance(value, Mapping) else value
    if isinstance(value, Mapping | list | tuple | set):
        return tuple([x if type(x) in _SCALARS else _plain(x, configs) for x in items])
    return None
