import copy

import pytest
import torch

import credmech as cm
from tests.sae.data import SITE, TEXT, foreign, hooked, sentences, tiny

cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
kinds = pytest.mark.parametrize(
    "config",
    [
        {},
        {"rescale_acts_by_decoder_norm": True},
        {"apply_b_dec_to_input": False},
        {"architecture": "standard", "normalize_activations": "constant_norm_rescale"},
        {"architecture": "jumprelu", "normalize_activations": "layer_norm"},
        {"architecture": "gated"},
        {"architecture": "matching_pursuit", "max_iterations": 3},
    ],
    ids=str,
)


def logit(logits):
    return logits[:, 7]


def assert_edit_is(edit, change, model=None):
    expected = hooked(tiny(), TEXT, change)[0].logits[:, -1, 7]
    assert not torch.allclose(expected, cm.score(tiny(), [TEXT], logit), atol=1e-3)
    found = cm.score(model or tiny(), [TEXT], logit, [edit])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@kinds
def test_splicing_equals_a_torch_hook_that_calls_the_sae(config):
    sae = foreign(tiny().d_model, **config)
    assert_edit_is(cm.splice(sae), sae)


@kinds
def test_clamping_moves_only_the_chosen_features_and_keeps_the_error(config):
    sae = foreign(tiny().d_model, **config)

    def change(h):
        error = h - sae(h)
        features = sae.encode(h)
        features[:, 3], features[:, 9] = 6.0, 0.0
        return sae.decode(features) + error

    assert_edit_is(cm.clamp(sae, {3: 6.0, 9: 0.0}), change)


@pytest.mark.parametrize("device", [pytest.param(name, marks=cuda) for name in ("cpu", "cuda")])
def test_an_sae_on_either_device_splices_into_a_model_on_the_gpu(device):
    on_gpu = cm.load(tiny().name, device_map="cuda")
    edit = cm.splice(foreign(on_gpu.d_model).to(device))
    assert_edit_is(edit, foreign(on_gpu.d_model), on_gpu)


@pytest.mark.parametrize("rescale", [False, True])
def test_a_features_direction_is_what_one_unit_of_it_decodes_to(rescale):
    sae = foreign(tiny().d_model, rescale_acts_by_decoder_norm=rescale)
    written = sae.decode(torch.eye(sae.cfg.d_sae)[3]) - sae.b_dec
    direction = cm.feature_direction(sae, 3)
    torch.testing.assert_close(direction.vector, written)
    assert_edit_is(cm.steer(direction, 2.0), lambda h: h + 2 * written / written.norm())


def test_an_sae_trained_on_transformerlens_centred_stream_gets_centred_rows():
    metadata = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    with pytest.warns(UserWarning):
        sae = foreign(tiny().d_model, metadata=metadata)
    assert_edit_is(cm.splice(sae), lambda h: sae(h - h.mean(-1, keepdim=True)))
    x = torch.randn(50, sae.cfg.d_in)
    assert cm.evaluate_sae(sae, x + 5).fvu == pytest.approx(cm.evaluate_sae(sae, x).fvu, rel=1e-3)


def test_an_attention_sae_is_spliced_over_all_heads_and_left_as_it_was():
    model, site = tiny(), "blocks.1.attn.hook_z"
    sae = foreign(model.d_model, metadata={"hook_name": site}, reshape_activations="hook_z")
    found = cm.cache(model, [TEXT], site, "all", edits=[cm.splice(sae)])[site][0]
    torch.testing.assert_close(found, sae(cm.cache(model, [TEXT], site, "all")[site][0]))


@pytest.mark.parametrize("name", ["transformer.h.1", "model.layers.1", "blocks.1.hook_out"])
def test_other_names_for_a_blocks_output_are_understood(name):
    assert cm.feature_direction(foreign(8, metadata={"hook_name": name}), 0).site == SITE


def test_an_sae_of_another_model_or_width_is_refused_with_both_names(tmp_path):
    other, prompts = tiny("llama"), sentences(9)
    sae = cm.train_sae(cm.cache(tiny(), prompts, SITE, "all"), k=2, expansion=1, steps=2)
    cm.save_sae(sae, tmp_path / "sae")
    sae = cm.load_sae(tmp_path / "sae")
    store = cm.collect(other, prompts, SITE, out=tmp_path / "store")
    for use in (
        lambda: cm.score(other, [TEXT], logit, [cm.splice(sae)]),
        lambda: cm.score(other, [TEXT], logit, [cm.steer(cm.feature_direction(sae, 0), 1)]),
        lambda: cm.evaluate_sae(sae, store),
        lambda: cm.top_examples(sae, store, 0),
    ):
        with pytest.raises(cm.CredmechError) as error:
            use()
        assert tiny().name in str(error.value) and other.name in str(error.value)
    with pytest.raises(cm.CredmechError, match=f"width 8.*width {other.d_model}"):
        cm.score(other, [TEXT], logit, [cm.clamp(foreign(8), {0: 1.0})])


def test_an_sae_with_unknown_names_works_once_it_is_bound_to_the_model():
    sae = foreign(tiny().d_model, metadata={"model_name": "theirs", "hook_name": "layer_one"})
    with pytest.raises(cm.CredmechError, match="bind_sae"):
        cm.splice(sae)
    assert_edit_is(cm.splice(cm.bind_sae(sae, tiny(), SITE)), sae)


def test_a_transformerlens_alias_names_the_model_on_the_hub():
    sae = foreign(8, metadata={"model_name": "gpt2-small"})
    assert cm.feature_direction(sae, 0).origin.name == "gpt2"


def test_what_would_give_wrong_numbers_is_refused():
    with pytest.raises(cm.CredmechError, match="one site to another"):
        cm.splice(foreign(8, "transcoder", d_out=8, apply_b_dec_to_input=False))
    with pytest.raises(cm.CredmechError, match="single head"):
        cm.splice(foreign(8, metadata={"hook_head_index": 0}))
    with pytest.raises(cm.CredmechError, match="from 0 to 15, not -1"):
        cm.feature_direction(foreign(8), -1)
    with pytest.raises(cm.CredmechError, match="finite number"):
        cm.clamp(foreign(8), {0: float("nan")})
    with pytest.raises(cm.CredmechError, match="not in its weights"):
        cm.splice(foreign(8, normalize_activations="expected_average_only_in"))


@kinds
@pytest.mark.parametrize("make", [cm.splice, lambda sae: cm.clamp(sae, {3: 6.0})])
def test_an_edit_keeps_the_sae_as_it_was(config, make):
    sae = foreign(tiny().d_model, **config)
    state = torch.get_rng_state()
    edit, again = make(sae), make(sae)
    assert torch.equal(state, torch.get_rng_state())
    assert edit.ops[0].sae is again.ops[0].sae
    before = cm.score(tiny(), [TEXT], logit, edit)
    sae.W_dec.data *= -3
    for same in (edit, copy.deepcopy(edit)):
        assert torch.equal(cm.score(tiny(), [TEXT], logit, same), before)
    assert edit == again != make(sae)
    assert not torch.allclose(cm.score(tiny(), [TEXT], logit, make(sae)), before, atol=1e-3)
    assert "0x" not in repr(edit) and " SAE, " in repr(edit)


def test_a_hook_on_an_sae_stays_in_force_in_its_edit():
    sae = foreign(tiny().d_model)
    sae.hook_sae_acts_post.add_hook(lambda acts, hook: acts * 3)
    assert_edit_is(cm.splice(sae), sae)
