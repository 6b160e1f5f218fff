"""PEFT adapters load, and are part of what a model is."""

import bitsandbytes
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import credmech as cm
from tests.model.four_bit import cpu_with_bf16
from tests.reference import Plain, picture
from tests.reference_inside import Inside
from tests.support import TEXTS, close, fresh, prompt, shared
from tests.tiny import FAMILIES, checkpoint

YES_NO = cm.LogitDiff("Yes", "No")


def lora(**options):
    return peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | options)


def adapted(name, config, hf=None):
    torch.manual_seed(0)
    hf = hf or FAMILIES[name].model_class.from_pretrained(checkpoint(name))
    return peft.get_peft_model(hf, config).eval()


def margin(tuned, processor, name, each):
    plain = Plain(tuned, processor, f"base_model.model.{FAMILIES[name].blocks}", name)
    return plain.margin(each, "Yes", "No")


@pytest.mark.parametrize("name", ["llama", "smolvlm"])
def test_an_adapters_folder_loads_on_its_base(name, tmp_path):
    tuned, base = adapted(name, lora()), shared(name)
    tuned.save_pretrained(tmp_path)
    each = cm.Prompt(TEXTS[0], picture(0) if base.sees_images else None)
    model = cm.load(tmp_path, device="cpu")
    expected = margin(tuned, base.processor, name, each)
    close(cm.score(model, each, YES_NO)[0], expected)
    assert abs(cm.score(base, each, YES_NO)[0] - expected) > 0.01
    assert model.describe() == cm.load(f"{tmp_path}/", device="cpu").describe()
    assert cm.cheapest_image_settings(tmp_path) == cm.cheapest_image_settings(checkpoint(name))


def with_plain_weights(name, four_bit, config):
    """A model that is quantized, adapted or both, and plain transformers with the same weights."""
    with cpu_with_bf16(False):
        model, family = fresh(name, load_in_4bit=four_bit, dtype="float32"), FAMILIES[name]
    hf = family.model_class.from_pretrained(checkpoint(name), attn_implementation="eager")
    for path, module in model.hf.named_modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            weight = module.weight
            found = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
            hf.get_submodule(path).weight.data = found.float()
    if config:
        tuned, twin = adapted(name, config(), model.hf), adapted(name, config(), hf)
        peft.set_peft_model_state_dict(twin, peft.get_peft_model_state_dict(tuned))
        model, hf = cm.wrap(tuned, model.processor), twin.merge_and_unload()
    return model, Inside(hf, model.processor, family.blocks, name)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("name", "four_bit", "config"),
    [
        ("gpt2", False, lora),
        ("smolvlm", False, lora),
        ("qwen2_5_vl", True, None),
        ("llama", True, lora),
    ],
)
def test_the_sites_inside_a_block_hold_its_adapters_and_four_bit_weights(name, four_bit, config):
    model, plain = with_plain_weights(name, four_bit, config)
    each, kinds = prompt(model, TEXTS[2], picture(0)), ["q", "k", "v", "pattern", "result", "post"]
    for prefix in ["", "vision."][: 1 + model.sees_images]:
        sites = [cm.Site(prefix + kind, 1) for kind in kinds]
        found, base = (cm.cache(m, each, sites, at="all") for m in (model, shared(name)))
        expected = plain.read(each, [(site.kind, site.layer) for site in sites])
        edits = {s: cm.transform(s.name, lambda h: h.square()) for s in sites}
        scores = cm.sweep(model, each, YES_NO, {"none": [], **edits})
        for site in sites:
            close(found[site][0], expected[site.kind, site.layer], 1e-3)
            assert (found[site][0] - base[site][0]).abs().max() > 3e-3
            hooks = [(site.kind, site.layer, lambda h, *_: h.square_())]
            close(scores[site][0], plain.margin(each, "Yes", "No", hooks), 1e-3)
            assert abs(scores[site] - scores["none"]) > 3e-3


def test_an_adapter_brings_the_tokens_that_it_added(tmp_path):
    base = fresh("llama")
    base.tokenizer.add_tokens(["Zorp"])
    base.hf.resize_token_embeddings(len(base.tokenizer), pad_to_multiple_of=8)
    tuned = adapted("llama", lora(), base.hf)
    tuned.save_pretrained(tmp_path, save_embedding_layers=True)
    base.tokenizer.save_pretrained(tmp_path)
    expected = margin(tuned, base.tokenizer, "llama", "Is it Zorp")
    close(cm.score(cm.load(tmp_path, device="cpu"), "Is it Zorp", YES_NO)[0], expected)


def test_an_adapter_that_lacks_weights_or_is_pickled_is_refused(tmp_path):
    tuned = adapted("llama", lora())
    tuned.save_pretrained(tmp_path / "part")
    weights = load_file(tmp_path / "part" / "adapter_model.safetensors")
    weights.popitem()
    save_file(weights, tmp_path / "part" / "adapter_model.safetensors")
    with pytest.raises(cm.CredmechError, match=r"does not fit.*missing adapter keys"):
        cm.load(tmp_path / "part")
    tuned.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    with pytest.raises(cm.CredmechError, match="use_safetensors=False"):
        cm.load(tmp_path / "pickled")


def test_the_description_follows_which_adapter_acts_and_how_strongly():
    tuned = adapted("llama", lora())
    tuned.add_adapter("other", lora())
    model = cm.wrap(tuned, shared("llama").tokenizer)
    found = [model.describe()]
    with tuned.disable_adapter():
        found.append(model.describe())
    with peft.helpers.rescale_adapter_scale(tuned, 0.5):
        found.append(model.describe())
    assert model.describe() == found[0]
    tuned.set_adapter("other")
    found.append(model.describe())
    assert len(set(map(str, found))) == 4
    active = [each["adapters"]["active"] for each in found]
    assert active == [["default"], [], ["default"], ["other"]]
    assert "adapters" not in shared("llama").describe()


def test_an_adapter_that_transformers_holds_is_described_too():
    model = fresh("llama")
    model.hf.add_adapter(lora())
    on = model.describe()
    model.hf.disable_adapters()
    assert model.describe() != on


@pytest.mark.parametrize(
    "options",
    [
        {"r": 256},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "gate_proj"]},
        {"trainable_token_indices": [0]},
    ],
)
def test_an_adapted_model_has_the_origin_of_its_base(options):
    tuned = adapted("llama", lora(**options))
    for weight in tuned.parameters():
        weight.data += weight.requires_grad
    assert cm.wrap(tuned, shared("llama").tokenizer).origin == shared("llama").origin


def test_a_merged_adapter_makes_another_model():
    merged = adapted("llama", lora()).merge_and_unload()
    assert not cm.wrap(merged, shared("llama").tokenizer).origin.matches(shared("llama").origin)


@pytest.mark.parametrize(
    "kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig, peft.PromptEncoderConfig]
)
def test_an_adapter_with_virtual_tokens_is_refused(kind, tmp_path):
    tuned = adapted("llama", kind(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.raises(cm.CredmechError, match="virtual tokens"):
        cm.wrap(tuned, shared("llama").tokenizer)
    tuned.save_pretrained(tmp_path)
    with pytest.raises(cm.CredmechError, match="virtual tokens"):
        cm.load(tmp_path)


def test_an_activated_lora_is_refused():
    tuned = adapted("llama", lora(task_type="CAUSAL_LM", alora_invocation_tokens=[5]))
    with pytest.raises(cm.CredmechError, match="activated LoRA"):
        cm.wrap(tuned, shared("llama").tokenizer)


def test_an_adapter_is_not_loaded_by_a_peft_that_would_miss_absent_weights(tmp_path, monkeypatch):
    (tmp_path / "adapter_config.json").write_text("{}")
    monkeypatch.setattr("credmech.model.adapters.is_peft_greater_or_equal", lambda version: False)
    with pytest.raises(cm.CredmechError, match=r"peft>=0\.22"):
        cm.load(tmp_path)
