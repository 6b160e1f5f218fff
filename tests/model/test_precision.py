"""cuDNN's switch for TF32. tests/test_cuda.py shows what it does to numbers."""

from contextlib import ExitStack

import pytest
import torch

import credmech as cm
from credmech.model.hooks import cudnn
from tests.support import fresh, ragged, shared

CONVOLUTIONS = torch.backends.cudnn.conv


@pytest.fixture(autouse=True)
def _with_cuda_and_then_back_to_torchs_default(monkeypatch):
    monkeypatch.setattr(cudnn, "_uses_cuda", lambda: True)
    yield
    CONVOLUTIONS.fp32_precision = "tf32"


@pytest.mark.parametrize("before", ["tf32", "ieee"])
def test_convolutions_may_not_take_tf32_during_a_call(before):
    model, seen = fresh("smolvlm"), set()
    CONVOLUTIONS.fp32_precision = before
    patches = next(each for each in model.hf.modules() if isinstance(each, torch.nn.Conv2d))
    patches.register_forward_pre_hook(lambda *_: seen.add(CONVOLUTIONS.fp32_precision))
    cm.score(model, ragged(model), cm.LogitDiff("Yes", "No"))
    model(ragged(model))
    assert seen == {"ieee"}
    assert CONVOLUTIONS.fp32_precision == before


def test_the_switch_is_put_back_when_the_last_of_two_models_is_done():
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(shared("llama").anatomy.locked())
        second.enter_context(shared("smolvlm").anatomy.locked())
        first.close()
        assert CONVOLUTIONS.fp32_precision == "ieee"
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32
