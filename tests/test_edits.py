"""Each edit does what its formula says, at the positions that it names."""

import copy
import pickle

import pandas as pd
import pytest
import torch

import credmech as cm
from tests import reference
from tests.reference import adding
from tests.support import NOTE, TEXTS, close, direction, fresh, prompt, shared

SITE = "blocks.1.hook_resid_post"
CITIES = cm.LogitDiff("Paris", "Parma")


@pytest.fixture
def model():
    return shared("llama")


@pytest.fixture
def prompts(model):
    return [prompt(model, text) for text in TEXTS]


def stream(model, edits=(), site=SITE):
    return cm.cache(model, prompt(model, TEXTS[0]), site, "all", edits=edits)[site][0]


@pytest.mark.parametrize("at", [0, 5, -3, slice(2, 9), slice(-4, None), "generated"])
def test_positions_count_each_prompts_own_tokens(model, prompts, at):
    plain, d = reference.tiny("llama"), direction(model, 1)
    expected = []
    for each in prompts:
        n = plain.length(each)
        where = slice(n, None) if at == "generated" else torch.arange(n)[at]
        expected.append(
            plain.margin(each, "Paris", "Parma", [("resid_post", 1, adding(9 * d.unit, where))])
        )
    found = cm.score(model, prompts, CITIES, [cm.steer(d, 9.0, at)])
    close(found, expected)
    assert (found - cm.score(model, prompts, CITIES)).abs().max() > 1e-3


def test_relative_steering_scales_with_each_tokens_norm(model):
    d, h = direction(model, 1), stream(model)
    close(
        stream(model, cm.steer(d, 0.5, relative=True)),
        h + 0.5 * h.norm(dim=-1, keepdim=True) * d.unit,
    )


def test_interpolation_moves_part_of_the_way(model):
    mean, h = direction(model, 1).vector, stream(model)
    close(stream(model, cm.interpolate(SITE, mean, 0.25)), 0.75 * h + 0.25 * mean)


def test_ablation_to_a_mean_sets_that_component_and_no_other(model, prompts):
    d, h, others = direction(model, 1), stream(model), cm.cache(model, prompts)
    level = others[SITE].mean(0) @ d.unit
    close(stream(model, cm.ablate(d, to=others)), h + (level - h @ d.unit)[:, None] * d.unit)


@pytest.mark.parametrize("angle", [1e-1, 1e-3])
@pytest.mark.parametrize("as_one_edit", [True, False])
def test_nearly_parallel_directions_are_removed_as_a_span(model, angle, as_one_edit):
    a, other = direction(model, 1), direction(model, 1, seed=1)
    b = cm.Direction(SITE, a.vector + angle * other.vector)
    h = stream(model, [cm.ablate([a, b])] if as_one_edit else [cm.ablate(a), cm.ablate(b)])
    basis = torch.linalg.qr(torch.stack([a.vector, other.vector], 1)).Q
    before = stream(model)
    close(h, before - before @ basis @ basis.T, 5e-3)


def test_a_direction_given_twice_removes_one_dimension(model):
    d = direction(model, 1)
    close(
        stream(model, cm.ablate([d, cm.Direction(SITE, -3 * d.vector)])),
        stream(model, cm.ablate(d)),
    )


def test_ablations_join_only_where_they_meet(model):
    a, b = direction(model, 1), direction(model, 1, seed=1)
    h = stream(model, [cm.ablate(a), cm.ablate(b, "last")])
    assert (h @ a.unit).abs().max() < 1e-4
    assert (h @ b.unit)[-1].abs() < 1e-4 < (h @ b.unit)[:-1].abs().min()


def test_edits_at_one_site_apply_in_order(model):
    d = direction(model, 1)
    assert (stream(model, [cm.steer(d, 4.0), cm.ablate(d)]) @ d.unit).abs().max() < 1e-4
    assert (stream(model, [cm.ablate(d), cm.steer(d, 4.0)]) @ d.unit - 4).abs().max() < 1e-4


def test_a_displacement_matches_the_length_of_the_edit_it_controls_for(model):
    d, null, h = direction(model, 1), direction(model, 1, seed=1), stream(model)
    moved = stream(model, cm.displace(null, like=cm.ablate(d))) - h
    lengths = moved @ null.unit
    close(moved, lengths[:, None] * null.unit)
    close(lengths, -h @ d.unit)


@pytest.mark.parametrize(
    ("kind", "at"), [("resid_post", "last"), ("mlp_out", "cue"), ("z", "last"), ("z", "cue")]
)
def test_replace_takes_what_cache_gives(model, prompts, kind, at):
    plain, name = reference.tiny("llama"), cm.Site(kind, 1).name
    donors = prompts[::-1]
    edit = cm.replace(name, cm.cache(model, donors, name, at), at)
    expected = []
    for d, r in zip(donors, prompts, strict=True):
        where = [plain.span(p, NOTE) if at == "cue" else plain.length(p) - 1 for p in (d, r)]
        expected.append(plain.patched(d, r, "Paris", "Parma", kind, [1], *where))
    close(cm.score(model, prompts, CITIES, [edit]), expected)


def test_a_transform_is_the_users_function_of_each_token(model):
    h = stream(model)
    close(
        stream(model, cm.transform(SITE, torch.tanh, slice(3, None))),
        torch.cat([h[:3], h[3:].tanh()]),
    )


def test_a_scaled_branch_is_edited_in_the_units_of_the_stream():
    model = shared("granite")
    d, middle = direction(model, 1, kind="attn_out"), "blocks.1.hook_resid_mid"
    close(stream(model, cm.steer(d, 2.0), middle), stream(model, (), middle) + 2 * d.unit)


def test_a_direction_from_another_model_names_both(model, prompts):
    d = cm.diff_of_means(*(cm.cache(model, some) for some in (prompts[:1], prompts[1:])))[SITE]
    with pytest.raises(cm.CredmechError, match=r"llama on .*olmo2"):
        cm.score(shared("olmo2"), prompts, CITIES, [cm.steer(d, 1.0)])
    narrow = cm.Direction(SITE, torch.ones(8))
    with pytest.raises(cm.CredmechError, match=r"width 8, on .*llama, of width 64"):
        cm.score(model, prompts, CITIES, [cm.ablate(narrow)])


def test_a_model_is_known_by_its_weights_not_its_name(model, prompts):
    d = cm.Direction(SITE, torch.ones(64), model.origin)
    rounded = fresh("llama", dtype="bfloat16")
    rounded.name = "a copy in another folder"
    assert cm.score(rounded, prompts, CITIES, cm.steer(d, 1.0)).isfinite().all()
    tuned = fresh("llama")
    with torch.no_grad():
        for weight in tuned.anatomy.blocks.parameters():
            weight *= 1.02
    with pytest.raises(cm.CredmechError, match="another model's weights"):
        cm.score(tuned, prompts, CITIES, cm.steer(d, 1.0))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cm.steer(cm.Direction(SITE, torch.zeros(64)), 1.0), "length 0"),
        (lambda: cm.Direction(SITE, torch.full([64], torch.nan)), "NaN"),
        (lambda: cm.steer(cm.Direction("blocks.9.hook_resid_post", torch.ones(64)), 1.0), "0 to 3"),
        (lambda: cm.steer(cm.Direction("blocks.1.attn.hook_z", torch.ones(16)), 1.0), "width 16"),
        (lambda: cm.replace("blocks.1.attn.hook_z", torch.ones(16, 4)), r"shape \[16, 4\]"),
        (lambda: cm.replace(SITE, torch.ones(2, 64)), "2 prompts, not 3"),
        (lambda: cm.replace(SITE, [torch.ones(2, 64)] * 3, "cue"), "has 2 positions"),
        (lambda: (SITE, lambda h, hook: h), "model.hooks"),
    ],
)
def test_an_edit_that_cannot_be_right_is_refused(model, prompts, make, message):
    with pytest.raises(cm.CredmechError, match=message):
        cm.score(model, prompts, CITIES, [make()])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "make",
    [
        lambda d: cm.steer(d, -8.0),
        lambda d: cm.steer(d, -0.3, relative=True),
        lambda d: cm.ablate(d),
        lambda d: cm.ablate(d, to=5 * d.vector),
        lambda d: cm.displace(d, like=cm.steer(d, -8.0)),
    ],
)
def test_a_displacement_along_the_edits_own_direction_is_that_edit(model, make, seed):
    d = direction(model, 1, seed)
    close(stream(model, cm.displace(d, like=make(d))), stream(model, make(d)))


BUILDERS = {
    "steer": lambda d, v, acts: cm.steer(d, 2.0, "last", layers=[1, 2]),
    "ablate": lambda d, v, acts: cm.ablate(d, to=v),
    "ablate to activations": lambda d, v, acts: cm.ablate(d, to=acts, layers="all"),
    "interpolate": lambda d, v, acts: cm.interpolate(SITE, v, 0.5),
    "replace": lambda d, v, acts: cm.replace(SITE, acts, "last"),
    "replace from an array": lambda d, v, acts: cm.replace(SITE, v.numpy(), "last"),
    "displace": lambda d, v, acts: cm.displace(d, like=cm.replace(SITE, acts, "last")),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_an_edit_is_a_value(model, prompts, name):
    d, v, acts = direction(model, 1), direction(model, 1, 1).vector, cm.cache(model, prompts[::-1])
    edit, again = (BUILDERS[name](d, v, acts) for _ in range(2))
    before = cm.score(model, prompts, CITIES, again)
    for tensor in (d.vector, v, *acts.values()):
        tensor += torch.linspace(0, 9, 64)
    changed = BUILDERS[name](d, v, acts)
    assert (cm.score(model, prompts, CITIES, changed) - before).abs().max() > 1e-3
    for same in (edit, copy.deepcopy(edit), pickle.loads(pickle.dumps(edit))):
        close(cm.score(model, prompts, CITIES, same), before, 0)
        assert (same, same.digest, hash(same)) == (again, again.digest, hash(again))
    assert edit != changed and edit.digest != changed.digest


def test_every_argument_of_an_edit_is_in_its_digest(model):
    d = direction(model, 1)
    edits = [
        cm.steer(d, 1.0),
        cm.steer(d, -1.0),
        cm.steer(d, 1.0, "last"),
        cm.steer(d, 1.0, slice(1, None)),
        cm.steer(d, 1.0, cm.End("cue")),
        cm.steer(d, 1.0, relative=True),
        cm.steer(d, 1.0, layers="all"),
        cm.steer(direction(model, 2), 1.0),
        cm.ablate(d),
        cm.ablate(d, to=d.vector),
        cm.displace(d, like=cm.ablate(d)),
    ]
    assert len({edit.digest for edit in edits}) == len(edits)
    assert cm.transform(SITE, torch.tanh) == cm.transform(SITE, torch.tanh)
    assert cm.transform(SITE, torch.tanh) != cm.transform(SITE, torch.relu)


def test_an_edit_prints_what_it_does(model):
    assert repr(cm.steer(direction(model, 1), -8, "last", layers=[1, 2])) == (
        "Edit(Add(unit=<64>, alpha=-8.0, relative=False), site='blocks.1.hook_resid_post', "
        "at='last', layers=(1, 2))"
    )
    assert repr(cm.transform(SITE, torch.tanh)).startswith("Edit(Map(fn=tanh), site=")


def test_a_readout_is_a_value():
    answers = ["Paris", "Rome"]
    readout = cm.LogitDiff(answers, pd.Series(["Lyon", "Milan"], index=[7, 3]))
    answers[0] = "Nice"
    assert readout == cm.LogitDiff(("Paris", "Rome"), ["Lyon", "Milan"])
    assert readout.digest != cm.LogitDiff(["Lyon", "Milan"], ["Paris", "Rome"]).digest
    for unordered in ({"Paris", "Rome"}, {"a": "Paris"}, 7):
        with pytest.raises(cm.CredmechError, match="one for each prompt"):
            cm.LogProb(unordered)
