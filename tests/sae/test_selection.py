import pytest
import torch

from credmech.sae import selection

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
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    assert selection._screens(x, D_SAE, 48) == is_x86
    values, indices = selection.top_latents(x, W, bias, K, torch.empty(BATCH, D_SAE))
    dense = x.double() @ W.double().T + bias
    best = dense.topk(K)
    torch.testing.assert_close(values, dense.gather(1, indices).float(), atol=1e-3, rtol=1e-5)
    assert all(len(set(row)) == K for row in indices.tolist())
    is_found = (best.indices[:, :, None] == indices[:, None]).any(2)
    assert is_found.double().mean() > 0.998 and is_found[:, : K // 2].all()


def test_without_torchs_integer_operators_the_product_is_dense(problem, monkeypatch):
    def missing(*arguments):
        raise AttributeError

    monkeypatch.setattr(selection, "_rough_product", missing)
    monkeypatch.setattr(
        selection, "_has_integer_product", selection._has_integer_product.__wrapped__
    )
    x, W, bias = problem
    _, indices = selection.top_latents(x, W, bias, K, torch.empty(BATCH, D_SAE))
    expected = torch.addmm(bias, x, W.T).topk(K).indices
    assert (indices.sort().values == expected.sort().values).double().mean() > 0.999
