"""Compare credmech with plain passes of transformers, on ragged prompts that begin alike."""

import random
from contextlib import nullcontext

import torch
from torch.nn.functional import pad

import credmech as cm
from tests.reference import picture
from tests.tiny.tokenizer import WORDS

ANSWER = "Yes the"
TOLERANCE = 2e-3
_NEW_TOKENS = 4


def ragged_texts():
    """A check on the longest alone would miss a model that forgets the shared start."""
    draw = random.Random(0)
    words = lambda count: "".join(f" {word}" for word in draw.choices(WORDS.split(), k=count))  # noqa: E731
    start = words(60)
    return [start + words(count) for count in (2, 3, 9, 50, 50)] + [words(3)]


def ragged_chats():
    """One image and two, of several shapes."""
    wide, tall = picture(0, (128, 64)), picture(1, (64, 128))
    texts = ragged_texts()
    shown = [([wide], texts[0]), ([wide], texts[3]), ([tall], texts[5]), ([tall, wide], texts[5])]
    return [cm.Prompt(text, images) for images, text in shown]


class PlainPasses:
    """One prompt at a time, whole, with a torch hook on one block."""

    def __init__(self, hf, processor, block):
        self.hf, self.processor, self.block = hf, processor, block
        self.tokenizer = getattr(processor, "tokenizer", processor)

    def inputs(self, prompt):
        if isinstance(prompt, str):
            ids = torch.tensor([self.tokenizer.encode(prompt)])
            is_prefix_lm = self.hf.config.model_type == "paligemma"
            return {"input_ids": ids} | ({"token_type_ids": 0 * ids} if is_prefix_lm else {})
        content = [{"type": "image", "image": image} for image in prompt.images()]
        messages = [{"role": "user", "content": [*content, {"type": "text", "text": prompt.text}]}]
        inputs = self.processor.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt"
        )
        inputs.pop("labels", None)
        return dict(inputs.to(self.hf.dtype))

    @torch.no_grad()
    def logits(self, inputs, reply=(), hook=None):
        """From the prompt's last token on. transformers' `generate` extends the other inputs."""
        inputs, no_outputs = dict(inputs), type("Output", (dict,), {})()
        for token in reply:
            ids = torch.cat([inputs.pop("input_ids"), torch.tensor([[token]])], 1)
            inputs = self.hf._update_model_kwargs_for_generation(no_outputs, inputs, False)
            inputs["input_ids"] = ids
            if (types := inputs.get("moe_mm_token_type_ids")) is not None:  # ERNIE's.
                inputs["moe_mm_token_type_ids"] = pad(types, (0, ids.shape[1] - types.shape[1]))
        with self.hooked(hook):
            return self.hf(**inputs, use_cache=False).logits[0, -1 - len(reply) :].float()

    def log_prob(self, prompt, hook_at, at):
        inputs, answer = self.inputs(prompt), self.tokenizer.encode(ANSWER)
        positions = at and list(range(inputs["input_ids"].shape[1])[at])
        logits = self.logits(inputs, answer[:-1], hook_at(positions))
        return float(logits.log_softmax(-1)[range(len(answer)), answer].sum())

    def is_greedy(self, prompt, reply, hook=None):
        """Whether each token is the likeliest after those before it. Ties may go either way."""
        ids = [*reply, self.tokenizer.eos_token_id][:_NEW_TOKENS]
        logits = self.logits(self.inputs(prompt), ids[:-1], hook)
        return bool((logits.amax(-1) - logits[range(len(ids)), ids]).max() < TOLERANCE)

    def generate(self, prompt, hook):
        inputs = self.inputs(prompt)
        with self.hooked(hook):
            ids = self.hf.generate(**inputs, max_new_tokens=_NEW_TOKENS)
        reply = ids[0, inputs["input_ids"].shape[1] :].tolist()
        end = self.tokenizer.eos_token_id
        return tuple(reply[: reply.index(end)] if end in reply else reply)

    def hooked(self, hook):
        return self.block.register_forward_hook(hook) if hook else nullcontext()


def adding(vector, positions):
    def hook(module, args, output):
        stream = (output if torch.is_tensor(output) else output[0]).clone()
        stream[:, positions] += vector.repeat(stream.shape[-1] // len(vector))  # Parallel streams.
        rebuild = getattr(output, "_make", type(output))
        return stream if torch.is_tensor(output) else rebuild((stream, *output[1:]))

    return hook


def differences(model, prompts, *, steered=True):
    """What differs from plain passes: scores, replies, or replies under a hook."""
    plain = PlainPasses(model.hf, model.processor, model.anatomy.blocks[0])
    vector = torch.randn(model.d_model, generator=torch.Generator().manual_seed(0))
    direction, wrong = cm.Direction(cm.Site("resid_post", 0).name, vector), []

    def edits(at):
        return [cm.steer(direction, direction.norm, at)] if steered and at else []

    def hook(at):
        return adding(vector, at) if steered and at else None

    def token_ids(prompts, edits=()):
        replies = cm.replies(model, prompts, {0: edits}, max_new_tokens=_NEW_TOKENS)[0]
        return [reply.token_ids for reply in replies]

    places = {"none": None, "last": slice(-1, None), "three": slice(-3, None)}
    conditions = {name: edits(at) for name, at in places.items()}
    scores = cm.sweep(model, prompts, cm.LogProb(ANSWER), conditions)
    for name, at in places.items():
        expected = [plain.log_prob(prompt, hook, at) for prompt in prompts]
        if not (error := float((scores[name] - torch.tensor(expected)).abs().max())) < TOLERANCE:
            wrong.append(f"scores under {name} are off by {error:.2g}")
    replies = zip(prompts, token_ids(prompts, edits("all")), strict=True)
    if not all(plain.is_greedy(prompt, reply, hook(slice(None))) for prompt, reply in replies):
        wrong.append("replies differ")
    with plain.hooked(adding(vector, -1)):
        hooked = token_ids(prompts[:1])
    if hooked != [plain.generate(prompts[0], adding(vector, -1))]:
        wrong.append("replies under a hook differ")
    return wrong
