"""A changed input is never answered from old rows, and a mistyped one is never misread."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

import credmech as cm
from credmech.sae.training.recipes import read_recipe
from credmech.studies.authority import read_lexicon
from tests.lab import harness
from tests.studies.authority.planted import LEXICON
from tests.studies.brand.own import write_materials
from tests.tiny import checkpoint

pytestmark = pytest.mark.slow

QUESTIONS = "question,answer,wrong_answer\nCapital of Peru?,Lima,Cusco\nOf Chad?,Ndjamena,Sarh\n"
BRIEFLY = ["--min-mass=0", "--max-new-tokens=1"]


def preempt(piece):
    raise cm.CredmechError("Preempted.")


@pytest.fixture
def begin(tmp_path, capsys):
    """Run a command until its first piece of work, and give the error that ended it."""

    def until_work(*words):
        assert harness.run(list(map(str, words)), tmp_path / "run", tmp_path / "log", preempt) == 1
        return capsys.readouterr().err

    return until_work


def test_an_edited_question_is_refused_and_the_same_ones_saved_otherwise_go_on(begin, tmp_path):
    words = ["authority", checkpoint("llama"), "--questions", tmp_path / "q.csv", *BRIEFLY]
    (tmp_path / "q.csv").write_text(QUESTIONS)
    assert "Preempted" in begin(*words)
    (tmp_path / "q.csv").write_text(QUESTIONS.replace("Cusco", "Piura"))
    assert "holds another run: questions" in begin(*words)
    (tmp_path / "q.csv").write_text("Quiz\n" + QUESTIONS.replace(",", ";"), "utf-8-sig")
    assert "Preempted" in begin(*words)


def test_a_logo_replaced_under_the_same_name_is_refused(begin, tmp_path):
    own = write_materials(tmp_path)
    words = ["brand", checkpoint("qwen2_5_vl"), "--first-articles=3", "--min-mass=0"]
    words += ["--outlets", own["outlets"], "--logos", own["logos"]]
    assert "Preempted" in begin(*words)
    with Image.open(logo := own["logos"] / "Daily Blare.png") as image:
        image.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(logo)
    assert "holds another run: chain.sets.logo" in begin(*words)


def test_one_new_weight_in_the_same_folder_is_refused(begin, tmp_path):
    model = shutil.copytree(checkpoint("gpt2"), tmp_path / "model")
    (tmp_path / "text.txt").write_text("One line.\nAnother line.\n")
    words = ["sae", model, "--data", tmp_path / "text.txt"]
    assert "Preempted" in begin(*words)
    weights = load_file(model / "model.safetensors")
    weights["transformer.h.1.mlp.c_fc.weight"][3, 5] += 1e-3
    save_file(weights, tmp_path / "new", {"format": "pt"})
    (tmp_path / "new").replace(model / "model.safetensors")
    assert "holds another run: model.weights" in begin(*words)


def test_a_run_whose_template_writes_the_date_keeps_its_first_day(begin, tmp_path):
    (tmp_path / "q.csv").write_text(QUESTIONS)
    words = ["authority", checkpoint("gpt_oss"), "--questions", tmp_path / "q.csv", *BRIEFLY]
    assert "Preempted" in begin(*words, "--template=today=2020-02-03")
    settings = json.loads((tmp_path / "run" / "manifest.json").read_text())["settings"]
    assert "Date: 2020-02-03" in settings["model"]["template"]["example"]
    assert "Preempted" in begin(*words)
    assert "--template today=2020-02-03" in begin(*words, "--template=today=2020-02-04")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('trust_remote_code = "false"', "true or false"),
        ('[train]\nlayers = "12"', "list of whole numbers"),
        ('[train]\nlayers = ["1"]', "list of whole numbers"),
        ("[train]\nseeds = true", "a whole number"),
        ('[train]\nanswers = ["Yes"]', "two answers"),
        ("[train]\nheld_out = 0,1", "not valid TOML.*line 4"),
        ("[train]\nlr = -1.0\nk = 0", "k must be a whole number from 1 up.*lr must be above 0"),
        ("[data]\nlimt = 1", "no setting 'limt'"),
        ("[training]\nk = 1", "'training' is none of"),
    ],
)
def test_a_mistyped_recipe_is_refused_by_name(tmp_path, lines, message):
    (tmp_path / "recipe.toml").write_text(f'[model]\nname = "a"\n{lines}\n')
    with pytest.raises(cm.CredmechError, match=message):
        read_recipe(tmp_path / "recipe.toml")


def test_a_recipe_from_windows_needs_only_a_model(tmp_path):
    (tmp_path / "recipe.toml").write_bytes('\ufeff[model]\r\nname = "a"\r\n'.encode())
    assert read_recipe(tmp_path / "recipe.toml") == {
        "model": {"name": "a"},
        "data": {},
        "train": {},
    }


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.JSONL", '{"text": "a, b"}\n', ["a, b"]),
        ("a.json", '[{"text": "a, b"}]', ["a, b"]),
        ("a.csv", "ID;Text\n1;a, b\n", ["a, b"]),
        ("a.jsonl", "", []),
    ],
)
def test_a_table_of_texts_is_not_taken_for_lines_of_text(tmp_path, name, content, expected):
    Path(tmp_path, name).write_text(content)
    assert [prompt.text for prompt in cm.Source(tmp_path / name)] == expected


def test_a_lexicon_with_a_row_of_totals_is_refused(tmp_path):
    totals = pd.DataFrame([{**LEXICON.table[["valence", "arousal"]].sum(), "word": "Total"}])
    pd.concat([LEXICON.table, totals]).to_csv(tmp_path / "words.csv", index=False)
    with pytest.raises(cm.CredmechError, match="row 82: remove this row of totals"):
        read_lexicon(tmp_path / "words.csv")
