"""`ablate(everywhere=True)` and saved checkpoints, against torch hooks on the original model."""

import json
from dataclasses import replace

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import credmech as cm
from credmech.edits import ops
from credmech.exporting import checkpoint as exporting
from credmech.exporting.folding import EditedWeights
from tests.reference import LLAMA, NORMED, Plain, adding, picture, removing, tiny
from tests.support import TEXTS, close, direction, fresh, prompt, shared
from tests.tiny import FAMILIES, UNSEEN, Family
from tests.tiny.build import WIDTH, decoder, write_checkpoint

EVERY_FAMILY = FAMILIES | UNSEEN
REFUSED = dict.fromkeys(["olmo2", "olmo3", "gemma3", "gemma4"], "a norm follows the branch") | {
    "bloom": "follows the embeddings"
}
BRANCHES = {
    "gpt2": ["attn", "mlp"],
    "gpt_neox": ["attention", "mlp"],
    "opt": ["self_attn", "fc2"],
    "bloom": ["self_attention.dense", "mlp.dense_4h_to_h"],
    "lfm2": ["self_attn", "conv", "feed_forward"],
    "qwen3_5": ["self_attn", "linear_attn", "mlp"],
    "gemma4": [NORMED["attn_out"], NORMED["mlp_out"], "post_per_layer_input_norm"],
} | dict.fromkeys(["olmo2", "olmo3", "gemma3"], [NORMED["attn_out"], NORMED["mlp_out"]])
MIXTURES = {
    "mixtral": (hf.MixtralConfig, {"num_local_experts": 4, "intermediate_size": WIDTH}),
    "qwen2_moe": (
        hf.Qwen2MoeConfig,
        {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": WIDTH},
    ),
}


def hooked_everywhere(plain, inputs, vectors):
    """Logits with the vectors' span removed from every block's input and every branch's output."""
    basis = torch.linalg.qr(torch.stack(vectors).T).Q

    def remove(h):
        return h - h @ basis @ basis.T

    def after(module, args, out):
        return (remove(out[0]), *out[1:]) if isinstance(out, tuple) else remove(out)

    names = BRANCHES.get(plain.family, [LLAMA["attn_out"], LLAMA["mlp_out"]])
    modules = [m for block in plain.blocks for path, m in block.named_modules() if path in names]
    handles = [module.register_forward_hook(after) for module in modules]
    for block in plain.blocks:
        handles.append(block.register_forward_pre_hook(lambda _, a: (remove(a[0]), *a[1:])))
    try:
        return plain.logits(inputs)
    finally:
        for handle in handles:
            handle.remove()


def saved_logits(name, folder, asked):
    """From the folder alone, with its own processor."""
    family = EVERY_FAMILY[name]
    loaded = (each.from_pretrained(folder) for each in (family.model_class, family.processor_class))
    saved = Plain(*loaded, family.blocks, name)
    return saved.logits(saved.inputs(asked))


def config_in(folder):
    return json.loads((folder / "config.json").read_text("utf-8"))


def everywhere(model, seed=0):
    return cm.ablate(direction(model, 1, seed), everywhere=True)


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_ablations_everywhere_equal_hooks_at_run_time_and_when_saved(name, tmp_path):
    model, plain = shared(name), tiny(name)
    asked, edits = prompt(model, TEXTS[2], picture(0)), [everywhere(model), everywhere(model, 1)]
    vectors = [direction(model, 1, seed).vector for seed in (0, 1)]
    expected = hooked_everywhere(plain, plain.inputs(asked), vectors)

    close(cm.score(model, [asked], lambda logits: logits[:, 5], edits), expected[-1:, 5])
    if name in REFUSED:
        with pytest.raises(cm.CredmechError, match=f"{REFUSED[name]}.*load_edits"):
            cm.save_model(model, edits, tmp_path / "new")
        assert not any(tmp_path.iterdir())
    else:
        close(saved_logits(name, cm.save_model(model, edits, tmp_path), asked), expected)


@pytest.mark.parametrize("kind", MIXTURES)
def test_fused_and_shared_experts_are_ablated_and_keep_their_names(kind, tmp_path):
    config_class, fields = MIXTURES[kind]
    tokenizer = tiny("llama").tokenizer
    config = config_class(**decoder(tokenizer, num_experts_per_tok=2, **fields))
    write_checkpoint(Family(kind, False, "", lambda: (config, tokenizer)), tmp_path / "base")
    model = cm.load(tmp_path / "base", device="cpu")
    plain = Plain(model.hf, tokenizer, "model.layers")

    folder = cm.save_model(model, everywhere(model), tmp_path / "new")
    expected = hooked_everywhere(plain, plain.inputs(TEXTS[0]), [direction(model, 1).vector])
    close(saved_logits("llama", folder, TEXTS[0]), expected)
    before, after = (load_file(f / "model.safetensors") for f in (tmp_path / "base", folder))
    assert before.keys() == after.keys()
    with pytest.raises(cm.CredmechError, match="bias"):
        cm.save_model(model, cm.steer(direction(model, 1), 2.0), folder)


def test_everywhere_is_part_of_an_edits_content_and_fits_few_other_arguments():
    first = direction(shared("llama"), 0, kind="resid_pre")
    assert cm.ablate(first, everywhere=True) != cm.ablate(first)
    assert "everywhere" in repr(cm.ablate(first, everywhere=True))
    for name, value in {"layers": "all", "heads": [0], "to": first.vector}.items():
        with pytest.raises(cm.CredmechError, match=f"takes no {name}="):
            cm.ablate(first, everywhere=True, **{name: value})
    for site in ("blocks.0.attn.hook_z", "vision.blocks.0.hook_resid_post"):
        with pytest.raises(cm.CredmechError, match="decoder's residual stream"):
            cm.ablate(cm.Direction(site, first.vector), everywhere=True)


@pytest.mark.parametrize("name", ["llama", "gpt2", "smolvlm", "gpt_oss"])
def test_steering_goes_into_biases_beside_other_edits(name, tmp_path):
    model, plain = shared(name), tiny(name)
    asked = prompt(model, TEXTS[2], picture(0))
    places = [("attn_out", 0), ("resid_mid", 1), ("resid_post", 1), ("resid_pre", 3)]
    places += [] if model.sees_images else [("resid_pre", 0)]
    steps = [direction(model, layer, seed, kind) for seed, (kind, layer) in enumerate(places)]
    removed = direction(model, 1, 9, "mlp_out")

    edits = [cm.steer(step, 3.0) for step in steps] + [cm.ablate(removed)]
    hooks = [("mlp_out", 1, removing(removed.vector))]
    hooks += [(*place, adding(3 * step.unit)) for place, step in zip(places, steps, strict=True)]
    folder = cm.save_model(model, edits, tmp_path)
    close(saved_logits(name, folder, asked), plain.logits(plain.inputs(asked), hooks))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_heads_neurons_and_other_affine_edits_are_saved(name, tmp_path):
    model, plain = shared(name), tiny(name)
    read, write, mean = torch.randn(3, 2, WIDTH, generator=torch.Generator().manual_seed(0)) / 8
    low_rank = replace(
        cm.zero("blocks.1.hook_attn_out"), ops=(ops.LowRank(read, torch.ones(2), write),)
    )
    edits = [
        cm.zero("z", layers=[1], heads=[2]),
        cm.replace("blocks.2.attn.hook_z", mean[0].view(4, 16), heads=[0]),
        cm.zero("post", layers=[3], neurons=[0, 7]),
        low_rank,
    ]
    hooks = [
        ("z", 1, lambda h: h[:, 32:48].zero_()),
        ("z", 2, lambda h: h[:, :16].copy_(mean[0, :16])),
        ("attn_out", 1, lambda h: h.add_((h @ read.T + 1) @ write)),
    ]
    down = plain.blocks[3].get_submodule("mlp.c_proj" if name == "gpt2" else "mlp.down_proj")
    with down.register_forward_pre_hook(lambda _, a: a[0].index_fill(-1, torch.tensor([0, 7]), 0)):
        expected = plain.logits(plain.inputs(TEXTS[0]), hooks)

    close(saved_logits(name, cm.save_model(model, edits, tmp_path), TEXTS[0]), expected)
    assert config_in(tmp_path)["tie_word_embeddings"] == (name == "gpt2")


def test_embeddings_are_untied_and_the_model_stays_as_it_was(tmp_path):
    model = fresh("gpt2")
    model.hf.train().generation_config.max_new_tokens = 7
    before = model.describe(), model.hf.config.to_dict()

    with torch.inference_mode():
        cm.save_model(model, everywhere(model), tmp_path)
    assert (model.describe(), model.hf.config.to_dict()) == before
    assert model.hf.lm_head.weight is model.hf.transformer.wte.weight and model.hf.training
    assert config_in(tmp_path)["tie_word_embeddings"] is False
    assert load_file(tmp_path / "model.safetensors")["lm_head.weight"].equal(
        model.hf.lm_head.weight
    )
    assert hf.GenerationConfig.from_pretrained(tmp_path).max_new_tokens == 7


@pytest.mark.parametrize("name", ["gpt2", "smolvlm"])
def test_in_bf16_one_missed_tensor_is_caught_and_nothing_is_left(name, tmp_path, monkeypatch):
    model, fold = fresh(name, dtype=torch.bfloat16), EditedWeights.fold
    folder = cm.save_model(model, everywhere(model), tmp_path / "good")
    assert {t.dtype for t in load_file(folder / "model.safetensors").values()} == {torch.bfloat16}

    for missed in {
        "gpt2": ["wpe.weight", "3.mlp.c_proj.weight", "2.attn.c_proj.weight"],
        "smolvlm": ["modality_projection.proj.weight", "3.self_attn.o_proj.weight"],
    }[name]:

        def fold_but_one(self, whole, missed=missed):
            kept = [writer for writer in whole.writers if not writer.name.endswith(missed)]
            fold(self, replace(whole, writers=kept))

        monkeypatch.setattr(EditedWeights, "fold", fold_but_one)
        with pytest.raises(cm.CredmechError, match="does not make the edit at"):
            cm.save_model(model, everywhere(model), tmp_path / "bad")
        assert not (tmp_path / "bad").exists()


def test_what_weights_cannot_hold_is_refused_with_the_reason(tmp_path):
    model = shared("llama")
    d = direction(model, 1)
    gate = cm.Probe(d.site, d.vector, 0.0).above(0.5)
    for reason, edit in [
        ("named positions", cm.steer(d, 1.0, "last")),
        ("named positions", cm.ablate(d, "generated", everywhere=True)),
        ("gate", cm.steer(d, 1.0, when=gate)),
        ("a function", cm.transform(d.site, torch.neg)),
        ("not one affine map", cm.steer(d, 1.0, relative=True)),
        ("not one affine map", cm.add_noise("blocks.1.hook_mlp_out")),
        ("everywhere=True", cm.ablate(d, layers="all")),
        ("writes edits at z", cm.zero("blocks.1.attn.hook_q")),
        ("decoder's blocks", cm.zero("hook_embed")),
    ]:
        with pytest.raises(cm.CredmechError, match=f"{reason}.*cm.save_edits.*cm.load_edits"):
            cm.save_model(model, edit, tmp_path / "new")
    with pytest.raises(cm.CredmechError, match="has no bias"):
        cm.save_model(shared("phi3"), cm.steer(d, 1.0), tmp_path / "new")
    assert not any(tmp_path.iterdir())


def test_a_model_that_is_more_than_plain_weights_is_refused(tmp_path):
    model = fresh("llama")
    edit = everywhere(model)
    with model.hooks([("hook_embed", lambda h, hook: h)]):
        pytest.raises(cm.CredmechError, cm.save_model, model, edit, tmp_path).match("runs code")
    adapted = peft.get_peft_model(model.hf, peft.LoraConfig(target_modules=["o_proj"]))
    with pytest.raises(cm.CredmechError, match="merge_and_unload"):
        cm.save_model(cm.wrap(adapted, model.processor), edit, tmp_path)
    merged = cm.wrap(adapted.merge_and_unload(), model.processor)
    cm.save_model(merged, edit, tmp_path)
    assert not list(tmp_path.glob("adapter*"))
    merged.hf.config.quantization_config = {"quant_method": "fp8"}
    with pytest.raises(cm.CredmechError, match="quantised"):
        cm.save_model(merged, edit, tmp_path)


def test_only_a_folder_of_its_own_is_overwritten_and_old_shards_go(tmp_path, monkeypatch):
    model, own = shared("llama"), tmp_path / "own"
    (tmp_path / "notes.txt").write_text("mine", "utf-8")
    for foreign in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(cm.CredmechError, match="not written by save_model"):
            cm.save_model(model, [], foreign)

    with monkeypatch.context() as patch:
        patch.setattr(exporting, "_SHARD_SIZE", "200KB")
        assert len(list(cm.save_model(model, everywhere(model), own).glob("model*"))) > 2
    (own / "README.md").write_text("mine", "utf-8")
    cm.save_model(model, [], own)
    assert [path.name for path in own.glob("model*")] == ["model.safetensors"]
    assert (own / "README.md").exists()

    (own / "config.json").write_text("{}", "utf-8")
    with pytest.raises(cm.CredmechError, match="changed since"):
        cm.save_model(model, [], own)


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_config.json", "config.json"])
def test_a_folder_whose_checkpoint_was_changed_is_left_as_it_is(name, tmp_path):
    model, edit = shared("gpt2"), cm.zero("z", layers=[1], heads=[0])
    folder = cm.save_model(model, edit, tmp_path / "saved")
    (folder / name).write_text("mine")
    with pytest.raises(cm.CredmechError, match=f"{name} was not written by save_model"):
        cm.save_model(model, edit, folder)
    assert (folder / name).read_text() == "mine"
