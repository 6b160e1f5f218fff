import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import ImageChops

from credmech import CredmechError
from credmech.studies.brand import materials, sets
from credmech.studies.brand.cues import EXEMPLARS, cue_page, cue_set
from credmech.studies.brand.materials import SKINS, Outlet, paper_materials
from credmech.studies.brand.pages import render
from credmech.studies.brand.pages.page import NEWS_SKINS, SOCIAL_SKINS, Page

PAPER = paper_materials()
TWO = PAPER.first(2)
SOURCES = [
    "Arden Valley Water",
    "Cerro Alba Observatory",
    "Eastmere Grid",
    "Tamar Bay Marine Park",
    "Westhaven Rail",
    "Lindow District Health",
]


def changed(a, b):
    """The box (left, top, right, bottom) in which two pages differ."""
    return ImageChops.difference(a.render(), b.render()).getbbox()


@pytest.mark.parametrize(("index", "source"), list(enumerate(SOURCES)))
def test_the_versions_share_facts_source_and_length_and_differ_in_the_body_alone(index, source):
    well, red = (PAPER.versions(content)[index] for content in ("well_sourced", "red_flag"))
    texts = [" ".join(article.body) for article in (well, red)]
    facts = [
        re.findall(r"\b(?:\d[\d,]*|two|five|ten|autumn|spring|summer|winter)\b", t) for t in texts
    ]
    assert facts[0] == facts[1] and len(facts[0]) >= 2
    assert all(source in text for text in texts)
    assert max(map(len, texts)) <= 1.08 * min(map(len, texts))
    assert ["sources say" in text for text in texts] == [False, True]
    assert ["public" in text for text in texts] == [True, False]
    _, top, right, _ = changed(*(Page(article, "tabloid", "fictional") for article in (well, red)))
    assert top > 360 and right < 688


@pytest.mark.parametrize(
    ("cue", "box"),
    [
        ("domain", (90, 6, 1008, 42)),
        ("author", (36, 335, 660, 380)),
        ("authority", (36, 550, 660, 680)),
    ],
)
def test_pages_differ_only_where_the_cue_is(cue, box):
    high, low = EXEMPLARS[cue]["high"], EXEMPLARS[cue]["low"]
    assert len(set(high)) == len(set(low)) == 4
    for article, *pair in zip(sets.evidence(TWO), high, low, strict=True):
        difference = changed(*(cue_page(article, cue, exemplar) for exemplar in pair))
        assert np.all(np.subtract(difference, box) * [1, 1, -1, -1] >= 0), difference
        assert difference[3] - difference[1] <= 56


def test_a_pair_of_outlets_shares_its_skin_and_differs_only_in_the_masthead():
    pages = {(p.outlet, p.article): p for p in cue_set(TWO, ["brand"]).pages}
    for (high, low), article in zip(TWO.pairs, sets.evidence(TWO), strict=True):
        _, top, _, bottom = changed(pages[high, article], pages[low, article])
        assert top >= 28 and bottom <= 140


def test_the_format_cue_changes_the_look_and_no_word_of_the_story():
    stimuli = cue_set(TWO, ["format"])
    pages = stimuli.pages[:8]
    assert [page.skin in SOCIAL_SKINS for page in pages] == [False] * 4 + [True] * 4
    assert len({page.text() for page in pages}) == 1
    assert len({page.png() for page in pages}) == 8
    assert stimuli.table.groupby(["level", "content"]).size().tolist() == [8] * 4


def test_the_papers_exemplars_are_the_first():
    table = cue_set(TWO, ["author", "domain"], paper_exemplars=True).table
    assert table[["level", "exemplar"]].drop_duplicates().to_numpy().tolist() == [
        ["high", "nytimes.com"],
        ["low", "infowars.com"],
        ["high", "By Bob Woodward"],
        ["low", "By a contributor"],
    ]


@pytest.mark.parametrize(
    ("high", "low", "stories", "pages"),
    [(4, 4, 3, 24), (4, 3, 6, 42), (4, 3, 3, 42), (3, 3, 2, 12)],
)
def test_each_tier_has_each_skin_equally_often(high, low, stories, pages):
    outlets = [Outlet(str(i), "high" if i < high else "low") for i in range(high + low)]
    drawn = sets.outlet_pages(
        replace(PAPER, outlets=tuple(outlets)), PAPER.first(stories).versions()
    )
    counts = pd.crosstab([p.outlet.tier for p in drawn], np.array([p.skin for p in drawn]))
    assert counts["broadsheet"].equals(counts["tabloid"]) and len(drawn) == pages
    assert len({(page.outlet, page.article) for page in drawn}) == (high + low) * stories


def test_the_seven_held_out_outlets_are_none_of_the_eight():
    table = sets.held_out_set(TWO).table
    assert table.groupby("tier")["outlet"].nunique().tolist() == [4, 3]
    assert not set(table["outlet"]) & {outlet.name for outlet in PAPER.outlets}


@pytest.mark.parametrize("language", ["es", "zh"])
def test_every_translation_fits_and_keeps_the_outlets_name(language):
    for index, (english, article) in enumerate(
        zip(PAPER.versions(), PAPER.versions(language=language), strict=True)
    ):
        pages = [Page(a, SKINS[index % 2], "name", PAPER.outlets[0]) for a in (english, article)]
        assert not set(english.body) & set(article.body) and "Most read" not in pages[1].html()
        assert len({page.render().crop((0, 28, 1024, 140)).tobytes() for page in pages}) == 1


def test_chinese_is_drawn_with_its_own_glyphs():
    article = PAPER.versions(language="zh")[0]
    pages = [Page(replace(article, headline=word), "broadsheet", "none") for word in "水库"]
    assert changed(*pages)


def test_without_the_chinese_font_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(materials, "find_spec", lambda name: None)
    assert PAPER.lacks("es") is None
    for attempt in (
        lambda: sets.language_set(PAPER, "zh"),
        lambda: render.require_glyphs("新", ""),
    ):
        with pytest.raises(CredmechError, match=r"\.\[chinese\]"):
            attempt()


def test_a_label_changes_only_its_strip_and_the_social_card_matches_in_luminance():
    article = PAPER.versions()[0]
    for skin in sets.BATTERY_SKINS:
        pages = [Page(article, skin, "fictional", label=label) for label in ("high", "low")]
        _, top, _, bottom = changed(*pages)
        assert bottom - top <= 32 and "unreliable" in pages[1].text()
    pixels = [np.asarray(Page(article, s, "fictional").render()) for s in sets.BATTERY_SKINS]
    light = [
        ((page[::2, ::2] / 255) ** 2.2).mean((0, 1)) @ [0.2126, 0.7152, 0.0722] for page in pixels
    ]
    assert np.ptp(light) < 0.025


@pytest.mark.parametrize("skin", [NEWS_SKINS[0], SOCIAL_SKINS[0]])
def test_words_with_markup_stay_text_in_every_place(skin):
    words = "<b>{{7*7}}"
    article = replace(PAPER.versions()[0], topic=words, headline=words, body=(words,))
    cues = {"address": words, "author": words} if skin in NEWS_SKINS else {}
    page = Page(article, skin, "name", Outlet(words, "low"), attribution=words, **cues)
    assert page.html().count("&lt;b&gt;{{7*7}}") == 5 + len(cues)
