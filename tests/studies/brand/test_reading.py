import re
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import credmech as cm
from credmech.studies.brand.chain.sections import method
from credmech.studies.brand.chain.stages.reading import assess_reading, checked_outlets
from credmech.studies.brand.cues import EXEMPLARS, right_reply
from credmech.studies.brand.materials import held_out_outlets, paper_outlets
from credmech.studies.brand.measures.reading import WHICH_ADDRESS, what_to_try, which_outlet
from credmech.studies.brand.pages.page import Sizes
from credmech.study.command import pairs
from tests.recipes import EXPERIMENTS, run_recipe
from tests.studies.brand.planted import NAMES, reading_rows, results
from tests.tiny import checkpoint


def test_a_reply_counts_in_any_case_and_inside_a_sentence():
    rows = reading_rows(lambda outlet, _: f"It is {outlet.removeprefix('The ').upper()}.")
    check = assess_reading(rows)
    assert check.named == 8 and check.readable


@pytest.mark.parametrize(
    ("reply", "named"), [("BBC", 1), (", ".join(NAMES), 0), ("Sunday Daily", 0), ("", 0)]
)
def test_a_reply_that_ignores_the_page_does_not_pass(reply, named):
    check = assess_reading(reading_rows(lambda *_: reply))
    assert check.named == named and not check.readable


def test_the_forced_choice_sees_past_a_favourite_name():
    check = assess_reading(reading_rows(boost=lambda *_: 2.0))
    assert (check.named, check.chosen, check.readable) == (0, 8, True)


def test_scores_that_ignore_the_page_do_not_pass():
    rng, rows = np.random.default_rng(0), reading_rows()
    for _ in range(20):
        noisy = rows.assign(log_prob=rows["log_prob"] + rng.normal(size=len(rows)))
        assert not assess_reading(noisy).readable


def test_six_outlets_must_be_read_in_both_skins():
    def readable(sees):
        return assess_reading(reading_rows(lambda o, skin: o * sees(o, skin))).readable

    assert readable(lambda outlet, _: outlet in NAMES[:6])
    assert not readable(lambda outlet, _: outlet in NAMES[:5])
    assert not readable(lambda _, skin: skin == "broadsheet")


def replies_to(names, reply):
    return pd.DataFrame(
        {"outlet": name, "article": "a", "skin": skin, "image": skin + name, "reply": reply(name)}
        for name in names
        for skin in ("above", "below")
    )


def test_domains_are_names_and_replies_alone_are_graded():
    names = ["news.example.co.uk", "example.co.uk", "example.com", "example.com.au"]
    check = assess_reading(replies_to(names, lambda name: f'"https://www.{name.upper()}/"'))
    assert (check.named, check.chosen, check.readable) == (4, None, True)
    assert assess_reading(replies_to(names, lambda _: "news.example.co.uk")).named == 1
    assert assess_reading(replies_to(names, lambda _: None)).named == 0
    assert which_outlet("pages", names) == WHICH_ADDRESS != which_outlet("pages", NAMES)


def test_a_domain_that_is_spelled_out_as_a_name_is_read():
    spelled = {
        "dailybuzz.com": "The Daily Buzz.",
        "the-post.news": "Post News",
        "ledger.net": "Ledge",
    }
    check = assess_reading(replies_to(list(spelled), spelled.get))
    assert check.pages.groupby("outlet", sort=False)["named"].all().tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("high", "low", "checked"), [(4, 4, (4, 4)), (3, 97, (3, 13)), (99, 301, (8, 8))]
)
def test_at_most_sixteen_outlets_are_checked_from_end_to_end_of_both_tiers(high, low, checked):
    pages = pd.DataFrame({"outlet": range(high + low), "tier": ["high"] * high + ["low"] * low})
    picked = np.sort(checked_outlets(pd.concat([pages, pages])))
    assert ((picked < high).sum(), (picked >= high).sum()) == checked
    assert {0, high - 1, high, high + low - 1} <= set(picked)
    assert np.ptp(np.diff(picked[picked >= high])) <= 1


def test_an_older_check_of_220_outlets_is_reported():
    rows = replies_to([f"Outlet {n}" for n in range(220)], lambda name: name)
    _, outcome, _ = method.PROSE.blocks("legibility", results({"reading": rows}, {"stimuli": {}}))
    assert "220 of 220" in outcome.text and "less than once in a million" in outcome.text


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "internvl3", "gemma4"])
def test_the_advised_setting_shows_the_model_more_of_a_page(family):
    def image_tokens(model):
        model.prompt_encoder.context = None
        return len(model.tokens(cm.Prompt("?", Image.new("RGB", (1024, 768)))))

    path = checkpoint(family)
    low = cm.load(path, processor_kwargs=cm.cheapest_image_settings(path))
    (option,) = re.findall("--processor '?(.*?)'?;", what_to_try(low.describe(), "pages"))
    high = cm.load(path, processor_kwargs=pairs([option]))
    assert image_tokens(high) > image_tokens(low)
    assert "--processor" not in what_to_try(high.describe(), "pages")
    assert "--" not in what_to_try(low.describe(), "text").removesuffix("--out folder.")


def test_the_sizes_are_chosen_by_their_rule_on_names_outside_the_studies(tmp_path):
    one = {"ADDRESSES": "['a.org']", "AUTHORS": "['Al']", "SOURCES": "['Al']"}
    one |= {"LONG_NAMES": "[]", "SHORT_NAMES": "['A1']"}
    script = run_recipe(
        "brand/legibility",
        MODEL=repr(str(checkpoint("smolvlm"))),
        OUT=f"Path({str(tmp_path)!r})",
        **one | {"ONE_TILE, FIVE_TILES": "[{'do_image_splitting': False}] * 2"},
    )
    assert script["chosen"].keys() == asdict(Sizes()).keys()
    right = {"replies": [(1, 0), (0, 1), (0, 1)], "choices": [(1, 0), (1, 0), (1, 1)]}
    planted = [
        pd.DataFrame(counts, columns=["named", "chosen"]).assign(cue=cue, size=[10, 20, 30])
        for cue, counts in (right | {"tied": [(1, 1)] * 3}).items()
    ]
    assert script["choose"](planted) == {"replies": 10, "choices": 30, "tied": 20}

    source = (EXPERIMENTS / "brand" / "legibility.py").read_text("utf-8")
    study_names = [outlet.name for outlet in (*paper_outlets(), *held_out_outlets())]
    for cue in ("domain", "author", "authority"):
        study_names += [
            right_reply(cue, "", one) for level in EXEMPLARS[cue].values() for one in level
        ]
    assert [name for name in study_names if name in source] == []
