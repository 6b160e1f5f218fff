"""Which tokens an SAE's tools act on when they are given no `at`."""

import json
from os.path import commonprefix

import numpy as np
import pytest
import torch
from PIL import Image
from sae_lens.util import get_special_token_ids
from torch.nn.functional import cross_entropy

import credmech as cm
from credmech.positions import at_from_json, at_to_json
from credmech.sae.rows import hold_out
from credmech.sae.training.overlap import count_seen
from credmech.special_tokens import special_ids
from tests.sae.data import SITE, foreign, hooked, sentences, tiny
from tests.support import close, fresh, plain_of

READOUT = cm.LogitDiff(" Yes", " No")
SMALL = {"k": 4, "expansion": 1, "steps": 2, "held_out": 0}


@pytest.fixture(scope="module")
def sink():
    """As in a real GPT-2, whatever token comes first is outsize."""
    model = fresh("gpt2")
    model.hf.transformer.wpe.weight.data[0] *= 500
    return model


@pytest.fixture(params=["special", "outsize", "seqpos_slice", "excluded ids"])
def case(request, sink):
    """A model, an SAE, some texts, and whether the tools should act on a (position, token id)."""
    model, texts, metadata = tiny(), sentences(8), {}
    end, the = model.tokenizer.eos_token_id, model.tokenizer.encode(" the")[0]
    if request.param == "special":
        texts = [
            f"{model.tokenizer.bos_token}{text}{model.tokenizer.eos_token} a" for text in texts
        ]
    elif request.param == "outsize":
        model = sink
    elif request.param == "seqpos_slice":
        metadata = {"seqpos_slice": [2, -4], "context_size": 10}
    else:
        metadata = {"exclude_special_tokens": [the]}
    acts_on = {
        "special": lambda position, token: token != end,
        "outsize": lambda position, token: position > 0,
        "seqpos_slice": lambda position, token: 2 <= position < 6,
        "excluded ids": lambda position, token: token != the,
    }[request.param]
    masks = [
        torch.tensor([acts_on(*pair) for pair in enumerate(model.tokenizer.encode(text))])
        for text in texts
    ]
    assert not torch.cat(masks).all()
    return model, foreign(model.d_model, "standard", metadata), texts, masks


def only(mask, change):
    return lambda h: torch.where(mask[:, None], change(h), h)


def without(sae, feature):
    return lambda h: h - sae.encode(h)[:, feature, None] * sae.W_dec[feature]


def test_edits_and_their_measures_equal_torch_hooks_on_those_tokens(case):
    model, sae, texts, masks = case
    yes, no = (model.tokenizer.encode(word)[0] for word in (" Yes", " No"))

    def runs(change, masks=masks):
        return [hooked(model, t, only(m, change))[0] for t, m in zip(texts, masks, strict=True)]

    def margins(*given):
        return torch.stack([run.logits[0, -1, yes] - run.logits[0, -1, no] for run in runs(*given)])

    def loss(change):
        counts = torch.tensor([len(mask) - 1.0 for mask in masks])
        return float(torch.stack([run.loss for run in runs(change)]) @ counts / counts.sum())

    everywhere = margins(sae, [mask | True for mask in masks])
    close(cm.score(model, texts, READOUT, cm.splice(sae)), margins(sae))
    close(cm.score(model, texts, READOUT, cm.splice(sae, "all")), everywhere, 1e-3)
    assert (everywhere - margins(sae)).abs().max() > 0.01

    effects = cm.feature_effects(model, sae, texts, READOUT, top=1)
    removal, plain = without(sae, effects.features[0]), margins(lambda h: h)
    close(effects.effects[0], margins(removal) - plain)
    close(
        cm.score(model, texts, READOUT, cm.clamp(sae, {effects.features[0]: 0})), margins(removal)
    )
    slope = margins(lambda h: h.lerp(removal(h), 0.02)) - margins(
        lambda h: h.lerp(removal(h), -0.02)
    )
    assert effects.table["estimate"][0] == pytest.approx(float(slope.mean()) / 0.04, rel=0.03)

    row = cm.evaluate_splice(model, sae, texts, cm.cache(model, texts, SITE, "all")).iloc[0]
    mean = torch.cat([hooked(model, t)[1][m] for t, m in zip(texts, masks, strict=True)]).mean(0)
    assert row["loss_spliced"] == pytest.approx(loss(sae), rel=1e-5)
    assert row["loss_ablated"] == pytest.approx(loss(lambda h: mean), rel=1e-5)


def test_quality_examples_and_ranking_count_those_rows(case, tmp_path, monkeypatch):
    model, sae, texts, masks = case
    monkeypatch.setattr("credmech.sae.rows._ROWS_AT_ONCE", 7)
    x = cm.collect(model, texts, SITE, out=tmp_path / "store")
    x.where([True] * len(texts)).save(tmp_path / "acts")
    for other in (cm.cache(model, texts, SITE, "all"), cm.load_result(tmp_path / "acts")):
        assert cm.evaluate_sae(sae, other).rows == torch.cat(masks).sum()
    every = [sae.encode(hooked(model, text)[1]) for text in texts]
    for at, acts in ((None, [a[m] for a, m in zip(every, masks, strict=True)]), ("all", every)):
        fires = (torch.cat(acts) > 0).double()
        quality = cm.evaluate_sae(sae, x, at=at)
        assert (quality.rows, quality.l0) == (len(fires), pytest.approx(float(fires.sum(1).mean())))
        features = cm.top_examples(sae, x, range(4), at=at).features
        assert features["fires"].tolist() == pytest.approx(fires.mean(0)[:4].tolist())
        close(torch.tensor(features["max"]).float(), torch.cat(acts).amax(0)[:4], 1e-3)
        ranking = cm.rank_features(sae, x, np.arange(8), top=1, at=at)
        means = torch.stack([each.mean(0) for each in acts])
        close(ranking.activations[:, 0], means[:, ranking.table["feature"][0]], 1e-3)


def test_a_reply_is_edited_and_an_outsize_first_token_is_not(sink):
    sae, text = foreign(sink.d_model, metadata={"seqpos_slice": [0, None]}), sentences(1)[0]

    def hook(module, inputs, h):
        return torch.where(h.norm(dim=-1, keepdim=True) > h_first / 2, h, sae(h))

    h_first, ids = hooked(sink, text)[1][0].norm(), sink.tokenizer(text, return_tensors="pt")
    with sink.hf.transformer.h[1].register_forward_hook(hook):
        expected = sink.hf.generate(**ids, max_new_tokens=6, do_sample=False)[0, -6:]
    assert cm.generate(sink, text, cm.splice(sae), max_new_tokens=6) == [
        sink.tokenizer.decode(expected)
    ]


TOP_HALF = cm.Region(mask=torch.arange(40)[:, None].expand(40, 40) < 20)
REGIONS = [TOP_HALF, cm.End(cm.Region((0, 0, 20, 40)))]


@pytest.mark.parametrize(
    "at", ["image", "last", cm.End("image"), slice(3, None), [0, -1], *REGIONS], ids=repr
)
def test_our_sae_acts_where_it_was_trained_also_after_saving(at, tmp_path):
    model = tiny("smolvlm")
    prompts = [cm.Prompt("What?", Image.new("RGB", (40, 40), (60 * n, 0, 9))) for n in range(4)]
    trained_on = cm.cache(
        model, prompts, SITE, at, store=tmp_path / "store" if at == "last" else None
    )
    cm.save_sae(
        cm.train_sae(trained_on, **SMALL),
        tmp_path / "sae",
        "sparsify" if at == "image" else "sae_lens",
    )
    sae, plain = cm.load_sae(tmp_path / "sae"), plain_of(model, "smolvlm")
    assert len(repr(sae.cfg.metadata)) < 2000
    ids = plain.inputs(prompts[0])["input_ids"][0].tolist()
    positions = model.positions(prompts[0], at)
    if isinstance(at, slice | list):
        positions = [p for p in positions if ids[p] not in get_special_token_ids(model.tokenizer)]

    def splice(h):
        h[positions] = sae(h[positions])

    expected = plain.margin(prompts[0], "Yes", "No", [("resid_post", 1, splice)])
    close(cm.score(model, prompts[0], cm.LogitDiff("Yes", "No"), cm.splice(sae))[0], expected)
    rows = trained_on if at in REGIONS else cm.cache(model, prompts, SITE, "all")
    assert cm.evaluate_sae(sae, rows).rows == len(positions) * len(prompts)


def test_positions_are_saved_as_plain_json():
    at = [0, "cue", slice(1, None), cm.End("cue"), cm.Region((0, 1, 2.5, 3)), cm.Region(image=1)]
    saved = [0, "cue", {"slice": [1, None, None]}, {"end": "cue"}]
    saved += [{"box": [0, 1, 2.5, 3], "image": None}, {"box": None, "image": 1}]
    assert at_to_json(at) == saved and at_from_json(saved) == tuple(at)
    assert at_from_json(json.loads(json.dumps(at_to_json(TOP_HALF)))) == TOP_HALF
    assert cm.splice(foreign(8, metadata={"credmech_at": 0})).at == 0


def test_positions_that_cannot_be_found_are_named():
    model = tiny()
    prompts = [
        cm.Prompt(f"{text} Zed Yul", spans={"cue": "Zed Yul"}, chat=False) for text in sentences(4)
    ]
    sae = cm.train_sae(cm.cache(model, prompts, SITE, "cue"), **SMALL)
    whole = cm.cache(model, prompts, SITE, "all")
    for use in (
        lambda: cm.score(model, "a b", READOUT, cm.splice(sae)),
        lambda: cm.evaluate_sae(sae, whole),
    ):
        with pytest.raises(cm.CredmechError, match="was trained at='cue'"):
            use()
    with pytest.raises(cm.CredmechError, match="cache or collect them"):
        cm.evaluate_sae(sae, whole, at="last")
    special = cm.cache(model, model.tokenizer.eos_token * 3, SITE, "all")
    with pytest.raises(cm.CredmechError, match="none of the tokens"):
        cm.top_examples(foreign(model.d_model), special)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3", "qwen2_5_vl"])
def test_special_tokens_are_those_of_saelens(family):
    tokenizer = tiny(family).tokenizer
    assert special_ids(tokenizer) == sorted(get_special_token_ids(tokenizer))


def test_a_files_name_is_not_scored_as_text():
    with pytest.raises(cm.CredmechError, match="cm.Source"):
        cm.evaluate_splice(tiny(), foreign(tiny().d_model), __file__, torch.randn(9, 64))


def test_a_padded_batch_counts_as_its_prompts_do_or_is_refused():
    model, texts = tiny("llama"), ["the cat", "the dog and the cat", "a dog", "one two three"] * 3
    sae, batch = foreign(model.d_model), model.run_with_cache(texts, SITE)[1]
    ours, expected = (cm.evaluate_sae(sae, x) for x in (batch, cm.cache(model, texts, SITE, "all")))
    assert ours.rows == sum(len(model.tokenizer.tokenize(text)) for text in texts)
    assert ours.table.to_numpy() == pytest.approx(expected.table.to_numpy(), rel=1e-4)
    for use in (
        lambda: cm.diff_of_means(batch, batch),
        lambda: cm.shuffled_directions(batch, batch, 1),
        lambda: cm.regression_directions(batch, range(12)),
        lambda: cm.ridge_probe(batch, range(12), groups=range(12)),
    ):
        with pytest.raises(cm.CredmechError, match="padding"):
            use()


@pytest.mark.parametrize(("store", "at"), [(True, "all"), (False, slice(1, None))])
def test_held_out_figures_leave_out_the_start_that_a_training_prompt_has(store, at, tmp_path):
    model = tiny()
    texts = [f"the cat and the dog say {text}" for text in sentences(12)]
    options = {"layers": 1, "at": at, "store": store, "held_out": 0.25, "only": "splice"}
    row = cm.train_layers(model, texts, tmp_path, **SMALL | options).iloc[0]
    sae, ids = cm.load_sae(tmp_path / SITE / "seed-0"), model.tokenizer(texts)["input_ids"]
    is_held, rows, losses = hold_out(np.arange(12), 100, 0.25), [], []
    for n in np.flatnonzero(is_held):
        seen = max(len(commonprefix([ids[n], ids[m]])) for m in np.flatnonzero(~is_held))
        rows.append(hooked(model, texts[n])[1][seen:])
        tokens = torch.tensor(ids[n])
        logits = model.hf(tokens[None]).logits[0, seen:-1].detach()
        losses.append(cross_entropy(logits, tokens[seen + 1 :], reduction="none"))
    x = torch.cat(rows)
    fvu = (sae(x) - x).square().sum() / (x - x.mean(0)).square().sum()
    assert row.held_out_rows == len(x) and row.fvu == pytest.approx(fvu.item(), rel=1e-3)
    assert row.loss == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)


def test_rows_after_different_images_are_not_shared():
    info = {"at": "all", "special_ids": [0], "image_id": 9}
    held_out, training = (
        np.array([[1, 9, 2], [1, 2, 3], [4, 2, 3]]),
        np.array([[1, 9, 2], [1, 2, 5]]),
    )
    assert count_seen(held_out, training, info).tolist() == [1, 2, 0]
    assert count_seen(held_out, training, info | {"at": "prefill"}).tolist() == [0, 0, 0]
