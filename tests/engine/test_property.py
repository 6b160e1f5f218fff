"""Random jobs, with the model changed between calls, against plain transformers and torch hooks."""

import random
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import peft
import pytest
import torch
from PIL import Image

import credmech as cm
from tests.reference import picture
from tests.support import NOTE, TEXTS, close, fresh, plain_of
from tests.tiny import FAMILIES

KINDS = ["resid_pre", "z", "attn_out", "resid_mid", "mlp_out", "resid_post"]
ANSWERS = [("Yes", "No"), ("Paris", "Parma"), ("No", "Yes the No")]
ROUNDS = 8


@dataclass
class Twin:
    """An edit, and the same as a function of flat rows."""

    edit: cm.Edit
    kind: str
    layer: int
    at: object
    function: object

    def hook(self, plain, prompt):
        own = list(range(plain.length(prompt)))
        if self.at == "cue":
            where = plain.span(prompt, NOTE)
        elif isinstance(self.at, str):
            where = {"last": own[-1:], "all": slice(None), "generated": slice(len(own), None)}
            where = where[self.at]
        else:
            where = own[self.at] if isinstance(self.at, slice) else [own[self.at]]

        def change(h):
            h[where] = self.function(h[where])

        return self.kind, self.layer, change


def random_edit(rng, model, layer):
    kind = rng.choice(KINDS)
    at = rng.choice(["last", "all", "cue", "generated", 0, -2, -7, slice(-5, None), slice(1, 4)])
    site = cm.Site(kind, layer).name
    shape = cm.cache(model, "Yes", site)[site].shape[1:]
    vector = torch.randn(shape)
    d, flat = cm.Direction(site, vector), vector.flatten()
    unit = flat / flat.norm()
    edit, function = rng.choice(
        [
            (cm.steer(d, -3.0, at), lambda h: h - 3 * unit),
            (cm.ablate(d, at), lambda h: h - (h @ unit)[:, None] * unit),
            (cm.interpolate(site, vector, 0.3, at), lambda h: 0.7 * h + 0.3 * flat),
            (cm.replace(site, vector, at), lambda h: flat.expand_as(h)),
            (cm.transform(site, torch.tanh, at), torch.tanh),
        ]
    )
    return Twin(edit, kind, layer, at, function)


def random_prompts(rng, model, files):
    """Each prompt, and the same with its image as it is on disk now."""
    start, found = rng.choice(TEXTS), []
    for _ in range(rng.randint(1, 4)):
        words = rng.choices([" Yes", " No", " the"], k=rng.randint(0, 5))
        text = rng.choice([start, start, rng.choice(TEXTS)]) + "".join(words)
        file = rng.choice([*files, None]) if model.sees_images else None
        chat = model.has_chat_template and (file is not None or rng.random() < 0.7)
        image = Image.open(file).convert("RGB") if file else None
        ours = cm.Prompt(text, file, spans={"cue": NOTE}, chat=chat)
        found.append((ours, SimpleNamespace(text=text, image=image, chat=chat)))
    return found


def push_last(push, output):
    h = (output[0] if isinstance(output, tuple) else output).clone()
    h[:, -1] += push
    return (h, *output[1:]) if isinstance(output, tuple) else h


def change_something(rng, model, files, undo):
    """Weights, an adapter or an image for good; a hook or wrapper until `undo` closes."""
    hf, block = model.hf, rng.choice(list(model.anatomy.blocks))
    change = rng.choice(["weights", "adapter", "adapter", "hook", "wrapper", "image", "nothing"])
    push = partial(push_last, torch.randn(model.d_model))
    if change == "weights":
        for weight in rng.sample(list(hf.parameters()), 8):
            weight.data *= 1.2
    elif change == "adapter" and not getattr(hf, "peft_config", None):
        names = {name for name, m in hf.named_modules() if type(m).__name__ in ("Linear", "Conv1D")}
        targets = rng.sample(sorted(names - {"lm_head"}), 12)
        hf.add_adapter(peft.LoraConfig(r=16, target_modules=targets, init_lora_weights=False))
    elif change == "adapter":
        rng.choice([hf.enable_adapters, hf.disable_adapters])()
    elif change == "hook":
        undo.enter_context(block.register_forward_hook(lambda module, args, out: push(out)))
    elif change == "wrapper":
        block.forward = lambda *args, own=block.forward, **kwargs: push(own(*args, **kwargs))
        undo.callback(vars(block).pop, "forward")
    elif change == "image":
        picture(rng.randrange(100), rng.choice([(96, 64), (48, 144)])).save(rng.choice(files))


def compare(rng, model, plain, files):
    prompts, twins = zip(*random_prompts(rng, model, files), strict=True)
    pool = [random_edit(rng, model, layer) for layer in range(model.n_layers)]
    conditions = [rng.sample(pool, rng.randint(0, 2)) for _ in range(rng.randint(1, 5))]
    edits = {n: [twin.edit for twin in condition] for n, condition in enumerate(conditions)}
    hooks = [
        [[twin.hook(plain, p) for twin in condition] for p in twins] for condition in conditions
    ]
    options = {"batch_size": rng.choice([None, None, 1, 2, 5])}
    job = rng.choice(["score", "score", "cache", "generate", "patch"])
    if job == "score":
        answers = rng.choice(ANSWERS)
        found = cm.sweep(model, prompts, cm.LogitDiff(*answers), edits, **options)
        for n, own in enumerate(hooks):
            close(
                found[n],
                [plain.margin(p, *answers, h) for p, h in zip(twins, own, strict=True)],
                5e-4,
            )
    elif job == "cache":
        kind, layer = rng.choice(KINDS), rng.randrange(model.n_layers)
        at = rng.choice([slice(None), slice(-3, None)])
        found = cm.cache(model, prompts, kind, at, layers=layer, edits=edits[0], **options)
        for value, p, own in zip(found[kind, layer], twins, hooks[0], strict=True):
            close(value.flatten(1), plain.activations(p, kind, layer, (), own)[at], 5e-4)
    elif job == "generate":
        found = cm.replies(model, prompts, edits, max_new_tokens=3, **options)
        for n, own in enumerate(hooks):
            expected = [plain.greedy(p, 3, h) for p, h in zip(twins, own, strict=True)]
            assert [reply.token_ids for reply in found[n]] == expected
    else:
        compare_patching(rng, model, plain, prompts[0], twins[0], options)


def compare_patching(rng, model, plain, prompt, twin, options):
    kind, answers = rng.choice([k for k in KINDS if k != "z"]), rng.choice(ANSWERS)
    endings = [" the Yes the No the", " the No the Yes the"]
    donor, recipient = (cm.Prompt(twin.text + e, prompt.image, chat=twin.chat) for e in endings)
    twins = [SimpleNamespace(**vars(twin) | {"text": twin.text + ending}) for ending in endings]
    last = plain.span(twins[1], endings[1])[-1]
    within = slice(last - 5, last + 1)
    readout = cm.LogitDiff(*answers)
    found = cm.patch(model, donor, recipient, readout, kind, "each", within=within, **options)
    for _ in range(4):
        layer, step = rng.randrange(model.n_layers), rng.randrange(6)
        where = within.start + step
        expected = plain.patched(*twins, *answers, kind, [layer], where, where)
        close(found.patched[0, layer, step], expected, 5e-4)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", FAMILIES)
def test_random_jobs_between_random_changes(name, seed, tmp_path):
    rng, model = random.Random(f"{name} {seed}"), fresh(name)
    torch.manual_seed(seed)
    plain, files = plain_of(model, name), [tmp_path / "a.png", tmp_path / "b.png"]
    for number, file in enumerate(files):
        picture(number).save(file)
    with model.remember():
        for _ in range(ROUNDS):
            with ExitStack() as undo:
                change_something(rng, model, files, undo)
                compare(rng, model, plain, files)
