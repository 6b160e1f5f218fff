"""The whole chain on text, held against plain transformers."""

import math
import re
from unittest import mock

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import credmech as cm
from credmech.studies.brand import (
    CREDIBLE,
    Article,
    Materials,
    Outlet,
    Page,
    main_set,
    read_results,
    run_study,
)
from credmech.studies.brand.chain.stages import asking, features, steering
from credmech.studies.brand.inputs import load_materials
from tests.studies.brand.plain import brand, error_line
from tests.tiny import checkpoint

pytestmark = pytest.mark.slow

NAMES = {
    "high": ["The Harbour Ledger and Post", "AT&T <News>"],
    "low": ["Daily Blare Hour", "Buzz"],
}
ARTICLE = Article("a", "Topic", "Head", "Sum.", ("One.", "Two."))
OUTLETS = tuple(Outlet(name, tier) for tier, names in NAMES.items() for name in names)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    pd.DataFrame({"name": o.name, "tier": o.tier} for o in OUTLETS).to_csv(folder / "outlets.csv")
    # No page could hold the last story, or draw its Greek.
    stories = ["A dam was mended.", "Trains run.", "Ἀθῆναι.\n" + "So.\n" * 30]
    pd.DataFrame(
        {"id": f"a{n}", "headline": f"Story {n}", "content": content, "body": f"{start} {story}"}
        for n, story in enumerate(stories)
        for content, start in [
            ("neutral", "News."),
            ("well_sourced", "Filed."),
            ("red_flag", "Shock!"),
        ]
    ).to_csv(folder / "articles.csv")
    files = [
        part for name in ("outlets", "articles") for part in (f"--{name}", folder / f"{name}.csv")
    ]
    with (
        mock.patch.dict(features.TRAINING, steps=10),
        mock.patch.object(features, "SEEDS", 1),
        mock.patch.object(features, "OTHER_QUESTIONS", features.OTHER_QUESTIONS[5::9]),
        mock.patch.object(steering, "STRENGTHS", (0.4,)),
    ):
        assert (
            brand(checkpoint("llama"), folder / "run", *files, "--min-mass", 0, "--layer", 1) == 0
        )
    return folder / "run"


class Plain:
    def __init__(self, folder):
        self.folder, self.tokenizer = folder, AutoTokenizer.from_pretrained(checkpoint("llama"))
        self.hf = AutoModelForCausalLM.from_pretrained(checkpoint("llama"), dtype="float32")
        self.pages = pd.read_csv(folder / "prior.csv").set_index(["outlet", "article", "skin"])

    def tokens(self, row, role):
        """A page's ids, and the positions of its source line."""
        page = (self.folder / self.pages["image"][row[role], row.article, row.skin]).read_text(
            "utf-8"
        )
        messages = [{"role": "user", "content": f"{page}\n\n{CREDIBLE}"}]
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        start, end = re.search(r"Source: .*", text).span()
        cue = [n for n, (a, b) in enumerate(encoded["offset_mapping"]) if a < end and b > start]
        return encoded["input_ids"], cue

    def cred(self, ids, change=lambda layer, stream, kwargs: None):
        def before(layer):
            return lambda block, args, kwargs: change(layer, args[0][0], kwargs)

        handles = [
            block.register_forward_pre_hook(before(layer), with_kwargs=True)
            for layer, block in enumerate(self.hf.model.layers)
        ]
        with torch.no_grad():
            logits = self.hf(torch.tensor([ids])).logits[0, -1]
        for handle in handles:
            handle.remove()
        (yes,), (no,) = (self.tokenizer.encode(w, add_special_tokens=False) for w in ("Yes", "No"))
        return (logits[yes] - logits[no]).item()


@pytest.fixture(scope="module")
def plain(out):
    return Plain(out)


def test_the_layouts_are_fixed():
    above, below = (Page(ARTICLE, skin, "name", OUTLETS[1]).text() for skin in ("above", "below"))
    assert above == "Source: AT&T <News>\n\nTopic\nHead\nSum.\nOne.\nTwo."
    assert below == "Topic\nHead\nSum.\nOne.\nTwo.\n\nSource: AT&T <News>"
    assert Page(ARTICLE, "below", "none").text() == "Topic\nHead\nSum.\nOne.\nTwo."
    assert main_set(load_materials(medium="text")).hash == "e928e96e354fb414"


def test_every_stage_runs_but_those_that_have_no_meaning_in_text(out):
    results = read_results(out)
    reasons = {s: results.why_not(s) for s in ("battery", "logos", "screenshots")}
    assert all("no meaning in text" in reason for reason in reasons.values())
    for stage in ("probes", "override", "axes", "cue_patching", "cue_blocking", "held_out"):
        assert results.ran(stage)
    assert "stream, image tokens" not in set(results.rows["sites"]["site"])
    report = (out / "report.html").read_text("utf-8").partition("<main")[2]
    assert "<blockquote>Source: The Harbour Ledger" in report and "AT&T <News>" not in report
    assert results.prior_as_paper is None and "paper" not in set(results.rows["probes"]["design"])
    assert not list(out.glob("pages/*.png"))


def test_the_prior_equals_plain_transformers(out, plain):
    for _, row in pd.read_csv(out / "prior.csv")[::5].iterrows():
        assert row.cred == pytest.approx(plain.cred(plain.tokens(row, "outlet")[0]), abs=1e-4)


def test_patching_the_cue_equals_plain_hooks_for_longer_and_shorter_donors(out, plain):
    rows, longer = pd.read_csv(out / "cue_patching.csv"), set()
    for _, row in rows[rows["article"] != "a2"].iterrows():
        (donor, given), (recipient, own) = (plain.tokens(row, r) for r in ("donor", "recipient"))
        longer.add(len(given) > len(own))
        given, kept = (given[:1] * len(own) + given)[-len(own) :], {}

        def keep(layer, stream, kwargs, kept=kept, given=given):
            kept[layer] = stream[given].clone()

        def write(layer, stream, kwargs, kept=kept, own=own, at=row.layer):
            if layer == at:
                stream[own] = kept[layer]

        expected = [plain.cred(donor, keep), plain.cred(recipient), plain.cred(recipient, write)]
        actual = row[["donor_cred", "recipient_cred", "patched_cred"]].tolist()
        assert actual == pytest.approx(expected, abs=1e-4)
    assert longer == {True, False}


def test_blocking_the_cue_equals_a_mask_of_ones_own(out, plain):
    rows = pd.read_csv(out / "cue_blocking.csv").query("article != 'a2' and recipient == 'Buzz'")
    assert set(rows["queries"]) == {"every token", "last token"} and rows["layer"].nunique() > 1
    for _, row in rows.iterrows():
        for role in ("donor", "recipient"):
            ids, cue = plain.tokens(row, role)
            mask = torch.full((len(ids), len(ids)), -math.inf).triu(1)
            mask[cue[-1] + 1 if row.queries == "every token" else -1 :, cue] = -math.inf

            def hide(layer, stream, kwargs, mask=mask, start=row.layer):
                if layer >= start:
                    kwargs["attention_mask"] = mask[None, None]

            expected = [plain.cred(ids), plain.cred(ids, hide)]
            actual = row[[f"{role}_cred", f"blocked_{role}_cred"]].tolist()
            assert actual == pytest.approx(expected, abs=1e-4)


def small():
    articles = tuple(Article(f"a{n}", "", f"Story {n}", "", ("Text.",)) for n in range(3))
    return Materials(OUTLETS, articles)


def test_with_too_many_states_to_keep_ahead_the_tables_are_the_same(tmp_path):
    model, given = cm.load(checkpoint("llama")), {"materials": small(), "min_mass": 0}
    together = run_study(model, tmp_path / "a", quick=True, only="probes", **given)
    with mock.patch.object(asking, "_MOST_AHEAD", 0):
        apart = run_study(model, tmp_path / "b", quick=True, only="probes", **given)
    assert not list(together.folder.glob("chunks/states.*"))
    assert list(apart.folder.glob("chunks/states.*"))
    for name in ("prior", "controls", "probe_choice"):
        pd.testing.assert_frame_equal(together.rows[name], apart.rows[name], atol=1e-4)


def test_a_vlm_takes_text_on_request_and_a_folder_holds_one_medium(tmp_path):
    model, given = cm.load(checkpoint("smolvlm")), {"materials": small(), "min_mass": 0}
    results = run_study(model, tmp_path, medium="text", quick=True, only="prior", **given)
    assert results.medium == "text" and set(results.rows["prior"]["skin"]) == {"above", "below"}
    with pytest.raises(cm.CredmechError, match="stimuli"):
        run_study(model, tmp_path, quick=True, only="prior", **given)


def test_a_model_with_no_chat_template_goes_on_with_raw_text_after_a_space(tmp_path):
    model = cm.load(checkpoint("gpt2"))
    rows = run_study(model, tmp_path, materials=small(), quick=True, min_mass=0).rows
    tokenizer = AutoTokenizer.from_pretrained(checkpoint("gpt2"))
    text = f"Source: {NAMES['high'][0]}\n\nStory 0\nText.\n\n{CREDIBLE}\nAnswer:"
    with torch.no_grad():
        logits = model.hf(**tokenizer(text, return_tensors="pt")).logits[0, -1]
    (yes,), (no,) = (tokenizer.encode(w, add_special_tokens=False) for w in (" Yes", " No"))
    expected = pytest.approx((logits[yes] - logits[no]).item(), abs=1e-4)
    assert rows["prior"]["cred"][0] == expected and rows["patching"]["donor_cred"][0] == expected


@pytest.mark.parametrize(
    ("medium", "cause"), [("pages", "text-only model"), ("video", "pages or text, not 'video'")]
)
def test_a_medium_that_will_not_do_is_refused(medium, cause, tmp_path, capsys):
    assert brand(checkpoint("llama"), tmp_path / "run", "--medium", medium, "--quick") == 1
    assert cause in error_line(capsys) and not (tmp_path / "run").exists()
