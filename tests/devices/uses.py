"""Every primitive, used as a researcher would. Each use returns what the CPU must give too.

A researcher's own tensors come from `lab.own`, which puts them on the model's device.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from sae_lens import TopKSAE, TopKSAEConfig

import credmech as cm
from tests.reference import picture
from tests.support import NOTE, TEXTS, prompt, ragged

CITIES = cm.LogitDiff("Paris", "Parma")
# In a model that is split in halves, these lie on different GPUs.
EARLY, LATE = "blocks.0.hook_resid_post", "blocks.2.hook_resid_post"
USES = {}


@dataclass
class Lab:
    model: cm.Model
    folder: Path

    @property
    def prompts(self):
        """Two with images, where the model sees, and one without."""
        return [*ragged(self.model)[:2], prompt(self.model, TEXTS[2])]

    @property
    def pairs(self):
        """Donors and recipients of equal length."""
        texts = (f"Is it {sign}? {NOTE} Say {sign}" for sign in "1?")
        return [[prompt(self.model, text, picture(n, (96, 64)))] for n, text in enumerate(texts)]

    def own(self, values):
        return torch.as_tensor(values).to(self.model.device)

    def random(self, *shape, seed=0):
        return self.own(torch.randn(*shape, generator=torch.Generator().manual_seed(seed)))

    def rows(self, n=12, seed=0):
        return self.random(n, self.model.d_model, seed=seed)

    def direction(self, site=LATE, seed=0):
        return cm.Direction(site, self.random(self.model.d_model, seed=seed))

    def sae(self, site=LATE, seed=0):
        """All its features stay active, so that rounding cannot swap one for another."""
        sae = TopKSAE(TopKSAEConfig(d_in=self.model.d_model, d_sae=8, k=8))
        weights = {n: self.random(*w.shape, seed=seed) / 8 for n, w in sae.state_dict().items()}
        sae.load_state_dict(weights)
        return cm.bind_sae(sae.to(self.model.device), self.model, site)


def use(function):
    USES[function.__name__] = function
    return function


@use
def scoring(lab):
    model, prompts = lab.model, lab.prompts
    weights = lab.random(5)
    return [
        cm.score(model, prompts, CITIES),
        cm.score(model, prompts[1:], cm.LogProb("Paris is large"), reuse=False),
        cm.score(model, prompts[2], lambda logits: logits[:, :5] @ weights.to(logits.device)),
        cm.measure(model, pd.DataFrame({"prompt": prompts[1:], "tier": ["a", "b"]}), CITIES),
        cm.require_mass(model, prompts[2], CITIES, 0.0),
        cm.token_loss(model, prompts[1:]),
        cm.top_tokens(model, prompts[2], k=2)["probability"],
    ]


@use
def edits(lab):
    model, prompts = lab.model, lab.prompts[1:]
    early, late, mean = lab.direction(EARLY), lab.direction(seed=1), lab.rows(1)[0]
    heads = cm.cache(model, prompts, "z", layers=[2])
    ablation = cm.ablate([late, lab.direction(seed=2)], "cue", to=mean)
    conditions = {
        "none": [],
        "steer": [cm.steer(early, lab.own(2.0), "cue", layers=lab.own([0, 3]))],
        "relative": [cm.steer(late, 0.2, relative=True)],
        "everywhere": [cm.ablate(early, layers="all"), cm.ablate(late)],
        "to a mean": [ablation],
        "to activations": [cm.ablate(late, to={LATE: lab.rows()})],
        "displace": [cm.displace(lab.direction(seed=3), ablation)],
        "interpolate": [cm.interpolate(LATE, mean, 0.5, "last")],
        "replace": [cm.replace(LATE, lab.rows(2), "last")],
        "heads": [cm.replace("blocks.2.attn.hook_z", lab.own(heads["z", 2].flip(0)), "last")],
        "some heads": [cm.zero("z", layers=[0, 2], heads=lab.own([1]))],
        "noise": [cm.add_noise(EARLY, 0.1, "cue"), cm.add_noise("z", layers=2, heads=0)],
        "transform": [cm.transform(LATE, lambda rows: rows + mean.to(rows.device), "cue")],
    }
    scores = cm.sweep(model, prompts, CITIES, conditions)
    return [scores, [edit.digest for edit in conditions["replace"]]]


@use
def random_transform(lab):
    noise = cm.transform(LATE, lambda rows: rows + 1e-6 * torch.randn_like(rows), "last")
    return cm.score(lab.model, lab.prompts[2], CITIES, [noise])


@use
def generation(lab):
    model, prompts = lab.model, lab.prompts[1:]
    conditions = {"none": [], "steered": [cm.steer(lab.direction(), 5.0, "generated")]}
    found = [
        cm.replies(model, prompts, conditions, max_new_tokens=3),
        cm.replies(model, prompts, {"none": []}, max_new_tokens=3, temperature=0.7, seed=1),
        cm.generate(model, prompts[1], max_new_tokens=2, top_k=5, top_p=0.9, seed=1),
        cm.generate(model, prompts[1], max_new_tokens=2, reuse=False),
    ]
    # In 16 bits, rounding may tip a draw or a close choice, and the replies part from there on.
    return found if model.dtype == torch.float32 else found[0]["none"][0].token_ids[0]


@use
def conversations(lab):
    model, prompts = lab.model, lab.prompts[1:]
    probe = cm.Probe(EARLY, lab.random(model.d_model), lab.own(0.0))
    # These gates are far from their thresholds, so that rounding cannot tip one.
    gated = [
        cm.steer(lab.direction(), 5.0, "generated", when=probe.above(-1e9, latch=True, at="cue")),
        cm.block_attention("last", "cue", layers=3, when=probe.below(1e9)),
    ]
    record = {"probe": probe, "feature": cm.feature_probe(lab.sae(), 1)}
    found = cm.replies(model, prompts, {0: gated}, record=record, max_new_tokens=3)[0]
    readouts = [cm.Choice(["Paris", "Parma", "A"], 0), cm.Loss("cue"), cm.KL("cue")]
    return [
        [values[:1] for reply in found for values in reply.recorded.values()],
        [cm.score(model, prompts, r, [*gated, cm.steer(lab.direction(), 5.0)]) for r in readouts],
        cm.sweep_passages(model, prompts, CITIES).effect,
        cm.logit_lens(model, probe, top=1).table["logit"],
        probe(lab.rows()).cpu(),
    ]


@use
def learning(lab):
    model, prompts, (donors, recipients) = lab.model, lab.prompts[1:], lab.pairs
    # Adam takes whole steps on gradients that are rounding, so only the first loss is compared.
    options = {"epochs": 2, "learning_rate": 1e-4}
    learned = cm.learn_edit(model, prompts, CITIES, LATE, rank=1, keep=prompts, **options)
    fit = cm.learn_subspace(model, donors, recipients, CITIES, EARLY, held_out=0, **options)
    values = lab.rows(2).requires_grad_()
    with model.remember():
        edit = cm.transform(LATE, torch.add, "last", values=values)
        scores = cm.score(model, prompts, CITIES, edit, differentiable=True)
    gradient = torch.autograd.grad(scores.sum(), values)[0].cpu()
    return [learned.table["loss"][:1], fit.losses[:1], scores.detach(), gradient]


@use
def erasure_and_edit_files(lab):
    path, classes = lab.folder / "edits.safetensors", lab.own([0, 1, 2] * 8)
    erased = cm.erase({LATE: lab.rows(24)}, classes)[LATE]
    gate = cm.Probe(EARLY, lab.random(lab.model.d_model)).above(-1e6)
    cm.save_edits([erased, cm.clamp(lab.sae(), {1: 2.0}, "last", when=gate)], path)
    return [cm.score(lab.model, lab.prompts, CITIES, edit) for edit in cm.load_edits(path)]


@use
def checkpoints(lab):
    edits = [cm.ablate(lab.direction(), everywhere=True), cm.zero("z", layers=[1], heads=[0])]
    folder = cm.save_model(lab.model, edits, lab.folder / "saved")
    saved = cm.load(folder, device="cpu")
    return [cm.score(lab.model, lab.prompts, CITIES, edits), cm.score(saved, lab.prompts, CITIES)]


@use
def two_models(lab):
    model, (donors, recipients) = lab.model, lab.pairs
    other, span = cm.wrap(model.hf, model.processor), [lab.direction(seed=n) for n in (0, 1)]
    patch = partial(cm.patch, model, donors, recipients, donor_model=other)
    return [
        patch(CITIES, subspace=span).patched,
        patch(CITIES, subspace=span, method="gradient").patched,
        patch(cm.KL("all"), layers=1).donor,
        cm.kl_between(model, other, lab.prompts)["kl"],
        cm.diff_of_models(model, other, lab.prompts, LATE)[LATE].vector,
        cm.score(other, lab.prompts, CITIES, cm.splice(cm.rebind(lab.sae(), other), "last")),
    ]


@use
def circuits(lab):
    model, (donors, recipients), yes = lab.model, lab.pairs, cm.LogitDiff("Yes", "No")
    to = ["a3.h1<k>", "m2"]
    circuit = cm.find_circuit(model, recipients, donors, yes, edges=10**6, steps=1)
    return [
        cm.direct_effects(model, recipients, yes).values,
        cm.patch_paths(model, donors, recipients, yes, to, layers=[0]).patched,
        cm.patch_paths(model, donors, recipients, yes, site="mlp_out", through_mlps=True).patched,
        circuit.estimates,
        circuit.score(model, recipients, donors, yes),
    ]


@use
def caching(lab):
    model, prompts = lab.model, lab.prompts[1:]
    kinds = ["resid_pre", "attn_out", "resid_mid", "mlp_out", "z"]
    return [
        cm.cache(model, prompts, kinds, layers=[0, 3]),
        cm.cache(model, prompts, LATE, at="all"),
        cm.cache(model, prompts, LATE, at="cue", pool="mean"),
        cm.mean_activations(model, prompts, LATE, at="all"),
        {item.index: item.values for item in cm.iter_cache(model, prompts, LATE)},
    ]


@use
def stores(lab):
    for _ in ("fill", "check"):
        cm.collect(lab.model, lab.prompts[1:], [EARLY, LATE], out=lab.folder / "store")
    store = cm.open_store(lab.folder / "store")
    return [
        store.mean(LATE),
        store.read(LATE, lab.own([3, 1])),
        store.provenance(lab.own([3, 1])),
        store.where(lab.own([False, True])),
        next(store.batches(EARLY, 4)),
    ]


@use
def hooks(lab):
    """Whole passes give their logits on the device, as the model's own call does."""
    model, prompts = lab.model, lab.prompts[1:]
    halve = [(LATE, lambda value, hook: value / 2)]
    ids = lab.own([[5, 6, 7], [8, 9, 10]])
    gradients = []
    keep = [(LATE, lambda gradient, hook: gradients.append(gradient.float().cpu()))]
    with model.hooks(halve), model.remember():
        hooked = cm.score(model, prompts, CITIES)
    with model.hooks(bwd_hooks=keep):
        model(ids, return_type="loss").backward()
    loss, cached = model.run_with_cache(prompts, [EARLY, LATE], incl_bwd=True, return_type="loss")
    logits = model.run_with_hooks(ids, halve, attention_mask=lab.own([[0, 1, 1], [1, 1, 1]]))
    return [hooked, gradients, loss.detach().cpu(), cached, logits[:, -1].detach().cpu()]


@use
def patching(lab):
    model, (donors, recipients) = lab.model, lab.pairs
    found = [
        cm.patch(model, donors, recipients, CITIES),
        cm.patch(model, donors, recipients, CITIES, "z", layers=[0, 3]),
        cm.patch(model, donors, recipients, CITIES, at="each", within=slice(-2, None), layers=[2]),
        *cm.patch_both(model, donors, recipients, CITIES, "mlp_out", "cue", layers=[1, 2]),
    ]
    if model.sees_images:
        found.append(cm.patch_image(model, donors, recipients, CITIES, grid=(1, 2)))
        found.append(cm.patch(model, donors, recipients, CITIES, "vision.resid_post", "image"))
    return [(result.donor, result.recipient, result.patched, result.effect) for result in found]


@use
def gradient_patching(lab):
    model, (donors, recipients) = lab.model, lab.pairs
    return [
        cm.patch(model, donors, recipients, CITIES, site, at, method="gradient").patched
        for site, at in [("resid_post", "each"), ("z", "last")]
    ]


@use
def knocking_out_and_the_lens(lab):
    model, prompts = lab.model, lab.prompts[1:]
    return [
        cm.knock_out(model, prompts, CITIES, "z", layers=[2]).effect,
        cm.knock_out(model, prompts[1], CITIES, "mlp_out", to="zero", window=2).effect,
        cm.logit_lens(model, prompts, CITIES).table,
    ]


@use
def readouts(lab):
    model, prompts = lab.model, lab.prompts[1:]
    vector = lab.rows(1)[0].requires_grad_()
    edit = cm.transform(LATE, lambda rows: rows + vector.to(rows.device))
    logits = cm.logits(model, prompts, edit)
    metric = cm.Metric(lambda logits, ids: logits.gather(1, ids[:, None])[:, 0], lab.own([5, 7]))
    lens = cm.logit_lens(model, prompts[0], cm.KL(), at="image", words=" the", layers=[1])
    return [
        logits.detach(),
        torch.autograd.grad(logits[:, 5].sum(), vector)[0].cpu(),
        cm.score(model, prompts, cm.KL(), edit),
        cm.score(model, prompts, metric),
        [lens.values, lens.top_probabilities, lens.word_probabilities],
    ]


@use
def directions(lab):
    a, b = {LATE: lab.rows()}, cm.Activations({LATE: list(lab.rows(12, seed=1).split(3))})
    found, other = cm.diff_of_means(a, b)[LATE], lab.direction()
    cm.save_directions(found, lab.folder / "directions.safetensors")
    return [
        cm.load_directions(lab.folder / "directions.safetensors"),
        cm.shuffled_directions(a, b, 2),
        cm.random_directions(found, 2),
        cm.regression_directions(a, lab.random(12), groups=lab.own([0, 1, 2] * 4)),
        cm.cosine(found, other),
        cm.orthogonalize(found, other),
        cm.orthonormalize([found, other]),
        b.mean(LATE),
    ]


@use
def direction_sweeps(lab):
    model, prompts = lab.model, lab.prompts[1:]
    both = [lab.direction(EARLY), lab.direction()]
    return [
        cm.sweep_steering(model, prompts, CITIES, both, lab.own([-2.0, 2.0]), "last"),
        cm.sweep_ablation(model, prompts, CITIES, both, "cue", to=lab.rows(1)[0]),
    ]


@use
def probes(lab):
    acts, groups = {LATE: lab.rows(24)}, lab.own(list(range(6)) * 4)
    return [
        cm.ridge_probe(acts, lab.random(24), groups),
        cm.classifier_probe(acts, groups % 2, groups, n_controls=2),
        cm.fit_probe(acts, lab.random(24), groups=groups)[LATE],
        cm.stats.t_interval(lab.random(24), groups=groups),
    ]


@use
def sae_features(lab):
    sae, rows = lab.sae(), lab.rows(24)
    cm.save_sae(sae, lab.folder / "sae")
    loaded = cm.load_sae(lab.folder / "sae", device=str(lab.model.device))
    assert loaded.W_dec.device == lab.model.device
    return [
        cm.evaluate_sae(loaded, rows),
        cm.rank_features(sae, rows, lab.random(24), lab.own(list(range(8)) * 3), top=2),
        cm.top_examples(sae, rows, lab.own([1, 2]), n=2),
        cm.feature_stability([sae, lab.sae(seed=1), lab.sae(seed=2).to("cpu")]),
        cm.feature_direction(sae, lab.own(3)),
    ]


@use
def sae_edits(lab):
    model, prompts = lab.model, lab.prompts[1:]
    conditions = {
        "splice": [cm.splice(lab.sae(), "last")],
        "from the CPU": [cm.splice(lab.sae(EARLY).to("cpu"), "cue")],
        "clamp": [cm.clamp(lab.sae(), {1: lab.own(2.0)})],
    }
    table = cm.evaluate_splice(model, lab.sae(), prompts, lab.rows(), readout=CITIES)
    return [
        cm.sweep(model, prompts, CITIES, conditions),
        table[["loss", "loss_spliced", "loss_ablated", "readout_change"]],
        len(conditions["splice"][0].digest),
        cm.feature_effects(model, lab.sae(), prompts, CITIES, features=lab.own([1, 2])).scores,
    ]


@use
def sae_layers(lab):
    texts = [f"{n} {text}" for n in range(2) for text in TEXTS]
    table = cm.train_layers(lab.model, texts, lab.folder, layers=[2], k=4, expansion=1, steps=3)
    return table[["loss", "loss_ablated"]]


@use
def saving(lab):
    results = [
        cm.sweep(lab.model, lab.prompts[2], CITIES, {"none": []}),
        cm.Activations({EARLY: lab.rows(2), LATE: list(lab.rows(2).split(1))}),
    ]
    for number, result in enumerate(results):
        result.save(lab.folder / f"{number}.safetensors")
    return [cm.load_result(lab.folder / f"{n}.safetensors") for n in range(len(results))]


@use
def checking(lab):
    model = cm.wrap(lab.model.hf, lab.model.processor)
    found = cm.check(model)
    return [found.ok, found.problems, model.describe()["weights"], bool(model.details())]


@use
def regions(lab):
    model, page, corner = lab.model, lab.prompts[0], cm.Region((0, 0, 48, 32))
    mask = cm.Region(mask=lab.own(torch.ones(64, 96, dtype=torch.bool).triu()))
    rows = cm.cache(model, page, at=[corner, mask], layers=[1])["resid_post", 1][0]
    figure = cm.overlay(model, page, lab.own(rows[:, 0]), at=[corner, mask])
    return [rows, torch.tensor(figure.data[0].x)]


@use
def attention(lab):
    model, prompts, corner = lab.model, lab.prompts[:2], cm.Region((0, 0, 48, 32))
    edits = [
        cm.block_attention(["last", "generated"], corner, layers=lab.own([0, 3])),
        cm.scale_attention(lab.own(3.0), "cue", "image", layers=[2], heads=lab.own([1])),
    ]
    looks = cm.attention(model, prompts, "cue", "image", edits=edits)
    reply = cm.replies(model, prompts, {0: edits}, max_new_tokens=2)[0][0]
    return [
        [looks.weights, looks.boxes, looks.top(20).sort_values(["layer", "head"])["mass"]],
        reply.token_ids[: 2 if model.dtype == torch.float32 else 1],
        cm.attention(model, prompts[0], corner, corner, part="vision").mass,
        cm.sweep_attention(model, prompts, CITIES, heads="each", layers=[2]).effect,
        [model.n_heads("blocks.2.attn.hook_k"), model.boxes(prompts[0], corner, "vision.post")],
    ]


@use
def sites_inside(lab):
    model, prompts = lab.model, lab.prompts[1:]
    kinds = ["q", "k", "v", "rot_q", "rot_k", "attn_scores", "pattern", "result", "post"]
    found = cm.cache(model, prompts, ["embed", *kinds], at=slice(-2, None), layers=[2])
    edits = [cm.add_noise(kind, 0.01, "last", layers=[0, 2]) for kind in kinds]
    edits += [
        cm.add_noise("hook_embed", 0.01, "cue"),
        cm.zero("post", layers=2, neurons=lab.own([3, 1])),
        cm.transform("pattern", torch.tanh, "last", layers=3, heads=[1]),
    ]
    donors, recipients = lab.pairs
    return [
        [rows.clamp(min=-99) for by_prompt in found.values() for rows in by_prompt],  # Of -inf.
        cm.score(model, prompts, CITIES, edits),
        cm.patch(model, donors, recipients, CITIES, "pattern", layers=[2]).patched,
        cm.patch(model, donors, recipients, CITIES, "pattern", method="gradient").patched,
    ]


@use
def image_encoder(lab):
    model, page, corner = lab.model, lab.prompts[0], cm.Region((0, 0, 48, 32))
    kinds = ["resid_mid", "q", "v", "pattern", "result", "post", "projected"]
    found = cm.cache(model, page, [f"vision.{kind}" for kind in kinds], at=corner, layers=[1])
    site = "vision.blocks.1.hook_resid_post"
    vector = lab.own(found["vision.resid_mid", 1][0][0])
    conditions = {
        "none": [],
        "steer": cm.steer(cm.Direction(site, vector), 2.0, corner),
        "heads": cm.zero("vision.result", corner, layers=0, heads=[1]),
        "block": cm.block_attention(corner, slice(0, None, 2), part="vision"),
        "projected": cm.add_noise("vision.hook_projected", 0.1, corner),
    }
    return [
        found,
        cm.sweep(model, page, CITIES, conditions),
        cm.patch(model, *lab.pairs, CITIES, "vision.z", corner, method="gradient").patched,
    ]
