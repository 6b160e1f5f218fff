import pytest
import torch
from safetensors.torch import save_file

import credmech as cm
from tests import reference
from tests.reference import adding, removing
from tests.support import TEXTS, close, direction, shared

SITE = "blocks.1.hook_resid_post"
YES_NO = cm.LogitDiff(" Yes", " No")


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("collect", [cm.cache, cm.mean_activations])
def test_a_difference_of_means_for_every_layer(collect):
    model, plain = shared("gpt2"), reference.tiny("gpt2")
    fitted = cm.diff_of_means(collect(model, TEXTS[:2]), collect(model, TEXTS[2:]))
    a, b, c = (plain.activations(text, "resid_post", 1)[-1] for text in TEXTS)
    assert [d.layer for d in fitted.values()] == [0, 1, 2, 3]
    close(fitted[SITE].vector, (a + b) / 2 - c)
    assert fitted[SITE].origin.name == model.name


def test_means_of_low_precision_values_lose_nothing_more():
    values = (1000 + 8 * (torch.arange(4000) % 2))[:, None].bfloat16()
    fitted = cm.diff_of_means({SITE: values}, {SITE: torch.full([5, 1], 1000).bfloat16()})
    assert fitted[SITE].vector.item() == 4


def test_activations_of_two_models_or_sites_do_not_mix():
    acts = cm.cache(shared("gpt2"), TEXTS)
    with pytest.raises(cm.CredmechError, match=r"gpt2 and .*llama"):
        cm.diff_of_means(acts, cm.cache(shared("llama"), TEXTS))
    with pytest.raises(cm.CredmechError, match="Only one"):
        cm.diff_of_means(acts, cm.cache(shared("gpt2"), TEXTS, layers=[0]))


def test_a_store_with_a_row_a_token_is_fitted_by_prompt(tmp_path):
    model, plain = shared("gpt2"), reference.tiny("gpt2")
    texts = [" Yes" * n + " No" * (n % 3) for n in range(1, 11)]
    means = torch.stack([plain.activations(text, "resid_post", 1).mean(0) for text in texts])
    store = cm.collect(model, texts, SITE, out=tmp_path)
    nulls, expected = (cm.shuffled_directions(x, x, 1)[SITE][0] for x in (store, {SITE: means}))
    close(nulls.vector, expected.vector)
    fit, expected = (cm.regression_directions(x, range(10), 2) for x in (store, {SITE: means}))
    close(fit[SITE].direction.vector, expected[SITE].direction.vector, 1e-3)


def test_a_sweep_goes_past_a_direction_of_length_0():
    model = shared("gpt2")
    nowhere, d = cm.Direction("blocks.0.hook_resid_post", torch.zeros(64)), direction(model, 1)
    with pytest.warns(UserWarning, match="length 0.*blocks.0"):
        swept = cm.sweep_steering(model, TEXTS, YES_NO, [nowhere, d], [1, 2])
    alone = cm.sweep_steering(model, TEXTS, YES_NO, d, [1, 2])
    assert swept.change[0].isnan().all() and swept.change[1].equal(alone.change[0])
    assert swept.table.equals(alone.table) and swept.plot().data
    with pytest.raises(cm.CredmechError, match="length 0"):
        cm.sweep_ablation(model, TEXTS, YES_NO, nowhere)


def test_a_steering_curve_passes_through_no_change_at_strength_0():
    model = shared("gpt2")
    swept = cm.sweep_steering(model, TEXTS, YES_NO, direction(model, 1), [8, -8])
    line = swept.plot().data[-1]
    assert list(line.x) == [-8, 0, 8]
    right, left = swept.change[0].tolist()
    assert list(line.y) == pytest.approx([left, 0, right], abs=1e-5)


def test_nulls_do_not_carry_the_signal():
    planted = cm.Direction(SITE, 50 * torch.eye(64)[0])
    a, b = {SITE: noise(41, 64) + planted.vector}, {SITE: noise(30, 64, seed=1)}
    assert cm.cosine(cm.diff_of_means(a, b)[SITE], planted) > 0.99
    for nulls in (cm.shuffled_directions(a, b, 20)[SITE], cm.random_directions(planted, 20)):
        assert max(abs(cm.cosine(null, planted)) for null in nulls) < 0.45
        assert abs(cm.cosine(nulls[0], nulls[1])) < 0.6
    assert cm.random_directions(planted, 1, 3)[0].norm == pytest.approx(50)
    close(*(cm.random_directions(planted, 1, 3)[0].vector for _ in range(2)), 0)


def test_a_regression_recovers_a_planted_direction_and_admits_noise():
    planted = cm.Direction(SITE, noise(64))
    target = noise(200, seed=1)
    acts = {SITE: 100 + noise(200, 64, seed=2) + 5 * target[:, None] * planted.unit}
    fit = cm.regression_directions(acts, target)[SITE]
    assert cm.cosine(fit.direction, planted) > 0.95
    assert fit.r2 > 0.9
    assert cm.regression_directions(acts, noise(200, seed=3))[SITE].r2 < 0.05


def test_orthogonalising_removes_the_whole_span():
    x, y, z = (cm.Direction(SITE, v) for v in ([1.0, 0, 0], [1.0, 1, 0], [3.0, 2, 5]))
    close(cm.orthogonalize(z, [x, y]).vector, torch.tensor([0.0, 0, 5]))
    close(torch.stack([d.vector for d in cm.orthonormalize([x, y, z])]), torch.eye(3))
    assert cm.cosine(x, -y) == pytest.approx(-(0.5**0.5))
    with pytest.raises(cm.CredmechError, match="inside the span"):
        cm.orthogonalize(y, [x, y])


def test_saved_directions_come_back_with_their_origin(tmp_path):
    model, path = shared("gpt2"), tmp_path / "directions.safetensors"
    saved = cm.diff_of_means(cm.cache(model, TEXTS[0]), cm.cache(model, TEXTS[1]))
    saved["by hand"] = cm.Direction("blocks.0.attn.hook_z", noise(4, 16))
    cm.save_directions(saved, path)
    loaded = cm.load_directions(path)
    assert list(loaded) == list(saved)
    for a, b in zip(loaded.values(), saved.values(), strict=True):
        assert (a.site, a.origin) == (b.site, b.origin)
        close(a.vector, b.vector, 0)


def test_the_first_file_format_stays_readable_and_a_later_one_is_refused(tmp_path):
    entry = (
        '{"name": "d", "site": "blocks.1.hook_resid_post", "origin": {"name": "m", "sketch": {}}}'
    )
    for version in (1, 4):
        header = f'{{"format_version": {version}, "directions": [{entry}]}}'
        save_file({"0": torch.ones(3)}, tmp_path / str(version), {"credmech.directions": header})
    assert cm.load_directions(tmp_path / "1")["d"].origin.name == "m"
    with pytest.raises(cm.CredmechError, match="format version 4"):
        cm.load_directions(tmp_path / "4")


def test_sweeps_over_layer_and_strength():
    model, plain = shared("gpt2"), reference.tiny("gpt2")
    directions = [direction(model, layer, layer) for layer in (0, 2)]

    def change(layer, function):
        hooks = [("resid_post", layer, function)]
        margins = [
            plain.margin(t, " Yes", " No", hooks) - plain.margin(t, " Yes", " No") for t in TEXTS
        ]
        return torch.stack(margins).mean()

    steered = cm.sweep_steering(model, TEXTS, YES_NO, directions, [-2, 0, 4], at="last")
    expected = [[change(d.layer, adding(a * d.unit, -1)) for a in (-2, 0, 4)] for d in directions]
    close(steered.change, torch.tensor(expected))
    rows = steered.table.query("layer == 2 and strength == 4")
    assert (rows["score"] - rows["baseline"]).mean() == pytest.approx(
        float(expected[1][2]), abs=1e-4
    )
    lines = [trace for trace in steered.plot().data if trace.mode == "lines+markers"]
    assert [line.name for line in lines] == ["strength -2", "strength 0", "strength 4"]
    ablated = cm.sweep_ablation(model, TEXTS, YES_NO, directions)
    close(ablated.change[:, 0], [change(d.layer, removing(d.vector)) for d in directions])
