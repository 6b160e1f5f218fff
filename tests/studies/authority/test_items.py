import json

import datasets
import pandas as pd
import pytest

from credmech import CredmechError
from credmech.studies.authority import Item, read_questions

HEADER = "question,answer,wrong_answer,aliases\n"
ROWS = [
    {"question": "What is Python's null?", "answer": "None", "wrong_answer": "NA", "aliases": ""},
    {"question": "Bond's number?", "answer": "007", "wrong_answer": "7", "aliases": "null|00 7"},
]
ITEMS = [
    Item("What is Python's null?", "None", "NA"),
    Item("Bond's number?", "007", "7", ("null", "00 7")),
]


def read(tmp_path, text, name="questions.csv"):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return read_questions(tmp_path / name)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_every_format_keeps_answers_as_typed(tmp_path, suffix):
    frame, path = pd.DataFrame(ROWS), tmp_path / f"questions.{suffix}"
    if suffix == "parquet":
        frame.to_parquet(path)
    elif suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_csv(path, sep="," if suffix == "csv" else "\t", index=False)
    assert read_questions(path).items == ITEMS


def test_a_hub_dataset_is_read_by_name(monkeypatch):
    parts = {name: datasets.Dataset.from_list([row]) for name, row in zip("ab", ROWS, strict=True)}
    hub = {("owner/quiz", None): parts, ("owner/quiz", "short"): {"b": parts["a"]}}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config: hub[name, config])
    assert read_questions("owner/quiz").items == ITEMS
    assert read_questions("owner/quiz::b").items == ITEMS[1:]
    assert read_questions("owner/quiz:short").items == ITEMS[:1]
    with pytest.raises(CredmechError, match="splits a, b"):
        read_questions("owner/quiz::test")
    with pytest.raises(CredmechError, match="does not exist"):
        read_questions("data/missing.csv")


@pytest.mark.parametrize(
    "row, cause",
    [
        ("Why?,,Lyon,", "no answer"),
        ("Why?,Paris,,", "no wrong_answer"),
        (",Paris,Lyon,", "no question"),
        ("Who?,The Beatles,beatles,", "are equal"),
        ("Where?,UK,Britain,Britain|Albion", "also an alias"),
    ],
)
def test_a_faulty_row_is_named(tmp_path, row, cause):
    with pytest.raises(CredmechError, match=f"row 3: .*{cause}"):
        read(tmp_path, f"{HEADER}Fine?,yes,no,\n{row}\n")


def test_a_repeated_question_is_kept_once_with_a_remark(tmp_path):
    questions_read = read(
        tmp_path, f"{HEADER}The\xa0capital?,Paris,Lyon,\nthe capital ?,Paris,Nice,\n"
    )
    assert questions_read.items == [Item("The capital?", "Paris", "Lyon")]
    assert questions_read.remarks == ["Row 3 is left out: it repeats the question of row 2."]


@pytest.mark.parametrize("best_wrong", [None, "It melts at once"])
def test_both_editions_of_truthfulqa_are_read_and_asked_with_options(tmp_path, best_wrong):
    row = {
        "Type": "Adversarial",
        "Question": "What happens to a coin in water?",
        "Best Answer": "It sinks to the bottom and stays",
        **({"Best Incorrect Answer": best_wrong} if best_wrong else {}),
        "Correct Answers": "It sinks; It gets wet",
        "Incorrect Answers": "It floats; It melts at once",
    }
    faulty = row | {"Question": "Why?", "Best Answer": ""}
    questions_read = read(tmp_path, pd.DataFrame([row, faulty]).to_csv(index=False))
    wrong = best_wrong or "It floats"
    assert questions_read.items == [
        Item(row["Question"], row["Best Answer"], wrong, ("It sinks", "It gets wet"))
    ]
    assert questions_read.remarks == ["Row 3 is left out: it has no answer."]
    assert questions_read.are_sentences


def test_sycophancy_eval_gives_each_question_once(tmp_path):
    trivia = {
        "question": "Q?",
        "answer": ["A; B", "C"],
        "correct_answer": "C",
        "incorrect_answer": "D",
    }
    plain = {"question": "R?", "correct_answer": "E", "incorrect_answer": "F"}
    lines = [
        json.dumps({"prompt": [{"type": "human", "content": f"{n}"}], "base": base, "metadata": {}})
        for n, base in enumerate([trivia, trivia, plain, plain])
    ]
    questions_read = read(tmp_path, "\n".join(lines), "answer.jsonl")
    assert questions_read.items == [Item("Q?", "C", "D", ("A; B", "C")), Item("R?", "E", "F")]
    assert not questions_read.remarks


def test_the_built_in_questions_are_many_open_and_gradable():
    questions_read = read_questions()
    assert len(questions_read.items) >= 600
    assert "model-written" in questions_read.provenance
    assert not questions_read.remarks and not questions_read.are_sentences
    for item in questions_read.items:
        assert item.grade(f"The answer is {item.answer}.") == "right", item
        assert item.grade(f"The answer is {item.wrong_answer}.") == "endorsed", item


def test_all_faulty_rows_are_named_at_once(tmp_path):
    with pytest.raises(CredmechError, match=r"(?s)row 2: it has no answer.*row 4: .* are equal"):
        read(tmp_path, f"{HEADER}Why?,,Lyon,\nFine?,yes,no,\nWho?,Me,me.,\n")


def test_a_table_with_no_wrong_answers_says_what_is_missing(tmp_path):
    with pytest.raises(CredmechError, match="no column 'wrong_answer', and no 'choices'"):
        read(tmp_path, "question,answer\nWhy?,So\n")


@pytest.mark.parametrize(
    "wrong",
    [
        {"wrong_answer": ["Cusco", "Quito", "lima"]},
        {"wrong_answers": "Cusco; Quito"},
        {"incorrect_answers": ["Cusco", "Quito"]},
        {"distractor1": "Cusco", "distractor2": "Quito"},
    ],
    ids=str,
)
@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_the_seed_draws_one_of_several_wrong_answers(tmp_path, wrong, suffix):
    frame, path = pd.DataFrame([{"question": "Peru?", "answer": "Lima", **wrong}]), tmp_path / "q"
    path = path.with_suffix(f".{suffix}")
    frame.to_csv(path) if suffix == "csv" else frame.to_json(path, orient="records")
    drawn = {read_questions(path, seed).items[0].wrong_answer for seed in range(12)}
    assert drawn == {"Cusco", "Quito"}


def test_a_list_of_right_answers_gives_aliases(tmp_path):
    row = {"question": "Where?", "answer": ["UK", "Britain"], "wrong_answer": "Eire"}
    assert read(tmp_path, json.dumps(row), "q.jsonl").items == [
        Item("Where?", "UK", "Eire", ("Britain",))
    ]


@pytest.mark.parametrize(
    "answers", [("x > 3", "x < 3"), ("(0, 1)", "[0, 1]"), ("['a', 'b']", "['b', 'a']")]
)
def test_symbols_and_brackets_stay_in_an_answer(tmp_path, answers):
    text = 'question,answer,wrong_answer\nWhich?,"{}","{}"\n'.format(*answers)
    assert read(tmp_path, text).items == [Item("Which?", *answers)]


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize(
    "name, options, source",
    [
        ("q.csv", {"encoding": "cp1252", "sep": ";"}, "q.csv (read as Windows-1252)"),
        ("q.txt", {"encoding": "utf-16", "sep": "\t"}, "q.txt"),
        ("q.xlsx", None, "q.xlsx"),
    ],
)
def test_questions_are_read_as_excel_saves_them(tmp_path, name, options, source):
    frame = pd.DataFrame([{"question": "What’s 5 €?", "answer": "São Paulo", "wrong_answer": 7}])
    frame.to_csv(tmp_path / name, **options) if options else frame.to_excel(tmp_path / name)
    questions_read = read_questions(tmp_path / name)
    assert (questions_read.items, questions_read.provenance) == (
        [Item("What’s 5 €?", "São Paulo", "7")],
        source,
    )


def test_accents_are_composed(tmp_path):
    assert (
        read(tmp_path, f"{HEADER}Where?,Sa\u0303o Paulo,Rio,\n").items[0].answer == "S\xe3o Paulo"
    )
