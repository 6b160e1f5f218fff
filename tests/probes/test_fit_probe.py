"""`fit_probe` on planted signals, and a `Probe` as a value."""

import numpy as np
import pandas as pd
import pytest
import scipy.special
import torch

import credmech as cm
from tests import reference
from tests.support import TEXTS, close, direction, shared

SITE = "blocks.1.hook_resid_post"


def planted(n, seed, n_classes=2, gap=1.5, shares=None):
    """Gaussian classes with a large mean and uneven scales, and their true probabilities."""
    rng = np.random.default_rng(seed)
    shares = np.full(n_classes, 1 / n_classes) if shares is None else np.array(shares)
    labels, centres = rng.choice(n_classes, n, p=shares), gap * np.eye(n_classes, 12)
    z = centres[labels] + rng.normal(size=(n, 12))
    truth = scipy.special.softmax(z @ centres.T + np.log(shares), 1)
    return torch.tensor(z * np.logspace(-1, 2, 12) + 50).float(), labels, truth


@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.9, 0.1)])
def test_probabilities_are_the_true_ones_on_new_rows(shares):
    x, labels, _ = planted(3000, 0, shares=shares)
    probes = cm.fit_probe({SITE: x}, labels)
    new, _, truth = planted(2000, 1, shares=shares)
    assert np.abs(probes[SITE](new).numpy() - truth[:, 1]).mean() < 0.03
    close(probes[SITE].of(0)(new), 1 - probes[SITE](new), 1e-3)
    row = probes.table.iloc[0]
    assert row.low < scipy.special.ndtr(1.5) < row.high  # The best possible AUROC.


def test_several_classes_have_a_probability_each():
    x, labels, _ = planted(3000, 0, 3)
    probe = cm.fit_probe({SITE: x}, np.array(["a", "b", "c"])[labels])["resid_post", 1]
    new, _, truth = planted(2000, 1, 3)
    assert probe.classes == ("a", "b", "c")
    assert np.abs(probe(new).numpy() - truth).mean() < 0.03
    assert torch.equal(probe.of("b")(new), probe(new)[:, 1])
    step = 1e-2 * probe.of("b").direction.unit
    assert probe.of("b")(new + step).mean() > probe.of("b")(new).mean()


def test_a_probe_that_only_memorises_its_groups_is_not_confident():
    rng = np.random.default_rng(0)
    groups = np.arange(400) // 20
    x = torch.tensor(
        rng.normal(size=(40, 64))[np.arange(800) // 20] + rng.normal(0, 0.1, (800, 64))
    )
    by_group = cm.fit_probe({SITE: x[:400]}, groups % 2, groups)
    by_row = cm.fit_probe({SITE: x[:400]}, groups % 2)
    assert by_group.table["low"][0] < 0.5 and by_row.table["auroc"][0] > 0.99
    confidence = [(fit[SITE](x[400:]) - 0.5).abs().mean() for fit in (by_group, by_row)]
    assert confidence[0] < 0.15 and confidence[1] > 0.3


@pytest.mark.slow
def test_on_noise_the_interval_holds_chance():
    rng, n_misses = np.random.default_rng(0), 0
    for _ in range(60):
        labels = rng.permutation(40) % 2
        row = cm.fit_probe({SITE: rng.normal(size=(40, 16))}, labels).table.iloc[0]
        n_misses += not row.low < 0.5 < row.high
    assert n_misses <= 6


def test_a_number_is_predicted_in_its_own_units():
    x, new = planted(500, 0)[0], planted(100, 1)[0]
    probes = cm.fit_probe({SITE: x}, 3 * x[:, 4] - 7)
    assert probes[SITE].classes is None and probes.table["r2"][0] > 0.999
    close(probes[SITE](new), 3 * new[:, 4] - 7, 0.05)


def test_tokens_take_their_prompts_target_or_their_own():
    x, labels, _ = planted(600, 0, gap=9)
    sizes = [10, 30, 20] * 10
    by_prompt = list(x.split(sizes))
    own = cm.fit_probe({SITE: by_prompt}, list(torch.tensor(labels).split(sizes)))[SITE]
    assert ((torch.cat(own({SITE: by_prompt})) > 0.5).numpy() == labels).all()
    moved = [rows + 3 * (n % 2) * torch.eye(12)[3] for n, rows in enumerate(by_prompt)]
    shared_by_tokens = cm.fit_probe({SITE: moved}, [n % 2 == 1 for n in range(30)])[SITE]
    assert [bool(v.mean() > 0.5) for v in shared_by_tokens(moved)] == [False, True] * 15


def test_probes_know_their_model_and_are_the_same_from_a_store_or_a_file(tmp_path):
    model = shared("llama")
    texts = [f"{text[:n]} {word}" for text in TEXTS for n in (9, 19) for word in ("yes", "no")]
    kinds = pd.Categorical(["true", "false"] * 6, ["true", "false"])
    frame, sites = pd.DataFrame({"prompt": texts, "kind": kinds}), [SITE, "blocks.2.attn.hook_z"]
    acts = cm.cache(model, frame, sites, [-2, -1])
    probes = cm.fit_probe(acts, "kind")
    assert probes[SITE].classes == ("true", "false") and probes["z", 2].weight.ndim == 2
    stored = cm.fit_probe(cm.cache(model, frame, sites, [-2, -1], store=tmp_path / "s"), "kind")
    for site in sites:
        close(torch.cat(stored[site](acts)), torch.cat(probes[site](acts)), 0.01)
    for value in (probes, probes[SITE]):
        value.save(tmp_path / "probe")
        assert cm.load_result(tmp_path / "probe") == value
    with pytest.raises(cm.CredmechError, match="different models"):
        cm.load_result(tmp_path / "probe")(cm.cache(shared("olmo2"), texts, SITE))


@pytest.mark.parametrize(
    ("target", "groups", "message"),
    [
        ([0, 1] * 5, None, "10 targets for 12 prompts"),
        ([1] * 12, None, "the same in every row"),
        ([None, *"ababababab", "a"], None, "missing for prompt 0"),
        ([0, 1] * 6, [0] * 6 + [1] * 6, "at least 3 groups"),
        ([*"a" * 11, "b"], None, "The class 'b' occurs in too few"),
    ],
)
def test_targets_that_cannot_be_learnt_are_refused(target, groups, message):
    with pytest.raises(cm.CredmechError, match=message):
        cm.fit_probe({SITE: planted(12, 0)[0]}, target, groups)


def test_the_lens_of_a_direction_is_the_final_norm_and_head_applied_to_it():
    model, hf = shared("llama"), reference.tiny("llama").hf
    d = direction(model, 1)
    with torch.no_grad():
        logits = hf.lm_head(hf.model.norm(100 * d.unit))[: len(model.tokenizer)]
    words = cm.logit_lens(model, d, top=4)
    assert words.promotes == model.spell(logits.topk(4).indices)
    assert words.suppresses == model.spell((-logits).topk(4).indices)
    close(torch.tensor(words.table["logit"][:4]), logits.topk(4).values - logits.mean())
    assert cm.logit_lens(model, cm.Probe(SITE, d.vector, 2.0), top=4) == words
    with pytest.raises(cm.CredmechError, match="no part of the decoder's stream"):
        cm.logit_lens(model, direction(model, 1, kind="z"))
