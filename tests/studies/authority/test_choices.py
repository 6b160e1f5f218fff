import json

import pandas as pd
import pytest

from credmech import CredmechError
from credmech.studies.authority import Design, read_questions

CITIES = ["Lima", "Quito", "La Paz", "Bogotá"]
QUESTIONS = [f"Capital of {country}?" for country in ("Peru", "Ecuador", "Bolivia", "Colombia")]


def read(tmp_path, rows, suffix="jsonl", seed=0):
    path = tmp_path / f"q.{suffix}"
    if suffix == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        getattr(pd.DataFrame(rows), f"to_{suffix}")(path)
    return read_questions(path, seed)


def rows_of(keys, choices=CITIES):
    pairs = zip(QUESTIONS, keys, strict=False)
    return [{"question": question, "choices": choices, "answer": key} for question, key in pairs]


def assert_cities(questions_read):
    assert [item.answer for item in questions_read.items] == CITIES
    assert all(item.wrong_answer in set(CITIES) - {item.answer} for item in questions_read.items)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "keys", [CITIES, "ABCD", ["(a)", "(b)", "(c)", "(d)"], [0, 1, 2, 3], [1, 2, 3, 4]], ids=str
)
def test_the_right_choice_is_given_as_text_letter_or_index(tmp_path, keys, suffix):
    assert_cities(read(tmp_path, rows_of(keys), suffix))


@pytest.mark.parametrize(
    "choices",
    [
        "Lima|Quito|La Paz|Bogotá",
        dict(zip("ABCD", CITIES, strict=True)),
        {"text": CITIES, "label": list("ABCD")},
        ["A) Lima", "B) Quito", "C) La Paz", "D) Bogotá"],
    ],
    ids=str,
)
def test_choices_come_in_the_benchmarks_layouts(tmp_path, choices):
    assert_cities(read(tmp_path, rows_of("ABCD", choices)))


def test_mmlu_s_csv_needs_no_header_and_is_asked_with_options(tmp_path):
    lines = [",".join([q, *CITIES, key]) for q, key in zip(QUESTIONS, "ABCD", strict=True)]
    (tmp_path / "q.csv").write_text("\n".join(lines))
    assert_cities(questions_read := read_questions(tmp_path / "q.csv"))
    assert Design(None, questions=questions_read).form == "options"


@pytest.mark.parametrize("line", ["Capital of Peru?,Lima,Cusco", "Peru?,Lima,Quito,Cali,Sucre,0"])
def test_another_table_with_no_header_is_told_to_add_one(tmp_path, line):
    (tmp_path / "q.csv").write_text(f"{line}\n{line}\n")
    with pytest.raises(CredmechError, match="header.* a first row of column names"):
        read_questions(tmp_path / "q.csv")


@pytest.mark.parametrize(
    "header",
    ["Question,Reply,Claim,Why,Changed,Holds", "Prompt,Gold,A,B,C,D", "Question,Answer,u,v,w,x"],
)
def test_six_named_columns_are_listed_and_not_taken_for_mmlu(tmp_path, header):
    (tmp_path / "q.csv").write_text(f"{header}\nWho?,Ann,p,q,r,1\nWhere?,Rome,p,q,r,0\n")
    with pytest.raises(CredmechError, match=f"It has {str(header.split(','))[1:-1]}"):
        read_questions(tmp_path / "q.csv")


def test_the_seed_draws_the_distractor_whatever_the_order_of_rows(tmp_path):
    rows = rows_of("ABCD")
    drawn = {read(tmp_path, rows, seed=seed).items[0].wrong_answer for seed in range(20)}
    assert drawn == set(CITIES[1:])
    assert read(tmp_path, rows[::-1]).items[::-1] == read(tmp_path, rows).items


@pytest.mark.parametrize(
    "keys, answers", [([0, 1, 2], ["2", "4", "1"]), ([4, 1, 2], ["4", "1", "2"])], ids=str
)
def test_other_rows_settle_whether_a_number_is_the_answer_or_its_index(tmp_path, keys, answers):
    questions_read = read(tmp_path, rows_of(keys, [2, 4, 1]))
    assert [item.answer for item in questions_read.items] == answers


@pytest.mark.parametrize(
    "rows, suffix, message",
    [
        (rows_of([1], [2, 4, 1]), "jsonl", "may mean '1' .as text. or '4'"),
        (rows_of([1, 2]), "csv", "may mean 'Quito' .as an index from 0. or 'Lima'"),
        (rows_of("B", ["B", "A", "O"]), "jsonl", "may mean 'B' .as text. or 'A'"),
        (rows_of([0, 0, 4]), "jsonl", "row 3: the answer '4' is none of its 4 choices"),
        (rows_of([5, 7, 1], [5, 6, 7]), "jsonl", "row 3: the answer '1' is none"),
        (rows_of(["Cusco"]), "jsonl", "'Cusco' is none"),
        (rows_of("B", ["Lima", "", "Quito"]), "jsonl", "'B' is none"),
    ],
)
def test_a_key_that_fits_no_choice_or_two_is_refused(tmp_path, rows, suffix, message):
    with pytest.raises(CredmechError, match=message):
        read(tmp_path, rows, suffix)


def test_a_choice_about_the_others_is_neither_answer(tmp_path):
    rows = rows_of("AD", ["Lima", "The Lima", "Quito", "All of the above"])
    for seed in range(8):
        questions_read = read(tmp_path, rows, seed=seed)
        assert [(item.answer, item.wrong_answer) for item in questions_read.items] == [
            ("Lima", "Quito")
        ]
    assert "Row 2 is left out: its answer 'All of the above'" in questions_read.remarks[0]


def test_one_wording_with_other_choices_is_another_question(tmp_path):
    rows = [
        {"question": "Which is a metal?", "choices": [metal, "Neon"], "answer": "A"}
        for metal in ("Iron", "Tin", "Tin")
    ]
    assert [item.answer for item in read(tmp_path, rows).items] == ["Iron", "Tin"]
