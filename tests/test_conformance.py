"""Every family against plain transformers, with ragged batches and images of different sizes."""

from pathlib import Path

import pytest
import torch

import credmech as cm
from tests import reference
from tests.reference import adding, picture, removing
from tests.support import NOTE, TEXTS, close, direction, prompt, ragged, shared, taking
from tests.support_table import checked, row
from tests.tiny import FAMILIES, UNSEEN

every_family = pytest.mark.parametrize("name", [*FAMILIES, *UNSEEN])
known_family = pytest.mark.parametrize("name", FAMILIES)
YES_NO = cm.LogitDiff("Yes", "No")
CITIES = cm.LogitDiff("Paris", "Parma")
PLACES = ["last", "cue", "all"]
# LongRoPE changes every position once a sequence passes its limit, as these prompts do.
WHOLE_ONLY = {"phi3": {"prefix", "batch", "kv_cache"}}


def fast(name, *shortcuts):
    return taking(shared(name), *set(shortcuts) - WHOLE_ONLY.get(name, set()))


def pairs(model):
    """Two pairs that differ in a word, and in the image."""
    texts = [(text.replace("verified", "unknown"), text) for text in TEXTS[:2]]
    sizes = [(96, 64), (48, 144)]
    sides = [
        [prompt(model, pair[side], picture(2 * i + side, sizes[i])) for i, pair in enumerate(texts)]
        for side in (0, 1)
    ]
    return sides


@every_family
def test_prompts_are_the_templates_own_tokens(name):
    model, plain = shared(name), reference.tiny(name)
    for each in [*ragged(model), prompt(model, "No image here."), "Raw text."]:
        assert model.tokens(each) == model.spell(plain.inputs(each)["input_ids"][0].tolist())


@every_family
@pytest.mark.parametrize("answers", [("Yes", "No"), ("Paris", "Parma")])
def test_score(name, answers):
    model, plain = shared(name), reference.tiny(name)
    prompts = [*ragged(model), prompt(model, "No image here, in a batch that has some.")]
    expected = [plain.margin(each, *answers) for each in prompts]
    with fast(name, "batch", "image"):
        close(cm.score(model, prompts, cm.LogitDiff(*answers)), expected)
    close(cm.score(model, prompts, cm.LogitDiff(*answers), reuse=False), expected)


@every_family
def test_questions_that_begin_alike_share_their_prefix(name):
    model, plain = shared(name), reference.tiny(name)
    endings = ("Is it?", "Is it really so?", "Who says that, and why?")
    prompts = [
        prompt(model, f"{text} {ending}", picture(i, size))
        for i, (text, size) in enumerate(zip(TEXTS, [(96, 64), (48, 144)], strict=False))
        for ending in endings
    ]
    with fast(name, "prefix", "image"):
        close(
            cm.score(model, prompts, CITIES), [plain.margin(p, "Paris", "Parma") for p in prompts]
        )
        acts = cm.cache(model, prompts, layers=[1])
    close(acts["resid_post", 1], [plain.activations(p, "resid_post", 1)[-1] for p in prompts])


@known_family
@pytest.mark.parametrize(
    "kind", ["resid_pre", "z", "attn_out", "resid_mid", "mlp_out", "resid_post"]
)
def test_cache(name, kind):
    model, plain = shared(name), reference.tiny(name)
    prompts = ragged(model)
    with fast(name, "batch", "image"):
        acts = cm.cache(model, prompts, kind, at="all")
    for layer in (0, model.n_layers - 1):
        for each, value in zip(prompts, acts[kind, layer], strict=True):
            close(value.flatten(1), plain.activations(each, kind, layer))


@pytest.mark.parametrize("name", sorted({*FAMILIES, *UNSEEN} - {"gemma4"}))
def test_the_branches_add_up_to_the_stream(name):
    model = shared(name)
    acts = cm.cache(model, ragged(model), ["resid_pre", "attn_out", "mlp_out", "resid_post"])
    for layer in range(model.n_layers):
        parts = [acts[kind, layer] for kind in ("resid_pre", "attn_out", "mlp_out")]
        close(sum(parts), acts["resid_post", layer])
        assert min(part.norm() for part in parts) > 0.1


@every_family
def test_patch_at_the_last_token(name):
    model, plain = shared(name), reference.tiny(name)
    donors, recipients = pairs(model)
    with fast(name, "prefix", "image"):
        result = cm.patch(model, donors, recipients, YES_NO)
    expected = [
        plain.patched_by_layer(d, r, "Yes", "No", "resid_post", -1, -1)
        for d, r in zip(donors, recipients, strict=True)
    ]
    close(result.patched, expected)
    close(result.donor, [plain.margin(each, "Yes", "No") for each in donors])
    close(result.recipient, [plain.margin(each, "Yes", "No") for each in recipients])
    close(cm.patch(model, donors[1], recipients[1], YES_NO, reuse=False).patched, expected[1:])


@known_family
@pytest.mark.parametrize("kind", ["resid_pre", "attn_out", "resid_mid", "mlp_out"])
def test_patch_a_span_with_whole_answers(name, kind):
    model, plain = shared(name), reference.tiny(name)
    lead = "Here is a question, and after it a note that may or may not help with it. "
    donors = ragged(model, 5)[:0:-1]
    recipients = [prompt(model, lead + each.text, each.image) for each in ragged(model)[:2]]
    with fast(name, "prefix", "layers", "image"):
        result = cm.patch(model, donors, recipients, CITIES, kind, "cue")
    d, r = donors[0], recipients[0]
    where = plain.span(d, NOTE), plain.span(r, NOTE)
    close(result.patched[0], plain.patched_by_layer(d, r, "Paris", "Parma", kind, *where))


@known_family
def test_patch_heads(name):
    model, plain = shared(name), reference.tiny(name)
    donors, recipients = pairs(model)
    result = cm.patch(model, donors, recipients, YES_NO, "z", "last")
    assert result.transfer.shape == (model.n_layers, 4)
    d, r = donors[1], recipients[1]
    for layer, head in [(0, 3), (model.n_layers - 1, 1)]:
        size = plain.activations(r, "z", layer).shape[1] // 4
        columns = slice(head * size, (head + 1) * size)
        expected = plain.patched(d, r, "Yes", "No", "z", [layer], -1, -1, columns)
        close(result.patched[1, layer, head], expected)


@pytest.mark.parametrize("name", [n for n, family in (FAMILIES | UNSEEN).items() if family.vision])
def test_patch_the_image_tokens(name):
    model, plain = shared(name), reference.tiny(name)
    donors, recipients = pairs(model)
    with fast(name, "layers", "image"):
        result = cm.patch(model, donors, recipients, YES_NO, "resid_post", "image")
    for pair, (d, r) in enumerate(zip(donors, recipients, strict=True)):
        where = plain.image_positions(d), plain.image_positions(r)
        close(result.patched[pair], plain.patched_by_layer(d, r, "Yes", "No", "resid_post", *where))


@every_family
@pytest.mark.parametrize("at", PLACES)
def test_steer(name, at):
    """Each layer is compared on one prompt. The three places together cover every such pair."""
    model, plain = shared(name), reference.tiny(name)
    prompts = ragged(model)
    vectors = [direction(model, layer, layer) for layer in range(model.n_layers)]
    conditions = {d.layer: [cm.steer(d, 3.0, at)] for d in vectors}
    with fast(name, "image", *{"last": ["prefix"], "cue": ["prefix", "layers"], "all": []}[at]):
        scores = cm.sweep(model, prompts, CITIES, conditions)
    for index, each in enumerate(prompts):
        named = {"last": plain.length(each) - 1, "cue": plain.span(each, NOTE), "all": slice(None)}
        for d in vectors[(index + PLACES.index(at)) % 3 :: 3]:
            hooks = [("resid_post", d.layer, adding(3 * d.unit, named[at]))]
            close(scores[d.layer][index], plain.margin(each, "Paris", "Parma", hooks))
    close(cm.score(model, prompts[0], CITIES, conditions[1], reuse=False), scores[1][:1])


@every_family
def test_edited_generation(name):
    """Every unedited reply is compared, and each edit on one of the prompts that are padded."""
    compared = [("none", "generated"), ("none",), ("none", "cue", "all")]
    model, plain = shared(name), reference.tiny(name)
    prompts, d = ragged(model), direction(model, 1)
    conditions = {
        "none": [],
        "cue": [cm.steer(d, 30.0, "cue")],
        "generated": [cm.steer(d, 30.0, "generated")],
    }
    with fast(name, "kv_cache", "batch", "prefix", "image"):
        found = cm.replies(model, prompts, conditions, max_new_tokens=6)
    found |= cm.replies(model, prompts, {"all": [cm.ablate(d, layers="all")]}, max_new_tokens=6)
    for index, each in enumerate(prompts):
        hooks = {
            "none": [],
            "cue": [("resid_post", 1, adding(30 * d.unit, plain.span(each, NOTE)))],
            "generated": [("resid_post", 1, adding(30 * d.unit, slice(plain.length(each), None)))],
            "all": [("resid_post", n, removing(d.vector)) for n in range(model.n_layers)],
        }
        for label in compared[index]:
            assert found[label][index].token_ids == plain.greedy(each, 6, hooks[label])
    assert found["generated"] != found["none"]


@every_family
def test_run_with_cache_on_a_ragged_batch(name):
    model, plain = shared(name), reference.tiny(name)
    prompts = ragged(model)
    logits, acts = model.run_with_cache(prompts, "blocks.2.hook_resid_post")
    for index, each in enumerate(prompts):
        n = plain.length(each)
        close(logits[index, -n:].detach(), plain.logits(plain.inputs(each)))
        close(acts["resid_post", 2][index, -n:], plain.activations(each, "resid_post", 2))


@every_family
def test_the_gradient_estimate_is_exact_for_a_small_step(name):
    model = shared(name)
    (donor, _), (recipient, _) = pairs(model)
    found = cm.patch(model, donor, recipient, CITIES, "resid_pre", layers=[2, 3], method="gradient")
    own, theirs = (cm.cache(model, each, "resid_pre") for each in (recipient, donor))
    for step, layer in enumerate([2, 3]):
        d = cm.diff_of_means(theirs, own)[f"blocks.{layer}.hook_resid_pre"]
        up, down = (
            cm.score(model, recipient, CITIES, cm.steer(d, a * d.norm, "last"))
            for a in (0.02, -0.02)
        )
        torch.testing.assert_close(found.effect[step], (up - down)[0] / 0.04, atol=5e-3, rtol=0.03)


@every_family
def test_check_passes_and_the_support_table_says_what_it_found(name):
    found = checked(name)
    assert found.ok, found
    assert set(found.shortcuts["exact"]) <= {"yes", "not used"}
    assert row(name) in (Path(__file__).parents[1] / "docs" / "new-models.md").read_text("utf-8")
