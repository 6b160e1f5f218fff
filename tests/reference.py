"""Expected values from plain transformers and torch hooks: one prompt, one whole pass.

Nothing here imports credmech. Where each site lies is written out from the models' source.
"""

from functools import cache, partial
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    BatchFeature,
)

from tests.tiny import FAMILIES, UNSEEN, checkpoint

LLAMA = {
    "z": "self_attn.o_proj",
    "attn_out": "self_attn",
    "mlp_out": "mlp",
    "resid_mid": "post_attention_layernorm",
}
NORMED = LLAMA | {"attn_out": "post_attention_layernorm", "mlp_out": "post_feedforward_layernorm"}
LINEAR = LLAMA | {"z": "linear_attn.out_proj", "attn_out": "linear_attn"}
GPT2 = {"z": "attn.c_proj", "attn_out": "attn", "mlp_out": "mlp", "resid_mid": "ln_2"}
MODULES = {
    "gpt2": GPT2,
    "olmo2": NORMED | {"resid_mid": "mlp"},
    "olmo3": NORMED | {"resid_mid": "mlp"},
    "gemma4": NORMED | {"resid_mid": "pre_feedforward_layernorm"},
}
HEADER = {"gpt_oss": "<|channel|>final<|message|>"}
LEAD = {"smolvlm": " "}


def picture(seed, size=(96, 64)):
    cells = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize(size)


class Plain:
    def __init__(self, hf, processor, blocks, family=None):
        self.hf, self.processor, self.family = hf, processor, family
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.blocks = hf.get_submodule(blocks)
        self._processed = {}

    def inputs(self, prompt):
        """For a str, or anything with `text` and `image`."""
        if isinstance(prompt, str) or not prompt.chat:
            text = prompt if isinstance(prompt, str) else prompt.text
            return {"input_ids": self.tokenizer(text, return_tensors="pt")["input_ids"]}
        images = prompt.image if isinstance(prompt.image, tuple) else [prompt.image]
        images = [each for each in images if each is not None]
        key = repr(prompt.text), *map(_content, images)
        if key not in self._processed:
            self._processed[key] = self._process(prompt.text, images)
        return extended(self._processed[key], self.ids(HEADER.get(self.family, "")))

    def _process(self, text, images):
        content = text
        if self.processor is not self.tokenizer:
            content = [{"type": "image", "image": each} for each in images]
            content += [{"type": "text", "text": text}]
        return self.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **({"enable_thinking": False} if self.family in ("qwen3_5", "gemma4") else {}),
        )

    def ids(self, text):
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def length(self, prompt):
        return self.inputs(prompt)["input_ids"].shape[1]

    def span(self, prompt, text):
        """The fewest tokens whose text holds `text`."""
        ids = self.inputs(prompt)["input_ids"][0].tolist()
        stop = next(n for n in range(len(ids) + 1) if text in self.tokenizer.decode(ids[:n]))
        start = max(n for n in range(stop) if text in self.tokenizer.decode(ids[n:stop]))
        return list(range(start, stop))

    def image_positions(self, prompt):
        ids = self.inputs(prompt)["input_ids"][0]
        return (ids == self.hf.config.image_token_id).nonzero()[:, 0].tolist()

    def logits(self, inputs, hooks=()):
        """`hooks` holds (kind, layer, function); a function changes `[position, d]` in place."""
        handles = [self._hook(*hook) for hook in hooks]
        try:
            with torch.no_grad():
                return self.hf(**inputs, use_cache=False).logits[0].float()
        finally:
            for handle in handles:
                handle.remove()

    def activations(self, prompt, kind, layer, more=(), hooks=()):
        seen = []
        hooks = [*hooks, (kind, layer, lambda h: seen.append(h.clone()))]
        self.logits(extended(self.inputs(prompt), more), hooks)
        return seen[0]

    def answer(self, prompt, text):
        chat = not isinstance(prompt, str) and prompt.chat
        return self.ids(LEAD.get(self.family, "") * chat + text)

    def log_prob(self, prompt, text, hooks=()):
        """`hooks` may be a function of the tokens that follow the prompt."""
        inputs, ids = self.inputs(prompt), self.answer(prompt, text)
        hooks = hooks(ids[:-1]) if callable(hooks) else hooks
        logits = self.logits(extended(inputs, ids[:-1]), hooks)[-len(ids) :]
        return logits.log_softmax(-1)[range(len(ids)), ids].sum()

    def margin(self, prompt, a, b, hooks=()):
        first, second = self.answer(prompt, a), self.answer(prompt, b)
        if len(first) == len(second) == 1:
            logits = self.logits(self.inputs(prompt), hooks([]) if callable(hooks) else hooks)
            return logits[-1, first[0]] - logits[-1, second[0]]
        return self.log_prob(prompt, a, hooks) - self.log_prob(prompt, b, hooks)

    def patched(self, donor, recipient, a, b, kind, layers, source, target, columns=slice(None)):
        def hooks(more):
            def copy(layer):
                value = self.activations(donor, kind, layer, more)

                def write(h):
                    h[target, columns] = value[source, columns]

                return kind, layer, write

            return [copy(layer) for layer in layers]

        return self.margin(recipient, a, b, hooks)

    def patched_by_layer(self, donor, recipient, a, b, kind, source, target):
        """`patched` at each layer in turn, from one pass of the donor."""
        layers = range(len(self.blocks))

        @cache
        def states(*more):
            seen = []
            hooks = [(kind, layer, lambda h: seen.append(h.clone())) for layer in layers]
            self.logits(extended(self.inputs(donor), more), hooks)
            return seen

        def hooks(layer, more):
            value = states(*more)[layer]

            def write(h):
                h[target] = value[source]

            return [(kind, layer, write)]

        return torch.stack([self.margin(recipient, a, b, partial(hooks, n)) for n in layers])

    def greedy(self, prompt, steps, hooks=()):
        """A loop with no KV cache."""
        inputs, reply = self.inputs(prompt), []
        while len(reply) < steps:
            token = int(self.logits(extended(inputs, reply), hooks)[-1].argmax())
            if token in self.stops:
                break
            reply.append(token)
        return tuple(reply)

    def generate(self, prompt, steps):
        """transformers' own greedy reply, under any hooks that are on the model."""
        inputs = BatchFeature(self.inputs(prompt)).to(self.hf.dtype)
        options = {"do_sample": False, "repetition_penalty": 1.0}
        ids = self.hf.generate(**inputs, max_new_tokens=steps, **options)[0, self.length(prompt) :]
        return tuple(takewhile(lambda token: token not in self.stops, ids.tolist()))

    @property
    def stops(self):
        stops = self.hf.generation_config.eos_token_id
        return {self.tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])}

    def _hook(self, kind, layer, function):
        block = self.blocks[layer]
        names = LINEAR if hasattr(block, "linear_attn") else MODULES.get(self.family, LLAMA)
        module = block if kind in ("resid_pre", "resid_post") else block.get_submodule(names[kind])

        def before(module, args):
            # The block's residual is the very tensor that its second norm receives.
            value = args[0] if kind == "resid_mid" else args[0].clone()
            function(value[0])
            return (value, *args[1:])

        def after(module, args, output):
            value = (output[0] if isinstance(output, tuple) else output).clone()
            function(value[0])
            return (value, *output[1:]) if isinstance(output, tuple) else value

        if kind in ("resid_pre", "resid_mid", "z"):
            return module.register_forward_pre_hook(before)
        return module.register_forward_hook(after)


def head_in_fp32(hf):
    """A hook under which a 16-bit model's logits are not rounded."""

    def multiply(head, args, output):
        return args[0].float() @ head.weight.float().T

    return hf.get_output_embeddings().register_forward_hook(multiply)


def _content(image):
    if isinstance(image, Image.Image):
        return image.size, image.convert("RGBA").tobytes()
    return Path(image).read_bytes()


def extended(inputs, ids):
    more = torch.tensor([list(ids)], dtype=torch.long)
    tails = {
        "input_ids": more,
        "attention_mask": torch.ones_like(more),
        "token_type_ids": torch.zeros_like(more),
        "mm_token_type_ids": torch.zeros_like(more),
    }
    return {k: torch.cat([v, tails[k]], 1) if k in tails else v for k, v in inputs.items()}


def adding(vector, positions=slice(None)):
    def add(h):
        h[positions] += vector

    return add


def removing(vector, positions=slice(None)):
    def remove(h):
        unit = vector / vector.norm()
        h[positions] -= (h[positions] @ unit)[..., None] * unit

    return remove


@cache
def tiny(name):
    """A tiny family's own copy of the model, which credmech never touches."""
    family = (FAMILIES | UNSEEN)[name]
    hf = family.model_class.from_pretrained(checkpoint(name))
    return Plain(hf, family.processor_class.from_pretrained(checkpoint(name)), family.blocks, name)


def real(name):
    if "VLM" in name:
        processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
        hf = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
        return Plain(hf, processor, "model.text_model.layers", "smolvlm")
    hf = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    blocks, family = ("transformer.h", "gpt2") if "gpt2" in name else ("model.layers", "llama")
    return Plain(hf, AutoTokenizer.from_pretrained(name), blocks, family)
