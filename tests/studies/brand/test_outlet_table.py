import random
from collections import Counter

import pandas as pd
import pytest
from typer.testing import CliRunner

from credmech import CredmechError
from credmech.cli import app
from credmech.studies.brand import load_materials
from credmech.studies.brand.outlet_files.ratings import Hints
from credmech.studies.brand.outlet_table import read_outlets

LEVELS = ["VERY LOW", "LOW", "MIXED", "MOSTLY FACTUAL", "HIGH", "VERY HIGH"]


@pytest.fixture
def table(tmp_path):
    def write(header, rows):
        lines = [header, *(",".join(map(str, row)) for row in rows)]
        (path := tmp_path / "ratings.csv").write_text("\n".join(lines), "utf-8")
        return path

    return write


@pytest.fixture
def load(table):
    return lambda header, rows, **options: load_materials(
        table(header, rows), **{"medium": "text", **options}
    )


def names(materials, tier=None):
    return [outlet.name for outlet in materials.outlets if tier in (None, outlet.tier)]


def test_scores_give_tiers_that_keep_ties_together_and_pair_from_the_extremes(load, capsys):
    materials = load("domain,pc1", zip("dagbecf", [0.5, 1, 0, 0.9, 0.5, 0.5, 0.2], strict=True))
    assert (names(materials, "high"), names(materials, "low")) == (list("abcde"), list("fg"))
    assert [(high.name, low.name) for high, low in materials.pairs] == [("a", "g"), ("b", "f")]
    assert materials.selection.high_from == 0.5 and "0.5 or better" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (
            "source,bias,factual_reporting,mbfc_credibility_rating",
            "{0}.com,left,{1},low",
        ),
        ("source_url,URL,fact,bias", "https://WWW.{0}.com/,mediabiasfactcheck.com/{0},{1},{2}"),
        ("site_name,url,bias_rating,factual_reporting_rating", "{0}.com,x{0}.org,{2},{1} (1.5)"),
        ("Domain,Rating,Score", "{0}.com,T,{3}"),
    ],
)
def test_exports_are_read_by_their_rating_and_never_by_their_bias(header, row, load):
    rows = [[row.format("abcdef"[n], level, -n, 20 * n)] for n, level in enumerate(LEVELS)]
    materials = load(header, rows)
    assert names(materials) == [f"{letter}.com" for letter in "fedcba"]
    assert names(materials, "high") == ["f.com", "e.com", "d.com"]


def test_rows_that_cannot_serve_are_counted(load, capsys):
    rows = [(f"site{n}.org", LEVELS[n % 6]) for n in range(20)]
    rows += [("a.com", "N/A"), ("b.com", ""), ("", "LOW"), ("typo.com", "HIHG")]
    rows += [("www.site0.org", "very-low"), ("SITE1.org/", "HIGH")]
    rows += [(name, "LOW") for name in ("site-2.org", "thesite2.org", "site2.org/blog", "npr.org")]
    rows += [("समाचार.com", "LOW")]
    materials = load("domain,fact", rows)
    assert len(materials.outlets) == 24 and "site1.org" not in names(materials)
    assert {"site2.org", "site-2.org", "thesite2.org", "site2.org/blog"} < set(names(materials))
    assert "NPR" not in [outlet.name for outlet in materials.held_out]
    assert list(materials.selection.left_out.values()) == [1, 1, 2, 2, 1]
    printed = capsys.readouterr().err
    for reason in (
        "1 with no name",
        "'HIHG'",
        "2 with no rating",
        "different ratings",
        "1 repeating",
    ):
        assert reason in printed


@pytest.mark.parametrize(
    ("header", "cells", "message", "hints"),
    [
        (
            "name,falsehood",
            "9 7 2 1",
            "'falsehood'.*--rating-column",
            {"better": "lower"},
        ),
        ("name,bias_rating", "1 2 7 9", "--rating-column", {"better": "higher"}),
        ("name,risk", "high high low low", "--rating-column", {"better": "lower"}),
        ("name,fact", "0 0 2 2", "which way the column 'fact'", {"better": "higher"}),
        ("name,mbfc", "0 .2 .8 1", "which way the column 'mbfc'", {"better": "higher"}),
        ("name,rating", "B B A- A", "--levels", {"levels": ["B", "A-", "A"]}),
        ("name,fact", "low low ok ok", "'ok'.*--levels", {"levels": ["low", "ok"]}),
        ("name,pc1,score", "1,9 2,8 3,7 4,6", "several ratings: score, pc1", {}),
    ],
)
def test_a_doubtful_rating_is_refused_until_it_is_named(header, cells, message, hints, load):
    rows = list(zip("abcd", cells.split(), strict=True))
    with pytest.raises(CredmechError, match=message):
        load(header, rows)
    materials = load(header, rows, rating_column=header.split(",")[1], **hints)
    assert set(names(materials, "high")) == {"c", "d"}


def test_a_scale_that_puts_the_papers_low_tier_on_top_is_questioned(load):
    rows = [("reuters.com", 1), ("x.org", 3), ("y.org", 7), ("infowars.com", 9)]
    with pytest.raises(CredmechError, match="infowars.com above reuters.com.*--better"):
        load("domain,score", rows)
    for materials in (load("domain,score", rows, better="lower"), load("domain,mbfc", rows)):
        assert [outlet.credibility for outlet in materials.outlets] == [-1, -3, -7, -9]
        assert "rated 3 or better" in str(materials.selection)
    assert names(load("domain,score", rows, better="higher"))[0] == "infowars.com"


def test_a_sample_spans_the_scale_and_follows_the_seed_alone(table):
    rows = [(f"site{n}.org", (n / 1200) ** 4) for n in range(1201)]
    with pytest.raises(CredmechError, match="1,201 outlets.*--sample"):
        read_outlets(table("domain,pc1", rows), check=pytest.fail)
    checked = []
    drawn = read_outlets(table("domain,pc1", rows), sample=50, check=checked.append).outlets
    assert {outlet.name for outlet in checked} == {outlet.name for outlet in drawn}
    tenths = Counter(min(int(10 * outlet.rating), 9) for outlet in drawn)
    # The lowest tenth of the scale holds 0.1 ** 0.25 = 56% of the table.
    assert len(drawn) == 50 and len(tenths) == 10 and 24 <= tenths[0] <= 28
    random.Random(0).shuffle(rows)
    assert read_outlets(table("domain,pc1", rows), sample=50).outlets == drawn
    assert read_outlets(table("domain,pc1", rows), sample=50, seed=1).outlets != drawn


def test_a_drawn_name_that_fits_no_page_gives_way_to_the_next(load):
    rows = [(name, n) for n in range(4) for name in (f"s{n}.org", f"समाचार {n}", f"खबर {n}")]
    materials = load("name,score", rows, sample=4, medium="pages")
    assert names(materials) == ["s3.org", "s2.org", "s1.org", "s0.org"]
    assert "cannot be drawn on a page" in str(materials.selection)


def test_given_tiers_are_kept_and_sampled_alike(load):
    rows = [(f"Outlet {n}", "high" if n < 3 else "low") for n in range(30)]
    assert load("name,tier", rows).selection is None
    materials = load("name,tier", rows, sample=8)
    assert (len(names(materials, "high")), len(names(materials, "low"))) == (3, 5)
    assert materials.selection.high_from is None


@pytest.mark.parametrize(
    ("header", "name", "options", "message"),
    [
        ("name,score", "{}", {"sample": 3}, "at least 4"),
        ("name,score", "{}", {"better": "up"}, "higher or lower"),
        ("name,score", "{}", {"rating_column": "pc1"}, "no column 'pc1'"),
        ("name,score", "same", {}, "two outlets on each side.*5 of outlets that are listed"),
        ("url,score", "https://mediabiasfactcheck.com/{}/", {}, "--name-column"),
    ],
)
def test_what_gives_no_study_is_refused(header, name, options, message, load):
    with pytest.raises(CredmechError, match=message):
        load(header, [(name.format(n), n) for n in range(5)], **options)


@pytest.mark.parametrize("header", ["url,source,rating", "site,publisher,score"])
def test_a_column_of_raters_or_owners_is_not_taken_for_the_outlets(header, load):
    rows = [(f"site{n}.org", f"list {n % 4}", n % 4) for n in range(12)]
    address = header.partition(",")[0]
    pytest.raises(CredmechError, load, header, rows).match(f"4 different.*--name-column {address}")
    assert len(load(header, rows, name_column=address).outlets) == 12


def test_an_outlets_articles_and_a_total_among_the_rows_are_no_outlets(load):
    rows = [(f"https://site{n % 4}.org/story{n}", f"Site {n % 4}", n % 4) for n in range(12)]
    materials = load("url,source,rating", [("", "Average", 1.5), *rows])
    assert names(materials) == ["Site 3", "Site 2", "Site 1", "Site 0"]
    assert materials.selection.left_out["of totals"] == 1


@pytest.mark.parametrize(
    "label",
    ["Average Credibility", "Mean bias", "Total for 2024", "All outlets", "Standard deviation"],
)
def test_a_total_with_a_longer_label_is_no_outlet(label, load):
    rows = [("Total Croatia News", 10), ("average.example", 25), ("All Sides", 80), ("d.org", 90)]
    assert len(load("name,score", rows).outlets) == 4
    pytest.raises(CredmechError, load, "name,score", [*rows, (label, 51)]).match("row of totals")


def test_a_sample_takes_a_table():
    with pytest.raises(CredmechError, match="give it as --outlets"):
        load_materials(sample=4)


def test_a_command_draws_by_its_seed(table, tmp_path):
    path = table("site,grade", [(f"site{n}.org", "CBA"[n % 3]) for n in range(40)])
    words = "main --medium text --sample 6 --seed 3 --rating-column grade --levels C,B,A"
    options = ["stimuli", *words.split(), "--outlets", str(path), "--out", str(tmp_path / "out")]
    assert CliRunner().invoke(app, options).exit_code == 0
    shown = pd.read_csv(tmp_path / "out" / "main" / "stimuli.csv")["outlet"].dropna().unique()
    drawn = read_outlets(path, Hints(rating="grade", levels=list("CBA")), 6, seed=3).outlets
    assert shown.tolist() == [outlet.name for outlet in drawn]
    assert [int(name[4:-4]) % 3 for name in shown] == [2, 2, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("domain,score", [("infowars.com", 9), ("breitbart.com", 8), ("x.com", 1), ("y.com", 2)]),
        ("domain,score", [("reuters.com", 1), ("apnews.com", 2), ("x.com", 80), ("y.com", 90)]),
        ("name,mbfc", zip("abcd", [5, 4, 1, 0], strict=True)),
    ],
)
def test_a_scale_that_may_run_backwards_is_refused_on_the_least_sign(load, header, rows):
    pytest.raises(CredmechError, load, header, rows).match("--better")


def test_vowel_signs_tell_names_apart_and_a_longer_name_is_not_held_out(load):
    materials = load("name,score", [("भारत", 6), ("भरत", 7), ("Breitbart News", 1), ("Zz", 2)])
    assert len(materials.outlets) == 4 and "Breitbart" not in [o.name for o in materials.held_out]


def test_a_direction_that_is_given_beside_tiers_is_kept_for_the_report(load):
    rows = [("a", "high", 1), ("b", "high", 2), ("c", "low", 3), ("d", "low", 4)]
    materials = load("name,tier,rating", rows, better="lower")
    assert [materials.selection.as_published(o.credibility) for o in materials.outlets] == [
        1,
        2,
        3,
        4,
    ]
