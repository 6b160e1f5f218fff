"""A small call of each public function that takes indices, numbers, seeds or flags."""

import tempfile
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np
import torch

import credmech as cm
from credmech import stats
from tests.arguments.kinds import Kind, column, flag, indices, numbers, positions, real, size, whole
from tests.comparing.models import fine_tuned
from tests.reference import picture
from tests.support import direction, shared

YES = cm.LogitDiff(" Yes", " No")
A, B = " Yes the No", " No the No"
SITE = "blocks.1.hook_resid_post"
NOISE = np.random.default_rng(0).normal(size=(3, 12))
X, Y, GROUPS = NOISE[0], NOISE[1] + 5, np.arange(12) // 2
ROWS = {SITE: torch.randn(12, 4, generator=torch.Generator().manual_seed(0))}
INTERVAL = stats.Interval(1.0, 0.25, 2.0)

LAYERS, HEADS, AT = indices([1, 2], 4), indices([0, 1], 4), positions([1, 2])
SEED, LEVEL = size(3), real(0.75, wrong=[95, 0, 1])
DRAWS = size(40, wrong=[10**12])
RUN = {"reuse": flag(False), "batch_size": size(2, optional=True, wrong=[0])}
UNITS = {"layers": LAYERS, "heads": HEADS}
LIMIT = real(0.5, optional=True, wrong=[-1])
SAMPLING = {
    "max_new_tokens": size(2, wrong=[0]),
    "seed": size(3, optional=True),
    "temperature": real(0.5, optional=True, wrong=[-1]),
    "top_k": size(5, optional=True),
    "top_p": real(0.75, optional=True, wrong=[90]),
}


class Lab:
    """What the calls need, each made once."""

    def __init__(self, folder):
        self.root, self.lm, self.vlm = folder, shared("gpt2"), shared("qwen2_5_vl")
        self.scored = cache(partial(cm.score, self.lm, A, YES))
        self.d = direction(self.lm, 1)
        self.pages = [cm.Prompt("Is it?", picture(seed, (64, 64))) for seed in (0, 1)]
        self.texts = [" Yes" * n + " the No" for n in range(1, 13)]

    @property
    def folder(self):
        return tempfile.mkdtemp(dir=self.root)

    @cached_property
    def store(self):
        return cm.collect(self.lm, self.texts, SITE, out=self.folder)

    @cached_property
    def sae(self):
        return cm.train_sae(self.store, k=8, expansion=1, steps=2)

    @cached_property
    def reply(self):
        return cm.replies(self.lm, A, {0: []}, max_new_tokens=3)[0][0]

    @cached_property
    def attention(self):
        return cm.attention(self.vlm, self.pages, keys="image")

    @cached_property
    def lens(self):
        return cm.logit_lens(self.vlm, self.pages, at="image")

    @cached_property
    def patched(self):
        return cm.patch(self.vlm, *self.pages, YES, "z", "each", within="image", method="gradient")

    @cached_property
    def direct(self):
        return cm.direct_effects(self.lm, A, YES)

    @cached_property
    def circuit(self):
        return cm.find_circuit(self.lm, [A, B + " No"], [B, A + " No"], YES, 4, steps=1, rounds=0)


CALLS = []


def call(name, function, **kinds):
    """`function(lab, **arguments)` calls the public `name`, with an argument of each kind."""
    CALLS.append((name, function, kinds))


def edit(name, build, **kinds):
    """`build(site, direction, ...)` is tried at a site with heads, and at one with neurons."""

    def at(site, *shape):
        along = cm.Direction(site, torch.arange(np.prod(shape)).reshape(shape).sin())
        return lambda lab, **arguments: lab.scored(build(site, along, **arguments))

    call(name, at("blocks.1.attn.hook_z", 4, 16), at=AT, **UNITS, **kinds)
    call(name, at("blocks.1.mlp.hook_post", 256), neurons=indices([0, 1], 256))


def statistic(name, **kinds):
    call(f"stats.{name}", lambda lab, **arguments: getattr(stats, name)(**arguments), **kinds)


# Scores, replies and caches.
call("score", lambda lab, **k: cm.score(lab.lm, A, YES, **k), differentiable=flag(False), **RUN)
call("measure", lambda lab, **k: cm.measure(lab.lm, A, YES, **k), **RUN)
call("sweep", lambda lab, **k: cm.sweep(lab.lm, A, YES, {0: []}, **k), **RUN)
call("token_loss", lambda lab, **k: cm.token_loss(lab.lm, A, **k), **RUN)
call("logits", lambda lab, **k: cm.logits(lab.lm, A, **k), at=AT, **RUN)
call("top_tokens", lambda lab, **k: cm.top_tokens(lab.lm, A, **k), k=size(2, wrong=[0, 10**5]))
call("require_mass", lambda lab, **k: cm.require_mass(lab.lm, A, YES, **k), min_mass=real(0.0))
call("generate", lambda lab, **k: cm.generate(lab.lm, A, **k), **SAMPLING, **RUN)
call("replies", lambda lab, **k: cm.replies(lab.lm, A, {0: []}, **k), **SAMPLING, **RUN)
FIT = {
    "at": AT,
    "rank": size(1, wrong=[10**4]),
    "epochs": size(1, wrong=[0]),
    "batch_size": size(2, wrong=[0]),
    "learning_rate": real(0.25, wrong=[0]),
    "seed": SEED,
}
call(
    "learn_edit",
    lambda lab, **k: cm.learn_edit(lab.lm, A, YES, SITE, keep=B, **k),
    keep_weight=real(0.5, wrong=[0]),
    **FIT,
)
call(
    "learn_subspace",
    lambda lab, **k: cm.learn_subspace(lab.lm, [A, B], [B, A], YES, SITE, **k),
    held_out=real(0.5, wrong=[1, 20]),
    **FIT,
)
call(
    "erase",
    lambda lab, **k: lab.scored(cm.erase({SITE: ROWS[SITE].repeat(1, 16)}, **k)[SITE]),
    labels=column(GROUPS % 2),
    at=AT,
)
call("ablate", lambda lab, **k: lab.scored(cm.ablate(lab.d, **k)), everywhere=flag(True))
CACHE = {"at": AT, "layers": LAYERS, **RUN}
call("kl_between", lambda lab, **k: cm.kl_between(*fine_tuned("gpt2")[:2], A, **k), at=AT, **RUN)
call("diff_of_models", lambda lab, **k: cm.diff_of_models(*fine_tuned("gpt2")[:2], A, **k), **CACHE)
call("cache", lambda lab, **k: cm.cache(lab.lm, A, **k), **CACHE)
call("iter_cache", lambda lab, **k: list(cm.iter_cache(lab.lm, A, **k)), **CACHE)
call("mean_activations", lambda lab, **k: cm.mean_activations(lab.lm, A, **k), **CACHE)
call(
    "collect",
    lambda lab, **k: dict(cm.collect(lab.lm, [A], out=lab.folder, **k)),
    shard_bytes=size(2**20),
    **CACHE,
)
call(
    "Source",
    lambda lab, **k: list(cm.Source(lab.texts, **k)),
    words=size(3, optional=True),
    limit=size(2, optional=True),
)
call(
    "Activations.__getitem__",
    lambda lab, layer: cm.Activations(ROWS, n_layers=4)["resid_post", layer],
    layer=whole(1, count=4),
)
STORED = indices([1, 2], 102, repeats=True)
call("ActivationStore.read", lambda lab, **k: lab.store.read(SITE, **k), rows=STORED)
call("ActivationStore.read_stored", lambda lab, **k: lab.store.read_stored(SITE, **k), rows=STORED)
call("ActivationStore.provenance", lambda lab, **k: lab.store.provenance(**k), rows=STORED)
call("ActivationStore.prompt", lambda lab, **k: lab.store.prompt(**k), index=whole(1, count=12))
call("ActivationStore.boxes", lambda lab, **k: lab.store.boxes(**k), index=whole(1, count=12))
call(
    "ActivationStore.positions", lambda lab, **k: lab.store.positions(**k), index=whole(1, count=12)
)
call(
    "ActivationStore.batches",
    lambda lab, **k: list(lab.store.batches(SITE, **k)),
    batch_size=size(64),
    seed=SEED,
    epochs=size(2, optional=True),
)

# The model, sites and positions.
call("Model.sites", lambda lab, **k: lab.lm.sites("z", **k), layers=LAYERS)
call("Model.positions", lambda lab, **k: lab.lm.positions(A, **k), at=AT)
call("Model.boxes", lambda lab, **k: lab.vlm.boxes(lab.pages[0], **k), at=AT)
call("Model.spell", lambda lab, **k: lab.lm.spell(**k), ids=numbers([70, 60], ordered=True))
call("Model.spell_text", lambda lab, **k: lab.lm.spell_text(**k), ids=numbers([70], ordered=True))
call("Model.require", lambda lab, **k: lab.lm.require(None, **k), width=size(64, optional=True))


def remembering(lab, max_bytes):
    with lab.lm.remember(max_bytes):
        return lab.lm.scope.memory.max_bytes


call("Model.remember", remembering, max_bytes=size(1024))
call(
    "Model.run_with_cache",
    lambda lab, **k: lab.lm.run_with_cache(A, SITE, return_type="loss", **k),
    incl_bwd=flag(True),
    remove_batch_dim=flag(True),
)
call("Site", lambda lab, **k: cm.Site("z", **k).name, layer=whole(1))
call("Site.of", lambda lab, **k: cm.Site.of("z", **k).name, layer=whole(1))
call("Turn", lambda lab, **k: cm.Turn("user", **k), index=whole(1, optional=True))
call("Reply.cut", lambda lab, **k: lab.reply.cut(**k), n_tokens=size(2, wrong=[99]))
call("Loss", lambda lab, **k: cm.score(lab.lm, A, cm.Loss(**k)), at=AT)
call("KL", lambda lab, **k: cm.score(lab.lm, A, cm.KL(**k), cm.zero(SITE)), at=AT)
call(
    "Choice",
    lambda lab, **k: cm.score(lab.lm, A, cm.Choice(list("abc"), **k)),
    correct=replace(size(1, wrong=[3]), same=[np.int64(1), torch.tensor(1)]),
)
call("Region", lambda lab, **k: cm.Region(**k), image=size(1, optional=True))
call("Region", lambda lab, **k: cm.Region(**k), box=numbers([0, 1, 8, 9.5], ordered=True))
call("Prompt", lambda lab, **k: cm.Prompt(A, **k), chat=replace(flag(False), same=[np.False_]))

# Edits.
edit("steer", lambda _, d, **k: cm.steer(d, **{"alpha": 9} | k), alpha=real(2), relative=flag(True))
edit("ablate", lambda _, d, **k: cm.ablate(d, **k))
edit("zero", lambda site, _, **k: cm.zero(site, **k))
edit("replace", lambda site, d, **k: cm.replace(site, d.vector, **k))
edit("transform", lambda site, _, **k: cm.transform(site, torch.cos, **k))
edit("add_noise", lambda site, _, **k: cm.add_noise(site, **k), std=real(2, wrong=[-1]), seed=SEED)
edit(
    "interpolate",
    lambda site, d, **k: cm.interpolate(site, d.vector, **{"alpha": 1} | k),
    alpha=real(0.5),
)
call(
    "transform",
    lambda lab, **k: cm.transform(SITE, abs, **k).shape,
    width=size(64, optional=True),
)
GATE = {"threshold": real(0.5), "latch": flag(True)}


def gating(side, lab, **arguments):
    gate = getattr(cm.Probe(SITE, lab.d.unit), side)(**arguments)
    return lab.scored(cm.steer(lab.d, 9, when=gate))


for side in ("above", "below"):
    call(f"Probe.{side}", partial(gating, side), **GATE)
    call(f"Probe.{side}", partial(gating, side, threshold=0, latch=True), at=replace(AT, wrong=[]))
BETWEEN = {"queries": AT, "keys": positions([0, 1])}
call("block_attention", lambda lab, **k: lab.scored(cm.block_attention(**k)), **BETWEEN, **UNITS)
call(
    "scale_attention",
    lambda lab, **k: lab.scored(cm.scale_attention(**k)),
    factor=real(2, wrong=[-1]),
    **BETWEEN,
    **UNITS,
)

# Patching, the lens and attention.
GRID = {"window": size(2, wrong=[0]), **UNITS, **RUN}
FROM_LAYER = whole(1, optional=True, count=4)
NEURONS = indices([0, 1], 256)
call("patch", lambda lab, **k: cm.patch(lab.lm, A, B, YES, "z", **k), at=AT, **GRID)
call(
    "patch",
    lambda lab, **k: cm.patch(lab.lm, A, B, YES, "post", "each", layers=1, **k).patched,
    within=AT,
    neurons=NEURONS,
    from_layer=FROM_LAYER,
)
call("patch_both", lambda lab, **k: cm.patch_both(lab.lm, A, B, YES, "z", **k), at=AT, **GRID)
call(
    "patch_both",
    lambda lab, **k: cm.patch_both(lab.lm, A, B, YES, "post", "each", layers=1, **k)[1].patched,
    within=AT,
    neurons=NEURONS,
    from_layer=FROM_LAYER,
)
call(
    "patch_image",
    lambda lab, **k: cm.patch_image(lab.vlm, *lab.pages, YES, "z", **k),
    grid=numbers([2, 1], ordered=True),
    from_layer=FROM_LAYER,
    **GRID,
)
call(
    "patch_image",
    lambda lab, **k: cm.patch_image(lab.vlm, *lab.pages, YES, "post", grid=(1, 1), **k),
    neurons=indices([0, 1], 128),
)
call(
    "knock_out", lambda lab, **k: cm.knock_out(lab.lm, A, YES, "z", reference=B, **k), at=AT, **GRID
)
call(
    "knock_out",
    lambda lab, **k: cm.knock_out(lab.lm, [A, B], YES, "post", "each", layers=1, **k).patched,
    within=AT,
    neurons=NEURONS,
)
call(
    "logit_lens",
    lambda lab, **k: cm.logit_lens(lab.lm, A, **k),
    top=size(2, optional=True),
    **CACHE,
)
call("attention", lambda lab, **k: cm.attention(lab.lm, A, **k), layers=LAYERS, **BETWEEN, **RUN)
call(
    "sweep_attention",
    lambda lab, **k: cm.sweep_attention(lab.lm, A, YES, **k),
    factor=real(2),
    **BETWEEN,
    **GRID,
)
call("sweep_passages", lambda lab, **k: cm.sweep_passages(lab.lm, A, YES, [0], **k), **RUN)

# Results and their figures.
TOP, IMAGE, PROMPT = size(2, wrong=[0]), size(0, optional=True), whole(1, count=2)
call("PatchResult.top", lambda lab, **k: lab.patched.top(**k), n=TOP)
call("Attention.top", lambda lab, **k: lab.attention.top(**k), n=TOP)
call("DirectEffects.top", lambda lab, **k: lab.direct.top(**k), n=TOP)
call("Circuit.at_size", lambda lab, **k: lab.circuit.at_size(**k), edges=size(2))
call("Circuit.plot", lambda lab, **k: lab.circuit.plot(**k), most=TOP)
call("LensMap.plot", lambda lab, **k: lab.lens.plot(**k), prompt=whole(1, optional=True, count=2))
call(
    "PatchResult.overlay",
    lambda lab, **k: lab.patched.overlay(**k),
    layer=FROM_LAYER,
    head=size(1),
    image=IMAGE,
)
call(
    "LensMap.overlay",
    lambda lab, **k: lab.lens.overlay(**k),
    layer=FROM_LAYER,
    prompt=PROMPT,
    image=size(0),
)
call(
    "Attention.overlay",
    lambda lab, **k: lab.attention.overlay(**k).data[0].z,
    layer=LAYERS,
    head=HEADS,
    prompt=PROMPT,
    image=IMAGE,
    limit=LIMIT,
)


def overlaying(lab, **arguments):
    return cm.overlay(lab.vlm, lab.pages[0], [1, 2], "vision.resid_post", **arguments)


call("overlay", overlaying, at=AT, image=size(0), limit=LIMIT)

# Circuits.
call("direct_effects", lambda lab, **k: cm.direct_effects(lab.lm, A, YES, **k), **RUN)
call("Circuit.score", lambda lab, **k: lab.circuit.score(lab.lm, A, B, YES, **k), **RUN)
call(
    "patch_paths",
    lambda lab, **k: cm.patch_paths(lab.lm, A, B, YES, site="mlp_out", **k),
    through_mlps=flag(True),
    **CACHE,
)
call(
    "find_circuit",
    lambda lab, **k: cm.find_circuit(lab.lm, A, B, YES, **k),
    edges=size(4),
    steps=size(1, wrong=[10**9]),
    rounds=size(0),
    held_out=real(0.5, wrong=[1, 25]),
    seed=SEED,
    **RUN,
)

# Directions and probes.
NULLS = {"n": size(2, wrong=[10**9]), "seed": SEED}
call("random_directions", lambda lab, **k: cm.random_directions(lab.d, **k), **NULLS)
call("shuffled_directions", lambda lab, **k: cm.shuffled_directions(ROWS, ROWS, **k), **NULLS)
call("sweep_ablation", lambda lab, **k: cm.sweep_ablation(lab.lm, A, YES, lab.d, **k), at=AT, **RUN)
call(
    "sweep_steering",
    lambda lab, **k: cm.sweep_steering(lab.lm, A, YES, lab.d, **k),
    strengths=numbers([2.0, -1.0]),
    at=AT,
    relative=flag(True),
    **RUN,
)
call(
    "sweep_steering",
    lambda lab, **k: cm.sweep_steering(
        lab.lm, A, None, lab.d, [9], judge=lambda reply: sum(reply.token_ids), **k
    ),
    max_new_tokens=size(2, optional=True, wrong=[0]),
    seed=SAMPLING["seed"],
)
THREE = column(np.arange(12) % 3)
call(
    "regression_directions",
    lambda lab, **k: cm.regression_directions(ROWS, **k),
    target=column(X),
    groups=THREE,
    components=size(2, optional=True),
    seed=SEED,
)
PROBE = {"groups": column(GROUPS), "max_folds": size(3, wrong=[2]), "seed": SEED}
call(
    "fit_probe",
    lambda lab, **k: cm.fit_probe(ROWS, **k).table,
    target=column(X),
    groups=replace(column(GROUPS), wrong=[]),
    seed=SEED,
)
call("ridge_probe", lambda lab, **k: cm.ridge_probe(ROWS, **k), target=column(X), **PROBE)
call(
    "classifier_probe",
    lambda lab, **k: cm.classifier_probe(ROWS, **k),
    labels=column(GROUPS % 2),
    folds=THREE,
    n_controls=size(1, wrong=[10**9]),
    **PROBE,
)

# SAEs.
FEATURES = indices([1, 2], 64)
TRAINING = {
    "k": size(2, optional=True),
    "expansion": size(1, optional=True, wrong=[10**9]),
    "steps": size(2, optional=True),
    "batch_size": size(8, optional=True),
    "checkpoint_every": size(5, optional=True),
    "lr": real(0.5, optional=True),
    "held_out": real(0.25, optional=True),
    "aux_weight": real(0.5, optional=True),
    "dead_after": size(4, optional=True),
}
call("splice", lambda lab, **k: lab.scored(cm.splice(lab.sae, **k)), at=AT)
call(
    "clamp",
    lambda lab, feature, value, at: lab.scored(cm.clamp(lab.sae, {feature: value}, at)),
    feature=replace(size(1), wrong=["1", True, 1.7, -1, 64, None]),
    value=real(2),
    at=AT,
)
EVERY_TOKEN = Kind("all", [np.str_("all")], ["12", True, 0, [1, 2], np.arange(2)])
call("evaluate_sae", lambda lab, **k: cm.evaluate_sae(lab.sae, lab.store, **k), at=EVERY_TOKEN)
call("feature_probe", lambda lab, **k: cm.feature_probe(lab.sae, **k)(lab.store), feature=size(1))
call("feature_direction", lambda lab, **k: cm.feature_direction(lab.sae, **k), feature=size(1))
call(
    "feature_effects",
    lambda lab, **k: cm.feature_effects(lab.lm, lab.sae, A, YES, **k),
    top=size(2),
    features=FEATURES,
    at=AT,
    **RUN,
)
call(
    "top_examples",
    lambda lab, **k: cm.top_examples(lab.sae, lab.store, **k).table,
    features=FEATURES,
    n=size(2),
    at=EVERY_TOKEN,
)
call(
    "evaluate_splice",
    lambda lab, **k: cm.evaluate_splice(lab.lm, lab.sae, A, lab.store, **k),
    at=AT,
)
call(
    "rank_features",
    lambda lab, **k: cm.rank_features(lab.sae, lab.store, **k),
    readout=column(X),
    groups=column(GROUPS),
    top=size(1),
    seed=SEED,
)
call(
    "rank_features",
    lambda lab, **k: cm.rank_features(lab.sae, lab.store, X, GROUPS, top=1, **k),
    held_out=numbers([0, 1]),
    at=EVERY_TOKEN,
)
call(
    "train_sae",
    lambda lab, **k: cm.train_sae(ROWS[SITE], SITE, out=lab.folder, **k).state_dict(),
    seed=SEED,
    **TRAINING,
)
call(
    "Stability.shared",
    lambda lab, **k: cm.feature_stability([lab.sae, lab.sae]).shared(**k),
    cosine=real(0.5),
)


def training_layers(lab, **arguments):
    folder = lab.folder
    cm.train_layers(lab.lm, lab.texts[:2], folder, only="collect", **arguments)
    return dict(cm.open_store(f"{folder}/activations"))


call(
    "train_layers",
    training_layers,
    layers=LAYERS,
    at=AT,
    seeds=size(1),
    splice_prompts=size(2),
    store=flag(True),
    **TRAINING,
)

# Statistics.
GROUPED, CROSSED, SIDE = column(GROUPS), column(np.arange(12) % 2), column(GROUPS < 3)
SAMPLED = {"groups": GROUPED, "draws": DRAWS, "seed": SEED}
T = {"groups": GROUPED, "crossed": CROSSED, "level": LEVEL}
RATIO = {"denominator": column(Y), "groups": GROUPED, "level": LEVEL}
statistic("t_interval", a=column(X), b=column(Y), **T)
statistic("welch_interval", a=column(X), b=column(Y), level=LEVEL)
statistic("gap_interval", values=column(X), side=SIDE, **T)
statistic("gap_ratio", numerator=column(X), denominator=column(Y - GROUPS), side=SIDE, **T)
statistic("gap_test", values=column(X), side=SIDE, **SAMPLED)
statistic("paired_test", a=column(X), b=column(Y), **SAMPLED)
statistic("pearson", x=column(X), y=column(Y), **SAMPLED)
statistic("spearman", x=column(X), y=column(Y), **SAMPLED)
statistic("ratio", numerator=column(X), seed=SEED, **RATIO)
statistic("wilson", successes=size(2, wrong=[6]), trials=size(5), level=LEVEL)
statistic("rate_difference", a=SIDE, b=column(X > 0), groups=GROUPED, level=LEVEL, seed=SEED)
call("stats.t_band", lambda lab, **k: stats.t_band(NOISE.T, **k), **T)
call("stats.ratio_band", lambda lab, **k: stats.ratio_band(NOISE.T, **k), seed=SEED, **RATIO)
call(
    "stats.bootstrap_band",
    lambda lab, **k: stats.bootstrap_band(NOISE.T, **k),
    level=LEVEL,
    **SAMPLED,
)
call(
    "stats.bootstrap",
    lambda lab, samples, **k: stats.bootstrap(samples, **k),
    samples=column(X),
    level=LEVEL,
    **SAMPLED,
)


def threshold(x):
    """An interval can be compared with NaN and infinity too."""
    kind = real(x)
    return Kind(x, kind.same, [value for value in kind.wrong if not isinstance(value, float)])


for method in ("above", "below", "holds"):
    call(
        f"stats.Interval.{method}",
        lambda lab, m=method, **k: getattr(INTERVAL, m)(**k),
        value=threshold(0.125),
    )
call(
    "stats.Interval.within",
    lambda lab, **k: INTERVAL.within(**k),
    low=threshold(0),
    high=threshold(4),
)
