"""Turn a family's recipe into a checkpoint folder with random weights that all matter."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers as hf
from transformers.pytorch_utils import Conv1D

WIDTH = 64
CONTEXT = 2048
DROPOUT = 0.1


@dataclass(frozen=True)
class Family:
    """An architecture. `blocks` is the path of the decoder's ModuleList in the loaded model.

    `recipe()` gives the config and the processor, or the tokenizer of a text model. `generation`
    holds the family's defaults for `generate`, which are often not greedy.
    """

    title: str
    vision: bool
    blocks: str
    recipe: Callable = field(repr=False)
    generation: dict = field(default_factory=dict, repr=False, compare=False)

    @property
    def model_class(self):
        return hf.AutoModelForImageTextToText if self.vision else hf.AutoModelForCausalLM

    @property
    def processor_class(self):
        return hf.AutoProcessor if self.vision else hf.AutoTokenizer


def vocabulary(tokenizer):
    """Give the config fields that follow from the tokenizer."""
    return {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }


def decoder(tokenizer, **changes):
    """Give the config fields of a Llama-like decoder with grouped queries."""
    return {
        **vocabulary(tokenizer),
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "attention_dropout": DROPOUT,
        **changes,
    }


def encoder(**changes):
    """Give the config fields of a ViT that reads 32-pixel tiles."""
    return {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
        "attention_dropout": DROPOUT,
        **changes,
    }


def write_checkpoint(family, folder):
    """Save the model and its processor, leaving the caller's random state as it was."""
    config, processor = family.recipe()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = family.model_class.from_config(config, dtype=torch.float32)
        randomise(model)
    model.generation_config.update(**family.generation)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def randomise(model):
    """Scale weights by fan-in, so that updates are of order 1 and logits spread by about 2."""
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            if name.endswith("bias"):
                weight.normal_(std=0.1)
            elif name == "A_log":  # Slow decay: a recurrent state must outlast a prompt.
                weight.uniform_(0.01, 0.2).log_()
            elif name == "sinks":
                weight.normal_(mean=1.0)
            elif weight.ndim == 1:  # Norm gains start at 1, or at 0 where the norm adds the 1.
                weight.add_(torch.empty_like(weight).uniform_(-0.3, 0.3))
            elif isinstance(module, torch.nn.Embedding) or "embed" in name:
                weight.normal_(std=0.5)
            else:
                gain = 1.3 if path.endswith(("q_proj", "k_proj")) else 1.0
                weight.normal_(std=gain * _fan_in(module, weight) ** -0.5)
        if hasattr(module, "layer_scalar"):
            module.layer_scalar.uniform_(0.6, 0.9)
    for module in model.modules():
        if getattr(module, "scaling", None) == 1.0 and hasattr(module, "q_norm"):
            module.q_norm.weight.mul_(0.4)  # Unscaled scores would make attention one-hot.
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    scaled_up = hasattr(embedding, "embed_scale") and head.weight is embedding.weight
    head.weight.normal_(std=0.125 if scaled_up else 0.25)
    for medium in ("image", "video", "audio"):  # As in trained models, no placeholder ever wins.
        if (placeholder := getattr(model.config, f"{medium}_token_id", None)) is not None:
            head.weight[placeholder] *= 0.1


def _fan_in(module, weight):
    if isinstance(module, Conv1D):
        return weight.shape[0]
    if isinstance(module, torch.nn.modules.conv._ConvNd):
        return weight[0].numel()
    return weight.shape[-1]
