"""Quantised layers. Apart from bitsandbytes', these are stand-ins with the packages' own marks."""

import sys
from functools import partial
from types import MethodType, SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations.finegrained_fp8 import FP8Linear

import credmech as cm
from credmech.model.hooks.precision import precision_of
from credmech.model.hooks.products import plain_weight
from credmech.model.hooks.quantized import Scale, activation_scale, decompress
from tests.support import TEXTS, close, fresh, taking

YES_NO = cm.LogitDiff("Yes", "No")
SOURCE = """
import torch

def forward(self, x):
    return torch.nn.functional.linear(x, self.weight, self.bias)

def forward_with_one_scale(self, x):
    step = x.abs().max() / 127
    return forward(self, (x / step).round() * step)

def hook(module, args):
    pass

class Layer(torch.nn.Linear):
    forward = forward

class Weight(torch.nn.Parameter):
    pass
"""


def code_in(module_name):
    namespace = {"__name__": module_name}
    exec(SOURCE, namespace)
    return SimpleNamespace(**namespace)


def last_layer(model):
    return model.anatomy.blocks[-1].mlp.up_proj


def scheme(strategy, dynamic=True):
    inputs = SimpleNamespace(strategy=strategy, dynamic=dynamic)
    return SimpleNamespace(input_activations=inputs, output_activations=None)


@pytest.mark.parametrize(
    "module_name",
    [
        "gptqmodel.nn_modules.qlinear.marlin_awq",
        "awq.modules.linear.gemm",
        "compressed_tensors.quantization.lifecycle.forward",
        "optimum.quanto.nn.qlinear",
        "hqq.core.quantize",
    ],
)
def test_a_quantisers_classes_forwards_and_hooks_keep_the_shortcuts(module_name):
    model, code = fresh("llama"), code_in(module_name)
    expected, mlp = cm.score(model, TEXTS, YES_NO, reuse=False), model.anatomy.blocks[-1].mlp
    mlp.up_proj.__class__ = code.Layer
    mlp.gate_proj.forward = MethodType(code.forward, mlp.gate_proj)
    mlp.down_proj.register_forward_pre_hook(code.hook)
    assert model.opaque() == []
    with taking(model, "batch"):
        close(cm.score(model, TEXTS, YES_NO), expected)


@pytest.mark.parametrize("module_name", ["awq.modules.fused.attn", "optimum.other", "hqq_mine"])
def test_their_neighbours_do_not(module_name):
    model = fresh("llama")
    last_layer(model).__class__ = code_in(module_name).Layer
    assert len(model.opaque()) == 1


def test_a_replaced_repr_is_no_code_of_a_pass():
    model = fresh("llama")
    last_layer(model).extra_repr = partial(code_in("torchao.quantization.quant_api").hook, 0, 0)
    assert model.opaque() == []


@pytest.mark.parametrize(("repository", "n_opaque"), [("on the Hub", 0), (None, 1)])
def test_only_a_kernel_from_the_hub_is_library_code(repository, n_opaque, monkeypatch):
    model, code = fresh("llama"), code_in("_activation_cuda_1a2b.layers")
    module = SimpleNamespace(__name__="_activation_cuda_1a2b")
    loaded = [SimpleNamespace(module=module, repo_info=repository)]
    monkeypatch.setitem(sys.modules, "kernels", SimpleNamespace(get_loaded_kernels=lambda: loaded))
    last_layer(model).forward = MethodType(code.forward, last_layer(model))
    assert len(model.opaque()) == n_opaque


@pytest.mark.parametrize("cause", ["one scale", "outlier columns"])
def test_in_16_bits_a_layer_that_looks_at_its_whole_pass_gets_one_sequence_at_a_time(cause):
    if cause == "one scale":
        model, code = fresh("llama", dtype="bfloat16"), code_in("compressed_tensors.quantization")
        layer = model.anatomy.blocks[0].mlp.up_proj
        layer.forward = MethodType(code.forward_with_one_scale, layer)
        layer.quantization_scheme = scheme("tensor")
    else:
        config = transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=2.0)
        model = fresh("llama", dtype="bfloat16", quantization_config=config)
    assert "quantised over the whole pass" in model.opaque()[0]
    alone = torch.cat([cm.score(model, [text], YES_NO, reuse=False) for text in TEXTS])
    close(cm.score(model, TEXTS, YES_NO), alone, 1e-5)
    assert (cm.measure(model, TEXTS, YES_NO)["noise_floor"] > 0).all()


@pytest.mark.parametrize(
    ("version", "settings", "expected"),
    [
        ("0.21.0", scheme("token"), Scale.TOKEN),
        ("0.20.0", scheme("token"), Scale.PASS),
        ("0.21.0", scheme("tensor"), Scale.PASS),
        ("0.20.0", scheme("tensor", dynamic=False), Scale.TOKEN),
        ("0.20.0", scheme("tensor_group", dynamic="local"), Scale.TOKEN),
        ("0.20.0", SimpleNamespace(input_activations=None, output_activations=None), None),
    ],
)
def test_the_schemes_of_compressed_tensors(version, settings, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, "compressed_tensors", SimpleNamespace(__version__=version))
    layer = nn.Linear(2, 2)
    layer.quantization_scheme = settings
    assert activation_scale(layer) is expected


@pytest.mark.parametrize(
    ("granularity", "static", "expected"),
    [
        (None, None, None),
        ("PerRow", None, Scale.TOKEN),
        ("PerTensor", None, Scale.PASS),
        ("PerTensor", torch.ones(1), Scale.TOKEN),
    ],
)
def test_the_weights_of_torchao(granularity, static, expected):
    layer = nn.Linear(2, 2)
    layer.weight = weight = code_in("torchao.quantization").Weight(layer.weight.data)
    weight.act_quant_kwargs = granularity and SimpleNamespace(
        granularity=type(granularity, (), {})()
    )
    weight.act_quant_scale = static
    assert activation_scale(layer) is expected


def test_quantised_layers_can_make_an_fp32_model_low_in_precision():
    def name(layer, dtype=torch.float32):
        return precision_of(layer, dtype, torch.device("cpu")).name

    hqq = nn.Module()  # It has no `weight`.
    hqq.compute_dtype = torch.float32
    assert name(hqq) == name(code_in("optimum.quanto.nn").Layer(2, 2)) == "float32"
    hqq.compute_dtype = torch.float16
    assert name(hqq) == "float16"
    assert name(code_in("gptqmodel.nn_modules.qlinear.torch_fused").Layer(2, 2)) == "bfloat16"
    assert name(FP8Linear(2, 2)) == "quantised activations"
    assert name(FP8Linear(2, 2), torch.bfloat16) == "bfloat16"


def test_a_compressed_checkpoint_is_unpacked_once():
    model, calls = nn.Linear(2, 2), []

    def unpack(module, args):
        calls.append(module)
        module.ct_decompress_hook.remove()

    model.ct_decompress_hook = model.register_forward_pre_hook(unpack)
    decompress(model)
    decompress(model)
    assert calls == [model]


def test_a_compressed_checkpoint_is_unpacked_before_the_first_probe():
    model = fresh("llama")
    layer, hf = last_layer(model), model.hf
    weight = layer._parameters.pop("weight")

    def unpack(module, args):
        layer.weight = weight
        module.ct_decompress_hook.remove()

    hf.ct_decompress_hook = hf.register_forward_pre_hook(unpack)
    assert cm.wrap(hf, model.tokenizer).opaque() == []


def test_a_gradient_that_compressed_tensors_would_cut_is_refused():
    model = fresh("llama")
    last_layer(model).quantization_scheme = scheme("token")
    with pytest.raises(cm.CredmechError, match="Gradients would be wrong"):
        cm.patch(model, TEXTS[0], TEXTS[2], YES_NO, method="gradient")


def test_a_weight_of_torchao_is_no_plain_matrix():
    layer = nn.Linear(2, 2)
    layer.weight = code_in("torchao.quantization").Weight(layer.weight.data)
    assert plain_weight(layer) is None
