import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import r2_score

import credmech as cm
from tests.sae.data import SITE, foreign, hooked, sentences, tiny


def test_the_spliced_loss_and_readout_equal_those_under_a_torch_hook():
    model, prompts = tiny(), sentences(6)
    sae = foreign(model.d_model)
    reference = torch.cat([hooked(model, text)[1] for text in prompts])
    changes = [None, sae, lambda h: reference.mean(0).expand_as(h)]
    runs = [[hooked(model, text, change)[0] for text in prompts] for change in changes]
    targets = [run.logits.shape[1] - 1 for run in runs[0]]
    losses = [sum(r.loss * n for r, n in zip(each, targets, strict=True)) for each in runs]
    scores = [[float(run.logits[0, -1, 7]) for run in each] for each in runs]

    found = cm.evaluate_splice(model, sae, prompts, reference, readout=lambda logits: logits[:, 7])

    row = found.iloc[0]
    expected = [float(loss) / sum(targets) for loss in losses]
    assert row[["loss", "loss_spliced", "loss_ablated"]].tolist() == pytest.approx(expected, 1e-5)
    assert row["readout_kept"] == pytest.approx(r2_score(scores[0], scores[1]), rel=1e-3)


@pytest.mark.slow
def test_a_perfect_sae_keeps_all_of_a_real_models_loss_and_the_mean_keeps_none():
    model = cm.load("openai-community/gpt2")
    prompts = [f"{start}, two, three, four, five, six" for start in ("One", "So one", "And one")]
    reference = cm.cache(model, prompts, "blocks.3.hook_resid_post", "all")
    rows = torch.cat(reference["resid_post", 3])
    ordinary = rows[rows.norm(dim=1) < 1000]
    perfect = foreign(768, "standard", metadata={"hook_name": "blocks.3.hook_resid_post"})
    both = torch.cat([torch.eye(768), -torch.eye(768)])
    zeros = {"b_enc": torch.zeros(1536), "b_dec": ordinary.mean(0)}
    perfect.load_state_dict({"W_enc": both.T, "W_dec": both, **zeros})
    blind = foreign(768, "standard", metadata={"hook_name": "blocks.3.hook_resid_post"})
    blind.load_state_dict({"W_enc": 0 * both.T, "W_dec": both, **zeros})

    found = cm.evaluate_splice(model, [perfect, blind], prompts, reference, at=slice(1, None))

    assert found["loss_kept"].tolist() == pytest.approx([1, 0], abs=1e-3)
    assert cm.evaluate_sae(blind, reference).outliers == pytest.approx(3 / len(rows))


@pytest.mark.slow
def test_copies_of_a_prompt_in_one_group_do_not_narrow_the_interval():
    model = cm.load("distilbert/distilgpt2")
    prompts = [f"{start} one, two, three, four, five" for start in ("So", "And", "Now", "Say", "A")]
    reference, sae = cm.cache(model, prompts, SITE, "all"), foreign(768, "standard")
    both = torch.cat([torch.eye(768), -torch.eye(768)])
    zeros = {"b_enc": torch.zeros(1536), "b_dec": torch.zeros(768)}
    sae.load_state_dict({"W_enc": both.T, "W_dec": both / 2, **zeros})
    copies = pd.DataFrame({"prompt": prompts * 2, "text": list(range(5)) * 2})
    once, grouped, apart = (
        cm.evaluate_splice(model, sae, given, reference, groups=groups).iloc[0]
        for given, groups in [(prompts, None), (copies, "text"), (copies, None)]
    )
    bounds = ["loss_low", "loss_high"]
    assert grouped[bounds].tolist() == pytest.approx(once[bounds].tolist(), abs=1e-4)
    assert grouped.loss_low < apart.loss_low < apart.loss_high < grouped.loss_high


def test_image_placeholders_do_not_count_towards_the_loss():
    model = tiny("smolvlm")
    prompts = [cm.Prompt("What?", Image.new("RGB", (40, 40), color)) for color in ("red", "blue")]
    reference = cm.cache(model, prompts, SITE, "all")
    found = cm.evaluate_splice(model, foreign(model.d_model), prompts, reference)
    is_text = torch.tensor([token != "<image>" for token in model.tokens(prompts[0])[1:]])
    assert not is_text.all()
    expected = torch.stack(cm.token_loss(model, prompts))[:, is_text].mean()
    assert found["loss"].item() == pytest.approx(float(expected), rel=1e-5)
