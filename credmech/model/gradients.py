"""Refuse gradients where a kernel has no backward pass, and autograd would go around it."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from credmech.errors import CredmechError
from credmech.model.hooks.quantized import hides_cut_gradient
from credmech.model.hooks.torch_hooks import on_input
from credmech.model.hooks.walk import all_modules, paths_in
from credmech.model.sites.anatomy import Anatomy


def require_gradients(anatomy: Anatomy) -> None:
    """Raise if a branch or linear layer of any block passes no gradient."""
    broken = list(filter(_has_no_backward, all_modules(anatomy.blocks)))
    if not broken and not anatomy.is_bridge:
        broken = anatomy.probed("cut gradients", partial(_find_cuts, anatomy))
    if broken:
        path = paths_in(anatomy.blocks)[broken[0]]
        raise CredmechError(
            f"Gradients would be wrong: blocks.{path} ({type(broken[0]).__name__}) has no "
            "backward pass, so they would skip it. Use an exact method, or weights that are not "
            "quantised: for MXFP4, load with quantization_config=Mxfp4Config(dequantize=True)."
        )


def _find_cuts(anatomy: Anatomy) -> list[nn.Module]:
    """The modules whose output leaves the graph, in one short pass."""
    cuts = []

    def check(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        result = output[0] if isinstance(output, tuple) else output
        is_cut = isinstance(result, Tensor) and not result.requires_grad
        if is_cut and result.is_floating_point() and any(value.requires_grad for value in inputs):
            cuts.append(module)

    with torch.enable_grad(), ExitStack() as stack:
        on_input(stack, anatomy.blocks[0], lambda state: state.detach().requires_grad_().clone())
        for path, module in anatomy.blocks.named_modules():
            if path.count(".") == 1 or isinstance(module, nn.Linear):
                stack.enter_context(module.register_forward_hook(check, with_kwargs=True))
        anatomy.probe()
    return cuts


def _has_no_backward(module: nn.Module) -> bool:
    return "Mxfp4" in type(module).__name__ or _is_packed(module) or hides_cut_gradient(module)


def _is_packed(module: nn.Module) -> bool:
    """bitsandbytes' 4-bit kernel for AVX-512 bf16 keeps the graph, but passes no gradient on."""
    state = getattr(module._parameters.get("weight"), "quant_state", None)
    return getattr(state, "packing_format_for_cpu", False)
