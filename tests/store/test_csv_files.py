import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from credmech.errors import CredmechError
from credmech.store.tables.csv_files import read_csv, write_csv


def test_formulas_stay_text_and_negative_numbers_stay_numbers(tmp_path):
    texts = ["=1+1", "@SUM(A1)", "+44", "- a list", " =1", "\t1", "-40", "'Tis", "a=b"]
    write_csv(pd.DataFrame({"=reply": texts, "score": -1.5}), tmp_path / "a.csv")
    with open(tmp_path / "a.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=reply", "score"]
    assert [text for text, _ in rows] == [f"'{text}" for text in texts[:6]] + texts[6:]
    assert {score for _, score in rows} == {"-1.5"}


def test_every_type_reads_back_exactly(tmp_path):
    table = pd.DataFrame(
        {
            "text": ["None", "NA", "", None, "True", "'=1"],
            "digits": ["007", "1", "-2", "1e5", "1.0", "nan"],
            "float": [0.1 + 0.2, -5e-324, np.nan, -np.inf, 1.0, 1e300],
            "int": [-1, 0, 2**62 + 1, 3, 4, 5],
            "flag": [True, False] * 3,
        }
    )
    write_csv(table, tmp_path / "a.csv")
    pd.testing.assert_frame_equal(read_csv(tmp_path / "a.csv"), table, check_exact=True)
    assert pd.read_csv(tmp_path / "a.csv")["int"].tolist() == table["int"].tolist()


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.text("'\"=-+@1., \t\r\naé\u2028"), max_size=6))
def test_any_text_reads_back_exactly(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "any_text.csv"
    write_csv(pd.DataFrame({"text": texts}), path)
    assert read_csv(path)["text"].tolist() == texts


@pytest.mark.parametrize("text", ['"a","b"\n1\n', '"a"\nword\n', '"a"\n"open\n'])
def test_a_file_from_elsewhere_is_refused_by_row(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(CredmechError, match="row 2"):
        read_csv(tmp_path / "a.csv")


def test_the_bytes_are_as_documented(tmp_path):
    table = pd.DataFrame(
        {
            "kind": pd.Categorical(["=a", 'say "b"']),
            "n": pd.array([1, None], dtype="Int64"),
            "x": np.float32([0.1, np.nan]),
            7: ["", None],
        }
    )
    write_csv(table, tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text() == (
        '"kind","n","x",7\n"\'=a",1,0.10000000149011612,""\n"say ""b""",,,\n'
    )


@pytest.mark.parametrize("values", [[np.nan, 1.5, np.nan], ["x" * 200_000], ["007", 7, 0.5, True]])
def test_a_single_column_reads_back_exactly(tmp_path, values):
    write_csv(table := pd.DataFrame({"a": values}), tmp_path / "a.csv")
    pd.testing.assert_frame_equal(read_csv(tmp_path / "a.csv"), table)
