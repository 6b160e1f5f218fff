"""`erase` equals the concept-erasure package, and leaves nothing for a linear probe."""

import numpy as np
import pandas as pd
import pytest
import torch
from concept_erasure import LeaceEraser
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch.nn.functional import one_hot

import credmech as cm
from credmech.activations.store import ActivationStore
from tests.reference import picture
from tests.support import close, fresh, plain_of, prompt, shared

SITE = "blocks.1.hook_resid_post"
YES = cm.LogitDiff(" Yes", " No")
TEXTS = [" Yes" * (n % 5 + 1) + " the" * (n // 5) + " No" for n in range(20)]
KINDS = torch.arange(20) % 2


def planted(n, d, k=3, seed=0):
    """Correlated rows with a large mean, in which each class has a mean of its own."""
    generator = torch.Generator().manual_seed(seed)
    noise, mixing, means = (torch.randn(rows, d, generator=generator) for rows in (n, d, k))
    classes = torch.arange(n) % k
    return noise @ mixing / d**0.5 + means[classes] + 5, classes


def applied(edit, rows):
    return edit.ops[0](rows, torch.arange(len(rows)))


def erased(rows, labels):
    return applied(cm.erase({SITE: rows}, labels)[SITE], rows)


def peer(rows, labels):
    z = labels if labels.is_floating_point() else one_hot(labels)
    return LeaceEraser.fit(rows.flatten(1).double(), z.double())


def assert_equals_peer(edit, rows, labels):
    expected = peer(rows, labels)(rows.flatten(1).double())
    close(applied(edit, rows), expected.float().reshape(rows.shape))


@pytest.mark.parametrize(("n", "d", "k"), [(300, 16, 2), (5000, 24, 5), (30, 96, 3), (2, 8, 2)])
def test_the_edit_equals_the_packages_on_fitted_and_new_rows(n, d, k):
    rows, classes = planted(n, d, k)
    edit, eraser = cm.erase({SITE: rows}, classes)[SITE], peer(rows, classes)
    assert len(edit.ops[0].write) == k - 1
    for x in (rows, planted(50, d, k, seed=1)[0]):
        close(applied(edit, x), eraser(x))


@pytest.mark.parametrize("seed", range(4))
def test_it_equals_the_packages_on_nearly_isotropic_rows(seed):
    rows = torch.randn(200, 16, generator=torch.Generator().manual_seed(seed))
    classes = torch.arange(200) % 2
    assert_equals_peer(cm.erase({SITE: rows}, classes)[SITE], rows, classes)


@pytest.mark.parametrize(("n", "d"), [(300, 16), (30, 96)])
def test_a_fresh_probe_is_at_chance_on_the_fitted_rows(n, d):
    rows, classes = planted(n, d)
    assert LogisticRegression(max_iter=500).fit(rows, classes).score(rows, classes) > 0.95
    clean = erased(rows, classes).double().numpy()
    probabilities = LogisticRegression().fit(clean, classes).predict_proba(clean)
    np.testing.assert_allclose(probabilities, 1 / 3, atol=1e-3)


def test_floats_are_numbers_and_all_else_is_classes():
    rows, classes = planted(90, 16)
    names = [["a", "b", "c"][n] for n in classes]
    pairs = [(name, 1) for name in names]
    for same in (
        names,
        pairs,
        pd.Categorical(classes.numpy() / 2),
        list(classes),
        one_hot(classes),
    ):
        close(erased(rows, same), erased(rows, classes))
    for numbers in (classes.float(), rows[:, :2].sin()):
        edit = cm.erase({SITE: rows}, numbers)[SITE]
        assert len(edit.ops[0].write) == numbers.ndim
        assert_equals_peer(edit, rows, numbers)


def test_tiny_numbers_and_rare_classes_are_erased_though_the_package_leaves_them():
    rows, _ = planted(2000, 16)
    tiny = rows[:, 0] * 1e-4
    assert torch.equal(peer(rows, tiny)(rows), rows)
    clean = erased(rows, tiny).double()
    assert LinearRegression(tol=1e-5).fit(clean[:, 1:], tiny).score(clean[:, 1:], tiny) < 1e-6
    rare = (torch.arange(2000) < 2).long()
    assert torch.equal(peer(rows, rare)(rows), rows)
    clean = erased(rows, rare)
    close(clean[:2].mean(0), clean[2:].mean(0))


def test_rows_that_hold_nothing_of_the_labels_are_left_alone():
    rows, classes = planted(90, 16)
    for empty in (erased(rows, classes), torch.ones(90, 16) + 1e-8 * rows, torch.zeros(90, 16)):
        assert torch.equal(applied(cm.erase({SITE: empty}, classes)[SITE], rows), rows)


def test_half_precision_rows_with_gradients_are_fitted_exactly():
    rows, classes = planted(90, 16)
    edit = cm.erase({SITE: rows.bfloat16().requires_grad_()}, classes)[SITE]
    assert_equals_peer(edit, rows.bfloat16().float(), classes)


def test_the_edit_acts_in_its_own_model_as_the_packages_eraser_does_in_a_hook():
    model = shared("gpt2")
    acts = cm.cache(model, pd.DataFrame({"prompt": TEXTS, "kind": KINDS}), SITE)
    edit, eraser = cm.erase(acts, "kind", at="last")[SITE], peer(acts[SITE], KINDS)
    hooks = [("resid_post", 1, lambda h: h[-1:].copy_(eraser(h[-1:].double())))]
    expected = [plain_of(model, "gpt2").margin(text, " Yes", " No", hooks) for text in TEXTS[:4]]
    close(cm.score(model, TEXTS[:4], YES, edit), expected)
    shut = cm.Probe(SITE, torch.zeros(model.d_model)).above(1)
    gated = cm.erase(acts, "kind", when=shut)[SITE]
    close(cm.score(model, TEXTS[:4], YES, gated), cm.score(model, TEXTS[:4], YES))
    with pytest.raises(cm.CredmechError, match="models are"):
        cm.score(shared("qwen2_5_vl"), TEXTS[0], YES, edit)


@pytest.mark.parametrize("site", ["blocks.1.attn.hook_z", "vision.blocks.0.hook_resid_post"])
def test_tokens_are_rows_at_heads_and_in_the_image_encoder(site):
    model = shared("qwen2_5_vl")
    prompts = [prompt(model, TEXTS[n], picture(n, (64, 64))) for n in range(4)]
    acts = cm.cache(model, prompts, site, at="all")
    edit = cm.erase(acts, KINDS[:4])[site]
    classes = KINDS[:4].repeat_interleave(torch.tensor([len(rows) for rows in acts[site]]))
    assert_equals_peer(edit, torch.cat(acts[site]), classes)
    after = torch.cat(cm.cache(model, prompts, site, at="all", edits=edit)[site])
    close(after[classes == 0].mean(0), after[classes == 1].mean(0))


def test_a_store_is_read_in_chunks_and_labels_may_be_by_token(tmp_path, monkeypatch):
    model = shared("gpt2")
    cached = cm.cache(model, TEXTS, SITE, at="all")
    store = cm.cache(model, TEXTS, SITE, at="all", store=tmp_path)
    by_token = [torch.arange(len(rows)) % 3 for rows in cached[SITE]]
    sizes, read = [], ActivationStore.read
    monkeypatch.setattr("credmech.learning.erasure._ROWS_AT_ONCE", 16)
    for acts in (cached, store):
        for labels in (by_token, torch.cat(by_token)):
            edit = cm.erase(acts, labels)[SITE]
            assert_equals_peer(edit, torch.cat(cached[SITE]), torch.cat(by_token))
    later = cm.collect(model, TEXTS, SITE, at=slice(1, None), out=tmp_path / "later")
    monkeypatch.setattr(
        ActivationStore, "read", lambda *call: sizes.append(len(call[2])) or read(*call)
    )
    cm.erase(later, KINDS)
    assert max(sizes) == 16 < later.n_rows


def test_an_outsize_first_token_is_left_out_by_default_and_otherwise_warned_of(tmp_path):
    model = fresh("gpt2")
    model.hf.transformer.wpe.weight.data[0, 0] += 1000
    edit = cm.erase(cm.collect(model, TEXTS, SITE, out=tmp_path), KINDS)[SITE]
    later = cm.cache(model, TEXTS, SITE, at=slice(1, None))[SITE]
    classes = KINDS.repeat_interleave(torch.tensor([len(rows) for rows in later]))
    assert_equals_peer(edit, torch.cat(later), classes)
    for pool in (None, "mean"):
        with pytest.warns(UserWarning, match="outsize"):
            cm.erase(cm.cache(model, TEXTS, SITE, at="all", pool=pool), KINDS)


ROWS, CLASSES = planted(24, 16)


@pytest.mark.parametrize(
    ("acts", "labels", "message"),
    [
        (ROWS, CLASSES, "must map site names"),
        ({"features": ROWS}, CLASSES, "not a site's full name"),
        ({"blocks.1.attn.hook_pattern": ROWS}, CLASSES, "each key token"),
        ({SITE: ROWS[0]}, CLASSES, r"needs \[row, d\]"),
        ({SITE: None}, CLASSES, "must be numbers"),
        ({SITE: [ROWS, ROWS[:, :3]]}, [0, 1], "differ in width"),
        ({SITE: ROWS.index_fill(0, torch.tensor(7), torch.nan)}, CLASSES, "NaN .* row 7"),
        ({SITE: ROWS}, CLASSES[1:], "23 labels for 24 prompts"),
        ({SITE: list(ROWS.split(12))}, [[0] * 12, [1] * 11], "Prompt 1 has 11 labels for 12"),
        ({SITE: ROWS}, [*"ab" * 11, "a", None], "Label 23 is missing"),
        ({SITE: ROWS}, [np.nan, *range(23)], "Label 0 is missing"),
        ({SITE: ROWS}, [np.inf, *range(23)], "is inf"),
        ({SITE: ROWS}, ["a"] * 24, "same in every row"),
        ({SITE: ROWS}, [0.1] * 24, "same in every row"),
        ({SITE: ROWS}, range(24), "24 classes .* give floats"),
        ({SITE: ROWS}, "kind", "names a label"),
    ],
)
def test_what_cannot_be_fitted_is_refused(acts, labels, message):
    with pytest.raises(cm.CredmechError, match=message):
        cm.erase(acts, labels)


@pytest.mark.parametrize(
    ("cached_at", "acts_at"),
    [("last", "last"), (slice(1, None), (slice(1, None), "generated"))],
)
def test_the_edit_acts_where_it_was_fitted(cached_at, acts_at):
    model, site = shared("gpt2"), "blocks.1.hook_resid_post"
    acts = cm.cache(model, [f"Item {n} is large" for n in range(8)], site, cached_at)
    assert cm.erase(acts, [0, 1] * 4)[site].at == acts_at
    assert cm.erase(acts, [0, 1] * 4, at="all")[site].at == "all"
