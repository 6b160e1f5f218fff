import numpy as np
import pytest
import torch

import credmech as cm
from tests.sae.data import SITE, identity, sentences, tiny

GROUPS = np.repeat(list("abcdefghijkl"), 6)


@pytest.fixture
def noise():
    torch.manual_seed(0)
    return torch.rand(72, 200)


def test_a_planted_feature_leads_and_its_correlations_equal_numpys(noise):
    y = (-3 * noise[:, 17] + 0.1 * torch.randn(72)).numpy()
    ranking = cm.rank_features(identity(200), noise, y, GROUPS, top=5)
    held, best = ranking.held_out, ranking.table.iloc[0]
    assert len(set(GROUPS[held])) == 6 and not set(GROUPS[held]) & set(GROUPS[~held])
    assert best["feature"] == 17 and best["p_held_out"] < 0.05 and ranking.r2_held_out > 0.9
    for row in ranking.table.itertuples():
        column = noise[:, row.feature].numpy()
        assert row.r == pytest.approx(np.corrcoef(column[~held], y[~held])[0, 1])
        assert row.r_held_out == pytest.approx(np.corrcoef(column[held], y[held])[0, 1])
    assert len(ranking.plot().data) == 2


def test_with_more_features_than_prompts_noise_earns_no_held_out_r2(noise):
    ranking = cm.rank_features(identity(200), noise, torch.randn(72), top=50)
    table = ranking.table
    assert table["r"].abs().mean() > 0.25 and ranking.r2_held_out < 0.1
    assert abs((table["r_held_out"] * np.sign(table["r"])).mean()) < 0.1


def test_held_out_groups_have_no_say_in_the_ranking(noise):
    y, held = torch.randn(72), np.isin(GROUPS, ["a", "k"])
    changed = torch.where(torch.from_numpy(held), 50 * noise[:, 3], y)
    a, b = (
        cm.rank_features(identity(200), noise, each, GROUPS, held_out=["a", "k"]).table
        for each in (y, changed)
    )
    assert a[["feature", "r"]].equals(b[["feature", "r"]])


def test_prompts_of_many_rows_count_with_their_mean_activation():
    torch.manual_seed(0)
    prompts = [torch.randn(n, 4) for n in (1024, 3, 2500, 700, 1, 900, 40, 7)]
    ranking = cm.rank_features(identity(4), prompts, torch.arange(8.0))
    means = torch.stack([rows.relu().mean(0) for rows in prompts])
    torch.testing.assert_close(ranking.activations, means[:, ranking.table["feature"].tolist()])


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (np.arange(5), {}, "each of the 72 prompts"),
        (np.full(72, np.nan), {}, "Row 0 of readout is nan"),
        (np.ones(72), {}, "readout that varies"),
        (np.arange(72), {"held_out": ["z"]}, "'z', which is none of the groups"),
        (np.arange(72), {"held_out": 0}, "above 0 and below 1"),
        (np.arange(72), {"held_out": np.arange(72) < 30}, "not True or False"),
    ],
)
def test_bad_input_is_named(noise, y, options, message):
    with pytest.raises(cm.CredmechError, match=message):
        cm.rank_features(identity(200), noise, y, GROUPS, **options)


@pytest.mark.parametrize("at", ["all", "last"])
def test_a_cached_prompt_is_held_out_with_its_copies(at):
    twice = cm.cache(tiny(), sentences(12) * 2, SITE, at)
    if at == "last":  # Whatever the batches' rounding.
        twice[SITE][12:] = twice[SITE][:12]
    held_out = cm.rank_features(identity(tiny().d_model), twice, np.arange(24), top=1).held_out
    assert held_out[:12].tolist() == held_out[12:].tolist() and held_out.sum() == 12
