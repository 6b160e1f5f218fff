"""Products by oneDNN, taken here on any CPU and for a tiny model's layers."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import credmech as cm
from credmech.model.hooks import products
from tests.support import close, fresh, plain_of, ragged, shared, spare_every_token

YES = cm.LogitDiff("Yes", "No")


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.weights = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "_linear_pointwise" in str(function):
            self.weights.add(args[1].data_ptr())
        return function(*args, **(kwargs or {}))

    def saw(self, module):
        return any(weight.data_ptr() in self.weights for weight in module.parameters())


@pytest.fixture(autouse=True)
def _everywhere(monkeypatch):
    monkeypatch.setattr(products, "_is_amd_with_avx512", lambda: True)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    monkeypatch.setattr(products, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(products, "_LEAST_ROWS", 1)
    spare_every_token(monkeypatch)


@pytest.mark.parametrize("name", ["gpt2", "olmo2", "smolvlm", "qwen2_5_vl"])
def test_scores_are_those_of_plain_transformers_and_the_model_is_left_as_it_was(name):
    model = shared(name)
    prompts, anatomy = ragged(model), model.anatomy
    with Counting() as taken:
        scores = cm.sweep(model, prompts, YES, {0: []})[0]
    close(scores, [plain_of(model, name).margin(each, "Yes", "No") for each in prompts])
    assert all(map(taken.saw, [*anatomy.blocks, *anatomy.vision_blocks, anatomy.head]))
    assert not any("forward" in vars(module) for module in model.hf.modules())


def test_gradients_are_those_of_torchs_own_kernel(monkeypatch):
    def gradient():
        model, vector = shared("gpt2"), torch.zeros(64, requires_grad=True)
        edit = cm.transform("blocks.1.hook_resid_pre", lambda h: h + vector, at="all")
        cm.logits(model, ragged(model), edit)[:, 7].sum().backward()
        return vector.grad

    found = gradient()
    monkeypatch.setattr(products, "_is_amd_with_avx512", lambda: False)
    assert found.abs().max() > 0.01
    close(found, gradient())


@pytest.mark.parametrize("was_tried", [False, True])
@pytest.mark.parametrize("error", [AttributeError, RuntimeError])
def test_a_renamed_or_failing_operator_means_the_plain_product(monkeypatch, error, was_tried):
    def fail(*arguments):
        raise error("_linear_pointwise")

    trial = (lambda: True) if was_tried else products._keeps_fp32.__wrapped__
    monkeypatch.setattr(products, "_keeps_fp32", trial)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", fail)
    model = shared("gpt2")
    expected = [plain_of(model, "gpt2").margin(each, "Yes", "No") for each in ragged(model)]
    close(cm.score(model, ragged(model), YES), expected)


def test_views_of_larger_tensors_are_read_by_their_strides():
    state, weight, bias = (
        torch.randn(6, 16)[:, ::2],
        torch.randn(8, 10).T[::2],
        torch.randn(10)[::2],
    )
    close(products.onednn_linear(state, weight, bias), functional.linear(state, weight, bias))


@pytest.mark.parametrize("where", ["module", "class", "function"])
def test_a_users_own_product_is_not_passed_by(where, monkeypatch):
    model = fresh("llama")
    prompts, linear = ragged(model), functional.linear
    before = cm.score(model, prompts, YES)
    layer = model.anatomy.blocks[0].mlp.down_proj

    def doubled(state, weight, bias=None):
        return linear(state, weight, bias) * (2 if weight is layer.weight else 1)

    if where == "module":
        layer.forward = lambda state: doubled(state, layer.weight)
    elif where == "class":
        monkeypatch.setattr(nn.Linear, "forward", lambda m, x: doubled(x, m.weight, m.bias))
    else:
        monkeypatch.setattr(functional, "linear", doubled)
    after = cm.score(model, prompts, YES)
    close(after, [plain_of(model, "llama").margin(each, "Yes", "No") for each in prompts])
    assert (after - before).abs().max() > 0.01


def test_it_is_not_taken_in_low_precision_or_with_torchs_switch_off(monkeypatch):
    model, half = fresh("llama"), fresh("llama", dtype="bfloat16")
    with Counting() as taken:
        cm.score(half, ragged(half), YES)
        with torch.autocast("cpu"):
            cm.score(model, ragged(model), YES)
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        cm.score(model, ragged(model), YES)
    assert not taken.saw(model.anatomy.blocks) and not taken.saw(half.hf)
