import io

import numpy as np
import pytest
from PIL import Image, ImageChops, ImageDraw

from credmech import CredmechError
from credmech.studies.brand import sets
from credmech.studies.brand.inputs import load_materials
from credmech.studies.brand.materials import Outlet
from credmech.studies.brand.pages.page import Page

OUTLETS = "name,tier,rating\nThe Alpha,high,9\nAT&T <News>,high,7.5\nNPR,low,2\nRadio 4,low,1\n"
FILES = ["alpha", "AT&T News", "npr_logo", "Radio 4"]
ARTICLES = (
    "id,content,headline,body\n"
    'a,,Bridge opens,"It opened.\n\nCars cross it."\n'
    "a,well-sourced,,The council's minutes say so.\n"
    "a,Red flag,,Wild rumours suggest it is so!\n"
    "b,,Park shuts,It shut.\n"
    "b,well_sourced,,The warden's report says so.\n"
    "b,red_flag,,Shock whispers say it is so!\n"
)


@pytest.fixture
def load(tmp_path):
    def write_and_load(suffix="csv", **options):
        for name, text in options.items():
            if isinstance(text, str):
                options[name] = tmp_path / f"{name}.{suffix}"
                options[name].write_text(text, "utf-8")
        return load_materials(**options)

    return write_and_load


@pytest.fixture
def folder(tmp_path):
    """A picture for each outlet: red over blue, with a clear margin."""
    (folder := tmp_path / "pictures").mkdir()
    for name in FILES:
        picture().save(folder / f"{name}.png")
    (folder / ".DS_Store").write_text("")
    return folder


def picture(top="red", bottom="blue"):
    image = Image.new("RGBA", (200, 150))
    ImageDraw.Draw(image).rectangle((20, 35, 179, 74), top)
    ImageDraw.Draw(image).rectangle((20, 75, 179, 114), bottom)
    return image


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)), int)


def test_outlets_are_read_alike_from_csv_a_spreadsheets_csv_and_toml(load):
    expected = (
        Outlet("The Alpha", "high", rating=9),
        Outlet("AT&T <News>", "high", rating=7.5),
        Outlet("NPR", "low", rating=2),
        Outlet("Radio 4", "low", rating=1),
    )
    saved = "\ufeffMy list\n\n" + OUTLETS.replace(",", ";").replace(".", ",").replace("low", "LOW")
    toml = "".join(
        f'[[outlets]]\nname = "{o.name}"\ntier = "{o.tier}"\nrating = {o.rating}\n'
        for o in expected
    )
    for materials in (load(outlets=OUTLETS), load(outlets=saved), load("toml", outlets=toml)):
        assert materials.outlets == expected
    assert len(materials.held_out) == 6 and "NPR" not in [
        outlet.name for outlet in materials.held_out
    ]


def test_mbfc_scores_are_reversed_and_held_out_outlets_set_aside(load):
    rows = "A,high,1,\nB,high,2,no\nC,low,7,\nD,low,8,\nE,high,,yes\n"
    materials = load(outlets="name,tier,MBFC,held out\n" + rows)
    assert [outlet.credibility for outlet in materials.outlets] == [-1, -2, -7, -8]
    assert materials.held_out == (Outlet("E", "high"),) and "only 'E'" in materials.lacks(
        "held-out"
    )


def test_articles_are_read_from_csv_and_toml(load):
    materials = load(articles=ARTICLES)
    assert materials.versions()[0].body == ("It opened.", "Cars cross it.")
    assert [a.headline for a in materials.versions("red_flag")] == ["Bridge opens", "Park shuts"]
    assert materials.lacks("content") is None and "'es'" in materials.lacks("es")

    toml = "".join(f'[[articles]]\nheadline = "{h}"\nbody = ["One.", "Two."]\n' for h in "ABC")
    materials = load("toml", articles=toml, first_articles=2)
    assert [(a.id, a.body) for a in materials.articles] == [(i, ("One.", "Two.")) for i in "ab"]
    with pytest.raises(CredmechError, match="no well_sourced and red_flag versions"):
        sets.content_set(materials)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("NPR,low", "NPR,medium", "row 4: tier is 'medium'"),
        (",low", ",lowest", "(?s)row 4: tier is 'lowest'.*row 5: tier is 'lowest'"),
        ("NPR,low", "NPR,high", "the low tier has only 'Radio 4'"),
        ("NPR", "alpha", "row 4: 'alpha' is in row 2 already"),
        ("NPR", "", "row 4: the outlet has no name"),
        ("low,2", "low,", "row 4: the outlet has no score"),
        ("low,2", "low,bad", "row 4: rating is 'bad'"),
        ("rating", "mbfc", "the low tier scores better"),
        ("NPR", "The Evening Chronicle " * 5, "shorten the masthead"),
        ("NPR", "समाचार", "which the page fonts lack"),
    ],
)
def test_a_bad_outlet_is_named(old, new, message, load):
    with pytest.raises(CredmechError, match=message):
        load(outlets=OUTLETS.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("It shut.", "It shut. " * 200, "article 'b'.*shorten the text"),
        pytest.param("It shut.", "It shut. " * 2000, "article 'b' has 18,.*characters", id="book"),
        ("It shut.", "", "row 5: the body is empty"),
        ("b,red_flag", "b,true", "row 7: content is 'true'"),
        ("b,red_flag", "b,well_sourced", "'b' has 0 red_flag versions"),
        ("b,red_flag,", "b,red_flag,Horror", "row 7: the headline differs"),
        ("Shock whispers", "Shocking secret whispers", "'b' has 28 .* 8%"),
    ],
)
def test_a_bad_article_is_named(old, new, message, load):
    with pytest.raises(CredmechError, match=message):
        load(articles=ARTICLES.replace(old, new))


def test_a_logo_lies_on_a_white_chip_in_place_of_the_name(load, folder):
    materials = load(outlets=OUTLETS, logos=folder, first_articles=2)
    page = next(page for page in sets.logo_set(materials).pages if page.skin == "tabloid")
    image, bare = page.render(), Page(page.article, "tabloid", "none").render()
    box = ImageChops.difference(image, bare).getbbox()
    assert box == pytest.approx((36, 63, 36 + (152 + 32) * 42 / 96, 63 + 42), abs=1)
    colours = [image.getpixel((64, y)) for y in (64, 74, 95)]
    assert colours == [(255, 255, 255), (255, 0, 0), (0, 0, 255)]
    assert page.outlet.name not in page.text()


def test_a_rotated_jpeg_is_turned_upright(load, folder):
    (folder / "alpha.png").unlink()
    upright = Image.alpha_composite(Image.new("RGBA", (200, 150), "white"), picture())
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.convert("RGB").rotate(90, expand=True).save(folder / "alpha.JPG", exif=exif, quality=98)
    materials = load(outlets=OUTLETS, logos=folder, screenshots=folder)
    turned, plain = (pixels(shot.png()) for shot in materials.screenshots[:2])
    assert turned.shape == (768, 1024, 3) and np.abs(turned - plain).mean() < 3
    red, _, blue = pixels(materials.outlets[0].logo)[[25, 70], 60].T
    assert red[0] > 200 > red[1] and blue[1] > 200 > blue[0]


def test_screenshots_go_by_file_or_folder_and_keep_their_first_fold(load, folder):
    (folder / "Radio 4").mkdir()
    tall = Image.new("RGB", (512, 2000), "green")
    tall.paste("black", (0, 192, 512, 2000))
    tall.save(folder / "Radio 4" / "monday.png")
    picture().save(folder / "the-alpha (2).png")
    stimuli = sets.screenshot_set(load(outlets=OUTLETS, screenshots=folder))
    assert stimuli.table.groupby("outlet", sort=False).size().tolist() == [2, 1, 1, 2]
    fold = stimuli.picture("pages/screenshot-radio-4-monday-png.png")
    assert [fold.getpixel((9, y)) for y in (370, 400)] == [(0, 128, 0), (0, 0, 0)]


@pytest.mark.parametrize(
    ("option", "name", "content", "message"),
    [
        ("logos", "alpha.png", None, "no logo for 'The Alpha'.*the-alpha.png"),
        ("logos", "alpha.png", Image.new("RGBA", (9, 9)), "alpha.png is transparent or white"),
        ("logos", "alpha.png", picture("white", "white"), "alpha.png is transparent or white"),
        ("logos", "alpha.png", b"<html>", "Cannot read the image .*alpha.png"),
        ("logos", "alpha.gif", picture(), "are both logos of 'The Alpha'"),
        ("screenshots", "alpha.png", None, "the high tier has only 'AT&T <News>'"),
        ("screenshots", "beta.png", picture(), "beta.png is named after none of the outlets"),
        ("screenshots", "alpha.png", Image.new("RGB", (9, 9)), "alpha.png is blank"),
        ("screenshots", "alpha.svg", b"<svg/>", "Export it as PNG"),
    ],
)
def test_a_bad_picture_is_named(option, name, content, message, load, folder):
    if content is None:
        (folder / name).unlink()
    elif isinstance(content, bytes):
        (folder / name).write_bytes(content)
    else:
        content.save(folder / name)
    with pytest.raises(CredmechError, match=message):
        load(outlets=OUTLETS, **{option: folder})
