import pytest
import torch
from PIL import Image

import credmech as cm
from credmech.sae.features.contexts import text_around
from tests.sae.data import SITE, foreign, hooked, identity, sentences, tiny


def test_the_top_examples_are_the_tokens_that_a_plain_pass_ranks_highest(tmp_path):
    model, prompts = tiny(), sentences(120)
    sae = foreign(model.d_model, "standard")
    store = cm.collect(model, prompts, SITE, out=tmp_path, shard_bytes=50_000)
    assert store.n_rows > 1024
    acts = [sae.encode(hooked(model, text)[1]) for text in prompts]
    features = torch.cat(acts).amax(0).topk(2).indices.tolist()

    table = cm.top_examples(sae, store, features, n=4).table

    assert table["feature"].tolist() == [features[0]] * 4 + [features[1]] * 4
    for feature, rows in table.groupby("feature"):
        peaks = torch.stack([each[:, feature].max() for each in acts]).topk(4).values
        assert rows["activation"].tolist() == pytest.approx(peaks.tolist(), rel=1e-4)
    for row in table.itertuples():
        assert acts[row.prompt][row.position, row.feature] == pytest.approx(
            row.activation, rel=1e-4
        )
        assert f"⟦{model.tokens(prompts[row.prompt])[row.position]}⟧" in row.text


def test_an_example_marks_the_whole_character_that_its_token_is_part_of():
    model = tiny()
    tokens = model.spell_text(model.tokenizer("the 猫は")["input_ids"])
    shown = [text_around(tokens, range(len(tokens)), row)[0] for row in range(len(tokens))]
    assert shown[-6:] == ["the ⟦猫⟧は"] * 3 + ["the 猫⟦は⟧"] * 3


def test_image_examples_come_with_their_own_thumbnails(tmp_path):
    model, colors = tiny("smolvlm"), [(250, 0, 0), (0, 250, 0), (0, 0, 250)]
    prompts = [cm.Prompt("<b>What</b>?", Image.new("RGB", (600, 300), c)) for c in colors]
    store = cm.collect(model, prompts, SITE, out=tmp_path / "store", at="last")
    feature = int(store[SITE].amin(0).argmax())
    sae = identity(model.d_model)
    for examples in (
        cm.top_examples(sae, store, feature, n=2),
        cm.top_examples(sae, store[SITE], feature, n=2, prompts=prompts),
    ):
        assert set(examples.pictures) == set(store[SITE][:, feature].topk(2).indices.tolist())
        for number, picture in examples.pictures.items():
            assert picture.size == (256, 128)
            assert picture.getpixel((5, 5)) == pytest.approx(colors[number], abs=4)
        examples.save(tmp_path / "page.html")
        page = (tmp_path / "page.html").read_text()
        assert page.count("<img") == 2 and "&lt;b&gt;What" in page


def test_a_feature_that_never_fires_has_no_examples(tmp_path):
    sae = foreign(tiny().d_model, "standard")
    sae.b_enc[0] = -1e9
    examples = cm.top_examples(sae, cm.collect(tiny(), sentences(3), SITE, out=tmp_path), 0)
    assert examples.table.empty and "none of the prompts" in examples.blocks()[0].text
    assert not examples.plot().data
