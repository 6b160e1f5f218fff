"""The logit lens by position. `test_patch.py` has its curve over layers."""

import pandas as pd
import pytest
import torch

import credmech as cm
from tests import reference
from tests.reference import adding, picture
from tests.support import TEXTS, close, counting, direction, prompt, ragged, shared


def lens_logits(plain, sample, layer, hooks=()):
    """`[position, vocab]`: the last block's output is swapped for that of `layer`."""
    state = plain.activations(sample, "resid_post", layer, hooks=hooks)
    return plain.logits(plain.inputs(sample), [("resid_post", -1, lambda h: h.copy_(state))])


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma4"])
def test_the_words_on_image_tokens_are_those_of_the_models_own_norm_head_and_cap(name):
    model, plain = shared(name), reference.tiny(name)
    prompts, d = ragged(model)[:2], direction(model, 0)
    lens = cm.logit_lens(model, prompts, at="image", top=3, words=" the", edits=cm.steer(d, 5.0))
    table = lens.table
    for index, sample in enumerate(prompts):
        hooks, where = [("resid_post", 0, adding(5 * d.unit))], plain.image_positions(sample)
        expected = lens_logits(plain, sample, 1, hooks)[where].softmax(-1)
        rows = table[(table["prompt"] == index) & (table["layer"] == 1)]
        best = expected.topk(3)
        assert rows["position"].unique().tolist() == where
        assert rows["word"].tolist() == [
            plain.tokenizer.decode([n]) for n in best.indices.flatten()
        ]
        close(torch.tensor(rows["probability"].to_numpy()), best.values.flatten())
        close(lens.word_probabilities[index][1], expected[:, plain.ids(" the")], 1e-6)


@pytest.mark.parametrize("hooked", [False, True])
def test_any_readout_is_read_at_any_position(hooked):
    model, plain = shared("llama"), reference.tiny("llama")
    log_p, final = (lens_logits(plain, TEXTS[0], n).log_softmax(-1)[2:5] for n in (1, -1))
    the, a = plain.ids(" the") + plain.ids(" a")
    expected = [
        (cm.LogitDiff(" the", " a"), log_p[:, the] - log_p[:, a]),
        (cm.Metric(lambda x, ids: x.log_softmax(-1)[0, ids], [7]), log_p[:, 7]),
        (cm.KL(), (final.exp() * (final - log_p)).sum(-1)),
    ]
    with model.hooks([("blocks.0.hook_resid_pre", lambda h, hook: h)] * hooked):
        for readout, values in expected:
            lens = cm.logit_lens(model, TEXTS[0], readout, at=slice(2, 5), layers=[0, 1])
            close(lens.values[0][1], values)
            assert lens.top_ids[0][1, :, 0].equal(log_p.argmax(-1))
            close(cm.logit_lens(model, TEXTS[0], readout, at=3).values[1, 0], values[1])
        assert cm.logit_lens(model, TEXTS, cm.KL()).values[-1].abs().max() < 1e-9


def test_the_lens_takes_one_pass_and_a_bounded_number_of_logits(monkeypatch):
    model = shared("llama")
    whole = cm.logit_lens(model, TEXTS[0], at="all")
    room = 8 * 4 * model.hf.config.vocab_size
    monkeypatch.setattr("credmech.engine.plan.budget.Budget.logit_bytes", room)
    last = model.hf.model.layers[-1].mlp.up_proj
    with counting(last) as tokens, counting(model.hf.lm_head) as reads:
        chunked = cm.logit_lens(model, TEXTS[0], at="all")
    assert tokens == [len(model.tokens(TEXTS[0]))] and max(reads) == 8
    close(chunked.top_probabilities[0], whole.top_probabilities[0])


def test_the_overlay_puts_each_tokens_word_in_its_place_and_survives_saving(tmp_path):
    model, plain = shared("qwen2_5_vl"), reference.tiny("qwen2_5_vl")
    picture(0, (112, 56)).save(tmp_path / "page.png")
    frame = pd.DataFrame({"prompt": [prompt(model, "Hi", tmp_path / "page.png")], "tier": "high"})
    cm.logit_lens(model, frame, at="image", words=[" the"]).save(tmp_path / "lens")
    (tmp_path / "page.png").unlink()
    lens = cm.load_result(tmp_path / "lens")
    sample = prompt(model, "Hi", picture(0, (112, 56)))
    expected = lens_logits(plain, sample, 1)[plain.image_positions(sample)].softmax(-1)
    rows, columns = (plain.inputs(sample)["image_grid_thw"][0, 1:] // 2).tolist()
    drawn = torch.tensor(lens.overlay(layer=1, word=" the").data[0].z)
    close(drawn, expected[:, plain.ids(" the")].view(rows, columns), 1e-6)
    word = plain.tokenizer.decode([expected[0].argmax()])
    assert lens.plot().data[0].text[1][0] == word.replace("\n", "↵")
    assert set(lens.table["tier"]) == {"high"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lens: lens(cm.LogProb(" Parma is large"), at="all"), "several tokens"),
        (lambda lens: lens(cm.LogProb(" Parma is large"), at=2), "several tokens"),
        (lambda lens: lens(words=["Parma is large"]), "must be one token"),
        (lambda lens: lens(top=0), "top must be"),
        (lambda lens: lens(at="generated"), "no reply"),
        (lambda lens: lens().overlay(), "lies in image 0"),
        (lambda lens: lens(layers=[0]).overlay(layer=1), "has no layer 1"),
        (lambda lens: lens().plot(word=" the"), "pass words="),
    ],
)
def test_what_the_lens_cannot_show_is_named(call, message):
    with pytest.raises(cm.CredmechError, match=message):
        call(lambda *readout, **more: cm.logit_lens(shared("llama"), TEXTS[0], *readout, **more))
