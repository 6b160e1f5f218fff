"""The quantised layers that transformers' loaders put in a model, and what they do to their input.

A layer is told by its attributes, so none of these packages is imported.
"""

import sys
from collections.abc import Iterator
from enum import Enum
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.torch_version import TorchVersion

QUANTIZERS = frozenset(
    {
        "aqlm",
        "awq.modules.act",
        "awq.modules.linear",
        "compressed_tensors",
        "gptqmodel",
        "hqq",
        "kernels",
        "optimum.quanto",
        "sinq",
        "spqr_quant",
        "vptq",
    }
)
"""Packages whose layers treat each token alone, unless `activation_scale` says otherwise.

The FP8, FBGEMM, EETQ, BitNet, HIGGS and MXFP4 layers are transformers' own, and torchao replaces
only weights. Quark, FP-Quant, Four Over Six and AutoRound may scale over a pass, and are left out.
"""


class Scale(Enum):
    """What decides how a layer rounds a token's activations to 8 bits or fewer."""

    TOKEN = "the token alone, or a constant"
    PASS = "all tokens of the pass: other sequences, padding and later tokens too"


# By the name of a class or of one of its bases.
_SCALES = {
    "AutoBitLinear": Scale.TOKEN,
    "BitLinear": Scale.TOKEN,
    "CompressedTensorsFP8Linear": Scale.TOKEN,
    "FP8Experts": Scale.TOKEN,
    "FP8Linear": Scale.TOKEN,
    "FbgemmFp8Linear": Scale.TOKEN,
    "FbgemmFp8Llama4TextExperts": Scale.TOKEN,
    "QQQLinear": Scale.TOKEN,
    "W4AFP8Linear": Scale.TOKEN,
    "NVFP4Linear": Scale.PASS,  # It quantises them in a long pass, and not in a short one.
    "W4ANVFP4Linear": Scale.PASS,
}
# Before this, compressed-tensors takes one scale for all the tokens of a `[token, d]` input.
_FIRST_WITH_TOKEN_SCALES = "0.21"


def activation_scale(module: nn.Module) -> Scale | None:
    """How a module itself quantises activations. None if it leaves them as they are."""
    scales = set(_activation_scales(module))
    return Scale.PASS if Scale.PASS in scales else Scale.TOKEN if scales else None


def hides_cut_gradient(module: nn.Module) -> bool:
    """compressed-tensors rounds activations under `no_grad`, while its weights keep the graph."""
    return "quantization_scheme" in vars(module) and activation_scale(module) is not None


def decompress(model: nn.Module) -> None:
    """Unpack a compressed-tensors checkpoint now, and not by its hook in the first pass.

    That pass is a probe, which runs no hooks.
    """
    handle = vars(model).get("ct_decompress_hook")
    if handle is not None and handle.id in model._forward_pre_hooks:
        with torch.inference_mode(False), torch.no_grad():
            model._forward_pre_hooks[handle.id](model, ())


def hub_kernel_packages() -> set[str]:
    """The names under which `kernels` has imported kernels from the Hub."""
    loaded: list[Any] = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)()
    return {kernel.module.__name__ for kernel in loaded if kernel.repo_info is not None}


def _activation_scales(module: Any) -> Iterator[Scale]:
    attributes = vars(module)
    names = _class_names(module.__class__)
    yield from map(_SCALES.__getitem__, names & _SCALES.keys())
    if "Linear8bitLt" in names:  # A column with an outlier in any token is spared in all.
        yield Scale.PASS if module.state.threshold > 0 else Scale.TOKEN
    if "TorchFP8Linear" in names:  # gptqmodel
        yield Scale.PASS if module.weight_scale_method == "tensor" else Scale.TOKEN
    if attributes.get("activation_qtype") is not None:  # quanto
        yield Scale.TOKEN
    if (scheme := attributes.get("quantization_scheme")) is not None:
        for side in ("input_activations", "output_activations"):
            if (arguments := getattr(scheme, side, None)) is not None:
                yield _compressed_tensors_scale(arguments)
    for weight in attributes["_parameters"].values():
        if type(weight).__module__.startswith("torchao."):
            yield from _torchao_scales(weight)


@cache
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


def _compressed_tensors_scale(arguments: Any) -> Scale:
    if not arguments.dynamic or arguments.strategy in ("group", "tensor_group"):
        return Scale.TOKEN
    version = getattr(sys.modules.get("compressed_tensors"), "__version__", None)
    is_old = version is not None and TorchVersion(version) < _FIRST_WITH_TOKEN_SCALES
    return Scale.TOKEN if arguments.strategy == "token" and not is_old else Scale.PASS


def _torchao_scales(weight: Any) -> Iterator[Scale]:
    if (options := getattr(weight, "act_quant_kwargs", None)) is not None:
        is_whole = type(getattr(options, "granularity", None)).__name__ == "PerTensor"
        is_whole &= getattr(weight, "act_quant_scale", None) is None
        is_whole |= getattr(options, "use_dynamic_per_tensor_scale", False)
        yield Scale.PASS if is_whole else Scale.TOKEN
    if getattr(weight, "activation_quantization", None) is not None:
        yield Scale.TOKEN
    if hasattr(weight, "input_quant_func"):  # Older releases take any function here.
        yield Scale.PASS
