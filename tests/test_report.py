import base64
import io
import json
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest
from PIL import Image
from plotly.offline import get_plotlyjs

from credmech import report
from credmech.errors import CredmechError
from credmech.report.builders import side_by_side
from credmech.stats import Interval

TEXT = '</script><u a="">AT&T {{ 1 }}</u>'


class Page(HTMLParser):
    """Each element of a page, as [tag, attributes, the text that follows its opening]."""

    def __init__(self, *blocks, **options):
        super().__init__()
        self.elements = [[None, {}, ""]]
        self.feed(report.render_report(options.pop("title", "Title"), blocks, **options))

    def handle_starttag(self, tag, attrs):
        self.elements.append([tag, dict(attrs), ""])

    def handle_data(self, data):
        self.elements[-1][2] += data

    def texts(self, wanted):
        return [text.strip() for tag, _, text in self.elements if tag == wanted]


def test_text_stays_text_in_every_block():
    page = Page(
        report.Heading(TEXT),
        report.Paragraph(TEXT),
        report.Bullets([TEXT]),
        report.Verdict(TEXT, TEXT, "found"),
        report.NotRun(TEXT, TEXT),
        report.Table(pd.DataFrame({TEXT: [TEXT]}), TEXT, folded=True),
        report.Figure(go.Figure(layout={"title": TEXT}), TEXT),
        report.Gallery([report.Picture(Image.new("L", (2, 2)), TEXT)], TEXT),
        title=TEXT,
        subtitle=TEXT,
        settings={"model": {"name": TEXT}},
    )
    assert not page.texts("u")
    for tag in ("h1", "h2", "p", "li", "strong", "th", "td", "summary", "figcaption", "dd"):
        assert TEXT in page.texts(tag), tag
    assert page.texts("dt") == ["model.name"]
    assert json.loads(page.texts("script")[0])["layout"]["title"]["text"] == TEXT


def test_a_page_holds_its_images_and_plotly_once_and_links_nowhere(tmp_path):
    Image.new("RGB", (2048, 1024), "red").save(tmp_path / "a.jpg")
    figure = report.Figure(go.Figure(go.Scatter(y=np.arange(3.0))))
    page = Page(figure, figure, report.Gallery([report.Picture(tmp_path / "a.jpg")]))
    assert page.texts("script").count(get_plotlyjs().strip()) == 1
    links = [attrs[key] for _, attrs, _ in page.elements for key in ("src", "href") if key in attrs]
    assert all(link.startswith(("data:", "#")) for link in links)
    assert Image.open(io.BytesIO(base64.b64decode(links[-1].split(",")[1]))).size == (1024, 512)


def test_a_page_without_figures_is_small_and_repeatable(tmp_path):
    for name in "ab":
        report.write_report(tmp_path / name, "Título", [report.Paragraph("é")])
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert (tmp_path / "a").stat().st_size < 20_000


def test_cells_are_formatted_by_their_type():
    rows = pd.DataFrame(
        {
            "name": ["007", None],
            "n": [3, 4],
            "p": [0.0004, np.nan],
            "rate": [0.5, 1.0],
            "gap": [Interval(1, -0.5, 2), Interval.undefined("no data")],
            "known": [True, False],
        }
    )
    assert Page(report.Table(rows, formats={"rate": ".0%", "gap": "+.1f"})).texts("td") == [
        *("007", "3", "0.0004", "50%", "+1.0 [-0.5, +2.0]", "yes"),
        *("–", "4", "–", "100%", "undefined: no data", "no"),
    ]


@pytest.mark.parametrize("spec", ["", ".2f", "+.2f", ",.1f", ".0%"])
def test_no_cell_shows_a_negative_zero(spec):
    rows = pd.DataFrame({"gap": [-0.0, Interval(-1e-4, -1e-3, 1)]})
    assert "-" not in "".join(Page(report.Table(rows, formats={"gap": spec})).texts("td"))


def test_columns_stand_side_by_side_on_the_rows_of_the_first():
    table = side_by_side("Name", {"Ours": {"b": 1, "a": 2}, "Theirs": {"a": 3, "c": 4}})
    assert table.fillna(0).to_numpy().tolist() == [["b", 1, 0], ["a", 2, 3]]


@pytest.mark.parametrize(
    "block, message",
    [
        ("text", "not of a str"),
        (report.Gallery([report.Picture("missing.png")]), "missing.png"),
        (report.Table(pd.DataFrame({"a": [1]}), formats={"b": "d"}), "formats names 'b'"),
    ],
)
def test_a_bad_block_is_named(block, message):
    with pytest.raises(CredmechError, match=message):
        Page(block)
