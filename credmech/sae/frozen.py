"""The copy of an SAE that its edits hold."""

import weakref
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from credmech.sae.coder import SAE, Coder
from credmech.sae.copying import copy_sae
from credmech.store.digests import digest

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
