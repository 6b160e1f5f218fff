"""The base of a model with PEFT adapters, as a second model on the same weights."""

from typing import Any

from credmech.engine import require_model
from credmech.errors import CredmechError
from credmech.model.adapters import adapted_modules
from credmech.model.core import Model
from credmech.model.sites.anatomy import Anatomy


class _WithoutAdapters(Model):
    def __repr__(self) -> str:
        return f"without_adapters({super().__repr__()})"

    def describe(self) -> dict[str, Any]:
        with self.anatomy.locked():
            return super().describe()


def without_adapters(model: Model) -> Model:
    """The base of a model with PEFT adapters. No weight is copied, and `model` stays as it is.

    The adapters are off only during credmech's calls on the result. Its `hf` is the very module
    that `model.hf` is, so hooks on either model act in both.
    """
    require_model(model)
    if not adapted_modules(model.hf):
        raise CredmechError(f"{model.name} has no PEFT adapter. Load its base with cm.load.")
    if model.anatomy.is_bridge or model.anatomy.shards:
        raise CredmechError(
            "A sharded model or a TransformerBridge cannot share its weights. Load the base with "
            "cm.load."
        )
    anatomy = Anatomy(model.hf, model.processor, model.anatomy.parts)
    anatomy.adapters_off = True
    name = anatomy.core.config.name_or_path or model.name
    base = _WithoutAdapters(anatomy, model.prompt_encoder, name)
    require_model(base)
    return base
