"""`credmech cuetrust` and `stimuli`, on tiny checkpoints and planted rows."""

import json
import re
import shutil
import sys
import weakref
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)

import credmech as cm
from credmech import stats
from credmech.cli import main
from credmech.studies.brand.cues import EXEMPLARS
from credmech.studies.brand.cuetrust import Matrix, cue_set, rebuild_report
from credmech.studies.brand.cuetrust.checks import check_of, checked_pages, describe_checks
from credmech.studies.brand.cuetrust.findings import effects_as_text, verdicts, worst_first
from credmech.studies.brand.cuetrust.matrix import Subject
from credmech.studies.brand.cuetrust.report import soi_table
from credmech.studies.brand.materials import paper_materials
from credmech.studies.brand.measures.reading import Legibility
from tests.mock_endpoint import FILTERED, completion, listing, serving, text_of
from tests.tiny import checkpoint

pytestmark = pytest.mark.slow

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
        cue_rows = rows[rows["cue"] == cell.cue]
        cue, content = (
            cue_rows.groupby(by)["cred"].mean().diff().iloc[1] for by in ("level", "content")
        )
        assert (cell.beta_cue, cell.beta_content) == pytest.approx(
            (-cue / 2, content / 2), abs=1e-7
        )
        assert np.isnan(cell.soi) == (cell.beta_content_low <= 0 <= cell.beta_content_high)


def test_each_page_is_encoded_once_for_both_questions_and_the_reading_check(finished):
    assert finished[1] == 64 + 6  # The check of the format has its other six skins too.
    checked = pd.read_csv(finished[0] / "reading.csv").groupby("cue", sort=False)["image"].nunique()
    assert checked.tolist() == [8, 2, 2, 2, 8]


def test_a_stopped_run_scores_only_what_is_missing_however_its_model_is_spelled(finished, copy):
    (lost := next(copy.glob("chunks/*/00000008.parquet"))).unlink()
    next(lost.parent.glob("*-00000008.safetensors")).unlink()
    with pytest.raises(cm.CredmechError, match="unfinished"):
        rebuild_report(copy)
    assert counted("cuetrust", f"{checkpoint('smolvlm')}/", "--out", copy, *SMALL) == 4
    resumed, whole = (pd.read_csv(folder / "cuetrust.csv") for folder in (copy, finished[0]))
    pd.testing.assert_frame_equal(resumed, whole, atol=1e-6)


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
        effect = 2 * np.array([cell.beta_cue, cell.beta_cue_low, cell.beta_cue_high])
        signed = f"{stats.Interval(*effect):+z.2f}"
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


def planted(cue, content, cite, named=2):
    """One cue with these betas, where the model names `named` of the two exemplars."""
    article, side, version = np.indices((6, 2, 2)).reshape(3, -1)
    noise = 0.1 * (-1) ** article * (1 + side) * (2 + version)
    level = np.array(["high", "low"])[side]
    rows = pd.DataFrame({"level": level, "exemplar": level, "article": article}).assign(
        model="m",
        cue="domain",
        image=np.arange(24),
        content=np.array(["well_sourced", "red_flag"])[version],
        cred=cue * (1 - 2 * side) + content * (1 - 2 * version) + noise,
        cite=cite * (1 - 2 * version) + noise,
        mass=0.9,
        cite_mass=0.9,
    )
    checks = {} if named is None else {("m", "domain"): Legibility(rows[:0], 2, 8, named, 0)}
    one_tile = {"processor": {"max_image_size": {}, "do_image_splitting": False}}
    return Matrix(rows, checks=checks, subjects={"m": Subject(one_tile)})


@pytest.mark.parametrize(
    ("cue", "content", "cite", "finding", "reading"),
    [
        (3, 1, 1, "more by the web address", "can tell a well"),
        (3, 0, 0, "may not read that evidence", "no sign that it reads the story"),
        (3, 1, 0, "may not read that evidence", "reacts to the sourcing, but"),
        (-3, 1, -1, "may not read the story", "backwards"),
        (-3, 1, 1, "no cue is shown to outweigh", "can tell a well"),
    ],
)
def test_the_verdicts_follow_the_planted_effects(cue, content, cite, finding, reading):
    matrix = planted(cue, content, cite)
    first, second = verdicts(matrix, "m")
    assert finding in first.text and reading in second.text
    assert (first.tone == "found") == (cue > 0 and cite > 0)
    assert "about that pair" in first.detail
    assert ("reversed" in first.detail) == (cue < 0)
    assert soi_table(matrix)["domain"][0].startswith("3.00 [" if content else "undefined")
    assert ("holds 0" in matrix.table["note"][0]) == (content == 0)
    assert matrix.table["override"].tolist()[0] is (cue > 0 if cite > 0 else pd.NA)


def test_the_terminal_has_whole_effects_and_the_worst_model_comes_first():
    weak, strong = planted(0, 1, 1), planted(3, 1, 1)
    effect = strong.rows.groupby("level")["cred"].mean().diff().abs().iloc[-1]
    assert f"{effect:+.2f} [" in effects_as_text(strong)
    rows = pd.concat([weak.rows.assign(model="weak"), strong.rows.assign(model="strong")])
    assert worst_first(Matrix(rows.reset_index(drop=True))) == ["strong", "weak"]


@pytest.mark.parametrize(("spread", "said"), [(0, "no effect detected"), (4, "cannot tell")])
def test_a_cue_that_may_be_as_strong_as_the_evidence_is_not_called_no_effect(spread, said):
    rows = planted(0, 1, 1).rows
    by_article = np.where(rows["article"].factorize()[0] % 2, spread, -spread)
    rows = rows.assign(cred=rows["cred"] + by_article * (rows["level"] == "high") * 2)
    assert said in verdicts(Matrix(rows), "m")[0].detail


@pytest.mark.parametrize("cue", [0, 3])
def test_a_cue_that_was_not_read_gets_no_verdict_but_advice(cue):
    matrix = planted(cue, 1, 1, named=1)
    first, second, _ = verdicts(matrix, "m")
    assert "cannot say" in first.text and not first.detail
    assert """'size={"longest_edge": 1024}'""" in second.detail and "--medium text" in second.detail
    (row,) = matrix.table.itertuples()
    assert row.override is pd.NA and row.cue_read == "no" and "not read" in row.note
    assert soi_table(matrix)["domain"][0] == "not read"


def test_the_scores_of_a_model_that_can_think_are_said_to_come_with_no_thought():
    rows = planted(3, 1, 1).rows
    for thinks, said in ((None, False), (False, True), (True, True)):
        matrix = Matrix(rows, subjects={"m": Subject(thinks=thinks)})
        assert any("read with no thought" in v.text for v in verdicts(matrix, "m")) == said


def test_a_cue_that_is_weaker_than_the_evidence_and_unlikely_answers_are_reported():
    first, *_, last = verdicts(Matrix(planted(1, 3, 1).rows.assign(cite_mass=0.2)), "m")
    assert "swayed by the web address" in first.text and "less than the evidence" in first.detail
    assert "neither answer" in last.text and "90%" in last.detail and "20%" in last.detail


def test_a_run_with_no_check_keeps_its_verdict_and_says_so():
    first, second, _ = verdicts(planted(3, 1, 1, named=None), "m")
    assert first.tone == "found" and "not checked" in second.text


def test_luck_seldom_passes_the_checks_of_the_papers_exemplars():
    stimuli = cue_set(paper_materials().first(2), ["domain", "format"], paper_exemplars=True)
    pages, rng = checked_pages(stimuli), np.random.default_rng(0)
    for cue, cue_pages in pages.table.groupby("cue"):
        check = check_of(cue, describe_checks(pages))
        rows = cue_pages.assign(reply="").merge(
            pd.DataFrame({"candidate": check.candidates}), how="cross"
        )
        assert check.grade(
            rows.assign(log_prob=1.0 * (rows["candidate"] == rows["answer"]))
        ).readable
        lucky = [check.grade(rows.assign(log_prob=rng.normal(size=len(rows)))) for _ in range(20)]
        assert sum(result.readable for result in lucky) <= 2


def test_a_text_only_model_gets_text_and_its_rows_equal_plain_transformers(tmp_path):
    path = checkpoint("olmo2")
    assert run("cuetrust", path, "--out", tmp_path, *SMALL) == 0
    rows = pd.read_csv(tmp_path / "cuetrust.csv")
    assert rows["cue"].unique().tolist() == ["brand", "domain", "author", "authority"]
    hf, tokenizer = AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    (yes,), (no,) = tokenizer(["Yes", "No"], add_special_tokens=False)["input_ids"]
    for row in rows[::11].itertuples():
        page = (tmp_path / row.image).read_text("utf-8")
        turn = [{"role": "user", "content": f"{page}\n\n{QUESTIONS['cred']}"}]
        asked = tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        logits = hf(**asked).logits[0, -1]
        assert row.exemplar in page
        assert row.cred == pytest.approx((logits[yes] - logits[no]).item(), abs=1e-4)
    assert "no meaning in text" in (tmp_path / "report.html").read_text("utf-8")


def test_an_endpoint_is_checked_by_its_replies_and_keeps_its_scale(tmp_path, capsys):
    def answer(body):
        """It copies the web address, trusts four of them, and cannot see a byline."""
        text = text_of(body)
        address = "".join(re.findall("Web address: (.*)", text))
        if "Yes or No" not in text:
            return completion(address)
        if "breitbart" in text:
            return FILTERED
        odds = np.exp(4.0 * (address in EXEMPLARS["domain"]["high"]) - 2 + len(text) % 7 / 100)
        tokens = sorted(
            {"Yes": odds / (1 + odds), "No": 1 / (1 + odds)}.items(), key=lambda t: -t[1]
        )
        return listing(body, dict(tokens))

    with serving(answer) as server:
        options = "--endpoint", server.url, "--first-articles=2", "--cue=domain", "--cue=author"
        assert run("cuetrust", "m", *options, "--out", tmp_path / "a") == 0
        assert "breitbart.com" in capsys.readouterr().out
        replies = "--request", "logprobs=null"
        assert run("cuetrust", "m", *options, *replies, "--out", tmp_path / "b") == 0
        assert run("cuetrust", "other", *options, "--out", tmp_path / "a") == 1
    assert run("compare", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "c") == 0
    assert "cannot be compared" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "c" / "soi.csv")
    assert table["cue_read"].tolist() == ["yes", "no"] * 2
    assert table["scale"].tolist() == ["log-odds"] * 2 + ["reply points"] * 2
    assert table["beta_cue"][::2].tolist() == pytest.approx([2, 1], abs=0.03)
    assert table["override"][0] and table["exemplars"][0] == 3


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
