"""Copy a SAELens SAE, and tell whether a copy would compute the same."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from credmech.model.hooks.opaque import extra_attributes, opaque_modules

_SAE_LIBRARIES = frozenset({"sae_lens", "transformer_lens", "torch"})


def is_stock(sae: Any) -> bool:
    """Whether an SAE is as its config built it: with no hooks, classes or k of a user's."""
    if opaque_modules(sae, _SAE_LIBRARIES):
        return False
    actual, built = sae.activation_fn, sae.get_activation_fn()
    if not isinstance(actual, torch.nn.Module):
        return actual is built
    return type(actual) is type(built) and extra_attributes(built).items() <= vars(actual).items()


def copy_sae(kind: type, cfg: Any, weights: Mapping[str, Tensor], device: torch.device) -> Any:
    """An SAE of that class for inference on `device`, with its own config and weights."""
    # Not `deepcopy`: an SAE's closures would go on pointing at the original.
    cfg = copy.deepcopy(cfg)
    cfg.device, cfg.dtype = "meta", str(weights["W_dec"].dtype).removeprefix("torch.")
    # Building the original has shown any warnings already.
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
        sae = kind(cfg)
        state = {name: weight.detach().to(device, copy=True) for name, weight in weights.items()}
        sae.load_state_dict(state, assign=True)
        sae.device, cfg.device = device, str(device)
        return sae.requires_grad_(False).eval()
