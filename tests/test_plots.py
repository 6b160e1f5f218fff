import html

import numpy as np
import pandas as pd
import pytest

from credmech import plots
from credmech.errors import CredmechError

MARKUP = "<b>AT&T</b> $5 or $6 %{x}"


def test_escaped_text_has_no_markup_and_decodes_to_what_was_typed():
    escaped = plots.escape(MARKUP)
    assert not any(mark in escaped for mark in ("<", "$", "%{"))
    assert html.unescape(escaped) == MARKUP


@pytest.mark.parametrize("draw", [plots.curves, plots.dots, plots.bars, plots.scatter])
def test_no_label_reaches_a_figure_unescaped(draw):
    table = pd.DataFrame({MARKUP: [MARKUP, "007"], "y": [1.0, 2.0], "series": MARKUP})
    figure = draw(table, MARKUP, "y", "series", title=MARKUP, y_title=MARKUP)
    assert "<b>" not in str(figure.to_dict())
    axis = figure.layout.yaxis if draw is plots.dots else figure.layout.xaxis
    assert [html.unescape(text.replace("<br>", " ")) for text in axis.ticktext] == [MARKUP, "007"]


def test_curves_are_sorted_and_their_bands_break_where_there_is_no_interval():
    table = pd.DataFrame({"layer": [4, 3, 2, 1, 0], "y": [4, 3, np.nan, 1, 0]})
    table = table.assign(low=table["y"] - 1, high=table["y"] + 2)
    band, line = plots.curves(table, "layer", "y", low="low", high="high").data
    assert (line.x, line.y) == ((0, 1, 2, 3, 4), (0, 1, None, 3, 4))
    assert band.x == (0, 1, 1, 0, None, 3, 4, 4, 3, None)
    assert band.y == (2, 3, 0, -1, None, 5, 6, 3, 2, None)


def test_dots_keep_their_labels_and_uneven_intervals_whatever_the_index():
    table = pd.DataFrame(
        {"name": list("aab"), "skin": list("xyy"), "v": [1, 2, 3], "low": 0, "high": [2, 5, 9]},
        index=[7, 7, 0],
    )
    first, second = plots.dots(table, "name", "v", "skin", "low", "high").data
    assert first.y[0] < 0 < second.y[0] < 0.5 and second.y[1] == 1
    assert (second.x, second.error_x.arrayminus, second.error_x.array) == ((2, 3), (2, 3), (3, 6))


def test_labels_face_inward_unless_they_would_cover_a_neighbour():
    names = ["Reuters", "The New York Times", "The Guardian", "BBC", "Enquirer"]
    table = pd.DataFrame({"x": [0, 1.4, 1.8, 2, 8], "y": [0, 0.2, 0.19, 1, 0.5], "name": names})
    sides = plots.scatter(table, "x", "y", label="name").data[0].textposition
    assert sides == ("middle right", "top center", "middle right", "middle right", "middle left")


def test_a_heatmap_keeps_repeated_tokens_apart_and_centres_on_0():
    figure = plots.heatmap([[0.5, np.nan, -2.0]], ["the", "<s>", "the"], ["layer 0"])
    assert list(figure.data[0].z[0]) == [0.5, None, -2.0]
    assert (figure.data[0].zmin, figure.data[0].zmax) == (-2, 2)
    axis = figure.layout.xaxis
    assert [axis.labelalias[x] for x in figure.data[0].x] == ["the", "&lt;s&gt;", "the"]
    # Plotly thins out the labels of categories to fit a figure's width, and never listed ticks.
    assert (axis.type, axis.tickvals) == ("category", None)


def test_values_of_one_sign_keep_their_colours_on_half_of_the_scale():
    signed, positive, negative = (
        plots.heatmap([row]).data[0] for row in ([-2, 2], [1, 2], [-2, 0])
    )
    assert (positive.zmin, positive.zmax, negative.zmin, negative.zmax) == (0, 2, -2, 0)
    colors = [color for _, color in signed.colorscale]
    assert [color for _, color in positive.colorscale] == colors[2:]
    assert [color for _, color in negative.colorscale] == colors[:3]


def test_a_value_that_rounds_to_zero_has_no_sign():
    assert list(plots.heatmap([[-0.001, -0.5]]).data[0].text[0]) == ["0.00", "-0.50"]


def test_tables_and_labels_that_do_not_fit_are_refused():
    table = pd.DataFrame({"x": [0, 0], "y": [1, 2]})
    with pytest.raises(CredmechError, match="several rows for one x"):
        plots.curves(table, "x", "y")
    with pytest.raises(CredmechError, match="no column 'z'"):
        plots.scatter(table, "x", "z")
    with pytest.raises(CredmechError, match="do not fit"):
        plots.heatmap(np.eye(2), ["only one"])
