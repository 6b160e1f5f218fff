import pandas as pd
import pytest
import torch
from torch.nn.functional import normalize

import credmech as cm
from tests.reference import picture
from tests.sae.data import SITE, foreign, hooked, sentences, tiny
from tests.support import close, plain_of, ragged

READOUT = cm.LogitDiff(" Yes", " No")


def without(sae, feature, share=1.0, at=slice(None)):
    """In place, through the SAE's own encode and decode."""

    def change(h):
        before = sae(h[at])
        features = sae.encode(h[at])
        features[..., feature] *= 1 - share
        h[at] += sae.decode(features) - before

    return change


@pytest.mark.parametrize(
    ("family", "architecture", "config", "answers"),
    [
        ("gpt2", "topk", {}, (" Yes", " No")),
        ("llama", "topk", {"rescale_acts_by_decoder_norm": True}, ("Paris is big", "No")),
        ("qwen2_5_vl", "standard", {"normalize_activations": "layer_norm"}, ("Yes", "No")),
    ],
)
def test_effects_equal_plain_hooks_and_estimates_their_slope(family, architecture, config, answers):
    model = tiny(family)
    plain, prompts = plain_of(model, family), ragged(model)
    sae = foreign(model.d_model, architecture, **config)

    found = cm.feature_effects(model, sae, prompts, cm.LogitDiff(*answers), top=3, at="all")

    def margins(*hook):
        hooks = [("resid_post", 1, without(sae, *hook))] if hook else []
        return torch.stack([plain.margin(prompt, *answers, hooks) for prompt in prompts])

    table = found.table
    assert list(table)[:3] == ["feature", "estimate", "effect"] and len(table) == 3
    assert table["effect"].abs().is_monotonic_decreasing and table["effect"].abs().min() > 1e-3
    for feature in set(found.estimates.abs().topk(3).indices.tolist()) - set(table["feature"]):
        assert (margins(feature) - margins()).mean().abs() < table["effect"].abs().min()
    for row, effects in zip(table.itertuples(), found.effects, strict=True):
        close(effects, margins(row.feature) - margins())
        slope = (margins(row.feature, 0.02) - margins(row.feature, -0.02)).mean() / 0.04
        assert row.effect == pytest.approx(float(effects.mean()), abs=1e-6)
        assert row.estimate == pytest.approx(float(slope), rel=0.02, abs=5e-4)


def test_a_planted_cause_is_found_beside_a_decoy_that_correlates_as_well():
    """Both read the same direction of the last block, but only one writes along the readout's."""
    model, prompts = tiny(), sentences(40)
    last, hf = model.n_layers - 1, model.hf
    yes, no = (model.tokenizer.encode(word)[0] for word in (" Yes", " No"))
    along = hf.transformer.ln_f.weight * (hf.lm_head.weight[yes] - hf.lm_head.weight[no])
    along = normalize(along.detach() - along.detach().mean(), dim=0)
    states = torch.stack([hooked(model, text, layer=last)[1][-1] for text in prompts])
    sae = foreign(model.d_model, "standard", {"hook_name": f"blocks.{last}.hook_resid_post"})
    decoy, cause = 3, 7
    sae.b_dec.zero_(), sae.b_enc.fill_(-1e4)
    sae.W_enc[:, [decoy, cause]] = along[:, None]
    sae.b_enc[[decoy, cause]] = -(states @ along).min()
    sae.W_dec[cause], sae.W_dec[decoy] = along, model.d_model**-0.5  # A norm ignores the latter.

    ranking = cm.rank_features(sae, states, cm.score(model, prompts, READOUT)).table
    table = cm.feature_effects(model, sae, prompts, READOUT).table

    assert set(ranking["feature"]) == {decoy, cause} and (ranking["r_held_out"] > 0.9).all()
    assert table["feature"].tolist() == [cause, decoy]
    assert table["high"][0] < -0.1 and table["effect"][1] == pytest.approx(0, abs=1e-4)


def test_a_cause_that_makes_up_its_tokens_state_is_found_though_its_gradient_is_flat():
    model, text = tiny(), sentences(1)
    last = model.n_layers - 1
    state = hooked(model, text[0], layer=last)[1][-1]
    sae = foreign(model.d_model, "standard", {"hook_name": f"blocks.{last}.hook_resid_post"})
    sae.W_enc.zero_(), sae.b_enc.fill_(1e-3)
    sae.b_enc[5], sae.W_dec[5] = 2, state  # Without it, the state is turned around.
    found = cm.feature_effects(model, sae, text, READOUT, top=2, at="last")
    assert 5 not in found.estimates.abs().topk(20).indices and found.features[0] == 5
    assert found.table["effect"].tolist() == pytest.approx(found.effects[:, 0].tolist())


def test_features_of_the_first_token_are_marked():
    model, texts = tiny(), sentences(4)
    sae = foreign(model.d_model)
    found = cm.feature_effects(model, sae, texts, READOUT)
    acts = [sae.encode(hooked(model, text)[1])[:, found.features] for text in texts]
    close(found.first_token, sum(each[0] for each in acts) / torch.cat(acts).sum(0))
    assert found.table["first_token"].max() > 0.1


def test_given_features_are_removed_only_where_asked_and_groups_count_once():
    model, plain = tiny(), plain_of(tiny(), "gpt2")
    frame = pd.DataFrame({"prompt": sentences(5), "topic": list("aaaab")})
    sae = foreign(model.d_model, "standard")
    sae.b_enc[4], sae.b_enc[2] = -1e4, 3
    found = cm.feature_effects(
        model, sae, frame, READOUT, features=[4, 2], at="last", groups="topic"
    )
    hooks = [("resid_post", 1, without(sae, 2, at=slice(-1, None)))]
    changes = [
        plain.margin(text, " Yes", " No", hooks) - plain.margin(text, " Yes", " No")
        for text in frame["prompt"]
    ]
    assert found.table[["feature", "fires"]].to_numpy().tolist() == [[4, 0], [2, 1]]
    assert found.table["effect"].tolist() == pytest.approx(
        [0, float(sum(changes[:4]) / 8 + changes[4] / 2)], abs=1e-4
    )
    alone = [
        cm.feature_effects(model, sae, part, READOUT, at="last") for part in (frame[:4], frame[4:])
    ]
    close(found.estimates, (alone[0].estimates + alone[1].estimates) / 2)


@pytest.mark.parametrize("answers", [("Yes", "No"), ("Paris is big", "No")])
def test_an_encoders_features_are_removed_and_clamped_at_every_patch(answers):
    model, site = tiny("smolvlm"), "vision.blocks.0.hook_resid_post"
    plain, readout = plain_of(model, "smolvlm"), cm.LogitDiff(*answers)
    prompts = [cm.Prompt("What is it?", picture(seed, (64, 64))) for seed in range(2)]
    block = model.hf.model.vision_model.encoder.layers[0]
    sae = foreign(block.embed_dim, metadata={"hook_name": site})

    found = cm.feature_effects(model, sae, prompts, readout, top=2)

    def margins(*hook):
        change = without(sae, *hook) if hook else lambda h: None
        with block.register_forward_hook(lambda module, inputs, output: change(output)):
            return torch.stack([plain.margin(prompt, *answers) for prompt in prompts])

    for feature, effects in zip(found.features, found.effects, strict=True):
        close(effects, margins(feature) - margins())
        close(cm.score(model, prompts, readout, cm.clamp(sae, {feature: 0})), margins(feature))
        slope = (margins(feature, 0.02) - margins(feature, -0.02)).mean() / 0.04
        assert found.estimates[feature] == pytest.approx(float(slope), rel=0.03, abs=5e-4)
    assert found.effects.abs().max() > 1e-2


@pytest.mark.parametrize(
    ("width", "options", "message"),
    [
        (0, {"readout": cm.KL()}, "gradient there is 0"),
        (0, {"top": 0}, "top must be"),
        (0, {"features": [10**6]}, "run from 0 to"),
        (1, {}, "of width"),
    ],
)
def test_what_cannot_be_measured_is_refused(width, options, message):
    sae = foreign(tiny().d_model + width)
    with pytest.raises(cm.CredmechError, match=message):
        cm.feature_effects(tiny(), sae, sentences(2), **{"readout": READOUT} | options)


def test_an_sae_that_never_fires_has_no_effects():
    sae = foreign(tiny().d_model, "standard", {"hook_name": SITE})
    sae.b_enc.fill_(-1e4)
    with pytest.raises(cm.CredmechError, match="No feature of this SAE is active"):
        cm.feature_effects(tiny(), sae, sentences(2), READOUT)


def test_a_16_bit_sae_and_inference_mode_change_no_effect():
    sae = foreign(tiny().d_model, apply_b_dec_to_input=False)
    sae.b_dec *= 300
    with torch.inference_mode():
        found = cm.feature_effects(tiny(), sae.to(torch.bfloat16), sentences(4), READOUT, top=3)
    assert found == cm.feature_effects(tiny(), sae.to(torch.float32), sentences(4), READOUT, top=3)
