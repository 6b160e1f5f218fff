"""Refuse gradients where a kernel has no backward pass, and autograd would go around it."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from credmech.errors import CredmechError
from credmech.model.hooks.quantized import hides_cut_gradient
from credmech.model.hooks.torch_hooks import on_input
from credmech.model.sites.anatomy import Anatomy


def require_gradients(anatomy: Anatomy) -> None:
    """Raise if a branch or linear layer of any block passes no gradient. Runs one short pass."""
    broken = [
        path
        for path, m in anatomy.blocks.named_modules()
        if "Mxfp4" in type(m).__name__ or _is_packed(m) or hides_cut_gradient(m)
    ]

    def check(path: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        result = output[0] if isinstance(output, tuple) else output
        is_cut = isinstance(result, Tensor) and not result.requires_grad
        if is_cut and result.is_floating_point() and any(value.requires_grad for value in inputs):
            broken.append(path)

    if not broken and not anatomy.is_bridge:
        with anatomy.without_user_hooks(), torch.enable_grad(), ExitStack() as stack:
            on_input(
                stack, anatomy.blocks[0], lambda state: state.detach().requires_grad_().clone()
            )
            for path, module in anatomy.blocks.named_modules():
                if path.count(".") == 1 or isinstance(module, nn.Linear):
                    hook = module.register_forward_hook(partial(check, path), with_kwargs=True)
                    stack.enter_context(hook)
            anatomy.probe()
    if broken:
        module = anatomy.blocks.get_submodule(broken[0])
        raise CredmechError(
            f"Gradients would be wrong: blocks.{broken[0]} ({type(module).__name__}) has no "
            "backward pass, so they would skip it. Use an exact method, or weights that are not "
            "quantised: for MXFP4, load with quantization_config=Mxfp4Config(dequantize=True)."
        )


def _is_packed(module: nn.Module) -> bool:
    """bitsandbytes' 4-bit kernel for AVX-512 bf16 keeps the graph, but passes no gradient on."""
    state = getattr(module._parameters.get("weight"), "quant_state", None)
    return getattr(state, "packing_format_for_cpu", False)
