"""Edits of some heads or neurons, zeros, and seeded noise."""

import pytest
import torch

import credmech as cm
from tests import reference
from tests.support import NOTE, TEXTS, close, prompt, shared, taking

Z, STREAM = "blocks.1.attn.hook_z", "blocks.1.hook_resid_post"
HEADS, OTHERS = [3, 1], [0, 2]
CITIES = cm.LogitDiff("Paris", "Parma")


@pytest.fixture
def model():
    return shared("llama")


@pytest.fixture
def prompts(model):
    return [prompt(model, text) for text in TEXTS]


def seen(model, edits=(), site=Z, **options):
    return cm.cache(model, prompt(model, TEXTS[0]), site, "all", edits=edits, **options)[site][0]


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def test_zeroed_heads_equal_torch_hooks_in_each_layer(model, prompts):
    plain = reference.tiny("llama")

    def hooks(where):
        def drop(z):
            z.view(len(z), 4, -1)[where, 1::2] = 0

        return [("z", layer, drop) for layer in (0, 2)]

    edit = cm.zero("z", "cue", layers=[0, -2], heads=HEADS)
    expected = [plain.margin(p, "Paris", "Parma", hooks(plain.span(p, NOTE))) for p in prompts]
    close(cm.score(model, prompts, CITIES, edit), expected)
    assert not seen(model, cm.zero(STREAM), STREAM).any()


def test_each_edit_changes_the_selected_heads_and_no_others(model):
    z = seen(model)
    v, part = randn(*z.shape[1:]), z[:, HEADS]
    d, norms = cm.Direction(Z, v), z.flatten(1).norm(dim=1)[:, None, None]
    unit, mix = v[HEADS] / v[HEADS].norm(), randn(2, 2)

    def along(x):
        return (x * unit).sum((-2, -1), keepdim=True) * unit

    cases = [
        (cm.steer(d, 3.0, heads=HEADS), part + 3 * d.unit[HEADS]),
        (cm.steer(cm.Direction(Z, v.flatten()), 3.0, heads=HEADS), part + 3 * d.unit[HEADS]),
        (cm.steer(d, 0.5, relative=True, heads=HEADS), part + 0.5 * norms * d.unit[HEADS]),
        (cm.ablate(d, heads=HEADS), part - along(part)),
        (cm.ablate(d, to=v**2, heads=HEADS), part + along(v[HEADS] ** 2 - part)),
        (cm.interpolate(Z, v, 0.25, heads=HEADS), 0.75 * part + 0.25 * v[HEADS]),
        (cm.replace(Z, [z.flip(0)], heads=HEADS), part.flip(0)),
        (cm.replace(Z, v[:2], heads=HEADS), v[:2].expand_as(part)),
        (cm.transform(Z, lambda x: mix @ x, heads=HEADS), mix @ part),
        (cm.add_noise(Z, heads=HEADS), seen(model, cm.add_noise(Z))[:, HEADS]),
    ]
    for edit, expected in cases:
        found = seen(model, edit)
        close(found[:, HEADS], expected, 1e-5)
        close(found[:, OTHERS], z[:, OTHERS], 1e-6)


def test_a_displacement_stays_within_the_heads_of_its_edit_and_goes_as_far(model):
    z = seen(model)
    d, null = (cm.Direction(Z, randn(*z.shape[1:], seed=seed)) for seed in (0, 1))
    unit, other = (x.vector[HEADS] / x.vector[HEADS].norm() for x in (d, null))
    expected = torch.zeros_like(z)
    expected[:, HEADS] = -(z[:, HEADS] * unit).sum((1, 2), keepdim=True) * other
    close(seen(model, cm.displace(null, cm.ablate(d, heads=HEADS))) - z, expected, 1e-5)
    expected[:, HEADS] = z[:, HEADS].flatten(1).norm(dim=1)[:, None, None] * other
    close(seen(model, cm.displace(null, cm.zero(Z, heads=HEADS))) - z, expected, 1e-5)


def test_ablations_of_overlapping_heads_remove_their_joint_span(model):
    d = cm.Direction(Z, randn(*seen(model).shape[1:]))
    z = seen(model, [cm.ablate(d, heads=[0, 1]), cm.ablate(d, heads=[1, 2])])
    for heads in ([0, 1], [1, 2]):
        assert (z[:, heads] * d.unit[heads]).sum((1, 2)).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cm.zero(Z, heads=[4]), "heads 0 to 3"),
        (lambda: cm.transform(Z, torch.neg, heads=4), "heads 0 to 3"),
        (lambda: cm.ablate(cm.Direction(Z, randn(4, 16)), heads=[4]), "heads 0 to 3"),
        (lambda: cm.ablate(cm.Direction(Z, randn(64)), heads=[1]), "Reshape"),
        (lambda: cm.ablate(cm.Direction(Z, torch.eye(64)[0].view(4, 16)), heads=1), "no part"),
        (lambda: cm.zero(Z, heads=[-1]), "count from 0"),
        (lambda: cm.zero(Z, heads=torch.tensor([True, False])), "not True or False"),
        (lambda: cm.zero(Z, heads=[1, 1]), "more than once"),
        (lambda: cm.zero(Z, heads=[]), "selects nothing"),
        (lambda: cm.zero(STREAM, heads=0), "no heads"),
        (lambda: cm.zero(Z, neurons=[0]), "no neurons"),
        (lambda: cm.zero("z"), "give layers="),
        (lambda: cm.replace(Z, randn(3, 16), heads=HEADS), r"needs \[4, 16\], or \[2, 16\]"),
        (lambda: cm.replace(Z, randn(4, 16), heads=[1, 0, 2, 3]), "another order"),
        (lambda: cm.add_noise(Z, std=-1), "at least 0"),
        (lambda: cm.add_noise(Z, seed=0.5), "whole number"),
    ],
)
def test_what_cannot_be_selected_is_an_error(model, build, message):
    with pytest.raises(cm.CredmechError, match=message):
        seen(model, build())


def test_edits_that_differ_in_selection_or_noise_are_not_equal():
    def edits():
        return [
            *(cm.zero(Z, heads=heads) for heads in (None, [0], [1])),
            *(cm.transform(Z, torch.neg, heads=heads) for heads in (None, [0], [1])),
            *(cm.add_noise(Z, std, seed=seed) for std in (0.1, 0.2) for seed in (0, 1)),
        ]

    assert edits() == edits()
    assert len({edit.digest for edit in edits()}) == len(edits())
    assert "heads=[1]" in repr(edits()[2])


def test_noise_is_gaussian_and_independent_between_tokens_layers_seeds_and_edits(model):
    def draws(layer, seed, at="all"):
        site = f"blocks.{layer}.hook_resid_post"
        edit = cm.add_noise("resid_post", 0.5, at, seed, layers=[1, 2])
        earlier = [cm.add_noise(STREAM, 0.5, at, seed)] * (layer == 2)
        return seen(model, edit, site) - seen(model, earlier, site)

    first = draws(1, 0)
    assert abs(first.std() - 0.5) < 0.03 and abs(first.mean()) < 0.04
    assert abs((first.abs() > 1).float().mean() - 0.0455) < 0.02
    for other in (first.roll(1, 0), draws(2, 0), draws(1, 1), draws(1, 0, slice(None))):
        assert abs(other.std() - 0.5) < 0.03
        assert abs(torch.corrcoef(torch.stack([first, other]).flatten(1))[0, 1]) < 0.08


def test_noise_is_the_same_in_every_batch_prompt_and_path(model, prompts):
    plain, edit = reference.tiny("llama"), cm.add_noise(STREAM, 2.0, seed=3)
    longest = cm.Prompt(prompts[1].text * 2)
    edited, clean = (
        cm.cache(model, longest, STREAM, "all", edits=e)[STREAM][0] for e in (edit, ())
    )
    hooks = [("resid_post", 1, lambda h: h.add_((edited - clean)[: len(h)]))]
    expected = [plain.margin(each, "Paris", "Parma", hooks) for each in prompts]
    with taking(model, "prefix"):
        close(cm.score(model, prompts * 4, CITIES, edit), expected * 4)
    close(cm.score(model, prompts, CITIES, edit, reuse=False), expected)
    (reply,) = cm.replies(model, prompts[2], {0: edit}, max_new_tokens=5)[0]
    assert reply.token_ids == plain.greedy(prompts[2], 5, hooks)


def test_replace_writes_one_layer_into_another_or_each_into_its_own(model, prompts):
    plain, acts = reference.tiny("llama"), cm.cache(model, prompts[::-1], "mlp_out")

    def expected(sources):
        def write(own, donor, layer):
            value = plain.activations(donor, "mlp_out", layer)[-1]
            return lambda h: h[plain.length(own) - 1].copy_(value)

        return [
            plain.log_prob(own, "Paris", [("mlp_out", n, write(own, donor, s)) for n, s in sources])
            for own, donor in zip(prompts, prompts[::-1], strict=True)
        ]

    across = cm.replace("blocks.3.hook_mlp_out", acts, "last", layers=0)
    own = cm.replace("mlp_out", acts, "last", layers=[0, 2])
    close(cm.score(model, prompts, cm.LogProb("Paris"), across), expected([(0, 3)]))
    close(cm.score(model, prompts, cm.LogProb("Paris"), own), expected([(0, 0), (2, 2)]))
    later = cm.score(model, prompts[1:], cm.LogProb("Paris"), own.for_prompts(1, 5))
    close(later, expected([(0, 0), (2, 2)])[1:])
