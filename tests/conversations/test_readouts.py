"""`Choice`, `Loss` and `KL` over positions, against plain transformers."""

import pandas as pd
import pytest
import torch

import credmech as cm
from tests import reference
from tests.support import NOTE, TEXTS, close, direction, fresh, prompt, ragged, shared
from tests.tiny import FAMILIES

CITIES = ["Paris", "Parma", "Rome is it", "X"]


def option_log_probs(plain, text, options, hooks=()):
    return torch.stack([plain.log_prob(text, option, hooks) for option in options])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_choice_scores_every_option_whole(name):
    model, plain = shared(name), reference.tiny(name)
    prompts, push = ragged(model), direction(model, 1)
    options, correct = [CITIES, CITIES[:3], ["A", "B"]], [3, "Parma", 0]
    edit, hooks = cm.steer(push, 5.0), [("resid_post", 1, reference.adding(5 * push.unit))]
    log_p = [option_log_probs(plain, p, o, hooks) for p, o in zip(prompts, options, strict=True)]
    places = [3, 1, 0]
    shares = [values.log_softmax(0)[n] for values, n in zip(log_p, places, strict=True)]
    close(cm.score(model, prompts, cm.Choice(options, correct), edit), shares, 5e-4)
    table = cm.measure(model, prompts, cm.Choice(options, correct, "accuracy"), edit)
    assert table["score"].tolist() == [v.argmax() == n for v, n in zip(log_p, places, strict=True)]
    assert table["mass"][2] == pytest.approx(float(log_p[2].exp().sum()), rel=1e-3)


def test_a_choice_is_patched_exactly_and_by_gradients_where_it_has_them():
    model = shared("llama")
    pair = [prompt(model, f"Is it {sign}? {NOTE}") for sign in "1?"]
    choice = cm.Choice(CITIES, "Parma")
    parts = [cm.patch(model, *pair, cm.LogProb(city), at="cue").patched for city in CITIES]
    close(cm.patch(model, *pair, choice, at="cue").patched, torch.stack(parts).log_softmax(0)[1])
    with pytest.raises(cm.CredmechError, match="differ only in their last token"):
        cm.patch(model, *pair, choice, method="gradient")
    # d log sigmoid(x) = (1 − sigmoid(x)) dx.
    letters, margin = (
        cm.patch(model, *pair, readout, method="gradient")
        for readout in (cm.Choice(["A", "B"], "A"), cm.LogitDiff("A", "B"))
    )
    close(letters.effect, margin.effect * (1 - margin.recipient.sigmoid()))
    with pytest.raises(cm.CredmechError, match="no gradient"):
        cm.patch(model, *pair, cm.Choice(["A", "B"], 0, "accuracy"), method="gradient")


def test_a_choice_takes_a_tables_columns_in_the_prompts_order():
    model = shared("llama")
    frame = pd.DataFrame({"prompt": TEXTS, "a": list("ABC"), "b": list("XYZ"), "right": [0, 1, 1]})
    expected = cm.score(model, TEXTS, cm.Choice([["A", "X"], ["B", "Y"], ["C", "Z"]], list("AYZ")))
    close(cm.score(model, frame, cm.Choice(frame[["a", "b"]], frame["right"])), expected)
    for options, correct in [(frame[["a", "b"]][::-1], 0), (["A", "B"], frame["right"][::-1])]:
        with pytest.raises(cm.CredmechError, match="another order"):
            cm.score(model, frame, cm.Choice(options, correct))


@pytest.mark.parametrize(
    ("options", "correct", "message"),
    [
        ("ABCD", "A", "not the one str"),
        (["A"], 0, "two or more"),
        (["A", "B"], "C", "not among its options"),
        (["A", "B"], 2, "correct index"),
        (["A", "B", "A"], 1, "the same tokens"),
        (["1", "2", "3"], 2, "could be the option '2'"),
        (["A", "B"], [0, 1], "2 correct answers for 1 prompts"),
    ],
)
def test_an_unclear_choice_is_refused(options, correct, message):
    with pytest.raises(cm.CredmechError, match=message):
        cm.score(shared("llama"), "a", cm.Choice(options, correct))


def test_an_accuracy_that_no_model_could_change_is_refused():
    with pytest.raises(cm.CredmechError, match="can never win"):
        cm.score(shared("llama"), "a", cm.Choice(["1", "10", "2"], "10", "accuracy"))


def test_an_accuracy_claims_no_noise_floor():
    model = fresh("llama", dtype="bfloat16")
    table = cm.measure(model, TEXTS, cm.Choice(["A", "B"], 0, "accuracy"))
    assert table["noise_floor"].isna().all()
    assert (cm.measure(model, TEXTS, cm.Loss())["noise_floor"] > 0).all()


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("at", ["all", "cue"])
def test_loss_and_kl_are_means_over_positions(name, at):
    model, plain = shared(name), reference.tiny(name)
    prompts, push = ragged(model), direction(model, 1)
    conditions = {"none": [], "steered": cm.steer(push, 5.0)}
    hooks, losses, kls = [("resid_post", 1, reference.adding(5 * push.unit))], [], []
    for text in prompts:
        inputs = plain.inputs(text)
        ids, p, q = (
            inputs["input_ids"][0],
            *(plain.logits(inputs, h).log_softmax(-1) for h in ((), hooks)),
        )
        named = range(len(ids)) if at == "all" else plain.span(text, NOTE)
        image = plain.image_positions(text) if model.sees_images else []
        losses.append(
            torch.stack([-q[n - 1, ids[n]] for n in named if n and n not in image]).mean()
        )
        kls.append((p.exp() * (p - q)).nan_to_num().sum(-1)[list(named)].mean())
    close(cm.sweep(model, prompts, cm.Loss(at), conditions)["steered"], losses, 3e-4)
    divergences = cm.sweep(model, prompts, cm.KL(at), conditions)
    close(divergences["steered"], kls)
    assert not divergences["none"].any()


def test_a_donors_kl_is_taken_at_the_matching_positions():
    model, plain = shared("llama"), reference.tiny("llama")
    donor, recipient = (prompt(model, text) for text in TEXTS[:2])
    q, p = (
        plain.logits(plain.inputs(text)).log_softmax(-1)[plain.span(text, NOTE)]
        for text in (donor, recipient)
    )
    result = cm.patch(model, donor, recipient, cm.KL("cue"), at="cue", layers=-1)
    close(result.donor[0], (p.exp() * (p - q)).sum(-1).mean())
    close(result.patched[:, 0], result.donor)
    with pytest.raises(cm.CredmechError, match="from which it is measured"):
        cm.patch(model, donor, recipient, cm.KL("all"))
    with pytest.raises(cm.CredmechError, match="reads at its own at="):
        cm.logit_lens(model, donor, cm.Loss())
