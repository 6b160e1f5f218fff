"""Patching, caches, stores, directions and SAEs at attention's sites, neurons and the encoder."""

from contextlib import ExitStack

import pytest
import torch

import credmech as cm
from tests import reference
from tests.reference import picture
from tests.support import TEXTS, close, counting, shared

CITIES = cm.LogitDiff("Paris", "Parma")
PAIR = (" Yes the Yes No Yes", " No No the Yes Yes")
PAGES = [cm.Prompt("Is it?", picture(seed, (96, 64))) for seed in range(4)]
LEFT = cm.Region((0, 0, 48, 64))


def margin(plain, prompt, modules, change, answers=("Paris", "Parma")):
    """`change(module, output)` edits the output of each module in place."""

    def hook(module, args, output):
        change(module, output[0] if isinstance(output, tuple) else output)

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(hook))
        return plain.margin(prompt, *answers)


def patched(plain, donor, recipient, modules, where=(), answers=("Paris", "Parma")):
    """Copy the modules' outputs at the index `where`, in each of the readout's sequences."""
    kept = []
    margin(plain, donor, modules, lambda _, x: kept.append(x[where].clone()), answers)
    return margin(
        plain, recipient, modules, lambda _, x: x.__setitem__(where, kept.pop(0)), answers
    )


def test_embeddings_kv_heads_and_neurons_are_patched():
    model, plain = shared("llama"), reference.tiny("llama")
    embed = cm.patch(model, *PAIR, CITIES, "embed", 1)
    last = plain.length(PAIR[0]) - 1
    close(embed.patched[0, 0], patched(plain, *PAIR, [plain.hf.model.embed_tokens], (0, 1)))
    assert embed.curve()["depth"].tolist() == [0]

    values = cm.patch(model, *PAIR, CITIES, "v", "all", layers=[1])
    assert values.axes["head"] == list(range(plain.hf.config.num_key_value_heads))
    second = (..., slice(16, 32))
    close(
        values.patched[0, 0, 1], patched(plain, *PAIR, [plain.blocks[1].self_attn.v_proj], second)
    )

    mlp, neurons = plain.blocks[2].mlp, list(range(0, 60, 3))
    post = cm.patch(model, *PAIR, CITIES, "post", layers=[2], neurons=neurons)
    close(
        post.patched[0, 0], patched(plain, *PAIR, [mlp.gate_proj, mlp.up_proj], (0, last, neurons))
    )
    silenced = margin(
        plain, PAIR[0], [mlp.up_proj], lambda _, x: x.index_fill_(2, torch.tensor(neurons), 0)
    )
    edit = cm.zero("post", layers=2, neurons=neurons)
    close(cm.score(model, PAIR[0], CITIES, edit)[0], silenced)


@pytest.mark.parametrize("kind", ["attn_scores", "pattern"])
def test_patching_attention_equals_patching_its_queries_and_keys(kind):
    model, plain = shared("llama"), reference.tiny("llama")
    attention = plain.blocks[1].self_attn
    result = cm.patch(model, *PAIR, CITIES, kind, "all", layers=[1], heads=range(4))
    close(result.patched[0, 0], patched(plain, *PAIR, [attention.q_proj, attention.k_proj]))
    exact, screen = (
        cm.patch(model, *PAIR, CITIES, kind, "each", layers=[1], method=method).effect
        for method in ("exact", "gradient")
    )
    assert torch.corrcoef(torch.stack([exact, screen]).flatten(1))[0, 1] > 0.9
    with pytest.raises(cm.CredmechError, match="needs equal lengths"):
        cm.patch(model, PAIR[0], " No the", CITIES, kind)


def test_patterns_are_knocked_out_to_zero_at_any_length_and_to_a_mean_at_one():
    model = shared("llama")
    for method in ("exact", "gradient"):
        pattern, z = (
            cm.knock_out(model, TEXTS[:2], CITIES, kind, "all", to="zero", layers=1, method=method)
            for kind in ("pattern", "z")
        )
        close(pattern.patched, z.patched)
        mean = cm.knock_out(model, PAIR[1], CITIES, "attn_scores", reference=PAIR[0], method=method)
        close(mean.patched, cm.patch(model, *PAIR, CITIES, "attn_scores", method=method).patched)
    with pytest.raises(cm.CredmechError, match="no mean over positions"):
        cm.knock_out(model, PAIR, CITIES, "pattern", "all")
    with pytest.raises(cm.CredmechError, match="keys, and prompt 0"):
        cm.knock_out(model, TEXTS[0], CITIES, "pattern", reference=PAIR)


def test_patterns_of_unequal_widths_have_no_mean_but_can_be_written_back():
    model, prompts = shared("llama"), [*PAIR, TEXTS[0]]
    acts = cm.cache(model, prompts, "pattern", layers=1)
    name = "blocks.1.attn.hook_pattern"
    for average in (
        lambda: cm.mean_activations(model, prompts, name),
        lambda: cm.diff_of_means(acts, acts),
        lambda: cm.knock_out(model, prompts, CITIES, name),
    ):
        with pytest.raises(cm.CredmechError, match="differ in width"):
            average()
    close(acts.where([True, True, False]).mean(name), (acts[name][0] + acts[name][1]) / 2)
    edit = cm.replace(name, acts, "last")
    close(cm.score(model, prompts, CITIES, edit), cm.score(model, prompts, CITIES))
    with pytest.raises(cm.CredmechError, match="has the shape"):
        cm.score(model, prompts[::-1], CITIES, edit)


def test_a_region_is_patched_in_each_of_the_encoders_layers():
    model, plain = shared("qwen3_5"), reference.tiny("qwen3_5")
    blocks, pair = plain.hf.model.visual.blocks, PAGES[:2]
    _, down, across = plain.inputs(pair[0])["image_grid_thw"][0].tolist()
    # Patches are in the order of the 2 x 2 squares that are merged into tokens.
    columns = torch.arange(across).view(1, -1, 1, 2).expand(down // 2, -1, 2, 2).flatten()
    left = columns < across / 2
    result = cm.patch(model, *pair, CITIES, "vision.resid_post", LEFT)
    close(result.patched[0], [patched(plain, *pair, [block], left) for block in blocks])
    assert result.curve()["depth"].tolist() == [(n + 1) / len(blocks) for n in range(len(blocks))]

    window = cm.patch(model, *pair, CITIES, "vision.mlp_out", LEFT, window=3, layers=[-1])
    close(window.patched[0, 0], patched(plain, *pair, [block.mlp for block in blocks[-2:]], left))
    regions = cm.patch_image(model, *pair, CITIES, "vision.resid_post", grid=(1, 2))
    close(regions.patched[0, 0, 0], result.patched[0, 0])
    zeroed = cm.knock_out(model, pair[0], CITIES, "vision.mlp_out", LEFT, to="zero")
    expected = margin(plain, pair[0], [blocks[0].mlp], lambda _, x: x.__setitem__(left, 0))
    close(zeroed.patched[0, 0], expected)

    screen = cm.patch(model, *pair, CITIES, "vision.resid_post", LEFT, method="gradient")
    kept = []
    margin(plain, pair[0], [blocks[0]], lambda _, x: kept.append(x[left].clone()))
    less, more = (
        margin(
            plain,
            pair[1],
            [blocks[0]],
            lambda _, x, s=s: x.__setitem__(left, x[left].lerp(kept[0], s)),
        )
        for s in (-0.01, 0.01)
    )
    assert float(screen.effect[0]) == pytest.approx(float(more - less) / 0.02, rel=0.01)


def test_a_readouts_sequences_share_each_patched_image():
    model = shared("qwen3_5")
    counts = []
    for answers in [("Yes", "No"), ("Yes", "No"), ("Paris is large", "Parma is not")]:
        with counting(model.hf.model.visual.blocks[-1].attn.proj) as sizes:
            cm.patch(model, *PAGES[:2], cm.LogitDiff(*answers), "vision.resid_pre", LEFT)
        counts.append(sum(sizes))
    assert counts[2] == counts[1]


def test_images_line_up_in_the_encoder_only_if_they_are_cut_alike():
    model = shared("internvl3")
    wide, tall, larger = (
        cm.Prompt("Is it?", picture(n, size))
        for n, size in enumerate([(112, 56), (56, 112), (120, 60)])
    )
    for site in ("vision.resid_post", "vision.projected"):
        with pytest.raises(cm.CredmechError, match="different parts of their images"):
            cm.patch(model, wide, tall, CITIES, site, "image")
    result = cm.patch(model, wide, larger, CITIES, "vision.projected", "image")
    close(result.transfer, torch.ones(1), 1e-3)


def test_llava_onevisions_tokens_are_patched_by_region_and_drawn(tmp_path):
    model, pair = shared("llava_onevision"), PAGES[:2]
    regions = cm.patch_image(model, *pair, CITIES, grid=(1, 2))
    close(regions.patched[0, 0, 0], cm.patch(model, *pair, CITIES, "resid_pre", LEFT).patched[0, 0])
    corner = cm.Region((48, 32, 96, 64))
    by_position = cm.patch(
        model, *pair, CITIES, "z", "each", within=corner, layers=1, method="gradient"
    )
    by_position.save(tmp_path / "each.safetensors")
    drawn = cm.load_result(tmp_path / "each.safetensors").overlay(head=2).data[0]
    shown = {value for row in drawn.z for value in row} - {None}
    assert len(shown) > 1 and shown <= set(by_position.transfer[0, :, 2].tolist())
    assert min(drawn.x) > 24 and min(drawn.y) > 16
    with pytest.raises(cm.CredmechError, match="head= is one of"):
        by_position.overlay()


def test_one_cache_holds_the_encoder_and_the_decoder(tmp_path):
    model, plain = shared("smolvlm"), reference.tiny("smolvlm")
    inner, kept = plain.hf.model, []
    modules = [inner.vision_model.encoder.layers[-1], inner.connector]
    margin(plain, PAGES[1], modules, lambda _, x: kept.append(x.flatten(0, 1).clone()))
    sites = ["vision.resid_post", "vision.hook_projected", "resid_post"]
    cm.cache(model, PAGES, sites, "image", layers=-1).save(tmp_path / "acts.safetensors")
    acts = cm.load_result(tmp_path / "acts.safetensors").where([False, True, True, False])
    close(acts["vision.resid_post", -1][0], kept[0])
    close(acts["vision.projected"][0], kept[1])
    decoder = plain.activations(PAGES[1], "resid_post", 3)[plain.image_positions(PAGES[1])]
    close(acts["resid_post", -1][0], decoder)
    with pytest.raises(cm.CredmechError, match="cannot share a store's rows"):
        cm.collect(model, PAGES, sites, at="image", out=tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_directions_and_saes_come_from_a_store_of_the_encoder(tmp_path):
    model, plain = shared("smolvlm"), reference.tiny("smolvlm")
    name, block = "vision.blocks.0.hook_resid_post", plain.hf.model.vision_model.encoder.layers[0]
    store = cm.collect(model, PAGES, "vision.resid_post", at="image", out=tmp_path / "store")
    close(store["vision.resid_post", -model.n_vision_layers], store[name])
    assert set(store.provenance()["token_id"]) == {-1}
    directions = cm.diff_of_means(store, store.where([True, False, False, False]))
    cm.save_directions(directions, tmp_path / "directions.safetensors")
    directions = cm.load_directions(tmp_path / "directions.safetensors")

    unit, level = directions[name].unit, store[name].mean(0) @ directions[name].unit
    expected = margin(
        plain, PAGES[0], [block], lambda _, x: x.add_((level - x @ unit)[..., None] * unit)
    )
    swept = cm.sweep_ablation(model, PAGES[0], CITIES, directions, "image", to=store)
    assert swept.table["score"][0] == pytest.approx(float(expected), abs=1e-4)
    close(
        cm.score(model, PAGES[0], CITIES, cm.ablate(directions[name], to=store, layers=[0]))[0],
        expected,
    )

    sae = cm.train_sae(store, name, k=4, expansion=2, steps=3)
    with torch.no_grad():
        expected = margin(plain, PAGES[0], [block], lambda _, x: x.copy_(sae(x)))
    close(cm.score(model, PAGES[0], CITIES, cm.splice(sae, "image"))[0], expected)
