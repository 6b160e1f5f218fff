import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

import credmech as cm
from credmech.cli import app
from credmech.sae.rows import as_rows
from credmech.store.tables.csv_files import read_csv
from credmech.study.command import parse_layers
from tests.sae.data import SITE, fvu, new_rows, sentences, tiny

pytestmark = pytest.mark.slow

SMALL = {"k": 4, "expansion": 2, "steps": 9, "batch_size": 32, "held_out": 0.25}


def weights(out):
    found = out.glob("*/seed-*/sae_weights.safetensors")
    return {str(path.relative_to(out)): path.read_bytes() for path in found}


def test_the_command_trains_each_layer_and_seed_and_reports_their_held_out_fvu(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(sentences(24)))
    options = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    where = ["--data", str(tmp_path / "text.txt"), "--out", str(tmp_path / "out")]
    command = ["sae", tiny().name, *where, "--layers", "0-1", "--seeds", "2", *options]

    result = CliRunner().invoke(app, [*command, "--answers", " Yes", " No"], catch_exceptions=False)

    assert result.exit_code == 0
    table = read_csv(tmp_path / "out" / "saes.csv")
    assert table[["layer", "seed"]].to_numpy().tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert {"loss_kept", "loss_low", "loss_high"} < set(table)
    assert table[["dead", "loss_spliced", "readout_kept", "shared"]].notna().all(axis=None)
    (folder,) = (tmp_path / "out" / "activations").iterdir()
    store = cm.open_store(folder)
    texts, is_held = pd.Series(sentences(24)), as_rows(store, SITE).held_out(0.25)
    unseen = new_rows(tiny(), list(texts[is_held]), list(texts[~is_held]))
    sae = cm.load_sae(tmp_path / "out" / SITE / "seed-1")
    assert table["fvu"][3] == pytest.approx(fvu(unseen, sae(unseen)), rel=1e-4)
    page = (tmp_path / "out" / "report.html").read_text()
    assert f"{table['fvu'][3]:.3f}" in page and "puts a probability of only" in page


def test_a_kill_before_any_write_resumes_to_the_same_result(tmp_path, monkeypatch):
    out, kills, replace = tmp_path / "out", [], Path.replace

    def run(folder):
        return cm.train_layers(tiny(), sentences(8), folder, SITE, checkpoint_every=4, **SMALL)

    def as_a_kill_leaves_it(source, target):
        kills.append(shutil.copytree(out, tmp_path / f"kill-{len(kills)}"))
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", as_a_kill_leaves_it)
        unbroken = run(out)
    assert len(kills) > 20
    for folder in kills:
        pd.testing.assert_frame_equal(run(folder), unbroken, check_exact=True)
        assert weights(folder) == weights(out)


def test_more_layers_and_seeds_add_to_a_run_without_redoing_it(tmp_path):
    first = cm.train_layers(tiny(), iter(sentences(12)), tmp_path, layers=1, **SMALL)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}
    more = cm.train_layers(tiny(), sentences(12), tmp_path, layers=[0, 1], seeds=2, **SMALL)
    assert len(weights(tmp_path)) == 4 and more["fvu"][2] == first["fvu"][0]
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())
    assert cm.train_layers(tiny(), sentences(12), tmp_path, layers=1, only="train", **SMALL).empty
    with pytest.raises(cm.CredmechError, match="other data"):
        cm.train_layers(tiny(), sentences(13), tmp_path, layers=1, **SMALL)
    with pytest.raises(cm.CredmechError, match="model.name was"):
        cm.train_layers(tiny("llama"), sentences(12), tmp_path, layers=1, **SMALL)


def test_an_sae_that_is_trained_again_gets_a_new_page(tmp_path):
    cm.train_layers(tiny(), sentences(8), tmp_path, SITE, only="features", **SMALL)
    page = tmp_path / SITE / "seed-0" / "features.html"
    page.write_text("of the old weights")
    page.with_name("cfg.json").unlink()
    cm.train_layers(tiny(), sentences(8), tmp_path, SITE, only="features", **SMALL)
    assert "<h2>Feature" in page.read_text("utf-8")


def test_last_token_saes_from_a_folder_of_images_report_the_readout_and_no_loss(tmp_path):
    for shade in range(8):
        Image.new("RGB", (32, 32), (30 * shade, 90, 0)).save(tmp_path / f"{shade}.png")
    options = {"at": "last", "readout": cm.LogitDiff("Yes", "No"), **SMALL}
    table = cm.train_layers(tiny("smolvlm"), tmp_path, tmp_path / "out", SITE, **options)
    assert table[["training_rows", "held_out_rows"]].to_numpy().tolist() == [[6, 2]]
    assert "loss" not in table and table["readout_change"][0] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 10_000}, "above the SAE's width"),
        ({"layers": [99]}, "99"),
        ({"at": "lsat"}, "no span 'lsat'"),
        ({"seeds": 0}, "seeds must be"),
        ({"readout": cm.LogProb(["a", "b"])}, "same answers"),
    ],
)
def test_bad_settings_are_named_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(cm.CredmechError, match=message):
        cm.train_layers(tiny(), sentences(8), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_layers_are_read_with_both_ends_included():
    assert parse_layers("2, 8-10") == [2, 8, 9, 10] and parse_layers("all") is None
    for text in ("5-3", "", "a", "1-2-3"):
        with pytest.raises(cm.CredmechError, match="--layers"):
            parse_layers(text)
