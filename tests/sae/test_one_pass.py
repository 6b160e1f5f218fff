"""Training with no store."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import credmech as cm
from credmech.cli import app
from credmech.model.inputs.memory import BoundedCache
from credmech.sae.training import one_pass
from credmech.sae.training.job import SAEJob
from tests.reference import picture
from tests.sae.data import SITE, fvu, hooked, new_rows, sentences, tiny
from tests.sae.test_layers import weights

pytestmark = pytest.mark.slow

TEXTS = list(dict.fromkeys(sentences(24)))
SMALL = {"k": 4, "expansion": 2, "steps": 12, "batch_size": 16, "held_out": 0.25, "store": False}


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    monkeypatch.setattr(one_pass, "_BUFFER_BATCHES", 3)
    monkeypatch.setattr(one_pass, "_BUFFER_PROMPTS", 1)


def test_the_steps_get_the_training_rows_and_only_held_out_rows_are_stored(tmp_path, monkeypatch):
    seen, step = [], SAEJob.step

    def watched(job, batch):
        seen.extend([batch] if job.data.rows.site == SITE else [])
        step(job, batch)

    monkeypatch.setattr(SAEJob, "step", watched)
    table = cm.train_layers(tiny(), TEXTS, tmp_path, layers=[0, 1], **SMALL | {"steps": 21})

    store = cm.open_store(tmp_path / "activations")
    held_out = [store.prompt(number).text for number in range(store.n_prompts)]
    assert len(held_out) == 6 and len(store) == 2
    rows = torch.cat([hooked(tiny(), text)[1] for text in TEXTS if text not in held_out])
    assert table["training_rows"][1] == len(rows) and len(rows) < 21 * 16
    distances = torch.cdist(torch.cat(seen), rows, compute_mode="donot_use_mm_for_euclid_dist")
    assert max(distances.amin(0).max(), distances.amin(1).max()) < 1e-3
    unseen = new_rows(tiny(), held_out, [text for text in TEXTS if text not in held_out])
    sae = cm.load_sae(tmp_path / SITE / "seed-0")
    assert table["fvu"][1] == pytest.approx(fvu(unseen, sae(unseen)), rel=1e-3)
    page = (tmp_path / SITE / "seed-0" / "features.html").read_text("utf-8")
    shown = {TEXTS[int(number)] for number in re.findall(r">prompt (\d+)<", page)}
    assert shown and shown <= set(held_out)


def test_buffers_are_consecutive_pieces_of_one_stream_and_mix_the_data():
    model, site = tiny(), cm.Site.parse(SITE)
    survey = one_pass.DataSurvey.of(model, cm.Source(TEXTS), site, "all", 0)
    training = one_pass.Training(batch_size=7, steps=2 * survey.n_rows // 7)
    buffers = one_pass._Buffers(model, survey, [SITE], training)
    found = [
        buffers.fill(steps, prompts)[SITE][: 7 * len(steps)].clone()
        for steps, prompts in buffers.plans()
    ]
    stream = survey.shuffled()
    order = [next(stream)[0] for _ in range(2 * len(TEXTS))]
    assert sorted(order[: len(TEXTS)]) == list(range(len(TEXTS))) != order[: len(TEXTS)]
    expected = torch.cat([hooked(model, TEXTS[number])[1] for number in order])
    torch.testing.assert_close(
        torch.cat(found), expected[: 7 * training.steps], atol=1e-4, rtol=1e-4
    )


def test_a_kill_at_any_checkpoint_resumes_to_the_same_weights(tmp_path, monkeypatch):
    out, kills, replace = tmp_path / "out", [], Path.replace

    def run(folder, layers=(0, 1)):
        options = {"checkpoint_every": 5, "only": "train", **SMALL}
        return cm.train_layers(tiny(), TEXTS, folder, layers=layers, **options)

    def as_a_kill_leaves_it(source, target):
        if target.name == "cfg.json":
            kills.append(shutil.copytree(out, tmp_path / f"kill-{len(kills)}"))
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", as_a_kill_leaves_it)
        run(out)
    assert len(kills) == 6
    run(tmp_path / "one by one", [1])
    for folder in [*kills, tmp_path / "one by one"]:
        run(folder)
        assert weights(folder) == weights(out) and not list(folder.glob("*/*/checkpoint-*"))


def test_other_training_prompts_or_a_store_are_refused(tmp_path):
    options = {"layers": 1, "only": "train", **SMALL}
    cm.train_layers(tiny(), TEXTS, tmp_path, **options)
    store = cm.open_store(tmp_path / "activations")
    held_out = [store.prompt(number).text for number in range(store.n_prompts)]
    changed = next(text for text in TEXTS if text not in held_out)
    with pytest.raises(cm.CredmechError, match="data was"):
        cm.train_layers(tiny(), [t + " x" * (t == changed) for t in TEXTS], tmp_path, **options)
    with pytest.raises(cm.CredmechError, match="store was false"):
        cm.train_layers(tiny(), TEXTS, tmp_path, **options | {"store": True})


def test_data_that_comes_in_another_order_each_time_is_refused(tmp_path):
    class Shuffling:
        def __iter__(self):
            return iter(pd.Series(TEXTS).sample(frac=1))

    with pytest.raises(cm.CredmechError, match="same order each time"):
        cm.train_layers(tiny(), Shuffling(), tmp_path, layers=1, **SMALL)


@pytest.mark.parametrize("store", ["--store", "--no-store"])
def test_the_command_trains_on_an_encoders_patches(tmp_path, store, monkeypatch):
    kept, put = [], BoundedCache.put
    monkeypatch.setattr(BoundedCache, "put", lambda *given: kept.append(given[1]) or put(*given))
    (tmp_path / "images").mkdir()
    for seed in range(6):
        picture(seed, (64, 64)).save(tmp_path / "images" / f"{seed}.png")
    command = [
        "sae",
        tiny("smolvlm").name,
        "--data",
        tmp_path / "images",
        "--out",
        tmp_path / "out",
    ]
    command += ["--site", "vision.resid_post", "--layers", 0, "--k", 2, "--steps", 5, store]
    result = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)
    assert result.exit_code == 0
    assert len({key[1] for key in kept if key[0] == "blocks"}) == 2  # Only the spliced images'.
    row = pd.read_csv(tmp_path / "out" / "saes.csv").iloc[0]
    assert row["kl_spliced"] > 0 and row["kl_ablated"] > 0
    page = "vision.blocks.0.hook_resid_post/seed-0/features.html"
    assert f'href="{page}"' in (tmp_path / "out" / "report.html").read_text("utf-8")
    assert "<path class" in (tmp_path / "out" / page).read_text("utf-8")
