"""Damaged, misplaced or missing data is an error that names the file."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sae_lens import SAE
from safetensors.torch import save_file

import credmech as cm
from credmech.activations import row_files
from credmech.store.runs import open_run, read_run
from tests.sae.data import SITE, foreign, planted, sentences, tiny
from tests.sae.test_training import SMALL, stopped


def fill(folder):
    with open_run(folder, "sweep", {}) as run:
        for name in "ab":
            run.rows(name, range(40), lambda chunk: pd.DataFrame({"x": np.sin(chunk)}), 20)
            run.note(name, lambda: {"layer": 12})
        run.tensors("t", range(40), lambda chunk: {"x": torch.tensor(chunk).sin()}, 20)
    return folder


def read(folder):
    run = read_run(folder)
    run.require_whole()
    return run.read_rows("a")["x"].tolist(), run.read_tensors("t")["x"].tolist(), run.read_note("a")


def flip(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)


def naming(path):
    return pytest.raises(cm.CredmechError, match=re.escape(str(path)))


FILES = [
    "chunks/a/00000020.parquet",
    "chunks/t/00000020.safetensors",
    "chunks/a/stage.json",
    "notes/a.json",
]


@pytest.mark.parametrize("name", FILES)
def test_no_flipped_bit_changes_a_value_unseen(name, tmp_path):
    path, expected = fill(tmp_path) / name, read(tmp_path)
    assert expected[0] == np.sin(range(40)).tolist()
    for at in range(0, path.stat().st_size, 13):
        flip(path, at)
        with naming(path):
            read(tmp_path)
        flip(path, at)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("fault", ["another run's", "missing", "empty"])
def test_a_file_of_a_run_is_named_and_can_be_redone(name, fault, tmp_path):
    folder = fill(tmp_path / "run")
    path, expected = folder / name, read(folder)
    path.unlink()
    if fault != "missing":
        path.write_bytes(b"{}" if fault == "empty" else (fill(tmp_path / "b") / name).read_bytes())
    with naming(path):
        read(folder)
    path.unlink(missing_ok=True)
    assert read(fill(folder)) == expected


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("chunks/a/00000000.parquet", FILES[0]),
        ("chunks/b/00000020.parquet", FILES[0]),
        ("chunks/t/00000000.safetensors", FILES[1]),
        ("chunks/b/stage.json", FILES[2]),
        ("notes/b.json", FILES[3]),
    ],
)
def test_a_file_in_the_place_of_another_is_named(source, target, tmp_path):
    shutil.copy(fill(tmp_path) / source, tmp_path / target)
    with naming(tmp_path / target):
        read(tmp_path)


def test_a_stage_that_is_gone_and_an_edited_manifest_are_named(tmp_path):
    shutil.rmtree(fill(tmp_path) / "chunks" / "b")
    with pytest.raises(cm.CredmechError, match="stage 'b'"):
        read(tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"settings": {"seed": 1}}))
    with naming(manifest):
        read_run(tmp_path)


def collect(out, **options):
    return cm.collect(tiny(), sentences(8), SITE, out=out, shard_bytes=3000, **options)


def read_all(store):
    prompts = [store.prompt(number) for number in range(store.n_prompts)]
    return store[SITE], prompts, store.provenance()


@pytest.mark.parametrize("fault", ["damaged", "another store's", "swapped", "missing"])
def test_a_shard_is_named_and_can_be_redone(fault, tmp_path):
    store = collect(tmp_path / "a")
    expected, (other, path, *_) = store[SITE], sorted((tmp_path / "a" / "shards").iterdir())
    if fault == "damaged":
        flip(path, -100)
    elif fault == "missing":
        path.unlink()
    elif fault == "swapped":
        shutil.copy(other, path)
    else:
        collect(tmp_path / "b", edits=cm.steer(cm.Direction(SITE, expected[0]), 1))
        shutil.copy(tmp_path / "b" / "shards" / path.name, path)
    with naming(path):
        read_all(cm.open_store(tmp_path / "a"))
    with naming(path):
        read_all(store)
    path.unlink(missing_ok=True)
    assert torch.equal(collect(tmp_path / "a")[SITE], expected)


def test_rows_are_checked_once_however_often_they_are_read(tmp_path, monkeypatch):
    store, checked, checksum = collect(tmp_path), [], row_files._checksum
    monkeypatch.setattr(row_files, "_checksum", lambda x: checked.append(x) or checksum(x))
    list(store.batches(SITE, 4, epochs=3))
    assert len(checked) == store.n_prompts


def test_damaged_directions_are_named_and_another_file_is_not_replaced(tmp_path):
    path, direction = tmp_path / "d.safetensors", cm.Direction(SITE, torch.arange(64.0))
    for _ in range(2):
        cm.save_directions(direction, path)
    whole = path.read_bytes()
    for damaged in (whole[:-8] + bytes(8), whole.replace(b"blocks.1", b"blocks.3")):
        path.write_bytes(damaged)
        with naming(path):
            cm.load_directions(path)
    save_file({"weight": torch.ones(2)}, path)
    theirs = path.read_bytes()
    with naming(path):
        cm.save_directions(direction, path)
    assert path.read_bytes() == theirs


def test_a_damaged_sae_is_named_and_one_from_saelens_is_loaded_and_kept(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    weights, config = ours / "sae_weights.safetensors", ours / "cfg.json"
    cm.save_sae(foreign(8), ours)
    tuned = SAE.load_from_disk(ours).requires_grad_(False)
    tuned.W_dec += 1
    tuned.save_model(theirs)
    with naming(theirs / "cfg.json"):
        cm.save_sae(foreign(8), theirs)
    assert torch.equal(cm.load_sae(theirs).W_dec, tuned.W_dec)
    for path, spoil in [
        (weights, lambda: flip(weights)),
        (weights, lambda: shutil.copy(theirs / weights.name, weights)),
        (weights, weights.unlink),
        (config, lambda: config.write_text(config.read_text().replace('"k": 5', '"k": 6'))),
    ]:
        cm.save_sae(foreign(8), ours)
        spoil()
        with naming(path):
            cm.load_sae(ours)


@pytest.mark.parametrize("fault", ["damaged", "another seed's"])
@pytest.mark.parametrize("name", ["trainer.safetensors", "sae_weights.safetensors"])
def test_training_does_not_go_on_from_a_bad_checkpoint(fault, name, tmp_path):
    x = planted(200, directions=24, d=16)[0]
    for seed in (0, 1):
        stopped(x, tmp_path / str(seed), 14, seed=seed, **SMALL)
    path, other = (tmp_path / seed / "checkpoint-000000010" / name for seed in "01")
    flip(path) if fault == "damaged" else shutil.copy(other, path)
    with naming(path):
        cm.train_sae(x, out=tmp_path / "0", **SMALL)


def test_a_run_takes_no_other_runs_sae_and_removes_only_its_own_checkpoints(tmp_path):
    x, out = planted(200, directions=24, d=16)[0], tmp_path / "run"
    stopped(x, out, 14, **SMALL)
    best = shutil.copytree(out / "checkpoint-000000010", out / "checkpoint-10-best")
    (mine := out / "checkpoint-000000010" / "mine.txt").touch()
    cm.train_sae(x, out=out, **SMALL)
    assert cm.load_sae(best).cfg.metadata.step == 10 and list(mine.parent.iterdir()) == [mine]
    shutil.copytree(best, out, dirs_exist_ok=True)
    with naming(out / "cfg.json"):
        cm.train_sae(x, out=out, **SMALL)
