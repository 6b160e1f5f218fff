"""Every feature's examples in one pass, and the page that shows them."""

import html
import os
import re
import shutil
import subprocess
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import credmech as cm
from credmech.sae.features import scanning
from tests.sae.data import SITE, foreign, hooked, identity, sentences, tiny

TEXTS = [*sentences(150), "<b>a</b> ⟦cat⟧ </script><script>console.log(1)</script>"]


def in_a_notebook(examples):
    with mock.patch("IPython.display.display") as display:
        examples._ipython_display_()
    return display.call_args.args[0].data


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return cm.collect(tiny(), TEXTS, SITE, out=tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def sae():
    return foreign(tiny().d_model)


@pytest.fixture(scope="module")
def examples(sae, store):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanning, "_MIN_FIRINGS_TO_PRUNE", 1)
        patch.setattr("credmech.sae.rows._ROWS_AT_ONCE", 7)
        return cm.top_examples(sae, store, n=3, model=tiny())


@pytest.fixture(scope="module")
def acts(sae):
    return [sae.encode(hooked(tiny(), text)[1]) for text in TEXTS]


def test_every_features_figures_and_examples_are_those_of_plain_passes(examples, acts):
    peaks, table = torch.stack([each.amax(0) for each in acts]), examples.features
    assert table["fires"].tolist() == pytest.approx((torch.cat(acts) > 0).double().mean(0).tolist())
    assert table["prompts"].tolist() == pytest.approx((peaks > 0).double().mean(0).tolist())
    assert table["max"].tolist() == pytest.approx(peaks.amax(0).tolist(), abs=1e-4)
    best = peaks.topk(3, dim=0).values.T
    assert examples.table["activation"].tolist() == pytest.approx(best[best > 0].tolist(), abs=1e-4)
    errors = [
        float((own[own > 0] < row.activation).double().mean()) - row.quantile
        for row in examples.weaker.itertuples()
        if (own := peaks[:, row.feature]).count_nonzero() > scanning.SAMPLED
    ]
    assert len(errors) > 20 and abs(np.mean(errors)) < 0.05 and np.std(errors) < 0.12


def test_a_features_examples_do_not_depend_on_the_others_or_on_chunks(store, monkeypatch):
    sae, feature = identity(tiny().d_model), 5  # Its sums are exact, so no rounding breaks a tie.
    alone = cm.top_examples(sae, store, feature, n=3)
    monkeypatch.setattr(scanning, "_MIN_FIRINGS_TO_PRUNE", 1)
    monkeypatch.setattr("credmech.sae.rows._ROWS_AT_ONCE", 97)
    among = cm.top_examples(sae, store, range(9), n=3)[feature]
    for name in ("table", "weaker", "marks"):
        assert getattr(alone, name)["row"].tolist() == getattr(among, name)["row"].tolist() != []


def test_each_mark_is_on_the_characters_of_a_token_where_the_feature_fires(examples, acts, store):
    shown = examples.table.merge(examples.marks, on=["feature", "prompt"], suffixes=("_peak", ""))
    tokens = [tiny().tokens(text) for text in TEXTS[:-1]]
    for mark in shown[shown["prompt"] < len(tokens)].itertuples():
        at = mark.row - store.starts[mark.prompt]
        assert mark.text[mark.start : mark.end] == tokens[mark.prompt][at]
        assert mark.activation == pytest.approx(
            float(acts[mark.prompt][at, mark.feature]), abs=1e-4
        )
    for (feature, prompt, at), own in shown.groupby(["feature", "prompt", "position"]):
        near = acts[prompt][max(at - 16, 0) : at + 7, feature]
        assert len(own) == near.count_nonzero() or prompt == len(tokens)


def test_the_words_are_the_ends_of_a_decoder_rows_logits(examples, sae):
    hf, rows = tiny().hf, sae.W_dec - sae.W_dec.mean(1, keepdim=True)
    logits = (rows * hf.transformer.ln_f.weight @ hf.lm_head.weight.T)[:, : len(tiny().tokenizer)]
    for name, signed in {"promotes": logits, "suppresses": -logits}.items():
        expected = [tiny().spell(ids) for ids in signed.topk(3).indices.tolist()]
        assert [words[:3] for words in examples.features[name]] == expected


def test_a_card_shows_its_texts_as_typed(examples, store, tmp_path):
    feature = int(examples.table.query("prompt == 150")["feature"].iloc[0])
    card = in_a_notebook(examples[feature])
    texts = re.findall('<span class="text">(.*?)</span>', card)
    texts = [html.unescape(re.sub("</?mark[^>]*>", "", text)) for text in texts]
    assert all(any(text in whole for whole in TEXTS) for text in texts) and len(texts) >= 1
    assert card.count(" peak") == len(texts) and "<script" not in card and "<b>a" not in card
    examples.save(tmp_path / "saved.safetensors")
    assert in_a_notebook(cm.load_result(tmp_path / "saved.safetensors")[feature]) == card


@pytest.mark.parametrize("site", ["vision.blocks.0.hook_resid_pre", "blocks.0.hook_resid_pre"])
def test_a_feature_for_a_spot_marks_that_spot_of_that_image(tmp_path, site):
    model, blank = tiny("qwen2_5_vl"), Image.new("RGB", (224, 112), "white")
    spotted = blank.copy()
    spotted.paste("red", (168, 0, 224, 56))
    prompts = [cm.Prompt("What?", [blank, blank]), cm.Prompt("What?", [blank, spotted])]
    store = cm.collect(model, prompts, site, out=tmp_path, at="image")
    before, after = store[site].chunk(2)
    change = (after - before)[(after - before).norm(dim=1).argmax()]
    sae = identity(len(change))
    sae.cfg.metadata.hook_name = site
    sae.W_enc[:, 0] = change / change.square().sum()
    sae.b_enc[0] = -(before @ sae.W_enc[:, 0]).max() - 0.5

    found = cm.top_examples(sae, store, 0, model=model)

    marks = found.marks
    assert found.table[["prompt", "text"]].to_numpy().tolist() == [[1, "What?"]]
    assert set(marks["image"]) == {1} and ("promotes" in found.features) == ("vision" not in site)
    assert (marks["left"] + marks["right"] > 1.4).all() and (marks["top"] < 0.5).all()
    first, second = (each.image for each in found.blocks()[-1].pictures)
    red, _, blue = np.asarray(second).astype(int).transpose(2, 0, 1)
    assert (red - blue)[:56, 168:].max() > 100 and (red - blue)[:, :112].max() == 0
    assert in_a_notebook(found).count("<svg") == 1 and first.size == blank.size


@pytest.mark.slow
def test_the_page_searches_sorts_and_opens_a_card_in_a_browser(examples, tmp_path):
    examples.save(page := tmp_path / "features.html")
    table, last = examples.features, int(examples.table["feature"].max())
    use = f"""<script>
        const listed = () => [...document.querySelectorAll("#list a")].map((a) => a.hash.slice(1));
        const set = (id, value, event) => {{
          element(id).value = value;
          element(id).dispatchEvent(new Event(event));
          document.body.dataset[id] = listed().join(" ");
        }};
        set("sort", "often", "change");
        set("search", "CAT", "input");
        location.hash = "{last}";
    </script></body>"""
    page.write_text(page.read_text("utf-8").replace("</body>", use), "utf-8")
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--enable-logging=stderr"]
    flags += ["--virtual-time-budget=20000", f"--user-data-dir={tmp_path}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    shown = subprocess.run(
        [browser, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, check=True
    )
    assert [line for line in shown.stderr.splitlines() if ":CONSOLE" in line] == []
    by_sort, by_search = (
        list(map(int, re.search(f'data-{name}="(.*?)"', shown.stdout)[1].split()))
        for name in ("sort", "search")
    )
    assert len(by_sort) == len(table) and table["fires"][by_sort].is_monotonic_decreasing
    on_cats = set(examples.table[examples.table["text"].str.contains("⟦ ?cat⟧")]["feature"])
    on_cats -= set(examples.table.query("prompt == 150")["feature"])
    assert on_cats and on_cats <= set(by_search) and len(by_search) < len(table) / 2
    assert f"<h2>Feature {last}</h2>" in shown.stdout and last >= 32


def test_a_negative_activation_counts_by_its_size_and_autocast_plays_no_part(store):
    sae = foreign(tiny().d_model, "abstopk")
    acts = sae.encode(store[SITE])
    with torch.autocast("cpu"):
        found = cm.top_examples(sae, store, n=1)
    assert found.features["fires"].tolist() == pytest.approx((acts != 0).double().mean(0).tolist())
    strongest = acts.gather(0, acts.abs().argmax(0)[None])[0]
    assert found.table["activation"].tolist() == pytest.approx(strongest[strongest != 0].tolist())
    assert re.search(r'class="s-8 peak"', in_a_notebook(found[int(strongest.argmin())]))


def test_tokens_that_were_not_stored_show_as_a_gap(sae, tmp_path):
    prompt = cm.Prompt("the cat sat on a mat", spans={"a": "the cat", "b": "mat"}, chat=False)
    store = cm.collect(tiny(), [prompt], SITE, at=["a", "b"], out=tmp_path)
    texts = cm.top_examples(sae, store).table["text"].str.replace("[⟦⟧]", "", regex=True)
    assert set(texts) == {"the cat […] mat"}


def test_prompts_in_another_order_than_the_stores_are_refused(sae, store):
    assert len(cm.top_examples(sae, store, range(9), prompts=TEXTS).table)
    with pytest.raises(cm.CredmechError, match="Prompt 0 is not the store's"):
        cm.top_examples(sae, store, 0, prompts=TEXTS[::-1])
