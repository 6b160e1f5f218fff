"""Pairs of related tiny models, each with plain transformers on weights of its own."""

from functools import cache

import peft
import torch

import credmech as cm
from tests.reference import Plain, tiny
from tests.support import shared
from tests.tiny import FAMILIES


def with_lora(name, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"init_lora_weights": False, "lora_alpha": 32} | options)
    return peft.get_peft_model(tiny.__wrapped__(name).hf, config).eval()


@cache
def adapted(name, targets):
    """The base and the adapted model on one set of weights, and a plain twin of the second."""
    processor = shared(name).processor
    tuned = cm.wrap(with_lora(name, target_modules=targets), processor)
    blocks = f"base_model.model.{FAMILIES[name].blocks}"
    twin = Plain(with_lora(name, target_modules=targets), processor, blocks, name)
    return cm.without_adapters(tuned), tuned, twin


@cache
def fine_tuned(name):
    """A model, one in which every weight has moved, and the second in plain transformers."""
    twin, generator = tiny.__wrapped__(name), torch.Generator().manual_seed(0)
    for weight in twin.hf.parameters():
        weight.data *= 1 + 0.2 * torch.randn(weight.shape, generator=generator)
    return shared(name), cm.wrap(twin.hf, twin.processor), twin
