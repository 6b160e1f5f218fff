"""PEFT adapters: loading one from its folder, what state they are in, and switching them off."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from transformers.utils import find_adapter_config_file, is_peft_greater_or_equal
from transformers.utils.hub import cached_file

from credmech.errors import CredmechError
from credmech.model.hooks.torch_hooks import override
from credmech.model.hooks.walk import all_modules

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_FULL_WEIGHT = r"(\.base_layer)?\.weight$"
_STATE_ATTRIBUTES = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")

_switched_off: WeakKeyDictionary[nn.Module, list[Any]] = WeakKeyDictionary()
"""For each model whose adapters `switch_adapters` has off at present, the modules that were on."""


@dataclass(frozen=True)
class SavedAdapter:
    """A saved adapter and its base model. `hub` holds the download options, such as `token`."""

    name: str
    hub: Mapping[str, Any]
    config_file: Path
    base: str
    base_revision: str | None

    def has_processor(self, vision: bool) -> bool:
        """Whether it was saved with its own processor or, for a text model, tokenizer."""
        return any(map(self._file, _PROCESSOR_FILES if vision else ["tokenizer_config.json"]))

    def put_on(self, hf: Any, n_tokens: int, use_safetensors: bool) -> Any:
        """Load the adapter onto `hf`, whose tokenizer has `n_tokens`. Returns the `PeftModel`."""
        import peft

        folder, weights = str(self.config_file.parent), self._file("adapter_model.safetensors")
        if not weights and (use_safetensors or not self._file("adapter_model.bin")):
            raise CredmechError(
                f"The adapter {self.name} has no adapter_model.safetensors. If you trust its "
                "pickled weights, pass use_safetensors=False."
            )
        embedding = hf.get_input_embeddings()
        if n_tokens > len(embedding.weight):
            # Added tokens get a row only from the adapter's own weights, never a random one.
            path = next(path for path, module in hf.named_modules() if module is embedding)
            saved = peft.load_peft_weights(folder, device="cpu")
            rows = [len(w) for key, w in saved.items() if re.search(rf"{path}{_FULL_WEIGHT}", key)]
            if rows:
                hf.resize_token_embeddings(rows[0], mean_resizing=False)
        try:
            return peft.PeftModel.from_pretrained(
                hf, folder, torch_device="cpu", strict_adapter_check="error"
            )
        except RuntimeError as error:
            raise CredmechError(
                f"The adapter {self.name} does not fit {self.base}: {error!s:.400}"
            ) from error

    def _file(self, filename: str) -> str | None:
        return cached_file(
            self.name, filename, _raise_exceptions_for_missing_entries=False, **self.hub
        )


def find_adapter(name: str, hub: Mapping[str, Any]) -> SavedAdapter | None:
    """The adapter in a folder or hub repository, or None if it has none or holds a whole model."""
    config_file = find_adapter_config_file(name, **hub)
    if config_file is None:
        return None
    if not is_peft_greater_or_equal("0.22"):  # An older one ignores `strict_adapter_check`.
        raise CredmechError(f"{name} holds a PEFT adapter, which needs: pip install 'peft>=0.22'")
    folder = Path(config_file).parent
    if any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
        return None  # transformers puts the adapter on the weights beside it.
    config = json.loads(Path(config_file).read_text("utf-8"))
    if not (base := config.get("base_model_name_or_path")):
        raise CredmechError(
            f"The adapter {name} does not name its base model. Set base_model_name_or_path in its "
            "adapter_config.json, or load it with peft and use wrap."
        )
    return SavedAdapter(name, hub, Path(config_file), base, config.get("revision"))


def adapter_state(hf: nn.Module) -> dict[str, dict[str, Any]]:
    """For each adapted module, which adapters are active or merged, and their scaling."""
    return {
        path: {name: getattr(module, name) for name in _STATE_ATTRIBUTES if hasattr(module, name)}
        for path, module in hf.named_modules()
        if _is_adapted(module)
    }


def adapted_modules(hf: nn.Module) -> list[Any]:
    """The modules that an adapter wraps or replaces."""
    return list(filter(_is_adapted, all_modules(hf)))


def switch_adapters(stack: ExitStack, hf: nn.Module, *, off: bool) -> None:
    """Have adapters off, or as the user left them, until `stack` closes. Lock the model first.

    peft's own `disable_adapter` would also change which weights require gradients.
    """
    if off == (hf in _switched_off):
        return
    if off:
        _require_intact_base(hf, modules := adapted_modules(hf))
        _switched_off[hf] = modules = [module for module in modules if not module.disable_adapters]
        stack.callback(_switched_off.pop, hf)
    else:
        modules = _switched_off.pop(hf)
        stack.callback(_switched_off.__setitem__, hf, modules)
    for module in modules:
        override(stack, module, "_disable_adapters", off)
        if module.disable_adapters != off:
            raise CredmechError(f"This version of peft cannot switch a {type(module).__name__}.")


def _require_intact_base(hf: nn.Module, modules: list[Any]) -> None:
    """Raise if the adapters have changed the base's own weights."""
    causes = []
    if not modules or any(getattr(module, "merged_adapters", None) for module in modules):
        causes.append("is merged into them, or was unloaded")
    for config in adapter_configs(hf).values():
        if (init := getattr(config, "init_lora_weights", True)) not in _INITS_THAT_KEEP_THE_BASE:
            causes.append(f"changed them, with init_lora_weights={init!r}")
        if getattr(config, "bias", "none") != "none":
            causes.append(f"trains their biases, with bias={config.bias!r}")
        if getattr(config, "layer_replication", None):
            causes.append("repeats their layers")
    if causes:
        raise CredmechError(
            f"These weights are not known to be the base model's: the adapter {causes[0]}. Load "
            "the base with cm.load."
        )


def adapter_configs(hf: nn.Module) -> dict[str, Any]:
    """Each adapter's config, by its name."""
    return getattr(hf, "peft_config", None) or {}


def base_modules(module: nn.Module) -> Iterator[nn.Module]:
    """A module and those inside it, as they are without adapters."""
    if _is_adapted(module):
        base = getattr(module, "original_module", None)
        yield from base_modules(module.get_base_layer() if base is None else base)  # type: ignore[operator]
    else:
        yield module
        for child in module.children():
            yield from base_modules(child)


def _is_adapted(module: nn.Module) -> bool:
    if sys.modules.get("peft") is None:
        return False
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
