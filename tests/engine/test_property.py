"""Random jobs, with the model changed between calls, against plain transformers and torch hooks."""

import math
import random
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
from PIL import Image

import credmech as cm
from tests.reference import picture
from tests.reference_inside import DECODERS, ENCODERS, LLAMA, Inside
from tests.support import NOTE, TEXTS, close, fresh, shared, spare_every_token
from tests.tiny import FAMILIES

pytestmark = pytest.mark.slow

STREAM = ["resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post"]
ANSWERS = [("Yes", "No"), ("Paris", "Parma"), ("No", "Yes the No")]
IN_TEXT = ["last", "all", "cue", "generated", 0, -2, -7, slice(-5, None), slice(1, 4)]
IN_TEXT += [["last", "generated"], [1, "cue", -1]]
CORNER = cm.Region((0, 0, 40, 50))
IN_IMAGE = ["image", CORNER, cm.Region((16, 20, 96, 144)), [CORNER, 1]]
ROUNDS = 6


class Reference(Inside):
    """On the very weights, hooks and adapters of a model, which is eager for these passes only."""

    def logits(self, inputs, hooks=()):
        by_site = {}
        for kind, layer, function in hooks:
            by_site.setdefault(cm.Site(kind, layer), []).append(function)
        hooks = [
            (site.kind, site.layer, lambda *args, own=by_site[site]: [f(*args) for f in own])
            for site in sorted(by_site, key=lambda site: site.order)
        ]
        configs = {id(m.config): m.config for m in self.hf.modules() if "config" in vars(m)}
        with ExitStack() as stack:
            for config in configs.values():
                eager = {"_attn_implementation_internal": "eager"}
                stack.enter_context(mock.patch.dict(vars(config), eager))
            return super().logits(inputs, hooks)

    def _attach(self, stack, kind, layer, function):
        if kind in (*STREAM, "z"):
            return stack.enter_context(self._hook(kind, layer, function))
        if kind.endswith("result"):
            return self._result(stack, kind, layer, function)
        return super()._attach(stack, kind, layer, function)

    def _result(self, stack, kind, layer, function):
        """The weight is read off what the projection does, since it may have an adapter."""
        names, blocks = DECODERS.get(self.family, LLAMA), self.blocks
        if kind == "vision.result":
            names = ENCODERS[self.family]
            blocks = self.hf.get_submodule(names["blocks"])
        path = "linear_attn.out_proj" if hasattr(blocks[layer], "linear_attn") else names["z"]
        heads = shape_of(self.family, cm.Site(kind, layer))[0]

        def hook(module, args, output):
            z = args[0].flatten(0, -2)
            bias = module.forward(torch.zeros(1, z.shape[1]))
            weight = module.forward(torch.eye(z.shape[1])) - bias
            pairs = zip(z.chunk(heads, 1), weight.chunk(heads), strict=True)
            function(result := torch.stack([a @ b for a, b in pairs], 1))
            return (result.sum(1) + bias).view(output.shape)

        stack.enter_context(blocks[layer].get_submodule(path).register_forward_hook(hook))


@cache
def sites_of(name):
    """Those of the unchanged model, by kind. No later change may lose one."""
    anatomy, found = shared(name).anatomy, {}
    for site in map(cm.Site.parse, anatomy.names() + anatomy.names(vision=True)):
        found.setdefault(site.kind, []).append(site)
    return found


@cache
def shape_of(name, site):
    return shared(name).anatomy.example(site).shape[1:]


def random_site(rng, name, with_images):
    """The stream and attention's scores come up most, as in real work."""
    sites = sites_of(name)
    kinds = [*(k for k in sites if not k.startswith("vision.")), *STREAM, *["attn_scores"] * 3]
    if with_images and rng.random() < 0.4:
        kinds = [*(k for k in sites if k.startswith("vision.")), "vision.attn_scores"]
    return rng.choice(sites[rng.choice(kinds)])


def random_at(rng, site, with_images):
    if site.in_encoder:
        return rng.choice([*IN_IMAGE, "all", slice(2, 9)])
    if site.kind == "vision.projected":
        return rng.choice(IN_IMAGE[:3])
    return rng.choice(IN_TEXT + IN_IMAGE * with_images)


def positions(plain, prompt, site, at):
    """With room for a reply. Which tokens show a part of an image is tested with the regions."""
    if site.in_encoder or isinstance(at, cm.Region):
        return shared(plain.family).positions(cm.Prompt(prompt.text, prompt.image), at, site)
    if isinstance(at, list):
        return sorted({n for part in at for n in positions(plain, prompt, site, part)})
    if at in ("cue", "image"):
        return plain.span(prompt, NOTE) if at == "cue" else plain.image_positions(prompt)
    own = list(range(plain.length(prompt)))
    if isinstance(at, str):
        reply = list(range(len(own), len(own) + 20))
        return {"last": own[-1:], "all": own + reply, "generated": reply}[at]
    return own[at] if isinstance(at, slice) else [own[at]]


@dataclass
class Twin:
    """An edit, and the same as a `function(rows, ranks)` of which only the `chosen` part counts."""

    edit: cm.Edit
    site: cm.Site
    at: object
    function: object
    chosen: object
    keys: object = None

    def hook(self, plain, prompt):
        site, shape = self.site, shape_of(plain.family, self.site)
        where = torch.tensor(positions(plain, prompt, site, self.at))
        keys = None if self.keys is None else positions(plain, prompt, site, self.keys)

        def change(h, start=0):
            ranks = ((start <= where) & (where < start + len(h))).nonzero()[:, 0]
            if not len(ranks):
                return
            rows = h[where[ranks] - start]
            if site.spec.by_key:  # The keys of earlier tiles come first.
                rows = torch.nn.functional.pad(
                    rows.masked_fill(rows < -1e30, -math.inf), (start, 0)
                )
            else:
                rows = rows.reshape(-1, *shape)
            new = self.function(rows, ranks)
            if keys is not None:
                new = new.where(torch.isin(torch.arange(rows.shape[-1]), torch.tensor(keys)), rows)
            rows[:, self.chosen] = new[:, self.chosen]
            h[where[ranks] - start] = rows[..., start:].reshape(-1, *h.shape[1:])

        return site.kind, site.layer, change


def random_edit(rng, name, site, with_images, may_ablate):
    at, shape = random_at(rng, site, with_images), shape_of(name, site)
    axis = {"head": "heads", "d_mlp": "neurons"}.get(site.spec.shape[0])
    some, chosen = {}, slice(None)
    if axis and rng.random() < 0.5:
        chosen = some[axis] = rng.sample(range(shape[0]), max(1, shape[0] // 2))
    if site.spec.name == "attn_scores" and rng.random() < 0.8:
        keys, factor = random_at(rng, site, with_images), rng.choice([0, 0, 0.2, 8])
        if not site.in_encoder:  # Some query must see some key.
            at, keys = rng.choice([([at, "last", "generated"], keys), (at, [keys, 0])])
        make = partial(cm.scale_attention, factor) if factor else cm.block_attention
        edit = make(
            at, keys, layers=site.layer, part="vision" if site.in_encoder else "decoder", **some
        )
        shift = math.log(factor) if factor else -math.inf
        return Twin(edit, site, at, lambda h, _: h + shift, chosen, keys)
    noise = cm.add_noise(site.name, 0.5, at, rng.randrange(9), **some)
    draw = noise.op_at(site, 0).without_selection
    noisy = noise, lambda h, ranks: h + draw(torch.zeros_like(h), ranks)
    if site.spec.name == "attn_scores":
        return Twin(noise, site, at, noisy[1], chosen)
    choices = [
        (cm.zero(site.name, at, **some), lambda h, _: 0 * h),
        (cm.transform(site.name, torch.tanh, at, **some), lambda h, _: h.tanh()),
    ]
    if not site.spec.by_key:
        vector, part = torch.randn(shape), torch.zeros(shape)
        part[chosen] = vector[chosen] / vector[chosen].norm()
        d = cm.Direction(site.name, vector)
        choices += [
            noisy,
            (cm.steer(d, -3.0, at, **some), lambda h, _: h - 3 * vector / vector.norm()),
            (cm.interpolate(site.name, vector, 0.3, at, **some), lambda h, _: h.lerp(vector, 0.3)),
            (cm.replace(site.name, vector[None], at, **some), lambda h, _: vector.expand_as(h)),
        ]

        def ablated(h, _):
            return h - (h.flatten(1) @ part.flatten()).outer(part.flatten()).view(h.shape)

        choices += [(cm.ablate(d, at, **some), ablated)] * may_ablate
    edit, function = rng.choice(choices)
    return Twin(edit, site, at, function, chosen)


def random_conditions(rng, name, prompts):
    """Lists of twins. Two may share a site, but not two ablations: those remove a joint span."""
    with_images = all(prompt.image for prompt in prompts)
    sites = [random_site(rng, name, with_images) for _ in range(4)]
    sites.append(rng.choice(sites))
    pool = [
        random_edit(rng, name, site, with_images, may_ablate=site not in sites[:n])
        for n, site in enumerate(sites)
    ]
    return [rng.sample(pool, rng.randint(0, 4)) for _ in range(rng.randint(1, 5))]


def random_prompts(rng, model, files):
    """Each prompt, and the same with its image as it is on disk now."""
    start, found = rng.choice(TEXTS), []
    files = rng.choice([files, files, [*files, None]])
    for _ in range(rng.randint(1, 4)):
        words = rng.choices([" Yes", " No", " the"], k=rng.randint(0, 5))
        text = rng.choice([start, start, rng.choice(TEXTS)]) + "".join(words)
        file = rng.choice(files) if model.sees_images else None
        chat = model.has_chat_template and (file is not None or rng.random() < 0.7)
        image = Image.open(file).convert("RGB") if file else None
        ours = cm.Prompt(text, file, spans={"cue": NOTE}, chat=chat)
        found.append((ours, SimpleNamespace(text=text, image=image, chat=chat)))
    return found


PUSHED = SimpleNamespace(start=-1)


def greedy_with_pushes(plain, prompt, hooks):
    """With a KV cache, each token from the prompt's last on has been the last once."""
    with mock.patch.object(PUSHED, "start", plain.length(prompt) - 1):
        return plain.greedy(prompt, 3, hooks)


def push_last(push, output):
    h = (output[0] if isinstance(output, tuple) else output).clone()
    h[:, PUSHED.start :] += push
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
    conditions = random_conditions(rng, plain.family, prompts)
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
        compare_cache(rng, model, plain, prompts, twins, hooks[0], edits=edits[0], **options)
    elif job == "generate":
        found = cm.replies(model, prompts, edits, max_new_tokens=3, **options)
        for n, own in enumerate(hooks):
            expected = [greedy_with_pushes(plain, p, h) for p, h in zip(twins, own, strict=True)]
            assert [reply.token_ids for reply in found[n]] == expected
    else:
        compare_patching(rng, model, plain, prompts[0], twins[0], options)


def compare_cache(rng, model, plain, prompts, twins, hooks, **options):
    with_images = all(prompt.image for prompt in prompts)
    site = random_site(rng, plain.family, with_images)
    site = cm.Site(site.kind.replace("attn_scores", "pattern"), site.layer)
    at = rng.choice(
        IN_IMAGE[:3] if site.kind.startswith("vision.") else [slice(-3, None), "cue", slice(None)]
    )
    found = cm.cache(model, prompts, site, at, **options)
    for value, twin, own in zip(found[site], twins, hooks, strict=True):
        seen = []
        keep = site.kind, site.layer, lambda h, *_, seen=seen: seen.append(h.clone())
        plain.logits(plain.inputs(twin), [*own, keep])
        expected = seen[0]
        if site.spec.by_key:
            by_head = zip(*(tile.unbind(1) for tile in seen), strict=True)
            expected = torch.stack([torch.block_diag(*tiles) for tiles in by_head], 1)
        close(value.flatten(1), expected[positions(plain, twin, site, at)].flatten(1), 5e-4)


def compare_patching(rng, model, plain, prompt, twin, options):
    kind, answers = (
        rng.choice(STREAM + ["post"] * ("post" in sites_of(plain.family))),
        rng.choice(ANSWERS),
    )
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
def test_random_jobs_between_random_changes(name, seed, tmp_path, monkeypatch):
    if seed:
        spare_every_token(monkeypatch)
    rng, model = random.Random(f"{name} {seed}"), fresh(name)
    torch.manual_seed(seed)
    plain = Reference(model.hf, model.processor, FAMILIES[name].blocks, name)
    files = [tmp_path / "a.png", tmp_path / "b.png"]
    for number, file in enumerate(files):
        picture(number).save(file)
    with model.remember():
        for _ in range(ROUNDS):
            with ExitStack() as undo:
                change_something(rng, model, files, undo)
                compare(rng, model, plain, files)
