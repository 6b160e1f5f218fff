"""A decoder written out as a graph: every head and MLP is a function of its own input streams.

It takes the weights, the embeddings and the rotary angles from transformers, and nothing from
credmech. One prompt at a time, with no batch, cache or kernel.
"""

import math
from functools import cache

import torch
from torch.nn import functional

from tests.reference import Plain, extended
from tests.tiny import FAMILIES, UNSEEN

ROLES = "qkv"


class Twin:
    def __init__(self, model, name):
        self.plain = Plain(model.hf, model.processor, (FAMILIES | UNSEEN)[name].blocks, name)
        self.hf, self.name, self.blocks = model.hf, name, self.plain.blocks
        self.n_heads = model.hf.config.get_text_config().num_attention_heads
        self.given = cache(self._given)

    def heads(self, layer):
        return [f"a{layer}.h{head}" for head in range(self.n_heads)]

    def edges(self):
        sources, edges = ["input"], []
        for layer in range(len(self.blocks)):
            edges += [(s, f"{h}<{r}>") for h in self.heads(layer) for r in ROLES for s in sources]
            heard = sources if self.name == "gpt_neox" else sources + self.heads(layer)
            edges += [(source, f"m{layer}") for source in heard]
            sources = [*sources, *self.heads(layer), f"m{layer}"]
        return edges + [(source, "logits") for source in sources]

    def run(self, prompt, read=None, write=None, reply=()):
        """The logits, every node's output, and what every target read.

        A target reads `read(target, outputs)` of the outputs that lead to it, by default their
        sum. A node's output goes through `write(node, output)`.
        """
        embedded, angles = self.given(prompt, tuple(reply))
        outputs, streams, bias = {"input": embedded}, {}, 0
        write = write or (lambda node, output: output)

        def stream(target, before, bias):
            total = sum(before.values()) if read is None else read(target, before)
            streams[target] = total
            return total + bias

        for layer, block in enumerate(self.blocks):
            before, earlier_bias = dict(outputs), bias
            norm, project, out, mlp = self._parts(block)
            for head, node in enumerate(self.heads(layer)):
                inputs = [norm(stream(f"{node}<{role}>", before, bias)) for role in ROLES]
                q, k, v = (project(x, role, head) for role, x in enumerate(inputs))
                scores = _rotated(q, angles) @ _rotated(k, angles).T / math.sqrt(q.shape[1])
                scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -math.inf)
                weight = out.weight.T if self.name != "gpt2" else out.weight
                outputs[node] = write(
                    node, scores.softmax(-1) @ v @ weight.chunk(self.n_heads)[head]
                )
            bias = bias if out.bias is None else bias + out.bias
            heard = (before, earlier_bias) if self.name == "gpt_neox" else (dict(outputs), bias)
            outputs[f"m{layer}"] = write(f"m{layer}", mlp(stream(f"m{layer}", *heard)))
        final = self.final_norm(stream("logits", outputs, bias))
        return self.hf.get_output_embeddings()(final), outputs, streams

    def circuit(self, clean, corrupted, weights, reply=()):
        """The logits when an edge carries `weights[source, target]` of the way from corrupted."""
        _, donor_outputs, _ = self.run(corrupted, reply=reply)

        def read(target, outputs):
            parts = (
                donor_outputs[s] + weights.get((s, target), 0) * (output - donor_outputs[s])
                for s, output in outputs.items()
            )
            return sum(parts)

        return self.run(clean, read, reply=reply)[0]

    def path(self, donor, recipient, senders, to, at=slice(None), through_mlps=False, reply=()):
        """The logits after the four passes of Wang et al."""
        donor_outputs = self.run(donor, reply=reply)[1]
        recipient_outputs = self.run(recipient, reply=reply)[1]

        def held(node, output):
            if node in senders:
                output = recipient_outputs[node].clone()
                output[at] = donor_outputs[node][at]
                return output
            return output if through_mlps and node.startswith("m") else recipient_outputs[node]

        heard = self.run(recipient, write=held, reply=reply)[2]

        def read(target, outputs):
            return heard[target] if target in to else sum(outputs.values())

        return self.run(recipient, read, reply=reply)[0]

    def _given(self, prompt, reply):
        seen = []

        def see(module, args, kwargs):
            seen.append((args[0][0], kwargs.get("position_embeddings")))

        with self.blocks[0].register_forward_pre_hook(see, with_kwargs=True):
            self.plain.logits(extended(self.plain.inputs(prompt), list(reply)))
        embedded, angles = seen[0]
        if angles is not None and angles[0].ndim == 4:  # Qwen-VL: time, height and width in turn.
            sections = self.hf.config.text_config.rope_parameters["mrope_section"] * 2
            angles = [
                torch.cat([p[i % 3] for i, p in enumerate(a.split(sections, -1))], -1)
                for a in angles
            ]
        return embedded, angles and [each[0] for each in angles]

    def _parts(self, block):
        """The attention's norm, a head's projection, the heads' output map, and the normed MLP."""
        heads = self.n_heads
        if self.name == "gpt2":
            return (
                block.ln_1,
                lambda x, role, head: (
                    block.attn.c_attn(x).chunk(3, -1)[role].chunk(heads, -1)[head]
                ),
                block.attn.c_proj,
                lambda x: block.mlp(block.ln_2(x)),
            )

        def mlp(x):
            return block.mlp(block.post_attention_layernorm(x))

        if self.name == "gpt_neox":
            fused = block.attention.query_key_value
            return (
                block.input_layernorm,
                lambda x, role, head: fused(x).chunk(heads, -1)[head].chunk(3, -1)[role],
                block.attention.dense,
                mlp,
            )
        attention = block.self_attn

        def project(x, role, head):
            parts = getattr(attention, f"{ROLES[role]}_proj")(x).split(attention.head_dim, -1)
            return parts[head * len(parts) // heads]

        return block.input_layernorm, project, attention.o_proj, mlp

    @property
    def final_norm(self):
        decoder = self.hf.get_submodule((FAMILIES | UNSEEN)[self.name].blocks.rpartition(".")[0])
        return next(
            getattr(decoder, n) for n in ("ln_f", "final_layer_norm", "norm") if hasattr(decoder, n)
        )


def _rotated(x, angles):
    if angles is None:
        return x
    cos, sin = angles
    part, rest = x[:, : cos.shape[1]], x[:, cos.shape[1] :]
    first, second = part.chunk(2, -1)
    return torch.cat([part * cos + torch.cat([-second, first], -1) * sin, rest], -1)


def log_prob(logits, ids):
    """Of some tokens, from the logits of a prompt that is followed by all but the last."""
    return functional.log_softmax(logits[-len(ids) :], -1)[range(len(ids)), ids].sum()
