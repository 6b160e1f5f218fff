"""`reference` for the sites inside attention, the MLP and the image encoder.

It runs eager attention. Where each tensor lies is written out from the models' source, and the
scores and the pattern are whatever enters and leaves the model's own softmax.
"""

import sys
from contextlib import ExitStack
from functools import cache
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from tests.reference import Plain
from tests.tiny import FAMILIES, UNSEEN, checkpoint

LLAMA = {"attn": "self_attn", "z": "self_attn.o_proj", "post": "mlp.down_proj"}
DECODERS = {
    "gpt2": {"attn": "attn", "qkv": "attn.c_attn", "z": "attn.c_proj", "post": "mlp.c_proj"},
    "gpt_neox": {
        "attn": "attention",
        "qkv": "attention.query_key_value",
        "z": "attention.dense",
        "post": "mlp.dense_4h_to_h",
    },
    "bloom": {"z": "self_attention.dense", "post": "mlp.dense_4h_to_h"},
    "phi3": LLAMA | {"qkv": "self_attn.qkv_proj"},
    "opt": LLAMA | {"z": "self_attn.out_proj", "post": "fc2"},
    "lfm2": LLAMA | {"z": "self_attn.out_proj", "post": "feed_forward.w2"},
}
SIGLIP = {
    "blocks": "model.vision_tower.encoder.layers",
    "attn": "self_attn",
    "z": "self_attn.out_proj",
    "attn_out": "self_attn",
    "resid_mid": "layer_norm2",
    "post": "mlp.fc2",
    "mlp_out": "mlp",
}
QWEN = SIGLIP | {"blocks": "model.visual.blocks", "attn": "attn", "qkv": "attn.qkv"}
QWEN |= {"z": "attn.proj", "attn_out": "attn", "resid_mid": "norm2", "post": "mlp.linear_fc2"}
ENCODERS = {
    "qwen2_5_vl": QWEN | {"post": "mlp.down_proj"},
    "qwen3_5": QWEN,
    "qwen3_vl": QWEN,
    "llava_onevision": SIGLIP,
    "gemma3": SIGLIP,
    "smolvlm": SIGLIP | {"blocks": "model.vision_model.encoder.layers"},
    "internvl3": SIGLIP
    | {
        "blocks": "model.vision_tower.encoder.layer",
        "attn": "attention",
        "z": "attention.projection_layer",
        "attn_out": "attention",
        "resid_mid": "layernorm_after",
    },
    "gemma4": SIGLIP
    | {
        "z": "self_attn.o_proj.linear",
        "attn_out": "post_attention_layernorm",
        "resid_mid": "pre_feedforward_layernorm",
        "post": "mlp.down_proj.linear",
        "mlp_out": "post_feedforward_layernorm",
    },
}


class _AtSoftmax(TorchFunctionMode):
    """Hands `[query, head, key]` to a function, with the first row of the tile or window."""

    def __init__(self, kind, function, has_sink):
        super().__init__()
        self.kind, self.function, self.has_sink, self.start = kind, function, has_sink, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") != "softmax":
            return function(*args, **(kwargs or {}))
        scores = self._shown(args[0]) if self.kind == "attn_scores" else args[0]
        pattern = function(scores, *args[1:], **(kwargs or {})).nan_to_num()
        return self._shown(pattern) if self.kind == "pattern" else pattern

    def _shown(self, value):
        value = value.clone()
        for lane in value[..., :-1] if self.has_sink else value:
            self.function(lane.transpose(0, 1), self.start)
            self.start += lane.shape[1]
        return value


class Inside(Plain):
    """A hook's function changes `[position, *shape]` in place; the encoder's tiles are flattened.

    At `attn_scores` and `pattern` it is called for each tile or window, with its first row.
    """

    def logits(self, inputs, hooks=()):
        with ExitStack() as stack:
            for kind, layer, function in hooks:
                self._attach(stack, kind, layer, function)
            return super().logits(inputs)

    def read(self, prompt, kinds_and_layers):
        """Each site's `[position, *shape]`. A pattern's keys are all of the positions."""
        seen = {site: [] for site in kinds_and_layers}
        keep = {site: lambda h, *_, own=own: own.append(h.clone()) for site, own in seen.items()}
        self.logits(self.inputs(prompt), [(*site, function) for site, function in keep.items()])
        found = {}
        for (kind, layer), own in seen.items():
            found[kind, layer] = own[0]
            if kind.endswith(("pattern", "attn_scores")):
                heads = [torch.block_diag(*(x[:, h] for x in own)) for h in range(own[0].shape[1])]
                found[kind, layer] = torch.stack(heads, 1)
        return found

    def _attach(self, stack, kind, layer, function):
        if kind in ("embed", "vision.projected"):
            return self._embeddings(stack, function)
        names, blocks = DECODERS.get(self.family, LLAMA), self.blocks
        config = self.hf.config.get_text_config()
        if kind.startswith("vision."):
            kind, names = kind.removeprefix("vision."), ENCODERS[self.family]
            blocks, config = self.hf.get_submodule(names["blocks"]), self.hf.config.vision_config
        block = blocks[layer]
        heads = getattr(config, "num_attention_heads", None) or config.num_heads
        if kind in ("attn_scores", "pattern"):
            mode = _AtSoftmax(kind, function, has_sink=self.family == "gpt_oss")
            return _while_running(stack, block.get_submodule(names["attn"]), lambda: mode)
        if kind in ("rot_q", "rot_k"):
            return self._rotated(stack, block.get_submodule(names["attn"]), kind, function)
        if kind in ("q", "k", "v"):
            return self._projected(stack, block, names, kind, heads, function)
        if kind == "result":
            return _result(stack, block.get_submodule(names["z"]), heads, function)
        module = block.get_submodule(names.get(kind, ""))
        if kind == "z":
            return _before(stack, module, lambda h: function(h.unflatten(-1, (heads, -1))))
        if kind in ("resid_pre", "resid_mid", "post"):
            return _before(stack, module, function, copy=kind != "resid_mid")
        scale = getattr(block, {"attn_out": "lambda_1", "mlp_out": "lambda_2"}.get(kind, ""), 1)
        return _after(stack, module, lambda h: (function(h.mul_(scale)), h.div_(scale)))

    def _embeddings(self, stack, function):
        if self.processor is self.tokenizer:
            return _after(stack, self.hf.get_input_embeddings(), function)

        def hook(module, args, kwargs):
            function(kwargs["inputs_embeds"][0])

        decoder = self.hf.get_decoder()
        return stack.enter_context(decoder.register_forward_pre_hook(hook, with_kwargs=True))

    def _projected(self, stack, block, names, kind, heads, function):
        attention, place = block.get_submodule(names["attn"]), "qkv".index(kind)
        size = getattr(attention, "head_dim", None) or attention.head_size

        def view(h):
            if self.family == "gpt_neox":
                return h.unflatten(-1, (heads, 3, size))[:, :, place]
            if "qkv" in names:
                kv_width = (h.shape[-1] - heads * size) // 2
                h = h.split([heads * size, kv_width, kv_width], -1)[place]
            elif self.family == "qwen3_5" and kind == "q":
                return h.unflatten(-1, (heads, 2, size))[:, :, 0]
            return h.unflatten(-1, (-1, size))

        module = block.get_submodule(names.get("qkv", f"{names['attn']}.{kind}_proj"))
        _after(stack, module, lambda h: function(view(h)))

    def _rotated(self, stack, attention, kind, function):
        source, calls = sys.modules[type(attention).__module__], []
        name = next(n for n in vars(source) if n.startswith("apply_") and n.endswith("pos_emb"))

        def patched():
            rotate = getattr(source, name)

            def rotated(*args, **kwargs):
                calls.append(found := rotate(*args, **kwargs))
                if self.family != "gemma4":
                    function(found[kind == "rot_k"][0].transpose(0, 1))
                elif len(calls) == 1 + (kind == "rot_k"):
                    function(found[0])
                return found

            return mock.patch.object(source, name, rotated)

        _while_running(stack, attention, patched)


def _while_running(stack, module, make):
    inner = ExitStack()
    stack.enter_context(inner)
    stack.enter_context(module.register_forward_pre_hook(lambda *_: _enter(inner, make)))
    stack.enter_context(module.register_forward_hook(lambda *_: inner.close(), prepend=True))


def _enter(stack, make):
    stack.enter_context(make())


def _before(stack, module, function, copy=True):
    def hook(module, args):
        value = args[0].contiguous().clone() if copy else args[0]
        if value.is_contiguous():
            function(value.view(-1, value.shape[-1]))
        else:  # SigLIP's stream is a transposed tensor.
            function(rows := value.reshape(-1, value.shape[-1]).clone())
            value.copy_(rows.view(value.shape))
        return (value, *args[1:])

    stack.enter_context(module.register_forward_pre_hook(hook))


def _after(stack, module, function):
    def hook(module, args, output):
        value = (output[0] if isinstance(output, tuple) else output).contiguous().clone()
        function(value.view(-1, value.shape[-1]))
        return (value, *output[1:]) if isinstance(output, tuple) else value

    # Before transformers records it, for a model that reads its encoder's hidden states.
    stack.enter_context(module.register_forward_hook(hook, prepend=True))


def _result(stack, projection, heads, function):
    def hook(module, args, output):
        weight = module.weight.T if isinstance(module, torch.nn.Linear) else module.weight
        z = args[0].flatten(0, -2).chunk(heads, -1)
        result = torch.stack([a @ b for a, b in zip(z, weight.chunk(heads), strict=True)], 1)
        function(result)
        return (result.sum(1) + (0 if module.bias is None else module.bias)).view(output.shape)

    stack.enter_context(projection.register_forward_hook(hook))


@cache
def inside(name):
    family = (FAMILIES | UNSEEN)[name]
    hf = family.model_class.from_pretrained(checkpoint(name), attn_implementation="eager")
    return Inside(hf, family.processor_class.from_pretrained(checkpoint(name)), family.blocks, name)
