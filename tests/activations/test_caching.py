import pandas as pd
import pytest
import torch

import credmech as cm
from tests import reference
from tests.support import NOTE, TEXTS, close, counting, fresh, prompt, shared


def test_shapes_follow_the_positions():
    model = shared("gpt2")
    last = cm.cache(model, TEXTS, layers=[0, -1])
    assert list(last) == ["blocks.0.hook_resid_post", "blocks.3.hook_resid_post"]
    assert last["resid_post", -1] is last["blocks.3.hook_resid_post"]
    assert (
        last["resid_post", 3].shape
        == cm.cache(model, TEXTS, at=2)["resid_post", 3].shape
        == (3, 64)
    )
    assert cm.cache(model, TEXTS, "z")["z", 0].shape == (3, 4, 16)
    whole = cm.cache(model, TEXTS, at="all")["resid_post", 0]
    assert [rows.shape for rows in whole] == [(len(model.tokens(text)), 64) for text in TEXTS]
    with pytest.raises(KeyError, match="was not cached"):
        last["resid_post", 1]


def test_pooling_and_running_means_average_each_prompt_first():
    model, plain = shared("llama"), reference.tiny("llama")
    prompts = [prompt(model, text) for text in TEXTS]
    for at, where in [("cue", lambda p: plain.span(p, NOTE)), ("all", lambda p: slice(None))]:
        expected = torch.stack(
            [plain.activations(p, "mlp_out", 2)[where(p)].mean(0) for p in prompts]
        )
        close(cm.cache(model, prompts, "mlp_out", at, pool="mean")["mlp_out", 2], expected)
        close(cm.mean_activations(model, prompts, "mlp_out", at)["mlp_out", 2][0], expected.mean(0))


@pytest.mark.parametrize("at", ["last", slice(-2, None)])
def test_no_view_keeps_a_longer_tensor_alive(at):
    values = cm.cache(shared("gpt2"), [TEXTS[0] * 10, TEXTS[1]], at=at)["resid_post", 1]
    for value in [values] if at == "last" else values:
        assert value.untyped_storage().nbytes() == value.nbytes


def test_the_model_stops_after_the_last_layer_asked_for():
    model, plain = fresh("llama"), reference.tiny("llama")
    prompts = [cm.Prompt(TEXTS[1] + ending) for ending in ("?", "!", " Well?")]
    with counting(model.anatomy.blocks[2].self_attn.q_proj) as later:
        found = cm.cache(model, prompts, layers=[1])["resid_post", 1]
    assert later == []
    close(found, [plain.activations(each, "resid_post", 1)[-1] for each in prompts])


def test_token_losses_are_the_models_own():
    plain = reference.tiny("gpt2")
    for text, losses in zip(TEXTS, cm.token_loss(shared("gpt2"), TEXTS), strict=True):
        ids = plain.inputs(text)["input_ids"]
        close(losses.mean(), plain.hf(ids, labels=ids).loss.detach())


def test_a_readout_scores_the_same_pass_and_the_answer_is_not_cached():
    model, plain = shared("llama"), reference.tiny("llama")
    prompts, readout = [prompt(model, text) for text in TEXTS], cm.LogitDiff("Yes, it is", "No")
    frame = pd.DataFrame({"prompt": prompts, "score": ["a", "b", "c"]}, index=[7, 3, 5])
    acts = cm.cache(model, frame, "mlp_out", "all", layers=[2], readout=readout)
    for found, each in zip(acts["mlp_out", 2], prompts, strict=True):
        close(found, plain.activations(each, "mlp_out", 2))
    expected = cm.measure(model, frame, readout, reuse=False).reset_index(drop=True)
    pd.testing.assert_frame_equal(acts.labels, expected.drop(columns="prompt"), atol=1e-4)
    with pytest.raises(cm.CredmechError, match="patterns cannot be cached"):
        cm.cache(model, prompts, "pattern", readout=readout)


def test_the_table_has_each_prompts_norm_in_a_cache_and_in_a_store(tmp_path):
    model, plain = shared("gpt2"), reference.tiny("gpt2")
    frame = pd.DataFrame({"prompt": TEXTS, "topic": list("abc")})
    expected = [plain.activations(text, "mlp_out", 1).norm(dim=1).mean() for text in TEXTS]
    for store in (None, tmp_path):
        acts = cm.cache(model, frame, "mlp_out", "all", layers=1, store=store)
        close(torch.tensor(acts.table["norm"]).float(), expected)
        assert acts.table["topic"].tolist() == list("abc")
        assert acts.plot().data[0].x[0] == pytest.approx(acts.table["norm"].mean())


def test_a_cache_and_a_store_judge_a_first_token_by_its_own_prompt(tmp_path):
    model = fresh("gpt2")
    short, long = "a b c", "the cat sat on the mat and then the cat sat on the mat again"

    def hook(module, inputs, h):
        h[:, 0] *= 20
        return h * 100 if h.shape[1] == len(model.tokens(long)) else h

    with model.hf.transformer.h[0].register_forward_hook(hook):
        both = [
            cm.cache(model, [short, long], at="all", layers=0, store=store)
            for store in (None, tmp_path)
        ]
    expected = sum(rows[0] / len(rows) for rows in both[0]["resid_post", 0]) / 2
    for acts in both:
        close(acts.first_token(("resid_post", 0)).float(), expected, 1e-3)
