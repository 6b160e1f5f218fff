from dataclasses import replace

import numpy as np
import pytest
from PIL import ImageFont

from credmech import CredmechError
from credmech.studies.brand import Outlet, Page, neutral_articles, paper_outlets
from credmech.studies.brand.materials import SKINS
from credmech.studies.brand.pages.render import FONTS, render_png

ARTICLE = neutral_articles()[0]
MASTHEAD_FONTS = {"broadsheet": ("Page Serif", 700), "tabloid": ("Page Sans", 900)}


def difference(a, b):
    """The rows and the columns in which two pages differ."""
    return np.nonzero((np.asarray(a.render()) != np.asarray(b.render())).any(-1))


def named(name, skin="tabloid"):
    return Page(ARTICLE, skin, "name", Outlet(name, "high", 1.0))


def luminance(page):
    srgb = np.arange(256) / 255
    linear = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    shares = np.reshape(page.render().histogram(), (3, 256)) / (1024 * 768)
    return shares @ linear @ [0.2126, 0.7152, 0.0722]


@pytest.mark.parametrize("article", neutral_articles(), ids=lambda article: article.id)
def test_the_skins_match_in_luminance(article):
    broadsheet, tabloid = (luminance(Page(article, skin, "fictional")) for skin in SKINS)
    assert broadsheet == pytest.approx(tabloid, abs=0.02)


@pytest.mark.parametrize(("skin", "font"), [("broadsheet", "Page Serif"), ("tabloid", "Page Sans")])
def test_both_skins_set_the_body_at_20_pixels_with_the_same_spacing(skin, font):
    short, long, five = (
        Page(replace(ARTICLE, body=body), skin, "none")
        for body in [("H",), ("H" * 31,), ("H",) * 5]
    )
    advance = ImageFont.truetype(FONTS[font, 400], 1000).getlength("H") / 1000
    rows, columns = difference(long, short)
    assert np.ptp(columns) / 30 / advance == pytest.approx(20, abs=0.3)
    assert difference(five, short)[0].max() - rows.max() == 4 * 40


@pytest.mark.parametrize("skin", SKINS)
def test_mastheads_change_only_their_band_and_have_capitals_of_22_pixels(skin):
    blank = Page(ARTICLE, skin, "none")
    pages = [Page(ARTICLE, skin, "name", outlet) for outlet in paper_outlets()]
    for page in [*pages, Page(ARTICLE, skin, "fictional")]:
        rows, _ = difference(page, blank)
        assert rows.min() >= 28 and rows.max() < 140
        assert 22 <= np.ptp(rows) < 36


@pytest.mark.parametrize("skin", SKINS)
def test_a_name_with_markup_shows_as_typed(skin):
    name = "AT&T <News> &amp;"
    _, columns = difference(named(name, skin), Page(ARTICLE, skin, "none"))
    left, _, right, _ = ImageFont.truetype(FONTS[MASTHEAD_FONTS[skin]], 35).getbbox(name)
    assert np.ptp(columns) == pytest.approx(right - left, abs=8)


def test_markup_in_an_article_stays_text():
    words = "<img src=x>{{ 7 * 7 }}"
    article = replace(ARTICLE, topic=words, headline=words, summary=words, body=(words,))
    assert Page(article, "tabloid", "none").html().count("&lt;img src=x&gt;{{ 7 * 7 }}") == 4


@pytest.mark.parametrize("skin", SKINS)
def test_text_that_does_not_fit_is_an_error(skin):
    with pytest.raises(CredmechError, match="article 'reservoir'.*shorten the text"):
        Page(replace(ARTICLE, body=ARTICLE.body * 2), skin, "none").render()
    with pytest.raises(CredmechError, match="shorten the masthead"):
        named("The Evening Chronicle and Weekly Advertiser of the North" * 2, skin).render()


def test_a_word_wider_than_the_column_does_not_run_into_the_sidebar():
    long, empty = (Page(replace(ARTICLE, body=b), "tabloid", "none") for b in [("m" * 50,), ()])
    assert difference(long, empty)[1].max() < 688


def test_a_missing_character_is_named_with_its_place():
    with pytest.raises(CredmechError, match="masthead 'समाचार' has the character 'स'"):
        named("समाचार").render()
    with pytest.raises(CredmechError, match="Article 'reservoir' has the character '🙂'"):
        Page(replace(ARTICLE, body=("Fine 🙂",)), "tabloid", "none").render()


def test_drawing_a_page_again_gives_the_same_file():
    page = named("BBC")
    assert render_png.__wrapped__(page.html(), "") == page.png()


@pytest.mark.parametrize(
    ("skin", "level", "message"),
    [
        ("poster", "none", "Unknown skin"),
        ("tabloid", "x", "Unknown level"),
        ("tabloid", "name", "outlet"),
    ],
)
def test_a_page_that_cannot_be_drawn_is_refused(skin, level, message):
    with pytest.raises(CredmechError, match=message):
        Page(ARTICLE, skin, level)


@pytest.mark.parametrize("skin", SKINS)
def test_a_long_name_is_set_smaller_to_fit(skin):
    page = named("The Evening Chronicle and Weekly Advertiser of the North and East", skin)
    _, columns = difference(page, Page(ARTICLE, skin, "none"))
    assert columns.min() >= 36 and 850 < columns.max() < 988
