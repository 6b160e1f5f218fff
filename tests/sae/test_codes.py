"""The sparse path of a TopK SAE, against SAELens's own `encode` and `decode`."""

import pytest
import torch

import credmech as cm
from credmech.sae.coder import Coder
from tests.sae.data import foreign, hooked, tiny
from tests.support import close


@pytest.mark.parametrize("n_rows", [0, 1, 50])
@pytest.mark.parametrize(("d_sae", "k"), [(8192, 32), (1000, 7), (97, 5), (64, 40), (8, 8)])
def test_it_equals_saelens_at_any_width(d_sae, k, n_rows):
    sae, x = foreign(16, d_sae=d_sae, k=k), torch.randn(n_rows, 16)
    expected, chosen = sae.encode(x), [5, 0, 3]
    reconstruction, codes = Coder(sae).reconstruct(x)
    assert codes.values.shape == (n_rows, k)
    torch.testing.assert_close(reconstruction, sae.decode(expected))
    torch.testing.assert_close(codes.dense(), expected)
    torch.testing.assert_close(codes.select(chosen).dense(), expected[:, chosen])
    torch.testing.assert_close(torch.from_numpy(codes.nonzero().toarray()), expected)
    assert torch.equal(codes.counts(), expected.count_nonzero(dim=0))


def test_an_edit_follows_a_k_that_was_set_on_the_activation():
    model, text = tiny(), "the cat sat on a mat"
    sae = foreign(model.d_model)
    sae.activation_fn.k = 1
    with torch.no_grad():
        logits = cm.logits(model, text, [cm.splice(sae, "all")])
    close(logits[0], hooked(model, text, sae)[0].logits[0, -1])
