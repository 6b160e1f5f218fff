"""A 4-bit layer that computes in bf16 inside an fp32 model."""

import pytest
import torch
import transformers

import credmech as cm
from tests.model.four_bit import cpu_with_bf16
from tests.reference import Plain
from tests.support import TEXTS, close, fresh, steering, taking
from tests.tiny import FAMILIES

YES_NO = cm.LogitDiff("Yes", "No")


@pytest.fixture(scope="module")
def exact():
    with cpu_with_bf16(False):
        return fresh("llama", load_in_4bit=True)


@pytest.fixture(scope="module")
def rounded():
    with cpu_with_bf16():
        yield fresh("llama", load_in_4bit=True)


def test_the_precision_is_what_the_layers_compute_in(exact, rounded):
    assert exact.dtype == rounded.dtype == torch.float32
    assert not exact.in_low_precision and rounded.in_low_precision
    assert rounded.describe()["computes_in"] == "bfloat16"


def test_it_keeps_its_shortcuts_and_its_noise_floor_covers_the_distance_from_fp32(exact, rounded):
    with taking(rounded, "batch", "kv_cache"):
        cm.generate(rounded, TEXTS, max_new_tokens=4)
        scores = cm.sweep(rounded, TEXTS, YES_NO, steering(exact, "last"))
    truth = cm.sweep(exact, TEXTS, YES_NO, steering(exact, "last"))
    plain = Plain(exact.hf, exact.tokenizer, FAMILIES["llama"].blocks)
    close(truth["none"], [plain.margin(text, "Yes", "No") for text in TEXTS])
    errors = (scores.values - truth.values).mean(1)
    assert truth.noise_floor is None and 0 < errors.max() - errors.min() < 2 * scores.noise_floor


def test_heads_add_up_also_where_only_some_layers_compute_in_bf16(rounded):
    skipped = ["lm_head", "model.layers.0"]
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skipped)
    for model in (rounded, fresh("llama", quantization_config=config)):
        outputs, projection = [], model.hf.model.layers[1].self_attn.o_proj
        with projection.register_forward_hook(lambda _, __, output, to=outputs: to.append(output)):
            model.hf(**model.tokenizer(TEXTS[0], return_tensors="pt"))
        total = cm.cache(model, TEXTS[0], "result", "all", layers=1)["result", 1][0].sum(1)
        assert (total - outputs[0][0]).norm() < 0.02 * total.norm()


def test_gradients_are_refused_where_the_kernel_passes_none_on(exact, rounded):
    vector = torch.zeros(exact.d_model, requires_grad=True)
    edit = cm.transform("blocks.1.hook_resid_pre", lambda h: h + vector)
    assert cm.logits(exact, TEXTS[0], edit).requires_grad
    with pytest.raises(cm.CredmechError, match="Gradients would be wrong"):
        cm.logits(rounded, TEXTS[0], edit)
