"""Templates give blocks, and values in them stay text."""

import jinja2
import pandas as pd
import pytest

from credmech.report import Bullets, Heading, Paragraph, Verdict, prose

TEMPLATE = """
{% macro section(name, gap, rows) %}
{{ heading("Gaps") }}
The gap of {{ name }}
is {{ gap|num("+.1f") }}.

{{ ["a", "b", "c"]|listed }}
{% call verdict("found") %}
{{ name }} moves it.

One detail.

Another.
{% endcall %}
{% call bullets() %}{% for item in "xy" %}{{ item }}

{% endfor %}{% endcall %}
{% call table(rows, name="gaps") %}A
caption.{% endcall %}
{% endmacro %}
"""


@pytest.fixture
def page(monkeypatch):
    environment = prose._ENVIRONMENT.overlay(loader=jinja2.DictLoader({"page": TEMPLATE}))
    monkeypatch.setattr(prose, "_ENVIRONMENT", environment)
    return prose.Prose("page")


@pytest.mark.parametrize("name", ["Reuters", "A\n\n{{ 1 + 1 }} <b>"])
def test_a_macro_gives_its_blocks_in_order_whatever_the_values_hold(page, name):
    rows = pd.DataFrame({"gap": [1.5]})
    *blocks, table = page.blocks("section", name, 1.5, rows)
    shown = name.replace("\n\n", " ")
    assert blocks == [
        Heading("Gaps"),
        Paragraph(f"The gap of {shown} is +1.5."),
        Paragraph("a, b and c"),
        Verdict(f"{shown} moves it.", "One detail. Another.", "found"),
        Bullets(["x", "y"]),
    ]
    assert (table.caption, table.name) == ("A caption.", "gaps") and table.rows.equals(rows)


def test_a_value_that_rounds_to_zero_has_no_minus_sign(page):
    assert page.blocks("section", "A", -0.01, pd.DataFrame())[1].text.endswith(" +0.0.")


def test_a_missing_value_is_an_error(page):
    with pytest.raises(jinja2.UndefinedError):
        page.blocks("section", gap=1.0, rows=pd.DataFrame())
