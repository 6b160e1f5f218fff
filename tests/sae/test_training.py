import errno
import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sae_lens
import torch
from safetensors.torch import save_file

import credmech as cm
from credmech.sae.rows import as_rows
from credmech.sae.training.trainer import Trainer
from tests.sae.data import SITE, fvu, planted, sentences, tiny

SMALL = {"k": 4, "expansion": 4, "batch_size": 96, "steps": 40}
cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])

ALONE = """
import json, sys
from safetensors.torch import load_file
from sae_lens import SAE
x, found = load_file(sys.argv[1])["x"], []
for folder in sys.argv[2:]:
    sae = SAE.load_from_disk(folder)
    fvu = (sae(x) - x).square().sum() / (x - x.mean(0)).square().sum()
    meta = sae.cfg.metadata
    found.append([fvu.item(), meta.held_out["fvu"], sae.cfg.k, meta.hook_name, meta.step])
assert "credmech" not in sys.modules
print(json.dumps(found))
"""


@pytest.fixture
def x():
    return planted(700, directions=24, d=16)[0]


def stopped(x, out, at_step, **options):
    """Train until Ctrl-C comes at that step."""
    step = Trainer.step

    def until(self, *args):
        if self.steps == at_step:
            raise KeyboardInterrupt
        return step(self, *args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", until)
        cm.train_sae(x, out=out, checkpoint_every=10, **options)


def assert_same(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)
    assert a.cfg.metadata == b.cfg.metadata


@pytest.mark.slow
@devices
@pytest.mark.parametrize("options", [{}, {"batch_size": 2048, "steps": 150}])
def test_a_planted_dictionary_is_recovered_with_the_default_learning_rate(options, device):
    x, dictionary = planted(30_000)
    sae = cm.train_sae(x, k=4, expansion=8, device=device, **options)
    assert isinstance(sae, sae_lens.SAE)
    assert ((dictionary @ sae.W_dec.T).amax(1) >= 0.9).float().mean() >= 0.9
    torch.testing.assert_close(sae.W_dec.norm(dim=1), torch.ones(512))


@pytest.mark.slow
def test_saelens_alone_gets_the_same_fvu_from_every_checkpoint_on_large_raw_inputs(x, tmp_path):
    raw = 300 * x + 2000 * torch.linspace(-1, 1, 16)
    options = {**SMALL, "site": SITE, "steps": 100}
    stopped(raw, tmp_path / "run", 55, **options)
    shutil.copytree(tmp_path / "run" / "checkpoint-000000050", tmp_path / "half")
    cm.train_sae(raw, out=tmp_path / "run", **options)
    save_file({"x": raw[as_rows(raw).held_out(0.05)]}, tmp_path / "x.safetensors")

    command = [sys.executable, "-c", ALONE, "x.safetensors", "half", "run"]
    printed = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout
    half, final = json.loads(printed.splitlines()[-1])

    assert [half[2:], final[2:]] == [[4, SITE, 50], [4, SITE, 100]]
    assert [half[0], final[0]] == pytest.approx([half[1], final[1]], rel=1e-4)
    assert final[0] < half[0] < 0.4


def test_shifting_and_scaling_the_inputs_changes_nothing_but_the_biases(x):
    plain, moved = (cm.train_sae(each, device="cpu", **SMALL) for each in (x, 64 * x + 100))
    torch.testing.assert_close(moved.W_dec, plain.W_dec, atol=1e-3, rtol=0)
    torch.testing.assert_close((moved(64 * x + 100) - 100) / 64, plain(x), atol=1e-3, rtol=0)


@devices
def test_a_stopped_run_resumes_to_the_very_same_sae(x, tmp_path, device):
    options = {**SMALL, "expansion": 32, "dead_after": 300, "device": device}
    unbroken = cm.train_sae(x, **options)
    assert unbroken.cfg.metadata.dead > 0
    stopped(x, tmp_path, 14, **options)
    stopped(x, tmp_path, 37, **options)
    kept = {path.name for path in tmp_path.glob("checkpoint-*/*")}
    assert kept == {"cfg.json", "sae_weights.safetensors", "trainer.safetensors"}

    assert_same(cm.train_sae(x, out=tmp_path, **options), unbroken)
    assert_same(cm.load_sae(tmp_path), unbroken)
    assert not list(tmp_path.glob("checkpoint-*"))


def test_the_seed_alone_decides_whatever_mode_the_caller_is_in(x):
    first, state = cm.train_sae(x, **SMALL), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_same(cm.train_sae(x.clone(), **SMALL), first)
    with torch.no_grad():
        assert_same(cm.train_sae(x.numpy(), **SMALL), first)
    assert not torch.allclose(cm.train_sae(x, seed=1, **SMALL).W_dec, first.W_dec, atol=0.1)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_folder_with_other_settings_or_data_is_refused_and_kept(x, tmp_path):
    first = cm.train_sae(x, out=tmp_path, **SMALL)
    with pytest.raises(cm.CredmechError, match="k was 4 and is now 5"):
        cm.train_sae(x, out=tmp_path, **{**SMALL, "k": 5})
    with pytest.raises(cm.CredmechError, match="data was"):
        cm.train_sae(x.flip(0), out=tmp_path, **SMALL)
    assert_same(cm.load_sae(tmp_path), first)


def test_a_full_disk_keeps_the_last_checkpoint(x, tmp_path, monkeypatch):
    stopped(x, tmp_path, 14, **SMALL)

    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(cm.CredmechError, match="No space left"):
        patch.setattr("sae_lens.saes.sae.save_file", full)
        cm.train_sae(x, out=tmp_path, checkpoint_every=10, **SMALL)
    assert cm.load_sae(tmp_path / "checkpoint-000000010").cfg.metadata.step == 10
    assert_same(cm.train_sae(x, out=tmp_path, **SMALL), cm.train_sae(x, **SMALL))


def test_with_fewer_rows_than_features_the_fvu_is_that_of_rows_never_seen():
    torch.manual_seed(0)
    noise = torch.randn(100, 48)
    sae = cm.train_sae(noise, k=2, held_out=0.2)
    unseen = as_rows(noise).held_out(0.2)
    assert fvu(noise[~unseen], sae(noise[~unseen])) < 0.1
    assert sae.cfg.metadata.held_out["fvu"] == pytest.approx(fvu(noise[unseen], sae(noise[unseen])))
    assert sae.cfg.metadata.held_out["fvu"] > 0.7


def test_huge_first_tokens_neither_flatter_the_fvu_nor_spoil_the_training():
    ordinary = planted(4000, directions=24, d=16)[0].view(200, 20, 16)
    spiked = ordinary.clone()
    spiked[:, 0, 3] += 500
    options = {**SMALL, "steps": 300}
    clean, sae = (cm.train_sae(each, **options) for each in (ordinary, spiked))

    unseen = spiked[as_rows(spiked).held_out(0.05)]
    rest, found = unseen[:, 1:].flatten(0, 1), sae.cfg.metadata.held_out
    assert found["outliers"] == pytest.approx(1 / 20)
    assert found["fvu"] == pytest.approx(fvu(rest, sae(rest)), rel=1e-3)
    assert found["fvu_all"] < found["fvu"] / 10
    assert found["fvu"] < 1.5 * clean.cfg.metadata.held_out["fvu"]
    assert (sae(unseen[:, 0]) - unseen[:, 0]).norm(dim=1).max() < 10


def test_whole_groups_are_held_out_and_play_no_part_in_training(x):
    groups = np.arange(len(x)) % 35
    unseen = as_rows(x, groups=groups).held_out(0.2)
    assert len(set(groups[unseen])) == 7 and not set(groups[unseen]) & set(groups[~unseen])
    changed = torch.where(torch.from_numpy(unseen)[:, None], x + 1, x)
    a, b = (cm.train_sae(each, groups=groups, held_out=0.2, **SMALL) for each in (x, changed))
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def test_a_label_names_the_groups():
    frame = pd.DataFrame({"prompt": sentences(30), "topic": np.arange(30) % 5})
    cache = cm.cache(tiny(), frame, SITE, at="all")
    named, given, apart = (
        cm.train_sae(cache, groups=groups, held_out=0.2, **SMALL).W_dec
        for groups in ("topic", frame["topic"], None)
    )
    assert torch.equal(named, given) and not torch.equal(named, apart)


@pytest.mark.parametrize("site", [SITE, "blocks.1.attn.hook_z"])
def test_a_store_and_a_cache_give_the_same_sae_with_its_model_and_site(site, tmp_path):
    model, prompts = tiny(), sentences(30)
    cache = cm.cache(model, prompts, site, at="all")
    store = cm.collect(model, prompts, site, out=tmp_path, shard_bytes=20_000)
    sae = cm.train_sae(store, **SMALL)
    assert_same(sae, cm.train_sae(cache, **SMALL))
    assert (sae.cfg.metadata.model_name, sae.cfg.metadata.hook_name) == (model.name, site)
    assert cm.evaluate_sae(sae, store).fvu_all == pytest.approx(
        fvu(store[site], sae(store[site])), rel=1e-4
    )


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x: x.index_fill(0, torch.tensor([41]), torch.nan), {}, "Row 41 .* NaN"),
        (lambda x: x, {"k": 129}, "k=129 is above the SAE's width of 128"),
        (lambda x: x, {"k": 0}, "k must be a whole number"),
        (lambda x: x, {"steps": 0}, "steps must be a whole number"),
        (lambda x: x, {"lr": 0}, "lr must be above 0"),
        (lambda x: x, {"lr": 1e30, "steps": 20}, "lower lr"),
        (lambda x: x, {"held_out": 1}, "held_out must be a share"),
        (lambda x: x, {"dead_after": 0}, "dead_after must be"),
        (lambda x: x, {"groups": [0] * 700}, "none can be held out"),
        (lambda x: x, {"groups": [0, 1]}, "2 groups for 700"),
        (lambda x: x[0], {}, r"\[row, d\]"),
        (lambda x: x[:0], {}, r"\[row, d\]"),
        (torch.ones_like, {}, "all the same"),
        (lambda x: "folder", {}, "open_store"),
        (lambda x: {SITE: x, "blocks.2.hook_resid_post": x}, {}, "site="),
    ],
)
def test_bad_input_is_named(x, change, options, message):
    with pytest.raises(cm.CredmechError, match=message):
        cm.train_sae(change(x), **options)
