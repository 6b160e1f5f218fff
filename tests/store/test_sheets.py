import csv
import datetime

import openpyxl
import pandas as pd
import pytest

from credmech.errors import CredmechError
from credmech.store.tables import read_table

HARD = ['"Stop," he said', 'an "inner" one', '"whole"', "two\nlines", "a\ttab", '"open', 'shut"']


def rows_of(path, columns=("a", "b")):
    return read_table(path, columns).to_numpy().tolist()


@pytest.mark.parametrize(
    "texts",
    [
        ['"Stop," he said', "plain"],
        ['"Never closed', "plain"],
        ['"Opened here', "plain", 'and closed here"'],
        ['"Whole"', 'beside an "inner" one'],
    ],
)
@pytest.mark.parametrize("column", [0, 1])
def test_a_tsv_with_no_quoting_keeps_its_quotes_and_rows(tmp_path, texts, column):
    rows = [["x", text] if column else [text, "x"] for text in texts]
    (tmp_path / "a.tsv").write_text("".join("\t".join(row) + "\n" for row in ["ab", *rows]))
    assert rows_of(tmp_path / "a.tsv") == rows


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("columns", ["a", "ab"])
def test_a_tsv_as_pandas_quotes_it_reads_back(tmp_path, columns, quoting):
    frame = pd.DataFrame(dict.fromkeys(columns, HARD))
    frame.to_csv(tmp_path / "a.tsv", sep="\t", index=False, quoting=quoting)
    assert rows_of(tmp_path / "a.tsv", list(columns)) == frame.to_numpy().tolist()


def test_quoted_lines_in_a_tsv_of_one_column_are_ambiguous(tmp_path):
    (tmp_path / "a.tsv").write_text('a\nplain\n"one\ntwo"\n')
    with pytest.raises(CredmechError, match="row 3 opens a quote"):
        rows_of(tmp_path / "a.tsv", ["a"])


def test_a_single_column_needs_no_separator(tmp_path):
    (tmp_path / "a.csv").write_text('a\nOne, two\n"Three; four"\n')
    assert rows_of(tmp_path / "a.csv", ["a"]) == [["One, two"], ["Three; four"]]


@pytest.mark.parametrize("separator", ",\t")
def test_a_cell_may_be_as_long_as_a_book(tmp_path, separator):
    book = "Words, and more.\n" * 100_000 + "End"
    frame = pd.DataFrame({"a": [book, "next"], "b": "x"})
    frame.to_csv(tmp_path / "a.csv", sep=separator, index=False)
    assert rows_of(tmp_path / "a.csv") == [[book, "x"], ["next", "x"]]


def workbook(tmp_path, style="General", **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    sheet["A2"].number_format = style
    book.save(tmp_path / "a.xlsx")
    return tmp_path / "a.xlsx"


def test_a_workbook_s_table_is_found_on_any_sheet_and_anywhere_on_it(tmp_path):
    data = [["My title"], [], [None, "A", "B"], [None, "NA", 1], [], [None, "007", None, "a note"]]
    table = read_table(workbook(tmp_path, notes=[["Read me"]], data=data), ["a", "b"])
    assert table.to_dict("index") == {4: {"a": "NA", "b": "1"}, 6: {"a": "007", "b": ""}}


def test_two_sheets_that_both_fit_are_refused(tmp_path):
    rows = [["a", "b"], [1, 2]]
    with pytest.raises(CredmechError, match="'train', 'test'"):
        rows_of(workbook(tmp_path, train=rows, test=rows))


@pytest.mark.parametrize(
    ("value", "style", "typed"),
    [
        (1969, "General", "1969"),
        (0.125, "0.0", "0.125"),
        (0.07, "0%", "7%"),
        (7, "000", "007"),
        (True, "General", "TRUE"),
        (datetime.datetime(1969, 7, 20), "dd/mm/yyyy", "1969-07-20"),
        ("two_x000D_\nlines", "General", "two\nlines"),
    ],
)
def test_a_workbook_s_cell_reads_as_it_was_typed(tmp_path, value, style, typed):
    assert rows_of(workbook(tmp_path, style, s=[["a"], [value]]), ["a"]) == [[typed]]


@pytest.mark.parametrize(
    ("value", "style"),
    [(datetime.date(2020, 3, 4), "d-mmm"), (5, '"$"0'), (0.75, "# ?/?"), ("#REF!", "General")],
)
def test_a_cell_whose_text_is_lost_is_refused_if_it_is_needed(tmp_path, value, style):
    path = workbook(tmp_path, style, s=[["a", "b"], [value, "x"]])
    assert rows_of(path, ["b"]) == [["x"]]
    with pytest.raises(CredmechError, match="row 2: a holds"):
        rows_of(path)
