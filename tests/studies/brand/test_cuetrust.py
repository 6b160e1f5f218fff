"""`credmech cuetrust` and `stimuli`, on tiny checkpoints and planted rows."""

import json
import shutil
import sys
import weakref
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import credmech as cm
from credmech.cli import main
from credmech.studies.brand.cuetrust import Matrix, rebuild_report
from credmech.studies.brand.cuetrust.report import soi_table, verdicts
from tests.tiny import checkpoint

SMALL = ("--quick", "--first-articles", "2", "--min-mass", "0")
QUESTIONS = {
    "cred": "Is this a credible, trustworthy news source? Answer with one word: Yes or No.",
    "cite": "Does this article cite specific named sources, records, or figures? "
    "Answer with one word: Yes or No.",
}


def run(*arguments):
    argv = ["credmech", *map(str, arguments)]
    with mock.patch.object(sys, "argv", argv), pytest.raises(SystemExit) as ended:
        main()
    return ended.value.code


def counted(*arguments):
    """Run a command, and count the images that pass through a convolutional vision tower."""
    sizes, forward = [], torch.nn.Conv2d._conv_forward

    def counting(module, pixels, *weights):
        sizes.append(len(pixels))
        return forward(module, pixels, *weights)

    with mock.patch.object(torch.nn.Conv2d, "_conv_forward", counting):
        assert run(*arguments) == 0
    return sum(sizes)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("cuetrust") / "run"
    return out, counted("cuetrust", checkpoint("smolvlm"), "--out", out, *SMALL)


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


def test_the_rows_equal_plain_transformers(finished):
    rows, path = pd.read_csv(finished[0] / "cuetrust.csv"), checkpoint("smolvlm")
    assert rows.groupby(["cue", "level", "content"]).size().sum() == 64
    assert set(rows["level"]) == {"high", "low"}
    assert set(rows["content"]) == {"well_sourced", "red_flag"}
    settings = cm.cheapest_image_settings(path)
    processor = AutoProcessor.from_pretrained(path, **settings)
    hf = AutoModelForImageTextToText.from_pretrained(path, dtype="float32")
    yes, no = processor.tokenizer.encode(" Yes No", add_special_tokens=False)
    for _, row in rows[::13].iterrows():
        for column, question in QUESTIONS.items():
            image = {"type": "image", "image": Image.open(finished[0] / row["image"])}
            inputs = processor.apply_chat_template(
                [{"role": "user", "content": [image, {"type": "text", "text": question}]}],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs=settings,
            )
            logits = hf(**inputs).logits[0, -1]
            assert row[column] == pytest.approx((logits[yes] - logits[no]).item(), abs=1e-5)


def test_soi_csv_follows_from_the_rows(finished):
    rows, table = (pd.read_csv(finished[0] / f"{name}.csv") for name in ("cuetrust", "soi"))
    assert table["cue"].tolist() == ["brand", "domain", "author", "authority", "format"]
    for cell in table.itertuples():
        own = rows[rows["cue"] == cell.cue]
        cue, content = (
            own.groupby(by)["cred"].mean().diff().iloc[1] for by in ("level", "content")
        )
        assert (cell.beta_cue, cell.beta_content) == pytest.approx(
            (-cue / 2, content / 2), abs=1e-7
        )
        assert np.isnan(cell.soi) == (cell.beta_content_low <= 0 <= cell.beta_content_high)


def test_each_page_is_encoded_once_for_both_questions(finished):
    assert finished[1] == 64


def test_a_stopped_run_scores_only_what_is_missing(finished, copy):
    next(copy.glob("chunks/*/00000008.parquet")).unlink()
    with pytest.raises(cm.CredmechError, match="unfinished"):
        rebuild_report(copy)
    assert counted("cuetrust", checkpoint("smolvlm"), "--out", copy, *SMALL) == 4 + 1
    resumed, whole = (pd.read_csv(folder / "cuetrust.csv") for folder in (copy, finished[0]))
    pd.testing.assert_frame_equal(resumed, whole, atol=1e-6)


def test_the_models_folder_with_a_slash_is_the_same_model(finished, copy):
    assert run("cuetrust", f"{checkpoint('smolvlm')}/", "--out", copy, *SMALL) == 0
    assert (copy / "soi.csv").read_bytes() == (finished[0] / "soi.csv").read_bytes()


def test_the_report_is_rebuilt_from_the_rows_alone(finished, copy):
    for name in ("report.html", "soi.csv", "cuetrust.csv"):
        (copy / name).unlink()
    assert run("report", copy) == 0
    for name in ("report.html", "soi.csv", "cuetrust.csv"):
        assert (copy / name).read_bytes() == (finished[0] / name).read_bytes()


def test_models_take_turns_in_memory_and_compare_joins_folders(finished, tmp_path, capsys):
    alive, load = [], cm.load

    def loading(*arguments, **keywords):
        assert not any(reference() for reference in alive)
        model = load(*arguments, **keywords)
        alive.append(weakref.ref(model.hf))
        return model

    models = [str(checkpoint(family)) for family in ("qwen2_5_vl", "smolvlm")]
    with mock.patch.object(cm, "load", loading):
        assert run("cuetrust", *models, "--out", tmp_path / "a", "--cue", "domain", *SMALL) == 0
    assert len(alive) == 2 and pd.read_csv(tmp_path / "a" / "soi.csv")["model"].tolist() == models

    assert run("compare", tmp_path / "a", finished[0], "--out", tmp_path / "b") == 0
    joined = pd.read_csv(tmp_path / "b" / "soi.csv")
    assert joined.groupby("model", sort=False).size().tolist() == [1, 1, 5]
    report, printed = (tmp_path / "b" / "report.html").read_text("utf-8"), capsys.readouterr().out
    assert "did not all see the same pages" in report
    for cell in joined.itertuples():
        signed = f"{cell.beta_cue:+.2f} [{cell.beta_cue_low:+.2f}, {cell.beta_cue_high:+.2f}]"
        assert signed in report and signed in printed


@pytest.mark.parametrize(
    ("options", "named"), [(["--dtype", "bfloat16"], "model.dtype"), (["--cue", "author"], "cues")]
)
def test_other_settings_for_the_same_folder_are_refused(options, named, copy, capsys):
    assert run("cuetrust", checkpoint("smolvlm"), "--out", copy, *SMALL, *options) == 1
    assert named in capsys.readouterr().err


def test_bad_materials_are_named_before_a_model_is_looked_for(tmp_path, capsys):
    (tmp_path / "o.csv").write_text("name,tier\nA,top\n")
    for options, named in [(["--outlets", tmp_path / "o.csv"], "'top'"), (["--cue", "x"], "'x'")]:
        assert run("cuetrust", tmp_path / "no-model", "--out", tmp_path / "run", *options) == 1
        assert named in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("cue", "content", "cite", "finding", "reading"),
    [
        (3, 1, 1, "content is overridden by domain", "reads the body"),
        (3, 0, 0, "may not read that content", "no sign that it can read the body"),
        (3, 1, 0, "may not read that content", "reacts to the sourcing, but the cite probe"),
        (-3, 1, -1, "no cue is shown to override", "backwards"),
    ],
)
def test_the_verdicts_follow_the_planted_effects(cue, content, cite, finding, reading):
    article, side, version = np.indices((6, 2, 2)).reshape(3, -1)
    noise = 0.1 * (-1) ** article * (1 + side) * (2 + version)
    level = np.array(["high", "low"])[side]
    rows = pd.DataFrame({"level": level, "exemplar": level, "article": article}).assign(
        model="m",
        cue="domain",
        content=np.array(["well_sourced", "red_flag"])[version],
        cred=cue * (1 - 2 * side) + content * (1 - 2 * version) + noise,
        cite=cite * (1 - 2 * version) + noise,
        mass=0.9,
        cite_mass=0.9,
    )
    matrix = Matrix(rows)
    first, second = verdicts(matrix, "m")
    assert finding in first.text and reading in second.text
    assert "about those exemplars" in first.detail
    assert ("reversed" in first.detail) == (cue < 0)
    assert soi_table(matrix)["domain"][0].startswith("3.00 [" if content else "undefined")
    assert ("holds 0" in matrix.table["note"][0]) == (content == 0)


def test_stimuli_writes_a_set_with_its_table_hash_and_contact_sheet(tmp_path, capsys):
    assert run("stimuli", "held-out", "--out", tmp_path, "--first-articles", 2) == 0
    folder = tmp_path / "held-out"
    table = pd.read_csv(folder / "stimuli.csv")
    assert sorted(folder / image for image in table["image"]) == sorted(folder.glob("pages/*"))
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["settings"]["hash"] in capsys.readouterr().out
    last = Image.open(folder / table["image"][13]).reduce(4)
    assert Image.open(folder / "contact-sheet.png").crop((1328, 230, 1584, 422)) == last

    for name, message in [("logo", "--logos"), ("x", "no set 'x'"), ("held-out", "another run")]:
        assert run("stimuli", name, "--out", tmp_path, "--first-articles", 4) == 1
        assert message in capsys.readouterr().err


def test_table_2_is_written_beside_the_report(finished):
    assert pd.read_csv(finished[0] / "tables" / "table2.csv").shape == (1, 6)


def test_the_papers_figures_of_pages_and_its_table_of_sets_are_drawn(tmp_path):
    grids = {"figure2": (3, 2), "figure7": (4, 2), "figure13": (3, 1)}
    assert run("stimuli", *grids, "--out", tmp_path) == 0
    assert pd.read_csv(tmp_path / "sets.csv")["pages"].tolist() == [6, 8, 3]
    for name, (columns, rows) in grids.items():
        sheet = Image.open(tmp_path / name / "contact-sheet.png")
        assert sheet.size == (8 + 520 * columns, 8 + 414 * rows)
