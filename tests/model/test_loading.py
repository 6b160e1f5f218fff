import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import credmech as cm
from tests import reference
from tests.model.four_bit import cpu_with_bf16
from tests.reference import Plain, adding, picture
from tests.support import TEXTS, close, direction, fresh, ragged, shared
from tests.tiny import FAMILIES, checkpoint

YES_NO = cm.LogitDiff("Yes", "No")


def same_as_plain(model, plain, tolerance=1e-4):
    """Steer, patch and generate."""
    prompts, d = ragged(model), direction(model, 1)
    hooks = [("resid_post", 1, lambda h: adding(5 * d.unit.to(h))(h))]
    expected = [plain.margin(each, "Yes", "No", hooks).cpu() for each in prompts]
    close(cm.score(model, prompts, YES_NO, cm.steer(d, 5.0)), expected, tolerance)
    result = cm.patch(model, prompts[:2], prompts[1:], YES_NO)
    expected = [
        plain.patched(*prompts[:2], "Yes", "No", "resid_post", [n], -1, -1).cpu() for n in range(4)
    ]
    close(result.patched[0], expected, tolerance)
    reply = cm.replies(model, prompts[0], {0: cm.steer(d, 5.0)}, max_new_tokens=3)[0][0]
    assert reply.token_ids == plain.greedy(prompts[0], 3, hooks)


def test_a_model_left_in_training_mode_gives_the_same_and_stays_in_it():
    plain = reference.tiny("gpt2")
    hf = FAMILIES["gpt2"].model_class.from_pretrained(checkpoint("gpt2")).train()
    model = cm.wrap(hf, plain.tokenizer)
    same_as_plain(model, plain)
    close(model(TEXTS[0])[0].detach(), plain.logits(plain.inputs(TEXTS[0])))
    assert all(module.training for module in hf.modules())


def test_four_bit_weights():
    with cpu_with_bf16(False):
        model = fresh("qwen2_5_vl", load_in_4bit=True)
    assert model.anatomy.blocks[0].mlp.up_proj.weight.dtype == torch.uint8
    same_as_plain(model, Plain(model.hf, model.processor, FAMILIES["qwen2_5_vl"].blocks), 1e-3)
    assert cm.cache(model, ragged(model), "z")["z", 1].shape == (3, 4, 16)
    assert model.describe()["quantization"]["bnb_4bit_quant_type"] == "nf4"


def test_layers_and_head_on_another_device(tmp_path):
    places = {
        "model.embed_tokens": "cpu",
        "model.rotary_emb": "cpu",
        "model.norm": "cpu",
        "lm_head": "disk",
    }
    places |= {f"model.layers.{layer}": "disk" if layer % 2 else "cpu" for layer in range(4)}
    model = cm.load(checkpoint("olmo2"), device_map=places, offload_folder=tmp_path)
    assert model.anatomy.blocks[1].mlp.up_proj.weight.is_meta
    same_as_plain(model, reference.tiny("olmo2"))
    assert model.origin.matches(shared("olmo2").origin)
    assert model.describe()["weights"] == shared("olmo2").describe()["weights"]
    assert cm.check(model).ok


@pytest.mark.parametrize("name", ["llama", "gemma4", "granite"])
def test_low_precision_readouts_are_taken_in_fp32_with_the_models_cap_or_scale(name):
    model = fresh(name, dtype="bfloat16")
    head, config, states = model.hf.get_output_embeddings(), model.anatomy.config, []
    with (
        head.register_forward_pre_hook(lambda module, args: states.append(args[0])),
        torch.no_grad(),
    ):
        rounded = model.hf(**reference.tiny(name).inputs(TEXTS[0])).logits[0, -1, 7]
    logit = (
        states[0][0, -1].float()
        @ head.weight[7].detach().float()
        / getattr(config, "logits_scaling", 1)
    )
    if cap := getattr(config, "final_logit_softcapping", None):
        logit = cap * torch.tanh(logit / cap)
    close(cm.score(model, TEXTS[0], lambda logits: logits[:, 7])[0], logit, 1e-5)
    assert abs(logit - rounded) > 1e-5


@pytest.mark.parametrize("name", ["smolvlm", "gemma4", "qwen3_5"])
def test_in_low_precision_a_null_edit_changes_nothing_and_every_site_is_found(name):
    model = fresh(name, dtype="bfloat16")
    conditions = {"none": [], "null": [cm.steer(direction(model, 1), 0.0, "cue")]}
    scores = cm.sweep(model, ragged(model)[:1], YES_NO, conditions)
    close(scores["null"], scores["none"], 1e-5)
    assert model.anatomy.names() == shared(name).anatomy.names()


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl", "internvl3", "gemma4"])
def test_the_cheapest_image_settings_take_effect(name):
    page, settings = (
        cm.Prompt("Hi", picture(0, (1024, 768))),
        cm.cheapest_image_settings(checkpoint(name)),
    )
    cheap, own = (
        len(m.positions(page, "image"))
        for m in (fresh(name, processor_kwargs=settings), shared(name))
    )
    assert cheap < own if name in ("smolvlm", "internvl3") else cheap == own


@pytest.mark.parametrize(
    "size", [{"shortest_edge": 3136, "longest_edge": 12544}, {"longest_edge": 12544}]
)
def test_a_size_wins_over_the_checkpoints_own_limits_on_pixels(size, tmp_path):
    folder = shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path / "model")
    config = json.loads((folder / "processor_config.json").read_text())
    config["image_processor"] |= {"min_pixels": 3136, "max_pixels": 12845056}
    (folder / "processor_config.json").write_text(json.dumps(config))
    settings, page = {"size": dict(size)}, cm.Prompt("Hi", picture(0, (448, 448)))
    model = cm.load(folder, processor_kwargs=settings)
    images = model.processor.image_processor
    assert len(model.positions(page, "image")) == (112 // images.patch_size // 2) ** 2
    assert settings == {"size": size}


def test_the_description_changes_with_any_weight_or_setting():
    model = fresh("smolvlm")
    before = model.describe()
    assert json.loads(json.dumps(before)) == shared("smolvlm").describe()
    assert fresh("smolvlm", processor_kwargs={"do_image_splitting": False}).describe() != before
    pillow = fresh("qwen2_5_vl")
    pillow.processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
        checkpoint("qwen2_5_vl"), backend="pil"
    )
    assert pillow.describe().keys() - shared("qwen2_5_vl").describe().keys() == {"image_backend"}
    model.anatomy.blocks[2].mlp.up_proj.weight.data[17, 23] += 1e-3
    assert model.describe()["weights"] != before["weights"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"processor_kwargs": {"do_image_spliting": False}}, "no setting 'do_image_spliting'"),
        ({"load_in_4bit": "False"}, "True or False"),
        ({"template_kwargs": {"effort": "low"}}, "no variable 'effort'"),
        ({"dtype": "float99"}, "not a dtype"),
        ({"parts": cm.Parts(blocks="model.nothing")}, "names no module"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(options, message):
    with pytest.raises(cm.CredmechError, match=message):
        fresh("smolvlm", **options)


def test_checkpoints_that_cannot_give_right_numbers_are_refused(tmp_path):
    with pytest.raises(cm.CredmechError, match="Cannot load the model"):
        cm.load(tmp_path / "nothing")
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "InternVL3-2B")
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(cm.CredmechError, match="lacks 1 weights"):
        cm.load(folder)
    (folder / "config.json").write_text('{"model_type": "internvl_chat"}')
    with pytest.raises(cm.CredmechError, match="OpenGVLab/InternVL3-2B-hf"):
        cm.load(folder)


@pytest.mark.slow
def test_the_primitives_need_neither_transformer_lens_nor_sae_lens():
    script = f"""
import sys
sys.modules["transformer_lens"] = sys.modules["sae_lens"] = None
import credmech as cm
model, readout = cm.load({str(checkpoint("gpt2"))!r}), cm.LogitDiff("Yes", "No")
cm.score(model, "a", readout), cm.cache(model, "a"), cm.generate(model, "a")
print(len(cm.patch(model, "a b", "c d", readout).transfer), len(model.run_with_cache("a")[1]))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["4", "49"]
