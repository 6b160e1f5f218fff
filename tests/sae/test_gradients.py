import pytest
import torch
from torch.nn.functional import normalize

from credmech.sae.training import trainer as trainer_module
from credmech.sae.training.gradients import SAEWeights, gradients
from credmech.sae.training.trainer import ENCODER_RATE, Trainer

D_IN, D_SAE, BATCH = 12, 50, 17
cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def problem(dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    shapes = [(D_SAE, D_IN), (D_SAE, D_IN), (D_SAE,), (D_IN,), (BATCH, D_IN)]
    W_enc, W_dec, b_enc, b_dec, x = (torch.randn(s, dtype=dtype).to(device) for s in shapes)
    row_weights = torch.rand(BATCH, dtype=dtype).to(device)
    return SAEWeights(W_enc, normalize(W_dec), b_enc, b_dec), x, row_weights


def dense_loss(weights, x, row_weights, dead, k, k_aux, aux_weight):
    """The twin: every product dense, every gradient from autograd."""

    def top(values, n):
        return values.relu() * (values >= values.topk(n).values[:, -1:])

    pre = (x - weights.b_dec) @ weights.W_enc.T + weights.b_enc
    error = top(pre, k) @ weights.W_dec + weights.b_dec - x
    loss = error.square().sum(1)
    if dead.any():
        guess = top(pre.masked_fill(~dead, -1e30), min(k_aux, int(dead.sum()))) @ weights.W_dec
        share = min(int(dead.sum()) / k_aux, 1)
        loss = loss + aux_weight * share * (guess + error.detach()).square().sum(1)
    return (row_weights * loss).mean(), top(pre, k)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
@pytest.mark.parametrize("k", [3, 40])
@pytest.mark.parametrize("n_dead", [0, 4, 20, D_SAE])
def test_the_loss_and_every_gradient_equal_a_dense_autograd_twins(n_dead, k, device):
    weights, x, row_weights = problem(device=device)
    dead = (torch.randperm(D_SAE) < n_dead).to(device)
    twin = SAEWeights(*(w.clone().requires_grad_() for w in weights))
    loss, _ = dense_loss(twin, x, row_weights, dead, k, 6, 0.3)
    loss.backward()

    scratch = x.new_empty(BATCH, D_SAE)
    found = gradients(
        weights, x, row_weights, dead.nonzero()[:, 0], scratch, k=k, k_aux=6, aux_weight=0.3
    )

    torch.testing.assert_close(found.loss, loss.detach())
    torch.testing.assert_close((found.b_enc, found.b_dec), (twin.b_enc.grad, twin.b_dec.grad))
    for ours, theirs in ((found.W_enc, twin.W_enc), (found.W_dec, twin.W_dec)):
        blocks = [ours.block(a, b) for a, b in ((0, 1), (1, 23), (23, D_SAE))]
        torch.testing.assert_close(torch.cat(blocks), theirs.grad)
        torch.testing.assert_close(ours.block(0, D_SAE), theirs.grad)


def test_onednns_products_give_the_twins_gradients(monkeypatch):
    monkeypatch.setattr("credmech.model.hooks.products._is_amd_with_avx512", lambda: True)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    monkeypatch.setattr("credmech.model.hooks.products._LEAST_WEIGHTS", 1)
    weights, x, row_weights = problem()
    dead, twin = (
        torch.arange(D_SAE) % 2 == 0,
        SAEWeights(*(w.clone().requires_grad_() for w in weights)),
    )
    dense_loss(twin, x, row_weights, dead, 3, 6, 0.3)[0].backward()

    scratch, fp32 = torch.zeros(BATCH, D_SAE), SAEWeights(*(w.float() for w in weights))
    found = gradients(
        fp32,
        x.float(),
        row_weights.float(),
        dead.nonzero()[:, 0],
        scratch,
        k=3,
        k_aux=6,
        aux_weight=0.3,
    )
    assert not scratch.any()
    for ours, theirs in ((found.W_enc, twin.W_enc), (found.W_dec, twin.W_dec)):
        torch.testing.assert_close(ours.block(0, D_SAE), theirs.grad.float(), atol=1e-4, rtol=1e-4)


def test_dead_encoder_rows_that_no_sample_uses_get_auxk_gradient():
    weights, x, row_weights = problem()
    weights.W_enc[:5] *= 0.01
    weights.b_enc[:5] = 0.1
    scratch = x.new_empty(BATCH, D_SAE)
    found = gradients(weights, x, row_weights, torch.arange(4), scratch, k=3, k_aux=6, aux_weight=1)
    assert found.indices.min() >= 5
    assert found.W_enc.block(0, 5).any(1).tolist() == [True, True, True, True, False]


def test_steps_in_blocks_equal_dense_adam_with_a_unit_decoder(monkeypatch):
    monkeypatch.setattr(trainer_module, "CPU_BLOCK", 7 * D_IN)
    weights, _, row_weights = problem()
    twin = SAEWeights(*(w.clone().requires_grad_() for w in weights))
    groups = [{"params": twin[:1], "lr": 0.01 * ENCODER_RATE}, {"params": twin[1:]}]
    adam = torch.optim.Adam(groups, lr=0.01)
    trainer = Trainer(weights, k=2, dead_after=2 * BATCH, aux_weight=0.5)
    idle = torch.zeros(D_SAE, dtype=torch.int64)

    for x in torch.randn(6, BATCH, D_IN, dtype=torch.float64):
        trainer.step(x, row_weights, 0.01)
        loss, acts = dense_loss(twin, x, row_weights, idle >= 2 * BATCH, 2, D_IN // 2, 0.5)
        adam.zero_grad()
        loss.backward()
        with torch.no_grad():
            twin.W_dec.grad -= (twin.W_dec.grad * twin.W_dec).sum(1, keepdim=True) * twin.W_dec
            adam.step()
            twin.W_dec.copy_(normalize(twin.W_dec))
        idle = torch.where(acts.any(0), 0, idle + BATCH)

    assert (idle >= 3 * BATCH).any() and torch.equal(trainer.idle, idle)
    torch.testing.assert_close(tuple(trainer.weights), tuple(w.detach() for w in twin))
