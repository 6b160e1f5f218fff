import pytest
import torch

from credmech.model.hooks import products
from credmech.sae.training import selection

BATCH, D_IN, D_SAE, K = 128, 256, 4096, 32


@pytest.fixture
def problem():
    """Rows of very different lengths with a few large dimensions, and uneven latents."""
    torch.manual_seed(0)
    x = torch.randn(BATCH, D_IN) * torch.where(torch.arange(D_IN) < 3, 8.0, 1.0)
    x[:4] *= torch.tensor([300, 50, 0.01, 0])[:, None]
    W = torch.randn(D_SAE, D_IN) * (0.2 + torch.rand(D_SAE, 1)) / D_IN**0.5
    W[0] = 0
    return x, W, torch.randn(D_SAE) - 5


def test_the_screen_gives_exact_values_and_nearly_always_the_exact_latents(problem):
    x, W, bias = problem
    values, indices = selection.top_latents(x, W, bias, K, torch.empty(BATCH, D_SAE))
    dense = x.double() @ W.double().T + bias
    best = dense.topk(K)
    torch.testing.assert_close(values, dense.gather(1, indices).float(), atol=1e-3, rtol=1e-5)
    assert all(len(set(row)) == K for row in indices.tolist())
    is_found = (best.indices[:, :, None] == indices[:, None]).any(2)
    assert is_found.double().mean() > 0.998 and is_found[:, : K // 2].all()


def is_dense(x, W, bias):
    """Whether `top_latents` left the plain product in its scratch space, and chose from that."""
    scratch, dense = torch.empty(BATCH, D_SAE), torch.addmm(bias, x, W.T)
    values, _ = selection.top_latents(x, W, bias, K, scratch)
    return torch.equal(scratch, dense) and torch.equal(values, dense.topk(K, sorted=False).values)


def test_torchs_switch_turns_the_screen_off(problem, monkeypatch):
    monkeypatch.setattr(products, "_is_amd_with_avx512", lambda: False)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    assert is_dense(*problem) != products._has_int8()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert is_dense(*problem)


@pytest.mark.parametrize("was_tried", [False, True])
@pytest.mark.parametrize("name", ["qlinear_prepack", "qlinear_pointwise"])
def test_with_a_failing_operator_the_product_is_dense(problem, monkeypatch, name, was_tried):
    monkeypatch.setattr(products, "_is_amd_with_avx512", lambda: False)
    trial = (lambda: True) if was_tried else products._has_int8.__wrapped__
    monkeypatch.setattr(products, "_has_int8", trial)
    monkeypatch.setattr(torch.ops.onednn, name, lambda other_signature: None)
    assert is_dense(*problem)
