"""How much memory a checkpoint's weights will take, known from its config before any is fetched."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

_FOUR_BITS = 4.25 / 8
"""Bytes per weight, with the scales of its block."""


@dataclass(frozen=True)
class WeightSizes:
    """Counts of parameters.

    Args:
        linear: The parameters that bitsandbytes quantises.
        experts: The parameters that MXFP4 quantises.
        dtype: The checkpoint's own. Where the config does not say, as GPT-OSS's, 16 bits are
            taken, so that no model is refused for a guess.
        quantization: The method that the checkpoint was saved with, if any.
        attention: The attention kernel that the config asks for, if any.
    """

    total: int
    linear: int
    experts: int
    dtype: torch.dtype
    quantization: str | None
    attention: str | None

    @classmethod
    def of(cls, auto: Any, config: Any, trust_remote_code: bool) -> Self:
        """Count the parameters of a model of the class `auto`, built on the meta device."""
        dtype = config.dtype or config.get_text_config().dtype or torch.bfloat16
        method = dict(getattr(config, "quantization_config", None) or {}).get("quant_method")
        attention = config._attn_implementation
        with torch.device("meta"), torch.random.fork_rng([]):
            hf = auto.from_config(config, trust_remote_code=trust_remote_code)
        head = hf.get_output_embeddings()
        linear = [m for m in hf.modules() if isinstance(m, nn.Linear | Conv1D) and m is not head]
        counts = {name: weight.numel() for name, weight in hf.named_parameters()}
        experts = sum(count for name, count in counts.items() if ".experts." in name)
        in_linear = sum(m.weight.numel() for m in linear)
        return cls(sum(counts.values()), in_linear, experts, dtype, method, attention)

    def bytes(self, dtype: torch.dtype, in_4bit: int = 0) -> int:
        """Their size, with `in_4bit` of them in 4 bits and the others in `dtype`."""
        return int((self.total - in_4bit) * dtype.itemsize + in_4bit * _FOUR_BITS)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.3g} GB" if size < 1e11 else f"{size / 1e9:,.0f} GB"
