"""Every site inside attention, the MLP and the image encoder, against plain eager transformers."""

import math
from dataclasses import replace

import pytest
import torch
import transformers

import credmech as cm
from tests.reference import picture
from tests.reference_inside import ENCODERS, inside
from tests.support import NOTE, TEXTS, close, counting, prompt, shared, taking
from tests.tiny import FAMILIES, UNSEEN
from tests.tiny.build import write_checkpoint

CITIES = cm.LogitDiff("Paris", "Parma")
ATTENTION = ["q", "k", "v", "rot_q", "rot_k", "attn_scores", "pattern"]
ENCODER = ["resid_pre", "q", "k", "v", "attn_scores", "pattern", "z", "result", "attn_out"]
ENCODER += ["resid_mid", "post", "mlp_out", "resid_post"]
LACKS = {
    "gpt2": ["rot_q", "rot_k"],
    "opt": ["rot_q", "rot_k"],
    "bloom": ATTENTION,
    "gpt_oss": ["post"],
}


def prompts_of(model):
    """Ragged, one with two images. They pass the length at which Phi-3 takes no shortcut."""
    images = [picture(0), [picture(1, (48, 144)), picture(2, (64, 64))]]
    return [prompt(model, text, image) for text, image in zip(TEXTS[1:], images, strict=True)]


def decoder_sites(name):
    kinds = [kind for kind in [*ATTENTION, "result", "post"] if kind not in LACKS.get(name, [])]
    return [cm.Site("embed", 0), *(cm.Site(kind, 1) for kind in kinds)]


def encoder_sites(model):
    layers = {0, model.n_vision_layers - 1}
    return [cm.Site(f"vision.{kind}", layer) for layer in layers for kind in ENCODER]


def bend(h):
    """A change that no norm undoes, and that leaves a hidden key hidden."""
    return h * (1 + torch.arange(h.shape[-1], device=h.device) % 3)


def bending(site, positions):
    def by_row(h):
        h[positions] = bend(h[positions])

    def by_key(h, start):
        rows = [p - start for p in positions if start <= p < start + len(h)]
        h[rows] *= 1 + (start + torch.arange(h.shape[-1])) % 3

    return site.kind, site.layer, by_key if site.spec.by_key else by_row


def same_scores(found, expected):
    """Up to a shift of each row, which GPT-OSS makes before its softmax."""
    hidden = expected < -1e30
    assert found[hidden].isneginf().all()
    visible = found.isfinite()
    change = (found - expected).where(visible, math.nan)
    assert (change - change.nanmean(-1, keepdim=True))[visible].abs().max() < 1e-4
    assert (visible | hidden | (expected == 0)).all()  # 0 is a key in another tile.


@pytest.mark.parametrize("name", FAMILIES | UNSEEN)
def test_every_site_reads_what_plain_transformers_computes(name):
    model, plain = shared(name), inside(name)
    prompts = prompts_of(model)
    groups = [decoder_sites(name), *[encoder_sites(model)] * model.sees_images]
    for sites in groups:
        found = cm.cache(model, prompts, sites, at="all")
        for index, each in enumerate(prompts):
            expected = plain.read(each, [(site.kind, site.layer) for site in sites])
            rows = model.positions(each, "all", sites[0])
            for site in sites:
                check = same_scores if site.spec.name == "attn_scores" else close
                check(found[site][index], expected[site.kind, site.layer][rows])


@pytest.mark.parametrize("name", FAMILIES | UNSEEN)
def test_an_edit_at_every_site_of_the_decoder_does_what_a_hook_does(name):
    model, plain = shared(name), inside(name)
    prompts, sites = prompts_of(model), decoder_sites(name)
    edits = {site: cm.transform(site.name, bend, ["cue", "last", "generated"]) for site in sites}
    if name == "gpt_oss":  # Its softmax is given shifted scores, and bend is no shift.
        del edits[cm.Site("attn_scores", 1)]
    with taking(model, *["prefix"] * (name != "phi3")):
        found = cm.sweep(model, prompts, CITIES, {"none": [], **edits})
    for index, each in enumerate(prompts):
        length, cue = plain.length(each), plain.span(each, NOTE)
        for site in edits:

            def hooks(more, site=site, positions=(*cue, length - 1), length=length):
                return [bending(site, [*positions, *range(length, length + len(more))])]

            close(found[site][index], plain.margin(each, "Paris", "Parma", hooks))
            assert abs(found[site][index] - found["none"][index]) > 2e-4


@pytest.mark.parametrize("name", FAMILIES | UNSEEN)
def test_replies_under_these_edits_are_the_same_with_and_without_the_kv_cache(name):
    model, plain = shared(name), inside(name)
    prompts = prompts_of(model)
    sites = [site for site in decoder_sites(name) if site.kind != "attn_scores"]
    edits = {"bent": [cm.transform(site.name, bend, "all") for site in sites]}
    with taking(model, *["kv_cache"] * (name != "phi3")):
        cached = cm.replies(model, prompts, edits, max_new_tokens=4)["bent"]
    whole = cm.replies(model, prompts, edits, max_new_tokens=4, reuse=False)["bent"]
    hooks = [(s.kind, s.layer, lambda h, *_: h.copy_(bend(h))) for s in sites]
    expected = [plain.greedy(each, 4, hooks) for each in prompts]
    assert [r.token_ids for r in cached] == [r.token_ids for r in whole] == expected


@pytest.mark.parametrize("name", ENCODERS)
def test_an_edit_at_every_site_of_the_encoder_does_what_a_hook_does(name):
    model, plain = shared(name), inside(name)
    prompts, last = prompts_of(model), model.n_vision_layers - 1
    sites = [site for site in encoder_sites(model) if site.layer == last]
    sites += [cm.Site("vision.resid_post", 0), cm.Site("vision.projected", 0)]
    corner = cm.Region((0, 0, 40, 50), image=0)
    edits = {site: cm.transform(site.name, bend, corner) for site in sites}
    yes = cm.LogitDiff("Yes", "No")
    with taking(model, "image"):
        found = cm.sweep(model, prompts, yes, {"none": [], **edits})
    some = {site: edits[site] for site in sites[::3]}
    whole = cm.sweep(model, prompts[1], yes, some, reuse=False)
    close(whole.values[:, 0], [found[site][1] for site in some])
    for index, each in enumerate(prompts):
        rows = model.positions(each, corner, sites[0])
        for site in edits:
            hooks = [bending(site, rows if site.in_encoder else model.positions(each, corner))]
            close(found[site][index], plain.margin(each, "Yes", "No", hooks))
    assert ((found.values[1:] - found["none"]).abs().amax(1) > 1e-4).all()


@pytest.mark.parametrize(
    ("name", "site", "why"),
    [
        ("gpt2", "blocks.0.attn.hook_rot_q", "no rotary embedding, so use q"),
        ("bloom", "blocks.0.attn.hook_pattern", "attention interface"),
        ("gpt_oss", "blocks.0.mlp.hook_post", "mixture of experts"),
        ("qwen3_5", "blocks.0.attn.hook_pattern", r"It is in layers=\[1, 3\]"),
        ("gemma4", "blocks.4.attn.hook_k", "borrowed from an earlier layer"),
        ("gemma4", "blocks.4.attn.hook_rot_k", "borrowed from an earlier layer"),
        ("llama", "vision.blocks.0.hook_resid_post", "no image encoder"),
        ("smolvlm", "vision.blocks.2.hook_resid_post", "the layers are 0 to 1"),
    ],
)
def test_a_site_that_cannot_be_right_says_why(name, site, why):
    with pytest.raises(cm.CredmechError, match=why):
        shared(name).sites(site)


def test_edits_of_one_image_run_the_encoders_lower_blocks_once(tmp_path):
    config, processor = FAMILIES["smolvlm"].recipe()
    config.vision_config.num_hidden_layers = 6
    write_checkpoint(replace(FAMILIES["smolvlm"], recipe=lambda: (config, processor)), tmp_path)
    model, yes = cm.load(tmp_path, device="cpu"), cm.LogitDiff("Yes", "No")
    each, first = cm.Prompt("Is it red?", picture(0)), model.anatomy.vision_blocks[0].mlp.fc1
    edits = {n: cm.zero("vision.resid_post", slice(0, 9), layers=n) for n in (4, 2, 5)}
    with model.remember():
        with counting(first) as calls:
            found = cm.sweep(model, each, yes, {"none": [], **edits})
            again = cm.score(model, each, yes, edits[4])
        with torch.no_grad():
            first.weight.mul_(2)
        changed = cm.score(model, each, yes, edits[4])
    assert len(calls) == 1
    close(changed, cm.score(model, each, yes, edits[4], reuse=False))
    with torch.no_grad():
        first.weight.div_(2)
    close(found.values, cm.sweep(model, each, yes, {"none": [], **edits}, reuse=False).values)
    close(again, found[4])
    assert abs(changed - again) > 1e-3


def wrapped(config):
    torch.manual_seed(0)
    tokenizer = shared("gpt2").tokenizer
    config.vocab_size = len(tokenizer)
    return cm.wrap(transformers.AutoModelForCausalLM.from_config(config), tokenizer)


def test_latent_attention_has_a_pattern_but_no_keys_or_values_to_edit():
    sizes = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "v_head_dim": 16}
    sizes |= {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    model = wrapped(transformers.DeepseekV3Config(**sizes))
    assert len(model.sites(["q", "rot_q", "pattern"])) == 3
    for kind in ("k", "v", "rot_k"):
        with pytest.raises(cm.CredmechError, match="There is no site"):
            model.sites(kind)


def test_the_neurons_of_an_mlp_that_is_a_sequential():
    model = wrapped(transformers.CTRLConfig(n_embd=32, dff=48, n_layer=1, n_head=2))
    assert cm.cache(model, "Hello there", "post")["post", 0].shape == (1, 48)
