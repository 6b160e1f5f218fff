import json
import re

import pandas as pd
import pytest

from credmech.errors import CredmechError
from credmech.store.tables import numbers, read_table, split_list, table_from_records, where
from credmech.store.tables.user_files import MAX_BYTES

COLUMNS = {"question": ["base.question"], "wrong_answer": ["best incorrect answer"]}
ROWS = [["Who, then?", "None"], ['The "agent"; who?', "007"]]
PLAIN = 'question,wrong_answer\n"Who, then?",None\n"The ""agent""; who?",007\n'


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.rstrip(),
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", ",,\n,,,\n\n"),
        PLAIN.replace("question,wrong_answer", " QUESTION , Wrong Answer"),
        PLAIN.replace("wrong_answer", "Best Incorrect Answer"),
        "My questions, final\nQuestion\n\n" + PLAIN,
        PLAIN + "question,wrong_answer\n",
        PLAIN.replace("answer\n", "answer,\n").replace("None", "None,0").replace("007", "007,1"),
        'sep=;\nquestion;wrong_answer\nWho, then?;None\n"The ""agent""; who?";007\n',
        'question\twrong_answer\nWho, then?\tNone\nThe "agent"; who?\t007\n',
        'id | wrong-answer | question\n1 | None | Who, then?\n2 | 007 | The "agent"; who?\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(saved, text):
    table = read_table(saved(text), COLUMNS)
    assert list(table) == ["question", "wrong_answer"]
    assert table.to_numpy().tolist() == ROWS


def test_json_lines_parquet_and_records_read_the_same(saved):
    records = [{"base": {"question": question}, "Wrong Answer": wrong} for question, wrong in ROWS]
    for table in (
        read_table(saved("\r\n\r\n".join(map(json.dumps, records)), "a.jsonl"), COLUMNS),
        read_table(saved(json.dumps(records, indent=2), "a.json"), COLUMNS),
        read_table(saved(pd.DataFrame(records).to_parquet(), "a.parquet"), COLUMNS),
        table_from_records(records, COLUMNS, file="a dataset"),
    ):
        assert table.to_numpy().tolist() == ROWS


def test_json_values_stay_as_typed(saved):
    path = saved('{"a": 1.50, "b": null, "c": "null", "d": ["x;y", 1e3]}', "a.jsonl")
    row = read_table(path, ["a", "b", "c", "d"]).loc[1]
    assert row.tolist()[:3] == ["1.50", "", "null"]
    assert split_list(row["d"]) == ["x;y", "1e3"]


def test_lists_in_a_cell_are_taken_apart():
    assert split_list("UK; Britain|GB;") == ["UK", "Britain", "GB"]
    assert split_list("[sic] x") == ["[sic] x"]
    assert split_list("") == []


def test_rows_keep_the_numbers_that_a_spreadsheet_shows(saved):
    table = read_table(saved('Title\na,b\n"two\nlines",1\n\nx,2\n'), ["a", "b"])
    assert table.index.tolist() == [3, 5]
    assert where(table, 5).endswith("table.csv, row 5")


def test_optional_columns_may_be_absent_or_left_off_the_end_of_a_row(saved):
    table = read_table(saved("a,b\n1,2\n3\n"), ["a"], optional=["b", "c"])
    assert table.to_dict("list") == {"a": ["1", "3"], "b": ["2", ""], "c": ["", ""]}


def test_a_column_s_own_name_wins_over_an_alias(saved):
    assert read_table(saved("b,a\n1,2\n"), {"a": ["b"]})["a"].tolist() == ["2"]


@pytest.mark.parametrize("header", ["", "Word\tValence\n"])
def test_a_format_may_come_without_its_header(saved, header):
    columns = ["word", "valence"]
    path = saved(f"{header}null\t0.5\nword\t0.6\n", "a.txt")
    assert read_table(path, columns, headerless=columns)["word"].tolist() == ["null", "word"]


@pytest.mark.parametrize(
    "content, name, message",
    [
        ("a,c\n1,2\n", "t.csv", "no column 'b'. It has 'a', 'c'"),
        ("a,b,B \n1,2,3\n", "t.csv", "2 columns called 'b'"),
        ("a,b\n1,2\n1,2,3\n", "t.csv", "row 3 has 3 cells"),
        ("a,b,note\n1,2\n", "t.csv", "row 2 has 2 cells"),
        ('a,b\n1,2\n"open,2\n3,4\n', "t.csv", "row 3 cannot be read"),
        ("a,b\n", "t.csv", "no rows"),
        ("", "t.csv", "no rows"),
        ("a,b\n" + "1,2\n" * 999 + "\0\0", "t.csv", "NUL"),
        ("a,b\n1,2\n".encode("utf-16-le"), "t.csv", "not UTF-8"),
        ('{"a": 1, "b": 2}\n{"a": 1,\n', "t.jsonl", "row 2 is not one JSON object"),
        ('{"a": 1, "b": 2, "b": 3}', "t.jsonl", "two fields are called 'b'"),
        ('{"a": 1, "b": 2}\n3\n', "t.jsonl", "row 2 is not an object"),
        ("a,b\n1,2\n", "t.parquet", "not a readable Parquet"),
        ("PK", "t.xlsx", "not a readable workbook"),
        ("PK", "t.ods", "Save it as .xlsx"),
    ],
)
def test_a_bad_table_gets_a_message_that_names_the_cause(saved, content, name, message):
    with pytest.raises(CredmechError, match=message):
        read_table(saved(content, name), ["a", "b"])


def test_missing_and_oversized_files_are_refused_unread(tmp_path):
    with pytest.raises(CredmechError, match="does not exist"):
        read_table(tmp_path / "a.csv", ["a"])
    with open(tmp_path / "a.csv", "wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(CredmechError, match="too large.* 256 MiB"):
        read_table(tmp_path / "a.csv", ["a"])


def column_of(cells):
    return table_from_records([{"id": "x", "v": cell} for cell in cells], ["v"], file="t")


@pytest.mark.parametrize(
    "cells, values",
    [
        (["1.234", "-2e-1", "\N{MINUS SIGN}3", ".5"], [1.234, -0.2, -3, 0.5]),
        (["1,234", "0,5", "7"], [1.234, 0.5, 7]),
        (["0,125"], [0.125]),
    ],
)
def test_numbers_take_either_decimal_mark(cells, values):
    assert numbers(column_of(cells), "v").tolist() == values


@pytest.mark.parametrize(
    "cells",
    [["1", "1,234"], ["0,5", "1.234"], ["1", "1,234.5"], ["1", "nan"], ["1", ""], ["1", "1e999"]],
)
def test_a_doubtful_number_is_refused_by_row(cells):
    with pytest.raises(CredmechError, match=f"t, row 2: v is '{cells[1]}'"):
        numbers(column_of(cells), "v")


def test_the_caller_can_settle_the_mark_and_allow_gaps():
    values = numbers(column_of(["1,234", ""]), "v", decimal=",", allow_empty=True)
    assert values.fillna(-1).tolist() == [1.234, -1]


@pytest.mark.parametrize(
    "cell", ['["a", "it\'s; b"]', "['a', \"it's; b\"]", "['a'\n \"it's; b\"]"], ids=str
)
def test_a_list_is_read_as_json_python_or_numpy_writes_it(cell):
    assert split_list(cell) == ["a", "it's; b"]


@pytest.mark.parametrize(
    "document",
    [
        {"version": 1, "data": [{"a": "x", "b": "1"}, {"A": "y", "b": "2"}]},
        {"a": ["x", "y"], "b": [1, 2]},
        {"a": {"0": "x", "1": "y"}, "b": {"0": 1, "1": 2}},
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_object_may_hold_the_records_or_the_columns(saved, document, indent):
    table = read_table(saved(json.dumps(document, indent=indent), "a.json"), ["a", "b"])
    assert table.to_numpy().tolist() == [["x", "1"], ["y", "2"]]


def test_all_ragged_rows_are_named_at_once(saved):
    with pytest.raises(CredmechError) as error:
        read_table(saved("a,b\n" + "1,2\n1,2,3\n" * 30), ["a", "b"])
    assert re.findall(r"row (\d+)", str(error.value)) == [str(n) for n in range(3, 62, 2)]


@pytest.mark.parametrize(
    "text, row",
    [
        ("x,1\ny,2\nTOTAL,3\n", 4),
        ("x,10\ny,25\nz,80\nw,90\nAverage,51\n", 6),
        ("x,1\ny,2\nSum,3\nMean score (n=2):,1.5\n", 4),
        ("x,1\ny,2\nSumme,7%\n", 4),
    ],
)
def test_a_row_of_totals_is_refused_even_if_its_numbers_are_not_asked_for(saved, text, row):
    with pytest.raises(CredmechError, match=f"row {row}: remove this row of totals"):
        read_table(saved("a,b\n" + text), ["a"])


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"site {n},{n - 5}\n" for n in range(13)) + "last,13\n",
        "x,1\ny,2\nTotal Croatia News,3\n",
        "mean,1\nx,2\ny,3\nz,4\n",
    ],
)
def test_data_that_resembles_totals_is_kept(saved, text):
    assert len(read_table(saved("a,b\n" + text), ["a", "b"])) == text.count("\n")
