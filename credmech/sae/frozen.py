"""The copy of an SAE that its edits hold."""

import weakref
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from credmech.errors import CredmechError
from credmech.sae.coder import SAE, BriefOrigin, Coder
from credmech.sae.copying import copy_sae
from credmech.store.digests import digest
from credmech.store.files import as_json

_copies: "weakref.WeakKeyDictionary[SAE, weakref.ref[FrozenCoder]]" = weakref.WeakKeyDictionary()


class FrozenCoder(Coder):
    """A copy that further training of the SAE, or a change to its config, does not affect.

    A 16-bit SAE's copy is in float32, since `change` subtracts two large reconstructions.
    """

    digest_tag = "FrozenCoder"

    def __init__(self, kind: type, cfg: Any, weights: dict[str, Tensor]) -> None:
        state = {name: _at_least_fp32(weight) for name, weight in weights.items()}
        super().__init__(copy_sae(kind, cfg, state, weights["W_dec"].device))

    @classmethod
    def of(cls, coder: Coder) -> "FrozenCoder":
        """The SAE's copy, which all edits share for as long as the SAE is unchanged."""
        sae = coder.sae
        frozen = _copies[sae]() if sae in _copies else None
        if frozen is None or not _equal(frozen.sae, sae):
            frozen = cls(type(sae), sae.cfg, sae.state_dict())
            _copies[sae] = weakref.ref(frozen)
        return frozen

    def to_fields(self) -> dict[str, Any]:
        """The SAE as plain data and tensors, for `from_fields`."""
        from sae_lens import TrainingSAE

        config, weights = as_json(_config(self.sae)), dict(self.sae.state_dict())
        is_training = isinstance(self.sae, TrainingSAE)
        if _sae_classes(config["architecture"], is_training)[0] is not type(self.sae):
            raise CredmechError(f"SAELens could not load this {type(self.sae).__name__} again.")
        return {"config": config, "is_training": is_training, "weights": weights}

    @classmethod
    def from_fields(
        cls, config: dict[str, Any], is_training: bool, weights: dict[str, Tensor]
    ) -> "FrozenCoder":
        """The inverse of `to_fields`."""
        kind, config_class = _sae_classes(config["architecture"], is_training)
        cfg = config_class.from_dict(config)
        if unknown := sorted(config.keys() - cfg.to_dict().keys()):
            raise CredmechError(f"This SAE has the setting {unknown[0]!r}. Upgrade sae-lens.")
        if origin := cfg.metadata.credmech_origin:
            cfg.metadata.credmech_origin = BriefOrigin(origin)
        return cls(kind, cfg, weights)

    def content(self) -> str:
        """A digest of the config and weights."""
        return self._digest

    @cached_property
    def _digest(self) -> str:
        config = _config(self.sae)
        del config["metadata"]
        return digest([config, self._centred, self.sae.state_dict()])

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (type(self.sae), self.sae.cfg, self.sae.state_dict())

    def __repr__(self) -> str:
        return f"<{self.sae.cfg.architecture()} SAE, {self.d_in} to {self.d_sae}>"


def _sae_classes(architecture: str, is_training: bool) -> tuple[type, Any]:
    """The classes of an SAE and of its config, among those that SAELens has registered."""
    from sae_lens.registry import SAE_CLASS_REGISTRY, SAE_TRAINING_CLASS_REGISTRY

    registry = SAE_TRAINING_CLASS_REGISTRY if is_training else SAE_CLASS_REGISTRY
    if architecture not in registry:
        raise CredmechError(f"SAELens has no architecture {architecture!r}. Upgrade sae-lens.")
    return registry[architecture]


def _config(sae: SAE) -> dict[str, Any]:
    return {key: value for key, value in sae.cfg.to_dict().items() if key != "device"}


def _equal(frozen: SAE, original: SAE) -> bool:
    weights = original.state_dict()
    pairs = ((w, _at_least_fp32(weights[name])) for name, w in frozen.state_dict().items())
    return _config(frozen) | {"dtype": None} == _config(original) | {"dtype": None} and all(
        (x.device, x.dtype) == (y.device, y.dtype) and torch.equal(x, y) for x, y in pairs
    )


def _at_least_fp32(weight: Tensor) -> Tensor:
    is_narrow = weight.is_floating_point() and weight.dtype.itemsize < 4
    return weight.detach().float() if is_narrow else weight.detach()
