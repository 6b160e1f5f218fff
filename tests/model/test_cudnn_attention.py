"""cuDNN's attention is off in every pass, and torch's switches are the user's again afterwards."""

from contextlib import ExitStack

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

import credmech as cm
from tests.support import TEXTS, fresh, shared

CUDA, YES_NO = torch.backends.cuda, cm.LogitDiff("Yes", "No")
CUDNN, FLASH, EFFICIENT, MATH = ALL = (
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
)


def enabled():
    switches = [CUDA.cudnn_sdp_enabled, CUDA.flash_sdp_enabled]
    switches += [CUDA.mem_efficient_sdp_enabled, CUDA.math_sdp_enabled]
    return tuple(backend for backend, is_on in zip(ALL, switches, strict=True) if is_on())


@pytest.fixture
def seen(monkeypatch):
    """The backends that were enabled at each call of torch's attention."""
    backends = set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ == "scaled_dot_product_attention":
                backends.add(enabled())
            return function(*args, **kwargs or {})

    with Watch():
        yield backends


@pytest.mark.parametrize(
    ("before", "during"),
    [
        (ALL, (FLASH, EFFICIENT, MATH)),
        ((CUDNN,), (FLASH, EFFICIENT, MATH)),
        ((CUDNN, FLASH), (FLASH, MATH)),
        ((CUDNN, MATH), (MATH,)),
        ((FLASH,), (FLASH,)),
    ],
)
def test_no_pass_may_take_it_and_some_backend_is_left(seen, before, during):
    model = fresh("llama")
    seen.clear()
    with sdpa_kernel(list(before)):
        cm.score(model, TEXTS, YES_NO)
        cm.generate(model, TEXTS[0], max_new_tokens=2)
        model(TEXTS[0])
        with pytest.raises(ZeroDivisionError), model.anatomy.locked():
            raise ZeroDivisionError
        assert enabled() == before
    assert seen == {during}


def test_a_later_backward_pass_chooses_no_kernel_even_with_checkpointing(seen):
    model = fresh("llama")
    seen.clear()
    model.hf.gradient_checkpointing_enable()
    model.hf.train()
    vector = torch.zeros(model.d_model, requires_grad=True)
    edit = cm.transform("blocks.0.hook_resid_post", lambda h: h + vector)
    logits, calls = cm.logits(model, TEXTS, edit), []
    assert seen == {(FLASH, EFFICIENT, MATH)}
    model.anatomy.blocks[-1].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    logits.sum().backward()
    assert vector.grad.any() and not calls


def test_it_is_put_back_when_the_last_of_two_models_is_done():
    with sdpa_kernel(CUDNN):
        with ExitStack() as first, ExitStack() as second:
            first.enter_context(shared("llama").anatomy.locked())
            second.enter_context(shared("gpt2").anatomy.locked())
            first.close()
            assert enabled() == (FLASH, EFFICIENT, MATH)
        assert enabled() == (CUDNN,)
