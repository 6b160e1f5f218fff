"""A patch in a subspace moves only the components in its span."""

import pytest
import torch

import credmech as cm
from tests.reference import picture, tiny
from tests.support import close, direction, shared

A, B, YES = " Yes the No a", " No the Yes the", cm.LogitDiff(" Yes", " No")


def by_hooks(name, directions, kind, layer, share=1.0):
    plain, vectors = tiny(name), torch.stack([d.vector.flatten() for d in directions])
    donor, projector = plain.activations(A, kind, layer), torch.linalg.pinv(vectors) @ vectors

    def write(h):
        h[-1] += share * (donor[-1] - h[-1]) @ projector

    return plain.margin(B, " Yes", " No", [(kind, layer, write)])


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", ["resid_post", "mlp_out", "z"])
def test_a_subspace_is_patched_at_its_own_site(name, kind):
    model = shared(name)
    directions = [direction(model, 1, seed, kind) for seed in (0, 1, 2, 0)]
    result = cm.patch(model, [A, B, A], [B, A, B], YES, subspace=directions)
    assert (result.site, result.axes) == (kind, {"layer": [1]})
    assert "rank 3" in repr(result)
    close(result.patched[0, 0], by_hooks(name, directions, kind, 1))
    there, back = cm.patch_both(model, A, B, YES, subspace=iter(directions))
    close(torch.cat([there.patched, back.patched]), result.patched[:2])


def test_layers_move_a_subspace_and_the_gradient_is_its_slope():
    model = shared("llama")
    d = direction(model, 1, kind="z")
    exact = cm.patch(model, A, B, YES, layers=[0, 2], subspace=d)
    close(exact.patched[0], [by_hooks("llama", [d], "z", layer) for layer in (0, 2)])
    estimate = cm.patch(model, A, B, YES, subspace=d, method="gradient")
    up, down = (by_hooks("llama", [d], "z", 1, share) for share in (0.05, -0.05))
    close(estimate.effect[0], (up - down) / 0.1, 2e-4)


def test_the_whole_space_is_an_ordinary_patch_of_an_image():
    model = shared("smolvlm")
    pages = [cm.Prompt("Is it?", picture(seed)) for seed in (0, 1)]
    axes = [cm.Direction("blocks.1.hook_resid_pre", row) for row in torch.eye(model.d_model)]
    whole = cm.patch_image(model, *pages, YES, grid=(1, 2), layers=1)
    close(cm.patch_image(model, *pages, YES, grid=(1, 2), subspace=axes).patched, whole.patched)


def test_a_subspace_that_does_not_fit_is_refused():
    model = shared("llama")
    d = direction(model, 1, kind="mlp_out")
    for options, said in [
        ({"site": "resid_post", "subspace": d}, "lies at blocks.1.hook_mlp_out"),
        ({"subspace": [d, direction(model, 2)]}, "Say where"),
        ({"subspace": cm.Direction(d.site, torch.ones(3))}, "width 3"),
        ({"subspace": cm.Direction(d.site, d.vector, shared("gpt2").origin)}, "another model"),
        ({"subspace": direction(model, 1, kind="z"), "heads": 0}, "whole site"),
        ({"subspace": d, "site": "pattern", "layers": 1}, "no subspace"),
        ({"subspace": []}, "Direction"),
        ({"subspace": {d.site: d}}, "dict"),
        ({"subspace": torch.eye(2)}, "Direction"),
    ]:
        with pytest.raises(cm.CredmechError, match=said):
            cm.patch(model, A, B, YES, **options)
