"""SAEs to and from SAELens and EleutherAI's sparsify."""

import json

import pytest
import torch
from datasets import Dataset
from sae_lens import SAE, ActivationsStore
from sae_lens.load_model import HookedProxyLM
from safetensors.torch import load_file, save_file

import credmech as cm
from tests.sae.data import SITE, foreign, hooked, sentences, tiny
from tests.support import fresh

READOUT, TEXTS = cm.LogitDiff(" Yes", " No"), sentences(4)


def as_sparsify_does(weights, k, x):
    """Its `encode` and `decode`."""
    pre = (x - weights["b_dec"]) @ weights["encoder.weight"].T + weights["encoder.bias"]
    values, indices = pre.relu().topk(k)
    return (values[..., None] * weights["W_dec"][indices]).sum(-2) + weights["b_dec"]


def sparsify_folder(folder, d, **config):
    torch.manual_seed(0)
    shapes = {"encoder.weight": (2 * d, d), "encoder.bias": [2 * d], "W_dec": (2 * d, d)}
    weights = {name: torch.randn(shape) / 8 for name, shape in (shapes | {"b_dec": [d]}).items()}
    folder.mkdir(parents=True)
    save_file(weights, folder / "sae.safetensors")
    given = {"activation": "topk", "expansion_factor": 2, "num_latents": 0, "k": 4, "d_in": d}
    (folder / "cfg.json").write_text(json.dumps(given | config))
    return weights


@pytest.mark.parametrize("name", ["layers.1", "h.1"])
def test_a_sparsify_folder_loads_in_full_precision_and_splices_at_its_site(tmp_path, name):
    model = tiny()
    weights = sparsify_folder(tmp_path / name, model.d_model)
    sae = cm.load_sae(tmp_path / name)
    expected = hooked(model, TEXTS[0], lambda h: as_sparsify_does(weights, 4, h))[0].logits[0, -1]
    found = cm.logits(model, TEXTS[0], cm.splice(sae))[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(cm.CredmechError, match=f"such as {name}"):
        cm.load_sae(tmp_path)


def test_a_sparsify_folder_loads_without_links_and_knows_its_runs_model(tmp_path, monkeypatch):
    weights = sparsify_folder(tmp_path / "layers.1", 8)
    (tmp_path / "config.json").write_text(json.dumps({"model": "owner/name", "ctx_len": 64}))
    monkeypatch.delattr("os.symlink")  # On Windows it takes a privilege.
    sae, x = cm.load_sae(tmp_path / "layers.1"), torch.randn(5, 8)
    torch.testing.assert_close(sae(x), as_sparsify_does(weights, 4, x))
    assert (sae.cfg.metadata.model_name, sae.cfg.metadata.context_size) == ("owner/name", 64)


def test_a_sparsify_sae_of_an_mlp_is_refused_where_a_norm_follows_that(tmp_path):
    for family in ("llama", "olmo2"):
        sparsify_folder(tmp_path / family / "layers.1.mlp", tiny(family).d_model)
    llama, olmo = (cm.load_sae(tmp_path / f / "layers.1.mlp") for f in ("llama", "olmo2"))
    assert cm.splice(llama).site.name == "blocks.1.hook_mlp_out"
    cm.score(tiny("llama"), TEXTS, READOUT, cm.splice(llama))
    with pytest.raises(cm.CredmechError, match="not that output itself"):
        cm.score(tiny("olmo2"), TEXTS, READOUT, cm.splice(olmo))
    with pytest.raises(cm.CredmechError, match="not that output itself"):
        cm.bind_sae(olmo, tiny("olmo2"))
    for sae, family in ((olmo, "olmo2"), (llama, "llama")):
        acts = cm.cache(tiny(family), TEXTS, "blocks.1.hook_mlp_out")
        with pytest.raises(cm.CredmechError, match="Call bind_sae"):
            cm.evaluate_sae(sae, acts)
    assert cm.evaluate_sae(cm.bind_sae(llama, tiny("llama")), acts).rows == len(TEXTS)


@pytest.mark.parametrize("config", [{"transcode": True}, {"activation": "groupmax"}])
def test_other_sparse_coders_are_named(tmp_path, config):
    sparsify_folder(tmp_path / "layers.0", 8, **config)
    with pytest.raises(cm.CredmechError, match="holds a (transcoder|groupmax)"):
        cm.load_sae(tmp_path / "layers.0")


@pytest.mark.parametrize(
    "config", [{}, {"apply_b_dec_to_input": False, "rescale_acts_by_decoder_norm": True}]
)
def test_an_sae_saved_for_sparsify_reconstructs_alike_there(tmp_path, config):
    sae, x = foreign(8, **config), torch.randn(20, 8)
    cm.save_sae(sae, tmp_path, format="sparsify")
    k = json.loads((tmp_path / "cfg.json").read_text())["k"]
    theirs = as_sparsify_does(load_file(tmp_path / "sae.safetensors"), k, x)
    torch.testing.assert_close((theirs, cm.load_sae(tmp_path)(x)), (sae(x), sae(x)))
    with pytest.raises(cm.CredmechError, match="left as it is"):
        cm.save_sae(sae, tmp_path, format="sparsify")


def test_a_pickle_is_named_as_one(tmp_path):
    torch.save(torch.ones(4), tmp_path / "direction.pt")
    with pytest.raises(cm.CredmechError, match="PyTorch or pickle file"):
        cm.load_directions(tmp_path / "direction.pt")


def test_an_sae_of_heads_with_folded_value_biases_is_refused():
    folded = {"model_from_pretrained_kwargs": {"fold_ln": True, "fold_value_biases": True}}
    with pytest.warns(UserWarning):
        heads = foreign(tiny().d_model, metadata=folded | {"hook_name": "blocks.1.attn.hook_z"})
        stream = foreign(tiny().d_model, metadata=folded)
    assert cm.splice(stream).site.name == SITE
    with pytest.raises(cm.CredmechError, match="fold_value_biases"):
        cm.splice(heads)


def test_an_sae_that_was_trained_with_a_bos_never_runs_without(tmp_path):
    model = tiny()
    with_bos = [model.tokenizer.bos_token + text for text in TEXTS]
    plain, needy = foreign(model.d_model), foreign(model.d_model, metadata={"prepend_bos": True})
    rows = cm.cache(model, TEXTS, SITE, at="all")

    table = cm.evaluate_splice(model, [needy, plain], TEXTS, rows, at="all")
    for row, texts in zip(table.itertuples(), (with_bos, TEXTS), strict=True):
        counts = torch.tensor([len(model.tokens(text)) - 1 for text in texts])
        losses = torch.stack([hooked(model, text, plain)[0].loss for text in texts])
        assert row.loss_spliced == pytest.approx(
            float(losses @ counts.float() / counts.sum()), 1e-4
        )
    expected = cm.feature_effects(model, plain, with_bos, READOUT)
    assert all(cm.feature_effects(model, needy, t, READOUT) == expected for t in (TEXTS, with_bos))

    for use in (
        lambda texts: cm.score(model, texts, READOUT, cm.splice(needy)),
        lambda texts: cm.evaluate_sae(needy, cm.cache(model, texts, SITE).where([True] * 4)),
        lambda texts: cm.top_examples(
            needy, cm.collect(model, texts, SITE, out=tmp_path / texts[0]), 0
        ),
    ):
        use(with_bos)
        with pytest.raises(cm.CredmechError, match="begins with a BOS"):
            use(TEXTS)


@pytest.mark.parametrize("has_bos", [True, False])
def test_ours_tell_saelens_how_their_text_was_fed(tmp_path, has_bos):
    model = fresh("gpt2")
    texts = [model.tokenizer.bos_token * has_bos + text for text in sentences(8)]
    store = cm.collect(model, texts, SITE, out=tmp_path / "store")
    cm.train_sae(store, k=2, expansion=1, steps=2, out=tmp_path / "sae")
    sae = SAE.load_from_disk(tmp_path / "sae")
    assert sae.cfg.metadata.model_from_pretrained_kwargs == {}
    data = Dataset.from_dict({"text": sentences(60)})
    proxy = HookedProxyLM(model.hf, model.tokenizer)
    tokens = ActivationsStore.from_sae(proxy, sae, data, streaming=False).get_batch_tokens(2)
    assert tokens.shape == (2, max(len(model.tokens(text)) for text in texts))
    assert (tokens[0, 0] == model.tokenizer.bos_token_id) == has_bos


def test_an_encoders_module_is_not_taken_for_the_decoders(tmp_path):
    sparsify_folder(folder := tmp_path / "vision_model.encoder.layers.1", 8)
    for sae in (cm.load_sae(folder), foreign(8, metadata={"hook_name": folder.name})):
        with pytest.raises(cm.CredmechError, match="bind_sae"):
            cm.splice(sae)


def test_the_site_and_the_bos_survive_the_way_through_sparsify(tmp_path):
    sae = foreign(8, metadata={"hook_name": "blocks.1.hook_resid_pre", "prepend_bos": True})
    with pytest.raises(cm.CredmechError, match="layers.1 is blocks.1.hook_resid_post"):
        cm.save_sae(sae, tmp_path / "layers.1", format="sparsify")
    cm.save_sae(sae, tmp_path / "mine", format="sparsify")
    edit = cm.splice(cm.load_sae(tmp_path / "mine"))
    assert edit.site.name == "blocks.1.hook_resid_pre" and edit.needs_bos
