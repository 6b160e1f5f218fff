"""The copy of an SAE that its edits hold."""

import copy
import warnings
import weakref
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from credmech.sae.coder import Coder
from credmech.store.digests import digest

if TYPE_CHECKING:
    from sae_lens import SAE

_copies: "weakref.WeakKeyDictionary[SAE, weakref.ref[FrozenCoder]]" = weakref.WeakKeyDictionary()


class FrozenCoder(Coder):
    """Further training of the SAE, or a change to its config, does not reach this.

    A 16-bit SAE's copy is in float32: a change is the difference of two large reconstructions.
    """

    digest_tag = "FrozenCoder"

    def __init__(self, kind: type, cfg: Any, weights: dict[str, Tensor]) -> None:
        # Not `deepcopy`: an SAE's closures would go on pointing at the original.
        cfg, device = copy.deepcopy(cfg), weights["W_dec"].device
        cfg.device = "meta"
        if weights["W_dec"].dtype.itemsize < 4:
            cfg.dtype = "float32"
        # The original has given any warnings.
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
            sae = kind(cfg)
            sae.load_state_dict({k: _wide(v).clone() for k, v in weights.items()}, assign=True)
            sae.device, cfg.device = device, str(device)
            super().__init__(sae.requires_grad_(False).eval())

    @classmethod
    def of(cls, coder: Coder) -> "FrozenCoder":
        """One copy serves all edits that are made while the SAE stays the same."""
        sae = coder.sae
        held = _copies[sae]() if sae in _copies else None
        if held is None or not _same(held.sae, sae):
            held = cls(type(sae), sae.cfg, sae.state_dict())
            _copies[sae] = weakref.ref(held)
        return held

    def content(self) -> str:
        """For a digest."""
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


def _config(sae: "SAE") -> dict[str, Any]:
    return {key: value for key, value in sae.cfg.to_dict().items() if key != "device"}


def _same(a: "SAE", b: "SAE") -> bool:
    ours, theirs = a.state_dict(), b.state_dict()
    pairs = ((weight, _wide(theirs[name])) for name, weight in ours.items())
    return _config(a) | {"dtype": None} == _config(b) | {"dtype": None} and all(
        (x.device, x.dtype) == (y.device, y.dtype) and torch.equal(x, y) for x, y in pairs
    )


def _wide(weight: Tensor) -> Tensor:
    is_narrow = weight.is_floating_point() and weight.dtype.itemsize < 4
    return weight.detach().float() if is_narrow else weight.detach()
