"""What earlier releases stored still opens whole.

`folders.tar.xz` is what `git show fba18ea:tests/version1/make.py` stores in a checkout of 002109e,
in version 1 of every format. `../version2/folders.tar.xz` is what that script's `studies()` stored
at 2d4723f, and its `store.tar.xz` is `collect(model, sentences(8), SITE, shard_bytes=6000)` at
bc87ae9. Each `report.html` is cut to its first line, and the pages are blank.
"""

import json
import tarfile
from itertools import product
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import credmech as cm
from credmech.cli import app
from credmech.store.runs import open_run, read_run
from credmech.studies import brand
from tests.sae.data import SITE, hooked, identity, sentences, tiny
from tests.studies.brand.own import write_materials
from tests.tiny import checkpoint

pytestmark = pytest.mark.slow

PROMPTS = sentences(8)
TRAINING = {"k": 4, "expansion": 2, "steps": 30, "batch_size": 32}


def unpacked(version, folder):
    with tarfile.open(Path(__file__).parents[1] / f"version{version}/folders.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    for report in folder.rglob("report.html") if version == 2 else ():
        report.unlink()  # It was cut short, and version 2 would take that for a user's edit.
    return folder


@pytest.fixture
def old(tmp_path):
    return unpacked(1, tmp_path)


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def tables(folder):
    return {path: pd.read_csv(path) for path in folder.rglob("*.csv")}


def assert_tables_stay(folder, before):
    assert before
    for path, table in before.items():
        pd.testing.assert_frame_equal(pd.read_csv(path), table, obj=str(path))


def as_described(model, folder):
    """A config's digest follows the version of transformers, which may have moved on since."""
    saved, now = read_run(folder).settings["model"], model.describe()
    now.pop("image_backend", None)  # Pillow's, under an older torchvision.
    return mock.patch.object(model, "describe", return_value=now | {"config": saved["config"]})


@pytest.mark.parametrize(
    ("version", "name"), [*product((1, 2), ("brand-quick", "brand", "cuetrust")), (1, "sae")]
)
def test_a_report_gives_the_tables_that_were_written_then(version, name, tmp_path):
    old = unpacked(version, tmp_path)
    before = tables(old / name)
    for path in list(before)[::2]:
        if "stimuli" not in path.name:
            path.unlink()
    command("report", old / name)
    assert_tables_stay(old / name, before)
    assert "</html>" in (old / name / "report.html").read_text("utf-8")


@pytest.mark.parametrize("version", [1, 2])
def test_a_comparison_gives_the_tables_that_were_written_then(version, tmp_path):
    old = unpacked(version, tmp_path)
    before = tables(old / "comparison")
    command("compare", old / "brand-quick", old / "cuetrust", "--out", old / "comparison")
    assert_tables_stay(old / "comparison", before)


@pytest.mark.parametrize(
    ("name", "read", "unused"),
    [
        ("brand", brand.read_results, ("states", "new_", "layer1.questions")),
        ("cuetrust", lambda folder: command("report", folder), ()),
    ],
)
def test_any_stage_that_is_gone_is_missed_with_no_ledger(old, name, read, unused):
    stages = [
        path for path in (old / name / "chunks").iterdir() if not path.name.startswith(unused)
    ]
    assert len(stages) > 1
    for stage in stages:
        stage.rename(old / "aside")
        with pytest.raises(cm.CredmechError, match=f"stage '{stage.name}'"):
            read(old / name)
        (old / "aside").rename(stage)


@pytest.mark.parametrize("version", [1, 2])
def test_pages_with_the_large_masthead_are_not_mixed_with_todays(version, tmp_path):
    folder = unpacked(version, tmp_path) / "brand-quick"
    before, outlets = tables(folder), write_materials(tmp_path)["outlets"]
    model = cm.load(checkpoint("smolvlm"), processor_kwargs={"do_image_splitting": False})
    asked = {"materials": brand.load_materials(outlets), "quick": True, "min_mass": 0}
    with as_described(model, folder), pytest.raises(cm.CredmechError, match=r"stimuli\.hash"):
        brand.run_study(model, folder, only="patching", **asked)
    assert brand.rebuild_report(folder).ran("probes")
    assert_tables_stay(folder, before)


def test_a_sweep_is_read_and_goes_on_once_it_is_computed_again(old):
    folder, model = old / "sweep", tiny()
    saved = read_run(folder)
    scores = saved.read_rows("scores")
    assert saved.read_tensors("numbers")["x"].tolist() == [0, 1, 2, 3, 4]
    assert saved.read_note("best") == {"layer": 3}
    (folder / "chunks" / "squares" / "00000008.parquet").unlink()

    def asking(*answers):
        return lambda chunk: cm.measure(model, chunk, cm.LogitDiff(*answers))

    with open_run(folder, "my-sweep", {"seed": 0}) as run:
        squares = run.rows("squares", range(10), lambda c: pd.DataFrame({"x": [n * n for n in c]}))
        assert squares["x"].tolist() == [n * n for n in range(10)]
        swapped = run.rows("scores", PROMPTS, asking(" dog", " cat"))
    assert swapped["score"].tolist() == pytest.approx((-scores["score"]).tolist(), abs=1e-4)
    assert pd.read_parquet(folder / "chunks/scores/replaced-1").equals(scores)
    assert read_run(folder).read_rows("squares").equals(squares)
    assert json.loads((folder / "manifest.json").read_text())["format_version"] == 3


def test_directions_and_a_store_are_read_and_the_store_is_completed(old):
    model, ramp = tiny(), torch.linspace(-1, 1, tiny().d_model)
    direction = cm.load_directions(old / "directions.safetensors")["ramp"]
    torch.testing.assert_close(direction.vector, ramp)
    expected = torch.cat([hooked(model, text)[1] for text in PROMPTS]) + 2 * ramp / ramp.norm()
    store = cm.open_store(old / "store")
    torch.testing.assert_close(store[SITE], expected, atol=1e-4, rtol=1e-4)
    assert store.prompt(7).text == PROMPTS[7]

    (old / "store" / "shards" / "000000000.safetensors").unlink()
    with as_described(model, old / "store"):
        with pytest.raises(cm.CredmechError, match="other activations"):
            cm.collect(model, PROMPTS, SITE, edits=cm.steer(direction, 3), out=old / "store")
        whole = cm.collect(model, PROMPTS, SITE, edits=cm.steer(direction, 2), out=old / "store")
    torch.testing.assert_close(whole[SITE], expected, atol=1e-4, rtol=1e-4)
    assert whole.fingerprint == store.fingerprint


def test_a_store_of_version_2_is_read_shown_and_completed(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "version2/store.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    model, store = tiny(), cm.open_store(tmp_path / "store")
    expected = torch.cat([hooked(model, text)[1] for text in PROMPTS])
    torch.testing.assert_close(store[SITE], expected, atol=1e-4, rtol=1e-4)
    shown = cm.top_examples(identity(model.d_model), store, 0, n=1).table.iloc[0]
    assert shown["activation"] == pytest.approx(float(expected[:, 0].max()), abs=1e-4)
    assert shown["text"].replace("⟦", "").replace("⟧", "") in PROMPTS[shown["prompt"]]

    (tmp_path / "store" / "shards" / "000000000.safetensors").unlink()
    with as_described(model, tmp_path / "store"):
        whole = cm.collect(model, PROMPTS, SITE, out=tmp_path / "store")
    torch.testing.assert_close(whole[SITE], expected, atol=1e-4, rtol=1e-4)
    assert [whole.prompt(n).text for n in range(8)] == PROMPTS
    assert whole.fingerprint == store.fingerprint


def test_an_sae_loads_and_its_run_goes_on_without_training(old):
    folder = old / "sae" / SITE / "seed-0"
    weights, before = load_file(folder / "sae_weights.safetensors"), tables(old / "sae")
    torch.testing.assert_close(dict(cm.load_sae(folder).state_dict()), weights, atol=0, rtol=0)
    with as_described(tiny(), old / "sae"), mock.patch("credmech.sae.training.job.Trainer", None):
        table = cm.train_layers(tiny(), PROMPTS, old / "sae", layers=1, **TRAINING)
    assert table["loss_spliced"][0] == pytest.approx(
        before[old / "sae" / "saes.csv"]["loss_spliced"][0], 1e-4
    )


def test_training_goes_on_from_a_checkpoint(old):
    store = cm.open_store(old / "store")
    unbroken = cm.train_sae(store, **TRAINING)
    with mock.patch("credmech.sae.training.job.SAEJob._first_weights", None):
        resumed = cm.train_sae(store, out=old / "stopped", **TRAINING)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=1e-3, rtol=0)
    assert not list((old / "stopped").glob("checkpoint-*"))
